"""Fetches a dataset's elements a page at a time."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import secrets
import threading
import time
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from tensoryard._base import _errors
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources._consumer import LeaseRenewer
from tensoryard._resources._leased import RENEWALS_PER_LEASE
from tensoryard._resources._loop_exit import is_left_by_exception
from tensoryard._transport._connection import Connection

_MAX_PAGE_ELEMENTS = 8192
_PAGE_BYTES = 4 << 20
# A job's pages are sized to take about this long to consume. That limits both the work redone when
# a trainer dies and the elements that a slow trainer keeps from the others.
_PAGE_SECONDS = 0.05
_LONGEST_PAGE_SECONDS = 0.25  # After this long, the rest of a page goes back to the other readers.

DEFAULT_MAX_ATTEMPTS = 5

Row = tuple[Any, ...]  # An element's components.


def random_id() -> int:
    return secrets.randbits(62) + 1


def _number(value: int) -> Any:
    return np.array(value, np.int64)


def _own(array: Any) -> Any:
    return array if array.flags.writeable else array.copy()


def _rows(counts: Any, values: list[Any]) -> Iterator[Row]:
    """Yields a page's elements. Copies read-only views lazily, so they are still in CPU cache."""
    width = len(values) // max(len(counts), 1)
    groups = (
        zip(*map(_own, values[at : at + width]), strict=True)
        for at in range(0, len(values), width or 1)
    )
    return itertools.chain.from_iterable(groups)


def read_whole(
    connection: Connection,
    dataset: Handle,
    epoch: int,
    seed: int,
    shard: tuple[int, int],
    timeout: float | None,
) -> Generator[Row, None, None]:
    """Yields one epoch's elements, outside any job. `shard` is this reader's (index, count).

    Each request carries the seed and the position, so reading survives a restart of the daemon.
    """
    inputs: dict[str, Any] = {"dataset": dataset, "reader": _number(random_id())}
    attrs = _framing.attrs(
        epoch=("int", epoch),
        shard=("int", shard[0]),
        num_shards=("int", shard[1]),
        max_elements=("int", _MAX_PAGE_ELEMENTS),
        max_bytes=("int", _PAGE_BYTES),
    )
    renewer = LeaseRenewer(connection, None)
    renewer.at_end = Op("DatasetReadEnd", inputs)

    def read(start: int) -> Op:
        position = {"seed": _number(seed), "start": _number(start)}
        return Op("DatasetRead", inputs | position, attrs, waits=True)

    def after(page: list[Any]) -> Op | None:
        indices, _, _, is_last = page
        if is_last:
            renewer.at_end = None
        return None if is_last else read(int(indices[-1]) + 1)

    try:
        with contextlib.closing(connection.read_ahead(read(0), after, timeout)) as pages:
            for _, counts, values, _ in pages:
                yield from _rows(counts, values)
    finally:
        renewer.end()


@functools.lru_cache(maxsize=256)
def _take_attrs(lease: float, max_elements: int, waits: bool) -> _framing.Attrs:
    return _framing.attrs(
        lease=("float", lease),
        max_elements=("int", max_elements),
        max_bytes=("int", _PAGE_BYTES),
        wait_for_others=("bool", waits),
    )


def _release_all(take: Op, _: list[Any]) -> Op:
    inputs = {name: take.inputs[name] for name in ("dataset", "reader")}
    return Op("DatasetJobRelease", inputs, tuple(a for a in take.attrs if a[0] in ("job", "epoch")))


_RECALL = _framing.Recall(
    _framing.attrs(max_elements=("int", 0), wait_for_others=("bool", False)), _release_all
)

# The readers whose loop body is running now, each with its `_place()`.
_lent: dict[JobReader, tuple[Any, ...]] = {}


def loops_in(connection: Connection, container: str) -> list[JobReader]:
    """Returns the readers of the container's jobs in whose loop bodies this thread is."""
    here = os.getpid(), threading.get_ident(), connection.address, container
    return [
        reader
        for reader, (pid, thread, dataset, _) in list(_lent.items())
        if (pid, thread, reader._connection.address, dataset.container) == here
    ]


class JobReader:
    """One reader of a job: takes pages of elements under leases, and acknowledges them.

    The daemon knows the reader by a random id. Copies in other processes, such as a DataLoader's
    workers, have the same id and so share its leases.

    `reached` has, for each job, the epoch before which the client has seen all end. The reader
    updates it, and the daemon then refuses to skip an epoch that a rollback has brought back.

    Attributes:
        is_void: Whether a rollback has ended the leases of what the reader has fetched.
    """

    def __init__(
        self,
        connection: Connection,
        dataset: Handle,
        reached: dict[str, int],
        job: str,
        epoch: int,
        lease: float,
        timeout: float | None,
        max_attempts: int | None = DEFAULT_MAX_ATTEMPTS,
        allow_failed: bool = False,
    ) -> None:
        self._failure_attrs = _framing.attrs(
            max_attempts=("int", max_attempts or 0), allow_failed=("bool", bool(allow_failed))
        )
        self._connection, self._lease, self._timeout = connection, lease, timeout
        self._inputs: dict[str, Any] = {"dataset": dataset, "reader": _number(random_id())}
        self._attrs = _framing.attrs(job=("string", job), epoch=("int", epoch))
        # The ticket of the last page. With one, the daemon reports an epoch that was cut short.
        self._previous = 0
        self._finished = 0  # For a page that the loop has left early: how many elements are done.
        self._reached, self._job, self._epoch = reached, job, epoch
        # The indices that the loop has in hand, and how many of them it has yielded.
        self._in_hand: Any = []
        self._yielded = 0
        self._acknowledged = 0
        self.is_void = False

    def keep(self) -> LeaseRenewer:
        """Starts renewing this reader's leases. Ending the renewer releases them."""
        renewer = LeaseRenewer(
            self._connection, self._lease / RENEWALS_PER_LEASE if self._lease > 0 else None
        )
        renewer.renewal = lambda: self.op("Renew")
        renewer.at_end = self.op("Release")
        return renewer

    def op(self, verb: str) -> Op:
        """Returns the op that does "Ack", "Release" or "Renew" to all that this reader holds."""
        return Op(f"DatasetJob{verb}", self._inputs, self._attrs)

    def take_one(self) -> tuple[int, Row] | None:
        """Leases one element, and returns it with its index. None if the epoch is over."""
        # Name a previous page, though there was none, since the caller may have had other readers.
        take = self._take(1, True, random_id(), random_id())._replace(recall=_RECALL)
        while True:
            indices, counts, values, is_last = self._connection.run(take, timeout=self._timeout)
            self._note_progress(is_last)
            if is_last:
                return None
            if len(indices):
                return int(indices[0]), next(_rows(counts, values))

    @contextlib.contextmanager
    def lent(self, indices: Any) -> Iterator[None]:
        """Marks the time in which the loop's body has the elements at `indices`."""
        self._in_hand, self._yielded = indices, len(indices)
        self._acknowledged, self.is_void = 0, False
        _lent[self] = self._place()
        try:
            yield
        finally:
            del _lent[self]

    def acknowledge(self, indices: Any) -> None:
        """Acknowledges the elements at `indices`, or with None all that this reader holds."""
        self._warn(self._connection.run(self._ack(indices), timeout=None)[0])

    def acknowledge_yielded(self) -> None:
        """Acknowledges what the loop has yielded, including what its body is working on."""
        if len(indices := self.unacknowledged(self._yielded)):
            self.acknowledge(indices)
            self._acknowledged = self._yielded

    def unacknowledged(self, count: int) -> Any:
        """Returns the indices of the first `count` elements in hand that are still leased."""
        return self._in_hand[self._acknowledged : 0 if self.is_void else count]

    def await_work(self) -> bool:
        """Waits until an element is free and returns True. False if the epoch is over."""
        outputs, error = self._await_page([], self._take(0, True, random_id(), self._previous))
        if error is not None:
            raise error
        self._previous = random_id()
        self._note_progress(outputs[-1][3])
        return not outputs[-1][3]

    def take_all(self) -> Iterator[tuple[int, Row]]:
        """Yields elements with their indices until none is free, and acknowledges none."""
        for indices, rows in self._pages(is_alone=False):
            yield from zip(indices.tolist(), rows, strict=True)

    def read(self) -> Generator[Row, None, None]:
        """Yields elements until the epoch is over. Each is done once the loop asks for the next.

        Done elements are acknowledged with the request for the next page, or when the loop ends.
        """
        renewer = self.keep()
        try:
            for indices, rows in self._pages(is_alone=True):
                give_back_at = time.monotonic() + _LONGEST_PAGE_SECONDS
                with self.lent(indices):
                    for finished, row in enumerate(rows):
                        if finished and (self.is_void or time.monotonic() > give_back_at):
                            self._finished = finished
                            break
                        self._yielded = finished + 1
                        try:
                            yield row
                        except GeneratorExit:
                            renewer.before_end = self._ack(self.unacknowledged(finished))
                            if is_left_by_exception():
                                renewer.at_end = self._release([indices[finished]])
                            raise
        finally:
            renewer.end()

    def _pages(self, is_alone: bool) -> Iterator[tuple[Any, Iterator[Row]]]:
        """Yields each page's indices and elements, adapting the page size to the loop's speed.

        With `is_alone`, also acknowledges each page, and waits for the elements that other readers
        hold. Without it, stops once no element is free.
        """
        size = 1
        before: list[Op] = []
        while True:
            ticket = random_id()
            take = self._take(size, is_alone, ticket, self._previous)
            outputs, error = self._await_page(before, take)
            self._previous = ticket
            if before and outputs:
                self._warn(outputs[0][0])
            if error is not None:
                raise error
            indices, counts, values, is_last = outputs[-1]
            self._note_progress(is_last and is_alone)
            if is_last:
                return
            started = time.monotonic()
            yield indices, _rows(counts, values)
            if self._finished:
                before = [self._ack(self.unacknowledged(self._finished)), self.op("Release")]
                size, self._finished = 1, 0
                continue
            if is_alone and time.monotonic() - started > _LONGEST_PAGE_SECONDS:
                size = 1
            elif time.monotonic() - started > _PAGE_SECONDS:
                size = max(size // 2, 1)
            elif len(indices) == size and time.monotonic() - started < _PAGE_SECONDS / 2:
                size = min(size * 2, _MAX_PAGE_ELEMENTS)
            rest = self.unacknowledged(len(indices)) if is_alone else []
            before = [self._ack(rest)] if len(rest) else []

    def _note_progress(self, has_ended: bool) -> None:
        self._reached[self._job] = self._epoch + bool(has_ended)

    def _place(self) -> tuple[Any, ...]:
        """Identifies the process, thread, dataset, job and epoch in which this reader is used."""
        return os.getpid(), threading.get_ident(), self._inputs["dataset"], self._attrs

    def _await_page(self, before: list[Op], take: Op) -> _framing.Reply:
        """Runs `before` and `take`, but does not deadlock with another loop on this thread.

        If an unfinished loop of this thread is in the same job, and no element is free, the reply
        has a FailedPreconditionError.
        """
        if self._place() not in list(_lent.values()):
            return self._connection.execute([*before, take], self._timeout)
        probe = self._take(0, False, random_id(), 0)
        outputs, error = self._connection.execute([*before, probe], self._timeout)
        if error is not None:
            return _framing.Reply(outputs, error)
        is_all_taken = outputs.pop()[3]
        page, error = self._connection.execute([take], 0.2 if is_all_taken else self._timeout)
        if is_all_taken and isinstance(error, _errors.DeadlineExceededError):
            error = _errors.FailedPreconditionError(
                f"{self._inputs['dataset']}: this thread has another, unfinished iterator over the "
                "job, whose elements this loop would wait for; close or delete that one"
            )
        return _framing.Reply(outputs + page, error)

    def _take(self, size: int, waits_for_others: bool, ticket: int, previous: int) -> Op:
        attrs = self._attrs + self._failure_attrs + _take_attrs(self._lease, size, waits_for_others)
        tickets = {"ticket": _number(ticket), "previous": _number(previous)}
        reached = {"reached": _number(self._reached.get(self._job, 0))}
        return Op("DatasetJobTake", self._inputs | tickets | reached, attrs, waits=True)

    def _ack(self, indices: Any) -> Op:
        chosen = {} if indices is None else {"indices": np.asarray(indices, np.int64)}
        return Op("DatasetJobAck", self._inputs | chosen, self._attrs)

    def _release(self, failed: list[int]) -> Op:
        """Returns the op that gives back all that this reader holds, and blames `failed`."""
        inputs = self._inputs | {"failed": np.array(failed, np.int64)}
        return Op("DatasetJobRelease", inputs, self._attrs)

    def _warn(self, lost: Any) -> None:
        if len(lost):
            message = f"{self._inputs['dataset']}: {len(lost)} elements have lost their lease"
            warnings.warn(f"{message}, and may be done twice", RuntimeWarning, stacklevel=2)
