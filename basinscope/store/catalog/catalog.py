"""Saves, replaces and deletes saved items. Each operation applies all of its changes or none."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd

from basinscope import __version__
from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError, InputError, format_choices
from basinscope.core.layers import Layer, Site, format_layers, get_hook_name, parse_hook_name
from basinscope.core.result import to_jsonable
from basinscope.prompts.columns import EXCLUDED_LABEL
from basinscope.store.backends.payloads import encode_payload
from basinscope.store.catalog.items import (
    ANNOTATE_METHOD,
    RESERVED_COLUMNS,
    EncodedItem,
    ItemKey,
    ItemKind,
    Origin,
    SavedItem,
    check_direction_name,
    compute_direction_fingerprint,
)
from basinscope.store.catalog.reading import CatalogReader

Estimator = Mapping[str, np.ndarray]
"""The numeric arrays that a prediction needs, by name."""


class Catalog(CatalogReader):
    """Every method that saves returns notes for the user."""

    def check_column_name(self, name: str, inputs: Mapping[str, Any], *, overwrite: bool = False) -> None:
        """Raise `InputError` unless an analysis whose parameters are `inputs` may save its output as column `name`."""
        name = self._resolve_column_name(name)
        if overwrite:
            return
        if (item := self.find_item("column", name)) is None:
            is_user_column = self._is_captured(name)
        else:
            has_conflicts = self._is_captured(name) and self._load_column(name).conflict_count > 0
            is_user_column = item.origin.method == ANNOTATE_METHOD or item.is_edited or has_conflicts
        if is_user_column:
            raise InputError(f"The store already has your column {name!r}. Choose another --name, or pass --overwrite.")
        fit = self.find_fit(inputs["using"]) if "using" in inputs and not inputs.get("from_store") else None
        if name in self.list_read_columns(inputs) or (fit is not None and fit.key == ("column", name)):
            raise InputError(
                f"This command reads column {name!r}, and would replace it. Choose another --name, or pass --overwrite."
            )

    def save_column(
        self,
        name: str,
        ids: Iterable[object],
        values: Iterable[object],
        origin: Origin,
        *,
        has_labels: bool = True,
        settings: Mapping[str, Any] | None = None,
        estimator: Estimator | None = None,
        overwrite: bool = False,
    ) -> list[str]:
        """Replace column `name` with an analysis's `values`.

        With `has_labels`, `EXCLUDED_LABEL` means missing, and is the value of the prompts that are not in `ids`.
        Otherwise those are empty.
        """
        column = np.full(len(self.rows.keys), EXCLUDED_LABEL if has_labels else "", object)
        column[self.rows.find_rows(ids)] = list(map(str, values))
        with self._edit():
            self.check_column_name(name, origin.parameters, overwrite=overwrite)
            name = self._resolve_column_name(name)
            read_columns = {other: checksum for other, checksum in origin.columns.items() if other != name}
            item = SavedItem(
                kind="column",
                name=name,
                origin=origin.model_copy(update={"columns": read_columns}),
                settings=to_jsonable({**(settings or {}), "has_labels": has_labels}),
            )
            data = self.rows.update_cells(name, None, range(len(column)), column).encode()
            return self._commit([EncodedItem.create(item, data, encode_payload(estimator) if estimator else {})])

    def update_columns(self, table: pd.DataFrame, *, overwrite: bool = False) -> tuple[pd.DataFrame, list[str]]:
        """Save the user's columns of `table`, which is indexed by id. Changing a non-empty value needs `overwrite`.

        Also returns a row for each column with the counts of added, replaced and unchanged values.
        """
        rows, records, changed = self.rows.find_rows(table.index), [], []
        if len(set(map(str.casefold, table.columns))) < len(table.columns):
            raise InputError(f"Two of the columns {format_choices(table.columns)} differ only in case. Rename one.")
        with self._edit():
            current = self.apply_columns(self._store.captured_prompts).iloc[rows].set_axis(table.index)
            for given_name, values in table.items():
                name = self._resolve_column_name(str(given_name))
                previous = current[name] if name in current else pd.Series("", table.index)
                is_changed = values != previous
                replaced_ids = table.index[is_changed & (previous != "")]
                if len(replaced_ids) and not overwrite:
                    first = replaced_ids[0]
                    raise InputError(
                        f"Column {name!r} already has other values for {len(replaced_ids):,} prompt(s): id {first!r} "
                        f"has {format_choices([previous[first]])}, not {format_choices([values[first]])}. "
                        "Rename the column, or pass --overwrite."
                    )
                if is_changed.any():
                    changed.append(self._edit_column(name, rows, values.tolist()))
                counts = int(is_changed.sum()) - len(replaced_ids), len(replaced_ids), int((~is_changed).sum())
                records.append((name, *counts))
            notes = self._commit(changed)
        return pd.DataFrame(records, columns=["column", "added", "replaced", "unchanged"]), notes

    def save_direction(
        self,
        name: str,
        vectors: Mapping[Layer, np.ndarray],
        origin: Origin,
        *,
        site: Site = "resid",
        settings: Mapping[str, Any] | None = None,
        estimator: Estimator | None = None,
        overwrite: bool = False,
    ) -> list[str]:
        """Save a direction, or with no `vectors` a probe that has only an `estimator`.

        `settings["groups"]` is the definition of a computed one, or `settings["definition"]` if it has no groups.
        Without `overwrite`, only an item of the same definition is replaced, and only if it loses no layer.
        """
        check_direction_name(name)
        vectors = {layer: np.asarray(vector, np.float64) for layer, vector in vectors.items()}
        kind: ItemKind = "probe" if estimator and not vectors else "direction"
        item = SavedItem(kind=kind, name=name, origin=origin, settings=to_jsonable(dict(settings or {})))
        data = encode_payload({get_hook_name(layer, site): vector for layer, vector in vectors.items()})
        encoded = EncodedItem.create(item, data, encode_payload(estimator) if estimator else {})
        with self._edit():
            with suppress(DamagedStoreError):  # a corrupt item can be replaced
                if not overwrite and (existing := self.find_item("direction", name)):
                    self._check_replacement(existing, encoded.item, compute_direction_fingerprint(vectors, site))
            return self._commit([encoded])

    def save_basins(self, name: str, settings: Mapping[str, Any], origin: Origin) -> None:
        """Replace the options of the current basins. They also apply after an append."""
        origin = origin.model_copy(update={"prompts": None, "prompt_count": None, "columns": {}})
        item = SavedItem(kind="basins", name=name, origin=origin, settings=to_jsonable(dict(settings)))
        with suppress(DamagedStoreError):  # a corrupt item can be replaced
            if (existing := self.find_item("basins", name)) and existing.settings == item.settings:
                return
        with self._edit():
            self._commit([EncodedItem(item, {}, {})])

    def is_deletable(self, key: ItemKey) -> bool:
        """False for the items inside a read-only store."""
        return self._storage.is_deletable(key)

    def delete_items(self, keys: Collection[ItemKey]) -> None:
        """A captured column, or a read-only store's own item, that one of them replaced is visible again."""
        if keys:
            with self._edit():
                self._storage.commit([], keys)

    def prepare_overwrite(self) -> None:
        """Called under the writer lock, before the store is replaced. Deletes the current basins.

        Items of formats 1 to 3 get the model and the captured values that they apply to, which they did not record.
        """
        if not self.list_keys():
            return
        with self._edit():
            changed = []
            for item in *self.list_items("column"), *self.list_items("direction"):
                with suppress(DamagedStoreError):
                    changed += [self._complete_legacy_item(item)] if item.origin.release is None else []
            deleted = [key for key in self.list_keys() if key[0] == "basins"]
            if changed or deleted:
                self._storage.commit(changed, deleted, has_writer_lock=True)

    def _complete_legacy_item(self, item: SavedItem) -> EncodedItem:
        _, data, estimator = self.encode_item(item)
        if item.kind == "column":
            data = self.rows.update_cells(item.name, self.read_cells(item), [], []).encode()
        origin = item.origin
        if origin.method != ANNOTATE_METHOD and not origin.model and self.explain_outdated(origin) is None:
            item = item.model_copy(update={"origin": origin.model_copy(update={"model": self.describe_model()})})
        return EncodedItem.create(item, data, estimator)

    def _edit_column(self, name: str, rows: np.ndarray, values: Sequence[str]) -> EncodedItem:
        item = self.find_item("column", name)
        data = self.rows.update_cells(name, self.read_cells(item) if item else None, rows, values).encode()
        if item is None:
            origin = Origin(method=ANNOTATE_METHOD, release=__version__)
            return EncodedItem.create(SavedItem(kind="column", name=name, origin=origin), data, {})
        estimator = self.encode_item(item).estimator if item.estimator else {}
        is_edited = item.origin.method != ANNOTATE_METHOD
        return EncodedItem.create(item.model_copy(update={"is_edited": is_edited}), data, estimator)

    def _check_replacement(self, existing: SavedItem, item: SavedItem, fingerprint: str) -> None:
        fix = "Choose another --name, or pass --overwrite."
        if item.origin.vectors:
            is_same = _get_definition(existing) == _get_definition(item)
        else:
            has_same_vectors = existing.kind == item.kind == "probe" or self._get_fingerprint(item.name) == fingerprint
            is_same = not existing.origin.vectors and has_same_vectors and existing.estimator == item.estimator
        if not is_same:
            raise InputError(f"The store has another {existing.kind} named {item.name!r}. {fix}")
        if lost_paths := existing.origin.vectors.keys() - item.origin.vectors.keys():
            layers = format_layers(parse_hook_name(path.rpartition("/")[2]) for path in lost_paths)
            raise InputError(f"{existing.kind.capitalize()} {item.name!r} would lose layer(s) {layers}. {fix}")

    def _resolve_column_name(self, name: str) -> str:
        """The existing column that `name` matches, ignoring case, or else `name` without surrounding whitespace."""
        name, existing = name.strip(), [*self._store.manifest.captured_columns, *self._list_names("column")]
        if not name or name.casefold() in RESERVED_COLUMNS:
            raise InputError(f"{name!r} cannot be the name of an added column. Choose another name.")
        matches = (column for column in existing if column.casefold() == name.casefold())
        return name if name in existing else next(matches, name)

    @contextmanager
    def _edit(self) -> Iterator[None]:
        """The block sees the latest items, and no other writer changes them."""
        with self._storage.lock():
            self.refresh()
            yield
            self.refresh()

    def _commit(self, changed: Sequence[EncodedItem]) -> list[str]:
        changed = [encoded for encoded in changed if not self._is_saved(encoded.item)]
        new_columns = (encoded.item.name for encoded in changed if encoded.item.kind == "column")
        if len({*self._store.manifest.columns, *self._list_names("column"), *new_columns}) > limits.MAX_COLUMNS:
            raise InputError(f"A store holds at most {limits.MAX_COLUMNS:,} columns. Add fewer.")
        if not changed or (directory := self._storage.commit(changed)) is None:
            return []
        names = format_choices(encoded.item.name for encoded in changed)
        return [f"{self._store.name} is read-only, so {names} was saved in {directory}. pack includes it."]

    def _is_saved(self, item: SavedItem) -> bool:
        """Whether the catalog has exactly this item, with valid data."""
        with suppress(DamagedStoreError):
            return self.find_item(*item.key) == item and bool(self.encode_item(item))
        return False


def _get_definition(item: SavedItem) -> object:
    fields = item.settings.get("groups", item.settings.get("definition", {})).items()
    return {name: sorted(value) if isinstance(value, list) else value for name, value in fields if value}
