"""Times the fold study's published experiments against an unbatched reference loop, on GPT-2 in float32."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import combinations

import numpy as np
import pandas as pd
import torch
from common import MODELS, Row, get_data_path, run_command, time_alternately
from transformers import AutoModelForCausalLM

import basinscope

TOLERANCE, STEP = 0.05, 5


class ReferenceLoop:
    """One forward pass per measurement, with hooks, and the output head on the last token only."""

    def __init__(self, network, tokenizer, table: pd.DataFrame) -> None:
        self.network, self.blocks, self.tokenizer = network, network.transformer.h, tokenizer
        self.roles = table.groupby("group")["text"].agg(list)
        self.digits, self.pass_count = tokenizer.convert_tokens_to_ids(list("0123456789")), 0

    def run_forward(self, text, additions=(), **options):
        """Each addition is a module and a vector to add to its output."""

        def create_hook(vector):
            def hook(_, __, output):
                (output[0] if isinstance(output, tuple) else output)[0, -1] += vector

            return hook

        self.pass_count += 1
        with ExitStack() as hooks:
            for module, vector in additions:
                hooks.enter_context(module.register_forward_hook(create_hook(vector)))
            ids = self.tokenizer(text)["input_ids"] if isinstance(text, str) else text
            return self.network(torch.tensor([ids]), use_cache=False, logits_to_keep=1, **options)

    def compute_digit_mass(self, text, *additions) -> float:
        return float(self.run_forward(text, additions).logits[0, -1].softmax(0)[self.digits].sum())

    def compute_states(self, text) -> torch.Tensor:
        return torch.stack(self.run_forward(text, output_hidden_states=True).hidden_states)[:, 0, -1]

    def compute_direction(self, first: str, second: str) -> tuple[torch.Tensor, torch.Tensor]:
        a, b = (torch.stack(list(map(self.compute_states, self.roles[role]))).mean(0) for role in (first, second))
        return torch.nn.functional.normalize(a - b, dim=1), a

    def find_threshold(self, text, layer, vector, threshold, sign=1) -> float:
        def is_crossed(alpha):
            return sign * (self.compute_digit_mass(text, (self.blocks[layer], sign * alpha * vector)) - threshold) < 0

        high = next(alpha for alpha in range(0, 400, STEP) if is_crossed(alpha))
        low = max(0, high - STEP)
        while high - low > TOLERANCE:
            low, high = (low, middle) if is_crossed(middle := (low + high) / 2) else (middle, high)
        return high

    @torch.inference_mode()
    def run_experiments(self) -> dict[str, list[float]]:
        roles, blocks, (probe,) = self.roles, self.blocks, self.roles["probe"]
        direction_8x8, structural_mean = self.compute_direction("structural", "numerical")
        direction_4x4, comma_direction = (
            self.compute_direction("small-structural", "small-numerical")[0],
            self.compute_direction("comma-structural", "comma-numerical")[0],
        )
        results = {
            "dose": [self.compute_digit_mass(probe, (blocks[3], alpha * direction_8x8[3])) for alpha in (0, 20, 30)]
        }
        for vector, layer, alpha in [
            *((direction_4x4, 3, a) for a in (0, 19, 20, 25, 30)),
            (direction_8x8, 3, 40),
            (direction_8x8, 3, -40),
        ]:
            self.compute_digit_mass(probe, (blocks[layer], alpha * vector[layer]))
        for vector in torch.nn.functional.normalize(torch.randn(100, 768), dim=1):
            self.compute_digit_mass(probe, (blocks[3], 30 * vector))
        state = self.compute_states(probe)
        results["swap"] = [
            self.compute_digit_mass(
                probe, (blocks[n], (structural_mean[n] - state[n + 1]) @ direction_8x8[n] * direction_8x8[n])
            )
            for n in (3, 4, 5, 6)
        ]
        results["context"] = [
            self.find_threshold(text, 3, direction_8x8[3], self.compute_digit_mass(text) / 2)
            for text in roles["context"]
        ]
        results["asymmetry"] = [self.find_threshold(text, 3, direction_4x4[3], 0.5) for text in roles["create"]][:3]
        for text in roles["destroy"]:
            self.find_threshold(text, 3, direction_4x4[3], 0.5, -1)
        results["depth"] = [self.find_threshold(probe, layer, direction_4x4[layer], 0.5) for layer in range(12)]
        results["damping"] = []
        for factor in 1, 0.5, 0.25:
            with ExitStack() as hooks:
                for block in blocks[5:]:
                    hooks.enter_context(block.register_forward_hook(lambda _, x, y, d=factor: x[0] + d * (y - x[0])))
                results["damping"].append(float(self.compute_states(roles["comma-probe"][0])[-1] @ comma_direction[4]))
        projection = blocks[2].attn.c_proj
        slices = (torch.eye(12)[:, :, None] * 30 * direction_8x8[2].view(12, 64)).flatten(1) @ projection.weight
        results["heads"] = [
            np.argmin([self.compute_digit_mass(text, (projection, head_vector)) for head_vector in slices])
            for text in roles["context"]
        ]
        results["components"] = [
            self.compute_digit_mass(probe, (module, 30 * direction_8x8[n]))
            for n in (2, 3, 4)
            for module in (blocks[n].attn, blocks[n].mlp)
        ]
        results["independence"] = [float(direction_4x4[4] @ self.compute_direction("bat-animal", "bat-sport")[0][4])]
        for i, j in combinations(range(12), 2):
            self.compute_digit_mass(probe, (blocks[i], 40 * direction_4x4[i]), (blocks[j], -40 * direction_4x4[j]))
        results["split-brain"] = [0]
        additions = [(blocks[3], -50 * direction_4x4[3]), (blocks[8], 50 * direction_4x4[8])]
        for ids in self.tokenizer(roles["split-brain"])["input_ids"]:
            for _ in range(15):
                ids.append(int(self.run_forward(ids, additions).logits.argmax()))
            results["split-brain"][0] += set(ids[-15:]).isdisjoint(self.digits)
        results["inception"] = [
            self.compute_digit_mass(probe, (blocks[4], alpha * direction_4x4[4])) for alpha in (20, 30, 40, 50)
        ]
        self.compute_digit_mass(roles["story"][0], (blocks[4], -100 * direction_4x4[4]))
        results["exponent"] = []
        for temperature in np.arange(0.5, 2.1, 0.25):
            for block in blocks:
                block.attn.scaling = 64**-0.5 / temperature
            results["exponent"].append(self.find_threshold(probe, 4, direction_4x4[4], 0.5))
        for block in blocks:
            block.attn.scaling = 64**-0.5
        return results


def generate_rows() -> Iterator[Row]:
    table, results = pd.read_csv(get_data_path("fold_prompts.csv")), {}
    model, network = (
        basinscope.load_model(MODELS["GPT-2"], device="cpu"),
        AutoModelForCausalLM.from_pretrained(MODELS["GPT-2"]),
    )
    loop, options = ReferenceLoop(network, model.tokenizer, table), {"model": model, "draws": 0, "figures": False}

    def run_basinscope(prompts: pd.DataFrame) -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            results["basinscope"] = basinscope.study_fold(output_directory, prompts=prompts, **options).rows

    run_basinscope(table[table["group"].isin(["structural", "numerical", "probe"])])  # warm-up
    seconds = time_alternately(
        {
            "basinscope": lambda: run_basinscope(table),
            "reference": lambda: results.update(reference=loop.run_experiments()),
        },
        1,
    )
    for experiment, values in results["reference"].items():
        measured = results["basinscope"]["measured"][results["basinscope"]["experiment"] == experiment]
        assert np.allclose(measured[: len(values)], values, atol=0.1 if max(values) > 10 else 0.002), experiment
    with tempfile.TemporaryDirectory() as output_directory:
        flags = "--prompts", get_data_path("fold_prompts.csv"), "--draws", 0, "--no-figures"
        command_timing = run_command("study", "fold", "--out", output_directory, *flags)
    title = "The fold study's published experiments, GPT-2"
    remark = f"{loop.pass_count:,} unbatched forward passes"
    yield Row(title, seconds["basinscope"], "unbatched loop", seconds["reference"], command_timing, remark)
