"""Request ids, by which the daemon recognizes a retry and applies its writes only once."""

from __future__ import annotations

import os
import time

from tensoryard.v1 import ops_pb2


class IdSequence:
    """A random client id and a sequence number, used by one call at a time.

    The daemon keeps a receipt of each write until the client acknowledges it. Concurrent calls use
    separate sequences, so each request can acknowledge the previous one of its sequence, and a slow
    call never makes the daemon keep the receipts of other calls.
    """

    __slots__ = ("_first_sent", "_request", "id", "is_retry", "revision")

    def __init__(self) -> None:
        self._request = ops_pb2.ExecuteRequest(id=ops_pb2.RequestId(client=os.urandom(15)))
        self._first_sent = 0.0
        self.id = self._request.id
        self.is_retry = False
        self.revision = 0  # The revision of the cluster map that the last attempt used.

    def begin(self, now: float) -> None:
        """Starts a new request, which acknowledges the previous one."""
        self._first_sent = now
        self.id.acknowledged = sequence = self.id.sequence
        self.id.sequence = sequence + 1
        if self.is_retry:
            self.is_retry, self.id.retry_age_micros = False, 0

    def mark_retry(self) -> None:
        """Marks the current request as a retry, and records how long ago it was first sent."""
        self.is_retry = True
        self.id.retry_age_micros = int((time.monotonic() - self._first_sent) * 1e6) + 1

    def execute_field(self) -> bytes:
        """A serialized ExecuteRequest that holds only the id."""
        return self._request.SerializeToString()
