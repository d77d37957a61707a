"""`tensoryard.start`: a daemon that belongs to one program."""

import concurrent.futures
import io
import multiprocessing
import os
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import tensoryard
from tests.support.credentials import token_of, write_tokens
from tests.support.polling import wait_until
from tools.daemon import BIN


@pytest.fixture(autouse=True)
def programs_on_the_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}:{os.environ['PATH']}")


def folder_of(address):
    return Path(address.removeprefix("unix:")).parent


def pid_of(yard):
    return yard._daemon._process.pid


def listening_sockets(pid):
    """The local address of each socket on which the process listens."""
    own = {os.readlink(link) for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = {
        name: [line.split() for line in Path(f"/proc/net/{name}").read_text().splitlines()[1:]]
        for name in ("unix", "tcp", "tcp6")
    }
    unix = [(row[6], row[7]) for row in rows["unix"] if row[3] == "00010000"]
    tcp = [(row[9], row[1]) for row in rows["tcp"] + rows["tcp6"] if row[3] == "0A"]
    return [address for inode, address in unix + tcp if f"socket:[{inode}]" in own]


def count_and_close(yard):
    yard.container("box").variable("v").assign_add(1)
    yard.close()


def test_only_its_user_can_reach_it_and_nothing_of_it_stays(monkeypatch):
    monkeypatch.setenv("TENSORYARD_LISTEN", "127.0.0.1:0")
    monkeypatch.setenv("TENSORYARD_HTTP", "127.0.0.1:0")
    monkeypatch.setenv("TENSORYARD_TLS", "1")
    with tensoryard.start() as yard:
        assert yard.container("box").variable("v", 3).read() == 3
        folder, pid = folder_of(yard.address), pid_of(yard)
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert listening_sockets(pid) == [str(folder / "socket")]
    assert (folder.exists(), Path(f"/proc/{pid}").exists()) == (False, False)


def test_a_data_folder_lasts_through_a_kill_and_a_stop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with tensoryard.start("data") as yard:
        variable = yard.container("box").variable("v", 3)
        monkeypatch.chdir("/")
        before = pid_of(yard)
        yard.restart()
        variable.assign_add(1)
        assert pid_of(yard) != before
    with tensoryard.start(tmp_path / "data") as yard:
        assert yard.container("box").variable("v").read() == 4
        with pytest.raises(tensoryard.FailedPreconditionError, match=str(tmp_path)):
            tensoryard.start(tmp_path / "data")


def test_it_takes_the_daemons_flags():
    flags = {"memory_limit": "64MiB", "quota": ["a=1MiB", "b=2MiB"], "shared_memory": False}
    with tensoryard.start(**flags, listen="127.0.0.1:0") as yard:
        assert yard.address.startswith("127.0.0.1:")
        with pytest.raises(tensoryard.ResourceExhaustedError, match='MiB for "b"'):
            yard.container("b").variable("v", bytes(3 << 20))
    with pytest.raises(tensoryard.InvalidArgumentError, match="--memory-limt"):
        tensoryard.start(memory_limt="1GiB")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_can_use_the_client_and_cannot_stop_the_daemon(method):
    with tensoryard.start() as yard:
        variable = yard.container("box").variable("v", 0)
        worker = multiprocessing.get_context(method).Process(target=count_and_close, args=(yard,))
        worker.start()
        worker.join()
        assert (worker.exitcode, variable.read()) == (0, 1)


def test_it_outlasts_the_thread_that_has_started_it():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        yard = pool.submit(tensoryard.start).result()
    with yard:
        threading.Event().wait(0.5)
        assert yard.container("box").variable("v", 1).read() == 1


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGINT, None])
def test_it_ends_with_its_parent(end):
    script = """
import sys, tensoryard
yard = tensoryard.start()
print(yard.address, yard._daemon._process.pid, flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", script], text=True, **pipes) as parent:
        address, pid = parent.stdout.readline().split()
        assert folder_of(address).exists()
        if end:
            parent.send_signal(end)
    wait_until(lambda: not folder_of(address).exists())
    wait_until(lambda: not Path(f"/proc/{pid}/fd/1").exists())


def test_without_a_daemon_the_error_says_how_to_get_one(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(tensoryard.FailedPreconditionError, match="make wheel"):
        tensoryard.start()


def test_the_programs_own_exit_handler_still_finds_the_daemon():
    script = """
import atexit, tensoryard
atexit.register(lambda: print(variable.read()))
variable = tensoryard.start(timeout=3).container("box").variable("v", 7)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "7\n"


def test_a_closed_stderr_does_not_stop_the_log_from_being_read(monkeypatch):
    closed = io.StringIO()
    closed.close()
    monkeypatch.setattr(sys, "stderr", closed)
    with tensoryard.start(log_level="debug", timeout=5) as yard:
        for _ in range(200):  # Each failure logs its long name, which soon fills a pipe.
            with pytest.raises(tensoryard.NotFoundError):
                yard.container("box").table("t" * 1000)


def test_it_takes_a_token_and_names_an_empty_argument(tmp_path):
    write_tokens(tmp_path / "tokens", root="admin:*")
    with tensoryard.start(tokens=tmp_path / "tokens", token=token_of("root")) as yard:
        assert yard.containers() == []
    for name in ("data_dir", "quota"):
        with pytest.raises(tensoryard.InvalidArgumentError, match=f"{name} is empty"):
            tensoryard.start(**{name: ""})
