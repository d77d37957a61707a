"""The memory limit and quotas, and what the process really takes."""

import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensoryard
from tensoryard import data
from tests.support.polling import wait_until
from tools.daemon import Daemon

MIB = 1 << 20
Exhausted = tensoryard.ResourceExhaustedError
ROWS = {"key_dtype": "int64", "value_dtype": "int64", "value_shape": [128]}


def fill(box, kind):
    """Until not even a little fits. Gives the last refusal."""

    def store(i, size):
        values = np.ones(size, np.int64)
        if kind == "variable":
            box.variable(f"v{i}", values)
        elif kind == "map":
            box.staging_map("filler", {"x": "int64"}).put(i, {"x": values})
        elif kind == "dataset":
            box.dataset(f"d{i}", data.from_tensors(values))
        else:
            keys = np.arange(size // 128 + 1) + (i << 20)
            box.table("filler", **ROWS).insert(keys, np.ones((len(keys), 128), np.int64))

    count = itertools.count()
    for size in (1 << 16, 1 << 10, 1):
        with pytest.raises(Exhausted) as caught:
            list(map(store, itertools.islice(count, 100_000), itertools.repeat(size)))
    return str(caught.value)


@pytest.mark.parametrize("flags", [["--memory-limit=32MiB"], ["--quota=box=32MiB"]])
def test_at_a_limit_reads_and_deletes_go_on(flags, tmp_path):
    with Daemon(*flags, "--max-message-size=2MiB") as daemon:
        yard = tensoryard.connect(daemon.address)
        box, keys = yard.container("box"), np.arange(1000)
        table = box.table("t", **ROWS)
        table.insert(keys, np.ones((1000, 128), np.int64))
        variable = box.variable("v", np.arange(MIB // 2))
        staged = box.staging_map("m", {"x": "int64"})
        for key in range(2):
            staged.put(key, {"x": np.arange(MIB // 8)})
        stream = box.quantile_stream("q", 1)
        stream.add(np.arange(1000.0))
        dataset = box.dataset("d", data.range(MIB).batch(4096))

        assert flags[0].partition("=")[0] in fill(box, "map")
        assert table.find(keys).all()
        assert len(table.export()[0]) == 1000
        assert variable.read()[-1] == MIB // 2 - 1
        assert stream.quantiles(1.0) == 999
        assert sum(map(len, dataset)) == sum(map(len, dataset.read("job"))) == MIB
        box.backup(tmp_path / "backup")
        with pytest.raises(Exhausted, match="box/t"):
            table.insert(keys + 1000, np.ones((1000, 128), np.int64))

        table.remove(keys[:500])
        staged.take().ack()
        assert len(staged.pop()["x"]) == MIB // 8
        box.delete("filler")
        table.insert(keys + 1000, np.ones((1000, 128), np.int64))


@pytest.mark.parametrize("kind", ["table", "variable", "map", "dataset"])
def test_a_quota_holds_every_kind_and_spares_other_teams(kind, tmp_path):
    with Daemon("--quota=team*=8MiB", "--quota=team/big=64MiB") as daemon:
        yard = tensoryard.connect(daemon.address)
        assert 'quota of 8.0 MiB for "team*"' in fill(yard.container("team/a"), kind)
        assert 4 * MIB < yard.container("team/a").info().bytes <= 8 * MIB
        yard.container("team/a").backup(tmp_path / "backup")
        for _ in range(2):
            with pytest.raises(Exhausted, match="quota"):
                yard.container("team/b").variable("v", np.ones(MIB // 2))
            with pytest.raises(Exhausted, match="quota"):
                yard.container("team/b").restore(tmp_path / "backup")
            daemon.restart()
        yard.container("team/big").variable("v", np.ones(2 * MIB))
        yard.container("other").restore(tmp_path / "backup")
        yard.container("team/a").reset()
        yard.container("team/b").variable("v", np.ones(MIB // 2))


def test_a_value_that_moves_between_containers_is_charged_where_it_lands():
    with Daemon("--quota=small=1MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        source = yard.container("large").variable("v", np.ones(MIB))
        batch = yard.batch()
        value = batch.raw_ops.ReadVariableOp(resource=source.handle, dtype="float64")
        batch.raw_ops.AssignVariableOp(
            resource=tensoryard.Handle("small", "v", "variable"), value=value
        )
        with pytest.raises(Exhausted, match="quota"):
            batch.run()


@pytest.mark.slow
@pytest.mark.parametrize("durability", ["memory", "journal"])
def test_under_256_mib_the_process_stays_below_512(durability):
    with Daemon("--memory-limit=256MiB", f"--durability={durability}") as daemon:
        yard = tensoryard.connect(daemon.address)
        assert yard.server_info().max_message_bytes == 16 * MIB
        count = 16_000  # All but fills a message.
        rows = np.ones((count, 128), np.int64)

        refusals = set()

        def work(worker):
            done = 0
            with tensoryard.connect(daemon.address, connect_timeout=60) as own:
                for turn in range(4):
                    try:
                        table = own.container().table("t", **ROWS)
                        keys = np.arange(count) + count * (worker * 4 + turn)
                        table.insert(keys, rows) if turn % 2 == 0 else table.find(keys)
                        done += 1
                    except Exhausted as error:
                        refusals.add("--memory-limit" in str(error) or str(error))
            return done

        with ThreadPoolExecutor(40) as pool:
            assert sum(pool.map(work, range(40))) > 10
        table = yard.container().table("t")
        assert len(table) % count == 0
        fill(yard.container(), "table")
        with ThreadPoolExecutor(40) as pool:
            assert sum(pool.map(work, range(40))) > 0
        print(f"peak: {daemon.peak_resident_bytes() >> 20} MiB")
        assert refusals == {True}
        assert 250 * MIB < daemon.peak_resident_bytes() < 512 * MIB


def test_a_hundred_loads_and_drops_leave_memory_flat():
    with Daemon("--memory-limit=256MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        box, random, residents = yard.container(), np.random.default_rng(6), []
        words = np.array([random.bytes(size) for size in random.integers(8, 400, 5000)], object)
        for _ in range(100):
            count = random.integers(2000, 10_000)
            box.table("rows", **ROWS).insert(np.arange(count), np.ones((count, 128), np.int64))
            box.table("text", key_dtype="string", value_dtype="string").insert(words, words)
            box.variable("v", np.ones(count * 50))
            box.reset()
            residents.append(daemon.resident_bytes())
        print([each >> 20 for each in residents[::10]])
        assert statistics.median(residents[-30:]) < statistics.median(residents[10:40]) + 16 * MIB


def test_freed_memory_goes_back_to_the_system():
    with Daemon("--memory-limit=256MiB", "--durability=memory") as daemon:
        box = tensoryard.connect(daemon.address).container()
        staged = box.staging_map("m", {"x": "uint8"})
        time.sleep(0.3)
        before = daemon.resident_bytes()
        for key in range(3000):
            staged.put(key, {"x": np.ones(50_000, np.uint8)})
            if key % 100 == 0:
                box.variable(f"stays {key}", np.ones(100))  # So that the heap cannot just shrink.
        assert daemon.resident_bytes() > before + 130 * MIB
        staged.clear()
        wait_until(lambda: daemon.resident_bytes() < before + 40 * MIB)


def test_what_a_waiting_request_carries_counts_toward_its_quota():
    with Daemon("--quota=a=1MiB", "--memory-limit=64MiB") as daemon, ThreadPoolExecutor(8) as pool:
        yard = tensoryard.connect(daemon.address)
        staged = yard.container("a").staging_map("m", {"x": "int64"})

        def wait(_):
            batch = yard.batch(timeout=2)
            batch.raw_ops.StagingMapPeek(map=staged.handle)
            batch.raw_ops.Neg(x=np.ones(3 * MIB, np.int8))
            with pytest.raises((Exhausted, tensoryard.DeadlineExceededError)) as caught:
                batch.run()
            return "quota" in str(caught.value)

        assert sum(pool.map(wait, range(8))) >= 5


def test_a_container_far_over_a_lowered_quota_can_be_read_and_emptied():
    with Daemon("--max-message-size=1MiB") as daemon:
        box = tensoryard.connect(daemon.address).container("box")
        staged = box.staging_map("m", {"x": "int64"})
        for key in range(40):
            staged.put(key, {"x": np.arange(1 << 16)})
        table = box.table("t", **ROWS)
        daemon.restart("--quota=box=1MiB")
        with pytest.raises(Exhausted, match="quota"):
            table.insert([1], np.ones((1, 128), np.int64))
        assert not table.find(np.arange(500)).any()
        assert sorted(staged.pop().key for _ in range(40)) == list(range(40))


def test_a_pipeline_that_caches_too_much_leaves_room_for_reads():
    with Daemon("--memory-limit=32MiB", "--max-message-size=2MiB") as daemon:
        box = tensoryard.connect(daemon.address).container("box")
        table = box.table("t", **ROWS)
        for _ in iter_until_exhausted(box.dataset("d", data.range(1 << 40).batch(4096).cache())):
            assert not table.find(np.arange(1500)).any()


def iter_until_exhausted(elements):
    with pytest.raises(Exhausted, match="memory limit"):
        yield from elements


@pytest.mark.parametrize("flag", ["--memory-limit=32MiB", "--quota=box=20MiB"])
def test_removing_rows_makes_room_in_a_full_table(flag):
    with Daemon(flag, "--max-message-size=2MiB") as daemon:
        box = tensoryard.connect(daemon.address).container("box")
        fill(box, "table")
        table = box.table("filler")
        keys, rows = table.export()
        table.insert(keys[:1000], rows[:1000] * 2)

        table.remove(keys[::2])
        # Once compaction has given the holes back, a request needs room beside its new rows.
        for start in range(0, len(keys) // 2 - 1000, 100):
            table.insert(-1 - keys[start : start + 100], rows[:100])
        with pytest.raises(Exhausted):
            table.insert(keys[::2][:1900], rows[:1900])

        full = daemon.resident_bytes()
        table.remove(np.random.default_rng(1).permutation([*keys, *(-1 - keys)]))
        assert table.describe().bytes < MIB
        wait_until(lambda: daemon.resident_bytes() < full - 12 * MIB)
        box.variable("v", np.zeros(MIB, np.uint8))
        table.insert(keys[:1000], rows[:1000] * 3)
        assert (table.find(keys[:1000]) == 3).all()


def test_a_request_that_fits_its_quota_is_not_counted_twice():
    with Daemon("--quota=box=20MiB") as daemon:
        table = tensoryard.connect(daemon.address).container("box").table("t", **ROWS)
        table.insert(np.arange(12_000), np.ones((12_000, 128), np.int64))
        with pytest.raises(Exhausted, match="quota"):
            table.insert(-np.arange(12_000), np.ones((12_000, 128), np.int64))
        assert len(table) == 12_000
