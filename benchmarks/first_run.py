"""Times the README's first `report`, and an uncached `inject generate`, beside a bare transformers script.

Each is a new process, so start-up and exit count. The goals are 0.5 and 1.1 times the script's time.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from common import MODELS, Row, run_command, time_call

import basinscope
from basinscope.studies.findings import load_bundled_prompts

_PROMPT, _NEW_TOKEN_COUNT, _REPEAT_COUNT = "The weather today is", 30, 3
_BARE_SCRIPT = f"""
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained({MODELS["GPT-2"]!r})
model = AutoModelForCausalLM.from_pretrained({MODELS["GPT-2"]!r})
inputs = tokenizer({_PROMPT!r}, return_tensors="pt")
tokens = model.generate(**inputs, max_new_tokens={_NEW_TOKEN_COUNT}, do_sample=False)
print(tokenizer.decode(tokens[0]))
"""


def run_bare_script() -> None:
    subprocess.run([sys.executable, "-c", _BARE_SCRIPT], check=True, capture_output=True)


def generate_rows() -> Iterator[Row]:
    bare_seconds, reports, generations = [], [], []
    with tempfile.TemporaryDirectory() as temporary_directory:
        captured = Path(temporary_directory) / "captured.zarr"
        basinscope.capture_prompts(load_bundled_prompts("topics"), MODELS["GPT-2"], captured)
        basinscope.analyze_clusters(captured)
        for repeat in range(_REPEAT_COUNT):  # they alternate, so that other load affects all of them
            store = shutil.copytree(captured, captured.with_name(f"{repeat}.zarr"))  # it has no result of either
            bare_seconds.append(time_call(run_bare_script)[1])
            reports.append(run_command("report", store, "--out", store.with_suffix(".html")))
            basinscope.analyze_direction(store, "group=cooking", "group!=cooking", name="cooking", layer=8)
            options = ["--direction", "cooking", "--layer", 8, "--alpha", 30, "--max-new-tokens", _NEW_TOKEN_COUNT]
            generations.append(run_command("inject", "generate", store, "--prompt", _PROMPT, *options))
    for work, runs in [
        ("The README's `report`, first run, 200 prompts", reports),
        (f"`inject generate`, uncached, GPT-2, {_NEW_TOKEN_COUNT} tokens with and without steering", generations),
    ]:
        best = min(runs, key=lambda run: run["seconds"])
        remark = (
            f"{best['seconds'] / min(bare_seconds):.2f} times a bare transformers script that generates "
            f"{_NEW_TOKEN_COUNT} tokens, which takes {min(bare_seconds):.1f} s"
        )
        yield Row(work, command=best, remark=remark)
