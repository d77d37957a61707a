"""A table with `memory_bytes` gives what a table in memory gives, and keeps to its memory."""

import concurrent.futures
import contextlib
import shutil
import signal
import threading
import time

import numpy as np
import pytest

import tensoryard
from tests.support.arrays import bits
from tests.support.polling import wait_until
from tests.support.resource_contents import contents, with_slots
from tests.support.trainable_tables import counting_table, make_table
from tools.daemon import Daemon

ROWS = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": 16}


def rows_of(keys):
    return np.float32(keys)[:, None] + np.arange(16, dtype=np.float32)


def fill(table, count):
    for first in range(0, count, 10_000):
        keys = np.arange(first, min(first + 10_000, count))
        table.insert(keys, rows_of(keys))


def disk_reads(table):
    return table.describe().state["disk_reads"]


def tier_bytes(daemon):
    return sum(file.stat().st_size for file in (daemon.data_dir / "tier").glob("*/*.sst"))


@pytest.fixture
def own():
    """A daemon that the test may restart, and a container in it."""
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        yield daemon, yard, yard.container("box")


@pytest.mark.parametrize("seed", range(4))
def test_random_ops_agree_with_a_table_in_memory_through_restarts(own, seed):
    daemon, yard, box = own
    random = np.random.default_rng(seed)
    key_dtype, value_dtype = [("int64", "float32"), ("string", "bfloat16")][seed % 2]
    settings = {"key_dtype": key_dtype, "value_dtype": value_dtype, "sharded": seed == 2}
    plain, tiered = make_table(box, "plain", **settings), make_table(box, "tiered", **settings)
    for step in range(250):
        numbers = random.integers(0, random.choice([20, 3000]), random.integers(0, 400))
        keys = numbers if key_dtype == "int64" else [f"key {n}" * (n % 5) for n in numbers]
        rows = random.normal(size=(len(keys), 5)).astype(np.float32)

        def transact(table, keys=keys, rows=rows):
            with box.transaction() as t:
                t.remove(table, keys[::3])
                t.apply_gradients(table, keys, rows)
                found = t.find(table, keys[::-1])
            return found.result()

        op = [
            lambda table, keys=keys: table.find(keys, 7),
            lambda table, keys=keys: table.find(keys, combiner="mean", offsets=[0]),
            lambda table, keys=keys: table.contains(keys),
            lambda table, keys=keys: table.lookup(keys),
            lambda table, keys=keys: table.remove(keys),
            lambda table, keys=keys: table.prefetch(keys),
            lambda table, keys=keys, rows=rows: table.insert(keys, rows.astype(table.value_dtype)),
            lambda table, keys=keys, rows=rows: table.apply_gradients(keys, rows),
            lambda table, rows=rows: table.top_k(rows[:3], 5, "l2")[1],
            transact,
        ][random.integers(10)]
        expected, got = op(plain), op(tiered)
        assert expected is got is None or bits(got) == bits(expected)
        assert len(tiered) == len(plain)
        if step % 40 == 20:
            tiered.alter(memory_bytes=int(random.choice([1, 20_000, 60_000])))
        if step % 30 == 0:
            yard.checkpoint()
        if step % 50 == 49:
            daemon.restart()
            assert with_slots(tiered) == with_slots(plain)
    assert tiered.describe().state["disk_bytes"] > 0


def test_strings_count_toward_a_cap_as_in_memory(own):
    daemon, yard, box = own
    layout = {"key_dtype": "string", "value_dtype": "string", "max_bytes": 1 << 30}
    tables = box.table("plain", **layout), box.table("tiered", **layout, memory_bytes=3000)
    random = np.random.default_rng(1)
    for step in range(60):
        keys = ["k" * (n % 40) + str(n) for n in random.integers(0, 300, 50)]
        values = ["v" * n for n in random.integers(0, 60, 50)]
        for table in tables:
            table.insert(keys, values) if step % 3 else table.remove(keys)
        if step % 20 == 10:
            yard.checkpoint()
        if step % 20 == 15:
            daemon.restart()
        assert len({table.describe().state["capped_bytes"] for table in tables}) == 1
    assert contents(tables[1]) == contents(tables[0])


def test_concurrent_trainers_lose_no_step_to_loads_and_spills(box):
    table = counting_table(box, memory_bytes=20_000)

    def train(seed):
        random, counts = np.random.default_rng(seed), np.zeros(3000)
        for _ in range(100):
            keys = random.integers(0, 3000, 100)
            table.prefetch(keys[::2])
            table.apply_gradients(keys, np.full(100, -1.0))
            np.add.at(counts, keys, 1)
            assert (table.find(keys) >= counts[keys]).all()
        return counts

    with concurrent.futures.ThreadPoolExecutor() as pool:
        counts = sum(pool.map(train, range(4)))
    assert table.find(range(3000)).tolist() == counts.tolist()


def test_an_export_has_every_lasting_row_once_while_rows_move(box):
    table, done = box.table("t", **ROWS, memory_bytes=1 << 20), threading.Event()
    fill(table, 40_000)

    def churn():
        random = np.random.default_rng(1)
        while not done.is_set():
            keys = random.integers(0, 60_000, 2000)
            table.insert(keys, rows_of(keys))
            table.remove(keys[keys >= 50_000])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        exports = [table.export() for _ in range(3)]
        done.set()
        churning.result()
    for keys, values in exports:
        assert sorted(keys[keys < 40_000]) == list(range(40_000))
        assert np.array_equal(values, rows_of(keys))


def test_alter_moves_a_live_table_to_disk_and_lets_an_export_finish(box):
    table = box.table("t", **ROWS)
    fill(table, 100_000)
    before, pages = table.describe().bytes, table.export_pages()
    seen = [next(pages)[0]]
    table.alter(memory_bytes=1 << 20)
    table.remove([99_999])
    assert not table.contains(range(-500, 0)).any()
    seen += [keys for keys, _ in pages]
    assert sorted(np.concatenate(seen)) == list(range(99_999))
    wait_until(lambda: table.describe().bytes < before / 3)
    assert np.array_equal(table.find(range(0, 99_999, 7)), rows_of(range(0, 99_999, 7)))
    with pytest.raises(tensoryard.InvalidArgumentError, match="stays tiered"):
        table.alter(memory_bytes=0)


def test_scans_leave_the_hot_rows_in_memory(box, tmp_path):
    table = box.table("t", **ROWS, memory_bytes=1 << 20)
    fill(table, 60_000)
    for _ in range(4):
        table.find(range(1000))
    before = disk_reads(table)
    table.export()
    table.top_k(rows_of([1]), 3)
    box.backup(tmp_path / "backup")
    table.find(range(1000))
    assert disk_reads(table) == before


def test_prefetch_brings_rows_into_memory(own):
    daemon, yard, box = own
    table = box.table("t", **ROWS, memory_bytes=1 << 20)
    fill(table, 5000)
    yard.checkpoint()
    daemon.restart()
    table.prefetch(range(1000))
    wait_until(lambda: disk_reads(table) == 1000)
    box.table("plain", **ROWS).prefetch([1])
    with pytest.raises(tensoryard.InvalidArgumentError, match="keys"):
        table.prefetch(["word"])


def test_a_table_larger_than_the_memory_limit_keeps_within_it():
    with Daemon("--memory-limit=48MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        table = yard.container("box").table("t", **ROWS, memory_bytes=1 << 30)
        fill(table, 1_000_000)
        daemon.restart()
        keys = np.arange(0, 1_000_000, 997)
        assert len(table) == 1_000_000
        assert np.array_equal(table.find(keys), rows_of(keys))
        assert table.describe().bytes < 48 << 20


def test_a_checkpoint_writes_only_changes_and_a_restart_reads_no_row(own):
    daemon, yard, box = own
    table = box.table("t", **ROWS, memory_bytes=64 << 20)
    fill(table, 100_000)
    yard.checkpoint()
    before = tier_bytes(daemon)
    table.insert([5], rows_of([6]))
    yard.checkpoint()
    assert before < tier_bytes(daemon) < before + 20_000
    assert 100_000 * 72 < before < 2 * 100_000 * 72
    daemon.restart()
    assert (len(table), disk_reads(table)) == (100_000, 0)
    assert table.describe().bytes < 1 << 20
    assert np.array_equal(table.find([5, 7]), rows_of([6, 7]))


def test_disk_space_comes_back(own):
    daemon, yard, box = own
    table = box.table("t", **ROWS, memory_bytes=1 << 20)
    for _ in range(4):
        fill(table, 50_000)
    yard.checkpoint()

    def shrinks_below(size):
        with contextlib.suppress(FileNotFoundError):  # RocksDB is replacing a file.
            return tier_bytes(daemon) < size

    wait_until(lambda: shrinks_below(2 * 50_000 * 72))
    table.remove(range(10_000, 50_000))
    wait_until(lambda: shrinks_below(2 * 10_000 * 72))
    yard.raw_ops.LookupTableImportV2(table_handle=table, keys=np.int64([1]), values=rows_of([1]))
    wait_until(lambda: shrinks_below(20_000))
    table.delete()
    wait_until(lambda: not any((daemon.data_dir / "tier").iterdir()))


def test_a_memory_container_leaves_nothing_on_disk_after_a_restart(own):
    daemon, _, box = own
    box.set_durability("memory")
    fill(box.table("t", **ROWS, memory_bytes=1 << 16), 30_000)
    assert tier_bytes(daemon) > 0
    daemon.restart()
    assert box.resources() == []
    wait_until(lambda: not any((daemon.data_dir / "tier").iterdir()))


def test_raising_the_durability_keeps_the_rows_on_disk(own):
    daemon, _, box = own
    box.set_durability("memory")
    table = box.table("t", **ROWS, memory_bytes=1 << 16)
    fill(table, 30_000)
    box.set_durability("journal")
    table.remove([3])
    expected = contents(table)
    daemon.restart()
    assert contents(table) == expected


def test_cold_rows_expire_and_keep_their_age_through_a_restart(own):
    daemon, yard, box = own
    table = box.table("t", **ROWS, memory_bytes=1 << 16, time_to_live=600)
    fill(table, 5000)
    time.sleep(1)
    table.find(range(100))
    yard.checkpoint()
    daemon.restart()
    ages = yard.raw_ops.TableUsage(table_handle=table, keys=np.arange(5000))[:, 0]
    assert ages[100:].min() > ages[:100].max() + 0.9e9
    table.alter(time_to_live=0.5)
    wait_until(lambda: len(table) == 0)


def damage(file):
    with file.open("r+b") as opened:
        opened.seek(file.stat().st_size // 3)
        opened.write(b"damage")


def stopped_with_rows_on_disk(own):
    daemon, yard, box = own
    table = box.table("t", **ROWS, memory_bytes=64 << 20)
    fill(table, 20_000)
    yard.checkpoint()
    daemon.stop(signal.SIGTERM)
    (folder,) = (daemon.data_dir / "tier").iterdir()
    return daemon, table, folder


def test_a_damaged_block_is_data_loss_and_never_a_default(own):
    daemon, table, folder = stopped_with_rows_on_disk(own)
    damage(max(folder.glob("*.sst"), key=lambda file: file.stat().st_size))
    daemon.start()
    lost = []
    for keys in np.arange(20_000).reshape(-1, 100):
        try:
            assert np.array_equal(table.find(keys), rows_of(keys))
        except tensoryard.DataLossError as error:
            lost.append((keys, str(error)))
    assert 0 < len(lost) < 100
    keys, message = lost[0]
    assert "box/t" in message
    assert "damaged" in message
    for call in (table.contains, table.remove, lambda _: table.export()):
        with pytest.raises(tensoryard.DataLossError):
            call(keys)
    assert len(table) == 20_000


@pytest.mark.parametrize("loss", ["folder", "file", "manifest"])
def test_a_daemon_does_not_start_without_rows_that_it_had(own, loss):
    daemon, _, folder = stopped_with_rows_on_disk(own)
    if loss == "folder":
        shutil.rmtree(folder)
    elif loss == "file":
        next(folder.glob("*.sst")).unlink()
    else:
        manifest = max(folder.glob("MANIFEST-*"))
        manifest.write_bytes(manifest.read_bytes()[:-20])
    with pytest.raises(RuntimeError, match="exited"):
        daemon.start()


@pytest.mark.parametrize("megabytes_in_memory", [0, 36], ids=["beside the old rows", "in place"])
def test_a_rollback_and_a_restore_need_no_memory_for_cold_rows(tmp_path, megabytes_in_memory):
    with (
        open(tmp_path / "log", "w") as log,
        Daemon("--memory-limit=64MiB", "--log-level=info", stderr=log) as daemon,
    ):
        box, keys = tensoryard.connect(daemon.address).container("box"), np.arange(500)
        wide = ROWS | {"value_shape": 512}
        tiered, plain = box.table("t", **wide, memory_bytes=2 << 20), box.table("p", **wide)
        for table, megabytes in (
            (tiered, 4 if megabytes_in_memory else 80),
            (plain, megabytes_in_memory),
        ):
            for part in range(megabytes):
                table.insert(keys + 500 * part, np.full((500, 512), part, np.float32))
        size = len(tiered)
        box.snapshot("s")
        box.backup(tmp_path / "b")
        for bring_back in (lambda: box.rollback("s"), lambda: box.restore(tmp_path / "b")):
            tiered.remove(keys + 500)
            bring_back()
            assert (len(tiered), tiered.find(keys + 500).min()) == (size, 1)
        daemon.restart()
        assert (len(tiered), tiered.find(keys + 1000).min()) == (size, 2)
    assert ("in place" in (tmp_path / "log").read_text()) == bool(megabytes_in_memory)
