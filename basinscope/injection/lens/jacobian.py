"""The Jacobian lens: the derivative of the final logits along a vector, averaged over the tokens of neutral texts."""

from collections.abc import Sequence

import numpy as np

from basinscope.core.hook_point import Component
from basinscope.core.layers import Layer
from basinscope.injection.session import InjectionSession
from basinscope.model.edits import AddEdit
from basinscope.model.requests import Request

# A language model wrote these.
NEUTRAL_TEXTS = (
    "The old bridge was repaired in the spring of that year",
    "She opened the door and looked at the people in the",
    "Researchers have found that small changes in the",
    "Yesterday I wrote to a friend about my",
    "Q: What is the topic? A: The",
    "He said that it was all because of the",
    "I have a question about how to",
    "In other words, it is a kind of",
)
RELATIVE_STEP = 0.5
"""The step of the central difference, as a fraction of the median norm of the texts' states."""
FIRST_READ_POSITION = 4


class JacobianLens:
    def __init__(self, session: InjectionSession, layers: Sequence[Layer]) -> None:
        self._model, self._layers = session.model, list(layers)
        self._token_ids = session.encode(NEUTRAL_TEXTS, raw=True)
        self._steps: dict[Component, dict[Layer, float]] = {}

    def compute_effects(self, vectors: np.ndarray, layers: Sequence[Layer], component: Component) -> np.ndarray:
        """`[vectors, vocabulary]`: the change in each mean logit for each unit of norm, less that of all tokens."""
        engine, last_layer = self._model.engine, self._model.block_count - 1
        steps = np.array([self._get_steps(component)[layer] for layer in layers])[:, None]
        offsets = (steps * vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
        # The first token is an attention sink with an outlier norm, so it is not edited.
        edits = [
            AddEdit(layer, sign * offset, component=component, position=1, onward=True)
            for layer, offset in zip(layers, offsets, strict=True)
            for sign in (1, -1)
        ]
        requests = [
            Request(ids, [edit], [last_layer], [range(FIRST_READ_POSITION, len(ids))], component="head_input")
            for edit in edits
            for ids in self._token_ids
        ]
        states = np.array([response.states[0, 0] for response in engine.run(requests)], np.float64)
        means = states.reshape(len(vectors), 2, len(self._token_ids), -1).mean(axis=2)
        # The head is linear, so it runs once for a vector, and half precision rounds a difference and not its terms.
        effects = engine.compute_logit_changes(means[:, 0] - means[:, 1])[:, : len(self._model.tokenizer)]
        return ((effects - effects.mean(axis=1, keepdims=True)) / (2 * steps)).astype(np.float32)

    def _get_steps(self, component: Component) -> dict[Layer, float]:
        # Attention and MLP outputs are added to the residual stream, so its norm is their scale.
        component = "heads" if component == "heads" else "block"
        if component not in self._steps:
            requests = [
                Request(ids, (), self._layers, range(1, len(ids)), component=component) for ids in self._token_ids
            ]
            norms = [np.linalg.norm(response.states, axis=2) for response in self._model.engine.run(requests)]
            steps = RELATIVE_STEP * np.median(np.concatenate(norms, axis=1), axis=1)
            self._steps[component] = dict(zip(self._layers, steps.tolist(), strict=True))
        return self._steps[component]
