"""A disk that fills up or fails."""

import concurrent.futures
import contextlib
import errno
import os
import resource

import numpy as np
import pytest

import tensoryard
from tests.support.disk import Disk
from tests.support.polling import wait_until

MIB = 1 << 20


@pytest.fixture
def disk(tmp_path):
    return Disk(tmp_path)


@pytest.fixture
def daemon(disk):
    with disk.daemon() as running:
        yield running


@pytest.fixture
def yard(daemon):
    with tensoryard.connect(daemon.address) as client:
        yield client


def add_when_possible(variable):
    def add():
        try:
            variable.assign_add(1)
        except (tensoryard.ResourceExhaustedError, tensoryard.FailedPreconditionError):
            return False
        return True

    wait_until(add)


def test_a_full_disk_refuses_only_durable_writes_until_there_is_room(disk, daemon, yard, tmp_path):
    box, scratch = yard.container("box"), yard.container("scratch")
    scratch.set_durability("memory")
    variable, doomed = box.variable("v", 1), box.variable("doomed", 1)
    disk.leave_free(MIB)
    for write in (lambda: variable.assign_add(1), lambda: box.variable("new", 1)):
        with pytest.raises(tensoryard.ResourceExhaustedError, match=f'"box".*{disk.data} is full'):
            write()
    assert "is full" in yard.server_info().disk_problem
    assert variable.read() == 1
    scratch.variable("v", 1).assign_add(1)
    with pytest.raises(tensoryard.ResourceExhaustedError):
        scratch.set_durability("journal")
    assert scratch.info().durability == "memory"
    doomed.delete()
    assert box.backup(tmp_path / "rescued").resource_count == 1

    disk.heal()
    assert yard.server_info().disk_problem == ""
    variable.assign_add(1)
    daemon.restart()
    assert [info.handle.name for info in yard.resources()] == ["v"]
    assert variable.read() == 2


def test_room_for_a_checkpoint_is_kept_and_removing_rows_gives_it_back(disk, yard):
    table = yard.container().table("t", key_dtype="int64", value_dtype="int8", value_shape=MIB)
    table.insert(np.arange(30), np.ones((30, MIB), np.int8))
    variable = yard.container().variable("v", 0)
    disk.leave_free((144 + 20) * MIB)

    def is_refused():
        with contextlib.suppress(tensoryard.ResourceExhaustedError):
            return variable.assign_add(1)
        return True

    wait_until(is_refused)
    table.remove(np.arange(20))
    add_when_possible(variable)


@pytest.mark.parametrize("level", ["journal", "sync"])
@pytest.mark.parametrize("error", [errno.EIO, errno.ENOSPC])
@pytest.mark.parametrize("call", ["write", "sync"])
def test_a_failed_write_does_not_come_back_and_writes_resume(
    disk, daemon, yard, call, error, level
):
    yard.container().set_durability(level)
    variable, added = yard.container().variable("v", 0), 0
    for _ in range(2):
        disk.fail(call, error)
        failures = []
        while len(failures) < 3:
            try:
                variable.assign_add(1)
                added += 1
            except tensoryard.Error as failure:
                assert str(disk.data) in str(failure)  # noqa: PT017
                failures.append(type(failure))
        full = error == errno.ENOSPC
        refusal = tensoryard.ResourceExhaustedError if full else tensoryard.FailedPreconditionError
        assert failures[0] in (refusal, tensoryard.UnknownOutcomeError)
        assert failures[1:] == [refusal] * 2
        assert variable.read() == added
        disk.heal()
        add_when_possible(variable)
        added += 1
    daemon.restart()
    assert variable.read() == added


def test_records_that_a_failed_sync_lost_are_stored_again(disk, daemon, yard):
    variable = yard.container().variable("v", 0)
    yard.checkpoint()
    disk.fail("sync", errno.EIO)
    variable.assign_add(1)
    wait_until(lambda: yard.server_info().disk_problem)
    for log in disk.data.rglob("*.journal"):
        os.truncate(log, 0)  # As the kernel forgets the pages that it could not write.
    disk.heal()
    add_when_possible(variable)
    daemon.restart()
    assert variable.read() == 2


def test_a_failed_checkpoint_loses_nothing(disk, daemon, yard):
    variable = yard.container().variable("v", np.ones(4 * MIB, np.int8))
    for fault in (lambda: disk.leave_free(MIB), lambda: disk.fail("write", errno.EIO)):
        fault()
        with pytest.raises(tensoryard.Error, match="cannot take a checkpoint"):
            yard.checkpoint()
        disk.heal()
    daemon.restart()
    assert variable.read().all()
    assert not list(disk.data.rglob("*.partial"))


def test_it_starts_on_a_full_disk_and_serves_reads(disk, daemon, yard):
    variable = yard.container().variable("v", 1)
    daemon.stop()
    disk.fail("write", errno.ENOSPC)
    daemon.start()
    assert variable.read() == 1
    with pytest.raises(tensoryard.ResourceExhaustedError, match="is full"):
        variable.assign_add(1)
    disk.heal()
    add_when_possible(variable)
    daemon.restart()
    assert variable.read() == 2


def test_a_file_size_limit_fails_the_write_and_not_the_daemon(daemon, yard):
    variable = yard.container().variable("v", 1)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (MIB, resource.RLIM_INFINITY))
    with pytest.raises(tensoryard.UnknownOutcomeError, match="File too large"):
        yard.container().variable("large", np.ones(4 * MIB, np.int8))
    add_when_possible(variable)
    daemon.restart()
    assert [info.handle.name for info in yard.resources()] == ["v"]


def test_on_a_full_disk_consumers_drain_a_map_at_which_a_producer_waits(disk, yard):
    staged = yard.container().staging_map("m", ["int8"], capacity=2)
    for key in (1, 2):
        staged.put(key, [0])
    with concurrent.futures.ThreadPoolExecutor() as pool:
        producer = pool.submit(staged.put, 3, [0], timeout=20)
        wait_until(lambda: staged.stats().waiting == 1)
        disk.leave_free(MIB)
        staged.take().ack()
        assert "is full" in str(producer.exception())
    assert (staged.pop().key, len(staged)) == (2, 0)


def test_checkpoints_need_no_hard_links(disk, daemon, yard):
    variable = yard.container("box").variable("v", np.ones(MIB))
    disk.fail("link", errno.EPERM)
    yard.checkpoint()
    daemon.restart()
    assert variable.read().all()


def test_running_out_of_descriptors_is_not_called_a_full_disk(daemon, yard):
    variable = yard.container("box").variable("v", np.zeros(MIB, np.int8))
    counter = yard.container("box").variable("counter", 0)
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    refusal = ""
    for _ in range(200):  # Until it needs a new segment, and the journal has tried to reopen.
        try:
            variable.assign_add(np.ones(MIB, np.int8), timeout=5)
        except (tensoryard.ResourceExhaustedError, tensoryard.UnknownOutcomeError) as error:
            refusal = str(error)
            if "unknown" not in refusal:
                break
    assert "run out of file descriptors" in refusal
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, limits)
    add_when_possible(counter)


@pytest.mark.parametrize("level", ["memory", "journal"])
@pytest.mark.parametrize("fault", ["full", "write", "sync", "link"])
def test_a_tiered_table_loses_no_row_to_a_bad_disk(disk, daemon, yard, level, fault):
    box = yard.container("box")
    box.set_durability(level)
    table = box.table("t", key_dtype="int64", value_dtype="int64", memory_bytes=20_000)
    stored = 0

    def add_rows():
        nonlocal stored
        table.insert(range(stored, stored + 500), range(stored, stored + 500))
        stored += 500

    def add_until_refused():
        for _ in range(50):
            add_rows()

    for _ in range(10):
        add_rows()
    yard.checkpoint()
    if fault == "link":  # The tier needs no hard links.
        disk.fail(fault, errno.EPERM)
        add_until_refused()
    else:
        disk.leave_free(MIB) if fault == "full" else disk.fail(fault, errno.EIO)
        with pytest.raises(tensoryard.Error, match=r"box.*(is full|Input/output error)"):
            add_until_refused()
    assert table.find(range(stored)).tolist() == list(range(stored))
    assert sorted(table.export()[0]) == list(range(stored))

    def is_healed():
        with contextlib.suppress(tensoryard.Error):
            add_until_refused()
            return True

    disk.heal()
    wait_until(is_healed)
    if level == "journal":
        yard.checkpoint()
        daemon.restart()
    assert len(table) == stored
    assert sorted(table.export()[1]) == list(range(stored))
