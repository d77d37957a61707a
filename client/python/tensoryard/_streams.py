"""ExecuteStream calls, each serving one thread at a time."""

from __future__ import annotations

import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from tensoryard._grpc import grpc
from tensoryard._socket_stream import Parts, SocketStream

_MOST_KEPT = 64  # Idle streams, and connections of their own.
_CONNECT_TIMEOUT = 1.0
_FRESH = 0.002  # Seconds. A stream that has just worked has very likely not ended.
_SOCKET_PAUSE = 5.0  # After a new connection has failed, and grpcio may fare better.


class StreamTimeout(Exception):
    """No reply came by the deadline."""


class StreamLost(grpc.RpcError):
    """A SocketStream has ended, which need not mean that the daemon has."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        self._code, self._details = code, details

    def code(self) -> grpc.StatusCode:
        return self._code

    def details(self) -> str:
        return self._details


class _GrpcioStream:
    """With the methods of a SocketStream."""

    is_ending = False

    def __init__(self, open_call: grpc.StreamStreamMultiCallable[bytes, bytes]) -> None:
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._call: Any = open_call(iter(self._requests.get, None))

    def send(self, parts: Parts) -> None:
        self._requests.put(b"".join(parts))

    def receive(self) -> memoryview:
        return memoryview(next(self._call))

    def is_open(self) -> bool:
        return bool(self._call.is_active())

    def close(self) -> None:
        self._call.cancel()
        self._requests.put(None)

    interrupt = close


Stream = SocketStream | _GrpcioStream


class StreamPool:
    """Lends each calling thread a stream of its own. Thread-safe.

    A stream saves the set-up of a call for each request. Since it is not shared, its caller reads
    the reply with no hand-over, and a watchdog thread can simply end it once it is overdue.

    A request that `is_retry` goes through grpcio, which can say why it fails. Others take a
    connection from `open_socket`, if there is one. All raise StreamTimeout or grpc.RpcError.
    """

    def __init__(
        self,
        open_call: grpc.StreamStreamMultiCallable[bytes, bytes],
        open_socket: Callable[[float], SocketStream] | None,
    ) -> None:
        self._open_call = open_call
        self._open_socket = open_socket
        self._lock = threading.Lock()
        self._wake = threading.Condition(self._lock)
        # Each with the time of its last reply, the latest last.
        self._idle_sockets: dict[Stream, float] = {}
        self._idle_calls: dict[Stream, float] = {}
        self._deadlines: dict[Stream, float] = {}  # Of the streams in use.
        self._next_check = math.inf
        self._sockets_from = 0.0 if open_socket else math.inf
        self.closed = False
        self.lost_count = 0  # Of the idle streams that were found to have ended.
        threading.Thread(target=self._watch, name="tensoryard-watchdog", daemon=True).start()

    def exchange(self, request: Parts, timeout: float, is_retry: bool) -> memoryview:
        stream = self._borrow(timeout, is_retry)
        try:
            stream.send(request)
            reply = stream.receive()
        except BaseException as error:
            raise self._abandon(stream, error) from None
        self._give_back(stream)
        return reply

    def send(self, request: Parts, timeout: float, is_retry: bool) -> Stream:
        """The caller must pass the stream to `receive` or to `cancel`."""
        stream = self._borrow(timeout, is_retry)
        try:
            stream.send(request)
        except BaseException as error:
            raise self._abandon(stream, error) from None
        with self._lock:
            if stream in self._deadlines:
                self._deadlines[stream] = math.inf
        return stream

    def receive(self, stream: Stream, timeout: float) -> memoryview:
        with self._lock:
            if stream in self._deadlines:
                self._watch_until(stream, time.monotonic() + timeout)
        try:
            reply = stream.receive()
        except BaseException as error:
            raise self._abandon(stream, error) from None
        self._give_back(stream)
        return reply

    def cancel(self, stream: Stream) -> None:
        """The garbage collector may call it, so it takes no lock."""
        self._deadlines.pop(stream, None)
        stream.close()

    def close(self) -> None:
        with self._lock:
            self.closed = True
            for idle in (self._idle_sockets, self._idle_calls):
                while idle:
                    idle.popitem()[0].close()
            for stream in list(self._deadlines):
                stream.interrupt()
            self._wake.notify()

    def _borrow(self, timeout: float, is_retry: bool) -> Stream:
        now = time.monotonic()
        wants_socket = now >= self._sockets_from and not is_retry
        with self._lock:
            idle = self._idle_sockets if wants_socket else self._idle_calls
            if not idle and len(self._deadlines) >= _MOST_KEPT:
                wants_socket, idle = False, self._idle_calls
            while idle:
                stream, since = idle.popitem()
                if now - since < _FRESH or stream.is_open():
                    self._watch_until(stream, now + timeout)
                    return stream
                stream.close()
                self.lost_count += 1
        stream = (self._connect(timeout) if wants_socket else None) or _GrpcioStream(
            self._open_call
        )
        with self._lock:
            self._watch_until(stream, now + timeout)
            if self.closed:
                stream.interrupt()
        return stream

    def _connect(self, timeout: float) -> SocketStream | None:
        assert self._open_socket is not None
        try:
            return (
                None
                if self.closed
                else self._open_socket(min(max(timeout, 1e-3), _CONNECT_TIMEOUT))
            )
        except ConnectionRefusedError:
            return None
        except OSError:
            self._sockets_from = time.monotonic() + _SOCKET_PAUSE
            return None

    def _watch_until(self, stream: Stream, deadline: float) -> None:
        self._deadlines[stream] = deadline
        if deadline < self._next_check:
            self._next_check = deadline
            self._wake.notify()

    def _give_back(self, stream: Stream) -> None:
        idle = self._idle_sockets if type(stream) is SocketStream else self._idle_calls
        with self._lock:
            is_in_time = self._deadlines.pop(stream, None) is not None
            if is_in_time and not (self.closed or stream.is_ending) and len(idle) < _MOST_KEPT:
                idle[stream] = time.monotonic()
            else:
                stream.close()

    def _abandon(self, stream: Stream, error: BaseException) -> BaseException:
        """Gives what to raise."""
        with self._lock:
            is_overdue = self._deadlines.pop(stream, None) is None
            stream.close()
        # An OSError without a number may be a signal handler's, such as a TimeoutError.
        is_socket_error = isinstance(error, ConnectionError) or getattr(error, "errno", None)
        if not is_socket_error and not isinstance(error, grpc.RpcError):
            return error
        if is_overdue:
            return StreamTimeout()
        if not is_socket_error:
            return error
        if self.closed:
            return StreamLost(grpc.StatusCode.CANCELLED, "the client has been closed")
        if type(stream) is SocketStream and not stream.has_replied:
            self._sockets_from = time.monotonic() + _SOCKET_PAUSE
        return StreamLost(grpc.StatusCode.UNAVAILABLE, str(error))

    def _watch(self) -> None:
        with self._lock:
            while not self.closed:
                now = time.monotonic()
                for stream, due in self._deadlines.copy().items():
                    if due <= now:
                        self._deadlines.pop(stream, None)
                        stream.interrupt()
                for stream, since in list(self._idle_sockets.items()):
                    if now - since > 0.1 and not stream.is_open():
                        del self._idle_sockets[stream]
                        stream.close()
                        self.lost_count += 1
                # The daemon may want a ping answered within a second.
                self._next_check = min([now + 0.5, *self._deadlines.values()])
                self._wake.wait(self._next_check - now)
