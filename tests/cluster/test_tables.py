"""A table's settings, name, cap and usage hold for the whole of it, through failovers and moves."""

import concurrent.futures
import itertools
import shutil
import threading
import time

import numpy as np
import pytest

import tensoryard
from tensoryard._protocol import _hash_slots
from tests.cluster.flags import QUICK
from tests.support.polling import wait_until
from tests.support.resource_contents import with_slots
from tests.support.trainable_tables import (
    counting_table,
    fill_cold_and_hot,
    hot_rows_lost,
    make_table,
    train_until,
)
from tools.cluster import Cluster


@pytest.mark.parametrize("sharded", [False, True])
def test_a_trainer_loses_no_step_to_alter_and_rename(box, sharded):
    table, done = counting_table(box, sharded=sharded), threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = pool.submit(train_until, box.table("t"), done)
        for number in range(1, 4):
            table.alter(max_rows=1000 * number, time_to_live=600)
            table.rename(f"name {number}" if sharded else f"t/{number}")
        done.set()
    assert table.find(range(50)).tolist() == [steps.result()] * 50
    assert [(info.handle, info.spec["max_rows"]) for info in box.resources()] == [
        (table.handle, 3000)
    ]
    with pytest.raises(tensoryard.InvalidArgumentError, match="max_rows must be"):
        table.alter(max_rows=-1)


def test_a_whole_table_moves_to_the_shard_of_its_new_name(box):
    table, stale = make_table(box, width=64, max_rows=9000), box.table("t")
    table.apply_gradients(range(3000), np.ones((3000, 64), np.float32))
    table.alter(learning_rate=0.5)
    expected, spec, shards = with_slots(table), table.describe().spec, set()
    for name in "abcdef":
        table.rename(name)
        shards.add(table.describe().state["shard"])
    assert len(shards) > 1
    assert (with_slots(table), [info.spec for info in box.resources()]) == (expected, [spec])
    with pytest.raises(tensoryard.NotFoundError):
        stale.find(1)


@pytest.mark.parametrize("sharded", [False, True])
def test_a_name_that_is_taken_is_refused(box, sharded):
    table = counting_table(box, sharded=sharded)
    for name in "whole", "sharded":
        counting_table(box, name, sharded=name == "sharded")
        with pytest.raises(tensoryard.AlreadyExistsError, match=name):
            table.rename(name)
    table.insert([1], [1])


@pytest.mark.parametrize("sharded", [False, True])
def test_open_objects_keep_their_own_tables_through_a_rollback_of_renames(box, sharded):
    live = counting_table(box, "t/live", sharded=sharded)
    live.insert([1], [5])
    box.snapshot("before")
    new = counting_table(box, "t/new", sharded=sharded)
    live.rename("t/old")
    new.rename("t/live")
    box.rollback("before")
    box.delete_snapshot("before")
    assert (live.find(1), live.describe().handle.name) == (5, "t/live")
    with pytest.raises(tensoryard.NotFoundError):
        new.find(1)


def test_an_object_that_has_followed_a_rename_can_do_everything(box):
    table, stale = counting_table(box, sharded=True), box.table("t")
    for number, name in enumerate("abcd"):
        table.rename(name)
        stale.replace([1], [number], timeout=20)
        stale.alter(learning_rate=number)
        assert (table.find(1), stale.describe().handle) == (number, table.handle)
    stale.delete()
    assert box.resources() == []


@pytest.mark.parametrize("way", ["an earlier name", "a transaction"])
def test_no_write_is_lost_while_a_table_is_copied_to_its_new_name(box, way):
    table, stale = counting_table(box, "t/z"), box.table("t/z")
    first, staged = counting_table(box, "t/a"), box.staging_map("t/m", ["int8"])
    table.replace(np.arange(300_000), np.zeros(300_000, np.float32))
    if way == "an earlier name":
        table.rename("t/y")

    def step(number):
        if way == "an earlier name":
            return stale.apply_gradients([0], [-1])
        with box.transaction() as t:
            t.apply_gradients(first, [0], [-1])
            t.apply_gradients(stale, [0], [-1])
            t.put(staged, number, [1])

    def train():
        for number in itertools.count():
            try:
                step(number)
            except tensoryard.NotFoundError:
                return number

    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = pool.submit(train)
        wait_until(lambda: table.find(0) > 0)
        table.rename("other")
    assert table.find(0) == steps.result()


def test_a_cap_holds_for_the_whole_table(box):
    table = counting_table(box, max_rows=1000, sharded=True)
    for first in range(0, 3000, 100):
        table.lookup(range(first, first + 100))
    assert (len(table), table.describe().state["evicted"]) == (1000, 2000)
    table.alter(max_rows=300)
    assert len(table) == 300
    table.replace(range(300), [1] * 300)
    with pytest.raises(tensoryard.ResourceExhaustedError, match=r"max_rows is 300.*301 rows"):
        table.replace(range(301), [2] * 301)
    assert table.find(range(300)).sum() == 300


def test_the_pooled_parts_of_half_precision_rows_do_not_overflow(yard, box):
    table = box.table("t", key_dtype="int64", value_dtype="float16", sharded=True)
    by_hash_slot = np.argsort(_hash_slots.of_keys(np.arange(1000)[:, None]))
    keys = [*by_hash_slot[:2], *by_hash_slot[-2:], by_hash_slot[500]]
    table.insert(keys, [60000, 60000, -60000, -60000, 1])
    raw = yard.raw_ops.TableFindPooled(table_handle=table, keys=[keys], combiner="sum")
    for pooled in raw, table.find([keys], combiner="sum"):
        assert (pooled.dtype, pooled.tolist()) == (np.float16, [1])


def test_a_rename_that_meets_a_failover_loses_nothing():
    with Cluster("aabb", *QUICK) as cluster, tensoryard.connect(cluster.address) as yard:
        box, done = yard.container("box"), threading.Event()
        sharded, whole = counting_table(box, sharded=True), counting_table(box, "whole")
        whole.insert(range(1000), np.arange(1000, dtype=np.float32))

        def keep_renaming():
            for number in itertools.count(1):
                sharded.rename(f"sharded {number}")
                sharded.alter(max_rows=1000 + number)
                whole.rename(f"whole {number}")
                if done.is_set():
                    return number

        with concurrent.futures.ThreadPoolExecutor() as pool:
            steps, renames = (
                pool.submit(train_until, box.table("t"), done),
                pool.submit(keep_renaming),
            )
            try:
                for shard in "ab":
                    time.sleep(0.5)
                    cluster.primary(shard).restart()
                    cluster.wait_until_whole()
            finally:
                done.set()
        number = renames.result()
        assert [info.handle.name for info in box.resources()] == [
            f"sharded {number}",
            f"whole {number}",
        ]
        assert sharded.describe().spec["max_rows"] == 1000 + number
        assert sharded.find(range(50)).tolist() == [steps.result()] * 50
        assert whole.find(range(1000)).tolist() == [*range(1000)]


@pytest.mark.slow
def test_usage_settings_and_names_survive_a_failover_and_a_move():
    with Cluster("aab", *QUICK) as cluster, tensoryard.connect(cluster.address) as yard:
        box = yard.container("box")
        # The shards' clocks drift apart by seconds in a failover, so only counts tell the rows
        # apart once they share a shard.
        tables = [
            counting_table(box, name, sharded=True, max_rows=9, eviction=policy)
            for name, policy in (("a", "lru"), ("b", "lfu"))
        ]
        for table in tables:
            table.alter(max_rows=4000)
            table.rename(table.handle.name * 2)
            fill_cold_and_hot(table)
        time.sleep(3)
        cluster.primary("a").stop()
        wait_until(lambda: cluster.with_role("a", "primary"))
        # Eviction goes by samples, and so takes a few hot rows. Without their usage it takes 400.
        assert hot_rows_lost(box.table("aa")) < 100
        cluster.run("cluster", "drain", "b")
        assert hot_rows_lost(box.table("bb")) < 100
        assert len(tables[1]) == 4000


@pytest.mark.parametrize("metric", ["dot", "cosine", "l2"])
def test_top_k_of_a_sharded_table_is_that_of_a_whole_one(box, metric):
    random = np.random.default_rng(1)
    keys, rows = [f"k{i}" for i in range(400)], np.float32(random.integers(-2, 3, (400, 3)))
    layout = {"key_dtype": "string", "value_dtype": "float32", "value_shape": 3}
    tables = [
        box.table("whole", **layout),
        box.table("sharded", **layout, sharded=True),
        box.table("tiered", **layout, sharded=True, memory_bytes=2000),
    ]
    found = []
    for table in tables:
        table.insert(keys, rows)
        table.prefetch(keys)
        found.append(
            [each.tolist() for k in (30, 999) for each in table.top_k(rows[:7], k, metric)]
        )
    assert found[0] == found[1] == found[2]


@pytest.mark.slow
def test_a_tiered_table_goes_through_a_failover_a_new_standby_and_a_move(tmp_path):
    with Cluster("aab", *QUICK) as cluster, tensoryard.connect(cluster.address) as yard:
        box, done = yard.container("box"), threading.Event()
        table = counting_table(box, sharded=True)
        table.insert(range(50, 60_000), np.arange(50, 60_000, dtype=np.float32))
        table.alter(memory_bytes=100_000)
        pages = table.export_pages()
        exported = [next(pages)[0]]
        with concurrent.futures.ThreadPoolExecutor() as pool:
            steps = pool.submit(train_until, box.table("t"), done)
            try:
                old = cluster.primary("a")
                old.stop()
                wait_until(lambda: cluster.with_role("a", "primary"))
                shutil.rmtree(old.data_dir)
                old.start()
                cluster.wait_until_whole()
                cluster.run("cluster", "drain", "b")
                cluster.primary("a").restart()
                cluster.wait_until_whole()
            finally:
                done.set()
        exported = np.concatenate(exported + [keys for keys, _ in pages])
        assert sorted(exported[exported >= 50]) == list(range(50, 60_000))
        expected = [steps.result()] * 50 + list(range(50, 60_000))
        assert (len(table), table.find(range(60_000)).tolist()) == (60_000, expected)
        box.backup(tmp_path / "backup")
        table.remove(range(100))
        box.restore(tmp_path / "backup")
        assert table.find(range(60_000)).tolist() == expected
