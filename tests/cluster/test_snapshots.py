"""Snapshots and backups of a cluster: one instant across shards, through failovers and moves."""

import concurrent.futures
import shutil
import subprocess
import threading

import numpy as np
import pytest

import tensoryard
from tests.cluster.flags import QUICK
from tests.support.direct_client import connect_to_one
from tests.support.polling import wait_until
from tools.cluster import Cluster
from tools.daemon import BIN

ROWS = {"key_dtype": "int64", "value_dtype": "int64", "value_shape": [64], "sharded": True}


def fill(table, mebibytes, value):
    for start in range(0, mebibytes << 11, 512):
        table.insert(np.arange(start, start + 512), np.full((512, 64), value))


def holds_files(daemon):
    return any((daemon.data_dir / "snapshots").glob("*-*"))


@pytest.mark.parametrize("way", ["snapshot", "backup"])
def test_all_shards_are_saved_at_one_instant(shared_cluster, tmp_path, way):
    box = tensoryard.connect(shared_cluster.address).container(f"instant-{way}")
    fill(box.table("ballast", **ROWS), 4, 0)
    chain = [box.variable(f"v{i}", np.int64(0)) for i in range(12)]
    assert len({variable.describe().state["shard"] for variable in chain}) == 3
    stop = threading.Event()

    def count_along_the_chain():
        while not stop.is_set():
            for variable in chain:
                variable.assign_add(1)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writer = pool.submit(count_along_the_chain)
        try:
            for name in "abcde":
                box.snapshot(name) if way == "snapshot" else box.backup(tmp_path / name)
        finally:
            stop.set()
        writer.result()
    firsts = set()
    for name in "abcde":
        box.rollback(name) if way == "snapshot" else box.restore(tmp_path / name)
        counts = [int(variable.read()) for variable in chain]
        assert counts == sorted(counts, reverse=True)
        assert counts[0] - counts[-1] <= 1
        firsts.add(counts[0])
    assert len(firsts) > 1
    assert len(box.table("ballast")) == 4 << 11
    box.reset()


def test_a_snapshot_outlives_the_daemons_that_took_it():
    with Cluster("aab", *QUICK) as cluster:
        box = tensoryard.connect(cluster.address).container("box")
        table = box.table("t", **ROWS)
        fill(table, 2, 1)
        info = box.snapshot("s")
        fill(table, 3, 2)
        first = cluster.primary("a")
        first.stop()
        shutil.rmtree(first.data_dir)
        drained, added = cluster.primary("b"), cluster.add("c")
        cluster.wait_until_whole()
        cluster.run("cluster", "rebalance")
        cluster.run("cluster", "drain", "b")
        drained.stop()
        assert box.snapshots() == [info]
        box.rollback("s")
        assert (len(table), set(table.export()[1].ravel())) == (2 << 11, {1})
        box.delete_snapshot("s")
        wait_until(lambda: not any(map(holds_files, [added, cluster.primary("a")])))


def test_rollbacks_in_place_and_moves_do_not_wait_for_each_other():
    with Cluster("ab", *QUICK, "--etcd-lease=30", "--quota=box=12MiB") as cluster:
        box = tensoryard.connect(cluster.address).container("box")
        table = box.table("t", **ROWS)
        fill(table, 12, 1)
        box.snapshot("s")
        cluster.add("c")
        cluster.wait_until_whole()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            rebalance = pool.submit(cluster.run, "cluster", "rebalance")
            while not concurrent.futures.wait([rebalance], timeout=0.4).done:
                box.rollback("s", timeout=30)
            rebalance.result()
        assert (len(table), set(table.export()[1].ravel())) == (12 << 11, {1})


@pytest.mark.slow
@pytest.mark.parametrize("kills_coordinator", [False, True])
def test_a_container_that_fills_the_memory_goes_back_or_stays(kills_coordinator):
    with Cluster("aab", *QUICK, "--memory-limit=64MiB") as cluster:
        box = tensoryard.connect(cluster.address).container("box")
        table, marker = box.table("t", **ROWS), box.variable("marker", 1)
        fill(table, 64, 1)
        box.snapshot("s")
        table.insert(np.arange(100), np.full((100, 64), 2))
        marker.assign(2)
        (coordinator,) = cluster.with_role("a", "in_sync")
        if not kills_coordinator:
            # A read that waits for the container must not keep the old table in memory.
            with concurrent.futures.ThreadPoolExecutor(1) as pool:
                rollback = pool.submit(cluster.run, "rollback", "box", "s", through=[coordinator])
                while not rollback.done():
                    assert len(table) == 64 << 11
                rollback.result()
            assert marker.read() == 1
        else:
            watched = connect_to_one(cluster.primary("b").address)
            command = BIN / "tensoryard", "--address", coordinator.address, "rollback", "box", "s"
            with subprocess.Popen(command) as client:
                while watched.server_info().memory_used_bytes > 24 << 20 and client.poll() is None:
                    pass
                coordinator.stop()
                client.kill()
        assert (table.find(np.arange(100)) == marker.read()).all()
        assert len(table) == 64 << 11
        marker.assign(3)
