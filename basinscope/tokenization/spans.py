"""Locates the tokens of `response`, `span:COLUMN` and `span-end:COLUMN` in an encoded prompt."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from os.path import commonprefix

from basinscope.core.errors import InputError, format_choices
from basinscope.model.chat_template import Messages
from basinscope.model.formatting import EncodedPrompt, find_token_ending_at
from basinscope.prompts.conversations import parse_messages
from basinscope.store.schema.token_choices import get_span_column, get_span_occurrence

_MARKER = "basinscope7marks7span7"


class SpanError(InputError):
    """A prompt in which a token choice cannot be located."""

    description = "have no such tokens"

    def __init__(self, prompt_id: str, problem: str) -> None:
        super().__init__(f"Prompt {prompt_id!r} {problem}.")
        self.prompt_id = prompt_id


class RepeatedSpanError(SpanError):
    description = "repeat their span"


def combine_span_errors(errors: Sequence[SpanError]) -> InputError:
    """The first error, with the number of prompts that have an error of each type."""
    ids_by_type: dict[type[SpanError], dict[str, None]] = {}
    for error in errors:
        ids_by_type.setdefault(type(error), {})[error.prompt_id] = None
    counts = (
        f"{len(ids):,} prompt(s) {error_type.description} (ids {format_choices(ids, 5)})"
        for error_type, ids in ids_by_type.items()
    )
    return InputError(f"{errors[0].args[0]} In all, {' and '.join(counts)}.")


@dataclass
class SpanLocator:
    """Searches a row's own text: its messages and its prefill, but neither `--system` nor the chat template's text."""

    row: Mapping[str, str]
    content: str | Messages
    prefill: str | None
    encoded: EncodedPrompt
    render: Callable[[str | Messages, str | None], str]
    """Returns the text to tokenize for a content and a prefill."""
    includes_first_token: bool
    """Whether a span of several tokens may start at position 0, as in releases up to 0.3.0."""
    option: str
    """The option that error messages name."""

    def find_token_range(self, choice: str) -> tuple[int, int]:
        """The `[start, stop)` positions that `choice` reads. They include tokens that only overlap its text."""
        column, encoded = get_span_column(choice), self.encoded
        text = self.render(self.content, self.prefill) if encoded.truncated else encoded.text
        start, stop = self._locate_span(text, choice, column) if column else self._locate_response(text)
        if (removed := encoded.removed_characters) and stop > removed.start:
            if start < removed.stop:
                raise self._create_error(f"loses text of {self.option} {choice} to --truncate. Shorten or remove it")
            start, stop = start - len(removed), stop - len(removed)
        first = int(encoded.ends.searchsorted(start, side="right"))
        last = find_token_ending_at(encoded.ends, min(stop, int(encoded.ends[-1])))
        if last < first:
            raise self._create_error(
                f"has no token at the text of {self.option} {choice}. That needs a tokenizer that reports offsets"
            )
        if first == 0 < last and not self.includes_first_token:  # that state's norm would dominate the mean
            first = 1
        return last if choice.startswith("span-end:") else first, last + 1

    def _locate_response(self, text: str) -> tuple[int, int]:
        parts = self._list_parts()
        ends_with_answer = not isinstance(self.content, str) and self.content[-1]["role"] == "assistant"
        index = len(parts) - 2 if ends_with_answer else len(parts) - 1
        if not parts[index].strip():
            raise self._create_error(
                f"has no answer for {self.option} response. End it with an assistant message, or pass one with "
                '--prefill "{COLUMN}". For the model\'s own answer, use --generate N --tokens generated'
            )
        before, _, after = self._render_marked(index, 0, len(parts[index])).partition(_MARKER)
        return len(commonprefix([text, before])), len(text.removesuffix(after))  # noqa: RUF071 (not paths)

    def _locate_span(self, text: str, choice: str, column: str) -> tuple[int, int]:
        parts, value = self._list_parts(), self.row[column].strip()
        if not any(value in part for part in parts) and (messages := parse_messages(value, f"Column {column!r}")):
            value = messages[-1]["content"].strip()
        if not value:
            raise self._create_error(f"has no value in column {column!r}. Fill it in, or remove the row")
        matches = [(index, start) for index, part in enumerate(parts) for start in _find_all(part, value)]
        # "cat" in "the cat's category" is unambiguous.
        matches = [(index, start) for index, start in matches if _is_whole_word(parts[index], start, value)] or matches
        description = f"its {column!r} ({value[:60]!r})"
        if not matches:
            raise self._create_error(
                f"does not contain {description}. Spell the value exactly as in the prompt, or remove the row"
            )
        occurrence = get_span_occurrence(choice)
        if len(matches) > 1 and not occurrence:
            raise RepeatedSpanError(
                self.row["id"],
                f"contains {description} {len(matches):,} times. Choose one with {self.option} {choice}:first or "
                f"{choice}:last",
            )
        index, offset = matches[-1 if occurrence == "last" else 0]
        start = self._render_marked(index, offset, offset + len(value)).find(_MARKER)
        if start < 0 or not text.startswith(value, start):
            raise self._create_error(f"has {description} in text that the chat template changes. Remove the row")
        return start, start + len(value)

    def _list_parts(self) -> list[str]:
        """The text of each message, and then the prefill."""
        contents = [self.content] if isinstance(self.content, str) else [item["content"] for item in self.content]
        return [*contents, self.prefill or ""]

    def _render_marked(self, index: int, start: int, stop: int) -> str:
        """Templates trim and rewrite text, so characters of a part are located by rendering a marker in their place."""
        parts = self._list_parts()
        parts[index] = parts[index][:start] + _MARKER + parts[index][stop:]
        *contents, prefill = parts
        if isinstance(self.content, str):
            return self.render(contents[0], prefill)
        messages = [{**item, "content": content} for item, content in zip(self.content, contents, strict=True)]
        return self.render(messages, prefill)

    def _create_error(self, problem: str) -> SpanError:
        return SpanError(self.row["id"], problem)


def _find_all(text: str, value: str) -> list[int]:
    """The start of every occurrence, including overlapping ones."""
    starts = [text.find(value)]
    while starts[-1] >= 0:
        starts.append(text.find(value, starts[-1] + 1))
    return starts[:-1]


def _is_whole_word(text: str, start: int, value: str) -> bool:
    """Whether neither end of the occurrence at `start` lies between two word characters."""
    return not any(re.fullmatch(r"\w\w", text[max(0, end - 1) : end + 1]) for end in (start, start + len(value)))
