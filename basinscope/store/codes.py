"""SAE codes in a store: selecting a code set, and reading and writing its blocks."""

import os
from pathlib import PurePath
from typing import TYPE_CHECKING

import numpy as np

from basinscope.core import limits
from basinscope.core.errors import DamagedStoreError, InputError, format_choices
from basinscope.core.hook_point import parse_site
from basinscope.core.layers import LayerChoice, Site
from basinscope.store.backends.container import Container, read_incrementally
from basinscope.store.reader import StoreReader
from basinscope.store.schema.checksums import compute_checksum
from basinscope.store.schema.manifest import CodeBlock, CodeSet
from basinscope.store.schema.token_choices import parse_token_choice

if TYPE_CHECKING:
    from scipy.sparse import csr_array


SaeChoice = str | os.PathLike[str] | None


def resolve_code_sets(
    store: StoreReader, layer: LayerChoice | None, tokens: str | None, sae: SaeChoice, site: Site | None = "resid"
) -> list[CodeSet]:
    """One code set per selected layer. `sae` is a stored name, its last component, or a prefix of a fingerprint."""
    candidates = store.manifest.codes
    if not candidates:
        raise InputError(f"{store.name} has no SAE codes. Add them with sae encode.")
    if sae is not None and not (candidates := [codes for codes in candidates if _matches_sae(codes, os.fspath(sae))]):
        stored = format_choices(dict.fromkeys(codes.sae for codes in store.manifest.codes))
        raise InputError(f"The store has no codes of SAE {os.fspath(sae)!r}, only of {stored}. Use sae encode.")
    sites = [stored for stored in store.manifest.sites if any(codes.site == stored for codes in candidates)]
    site = sites[0] if site is None and sites else parse_site(site or "resid")
    if not (candidates := [codes for codes in candidates if codes.site == site]):
        raise InputError(f"There are no codes for --site {site}, only for {format_choices(sites)}. Use sae encode.")
    choices = [choice for choice in store.manifest.token_choices if any(codes.tokens == choice for codes in candidates)]
    choice = choices[0] if tokens is None and choices else parse_token_choice(tokens or "last")
    if choice not in choices:
        raise InputError(
            f"There are no codes for --tokens {choice}, only for {format_choices(choices)}. Use sae encode."
        )
    candidates = [codes for codes in candidates if codes.tokens == choice]
    selected = []
    for selected_layer in store.resolve_layers([codes.layer for codes in candidates], layer, "the set of codes"):
        if len(at_layer := [codes for codes in candidates if codes.layer == selected_layer]) > 1:
            names = format_choices(codes.sae for codes in at_layer)
            raise InputError(f"Layer {selected_layer} has the codes of {names}. Pick one with --sae.")
        selected += at_layer
    return selected


def _matches_sae(codes: CodeSet, sae: str) -> bool:
    names = codes.sae, codes.sae.partition(":")[2]
    return sae in names or PurePath(sae).name in names or (len(sae) >= 8 and codes.fingerprint.startswith(sae))


def are_codes_current(store: StoreReader, codes: CodeSet) -> bool:
    """Whether the codes are finished, and were encoded from the store's current vectors."""
    return codes.prompts == store.manifest.prompts and codes.source == store.get_array_checksum(codes.activation_key)


def describe_unusable_codes(codes: CodeSet) -> str:
    state = "are unfinished" if codes.source is None else "date from before the store changed"
    return f"The codes of {codes.sae} at layer {codes.layer} {state}. Run sae encode again"


def read_codes(store: StoreReader, codes: CodeSet, prompts: np.ndarray | None = None) -> tuple[csr_array, np.ndarray]:
    """The codes, and each row's squared error and cosine, for the row indices `prompts` or for all prompts."""
    from scipy.sparse import vstack

    if not are_codes_current(store, codes):
        raise DamagedStoreError(f"{describe_unusable_codes(codes)}.")
    limits.require_memory(16 * (codes.entries + codes.rows), f"Reading {codes.path}")
    try:
        if codes.rows != (store.manifest.token_count if codes.tokens == "all" else store.manifest.prompts):
            raise DamagedStoreError(f"{codes.path} has the wrong number of rows")
        matrices, fits = zip(*(read_block(store.container, codes, i) for i in range(len(codes.blocks))), strict=True)
    except DamagedStoreError as error:
        raise DamagedStoreError(f"{store.name} is corrupt: {error}. Run sae encode again to repair it.") from error
    matrix, fit = vstack(matrices, format="csr"), np.concatenate(fits)
    if prompts is None:
        return matrix, fit
    rows = store.tokens.get_token_rows(prompts) if codes.tokens == "all" else prompts
    return matrix[rows], fit[rows]


def read_block(container: Container, codes: CodeSet, index: int) -> tuple[csr_array, np.ndarray]:
    from scipy.sparse import csr_array, get_index_dtype

    block, specs = codes.blocks[index], codes.get_array_specs()
    first_row, first_entry = (codes.blocks[index - 1].rows, codes.blocks[index - 1].entries) if index else (0, 0)
    spans = [*[(first_entry, block.entries)] * 2, (first_row, block.rows + 1), (first_row, block.rows)]
    data, indices, indptr, fit = arrays = [
        read_incrementally(container.read, spec, *span) for spec, span in zip(specs, spans, strict=True)
    ]
    try:
        if compute_checksum(list(map(compute_checksum, arrays))) != block.checksum:
            raise ValueError("it does not match its checksum")
        indptr = indptr - first_entry
        indptr = indptr.astype(get_index_dtype(indptr, check_contents=True))  # int64 would widen `indices` too
        matrix = csr_array((data, indices, indptr), shape=(len(fit), codes.features))
        matrix.check_format()  # SciPy's compiled code does not check bounds
    except ValueError as error:
        raise DamagedStoreError(f"block {index} of {codes.path} is corrupt ({error})") from error
    return matrix, fit


def compute_source_checksum(store: StoreReader, codes: CodeSet, prompts: range) -> str:
    """The checksum of the vectors of `prompts`, which must consist of whole windows."""
    window_rows = store.manifest.window_rows
    windows = range(prompts.start // window_rows, -(-prompts.stop // window_rows))
    return compute_checksum(
        [store.read_commit_record(window).get(codes.activation_key.path, (0, ""))[1] for window in windows]
    )


def write_block(
    container: Container, codes: CodeSet, prompt_count: int, source_checksum: str, matrix: csr_array, fit: np.ndarray
) -> None:
    """Append a block that ends after `prompt_count` prompts. Writing the manifest commits it."""
    first_row, first_entry = codes.rows, codes.entries
    indptr = first_entry + matrix.indptr.astype(np.int64)
    arrays = [matrix.data.astype(np.float32), matrix.indices.astype(np.int32), indptr, fit.astype(np.float32)]
    codes.blocks.append(
        CodeBlock(
            prompts=prompt_count,
            rows=first_row + len(fit),
            entries=first_entry + matrix.nnz,
            source=source_checksum,
            checksum=compute_checksum(list(map(compute_checksum, arrays))),
        )
    )
    starts = first_entry, first_entry, first_row, first_row
    for spec, start, values in zip(codes.get_array_specs(), starts, arrays, strict=True):
        container.create_node(spec)
        # The previous block's last chunk is replaced atomically by a longer one with the same prefix.
        chunk_start = start - start % spec.chunk_rows
        prefix = read_incrementally(container.read, spec, chunk_start, start)
        container.write(spec, chunk_start, np.concatenate([prefix, values]))
