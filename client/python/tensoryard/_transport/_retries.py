"""RetryingConnection: timeouts, retries after outages, and reconnecting after a fork."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Callable
from typing import Protocol, TypeVar

from tensoryard._base import _errors
from tensoryard._base._grpc import grpc
from tensoryard._base._threads import Latest, Overdue
from tensoryard._transport._channel import Channel
from tensoryard._transport._credentials import Credentials
from tensoryard._transport._grpc_transport import CallError
from tensoryard._transport._request_ids import IdSequence
from tensoryard.v1 import service_pb2

LONGEST_TIMEOUT = 1e8  # Seconds. Means no timeout, yet overflows no clock.
# Seconds between probes of a daemon that is down. Without a pause they would flood the log of a
# proxy, which refuses each probe at once.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.01, 0.1
_CONNECT_PATIENCE = 1.0  # Seconds that grpcio gets to reconnect before its channel is replaced.

T = TypeVar("T")


class Unserved(Exception):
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


class _PerProcess(Protocol):
    """A channel or a roster, which only the process that opened it may use."""

    pid: int

    def close(self) -> None: ...


Opened = TypeVar("Opened", bound=_PerProcess)


class RetryingConnection:
    """Owns the Channel to a daemon, and retries calls on it until their timeout. Thread-safe.

    An attempt is one sending of a request. An outage is a failure to reach the daemon, or the loss
    of the connection. After an outage, the calling thread blocks until the daemon serves again, and
    then makes another attempt with the same request id, so that a write applies only once. If the
    daemon is not back in time, the call raises UnavailableError. Other errors are not retried.

    A forked or unpickled copy opens its own channel on first use. After `close`, calls raise
    FailedPreconditionError.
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
        self._timeout = LONGEST_TIMEOUT
        self._timeout = self.seconds(timeout)
        self._channel: Latest[Channel] = Latest()
        self._closed = False
        self._outages = 0
        self.cluster = ""  # The name of the daemon's cluster, if any. Set by `handshake`.

    def handshake(self, timeout: float) -> None:
        """Waits for the daemon to answer, and learns its message limit."""
        deadline = time.monotonic() + self.seconds(timeout)
        try:
            self._await_answer(deadline)
        except CallError as error:
            self.close()
            if error.code == grpc.StatusCode.UNAUTHENTICATED:
                raise _errors.UnauthenticatedError(error.details) from None
            how = ", and without TLS"
            if self._credentials.tls:
                how = " with TLS, and does each side trust the other's certificate"
            raise _errors.UnavailableError(
                f"no tensoryard daemon answered at {self.address} within {timeout:g} s; is it "
                f"running{how}? ({error.details})"
            ) from None

    def close(self) -> None:
        self._closed = True
        if (channel := self._channel.peek()) is not None:
            channel.close()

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
        return self._outages, self._open().streams.lost_count

    def _look_for_outages(self, seconds: float) -> None:
        """A hook that brings `_outage_count` up to date. Only a cluster needs it."""

    def _prepare(self, seconds: float) -> bool:
        """A hook that runs before a call with a timeout of `seconds`. True if it took time."""
        return False

    def _retry(
        self,
        attempt: Callable[[Channel, IdSequence, float], T],
        seconds: float,
        renew: bool = False,
        deadline: float = math.inf,
    ) -> T:
        """Calls `attempt(channel, lane, seconds_left)` until it ends without an outage.

        `seconds` covers all attempts and the waits between them. With `renew`, it starts again at
        each outage. No wait for the daemon goes past `deadline`.
        """
        start, left = time.monotonic(), seconds
        if self._prepare(min(seconds, deadline - start)):
            left -= time.monotonic() - start
        channel = self._open()
        lanes = channel.lanes
        try:
            lane = lanes.pop()
        except IndexError:
            lane = IdSequence()
        lane.begin(start)
        try:
            while True:
                try:
                    channel.calls[lane] = start
                    return attempt(channel, lane, left)
                except Overdue:
                    raise self._timed_out(seconds) from None
                except Unserved as error:
                    cause = str(error)
                except CallError as error:
                    if self._closed or not is_outage(error):
                        raise self._translate(error, seconds) from None
                    cause = error.details
                finally:
                    channel.calls.pop(lane, None)
                self._outages += 1
                give_up = (time.monotonic() if renew else start) + seconds
                left = self._await_daemon(min(give_up, deadline), cause)
                lane.mark_retry()
                channel = self._open()
        finally:
            lanes.append(lane)

    def _await_daemon(self, deadline: float, cause: str) -> float:
        """Blocks until the daemon serves again, and returns the seconds left until `deadline`.

        Probing with GetServerInfo avoids resending a large request in vain. It also keeps the age
        in a retry's request id accurate, as the request never queues for a connection.
        """
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _FIRST_PAUSE))
            try:
                if not self._await_answer(deadline).recovering:
                    return max(deadline - time.monotonic(), 1e-3)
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
                    self._open().transport.renew()
                elif not is_outage(error):
                    raise
            time.sleep(max(min(pause, deadline - time.monotonic()), 0))
            pause = min(2 * pause, _LONGEST_PAUSE)
            if time.monotonic() >= deadline:
                raise CallError(*refusal)

    def _ask_for_info(
        self, deadline: float, wait_for_ready: bool
    ) -> service_pb2.GetServerInfoResponse:
        seconds = max(deadline - time.monotonic(), 1e-3)
        reply = self._open().transport.ask("GetServerInfo", b"", seconds, wait_for_ready)()
        info = service_pb2.GetServerInfoResponse.FromString(reply)
        self.max_message_bytes, self.cluster = info.max_message_bytes, info.cluster
        return info

    def _open(self) -> Channel:
        """Returns this process's channel, which is opened on first use."""
        channel = self._channel.peek()
        if channel is not None and channel.pid == os.getpid() and not self._closed:
            return channel
        return self._open_in_this_process(self._channel, self._new_channel)

    def _open_in_this_process(self, latest: Latest[Opened], make: Callable[[], Opened]) -> Opened:
        """Returns what `latest` holds, replacing it with `make()` unless this process opened it."""
        self._check_not_closed()
        opened = latest.get(lambda each: each.pid == os.getpid(), make, lambda each: each.close())
        if self._closed:  # A concurrent `close` may have missed it.
            opened.close()
        return opened

    def _new_channel(self) -> Channel:
        channel = Channel(self.address, self._credentials, is_one_daemon=True)
        # The finalizer also keeps the parent's channel alive in a forked child, where freeing it is
        # unsafe.
        weakref.finalize(self, channel.close_soon).atexit = False
        return channel

    def _check_not_closed(self) -> None:
        if self._closed:
            raise _errors.FailedPreconditionError("this client has been closed")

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

    def _translate(self, error: CallError, seconds: float) -> _errors.Error:
        if error.code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._timed_out(seconds)
        return _errors.from_status(error.code.value[0], error.details)
