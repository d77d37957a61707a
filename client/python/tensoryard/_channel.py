from __future__ import annotations

import collections
import functools
import os
import re
import socket
import threading
import urllib.request
from collections.abc import Callable
from typing import Any

from tensoryard import _socket_stream, _streams
from tensoryard._coalescer import Coalescer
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


_EXECUTE_STREAM = SERVICE + "ExecuteStream"


def _socket_opener(
    address: str, credentials: Credentials
) -> Callable[[float], _socket_stream.SocketStream] | None:
    """None unless grpcio would open a plain TCP connection to that very address."""
    found = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", address, re.ASCII)
    if not found or found[2] == "unix" or credentials.tls or not hasattr(socket.socket, "sendmsg"):
        return None
    host = found[1] or found[2]
    has_proxy = any(os.environ.get(f"{scheme}_proxy") for scheme in ("grpc", "https", "http"))
    if has_proxy and not urllib.request.proxy_bypass(host):
        return None
    opening = _socket_stream.opening(address, _EXECUTE_STREAM, credentials.token)
    return functools.partial(_socket_stream.SocketStream, host, int(found[3]), opening)


class Channel:
    """One process's way to one daemon.

    It keeps to a single connection if `address` may lead to another daemon each time.
    """

    def __init__(self, address: str, credentials: Credentials, is_one_daemon: bool) -> None:
        self.pid = os.getpid()
        self.address = address
        self.grpc: Any = credentials.open_channel(address, _OPTIONS)
        self.streams = _streams.StreamPool(
            self.grpc.stream_stream(_EXECUTE_STREAM),
            _socket_opener(address, credentials) if is_one_daemon else None,
        )
        self.lanes: list[Lane] = []  # Those not in use.
        self.coalescers = collections.defaultdict[object, Coalescer](Coalescer)  # By table.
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
