"""Connection: the client's way to run RPCs and ops, open scopes and read ahead."""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar, cast

from google.protobuf.message import Message

from tensoryard._base import _bridge, _errors
from tensoryard._base._errors import Overdue
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._caller import WAIT_GRACE, Caller, ResponseT, request_fields
from tensoryard._protocol._cluster_caller import ClusterCaller, open_caller
from tensoryard._protocol._request_ids import IdSequence
from tensoryard._protocol._retries import Outage
from tensoryard._protocol._transport import CallError, Transport
from tensoryard._transport._asyncio_transport import AsyncioTransport
from tensoryard._transport._blocking_transport import BlockingTransport
from tensoryard._transport._coalescer import Coalescer
from tensoryard._transport._credentials import Credentials
from tensoryard._transport._grpcio import GrpcioChannel, StreamingCall
from tensoryard._transport._threaded_map import ThreadedClusterMap
from tensoryard.v1 import service_pb2

_PAGE_BYTES = 4 << 20
# Seconds that a prefetched read may wait in the daemon. If it times out, it is sent again when the
# caller needs its result.
_EARLY_WAIT = 0.5
_MOST_COALESCERS = 1024

T = TypeVar("T")
# Makes one attempt at a streaming RPC, given the timeout in seconds.
StreamAttempt = Callable[[GrpcioChannel, IdSequence, float], T]


def open_connection(
    address: str,
    credentials: Credentials,
    timeout: float | None,
    connect_timeout: float,
) -> Connection:
    """Connects to one daemon, or to a cluster through any of the comma-separated addresses.

    A connection that is opened under asyncio is made for it.
    """
    transport_type = AsyncioTransport if _bridge.is_active() else BlockingTransport
    open_transport = functools.partial(transport_type, credentials)
    return Connection(
        open_caller(address, open_transport, ThreadedClusterMap, timeout, connect_timeout)
    )


class Connection:
    """What the resources call the daemon through. Thread-safe and picklable.

    Methods block until the reply arrives, and take a `timeout` as Caller's do. A scope is a gRPC
    call that the client keeps open to own private resources; the daemon frees them when the call
    ends.
    """

    def __init__(self, caller: Caller) -> None:
        self._caller = caller  # Its transports must be BlockingTransports.
        self.address = caller.address
        self.is_cluster = isinstance(caller, ClusterCaller)
        self.seconds_left = caller.seconds_left
        self.close = caller.close

    def __reduce__(self) -> tuple[Any, ...]:
        return Connection, (self._caller,)

    @property
    def max_message_bytes(self) -> int:
        return self._caller.max_message_bytes

    @property
    def page_bytes(self) -> int:
        """The size of the pages that this client sends."""
        return min(_PAGE_BYTES, self.max_message_bytes // 2)

    def call(
        self,
        request: Message,
        response: type[ResponseT],
        timeout: float | None,
        is_long: bool = False,
    ) -> ResponseT:
        return self._caller.call(request, response, timeout, is_long)

    def execute(
        self, ops: Sequence[_framing.Op], timeout: float | None, scope: int = 0
    ) -> _framing.Reply:
        return self._caller.execute(ops, timeout, scope)

    def start_over_after_outage(self, work: Callable[[], T], timeout: float | None) -> T:
        return self._caller.start_over_after_outage(work, timeout)

    def pages(
        self, request: Any, response: type[ResponseT], timeout: float | None
    ) -> Iterator[ResponseT]:
        """Yields every page of a listing RPC. Overwrites `request.page_token`."""
        while True:
            page: Any = self.call(request, response, timeout)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def run(self, *ops: _framing.Op, timeout: float | None, scope: int = 0) -> list[Any]:
        """Like `execute`, but returns the last op's outputs, and raises if any op fails."""
        outputs, error = self.execute(ops, timeout, scope)
        if error is not None:
            raise error
        return outputs[-1]

    def coalescer(self, table: Handle) -> Coalescer:
        coalescers = self._transport().coalescers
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
        early = min(self._caller.seconds(timeout), _EARLY_WAIT)
        transport, sent = self._transport(), None
        try:
            while op is not None:
                reply, start = None, time.monotonic()
                if sent is not None and transport.pid == os.getpid():
                    loan, sent = sent, None
                    with contextlib.suppress(Overdue, CallError):
                        data = transport.streams.receive(loan, early + WAIT_GRACE)
                        reply = _framing.decode_reply(data, copy=False)
                if reply is None or isinstance(
                    reply.error, (_errors.DeadlineExceededError, _errors.UnavailableError)
                ):
                    left = None if timeout is None else self.seconds_left(timeout, start)
                    reply = self.execute([op], left)
                if reply.error is not None:
                    raise reply.error
                if (op := after(reply.outputs[0])) is not None:
                    fields, transport = request_fields(0, early, 0), self._transport()
                    request = _framing.encode_request([op], fields, self.max_message_bytes, 0)
                    with contextlib.suppress(Overdue, CallError):
                        sent = transport.streams.send(request, early, is_retry=False)
                yield reply.outputs[0]
        finally:
            if sent is not None and transport.pid == os.getpid():
                transport.streams.cancel(sent)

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
        """Like `execute`, in a scope that stays open until the connection is closed or lost."""
        start = time.monotonic()
        scope, _ = self._transport().scope.get(
            is_fit=lambda each: each[1].is_active,
            make=lambda: self._open_scope(self.seconds_left(timeout, start)),
            discard=lambda each: each[1].cancel(),
        )
        is_endless = timeout is None and any(op.waits for op in ops)
        return self.execute(ops, None if is_endless else self.seconds_left(timeout, start), scope)

    def _open_scope(self, timeout: float | None) -> tuple[int, StreamingCall]:
        def attempt(
            channel: GrpcioChannel, ids: IdSequence, seconds: float
        ) -> tuple[int, StreamingCall]:
            # The timeout is for the first reply only, so it cannot be the call's deadline.
            call = channel.stream("OpenScope", iter([b""]))
            try:
                if (reply := call.receive(seconds)) is None:
                    raise Outage("it has hung up")
                return service_pb2.OpenScopeResponse.FromString(reply).scope, call
            except BaseException:
                call.cancel()
                raise

        return self.transfer(attempt, timeout, renew=False)

    def transfer(self, attempt: StreamAttempt[T], timeout: float | None, renew: bool = True) -> T:
        """Retries `attempt`, a streaming RPC. With `renew`, each outage restarts the timeout."""
        seconds = self._caller.seconds(timeout)

        def run(transport: Transport, ids: IdSequence, left: float) -> T:
            return attempt(
                cast(BlockingTransport, transport).channel, ids, seconds if renew else left
            )

        return self._caller.retry(run, seconds, renew)

    def _transport(self) -> BlockingTransport:
        return cast(BlockingTransport, self._caller.transport())
