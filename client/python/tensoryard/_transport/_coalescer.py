"""Joins the single keys that many threads look up in one table into few requests."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

import numpy as np

from tensoryard._base import _errors
from tensoryard._base._tensors import Array

# With two, the daemon works on one request while the callers of the other wake.
_MAX_IN_FLIGHT = 2
_PATIENCE = 0.005  # The most seconds that a slow request delays the next.

# Looks keys up. It is given when its timeout began, or None if that begins now.
Finder = Callable[[Array, float | None], Array]


class _Group:
    """Locks stand for events, which cost several times as much."""

    def __init__(self) -> None:
        self.keys: list[Array] = []
        self.may_go = threading.Lock()
        self.may_go.acquire()
        self.answered: list[threading.Lock] = []  # For each caller but the first, which sends.
        self.rows: Array | None = None
        self.outage: _errors.Error | None = None


class Coalescer:
    """For one table in one process. Thread-safe.

    A key joins only a request that has yet to be sent, so it sees every write that came before
    its call.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight = 0
        self._next: _Group | None = None

    def find(self, key: Array, find: Finder) -> Array:
        """What `find(key, None)` would give. All callers must have the same timeout."""
        # The main thread never joins a group or takes the lock: a signal's handler in it could
        # strand the other callers.
        if threading.get_ident() == threading.main_thread().ident:
            return find(key, None)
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
        # Another's key or their number may be to blame, or gevent has killed the sender.
        return find(key, start)

    def _lead(self, group: _Group, find: Finder) -> None:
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
        with self._lock:
            self._in_flight -= 1
            group = self._next
            if group is not None and self._in_flight < _MAX_IN_FLIGHT and group.may_go.locked():
                group.may_go.release()
