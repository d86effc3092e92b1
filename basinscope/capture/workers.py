"""Loads a capture's model, in this process and on the workers of a cluster, and runs it on the workers."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from basinscope.capture.reading import compute_windows
from basinscope.core.cluster import LIBRARY_MEMORY_BYTES, Cluster, current_cluster, get_worker_resource
from basinscope.core.errors import BasinscopeError
from basinscope.core.types import Dtype
from basinscope.model import AdapterSource, ModelSource, load_model
from basinscope.store.schema.manifest import GenerationSpec
from basinscope.store.schema.tokens import TokenTable
from basinscope.store.writing.writer import WindowArrays, WindowRequest

if TYPE_CHECKING:
    from basinscope.model.loading import Model

_IDENTITY_KEYS = ("fingerprint", "config_fingerprint", "tokenizer_fingerprint", "dtype")


@dataclass(frozen=True)
class LoadOptions:
    """The keywords of `load_model`."""

    revision: str | None
    device: str
    dtype: Dtype
    trust_remote_code: bool
    adapter: AdapterSource | None
    allow_other_model: bool


@dataclass(frozen=True)
class CaptureModel:
    """A capture's model in this process, and on the workers if there is a cluster."""

    local: Model
    """With a cluster, it only tokenizes."""
    spec: ModelSpec
    get_provenance: Callable[[], dict[str, Any]]
    """Describes the model that computes the vectors. It may download the weights."""

    @classmethod
    def open(cls, model: ModelSource, options: LoadOptions) -> CaptureModel:
        if isinstance(model, str | os.PathLike):
            spec = ModelSpec(str(model), replace(options, adapter=options.adapter and str(options.adapter)))
        else:
            options = LoadOptions(
                model.revision, options.device, model.dtype, model.trust_remote_code, model.adapter, True
            )
            spec = ModelSpec(model.name, options)
        if cluster := current_cluster.get():
            spec, provenance, local_model = spec.resolve_on_cluster(cluster)
            return cls(local_model, spec, lambda: provenance)
        local_model = spec.load() if isinstance(model, str | os.PathLike) else model
        return cls(local_model, spec, local_model.get_provenance)


@dataclass(frozen=True)
class ModelSpec:
    """The arguments with which every worker loads the model."""

    name: str
    options: LoadOptions
    identity: tuple[object, ...] = ()
    """The values of `_IDENTITY_KEYS` on the workers, once resolved. A worker that joins later must match them."""
    token_count: int = field(default=0, compare=False)
    """The distinct tokens that each worker is expected to compute."""

    def load(self, **overrides: Any) -> Model:
        return load_model(self.name, **asdict(self.options) | overrides)

    def resolve_on_cluster(self, cluster: Cluster) -> tuple[ModelSpec, dict[str, Any], Model]:
        """Return this spec with its identity, the workers' provenance, and a local model for tokenizing."""
        local_model = self.load(device="cpu")
        pinned_options = replace(self.options, revision=local_model.revision, adapter=local_model.adapter)
        spec = ModelSpec(local_model.name, pinned_options)
        provenance, *other_provenances = cluster.run_on_each_worker(_load_provenance, spec)
        identity = _get_identity(provenance)
        if any(_get_identity(other) != identity for other in other_provenances):
            raise _create_mismatch_error(self.name)
        local_model = spec.load(device="cpu", dtype=provenance["dtype"])
        if provenance["device"] == "cpu":
            cluster.require_memory(local_model.weight_bytes + LIBRARY_MEMORY_BYTES, f"Model {local_model.name!r}")
        return replace(spec, identity=identity), provenance, local_model

    def compute_windows(
        self, tokens: TokenTable, generated: GenerationSpec | None, windows: list[WindowRequest]
    ) -> list[WindowArrays]:
        """Runs on a worker. `tokens` holds only the rows of these windows, in order."""
        model = get_worker_resource(self, self._load_checked)
        model.engine.optimize_for(self.token_count)
        bounds = pairwise(accumulate((len(window.rows) for window in windows), initial=0))
        windows = [window._replace(rows=range(*bound)) for window, bound in zip(windows, bounds, strict=True)]
        return compute_windows(model, tokens, generated, lambda count: None, windows)

    def _load_checked(self) -> Model:
        model = self.load()
        if _get_identity(model.get_provenance()) != self.identity:
            raise _create_mismatch_error(self.name)
        model.load_weights()  # once, while the worker's other threads wait
        return model


def _load_provenance(spec: ModelSpec) -> dict[str, Any]:
    return spec.load().get_provenance()


def _get_identity(provenance: dict[str, Any]) -> tuple[object, ...]:
    return tuple(provenance[key] for key in _IDENTITY_KEYS)


def _create_mismatch_error(name: str) -> BasinscopeError:
    return BasinscopeError(f"The workers differ in the files or the dtype of {name!r}. Pass --revision and --dtype.")
