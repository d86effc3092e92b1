"""The parts of a store that are known before the model runs: the manifest and the table arrays."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from basinscope.core.errors import InputError
from basinscope.core.hub import format_model_name
from basinscope.core.layers import format_layers, get_layer_depth
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import (
    TOKEN_CHUNK_ROWS,
    TOKEN_OFFSETS,
    ActivationKey,
    ArrayKey,
    Manifest,
)
from basinscope.store.schema.tokens import TokenTable

# Provenance that changes the vectors. The device and library versions change them only by rounding.
_IDENTITY_LABELS = {
    "source": "source",
    "fingerprint": "model weights",
    "vectors_fingerprint": "vectors",
    "config_fingerprint": "model config",
    "tokenizer_fingerprint": "tokenizer or chat template",
    "dtype": "dtype",
}
TOKEN_CONFLICT = (
    "tokens for the same text (the tokenizer or its chat template changed, or an earlier release stored a second "
    "BOS, an appended EOS, an empty assistant turn or the time of day)"
)


@dataclass
class StoreLayout:
    manifest: Manifest
    table: dict[str, np.ndarray]
    conflicts: list[str] = field(default_factory=list)
    """Differences from the existing store that a comparison of the two manifests cannot show."""

    @classmethod
    def create(
        cls,
        prompts: pd.DataFrame,
        tokens: TokenTable | None,
        keys: Collection[ActivationKey],
        **manifest_fields: Any,
    ) -> StoreLayout:
        manifest_fields.setdefault("window_hash", "xxh3_128")
        site_layers: dict[Any, dict[str, Any]] = {"resid": {}}
        for key in sorted(set(keys), key=lambda key: (key.site, key.tokens, get_layer_depth(key.layer))):
            site_layers.setdefault(key.site, {}).setdefault(key.tokens, []).append(key.layer)
        choices = {key.tokens for key in keys}
        if "mean" not in choices:
            manifest_fields.pop("mean_excludes", None)
        if "heads" not in site_layers:
            manifest_fields.pop("heads", None)
        try:
            manifest = Manifest(
                prompts=len(prompts),
                columns=list(prompts.columns),
                vectors=site_layers.pop("resid"),
                components=site_layers,
                token_count=len(tokens.ids) if tokens else 0,
                **manifest_fields,
            )
        except ValidationError as error:
            first_error = error.errors()[0]
            raise InputError(
                f"A limit of the store format is exceeded. {first_error['loc'][0]}: {first_error['msg']}."
            ) from error
        table = {manifest.get_column_path(i): prompts[name].to_numpy(dtype=object) for i, name in enumerate(prompts)}
        if tokens:
            table |= tokens.to_arrays(manifest.token_choices)
            if "all" in choices:
                table[TOKEN_OFFSETS] = _compute_token_spans(tokens.lengths, manifest.window_rows)
                manifest.token_rows = int(table[TOKEN_OFFSETS][-1, 1])
        manifest.table_checksums = {path: compute_checksum(values) for path, values in table.items()}
        return cls(manifest, table)

    def get_row_span(self, key: ArrayKey, rows: range) -> range:
        """The rows of array `key` that hold the prompts at `rows`, which must be in one window."""
        if not isinstance(key, ActivationKey) or key.tokens != "all" or not rows:
            return rows
        return range(self.table[TOKEN_OFFSETS][rows[0], 0], self.table[TOKEN_OFFSETS][rows[-1], 1])

    def find_differences(self, stored: Manifest, *, is_append: bool) -> list[str]:
        """The differences that prevent resuming `stored` with this layout, or with `is_append` extending it."""
        planned = self.manifest
        differences = []
        for name, label in _IDENTITY_LABELS.items():
            old, new = stored.provenance.get(name), planned.provenance.get(name)
            if old != new:
                if name == "fingerprint":
                    old, new = format_model_name(stored.provenance), format_model_name(planned.provenance)
                shows_values = name in ("source", "dtype", "fingerprint") and old != new
                differences.append(f"{label} ({old}, not {new})" if shows_values else label)
                if name != "dtype":
                    break
        for name in sorted({*stored.options, *planned.options}):
            if (old := stored.options.get(name)) != (new := planned.options.get(name)):
                option = "chat-option" if name == "chat_options" else name
                old, new = (bool(old), bool(new)) if name == "bos" else (old, new)
                differences.append(f"--{option} ({old!r:.60}, not {new!r:.60})")
        if stored.generated != planned.generated and (stored.generated or not is_append):
            differences.append(f"--generate ({stored.generated or 'none'}, not {planned.generated or 'none'})")
        if stored.target_column != planned.target_column and (stored.target_column or not is_append):
            differences.append(
                f"--target-column ({stored.target_column or 'none'}, not {planned.target_column or 'none'})"
            )
        elif stored.measures != planned.measures and not is_append:
            old, new = (", ".join(manifest.measures) or "none" for manifest in (stored, planned))
            differences.append(f"--measure columns ({old}, not {new})")
        if is_append:
            return differences or self.conflicts
        differences += dict.fromkeys(_find_array_differences(stored, planned))
        changed_paths = [
            path for path, checksum in planned.table_checksums.items() if stored.table_checksums.get(path) != checksum
        ]
        if stored.prompts != planned.prompts:
            differences.append(f"prompts and text ({stored.prompts:,} prompts, not {planned.prompts:,})")
        elif stored.columns != planned.columns:
            differences.append(f"prompt columns ({', '.join(stored.columns)}, not {', '.join(planned.columns)})")
        elif columns := [
            name for index, name in enumerate(planned.columns) if planned.get_column_path(index) in changed_paths
        ]:
            differences.append(f"prompt {' and '.join(columns)}")
        elif changed_paths and not differences:
            differences.append(TOKEN_CONFLICT)
        return differences or self.conflicts


def _find_array_differences(stored: Manifest, planned: Manifest) -> Iterator[str]:
    if stored.sites != planned.sites:
        yield f"--site ({', '.join(stored.sites)}, not {', '.join(planned.sites)})"
    for site in planned.sites:
        old, new = stored.get_site_layers(site), planned.get_site_layers(site)
        if changed_choices := [choice for choice in new if old.get(choice, new[choice]) != new[choice]]:
            yield f"layers ({format_layers(old[changed_choices[0]])}, not {format_layers(new[changed_choices[0]])})"
        if old and old.keys() != new.keys():
            yield f"--tokens ({', '.join(old)}, not {', '.join(new)})"


def _compute_token_spans(lengths: np.ndarray, window_rows: int) -> np.ndarray:
    """Each prompt's `[start, stop)` token rows. Each window starts a new chunk, so that windows share no chunk."""
    stops = np.empty(len(lengths), dtype=np.int64)
    start = 0
    for first_row in range(0, len(lengths), window_rows):
        window = slice(first_row, first_row + window_rows)
        stops[window] = start + lengths[window].cumsum()
        start = -(-stops[window][-1] // TOKEN_CHUNK_ROWS) * TOKEN_CHUNK_ROWS
    return np.stack([stops - lengths, stops], axis=1)
