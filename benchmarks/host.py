"""Work on the host that limits a GPU, and that any machine can measure."""

import hashlib
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import zarr
from common import MODELS, Row, run_command, time_alternately
from transformers import AutoModel
from zarr.codecs import BloscCodec, Crc32cCodec

import basinscope
from basinscope.model.engine.attention import AttentionPlan
from basinscope.model.engine.attention_backend import AttentionOptions
from basinscope.model.engine.recorder import ActivationBuffer
from basinscope.model.engine.token_tree import TokenTree
from basinscope.model.requests import Request
from basinscope.store.backends.files import DirectoryBackend
from basinscope.store.backends.zarr_container import ZarrContainer
from basinscope.store.schema.layout import StoreLayout
from basinscope.store.schema.manifest import ActivationKey
from basinscope.store.writing.writer import StoreWriter

_WINDOW_ROWS = 256


def benchmark_planning() -> Row:
    """The token trees of four passes, and their attention with and without Gemma 3's sliding window."""
    prompts = np.random.default_rng(0).integers(50_000, size=(8, 3_200)).tolist()

    def plan_passes() -> None:
        for start in range(0, len(prompts), 2):
            tree = TokenTree([Request([2, *prompt], layers=[61]) for prompt in prompts[start : start + 2]], 62)
            for window in 0, 1_024:
                options = AttentionOptions(window, 1.0, 0.0, None)
                AttentionPlan(tree, tree.select_nodes(0)[0], options, torch.empty(0, 32, 128), 128)

    return Row("Planning 8 prompts of 3,200 tokens", time_alternately({"": plan_passes}, 3)[""])


def benchmark_long_capture() -> Row:
    name, text = MODELS["SmolLM2"], "The committee met again on day {} to review the harbour's accounts. "
    model, network = basinscope.load_model(name, device="cpu"), AutoModel.from_pretrained(name, dtype=torch.float32)
    texts = ["".join(map(text.format, range(start, start + 500))) for start in (0, 500)]
    prompts = [token_ids[:5_000] for token_ids in model.tokenizer(texts)["input_ids"]]
    table, outputs = pd.DataFrame({"text": model.tokenizer.batch_decode(prompts)}), {}

    def capture(table: pd.DataFrame) -> None:
        with tempfile.TemporaryDirectory() as directory:
            basinscope.capture_prompts(table, model, directory, tokens="last")
            outputs["actual"] = basinscope.open(directory).vectors(20)

    @torch.inference_mode()
    def run_transformers() -> None:
        states = [network(torch.tensor([ids]), use_cache=False, output_hidden_states=True) for ids in prompts]
        outputs["expected"] = np.array([output.hidden_states[21][0, -1] for output in states])

    capture(pd.DataFrame({"text": ["Loads the weights"]}))
    seconds = time_alternately({"ours": partial(capture, table), "peer": run_transformers}, 2)
    assert np.linalg.norm(outputs["actual"] - outputs["expected"]) < 1e-4 * np.linalg.norm(outputs["expected"])
    return Row("Capture, SmolLM2, 2 prompts of 5,000 tokens", seconds["ours"], "plain transformers", seconds["peer"])


def measure_cpu_time(function: Callable[[], object]) -> float:
    start = time.process_time()
    function()
    return time.process_time() - start


def benchmark_writing(prompt_count: int = 1_024, layer_count: int = 33, width: int = 4_096) -> Row:
    """From bfloat16 states on the host to committed chunks, beside zarr's own writer with zstd and SHA-256."""
    states = torch.randn(layer_count, _WINDOW_ROWS, width).bfloat16()
    buffer, rows = ActivationBuffer(states, range(1, layer_count + 1), states.dtype), np.arange(_WINDOW_ROWS)
    keys = [ActivationKey("last", layer) for layer in range(layer_count)]
    table = pd.DataFrame({"id": np.arange(prompt_count).astype(str), "text": ""})
    layout = StoreLayout.create(table, None, keys, width=width, window_rows=_WINDOW_ROWS, compressor="lz4")

    def write_store(directory: Path) -> None:
        writer = StoreWriter(ZarrContainer(DirectoryBackend(directory)), layout)
        for window in range(prompt_count // _WINDOW_ROWS):
            writer.commit_window(window, {key: partial(buffer.read, key.layer, rows) for key in keys})

    def write_with_zarr(directory: Path) -> None:
        codecs = [BloscCodec(cname="zstd", clevel=1, shuffle="shuffle", blocksize=256 << 10), Crc32cCodec()]
        options = {"shape": (prompt_count, width), "chunks": (_WINDOW_ROWS, width), "compressors": codecs}
        for layer in range(layer_count):
            array = zarr.create_array(directory / str(layer), dtype="float32", **options)
            for start in range(0, prompt_count, _WINDOW_ROWS):
                array[start : start + _WINDOW_ROWS] = values = states[layer].float().numpy()
                hashlib.sha256(values.data).hexdigest()

    with tempfile.TemporaryDirectory() as directory:
        seconds = measure_cpu_time(partial(write_store, Path(directory, "store")))
        peer_seconds = measure_cpu_time(partial(write_with_zarr, Path(directory, "peer")))
        size = sum(path.stat().st_size for path in Path(directory, "store").rglob("c.*"))
    remark = f"CPU time; {size / (prompt_count * layer_count * width):.2f} bytes a value"
    title = f"Writing {prompt_count:,} × {layer_count} × {width:,} bfloat16 values"
    return Row(title, seconds, "zarr with zstd and SHA-256", peer_seconds, remark=remark)


def benchmark_cached_injection() -> Row:
    with tempfile.TemporaryDirectory() as directory:
        table = pd.DataFrame({"id": ["a", "b"], "text": ["The house was big", "The house was in"]})
        basinscope.capture_prompts(table, MODELS["GPT-2"], directory)
        first, cached = (run_command("inject", "interpolate", directory, "--pair", "a", "b") for _ in range(2))
    remark = f"{cached['seconds'] / first['seconds']:.2f} times its first run, which takes {first['seconds']:.0f} s"
    return Row("`inject interpolate`, GPT-2, cached", command=cached, remark=remark)


def generate_rows() -> Iterator[Row]:
    yield benchmark_planning()
    yield benchmark_writing()
    yield benchmark_long_capture()
    yield benchmark_cached_injection()
