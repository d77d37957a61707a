"""AsyncioTransport: the Transport of the asyncio client."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

from tensoryard._base import _bridge, _threads
from tensoryard._base._errors import Overdue
from tensoryard._protocol._transport import Buffers
from tensoryard._transport._blocking_transport import BlockingTransport
from tensoryard._transport._credentials import Credentials
from tensoryard._transport._grpcio import GrpcioChannel, UnaryCall
from tensoryard._transport._socket_stream import SocketStream
from tensoryard._transport._streams import Loan, Stream, StreamPool


class _SingleUseStream:
    """A Stream through grpcio for one request, which takes no thread while it waits.

    To grpcio it is a unary call. Execute itself would not give the results before a failed op.
    """

    is_ending = True

    def __init__(self, channel: GrpcioChannel) -> None:
        self._channel = channel
        self._call: UnaryCall | None = None
        self._is_closed = False

    def send(self, parts: Buffers) -> None:
        self._call = self._channel.start("ExecuteStream", b"".join(parts), None)
        if self._is_closed:
            self._call.cancel()

    def receive(self, may_spin: bool) -> memoryview:
        assert self._call is not None
        return memoryview(self._call.result())

    def is_open(self) -> bool:
        return False

    def close(self) -> None:
        self._is_closed = True
        if self._call is not None:
            self._call.cancel()

    interrupt = close


class _AsyncioStreamPool(StreamPool):
    """Opens its sockets in the background, one at a time. Meanwhile requests go through grpcio."""

    def __init__(
        self, channel: GrpcioChannel, open_socket: Callable[[float], SocketStream] | None
    ) -> None:
        self._openers: dict[str, object] = {}  # The token of the thread that connects, if one does.
        super().__init__(channel, open_socket)

    def exchange(self, request: Buffers, timeout: float, is_retry: bool) -> memoryview:
        deadline = time.monotonic() + timeout
        return self.receive(self.send(request, timeout, is_retry), deadline - time.monotonic())

    def receive(self, loan: Loan, timeout: float) -> memoryview:
        # A reply may come without any wait, and a loop of such calls must not starve other tasks.
        # They get their turn here, while the daemon works.
        try:
            if _bridge.is_active() and type(loan.stream) is SocketStream:
                _bridge.wait(asyncio.sleep(0))
        except BaseException:
            self.cancel(loan)
            raise
        return super().receive(loan, timeout)

    def _open_call(self) -> Stream:
        return _SingleUseStream(self._channel)

    def _connect(self, timeout: float) -> None:
        def connect() -> None:
            try:
                self._keep(StreamPool._connect(self, math.inf))
            finally:
                self._openers.clear()

        if self._openers.setdefault("socket", connect) is connect:
            _threads.Job(connect)

    def _take_up_offer(self, stream: SocketStream, timeout: float) -> None:
        _threads.Job(lambda: self._keep(StreamPool._take_up_offer(self, stream, math.inf)))

    def _keep(self, stream: SocketStream | None) -> None:
        if stream is not None:
            self._idle_sockets[stream] = time.monotonic()
        if self.closed:
            self.close()


class AsyncioTransport(BlockingTransport):
    """A BlockingTransport that, under `_bridge.run`, suspends the task instead of blocking."""

    _pool_type = _AsyncioStreamPool
    _suspends = True

    def __init__(self, credentials: Credentials, address: str, is_one_daemon: bool) -> None:
        super().__init__(credentials, address, is_one_daemon)
        # While one call probes the daemon: the mailboxes of those that wait for it.
        self._followers: dict[str, list[_threads.Mailbox[bool]]] = {}

    def ask(
        self, method: str, request: bytes, seconds: float, wait_for_ready: bool = False
    ) -> Callable[[], bytes]:
        return self.channel.start(method, request, seconds, wait_for_ready).result

    def await_return(self, probe: Callable[[], None], deadline: float) -> None:
        """Has one call probe for all, since thousands of them would keep the loop busy."""
        own: list[_threads.Mailbox[bool]] = []
        while (followers := self._followers.setdefault("probe", own)) is not own:
            followers.append(outcome := _threads.Mailbox[bool]())
            try:
                is_leader_there = self._followers.get("probe") is followers
                if is_leader_there and outcome.take(deadline - time.monotonic()):
                    return
            except Overdue:
                return probe()
        is_back = False
        try:
            probe()
            is_back = True
        finally:
            del self._followers["probe"]
            for outcome in own:
                outcome.put(is_back)
