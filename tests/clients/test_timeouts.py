"""No call of the Python client outlives its timeout."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensoryard
from tests.support.daemons import freeze
from tools.cluster import Cluster
from tools.daemon import Daemon

LATE = tensoryard.DeadlineExceededError, tensoryard.UnavailableError
TIMEOUT = 0.3
LEEWAY = 1.2  # For a busy machine.
GRACE = 2  # For a tuple or a page that may be on its way.


def freeze_all(*daemons):
    for daemon in daemons:
        freeze(daemon.process)
        os.waitpid(daemon.process.pid, os.WUNTRACED)


def seconds_to_fail(call, timeout):
    start = time.monotonic()
    with pytest.raises(LATE):
        call(timeout=timeout)
    return time.monotonic() - start


def unnamed_table(yard):
    op = yard.raw_ops.MutableHashTableV2
    return lambda timeout: op(key_dtype="int64", value_dtype="int64", timeout=timeout)


@pytest.mark.parametrize("is_cluster", [False, True])
def test_every_kind_of_call_to_a_frozen_daemon_ends_in_time(is_cluster, tmp_path):
    flag = "--max-message-size=1MiB"
    with (
        Cluster("ab", flag) if is_cluster else Daemon(flag) as daemon,
        tensoryard.connect(daemon.address, timeout=20) as yard,
    ):
        box, numbers = yard.container(), np.arange(500_000)
        table = box.table("t", key_dtype="int64", value_dtype="int64", sharded=True)
        large, staged = box.variable("v", numbers), box.staging_map("m", ["int64"])
        dataset = box.dataset("d", tensoryard.data.range(100_000))
        box.backup(tmp_path / "backup")
        calls = {
            "listing": yard.containers,
            "scope": unnamed_table(yard),
            "open": lambda **limit: box.table("t", **limit),
            "find": lambda **limit: table.find([1, 2, 3], **limit),
            "export": table.export,
            "replace": lambda **limit: table.replace(numbers, numbers, **limit),
            "paged read": large.read,
            "paged write": lambda **limit: large.assign(numbers, **limit),
            "changes": box.changes,
            "backup": lambda **limit: box.backup(tmp_path / "other", **limit),
            "restore": lambda **limit: box.restore(tmp_path / "backup", **limit),
            "connect": lambda timeout: tensoryard.connect(daemon.address, connect_timeout=timeout),
        }
        begun = iter(dataset.read(timeout=TIMEOUT))
        next(begun)
        waits = {
            "pop": staged.pop,
            "consume": lambda **limit: list(staged.consume(**limit)),
            "dataset": lambda **limit: list(dataset.read(**limit)),
            "dataset, begun": lambda timeout: list(begun),
            "job": lambda **limit: list(dataset.read("job", **limit)),
        }
        freeze_all(*(daemon.daemons if is_cluster else [daemon]))
        with ThreadPoolExecutor(len(calls | waits)) as pool:
            taken = {
                name: pool.submit(seconds_to_fail, call, TIMEOUT)
                for name, call in (calls | waits).items()
            }
        most = {name: TIMEOUT + LEEWAY + GRACE * (name in waits) for name in taken}
        assert [name for name in taken if taken[name].result() > most[name]] == []


def test_a_call_does_not_wait_out_the_timeout_of_another_that_opens_the_scope():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        make = unnamed_table(yard)
        freeze_all(daemon)
        with ThreadPoolExecutor() as pool:
            patient = pool.submit(make, 10)
            time.sleep(0.1)
            assert seconds_to_fail(make, TIMEOUT) < TIMEOUT + LEEWAY
            daemon.process.send_signal(signal.SIGCONT)
            assert yard.raw_ops.LookupTableSizeV2(table_handle=patient.result()) == 0


@pytest.mark.slow
def test_asking_for_a_clusters_map_counts_toward_the_timeout():
    with (
        Cluster("ab", "--etcd-lease=30") as cluster,
        tensoryard.connect(cluster.primary("a").address) as yard,
    ):
        maps = (yard.container().staging_map(f"m{number}", ["int64"]) for number in range(99))
        staged = next(each for each in maps if each.describe().state["shard"] == "b")
        time.sleep(3.1)  # Until the map is due.
        freeze_all(cluster.primary("a"))
        assert seconds_to_fail(staged.pop, 6.1) < 6.1 + LEEWAY
