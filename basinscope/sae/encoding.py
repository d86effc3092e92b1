"""`sae encode`: encodes stored vectors with an SAE, and commits the codes in blocks of windows."""

import os
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import batched, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from basinscope.core.cluster import LIBRARY_MEMORY_BYTES, current_cluster, get_worker_resource
from basinscope.core.docstrings import document_parameters
from basinscope.core.errors import DamagedStoreError, InputError
from basinscope.core.progress import track_progress
from basinscope.core.result import Result
from basinscope.model import require_model_extra
from basinscope.sae import find_sae
from basinscope.sae.reconstruction import measure_reconstruction
from basinscope.store.codes import are_codes_current, compute_source_checksum, read_block, read_codes, write_block
from basinscope.store.lazy import StoreAddress, read_vectors
from basinscope.store.opening import StoreLike, open_store
from basinscope.store.operations.verification import are_codes_valid
from basinscope.store.outliers import read_outlier_mask
from basinscope.store.reader import StoreReader
from basinscope.store.schema.manifest import ActivationKey, CodeSet, ReconstructionMetrics
from basinscope.store.schema.token_choices import is_mean_choice
from basinscope.store.writing.cleanup import remove_store_files
from basinscope.store.writing.output_store import lock_output_directory

if TYPE_CHECKING:
    from basinscope.sae.encoder import SaeEncoder
    from basinscope.sae.files import SaeFiles

type SaeNames = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

MEAN_TOKENS_ERROR = (
    "An SAE reads single tokens, never a mean. Use --tokens last, -N, last-user, span-end:COLUMN or all."
)
_WINDOWS_PER_BLOCK = 16


@document_parameters
def sae_encode(
    store: StoreLike,
    sae: SaeNames,
    *,
    tokens: str | Sequence[str] | None = None,
    allow_other_model: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    progress: bool = False,
) -> Result:
    """Store each SAE's codes of the layer and site that it reads. Calling it again resumes, repairs or updates them.

    Parameters
    ----------
    store
        A store's directory, or an open `Store` of one.
    sae
        A sae-lens or Gemma Scope 2 directory, a sae-lens `release:id`, or a list of them. One that was trained with
        BOS needs prompts that start with it, which for GPT-2 and Pythia means `capture --bos`.
    tokens
        The token choices to encode, one or a list. None selects every stored one that is not a mean.
    overwrite
        Replace the codes of a different SAE with the same name.

    Returns
    -------
    Result
        One row per SAE and token choice, with the columns `layer`, `site`, `tokens`, `sae`, `features`,
        `neuronpedia_id`, `explained_variance`, `cosine`, `relative_error`, `active_features`, `poor` and
        `prompts_encoded`.

    Examples
    --------
    >>> basinscope.capture_prompts("prompts.csv", "openai-community/gpt2", "run.zarr", layer=7, bos=True)
    >>> basinscope.sae_encode("run.zarr", "gpt2-small-res-jb:blocks.8.hook_resid_pre").rows
    """
    reader = open_store(store, reload=True)
    if not Path(reader.location).is_dir():
        raise InputError(f"Codes are written to a store's directory, and {reader.name} is not one. Unzip a .zip of it.")
    token_choices = list(map(reader.resolve_token_choice, [tokens] if isinstance(tokens, str) else tokens or ()))
    saes = find_saes(sae)
    for files in saes:
        width = reader.get_width(reader.resolve_site(files.site))
        files.require_compatible(width, reader.provenance, allow_other_model=allow_other_model)
        if reader.manifest.token_count:  # imported vectors have no tokens
            files.require_bos(reader.tokens, reader.manifest.options)
    with require_model_extra():
        from basinscope.model.devices import choose_device
    device = device if current_cluster.get() else choose_device(device)
    with lock_output_directory(reader.location, overwrite=False) as output:
        locked_store = output.open_finished_store()
        locked_store.name = reader.name
        jobs = plan_encoding(
            locked_store.manifest.activation_keys, locked_store.manifest.codes, saes, token_choices, overwrite=overwrite
        )
        return encode_all(locked_store, jobs, device, progress)


def find_saes(names: SaeNames | None) -> list[SaeFiles]:
    return [find_sae(name) for name in ([names] if isinstance(names, str | os.PathLike) else names or ())]


def plan_encoding(
    keys: Sequence[ActivationKey],
    stored: Sequence[CodeSet],
    saes: Sequence[SaeFiles],
    tokens: Sequence[str],
    *,
    overwrite: bool,
) -> list[tuple[SaeFiles, list[ActivationKey]]]:
    """Return the arrays that each SAE encodes: those of `tokens`, or by default every token choice but the means."""
    if any(map(is_mean_choice, tokens)):
        raise InputError(MEAN_TOKENS_ERROR)
    jobs = []
    for index, files in enumerate(saes):
        selected_keys = [
            key for key in keys if (key.layer, key.site) == (files.layer, files.site) and not is_mean_choice(key.tokens)
        ]
        selected_keys = [key for key in selected_keys if not tokens or key.tokens in tokens]
        missing = sorted(set(tokens) - {key.tokens for key in selected_keys})
        if missing or not selected_keys:
            choice = missing[0] if missing else "last"
            site_option = "" if files.site == "resid" else f" --site {files.site}"
            raise InputError(
                f"SAE {files.name!r} reads layer {files.layer}, where the store has no{site_option} --tokens {choice}. "
                f"Add it with capture --append --layer {files.layer}{site_option} --tokens {choice}, or import vectors "
                "as that layer."
            )
        if any(files.has_name_collision(other.name, other.layer, other.fingerprint) for other in saes[:index]):
            raise InputError(f"Two SAEs of layer {files.layer} are named {files.name!r}. Rename one directory.")
        if not overwrite and any(
            files.has_name_collision(codes.sae, codes.layer, codes.fingerprint) for codes in stored
        ):
            raise InputError(
                f"The store has the codes of another SAE named {files.name!r}, with other weights or settings. "
                "Rename this SAE's directory, or pass --overwrite to replace them."
            )
        jobs.append((files, selected_keys))
    return jobs


def encode_all(
    store: StoreReader, jobs: Sequence[tuple[SaeFiles, list[ActivationKey]]], device: str, progress: bool
) -> Result:
    """The caller must hold the store's lock. One SAE is loaded at a time, and only if codes are missing."""
    from basinscope.model.devices import release_memory

    rows, notes = [], []
    for files, keys in jobs:
        load_encoder = cache(partial(files.load, device))
        for key in keys:
            codes = _get_or_create_code_set(store, files, key)
            encoded_count = 0
            if not (are_codes_current(store, codes) and are_codes_valid(store, codes)):
                encoded_count = _encode_array(store, codes, files, load_encoder, device, progress)
            elif (fit := _measure_fit(store, codes, files)) != codes.fit:  # earlier releases included outliers
                codes.fit = fit
                _write_manifest(store)
            rows.append({**codes.describe(), "prompts_encoded": encoded_count})
            notes += codes.get_warnings()
            if codes.sae != files.name:
                notes.append(f"SAE {files.name} is already stored. Select its codes with --sae {codes.sae}.")
        if load_encoder.cache_info().currsize:
            notes += load_encoder().notes
            load_encoder.cache_clear()
            release_memory()
        stale = [old for old in store.manifest.codes if files.has_name_collision(old.sae, old.layer, old.fingerprint)]
        notes += remove_codes(store, stale)
    return Result("encode", pd.DataFrame(rows), {"store": store.name, "notes": notes})


def remove_codes(store: StoreReader, code_sets: Sequence[CodeSet]) -> list[str]:
    """Delete `code_sets` from the store, and return a note for each."""
    if code_sets:
        store.manifest.codes = [codes for codes in store.manifest.codes if codes not in code_sets]
        _write_manifest(store)
    for codes in code_sets:
        remove_store_files(Path(store.location), codes.path)
    return [f"Removed the old codes of {codes.sae} at layer {codes.layer}." for codes in code_sets]


def _get_or_create_code_set(store: StoreReader, files: SaeFiles, key: ActivationKey) -> CodeSet:
    """Return the manifest's entry for these codes, or a new one that is not yet in the manifest."""
    for codes in store.manifest.codes:
        if (codes.activation_key, codes.fingerprint) == (key, files.fingerprint):
            return codes
    attributes = {name: getattr(files, name) for name in ("fingerprint", "architecture", "neuronpedia_id", "features")}
    return CodeSet(sae=files.name, tokens=key.tokens, layer=key.layer, site=key.site, **attributes)


def _encode_array(
    store: StoreReader,
    codes: CodeSet,
    files: SaeFiles,
    load_encoder: Callable[[], SaeEncoder],
    device: str,
    progress: bool,
) -> int:
    from scipy.sparse import vstack

    manifest, key = store.manifest, codes.activation_key
    codes.blocks, codes.source, codes.fit = codes.blocks[: _count_valid_blocks(store, codes)], None, None
    committed_count = codes.prompts
    if codes in manifest.codes:
        _write_manifest(store)
    rows, step = range(committed_count, manifest.prompts), manifest.window_rows
    windows = map(np.array, batched(rows, step, strict=False))
    if cluster := current_cluster.get():
        if "cpu" in cluster.run_on_each_worker(_resolve_device, device):
            cluster.require_memory(8 * files.features * files.width + LIBRARY_MEMORY_BYTES, f"SAE {files.name!r}")
        job = partial(_encode_on_worker, files.source, files.fingerprint, device, StoreAddress.from_store(store), key)
        encoded = cluster.stream((partial(job, window) for window in windows), ordered=True)
    else:
        encoded = (load_encoder().encode(store.read_rows(key, window)) for window in windows)
    with track_progress(f"Encoding layer {codes.layer}", len(rows), progress) as progress_callback:
        for start, stop in pairwise([*rows[:: _WINDOWS_PER_BLOCK * step], rows.stop]):
            window_results = []
            for window_start in range(start, stop, step):
                window_results.append(next(encoded))
                progress_callback(min(step, stop - window_start))
            matrices, row_metrics = zip(*window_results, strict=True)
            source = compute_source_checksum(store, codes, range(start, stop))
            write_block(
                store.container, codes, stop, source, vstack(matrices, format="csr"), np.concatenate(row_metrics)
            )
            if codes not in manifest.codes:
                manifest.codes.append(codes)
            _write_manifest(store)
    for node in codes.get_node_specs():
        store.container.create_node(node)
    codes.source = store.get_array_checksum(key)
    codes.fit = _measure_fit(store, codes, files)
    _write_manifest(store)
    return len(rows)


def _measure_fit(store: StoreReader, codes: CodeSet, files: SaeFiles) -> ReconstructionMetrics:
    key, rows = codes.activation_key, np.arange(store.manifest.prompts)
    is_inlier = ~read_outlier_mask(store, key, rows)
    return measure_reconstruction(store, key, rows, is_inlier, files.is_centered, *read_codes(store, codes))


def _resolve_device(device: str) -> str:
    from basinscope.model.devices import choose_device

    return choose_device(device)


def _encode_on_worker(
    source: str, fingerprint: str, device: str, address: StoreAddress, key: ActivationKey, rows: np.ndarray
) -> tuple[Any, np.ndarray]:
    def load_encoder() -> SaeEncoder:
        if (files := find_sae(source)).fingerprint != fingerprint:
            raise InputError(f"A worker has another SAE at {source}. Put it on a file system that all workers share.")
        return files.load(_resolve_device(device))

    return get_worker_resource((fingerprint, device), load_encoder).encode(read_vectors(address, key, rows))


def _count_valid_blocks(store: StoreReader, codes: CodeSet) -> int:
    """Count the leading blocks that are valid and whose source vectors are unchanged."""
    start = 0
    for index, block in enumerate(codes.blocks):
        try:
            if not start < block.prompts <= store.manifest.prompts:
                return index
            if compute_source_checksum(store, codes, range(start, block.prompts)) != block.source:
                return index
            read_block(store.container, codes, index)
        except DamagedStoreError:
            return index
        start = block.prompts
    return len(codes.blocks)


def _write_manifest(store: StoreReader) -> None:
    store.container.write_manifest(store.manifest.to_document())
