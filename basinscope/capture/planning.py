"""Plans a capture's tokens and arrays. Does not need the model's weights."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Protocol

import numpy as np

from basinscope.capture.append import find_rows_to_append
from basinscope.capture.heads import get_head_shape
from basinscope.capture.measures import MeasurePlan, plan_measures
from basinscope.core import limits
from basinscope.core.errors import InputError
from basinscope.core.hub import format_model_name
from basinscope.core.layers import EMBED, Layer, LayerChoice, Site, parse_layers
from basinscope.model.formatting import PromptFormat, RowFormatter, TokenizerLike, create_renderer, get_added_token_ids
from basinscope.prompts.table import PromptTable
from basinscope.store.chat_time import get_chat_time
from basinscope.store.reader import StoreReader
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey, ArrayKey, GenerationSpec, HeadShape
from basinscope.store.schema.token_choices import has_stored_positions, is_mean_choice, resolve_span_column
from basinscope.store.schema.tokens import TokenTable
from basinscope.tokenization.table_builder import TokenTableBuilder

_DEFAULT_TOKEN_CHOICES = ("last", "mean")
_MAX_WINDOW_TOKENS = 32_768
_MAX_WINDOW_BYTES = 1 << 30
# After compression, which removes the zero bytes of a 16-bit value stored as float32.
_BYTES_PER_VALUE = {"float32": 3.6, "float16": 1.8, "bfloat16": 1.45}


class ModelLike(TokenizerLike, Protocol):
    block_count: int
    width: int
    adapter: str | None

    @property
    def dtype(self) -> str: ...


@dataclass
class CapturePlan:
    layout: StoreLayout
    tokens: TokenTable
    model_name: str
    dtype: str
    empty_row_count: int
    truncated_count: int
    notes: list[str]
    measures: MeasurePlan

    @property
    def estimated_bytes(self) -> int:
        manifest = self.layout.manifest
        vector_bytes = sum(
            (manifest.token_count if getattr(key, "tokens", None) == "all" else manifest.prompts)
            * self.get_bytes_per_row(key)
            for key in manifest.array_keys
        )
        text_bytes = sum(sum(map(len, values)) for values in self.layout.table.values() if values.dtype == object)
        return int(vector_bytes + text_bytes + 4 * manifest.token_count)

    def get_bytes_per_row(self, key: ArrayKey) -> float:
        return math.prod(self.layout.manifest.get_array_spec(key).shape[1:]) * _BYTES_PER_VALUE[self.dtype]


@dataclass(frozen=True)
class ArraySelection:
    """The options of `capture_prompts` that select the stored arrays."""

    layer: LayerChoice | None
    token_choices: Sequence[str]
    """Empty if `tokens` was not given."""
    generate_steps: int | None
    generate_layer: LayerChoice | None
    append: bool
    sites: Sequence[Site] = ()
    """Empty if `site` was not given."""
    measures: Sequence[str] = ()
    target_column: str | None = None
    sae_inputs: Sequence[tuple[Layer, Site]] = ()


@dataclass(frozen=True)
class CaptureInput:
    """The prompts, and the options of `capture_prompts` that build and format their text."""

    prompts: PromptTable
    formatting: PromptFormat
    template: str | None
    text_column: str | None


def plan_capture(
    source: CaptureInput, selection: ArraySelection, model: ModelLike, existing: StoreReader | None
) -> CapturePlan:
    prompts, formatting, template, text_column = source.prompts, source.formatting, source.template, source.text_column
    if model.dtype not in _BYTES_PER_VALUE:
        raise InputError(f"Unknown dtype {model.dtype!r}. Use auto, {', '.join(_BYTES_PER_VALUE)}.")
    base = existing if selection.append else None
    table, rows = prompts.table, np.arange(len(prompts.table))
    if base is not None:
        table, rows = find_rows_to_append(base, prompts)
    keys = _resolve_activation_keys(model, selection, list(table.columns), base)
    generated = _resolve_generation(selection, keys, base)
    measures = plan_measures(selection.measures, selection.target_column, table, base)
    keys |= {ActivationKey("last", layer) for layer in (generated.layers if generated else ())}
    choices = sorted({key.tokens for key in keys})
    if "generated" in choices and not generated:
        raise InputError("--tokens generated is the mean over the steps of --generate. Add --generate N.")
    options = {"template": template, **asdict(formatting)}
    if not formatting.bos or (not formatting.chat and get_added_token_ids(model)[0]):
        del options["bos"]  # it changes no token, so the store equals one that was captured without it
    chat_time, conflicts = None, []
    if formatting.chat:
        renderer = create_renderer(model, formatting)
        renderer.check_options()
        if not prompts.is_legacy:
            renderer.check_boolean_options()
        if renderer.reads_clock:
            if existing is not None and existing.manifest.options == options:
                chat_time = get_chat_time(existing, renderer.infer_time)
            if chat_time is None and base is None:
                chat_time = datetime.now().replace(microsecond=0)
            elif chat_time is None and len(rows):
                conflicts.append("prompt dates (the chat template reads the clock, and no capture time is stored)")
    row_formatter = RowFormatter(formatting, list(table), is_legacy=prompts.is_legacy)
    if base is not None and base.manifest.format < 3 and row_formatter.has_prefill_fields:
        conflicts.append("prefills (an earlier release did not fill in {NAME})")
    range_choices = list(filter(has_stored_positions, choices))
    is_text_renamed = template is not None or prompts.uses_other_text_column(text_column)
    builder = TokenTableBuilder(
        model, formatting, chat_time, range_choices, is_text_renamed, prompts.json_columns, prompts.is_legacy
    )
    stored_count = len(table) - len(rows)
    tokens, truncated_count = builder.build(table.iloc[stored_count:].set_axis(rows), prompts.chats)
    if base is not None:
        stored_tokens = builder.add_missing_ranges(base.tokens, table.iloc[:stored_count], prompts.stored_chat_columns)
        tokens = stored_tokens.concatenate(tokens)
    for choice in (choice for choice in choices if choice == "last-user" or choice.startswith("-")):
        if short_rows := [row for row in range(len(table)) if tokens.get_position(choice, row) < 0]:
            raise InputError(
                f"Prompt {table['id'][short_rows[0]]!r} has {tokens.lengths[short_rows[0]]} token(s), and none for "
                f"--tokens {choice}. Choose other tokens, or remove that prompt."
            )
    heads = get_head_shape(model.get_setting, model.width) if any(key.site == "heads" for key in keys) else None
    window_rows = _choose_window_rows(tokens, keys, generated, model.width, heads)
    if existing is not None and (selection.append or existing.manifest.token_count == len(tokens.ids)):
        window_rows = existing.manifest.window_rows
    notes = prompts.notes + row_formatter.notes + measures.list_notes() + _describe_first_token_spans(tokens)
    if truncated_count:
        notes.append(f"Truncated {truncated_count:,} prompt(s) to {model.context} tokens.")
    if generated:
        window_bytes = 12 * min(window_rows, len(table)) * generated.steps * len(generated.layers) * model.width
        limits.require_memory(window_bytes, "A window of trajectories", "Select fewer layers with --generate-layer")
        if model.context and (clamped := int((tokens.lengths + generated.steps - 1 > model.context).sum())):
            notes.append(f"{clamped:,} prompt(s) decode fewer steps, since the context ends at {model.context} tokens.")
    layout = StoreLayout.create(
        table,
        tokens,
        keys,
        width=model.width,
        heads=heads,
        window_rows=window_rows,
        options=options,
        generated=generated,
        measures=measures.columns,
        target_column=measures.target_column,
        mean_excludes="first",
        chat_time=chat_time and chat_time.isoformat(),
    )
    layout.conflicts += conflicts
    model_name = format_model_name({"model": model.name, "adapter": model.adapter})
    return CapturePlan(layout, tokens, model_name, model.dtype, prompts.empty_rows, truncated_count, notes, measures)


def _resolve_activation_keys(
    model: ModelLike, selection: ArraySelection, columns: Sequence[str], base: StoreReader | None
) -> set[ActivationKey]:
    """An append to `base` keeps its arrays, and takes the default sites, layers and token choices from them."""
    model_layers: list[Layer] = [EMBED, *range(model.block_count)]
    layers = None
    if selection.layer is not None:
        layers = parse_layers(selection.layer, model_layers, "the model", all_includes_embed=True)
    manifest = base.manifest if base is not None else None
    requested_choices = [resolve_span_column(choice, columns) for choice in selection.token_choices]

    def get_choices(site: Site) -> Sequence[str]:
        stored = list(manifest.get_site_layers(site) or manifest.token_choices) if manifest else []
        default_choices = [choice for choice in stored if choice != "all" or len(stored) == 1]
        return requested_choices or default_choices or _DEFAULT_TOKEN_CHOICES

    def get_layers(site: Site, choice: str) -> list[Layer]:
        if layers or not manifest:
            return layers or model_layers
        stored = manifest.get_site_layers(site).get(choice) or manifest.vectors.get(choice)
        return stored or manifest.layers

    keys = set(manifest.activation_keys if manifest else ())
    for site in selection.sites or (manifest.sites if manifest else ["resid"]):
        site_keys = {
            ActivationKey(choice, layer, site)
            for choice in get_choices(site)
            for layer in get_layers(site, choice)
            if site == "resid" or layer != EMBED
        }
        if not site_keys and site in selection.sites:
            raise InputError(f"--site {site} is part of a block, so layer embed has none. Select a block with --layer.")
        keys |= site_keys
    # An SAE adds its layer and site for each of these token choices but the means, which it cannot encode.
    return keys | {
        ActivationKey(choice, layer, site)
        for layer, site in selection.sae_inputs
        for choice in get_choices(site)
        if not is_mean_choice(choice)
    }


def _describe_first_token_spans(tokens: TokenTable) -> list[str]:
    return [
        f"--tokens {choice} reads the first token of {count:,} prompt(s). In most models its state has a far larger "
        "norm than any other, so put text before the span."
        for choice, positions in tokens.ranges.items()
        if (count := int((positions[:, 0] == 0).sum()))
    ]


def _resolve_generation(
    selection: ArraySelection, keys: set[ActivationKey], base: StoreReader | None
) -> GenerationSpec | None:
    """An append to `base` takes the default steps and layers from it."""
    steps, layer = selection.generate_steps, selection.generate_layer
    stored = base.manifest.generated if base is not None else None
    if not steps:
        if layer is not None:
            raise InputError("--generate-layer selects the layers of --generate. Add --generate N.")
        return stored
    if not 0 < steps <= limits.MAX_STEPS:
        raise InputError(f"--generate must be from 0 to {limits.MAX_STEPS:,}, not {steps}.")
    if stored and layer is None:
        return GenerationSpec(steps=steps, layers=stored.layers)
    captured_layers = list({key.layer for key in keys})
    layers = parse_layers("all" if layer is None else layer, captured_layers, "the capture", all_includes_embed=False)
    return GenerationSpec(steps=steps, layers=layers)


def _choose_window_rows(
    tokens: TokenTable, keys: set[ActivationKey], generated: GenerationSpec | None, width: int, heads: HeadShape | None
) -> int:
    """Return a power of two. It bounds the work that an interrupted capture loses, and the vectors in memory."""
    mean_length = float(tokens.lengths.mean())
    widths = {"heads": heads.count * heads.width} if heads else {}
    bytes_per_prompt = 4 * sum(
        widths.get(key.site, width) * (mean_length if key.tokens == "all" else 1) for key in keys
    )
    if generated:
        mean_length += generated.steps
        bytes_per_prompt += 8 * width * generated.steps * len(generated.layers)
    max_rows = min(limits.MAX_WINDOW_ROWS, _MAX_WINDOW_TOKENS / mean_length, _MAX_WINDOW_BYTES / bytes_per_prompt)
    return 2 ** max(0, int(np.log2(max_rows)))
