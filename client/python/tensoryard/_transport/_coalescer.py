"""Merges single-key lookups that many threads make in one table into few requests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import numpy as np

from tensoryard._base import _bridge, _errors
from tensoryard._base._tensors import Array

# With two requests in flight, the daemon works on one while the other's callers wake up.
_MAX_IN_FLIGHT = 2
_PATIENCE = 0.005  # The most seconds that a group waits for an earlier request to finish.

# Looks up an array of keys. The second argument is the `time.monotonic()` at which the timeout
# began, or None if it begins now.
Finder = Callable[[Array, float | None], Array]


def may_coalesce() -> bool:
    """Whether the calling thread may use a Coalescer.

    The main thread may not: an exception from a signal handler, such as KeyboardInterrupt, could
    strand the other callers. Nor may an event loop, whose tasks would wait for each other's locks.
    """
    return threading.get_ident() != threading.main_thread().ident and not _bridge.is_active()


class _Group:
    """The keys that go in one request. The first caller, the leader, sends it for all.

    Locks serve as one-shot events here, because a `threading.Event` costs several times as much.
    """

    def __init__(self) -> None:
        self.keys: list[Array] = []
        self.may_go = threading.Lock()
        self.may_go.acquire()
        self.answered: list[threading.Lock] = []  # One for each caller but the leader.
        self.rows: Array | None = None
        self.outage: _errors.Error | None = None


class Coalescer:
    """Merges the single-key lookups in one table, within one process. Thread-safe.

    A lookup goes out at once while fewer than `_MAX_IN_FLIGHT` requests are in flight and no group
    is waiting. Otherwise it joins the next group. A key never joins a request that has already been
    sent, so a lookup sees every write that finished before it was called.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight = 0
        self._next: _Group | None = None

    def find(self, key: Array, find: Finder) -> Array:
        """Returns the result of `find(key, None)`. All callers must have the same timeout."""
        with self._lock:
            group = self._next
            if group is None and self._in_flight < _MAX_IN_FLIGHT:
                self._in_flight += 1
            else:
                group = self._next = group or _Group()
                place = len(group.keys)
                group.keys.append(key)
                if place > 0:
                    group.answered.append(answered := threading.Lock())
                    answered.acquire()
        if group is None:
            try:
                return find(key, None)
            finally:
                self._land()
        start = time.monotonic()
        if place > 0:
            answered.acquire()
        else:
            self._lead(group, find)
        if group.rows is not None:
            return group.rows[place, ...].reshape(key.shape + group.rows.shape[1:]).copy()
        if group.outage is not None:
            raise type(group.outage)(str(group.outage))
        # The group failed, perhaps because of another caller's key, the number of keys, or gevent
        # killing the leader. Look this key up alone.
        return find(key, start)

    def _lead(self, group: _Group, find: Finder) -> None:
        """Waits for the group's turn, sends its keys, and wakes its other callers."""
        try:
            try:
                group.may_go.acquire(timeout=_PATIENCE)  # gevent may raise in any wait.
            finally:
                with self._lock:
                    self._next = None
                    self._in_flight += 1
            group.rows = find(np.concatenate(group.keys, axis=None), None)
        except (_errors.DeadlineExceededError, _errors.UnavailableError) as error:
            group.outage = error
        except _errors.Error:
            pass
        finally:
            for answered in group.answered:
                answered.release()
            self._land()

    def _land(self) -> None:
        """Notes that a request has finished, and lets the waiting group go if there is room."""
        with self._lock:
            self._in_flight -= 1
            group = self._next
            if group is not None and self._in_flight < _MAX_IN_FLIGHT and group.may_go.locked():
                group.may_go.release()
