"""Matches the tokens of a pair's target with those of its source, for each `position` of the result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from basinscope.core.errors import InputError
from basinscope.injection.patching.pairs import PatchPair, PatchPrompt

ROLES = ("before", "span-first", "span-middle", "span-last", "after", "last")


class TokenMatch(NamedTuple):
    """A position in the target, and the position in the source whose state it gets."""

    target: int
    source: int


type Patch = tuple[TokenMatch, ...]
"""The tokens that one run replaces."""


class Alignment(Protocol):
    @property
    def labels(self) -> Sequence[int | str]:
        """The values of the column `position`."""

    def list_patches(self, pair: PatchPair) -> list[list[Patch]]:
        """For each label, the patches whose values are averaged. It has none if the pair has no such tokens."""


@dataclass(frozen=True)
class EndAlignment:
    """Numbered positions, which count from the end in prompts of different lengths."""

    offsets: list[int]
    """Ascending negative indices."""
    target_length: int
    """That of the longest target, in which the labels count from 0."""

    @property
    def labels(self) -> list[int]:
        return [offset + self.target_length for offset in self.offsets]

    def list_patches(self, pair: PatchPair) -> list[list[Patch]]:
        matches = _match_ends(range(len(pair.target.token_ids)), range(len(pair.source.token_ids)))
        if not matches:
            raise InputError(
                f"One of the prompts {pair.source.id!r} and {pair.target.id!r} has a single token, whose state "
                "cannot be exchanged with a later token's. Use prompts of at least 2 tokens."
            )
        if -self.offsets[-1] > len(matches):
            raise InputError(
                f"Prompts {pair.source.id!r} and {pair.target.id!r} are aligned only at their last "
                f"{len(matches)} token(s). Use a --position from -{len(matches)} to -1."
            )
        return [[(matches[offset],)] if -offset <= len(matches) else [] for offset in self.offsets]


@dataclass(frozen=True)
class RoleAlignment:
    """Every position, grouped by its role relative to a span, as in causal tracing (Meng et al., 2022)."""

    labels: Sequence[str] = ROLES

    def list_patches(self, pair: PatchPair) -> list[list[Patch]]:
        target, source = _split_roles(pair.target), _split_roles(pair.source)
        return [[(match,) for match in _match_ends(target[role], source[role])] for role in self.labels]


@dataclass(frozen=True)
class JointAlignment:
    """All patches of another alignment as one."""

    alignment: Alignment
    label: str

    @property
    def labels(self) -> list[str]:
        return [self.label]

    def list_patches(self, pair: PatchPair) -> list[list[Patch]]:
        matches = tuple(match for patches in self.alignment.list_patches(pair) for patch in patches for match in patch)
        return [[matches] if matches else []]


def _split_roles(prompt: PatchPrompt) -> dict[str, range]:
    """A span of one token has only a last one. Where a span ends the prompt, its last token has two roles."""
    start, stop, length = prompt.span.start, prompt.span.stop, len(prompt.token_ids)
    bounds = [
        (0, start),
        (start, min(start + 1, stop - 1)),
        (start + 1, stop - 1),
        (stop - 1, stop),
        (stop, length - 1),
        (length - 1, length),
    ]
    return {role: range(*role_bounds) for role, role_bounds in zip(ROLES, bounds, strict=True)}


def _match_ends(target: range, source: range) -> list[TokenMatch]:
    """Align two ranges at their ends. A prompt's first token, an attention sink, matches only another."""
    matches = map(TokenMatch, reversed(target), reversed(source), strict=False)
    return [match for match in matches if (match.target == 0) == (match.source == 0)][::-1]
