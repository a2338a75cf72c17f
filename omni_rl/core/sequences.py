"""Sequences that make each item when it is asked for."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar, overload

T = TypeVar("T")


class LazySequence(Sequence[T]):
    """`length` items, where item i is `read(i)`. Nothing is kept, so threads can share it."""

    def __init__(self, length: int, read: Callable[[int], T]) -> None:
        self._positions = range(length)
        self._read = read

    def __len__(self) -> int:
        return len(self._positions)

    def __iter__(self) -> Iterator[T]:
        # The inherited one would take an IndexError inside `read` for the end.
        return map(self._read, self._positions)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: int | slice) -> T | Sequence[T]:
        if isinstance(index, slice):
            picked = self._positions[index]
            return LazySequence(len(picked), lambda i: self._read(picked[i]))
        return self._read(self._positions[index])
