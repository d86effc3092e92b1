"""Converts a prompt's text or messages to the model's input tokens."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from basinscope.core.errors import InputError
from basinscope.model.chat_template import ChatRenderer, Messages, TemplateSource

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BATCH_SIZE = 1_024

type TokenizedText = tuple[list[int], np.ndarray]
"""A text's token ids, and the int32 character offset at which each token ends."""


class TokenizerLike(Protocol):
    name: str
    context: int | None

    @property
    def chat_template(self) -> TemplateSource | None: ...

    @property
    def special_tokens(self) -> dict[str, Any]:
        """The template variables that the tokenizer defines, such as `bos_token`."""

    def tokenize(self, texts: list[str], *, add_special_tokens: bool) -> list[TokenizedText]: ...


@dataclass(frozen=True)
class PromptFormat:
    chat: bool = False
    system: str | None = None
    prefill: str | None = None
    chat_options: dict[str, Any] = field(default_factory=dict)
    truncate: bool = False

    def __post_init__(self) -> None:
        if not self.chat and (self.system is not None or self.prefill is not None or self.chat_options):
            raise InputError("--system, --prefill and --chat-option apply to the chat template. Add --chat.")


@dataclass
class EncodedPrompt:
    text: str
    """Exactly what was tokenized."""
    ids: list[int]
    ends: np.ndarray
    """The int32 character offset in `text` at which each token ends."""
    last_user: int
    """The position of the user's last token, or -1 if that is unknown."""
    removed_characters: range = range(0)
    """The characters of the rendered text that truncation removed."""
    truncated: bool = False


class PrefillField(NamedTuple):
    """`prefill[start:stop]` is `{column}`."""

    start: int
    stop: int
    column: str


def find_prefill_fields(prefill: str, columns: Collection[str]) -> list[PrefillField]:
    """Each `{NAME}` that names one of `columns`, ignoring case. Other braces are literal text."""
    names = {name.casefold(): name for name in columns} | {name: name for name in columns}
    return [
        PrefillField(*match.span(), column)
        for match in re.finditer(r"\{([^{}]+)\}", prefill)
        if (column := names.get(match[1]) or names.get(match[1].casefold()))
    ]


def get_shared_prefill(prefill: str | None, columns: Collection[str]) -> str | None:
    """The prefill of a prompt that has no columns: the text before the first field, whose token takes the space."""
    fields = find_prefill_fields(prefill or "", columns)
    return prefill[: fields[0].start].rstrip(" ") if prefill and fields else prefill


def tokenize_batch(tokenizer: Tokenizer, texts: list[str], add_special_tokens: bool) -> list[TokenizedText]:
    """Tokenize `texts` on all cores, without the padding or truncation that a tokenizer.json may configure."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return [
        (encoding.ids, np.fromiter(map(itemgetter(1), encoding.offsets), np.int32, len(encoding)))
        for encoding in tokenizer.encode_batch(texts, add_special_tokens=add_special_tokens)
    ]


def create_renderer(model: TokenizerLike, formatting: PromptFormat, chat_time: datetime | None = None) -> ChatRenderer:
    """`chat_time` is what the template's clock reads, by default the current time."""
    if not model.chat_template:
        raise InputError(f"Model {model.name!r} has no chat template. Leave out --chat, or use a chat model.")
    return ChatRenderer(model.chat_template, model.special_tokens, formatting.chat_options, chat_time or datetime.now())


def get_added_token_ids(model: TokenizerLike) -> tuple[list[int], list[int]]:
    """Return the ids that the tokenizer adds before and after a text, such as BOS and EOS."""
    text_ids, all_ids = (model.tokenize(["a"], add_special_tokens=enabled)[0][0] for enabled in (False, True))
    start = next((index for index in range(len(all_ids)) if all_ids[index : index + len(text_ids)] == text_ids), 0)
    return all_ids[:start], all_ids[start + len(text_ids) :]


def encode_prompts(
    model: TokenizerLike,
    ids: Sequence[str],
    prompts: Sequence[str | Messages],
    formatting: PromptFormat,
    chat_time: datetime | None = None,
    prefills: Sequence[str | None] | None = None,
) -> Iterator[EncodedPrompt]:
    """A prompt starts with the tokenizer's BOS exactly once, and never gets the EOS that a tokenizer appends.

    `prefills` has each prompt's own prefill, which replaces that of `formatting`.
    """
    prefills = [formatting.prefill] * len(prompts) if prefills is None else prefills
    renderer = create_renderer(model, formatting, chat_time) if formatting.chat else None
    prefix_ids = [] if renderer else get_added_token_ids(model)[0]  # a chat template writes its own BOS
    prefix_ends = np.zeros(len(prefix_ids), np.int32)
    for batch in batched(zip(ids, prompts, prefills, strict=True), _BATCH_SIZE, strict=False):
        rendered = [
            render_prompt(renderer, prompt_id, prompt, formatting.system, prefill)
            for prompt_id, prompt, prefill in batch
        ]
        tokenized = model.tokenize([text for text, _ in rendered], add_special_tokens=False)
        for (prompt_id, *_), (text, user_end), (token_ids, ends) in zip(batch, rendered, tokenized, strict=True):
            if token_ids[: len(prefix_ids)] != prefix_ids:
                token_ids, ends = prefix_ids + token_ids, np.concatenate([prefix_ends, ends])
            if not token_ids:
                raise InputError(f"Prompt {prompt_id!r} has no tokens. Give it text, or remove it.")
            ends = np.maximum.accumulate(ends, dtype=np.int32)
            encoded = EncodedPrompt(text, token_ids, ends, find_token_ending_at(ends, user_end))
            yield _fit_to_context(prompt_id, encoded, model.context, formatting)


def render_prompt(
    renderer: ChatRenderer | None, prompt_id: str, prompt: str | Messages, system: str | None, prefill: str | None
) -> tuple[str, int]:
    """Return the text to tokenize, and the character at which the last user message ends, or 0 if unknown."""
    if renderer is None:
        return str(prompt), 0
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system is not None:
        if messages[0]["role"] == "system":
            raise InputError(f"Prompt {prompt_id!r} has its own system message. Remove it, or leave out --system.")
        messages = [{"role": "system", "content": system}, *messages]
    return renderer.render_prompt(prompt_id, messages, prefill)


def find_token_ending_at(ends: np.ndarray, offset: int) -> int:
    """Return the index of the last token that holds part of the character before `offset`, or -1. `ends` is sorted."""
    if not 0 < offset <= ends[-1]:
        return -1
    return int(ends.searchsorted(ends[ends.searchsorted(offset)], side="right")) - 1


def _fit_to_context(
    prompt_id: str, prompt: EncodedPrompt, context_length: int | None, formatting: PromptFormat
) -> EncodedPrompt:
    """Truncation removes the end of the user's text, and keeps the chat template's suffix."""
    if context_length is None or len(prompt.ids) <= context_length:
        return prompt
    suffix_start = prompt.last_user + 1 if prompt.last_user >= 0 else len(prompt.ids)
    kept_count = context_length - (len(prompt.ids) - suffix_start)
    if not formatting.truncate or kept_count < 1:
        fix = "Shorten it" if formatting.truncate else "Shorten it, or pass --truncate"
        raise InputError(
            f"Prompt {prompt_id!r} has {len(prompt.ids):,} tokens, and the model's limit is {context_length}. {fix}."
        )
    cut_start, cut_end = prompt.ends[kept_count - 1], prompt.ends[suffix_start - 1]
    return EncodedPrompt(
        prompt.text[:cut_start] + (prompt.text[cut_end:] if prompt.last_user >= 0 else ""),
        prompt.ids[:kept_count] + prompt.ids[suffix_start:],
        np.concatenate([prompt.ends[:kept_count], prompt.ends[suffix_start:] - (cut_end - cut_start)]),
        kept_count - 1 if prompt.last_user >= 0 else -1,
        range(cut_start, cut_end if prompt.last_user >= 0 else len(prompt.text)),
        truncated=True,
    )
