"""Lists and reads saved items, records the origin of new ones, and says whether an origin is current."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from basinscope import __version__
from basinscope.core.errors import DamagedStoreError, InputError, format_choices
from basinscope.core.layers import Layer, Site, find_hook_site, parse_hook_name
from basinscope.core.result import to_jsonable
from basinscope.prompts.columns import mark_analysis_columns
from basinscope.store.array_reader import ArrayReader
from basinscope.store.backends.payloads import decode_payload
from basinscope.store.catalog.columns import AppliedColumn, ColumnCells, PromptRows
from basinscope.store.catalog.items import (
    ANNOTATE_METHOD,
    IMPORT_METHOD,
    NAMESPACES,
    EncodedItem,
    ItemKey,
    Namespace,
    Origin,
    SavedItem,
    check_direction_name,
    compute_direction_fingerprint,
)
from basinscope.store.catalog.layers import ItemLayer
from basinscope.store.catalog.options import list_read_columns, list_read_directions, list_read_fits
from basinscope.store.catalog.storage import CatalogStorage
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import ActivationKey


class CatalogReader:
    """A snapshot of the saved items, which only `refresh` and a save update."""

    def __init__(self, store: ArrayReader, storage: CatalogStorage) -> None:
        self._store, self._storage, self.rows = store, storage, PromptRows(store)
        self._columns: dict[str, AppliedColumn] = {}
        self._fingerprints: dict[str, str] = {}

    def refresh(self) -> bool:
        """Read what other readers and processes have saved, and return whether anything has changed."""
        previous_columns = self.list_items("column") if self._columns else []
        if is_changed := self._storage.refresh():
            self._fingerprints = {}
            if self.list_items("column") != previous_columns:
                self._columns = {}
                self._store.memory_cache.clear()
        return is_changed

    def list_keys(self) -> list[ItemKey]:
        """Every item, including those that are outdated or corrupt."""
        return [(namespace, name) for namespace in NAMESPACES for name in self._list_names(namespace)]

    def list_items(self, namespace: Namespace) -> list[SavedItem]:
        """The items whose records can be read, whether or not they are current."""
        items: list[SavedItem] = []
        for name in self._list_names(namespace):
            with suppress(DamagedStoreError):
                items += filter(None, [self.find_item(namespace, name)])
        return items

    def list_direction_names(self) -> list[str]:
        return [item.name for item in self.list_items("direction") if item.kind == "direction"]

    def list_column_names(self) -> list[str]:
        """The saved columns, except new ones with no value for any of the store's prompts."""
        return [name for name, column in self._load_columns().items() if self._is_captured(name) or not column.is_empty]

    def find_item(self, namespace: Namespace, name: str) -> SavedItem | None:
        """The item, whether or not it is current. Probes are in the namespace `direction`."""
        if namespace == "direction":
            check_direction_name(name)
        with self._explain_corruption((namespace, name)):
            found = self._storage.find_item((namespace, name))
        return found[0] if found else None

    def get_direction(self, name: str, *, allow_outdated: bool = False) -> SavedItem:
        """Return a direction or a probe."""
        if (item := self.find_item("direction", name)) is None:
            saved_names = f"Saved: {format_choices(names)}. " if (names := self._list_names("direction")) else ""
            raise InputError(f"The store has no direction {name!r}. {saved_names}Create one with analyze direction.")
        if not allow_outdated and (note := self._describe_outdated_item(item)):
            raise InputError(note)
        return item

    def find_fit(self, name: str) -> SavedItem | None:
        """The direction or probe `name`, or else the column with an estimator, which `column:NAME` also names."""
        if name in self._list_names("direction"):
            return self.find_item("direction", name)
        columns = (item for item in self.list_items("column") if item.estimator)
        return next((item for item in columns if item.name.casefold() == name.removeprefix("column:").casefold()), None)

    def is_analysis_column(self, name: str) -> bool:
        """Whether an analysis wrote the column, even if `annotate` has corrected it since."""
        return (item := self.find_item("column", name)) is not None and item.origin.method != ANNOTATE_METHOD

    def apply_columns(self, captured: pd.DataFrame) -> pd.DataFrame:
        """A copy of the first rows of the captured table, with the saved columns."""
        table, names = captured.copy(), self.list_column_names()  # O(columns), since the Arrow buffers are shared
        for name in names:
            table[name] = self._columns[name].values.iloc[: len(table)]
        return mark_analysis_columns(table, [name for name in names if self._columns[name].has_labels])

    def read_vectors(self, item: SavedItem) -> tuple[dict[Layer, np.ndarray], Site]:
        """A direction's vector at each layer, and its site."""
        with self._explain_corruption(item.key):
            arrays = self._get_layer(item).read_data(item)[0]
            sites = set(map(find_hook_site, arrays))
            if None in sites or any(array.ndim != 1 for array in arrays.values()):
                raise DamagedStoreError("its vectors are invalid")
        return {parse_hook_name(name): array for name, array in arrays.items()}, next(filter(None, sites), "resid")

    def read_estimator(self, item: SavedItem) -> dict[str, np.ndarray]:
        """The arrays that were saved as `estimator`. Empty if there are none."""
        with self._explain_corruption(item.key):
            return decode_payload(self._get_layer(item).encode_item(item).estimator)[0] if item.estimator else {}

    def read_cells(self, item: SavedItem) -> ColumnCells:
        with self._explain_corruption(item.key):
            return ColumnCells.parse(self._get_layer(item).read_data(item)[1])

    def encode_item(self, item: SavedItem) -> EncodedItem:
        """Read and verify all of the item's data."""
        with self._explain_corruption(item.key):
            return self._get_layer(item).encode_item(item)

    def verify_item(self, key: ItemKey) -> SavedItem:
        """Return a listed item. Raises `DamagedStoreError` if its record or any of its data is corrupt."""
        if (item := self.find_item(*key)) is None:
            raise DamagedStoreError(f"{key[0]} {key[1]!r} is listed, but cannot be read")
        self.encode_item(item)
        return item

    def list_read_columns(self, parameters: Mapping[str, Any]) -> list[str]:
        return list_read_columns(parameters, {*self._store.manifest.captured_columns, *self._list_names("column")})

    def create_origin(
        self,
        method: str,
        parameters: Mapping[str, Any],
        keys: Sequence[ActivationKey],
        *,
        result: str | None = None,
        unused_parameters: Collection[str] = (),
        implicit_columns: Collection[str] = (),
    ) -> Origin:
        """Record the present state of the arrays `keys`, and of the columns and directions that `parameters` name.

        `result` is the cache key of the result that the item is taken from. The item does not depend on the columns
        that only `unused_parameters` name. If `keys` is empty, it depends only on the model.
        """
        parameters = to_jsonable(dict(parameters))
        used = {name: value for name, value in parameters.items() if name not in unused_parameters}
        columns = [*implicit_columns, *self.list_read_columns(used)]
        directions = [name for name in list_read_directions(used) if name in self._list_names("direction")]
        fits = [] if used.get("from_store") else list_read_fits(used)
        return Origin(
            method=method,
            parameters=parameters,
            release=__version__,
            result=result,
            model=self.describe_model(),
            vectors={key.path: self._store.get_array_checksum(key) for key in keys},
            codes=self._get_code_fingerprints(parameters, keys),
            prompts=None if method == IMPORT_METHOD else self._prompts_checksum,
            prompt_count=None if method == IMPORT_METHOD else self._store.manifest.prompts,
            columns={name: self._get_column_checksum(name) for name in columns},
            directions={name: fingerprint for name in directions if (fingerprint := self._get_fingerprint(name))},
            fits={name: checksum for name in fits if (checksum := self._get_fit_checksum(name))},
        )

    def describe_model(self) -> dict[str, Any]:
        manifest = self._store.manifest
        return {"fingerprint": manifest.provenance.get("fingerprint"), "width": manifest.width}

    def matches_model(self, origin: Origin) -> bool:
        """A value that is unknown on either side, such as the fingerprint of imported vectors, matches."""
        model = self.describe_model().items()
        return all(value is None or origin.model.get(key) in (None, value) for key, value in model)

    def explain_outdated(self, subject: Origin | SavedItem) -> str | None:
        """The status of an item, or of a cached result's origin: None if it is current, and otherwise the reason."""
        origin = subject.origin if isinstance(subject, SavedItem) else subject
        reasons = [self._explain_changed_inputs(origin) or self._explain_changed_directions(origin)]
        if isinstance(subject, SavedItem) and subject.kind == "column":
            column = self._load_column(subject.name)
            if count := column.conflict_count:
                reasons.append(f"{count:,} value(s) conflict with a later capture's column, which takes precedence")
            if count := column.unmatched_count:
                reasons.append(f"{count:,} value(s) are of prompts that the store no longer has")
        return "; ".join(filter(None, reasons)) or None

    def describe_outdated_items(self) -> list[str]:
        """A note for each outdated column, direction and probe. `verify` reports the corrupt ones."""
        notes: list[str] = []
        for item in *self.list_items("direction"), *self.list_items("column"):
            with suppress(DamagedStoreError):
                notes += filter(None, [self._describe_outdated_item(item)])
        return notes

    def _describe_outdated_item(self, item: SavedItem) -> str | None:
        if (reason := self.explain_outdated(item)) is None:
            return None
        fixes = {
            ANNOTATE_METHOD: "Those values are not used. results --delete removes the column.",
            IMPORT_METHOD: "direction export still writes it to a file.",
        }
        fix = fixes.get(item.origin.method, "Run the command that saved it again.")
        return f"{item.kind.capitalize()} {item.name!r} is outdated: {reason}. {fix}"

    def _explain_changed_inputs(self, origin: Origin) -> str | None:
        """Of the arrays that were read, only those that the store has must match, since `pack` can omit layers."""
        store = self._store
        keys = [key for key in store.manifest.activation_keys if key.path in origin.vectors]
        if not self.matches_model(origin):
            return "the store now holds another model"
        if origin.vectors and not keys:
            return "the store lacks the vectors that it was computed from"
        stored_codes = {(codes.activation_key, codes.fingerprint) for codes in store.manifest.codes}
        if any((key, origin.codes[key.path]) not in stored_codes for key in keys if key.path in origin.codes):
            return "the SAE codes that it was computed from were replaced or removed"
        if origin.prompts is None:
            return None
        if origin.prompts != self._prompts_checksum:
            if origin.prompt_count in (None, store.manifest.prompts):
                return "the store's prompts have changed"
            return f"it was computed from {origin.prompt_count:,} prompts, and the store has {store.manifest.prompts:,}"
        if any(store.get_array_checksum(key) != origin.vectors[key.path] for key in keys):
            return "the store's vectors have changed"
        for name, recorded in origin.columns.items():
            checksum = self._get_column_checksum(name)
            if recorded not in (checksum, checksum and checksum.partition(":")[0]):
                return f"column {name!r} {'has changed' if checksum else 'was deleted'}"
        return None

    def _explain_changed_directions(self, origin: Origin) -> str | None:
        for name, fingerprint in origin.directions.items():
            if name not in self._list_names("direction"):
                return f"direction {name!r} was deleted"
            if self._get_fingerprint(name) != fingerprint:
                return f"direction {name!r} was replaced"
            if self._explain_changed_inputs(self.get_direction(name, allow_outdated=True).origin):
                return f"direction {name!r} is outdated"
        for name, recorded in origin.fits.items():
            if (checksum := self._get_fit_checksum(name)) != recorded:
                return f"{name!r} was {'replaced' if checksum else 'deleted'}"
        return None

    @cached_property
    def _prompts_checksum(self) -> str:
        checksums = self._store.manifest.table_checksums
        return compute_checksum({path: checksum for path, checksum in checksums.items() if "prompts/" in path})

    def _get_code_fingerprints(self, parameters: Mapping[str, Any], keys: Sequence[ActivationKey]) -> dict[str, str]:
        """Without `space`, the parameter `sae` names files that an injection loads, and not stored codes."""
        sae, space = parameters.get("sae"), parameters.get("space")
        if space != "codes" and not (sae and space):
            return {}
        return {
            codes.activation_key.path: codes.fingerprint
            for codes in self._store.manifest.codes
            if codes.activation_key in keys and sae in (None, codes.sae)
        }

    def _get_column_checksum(self, name: str) -> str | None:
        """None for a column of the prompt file, which `_prompts_checksum` covers."""
        if self.find_item("column", name):
            return self._load_column(name).checksum
        keys = (key for key in self._store.manifest.measure_keys if key.column == name)
        return next(map(self._store.get_array_checksum, keys), None)

    def _get_fit_checksum(self, name: str) -> str | None:
        with suppress(DamagedStoreError):
            if item := self.find_fit(name):
                vectors = self._get_fingerprint(name) if item.kind == "direction" else None
                return compute_checksum([vectors, item.estimator, item.settings.get("fit")])[:16]
        return None

    def _get_fingerprint(self, name: str) -> str | None:
        if name not in self._fingerprints:
            with suppress(DamagedStoreError):
                item = self.get_direction(name, allow_outdated=True)
                # A probe without vectors is identified by its estimator.
                is_direction = item.kind == "direction"
                self._fingerprints[name] = (
                    compute_direction_fingerprint(*self.read_vectors(item))
                    if is_direction
                    else compute_checksum(item.estimator)[:16]
                )
        return self._fingerprints.get(name)

    def _load_columns(self) -> dict[str, AppliedColumn]:
        try:
            return {name: self._load_column(name) for name in self._list_names("column")}
        except DamagedStoreError:
            if not self.refresh():  # else another process replaced a column after the index was read
                raise
            return self._load_columns()

    def _load_column(self, name: str) -> AppliedColumn:
        if name not in self._columns:
            item = self.find_item("column", name)
            assert item is not None
            has_labels = bool(item.settings.get("has_labels"))
            self._columns[name] = self.rows.apply_cells(name, self.read_cells(item), has_labels)
        return self._columns[name]

    def _list_names(self, namespace: Namespace) -> list[str]:
        names = self._storage.list_names(namespace)
        return names if namespace == "column" else sorted(names)

    def _is_captured(self, name: str) -> bool:
        return name in self._store.manifest.captured_columns

    def _get_layer(self, item: SavedItem) -> ItemLayer:
        found = self._storage.find_item(item.key)
        assert found is not None
        return found[1]

    @contextmanager
    def _explain_corruption(self, key: ItemKey) -> Iterator[None]:
        try:
            yield
        except DamagedStoreError as error:
            raise DamagedStoreError(
                f"Cannot read {key[0]} {key[1]!r} of {self._store.name}: {error}. "
                "Restore that file, or delete the item with results --delete."
            ) from error
