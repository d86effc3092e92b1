"""A fit: a direction, a probe or a clustering, with all that is needed to apply it to other vectors."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ValidationError

from basinscope.core.errors import InputError
from basinscope.core.hook_point import parse_site
from basinscope.core.layers import Layer, LayerChoice, Site
from basinscope.store.catalog.items import SavedItem
from basinscope.store.direction_files import read_direction_file
from basinscope.store.operations.tensor_files import TENSOR_SUFFIXES
from basinscope.store.reader import StoreReader
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import ActivationKey

FIT_METADATA_KEY = "basinscope_fit"


class FitSettings(BaseModel):
    """The JSON part of a fit: `settings["fit"]` of a saved item, or the metadata of an exported file."""

    kind: Literal["direction", "classifier", "regression", "clusters"] = "direction"
    layer: Layer | None = None
    """The default layer, such as a probe's best. Like `tokens`, it is None if it was not recorded."""
    tokens: str | None = None
    site: Site = "resid"
    has_legacy_mean: bool = False
    sae: str | None = None
    """The fingerprint of the SAE whose codes were clustered."""
    by: str | None = None
    classes: list[str] = []
    toward: str | None = None
    fpr: float | None = None
    remove: str | None = None
    categories: list[str] | None = None
    """The values of column `remove`, or None if it is numeric."""

    @classmethod
    def create(cls, store: StoreReader, key: ActivationKey, **fields: Any) -> FitSettings:
        has_legacy_mean = key.tokens == "mean" and store.manifest.has_legacy_mean
        return cls(layer=key.layer, tokens=key.tokens, site=key.site, has_legacy_mean=has_legacy_mean, **fields)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(exclude_defaults=True)


@dataclass
class Fit:
    name: str
    settings: FitSettings
    vectors: dict[Layer, np.ndarray] = field(default_factory=dict)
    """Empty unless the fit is also a direction."""
    estimator: dict[str, np.ndarray] = field(default_factory=dict)
    """Arrays whose keys are `NAME/LAYER`."""
    model: dict[str, Any] = field(default_factory=dict)
    """As in `Origin.model`."""
    is_computed: bool = False
    """Whether it was fitted on the store that it was read from."""

    @property
    def layers(self) -> list[Layer]:
        suffixes = (name.rpartition("/")[2] for name in self.estimator)
        layers: list[Any] = [int(suffix) if suffix.isdecimal() else suffix for suffix in suffixes]
        return list(dict.fromkeys([*self.vectors, *layers]))

    def compute_checksum(self) -> str:
        arrays = sorted((str(name), compute_checksum(array)) for name, array in (self.vectors | self.estimator).items())
        return compute_checksum([self.settings.to_dict(), arrays])

    def get_arrays(self, layer: Layer) -> dict[str, np.ndarray]:
        suffix = f"/{layer}"
        return {name.removesuffix(suffix): array for name, array in self.estimator.items() if name.endswith(suffix)}

    def select_layers(self, layers: Collection[Layer]) -> Fit:
        """If the default layer is not among `layers`, the last of them replaces it."""
        settings = self.settings
        if settings.layer is not None and settings.layer not in layers:
            settings = settings.model_copy(update={"layer": list(layers)[-1]})
        vectors = {layer: vector for layer, vector in self.vectors.items() if layer in layers}
        estimator = {
            name: array for layer in layers for name, array in add_layer(self.get_arrays(layer), layer).items()
        }
        return replace(self, settings=settings, vectors=vectors, estimator=estimator)


def add_layer(arrays: dict[str, np.ndarray], layer: Layer) -> dict[str, np.ndarray]:
    """Return `arrays` with the keys of `Fit.estimator`."""
    return {f"{name}/{layer}": array for name, array in arrays.items()}


def read_fit(store: StoreReader, item: SavedItem) -> Fit:
    vectors, site = store.catalog.read_vectors(item) if item.kind == "direction" else ({}, "resid")
    # Before format 4, a direction recorded its tokens only among its groups.
    fields = item.settings.get("fit") or {"tokens": item.settings.get("groups", {}).get("tokens"), "site": site}
    return Fit(
        item.name,
        _parse_settings(fields, item.name),
        vectors,
        store.catalog.read_estimator(item),
        item.origin.model,
        bool(item.origin.vectors),
    )


def is_fit_file(store: StoreReader, name: str) -> bool:
    """A saved name may end like a file's. An existing file takes precedence."""
    is_saved = ("direction", name) in store.catalog.list_keys()
    return Path(name).suffix.lower() in TENSOR_SUFFIXES and (Path(name).exists() or not is_saved)


def load_fit_file(
    store: StoreReader,
    file: str | os.PathLike[str],
    layer: LayerChoice | None = None,
    *,
    allow_other_model: bool = False,
) -> Fit:
    """Read a file of `direction export`, or another tool's direction, for use in `store`."""
    path = Path(file).expanduser()
    vectors, estimator, metadata = read_direction_file(store, path, layer)
    store_fingerprint, file_fingerprint = store.provenance.get("fingerprint"), metadata.get("model_fingerprint")
    if store_fingerprint and file_fingerprint and store_fingerprint != file_fingerprint and not allow_other_model:
        raise InputError(
            f"{path.name} was fitted on another model ({metadata.get('model', 'unnamed')[:100]}). If the store's "
            "model is a fine-tune of it, use direction import --allow-other-model."
        )
    default_settings, model = (
        FitSettings(site=parse_site(metadata["basinscope_site"])),
        {"fingerprint": file_fingerprint},
    )
    settings = _parse_settings(metadata[FIT_METADATA_KEY], path.name) if FIT_METADATA_KEY in metadata else None
    if settings is None or (vectors and settings.layer not in (None, *vectors)):  # `layer` has reassigned the vector
        return Fit(path.name, default_settings, vectors, {}, model)
    return Fit(path.name, settings, vectors, estimator, model)


def _parse_settings(fields: object, name: str) -> FitSettings:
    try:
        return (
            FitSettings.model_validate_json(fields) if isinstance(fields, str) else FitSettings.model_validate(fields)
        )
    except ValidationError as error:
        raise InputError(f"The settings of {name!r} are invalid. Save it again, or upgrade basinscope.") from error
