"""A random JumpReLU SAE of Gemma Scope 2's size on the CPU, through the command line. Needs 12 GB of disk."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from common import run_command, show
from safetensors.torch import save_file

import basinscope

_ACTIVE_FEATURES = 60


def save_random_sae(directory: Path, vectors: np.ndarray, features: int) -> np.ndarray:
    """Save in Gemma Scope 2's layout, and return the closed-form codes of the first 16 vectors."""
    width = vectors.shape[1]
    encoder = torch.empty(width, features).uniform_(-0.02, 0.02)
    pre_activations = torch.tensor(vectors[:16]) @ encoder
    threshold = pre_activations.topk(_ACTIVE_FEATURES).values[:, -1].mean()
    weights = {"w_enc": encoder, "w_dec": encoder.view(features, width).clone()}
    weights |= {"b_enc": torch.zeros(features), "b_dec": torch.zeros(width), "threshold": threshold.repeat(features)}
    directory.mkdir()
    save_file(weights, directory / "params.safetensors")
    config = {"architecture": "jump_relu", "model_name": "random", "hf_hook_point_in": "model.layers.40.output"}
    (directory / "config.json").write_text(json.dumps(config))
    return (pre_activations * (pre_activations > threshold)).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, nargs="+", default=[207, 2_070])
    parser.add_argument("--width", type=int, default=5_376)
    parser.add_argument("--features", type=int, default=262_144)
    options, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    torch.manual_seed(0)
    vectors = rng.standard_normal((max(options.prompts), options.width), dtype=np.float32)
    vectors += 2 * rng.standard_normal((5, options.width), dtype=np.float32)[np.arange(len(vectors)) % 5]
    with tempfile.TemporaryDirectory() as temporary_directory:
        expected = save_random_sae(sae := Path(temporary_directory) / "sae", vectors, options.features)
        for count in options.prompts:
            basinscope.import_vectors(vectors[:count], store := Path(temporary_directory) / f"{count}.zarr", layer=40)
            commands = {
                "sae encode": ["--sae", sae, "--device", "cpu"],
                "analyze layers": ["--space", "codes", "--draws", 0],
                "analyze basins": ["--space", "codes"],
                "sae atlas": [],
            }
            for name, arguments in commands.items():
                rows.append({"prompts": count, "command": name, **run_command(*name.split(), store, *arguments)})
            assert np.allclose(basinscope.open(store).codes()[: len(expected)].toarray(), expected, atol=1e-3)
    show(rows)


if __name__ == "__main__":
    main()
