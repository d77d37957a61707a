"""The loop that takes from a staging map, and loses nothing if its body or its process fails."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from tensoryard._base import _errors, _threads
from tensoryard._base._threads import Mailbox
from tensoryard._resources._staged import StagedBatch
from tensoryard._transport._connection import Connection
from tensoryard._transport._framing import Op

if TYPE_CHECKING:
    from tensoryard._resources._staging_map import StagingMap

_RELEASE_SECONDS = 2.0
_LATE_RELEASE_SECONDS = 0.05  # Enough for a daemon that still answers.

T = TypeVar("T")


class Loop(Iterable[T]):
    """Starts a generator for each `for`, which alone holds it and so ends it when it is left.

    A generator kept in a variable would hold its leases after an exception, and a second `for`
    would take the failed item for done.
    """

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[T]:
        return self._start()


class Keeper:
    """A thread that sends a loop's ops that keep its leases, and those that give them back.

    The garbage collector can end a loop on any thread, even one that the client needs for a call,
    so the last ones are sent from here too.
    """

    def __init__(self, connection: Connection, period: float | None) -> None:
        self.renewal: Callable[[], Op | None] = lambda: None
        self.before_end: Op | None = None
        self.at_end: Op | None = None
        self._connection = connection
        self._pid = os.getpid()
        self._ended: Mailbox[None] = Mailbox()
        self._released: Mailbox[None] = Mailbox()
        _threads.start("tensoryard-leases", self._run, math.inf if period is None else period)

    def end(self) -> None:
        """Waits for the last ops, but barely if a timeout that has passed is ending the loop."""
        self._ended.put(None)
        is_late = isinstance(
            sys.exc_info()[1], (_errors.DeadlineExceededError, _errors.UnavailableError)
        )
        if not sys.is_finalizing() and self._pid == os.getpid():
            self._released.wait(_LATE_RELEASE_SECONDS if is_late else _RELEASE_SECONDS)

    def _run(self, period: float) -> None:
        # Under gevent this is a greenlet, which a forked child inherits.
        while not self._ended.wait(period) and self._pid == os.getpid():
            self._send([self.renewal()], None)
        if self._pid == os.getpid():
            self._send([self.before_end, self.at_end], _RELEASE_SECONDS)
        self._released.put(None)

    def _send(self, ops: list[Op | None], timeout: float | None) -> None:
        # A lost lease shows when the loop acknowledges, and one that is not released runs out.
        with contextlib.suppress(_errors.Error):
            if given := [op for op in ops if op is not None]:
                self._connection.execute(given, timeout)


def _renewal(source: StagingMap, batch: StagedBatch) -> Op:
    """It would fail for a tuple that the loop's body has released since."""
    return source._lease_op("StagingMapRenew", batch._open_leases())


def consume(
    source: StagingMap, take: Op, take_any: Op, renew_every: float | None, timeout: float | None
) -> Generator[StagedBatch, None, None]:
    """Yields what `take` gives or, after that has given nothing, what `take_any` does."""
    keeper = Keeper(source._connection, renew_every)
    try:
        ops = [take]
        while True:
            outputs, error = source._connection.execute(ops, timeout)
            keeper.renewal, keeper.at_end = lambda: None, None
            if len(ops) == 2 and not outputs and isinstance(error, _errors.AbortedError):
                warnings.warn(f"work was done in vain: {error}", RuntimeWarning, stacklevel=3)
                ops = [take]
                continue
            if isinstance(error, _errors.OutOfRangeError):
                return
            if error is not None:
                raise error
            batch = StagedBatch(source, outputs[-1])
            if not batch:
                ops = [take_any]
                continue
            keeper.at_end = source._lease_op("StagingMapRelease", batch._open_leases())
            keeper.renewal = functools.partial(_renewal, source, batch)
            yield batch
            # The acknowledgement rides with the next take, which saves a round trip.
            leases = batch._open_leases()
            ops = [source._lease_op("StagingMapAck", leases), take] if leases else [take]
    finally:
        keeper.end()
