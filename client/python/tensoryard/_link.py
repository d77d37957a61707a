"""One client's way to the daemon: its channel, timeouts, retries and forks."""

from __future__ import annotations

import math
import os
import time
import weakref
from collections.abc import Callable
from typing import TypeVar

from tensoryard import _errors, _streams
from tensoryard._channel import SERVICE, Channel, channel_lock
from tensoryard._credentials import Credentials
from tensoryard._grpc import grpc
from tensoryard._request_ids import Lane
from tensoryard.v1 import service_pb2

LONGEST_TIMEOUT = 1e8  # Seconds. Stands for "none", and overflows no clock.

T = TypeVar("T")


class Unserved(Exception):
    """An attempt has met an outage that is no error of gRPC's."""


def is_outage(error: grpc.RpcError) -> bool:
    """These are how grpcio can report a connection that was lost, or a daemon that stopped."""
    if error.code() == grpc.StatusCode.UNKNOWN:
        return (error.details() or "").startswith("Stream removed")
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:  # The daemon's buffers were full.
        return "RST_STREAM" in (error.details() or "")
    return error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Link:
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
        self._timeout = LONGEST_TIMEOUT
        self._timeout = self.seconds(timeout)
        self._channel: Channel | None = None
        self._closed = False
        self._outages = 0
        self.cluster = ""  # Its name, once the daemon has said that it is in one.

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
                self._channel = Channel(self.address, self._credentials, is_one_daemon=True)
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
        return min(timeout, LONGEST_TIMEOUT)

    def _timed_out(self, seconds: float) -> _errors.Error:
        return _errors.DeadlineExceededError(
            f"the daemon at {self.address} did not answer within {seconds:g} s"
        )

    def _translate(self, error: grpc.RpcError, seconds: float) -> _errors.Error:
        code, message = error.code(), error.details() or ""
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return self._timed_out(seconds)
        return _errors.from_status(code.value[0], message)
