"""The ids by which the daemon recognises a request that is sent again."""

from __future__ import annotations

import os
import time

from tensoryard.v1 import ops_pb2


class Lane:
    """A client id for one call at a time.

    So each request acknowledges the one before it, and a slow call never makes the daemon keep the
    receipts of others.
    """

    __slots__ = ("_first_sent", "_request", "id", "is_retry", "revision")

    def __init__(self) -> None:
        self._request = ops_pb2.ExecuteRequest(id=ops_pb2.RequestId(client=os.urandom(15)))
        self._first_sent = 0.0
        self.id = self._request.id
        self.is_retry = False
        self.revision = 0  # Of the cluster's map, at the last attempt.

    def begin(self, now: float) -> None:
        """Moves on to a new request."""
        self._first_sent = now
        self.id.acknowledged = sequence = self.id.sequence
        self.id.sequence = sequence + 1
        if self.is_retry:
            self.is_retry, self.id.retry_age_micros = False, 0

    def mark_retry(self) -> None:
        self.is_retry = True
        self.id.retry_age_micros = int((time.monotonic() - self._first_sent) * 1e6) + 1

    def execute_field(self) -> bytes:
        """A serialized ExecuteRequest that holds only the id."""
        return self._request.SerializeToString()
