"""Copies saved items into a packed store."""

from basinscope.store.array_reader import ArrayReader
from basinscope.store.catalog.items import EncodedItem, SavedItem
from basinscope.store.catalog.layers import MemoryLayer, write_index
from basinscope.store.catalog.options import CONDITION_PARAMETERS
from basinscope.store.catalog.reading import CatalogReader
from basinscope.store.catalog.storage import CatalogStorage


def copy_items(source: CatalogReader, copy: ArrayReader, *, has_all_prompts: bool) -> CatalogReader:
    """Write every column's values for the prompts of `copy`, and the other items that are current there.

    Returns the catalog of `copy`, which reads no file, since an archive cannot be read while it is written.
    """
    target = CatalogReader(copy, CatalogStorage(copy, layer := MemoryLayer()))
    for item in source.list_items("column"):
        if (cells := target.rows.select_cells(source.read_cells(item))).rows:
            estimator = source.encode_item(item).estimator if item.estimator and has_all_prompts else {}
            item = item if has_all_prompts else _remove_conditions(item)
            layer.items[item.key] = EncodedItem.create(item, cells.encode(), estimator)
    for item in *source.list_items("direction"), *source.list_items("basins"):
        # An item of other prompts would be outdated in the copy, and could disclose the excluded ones.
        if target.explain_outdated(item) is None:
            _, data, estimator = source.encode_item(item)
            item = item if has_all_prompts else _remove_conditions(item)
            layer.items[item.key] = EncodedItem.create(item, data, estimator)
    if layer.items:
        write_index(copy.container.files, layer.items.values())
    return target


def _remove_conditions(item: SavedItem) -> SavedItem:
    """A condition, or the categories of a column's fit, can quote a value of an excluded prompt."""
    parameters = {name: value for name, value in item.origin.parameters.items() if name not in CONDITION_PARAMETERS}
    origin = item.origin.model_copy(update={"parameters": parameters})
    settings = {name: value for name, value in item.settings.items() if name != "fit" or item.kind != "column"}
    return item.model_copy(update={"origin": origin, "settings": settings})
