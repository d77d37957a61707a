"""Starts the peers' servers on loopback."""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import NamedTuple

from benchmarks.workload import Layout
from tools.daemon import ROOT
from tools.ports import free_port

PROGRAMS = ROOT / "out/bazel-bin/benchmarks"
_REDIS_SOCKET = "redis.sock"


class Server(NamedTuple):
    port: int
    pid: int

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"

    @property
    def unix_address(self) -> str:
        """Of a Redis server."""
        return f"unix:/proc/{self.pid}/cwd/{_REDIS_SOCKET}"


def redis_programs() -> dict[str, str]:
    """Redis, and Valkey if it is installed."""
    folders = os.pathsep.join([str(ROOT / "out/valkey/bin"), os.environ["PATH"]])
    valkey = shutil.which("valkey-server", path=folders)
    return {"Redis": "redis-server"} | ({"Valkey": valkey} if valkey else {})


@contextlib.contextmanager
def listening(command: list[str], port: int, folder: str | None = None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as scratch:
        # In a group of its own, so that a child that it has forked ends with it.
        process = subprocess.Popen(
            command, cwd=folder or scratch, stdout=subprocess.DEVNULL, process_group=0
        )
        try:
            give_up = time.monotonic() + 120
            while True:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                if process.poll() is not None or time.monotonic() > give_up:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.005)
            yield Server(port, process.pid)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def redis_server(
    *flags: str, folder: str | None = None, program: str = "redis-server"
) -> AbstractContextManager[Server]:
    """Without persistence, unless `flags` ask for it."""
    port = free_port()
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    return listening([*command, "--unixsocket", _REDIS_SOCKET, *flags], port, folder)


def bare_server(layout: Layout) -> AbstractContextManager[Server]:
    port = free_port()
    arguments = PROGRAMS / "bare_server", port, layout.width, int(layout.has_strings)
    return listening(list(map(str, arguments)), port)


def ps_command(port: int) -> list[str]:
    serve = f"import tensorflow as tf; tf.distribute.Server({{'ps': ['127.0.0.1:{port}']}}).join()"
    return [sys.executable, "-c", serve]


def tensorflow_server() -> AbstractContextManager[Server]:
    """One `ps` task."""
    port = free_port()
    return listening(ps_command(port), port)
