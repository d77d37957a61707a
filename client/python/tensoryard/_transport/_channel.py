from __future__ import annotations

import collections
import functools
import os
import re
import socket
import urllib.request
from collections.abc import Callable

from tensoryard._base import _threads
from tensoryard._transport import _socket_stream, _streams
from tensoryard._transport._coalescer import Coalescer
from tensoryard._transport._credentials import Credentials
from tensoryard._transport._grpc_transport import SERVICE, Call, Transport
from tensoryard._transport._request_ids import Lane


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
    opening = _socket_stream.opening(address, SERVICE + "ExecuteStream", credentials.token)
    return functools.partial(_socket_stream.SocketStream, host, int(found[3]), opening)


class Channel:
    """One process's way to one daemon.

    It keeps to a single connection if `address` may lead to another daemon each time.
    """

    def __init__(self, address: str, credentials: Credentials, is_one_daemon: bool) -> None:
        self.pid = os.getpid()
        self.address = address
        self.transport = Transport(address, credentials)
        self.streams = _streams.StreamPool(
            self.transport, _socket_opener(address, credentials) if is_one_daemon else None
        )
        self.lanes: list[Lane] = []  # Those not in use.
        self.coalescers = collections.defaultdict[object, Coalescer](Coalescer)  # By table.
        self.scope = _threads.Latest[tuple[int, Call]]()  # The id and the call.
        self.calls: dict[object, float] = {}  # When each that is under way began.

    @property
    def closed(self) -> bool:
        return self.streams.closed

    def close(self) -> None:
        if self.pid == os.getpid():
            self.streams.close()
            self.transport.close()

    def close_soon(self) -> None:
        """For the garbage collector, which may run where nothing can be waited for."""
        if self.pid == os.getpid() and not self.closed:
            _threads.start("tensoryard-close", self.close)
