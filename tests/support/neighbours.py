"""Clients with bad habits. Each context manager keeps its habit up for as long as it is open."""

import contextlib
import multiprocessing
import os
import signal
import socket
import struct
import threading
import time

import numpy as np

import tensoryard
from tensoryard import data
from tensoryard._protocol import _framing
from tensoryard._transport._socket_stream import _frame, _literal
from tests.support.raw_grpc import SERVICE

SPAWN = multiprocessing.get_context("spawn")
REPLY_ROWS = 12_000  # Of 1 KiB each.
WIDE_ROWS = {"key_dtype": "int64", "value_dtype": "int64", "value_shape": [128]}


@contextlib.contextmanager
def _process(habit, address, *arguments):
    """Gives the process once the habit has said that it is under way. It ends by a kill."""
    is_under_way = SPAWN.Event()
    process = SPAWN.Process(target=habit, args=(address, is_under_way, *arguments), daemon=True)
    process.start()
    try:
        while not is_under_way.wait(0.1):
            assert process.is_alive(), f"{habit.__name__} has failed"
        yield process
    finally:
        process.kill()
        process.join()


def _repeat_on_threads(count, step):
    def repeat():
        while True:
            with contextlib.suppress(tensoryard.Error):
                step()

    for _ in range(count):
        threading.Thread(target=repeat, daemon=True).start()


def _read_and_freeze(address, is_under_way, through_grpc):
    table = tensoryard.connect(address).container("frozen").table("t", **WIDE_ROWS)
    connection = table._connection
    op = _framing.Op(
        "LookupTableFindV2",
        {"table_handle": table.handle, "keys": np.arange(REPLY_ROWS), "default_value": np.array(0)},
    )
    request = _framing.encode_request([op], b"", connection.max_message_bytes, 0)
    # As threads leave it when the signal comes: each has sent a request, and read no reply.
    count = 32 if connection.max_message_bytes <= 16 << 20 else 60  # Enough to fill the daemon.
    streams = [
        connection._transport().streams.send(request, 60, through_grpc) for _ in range(count)
    ]
    # gRPC's threads do the sending. A small daemon refuses some requests, so the wait is limited.
    give_up = time.monotonic() + 2 * through_grpc
    while time.monotonic() < give_up and table.describe().state["misses"] < 16 * REPLY_ROWS:
        time.sleep(0.01)
    is_under_way.set()
    os.kill(os.getpid(), signal.SIGSTOP)
    return streams


def frozen_reader(address, through_grpc=False):
    """A client of many threads that is stopped while replies of 12 MB are due."""
    return _process(_read_and_freeze, address, through_grpc)


@contextlib.contextmanager
def full_socket(address):
    """A connection to gRPC's server that allows it to send any amount, asks for 24 replies of 8 MiB
    and reads nothing. So the server's write blocks on the socket, and not on HTTP/2's windows."""
    box = tensoryard.connect(address).container("frozen")
    table = box.table("t", key_dtype="int64", value_dtype="int64", value_shape=[1 << 20])
    inputs = {"table_handle": table.handle, "keys": np.array([0]), "default_value": np.array(0)}
    op = _framing.Op("LookupTableFindV2", inputs)
    request = b"".join(_framing.encode_request([op], b"", 1 << 20, 0))
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": SERVICE + "Execute",
        ":authority": address,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = b"".join(b"\0" + _literal(name) + _literal(value) for name, value in headers.items())
    frames = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n",
        _frame(4, 0, 0, struct.pack(">HI", 4, 1 << 30)),  # The window of each stream.
        _frame(8, 0, 0, struct.pack(">I", 1 << 30)),  # The window of the connection.
    ]
    for stream in range(1, 48, 2):
        frames.append(_frame(1, 4, stream, block))
        frames.append(_frame(0, 1, stream, struct.pack(">BI", 0, len(request)) + request))
    host, port = address.split(":")
    with socket.create_connection((host, int(port))) as connection:
        connection.sendall(b"".join(frames))
        yield


def _abandon_passes(address, is_under_way):
    box = tensoryard.connect(address).container("loops")
    pipeline = data.from_tensors(np.ones(1 << 16, np.uint8)).repeat().map(lambda x: x + 1)
    dataset, kept = box.dataset("d", pipeline.shuffle(64, seed=1)), []
    for _ in range(40):
        kept.append(iter(dataset))  # As a traceback or a notebook keeps it.
        next(kept[-1])
        time.sleep(0.01)
    is_under_way.set()
    threading.Event().wait()


def abandoned_passes(address):
    """Loops over a dataset that end early. Each leaves 20 MiB prepared."""
    return _process(_abandon_passes, address)


def _run_long_ops(address, is_under_way):
    yard, random = tensoryard.connect(address), np.random.default_rng(1)
    matrix = random.random((1500, 1500), np.float32)
    values = random.random((50_000, 64), np.float32)
    stream = yard.container("long").quantile_stream("q", 64, epsilon=0.0005)
    _repeat_on_threads(2, lambda: yard.raw_ops.Qr(input=matrix))
    _repeat_on_threads(2, lambda: stream.add(values))
    time.sleep(0.3)
    is_under_way.set()
    threading.Event().wait()


def long_ops(address):
    """Two threads that factor matrices, and two that add large batches to a quantile stream."""
    return _process(_run_long_ops, address)


def _churn_tables(address, is_under_way):
    box, random = tensoryard.connect(address).container("churn"), np.random.default_rng()
    while True:
        keys = np.arange(random.integers(2000, 6000))
        table = box.table(f"t{random.integers(200)}", **WIDE_ROWS)
        table.insert(keys, np.ones((len(keys), 128), np.int64))
        table.remove(random.permutation(np.arange(10, 6000)))
        is_under_way.set()


def churning_tables(address):
    """Fills one of 200 tables with a few MB, and removes all but ten rows."""
    return _process(_churn_tables, address)
