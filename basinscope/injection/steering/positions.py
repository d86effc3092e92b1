"""`--at`: the tokens at which each prompt is steered."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from basinscope.core.hook_point import Component
from basinscope.injection.steering.prompts import SteeringPrompts
from basinscope.injection.token_positions import TokenLocator
from basinscope.model.edits import AddEdit, Edit, SetProjectionEdit
from basinscope.store.schema.token_choices import parse_prompt_tokens


class EditPositions(NamedTuple):
    """The fields of `Edit` that select its tokens."""

    position: int = -1
    token_count: int = 1
    onward: bool = False
    newest: bool = False

    def create_addition(self, layer: int, vector: np.ndarray, component: Component) -> Edit:
        return AddEdit(layer, vector, component=component, **self._asdict())

    def create_ablation(self, layer: int, unit_vector: np.ndarray, component: Component) -> Edit:
        return SetProjectionEdit(layer, unit_vector, 0, component=component, **self._asdict())


_MODES = {
    "onward": EditPositions(onward=True),
    "once": EditPositions(),
    "newest": EditPositions(newest=True),
    "all": EditPositions(position=0, onward=True),
}
"""The values of `--at` that are the same for every prompt. Any other value is a token name of `capture --tokens`."""


def parse_steered_tokens(at: str | int) -> str:
    return parse_prompt_tokens(at, "--at", tuple(_MODES))


@dataclass
class SteeredPositions:
    prompts: SteeringPrompts
    at: str
    """A result of `parse_steered_tokens`."""

    @property
    def is_token_name(self) -> bool:
        return self.at not in _MODES

    @property
    def _locator(self) -> TokenLocator:
        return TokenLocator(self.prompts.session, self.at, "--at")

    @cached_property
    def ranges(self) -> list[range]:
        """The named tokens of each prompt, or for a mode its last token. It needs the tokenizer, but no weights."""
        prompts = self.prompts
        if not self.is_token_name:
            return [range(len(token_ids) - 1, len(token_ids)) for token_ids in prompts.token_ids]
        ranges = self._locator.locate_new(prompts.table.head(len(prompts.contents)), prompts.contents, prompts.formats)
        return ranges + (self._locator.locate_stored(prompts.stored_rows) if prompts.stored_rows else [])

    def get_cache_key(self) -> list[str]:
        return self._locator.get_cache_key(self.prompts.table) if self.is_token_name else []

    def get_addition_positions(self, prompt_index: int) -> EditPositions:
        return _MODES.get(self.at) or EditPositions(self.ranges[prompt_index].start, len(self.ranges[prompt_index]))

    def get_ablation_positions(self, prompt_index: int) -> EditPositions:
        """The named tokens, or for a mode every token."""
        return self.get_addition_positions(prompt_index) if self.is_token_name else _MODES["all"]
