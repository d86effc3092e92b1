"""The Jacobian lens: the central difference of the final logits along a vector, averaged over neutral texts."""

from collections.abc import Sequence

import numpy as np

from basinscope.core.hook_point import Component
from basinscope.core.layers import Layer
from basinscope.injection.session import InjectionSession
from basinscope.model.edits import AddEdit
from basinscope.model.formatting import PromptFormat, encode_prompts
from basinscope.model.requests import Request

# A language model wrote these. A token attends to all the edited ones before it, so a few long texts name a topic more
# often than many short ones, and only the second half of each is read. benchmarks/lens.py measures the result.
NEUTRAL_TEXTS = (
    "The old bridge was repaired in the spring of that year, and the people of the town came to see the work. A short "
    "report in the local paper described the new",
    "Yesterday I wrote to a friend about my week. She asked me what the problem was, and I told her about the things "
    "that had happened. We talked for an hour about the",
    "Q: What is the topic of this page? A: It is about the things that you need to know about a subject. Researchers "
    "have found that most questions are about the",
)
MAX_TEXT_TOKENS = 40
RELATIVE_STEP = 0.9
"""The step of the central difference, as a fraction of the median distance of the texts' states from their mean.

A much smaller step gives the exact derivative, which depends more on each text and names fewer topics.
"""


class JacobianLens:
    def __init__(self, session: InjectionSession, layers: Sequence[Layer]) -> None:
        self._model, self._layers = session.model, list(layers)
        prompt_format = PromptFormat(truncate=True, bos=session.stored_format.bos)
        prompts = encode_prompts(self._model, NEUTRAL_TEXTS, NEUTRAL_TEXTS, prompt_format)
        self._token_ids = [prompt.ids[:MAX_TEXT_TOKENS] for prompt in prompts]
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
            Request(ids, [edit], [last_layer], [range(len(ids) // 2, len(ids))], component="head_input")
            for edit in edits
            for ids in self._token_ids
        ]
        states = np.array([response.states[0, 0] for response in engine.run(requests)], np.float64)
        means = states.reshape(len(vectors), 2, len(self._token_ids), -1).mean(axis=2)
        # The head is linear, so it runs once for a vector, and half precision rounds a difference and not its terms.
        effects = engine.compute_logit_changes(means[:, 0] - means[:, 1])[:, : len(self._model.tokenizer)]
        return ((effects - effects.mean(axis=1, keepdims=True)) / (2 * steps)).astype(np.float32)

    def _get_steps(self, component: Component) -> dict[Layer, float]:
        # Attention and MLP outputs are added to the residual stream, so it sets their scale.
        component = "heads" if component == "heads" else "block"
        if component not in self._steps:
            requests = [
                Request(ids, (), self._layers, range(1, len(ids)), component=component) for ids in self._token_ids
            ]
            states = np.concatenate([response.states for response in self._model.engine.run(requests)], axis=1)
            distances = np.linalg.norm(states - states.mean(axis=1, keepdims=True), axis=2)
            steps = RELATIVE_STEP * np.median(distances, axis=1)
            self._steps[component] = dict(zip(self._layers, steps.tolist(), strict=True))
        return self._steps[component]
