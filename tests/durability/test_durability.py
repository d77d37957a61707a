"""What each level keeps, and what checkpoints free."""

import signal
import subprocess
import threading

import numpy as np
import pytest

import tensoryard
from tests.crash.run import CrashTest
from tests.support import sample_state
from tests.support.daemons import run_server
from tests.support.disk import Disk
from tests.support.polling import wait_until
from tests.support.resource_contents import everything
from tools.daemon import BIN, Daemon, clean_environment

MIB = 1 << 20


def folder_bytes(daemon):
    """With the blocks that are allocated ahead."""
    usage = subprocess.run(["du", "-sk", daemon.data_dir], capture_output=True, text=True).stdout
    return int(usage.split()[0]) << 10


def test_a_short_crash_test(tmp_path):
    test = CrashTest(tmp_path, seed=1, allowed_loss=60)  # `make crash-test` holds it to a second.
    test.run(kills=20)
    assert test.counts["power cuts that dropped bytes"] > 0
    assert test.counts["kills during a checkpoint"] > 0


@pytest.mark.parametrize("checkpoints", [(), (0,), (1,), (0, 1)])
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_every_type_of_effect_survives_a_restart(checkpoints, how):
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("box")
        for step, write in enumerate((sample_state.create_all, sample_state.change_all)):
            write(yard, box)
            if step in checkpoints:
                yard.checkpoint()
        before, handles = everything(box), [info.handle for info in box.resources()]
        daemon.stop(how)
        daemon.start()
        assert everything(box) == before
        assert [info.handle for info in box.resources()] == handles
        assert box.table("static").find([1]).tolist() == [2]
        with pytest.raises(tensoryard.FailedPreconditionError):
            box.table("never filled").find([1])
        with pytest.raises(tensoryard.InvalidArgumentError, match="reserved"):
            box.table("dense").find([[0, 1]])


def test_the_default_folder_is_named_in_the_log_and_takes_one_daemon(tmp_path):
    command = [BIN / "tensoryard-server", "--listen=127.0.0.1:0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, env=clean_environment(), **pipes) as first:
        try:
            assert "listening" in first.stdout.readline()
            folder = tmp_path / "tensoryard-data"
            assert f"data folder {folder}, durability journal" in first.stderr.readline()
            for flag in ("--listen=127.0.0.1:0", "--verify"):
                second = run_server(flag, f"--data-dir={folder}/")
                assert second.returncode == 1
                assert f"{folder} is in use by another daemon" in second.stderr
        finally:
            first.kill()


@pytest.mark.parametrize("default", ["memory", "journal"])
def test_a_container_keeps_its_own_durability(default):
    with Daemon(f"--durability={default}") as daemon, tensoryard.connect(daemon.address) as yard:
        for name in ("memory", "journal", "sync", "default"):
            yard.container(name).variable("before", 1)
            yard.container(name).set_durability(None if name == "default" else name)
            yard.container(name).variable("after", 2)
        yard.raw_ops.MutableHashTableV2(key_dtype="int64", value_dtype="int64")  # Private.
        for _ in range(2):
            daemon.restart()
            found = {c.name: (c.durability, c.resource_count) for c in yard.containers()}
            kept = {"default": ("journal", 2)} if default == "journal" else {}
            assert found == {
                "memory": ("memory", 0),
                "journal": ("journal", 2),
                "sync": ("sync", 2),
                **kept,
            }
            yard.checkpoint()


def test_the_flag_alone_discards_nothing():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        stored = yard.container("stored").variable("v", 1)
        daemon.restart("--durability=memory")
        stored.assign_add(1)
        yard.container("new").variable("v", 1)
        yard.checkpoint()
        daemon.restart("--durability=sync")
        assert stored.read() == 2
        assert [(c.name, c.durability) for c in yard.containers()] == [("stored", "sync")]


def test_a_power_cut_takes_from_journal_only_what_it_had_no_time_to_sync(tmp_path):
    disk = Disk(tmp_path)
    with disk.daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        syncs = yard.server_info().sync_count
        variable = yard.container().variable("v", 1)
        wait_until(lambda: yard.server_info().sync_count > syncs)
        daemon.stop()
        disk.cut_power()
        daemon.start()
        variable.assign_add(1)
        assert daemon.stop(signal.SIGTERM) == 0
        disk.cut_power()
        daemon.start()
        assert variable.read() == 2


def test_zeros_in_place_of_an_unsynced_tail_are_no_damage_after_a_power_cut(tmp_path):
    disk = Disk(tmp_path)
    with disk.daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        variable = yard.container().variable("v", 1)
        yard.checkpoint()
        variable.assign(2)
        daemon.stop()
        log = max(disk.data.glob("journal/*.journal"))
        size = log.stat().st_size
        lost = disk.cut_power()
        with log.open("ab") as file:
            file.truncate(size)
        daemon.start()
        assert variable.read() == (1 if lost else 2)


def test_sync_writers_of_one_table_share_their_syncs():
    with Daemon("--durability=sync") as daemon, tensoryard.connect(daemon.address) as yard:
        table = yard.container().table("t", key_dtype="int64", value_dtype="int64")
        syncs = yard.server_info().sync_count
        writers = [
            threading.Thread(target=lambda i=i: [table.insert([i], [n]) for n in range(100)])
            for i in range(16)
        ]
        for writer in writers:
            writer.start()
        for writer in writers:
            writer.join()
        assert 100 <= yard.server_info().sync_count - syncs < 1600


def test_endless_overwrites_keep_the_folder_in_proportion():
    with (
        Daemon("--checkpoint-threshold=4MiB") as daemon,
        tensoryard.connect(daemon.address) as yard,
    ):
        table = yard.container().table("t", key_dtype="int64", value_dtype="int8", value_shape=4096)
        keys = np.arange(256)

        def has_caught_up():
            table.remove([-1])  # It is never idle.
            return yard.server_info().disk_used_bytes < 30 * MIB

        for step in range(400):
            table.insert(keys + step % 4 * 256, np.full((256, 4096), step % 100, np.int8))
            if step % 50 == 0:
                wait_until(has_caught_up)
        wait_until(lambda: folder_bytes(daemon) < 8 * MIB)
        daemon.restart()
        assert table.find([0, 1023])[:, 0].tolist() == [96, 99]


@pytest.mark.parametrize("how", ["delete", "reset", "lower", "remove rows", "abandon an import"])
def test_what_is_gone_stays_gone_and_its_space_comes_back(how):
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        kept = yard.container("other").variable("kept", np.ones(MIB, np.int16))
        box = yard.container("box")
        table = box.table("t", key_dtype="int64", value_dtype="int8", value_shape=4096)
        rows = np.arange(5000), np.ones((5000, 4096), np.int8)

        def pages():
            yield rows
            yard.checkpoint()
            assert folder_bytes(daemon) > 20 * MIB
            raise KeyError

        if how == "abandon an import":
            with pytest.raises(KeyError):
                table.replace_pages(pages())
        else:
            table.insert(*rows)
            yard.checkpoint()
            table.insert(*rows)
            {
                "delete": table.delete,
                "reset": box.reset,
                "lower": lambda: box.set_durability("memory"),
                "remove rows": lambda: table.remove(rows[0]),
            }[how]()
        wait_until(lambda: folder_bytes(daemon) < 3 * MIB)
        daemon.restart()
        assert [info.size for info in box.resources()] == ([0] if " " in how else [])
        assert kept.read().sum() == MIB


def test_small_records_that_are_slow_to_replay_bring_on_a_checkpoint():
    with (
        Daemon("--checkpoint-threshold=1MiB") as daemon,
        tensoryard.connect(daemon.address) as yard,
    ):
        variable = yard.container().variable("v", dtype="int64", shape=MIB)
        for step in range(40):
            variable[:] = step
        wait_until(lambda: yard.server_info().checkpoint_count > 0)


def test_a_checkpoint_does_not_rewrite_what_is_unchanged():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        cold = yard.container().variable("cold", np.ones(8 * MIB, np.int8))
        hot = yard.container().variable("hot", 0)
        files = set()
        for _ in range(3):
            hot.assign_add(1)
            yard.checkpoint()
            files |= {f.name for f in daemon.data_dir.rglob("*.sst") if f.stat().st_size > MIB}
            daemon.restart()
        assert len(files) == 1
        assert (cold.read().sum(), hot.read()) == (8 * MIB, 3)


def test_more_data_than_the_memory_limit_is_refused_by_name():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        variable = yard.container().variable("v", np.ones(8 * MIB, np.int8))
        daemon.stop()
        refused = run_server(
            "--listen=127.0.0.1:0", f"--data-dir={daemon.data_dir}", "--memory-limit=4MiB"
        )
        assert refused.returncode == 1
        assert "over the memory limit of 4.0 MiB; raise --memory-limit" in refused.stderr
        daemon.start()
        assert variable.read().sum() == 8 * MIB
