"""A location in the model's forward pass."""

from typing import Literal, NamedTuple

from basinscope.core.errors import InputError
from basinscope.core.layers import EMBED, Layer, Site, get_layer_depth

Component = Literal["block", "attention", "mlp", "heads", "queries", "head_input"]
"""The output of a block, of its attention or of its MLP; the concatenated heads; every block's queries; or the last
block's output after the final norm, which can only be read."""

BLOCK_PARTS: tuple[Component, ...] = ("attention", "mlp", "heads")

SITE_COMPONENTS: dict[Site, Component] = {"resid": "block", "attn": "attention", "mlp": "mlp", "heads": "heads"}


def parse_site(value: object) -> Site:
    for site in SITE_COMPONENTS:
        if site == str(value).strip().lower():
            return site
    raise InputError(f"Unknown --site {value!r}. Use resid, attn, mlp or heads.")


class HookPoint(NamedTuple):
    layer: Layer
    component: Component = "block"

    @property
    def depth(self) -> int:
        """0 for the embedding, and N + 1 for block N."""
        return get_layer_depth(self.layer)


QUERIES = HookPoint(EMBED, "queries")
