"""Times twelve small sweeps in one `batch` against a single sweep command, including start-up."""

import shlex
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import MODELS, Row, run_command

import basinscope
from basinscope.studies.findings import load_bundled_prompts

_SWEEP_COUNT = 12


def build_sweep_arguments(store: Path, layer: int) -> list[str]:
    options = ["--direction", "end", "--prompt", "The temperature was 98.", "--alphas", "0:62:2", "--metric", "digits"]
    return ["inject", "sweep", str(store), *options, "--layer", str(layer), "--json"]


def generate_rows() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as temporary_directory:
        single_store, batch_store, batch_file = (
            Path(temporary_directory) / name for name in ("single", "batch", "lines.txt")
        )
        basinscope.capture_prompts(
            load_bundled_prompts("prompts").groupby("group").head(4), MODELS["GPT-2"], single_store
        )
        basinscope.analyze_direction(single_store, "group=story", "group=fact", name="end")
        shutil.copytree(single_store, batch_store)  # so that neither run is served the other's cached result
        lines = [shlex.join(build_sweep_arguments(batch_store, layer)) for layer in range(_SWEEP_COUNT)]
        batch_file.write_text("\n".join(lines), encoding="utf-8")
        single = run_command(*build_sweep_arguments(single_store, _SWEEP_COUNT // 2))
        batch = run_command("batch", batch_file)
    remark = f"{batch['seconds'] / single['seconds']:.1f} times one such command, which takes {single['seconds']:.1f} s"
    yield Row(f"`batch` of {_SWEEP_COUNT} sweeps, GPT-2, 32 coefficients each", command=batch, remark=remark)
