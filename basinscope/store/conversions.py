"""Converts a store to xarray and AnnData objects."""

from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site
from basinscope.store.codes import are_codes_current, read_codes
from basinscope.store.lazy import create_lazy_vectors
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey

_MAX_COPIED_CELL_LENGTH = 100


def build_point_table(store: StoreReader, key: ActivationKey, rows: np.ndarray) -> pd.DataFrame:
    """One row per vector of the prompts at `rows`, indexed by prompt row. A token's id is `PROMPT:POSITION`."""
    prompts = store.prompts.iloc[rows]
    if key.tokens != "all":
        return prompts
    lengths = store.tokens.lengths[rows]
    ids = [
        f"{name}:{position}" for name, length in zip(prompts["id"], lengths, strict=True) for position in range(length)
    ]
    # As objects, the tokens of a prompt share its long cells. An Arrow column would copy them for each token.
    long_columns = [name for name in prompts if prompts[name].str.len().mean() > _MAX_COPIED_CELL_LENGTH]
    prompts = prompts.astype(dict.fromkeys(long_columns, object))
    return prompts.iloc[np.repeat(np.arange(len(prompts)), lengths)].assign(id=ids)


def convert_to_xarray(store: StoreReader, layer: LayerChoice, tokens: str | None, site: Site | None) -> Any:
    import dask.array

    xarray, keys = _import_optional("xarray"), store.resolve_activation_keys(layer, tokens, site)
    rows = np.arange(min(map(store.get_readable_prompts, keys)))
    table, dimensions = build_point_table(store, keys[0], rows), ("layer", "prompt", "hidden")
    columns = {f"{name}_" if name in dimensions else name: ("prompt", table[name].to_numpy(object)) for name in table}
    coordinates = {"layer": pd.Index([key.layer for key in keys]), "prompt": columns.pop("id")[1], **columns}
    vectors = dask.array.stack([create_lazy_vectors(store, key, rows) for key in keys])
    name = "residual" if keys[0].site == "resid" else keys[0].site
    return xarray.DataArray(vectors, coordinates, dimensions, name, _get_attributes(store, keys[0]))


def convert_to_anndata(store: StoreReader, layer: LayerChoice | None, tokens: str | None, site: Site | None) -> Any:
    from scipy.sparse import csr_matrix

    anndata, key = _import_optional("anndata"), store.resolve_activation_key(layer, tokens, site)
    table = build_point_table(store, key, np.arange(store.get_readable_prompts(key))).astype(object)
    code_sets = [
        codes for codes in store.manifest.codes if codes.activation_key == key and are_codes_current(store, codes)
    ]
    return anndata.AnnData(
        store.read_rows(key, None),
        obs=table.drop(columns="id").set_axis(pd.Index(table["id"], dtype=object)),
        var=pd.DataFrame(index=pd.Index(map(str, range(store.get_width(key.site))), dtype=object)),
        obsm={codes.sae: csr_matrix(read_codes(store, codes)[0]) for codes in code_sets},
        uns={**_get_attributes(store, key), "layer": key.layer},
    )


def _get_attributes(store: StoreReader, key: ActivationKey) -> dict[str, str]:
    values = {name: store.provenance.get(name) for name in ("model", "revision", "adapter", "dtype")}
    return {"tokens": key.tokens, **key.site_parameters, **{name: value for name, value in values.items() if value}}


def _import_optional(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f'This needs {name}. Reinstall basinscope with it, as in: pip install ".[notebook]"'
        ) from error
