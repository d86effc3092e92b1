"""Times activation patching of one pair, and causal tracing of many facts, on GPT-2, beside three peers, in float32."""

import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from common import MODELS, Row, get_data_path, run_command, time_call

import basinscope

_PEERS_PYTHON = Path(__file__).parents[1] / ".peers" / "bin" / "python"
_PEERS = {"hooks": "batched hooks", "transformer_lens": "TransformerLens", "nnsight": "nnsight"}
_TEMPLATE = "{} and {} went to the store, {}and {} gave a bottle of milk to"
_FILLER = "where the shelves were full of fresh bread, " + "on Monday, " * 2 + "at noon, "
_ANSWERS = " John", " Mary"
_GRID_PEER_LAYERS, _TRACING_PEER_LAYERS = [3, 8], [5]
"""The layers that the peers are timed on. Each layer costs a peer the same: one whole forward pass for each patch."""
_FACT_TEMPLATES = (
    "The capital of {} is",
    "In {}, the capital city is",
    "The government of {} sits in",
    "The name of the capital of {} is",
    "Visitors to {} arrive in its capital,",
    "Flights to the capital of {} land in",
)
_TRACING_OPTIONS = {"position": "span:country", "source_text_column": "clean", "source_span_column": "clean_country"}


class Workload(NamedTuple):
    title: str
    prompts: pd.DataFrame
    options: dict[str, Any]
    """Those of `inject_patch`."""
    peer_pairs: list[dict[str, Any]]
    """The token ids of each pair, its `matches` of a target and a source position, and each match's `position`."""
    peer_layers: list[int]


def create_grid_workload(model, filler: str) -> Workload:
    """Prompts that differ at their first token share no prefix, which is basinscope's slowest case."""
    texts = [_TEMPLATE.format(first, second, filler, second) for first, second in (("John", "Mary"), ("Mary", "John"))]
    source, target, answer, (against,) = model.tokenizer([*texts, *_ANSWERS])["input_ids"]
    positions = list(range(len(target)))
    pair = {"source": source, "target": target, "answer": answer, "against": against, "positions": positions}
    return Workload(
        f"Patching, GPT-2, 12 layers × {len(target)} tokens",
        pd.DataFrame({"text": texts}),
        {"pairs": [("0", "1")], "target": _ANSWERS[0], "against": _ANSWERS[1]},
        [pair | {"matches": [(position, position) for position in positions]}],
        _GRID_PEER_LAYERS,
    )


def create_facts(count: int) -> pd.DataFrame:
    """Distinct prompts. Each one's source has its template, and the country whose capital is the answer."""
    capitals = pd.read_json(get_data_path("country_capital.json")).drop_duplicates("input")
    country_indices, template_indices = np.divmod(
        np.random.default_rng(0).permutation(len(capitals) * len(_FACT_TEMPLATES))[:count], len(_FACT_TEMPLATES)
    )
    corrupted, clean = (capitals.iloc[indices] for indices in (country_indices - 1, country_indices))
    facts = pd.DataFrame({"country": corrupted["input"].array, "clean_country": clean["input"].array})
    facts = facts.assign(capital=clean["output"].array, template=np.array(_FACT_TEMPLATES)[template_indices])
    return facts.assign(
        text=list(map(str.format, facts["template"], facts["country"], strict=True)),
        clean=list(map(str.format, facts["template"], facts["clean_country"], strict=True)),
    )


def create_tracing_workload(model, count: int) -> Workload:
    """The roles are derived from the template here, so that the peers' values also check basinscope's alignment."""
    facts, pairs = create_facts(count), []
    for fact in facts.itertuples():
        texts = [fact.clean, fact.text, f" {fact.capital}", *fact.template.split(" {}")]
        source, target, answer, prefix, suffix = model.tokenizer(texts)["input_ids"]
        start, stop, shift = len(prefix), len(target) - len(suffix), len(source) - len(target)
        cells = [("before", position, position) for position in range(start)]
        cells += [("span-first", start, start)] if min(stop, stop + shift) - start > 1 else []
        cells += [("span-middle", p, p + shift) for p in range(start + 1 + max(0, -shift), stop - 1)]
        roles = ["span-last", *["after"] * (len(suffix) - 1), "last"]
        cells += [(role, position, position + shift) for position, role in enumerate(roles, stop - 1)]
        pair = {"source": source, "target": target, "answer": answer, "matches": [cell[1:] for cell in cells]}
        pairs.append(pair | {"positions": [cell[0] for cell in cells]})
    options = _TRACING_OPTIONS | {"target_column": "capital", "answer_prefix": " "}
    return Workload(f"Causal tracing, GPT-2, {count} facts × 12 layers", facts, options, pairs, _TRACING_PEER_LAYERS)


def time_patching(model, workload: Workload) -> tuple[pd.DataFrame, float]:
    """Each run gets a new store, so that it misses the cache. The time includes the replay check."""
    with tempfile.TemporaryDirectory() as store:
        basinscope.capture_prompts(workload.prompts, model, store, tokens="last", layer=0)
        return time_call(lambda: basinscope.inject_patch(store, model=model, **workload.options).rows)


def run_peers(workloads: list[Workload], directory: Path) -> None:
    peer_workloads = [{"pairs": workload.peer_pairs, "layers": workload.peer_layers} for workload in workloads]
    (directory / "workloads.json").write_text(json.dumps(peer_workloads), "utf-8")
    for peer in *_PEERS, "block_loop":
        script = Path(__file__).with_name("patching_peers.py")
        subprocess.run([_PEERS_PYTHON, script, peer, MODELS["GPT-2"], directory], check=True)


def check_peer_values(rows: pd.DataFrame, workload: Workload, values: np.ndarray) -> None:
    """`values` has a row for each peer layer, and a column for each match."""
    labels = [(index, position) for index, pair in enumerate(workload.peer_pairs) for position in pair["positions"]]
    cells = pd.DataFrame(values.T, pd.MultiIndex.from_tuples(labels), workload.peer_layers)
    expected = cells.groupby(level=[0, 1]).mean().groupby(level=1).mean()
    actual = rows.pivot(index="position", columns="layer", values="value").loc[expected.index, expected.columns]
    np.testing.assert_allclose(actual, expected, atol=3e-4 * expected.abs().max(axis=None))


def generate_rows() -> Iterator[Row]:
    model = basinscope.load_model(MODELS["GPT-2"], device="cpu")
    workloads = [create_grid_workload(model, ""), create_grid_workload(model, _FILLER)]
    workloads.append(create_tracing_workload(model, 100))
    with tempfile.TemporaryDirectory() as directory:
        run_peers(workloads, Path(directory))
        time_patching(model, workloads[0])  # warm-up
        for index, workload in enumerate(workloads):
            (rows, seconds), peer_seconds = time_patching(model, workload), {}
            for path in Path(directory).glob(f"*-{index}.npz"):
                peer_seconds[path.name.partition("-")[0]], values = np.load(path).values()
                check_peer_values(rows, workload, values)
            fastest = min(_PEERS, key=peer_seconds.get)
            remark = ", ".join(f"{label} {peer_seconds[peer]:.1f} s" for peer, label in _PEERS.items())
            if "block_loop" in peer_seconds:
                remark += f"; a loop over the later blocks only, {peer_seconds['block_loop']:.1f} s"
            remark += f"; peers extrapolated from {len(workload.peer_layers)} of 12 layers"
            yield Row(workload.title, seconds, _PEERS[fastest], float(peer_seconds[fastest]), remark=remark)


def generate_scaling_rows() -> Iterator[Row]:
    """The command's time and peak memory for 100 and for 1,000 facts, at one layer."""
    model, runs = basinscope.load_model(MODELS["GPT-2"], device="cpu"), {}
    options = [part for name, value in _TRACING_OPTIONS.items() for part in (f"--{name.replace('_', '-')}", value)]
    for count in 100, 1_000:
        with tempfile.TemporaryDirectory() as store:
            basinscope.capture_prompts(create_facts(count), model, store, tokens="last", layer=0)
            arguments = [*options, "--target-column", "capital", "--answer-prefix", " ", "--layer", 10]
            runs[count] = run_command("inject", "patch", store, *arguments, "--device", "cpu")
    remark = f"100 facts: {runs[100]['seconds']:.0f} s, {runs[100]['peak (GB)']:.1f} GB"
    yield Row("Causal tracing, GPT-2, 1,000 facts × 1 layer", command=runs[1_000], remark=remark)
