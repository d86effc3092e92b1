"""The tokens of a store's prompts, and the `--tokens` choices among them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from basinscope.core.errors import InputError
from basinscope.core.ragged import compute_offsets, concatenate_ranges
from basinscope.store.schema.manifest import get_positions_path
from basinscope.store.schema.token_choices import has_stored_positions, is_mean_choice

_ARRAY_NAMES = ("text", "ids", "ends", "offsets", "last_user")


@dataclass
class TokenTable:
    text: np.ndarray
    """The rendered text that was tokenized."""
    ids: np.ndarray
    """The token ids of prompt `i` are `ids[offsets[i] : offsets[i + 1]]`."""
    ends: np.ndarray
    """The character offset in `text` at which each token ends."""
    offsets: np.ndarray
    last_user: np.ndarray
    """The position of each prompt's last user token, or -1."""
    ranges: dict[str, np.ndarray] = field(default_factory=dict)
    """For `response` and each span choice: the `[start, stop)` positions that it reads in each prompt."""

    @classmethod
    def from_arrays(cls, read_array: Callable[[str], np.ndarray], choices: Iterable[str]) -> TokenTable:
        """`read_array` takes a path in the store, and `choices` are the store's token choices."""
        ranges = {choice: read_array(get_positions_path(choice)) for choice in filter(has_stored_positions, choices)}
        return cls(**{name: read_array(f"tokens/{name}") for name in _ARRAY_NAMES}, ranges=ranges)

    def to_arrays(self, choices: Iterable[str]) -> dict[str, np.ndarray]:
        """The arrays of a store with the token choices `choices`, by path."""
        ranges = {get_positions_path(choice): self.ranges[choice] for choice in filter(has_stored_positions, choices)}
        return {f"tokens/{name}": getattr(self, name) for name in _ARRAY_NAMES} | ranges

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def get_ids(self, row: int) -> list[int]:
        return self.ids[self.offsets[row] : self.offsets[row + 1]].tolist()

    def get_token_texts(self, row: int) -> list[str]:
        """Each token's substring of the text. It is empty for a special token that the tokenizer added."""
        ends = self.ends[self.offsets[row] : self.offsets[row + 1]].tolist()
        return [self.text[row][start:end] for start, end in pairwise([0, *ends])]

    def get_position(self, choice: str, row: int) -> int:
        """The position that a single-token choice reads, or a negative number if the prompt has no such token."""
        if choice == "all" or is_mean_choice(choice):
            raise InputError(f"--tokens {choice} reads several tokens. Use last, -N, last-user or span-end:COLUMN.")
        if choice in self.ranges:
            return int(self.ranges[choice][row, 0])
        if choice == "last-user":
            return int(self.last_user[row])
        return int(self.offsets[row + 1] - self.offsets[row]) + (-1 if choice == "last" else int(choice))

    def get_positions(self, choice: str, row: int) -> Sequence[int | range]:
        """For each vector of `choice`: its token position, or the range of positions to average."""
        positions = self.get_range(choice, row)
        return [positions] if is_mean_choice(choice) else positions

    def get_range(self, choice: str, row: int) -> range:
        """The positions that `choice` reads within the prompt. For `generated`, that is only the last."""
        length = int(self.offsets[row + 1] - self.offsets[row])
        if choice in self.ranges:
            return range(*self.ranges[choice][row].tolist())
        if choice in ("all", "mean"):
            # The first token is an attention sink, BOS or not: its state's norm would dominate the mean.
            return range(min(1, length - 1) if choice == "mean" else 0, length)
        position = self.get_position("last" if choice == "generated" else choice, row)
        return range(position, position + 1)

    def get_character_range(self, positions: range, row: int) -> tuple[int, int]:
        """The `[start, stop)` characters of `text[row]` that the tokens at `positions` hold, wholly or in part."""
        ends = self.ends[self.offsets[row] : self.offsets[row + 1]]
        start = int(ends[positions.start - 1]) if positions.start else 0
        # The tokens of one character's bytes have the same end.
        return max(0, min(start, int(ends[positions.start]) - 1)), int(ends[positions.stop - 1])

    def get_token_rows(self, prompts: np.ndarray) -> np.ndarray:
        """The indices in `ids` of the tokens of `prompts`."""
        return concatenate_ranges(self.offsets[prompts], self.offsets[prompts + 1] - self.offsets[prompts])

    def select_rows(self, rows: np.ndarray) -> TokenTable:
        token_rows, offsets = self.get_token_rows(rows), compute_offsets(self.offsets[rows + 1] - self.offsets[rows])
        ranges = {choice: values[rows] for choice, values in self.ranges.items()}
        return TokenTable(
            self.text[rows], self.ids[token_rows], self.ends[token_rows], offsets, self.last_user[rows], ranges
        )

    def concatenate(self, other: TokenTable) -> TokenTable:
        """Keeps the `ranges` that both tables have."""
        arrays = {name: np.concatenate([getattr(self, name), getattr(other, name)]) for name in _ARRAY_NAMES}
        arrays["offsets"] = compute_offsets(np.concatenate([self.lengths, other.lengths]))
        shared_choices = self.ranges.keys() & other.ranges.keys()
        ranges = {choice: np.concatenate([self.ranges[choice], other.ranges[choice]]) for choice in shared_choices}
        return TokenTable(**arrays, ranges=ranges)


def append_generated_tokens(
    prompt_ids: list[int], generated_ids: np.ndarray
) -> tuple[list[int], Sequence[int | range]]:
    """The input and the positions for `generated`: the state that produced each of `generated_ids`, which -1 pads."""
    token_ids = prompt_ids + generated_ids[generated_ids >= 0][:-1].tolist()
    return token_ids, [range(len(prompt_ids) - 1, len(token_ids))]
