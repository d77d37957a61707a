"""SuspendingSocket: a blocking socket that does not block an event loop."""

from __future__ import annotations

import socket
from collections.abc import Callable, Sequence
from typing import Any

from tensoryard._base import _bridge


class SuspendingSocket:
    """The socket methods by which a SocketStream sends and receives.

    Under asyncio they suspend their task until the socket is ready. Elsewhere they block.
    """

    def __init__(self, plain: socket.socket) -> None:
        self._plain = plain

    def recv_into(self, target: memoryview, count: int, flags: int = 0) -> int:
        if flags & socket.MSG_DONTWAIT:
            return self._plain.recv_into(target, count, flags)
        return self._when_ready(self._plain.recv_into, (target, count), flags, False)

    def sendmsg(self, parts: Sequence[bytes | memoryview], _: tuple[()], flags: int) -> int:
        return self._when_ready(self._plain.sendmsg, (parts, ()), flags, True)

    def sendall(self, data: bytes, flags: int) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self._when_ready(self._plain.send, (rest,), flags, True) :]

    def _when_ready(
        self, method: Callable[..., int], arguments: tuple[Any, ...], flags: int, is_writing: bool
    ) -> int:
        if not _bridge.is_active():
            return method(*arguments, flags)
        while True:
            try:
                return method(*arguments, flags | socket.MSG_DONTWAIT)
            except BlockingIOError:
                pass
            _bridge.wait_for_socket(self._plain.fileno(), is_writing)
