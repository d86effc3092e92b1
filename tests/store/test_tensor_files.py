"""Importing vectors from tensor files, and the layers that their tensors are assigned."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import basinscope
from basinscope import InputError
from basinscope.store.operations.tensor_layers import assign_tensor_layers

VECTORS = torch.randn(5, 2, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
WRITERS = {
    ".npz": lambda tensors, path: np.savez(path, **{name: tensor.float().numpy() for name, tensor in tensors.items()}),
    ".safetensors": save_file,
    ".pt": torch.save,
}


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    ("tensors", "layer"),
    [
        ({"states": VECTORS}, "9,10"),
        ({"layer_10": VECTORS[:, 1].clone(), "layer_9": VECTORS[:, 0].clone()}, None),
        ({"layer_0": VECTORS[:, 0].clone(), "layer_1": VECTORS[:, 1].clone()}, "9,10"),
    ],
)
def test_imported_vectors_equal_the_saved_tensors(tmp_path, suffix, tensors, layer):
    WRITERS[suffix](tensors, tmp_path / f"v{suffix}")
    basinscope.import_vectors(tmp_path / f"v{suffix}", tmp_path / "s", layer=layer)
    store = basinscope.open(tmp_path / "s")
    assert np.array_equal(np.stack([store.vectors(9), store.vectors(10)], axis=1), VECTORS.float().numpy())


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize(
    "tensors", [{"direction": VECTORS[0]}, {"0": VECTORS[0, 0].clone(), "1": VECTORS[0, 1].clone()}]
)
def test_imported_direction_equals_the_saved_tensors(tmp_path, suffix, tensors):
    basinscope.import_vectors(VECTORS.float().numpy(), tmp_path / "s")
    WRITERS[suffix](tensors, tmp_path / f"d{suffix}")
    basinscope.direction_import(tmp_path / "s", tmp_path / f"d{suffix}", name="d")
    actual = [basinscope.open(tmp_path / "s").direction("d", layer) for layer in (0, 1)]
    np.testing.assert_allclose(actual, torch.nn.functional.normalize(VECTORS[0].float()), atol=1e-6)


class CreatesFileWhenUnpickled:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_pickled_objects_are_not_loaded(tmp_path, suffix):
    content = CreatesFileWhenUnpickled(tmp_path / "marker")
    np.savez(tmp_path / "v.npz", states=np.array([content]))
    torch.save(content, tmp_path / "v.pt")
    with pytest.raises(InputError, match="pickle"):
        basinscope.import_vectors(tmp_path / f"v{suffix}", tmp_path / "s")
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("byte_count", [0, 100])
def test_truncated_file_is_an_input_error(tmp_path, suffix, byte_count):
    WRITERS[suffix]({"states": VECTORS}, path := tmp_path / f"v{suffix}")
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(InputError, match=path.name):
        basinscope.import_vectors(path, tmp_path / "s")


@pytest.mark.parametrize(
    ("metadata", "layer", "expected"),
    [
        ({"layers": "[2, 3]"}, "2,3", [2, 3]),
        ({"layers": "3,2"}, "2-3", [3, 2]),
        ({"num_layers": "12"}, None, [0, 1]),
        ({}, [2, 3], [2, 3]),
    ],
)
def test_layer_option_overrides_numbered_names(metadata, layer, expected):
    layers = assign_tensor_layers(["layer_1", "layer_0"], metadata, layer, "d")
    assert [layers["layer_0"], layers["layer_1"]] == expected


@pytest.mark.parametrize(
    ("names", "metadata", "layer", "message"),
    [
        (["layer_0", "layer_1"], {"layers": "[2, 3]"}, None, "Pass `layer` 2-3"),
        (["layer_0", "layer_1"], {"layers": "[2, 3]"}, "0,1", "metadata"),
        (["layer_0", "layer_1"], {"layers": "[2, 3]"}, "all", "metadata"),
        (["vector"], {"layer": "8"}, 7, "metadata"),
        (["layer_0", "layer_1"], {}, "3,2", "ascending"),
        (["layer_0", "layer_1"], {}, "1-3", "one layer for each"),
        (["blocks.0.hook_resid_post", "blocks.1.hook_resid_post"], {}, "2,3", "leave out `layer`"),
        (["mean", "std"], {}, None, "name each after its layer"),
    ],
)
def test_conflicting_layers_are_rejected(names, metadata, layer, message):
    with pytest.raises(InputError, match=message):
        assign_tensor_layers(names, metadata, layer, "d")
