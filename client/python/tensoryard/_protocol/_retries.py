"""Retrier: timeouts, and the rule for sending a request again after an outage."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tensoryard._base import _errors
from tensoryard._base._errors import Overdue
from tensoryard._base._grpc import grpc
from tensoryard._base._shared import PerProcess
from tensoryard._protocol._request_ids import IdSequence
from tensoryard._protocol._transport import CallError, OpenTransport, Transport
from tensoryard.v1 import service_pb2

LONGEST_TIMEOUT = 1e8  # Seconds. Means no timeout, yet overflows no clock.
# Seconds between probes of a daemon that is down. Without a pause they would flood the log of a
# proxy, which refuses each probe at once.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.1
_CONNECT_PATIENCE = 1.0  # Seconds that grpcio gets to reconnect before its channel is replaced.

T = TypeVar("T")


class Outage(Exception):
    """Raised by an attempt to ask for a retry, after an outage that is not a CallError."""


def is_outage(error: CallError) -> bool:
    """Whether `error` means a lost connection or a stopped daemon, so the call can be retried.

    A reset stream is RESOURCE_EXHAUSTED from a daemon whose buffers were full, and INTERNAL from a
    proxy that has lost the daemon or has ended an idle call.
    """
    if error.code == grpc.StatusCode.UNKNOWN:
        return error.details.startswith("Stream removed")
    if error.code in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.INTERNAL):
        return "RST_STREAM" in error.details
    return error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Retrier:
    """Owns the Transport to a daemon, and retries calls on it until their timeout. Thread-safe.

    An attempt is one sending of a request. An outage is a failure to reach the daemon, or the loss
    of the connection. After an outage, a call waits until the daemon serves again, and then makes
    another attempt with the same request id, so that a write applies only once. If the daemon is
    not back in time, the call raises UnavailableError. Other errors are not retried.

    A forked or unpickled copy opens its own transport on first use. After `close`, calls raise
    FailedPreconditionError.
    """

    def __init__(
        self,
        address: str,
        open_transport: OpenTransport,
        timeout: float | None,
        max_message_bytes: int = 0,
    ) -> None:
        self.address = address
        self.max_message_bytes = max_message_bytes
        self._open_transport = open_transport
        self._timeout = LONGEST_TIMEOUT
        self._timeout = self.seconds(timeout)
        self._opened: PerProcess[Any] = PerProcess(lambda _: open_transport(address, True))
        self._outages = 0
        self.cluster = ""  # The name of the daemon's cluster, if any. Set by `handshake`.

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self.address, self._open_transport, self._timeout, self.max_message_bytes
        return type(self), arguments

    def transport(self) -> Transport:
        """Returns this process's transport for calls that are for no particular shard."""
        transport: Transport = self._opened.get()
        return transport

    def handshake(self, timeout: float) -> None:
        """Waits for the daemon to answer, and learns its message limit. Closes if that fails."""
        deadline = time.monotonic() + self.seconds(timeout)
        try:
            self._await_answer(deadline)
        except CallError as error:
            how = ", and without TLS"
            if self.transport().uses_tls:
                how = " with TLS, and does each side trust the other's certificate"
            self.close()
            if error.code == grpc.StatusCode.UNAUTHENTICATED:
                raise _errors.UnauthenticatedError(error.details) from None
            raise _errors.UnavailableError(
                f"no tensoryard daemon answered at {self.address} within {timeout:g} s; is it "
                f"running{how}? ({error.details})"
            ) from None

    def close(self) -> None:
        self._opened.close()

    def start_over_after_outage(self, work: Callable[[], T], timeout: float | None) -> T:
        """Runs `work`, a paged transfer, and restarts it if an outage cost it its scope or cursor.

        That loss shows as NotFoundError, FailedPreconditionError or AbortedError. These errors are
        raised as usual if there was no outage during `work`.
        """
        while True:
            before = self._outage_count()
            try:
                return work()
            except (_errors.NotFoundError, _errors.FailedPreconditionError, _errors.AbortedError):
                self._look_for_outages(self.seconds(timeout))
                if self._outage_count() == before:
                    raise

    def _outage_count(self) -> object:
        """Returns a value that changes with each outage. Only compare it for equality."""
        return self._outages, self.transport().count_lost_connections()

    def _look_for_outages(self, seconds: float) -> None:
        """A hook that brings `_outage_count` up to date. Only a cluster needs it."""

    def _prepare(self, seconds: float) -> bool:
        """A hook that runs before a call with a timeout of `seconds`. True if it took time."""
        return False

    def retry(
        self,
        attempt: Callable[[Transport, IdSequence, float], T],
        seconds: float,
        renew: bool = False,
        deadline: float = math.inf,
    ) -> T:
        """Calls `attempt(transport, ids, seconds_left)` until it ends without an outage.

        `seconds` covers all attempts and the waits between them. With `renew`, it starts again at
        each outage. No wait for the daemon goes past `deadline`.
        """
        start, left = time.monotonic(), seconds
        if self._prepare(min(seconds, deadline - start)):
            left -= time.monotonic() - start
        transport = self.transport()
        idle_ids = transport.idle_ids
        try:
            ids = idle_ids.pop()
        except IndexError:
            ids = IdSequence()
        ids.begin(start)
        try:
            while True:
                try:
                    transport.calls[ids] = start
                    return attempt(transport, ids, left)
                except Overdue:
                    raise self._timed_out(seconds) from None
                except Outage as error:
                    cause = str(error)
                except CallError as error:
                    if error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
                        raise self._timed_out(seconds) from None
                    if self._opened.closed or not is_outage(error):
                        raise _errors.from_status(error.code.value[0], error.details) from None
                    cause = error.details
                finally:
                    transport.calls.pop(ids, None)
                self._outages += 1
                give_up = min((time.monotonic() if renew else start) + seconds, deadline)
                probe = functools.partial(self._await_daemon, give_up, cause)
                transport.await_return(probe, give_up)
                left = max(give_up - time.monotonic(), 1e-3)
                ids.mark_retry()
                transport = self.transport()
        finally:
            idle_ids.append(ids)

    def _await_daemon(self, deadline: float, cause: str) -> None:
        """Waits until the daemon serves again. Raises UnavailableError at `deadline`.

        Probing with GetServerInfo avoids resending a large request in vain. It also keeps the age
        in a retry's request id accurate, as the request never queues for a connection.
        """
        while (left := deadline - time.monotonic()) > 0:
            self.transport().sleep(min(left, _FIRST_PAUSE))
            try:
                if not (self._await_answer(deadline)).recovering:
                    return
                cause = "it is still recovering its data"
            except CallError as error:
                if error.code == grpc.StatusCode.UNAUTHENTICATED:
                    raise _errors.UnauthenticatedError(error.details) from None
        raise _errors.UnavailableError(f"the daemon at {self.address} cannot be reached: {cause}")

    def _await_answer(self, deadline: float) -> service_pb2.GetServerInfoResponse:
        """Repeats GetServerInfo until it is answered. At `deadline`, raises the last CallError."""
        pause = _FIRST_PAUSE
        while True:
            try:
                return self._ask_for_info(deadline, wait_for_ready=False)
            except CallError as error:
                if not is_outage(error):
                    raise
                refusal = error.code, error.details
            # If the channel has failed to connect, this waits for it to reconnect. A proxy whose
            # daemon is down refuses at once instead.
            try:
                patience = min(deadline, time.monotonic() + _CONNECT_PATIENCE)
                return self._ask_for_info(patience, wait_for_ready=True)
            except CallError as error:
                if error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
                    self.transport().reconnect()
                elif not is_outage(error):
                    raise
            self.transport().sleep(max(min(pause, deadline - time.monotonic()), 0))
            pause = min(2 * pause, _LONGEST_PAUSE)
            if time.monotonic() >= deadline:
                raise CallError(*refusal)

    def _ask_for_info(
        self, deadline: float, wait_for_ready: bool
    ) -> service_pb2.GetServerInfoResponse:
        seconds = max(deadline - time.monotonic(), 1e-3)
        reply = self.transport().ask("GetServerInfo", b"", seconds, wait_for_ready)()
        info = service_pb2.GetServerInfoResponse.FromString(reply)
        self.max_message_bytes, self.cluster = info.max_message_bytes, info.cluster
        return info

    def seconds(self, timeout: float | None) -> float:
        """Checks a caller's `timeout` and returns it, or the client's default for None."""
        if timeout is None:
            return self._timeout
        if not isinstance(timeout, (int, float)) or not timeout > 0:
            raise _errors.InvalidArgumentError(f"timeout must be positive seconds, got {timeout!r}")
        return min(timeout, LONGEST_TIMEOUT)

    def seconds_left(self, timeout: float | None, start: float) -> float:
        """Returns the rest of a timeout that began at `start`. Raises if it has run out."""
        if (left := start + self.seconds(timeout) - time.monotonic()) <= 0:
            raise self._timed_out(self.seconds(timeout))
        return left

    def _timed_out(self, seconds: float) -> _errors.Error:
        return _errors.DeadlineExceededError(
            f"the daemon at {self.address} did not answer within {seconds:g} s"
        )
