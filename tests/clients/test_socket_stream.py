"""The Python client's own connections, and the ways on which it leaves them to grpcio."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensoryard
from tensoryard._transport._blocking_transport import _socket_opener
from tensoryard._transport._credentials import Credentials
from tests.support.daemons import freeze
from tests.support.polling import wait_until
from tests.support.relay import Relay
from tools.daemon import Daemon


def round_trip(box, size):
    value = np.random.default_rng(size).integers(0, 256, size, np.uint8)
    variable = box.variable(f"v{size}", value)
    assert np.array_equal(variable.read(), value)
    variable.delete()


def test_messages_of_any_size_survive_any_division_into_packets(yard):
    chance = random.Random(1)

    def piece():
        return chance.choice([1, 2, 4, 7, 9, 13, 100, 5000, 1 << 16])

    with contextlib.closing(Relay(yard.address, piece)) as relay:
        with tensoryard.connect(relay.address) as relayed:
            for size in [0, 1, *(int(2 ** chance.uniform(2, 21)) for _ in range(60))]:
                round_trip(relayed.container("sizes"), size)
        assert relay.our_connections == 1


def test_a_request_can_pass_the_windows_and_have_thousands_of_parts():
    with (
        Daemon("--durability=memory") as daemon,
        contextlib.closing(Relay(daemon.address)) as relay,
        tensoryard.connect(relay.address) as relayed,
    ):
        table = relayed.container("parts").table(
            "t", key_dtype="int64", value_dtype="int64", value_shape=[2000]
        )
        rows = np.arange(2000 * 2000).reshape(2000, 2000)
        with relayed.batch() as batch:
            for key, row in enumerate(rows):
                batch.insert(table, key, row)
        assert np.array_equal(table.find(np.arange(2000)), rows)
        assert relay.our_connections == 1


def test_a_connection_goes_on_past_the_largest_window():
    with (
        Daemon("--durability=memory") as daemon,
        contextlib.closing(Relay(daemon.address)) as relay,
    ):
        box = tensoryard.connect(relay.address, timeout=20).container()
        table = box.table("t", key_dtype="int64", value_dtype="int8", value_shape=[1 << 20])
        for _ in range(2200 // 8):
            assert table.find(np.arange(8)).nbytes == 8 << 20
        assert relay.our_connections == 1


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64", "complex128"])
@pytest.mark.parametrize("count", [1, 3, 1001])
def test_results_are_aligned_writable_and_the_callers_own(box, dtype, count):
    table = box.table("t", key_dtype="int64", value_dtype=dtype, value_shape=[7])
    first, second = table.find(np.arange(count)), table.find(np.arange(count))
    assert first.flags.aligned
    first += 1
    assert not second.any()
    assert not table.find(np.arange(count)).any()
    assert (first == 1).all()


def test_an_idle_connection_answers_pings():
    with Daemon("--client-timeout=2") as daemon, contextlib.closing(Relay(daemon.address)) as relay:
        steps = tensoryard.connect(relay.address).container().variable("steps", 1)
        time.sleep(3.5)
        assert steps.read() == 1
        assert relay.our_connections == 1


def test_a_write_applies_once_where_only_grpcio_gets_through(yard):
    with (
        contextlib.closing(Relay(yard.address, drops_ours=True)) as relay,
        tensoryard.connect(relay.address) as relayed,
    ):
        steps = relayed.container("dropped").variable("steps", 0)
        for _ in range(20):
            steps.assign_add(1)
        assert steps.read() == 20
        assert relay.our_connections == 1


def test_it_does_not_go_round_a_proxy(monkeypatch):
    plain = Credentials("", False, None, None, None, "")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("grpc_proxy", "http://127.0.0.1:1")
    assert _socket_opener("127.0.0.1:2", plain, suspends=False) is None
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert _socket_opener("127.0.0.1:2", plain, suspends=False) is not None


@pytest.mark.parametrize("length", [119, 120, 121, 247, 248, 1000])
def test_a_token_of_any_length_goes_along(tmp_path, length):
    (tmp_path / "tokens").write_text(f"long {'t' * length} admin:*\n")
    with (
        Daemon(f"--tokens={tmp_path}/tokens") as daemon,
        tensoryard.connect(daemon.address, token="t" * length) as yard,
    ):
        round_trip(yard.container(), 10)
        assert yard._connection._caller._outages == 0


def test_a_send_to_a_daemon_that_has_stalled_times_out():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        table = yard.container().table("t", key_dtype="int64", value_dtype="int64")
        freeze(daemon.process)
        with pytest.raises(tensoryard.DeadlineExceededError):
            table.remove(np.arange(4 << 20), timeout=0.3)
        daemon.process.send_signal(signal.SIGCONT)
        assert len(table) == 0


def test_a_forked_child_does_not_keep_a_dead_parents_wait_alive(box, yard):
    staged = box.staging_map("m", ["int64"])
    script = f"""
import os, sys, tensoryard
staged = tensoryard.connect({yard.address!r}).container({box.name!r}).staging_map("m")
len(staged)
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
staged.pop()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE) as parent:
        wait_until(lambda: staged.stats().waiting == 1)
        os.kill(parent.pid, signal.SIGKILL)
        wait_until(lambda: staged.stats().waiting == 0)


def test_a_send_that_is_cut_short_raises_no_sigpipe():
    script = """
import os, signal, sys, numpy, tensoryard
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
box = tensoryard.connect(sys.argv[1]).container()
table = box.table("t", key_dtype="int64", value_dtype="int8")
keys = numpy.arange(4 << 20)
for _ in range(5):  # Until the window is larger than the socket's buffers.
    table.remove(keys)
os.kill(int(sys.argv[2]), signal.SIGSTOP)
try:
    table.remove(keys, timeout=0.3)
except tensoryard.DeadlineExceededError:
    print("timed out")
"""
    with Daemon("--durability=memory") as daemon:
        command = [sys.executable, "-c", script, daemon.address, str(daemon.process.pid)]
        assert subprocess.check_output(command, text=True) == "timed out\n"


def test_closing_the_client_cancels_a_call_that_waits(box, yard):
    staged = box.staging_map("m", ["int64"])
    other = tensoryard.connect(yard.address)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(other.container(box.name).staging_map("m").pop)
        wait_until(lambda: staged.stats().waiting == 1)
        other.close()
        assert isinstance(waiting.exception(), tensoryard.CancelledError)
