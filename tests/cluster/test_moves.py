"""Slots move while the cluster serves."""

import concurrent.futures
import functools
import json
import signal
import time

import numpy as np
import pytest

import tensoryard
from tensoryard._protocol import _hash_slots
from tests.cluster.flags import QUICK
from tests.cluster.workload import Workload
from tests.support import sample_state
from tests.support.daemons import freeze
from tests.support.direct_client import connect_to_one
from tests.support.polling import wait_until
from tests.support.resource_contents import everything
from tools.cluster import Cluster

ROWS = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": 16, "sharded": True}
STEADY = *QUICK, "--etcd-lease=30"


def filled(box, count):
    table = box.table("rows", **ROWS)
    table.replace(np.arange(count), np.random.default_rng(1).random((count, 16), np.float32))
    return table


def sizes(table):
    state = table.describe().state
    return dict(zip(state["shards"], state["shard_sizes"], strict=True))


def slot_counts(yard):
    return [shard.slot_count for shard in yard.cluster_info().shards]


@pytest.mark.slow
def test_a_third_shard_takes_a_third_of_the_rows_under_load():
    with Cluster("aabb", *STEADY) as cluster, concurrent.futures.ThreadPoolExecutor() as pool:
        yard = tensoryard.connect(cluster.address)
        box = yard.container("box")
        table = filled(box, 120_000)
        sample_state.create_all(yard, box)
        sample_state.change_all(yard, box)
        box.set_durability("sync")
        before, digest, expected = (
            sizes(table),
            cluster.run("digest", "box").stdout,
            everything(box),
        )
        assert slot_counts(yard) == [512, 512]
        cluster.add("c")
        cluster.add("c")
        cluster.wait_until_whole()
        assert slot_counts(yard) == [512, 512, 0]

        workload = Workload(cluster.address, [daemon.address for daemon in cluster.daemons], seed=1)
        rebalance = pool.submit(cluster.run, "--json", "cluster", "rebalance")
        while not rebalance.done():
            keys = np.concatenate([keys for keys, _ in table.export_pages()])
            assert len(table) == len(keys) == len(np.unique(keys)) == 120_000
        workload.finish()

        assert "of 341 slots" in rebalance.result().stderr
        assert json.loads(rebalance.result().stdout)["slots_to_move"] == 0
        assert slot_counts(yard) == [342, 341, 341]
        after = sizes(table)
        assert after["c"] == pytest.approx(40_000, rel=0.03)
        assert all(after[shard] < before[shard] for shard in "ab")
        assert cluster.run("digest", "box").stdout == digest
        # What has arrived is with the standby too.
        cluster.primary("c").stop(signal.SIGTERM)
        assert everything(box) == expected
        assert box.info().durability == "sync"


def test_a_drained_shard_hands_over_its_waiters_and_can_go():
    with Cluster("ab", *STEADY) as cluster, concurrent.futures.ThreadPoolExecutor(8) as pool:
        yard = tensoryard.connect(cluster.address)
        box = yard.container("box")
        table, feed = filled(box, 1000), box.changes()
        maps = [box.staging_map(f"m{i}", ["int32"]) for i in range(8)]
        assert {each.describe().state["shard"] for each in maps} == {"a", "b"}
        takes = [pool.submit(each.take, 1) for each in maps]
        wait_until(lambda: all(each.describe().state["waiting"] for each in maps))

        assert (
            "no shard would be left"
            in cluster.run("cluster", "drain", "a", "b", check=False).stderr
        )
        assert "there are a, b" in cluster.run("cluster", "drain", "z", check=False).stderr
        assert "0 (drained)" in cluster.run("cluster", "drain", "b").stdout
        assert slot_counts(yard) == [1024, 0]
        cluster.run("cluster", "rebalance")
        assert slot_counts(yard) == [1024, 0]
        with pytest.raises(tensoryard.OutOfRangeError, match="too old"):
            feed.poll()

        cluster.primary("b").stop(signal.SIGTERM)
        wait_until(lambda: slot_counts(yard) == [1024])
        for staged, take in zip(maps, takes, strict=True):
            staged.put(1, [2])
            assert list(take.result().values()) == [2]
        assert sizes(table) == {"a": 1000}


def test_moves_go_on_after_their_daemons_and_their_caller_have_died():
    with Cluster("a", *QUICK) as cluster:
        yard = tensoryard.connect(cluster.address)
        table = filled(yard.container("box"), 200_000)
        digest = cluster.run("digest", "box").stdout
        cluster.add("b")
        cluster.wait_until_whole()
        cluster.run("cluster", "rebalance", "--no-wait")
        for daemon in cluster.daemons * 2:
            wait_until(lambda: "moving" in yard.cluster_info().activity)
            daemon.restart()
        wait_until(lambda: (info := yard.cluster_info()).activity == info.problem == "")
        assert slot_counts(yard) == [512, 512]
        assert sum(sizes(table).values()) == 200_000
        assert cluster.run("digest", "box").stdout == digest


def test_a_move_waits_for_an_import_and_a_backup_restores_into_more_shards(tmp_path):
    with Cluster("ab", *STEADY) as cluster:
        yard = tensoryard.connect(cluster.address)
        box = yard.container("box")
        table = filled(box, 10)
        cluster.add("c")
        cluster.wait_until_whole()

        def pages():
            yield np.arange(500), np.ones((500, 16), np.float32)
            assert (
                "waiting for an import" in cluster.run("cluster", "rebalance", "--no-wait").stdout
            )
            yield np.arange(500, 1000), np.ones((500, 16), np.float32)

        box.backup(tmp_path / "two")
        expected = everything(box)
        table.replace_pages(pages())
        cluster.run("cluster", "rebalance")
        assert len(table) == 1000
        box.restore(tmp_path / "two")
        assert everything(box) == expected
        assert list(sizes(table)) == ["a", "b", "c"]


def test_a_table_that_has_lost_a_part_can_be_restored_or_created_again(tmp_path):
    with Cluster("ab", *STEADY, "--durability=memory") as cluster:
        box = tensoryard.connect(cluster.address).container("box")
        for shard in "ab":
            table = filled(box, 1000)
            kept = 1000 - sizes(table)[shard]
            box.backup(tmp_path / "file")
            cluster.primary(shard).restart()
            with pytest.raises(tensoryard.Error, match=r"lost its part|does not exist"):
                box.backup(tmp_path / "file")
            box.restore(tmp_path / "file")
            table = box.table("rows")
            assert table.contains(np.arange(1000)).all()

            cluster.primary(shard).restart()
            with pytest.raises(tensoryard.NotFoundError):
                table.find(np.arange(100))
            assert len(box.table("rows", **ROWS)) == len(table) == kept


def test_the_shards_that_are_there_at_the_first_resource_share_the_slots():
    with Cluster("a", *STEADY) as cluster:
        yard = tensoryard.connect(cluster.address)
        with pytest.raises(tensoryard.NotFoundError):
            yard.container("box").table("absent")
        assert not yard.raw_ops.VarIsInitializedOp(resource=tensoryard.Handle("box", "absent"))
        assert (yard.containers(), yard.container("box").reset()) == ([], 0)
        for shard in "bc":
            cluster.add(shard)
        cluster.wait_until_whole()
        yard.container("box").variable("first", 1)
        wait_until(lambda: slot_counts(yard) == [342, 341, 341])


def test_a_change_of_all_shards_does_not_come_after_its_caller_has_given_up():
    with Cluster("ab", *STEADY) as cluster:
        box = tensoryard.connect(cluster.address).container("box")
        table = filled(box, 100)
        # The shard of the table's name leads, and has to wait for the other.
        leader, other = cluster.daemons[:: 1 if _hash_slots.of_name("box", "rows") < 512 else -1]
        pinned = connect_to_one(leader.address).container("box")
        freeze(other.process)
        for change in (pinned.reset, functools.partial(pinned.delete, "rows", kind="table")):
            with pytest.raises((tensoryard.DeadlineExceededError, tensoryard.UnavailableError)):
                change(timeout=0.3)
        other.process.send_signal(signal.SIGCONT)
        time.sleep(1)
        assert len(table) == 100
