"""A cluster gets over what it can, and says what it cannot."""

import base64
import concurrent.futures
import errno
import shutil
import signal
import subprocess
import threading
import time

import numpy as np
import pytest

import tensoryard
from tests.cluster.flags import QUICK
from tests.cluster.operators import advice, call_etcd, etcdctl, write_to_etcd
from tests.support.daemons import fetch
from tests.support.direct_client import connect_to_one
from tests.support.disk import Disk
from tests.support.polling import wait_until
from tools.cluster import Cluster, Etcd
from tools.ports import free_port

MIB = 1 << 20
ROWS = {"key_dtype": "int64", "value_dtype": "int64", "value_shape": 128}


@pytest.fixture
def disks(tmp_path):
    """A shard of two daemons, and the disk of each."""
    with Cluster("", *QUICK) as cluster:
        by_daemon = {}
        for name in ("first", "second"):
            disk = Disk(tmp_path / name, can_lose_power=False)
            by_daemon[cluster.add("a", **disk.options())] = disk
        cluster.wait_until_whole()
        yield cluster, by_daemon


def break_disk(disk, fault):
    disk.leave_free(MIB) if fault == "full" else disk.fail(fault, errno.EIO)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["full", "write", "sync"])
def test_a_primary_whose_disk_refuses_writes_hands_over_and_no_call_fails(disks, fault):
    cluster, by_daemon = disks
    box = tensoryard.connect(cluster.address).container("box")
    box.set_durability("sync")
    counter, staged = box.variable("counter", 0), box.staging_map("m", ["int32"])
    for turn in range(2):  # The second time it hands back to the daemon that has recovered.
        primary = cluster.primary("a")
        forwarded = connect_to_one(primary.address).container("box").variable("counter")
        staged.put(turn, [turn])
        staged.take(lease=3)
        break_disk(by_daemon[primary], fault)
        for variable in (counter, forwarded) * 5:
            variable.assign_add(1)
        assert cluster.primary("a") is not primary
        advice(cluster, f"{primary.address}: .*disk")
        by_daemon[primary].heal()
        cluster.wait_until_whole()
        wait_until(lambda: not cluster.status()["shards"][0]["daemon_problems"])
        staged.take(timeout=20).ack()
    for daemon in cluster.daemons:
        daemon.restart()
        cluster.wait_until_whole()
        assert (counter.read(), len(staged)) == (20, 0)


def test_with_both_disks_full_writes_are_refused_and_the_primary_stays(disks):
    cluster, by_daemon = disks
    variable = tensoryard.connect(cluster.address).container("box").variable("v", 0)
    for disk in by_daemon.values():
        disk.leave_free(MIB)
    wait_until(lambda: len(cluster.status()["shards"][0]["daemon_problems"]) == 2)
    wait_until(lambda: variable.read() == 0)
    term = cluster.status()["shards"][0]["term"]
    for _ in range(5):
        with pytest.raises(tensoryard.ResourceExhaustedError, match="is full"):
            variable.assign_add(1)
        time.sleep(0.1)
    assert (variable.read(), cluster.status()["shards"][0]["term"]) == (0, term)


def test_an_etcd_without_space_is_reported_everywhere(tmp_path):
    etcd, log = Etcd(tmp_path, f"--quota-backend-bytes={4 * MIB}"), tmp_path / "log"
    with log.open("a") as file, Cluster("aa", *QUICK, etcd=etcd, stderr=file) as cluster:
        bystander = cluster.add("b", "--http=127.0.0.1:0")
        metrics = bystander.announced("status page") + "/metrics"
        cluster.wait_until_whole()
        variable = tensoryard.connect(cluster.address).container("box").variable("v", 7)
        assert "tensoryard_cluster_etcd_writable 1" in fetch(metrics)[1]
        while write_to_etcd(etcd, bytes(MIB // 2)):
            pass
        wait_until(lambda: "tensoryard_cluster_etcd_writable 0" in fetch(metrics)[1])
        wait_until(lambda: "etcd refuses writes" in log.read_text())

        cluster.primary("a").stop(signal.SIGTERM)
        advice(cluster, "database space exceeded.*alarm disarm.*no daemon can take over")
        etcd.stop()
        etcd.start(f"--quota-backend-bytes={64 * MIB}")
        wait_until(lambda: b"NOSPACE" in etcdctl(etcd, "alarm", "disarm"))
        wait_until(lambda: "tensoryard_cluster_etcd_writable 1" in fetch(metrics)[1])
        cluster.wait_until_whole()
        assert variable.read() == 7


@pytest.mark.parametrize("lack", ["memory", "disk"])
def test_a_standby_that_cannot_fit_its_copy_is_reported_everywhere(lack, tmp_path):
    log, disk = tmp_path / "log", Disk(tmp_path, can_lose_power=False)
    with log.open("a") as file, Cluster("a", *QUICK, stderr=file) as cluster:
        table = tensoryard.connect(cluster.address).container().table("t", **ROWS)
        table.replace(np.arange(40_000), np.ones((40_000, 128), np.int64))
        if lack == "disk":
            disk.leave_free(30 * MIB)
        flags = ["--http=127.0.0.1:0"] + ["--memory-limit=16MiB"] * (lack == "memory")
        standby = cluster.add("a", *flags, **disk.options())
        metrics = standby.announced("status page") + "/metrics"
        cause = "raise --memory-limit" if lack == "memory" else "is full"
        advice(cluster, rf"{standby.address} +stuck(.|\n)*{cause}")
        wait_until(lambda: cause in log.read_text())
        wait_until(lambda: 'tensoryard_shard_stuck_daemons{shard="a"} 1' in fetch(metrics)[1])
        assert "tensoryard_serving 0" in fetch(metrics)[1]

        disk.heal()
        if lack == "memory":
            standby.restart("--memory-limit=1GiB")
        cluster.wait_until_whole()
        wait_until(lambda: not cluster.status()["shards"][0]["daemon_problems"])


def test_a_standby_with_a_slow_disk_gets_in_sync_although_writes_never_pause(tmp_path):
    disk, stop = Disk(tmp_path, can_lose_power=False), threading.Event()
    with Cluster("a", "--etcd-lease=10", "--durability=sync") as cluster:
        counter = tensoryard.connect(cluster.address).container().variable("counter", 0)
        standby = cluster.add("a", **disk.options())
        cluster.wait_until_whole()
        standby.stop(signal.SIGTERM)

        def write():
            while not stop.is_set():
                counter.assign_add(1)

        with concurrent.futures.ThreadPoolExecutor() as pool:
            writer = pool.submit(write)
            try:
                disk.slow_down(0.3)
                standby.start()
                cluster.wait_until_whole(30)
            finally:
                stop.set()
        writer.result()


@pytest.mark.slow
def test_daemons_join_and_fail_over_through_etcds_proxy(tmp_path):
    etcd, address = Etcd(tmp_path), f"127.0.0.1:{free_port()}"
    command = ["etcd", "grpc-proxy", "start", f"--endpoints={etcd.address}"]
    flags = f"--listen-addr={address}", f"--advertise-client-url={address}"
    # The proxy delays each renewal, which on a busy machine is too much for the shortest lease.
    lease = 6
    with (
        subprocess.Popen([*command, *flags], stderr=subprocess.DEVNULL, cwd=tmp_path) as proxy,
        Cluster("", f"--etcd-lease={lease}", "--etcd", address, etcd=etcd) as cluster,
    ):
        try:
            for _ in range(2):
                cluster.add("a")
            cluster.wait_until_whole()
            variable = tensoryard.connect(cluster.address).container().variable("v", 7)
            time.sleep(lease + 1)
            assert cluster.status()["shards"][0]["term"] == 1
            cluster.primary("a").stop()
            assert variable.read() == 7
        finally:
            proxy.kill()


def test_etcd_gets_back_the_keys_of_hundreds_of_shards():
    with Cluster("a", *QUICK) as cluster:
        etcd, (daemon,) = cluster.etcd, cluster.daemons
        variable = tensoryard.connect(cluster.address).container().variable("v", 7)
        # Copies of this shard's key stand for shards whose daemons are down.
        record = call_etcd(etcd, "/v3/kv/range", key=key_of("a"))["kvs"][0]["value"]
        for number in range(300):
            call_etcd(etcd, "/v3/kv/put", key=key_of(f"s{number}"), value=record)
        daemon.restart()
        wait_until(lambda: len(cluster.roles()) == 301 and cluster.with_role("a", "primary"))

        etcd.stop()
        shutil.rmtree(etcd.data_dir)
        etcd.start()
        daemon.restart("--restore-etcd=" + advice(cluster, r"has state (\d+)")[1])
        assert variable.read(timeout=20) == 7
        assert len(cluster.roles()) == 301


def key_of(shard):
    return base64.b64encode(f"/tensoryard/default/shards/{shard}".encode()).decode()


def test_a_daemon_that_is_told_to_stop_while_it_takes_over_stops(tmp_path):
    disk = Disk(tmp_path, can_lose_power=False)
    with Cluster("a", "--etcd-lease=30") as cluster:
        standby = cluster.add("a", **disk.options())
        cluster.wait_until_whole()
        disk.slow_down(0.5)  # Taking over begins with some syncs, and then makes a write.
        cluster.daemons[0].stop(signal.SIGTERM)
        wait_until(lambda: cluster.with_role("a", "primary") == [standby])
        standby.process.terminate()
        assert standby.process.wait(20) == 0


def test_an_import_that_waits_through_a_hand_over_goes_on_at_the_new_primary(disks):
    cluster, by_daemon = disks
    other = cluster.add("b")
    cluster.wait_until_whole()
    box = tensoryard.connect(cluster.address, timeout=30).container("box")
    name = next(
        name for name in "abcdefgh" if box.variable(name, 0).describe().state["shard"] == "a"
    )
    table = box.table(name, **ROWS, sharded=True)
    first = cluster.primary("a")
    other.stop(signal.SIGTERM)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        replacing = pool.submit(table.replace, np.arange(100), np.ones((100, 128), np.int64))
        time.sleep(0.5)  # The import now waits for shard b.
        break_disk(by_daemon[first], "full")
        box.variable(name).assign(1)
        assert cluster.primary("a") is not first
        by_daemon[first].heal()
        other.start()
        replacing.result()
    assert len(table) == 100
