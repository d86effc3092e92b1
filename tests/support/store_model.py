"""An in-memory model of a store and of its saved items, as docs/stores.md describes them."""

from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Item:
    """A saved column, direction or probe."""

    value: dict
    """A column's `(value, replaced captured value)` by `(id, text)`, or a direction's unit vector by layer."""
    definition: tuple | None = None
    """The command and options that computed it. None for a column of `annotate`."""
    read_column: str | None = None
    inputs: tuple | None = None
    """`StoreModel.snapshot_inputs(read_column)` at the time that it was computed."""
    is_edited: bool = False
    fit: tuple | None = None
    """For a column of scores: the name of the direction, and `StoreModel.snapshot_fit(name)` at that time."""
    width: int | None = None
    """For an imported item, which depends only on the model: the width of its vectors."""


@dataclass
class StoreModel:
    captured: pd.DataFrame
    vectors: np.ndarray
    """`[prompts, layers, width]`"""
    is_capture: bool
    is_archive: bool = False
    packed_items: dict = field(default_factory=dict)
    """The items inside an archive, by `(kind, name)`."""
    user_items: dict = field(default_factory=dict)
    """The items that the user can delete. They take precedence."""

    @property
    def items(self):
        return self.packed_items | self.user_items

    @property
    def row_keys(self):
        return list(zip(self.captured["id"], self.captured["text"], strict=True))

    def list_captured_values(self, name):
        return self.captured[name].tolist() if name in self.captured else [""] * len(self.captured)

    def list_values(self, name):
        """A saved value applies while its id has the same text, and no later capture gave it another value."""
        cells = self.items.get(("column", name), Item({})).value
        values = []
        for key, captured in zip(self.row_keys, self.list_captured_values(name), strict=True):
            value, replaced = cells.get(key, (captured, captured))
            values.append(value if captured in ("", replaced) else captured)
        return values

    def build_table(self):
        columns = {name: self.list_values(name) for kind, name in self.items if kind == "column"}
        return self.captured.assign(**{name: row for name, row in columns.items() if any(row) or name in self.captured})

    def is_analysis_column(self, name):
        return self.items.get(("column", name), Item({})).definition is not None

    def list_labels(self, name):
        """The values, with "" for each missing one."""
        is_analysis_column = self.is_analysis_column(name)
        return np.array(["" if is_analysis_column and value == "-1" else value for value in self.list_values(name)])

    def create_cells(self, name, values_by_row):
        keys, captured = self.row_keys, self.list_captured_values(name)
        return {keys[row]: (value, captured[row]) for row, value in values_by_row.items()}

    def snapshot_inputs(self, column):
        values = column and (
            self.list_values(column),
            self.list_labels(column).tolist(),
            ("column", column) in self.items,
        )
        return self.captured.to_dict("list"), self.vectors.tobytes(), values

    def snapshot_fit(self, name):
        item = self.items.get(("direction", name))
        return item and (item.definition, {layer: vector.round(4).tolist() for layer, vector in item.value.items()})

    def is_current(self, kind, name):
        item = self.items[kind, name]
        if item.width:
            return item.width == self.vectors.shape[2]
        if item.fit and item.fit[1] != self.snapshot_fit(item.fit[0]):
            return False
        if kind == "column":
            values = dict(zip(self.row_keys, self.list_values(name), strict=True))
            if any(values.get(key) != value for key, (value, _) in item.value.items()):
                return False
        return item.definition is None or item.inputs == self.snapshot_inputs(item.read_column)

    def pack(self, rows):
        """An archive of the columns' values for `rows`, and of the directions that are current there."""
        archive = StoreModel(self.captured.iloc[rows].reset_index(drop=True), self.vectors[rows], self.is_capture, True)
        for (kind, name), item in self.items.items():
            if kind == "column" and (cells := {key: item.value[key] for key in archive.row_keys if key in item.value}):
                archive.packed_items[kind, name] = replace(item, value=cells)
        for (kind, name), item in self.items.items():
            if item.width == archive.vectors.shape[2] or (
                kind != "column" and item.inputs == archive.snapshot_inputs(item.read_column)
            ):
                archive.packed_items[kind, name] = item
        return archive


def merge_models(models_by_name):
    tables = [
        model.build_table().pipe(lambda table, model=model: table.drop(columns=filter(model.is_analysis_column, table)))
        for model in models_by_name.values()
    ]
    table = pd.concat(tables, ignore_index=True).fillna("")
    sources = np.repeat(list(models_by_name), list(map(len, tables)))
    if table["id"].duplicated().any():
        table["id"] = sources + "/" + table["id"].to_numpy(str)
    source_column = "store"
    while source_column in table:
        source_column = f"merged_{source_column}"
    models = list(models_by_name.values())
    vectors = np.concatenate([model.vectors for model in models])
    return StoreModel(table.assign(**{source_column: sources}), vectors, models[0].is_capture)
