"""Every command that runs a model or an SAE, in bfloat16 on simulated devices."""

import shlex

import numpy as np
import pandas as pd
import pytest
import torch
from typer.main import get_command

import basinscope
from basinscope.commands.groups import inject_group
from basinscope.model import ModelCache, current_model_cache
from basinscope.model.edits import AddEdit
from basinscope.model.requests import Request, Scoring
from tests.support.reference_model import ReferenceModel, compute_relative_error
from tests.support.simulated_devices import simulate_devices
from tests.support.tiny_models import BLOCKS, WIDTH, save_adapter, save_checkpoint
from tests.support.tiny_saes import save_sae

pytestmark = pytest.mark.slow
MACHINES = {"one-gpu": ("cuda", 1), "two-gpus": ("cuda", 2), "mps": ("mps", 1)}
PROMPTS = pd.DataFrame(
    [
        (f"{group}{n}", f"{start} {n * 37}", group)
        for group, start in (("a", "It was"), ("b", "xyz:"))
        for n in range(12)
    ],
    columns=["id", "text", "group"],
).assign(answer="yes", other="no")
STEERING = "--direction ab --prompt 'It was' --metric digits"
FEATURES = "--sae {sae} --by group --between a b --top 2 --count 2"
# With two devices, layers 0 and 1 are on the first, and the SAE of layer 2 is not on its layer's device.
INJECTIONS = {
    "sweep": [
        f"{STEERING} --layer 2 --alphas 0,3 --kl",
        "--direction ab --layer 1 --alphas 0,3 --where group=a --target-column answer --against-column other",
        "--direction ab --layer 1 --ablate --at span:text --target yes --no-kl",
    ],
    "threshold": [f"{STEERING} --layer 1,2 --below 0.01 --max-alpha 8 --step 4"],
    "controls": [f"{STEERING} --layer 2 --alpha 3 --below 0.01 --draws 2"],
    "swap": [f"{STEERING} --layer 1-2"],
    "damp": [f"{STEERING} --layer 1-2 --factors 1,0.5"],
    "heads": [f"{STEERING} --layer 2 --alpha 3"],
    "components": [f"{STEERING} --layer 1-2 --alpha 3"],
    "cross": [f"{STEERING} --direction ba --layer 1 --alpha 3 --draws 2"],
    "dominance": [f"{STEERING} --layer 1,2 --alpha 3 --below 0.01"],
    "temperature": [f"{STEERING} --layer 2 --below 0.01 --temperatures 1,2 --max-alpha 8 --step 4"],
    "generate": [
        "--push ab 1 3 --push ab 2 -3 --prompt 'It was' --metric digits --max-new-tokens 3",
        "--direction ab --layer 2 --alpha 3 --ablate --prompt x --max-new-tokens 3 --samples 2 --top-p 0.9",
        "--direction ab --layer 2 --alpha 3 --prompt x --max-new-tokens 3 --match a --score ab",
    ],
    "interpolate": ["--pair a1 b1 --layer 2 --steps 3 --max-new-tokens 2"],
    "boundary": ["--by group --between a b --layer 1 --count 2 --steps 3"],
    "plane": ["--ids a1 a2 b1 --layer 2 --steps 3"],
    "distance": ["--prompt 'It was' --layer 1,2 --metric digits --above 0.5 --steps 2"],
    "drift": ["--pair a1 b1 --layer 2 --steps 3 --draws 2"],
    "ablate": ["--sae {sae} --direction ab --prompt 'It was' --top 2 --progressive --max-new-tokens 2"],
    "walls": [FEATURES],
    "alignment": [f"{FEATURES} --direction ab"],
    # The Jacobian lens comes first and loads every block, which the logit lens alone does not.
    "lens": ["--direction ab --target x", "--by group", "--sae {sae} --feature 3", "--target-column answer"],
    "patch": [f"--pair a1 b1 --target x --against y --position last --site {site}" for site in ("resid", "heads")],
}


def assert_ran_on_devices(simulation, machine):
    device_type, device_count = MACHINES[machine]
    assert simulation.violations == []
    assert simulation.used_devices == {torch.device(device_type, index) for index in range(device_count)}


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return save_checkpoint("llama", tmp_path_factory.mktemp("bfloat16"), change=lambda network: network.bfloat16())


@pytest.fixture(scope="module", params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture(scope="module")
def captured(machine, model_directory, tmp_path_factory):
    """A directory with an SAE and a store that the machine captured, and a cache that holds the machine's model."""
    directory, model_cache = tmp_path_factory.mktemp(machine), ModelCache()
    save_sae(directory / "sae", metadata={"hook_name": "blocks.2.hook_resid_post"})
    with simulate_devices(*MACHINES[machine]) as simulation:
        options = {"site": ["resid", "mlp", "heads"], "generate": 2, "sae": directory / "sae"}
        options |= {"measure": ["loss", "entropy"], "target_column": "answer"}
        summary = basinscope.capture_prompts(PROMPTS, model_directory, directory / "s", **options).summary
    assert_ran_on_devices(simulation, machine)
    assert (summary["device"], summary["dtype"], summary["plan"]) == (MACHINES[machine][0], "bfloat16", "tree")
    assert not any("disabled" in note for note in summary["notes"])
    for name in "ab", "ba":
        basinscope.analyze_direction(directory / "s", name=name, toward=f"group={name[0]}", away=f"group={name[1]}")
    return directory, model_cache


def test_captured_measures_equal_those_of_transformers(captured, model_directory):
    store = basinscope.open(captured[0] / "s")
    token_ids = torch.tensor([store.token_ids(5)])
    expected = ReferenceModel(model_directory).network(token_ids, labels=token_ids).loss.item()
    assert float(store.prompts["loss"][5]) == pytest.approx(expected, rel=0.02)


def test_captured_vectors_equal_those_of_transformers(captured, model_directory):
    store = basinscope.open(captured[0] / "s")
    states = ReferenceModel(model_directory).compute_states(store.token_ids(5))
    for layer in range(BLOCKS):
        assert compute_relative_error(store.vectors(layer, tokens="last")[5], states[layer][-1]) < 0.05


@pytest.mark.parametrize("architecture", ["standard", "jumprelu", "topk", "gated"])
def test_sae_codes_equal_those_of_sae_lens(tmp_path, store, machine, architecture):
    sae = save_sae(tmp_path / "sae", architecture)
    with simulate_devices(*MACHINES[machine]) as simulation:
        basinscope.sae_encode(store, tmp_path / "sae")
    assert simulation.violations == [] and simulation.used_devices
    opened = basinscope.open(store)
    np.testing.assert_allclose(opened.codes(1).toarray(), sae.encode(torch.tensor(opened.vectors(1))), atol=1e-4)


def test_an_sae_trains_on_the_device(tmp_path, captured, machine):
    with simulate_devices(*MACHINES[machine]) as simulation:
        result = basinscope.sae_train(captured[0] / "s", tmp_path / "sae", layer=1, features=32, k=4, steps=3)
    assert simulation.violations == [] and result.rows["active_features"].tolist() == [4, 4]


def test_every_inject_command_is_listed(cli):
    assert cli("inject", "--help").code == 0  # this registers the commands
    assert INJECTIONS.keys() == get_command(inject_group).commands.keys()


@pytest.mark.parametrize("command", INJECTIONS)
def test_an_inject_command_keeps_each_tensor_on_its_device(captured, machine, cli, command):
    directory, model_cache = captured
    for options in INJECTIONS[command]:
        arguments = [argument.format(sae=directory / "sae") for argument in shlex.split(options)]
        with simulate_devices(*MACHINES[machine]) as simulation, current_model_cache.set(model_cache):
            result = cli("inject", command, directory / "s", *arguments, "--json")
        assert_ran_on_devices(simulation, machine)
        assert result.json["rows"] and result.json["summary"]["dtype"] == "bfloat16"


def test_the_output_head_runs_alone_on_the_device(tmp_path, checkpoint, machine):
    adapter = save_adapter(checkpoint("gemma3_text"), tmp_path, target_modules=["lm_head", "q_proj"])
    arguments = np.eye(2, WIDTH), lambda logits, _: logits
    with simulate_devices(*MACHINES[machine]) as simulation:
        logits = (model := basinscope.load_model(adapter, dtype="float32")).apply_output_head(*arguments)
    assert simulation.violations == [] and simulation.used_devices and "engine" not in vars(model)
    np.testing.assert_allclose(logits, basinscope.load_model(adapter).apply_output_head(*arguments), atol=1e-4)


@pytest.mark.parametrize("family", ["gemma3_text", "bloom"])
def test_other_families_run_with_an_adapter(tmp_path, checkpoint, machine, family):
    """These have tied weights, sliding windows, and no token tree."""
    adapter = save_adapter(checkpoint(family), tmp_path, target_modules=r".*(lm_head|q_proj|query_key_value)")
    request = Request(list(range(2, 12)), [AddEdit(2, np.ones(WIDTH))], [1, 3], max_new_tokens=2)
    requests = [request, Request(request.tokens, scoring=Scoring(range(2), [7, 8]))]
    with simulate_devices(*MACHINES[machine]) as simulation:
        response, scored = basinscope.load_model(adapter, dtype="float32").engine.run(requests)
    assert_ran_on_devices(simulation, machine)
    expected, expected_scored = basinscope.load_model(adapter).engine.run(requests)
    np.testing.assert_allclose(scored.read_scores(), expected_scored.read_scores(), atol=1e-4)
    assert compute_relative_error(response.states, expected.states) < 1e-4
    assert response.new_tokens == expected.new_tokens


@pytest.mark.parametrize(
    ("machine_name", "apply_edit", "violation"),
    [
        ("one-gpu", lambda _, states, __: states + torch.ones(WIDTH), "tensors on cpu and cuda:0"),
        ("one-gpu", lambda _, states, __: torch.tensor(states.float().numpy()), "to numpy"),
        ("two-gpus", lambda edit, states, _: states + edit.vector, "tensors on cuda:0 and cuda:1"),
        ("mps", lambda _, states, __: states.double(), "no float64"),
    ],
)
def test_a_planted_device_error_is_detected(model_directory, monkeypatch, machine_name, apply_edit, violation):
    monkeypatch.setattr(AddEdit, "apply", apply_edit)
    with simulate_devices(*MACHINES[machine_name]) as simulation, pytest.raises(RuntimeError, match=violation):
        basinscope.load_model(model_directory).engine.run([Request([2, 3], [AddEdit(2, np.ones(WIDTH))], [3])])
    with pytest.raises(AssertionError):
        assert_ran_on_devices(simulation, machine_name)
