"""No mistake in a recovery erases a good copy."""

import shutil
import signal
import time

import numpy as np
import pytest

import tensoryard
from tests.cluster.flags import QUICK
from tests.cluster.operators import (
    accept_loss,
    advice,
    daemon_at,
    etcdctl,
    put_back,
    raise_revision,
    write_to_etcd,
)
from tests.support.daemons import fetch, freeze, run_server
from tests.support.direct_client import connect_to_one
from tests.support.polling import wait_until
from tools.cluster import Cluster
from tools.daemon import Daemon

INT64S = {"key_dtype": "int64", "value_dtype": "int64"}


def fill(cluster, count):
    table = tensoryard.connect(cluster.address).container("box").table("t", **INT64S)
    table.insert(np.arange(count), np.arange(count))
    return table


def copy_folder(cluster, daemon, target):
    """As the manual asks: while no daemon has it open."""
    daemon.stop(signal.SIGTERM)
    shutil.copytree(daemon.data_dir, target)
    daemon.start()
    cluster.wait_until_whole()
    return target


def kill_at_once(daemons):
    for daemon in daemons:
        freeze(daemon.process)
    for daemon in daemons:
        daemon.stop()


def assert_refuses(table):
    with pytest.raises((tensoryard.DeadlineExceededError, tensoryard.UnavailableError)):
        table.find([0], timeout=1)


@pytest.fixture
def pair():
    with Cluster("aa", *QUICK, "--durability=sync") as cluster:
        yield cluster


@pytest.mark.parametrize("stale_role", ["primary", "in_sync"])
@pytest.mark.parametrize("first", ["the intact one", "the stale one"])
def test_the_intact_copy_leads_beside_a_folder_that_was_put_back(pair, tmp_path, stale_role, first):
    fill(pair, 10)
    stale, intact = pair.daemons
    old = copy_folder(pair, stale, tmp_path / "old")
    if stale_role == "primary":
        intact.stop(signal.SIGTERM)
        intact.start()
        pair.wait_until_whole()
    assert pair.with_role("a", stale_role) == [stale]
    table = fill(pair, 1000)
    kill_at_once(pair.daemons)
    put_back(old, stale.data_dir)

    order = [intact, stale] if first == "the intact one" else [stale, intact]
    order[0].start()
    advice(pair, f"the daemon at {order[1].address} is down")
    order[1].start()
    pair.wait_until_whole()
    assert pair.primary("a") is intact
    intact.stop(signal.SIGTERM)
    assert len(table) == 1000


def test_an_only_copy_that_was_put_back_serves_only_once_it_is_promoted(tmp_path):
    with Cluster("a", *QUICK) as cluster:
        (daemon,) = cluster.daemons
        fill(cluster, 10)
        old = copy_folder(cluster, daemon, tmp_path / "old")
        table = fill(cluster, 1000)
        daemon.stop()
        latest = shutil.copytree(daemon.data_dir, tmp_path / "latest")

        put_back(old, daemon.data_dir)
        daemon.start()
        advice(cluster, "is an older copy.*Start that daemon on its latest folder")
        assert_refuses(table)
        daemon.stop()
        put_back(latest, daemon.data_dir)
        daemon.start()
        assert len(table) == 1000

        daemon.stop()
        put_back(old, daemon.data_dir)
        daemon.start()
        address = advice(cluster, r"`cluster promote (\S+)` goes on .* without the writes")[1]
        assert "without the writes" in cluster.run("cluster", "promote", address).stdout
        assert len(table) == 10


def test_a_copy_of_a_running_daemons_folder_is_recognized_too(tmp_path):
    with Cluster("a", *QUICK) as cluster:
        (daemon,) = cluster.daemons
        fill(cluster, 10)
        freeze(daemon.process)
        shutil.copytree(daemon.data_dir, tmp_path / "old")
        daemon.process.send_signal(signal.SIGCONT)
        table = fill(cluster, 1000)
        time.sleep(2.5)  # The floor follows within two seconds.
        daemon.stop()
        put_back(tmp_path / "old", daemon.data_dir)
        daemon.start()
        advice(cluster, "is an older copy")
        assert_refuses(table)


def test_promoting_an_empty_daemon_beside_a_full_one_must_be_confirmed(pair):
    table = fill(pair, 1000)
    full, empty = pair.daemons
    kill_at_once(pair.daemons)
    shutil.rmtree(empty.data_dir)
    full.start()
    empty.start()
    advice(pair, rf"{full.address} +waiting, holds 1 resource up to write")
    advice(pair, rf"{empty.address} +waiting, holds nothing")
    advice(pair, f"`cluster promote {full.address}`")

    for flags in ([], ["--accept-loss=yes"]):
        refused = pair.run("cluster", "promote", empty.address, *flags, check=False)
        assert refused.returncode == 1
        assert f"{full.address} would drop its 1 resource" in refused.stderr
    assert_refuses(table)
    accept_loss(pair, empty)
    pair.wait_until_whole()
    assert tensoryard.connect(pair.address).resources() == []


@pytest.mark.parametrize("kept", ["the returning copy", "the primary's"])
def test_a_daemon_that_returns_with_more_keeps_it_until_an_operator_chooses(pair, kept):
    table = fill(pair, 10)
    full, behind = pair.primary("a"), pair.with_role("a", "in_sync")[0]
    behind.stop(signal.SIGTERM)
    fill(pair, 1000)
    full.stop(signal.SIGTERM)
    behind.start()
    advice(pair, "is down")
    pair.run("cluster", "promote", behind.address)
    table.insert([-1], [-1])

    full.start("--http=127.0.0.1:0")
    metrics = full.announced("status page") + "/metrics"
    stuck = rf"{full.address} +stuck, holds 1 resource(.|\n)*writes that the primary lacks"
    advice(pair, stuck)
    wait_until(lambda: 'shard_stuck_daemons{shard="a"} 1' in fetch(metrics)[1])
    full.restart()
    time.sleep(0.5)
    advice(pair, stuck)
    assert len(table) == 11

    shown = accept_loss(pair, full if kept == "the returning copy" else behind)
    assert (behind if kept == "the returning copy" else full).address + " would drop" in shown
    table.insert([-2], [-2])  # At once, so the former primary must be gone.
    wait_until(lambda: len(pair.with_role("a", "in_sync")) == 1)
    pair.wait_until_whole()
    pair.primary("a").stop(signal.SIGTERM)
    assert len(table) == (1001 if kept == "the returning copy" else 12)


@pytest.mark.slow
@pytest.mark.parametrize("daemons_were", ["paused", "down"])
def test_an_older_etcd_is_refused_whatever_its_revision_and_whoever_joins(daemons_were, tmp_path):
    with Cluster("a", *QUICK) as cluster:
        etcd, keys = cluster.etcd, np.arange(1000)
        table = tensoryard.connect(cluster.address).container().table("t", **INT64S, sharded=True)
        table.insert(keys, keys)
        etcd.stop()
        shutil.copytree(etcd.data_dir, tmp_path / "snapshot")
        etcd.start()
        cluster.add("b")
        cluster.wait_until_whole()
        cluster.run("cluster", "rebalance")
        revision, old = write_to_etcd(etcd), list(cluster.daemons)
        time.sleep(0.5)

        for daemon in old:
            freeze(daemon.process)
        if daemons_were == "down":
            kill_at_once(old)
        etcd.stop()
        put_back(tmp_path / "snapshot", etcd.data_dir)
        etcd.start()
        raise_revision(etcd, past=revision)
        # It has seen nothing, so it joins. Its changes take the older state's count past ours.
        newcomer = cluster.add("b")
        wait_until(lambda: newcomer.address in cluster.roles([newcomer]).get("b", {}))
        for _ in range(revision + 5):
            cluster.run("cluster", "drain", "b", "--no-wait", through=[newcomer])
        for daemon in old:
            daemon.start() if daemons_were == "down" else daemon.process.send_signal(signal.SIGCONT)

        advice(cluster, "--restore-etcd")
        time.sleep(2.5)  # Until all have had their say.
        assert_refuses(table)
        address, number = advice(cluster, r"daemon at (\S+) with --restore-etcd (\d+)").groups()
        daemon_at(cluster, address).restart(f"--restore-etcd={number}")
        cluster.wait_until_whole()
        assert table.find(keys).tolist() == keys.tolist()
        assert table.describe().state["shards"] == ("a", "b")


@pytest.mark.slow
@pytest.mark.parametrize("kept", ["the later state's", "the outdated state's"])
def test_writes_that_were_taken_under_an_outdated_etcd_need_a_choice(pair, tmp_path, kept):
    table, etcd = fill(pair, 10), pair.etcd
    first, second = pair.primary("a"), pair.with_role("a", "in_sync")[0]
    for paused in (etcd, second):
        freeze(paused.process)
    shutil.copytree(etcd.data_dir, tmp_path / "snapshot")
    etcd.process.send_signal(signal.SIGCONT)
    alone = connect_to_one(first.address).container("box").table("t")
    for start in range(0, 1000, 50):
        alone.insert(np.arange(start, start + 50), np.arange(50))
    first.stop(signal.SIGTERM)
    etcd.stop()
    put_back(tmp_path / "snapshot", etcd.data_dir)
    etcd.start()
    # Nobody who knows better is running, so it takes over.
    second.process.send_signal(signal.SIGCONT)
    table.insert(np.arange(5000, 5500), np.arange(500))

    first.start()
    first.restart("--restore-etcd", advice(pair, r"with --restore-etcd (\d+)")[1])
    advice(pair, f"the daemon at {second.address} led the shard while etcd had an outdated state")
    for daemon in (first, second):
        advice(pair, rf"{daemon.address} +waiting, holds")
    assert_refuses(table)
    chosen, other = (first, second) if kept == "the later state's" else (second, first)
    assert f"{other.address} would drop" in accept_loss(pair, chosen)
    pair.wait_until_whole()
    chosen.stop(signal.SIGTERM)
    assert table.contains([999, 5000]).tolist() == [chosen is first, chosen is second]


def test_a_members_folder_does_not_start_outside_its_cluster(pair, tmp_path):
    fill(pair, 10)
    kill_at_once(pair.daemons)
    folder = pair.daemons[0].data_dir
    refused = run_server(f"--data-dir={folder}", "--listen=127.0.0.1:0", "--http=off")
    assert "belongs to shard a of a cluster, so it needs --etcd" in refused.stderr
    assert run_server("--verify", f"--data-dir={folder}").returncode == 0
    shutil.copytree(folder, tmp_path / "copy", ignore=shutil.ignore_patterns("MEMBER"))
    with Daemon(data_dir=tmp_path / "copy") as rescued:
        assert len(fill(rescued, 0)) == 10


def test_a_rolling_update_from_memory_to_sync_keeps_every_row():
    with Cluster("", *QUICK) as cluster:
        for _ in range(2):
            cluster.add("a", variables={"TENSORYARD_DURABILITY": "memory"})
            cluster.wait_until_whole()
        table = fill(cluster, 1000)
        for daemon in reversed(cluster.daemons):
            daemon.stop(signal.SIGTERM)
            daemon.start("--durability=sync")
            cluster.wait_until_whole()
        fill(cluster, 1500)
        cluster.primary("a").stop(signal.SIGTERM)
        assert len(table) == 1500


def test_a_standby_that_would_store_nothing_is_refused_and_keeps_its_data():
    with Cluster("aa", *QUICK) as cluster:
        table = fill(cluster, 1000)
        (standby,) = cluster.with_role("a", "in_sync")
        standby.restart("--durability=memory")
        advice(cluster, rf"{standby.address} +stuck(.|\n)*restart it with the primary's")
        standby.restart()
        cluster.wait_until_whole()
        cluster.primary("a").stop(signal.SIGTERM)
        assert len(table) == 1000


def test_an_older_copy_does_not_lead_beside_a_fuller_one_though_etcd_has_lost_the_floor(
    pair, tmp_path
):
    fill(pair, 10)
    (stale,) = pair.with_role("a", "in_sync")
    fuller, old = pair.primary("a"), copy_folder(pair, stale, tmp_path / "old")
    fuller.restart()
    pair.wait_until_whole()
    table = fill(pair, 1000)
    fuller.stop(signal.SIGTERM)
    wait_until(lambda: pair.roles() == {"a": {stale.address: "primary"}})
    time.sleep(1)
    stale.stop()
    put_back(old, stale.data_dir)
    # As for a shard whose daemons were both down while etcd was rebuilt from another's state.
    etcdctl(pair.etcd, "del", "--prefix", "/tensoryard/default/floors/")
    fuller.start()
    advice(pair, rf"{fuller.address} +waiting, holds")
    stale.start()
    advice(pair, f"is an older copy.*`cluster promote {fuller.address}`")
    pair.run("cluster", "promote", fuller.address)
    assert len(table) == 1000


def test_an_idle_primary_notes_its_floor_again_once_etcd_has_lost_it(pair):
    def floors():
        return etcdctl(pair.etcd, "get", "--prefix", "/tensoryard/default/floors/")

    fill(pair, 10)
    time.sleep(2.5)
    noted = floors()
    assert b"floors/a" in noted
    etcdctl(pair.etcd, "del", "--prefix", "/tensoryard/default/floors/")
    wait_until(lambda: floors() == noted)


def test_a_standby_that_was_seeded_with_the_primarys_folder_gets_an_id_of_its_own(pair):
    table, primary = fill(pair, 10), pair.primary("a")
    (standby,) = pair.with_role("a", "in_sync")
    standby.stop(signal.SIGTERM)
    put_back(primary.data_dir, standby.data_dir)
    fill(pair, 1000)
    standby.start()
    member = (primary.data_dir / "MEMBER").read_text()
    wait_until(lambda: (standby.data_dir / "MEMBER").read_text() != member)
    for daemon in (primary, standby):
        daemon.restart()
        assert len(table) == 1000
    pair.wait_until_whole()
