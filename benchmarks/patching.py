"""Times a full layer × position grid of activation patching on GPT-2, beside three peers, in float32."""

import json
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from common import MODELS, Row

import basinscope

_PEERS_PYTHON = Path(__file__).parents[1] / ".peers" / "bin" / "python"
_PEERS = {"hooks": "batched hooks", "transformer_lens": "TransformerLens", "nnsight": "nnsight"}
_TEMPLATE = "{} and {} went to the store, {}and {} gave a bottle of milk to"
_FILLER = "where the shelves were full of fresh bread, " * 5 + "on Monday, "
_ANSWERS = " John", " Mary"


class Workload(NamedTuple):
    label: str
    source: str
    target: str
    peer_layers: list[int]
    """The layers that the peers are timed on. Each costs a peer one whole forward pass."""
    repeats: int


# Prompts that differ at their first token share no prefix, which is basinscope's slowest case.
_WORKLOADS = [
    Workload(
        "16 tokens",
        _TEMPLATE.format("John", "Mary", "", "Mary"),
        _TEMPLATE.format("Mary", "John", "", "John"),
        list(range(12)),
        3,
    ),
    Workload(
        "16 tokens, 9 of them a shared prefix",
        "After John and Mary went to the store, Mary gave a bottle of milk to",
        "After John and Mary went to the store, John gave a bottle of milk to",
        [3, 8],
        3,
    ),
    Workload(
        "64 tokens",
        _TEMPLATE.format("John", "Mary", _FILLER, "Mary"),
        _TEMPLATE.format("Mary", "John", _FILLER, "John"),
        [3, 8],
        1,
    ),
]


def time_patching(model, workload: Workload) -> tuple[float, np.ndarray]:
    """Each run gets a new store, so that it misses the cache. The time includes the replay check."""
    prompts = pd.DataFrame({"id": ["source", "target"], "text": [workload.source, workload.target]})
    with tempfile.TemporaryDirectory() as store:
        basinscope.capture_prompts(prompts, model, store, tokens="last")
        start = time.perf_counter()
        result = basinscope.inject_patch(store, [prompts["id"]], target=_ANSWERS[0], against=_ANSWERS[1], model=model)
        return time.perf_counter() - start, result.rows["value"].to_numpy().reshape(model.block_count, -1)


def run_peers(model, directory: Path) -> None:
    answers = [model.tokenizer(answer)["input_ids"][0] for answer in _ANSWERS]
    workloads = [
        {name: model.tokenizer(getattr(workload, name))["input_ids"] for name in ("source", "target")}
        | {"layers": workload.peer_layers, "answers": answers}
        for workload in _WORKLOADS
    ]
    (directory / "workloads.json").write_text(json.dumps(workloads))
    for peer in *_PEERS, "block_loop":
        script = Path(__file__).with_name("patching_peers.py")
        subprocess.run([_PEERS_PYTHON, script, peer, MODELS["GPT-2"], directory], check=True)


def generate_rows() -> Iterator[Row]:
    model = basinscope.load_model(MODELS["GPT-2"], device="cpu")
    with tempfile.TemporaryDirectory() as directory:
        run_peers(model, Path(directory))
        for index, workload in enumerate(_WORKLOADS):
            runs = [time_patching(model, workload) for _ in range(workload.repeats)]
            (seconds, actual), peer_seconds = min(runs, key=lambda run: run[0]), {}
            assert workload.label.startswith(f"{actual.shape[1]} tokens"), actual.shape
            for peer in *_PEERS, "block_loop":
                peer_seconds[peer], expected = np.load(Path(directory, f"{peer}-{index}.npz")).values()
                np.testing.assert_allclose(actual[workload.peer_layers], expected, atol=2e-3, err_msg=peer)
            fastest = min(_PEERS, key=peer_seconds.get)
            remark = ", ".join(f"{label} {peer_seconds[peer]:.1f} s" for peer, label in _PEERS.items())
            remark += f"; a loop over the later blocks only, {peer_seconds['block_loop']:.1f} s"
            if len(workload.peer_layers) < model.block_count:
                remark += f"; peers extrapolated from layers {' and '.join(map(str, workload.peer_layers))}"
            title = f"Patching, GPT-2, 12 layers × {workload.label}"
            yield Row(title, seconds, _PEERS[fastest], float(peer_seconds[fastest]), remark=remark)
