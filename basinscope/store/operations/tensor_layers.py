"""Maps the tensors of a file to layers, from their names, the file's metadata and `--layer`."""

import re
from collections.abc import Mapping, Sequence

from basinscope.core import limits
from basinscope.core.errors import InputError, format_choices
from basinscope.core.layers import (
    EMBED,
    Layer,
    LayerChoice,
    Site,
    find_hook_site,
    format_layers,
    get_layer_depth,
    parse_hook_name,
    parse_layers,
)

_NUMBERED_NAME = re.compile(r"(?:(?:model\.)?layers?[._]?)?([0-9]{1,9})")
_METADATA_KEY = re.compile(r"((target|source|selected|steering)_)?layers?(_(ids?|idx|index|indices))?")
ALL_LAYERS: list[Layer] = [EMBED, *range(limits.MAX_LAYER + 1)]


def parse_ascending_layers(layer: LayerChoice, available: Sequence[Layer], owner: str) -> list[Layer]:
    """Like `parse_layers`, but rejects an unsorted list, which sorting would pair with the wrong vectors."""
    items = layer.split(",") if isinstance(layer, str) else list(layer) if hasattr(layer, "__iter__") else [layer]
    depths = [get_layer_depth(parse_layers(item, available, owner, all_includes_embed=False)[0]) for item in items]
    if depths != sorted(depths):
        raise InputError("List the layers of --layer in ascending order, and order the vectors the same way.")
    return parse_layers(items, available, owner, all_includes_embed=False)


def assign_tensor_layers(
    tensor_names: Sequence[str], metadata: Mapping[str, str], layer: LayerChoice | None, file_name: str
) -> dict[str, LayerChoice | None]:
    """The layer of each tensor. A single tensor may get several layers, or None if nothing specifies them.

    A name such as `layer_0` may be an index, not a layer. So `layer` overrides the names, and either must agree
    with the metadata.
    """
    layers_by_name = {name: parsed for name in tensor_names if (parsed := _parse_tensor_name(name)) is not None}
    if len(tensor_names) != 1 and not 0 < len(set(layers_by_name.values())) == len(tensor_names):
        raise InputError(
            f"{file_name} holds the tensors {format_choices(tensor_names, 5)}. Save one tensor, or name each "
            "after its layer, as in blocks.8.hook_resid_post or 8."
        )
    ordered_names = sorted(layers_by_name, key=lambda name: get_layer_depth(layers_by_name[name]))
    named_layers = [layers_by_name[name] for name in ordered_names]
    declared_layers = _parse_metadata_layers(metadata)
    if layer == "all" and (declared_layers or len(tensor_names) > 1):
        layer = None
    layers = named_layers if layer is None else parse_ascending_layers(layer, ALL_LAYERS, "a model")
    if declared_layers and layers and set(declared_layers) != set(layers):
        origin = "its tensor names give" if layer is None else "--layer gives"
        raise InputError(
            f"The metadata of {file_name} gives layers {format_layers(declared_layers)}, but {origin} "
            f"{format_layers(layers)}. Pass --layer {format_layers(declared_layers)}, or correct the metadata."
        )
    if len(tensor_names) == 1:
        if declared_layers != sorted(declared_layers, key=get_layer_depth):
            raise InputError(f"The metadata of {file_name} lists its layers out of order. Sort them and the vectors.")
        return {tensor_names[0]: layer if layer is not None else declared_layers or layers or None}
    if layers != named_layers:
        if len(layers) != len(named_layers) or any(map(find_hook_site, layers_by_name)):
            raise InputError(
                f"{file_name} holds the tensors {format_choices(ordered_names, 5)}, which do not match --layer "
                f"{format_layers(layers)}. Name one layer for each numbered tensor, or leave out --layer."
            )
        named_layers = list(dict.fromkeys(declared_layers)) or layers
    return dict(zip(ordered_names, named_layers, strict=True))


def find_tensor_site(tensor_names: Sequence[str], file_name: str) -> Site:
    """The site that the tensors are named after. Any other name means `resid`."""
    sites = {find_hook_site(name) or "resid" for name in tensor_names}
    if len(sites) > 1:
        raise InputError(f"{file_name} holds tensors of the sites {format_choices(sorted(sites))}. Save only one site.")
    return sites.pop() if sites else "resid"


def _parse_tensor_name(name: str) -> Layer | None:
    if find_hook_site(name):
        return parse_hook_name(name)
    match = _NUMBERED_NAME.fullmatch(name)
    return int(match[1]) if match else None


def _parse_metadata_layers(metadata: Mapping[str, str]) -> list[Layer]:
    """The layers in an entry such as `layers: "[2, 3]"` or `layer: "8"`, in the entry's order."""
    for key, value in metadata.items():
        if _METADATA_KEY.fullmatch(key.casefold()) and re.fullmatch(r"[\[\](), 0-9]+", value):
            return [int(number) for number in re.findall("[0-9]{1,9}", value)]
    return []
