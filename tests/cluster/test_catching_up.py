"""A daemon that still has its data goes on from there, and ends with exactly its primary's."""

import concurrent.futures
import signal
import threading
import time

import numpy as np
import pytest

import tensoryard
from tests.cluster.flags import QUICK
from tests.support import sample_state
from tests.support.polling import wait_until
from tests.support.resource_contents import everything
from tools.cluster import Cluster

INT64S = {"key_dtype": "int64", "value_dtype": "int64"}


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def pair(log, request):
    """A test can give further flags as this fixture's parameter."""
    flags = *QUICK, "--log-level=info", *getattr(request, "param", ())
    with log.open("a") as file, Cluster("aa", *flags, stderr=file) as cluster:
        cluster.copies = lambda: log.read_text().count("drops what it holds") - 1
        yield cluster


def assert_standby_has_all(cluster, *containers):
    cluster.wait_until_whole()
    expected = list(map(everything, containers))
    cluster.primary("a").stop(signal.SIGTERM)
    assert list(map(everything, containers)) == expected


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=lambda how: how.name)
@pytest.mark.parametrize("role", ["primary", "in_sync"])
def test_a_restarted_daemon_takes_only_what_it_has_missed(pair, role, how):
    yard = tensoryard.connect(pair.address)
    box, cache = yard.container("box"), yard.container("cache")
    cache.set_durability("memory")
    for container in (box, cache):
        sample_state.create_all(yard, container)
    (daemon,) = pair.with_role("a", role)
    tensoryard.connect(daemon.address).checkpoint()
    box.variable("before", 1)
    daemon.stop(how)
    for container in (box, cache):
        sample_state.change_all(yard, container)
    daemon.start()
    assert_standby_has_all(pair, box, cache)
    assert pair.copies() == 0


# With the shortest lease, a busy disk can cost the standby its place in the in-sync set.
@pytest.mark.parametrize("pair", [["--etcd-lease=20"]], indirect=True, ids=["long lease"])
def test_a_rolling_restart_under_load_copies_nothing_and_applies_each_write_once(pair):
    yard, stop = tensoryard.connect(pair.address), threading.Event()

    def write(durability):
        box = yard.container(durability)
        box.set_durability(durability)
        counter, staged = box.variable("counter", 0), box.staging_map("m", ["int64"])
        started.wait()
        count = 0
        while not stop.is_set():
            counter.assign_add(1)
            staged.put(count, [count])
            count += 1
        return box, count

    started = threading.Barrier(4)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        writers = [pool.submit(write, level) for level in ("memory", "journal", "sync")]
        started.wait()
        try:
            for role in ("primary", "in_sync") * 2:
                (daemon,) = pair.with_role("a", role)
                daemon.stop(signal.SIGTERM)
                daemon.start()
                pair.wait_until_whole()
        finally:
            stop.set()
    pair.primary("a").stop(signal.SIGTERM)
    for box, count in (writer.result() for writer in writers):
        assert (box.variable("counter").read(), len(box.staging_map("m"))) == (count, count)
    assert pair.copies() == 0


@pytest.mark.parametrize("change", ["to memory", "from memory", "an import"])
def test_what_it_cannot_go_on_through_gets_it_a_copy(pair, change):
    box = tensoryard.connect(pair.address).container("box")
    box.set_durability("memory" if change == "from memory" else "journal")
    table, staged = box.table("t", **INT64S), box.staging_map("m", ["int64"])
    staged.put(1, [1])
    (standby,) = pair.with_role("a", "in_sync")

    def pages():
        yield np.arange(100), np.arange(100)
        yield np.arange(100, 200), np.arange(100)
        wait_until(lambda: standby.data_dir.joinpath("MARK").read_text() != mark)
        time.sleep(0.2)
        standby.restart()
        pair.wait_until_whole()
        yield np.arange(200, 300), np.arange(100)

    if change == "an import":
        mark = standby.data_dir.joinpath("MARK").read_text()
        table.replace_pages(pages())
    else:
        standby.stop()
        staged.put(2, [2])
        box.set_durability("memory" if change == "to memory" else "journal")
        standby.start()
    staged.put(3, [3])
    wait_until(lambda: pair.copies() == 1)
    assert_standby_has_all(pair, box)


def test_one_that_has_missed_more_than_the_buffer_holds_gets_a_copy(log):
    flags = "--log-level=info", "--replication-buffer=4MiB"
    with log.open("a") as file, Cluster("aa", *QUICK, *flags, stderr=file) as cluster:
        box = tensoryard.connect(cluster.address).container("box")
        variable = box.variable("v", np.zeros(1 << 19, np.int8))
        (standby,) = cluster.with_role("a", "in_sync")
        for writes, copies in ((4, 1), (12, 2)):
            standby.stop()
            for _ in range(writes):
                variable.assign_add(np.ones(1 << 19, np.int8))
            standby.start()
            cluster.wait_until_whole()
            assert log.read_text().count("drops what it holds") == copies
        assert_standby_has_all(cluster, box)
