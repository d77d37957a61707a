"""What the daemon counts is what it has resident, for resources of every shape."""

import contextlib
import itertools
import time

import numpy as np
import pytest

import tensoryard
from tests.support.polling import wait_until
from tools.cluster import Cluster
from tools.daemon import Daemon

MIB = 1 << 20
LIMIT = 128 * MIB
ROWS = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": [64]}


def assert_resident_is_counted(daemon, yard, idle_bytes):
    """The bound of docs/limits.md, for a daemon at rest."""
    limit = yard.server_info().memory_limit_bytes

    def excess():
        used = yard.server_info().memory_used_bytes
        return daemon.resident_bytes() - idle_bytes - used - used // 16 - limit // 8

    with contextlib.suppress(AssertionError):
        wait_until(lambda: excess() <= 0)
    assert excess() <= 0, f"{excess() >> 20} MiB beyond the bound"


def texts(random, count, longest):
    return np.array([random.bytes(size) for size in random.integers(1, longest, count)], object)


class Shapes:
    """Each method makes a resource of about `size` bytes, and gives a way to remove a share."""

    def __init__(self, box, random):
        self.box, self.random, self.names = box, random, map(str, itertools.count())

    def choose(self, *options):
        return options[self.random.integers(len(options))]

    def table(self, size):
        width, is_text = self.choose(1, 3, 64, 1000, 20_000), self.choose(False, False, True)
        settings = self.choose(
            {}, {"sharded": True}, {"time_to_live": 3600}, {"optimizer": tensoryard.Adam(0.1)}
        )
        count = max(size // (width * 4 + 40), 1)
        table = self.box.table(
            next(self.names),
            key_dtype="string" if is_text else "int64",
            value_dtype="float32",
            value_shape=[width],
            **settings,
        )
        keys = self.random.permutation(count)
        keys = np.array([b"key %d" % key for key in keys], object) if is_text else keys
        step = max(min(MIB // (width * 4), 20_000), 1)
        for start in range(0, count, step):
            page = keys[start : start + step]
            table.insert(page, np.ones((len(page), width), np.float32))

        def remove(share):
            gone = keys[self.random.random(count) < share]
            for start in range(0, len(gone), 20_000):
                table.remove(gone[start : start + 20_000])

        return remove

    def table_of_text(self, size):
        longest = self.choose(8, 100, 5000)
        count = min(size // (longest // 2 + 64) + 1, 20_000)
        table = self.box.table(next(self.names), key_dtype="int64", value_dtype="string")
        table.insert(np.arange(count), texts(self.random, count, longest))
        return lambda share: table.remove(np.flatnonzero(self.random.random(count) < share))

    def map(self, size):
        length = self.choose(1, 300, 5000, 200_000)
        count = min(size // (length + 500) + 1, 500)
        staged = self.box.staging_map(next(self.names), {"x": "uint8", "y": "int64"})
        for key in range(count):
            staged.put(key, {"x": np.ones(length, np.uint8), "y": key})

        def remove(share):
            for key in np.flatnonzero(self.random.random(count) < share):
                staged.pop(int(key))

        return remove

    def stream(self, size):
        features = self.choose(1, 20, 500)
        stream = self.box.quantile_stream(
            next(self.names), features, epsilon=self.choose(0.01, 0.0001)
        )
        for _ in range(3):
            stream.add(self.random.random((size // (features * 100) + 1, features)))
        return lambda share: stream.flush(10) if share > 0.5 else None

    def variable(self, size):
        variable = self.box.variable(next(self.names), np.ones(size, np.uint8))
        return lambda share: variable.delete() if share == 1 else None

    def fill(self, kinds, sizes):
        """Up to the memory limit."""
        removers = []
        with contextlib.suppress(tensoryard.ResourceExhaustedError):
            while True:
                removers.append(getattr(self, self.choose(*kinds))(self.choose(*sizes)))
        return removers


MIXES = {
    "small tables": (["table", "table_of_text"], [20_000, 300_000]),
    "tables around a huge page": (["table"], [2_200_000, 4_300_000]),
    "large tables": (["table"], [9_000_000, 35_000_000]),
    "maps and streams": (["map", "stream"], [200_000, 4_000_000]),
    "all kinds": (["table", "table_of_text", "map", "stream", "variable"], [50_000, 3_000_000]),
}


@pytest.mark.slow
@pytest.mark.parametrize("mix", MIXES)
def test_resident_memory_stays_within_the_bound_as_resources_grow_and_shrink(mix):
    with Daemon(f"--memory-limit={LIMIT}", "--durability=memory") as daemon:
        yard = tensoryard.connect(daemon.address)
        shapes = Shapes(yard.container(), np.random.default_rng(list(MIXES).index(mix)))
        idle_bytes = daemon.resident_bytes()
        for _ in range(2):
            removers = shapes.fill(*MIXES[mix])
            assert_resident_is_counted(daemon, yard, idle_bytes)
            full = yard.server_info().memory_used_bytes
            for remove in removers:
                remove(shapes.choose(0.9, 0.97, 1))
            wait_until(lambda full=full: yard.server_info().memory_used_bytes < 0.8 * full)
            assert_resident_is_counted(daemon, yard, idle_bytes)


def test_tables_whose_rows_have_expired_take_next_to_nothing():
    with Daemon("--memory-limit=256MiB", "--durability=memory") as daemon:
        yard, keys = tensoryard.connect(daemon.address), np.arange(20_000)
        idle_bytes = daemon.resident_bytes()
        for name in range(40):
            table = yard.container().table(str(name), **ROWS, time_to_live=0.2)
            table.insert(keys, np.ones((len(keys), 64), np.float32))
        wait_until(lambda: yard.container().info().bytes < 2 * MIB)
        assert_resident_is_counted(daemon, yard, idle_bytes)


def test_a_shard_gives_back_the_memory_of_the_slots_that_leave():
    with Cluster("a", "--memory-limit=256MiB", "--durability=memory") as cluster:
        (first,), keys = cluster.daemons, np.arange(500_000)
        yard = tensoryard.connect(first.address)
        idle_bytes = first.resident_bytes()
        table = yard.container().table("t", **ROWS, sharded=True)
        table.replace(keys, np.repeat(keys, 64).reshape(-1, 64).astype(np.float32))
        full = table.describe().bytes
        cluster.add("b")
        cluster.wait_until_whole()
        cluster.run("cluster", "rebalance")
        wait_until(lambda: table.describe().bytes < 1.15 * full)
        wait_until(lambda: first.resident_bytes() < idle_bytes + full // 2 + 56 * MIB)
        assert (table.find(keys[::20])[:, 63] == keys[::20]).all()


def test_rows_do_not_move_under_an_export(box):
    keys = np.arange(100_000)
    table = box.table("t", key_dtype="int64", value_dtype="int64", value_shape=[8])
    table.replace(keys, np.repeat(keys, 8).reshape(-1, 8))
    full, seen = table.describe().bytes, []
    for number, (page, _) in enumerate(table.export_pages()):
        seen += page.tolist()
        if number == 0:
            table.remove(keys[:90_000])
            time.sleep(0.6)
    assert [key for key in seen if key >= 90_000] == keys[90_000:].tolist()
    wait_until(lambda: table.describe().bytes < full / 4)
    assert (table.find(keys[90_000:])[:, 7] == keys[90_000:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("flag", ["--memory-limit=48MiB", "--quota=box=48MiB"])
@pytest.mark.parametrize("kind", ["table", "table_of_text", "map", "stream", "variable"])
def test_the_backup_of_a_full_daemon_restores_into_it(kind, flag, tmp_path):
    with Daemon(flag, "--max-message-size=3MiB") as daemon:
        box = tensoryard.connect(daemon.address).container("box")
        shapes = Shapes(box, np.random.default_rng(2))
        for size in (2_000_000, 100_000, 1000):
            shapes.fill([kind], [size])
        sizes = {info.handle.name: info.size for info in box.resources()}
        box.backup(tmp_path / "backup")
        box.restore(tmp_path / "backup")
        assert {info.handle.name: info.size for info in box.resources()} == sizes
        box.reset()
        box.restore(tmp_path / "backup")
        daemon.restart()
        assert {info.handle.name: info.size for info in box.resources()} == sizes
