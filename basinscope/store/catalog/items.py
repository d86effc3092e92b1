"""The records of the catalog: a saved item, and the origin that items and cached results share."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict

from basinscope.core.errors import InputError
from basinscope.core.layers import Layer, Site, find_hook_site, format_layers, parse_hook_name
from basinscope.store.backends.payloads import PartChecksum
from basinscope.store.schema.checksums import compute_checksum

ANNOTATE_METHOD = "annotate"
IMPORT_METHOD = "import"
RESERVED_COLUMNS = ("id", "text")
DIRECTION_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}")

ItemKind = Literal["column", "direction", "probe", "basins"]
"""A probe that has one vector per layer, as one of two classes does, is of kind `direction`."""
Namespace = Literal["column", "direction", "basins"]
NAMESPACES: tuple[Namespace, ...] = ("column", "direction", "basins")
ItemKey = tuple[Namespace, str]


class Origin(BaseModel):
    """What an item or a result was computed from."""

    model_config = ConfigDict(frozen=True)

    method: str
    """A `Method.name`, `ANNOTATE_METHOD` or `IMPORT_METHOD`."""
    parameters: dict[str, Any] = {}
    """Those of the result, which include `layer`, `tokens`, `site`, `space`, `sae` and `where`."""
    release: str | None = None
    """None if the item was saved before format 4, which recorded only some of these fields."""
    version: int | None = None
    """The `Method.version` of a cached result."""
    result: str | None = None
    """The cache key of the result that the item was taken from."""
    model: dict[str, Any] = {}
    """The `fingerprint` of the weights, and the `width`."""
    vectors: dict[str, str] = {}
    """The checksum of each array that was read, by path."""
    codes: dict[str, str] = {}
    """The fingerprint of each SAE whose stored codes were read, by the path of the array that it encoded."""
    prompts: str | None = None
    """The checksum of the captured table. If None, the item applies whatever the table and `vectors` contain."""
    prompt_count: int | None = None
    columns: dict[str, str | None] = {}
    """The checksum of each column that was read, or None if no saved column had that name."""
    directions: dict[str, str] = {}
    """The fingerprint of each saved direction that was read."""
    fits: dict[str, str] = {}
    """The checksum of each saved fit that was applied. Unlike a direction above, it may itself be outdated."""

    def describe(self) -> str:
        """One line, such as `clusters of mean tokens at layer 2, whitened`."""
        if not self.vectors:
            is_from_file = self.method in (ANNOTATE_METHOD, IMPORT_METHOD)
            return self.method if is_from_file or self.release else f"{self.method}, of unrecorded vectors"
        hook_names = [name for path in self.vectors if find_hook_site(name := path.rpartition("/")[2])]
        layers, parameters = set(map(parse_hook_name, hook_names)), self.parameters
        tokens = f" of {parameters['tokens']} tokens" if "tokens" in parameters else ""
        details = [parameters.get(name) for name in ("site", "space", "sae")]
        return ", ".join(
            [
                f"{self.method}{tokens} at layer{'s' * (len(layers) > 1)} {format_layers(layers)}",
                *(str(detail) for detail in details if detail not in (None, "resid", "raw")),
            ]
        )


class SavedItem(BaseModel):
    kind: ItemKind
    name: str
    origin: Origin
    settings: dict[str, Any] = {}
    """JSON values: a direction's `groups`, a column's `has_labels`, the basins' options, or an estimator's."""
    is_edited: bool = False
    """Whether `annotate` has changed a column that an analysis wrote."""
    data: list[PartChecksum] = []
    """The parts of a column's values, or of a direction's vectors."""
    estimator: list[PartChecksum] = []
    """The parts of the arrays that a prediction needs."""

    @property
    def key(self) -> ItemKey:
        return "direction" if self.kind == "probe" else self.kind, self.name


class EncodedItem(NamedTuple):
    """An item with its parts, ready to be written."""

    item: SavedItem
    data: Mapping[str, bytes]
    estimator: Mapping[str, bytes]

    @classmethod
    def create(cls, item: SavedItem, data: Mapping[str, bytes], estimator: Mapping[str, bytes]) -> EncodedItem:
        return cls(item.model_copy(update={"data": list(data), "estimator": list(estimator)}), data, estimator)


def check_direction_name(name: str) -> None:
    if not DIRECTION_NAME.fullmatch(name):
        raise InputError(f"{name!r} cannot name a direction. Use up to 100 letters, digits, dots, - and _.")


def compute_direction_fingerprint(vectors: Mapping[Layer, np.ndarray], site: Site) -> str:
    checksums = {str(layer): compute_checksum(vector) for layer, vector in vectors.items()}
    return compute_checksum(checksums if site == "resid" else [site, checksums])[:16]
