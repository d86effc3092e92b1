"""A cached injection result is served without torch, and only for the model that computed it."""

import json
import shutil
import subprocess
import sys

import pytest

import basinscope
from basinscope import InputError
from basinscope.injection import model_identity, session
from tests.support.tiny_models import create_byte_tokenizer, save_checkpoint
from tests.support.tiny_saes import save_sae

STEERING_OPTIONS = "--direction ab --prompt Hello --layer 2"
COMMANDS = {
    "sweep": f"{STEERING_OPTIONS} --alphas 0,2 --target a",
    "threshold": f"{STEERING_OPTIONS} --above 0.1",
    "controls": f"{STEERING_OPTIONS} --alpha 2 --draws 2",
    "swap": STEERING_OPTIONS,
    "damp": "--prompt Hello --layer 2 --factors 0.5",
    "heads": f"{STEERING_OPTIONS} --alpha 2",
    "components": f"{STEERING_OPTIONS} --alpha 2",
    "cross": f"{STEERING_OPTIONS} --direction ac --alpha 2",
    "dominance": "--direction ab --prompt Hello --layer 1,2 --alpha 2 --above 0.1",
    "temperature": f"{STEERING_OPTIONS} --above 0.1",
    "generate": "--direction ab --where group=a --layer 2 --alpha 2 --max-new-tokens 2",
    "lens": "--by group --target a",
    "patch": "--pair p0 p5 --site heads --target a --against b",
    "interpolate": "--pair p0 p5 --steps 2 --max-new-tokens 2",
    "boundary": "--by group --between a b --count 2",
    "plane": "--ids p0 p5 p9 --steps 2",
    "distance": f"{STEERING_OPTIONS} --above 0.1",
    "drift": "--pair p0 p5 --by group --steps 2 --draws 2",
    "ablate": "--sae SAE --direction ab --prompt Hello --top 1 --max-new-tokens 1",
    "walls": "--sae SAE --by group --between a b --count 2 --top 2",
    "alignment": "--sae SAE --direction ab --by group --between a b --count 2 --top 2",
}
RUN_WITHOUT_TORCH = """
import contextlib, io, json, sys
from basinscope.cli import main

outputs = []
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["basinscope", *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main()
    assert not {"torch", "transformers", "sae_lens"} & sys.modules.keys(), arguments
    outputs.append(json.loads(output.getvalue()))
print(json.dumps(outputs))
"""


@pytest.mark.slow
def test_every_cached_command_runs_without_importing_torch(store, tmp_path, cli):
    assert set(COMMANDS) == {name.removeprefix("inject_") for name in dir(basinscope) if name.startswith("inject_")}
    save_sae(tmp_path / "sae", "standard")
    for name in "ab", "ac":
        basinscope.analyze_direction(store, "group=a", f"group={name[1]}", name=name)
    commands = [
        ["inject", name, str(store), "--json", *(str(tmp_path / "sae") if w == "SAE" else w for w in options.split())]
        for name, options in COMMANDS.items()
    ]
    expected = [cli(*command).json for command in commands]
    process = subprocess.run(
        [sys.executable, "-c", RUN_WITHOUT_TORCH, json.dumps(commands)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == expected


@pytest.fixture
def model_directory(tmp_path, llama):
    return shutil.copytree(llama.name, tmp_path / "model")


@pytest.fixture
def run_damp(store, model_directory, monkeypatch):
    """A function that runs `inject_damp`, whose default result is already cached, and returns whether the model ran."""
    run_labels, run_requests = [], session.InjectionSession.run_requests

    def record_run(self, requests, label=None):
        run_labels.append(label)
        return run_requests(self, requests, label)

    def run_and_detect_miss(**options):
        run_labels.clear()
        basinscope.inject_damp(store, "Hello", layer=2, factors=0.5, model=model_directory, **options)
        return bool(run_labels)

    monkeypatch.setattr(session.InjectionSession, "run_requests", record_run)
    assert run_and_detect_miss() and not run_and_detect_miss()
    return run_and_detect_miss


def test_changed_weights_in_the_same_directory_are_rejected(run_damp, model_directory):
    save_checkpoint("llama", model_directory, seed=1)
    with pytest.raises(InputError, match="differ from those of the store's model"):
        run_damp()


def test_changed_tokenizer_rules_or_end_tokens_miss_the_cache(run_damp, model_directory):
    path = model_directory / "tokenizer.json"
    normalizer = {"type": "Replace", "pattern": {"String": "H"}, "content": "J"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": normalizer}))
    assert run_damp()
    create_byte_tokenizer().save_pretrained(model_directory)
    assert not run_damp()
    (model_directory / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 7]}))
    assert run_damp()


def test_changed_dtype_device_or_library_version_misses_the_cache(run_damp, monkeypatch):
    assert run_damp(dtype="bfloat16")
    assert not run_damp(dtype="float32", device="cpu")
    with pytest.raises(InputError, match="not available"):
        run_damp(device="tpu")
    monkeypatch.setattr(model_identity, "get_library_versions", lambda _: {"torch": "99"})
    assert run_damp()


def test_changed_visible_devices_invalidate_the_cached_identity(model_directory, monkeypatch):
    arguments = model_directory, None, "auto", "auto", False
    key = model_identity.get_description_key(*arguments)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7")
    assert model_identity.get_description_key(*arguments) != key
