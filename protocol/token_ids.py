"""Token ids, held so that a long conversation is stored and compared once, and not once for each call."""

import operator
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, takewhile
from typing import overload

_LONGEST_RUN = 4_096  # Runs that differ are compared id by id, which is slow.
_MOST_KNOWN_IDS = 300_000  # More than any vocabulary has.
_known_ids: dict[int, int] = {}


class TokenIds(Sequence[int]):
    """A read-only sequence of ids. One that is made from another, by `+` or a slice, shares its memory."""

    __slots__ = ("_starts", "runs")

    def __init__(self, runs: Iterable[Sequence[int]] = ()) -> None:
        self.runs = tuple(filter(None, runs))
        """The ids in pieces, which nothing may change."""
        self._starts = (0, *accumulate(map(len, self.runs)))

    @classmethod
    def of(cls, ids: Sequence[int]) -> "TokenIds":
        if isinstance(ids, TokenIds):
            return ids
        try:
            whole: Sequence[int] = array("i", ids)  # A ninth of a list's size.
        except (OverflowError, TypeError):
            whole = tuple(ids)
        return cls(whole[start : start + _LONGEST_RUN] for start in range(0, len(whole), _LONGEST_RUN))

    def __repr__(self) -> str:
        return f"TokenIds.of({self.tolist()})"

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(self.runs)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence):
            return NotImplemented
        return len(self) == len(other) and self.is_start_of(TokenIds.of(other))

    def __add__(self, more: Sequence[int]) -> "TokenIds":
        return TokenIds(self.runs + TokenIds.of(more).runs)

    def __radd__(self, start: Sequence[int]) -> "TokenIds":
        return TokenIds.of(start) + self

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> "TokenIds": ...

    def __getitem__(self, index: int | slice) -> "int | TokenIds":
        wanted, starts = range(len(self))[index], self._starts
        if isinstance(wanted, int):
            at = bisect_right(starts, wanted) - 1
            return self.runs[at][wanted - starts[at]]
        if not wanted or wanted.step != 1:
            return TokenIds.of([self[each] for each in wanted])
        first, end = bisect_right(starts, wanted.start) - 1, bisect_left(starts, wanted.stop)
        runs = list(self.runs[first:end])
        if wanted.stop < starts[end]:
            runs[-1] = runs[-1][: wanted.stop - starts[end - 1]]
        if wanted.start > starts[first]:
            runs[0] = runs[0][wanted.start - starts[first] :]
        return TokenIds(runs)

    @property
    def are_int32(self) -> bool:
        """False only if a server or a model sent something else as ids."""
        return set(map(type, self.runs)) <= {array}

    def tolist(self) -> list[int]:
        return list(self)

    def is_start_of(self, other: "TokenIds") -> bool:
        return self.shared_length(other) == len(self)

    def shared_length(self, other: "TokenIds") -> int:
        """How many ids the two begin with alike."""
        for at in range(_leading(map(operator.is_, self.runs, other.runs)), len(self.runs)):
            run, start = self.runs[at], self._starts[at]
            theirs = other[start : start + len(run)]
            if theirs.runs != (run,) and (alike := _leading(map(operator.eq, run, theirs))) < len(run):
                return start + alike
        return len(self)


def _leading(matches: Iterable[bool]) -> int:
    return sum(takewhile(bool, matches))


def interned_ids(ids: Iterable[int]) -> list[int]:
    """A list in which each id is the one object for its value, which takes a fifth of the memory."""
    if len(_known_ids) > _MOST_KNOWN_IDS:
        _known_ids.clear()
    numbers = list(ids)
    return list(map(_known_ids.setdefault, numbers, numbers))
