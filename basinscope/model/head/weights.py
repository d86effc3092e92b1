"""Reads single tensors of a checkpoint by their names in the network, and downloads only the shards that hold them."""

from collections.abc import Collection
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict

from basinscope.model.checkpoint import Checkpoint


class WeightReader:
    def __init__(self, checkpoint: Checkpoint, network: Any) -> None:
        self._checkpoint, self._filenames = checkpoint, checkpoint.read_weight_map()
        if not self._filenames:
            (filename,) = checkpoint.list_weight_files()
            keys = load_state_dict(checkpoint.get_file(filename), map_location="meta")
            self._filenames = dict.fromkeys(keys, filename)
        renamings = [entry for entry in get_model_conversion_mapping(network) if isinstance(entry, WeightRenaming)]
        tensors, prefix = network.state_dict(), network.base_model_prefix
        self._keys: dict[str, str] = {}
        for key in sorted(self._filenames):
            # As in `from_pretrained`, a key that the network has is not renamed to one that it lacks.
            names = (rename_source_key(key, rules, [], prefix, tensors)[0] for rules in (renamings, []))
            if name := next(filter(tensors.__contains__, names), None):
                self._keys[name] = key
        for pair in network.all_tied_weights_keys.items():
            for name, other in pair, pair[::-1]:
                if other in self._keys:
                    self._keys.setdefault(name, self._keys[other])

    def list_aliases(self, name: str) -> Collection[str]:
        """The names that are read from the same tensor as `name`, including it. Empty if the checkpoint has none."""
        return [other for other, key in self._keys.items() if key == self._keys.get(name)]

    def read_tensor(self, name: str) -> torch.Tensor:
        path = self._checkpoint.get_file(self._filenames[key := self._keys[name]])
        if path.suffix != ".safetensors":
            return load_state_dict(path)[key]  # it maps the file into memory
        with safe_open(path, "pt") as file:
            return file.get_tensor(key)
