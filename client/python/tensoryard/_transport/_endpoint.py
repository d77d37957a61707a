"""Endpoint: where a daemon listens, and how to open a socket to it."""

from __future__ import annotations

import contextlib
import errno
import functools
import os
import re
import socket
import time
import urllib.request
from collections.abc import Sequence
from typing import Any, NamedTuple

from tensoryard._base import _errors, _threads

# The errnos with which the system refuses a descriptor or memory. Any other OSError there comes
# from the program's own signal handler, and must reach the program.
REFUSALS = {
    *(errno.EAFNOSUPPORT, errno.EPROTONOSUPPORT, errno.EACCES, errno.EPERM),
    *(errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM),
}


class Endpoint(NamedTuple):
    """A TCP host and port or, with port 0, the path of a Unix socket."""

    host: str
    port: int

    @staticmethod
    def of(address: str) -> Endpoint | None:
        """Returns None if only grpcio can connect, as through a proxy."""
        if address.startswith("unix:"):
            return Endpoint(address.removeprefix("unix:").removeprefix("//"), 0)
        found = re.fullmatch(r"(?:\[([\da-fA-F:.]+)\]|([\w.-]+)):([1-9]\d{0,4})", address, re.ASCII)
        if not found:
            return None
        host = found[1] or found[2]
        has_proxy = any(os.environ.get(f"{scheme}_proxy") for scheme in ("grpc", "https", "http"))
        if has_proxy and not urllib.request.proxy_bypass(host):
            return None
        return Endpoint(host, int(found[3]))

    def connect(self, seconds: float) -> socket.socket:
        """Returns a connected socket, whose timeout is what is left of `seconds`.

        That time covers the name's look-up and all its addresses. Any failure is a ConnectionError.
        """
        deadline = time.monotonic() + seconds
        number: int | None = errno.EHOSTUNREACH
        for family, kind, protocol, _, place in self._places(seconds):
            with contextlib.ExitStack() as unless_connected:
                try:
                    opened = unless_connected.enter_context(socket.socket(family, kind, protocol))
                except OSError as error:
                    if (number := error.errno) not in REFUSALS:
                        raise
                    continue
                opened.settimeout(max(deadline - time.monotonic(), 1e-3))
                if not (number := opened.connect_ex(place)):
                    if self.port:
                        _tune_tcp(opened)
                    unless_connected.pop_all()
                    return opened
        is_absent = number in (errno.ECONNREFUSED, errno.ENOENT)
        failure = ConnectionRefusedError if is_absent else ConnectionError
        raise failure(f"cannot connect to {self.host}")

    def _places(self, seconds: float) -> Sequence[tuple[Any, ...]]:
        if not self.port:
            return [(socket.AF_UNIX, socket.SOCK_STREAM, 0, "", self.host)]
        resolve = functools.partial(_resolve, self.host, self.port)
        is_number = ":" in self.host or self.host.replace(".", "").isdigit()
        try:
            return resolve() if is_number else _threads.Job(resolve).result(seconds)
        except _errors.Overdue:
            return []


def _resolve(host: str, port: int) -> Sequence[tuple[Any, ...]]:
    try:
        return socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return []


def _tune_tcp(opened: socket.socket) -> None:
    opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # TCP keepalives detect a daemon whose machine has vanished.
    opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    patience = {"KEEPIDLE": 60, "KEEPINTVL": 10, "KEEPCNT": 6, "USER_TIMEOUT": 120_000}
    for name, value in patience.items():
        if option := getattr(socket, f"TCP_{name}", None):
            opened.setsockopt(socket.IPPROTO_TCP, option, value)
