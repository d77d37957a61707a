"""The contestants as Python sees them, and the peers' servers."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import redis

import tensoryard

WIDTH = 64

Keys = npt.NDArray[np.int64]
Rows = npt.NDArray[np.float32]


def rows_for(keys: Keys) -> Rows:
    """What every store holds under `keys`."""
    return (keys[:, None] + np.arange(WIDTH)).astype(np.float32)


class Store(Protocol):
    def find(self, keys: Keys) -> Rows: ...

    def insert(self, keys: Keys, rows: Rows, /) -> None: ...


def tensoryard_store(address: str) -> Store:
    bench = tensoryard.connect(address).container("bench")
    return bench.table("rows", key_dtype="int64", value_dtype="float32", value_shape=[WIDTH])


class RedisStore:
    """Keys are their eight bytes, and a value is a row's bytes."""

    def __init__(self, port: int) -> None:
        if not redis.utils.HIREDIS_AVAILABLE:
            raise RuntimeError("redis-py is without hiredis, which would flatter tensoryard")
        self._redis = redis.Redis("127.0.0.1", port)

    def find(self, keys: Keys) -> Rows:
        values = self._redis.execute_command("MGET", *keys.view("V8").tolist())
        return np.frombuffer(b"".join(values), np.float32).reshape(-1, WIDTH)

    def insert(self, keys: Keys, rows: Rows) -> None:
        words: list[Any] = [None] * (2 * len(keys))
        words[::2] = keys.view("V8").tolist()
        words[1::2] = rows.view(f"V{4 * WIDTH}").ravel().tolist()
        self._redis.execute_command("MSET", *words)


class TensorFlowStore:
    """A table on a `ps` task, through a session."""

    def __init__(self, port: int) -> None:
        import tensorflow as tf

        with tf.Graph().as_default():
            table = tf.raw_ops.MutableHashTableOfTensorsV2(
                key_dtype=tf.int64, value_dtype=tf.float32, value_shape=[WIDTH], shared_name="rows"
            )
            keys = tf.compat.v1.placeholder(tf.int64)
            rows = tf.compat.v1.placeholder(tf.float32)
            default = np.zeros(WIDTH, np.float32)
            find = tf.raw_ops.LookupTableFindV2(
                table_handle=table, keys=keys, default_value=default
            )
            insert = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=rows)
            self._session = tf.compat.v1.Session(f"grpc://127.0.0.1:{port}")
        self.version: str = tf.__version__
        self._find = self._session.make_callable(find, [keys])
        self._insert = self._session.make_callable(insert, [keys, rows])

    def find(self, keys: Keys) -> Rows:
        rows: Rows = self._find(keys)
        return rows

    def insert(self, keys: Keys, rows: Rows) -> None:
        self._insert(keys, rows)

    def close(self) -> None:
        """Must come before the server stops, or it waits for ever."""
        self._session.close()


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def listening(
    command: list[str], port: int, folder: str | None = None
) -> Iterator[subprocess.Popen[bytes]]:
    with tempfile.TemporaryDirectory() as scratch:
        # In a group of its own, so that a child that it has forked ends with it.
        process = subprocess.Popen(
            command, cwd=folder or scratch, stdout=subprocess.DEVNULL, start_new_session=True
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
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def redis_server(*flags: str, folder: str | None = None) -> Iterator[int]:
    """Without persistence, unless `flags` ask for it. Gives its port."""
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", "", *flags]
    with listening(command, port, folder):
        yield port


def ps_command(port: int) -> list[str]:
    serve = f"import tensorflow as tf; tf.distribute.Server({{'ps': ['127.0.0.1:{port}']}}).join()"
    return [sys.executable, "-c", serve]


@contextlib.contextmanager
def tensorflow_server() -> Iterator[int]:
    """One `ps` task. Gives its port."""
    port = free_port()
    with listening(ps_command(port), port):
        yield port
