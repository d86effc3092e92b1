"""`sae atlas` and its page, on synthetic codes of Gemma Scope 2's width and sparsity over a million tokens."""

import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from common import Row, run_command
from large import measure_page_load
from scipy.sparse import csr_array

from basinscope.store.codes import compute_source_checksum, write_block
from basinscope.store.opening import open_store
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey, CodeSet, ReconstructionMetrics
from basinscope.store.schema.tokens import TokenTable
from basinscope.store.writing.output_store import lock_output_directory
from basinscope.store.writing.writer import WindowArrays, WindowRequest

_PROMPT_LENGTH, _WINDOW_ROWS, _BLOCK_PROMPTS, _GROUP_COUNT = 128, 64, 1_024, 16
_FEATURE_COUNT, _ACTIVE_COUNT = 262_144, 60
_KEYS = [ActivationKey("last", 0), ActivationKey("all", 0)]


def write_vectors(path: Path, prompt_count: int, width: int) -> None:
    """Random words of five characters, and random vectors."""
    rng, offsets = np.random.default_rng(0), np.arange(prompt_count + 1) * _PROMPT_LENGTH
    ids, words = rng.integers(10_000, size=(prompt_count, _PROMPT_LENGTH)), [f" {n:04}" for n in range(10_000)]
    texts = np.array(["".join(words[token] for token in row) for row in ids.tolist()], object)
    ends = np.tile(5 * np.arange(1, _PROMPT_LENGTH + 1, dtype=np.int32), prompt_count)
    tokens = TokenTable(texts, ids.ravel().astype(np.int32), ends, offsets, np.full(prompt_count, -1, np.int32))
    table = pd.DataFrame({"id": range(prompt_count), "text": texts, "group": np.arange(prompt_count) % _GROUP_COUNT})
    layout = StoreLayout.create(table.astype(str), tokens, _KEYS, width=width, window_rows=_WINDOW_ROWS, provenance={})

    def create_window(request: WindowRequest) -> list[WindowArrays]:
        vectors = rng.standard_normal((len(request.rows), _PROMPT_LENGTH, width), np.float32)
        return [{_KEYS[0]: vectors[:, -1].copy, _KEYS[1]: vectors.reshape(-1, width).view}]

    with lock_output_directory(path, overwrite=False) as output:
        plan = output.prepare(layout)
        plan.run(([request], partial(create_window, request)) for request in plan.list_requests())


def write_codes(path: Path) -> None:
    """Feature frequencies follow a power law. The last features each fire on one token of every prompt of a group."""
    store, rng, row_count = open_store(path), np.random.default_rng(1), _BLOCK_PROMPTS * _PROMPT_LENGTH
    attributes = {"sae": "synthetic", "fingerprint": "0" * 64, "architecture": "jumprelu", "neuronpedia_id": None}
    codes = CodeSet(**attributes, features=_FEATURE_COUNT, tokens="all", layer=0)
    for start in range(0, len(store), _BLOCK_PROMPTS):
        columns = (rng.random((row_count, _ACTIVE_COUNT)) ** 2 * (_FEATURE_COUNT - _GROUP_COUNT)).astype(np.int32)
        columns[5::_PROMPT_LENGTH, 0] = _FEATURE_COUNT - 1 - np.arange(_BLOCK_PROMPTS) % _GROUP_COUNT
        values, row_starts = 1 + rng.standard_exponential(columns.size, np.float32), np.arange(row_count + 1)
        matrix = csr_array((values, columns.ravel(), row_starts * _ACTIVE_COUNT), (row_count, _FEATURE_COUNT))
        matrix.sum_duplicates()
        prompts = range(start, start + _BLOCK_PROMPTS)
        checksum = compute_source_checksum(store, codes, prompts)
        write_block(store.container, codes, prompts.stop, checksum, matrix, np.ones((row_count, 2)))
    for node in codes.get_node_specs():
        store.container.create_node(node)
    codes.source = store.get_array_checksum(codes.activation_key)
    codes.fit = ReconstructionMetrics(
        explained_variance=1, cosine=1, relative_error=0, active_features=_ACTIVE_COUNT, poor=False
    )
    store.manifest.codes.append(codes)
    store.container.write_manifest(store.manifest.to_document())


def generate_rows(prompt_count: int = 8_192, width: int = 64) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        store, page = Path(directory, "run.zarr"), Path(directory, "page.html")
        write_vectors(store, prompt_count, width)
        write_codes(store)
        measurements = run_command("sae", "atlas", store)
        (rows,) = (
            result.rows for result in open_store(store).results.list_current_results() if result.method == "atlas"
        )
        assert set(rows["feature"][:_GROUP_COUNT]) == set(range(_FEATURE_COUNT - _GROUP_COUNT, _FEATURE_COUNT))
        work = f"`sae atlas`, {len(rows):,} features × {prompt_count * _PROMPT_LENGTH:,} tokens"
        yield Row(
            work, command=measurements, remark=f"synthetic codes, {_ACTIVE_COUNT} a token; vectors of width {width}"
        )
        measurements = run_command("report", store, "--out", page)
        load_remark = f"; opens in {measure_page_load(page):.1f} s with no GPU" if shutil.which("chromium") else ""
        yield Row(
            "`report` of that atlas", command=measurements, remark=f"{page.stat().st_size / 1e6:.0f} MB{load_remark}"
        )
