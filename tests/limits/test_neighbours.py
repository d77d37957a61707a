"""No client's habits cost another container its calls. `make soak` measures the delays."""

import concurrent.futures
import contextlib
import os
import re
import time

import numpy as np
import pytest

import tensoryard
from tensoryard import data
from tests.support import neighbours
from tests.support.daemons import fetch
from tests.support.polling import wait_until
from tools.daemon import Daemon

MIB = 1 << 20
TimedOut = tensoryard.DeadlineExceededError
either_connection = pytest.mark.parametrize("through_grpc", [False, True])


def cpu_seconds(daemon):
    with open(f"/proc/{daemon.process.pid}/stat") as stat:
        user, system = stat.read().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def is_idle(daemon):
    before = cpu_seconds(daemon)
    time.sleep(0.3)
    return cpu_seconds(daemon) - before < 0.05


@contextlib.contextmanager
def busy_with(daemon, count, op):
    """Runs `op(client)` on many threads. All of them must outlast the block."""
    client, before = tensoryard.connect(daemon.address), cpu_seconds(daemon)
    with concurrent.futures.ThreadPoolExecutor(count) as pool:
        running = [pool.submit(op, client) for _ in range(count)]
        try:
            wait_until(lambda: cpu_seconds(daemon) > before + 0.5)
            yield
            assert not any(each.done() for each in running), "it waited for a long op to end"
        finally:
            client.close()


def factor(client, **options):
    client.raw_ops.Qr(input=np.random.default_rng(1).random((3000, 3000), np.float32), **options)


def test_small_ops_timers_and_other_large_ops_pass_long_ones():
    with Daemon("--memory-limit=8GiB") as daemon:
        box = tensoryard.connect(daemon.address).container("victim")
        counter, staged = box.variable("counter", 0), box.staging_map("m", ["int32"])
        table = box.table("t", **neighbours.WIDE_ROWS)
        with (
            busy_with(daemon, min(2 * os.cpu_count(), 16), factor),
            concurrent.futures.ThreadPoolExecutor(8) as pool,
        ):
            list(pool.map(counter.assign_add, [1] * 200))
            with pytest.raises(TimedOut, match="timed out after waiting"):
                staged.take(timeout=0.05)
            staged.put(1, [1])
            staged.take(lease=0.05)
            assert staged.take().attempts == 2
            table.insert(np.arange(4000), np.ones((4000, 128), np.int64))
            assert table.find(np.arange(4000)).all()
            assert len(box.resources()) == 3


@pytest.mark.parametrize("end", ["its timeout", "its client leaves"])
def test_long_work_stops_with_its_caller(end):
    with Daemon("--memory-limit=4GiB", "--http=127.0.0.1:0") as daemon:
        metrics = daemon.announced("status page") + "/metrics"
        if end == "its timeout":
            with pytest.raises(TimedOut):
                factor(tensoryard.connect(daemon.address), timeout=1.5)
        else:
            with busy_with(daemon, 1, factor):
                pass
        wait_until(lambda: is_idle(daemon))
        (code,) = re.findall(r'ops_total{op="Qr",code="(\w+)"} 1', fetch(metrics)[1])
        assert code in ("DEADLINE_EXCEEDED", "CANCELLED")


def test_small_writes_behind_long_reads_hold_no_thread_that_others_need():
    with Daemon("--memory-limit=4GiB", "--durability=memory") as daemon:
        yard, count = tensoryard.connect(daemon.address), min(os.cpu_count(), 8)
        wide = {"key_dtype": "int64", "value_dtype": "float16", "value_shape": [1 << 14]}
        tables = [yard.container(f"c{i}").table("t", **wide) for i in range(count)]
        row, keys = np.zeros((1, 1 << 14), np.float16), np.zeros((1, 250_000), np.int64)
        for table in tables:
            table.insert([0], row)
        counter = yard.container("victim").variable("counter", 0)

        with concurrent.futures.ThreadPoolExecutor(2 * count) as pool:
            before = cpu_seconds(daemon)
            reads = [pool.submit(table.find, keys, combiner="sum") for table in tables]
            wait_until(lambda: cpu_seconds(daemon) > before + 0.05)
            writes = [pool.submit(table.insert, [1], row) for table in tables]
            time.sleep(0.05)
            for _ in range(10):
                counter.assign_add(1)
            assert not any(each.done() for each in reads + writes)
        assert [len(table) for table in tables] == [2] * count


def write_until(box, mebibytes):
    table = box.table("t", **neighbours.WIDE_ROWS)
    for start in range(0, mebibytes << 10, 2048):
        table.insert(np.arange(start, start + 2048), np.ones((2048, 128), np.int64))


def test_abandoned_passes_are_listed_and_give_way():
    with Daemon("--memory-limit=256MiB", "--durability=memory") as daemon:
        yard = tensoryard.connect(daemon.address)
        own = yard.container("victim").dataset("d", data.range(1 << 20).batch(1024))
        paused = iter(own)
        assert next(paused)[0] == 0
        with neighbours.abandoned_passes(daemon.address):
            (listed,) = yard.container("loops").resources()
            assert listed.bytes > listed.state["pass_bytes"] > 100 * MIB
            assert listed.state["passes"] > 4
            write_until(yard.container("victim"), 220)
            assert sum(map(len, own)) == 1 << 20
        assert [batch[0] for batch in paused] == list(range(1024, 1 << 20, 1024))


def test_a_cache_that_is_being_filled_gives_way_to_writes():
    with Daemon("--memory-limit=128MiB", "--durability=memory") as daemon:
        yard = tensoryard.connect(daemon.address)

        def memory_used(after=0):
            time.sleep(after)
            return yard.server_info().memory_used_bytes

        pipeline = data.range(11 << 20).batch(4096).cache().repeat().skip(1 << 62)
        dataset = yard.container("hoarder").dataset("d", pipeline)
        with concurrent.futures.ThreadPoolExecutor() as pool:
            reader = pool.submit(list, dataset.read(timeout=30))
            # Once the cache is full, the pass allocates no more, so only giving way can end it.
            wait_until(lambda: 88 * MIB < memory_used() == memory_used(after=0.3))
            write_until(yard.container("victim"), 110)
            with pytest.raises(tensoryard.ResourceExhaustedError, match="had to give way"):
                reader.result()


def test_a_new_pass_takes_the_place_of_the_longest_idle(yard, box):
    dataset = box.dataset("d", data.range(100))
    inputs = {"dataset": dataset.handle, "seed": np.int64(0), "max_elements": 1}
    for reader in range(1100):
        page = yard.raw_ops.DatasetRead(**inputs, reader=np.int64(reader), start=np.int64(0))
        assert page[0].tolist() == [0]
    page = yard.raw_ops.DatasetRead(**inputs, reader=np.int64(0), start=np.int64(1))
    assert page[0].tolist() == [1]


@either_connection
def test_a_frozen_reader_costs_others_no_call(through_grpc):
    with Daemon("--memory-limit=256MiB", "--durability=memory") as daemon:
        yard = tensoryard.connect(daemon.address)
        with neighbours.frozen_reader(daemon.address, through_grpc):
            write_until(yard.container("victim"), 160)
            table = yard.container("victim").table("t")
            assert table.find(np.arange(neighbours.REPLY_ROWS)).all()


@either_connection
def test_unread_replies_are_bounded_though_there_is_room(through_grpc):
    with Daemon("--memory-limit=2GiB", "--max-message-size=16MiB") as daemon:
        yard, before = tensoryard.connect(daemon.address), daemon.peak_resident_bytes()
        with neighbours.frozen_reader(daemon.address, through_grpc):
            # The peak, since the daemon may drop the replies between two looks at its memory.
            wait_until(lambda: daemon.peak_resident_bytes() > before + 100 * MIB)
            # Two messages for one host, and what a connection's last write has pinned.
            wait_until(lambda: yard.server_info().memory_used_bytes < 64 * MIB)


@pytest.mark.parametrize("is_short_of_memory", [False, True])
def test_replies_behind_a_full_socket_are_freed(is_short_of_memory):
    limit = "256MiB" if is_short_of_memory else "2GiB"
    with Daemon(f"--memory-limit={limit}", "--max-message-size=16MiB") as daemon:
        yard, before = tensoryard.connect(daemon.address), daemon.peak_resident_bytes()
        with neighbours.full_socket(daemon.address):
            wait_until(lambda: daemon.peak_resident_bytes() > before + 100 * MIB)
            if is_short_of_memory:
                write_until(yard.container("victim"), 160)
            else:
                wait_until(lambda: yard.server_info().memory_used_bytes < 64 * MIB)
