"""Makes all of the client's calls through grpcio.

grpcio's Python code holds locks, and an exception from a signal handler can leave it broken. So its
calls run on background threads (see `_base/_threads.py`), and this module returns no grpcio channel
or call object.
"""

from __future__ import annotations

import functools
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tensoryard._base import _threads
from tensoryard._base._errors import Overdue
from tensoryard._base._grpc import grpc
from tensoryard._base._shared import Replaceable
from tensoryard._base._threads import Job, Mailbox
from tensoryard._protocol._transport import CallError
from tensoryard._transport._credentials import Credentials

SERVICE = "/tensoryard.v1.Tensoryard/"
_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # The daemon limits its replies.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
    # A daemon may return under its name at a new address. By default gRPC would not look the name
    # up again for 30 s, and would wait 20 s for a connection to an old address that is silent.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.min_reconnect_backoff_ms", 5000),
    ("grpc.use_local_subchannel_pool", 1),  # So that no other channel's back-off delays this one.
    ("grpc.enable_retries", 0),
    # Keepalive pings detect a daemon whose machine has vanished.
    ("grpc.keepalive_time_ms", 60_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
]
_SHORTEST_LIFE = 1.0  # Seconds. `renew` does not replace a channel younger than this.
_SLACK = 0.05  # Seconds after a deadline for grpcio to end the call by itself.


def _call_error(error: Exception) -> CallError:
    if isinstance(error, grpc.RpcError):
        return CallError(error.code(), error.details() or "")
    # grpcio raises these two for a call on a channel that has been closed.
    if isinstance(error, (ValueError, grpc.FutureCancelledError)):
        return CallError(grpc.StatusCode.CANCELLED, "its channel has been closed")
    return CallError(grpc.StatusCode.INTERNAL, f"grpcio has raised {error!r}")


class _Gevent:
    """Makes grpcio wait on gevent's pool of real threads, so that it blocks no greenlets."""

    def __init__(self) -> None:
        self.channels: set[object] = set()  # The open grpcio channels.
        self._added_threads = 0

    def is_in_use(self) -> bool:
        monkey = sys.modules.get("gevent.monkey")
        return monkey is not None and bool(monkey.is_module_patched("threading"))

    def prepare_for(self, channel: object) -> None:
        """Sets up gevent support and grows its pool. Call this before opening a grpcio channel."""
        if not self._added_threads:
            from grpc.experimental import gevent as grpc_gevent

            grpc_gevent.init_gevent()
        self.channels.add(channel)
        # grpcio occupies one thread for good, and one for each channel that has a call. Without
        # more, ten channels would starve each other and the program's own use of the pool.
        if (missing := len(self.channels) + 1 - self._added_threads) > 0:
            self._added_threads += missing
            sys.modules["gevent"].get_hub().threadpool.maxsize += missing


_gevent = _Gevent()


class _OpenChannel:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self.is_cooperative = _gevent.is_in_use()
        if self.is_cooperative:
            _gevent.prepare_for(self)
        self.opened = time.monotonic()
        self.channel = credentials.open_channel(address, _OPTIONS)
        # Yields once, so that only one `close` does the work.
        self._unclosed = iter([self.channel])

    def close(self) -> None:
        for channel in self._unclosed:
            _threads.tidy(channel.close)
            _gevent.channels.discard(self)


class StreamingCall:
    """A streaming call, run by a background thread. One thread at a time may `receive`.

    Attributes:
        is_active: False once the call is seen to have ended.
    """

    def __init__(self, open_call: Callable[[], Any]) -> None:
        self.is_active = True
        self._pid = os.getpid()
        self._is_cancelled = False
        self._call: Any = None
        self._wanted: Mailbox[None] = Mailbox()
        self._replies: Mailbox[bytes | CallError | None] = Mailbox()
        _threads.start("tensoryard-call", self._read, open_call)

    def receive(self, seconds: float = math.inf) -> bytes | None:
        """Returns the next reply, or None if the call has ended with status OK.

        Raises CallError if the call has failed. Raises Overdue after `seconds`, and may then be
        called again.
        """
        self._wanted.put(None)
        reply = self._replies.take(seconds)
        if isinstance(reply, CallError):
            raise CallError(reply.code, reply.details)
        return reply

    def interrupt(self) -> None:
        """Makes a blocked `receive`, or the next one, raise CallError. Any thread may call this."""
        self._replies.put(CallError(grpc.StatusCode.CANCELLED, "the call has been cancelled"))

    def cancel(self) -> None:
        self._is_cancelled = True
        if self.is_active and self._pid == os.getpid():
            _threads.tidy(self._cancel)

    def _cancel(self) -> None:
        if (call := self._call) is not None:
            call.cancel()
            self._note_end()

    def _note_end(self) -> None:
        self.is_active = False
        self._wanted.put(None)  # So that `_read` gets the status, and ends.

    def _read(self, open_call: Callable[[], Any]) -> None:
        """Reads replies only on demand, so that an idle call runs no grpcio code during a fork."""
        ending = None
        try:
            self._call = open_call()
            if not self._call.add_callback(self._note_end):
                self._note_end()
            if self._is_cancelled:
                self._cancel()
            self._wanted.take()
            for reply in self._call:
                self._replies.put(reply)
                del reply  # An idle call must not keep a large reply alive.
                self._wanted.take()
        except Exception as error:
            ending = _call_error(error)
        self.is_active, self._call = False, None
        self._replies.put(ending)


class UnaryCall:
    """A call with one request and one reply. It takes no thread while it waits."""

    def __init__(self, start: Callable[[], Any]) -> None:
        replies = self._replies = Mailbox[bytes | CallError]()

        def finish(future: Any) -> None:
            try:
                replies.put(bytes(future.result()))
            except Exception as error:
                replies.put(_call_error(error))

        try:
            self._future = start()
        except ValueError as error:
            self._future = None
            replies.put(_call_error(error))
        else:
            self._future.add_done_callback(finish)

    def result(self) -> bytes:
        """Waits for the reply, or raises CallError. An interrupted wait cancels the call."""
        try:
            reply = self._replies.take()
        except BaseException:
            self.cancel()
            raise
        if isinstance(reply, CallError):
            raise CallError(reply.code, reply.details)
        return reply

    def cancel(self) -> None:
        """Makes `result` fail, unless the reply has come. Any thread may call this."""
        if self._future is not None:
            self._future.cancel()


class GrpcioChannel:
    """One process's grpcio channel to one address. Thread-safe."""

    def __init__(self, address: str, credentials: Credentials) -> None:
        self._open = functools.partial(_OpenChannel, address, credentials)
        token = credentials.token  # grpcio's call credentials would need TLS.
        self._metadata = (("authorization", f"Bearer {token}"),) if token else None
        self._closed = False
        self._channel: Replaceable[_OpenChannel] = Replaceable()
        self._current()

    def ask(
        self, method: str, request: bytes, seconds: float, wait_for_ready: bool = False
    ) -> Callable[[], bytes]:
        """Starts a unary call. Calling the result blocks for the reply, or raises CallError."""
        current, deadline = self._current(), time.monotonic() + seconds

        def call() -> bytes | CallError:
            options = {"metadata": self._metadata, "wait_for_ready": wait_for_ready}
            try:
                stub = current.channel.unary_unary(SERVICE + method)
                if current.is_cooperative:  # A blocking call would occupy a real thread.
                    return bytes(stub.future(request, seconds, **options).result())
                return bytes(stub(request, seconds, **options))
            except Exception as error:
                return _call_error(error)

        job = Job(call)

        def answer() -> bytes:
            try:
                reply = job.result(deadline + _SLACK - time.monotonic())
            except Overdue:
                raise CallError(grpc.StatusCode.DEADLINE_EXCEEDED, "no answer") from None
            if isinstance(reply, CallError):
                raise CallError(reply.code, reply.details)
            return reply

        return answer

    def start(
        self, method: str, request: bytes, seconds: float | None, wait_for_ready: bool = False
    ) -> UnaryCall:
        """Like `ask`, with no thread. Only for asyncio, which handles signals between tasks."""
        channel = self._current().channel
        options = {"metadata": self._metadata, "wait_for_ready": wait_for_ready}
        return UnaryCall(
            lambda: channel.unary_unary(SERVICE + method).future(request, seconds, **options)
        )

    def stream(self, method: str, requests: Iterator[bytes]) -> StreamingCall:
        """Starts a call that may stream either way. A grpcio thread iterates over `requests`."""
        channel, metadata = self._current().channel, self._metadata
        return StreamingCall(
            lambda: channel.stream_stream(SERVICE + method)(requests, metadata=metadata)
        )

    def renew(self) -> None:
        """Replaces a grpcio channel that cannot connect, unless it was opened very recently.

        After a name fails to resolve, gRPC backs off until it tries only every two minutes. Only a
        new channel resets that back-off.
        """
        old = self._current()
        if time.monotonic() > old.opened + _SHORTEST_LIFE:
            new = self._channel.get(lambda each: each is not old, self._open, _OpenChannel.close)
            old.close()
            if self._closed:
                new.close()

    def close(self) -> None:
        self._closed = True
        self._current().close()

    def _current(self) -> _OpenChannel:
        return self._channel.get(bool, self._open, _OpenChannel.close)
