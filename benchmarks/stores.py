"""The contestants as Python sees them."""

from __future__ import annotations

import socket
import struct
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import redis

import tensoryard
from benchmarks.session_calls import callable_of
from benchmarks.workload import Keys, Layout, Rows


class Store(Protocol):
    def find(self, keys: Keys) -> Rows: ...

    def insert(self, keys: Keys, rows: Rows, /) -> None: ...


def open_table(
    address: str, layout: Layout, sharded: bool = False, ca_cert: Path | None = None
) -> tensoryard.Table:
    bench = tensoryard.connect(address, ca_cert=ca_cert).container("bench")
    return bench.table(
        "rows",
        key_dtype="string" if layout.has_strings else "int64",
        value_dtype="float32",
        value_shape=[layout.width],
        sharded=sharded,
    )


def redis_connection(address: str) -> redis.connection.AbstractConnection:
    """To HOST:PORT or unix:PATH."""
    host, _, place = address.partition(":")
    if host == "unix":
        return redis.UnixDomainSocketConnection(place, socket_timeout=None)
    return redis.Connection(host=host, port=int(place), socket_timeout=None)


class RedisStore:
    """As in cpp_driver.cc. It keeps one connection, which spares redis-py's pool and retries."""

    def __init__(self, address: str, layout: Layout, keys_a_command: int) -> None:
        if not redis.utils.HIREDIS_AVAILABLE:
            raise RuntimeError("redis-py is without hiredis, which would flatter tensoryard")
        self._connection = redis_connection(address)
        self._layout = layout
        self._keys_a_command = keys_a_command

    def find(self, keys: Keys) -> Rows:
        first, *others = self._pipeline(b"MGET", self._words(keys), self._keys_a_command)
        for values in others:
            first += values
        return np.frombuffer(b"".join(first), np.float32).reshape(-1, self._layout.width)

    def insert(self, keys: Keys, rows: Rows) -> None:
        words: list[Any] = [None] * (2 * len(keys))
        words[::2] = self._words(keys)
        words[1::2] = rows.view(f"V{4 * self._layout.width}").ravel().tolist()
        self._pipeline(b"MSET", words, 2 * self._keys_a_command)

    def _words(self, keys: Keys) -> Any:
        return (keys if self._layout.has_strings else keys.view("V8")).tolist()

    def _pipeline(self, command: bytes, words: list[bytes], step: int) -> list[Any]:
        starts = range(0, len(words), step)
        for start in starts:
            self._connection.send_command(command, *words[start : start + step], check_health=False)
        return [self._connection.read_response() for _ in starts]


class BareStore:
    """Speaks to bare_server.cc."""

    def __init__(self, port: int, layout: Layout) -> None:
        self._socket = socket.create_connection(("127.0.0.1", port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._layout = layout

    def find(self, keys: Keys) -> Rows:
        self._send(keys)
        rows = np.empty((len(keys), self._layout.width), np.float32)
        self._socket.recv_into(rows.data, 0, socket.MSG_WAITALL)
        return rows

    def insert(self, keys: Keys, rows: Rows) -> None:
        self._send(keys, rows.data)
        self._socket.recv(1)

    def _send(self, keys: Keys, *rows: memoryview) -> None:
        packed = b"".join(keys.tolist()) if self._layout.has_strings else keys.data
        self._socket.sendmsg([struct.pack("ii", len(rows), len(keys)), packed, *rows])


class TensorFlowStore:
    """A table on a `ps` task, through a session."""

    def __init__(self, port: int, layout: Layout) -> None:
        import tensorflow as tf

        key_dtype = tf.string if layout.has_strings else tf.int64
        with tf.Graph().as_default():
            table = tf.raw_ops.MutableHashTableOfTensorsV2(
                key_dtype=key_dtype,
                value_dtype=tf.float32,
                value_shape=[layout.width],
                shared_name="rows",
            )
            keys = tf.compat.v1.placeholder(key_dtype)
            rows = tf.compat.v1.placeholder(tf.float32)
            default = np.zeros(layout.width, np.float32)
            find = tf.raw_ops.LookupTableFindV2(
                table_handle=table, keys=keys, default_value=default
            )
            insert = tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=rows)
            self._session = tf.compat.v1.Session(f"grpc://127.0.0.1:{port}")
        self._find = callable_of(self._session, find, [keys])
        self._insert = callable_of(self._session, insert, [keys, rows])

    def find(self, keys: Keys) -> Rows:
        rows: Rows = self._find(keys)
        return rows

    def insert(self, keys: Keys, rows: Rows) -> None:
        self._insert(keys, rows)

    def close(self) -> None:
        """Must come before the server stops, or it waits for ever."""
        self._session.close()


def fill(store: Store, layout: Layout) -> None:
    for ids in layout.pages():
        store.insert(layout.keys_for(ids), layout.rows_for(ids))


def check_overwrites(store: Store, layout: Layout) -> None:
    """The timed ones write what a row holds already, and so cannot show this."""
    ids = np.arange(100)
    keys, rows = layout.keys_for(ids), layout.rows_for(ids)
    for written in (-rows, rows):
        store.insert(keys, written)
        if not np.array_equal(store.find(keys), written):
            raise RuntimeError(f"{store} has dropped an overwrite")
