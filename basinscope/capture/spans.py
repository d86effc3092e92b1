"""Locates the tokens of `--tokens response`, `span:COLUMN` and `span-end:COLUMN` in an encoded prompt."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from os.path import commonprefix

from basinscope.core.errors import InputError
from basinscope.model.chat_template import Messages
from basinscope.model.formatting import EncodedPrompt, find_token_ending_at
from basinscope.store.schema.token_choices import get_span_column

_MARKER = "basinscope7marks7span7"


@dataclass
class SpanLocator:
    """Searches a row's own text: its messages and its prefill, but neither `--system` nor the chat template's text."""

    row: Mapping[str, str]
    content: str | Messages
    prefill: str | None
    encoded: EncodedPrompt
    render: Callable[[str | Messages, str | None], str]
    """Returns the text to tokenize for a content and a prefill."""

    def find_token_range(self, choice: str) -> tuple[int, int]:
        """The `[start, stop)` positions that `choice` reads. They include tokens that only overlap its text."""
        column, encoded = get_span_column(choice), self.encoded
        text = self.render(self.content, self.prefill) if encoded.truncated else encoded.text
        start, stop = self._locate_span(text, column) if column else self._locate_response(text)
        if (removed := encoded.removed_characters) and stop > removed.start:
            if start < removed.stop:
                raise self._create_error(f"loses text of --tokens {choice} to --truncate. Shorten or remove it")
            start, stop = start - len(removed), stop - len(removed)
        first = int(encoded.ends.searchsorted(start, side="right"))
        last = find_token_ending_at(encoded.ends, min(stop, int(encoded.ends[-1])))
        if last < first:
            raise self._create_error(
                f"has no token at the text of --tokens {choice}. That needs a tokenizer that reports offsets"
            )
        return last if choice.startswith("span-end:") else first, last + 1

    def _locate_response(self, text: str) -> tuple[int, int]:
        parts = self._list_parts()
        ends_with_answer = not isinstance(self.content, str) and self.content[-1]["role"] == "assistant"
        index = len(parts) - 2 if ends_with_answer else len(parts) - 1
        if not parts[index].strip():
            raise self._create_error(
                "has no answer for --tokens response. End it with an assistant message, or pass one with "
                '--prefill "{COLUMN}". For the model\'s own answer, use --generate N --tokens generated'
            )
        before, _, after = self._render_marked(index, 0, len(parts[index])).partition(_MARKER)
        return len(commonprefix([text, before])), len(text.removesuffix(after))  # noqa: RUF071 (not paths)

    def _locate_span(self, text: str, column: str) -> tuple[int, int]:
        if not (value := self.row[column].strip()):
            raise self._create_error(f"has no value in column {column!r}. Fill it in, or remove the row")
        parts = self._list_parts()
        matches = [(index, start) for index, part in enumerate(parts) for start in _find_all(part, value)]
        # "cat" in "the cat's category" is unambiguous.
        matches = [(index, start) for index, start in matches if _is_whole_word(parts[index], start, value)] or matches
        description = f"its {column!r} ({value[:60]!r})"
        if not matches:
            raise self._create_error(
                f"does not contain {description}. Spell the value exactly as in the prompt, or remove the row"
            )
        if len(matches) > 1:
            raise self._create_error(
                f"contains {description} {len(matches):,} times. Extend the value to be unique, or remove the row"
            )
        ((index, offset),) = matches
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

    def _create_error(self, problem: str) -> InputError:
        return InputError(f"Prompt {self.row['id']!r} {problem}.")


def _find_all(text: str, value: str) -> list[int]:
    """The start of every occurrence, including overlapping ones."""
    starts = [text.find(value)]
    while starts[-1] >= 0:
        starts.append(text.find(value, starts[-1] + 1))
    return starts[:-1]


def _is_whole_word(text: str, start: int, value: str) -> bool:
    """Whether neither end of the occurrence at `start` lies between two word characters."""
    return not any(re.fullmatch(r"\w\w", text[max(0, end - 1) : end + 1]) for end in (start, start + len(value)))
