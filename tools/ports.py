"""Finds free ports on the loopback address."""

import collections
import contextlib
import socket

_MOST_RESERVED = 100
_reserved: collections.deque[socket.socket] = collections.deque()


def free_port() -> int:
    """A port that the system gives to nobody else, until this process has asked for many more.

    So a server can start on it later, and restart on it, beside other tests. The server must set
    SO_REUSEADDR, as servers do.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    _reserved.append(holder)
    if len(_reserved) > _MOST_RESERVED:
        _reserved.popleft().close()
    return int(holder.getsockname()[1])


def free_port_range(count: int) -> int:
    """The first of `count` free ports in a row, below the range that the system hands out."""
    for first in range(20_000, 30_000, count):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            for port in range(first, first + count):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first
    raise OSError("no ports are free")
