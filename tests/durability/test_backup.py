"""Backup and restore, from Python and the command line."""

import json
import signal
import struct
import subprocess
import threading

import numpy as np
import pytest

import tensoryard
from tests.support import sample_state
from tests.support.daemons import freeze
from tests.support.polling import wait_until
from tests.support.resource_contents import everything
from tests.support.restored import as_restored
from tools.daemon import BIN, Daemon, clean_environment


@pytest.fixture
def saved(box, tmp_path):
    """A backup of several frames, of `box` as it was with a variable of ones."""
    box.variable("v", np.ones(300_000, np.float32))
    box.backup(tmp_path / "box.backup")
    return tmp_path / "box.backup"


def test_everything_comes_back_on_another_daemon_and_stays(yard, box, tmp_path):
    sample_state.create_all(yard, box)
    sample_state.change_all(yard, box)
    made = box.backup(tmp_path / "b")
    assert made == tensoryard.BackupInfo(
        "box", len(box.resources()), (tmp_path / "b").stat().st_size
    )
    with Daemon() as daemon, tensoryard.connect(daemon.address) as other:
        assert other.restore(tmp_path / "b") == made
        assert other.container("a/b").restore(str(tmp_path / "b")).container == "a/b"
        daemon.restart()
        for name in ("box", "a/b"):
            assert everything(other.container(name)) == as_restored(everything(box))


def test_a_restore_replaces_the_container_and_open_objects_follow(yard, box, saved):
    variable, extra = box.variable("v"), box.variable("extra", 1)
    variable[:5] = 7
    yard.container("copy").restore(saved)
    box.restore(saved)
    assert variable[0] == 1
    with pytest.raises(tensoryard.NotFoundError):
        extra.read()
    variable[:5] = 8
    assert yard.container("copy").variable("v")[0] == 1


@pytest.mark.parametrize("level", ["memory", "journal"])
def test_a_backup_under_writes_is_one_instant(level, tmp_path):
    with Daemon(f"--durability={level}") as daemon, tensoryard.connect(daemon.address) as yard:
        box, keys = yard.container("box"), np.arange(0, 40_000, 100)
        layout = {"key_dtype": "int64", "value_dtype": "int64", "value_shape": 64}
        tables = [box.table(name, **layout) for name in "ab"]
        for table in tables:
            table.insert(np.arange(40_000), np.zeros((40_000, 64), np.int64))
        steps, stop = [0], threading.Event()

        def write():
            while not stop.is_set():
                steps.append(steps[-1] + 1)
                for table in tables:
                    table.insert(keys, np.full((len(keys), 64), steps[-1]))

        writer = threading.Thread(target=write)
        writer.start()
        try:
            for _ in range(4):
                first = steps[-1] - 1
                box.backup(tmp_path / "b")
                copy = yard.container("copy")
                copy.restore(tmp_path / "b")
                (a,), (b,) = (np.unique(copy.table(name).find(keys)) for name in "ab")
                assert first <= b <= a <= b + 1
        finally:
            stop.set()
            writer.join()


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda data: data[:-1], tensoryard.DataLossError, "cut short"),
        (lambda data: data[: len(data) // 2], tensoryard.DataLossError, "cut short"),
        (lambda data: b"", tensoryard.DataLossError, "empty"),
        (lambda data: data + data, tensoryard.DataLossError, "more bytes follow"),
        (lambda data: data[:-900] + b"?" + data[-899:], tensoryard.DataLossError, "altered"),
        (lambda data: b"\x1f\x8b" + data, tensoryard.InvalidArgumentError, "unpack it first"),
        (
            lambda data: data[:18] + struct.pack("<I", 4) + data[22:],
            tensoryard.FailedPreconditionError,
            "format 4, which is newer than format 3",
        ),
    ],
)
def test_a_bad_file_changes_nothing(yard, box, saved, spoil, error, words):
    saved.write_bytes(spoil(saved.read_bytes()))
    box.variable("v")[0] = 2
    before, used = everything(box), yard.server_info().memory_used_bytes
    for name in ("box", "new"):
        with pytest.raises(error, match=words):
            yard.container(name).restore(saved)
    assert everything(box) == before
    assert [container.name for container in yard.containers()] == ["box"]
    wait_until(lambda: yard.server_info().memory_used_bytes < used + 10_000)


def test_a_restore_brings_the_durability_along_unless_there_is_one(tmp_path):
    with Daemon("--durability=memory") as daemon, tensoryard.connect(daemon.address) as yard:
        yard.container("box").set_durability("sync")
        yard.container("box").variable("v", 1)
        yard.container("box").backup(tmp_path / "b")
        yard.container("own").set_durability("journal")
        for name in ("own", "new"):
            yard.container(name).restore(tmp_path / "b")
        daemon.restart()
        found = {info.name: (info.durability, info.resource_count) for info in yard.containers()}
        assert found == {"box": ("sync", 1), "own": ("journal", 1), "new": ("sync", 1)}


def test_a_restore_never_lowers_the_durability(yard, box, tmp_path):
    box.variable("v", 1)
    box.set_durability("memory")
    box.backup(tmp_path / "b")
    box.set_durability(None)
    box.restore(tmp_path / "b")
    assert box.info().durability == "journal"


def test_a_restore_that_does_not_fit_changes_nothing(saved):
    with Daemon("--memory-limit=1MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        with pytest.raises(tensoryard.ResourceExhaustedError, match="--memory-limit"):
            yard.restore(saved)
        assert yard.containers() == []


def test_a_failed_backup_leaves_the_old_file(yard, saved):
    before = saved.read_bytes()
    with pytest.raises(tensoryard.NotFoundError, match='"typo" does not exist'):
        yard.container("typo").backup(saved)
    assert [file.read_bytes() for file in saved.parent.iterdir()] == [before]
    with pytest.raises(FileNotFoundError):
        yard.restore(saved.parent / "missing")


def test_a_transfer_times_out_on_a_daemon_that_hangs(daemon, box, saved):
    freeze(daemon.process)
    try:
        for transfer in (box.backup, box.restore):
            with pytest.raises(tensoryard.DeadlineExceededError):
                transfer(saved, timeout=0.2)
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_an_interrupted_backup_leaves_no_file(daemon, box, tmp_path):
    box.variable("v", dtype="int8", shape=500 << 20)
    command = [BIN / "tensoryard", "--address", daemon.address, "backup", "box", tmp_path / "b"]
    with subprocess.Popen(command, env=clean_environment()) as process:
        wait_until(lambda: any(tmp_path.iterdir()))
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert not any(tmp_path.iterdir())


def test_the_command_line(cli, yard, box, saved):
    assert cli("backup", "box", "b").stdout == 'backed up container "box": 1 resource, 1.1 MiB\n'
    box.reset()
    assert json.loads(cli("--json", "restore", "b").stdout)["container"] == "box"
    cli("restore", "python", str(saved))
    command = f"$0 --address {yard.address}"
    pipeline = f"set -o pipefail; {command} backup box - | {command} restore piped -"
    subprocess.run(
        ["bash", "-c", pipeline, BIN / "tensoryard"], check=True, env=clean_environment()
    )
    for name in ("python", "piped"):
        assert everything(yard.container(name)) == everything(box) != {}
    saved.write_bytes(saved.read_bytes()[:1000] + bytes(5_000_000))
    assert "DATA_LOSS: the backup is altered" in cli("restore", str(saved), code=1).stderr
    assert "missing: cannot open it" in cli("restore", "box", "missing", code=1).stderr
    assert "NOT_FOUND" in cli("backup", "typo", "b", code=1).stderr
