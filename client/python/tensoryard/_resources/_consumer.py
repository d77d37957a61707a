"""The loop behind `StagingMap.consume`, and the lease helpers that dataset readers share."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

from tensoryard._base import _errors, _threads
from tensoryard._base._threads import Mailbox
from tensoryard._protocol._framing import Op
from tensoryard._resources._leased import RENEWALS_PER_LEASE
from tensoryard._resources._loop_exit import is_left_by_exception
from tensoryard._resources._staged import StagedBatch, TupleSource
from tensoryard._transport._connection import Connection

_RELEASE_SECONDS = 2.0
_LATE_RELEASE_SECONDS = 0.05  # Enough for a daemon that still answers.

T = TypeVar("T")


class Loop(Iterable[T]):
    """An iterable that starts a new generator for each `for` statement.

    Only the `for` statement refers to the generator, so leaving the loop closes it and releases its
    leases. A generator kept in a variable would hold its leases after an exception, and a second
    `for` over it would acknowledge the item that had failed.
    """

    def __init__(self, start: Callable[[], Iterator[T]]) -> None:
        self._start = start

    def __iter__(self) -> Iterator[T]:
        return self._start()


class LeaseRenewer:
    """A thread that renews a loop's leases every `period` seconds, and releases them at the end.

    The final ops are sent from this thread too, because the garbage collector can close a loop on
    any thread, even one that the client needs to make a call. Errors are ignored.

    Attributes:
        renewal: Returns the op to send each period, or None.
        before_end: An op to send just before `at_end`, such as a last acknowledgement.
        at_end: The op to send once `end` is called.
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
        """Has the final ops sent, and waits for them: only briefly after a timeout or an outage."""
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
        # Errors can be ignored: the loop learns of a lost lease when it acknowledges, and a lease
        # that is not released runs out.
        with contextlib.suppress(_errors.Error):
            if given := [op for op in ops if op is not None]:
                self._connection.execute(given, timeout)


def _for_open_leases(verb: str, batch: StagedBatch) -> Op:
    """Leaves out the leases that the loop's body has ended, since renewing those would fail."""
    return batch._lease_op(verb, batch._open_parts())


def consume(
    source: TupleSource, take: Op, take_any: Op, lease: float, renews: bool, timeout: float | None
) -> Generator[StagedBatch, None, None]:
    """Yields batches from the op `take`, acknowledging each when the next is requested.

    If `take` returns an empty batch, the next request is `take_any`, which waits for one tuple.
    """
    renewer = LeaseRenewer(source._connection, lease / RENEWALS_PER_LEASE if renews else None)
    try:
        ops = [take]
        while True:
            outputs, error = source._connection.execute(ops, timeout)
            renewer.renewal, renewer.at_end = lambda: None, None
            if len(ops) == 2 and not outputs and isinstance(error, _errors.AbortedError):
                warnings.warn(f"work was done in vain: {error}", RuntimeWarning, stacklevel=3)
                ops = [take]
                continue
            if isinstance(error, _errors.OutOfRangeError):
                return
            if error is not None:
                raise error
            batch = StagedBatch(source, outputs[-1], lease)
            if not batch:
                ops = [take_any]
                continue
            renewer.at_end = _for_open_leases("Release", batch)
            renewer.renewal = functools.partial(_for_open_leases, "Renew", batch)
            try:
                yield batch
            except GeneratorExit:
                if not is_left_by_exception():
                    renewer.at_end = _for_open_leases("GiveBack", batch)
                raise
            if batch._open_parts_with("unsent"):
                raise _errors.FailedPreconditionError(
                    f"{source.handle}: the loop cannot go on while a transaction that acknowledges "
                    "its tuples is unsent; put the transaction's `with` block inside the loop"
                )
            batch._release_uncommitted()
            renewer.at_end = _for_open_leases("GiveBack", batch)  # In case the wait is cancelled.
            # Send the acknowledgement with the next take, which saves a round trip.
            ops = [_for_open_leases("Ack", batch), take] if batch._open_parts() else [take]
    finally:
        renewer.end()
