"""One client's way to the daemon: its channel, timeouts, retries, scopes and forks."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from tensoryard import _errors, _framing, _streams
from tensoryard._channel import SERVICE, Channel, channel_lock
from tensoryard._credentials import Credentials
from tensoryard._grpc import grpc
from tensoryard._request_ids import Lane
from tensoryard.v1 import ops_pb2, service_pb2

_LONGEST_TIMEOUT = 1e8  # Seconds. Stands for "none", and overflows no clock.
_PAGE_BYTES = 4 << 20
_RETRY_FIELD_BYTES = 32  # The most that a retry adds to a request.
# A longer wait goes on in a new request, because a retry must stay within the daemon's window. It
# also finds out a connection that has died in silence.
_WAIT_SLICE = 240.0
# How long after a wait's deadline its answer may come. Hanging up could lose a tuple on its way.
_WAIT_GRACE = 2.0
# How long a read that is sent ahead waits. If that is too short, it is sent again when needed.
_EARLY_WAIT = 0.5

T = TypeVar("T")
ResponseT = TypeVar("ResponseT", bound=Message)


class Unserved(Exception):
    """An attempt has met an outage that is no error of gRPC's."""


@functools.lru_cache(maxsize=256)
def _request_fields(scope: int, timeout: float, waited: float) -> bytes:
    return ops_pb2.ExecuteRequest(
        scope=scope, timeout_micros=max(1, int(timeout * 1e6)), waited_micros=int(waited * 1e6)
    ).SerializeToString()


def is_outage(error: grpc.RpcError) -> bool:
    """These are how grpcio can report a connection that was lost, or a daemon that stopped."""
    if error.code() == grpc.StatusCode.UNKNOWN:
        return (error.details() or "").startswith("Stream removed")
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:  # The daemon's buffers were full.
        return "RST_STREAM" in (error.details() or "")
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Connection:
    """Thread-safe. In a forked or unpickled copy it opens a channel of its own on first use.

    A call that cannot reach the daemon, or loses it, is sent again until its timeout.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        timeout: float | None,
        max_message_bytes: int = 0,
    ) -> None:
        self.address = address
        self._credentials = credentials
        self.max_message_bytes = max_message_bytes
        self._timeout = _LONGEST_TIMEOUT
        self._timeout = self.seconds(timeout)
        self._channel: Channel | None = None
        self._closed = False
        self._outages = 0
        self.cluster = ""  # Its name, once the daemon has said that it is in one.

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.address, self._credentials, self._timeout, self.max_message_bytes)

    @property
    def page_bytes(self) -> int:
        """The size of the pages that this client sends."""
        return min(_PAGE_BYTES, self.max_message_bytes // 2)

    def handshake(self, timeout: float) -> None:
        """Waits for the daemon to answer, and learns its message limit."""
        deadline = time.monotonic() + self.seconds(timeout)
        try:
            while True:
                try:
                    self._ask_for_info(max(deadline - time.monotonic(), 1e-3))
                    return
                except grpc.RpcError as error:
                    if not is_outage(error) or time.monotonic() > deadline:
                        raise
                    time.sleep(0.01)
        except grpc.RpcError as error:
            cause = self._refusal(error)
            self.close()
            if cause.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise _errors.UnauthenticatedError(cause.details()) from None
            how = ", and without TLS"
            if self._credentials.tls:
                how = " with TLS, and does each side trust the other's certificate"
            raise _errors.UnavailableError(
                f"no tensoryard daemon answered at {self.address} within {timeout:g} s; is it "
                f"running{how}? ({cause.details()})"
            ) from None

    def _refusal(self, error: grpc.RpcError) -> grpc.RpcError:
        """A call that does not wait for a connection says why there is none."""
        try:
            self._open().grpc.unary_unary(SERVICE + "GetServerInfo")(b"", timeout=0.1)
        except grpc.RpcError as cause:
            return cause if cause.code() == grpc.StatusCode.UNAVAILABLE else error
        return error

    def close(self) -> None:
        with channel_lock:
            self._closed = True
            channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()

    def call(
        self, method: str, request: Message, response: type[ResponseT], timeout: float | None
    ) -> ResponseT:
        """A request that has a field `id` is given one."""

        def attempt(channel: Channel, lane: Lane, seconds: float) -> ResponseT:
            if hasattr(request, "id"):
                request.id.CopyFrom(lane.id)
            stub = channel.grpc.unary_unary(SERVICE + method)
            return response.FromString(stub(request.SerializeToString(), timeout=seconds))

        return self._retry(attempt, self.seconds(timeout))

    def transfer(self, attempt: Callable[[Any, Lane, float], T], timeout: float | None) -> T:
        """Calls `attempt` with grpcio's channel. The timeout starts anew for each outage."""
        seconds = self.seconds(timeout)
        return self._retry(
            lambda channel, lane, _: attempt(channel.grpc, lane, seconds), seconds, renew=True
        )

    def start_over_after_outage(self, work: Callable[[], T]) -> T:
        """For a paged transfer, whose scope or cursor does not outlive the connection."""
        while True:
            before = self._outage_count(after_failure=False)
            try:
                return work()
            except (_errors.NotFoundError, _errors.FailedPreconditionError, _errors.AbortedError):
                if self._outage_count(after_failure=True) == before:
                    raise

    def _outage_count(self, after_failure: bool) -> object:
        return self._outages, self._open().streams.lost_count

    def pages(
        self, method: str, request: Any, response: type[ResponseT], timeout: float | None
    ) -> Iterator[ResponseT]:
        """The replies of a listing, to its end."""
        while True:
            page: Any = self.call(method, request, response, timeout)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def execute(
        self, ops: Sequence[_framing.Op], timeout: float | None, scope: int = 0
    ) -> _framing.Reply:
        """May raise if no reply comes. The failure of an op is returned in the reply."""
        for op in ops:
            if op.waits:
                return self._wait(
                    ops, math.inf if timeout is None else self.seconds(timeout), scope
                )

        def attempt(channel: Channel, lane: Lane, seconds: float) -> _framing.Reply:
            return self._exchange(
                channel, ops, lane, _request_fields(scope, seconds, 0), seconds, scope
            )

        return self._retry(attempt, self.seconds(timeout))

    def _exchange(
        self,
        channel: Channel,
        ops: Sequence[_framing.Op],
        lane: Lane,
        fields: bytes,
        seconds: float,
        scope: int,
    ) -> _framing.Reply:
        """One attempt. `fields` has the scope already."""
        return _framing.decode_reply(
            channel.streams.exchange(self._encode(ops, lane, fields), seconds)
        )

    def _encode(self, ops: Sequence[_framing.Op], lane: Lane, fields: bytes) -> bytes:
        spare = 0 if lane.id.retry_age_micros else _RETRY_FIELD_BYTES
        fields += lane.execute_field()
        return _framing.encode_request(ops, fields, self.max_message_bytes, spare)

    def _wait(self, ops: Sequence[_framing.Op], seconds: float, scope: int) -> _framing.Reply:
        """The daemon times the wait, and so can say what it was for."""
        since = now = time.monotonic()
        deadline = since + seconds
        done: list[list[Any]] = []
        # An op that takes another's output cannot be sent without it.
        is_whole = len(ops) > 1 and any(
            isinstance(value, _framing.OutputRef) for op in ops for value in op.inputs.values()
        )
        while True:
            length = min(seconds, _LONGEST_TIMEOUT if is_whole else _WAIT_SLICE)
            is_last = is_whole or length == seconds
            try:
                reply = self._wait_slice(ops[len(done) :], scope, length, now - since, deadline)
            except _errors.Error as error:
                return _framing.Reply(done, error)  # Earlier ops may have taken tuples.
            if reply.error is not None and reply.error.op_index is not None:
                reply.error.op_index += len(done)
            done += reply.outputs
            if is_last or not isinstance(reply.error, _errors.DeadlineExceededError):
                return _framing.Reply(done, reply.error)
            now = time.monotonic()
            seconds = deadline - now
            if any(op.waits for op in ops[len(done) - len(reply.outputs) : len(done)]):
                since = now

    def _wait_slice(
        self, ops: Sequence[_framing.Op], scope: int, length: float, waited: float, deadline: float
    ) -> _framing.Reply:
        start = time.monotonic()

        def attempt(channel: Channel, lane: Lane, _: float) -> _framing.Reply:
            spent = time.monotonic() - start if lane.id.retry_age_micros else 0
            fields = _request_fields(scope, length - spent, waited + spent)
            try:
                return self._exchange(
                    channel, ops, lane, fields, max(length - spent, 0) + _WAIT_GRACE, scope
                )
            except _streams.StreamTimeout:
                if time.monotonic() < deadline:
                    raise Unserved("it has stopped answering") from None
                raise self._timed_out(length + waited) from None

        return self._retry(attempt, self._timeout, renew=True, deadline=deadline)

    def run(self, *ops: _framing.Op, timeout: float | None, scope: int = 0) -> list[Any]:
        """The outputs of the last op. Raises if any fails."""
        outputs, error = self.execute(ops, timeout, scope)
        if error is not None:
            raise error
        return outputs[-1]

    def read_ahead(
        self,
        op: _framing.Op | None,
        after: Callable[[list[Any]], _framing.Op | None],
        timeout: float | None,
    ) -> Generator[list[Any], None, None]:
        """Yields the outputs of `op` and of each op `after` it, which is on its way meanwhile.

        The ops must only read. Their arrays may be read-only views of a whole reply.
        """
        early = min(self.seconds(timeout), _EARLY_WAIT)
        channel, sent = self._open(), None
        try:
            while op is not None:
                reply = None
                if sent is not None and channel.pid == os.getpid():
                    stream, sent = sent, None
                    with contextlib.suppress(_streams.StreamTimeout, grpc.RpcError):
                        data = channel.streams.receive(stream, early + _WAIT_GRACE)
                        reply = _framing.decode_reply(data, copy=False)
                if reply is None or isinstance(
                    reply.error, (_errors.DeadlineExceededError, _errors.UnavailableError)
                ):
                    reply = self.execute([op], timeout)
                if reply.error is not None:
                    raise reply.error
                if (op := after(reply.outputs[0])) is not None:
                    fields, channel = _request_fields(0, early, 0), self._open()
                    request = _framing.encode_request([op], fields, self.max_message_bytes, 0)
                    with contextlib.suppress(ValueError):  # The channel has been closed.
                        sent = channel.streams.send(request)
                yield reply.outputs[0]
        finally:
            if sent is not None and channel.pid == os.getpid():
                sent.close()

    @contextlib.contextmanager
    def new_scope(self, timeout: float | None) -> Iterator[int]:
        """A scope for one paged transfer. Leaving it frees whatever the transfer left behind."""
        scope, call = self._open_scope(timeout)
        try:
            yield scope
        finally:
            call.cancel()

    def own_scope(self, timeout: float | None) -> int:
        """The scope that lasts as long as this connection."""
        channel = self._open()
        with channel.scope_lock:
            if channel.scope is None or not channel.scope[1].is_active():
                channel.scope = self._open_scope(timeout)
            return channel.scope[0]

    def _open_scope(self, timeout: float | None) -> tuple[int, Any]:
        def attempt(channel: Channel, lane: Lane, seconds: float) -> tuple[int, Any]:
            call = channel.grpc.unary_stream(SERVICE + "OpenScope")(b"")
            # The timeout is for the first reply only, so it cannot be the call's deadline.
            timer = threading.Timer(seconds, call.cancel)
            timer.start()
            try:
                return service_pb2.OpenScopeResponse.FromString(next(call)).scope, call
            except grpc.RpcError:
                if call.cancelled():
                    raise _streams.StreamTimeout from None
                raise
            finally:
                timer.cancel()

        return self._retry(attempt, self.seconds(timeout))

    def _retry(
        self,
        attempt: Callable[[Channel, Lane, float], T],
        seconds: float,
        renew: bool = False,
        deadline: float = math.inf,
    ) -> T:
        """Calls `attempt` with the seconds that are left, until it meets no outage.

        With `renew` each outage gets all of `seconds`, up to `deadline`.
        """
        channel = self._open()
        lanes = channel.lanes
        try:
            lane = lanes.pop()
        except IndexError:
            lane = Lane()
        start = time.monotonic()
        lane.begin(start)
        left = seconds
        try:
            while True:
                channel.calls[lane] = start
                try:
                    return attempt(channel, lane, left)
                except _streams.StreamTimeout:
                    raise self._timed_out(seconds) from None
                except Unserved as error:
                    cause = str(error)
                except ValueError:
                    if not channel.closed:
                        raise
                    cause = "its channel has been closed"
                except grpc.RpcError as error:
                    if self._closed or not is_outage(error):
                        raise self._translate(error, seconds) from None
                    cause = error.details() or ""
                finally:
                    del channel.calls[lane]
                self._outages += 1
                give_up = (time.monotonic() if renew else start) + seconds
                left = self._await_daemon(min(give_up, deadline), cause)
                lane.mark_retry()
                channel = self._open()
        finally:
            lanes.append(lane)

    def _await_daemon(self, deadline: float, cause: str) -> float:
        """Gives the seconds that are left once the daemon serves again.

        Waiting apart from the request keeps its stated age true, and spares sending it in vain.
        """
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, 0.01))
            try:
                if not self._ask_for_info(left).recovering:
                    return max(deadline - time.monotonic(), 1e-3)
                cause = "it is still recovering its data"
            except grpc.RpcError as error:
                if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                    raise _errors.UnauthenticatedError(error.details()) from None
            except ValueError:
                break  # The client has been closed.
        raise _errors.UnavailableError(f"the daemon at {self.address} cannot be reached: {cause}")

    def _ask_for_info(self, seconds: float) -> service_pb2.GetServerInfoResponse:
        """Waits for a connection too."""
        method = self._open().grpc.unary_unary(SERVICE + "GetServerInfo")
        reply = method(b"", timeout=seconds, wait_for_ready=True)
        info = service_pb2.GetServerInfoResponse.FromString(reply)
        self.max_message_bytes, self.cluster = info.max_message_bytes, info.cluster
        return info

    def _open(self) -> Channel:
        channel = self._channel
        if channel is not None and channel.pid == os.getpid():
            return channel
        with channel_lock:
            self._check_not_closed()
            if self._channel is None or self._channel.pid != os.getpid():
                self._channel = Channel(self.address, self._credentials)
                # This also keeps a parent's channel alive in the child, where freeing it is unsafe.
                weakref.finalize(self, self._channel.close_soon).atexit = False
            return self._channel

    def _check_not_closed(self) -> None:
        if self._closed:
            raise _errors.FailedPreconditionError("this client has been closed")

    def seconds(self, timeout: float | None) -> float:
        if timeout is None:
            return self._timeout
        if not isinstance(timeout, (int, float)) or not timeout > 0:
            raise _errors.InvalidArgumentError(f"timeout must be positive seconds, got {timeout!r}")
        return min(timeout, _LONGEST_TIMEOUT)

    def _timed_out(self, seconds: float) -> _errors.Error:
        return _errors.DeadlineExceededError(
            f"the daemon at {self.address} did not answer within {seconds:g} s"
        )

    def _translate(self, error: grpc.RpcError, seconds: float) -> _errors.Error:
        code, message = error.code(), error.details() or ""
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._timed_out(seconds)
        return _errors.from_status(code.value[0], message)
