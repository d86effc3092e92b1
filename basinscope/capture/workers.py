"""Loads and runs a capture's model on the workers of a cluster."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from basinscope.capture.reading import compute_windows
from basinscope.core.cluster import LIBRARY_MEMORY_BYTES, Cluster, get_worker_resource
from basinscope.core.errors import BasinscopeError
from basinscope.core.types import Dtype
from basinscope.model import load_model
from basinscope.store.schema.manifest import GenerationSpec
from basinscope.store.schema.tokens import TokenTable
from basinscope.store.writing.writer import WindowArrays, WindowRequest

if TYPE_CHECKING:
    from basinscope.model.loading import Model

_IDENTITY_KEYS = ("fingerprint", "config_fingerprint", "tokenizer_fingerprint", "dtype")


@dataclass(frozen=True)
class ModelSpec:
    """The arguments with which every worker loads the model."""

    name: str
    revision: str | None
    device: str
    dtype: Dtype
    trust_remote_code: bool
    adapter: str | None = None
    allow_other_model: bool = False
    identity: tuple[object, ...] = ()
    """The values of `_IDENTITY_KEYS` on the workers, once resolved. A worker that joins later must match them."""
    token_count: int = field(default=0, compare=False)
    """The distinct tokens that each worker is expected to compute."""

    def load(self) -> Model:
        return load_model(
            self.name,
            revision=self.revision,
            device=self.device,
            dtype=self.dtype,
            trust_remote_code=self.trust_remote_code,
            adapter=self.adapter,
            allow_other_model=self.allow_other_model,
        )

    def resolve_on_cluster(self, cluster: Cluster) -> tuple[ModelSpec, dict[str, Any], Model]:
        """Return this spec with its identity, the workers' provenance, and a local model for tokenizing."""
        local_model = replace(self, device="cpu").load()
        spec = replace(self, name=local_model.name, revision=local_model.revision, adapter=local_model.adapter)
        provenance, *other_provenances = cluster.run_on_each_worker(_load_provenance, spec)
        identity = _get_identity(provenance)
        if any(_get_identity(other) != identity for other in other_provenances):
            raise _create_mismatch_error(self.name)
        local_model = replace(spec, device="cpu", dtype=provenance["dtype"]).load()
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
