"""Caller: runs RPCs and ops, and times the ops that wait."""

from __future__ import annotations

import contextlib
import functools
import math
import time
from asyncio import CancelledError
from collections.abc import Sequence
from typing import Any, TypeVar

from google.protobuf.message import Message

from tensoryard._base import _errors
from tensoryard._base._errors import Overdue
from tensoryard._protocol import _framing
from tensoryard._protocol._request_ids import IdSequence
from tensoryard._protocol._retries import LONGEST_TIMEOUT, Outage, Retrier
from tensoryard._protocol._transport import Buffers, CallError, Transport
from tensoryard.v1 import ops_pb2

_RETRY_FIELD_BYTES = 32  # The most that a retry adds to a request.
# Seconds. A longer wait continues in a new request, because the daemon recognizes a retry only for
# a limited time. The new request also detects a connection that has died silently.
_WAIT_SLICE = 240.0
# Seconds that the reply may arrive after a wait's deadline. Hanging up at the deadline could lose a
# tuple that the daemon has already sent.
WAIT_GRACE = 2.0
_RECALL_SECONDS = 5.0  # The most by which a silent daemon delays a cancellation.

ResponseT = TypeVar("ResponseT", bound=Message)


@functools.lru_cache(maxsize=256)
def request_fields(scope: int, timeout: float, waited: float) -> bytes:
    return ops_pb2.ExecuteRequest(
        scope=scope, timeout_micros=max(1, int(timeout * 1e6)), waited_micros=int(waited * 1e6)
    ).SerializeToString()


class Caller(Retrier):
    """Runs RPCs and ops on a daemon, with the base class's retries. Thread-safe and picklable.

    A `timeout` is in seconds. None means the client's default, or no limit for an op that waits for
    other clients (`Op.waits`). A `scope` owns the private resources that the ops create.
    """

    def call(
        self,
        request: Message,
        response: type[ResponseT],
        timeout: float | None,
        is_long: bool = False,
    ) -> ResponseT:
        """Makes the unary RPC that takes `request`. Sets its `id` field, if it has one.

        An `is_long` call, whose time grows with its container, has no default timeout. It still
        waits out an outage only for the client's.
        """
        is_endless = is_long and timeout is None
        method = request.DESCRIPTOR.name.removesuffix("Request")

        def attempt(transport: Transport, ids: IdSequence, seconds: float) -> ResponseT:
            if hasattr(request, "id"):
                request.id.CopyFrom(ids.id)
            reply = transport.ask(
                method, request.SerializeToString(), LONGEST_TIMEOUT if is_endless else seconds
            )()
            return response.FromString(reply)

        return self.retry(attempt, self.seconds(timeout), renew=is_endless)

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

        def attempt(transport: Transport, ids: IdSequence, seconds: float) -> _framing.Reply:
            return self._exchange(
                transport, ops, ids, request_fields(scope, seconds, 0), seconds, scope
            )

        return self.retry(attempt, self.seconds(timeout))

    def _exchange(
        self,
        transport: Transport,
        ops: Sequence[_framing.Op],
        ids: IdSequence,
        fields: bytes,
        seconds: float,
        scope: int,
    ) -> _framing.Reply:
        """Sends the ops once. `fields` already encodes `scope`, which is passed for routing."""
        request = self._encode(ops, ids, fields)
        reply = _framing.decode_reply(transport.exchange(request, seconds, ids.is_retry))
        if isinstance(reply.error, _errors.UnavailableError):
            raise Outage(str(reply.error))
        return reply

    def _encode(self, ops: Sequence[_framing.Op], ids: IdSequence, fields: bytes) -> Buffers:
        spare = 0 if ids.is_retry else _RETRY_FIELD_BYTES
        fields += ids.execute_field()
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
        # one piece. A transaction that times out has finished no op, and is resent whole.
        is_whole = (
            len(ops) > 1
            and not ops[0].is_in_transaction
            and any(
                isinstance(value, _framing.OutputRef) for op in ops for value in op.inputs.values()
            )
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

        def attempt(transport: Transport, ids: IdSequence, _: float) -> _framing.Reply:
            if (spent := time.monotonic() - start) < 0.01 and not ids.is_retry:
                spent = 0  # Keeps the arguments of `request_fields` cacheable.
            fields = request_fields(scope, length - spent, waited + spent)
            try:
                return self._exchange(
                    transport, ops, ids, fields, max(length - spent, 0) + WAIT_GRACE, scope
                )
            except Overdue:
                if time.monotonic() < deadline:
                    raise Outage("it has stopped answering") from None
                raise self._timed_out(length + waited) from None
            except CancelledError:
                self._recall(transport, ops, ids)
                raise

        return self.retry(attempt, self._timeout, renew=True, deadline=deadline)

    def _recall(self, transport: Transport, ops: Sequence[_framing.Op], ids: IdSequence) -> None:
        """Gives back what a cancelled take was granted while its reply was on the way.

        A retry of the request learns that. If the daemon cannot be reached, the leases run out.
        """
        if (recall := ops[-1].recall) is None:
            return
        retry = ops[-1]._replace(attrs=ops[-1].attrs + recall.attrs)
        ids.mark_retry()
        with contextlib.suppress(_errors.Error, CallError, Outage, Overdue):
            fields = request_fields(0, _RECALL_SECONDS, 0)
            reply = self._exchange(transport, [*ops[:-1], retry], ids, fields, _RECALL_SECONDS, 0)
            if reply.error is None and (undo := recall.undo(retry, reply.outputs[-1])):
                # The first attempt may arrive even now. This acknowledges it, so it takes no more.
                ids.begin(time.monotonic())
                self._exchange(transport, [undo], ids, fields, _RECALL_SECONDS, 0)
