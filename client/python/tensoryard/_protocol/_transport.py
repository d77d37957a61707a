"""Transport: the interface through which the client's decisions reach the network."""

from __future__ import annotations

import abc
import os
from collections.abc import Callable, Sequence
from typing import Any

from tensoryard._base._grpc import grpc
from tensoryard._protocol._request_ids import IdSequence

Buffers = Sequence[bytes | memoryview]  # One message, as buffers to send back to back.


class CallError(Exception):
    """The status with which a call has failed."""

    def __init__(self, code: grpc.StatusCode, details: str) -> None:
        super().__init__(details)
        self.code, self.details = code, details


class StreamLost(CallError):
    """One stream has ended. The daemon itself may still be running."""


class Transport(abc.ABC):
    """One process's connections to one address. It sends bytes, and retries nothing.

    A method may block its thread or, under asyncio, suspend its task. A failed call raises
    CallError. `send`, `receive` and `exchange` raise Overdue after `seconds`.

    Attributes:
        idle_ids: The id sequences that no call is using.
        calls: The start time of each call in flight. A ClusterMap reads it to find stalled daemons.
    """

    def __init__(self, address: str, uses_tls: bool) -> None:
        self.address, self.uses_tls = address, uses_tls
        self.pid = os.getpid()
        self.closed = False
        self.idle_ids: list[IdSequence] = []
        self.calls: dict[object, float] = {}

    @abc.abstractmethod
    def ask(
        self, method: str, request: bytes, seconds: float, wait_for_ready: bool = False
    ) -> Callable[[], bytes]:
        """Starts a unary RPC at once. The result waits for its reply, and must be called."""

    @abc.abstractmethod
    def send(self, request: Buffers, seconds: float, is_retry: bool) -> Any:
        """Sends an ExecuteRequest. The result must be passed to `receive` or `cancel`."""

    @abc.abstractmethod
    def receive(self, sent: Any, seconds: float) -> memoryview:
        """Returns the ExecuteResponse to a request."""

    @abc.abstractmethod
    def cancel(self, sent: Any) -> None:
        """Gives up on the reply to a request."""

    @abc.abstractmethod
    def exchange(self, request: Buffers, seconds: float, is_retry: bool) -> memoryview:
        """Sends a request, and receives its reply."""

    @abc.abstractmethod
    def sleep(self, seconds: float) -> None: ...

    def await_return(self, probe: Callable[[], None], deadline: float) -> None:
        """Waits until the daemon serves again, as `probe` does, which raises at `deadline`."""
        probe()

    @abc.abstractmethod
    def reconnect(self) -> None:
        """Drops a connection attempt that has hung, and looks the address up again."""

    @abc.abstractmethod
    def count_lost_connections(self) -> int:
        """How many idle connections were found to have ended."""

    @abc.abstractmethod
    def close(self) -> None:
        """Fails all calls from now on, and sets `closed`. Any thread may call it."""


# Takes an address, and whether it is one daemon's. If it is not, it may be a load balancer that
# picks another daemon for each connection, so all calls must share one connection.
OpenTransport = Callable[[str, bool], Transport]
