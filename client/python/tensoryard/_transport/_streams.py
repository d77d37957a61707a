"""A pool of ExecuteStream calls, each of which serves one thread at a time."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from typing import Protocol

from tensoryard._base import _threads
from tensoryard._base._errors import Overdue
from tensoryard._base._grpc import grpc
from tensoryard._base._threads import Mailbox
from tensoryard._protocol._transport import Buffers, CallError, StreamLost
from tensoryard._transport._grpcio import GrpcioChannel
from tensoryard._transport._socket_stream import SocketStream, is_socket_error

# The most idle streams of each kind. No socket is opened while this many streams are on loan.
_MOST_KEPT = 64
_CONNECT_TIMEOUT = 1.0
# Seconds. A stream used this recently is reused without checking that it is still open.
_FRESH = 0.002
_SOCKET_PAUSE = 5.0  # Seconds for which only grpcio is used after a new socket has failed.
_WATCH_PERIOD = 0.5  # Seconds. Idle sockets must answer the daemon's pings within a second.


class Stream(Protocol):
    """An ExecuteStream call. SocketStream explains the members."""

    is_ending: bool

    def send(self, parts: Buffers) -> None: ...
    def receive(self, may_spin: bool) -> memoryview: ...
    def is_open(self) -> bool: ...
    def interrupt(self) -> None: ...
    def close(self) -> None: ...


class _GrpcioStream:
    """A Stream through grpcio."""

    is_ending = False

    def __init__(self, channel: GrpcioChannel) -> None:
        self._requests: Mailbox[bytes | None] = Mailbox()
        self._call = channel.stream("ExecuteStream", iter(self._requests.take, None))

    def send(self, parts: Buffers) -> None:
        self._requests.put(b"".join(parts))

    def receive(self, may_spin: bool) -> memoryview:
        if (reply := self._call.receive()) is None:
            raise CallError(grpc.StatusCode.UNAVAILABLE, "it has hung up")
        return memoryview(reply)

    def is_open(self) -> bool:
        return self._call.is_active

    def interrupt(self) -> None:
        self._call.interrupt()

    def close(self) -> None:
        self._call.cancel()
        self._requests.put(None)


class Loan:
    """One thread's use of a stream, for one request and its reply."""

    __slots__ = ("_is_last", "deadline", "stream")

    def __init__(self, stream: Stream, deadline: float) -> None:
        self.stream, self.deadline = stream, deadline
        self._is_last = iter((False, True))

    def let_go(self) -> None:
        """Ends a revoked loan. The borrower and the revoking thread each call this once.

        The second call closes the stream. If the first did, the other thread could go on to use a
        file descriptor that has been reassigned.
        """
        if next(self._is_last, False):
            self.stream.close()


class StreamPool:
    """Lends each calling thread its own ExecuteStream call. Thread-safe.

    Reusing a stream saves setting up a gRPC call for each request. No stream is shared, so the
    borrower reads its reply itself, and a watchdog thread enforces a timeout by revoking the loan,
    which interrupts the stream.

    A request uses a SocketStream from `open_socket` if possible. A retry always uses grpcio, which
    can report why a call fails. Sending and receiving block, and raise Overdue at the timeout or
    CallError if the stream fails.

    There is no lock, so a signal handler or a finalizer may re-enter the pool at any line. An idle
    stream or a loan belongs to the thread that pops it from its dict.
    """

    def __init__(
        self, channel: GrpcioChannel, open_socket: Callable[[float], SocketStream] | None
    ) -> None:
        self._channel = channel
        self._open_socket = open_socket
        # Idle streams, each with the time of its last reply. The most recent is last.
        self._idle_sockets: dict[Stream, float] = {}
        self._idle_calls: dict[Stream, float] = {}
        self._loans: dict[Loan, bool] = {}  # A set. The values are True, so `pop` tells who won.
        self._wake: Mailbox[None] = Mailbox()
        self._next_check = math.inf
        self._sockets_from = 0.0 if open_socket else math.inf
        self.closed = False
        self.lost_count = 0  # How many idle streams were found to have ended.
        _threads.start("tensoryard-watchdog", self._watch, os.getpid())

    def exchange(self, request: Buffers, timeout: float, is_retry: bool) -> memoryview:
        loan = self._borrow(timeout, is_retry)
        try:
            loan.stream.send(request)
            # A thread that spins holds the interpreter's lock, which other callers would need.
            reply = loan.stream.receive(len(self._loans) == 1)
        except BaseException as error:
            self._abandon(loan, error)
            raise
        self._give_back(loan)
        return reply

    def send(self, request: Buffers, timeout: float, is_retry: bool) -> Loan:
        """Sends a request without waiting. The caller must `receive` or `cancel` the loan."""
        loan = self._borrow(timeout, is_retry)
        try:
            loan.stream.send(request)
            loan.deadline = math.inf
        except BaseException as error:
            self._abandon(loan, error)
            raise
        return loan

    def receive(self, loan: Loan, timeout: float) -> memoryview:
        try:
            loan.deadline = time.monotonic() + timeout
            if loan.deadline < self._next_check:
                self._wake.put(None)
            reply = loan.stream.receive(len(self._loans) == 1)
        except BaseException as error:
            self._abandon(loan, error)
            raise
        self._give_back(loan)
        return reply

    def cancel(self, loan: Loan) -> bool:
        """Ends the loan and closes its stream. Returns False if the loan had been revoked."""
        if self._loans.pop(loan, False):
            loan.stream.close()
            return True
        loan.let_go()
        return False

    def close(self) -> None:
        self.closed = True
        self._wake.put(None)
        for loan in self._loans.copy():
            self._revoke(loan)
        for idle in (self._idle_sockets, self._idle_calls):
            for stream in idle.copy():
                if idle.pop(stream, None) is not None:
                    stream.close()

    def _borrow(self, timeout: float, is_retry: bool) -> Loan:
        now = time.monotonic()
        stream: Stream | None = None
        if now >= self._sockets_from and not is_retry:
            stream = self._take_idle(self._idle_sockets, now) or self._connect(timeout)
            if type(stream) is SocketStream and stream.offer:
                stream = self._take_up_offer(stream, timeout)
        stream = stream or self._take_idle(self._idle_calls, now) or self._open_call()
        loan = Loan(stream, now + timeout)
        self._loans[loan] = True
        if self.closed:
            self._revoke(loan)
        elif loan.deadline < self._next_check:
            self._wake.put(None)
        return loan

    def _open_call(self) -> Stream:
        return _GrpcioStream(self._channel)

    def _take_up_offer(self, stream: SocketStream, timeout: float) -> SocketStream | None:
        return stream.take_up_offer(min(max(timeout / 4, 1e-3), _CONNECT_TIMEOUT))

    def _take_idle(self, idle: dict[Stream, float], now: float) -> Stream | None:
        while idle:
            try:
                stream, since = idle.popitem()
            except KeyError:
                break
            if now - since < _FRESH or stream.is_open():
                return stream
            self.lost_count += 1
            stream.close()
        return None

    def _connect(self, timeout: float) -> SocketStream | None:
        assert self._open_socket is not None
        if self.closed or len(self._loans) >= _MOST_KEPT:
            return None
        try:
            # The other half of the time is for grpcio, which may have a connection already.
            return self._open_socket(min(max(timeout / 2, 1e-3), _CONNECT_TIMEOUT))
        except ConnectionRefusedError:
            return None
        except OSError as error:
            if not is_socket_error(error):
                raise
            self._sockets_from = time.monotonic() + _SOCKET_PAUSE
            return None

    def _give_back(self, loan: Loan) -> None:
        stream = loan.stream
        idle = self._idle_sockets if type(stream) is SocketStream else self._idle_calls
        if not self._loans.pop(loan, False):
            loan.let_go()
        elif stream.is_ending or len(idle) >= _MOST_KEPT:
            stream.close()
        else:
            idle[stream] = time.monotonic()
            if self.closed:
                self.close()

    def _abandon(self, loan: Loan, error: BaseException) -> None:
        """Ends a loan after `error`. Raises Overdue or StreamLost if one of them describes it.

        Otherwise returns, and the caller raises `error` itself.
        """
        was_revoked = not self.cancel(loan)
        if not isinstance(error, CallError) and not is_socket_error(error):
            return
        if self.closed:
            raise StreamLost(grpc.StatusCode.CANCELLED, "the client has been closed") from None
        if was_revoked:
            raise Overdue from None
        if type(loan.stream) is SocketStream:
            if not loan.stream.has_replied:
                self._sockets_from = time.monotonic() + _SOCKET_PAUSE
            raise StreamLost(grpc.StatusCode.UNAVAILABLE, str(error)) from None

    def _revoke(self, loan: Loan) -> None:
        if self._loans.pop(loan, False):
            loan.stream.interrupt()
            loan.let_go()

    def _watch(self, pid: int) -> None:
        # Under gevent this is a greenlet, which a forked child inherits.
        while not self.closed and pid == os.getpid():
            now = time.monotonic()
            # Set before the loans are read, so that a loan which is missed wakes this thread.
            self._next_check = now + _WATCH_PERIOD
            for loan in self._loans.copy():
                if (deadline := loan.deadline) <= now:
                    self._revoke(loan)
                else:
                    self._next_check = min(self._next_check, deadline)
            self._check_idle_sockets(now)
            self._wake.wait(self._next_check - time.monotonic())
        if self.closed:
            self.close()  # `close` may have missed a socket that this thread was checking.

    def _check_idle_sockets(self, now: float) -> None:
        idle = self._idle_sockets
        for stream, since in idle.copy().items():
            if now - since > 0.1 and idle.pop(stream, None) is not None:
                if stream.is_open():
                    idle[stream] = since
                else:
                    self.lost_count += 1
                    stream.close()
