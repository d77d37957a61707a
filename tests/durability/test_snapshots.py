"""Snapshots and rollbacks on one daemon, and restores that do not fit beside the old contents."""

import concurrent.futures
import datetime
import json
import subprocess
import threading
import time

import numpy as np
import pytest

import tensoryard
from tensoryard import data
from tests.support import sample_state
from tests.support.daemons import run_server
from tests.support.disk import Disk
from tests.support.polling import wait_until
from tests.support.resource_contents import everything
from tests.support.restored import as_restored
from tools.daemon import BIN, Daemon

ROWS = {"key_dtype": "int64", "value_dtype": "int64", "value_shape": [128]}
SMALL = "--memory-limit=64MiB", "--max-message-size=2MiB"


@pytest.fixture
def daemon():
    with Daemon(*SMALL, "--max-snapshots=3") as running:
        yield running


def fill(table, mebibytes, value):
    for start in range(0, mebibytes << 10, 1024):
        table.insert(np.arange(start, start + 1024), np.full((1024, 128), value))


def values_in(table):
    return len(table), set(table.find(np.arange(0, len(table), 97))[:, 0].tolist())


def files_of(daemon):
    return sorted(path.name for path in (daemon.data_dir / "snapshots").iterdir())


@pytest.mark.parametrize("durability", ["memory", "sync"])
def test_a_rollback_brings_every_kind_back_after_a_restart(daemon, yard, box, durability):
    box.set_durability(durability)
    steps = list(zip(*sample_state.FIXTURES["format-2"], strict=True))
    for write in steps[0]:
        write(yard, box)
    before, info = everything(box), box.snapshot("step-100")
    for write in steps[1]:
        write(yard, box)
    assert everything(box) != before
    daemon.restart()
    assert box.snapshots() == [info]
    assert (info.name, info.resource_count) == ("step-100", len(before))
    assert abs(datetime.datetime.now(datetime.UTC) - info.time).total_seconds() < 120
    assert box.rollback("step-100") == info
    assert everything(box) == as_restored(before)
    assert box.info().durability == durability


def test_names_counts_and_files(daemon, yard, box, cli):
    box.snapshot("empty")
    variable = box.variable("v", 1)
    for name in ("../../x", "two"):
        box.snapshot(name)
    with pytest.raises(tensoryard.AlreadyExistsError, match='"two" of container "box"'):
        box.snapshot("two")
    with pytest.raises(tensoryard.ResourceExhaustedError, match="--max-snapshots is 3"):
        box.snapshot("four")
    for call in (box.rollback, box.delete_snapshot, yard.container("other").rollback):
        with pytest.raises(tensoryard.NotFoundError, match='no snapshot "four"'):
            call("four")
    for name in ("", "a\nb", "x" * 5000):
        with pytest.raises(tensoryard.InvalidArgumentError):
            box.snapshot(name)
    variable.assign(2)
    cli("snapshot", "box", "../../x", "--replace")
    listed = json.loads(cli("--json", "snapshots", "box").stdout)
    assert [each["name"] for each in listed] == ["empty", "two", "../../x"]
    assert len(files_of(daemon)) == 4
    box.reset()
    cli("rollback", "box", "../../x")
    assert box.variable("v").read() == 2
    box.rollback("empty")
    assert box.resources() == []
    for each in listed:
        cli("delete-snapshot", "box", each["name"])
    assert files_of(daemon) == ["INDEX"]


def test_a_snapshot_is_one_instant_while_writers_go_on(box):
    table, count = box.table("t", **ROWS), box.variable("count", np.int64(0))
    fill(table, 8, 0)
    stop = threading.Event()

    def write():
        while not stop.is_set():
            with box.transaction() as t:
                t.assign_add(count, 1)
                t.insert(table, [0, 8000], np.full((2, 128), count.read() + 1))

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        for name in "abc":
            seen = count.read()
            wait_until(lambda seen=seen: count.read() > seen)
            box.snapshot(name)
        stop.set()
        writer.result()
    counts = []
    for name in "abc":
        box.rollback(name)
        counts.append(int(count.read()))
        assert (table.find([0, 8000]) == counts[-1]).all()
    assert counts == sorted(set(counts))


def test_leases_from_before_a_rollback_are_void(box):
    staged, prompts = box.staging_map("m", ["int64"]), box.dataset("d", data.range(9))
    staged.put(1, [1])
    held = [staged.take(), prompts.take("job")]
    box.snapshot("s")
    staged.put(2, [2])
    held += [staged.take(), prompts.take("job")]
    box.rollback("s")
    again = [staged.take(), prompts.take("job")]
    assert (again[0].key, again[0].attempts, again[1].index) == (1, 1, 0)
    for old in held:
        with pytest.raises(tensoryard.AbortedError):
            old.ack()
    for new in again:
        new.ack()


@pytest.mark.filterwarnings("ignore:.*lost their lease")
def test_a_reader_of_a_later_epoch_does_not_end_the_epoch_that_came_back(box):
    dataset = box.dataset("d", data.range(50))
    dataset.take("job").ack()
    box.snapshot("s")
    assert len(list(dataset.read("job"))) == 49
    loop = iter(dataset.read("job", epoch=1))
    next(loop)
    box.rollback("s")
    for go_on in (lambda: list(loop), lambda: dataset.take("job", epoch=1)):
        with pytest.raises(tensoryard.FailedPreconditionError, match="not finished epoch 0"):
            go_on()
    assert list(dataset.read("job")) == list(range(1, 50))


@pytest.mark.parametrize("has_started", [False, True])
def test_a_rollback_between_two_loops_skips_no_epoch(box, has_started):
    dataset = box.dataset("d", data.range(20))
    if has_started:
        dataset.take("job").ack()
    box.snapshot("s")
    for epoch in (0, 1):
        list(dataset.read("job", epoch=epoch))
    box.rollback("s")
    for epoch in (2, 1):
        with pytest.raises(tensoryard.FailedPreconditionError, match="not finished epoch 0"):
            list(dataset.read("job", epoch=epoch))
    for _ in dataset.read("job"):
        break  # Leaving an epoch early for the next one stays possible.
    assert len(list(dataset.read("job", epoch=1))) == 20


@pytest.mark.filterwarnings("error")
def test_a_loop_that_takes_snapshots_and_rolls_back_does_each_element_once(box):
    dataset, counts = box.dataset("d", data.range(300)), box.variable("n", np.zeros(300, np.int64))
    diverges_at = {70, 149, 151, 299}
    for element in dataset.read("job"):
        counts.scatter_add([element], [1])
        if element in diverges_at:
            diverges_at.remove(element)
            box.rollback("last")
        elif element % 50 == 49:
            box.snapshot("last", replace=True)
    assert (counts.read().tolist(), diverges_at) == ([1] * 300, set())


@pytest.mark.parametrize("way", ["rollback", "restore"])
@pytest.mark.parametrize("durability", ["memory", "journal"])
def test_a_container_that_fills_the_memory_goes_back(daemon, box, tmp_path, way, durability):
    box.set_durability(durability)
    table, staged = box.table("t", **ROWS), box.staging_map("m", ["int64"])
    dataset, marker = box.dataset("d", data.range(3)), box.variable("marker", 1)
    fill(table, 52, 1)
    box.snapshot("s") if way == "rollback" else box.backup(tmp_path / "b")
    fill(table, 54, 2)
    marker.assign(2)
    peak, stop = daemon.peak_resident_bytes(), threading.Event()

    def watch():
        seen = []
        while not stop.is_set() or seen[-1] != 1:
            with box.transaction() as t:
                row, mark = t.find(table, [5]), t.read(marker)
            assert row.result()[0, 0] == mark.result()
            seen.append(mark.result())
        return seen

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        watcher, waiter = pool.submit(watch), pool.submit(staged.pop, timeout=60)
        wait_until(lambda: staged.stats().waiting == 1)
        try:
            box.rollback("s") if way == "rollback" else box.restore(tmp_path / "b")
        finally:
            stop.set()
            staged.put(7, [7])
        assert watcher.result() == sorted(watcher.result(), reverse=True)
        assert waiter.result().key == 7
    assert (values_in(table), list(dataset)) == ((52 << 10, {1}), [0, 1, 2])
    assert daemon.peak_resident_bytes() < peak + (40 << 20)
    assert len(files_of(daemon)) == (2 if way == "rollback" else 1)


def test_a_restore_in_place_that_fails_changes_nothing(daemon, box, tmp_path):
    with Daemon() as larger, tensoryard.connect(larger.address) as other:
        fill(other.container("box").table("t", **ROWS), 90, 9)
        other.container("box").backup(tmp_path / "large")
    table, staged = box.table("t", **ROWS), box.staging_map("m", ["int64"])
    fill(table, 40, 1)
    staged.put(1, [1])
    held = staged.take()
    with pytest.raises(tensoryard.ResourceExhaustedError, match="memory limit"):
        box.restore(tmp_path / "large")
    held.ack()
    daemon.restart()
    assert (values_in(table), len(staged), files_of(daemon)) == ((40 << 10, {1}), 0, ["INDEX"])


@pytest.mark.slow
@pytest.mark.parametrize("cuts_power", [False, True])
def test_a_crash_during_a_rollback_in_place_leaves_the_old_state_or_the_new(tmp_path, cuts_power):
    disk, log, outcomes = Disk(tmp_path), tmp_path / "log", set()
    with log.open("a") as file, disk.daemon(*SMALL, "--log-level=info", stderr=file) as daemon:
        yard = tensoryard.connect(daemon.address)
        box = yard.container("box")
        table, marker = box.table("t", **ROWS), box.variable("marker", 1)
        fill(table, 36, 1)
        box.snapshot("s")
        box.set_durability("sync")

        for is_far_enough in (
            lambda: any(name.endswith(".new") for name in files_of(daemon)),
            lambda: yard.server_info().memory_used_bytes < 30 << 20,
            lambda: "rolled container" in log.read_text(),
        ):
            table.insert([0], np.full((1, 128), 2))
            marker.assign(2)
            file.truncate(0)
            disk.slow_down(0.02)
            command = BIN / "tensoryard", "--address", daemon.address, "rollback", "box", "s"
            with subprocess.Popen(command) as client:
                give_up = time.monotonic() + 60
                while not is_far_enough() and client.poll() is None:
                    assert time.monotonic() < give_up
                daemon.stop()
                client.kill()
            disk.heal()
            if cuts_power:
                disk.cut_power()
            daemon.start()
            outcomes.add(int(marker.read()))
            assert (len(table), table.find([0])[0, 0]) == (36 << 10, marker.read())
            wait_until(lambda: len(files_of(daemon)) == 2)
    assert outcomes == {1, 2}


def test_a_rollback_in_place_past_the_resource_limit_changes_nothing():
    with Daemon(*SMALL, "--max-resources=12") as daemon:
        box = tensoryard.connect(daemon.address, timeout=20).container("box")
        table = box.table("t", **ROWS)
        fill(table, 36, 1)
        variables = [box.variable(f"v{i}", i) for i in range(8)]
        box.snapshot("s")
        variables[0].assign(9)
        with pytest.raises(tensoryard.ResourceExhaustedError, match="max-resources"):
            box.rollback("s")
        assert (len(table), variables[0].read()) == (36 << 10, 9)


def test_a_rollback_opens_a_container_whose_old_contents_are_lost(tmp_path):
    disk, log = Disk(tmp_path), tmp_path / "log"
    with log.open("a") as file, disk.daemon(*SMALL, stderr=file) as daemon:
        yard = tensoryard.connect(daemon.address)
        box = yard.container("box")
        table = box.table("t", **ROWS)
        fill(table, 36, 1)
        box.snapshot("s")
        box.set_durability("sync")
        kept = files_of(daemon)
        disk.slow_down(0.02)
        command = BIN / "tensoryard", "--address", daemon.address, "rollback", "box", "s"
        with subprocess.Popen(command) as client:
            wait_until(lambda: yard.server_info().memory_used_bytes < 30 << 20)
            daemon.stop()
            client.kill()
        disk.heal()
        for name in set(files_of(daemon)) - set(kept):
            (daemon.data_dir / "snapshots" / name).unlink()
        daemon.start()
        wait_until(lambda: "stays closed" in log.read_text())
        box.rollback("s")
        assert (values_in(table), files_of(daemon)) == ((36 << 10, {1}), kept)


def test_damage_is_named_and_changes_nothing(daemon, box):
    variable = box.variable("v", np.arange(1000))
    box.snapshot("s")
    variable.assign_add(np.ones(1000, np.int64))
    folder = daemon.data_dir / "snapshots"
    part = next(path for path in folder.iterdir() if path.name != "INDEX")
    part.write_bytes(part.read_bytes()[:-20] + bytes(20))
    with pytest.raises(tensoryard.DataLossError, match='snapshot "s"'):
        box.rollback("s")
    assert variable[0] == 1
    daemon.stop()
    assert part.name in run_server("--verify", f"--data-dir={daemon.data_dir}").stderr
    (folder / "INDEX").unlink()
    refusal = run_server("--listen=127.0.0.1:0", "--http=off", f"--data-dir={daemon.data_dir}")
    assert "INDEX cannot be read" in refusal.stderr
    assert part.exists()
    part.unlink()
    daemon.start()


def test_a_full_disk_refuses_a_snapshot_and_keeps_nothing_of_it(tmp_path):
    disk = Disk(tmp_path, can_lose_power=False)
    with disk.daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("box")
        box.variable("v", 1)
        box.snapshot("first")
        disk.leave_free(1 << 20)
        with pytest.raises(tensoryard.ResourceExhaustedError, match="disk"):
            box.snapshot("second")
        box.delete_snapshot("first")
        assert (box.snapshots(), files_of(daemon)) == ([], ["INDEX"])
