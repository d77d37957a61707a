"""Failovers, the in-sync set, and life without etcd."""

import concurrent.futures
import re
import shutil
import signal
import time

import numpy as np
import pytest

import tensoryard
from tests.cluster.flags import QUICK
from tests.support import sample_state
from tests.support.daemons import fetch, freeze, run_server
from tests.support.direct_client import connect_to_one
from tests.support.polling import succeeds, wait_until
from tests.support.resource_contents import everything
from tools.cluster import Cluster, Etcd
from tools.daemon import Daemon


@pytest.fixture
def pair():
    with Cluster("aa", *QUICK) as cluster:
        yield cluster


def box_of(cluster, **options):
    return tensoryard.connect(cluster.address, **options).container("box")


def roles_of(cluster):
    return cluster.primary("a"), cluster.with_role("a", "in_sync")[0]


@pytest.mark.parametrize("durability", ["memory", "journal", "sync"])
def test_a_standby_has_everything_by_the_stream_by_a_copy_and_on_its_disk(pair, durability):
    yard = tensoryard.connect(pair.address)
    box = yard.container("box")
    box.set_durability(durability)
    sample_state.create_all(yard, box)
    sample_state.change_all(yard, box)
    expected = everything(box)
    for _ in range(2):  # The second standby has started with a copy.
        primary = pair.primary("a")
        primary.stop(signal.SIGTERM)
        assert everything(box) == expected
        assert box.info().durability == durability
        shutil.rmtree(primary.data_dir)
        primary.start()
        pair.wait_until_whole()

    primary, standby = roles_of(pair)
    box.variable("last", 1)
    expected = everything(box)
    standby.stop()
    primary.stop()
    (standby.data_dir / "MEMBER").unlink()
    with Daemon(data_dir=standby.data_dir) as alone:
        found = everything(tensoryard.connect(alone.address).container("box"))
    assert found == ({} if durability == "memory" else expected)


def test_a_copy_made_under_writes_is_exact():
    with Cluster("a", *QUICK) as cluster, concurrent.futures.ThreadPoolExecutor() as pool:
        box = box_of(cluster)
        table = box.table("t", key_dtype="int64", value_dtype="int64", value_shape=16)
        table.replace(np.arange(200_000), np.ones((200_000, 16), np.int64))
        staged, variable = (
            box.staging_map("m", ["int64"]),
            box.variable("v", np.zeros(10**6, np.int64)),
        )
        is_copied = False

        def write():
            random = np.random.default_rng(1)
            for step in range(10**9):
                keys = random.integers(250_000, size=50)
                table.remove(keys[:10])
                table.insert(keys[10:], np.full((40, 16), step))
                variable[int(keys[0])] = step
                staged.put(step, [step])
                if step % 3 == 0:
                    staged.pop()
                if is_copied:
                    return

        writer = pool.submit(write)
        cluster.add("a")
        cluster.wait_until_whole()
        time.sleep(3.2)  # The client has been told of one daemon, and must learn of the other.
        is_copied = True
        writer.result()
        expected = cluster.run("digest", "box").stdout, [each.key for each in staged.scan("ready")]
        cluster.primary("a").stop(signal.SIGTERM)
        assert (
            cluster.run("digest", "box").stdout,
            [each.key for each in staged.scan("ready")],
        ) == expected


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=lambda how: how.name)
def test_clients_carry_on_when_a_primary_dies(pair, how):
    box = box_of(pair)
    counter, staged = box.variable("counter", 0), box.staging_map("m", ["int32"])
    primary, standby = roles_of(pair)
    forwarded = connect_to_one(standby.address).container("box").variable("counter")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        taken = pool.submit(staged.take, 1)
        wait_until(lambda: staged.describe().state["waiting"] == 1)
        primary.process.send_signal(how)
        command = pool.submit(
            pair.run, "exec", "AssignAddVariableOp", "resource=box/counter", "value=100"
        )
        for added in [
            pool.submit(counter.assign_add, 1),
            pool.submit(forwarded.assign_add, 10),
            command,
        ]:
            added.result()
        staged.put(1, [5])
        assert list(taken.result().values()) == [5]
    assert counter.read() == 111
    assert pair.primary("a") is standby


def test_a_deposed_primary_serves_nothing_old_and_drops_what_was_never_acknowledged(pair):
    variable = box_of(pair).variable("v", 0)
    primary, standby = roles_of(pair)
    pinned = connect_to_one(primary.address).container("box").variable("v")
    # Without etcd it cannot do without the standby, so the write reaches only its journal.
    freeze(pair.etcd.process)
    standby.stop()
    with pytest.raises(tensoryard.DeadlineExceededError):
        pinned.assign(1, timeout=0.3)
    freeze(primary.process)
    pair.etcd.process.send_signal(signal.SIGCONT)
    standby.start()

    # It has restarted, so it waits for the daemon that is sure to have every write.
    wait_until(
        lambda: pair.roles().get("a") == {primary.address: "down", standby.address: "catching_up"}
    )
    with pytest.raises(tensoryard.DeadlineExceededError, match="has no primary"):
        connect_to_one(standby.address).raw_ops.ReadVariableOp(
            resource=variable, dtype="int32", timeout=0.5
        )
    pair.run("cluster", "promote", standby.address)
    assert variable.read() == 0
    variable.assign_add(2)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        read = pool.submit(pinned.read)
        time.sleep(0.1)
        primary.process.send_signal(signal.SIGCONT)
        assert read.result() == 2
    pair.wait_until_whole()
    standby.stop(signal.SIGTERM)
    assert pinned.read() == 2


def test_a_silent_standby_leaves_the_in_sync_set_and_comes_back(pair):
    variable = box_of(pair).variable("v", 0)
    primary, standby = roles_of(pair)
    freeze(standby.process)
    variable.assign(1)
    shard = connect_to_one(primary.address).cluster_info().shards[0]
    assert shard.daemons.get(standby.address) in ("catching_up", None)
    standby.process.send_signal(signal.SIGCONT)
    pair.wait_until_whole()
    assert "has every write" in pair.run("cluster", "promote", standby.address, check=False).stderr
    primary.stop()
    assert variable.read() == 1


def test_only_async_replication_acknowledges_without_the_standby():
    for mode in ("sync", "async"):
        with Cluster("aa", "--etcd-lease=60", f"--replication={mode}") as cluster:
            primary, standby = roles_of(cluster)
            variable = connect_to_one(primary.address).container("box").variable("v", 0)
            freeze(standby.process)
            assert succeeds(lambda variable=variable: variable.assign(1, timeout=1)) == (
                mode == "async"
            )


def test_a_shard_that_restarts_as_a_whole_has_every_write(pair):
    variable = box_of(pair).variable("v", 0)
    for step in range(1, 4):
        variable.assign_add(1)
        for daemon in pair.daemons:
            freeze(daemon.process)
        for daemon in pair.daemons[:: (-1) ** step]:
            daemon.restart()
        assert variable.read() == step
        pair.wait_until_whole()


def test_a_last_copy_that_has_lost_its_folder_is_not_taken_for_what_it_was(pair):
    variable = box_of(pair).variable("v", 7)
    primary, standby = roles_of(pair)
    standby.stop(signal.SIGTERM)
    variable.assign(8)
    primary.stop()
    shutil.rmtree(primary.data_dir)
    primary.start()
    standby.start()
    with pytest.raises(tensoryard.DeadlineExceededError, match="not serving"):
        variable.read(timeout=3)
    assert "cluster promote" in pair.run("cluster", "status", check=False).stderr
    assert "a has no primary" in pair.run("--timeout=1", "get", "box/v", check=False).stderr
    pair.run("cluster", "promote", standby.address)
    assert variable.read() == 7


def test_leases_and_expiries_start_afresh_at_a_new_primary(pair):
    box = box_of(pair)
    staged = box.staging_map("m", ["int32"])
    table = box.table("t", key_dtype="int64", value_dtype="int32", time_to_live=1)
    table.insert([1], [1])
    staged.put(1, [1])
    staged.take(lease=3)
    for _ in range(12):  # The standby sees none of these uses.
        table.find([1])
        time.sleep(0.1)
    pair.primary("a").stop(signal.SIGTERM)
    assert (len(table), staged.stats().leased) == (1, 1)
    assert staged.take(timeout=20).attempts == 2
    assert len(table) == 0


def test_while_etcd_is_away_calls_wait_and_nothing_is_lost(pair):
    variable = box_of(pair).variable("v", 0)
    primary, _ = roles_of(pair)
    pinned = connect_to_one(primary.address)
    pair.etcd.stop()
    wait_until(lambda: pinned.cluster_info().problem)
    with pytest.raises(tensoryard.DeadlineExceededError, match="no lease from etcd"):
        pinned.raw_ops.ReadVariableOp(resource=variable, dtype="int32", timeout=0.3)
    assert "has no lease" in pair.run("cluster", "status", check=False, through=[primary]).stderr
    with concurrent.futures.ThreadPoolExecutor() as pool:
        added = pool.submit(variable.assign_add, 1)
        pair.etcd.start()
        added.result()
    assert variable.read() == 1
    assert pair.primary("a") is primary


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["everything", "since a snapshot"])
def test_an_etcd_that_has_lost_keys_is_refused_until_it_gets_them_back(loss, tmp_path):
    with Cluster("aab", *QUICK) as cluster:
        table = box_of(cluster).table("t", key_dtype="int64", value_dtype="int64", sharded=True)
        table.insert(np.arange(1000), np.arange(1000))
        etcd = cluster.etcd
        etcd.stop()
        shutil.copytree(etcd.data_dir, tmp_path / "snapshot")
        etcd.start()
        cluster.add("c")
        cluster.wait_until_whole()
        cluster.run("cluster", "rebalance")
        time.sleep(0.5)
        etcd.stop()
        shutil.rmtree(etcd.data_dir)
        if loss != "everything":
            shutil.copytree(tmp_path / "snapshot", etcd.data_dir)
        etcd.start()
        cluster.daemons[0].restart()

        def number_at(daemon):
            problem = connect_to_one(daemon.address).cluster_info().problem
            return int(found[1]) if (found := re.search(r"has state (\d+)", problem)) else 0

        wait_until(lambda: all(map(number_at, cluster.daemons)))
        assert "--restore-etcd" in cluster.run("--timeout=1", "ls", check=False).stderr
        latest = max(cluster.daemons, key=number_at)
        latest.restart(f"--restore-etcd={number_at(latest)}")
        cluster.wait_until_whole()
        assert table.find(np.arange(1000)).tolist() == list(range(1000))
        assert table.describe().state["shards"] == ("a", "b", "c")


def test_a_folder_keeps_to_its_shard_and_one_from_outside_is_refused(pair, tmp_path):
    def error_of(folder, *flags):
        result = run_server("--listen=127.0.0.1:0", "--http=off", f"--data-dir={folder}", *flags)
        assert result.returncode != 0
        return result.stderr

    etcd = f"--etcd={pair.etcd.address}"
    with Daemon(data_dir=tmp_path) as alone:
        tensoryard.connect(alone.address).container("box").variable("v", 1)
    assert "was in no cluster" in error_of(tmp_path, etcd, "--shard=a")
    pair.daemons[1].stop()
    assert "belongs to shard a" in error_of(pair.daemons[1].data_dir, etcd, "--shard=b")
    assert "--etcd requires --shard" in error_of(tmp_path, etcd)
    assert "--shard requires --etcd" in error_of(tmp_path, "--shard=a")
    assert "letters, digits" in error_of(tmp_path, etcd, "--shard=a/b")
    assert "HOST:PORT" in error_of(tmp_path, "--etcd=nowhere", "--shard=a")


def test_a_daemon_is_ready_once_it_has_caught_up_and_tells_of_its_cluster(pair):
    primary, standby = roles_of(pair)
    standby.stop(signal.SIGTERM)
    freeze(primary.process)
    standby.start("--http=127.0.0.1:0")
    url = standby.announced("status page")
    assert fetch(url + "/readyz") == (503, "the daemon has not caught up with its shard yet\n")
    assert "tensoryard_serving 0" in fetch(url + "/metrics")[1]
    primary.process.send_signal(signal.SIGCONT)
    wait_until(lambda: fetch(url + "/readyz")[0] == 200)
    assert "tensoryard_serving 1" in fetch(url + "/metrics")[1]
    wait_until(
        lambda: 'tensoryard_shard_daemons{shard="a",role="in_sync"} 1' in fetch(url + "/metrics")[1]
    )
    assert primary.address in fetch(url + "/page/status.json")[1]


@pytest.mark.slow
def test_a_standby_that_was_still_copying_cannot_be_promoted(pair):
    variable = box_of(pair).variable("v", 7)
    table = box_of(pair).table("t", key_dtype="int64", value_dtype="int64", value_shape=64)
    table.replace(np.arange(300_000), np.ones((300_000, 64), np.int64))
    primary, standby = roles_of(pair)
    standby.stop()
    shutil.rmtree(standby.data_dir)
    standby.start(wait=False)
    while not (standby.data_dir / "PARTIAL").exists():
        time.sleep(0.001)
    standby.stop()
    primary.stop()
    standby.start()
    wait_until(lambda: pair.roles().get("a", {}).get(primary.address) == "down")
    assert "still copying" in pair.run("cluster", "promote", standby.address, check=False).stderr
    primary.start()
    pair.wait_until_whole()
    assert variable.read() == 7
    assert sorted(path.name for path in standby.data_dir.glob("P*")) == []


@pytest.mark.slow
def test_rows_do_not_expire_while_nobody_can_use_them(tmp_path):
    etcd = Etcd(tmp_path)
    # The daemon tries each endpoint in turn, so a call to a frozen etcd outlasts the rows.
    with Cluster("a", *QUICK, "--etcd", ",".join([etcd.address] * 16), etcd=etcd) as cluster:
        table = box_of(cluster).table("t", key_dtype="int64", value_dtype="int32", time_to_live=5)
        table.insert([1], [1])
        freeze(etcd.process)
        time.sleep(6)
        etcd.process.send_signal(signal.SIGCONT)
        assert len(table) == 1
        wait_until(lambda: len(table) == 0)
