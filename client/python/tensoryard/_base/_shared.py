"""Values that threads share without locks, for the reasons that `_threads.py` gives."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, Protocol, TypeVar

from tensoryard._base import _errors, _threads

T = TypeVar("T")


class Replaceable(Generic[T]):
    """A shared value that is created on first use, and replaced when unfit. Lock-free.

    Threads that find the value unfit at the same time each create a replacement. All of them use
    the first one finished, and discard the others.
    """

    def __init__(self) -> None:
        # The value and a list of (value, list) pairs that compete to replace it. The first one
        # wins.
        self._pair: tuple[T | None, list[Any]] = None, []

    def peek(self) -> T | None:
        return self._last_pair()[0]

    def get(
        self, is_fit: Callable[[T], bool], make: Callable[[], T], discard: Callable[[T], object]
    ) -> T:
        """Returns the value, or a new one from `make`. A new one that loses goes to `discard`."""
        while True:
            value, successors = self._last_pair()
            if value is not None and is_fit(value):
                return value
            made = make()
            successors.append((made, []))
            if successors[0][0] is made:
                return made
            discard(made)

    def _last_pair(self) -> tuple[T | None, list[Any]]:
        pair = self._pair
        while pair[1]:
            pair = self._pair = pair[1][0]
        return pair


class _Closable(Protocol):
    pid: int  # The process that opened it.
    closed: bool

    def close(self) -> None: ...


Opened = TypeVar("Opened", bound=_Closable)


def _close_soon(opened: _Closable) -> None:
    """Closes on another thread, since a finalizer must not block."""
    if opened.pid == os.getpid() and not opened.closed:
        _threads.start("tensoryard-close", opened.close)


class PerProcess(Generic[Opened]):
    """Something that each process must open for itself, such as a connection.

    `make` is called on first use in a process. In a forked child it gets the parent's value, and
    otherwise None. The value is closed with this object, or once this object is garbage.
    """

    def __init__(self, make: Callable[[Opened | None], Opened]) -> None:
        self._make = make
        self._value: Replaceable[Opened] = Replaceable()
        self.peek = self._value.peek
        self.closed = False

    def get(self) -> Opened:
        """Raises FailedPreconditionError after `close`."""
        if self.closed:
            raise _errors.FailedPreconditionError("this client has been closed")
        opened = self.peek()
        if opened is None or opened.pid != os.getpid():
            opened = self._value.get(
                lambda each: each.pid == os.getpid(), self._open, lambda each: each.close()
            )
            if self.closed:  # A concurrent `close` may have missed it.
                opened.close()
        return opened

    def close(self) -> None:
        self.closed = True
        if (opened := self.peek()) is not None and opened.pid == os.getpid():
            opened.close()

    def _open(self) -> Opened:
        opened = self._make(self.peek())
        # The finalizer also keeps the parent's value alive in a forked child, where freeing a gRPC
        # channel is unsafe.
        weakref.finalize(self, _close_soon, opened).atexit = False
        return opened
