"""ThreadedClusterMap: keeps the blocking client's ClusterMap current."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Iterable

from tensoryard._base import _errors, _threads
from tensoryard._protocol._cluster_map import SIGN_OF_LIFE, SILENCE, STALL, ClusterMap
from tensoryard._protocol._transport import OpenTransport

_SLACK = 0.05  # Extra seconds after its deadline for a refresh to report why it failed.


class ThreadedClusterMap(ClusterMap):
    """A ClusterMap whose refreshes and checks run on background threads."""

    def __init__(self, addresses: Iterable[str], open_transport: OpenTransport) -> None:
        super().__init__(addresses, open_transport)
        self._lock = threading.Lock()  # Held during a refresh; a calling thread never takes it.
        self._wanted: _threads.Mailbox[None] = _threads.Mailbox()
        _threads.start("tensoryard-cluster-map", self._watch)

    def refresh_soon(self) -> None:
        self._wanted.put(None)

    def refresh(self, seconds: float) -> str:
        asked = time.monotonic()
        try:
            return _threads.Job(lambda: self._fetch_in_turn(asked, seconds)).result(
                seconds + _SLACK
            )
        except _errors.Overdue:
            return self._problem or SILENCE

    def close(self) -> None:
        super().close()
        self._wanted.put(None)

    def _fetch_in_turn(self, asked: float, seconds: float) -> str:
        if not self._lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return SILENCE
        try:
            return self._fetch(asked, seconds)
        finally:
            self._lock.release()

    def _watch(self) -> None:
        while not self.closed:
            is_wanted = self._wanted.wait(STALL / 2)
            if self.pid != os.getpid():
                return  # Under gevent this is a greenlet, which a forked child inherits.
            with contextlib.suppress(_errors.Error):
                if not self._check_stalled() or is_wanted:
                    self._fetch_in_turn(time.monotonic(), 2 * SIGN_OF_LIFE)
                    time.sleep(0.05)
        self.close()
