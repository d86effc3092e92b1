"""Resolves the model that a store was captured from, and verifies its weights and its activations."""

import os
from typing import TYPE_CHECKING

import numpy as np

from basinscope.core.errors import BasinscopeError, InputError
from basinscope.core.hook_point import SITE_COMPONENTS
from basinscope.core.hub import format_model_name
from basinscope.core.layers import format_layers
from basinscope.model import ModelSource
from basinscope.model.requests import Request
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey, GenerationKey
from basinscope.store.schema.tokens import append_generated_tokens

if TYPE_CHECKING:
    from basinscope.model.loading import Model

# The maximum relative error of a replayed activation, for the less precise of the store's dtype and the model's.
_TOLERANCES = {"float32": 2e-3, "float16": 0.1, "bfloat16": 0.3}
_REPLAY_PROMPT_COUNT = 4


def is_imported(store: StoreReader) -> bool:
    return not store.manifest.token_count


def resolve_model(
    store: StoreReader, model: ModelSource | None, revision: str | None
) -> tuple[ModelSource, str | None]:
    """Return `model` and `revision`, which default to those in the store's provenance."""
    provenance = store.provenance
    if model is None:
        if is_imported(store):
            raise InputError("An imported store does not record its model. Pass --model.")
        model = str(provenance.get("model"))
        # A packed store keeps only a local directory's base name, which must not resolve to a model on the Hub.
        if not provenance.get("revision") and not (os.path.isabs(model) and os.path.isdir(model)):  # noqa: PTH112, PTH117
            raise InputError(f"The store was captured from the local directory {model!r}. Pass its path as --model.")
    return model, revision or (provenance.get("revision") if model == provenance.get("model") else None)


def check_model(store: StoreReader, model: Model, fingerprint: str | None = None) -> None:
    """`fingerprint` replaces `model.fingerprint`, which downloads the weights."""
    provenance = store.provenance
    model.check_adapter_merge(provenance)
    if not is_imported(store) and (fingerprint or model.fingerprint) != provenance.get("fingerprint"):
        name = format_model_name({"model": model.name, "adapter": model.adapter})
        raise InputError(
            f"The weights of {name!r} differ from those of the store's model ({format_model_name(provenance)}). "
            "Use that model and revision, or capture again with this one."
        )
    if model.width != store.width or max(store.layers, default=0) >= model.block_count:
        raise InputError(
            f"The store has width {store.width} and layers {format_layers(store.layers)}, and {model.name!r} has "
            f"width {model.width} and {model.block_count} layers. Use the model that produced these vectors."
        )


def measure_replay_error(store: StoreReader, model: Model, key: ActivationKey) -> float:
    """Run the first stored prompts again, and return the largest relative error of their stored activations."""
    rows, requests = list(range(min(_REPLAY_PROMPT_COUNT, store.get_readable_prompts(key)))), []
    for row in rows:
        token_ids, positions = store.tokens.get_ids(row), store.tokens.get_positions(key.tokens, row)
        if key.tokens == "generated":
            token_ids, positions = append_generated_tokens(token_ids, store.read_rows(GenerationKey("ids"), [row])[0])
        elif key.tokens == "mean" and store.manifest.has_legacy_mean and token_ids[0] != model.tokenizer.bos_token_id:
            positions = [range(len(token_ids))]
        requests.append(Request(token_ids, (), [key.layer], positions, component=SITE_COMPONENTS[key.site]))
    replayed = np.concatenate([response.states[0] for response in model.engine.run(requests)]).astype(np.float64)
    distances = np.linalg.norm(replayed - store.read_rows(key, rows), axis=1)
    error = float((distances / np.maximum(np.linalg.norm(replayed, axis=1), 1e-30)).max())
    stored_dtype = store.provenance.get("dtype", "float32")
    tolerance = max(_TOLERANCES.get(dtype, 0) for dtype in (stored_dtype, model.dtype))
    if error > tolerance:
        raise BasinscopeError(
            f"The replay check failed: layer {key.layer} has a relative error of {error:.2g}, above {tolerance}. "
            f"Use the config, --dtype {stored_dtype} and library versions that info shows, or capture again."
        )
    return error
