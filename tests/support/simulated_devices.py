"""Simulates CUDA and MPS devices on a CPU, so that a tensor on the wrong device fails a test. No real kernel runs."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from accelerate import dispatch_model
from sae_lens import SAE
from transformers import PreTrainedModel
from transformers.generation.utils import DeferredStopCheck

from basinscope.model import cuda, devices

CPU, META = torch.device("cpu"), torch.device("meta")
# These accept tensors on different devices, and create none.
_UNCHECKED_FUNCTIONS = {
    "copy_",
    "__set__",
    "_has_compatible_shallow_copy_type",
    "_parse_to",
    "backward",
    "is_same_size",
}
_INDEXING_FUNCTIONS = {"__getitem__", "__setitem__", "index_put", "index_put_"}


def _get_tag_owner(tensor):
    """Views share a storage, and so a device."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _get_device(tensor):
    return META if tensor.is_meta else getattr(_get_tag_owner(tensor), "simulated_device", CPU)


def _parse_device(value):
    device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    return device if device.type in ("cpu", "meta") else torch.device(device.type, device.index or 0)


def _list_tensors(*values):
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _list_tensors(*value)
    return tensors


class DeviceSimulation(torch.overrides.TorchFunctionMode):
    """Tags each CPU storage with a device, and applies torch's rules for devices to the tags."""

    def __init__(self):
        super().__init__()
        self.violations = []
        """The self-check catches exceptions and falls back to a slower path, so each is also recorded here."""
        self.used_devices = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            return self._get_property(function, args[0])
        if name in _UNCHECKED_FUNCTIONS:
            return function(*args, **kwargs)
        if name in ("to", "cpu", "cuda", "type_as"):
            return self._move_tensor(name, args, kwargs)
        if name == "grad":
            gradients = function(*args, **kwargs)
            return tuple(map(self._tag, gradients, map(_get_device, _list_tensors(args[1])), strict=True))
        inputs = _list_tensors(*args, *kwargs.values())
        if name in ("numpy", "__array__") and _get_device(args[0]) != CPU:
            self._report(f"Cannot convert a tensor on {_get_device(args[0])} to numpy")
        if kwargs.get("device") is not None:
            device = _parse_device(kwargs["device"])
            kwargs["device"] = META if device == META else CPU
        else:
            device = self._find_common_device(name, args, inputs)
        result = function(*args, **kwargs)
        if device not in (CPU, META):
            if name in ("as_tensor", "asarray") and (not inputs or _get_device(inputs[0]) != device):
                result = result.clone()
            input_owners = [_get_tag_owner(tensor) for tensor in inputs]
            for tensor in _list_tensors(result):
                if id(_get_tag_owner(tensor)) not in map(id, input_owners):
                    self._tag(tensor, device)
        return result

    def _get_property(self, getter, tensor):
        if (name := getattr(getter.__self__, "__name__", "")) == "device":
            return _get_device(tensor)
        if name in ("is_cpu", "is_cuda", "is_mps"):
            return name == f"is_{_get_device(tensor).type}"
        value = getter(tensor)
        return self._tag(value, _get_device(tensor)) if name == "grad" and value is not None else value

    def _move_tensor(self, name, args, kwargs):
        tensor, *options = args
        source, dtype = _get_device(tensor), kwargs.get("dtype", tensor.dtype)
        target = kwargs.get("device", {"cpu": CPU, "cuda": "cuda"}.get(name))
        for option in options:
            if isinstance(option, torch.Tensor):
                target, dtype = _get_device(option), option.dtype
            elif isinstance(option, torch.dtype):
                dtype = option
            elif option is not None and not isinstance(option, bool):
                target = option
        target = source if target is None else _parse_device(target)
        layout = {key: kwargs[key] for key in ("memory_format",) if key in kwargs}
        is_copy = target != source or kwargs.get("copy", False)
        return self._tag(tensor.to(META if target == META else CPU, dtype, copy=is_copy, **layout), target)

    def _find_common_device(self, name, args, inputs):
        if name in _INDEXING_FUNCTIONS:
            # Indices may be on the CPU, and assigning to a slice is a copy, which may cross devices.
            indices = _list_tensors(args[1])
            is_slice = not indices and not any(
                isinstance(i, list) for i in (args[1] if type(args[1]) is tuple else args[1:2])
            )
            values = [] if is_slice else _list_tensors(args[2:])
            inputs = [args[0], *(index for index in indices if _get_device(index) != CPU), *values]
        found = {_get_device(tensor) for tensor in inputs if tensor.dim() or _get_device(tensor) != CPU}
        if len(found) > 1:
            self._report(f"{name} got tensors on {' and '.join(sorted(map(str, found)))}")
        return next(iter(found), CPU)

    def _tag(self, tensor, device):
        if device not in (CPU, META):
            if tensor.dtype == torch.float64 and device.type == "mps":
                self._report("MPS has no float64")
            _get_tag_owner(tensor).simulated_device = device
            self.used_devices.add(device)
        return tensor

    def _report(self, message):
        self.violations.append(message)
        raise RuntimeError(message)


class _Proxy(SimpleNamespace):
    """`target`, with some attributes replaced."""

    def __getattr__(self, name):
        return getattr(self.target, name)


def _shard_network(network, second_device):
    """Put the later half of the blocks, and what follows them, on `second_device`, with accelerate's own hooks."""
    blocks = next(module for module in network.get_decoder().children() if isinstance(module, torch.nn.ModuleList))
    names, device, device_map = {module: name for name, module in network.named_modules()}, 0, {}
    is_tied = network.get_output_embeddings().weight is network.get_input_embeddings().weight
    for child in network.get_decoder().children():
        for module in blocks if child is blocks else [child]:
            device = second_device if module is blocks[len(blocks) // 2] else device
            device_map[names[module]] = device
    device_map[names[network.get_output_embeddings()]] = 0 if is_tied else second_device
    return dispatch_model(network, device_map, skip_keys=network._skip_keys_device_placement)


@contextmanager
def simulate_devices(device_type, device_count=1):
    """Make `--device auto` choose simulated devices. With two, a model does not fit on one. Yields the simulation."""
    load_network, load_sae = PreTrainedModel.from_pretrained.__func__, SAE.load_from_disk

    def load_sae_onto_device(path, device, *args, **kwargs):
        """safetensors needs the real device."""
        return load_sae(path, "cpu", *args, **kwargs).to(device)

    def load_onto_devices(network_class, *args, device_map=None, **kwargs):
        """transformers loads weights in other threads, to which a TorchFunctionMode does not apply."""
        loaded = load_network(network_class, *args, **kwargs)
        network = loaded[0] if kwargs.get("output_loading_info") else loaded
        if device_map == "auto":
            _shard_network(network, device_count - 1)
        elif device_map:
            network.to(device_map)
        return loaded

    simulated_cuda = _Proxy(
        target=torch.cuda,
        is_available=lambda: device_type == "cuda",
        device_count=lambda: device_count,
        mem_get_info=lambda: (1 << 34 if device_count == 1 else 1, 1 << 34),
        get_device_properties=lambda _: SimpleNamespace(total_memory=1 << 34),
    )
    backends = _Proxy(target=torch.backends, mps=SimpleNamespace(is_available=lambda: device_type == "mps"))
    with pytest.MonkeyPatch.context() as patch, DeviceSimulation() as simulation:
        # Streams, pinned memory, graphs, FlashAttention and compilation need real kernels, and are behind this.
        patch.setattr(cuda, "is_enabled", lambda _: False)
        patch.setattr(devices, "torch", _Proxy(target=torch, cuda=simulated_cuda, backends=backends))
        patch.setattr(PreTrainedModel, "from_pretrained", classmethod(load_onto_devices))
        patch.setattr(DeferredStopCheck, "is_supported", lambda *_, **__: False)  # `generate` records events on MPS
        patch.setattr(SAE, "load_from_disk", load_sae_onto_device)
        yield simulation
