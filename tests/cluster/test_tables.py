"""A table's settings, name, cap and usage hold for the whole of it, through failovers and moves."""

import concurrent.futures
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
        hot = [int(table.contains(range(2000)).sum()) for table in tables]
        time.sleep(3)
        cluster.primary("a").stop()
        wait_until(lambda: cluster.with_role("a", "primary"))
        assert hot_rows_lost(box.table("aa")) == 2000 - hot[0] < 100
        cluster.run("cluster", "drain", "b")
        assert hot_rows_lost(box.table("bb")) == 2000 - hot[1] < 100
        assert len(tables[1]) == 4000
