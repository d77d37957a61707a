"""Channel: the connections and call state that one process keeps for one address."""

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
from tensoryard._transport._request_ids import IdSequence


def _socket_opener(
    address: str, credentials: Credentials
) -> Callable[[float], _socket_stream.SocketStream] | None:
    """Returns a function that opens a SocketStream to `address`, given a connect timeout.

    Returns None if only grpcio can connect: with TLS, a proxy, an address that is not HOST:PORT, or
    a platform without `sendmsg`.
    """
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
    """One process's connections to one address. All threads of the process share it.

    A forked child must open its own Channel; `close` does nothing there. With `is_one_daemon`, ops
    may use extra sockets. Otherwise `address` may be a load balancer that picks another daemon for
    each connection, so everything goes through the one grpcio channel.
    """

    def __init__(self, address: str, credentials: Credentials, is_one_daemon: bool) -> None:
        self.pid = os.getpid()
        self.address = address
        self.transport = Transport(address, credentials)
        self.streams = _streams.StreamPool(
            self.transport, _socket_opener(address, credentials) if is_one_daemon else None
        )
        self.lanes: list[IdSequence] = []  # The lanes that no call is using.
        self.coalescers = collections.defaultdict[object, Coalescer](Coalescer)  # By table.
        # The id of the scope for unnamed tables, and the OpenScope call that keeps it alive.
        self.scope = _threads.Latest[tuple[int, Call]]()
        # The start time of each call in flight. A Roster reads it to find stalled daemons.
        self.calls: dict[object, float] = {}

    @property
    def closed(self) -> bool:
        return self.streams.closed

    def close(self) -> None:
        if self.pid == os.getpid():
            self.streams.close()
            self.transport.close()

    def close_soon(self) -> None:
        """Closes on another thread. For finalizers, which must not block."""
        if self.pid == os.getpid() and not self.closed:
            _threads.start("tensoryard-close", self.close)
