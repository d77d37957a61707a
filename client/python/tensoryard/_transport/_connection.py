"""Connection: runs RPCs and ops, times ops that wait, and opens scopes."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from tensoryard._base import _errors
from tensoryard._base._threads import Overdue
from tensoryard._base._values import Handle
from tensoryard._transport import _framing
from tensoryard._transport._channel import Channel
from tensoryard._transport._coalescer import Coalescer
from tensoryard._transport._grpc_transport import Call, CallError, Transport
from tensoryard._transport._request_ids import IdSequence
from tensoryard._transport._retries import LONGEST_TIMEOUT, RetryingConnection, Unserved
from tensoryard._transport._socket_stream import Buffers
from tensoryard.v1 import ops_pb2, service_pb2

_PAGE_BYTES = 4 << 20
_RETRY_FIELD_BYTES = 32  # The most that a retry adds to a request.
# Seconds. A longer wait continues in a new request, because the daemon recognizes a retry only for
# a limited time. The new request also detects a connection that has died silently.
_WAIT_SLICE = 240.0
# Seconds that the reply may arrive after a wait's deadline. Hanging up at the deadline could lose a
# tuple that the daemon has already sent.
_WAIT_GRACE = 2.0
# Seconds that a prefetched read may wait in the daemon. If it times out, it is sent again when the
# caller needs its result.
_EARLY_WAIT = 0.5
_MOST_COALESCERS = 1024

T = TypeVar("T")
ResponseT = TypeVar("ResponseT", bound=Message)


@functools.lru_cache(maxsize=256)
def _request_fields(scope: int, timeout: float, waited: float) -> bytes:
    return ops_pb2.ExecuteRequest(
        scope=scope, timeout_micros=max(1, int(timeout * 1e6)), waited_micros=int(waited * 1e6)
    ).SerializeToString()


class Connection(RetryingConnection):
    """Runs RPCs and ops on a daemon, with the base class's retries. Thread-safe and picklable.

    Methods block until the reply arrives. A `timeout` is in seconds. None means the client's
    default, or no limit for an op that waits for other clients (`Op.waits`). A scope is a gRPC call
    that the client keeps open to own private resources; the daemon frees them when the call ends.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self.address, self._credentials, self._timeout, self.max_message_bytes)

    @property
    def page_bytes(self) -> int:
        """The size of the pages that this client sends."""
        return min(_PAGE_BYTES, self.max_message_bytes // 2)

    def call(
        self, method: str, request: Message, response: type[ResponseT], timeout: float | None
    ) -> ResponseT:
        """Makes a unary RPC. If `request` has an `id` field, sets it to a request id."""

        def attempt(channel: Channel, lane: IdSequence, seconds: float) -> ResponseT:
            if hasattr(request, "id"):
                request.id.CopyFrom(lane.id)
            answer = channel.transport.ask(method, request.SerializeToString(), seconds)
            return response.FromString(answer())

        return self._retry(attempt, self.seconds(timeout))

    def transfer(
        self, attempt: Callable[[Transport, IdSequence, float], T], timeout: float | None
    ) -> T:
        """Retries `attempt`, which makes a streaming RPC. Each outage restarts the timeout."""
        seconds = self.seconds(timeout)
        return self._retry(
            lambda channel, lane, _: attempt(channel.transport, lane, seconds), seconds, renew=True
        )

    def pages(
        self, method: str, request: Any, response: type[ResponseT], timeout: float | None
    ) -> Iterator[ResponseT]:
        """Yields every page of a listing RPC. Overwrites `request.page_token`."""
        while True:
            page: Any = self.call(method, request, response, timeout)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def execute(
        self, ops: Sequence[_framing.Op], timeout: float | None, scope: int = 0
    ) -> _framing.Reply:
        """Runs `ops` in order, up to the first that fails, and returns its error in the reply.

        A failure of the whole request, such as an unreachable daemon, is raised instead. If an op
        waits, that failure is returned too, so that the outputs of earlier ops are not lost.
        """
        for op in ops:
            if op.waits:
                return self._wait(
                    ops, math.inf if timeout is None else self.seconds(timeout), scope
                )

        def attempt(channel: Channel, lane: IdSequence, seconds: float) -> _framing.Reply:
            return self._exchange(
                channel, ops, lane, _request_fields(scope, seconds, 0), seconds, scope
            )

        return self._retry(attempt, self.seconds(timeout))

    def _exchange(
        self,
        channel: Channel,
        ops: Sequence[_framing.Op],
        lane: IdSequence,
        fields: bytes,
        seconds: float,
        scope: int,
    ) -> _framing.Reply:
        """Sends the ops once. `fields` already encodes `scope`, which is passed for routing."""
        request = self._encode(ops, lane, fields)
        return _framing.decode_reply(channel.streams.exchange(request, seconds, lane.is_retry))

    def _encode(self, ops: Sequence[_framing.Op], lane: IdSequence, fields: bytes) -> Buffers:
        spare = 0 if lane.is_retry else _RETRY_FIELD_BYTES
        fields += lane.execute_field()
        return _framing.encode_request(ops, fields, self.max_message_bytes, spare)

    def _wait(self, ops: Sequence[_framing.Op], seconds: float, scope: int) -> _framing.Reply:
        """Runs ops of which some may wait, in requests of at most `_WAIT_SLICE` seconds each.

        The daemon enforces the timeout, so that its error can say what the op was waiting for. Each
        further request holds only the ops that have not finished.
        """
        since = now = time.monotonic()
        deadline = since + seconds
        done: list[list[Any]] = []
        # An op that takes another op's output cannot be resent alone, so such a request waits in
        # one piece.
        is_whole = len(ops) > 1 and any(
            isinstance(value, _framing.OutputRef) for op in ops for value in op.inputs.values()
        )
        while True:
            length = min(seconds, LONGEST_TIMEOUT if is_whole else _WAIT_SLICE)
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
        """Sends one request that waits up to `length` seconds, after `waited` in earlier ones."""
        start = time.monotonic()

        def attempt(channel: Channel, lane: IdSequence, _: float) -> _framing.Reply:
            if (spent := time.monotonic() - start) < 0.01 and not lane.is_retry:
                spent = 0  # Keeps the arguments of `_request_fields` cacheable.
            fields = _request_fields(scope, length - spent, waited + spent)
            try:
                return self._exchange(
                    channel, ops, lane, fields, max(length - spent, 0) + _WAIT_GRACE, scope
                )
            except Overdue:
                if time.monotonic() < deadline:
                    raise Unserved("it has stopped answering") from None
                raise self._timed_out(length + waited) from None

        return self._retry(attempt, self._timeout, renew=True, deadline=deadline)

    def run(self, *ops: _framing.Op, timeout: float | None, scope: int = 0) -> list[Any]:
        """Like `execute`, but returns the last op's outputs, and raises if any op fails."""
        outputs, error = self.execute(ops, timeout, scope)
        if error is not None:
            raise error
        return outputs[-1]

    def coalescer(self, table: Handle) -> Coalescer:
        coalescers = self._open().coalescers
        if len(coalescers) > _MOST_COALESCERS:
            coalescers.clear()
        return coalescers[table]

    def read_ahead(
        self,
        op: _framing.Op | None,
        after: Callable[[list[Any]], _framing.Op | None],
        timeout: float | None,
    ) -> Generator[list[Any], None, None]:
        """Yields the outputs of a chain of ops, sending each while the caller uses the last.

        The chain starts with `op`. `after` maps an op's outputs to the next op, or to None at the
        end. The ops must only read, since they may run twice. The arrays may be read-only views of
        a whole reply.
        """
        early = min(self.seconds(timeout), _EARLY_WAIT)
        channel, sent = self._open(), None
        try:
            while op is not None:
                reply, start = None, time.monotonic()
                if sent is not None and channel.pid == os.getpid():
                    loan, sent = sent, None
                    with contextlib.suppress(Overdue, CallError):
                        data = channel.streams.receive(loan, early + _WAIT_GRACE)
                        reply = _framing.decode_reply(data, copy=False)
                if reply is None or isinstance(
                    reply.error, (_errors.DeadlineExceededError, _errors.UnavailableError)
                ):
                    left = None if timeout is None else self.seconds_left(timeout, start)
                    reply = self.execute([op], left)
                if reply.error is not None:
                    raise reply.error
                if (op := after(reply.outputs[0])) is not None:
                    fields, channel = _request_fields(0, early, 0), self._open()
                    request = _framing.encode_request([op], fields, self.max_message_bytes, 0)
                    with contextlib.suppress(Overdue, CallError):
                        sent = channel.streams.send(request, early, is_retry=False)
                yield reply.outputs[0]
        finally:
            if sent is not None and channel.pid == os.getpid():
                channel.streams.cancel(sent)

    @contextlib.contextmanager
    def new_scope(self, timeout: float | None) -> Iterator[int]:
        """Opens a scope for one paged transfer. Leaving the block frees its private resources."""
        scope, call = self._open_scope(timeout)
        try:
            yield scope
        finally:
            call.cancel()

    def execute_in_own_scope(
        self, ops: Sequence[_framing.Op], timeout: float | None
    ) -> _framing.Reply:
        """Like `execute`, in a scope that stays open until the channel is closed or lost."""
        start = time.monotonic()
        scope, _ = self._open().scope.get(
            is_fit=lambda each: each[1].is_active,
            make=lambda: self._open_scope(self.seconds_left(timeout, start)),
            discard=lambda each: each[1].cancel(),
        )
        is_endless = timeout is None and any(op.waits for op in ops)
        return self.execute(ops, None if is_endless else self.seconds_left(timeout, start), scope)

    def _open_scope(self, timeout: float | None) -> tuple[int, Call]:
        def attempt(channel: Channel, lane: IdSequence, seconds: float) -> tuple[int, Call]:
            # The timeout is for the first reply only, so it cannot be the call's deadline.
            call = channel.transport.stream("OpenScope", iter([b""]))
            try:
                if (reply := call.receive(seconds)) is None:
                    raise Unserved("it has hung up")
                return service_pb2.OpenScopeResponse.FromString(reply).scope, call
            except BaseException:
                call.cancel()
                raise

        return self._retry(attempt, self.seconds(timeout))
