"""Layer names. Layer N is the output of block N, and `embed` is the input of block 0."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from numbers import Integral
from typing import Final, Literal

from basinscope.core.errors import InputError

Site = Literal["resid", "attn", "mlp", "heads"]
"""The `--site` names of the components that a store can hold."""
EMBED: Final = "embed"
Layer = int | Literal["embed"]
LayerChoice = int | str | Iterable[int | str]

_HOOK_SUFFIXES: dict[Site, str] = {
    "resid": "hook_resid_post",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "heads": "attn.hook_z",
}


def get_layer_depth(layer: Layer) -> int:
    """The number of blocks that precede a state at `layer`."""
    return 0 if layer == EMBED else int(layer) + 1


def get_hook_name(layer: Layer, site: Site = "resid") -> str:
    """The name of `site` at `layer` in TransformerLens, which SAEs use too."""
    return "blocks.0.hook_resid_pre" if layer == EMBED else f"blocks.{layer}.{_HOOK_SUFFIXES[site]}"


def find_hook_site(hook_name: str) -> Site | None:
    """The site that a TransformerLens name refers to, or None if `hook_name` is not the name of a site."""
    match = re.fullmatch(r"blocks\.[0-9]{1,9}\.(.+)", hook_name.replace("hook_resid_pre", "hook_resid_post"))
    return next((site for site, suffix in _HOOK_SUFFIXES.items() if match and match[1] == suffix), None)


def parse_hook_name(hook_name: str) -> Layer:
    """`blocks.N.hook_resid_pre` is the layer before N, and every other site of `blocks.N` is layer N."""
    depth = int(hook_name.split(".")[1]) + (not hook_name.endswith("pre"))
    return depth - 1 if depth else EMBED


def format_layers(layers: Iterable[Layer]) -> str:
    """Layers in the form that `--layer` takes, such as `embed,0-11`."""
    selected = set(layers)
    numbers = sorted(layer for layer in selected if isinstance(layer, int))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    ranges = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]
    return ",".join([EMBED, *ranges] if EMBED in selected else ranges)


def parse_layers(
    choice: LayerChoice, available: Sequence[Layer], owner: str, *, all_includes_embed: bool
) -> list[Layer]:
    """Parse `3`, `3,5,8`, `0-11`, `embed` or `all`, and sort by depth. `owner` describes `available` in errors."""
    text = str(choice) if isinstance(choice, str | Integral | int) else ",".join(map(str, choice))
    selected: set[Layer] = set()

    def add_layer(layer: Layer) -> None:
        if layer not in available:
            raise InputError(f"There is no layer {layer}: {owner} has layers {format_layers(available)}.")
        selected.add(layer)

    for part in text.lower().replace(" ", "").split(","):
        bounds = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part)
        if part == "all":
            selected.update([layer for layer in available if all_includes_embed or layer != EMBED] or available)
        elif part == EMBED:
            add_layer(EMBED)
        elif bounds and int(bounds[1]) <= int(bounds[2] or bounds[1]):
            for number in range(int(bounds[1]), int(bounds[2] or bounds[1]) + 1):
                add_layer(number)
        else:
            raise InputError(
                f"Cannot read layer {text!r}. Use 3, 3,5,8, 0-11 or all; {owner} has layers {format_layers(available)}."
            )
    return sorted(selected, key=get_layer_depth)
