"""Leased, the base class of what a consumer holds under a lease, and the renewal of leases."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import math
import os
import time
from collections.abc import Sequence
from typing import Any, Literal, TypeVar

from tensoryard._base import _errors, _threads
from tensoryard._base._shared import Replaceable
from tensoryard._base._threads import Mailbox
from tensoryard._base._values import Handle
from tensoryard._protocol._framing import Op
from tensoryard._transport._connection import Connection

LeasedT = TypeVar("LeasedT", bound="Leased")

RENEWALS_PER_LEASE = 3
_IDLE_SECONDS = 5.0  # The longest that the renewing thread sleeps.

# The resources and places of the last parts whose `with` block was cancelled in this process.
_cancelled: collections.deque[tuple[Handle, int]] = collections.deque(maxlen=4096)


class Leased:
    """Work that is lent to one consumer for a time: a tuple, a batch of them, or a job's element.

    A `with` block renews the lease while it runs. It acknowledges at its end, or releases if it
    raises, unless the block has done one of those already. It also releases work that a transaction
    was to acknowledge and has not. If the lease has been lost before the block, entering it raises
    AbortedError.
    """

    _connection: Connection
    _resource: Handle
    _lease_seconds: float  # 0 if there is no lease.
    _taken_at: float  # When the lease began or was last known to be held, by `time.monotonic`.
    _entered_by = 0  # The process whose `with` block is running.
    # A part is what has a lease of its own: a tuple or an element, but not a batch. These say
    # whether a part has been acknowledged or released, and the state of the last transaction that
    # was asked to do so.
    _is_settled = False
    _transaction: Literal["none", "unsent", "ended"] = "none"

    def ack(self, *, timeout: float | None = None) -> None:
        """Acknowledges the work, so that it is not delivered again. Repeating this is harmless.

        Raises:
            AbortedError: A lease ran out or was released, so another consumer gets that work.
                Nothing was acknowledged.
        """
        self._settle("Ack", timeout)

    def release(self, *, count_attempt: bool = True, timeout: float | None = None) -> None:
        """Gives the work back now. Ignores leases that have ended.

        Args:
            count_attempt: Whether this counts as a failed attempt, toward `max_attempts`.
        """
        self._settle("Release" if count_attempt else "GiveBack", timeout)

    def renew(self, *, timeout: float | None = None) -> None:
        """Extends the leases to their full length from now. Raises AbortedError as `ack` does."""
        self._send("Renew", self._targets(), timeout)

    def __enter__(self: LeasedT) -> LeasedT:
        self._entered_by = os.getpid()
        if self._lease_seconds:
            # Work that has waited in a queue may have gone to another consumer. Doing it anyway
            # would make the work behind it late too, and so on for ever.
            now = time.monotonic()
            if now > self._taken_at + self._lease_seconds / RENEWALS_PER_LEASE:
                self._send("Renew", self._open_parts(), None)
                self._taken_at = now
            _renewer.get(_Renewer.is_here, _Renewer, _Renewer.stop).add(self)
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._entered_by != os.getpid():  # A forked child is leaving its parent's block.
            return
        try:
            if error is None:
                self._release_uncommitted()
                # An enclosing transaction settles its parts when it is sent.
                self._settle("Ack", None, self._open_parts_with("none"))
            else:
                verb = "Release" if self._is_to_blame_for(error) else "GiveBack"
                with contextlib.suppress(_errors.Error):  # The lease runs out in any case.
                    self._settle(verb, None, self._open_parts())
        finally:
            if (renewer := _renewer.peek()) is not None:
                renewer.remove(self)

    def _is_to_blame_for(self, error: BaseException) -> bool:
        """Whether a block that ended with `error` counts as an attempt. Ctrl-C and an exit do not.

        A task is cancelled once when its program stops, but again and again if its work is too slow
        for a timeout. Such work would come back for ever unless it counted.
        """
        if not isinstance(error, asyncio.CancelledError):
            return isinstance(error, Exception)
        places = {(self._resource, part._place()) for part in self._open_parts()}
        is_again = not places.isdisjoint(_cancelled.copy())
        _cancelled.extend(places)
        return is_again

    def _parts(self) -> Sequence[Any]:
        """Returns the tuples or the element that each have a lease of their own."""
        raise NotImplementedError

    def _lease_op(self, verb: str, parts: Sequence[Any]) -> Op:
        """Returns the op that does `verb` to the leases of `parts`.

        The verbs are "Ack", "Renew", "Release" and "GiveBack", which releases with no attempt.
        """
        raise NotImplementedError

    def _open_parts(self) -> list[Any]:
        return [part for part in self._parts() if not part._is_settled]

    def _release_uncommitted(self) -> None:
        """Gives back the parts whose transaction has failed, so that they do not count as done."""
        self._settle("Release", None, self._open_parts_with("ended"))

    def _open_parts_with(self, transaction: str) -> list[Any]:
        return [part for part in self._open_parts() if part._transaction == transaction]

    def _targets(self) -> Sequence[Any]:
        """Returns the parts that `ack`, `release` and `renew` act on."""
        return self._parts()

    def _send(self, verb: str, parts: Sequence[Any], timeout: float | None) -> None:
        if parts:
            self._connection.run(self._lease_op(verb, parts), timeout=timeout)

    def _settle(self, verb: str, timeout: float | None, parts: Sequence[Any] | None = None) -> None:
        parts = self._targets() if parts is None else parts
        self._send(verb, parts, timeout)
        for part in parts:
            part._note_settled(verb)

    def _note_settled(self, verb: str) -> None:
        self._is_settled = True


class _Renewer:
    """A thread that renews the leases of a process's running `with` blocks. Lock-free.

    Most blocks end before their first renewal, and then cost only an entry in a dict. A loop has a
    LeaseRenewer instead, whose own thread also sends the release, after the last renewal.
    """

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._due: dict[int, list[Any]] = {}  # [time of the next renewal, Leased], by its id.
        self._wake: Mailbox[None] = Mailbox()
        self._next_check = math.inf
        _threads.start("tensoryard-renewals", self._run)

    def is_here(self) -> bool:
        return self._pid == os.getpid()

    def stop(self) -> None:
        self._pid = 0
        self._wake.put(None)

    def add(self, leased: Leased) -> None:
        # `_taken_at` can lie ahead if the object was pickled on another host.
        start = min(leased._taken_at, time.monotonic())
        due = start + leased._lease_seconds / RENEWALS_PER_LEASE
        self._due[id(leased)] = [due, leased]
        if due < self._next_check:
            self._wake.put(None)

    def remove(self, leased: Leased) -> None:
        self._due.pop(id(leased), None)

    def _run(self) -> None:
        while self.is_here():  # Under gevent this is a greenlet, which a forked child inherits.
            self._next_check = math.inf  # So that an entry that is added meanwhile wakes it.
            self._next_check = self._renew_due()
            self._wake.wait(self._next_check - time.monotonic())

    def _renew_due(self) -> float:
        """Starts the renewals that are due, and returns the time of the next."""
        now = time.monotonic()
        entries = list(self._due.copy().values())
        by_resource: dict[object, list[Leased]] = {}
        for entry in entries:
            due, leased = entry
            if due <= now:
                entry[0] = now + leased._lease_seconds / RENEWALS_PER_LEASE
                by_resource.setdefault((leased._connection, leased._resource), []).append(leased)
        # Each has a thread of its own, so that a daemon that is down delays no other's leases.
        for due_ones in by_resource.values():
            _threads.start("tensoryard-renewal", _renew, due_ones)
        return float(min([now + _IDLE_SECONDS, *(due for due, _ in entries)]))


def _renew(due: list[Leased]) -> None:
    for leased in due:
        with contextlib.suppress(_errors.Error):  # The acknowledgement reports a lost lease.
            leased._send("Renew", leased._open_parts(), leased._lease_seconds)


_renewer: Replaceable[_Renewer] = Replaceable()
