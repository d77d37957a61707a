from __future__ import annotations

import os
import threading
from typing import Any

import numpy as np

from tensoryard import _streams
from tensoryard._credentials import Credentials
from tensoryard._request_ids import Lane

SERVICE = "/tensoryard.v1.Tensoryard/"
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The daemon limits its replies.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    ("grpc.use_local_subchannel_pool", 1),  # So that no other channel's back-off delays this one.
    ("grpc.enable_retries", 0),
    # They find a daemon whose machine has vanished.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class Channel:
    """One process's connection to one daemon."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        # Freeing one large block makes glibc reuse those below it, where it would otherwise pay
        # for a large reply's page faults on every call.
        np.empty(16 << 20, np.uint8)
        self.pid = os.getpid()
        self.address = address
        self.grpc: Any = credentials.open_channel(address, _OPTIONS)
        self.streams = _streams.StreamPool(self.grpc.stream_stream(SERVICE + "ExecuteStream"))
        self.lanes: list[Lane] = []  # Those not in use.
        self.scope_lock = threading.Lock()
        self.scope: tuple[int, Any] | None = None  # The id and the call.
        self.calls: dict[object, float] = {}  # When each that is under way began.

    @property
    def closed(self) -> bool:
        return self.streams.closed

    def close(self) -> None:
        if self.pid == os.getpid():
            self.streams.close()
            self.grpc.close()

    def close_soon(self) -> None:
        """For the garbage collector, which may run on a thread that holds one of our locks."""
        if self.pid == os.getpid() and not self.closed:
            threading.Thread(target=self.close, daemon=True).start()


# Held across a fork, so that the child never inherits it locked.
channel_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=channel_lock.acquire,
        after_in_parent=channel_lock.release,
        after_in_child=channel_lock.release,
    )
