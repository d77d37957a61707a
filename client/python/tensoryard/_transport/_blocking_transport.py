"""BlockingTransport: the Transport of the blocking client."""

from __future__ import annotations

import collections
import functools
import os
import socket
from collections.abc import Callable

from tensoryard._base import _bridge
from tensoryard._base._shared import Replaceable
from tensoryard._protocol._transport import Buffers, Transport
from tensoryard._transport import _socket_stream, _tls_socket
from tensoryard._transport._coalescer import Coalescer
from tensoryard._transport._credentials import Credentials
from tensoryard._transport._endpoint import Endpoint
from tensoryard._transport._grpcio import SERVICE, GrpcioChannel, StreamingCall
from tensoryard._transport._streams import Loan, StreamPool


def _socket_opener(
    address: str, credentials: Credentials, suspends: bool
) -> Callable[[float], _socket_stream.SocketStream] | None:
    """Returns a function that opens a SocketStream to `address`, given a connect timeout.

    Returns None if only grpcio can connect, as through a proxy or on a platform without `sendmsg`.
    """
    endpoint = Endpoint.of(address)
    if endpoint is None or not hasattr(socket.socket, "sendmsg"):
        return None
    authority, host = (address, endpoint.host) if endpoint.port else ("localhost", "localhost")
    encrypt = None
    if credentials.tls:
        if (context := _tls_socket.context_for(credentials)) is None:
            return None
        name = credentials.server_name or host
        encrypt = functools.partial(_tls_socket.TlsSocket, context=context, server_name=name)
    opening = _socket_stream.opening(authority, SERVICE + "ExecuteStream", credentials.token)
    return functools.partial(
        _socket_stream.SocketStream, endpoint, opening, encrypt=encrypt, suspends=suspends
    )


class BlockingTransport(Transport):
    """A Transport whose methods block the calling thread. All threads of a process share it.

    Ops go through a StreamPool, and other RPCs through grpcio. In a forked child `close` does
    nothing.
    """

    _pool_type = StreamPool
    _suspends = False  # Whether its sockets are for asyncio.

    def __init__(self, credentials: Credentials, address: str, is_one_daemon: bool) -> None:
        super().__init__(address, credentials.tls)
        self.channel = GrpcioChannel(address, credentials)
        open_socket = (
            _socket_opener(address, credentials, self._suspends) if is_one_daemon else None
        )
        self.streams = self._pool_type(self.channel, open_socket)
        self.coalescers = collections.defaultdict[object, Coalescer](Coalescer)  # By table.
        # The id of the scope for unnamed tables, and the OpenScope call that keeps it alive.
        self.scope = Replaceable[tuple[int, StreamingCall]]()

    def ask(
        self, method: str, request: bytes, seconds: float, wait_for_ready: bool = False
    ) -> Callable[[], bytes]:
        return self.channel.ask(method, request, seconds, wait_for_ready)

    def send(self, request: Buffers, seconds: float, is_retry: bool) -> Loan:
        return self.streams.send(request, seconds, is_retry)

    def receive(self, sent: Loan, seconds: float) -> memoryview:
        return self.streams.receive(sent, seconds)

    def cancel(self, sent: Loan) -> None:
        self.streams.cancel(sent)

    def exchange(self, request: Buffers, seconds: float, is_retry: bool) -> memoryview:
        return self.streams.exchange(request, seconds, is_retry)

    def sleep(self, seconds: float) -> None:
        _bridge.sleep(seconds)

    def reconnect(self) -> None:
        self.channel.renew()

    def count_lost_connections(self) -> int:
        return self.streams.lost_count

    def close(self) -> None:
        if self.pid == os.getpid():
            self.closed = True
            self.streams.close()
            self.channel.close()
