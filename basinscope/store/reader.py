"""The internal view of an open store: its tables, and the arrays that `--layer` and `--tokens` select."""

from collections.abc import Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError, format_choices
from basinscope.core.hook_point import parse_site
from basinscope.core.layers import EMBED, Layer, LayerChoice, Site, format_layers, get_layer_depth, parse_layers
from basinscope.core.ragged import concatenate_ranges
from basinscope.prompts.selection import RowSelection
from basinscope.store.array_reader import ArrayReader
from basinscope.store.catalog.catalog import Catalog
from basinscope.store.catalog.storage import CatalogStorage
from basinscope.store.result_cache import ResultCache
from basinscope.store.schema.manifest import ActivationKey, GenerationKey, GenerationSpec
from basinscope.store.schema.token_choices import parse_token_choice
from basinscope.store.schema.tokens import TokenTable


class MarkedText(NamedTuple):
    """A rendered prompt, of which a token choice read `text[start:stop]`."""

    text: str
    start: int
    stop: int


class StoreReader(ArrayReader):
    """What the package's own code holds. Users get a `Store`, which wraps it."""

    def __len__(self) -> int:
        """The number of prompts, or in a partial store the number that are committed."""
        return max(map(self.get_committed_prompts, self.manifest.activation_keys))

    @property
    def width(self) -> int:
        return self.manifest.width

    def get_width(self, site: Site) -> int:
        return self.manifest.get_width(site)

    @property
    def layers(self) -> list[int]:
        """The stored layers, without `embed`."""
        return [layer for layer in self.manifest.layers if layer != EMBED]

    @property
    def block_count(self) -> int:
        """The model's number of blocks. For imported vectors, the depth of the deepest layer."""
        return self.manifest.provenance.get("blocks") or max(1, get_layer_depth(self.manifest.layers[-1]))

    @property
    def provenance(self) -> dict[str, Any]:
        return deepcopy(self.manifest.provenance)

    @property
    def prompts(self) -> pd.DataFrame:
        """A copy of the committed rows of the prompt table."""
        return self.catalog.apply_columns(self.captured_prompts.iloc[: len(self)])

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog(self, CatalogStorage(self))

    def refresh_catalog(self) -> None:
        if "catalog" in vars(self):  # otherwise it is read on first use
            self.catalog.refresh()

    @property
    def tokens(self) -> TokenTable:
        if not self.manifest.token_count:
            raise InputError(f"{self.name} holds imported vectors, which have no tokens.")
        with self.explain_corruption():
            return TokenTable.from_arrays(self.read_table, self.manifest.token_choices)

    @cached_property
    def results(self) -> ResultCache:
        return ResultCache(self, self.catalog)

    def read_vectors(
        self,
        layer: LayerChoice | None = None,
        tokens: str | None = None,
        rows: RowSelection | None = None,
        site: Site | None = "resid",
    ) -> np.ndarray:
        return self.read_rows(self.resolve_activation_key(layer, tokens, site), rows)

    def read_marked_texts(self, choice: str, rows: Sequence[int], tokens: TokenTable | None = None) -> list[MarkedText]:
        """Each prompt's rendered text, and the characters that `choice` read. `tokens` need only cover `rows`.

        For `generated`, the continuation is appended and marked. The range is empty if the tokenizer gave no offsets.
        """
        tokens = tokens or self.tokens
        if choice == "generated":
            pairs = zip(tokens.text[list(rows)], self.read_continuations(list(rows)), strict=True)
            return [MarkedText(text + new_text, len(text), len(text) + len(new_text)) for text, new_text in pairs]
        if choice == "mean" and self.manifest.has_legacy_mean:
            choice = "all"
        return [
            MarkedText(tokens.text[row], *tokens.get_character_range(tokens.get_range(choice, row), row))
            for row in rows
        ]

    def read_continuations(self, rows: RowSelection | None = None) -> list[str]:
        self._require_generation()
        return self.read_rows(GenerationKey("text"), rows).tolist()

    def read_trajectories(self, layer: LayerChoice | None = None, rows: RowSelection | None = None) -> list[np.ndarray]:
        key = GenerationKey(require_single_layer(self.resolve_generated_layers(layer)))
        step_counts = (self.read_rows(GenerationKey("ids"), rows) >= 0).sum(axis=1)
        return [states[:count] for states, count in zip(self.read_rows(key, rows), step_counts, strict=True)]

    def resolve_layers(self, available: Sequence[Layer], layer: LayerChoice | None, owner: str) -> list[Layer]:
        """The layers that `layer` selects, or if it is None the one nearest two thirds of the model's depth."""
        if layer is not None:
            return parse_layers(layer, available, owner, all_includes_embed=False)
        default_depth = 2 * (self.manifest.provenance.get("blocks") or max(map(get_layer_depth, available))) / 3
        return [min(available, key=lambda layer: (layer == EMBED, abs(get_layer_depth(layer) - default_depth)))]

    def resolve_generated_layers(self, layer: LayerChoice | None) -> list[Layer]:
        if not (available := self._require_generation().layers):
            raise InputError(f"{self.name} has the decoded text but none of its states. Pack it with those layers.")
        return self.resolve_layers(available, layer, "the store's decoding")

    def resolve_site(self, site: str | None) -> Site:
        """None selects `resid` if it is stored, and otherwise the first stored site."""
        sites = self.manifest.sites
        if (resolved := sites[0] if site is None else parse_site(site)) not in sites:
            raise InputError(
                f"The store has no --site {resolved}, only {format_choices(sites)}. "
                f"Add it with capture --append --site {resolved}."
            )
        return resolved

    def resolve_token_choice(self, tokens: str | None, site: Site | None = None) -> str:
        """A choice that is stored for `site`, or for any site if it is None. A span's column may differ in case."""
        choices = list(self.manifest.get_site_layers(site)) if site else self.manifest.token_choices
        choice = choices[0] if tokens is None else parse_token_choice(tokens)
        matches = (
            [choice] if choice in choices else [other for other in choices if other.casefold() == choice.casefold()]
        )
        if len(matches) != 1:
            scope = f" at --site {site}" if site and choice in self.manifest.token_choices else ""
            raise InputError(
                f"The store has no --tokens {choice}{scope}, only {format_choices(choices)}. "
                "Add it with capture --append."
            )
        return matches[0]

    def resolve_activation_keys(
        self, layer: LayerChoice | None, tokens: str | None, site: Site | None = "resid"
    ) -> list[ActivationKey]:
        site = self.resolve_site(site)
        choice, owner = self.resolve_token_choice(tokens, site), "the store" if site == "resid" else f"--site {site}"
        layers = self.resolve_layers(self.manifest.get_site_layers(site)[choice], layer, owner)
        return [ActivationKey(choice, layer, site) for layer in layers]

    def resolve_activation_key(
        self, layer: LayerChoice | None, tokens: str | None, site: Site | None = "resid"
    ) -> ActivationKey:
        keys = self.resolve_activation_keys(layer, tokens, site)
        require_single_layer([key.layer for key in keys])
        return keys[0]

    def select_activation_keys(
        self, layer: LayerChoice, tokens: str | Sequence[str] | None, site: Site | Sequence[Site] | None
    ) -> list[ActivationKey]:
        """The stored arrays that match all three. `tokens` and `site` may be lists, and None matches every one."""
        layers = parse_layers(layer, self.manifest.layers, "the store", all_includes_embed=True)
        choices = set(
            map(
                self.resolve_token_choice,
                [tokens] if isinstance(tokens, str) else tokens or self.manifest.token_choices,
            )
        )
        sites = set(map(self.resolve_site, [site] if isinstance(site, str) else site or self.manifest.sites))
        keys = self.manifest.activation_keys
        if not (keys := [key for key in keys if key.layer in layers and key.tokens in choices and key.site in sites]):
            raise InputError("The store has none of those layers for those --tokens and --site. List them with info.")
        return keys

    def get_default_rows(self, key: ActivationKey, prompts: np.ndarray) -> np.ndarray:
        """A mask over the vectors of `prompts` that excludes first tokens, whose norms are outliers in most models."""
        if key.tokens != "all":
            return np.ones(len(prompts), dtype=bool)
        lengths = self.tokens.offsets[prompts + 1] - self.tokens.offsets[prompts]
        return (concatenate_ranges(np.zeros_like(lengths), lengths) > 0) | (lengths == 1).repeat(lengths)

    def _require_generation(self) -> GenerationSpec:
        if self.manifest.generated is None:
            raise InputError(f"{self.name} holds no decoding. Run its capture again with --append --generate 40.")
        return self.manifest.generated


def require_single_layer(layers: Sequence[Layer]) -> Layer:
    if len(layers) > 1:
        raise InputError(f"Expected one layer, not {format_layers(layers)}.")
    return layers[0]
