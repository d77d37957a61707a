"""Starting on a folder that is old, new, torn or damaged."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import threading

import grpc
import numpy as np
import pytest

import tensoryard
from tests.support import sample_state
from tests.support.daemons import run_server
from tests.support.disk import Disk
from tests.support.polling import wait_until
from tests.support.resource_contents import everything
from tests.support.restored import as_restored
from tools.daemon import BIN, ROOT, Daemon, clean_environment

FIXTURES = sorted((ROOT / "tests/fixtures").glob("format-*"))
WRITES = 60


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """A folder with dumps and two journal segments, from which `counter` counts the writes."""
    folder = tmp_path_factory.mktemp("killed")
    with Daemon("--durability=sync", data_dir=folder) as daemon:
        yard = tensoryard.connect(daemon.address)
        yard.container().variable("large", sample_state.large_value())
        counter = yard.container().variable("counter", np.zeros(100, np.int64))
        yard.checkpoint()
        for step in range(WRITES):
            counter.assign_add(np.ones(100, np.int64))
            if step == 10:
                daemon.restart()
    return folder


@pytest.fixture
def folder(killed, tmp_path):
    return shutil.copytree(killed, tmp_path / "data")


def last_segment(folder):
    return max(file for file in folder.rglob("*.journal") if file.stat().st_size)


def cut_records(log, count):
    """Cuts off a segment's padding, and at least `count` bytes of its records."""
    os.truncate(log, len(log.read_bytes().rstrip(b"\0")) - count)


def count_in(folder):
    with Daemon(data_dir=folder) as daemon, tensoryard.connect(daemon.address) as yard:
        assert yard.container().variable("large").read().all()
        (count,) = set(yard.container().variable("counter").read().tolist())
        return count


def files_in(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_refused(folder, *words):
    before = files_in(folder)
    for flag in ("--verify", "--listen=127.0.0.1:0"):
        result = run_server(flag, f"--data-dir={folder}")
        assert (result.returncode, result.stdout) == (1, "")
        assert all(word in result.stderr for word in words), result.stderr
    assert files_in(folder) == before


def flip(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 0x20
    file.write_bytes(data)


def test_verify_passes_a_sound_folder_and_changes_nothing(folder, tmp_path):
    before = files_in(folder)
    result = run_server("--verify", f"--data-dir={folder}")
    assert (result.returncode, result.stdout) == (0, f"{folder} is sound, and holds 2 resources\n")
    assert files_in(folder) == before
    for wrong in (tmp_path, tmp_path / "missing"):
        assert run_server("--verify", f"--data-dir={wrong}").returncode == 1
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize(("cut", "lost"), [(1, 1), (500, 1), (2000, 3)])
def test_any_synced_record_that_is_missing_from_the_end_is_damage(folder, cut, lost):
    log = last_segment(folder)
    cut_records(log, cut)
    assert_refused(folder, log.name, f"to start without them, remove {folder}/MARK")
    (folder / "MARK").unlink()
    assert count_in(folder) == count_in(folder) == WRITES - lost


def test_a_log_that_has_lost_much_of_what_was_synced_is_damage(tmp_path):
    with Daemon("--durability=sync", data_dir=tmp_path) as daemon:
        variable = tensoryard.connect(daemon.address).container().variable("v", np.zeros(10_000))
        for _ in range(9):
            variable.assign_add(np.ones(10_000))
    log = last_segment(tmp_path)
    os.truncate(log, log.stat().st_size // 2 + 1000)
    assert_refused(tmp_path, log.name, f"to start without them, remove {tmp_path}/MARK")
    (tmp_path / "MARK").unlink()
    with Daemon(data_dir=tmp_path) as daemon, tensoryard.connect(daemon.address) as yard:
        assert yard.container().variable("v")[0] == 4


def test_a_record_that_was_never_synced_is_dropped_as_a_torn_tail():
    with Daemon("--durability=sync") as daemon, tensoryard.connect(daemon.address) as yard:
        variable = yard.container().variable("v", 1)
        mark = (daemon.data_dir / "MARK").read_bytes()
        variable.assign(2)
        daemon.stop()
        # As a kill in the middle of the second write would have left it.
        (daemon.data_dir / "MARK").write_bytes(mark)
        log = last_segment(daemon.data_dir)
        cut_records(log, 3)
        daemon.start()
        assert variable.read() == 1


def test_the_folder_and_backups_are_private(tmp_path):
    folder, before = tmp_path / "data", os.umask(0o022)
    try:
        with Daemon(data_dir=folder) as daemon, tensoryard.connect(daemon.address) as yard:
            yard.container("box").variable("v", sample_state.large_value())
            yard.checkpoint()
            yard.container("box").backup(tmp_path / "from Python")
            command = [BIN / "tensoryard", "--address", daemon.address, "backup", "box"]
            subprocess.run([*command, tmp_path / "from C++"], check=True, env=clean_environment())
            assert {
                path.name for path in tmp_path.rglob("*") if path.stat().st_mode & 0o77
            } == set()
    finally:
        os.umask(before)


@pytest.mark.parametrize("junk", [bytes(5000), np.random.default_rng(1).bytes(100_000)])
def test_junk_after_the_last_record_is_dropped(folder, junk):
    with last_segment(folder).open("ab") as log:
        log.write(junk)
    assert count_in(folder) == WRITES


@pytest.mark.slow
def test_a_changed_byte_in_any_file_is_named_or_does_no_harm(killed, tmp_path):
    refusals = set()
    for file in sorted(files_in(killed)):
        size = file.stat().st_size
        for at in {0, 5, size // 3, size // 2, size - 50, size - 1} & set(range(size)):
            folder = shutil.copytree(killed, tmp_path / f"{file.name}-{at}")
            flip(folder / file.relative_to(killed), at)
            if run_server("--verify", f"--data-dir={folder}").returncode == 0:
                assert count_in(folder) == WRITES
            else:
                assert_refused(folder, file.name.split("-")[0], "tensoryard restore")
                refusals.add(file.suffix or file.name.split("-")[0])
    assert refusals == {".sst", ".journal", "MANIFEST", "CURRENT", "FORMAT", "MARK"}


@pytest.mark.parametrize("pattern", ["*.sst", "*.journal", "MANIFEST-*", "CURRENT", "FORMAT"])
@pytest.mark.parametrize("how", ["removed", "emptied"])
def test_a_lost_file_never_means_an_empty_start(killed, tmp_path, pattern, how):
    files = list(killed.rglob(pattern))
    assert files
    for file in files:
        folder = shutil.copytree(killed, tmp_path / file.name)
        copy = folder / file.relative_to(killed)
        copy.unlink() if how == "removed" else copy.write_bytes(b"")
        assert_refused(folder, file.name.split("-")[0], "tensoryard restore")


def test_a_lost_database_never_means_an_empty_start(folder):
    shutil.rmtree(folder / "rocksdb")
    assert_refused(folder, "rocksdb is missing")


def test_a_damaged_mark_can_be_removed(folder):
    (folder / "MARK").unlink()
    assert count_in(folder) == WRITES


def test_a_newer_format_is_refused_by_name(folder):
    (folder / "FORMAT").write_text("tensoryard data folder, format 4\n")
    assert_refused(folder, "FORMAT says format 4, which is newer than format 3")


@pytest.mark.parametrize("fixture", FIXTURES, ids=lambda path: path.name)
def test_what_earlier_releases_stored_opens_whole(fixture, tmp_path):
    subprocess.run(["tar", "-xf", fixture / "data.tar.xz", "-C", tmp_path], check=True)
    with Daemon(data_dir=tmp_path) as daemon, tensoryard.connect(daemon.address) as yard:
        fresh = yard.container("fresh")
        for writes in zip(*sample_state.FIXTURES[fixture.name], strict=True):
            for write in writes:
                write(yard, fresh)
        sample_state.set_rows_as_released(fresh)
        yard.container("restored").restore(fixture / "sample.backup")
        stored = everything(fresh)
        if fixture.name in ("format-1-maps-and-streams", "format-2"):
            stored = sample_state.with_stream_as_released(stored)
        for name, expected in (("sample", stored), ("restored", as_restored(stored))):
            assert everything(yard.container(name)) == expected
            assert yard.container(name).info().durability == "sync"
        for snapshot in fresh.snapshots():
            for box in (fresh, yard.container("sample")):
                box.rollback(snapshot.name)
            assert everything(yard.container("sample")) == everything(fresh) != stored
        large = yard.container("large").variable("v").read()
        assert np.array_equal(large, sample_state.large_value())
        assert (tmp_path / "FORMAT").read_text().endswith("format 3\n")


@pytest.mark.slow
def test_an_upgrade_that_loses_power_at_any_point_loses_nothing(tmp_path):
    """The daemon may do one more sync in each round, until it has upgraded."""
    fixture, chance = ROOT / "tests/fixtures/format-2-altered/data.tar.xz", random.Random(1)
    (whole := tmp_path / "whole").mkdir()
    subprocess.run(["tar", "-xf", fixture, "-C", whole], check=True)
    with Daemon(data_dir=whole) as daemon, tensoryard.connect(daemon.address) as yard:
        stored = everything(yard.container("sample"))
    for calls in itertools.count(1):
        (tmp_path / str(calls)).mkdir()
        disk = Disk(tmp_path / str(calls))
        disk.unpack(fixture)
        disk.kill_at_sync(calls)
        with disk.daemon(wait=False) as daemon:
            has_upgraded = False
            with contextlib.suppress(RuntimeError, tensoryard.Error):
                daemon.wait_until_serving()
                with tensoryard.connect(daemon.address, timeout=0.5, connect_timeout=0.5) as yard:
                    yard.checkpoint()
                has_upgraded = True
            daemon.stop()
            disk.heal()
            disk.cut_power(chance)
            daemon.start()
            with tensoryard.connect(daemon.address) as yard:
                assert everything(yard.container("sample")) == stored
        if has_upgraded:
            break
    assert calls > 5


@pytest.fixture
def recovering(folder):
    """A daemon that is held in its recovery, by a pipe in place of a file, until `release()`."""
    mark = folder / "MARK"
    text = mark.read_bytes()
    mark.unlink()
    os.mkfifo(mark)
    with Daemon("--log-level=info", data_dir=folder, stderr=subprocess.PIPE, wait=False) as daemon:
        daemon.address = daemon.process.stderr.readline().split(" on ")[1].split()[0]
        assert "recovering" in daemon.process.stderr.readline()
        daemon.release = lambda: mark.write_bytes(text)
        yield daemon


def test_while_it_recovers_health_says_so_and_clients_wait(recovering):
    not_serving, serving = b"\x08\x02", b"\x08\x01"
    with (
        grpc.insecure_channel(recovering.address) as channel,
        tensoryard.connect(recovering.address) as yard,
    ):
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == not_serving
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        assert next(watch) == not_serving
        command = [BIN / "tensoryard", "--address", recovering.address, "health"]
        health = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
        assert (health.returncode, "NOT_SERVING" in health.stderr) == (1, True)
        assert yard.server_info().recovering
        with pytest.raises(tensoryard.UnavailableError, match="still recovering"):
            yard.containers(timeout=0.3)

        threading.Timer(0.2, recovering.release).start()
        assert yard.container().variable("counter")[0] == WRITES
        assert next(watch) == serving


def test_a_signal_stops_a_recovery(recovering):
    recovering.process.send_signal(signal.SIGTERM)
    wait_until(lambda: recovering.process.poll() == 0)
