"""The public interface of an open store."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from basinscope.core.errors import InputError
from basinscope.core.layers import LayerChoice, Site, format_layers
from basinscope.core.result import render_notebook_html
from basinscope.prompts.selection import RowCondition, RowSelection
from basinscope.store.batches import iter_batches
from basinscope.store.codes import SaeChoice, read_codes, resolve_code_sets
from basinscope.store.conversions import convert_to_anndata, convert_to_xarray
from basinscope.store.directions import find_direction
from basinscope.store.freshness import LatestReader
from basinscope.store.reader import StoreReader, require_single_layer

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

type CodeMatrix = csr_matrix


class Store:
    """Captured activations with their prompts, as `basinscope.open` returns them.

    Every returned value is a copy that was verified against its checksum. `len(store)` is the number of prompts.
    An open store shows what other calls and processes have since saved in it, appended to it or replaced it with.

    Notes
    -----
    The methods share four parameters:

    - `layer` is one stored layer, such as `8` or `"embed"`. None selects the one nearest two thirds of the depth.
    - `tokens` is a stored token choice, such as `"last"` or `"mean"`. None selects `"last"` if it is stored.
    - `site` is `"resid"`, `"attn"`, `"mlp"` or `"heads"`. None selects `"resid"` if it is stored.
    - `rows` is a list of row indices or a boolean mask over `prompts`. None selects every prompt.

    Examples
    --------
    >>> store = basinscope.open("run.zarr")
    >>> store.vectors(8, rows=store.prompts["group"] == "fact")
    """

    def __init__(self, source: LatestReader) -> None:
        self._source = source

    @property
    def _reader(self) -> StoreReader:
        return self._source.check_arrays()

    def __len__(self) -> int:
        return len(self._reader)

    def __repr__(self) -> str:
        name, manifest = self._reader.name, self._reader.manifest
        layers = format_layers(manifest.layers)
        return f"<Store {name}: {manifest.prompts:,} prompts, width {self.width}, layers {layers}>"

    def _repr_html_(self) -> str:
        manifest = self._reader.manifest
        summary = {"model": manifest.provenance.get("model", "imported"), "prompts": len(self), "width": self.width}
        summary |= {"layers": format_layers(manifest.layers), "tokens": ", ".join(manifest.token_choices)}
        summary["sites"] = ", ".join(manifest.sites)
        return render_notebook_html(self._reader.name, summary, self.prompts)

    @property
    def prompts(self) -> pd.DataFrame:
        """The prompt table: `id`, `text` and the other columns, all as strings."""
        return get_reader(self).prompts

    @property
    def layers(self) -> list[int]:
        """The stored layers. `embed` is not listed, and is read only by name."""
        return self._reader.layers

    @property
    def sites(self) -> list[Site]:
        """The stored sites, with the default first."""
        return self._reader.manifest.sites

    @property
    def head_count(self) -> int | None:
        """The number of attention heads in a `"heads"` vector, or None if that site is not stored."""
        heads = self._reader.manifest.heads
        return heads.count if heads else None

    @property
    def width(self) -> int:
        """The dimension of the residual stream."""
        return self._reader.width

    @property
    def provenance(self) -> dict[str, Any]:
        """The model, its revision and fingerprints, and the dtype, device and library versions of the capture."""
        return self._reader.provenance

    def vectors(
        self,
        layer: LayerChoice | None = None,
        tokens: str | None = None,
        rows: RowSelection | None = None,
        *,
        site: Site | None = None,
    ) -> np.ndarray:
        """Read float32 vectors of shape `[prompts, width]`. With `tokens="all"`, there is one row per token.

        A `"heads"` vector is the heads' concatenation, which `.reshape(-1, store.head_count, head_width)` separates.
        """
        return get_reader(self).read_vectors(layer, tokens, rows, site)

    def iter_batches(
        self,
        batch_size: int = 4_096,
        layer: LayerChoice | None = None,
        tokens: str | None = None,
        *,
        site: Site | None = None,
        where: RowCondition | None = None,
        seed: int = 0,
        buffer_bytes: int = 512 << 20,
        skip_first_token: bool = False,
        return_rows: bool = False,
    ) -> Iterator[Any]:
        """Iterate once over the vectors, in shuffled float32 batches of shape `[batch_size, width]`.

        The last batch may be smaller. `where` selects prompts as `"column=value"`. Pass a new `seed` for each epoch.
        Memory holds a shuffle buffer of `buffer_bytes`, and one window of at most 256 prompts.
        With `tokens="all"`, `skip_first_token` omits each prompt's first token, which is an outlier in most models.
        With `return_rows`, each batch is a pair: the vectors, and each one's row index in `prompts`.
        """
        reader = get_reader(self)
        key = reader.resolve_activation_key(layer, tokens, site)
        batches = iter_batches(
            reader,
            key,
            where,
            batch_size,
            seed=seed,
            buffer_bytes=buffer_bytes,
            skip_first_token=skip_first_token,
        )
        return batches if return_rows else (vectors for vectors, _ in batches)

    def codes(
        self,
        layer: LayerChoice | None = None,
        tokens: str | None = None,
        sae: SaeChoice = None,
        *,
        site: Site | None = None,
    ) -> CodeMatrix:
        """Read SAE codes as a CSR matrix of shape `[prompts, features]`. `sae` selects among several at one layer."""
        from scipy.sparse import csr_matrix

        code_sets = resolve_code_sets(get_reader(self), layer, tokens, sae, site)
        require_single_layer([codes.layer for codes in code_sets])
        return csr_matrix(read_codes(self._reader, code_sets[0])[0])

    def direction(self, name: str, layer: LayerChoice | None = None, tokens: str | None = None) -> np.ndarray:
        """Read the unit vector of the saved direction `name`, at the site that it was computed from."""
        direction = find_direction(get_reader(self), name, None)
        site = direction.site if direction.site in self.sites else None
        return direction.get_unit_vector(self._reader.resolve_activation_key(layer, tokens, site).layer)

    def token_ids(self, row: int) -> list[int]:
        """Read the token ids of the prompt at index `row`."""
        if isinstance(row, bool) or not isinstance(row, int | np.integer):
            raise InputError(f"row must be an integer index, not {row!r}.")
        return self._reader.tokens.get_ids(range(self._reader.manifest.prompts)[row])

    def continuations(self, rows: RowSelection | None = None) -> list[str]:
        """Read the text that `generate` decoded after each prompt."""
        return self._reader.read_continuations(rows)

    def trajectories(self, layer: LayerChoice | None = None, rows: RowSelection | None = None) -> list[np.ndarray]:
        """Read each prompt's `[steps, width]` states: one per decoded token, including the end token."""
        return self._reader.read_trajectories(layer, rows)

    def to_xarray(self, layer: LayerChoice = "all", tokens: str | None = None, *, site: Site | None = None) -> Any:
        """Create a lazy DataArray of `(layer, prompt, hidden)`, with the prompt table's columns as coordinates."""
        return convert_to_xarray(get_reader(self), layer, tokens, site)

    def to_anndata(
        self, layer: LayerChoice | None = None, tokens: str | None = None, *, site: Site | None = None
    ) -> Any:
        """Create an AnnData with one layer as `X`, the prompts as `obs`, and that layer's SAE codes in `obsm`."""
        return convert_to_anndata(get_reader(self), layer, tokens, site)


def get_reader(store: Store | StoreReader) -> StoreReader:
    """A `Store` gives the reader that a new process would get. A `StoreReader` is a snapshot for one command."""
    return store._source.check_all() if isinstance(store, Store) else store
