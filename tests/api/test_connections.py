"""Limits on resources, waiters and streams; clients that stall or vanish; and stopping."""

import queue
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensoryard
from tensoryard.v1 import ops_pb2
from tests.support.daemons import fetch
from tests.support.polling import succeeds, wait_until
from tests.support.raw_grpc import SERVICE, Code, Stream, execute, request
from tools.daemon import Daemon

Exhausted = tensoryard.ResourceExhaustedError
TAKE = {"op": "StagingMapTake", "inputs": {"map": {"resource": {"container": "box", "name": "m"}}}}


def test_resources_are_limited():
    with Daemon("--max-resources=3", "--max-message-size=1MiB") as daemon:
        box = tensoryard.connect(daemon.address).container("box")
        variables = [box.variable(name, np.arange(200_000)) for name in "abc"]
        with pytest.raises(Exhausted, match=r'"box/d" cannot be created: .* 3 resources'):
            box.variable("d", 1)
        assert variables[0].read()[-1] == 199_999  # In pages, from a private variable.
        variables[0].delete()
        wait_until(lambda: succeeds(lambda: box.variable("d", 1)))


def test_waiters_are_limited_but_what_frees_them_is_not():
    with Daemon("--max-waiters=2") as daemon, ThreadPoolExecutor() as pool:
        staged = (
            tensoryard.connect(daemon.address).container("box").staging_map("m", {"x": "int64"})
        )
        waiters = [pool.submit(staged.pop, timeout=20) for _ in range(2)]
        wait_until(lambda: staged.stats().waiting == 2)
        with pytest.raises(Exhausted, match=r'"box/m": .*--max-waiters'):
            staged.pop()
        for key in range(3):
            staged.put(key, {"x": key})
        assert {each.result().key for each in waiters} == {0, 1}
        assert (len(staged), staged.stats().waiting) == (1, 0)


def test_streams_are_limited():
    with Daemon("--max-streams=2") as daemon, grpc.insecure_channel(daemon.address) as channel:
        scopes = [channel.unary_stream(SERVICE + "OpenScope")(b"") for _ in range(2)]
        list(map(next, scopes))
        box = tensoryard.connect(daemon.address).container()
        with pytest.raises(Exhausted, match="--max-streams"):
            box.variable("v", 1)
        for call in (
            lambda: execute(channel, b""),
            lambda: next(channel.unary_stream(SERVICE + "OpenScope")(b"")),
        ):
            with pytest.raises(grpc.RpcError, match="--max-streams"):
                call()
        scopes[0].cancel()
        wait_until(lambda: succeeds(lambda: box.variable("v", 1)))


def test_a_client_that_stops_reading_piles_up_little_and_is_dropped():
    flags = "--memory-limit=256MiB", "--client-timeout=2", "--http=127.0.0.1:0"
    with (
        Daemon(*flags) as daemon,
        grpc.insecure_channel(daemon.address, [("grpc.http2.bdp_probe", 0)]) as channel,
    ):
        yard, page = tensoryard.connect(daemon.address), daemon.announced("status page")
        table = yard.container("box").table(
            "t", key_dtype="int64", value_dtype="int64", value_shape=[200_000]
        )
        keys = {"tensor": {"dtype": "INT64", "ints": [1]}}
        find = {
            "op": "LookupTableFindV2",
            "inputs": {
                "table_handle": {"resource": {"container": "box", "name": "t"}},
                "keys": keys,
            },
        }
        stream = Stream(channel)
        for tag in range(2000):
            stream.requests.put(request(find, tag=tag, reply_encoding="ATTACHED"))
        used = []

        def is_dropped():
            used.append(yard.server_info().memory_used_bytes)
            assert len(table) == 0
            return "tensoryard_stalled_streams_total 1" in fetch(page + "/metrics")[1]

        wait_until(is_dropped)
        assert 8 << 20 <= max(used) < 20 << 20
        wait_until(lambda: yard.server_info().memory_used_bytes < 1 << 20)


def test_a_frozen_client_loses_its_scope_and_its_wait():
    script = """
import sys, tensoryard
yard = tensoryard.connect(sys.argv[1])
yard.raw_ops.MutableHashTableV2(key_dtype="int64", value_dtype="int64")
yard.container("box").staging_map("m").pop()
"""
    with Daemon("--client-timeout=2", "--http=127.0.0.1:0") as daemon:
        page = daemon.announced("status page")
        staged = (
            tensoryard.connect(daemon.address).container("box").staging_map("m", {"x": "int64"})
        )
        with subprocess.Popen([sys.executable, "-c", script, daemon.address]) as client:
            try:
                wait_until(lambda: staged.stats().waiting == 1)
                assert "tensoryard_resources 2" in fetch(page + "/metrics")[1]
                client.send_signal(signal.SIGSTOP)
                wait_until(lambda: staged.stats().waiting == 0)
                wait_until(lambda: "tensoryard_resources 1" in fetch(page + "/metrics")[1])
            finally:
                client.kill()


def test_sigterm_wakes_waiters_and_keeps_what_was_written():
    with (
        Daemon() as daemon,
        grpc.insecure_channel(daemon.address) as channel,
        ThreadPoolExecutor() as pool,
    ):
        box = tensoryard.connect(daemon.address).container("box")
        staged = box.staging_map("m", {"x": "int64"})
        box.variable("v", 7)
        unary = channel.unary_unary(SERVICE + "Execute").future(request(TAKE))
        stream = Stream(channel)
        stream.requests.put(request(TAKE, tag=5))
        scope = channel.unary_stream(SERVICE + "OpenScope")(b"")
        next(scope)
        patient = pool.submit(staged.pop, timeout=30)
        wait_until(lambda: staged.stats().waiting == 3)

        assert daemon.stop(signal.SIGTERM) == 0
        assert stream.receive().failure == ops_pb2.Failure(
            code=Code.UNAVAILABLE.value[0], message="the daemon is stopping", op_index=0
        )
        for call in (unary, scope, stream.call):
            assert (call.code(), call.details()) == (Code.UNAVAILABLE, "the daemon is stopping")
        daemon.start()
        staged.put(1, {"x": 2})
        assert patient.result()["x"] == 2
        assert box.variable("v").read() == 7


def test_a_restore_that_sends_nothing_is_dropped():
    with Daemon("--client-timeout=2") as daemon, grpc.insecure_channel(daemon.address) as channel:
        nothing = queue.SimpleQueue()
        call = channel.stream_unary(SERVICE + "Restore").future(iter(nothing.get, None), timeout=20)
        assert call.code() == Code.CANCELLED
        nothing.put(None)
