"""Capture of all four sites at every layer in float32, beside TransformerLens's cache of the same."""

import tempfile
import time
from collections.abc import Iterator
from operator import itemgetter
from typing import get_args

import numpy as np
import pandas as pd
import torch
from capture import compute_max_error, load_workloads
from common import MODELS, Row

import basinscope
from basinscope.core.layers import Site, get_hook_name

_SITES = get_args(Site)
_WORKLOAD_SIZES = {"banking77": 160}
_BATCH_SIZES = (16, 32)


def time_capture(model, texts: list[str], sites: tuple[Site, ...]) -> tuple[float, np.ndarray]:
    """The seconds, with tokenizing and writing the store, and `[sites × layers, prompts, width]`."""
    with tempfile.TemporaryDirectory() as directory:
        start = time.perf_counter()
        basinscope.capture_prompts(pd.DataFrame({"text": texts}), model, directory, tokens="last", site=sites)
        seconds, store = time.perf_counter() - start, basinscope.open(directory)
        return seconds, np.stack([store.vectors(layer, site=site) for site in sites for layer in store.layers])


@torch.inference_mode()
def time_transformer_lens(bridge, texts: list[str], batch_size: int) -> tuple[float, np.ndarray]:
    """Batches prompts by length, caches only the four sites, skips the output head, and saves nothing."""
    layer_count = bridge.cfg.n_layers
    hook_names = [get_hook_name(layer, site) for site in _SITES for layer in range(layer_count)]
    start = time.perf_counter()
    prompts = bridge.tokenizer(texts, add_special_tokens=False)["input_ids"]
    states = np.empty((len(hook_names), len(texts), bridge.cfg.d_model), np.float32)
    order = np.argsort(list(map(len, prompts)), kind="stable")
    for offset in range(0, len(texts), batch_size):
        rows = order[offset : offset + batch_size]
        # Padding follows each prompt, so causal attention needs no mask.
        token_ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompts[row]) for row in rows], batch_first=True)
        cache = bridge.run_with_cache(token_ids, names_filter=hook_names, stop_at_layer=layer_count)[1]
        last_tokens = torch.arange(len(rows)), torch.tensor([len(prompts[row]) - 1 for row in rows])
        states[:, rows] = torch.stack([cache[name][last_tokens].flatten(1) for name in hook_names])
    return time.perf_counter() - start, states


def generate_rows() -> Iterator[Row]:
    from transformer_lens.model_bridge import TransformerBridge

    name, workloads = MODELS["GPT-2"], load_workloads()
    model = basinscope.load_model(name, device="cpu")
    bridge = TransformerBridge.boot_transformers(name, device="cpu", dtype=torch.float32)
    time_capture(model, workloads["banking77"][-8:], _SITES)  # loads the weights before any timing
    time_transformer_lens(bridge, workloads["banking77"][-8:], 8)
    for workload, count in _WORKLOAD_SIZES.items():
        texts, title = workloads[workload][:count], f"Capture of four sites, GPT-2, {count:,} {workload}"
        runs = [
            (time_capture(model, texts, _SITES), time_transformer_lens(bridge, texts, batch_size))
            for batch_size in _BATCH_SIZES
        ]
        (seconds, actual), (peer_seconds, expected) = (min(side, key=itemgetter(0)) for side in zip(*runs, strict=True))
        assert compute_max_error(actual, expected) < 1e-4, title
        yield Row(title, seconds, "TransformerLens", peer_seconds)
