"""Pairs the arrays and the prompts of two stores, or raises an error that names what differs."""

from typing import NamedTuple

import numpy as np

from basinscope.core.errors import InputError, format_choices
from basinscope.core.hook_point import parse_site
from basinscope.core.layers import LayerChoice, Site, format_layers, parse_layers
from basinscope.prompts.selection import select_rows
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.schema.token_choices import parse_token_choice


class MatchedRows(NamedTuple):
    base: np.ndarray
    """Ascending rows of the base store."""
    other: np.ndarray
    """The row of the same prompt in the other store."""
    notes: list[str]


def resolve_shared_keys(
    base: StoreReader, other: StoreReader, layer: LayerChoice, tokens: str | None, site: Site | None
) -> list[tuple[ActivationKey, ActivationKey]]:
    """Return the key in `base` and the key in `other` for each selected layer that both store.

    If `tokens` is None, it selects `mean`, or else the first token choice that both store.
    """
    shared_sites = [name for name in base.manifest.sites if name in other.manifest.sites]
    site = (shared_sites or base.manifest.sites)[0] if site is None else parse_site(site)
    stored_choices = [list(store.manifest.get_site_layers(site)) for store in (base, other)]
    shared_choices = [name for name in stored_choices[0] if name in stored_choices[1] and name != "generated"]
    if tokens is None:
        tokens = "mean" if "mean" in shared_choices or not shared_choices else shared_choices[0]
    if (tokens := parse_token_choice(tokens)) == "generated":
        raise InputError("--tokens generated reads each model's own continuation, so the tokens differ. Use mean.")
    for store, choices in zip((base, other), stored_choices, strict=True):
        if tokens.casefold() not in map(str.casefold, choices):
            options = f"--tokens {tokens}{'' if site == 'resid' else f' --site {site}'}"
            raise InputError(f"{store.name} has no vectors of {options}. Add them with capture --append {options}.")
    base_choice, other_choice = (store.resolve_token_choice(tokens, site) for store in (base, other))
    _require_same_coordinates(base, other, base_choice, site)

    base_layers = base.manifest.get_site_layers(site)[base_choice]
    other_layers = other.manifest.get_site_layers(site)[other_choice]
    if not (shared_layers := [name for name in base_layers if name in other_layers]):
        raise InputError(
            f"{base.name} has layers {format_layers(base_layers)}, and {other.name} has {format_layers(other_layers)}. "
            "Add a layer that both have with capture --append."
        )
    owner = base.name if shared_layers == base_layers else f"{other.name}, of those in {base.name},"
    layers = parse_layers(layer, shared_layers, owner, all_includes_embed=False)
    return [(ActivationKey(base_choice, name, site), ActivationKey(other_choice, name, site)) for name in layers]


def _require_same_coordinates(base: StoreReader, other: StoreReader, tokens: str, site: Site) -> None:
    if (width := base.get_width(site)) != (other_width := other.get_width(site)):
        raise InputError(
            f"{base.name} has vectors of width {width:,}, and {other.name} of {other_width:,}, so they cannot be "
            "subtracted. Use analyze compare."
        )
    if tokens == "mean" and base.manifest.has_legacy_mean != other.manifest.has_legacy_mean:
        raise InputError(
            f"The mean vectors of {(base if base.manifest.has_legacy_mean else other).name} include the first token, "
            "as in an earlier release, and the other store's do not. Capture it again with --overwrite."
        )


def match_rows(
    base: StoreReader, other: StoreReader, keys: list[tuple[ActivationKey, ActivationKey]], conditions: list[str]
) -> MatchedRows:
    """Match by id, or by text if that matches more prompts. `conditions` select among the prompts of `base`."""
    base_prompts = base.prompts.iloc[: min(base.get_readable_prompts(key) for key, _ in keys)]
    other_prompts = other.prompts.iloc[: min(other.get_readable_prompts(key) for _, key in keys)]
    left, right = (
        table[["id", "text"]].assign(row=np.arange(len(table)), occurrence=table.groupby("text").cumcount())
        for table in (base_prompts, other_prompts)
    )
    left = left.iloc[select_rows(base_prompts, conditions)]
    same_id = left.merge(right, on="id")
    # Imported vectors may have no text.
    by_id = same_id[(same_id["text_x"] == same_id["text_y"]) | (same_id["text_x"] == "") | (same_id["text_y"] == "")]
    by_text = left[left["text"] != ""].merge(right, on=["text", "occurrence"])
    pairs, notes = max(by_id, by_text, key=len), []
    if pairs.empty:
        example = ""
        if len(same_id):
            first = same_id.iloc[0]
            texts = (format_choices([first[column]]) for column in ("text_x", "text_y"))
            example = f": id {format_choices([first['id']])} is {' and '.join(texts)}"
        raise InputError(
            f"{base.name} and {other.name} share no prompt{example}. Capture the same prompt file with both models."
        )
    if pairs is by_text:
        notes.append("The stores give the same texts different ids, so prompts were matched by text.")
    if len(pairs) < len(left):
        notes.append(f"Only {len(pairs):,} of the {len(left):,} prompts are in both stores.")
    matched = MatchedRows(pairs["row_x"].to_numpy(), pairs["row_y"].to_numpy(), notes)
    if base.manifest.token_count and other.manifest.token_count:
        _require_same_tokens(base, other, matched, keys[0])
    return matched


def _require_same_tokens(
    base: StoreReader, other: StoreReader, rows: MatchedRows, keys: tuple[ActivationKey, ActivationKey]
) -> None:
    """The tokenizers' fingerprints are not compared, since they cover a chat template that may be unused."""
    base_tokens, other_tokens, (key, other_key) = base.tokens, other.tokens, keys
    for row, other_row in zip(rows.base.tolist(), rows.other.tolist(), strict=True):
        ids, other_ids = base_tokens.get_ids(row), other_tokens.get_ids(other_row)
        if ids != other_ids:
            cause = _describe_token_mismatch(base, other, base_tokens.text[row] == other_tokens.text[other_row])
        elif base_tokens.get_range(key.tokens, row) != other_tokens.get_range(other_key.tokens, other_row):
            cause = f"the positions of --tokens {key.tokens} differ. Capture both from the same prompt file"
        else:
            continue
        raise InputError(
            f"{base.name} and {other.name} read different tokens for prompt "
            f"{format_choices([base.prompts['id'].iloc[row]])}: {cause}."
        )


def _describe_token_mismatch(base: StoreReader, other: StoreReader, has_same_text: bool) -> str:
    options, other_options = base.manifest.options, other.manifest.options
    names = [
        "--" + name.replace("chat_options", "chat-option").replace("_", "-")
        for name in ("chat", "template", "system", "prefill", "chat_options", "truncate", "bos")
        if (options.get(name) or None) != (other_options.get(name) or None)
    ]
    if names:
        return f"they differ in {' and '.join(names)}. Capture both with the same options"
    if has_same_text:
        return "their tokenizers differ. Use analyze compare"
    if not options.get("chat"):
        return "their rendered texts differ. Capture both from the same prompt file"
    if base.provenance.get("chat_template") != other.provenance.get("chat_template"):
        return "their chat templates differ. Capture both without --chat"
    if base.manifest.chat_time != other.manifest.chat_time:
        return "the chat template writes the date, which differs. Capture both on one day, or without --chat"
    return "their other messages differ. Capture both from the same prompt file"
