"""Checks that a capture would compute a store's existing rows the same way, so that two conventions never mix."""

import json
from contextlib import suppress
from typing import TYPE_CHECKING

import numpy as np

from basinscope.core.errors import DamagedStoreError
from basinscope.model.formatting import get_added_token_ids
from basinscope.store.reader import StoreReader
from basinscope.store.schema.layout import TOKEN_CONFLICT
from basinscope.store.schema.manifest import GenerationKey
from basinscope.store.schema.tokens import TokenTable

if TYPE_CHECKING:
    from basinscope.model.loading import Model


def find_conflicts(store: StoreReader, tokens: TokenTable, model: Model) -> list[str]:
    """Describe each kind of stored array that follows an earlier release's convention. `tokens` are the plan's."""
    conflicts = []
    if store.manifest.has_legacy_mean:
        prompt_count = store.manifest.prompts
        first_ids = tokens.ids[tokens.offsets[:-1][:prompt_count]]
        if ((first_ids != model.tokenizer.bos_token_id) & (tokens.lengths[:prompt_count] > 1)).any():
            conflicts.append("mean vectors (an earlier release included each prompt's first token in them)")
    if store.manifest.generated and _decodes_past_token(store, model.tokenizer.eos_token_id):
        conflicts.append("--generate output (an earlier release decoded past the tokenizer's end token)")
    if store.manifest.format < 3 and _has_legacy_tokens(store, tokens, model):
        conflicts.append(TOKEN_CONFLICT)
    return conflicts


def _has_legacy_tokens(store: StoreReader, tokens: TokenTable, model: Model) -> bool:
    """Whether a prompt has a second BOS, an appended EOS, or an empty turn after its final assistant message."""
    if store.manifest.options.get("chat"):
        with suppress(DamagedStoreError):  # only a repair can continue then, and it compares every token
            conversations = store.read_planned_prompts().get("messages", ())
            return any(map(_continues_past_answer, conversations, tokens.text, strict=False))
        return False
    prefix_ids, suffix_ids = get_added_token_ids(model)
    rows = np.flatnonzero(tokens.lengths > 1)
    first, last = tokens.offsets[rows], tokens.offsets[rows + 1] - 1
    # A token that the tokenizer added spans no characters.
    has_second_bos = np.isin(tokens.ids[first + 1], prefix_ids[:1]) & (tokens.ends[first] == 0)
    has_appended_eos = np.isin(tokens.ids[last], suffix_ids) & (tokens.ends[last] == tokens.ends[last - 1])
    return bool((has_second_bos | has_appended_eos).any())


def _continues_past_answer(messages_json: str, rendered_text: str) -> bool:
    with suppress(AttributeError, LookupError, TypeError, ValueError):  # the cell is not a conversation
        final = json.loads(messages_json)[-1]
        return final["role"] == "assistant" and not rendered_text.rstrip().endswith(final["content"].split()[-1])
    return False


def _decodes_past_token(store: StoreReader, token_id: int | None) -> bool:
    for window in range(store.manifest.window_count):
        with suppress(DamagedStoreError):  # a corrupt or uncommitted window is decoded again
            ids = store.read_window(GenerationKey("ids"), window)
            if np.any((ids[:, :-1] == token_id) & (ids[:, 1:] >= 0)):
                return True
    return False
