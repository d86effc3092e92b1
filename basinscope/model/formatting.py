"""Converts a prompt's text or messages to the model's input tokens."""

import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import lru_cache
from itertools import chain
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from basinscope.core.errors import InputError
from basinscope.model.batch_tokenization import TokenizedText
from basinscope.model.chat_template import ChatRenderer, Messages, TemplateSource
from basinscope.prompts.conversations import SYSTEM_COLUMNS
from basinscope.prompts.fields import FieldTemplate, decode_json, resolve_field

if TYPE_CHECKING:
    import pandas as pd

_BATCH_CHARACTERS = 1 << 20


class TokenizerLike(Protocol):
    name: str
    context: int | None

    @property
    def chat_template(self) -> TemplateSource | None: ...

    @property
    def special_tokens(self) -> dict[str, Any]:
        """The template variables that the tokenizer defines, such as `bos_token`."""

    def get_setting(self, name: str) -> Any: ...

    def tokenize(self, texts: list[str], *, add_special_tokens: bool) -> list[TokenizedText]: ...


@dataclass(frozen=True)
class PromptFormat:
    chat: bool = False
    system: str | None = None
    prefill: str | None = None
    chat_options: dict[str, Any] = field(default_factory=dict)
    truncate: bool = False
    bos: bool = False
    """Start with BOS, also where neither the tokenizer nor the chat template adds it."""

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


class RowFormatter:
    """Gives each row its own `PromptFormat`: the fields of `--system` and `--prefill` filled in, and its tools."""

    def __init__(self, formatting: PromptFormat, columns: Collection[str], *, is_legacy: bool = False) -> None:
        self._is_legacy, system, self.notes = is_legacy, formatting.system, list[str]()
        chat_columns = columns if formatting.chat and not is_legacy else ()
        system_fields = (resolve_field(name, columns) for name in SYSTEM_COLUMNS if formatting.chat)
        system_field = next(filter(None, system_fields), None)
        if system_field and is_legacy:
            self.notes.append(
                f"The release that started this store ignored column {system_field.column!r}, and so do its new "
                "prompts. Capture with --overwrite to use it as the system message."
            )
        elif system_field and system is None:
            system = f"{{{system_field.column}}}"
            self.notes.append(f"Used column {system_field.column!r} as each prompt's system message.")
        self._system, self._prefill = (
            None if text is None else FieldTemplate.parse(option, text, columns, is_legacy=is_legacy)
            for option, text in (("--system", system), ("--prefill", formatting.prefill))
        )
        if system_field and not is_legacy and self._system and not self._system.fields:
            self.notes.append(f"--system is used instead of column {system_field.column!r}.")
        literal_names = re.findall(r"\{([^{}]+)\}", self._prefill.literal_text) if self._prefill else []
        self.notes += [
            f"--prefill has the literal text {{{name}}}. For the column's value in braces, write {{{{{{{name}}}}}}}."
            for name in literal_names
            if resolve_field(name, chat_columns)
        ]
        self._tools = None if "tools" in formatting.chat_options else resolve_field("tools", chat_columns)
        self.has_system_fields = bool(self._system and self._system.fields)
        self.has_prefill_fields = bool(self._prefill and self._prefill.fields)
        shared_prefill = self._prefill.prefix if self._prefill else None
        self.shared_format = replace(
            formatting,
            system=self._system.prefix if self._system and not self.has_system_fields else None,
            prefill=shared_prefill.rstrip(" ") if shared_prefill and self.has_prefill_fields else shared_prefill,
        )
        """For a prompt with no columns. Its prefill ends before the first field, whose token takes the space."""

    def fill_rows(self, table: pd.DataFrame, json_columns: Collection[str] = ()) -> list[PromptFormat]:
        """`json_columns` are those whose text stands for lists and objects."""
        fields = [field for template in (self._system, self._prefill) if template for field in template.fields]
        if not (columns := {field.column for field in (*fields, self._tools) if field}):
            return [self.shared_format] * len(table)
        decoded_columns = () if self._is_legacy else columns.intersection(json_columns)
        return [
            self._fill_row(row | {name: decode_json(row[name]) for name in decoded_columns}, f"Prompt {prompt_id!r}")
            for prompt_id, row in zip(table["id"], table[list(columns)].to_dict("records"), strict=True)
        ]

    def _fill_row(self, row: dict[Any, Any], location: str) -> PromptFormat:
        system, prefill = (item.fill(row, location) if item else None for item in (self._system, self._prefill))
        if self.has_system_fields and not (system and system.strip()):
            system = None
        options = self.shared_format.chat_options
        tools = decode_json(row[self._tools.column]) if self._tools else None
        if tools and isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools):
            options = {**options, "tools": tools}
        return replace(self.shared_format, system=system, prefill=prefill, chat_options=options)


class PromptRenderer:
    """Renders prompts with their own `PromptFormat`. `chat_time` is what the chat template's clock reads."""

    def __init__(self, model: TokenizerLike, formatting: PromptFormat, chat_time: datetime | None) -> None:
        chat_time = chat_time or datetime.now()

        @lru_cache(64)
        def get_renderer(tools_json: str) -> ChatRenderer:
            options = formatting.chat_options | json.loads(tools_json)
            return create_renderer(model, replace(formatting, chat_options=options), chat_time)

        self._get_renderer, self._shared_options = get_renderer, formatting.chat_options

    def render(self, prompt_id: str, prompt: str | Messages, formatting: PromptFormat) -> tuple[str, int]:
        """Return the text to tokenize, and the character at which the last user message ends, or 0 if unknown."""
        if not formatting.chat:
            return str(prompt), 0
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if formatting.system is not None and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": formatting.system}, *messages]
        elif formatting.system not in (None, messages[0]["content"]):
            raise InputError(
                f"Prompt {prompt_id!r} has its own system message, and another from --system or a system column. "
                "Remove one."
            )
        options = formatting.chat_options
        tools_json = "{}" if options == self._shared_options else json.dumps({"tools": options["tools"]})
        return self._get_renderer(tools_json).render_prompt(prompt_id, messages, formatting.prefill)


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


def _get_bos_ids(model: TokenizerLike) -> list[int]:
    """The tokenizer's BOS, or else the config's. GPT-2's tokenizer files name none."""
    if bos_text := model.special_tokens.get("bos_token"):
        return model.tokenize([bos_text], add_special_tokens=False)[0][0]
    if not isinstance(bos_id := model.get_setting("bos_token_id"), int):
        raise InputError(f"Model {model.name!r} defines no BOS token. Leave out --bos, or put a token in --template.")
    return [bos_id]


def encode_prompts(
    model: TokenizerLike,
    ids: Sequence[str],
    prompts: Sequence[str | Messages],
    formatting: PromptFormat,
    chat_time: datetime | None = None,
    row_formats: Sequence[PromptFormat] | None = None,
) -> Iterator[EncodedPrompt]:
    """A prompt starts with the tokenizer's BOS exactly once, and never gets the EOS that a tokenizer appends.

    `row_formats`, from a `RowFormatter`, replace `formatting` for each prompt.
    """
    row_formats = [formatting] * len(prompts) if row_formats is None else row_formats
    renderer = PromptRenderer(model, formatting, chat_time)
    prefix_ids = [] if formatting.chat else get_added_token_ids(model)[0]  # a chat template writes its own BOS
    if formatting.bos and not prefix_ids:
        prefix_ids = _get_bos_ids(model)
    prefix_ends = np.zeros(len(prefix_ids), np.int32)

    def tokenize(batch: Sequence[tuple[str, int]]) -> Iterator[tuple[tuple[str, int], TokenizedText]]:
        return zip(batch, model.tokenize([text for text, _ in batch], add_special_tokens=False), strict=True)

    rendered = map(renderer.render, ids, prompts, row_formats, strict=True)
    # The tokenizer releases the GIL, so it runs on later batches while this thread renders and the caller consumes.
    with ThreadPoolExecutor(1) as pool:
        batches = pool.map(tokenize, _split_batches(rendered), buffersize=2)
        for prompt_id, ((text, user_end), (token_ids, ends)) in zip(ids, chain.from_iterable(batches), strict=True):
            if token_ids[: len(prefix_ids)] != prefix_ids:
                token_ids, ends = prefix_ids + token_ids, np.concatenate([prefix_ends, ends])
            if not token_ids:
                raise InputError(f"Prompt {prompt_id!r} has no tokens. Give it text, or remove it.")
            encoded = EncodedPrompt(text, token_ids, ends, find_token_ending_at(ends, user_end))
            yield _fit_to_context(prompt_id, encoded, model.context, formatting)


def _split_batches(rendered: Iterable[tuple[str, int]]) -> Iterator[list[tuple[str, int]]]:
    batch, character_count = [], 0
    for item in rendered:
        batch.append(item)
        if (character_count := character_count + len(item[0])) >= _BATCH_CHARACTERS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch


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
