"""Starting, finding and stopping the daemon."""

import signal
import subprocess
import threading

import numpy as np
import pytest

import tensoryard
from tests.support.daemons import run_server
from tools.daemon import Daemon


def test_the_default_address_is_on_loopback():
    assert "127.0.0.1:7470" in run_server("--help").stdout


def test_a_taken_port_is_a_clear_failure(daemon, tmp_path):
    result = run_server(TENSORYARD_LISTEN=daemon.address, TENSORYARD_DATA_DIR=str(tmp_path))
    assert result.returncode == 1
    assert f"cannot listen on {daemon.address}: the port is already in use" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    "flag",
    [
        "--listen=7470",
        "--listen=::1:0",
        "--listen=127.0.0.1:70000",
        "--memory-limit=lots",
        "--max-message-size=2GiB",
        "--durability=always",
        "--checkpoint-threshold=0",
    ],
)
def test_a_bad_flag_is_named(flag):
    result = run_server("--listen=127.0.0.1:0", flag)
    assert result.returncode == 2
    assert flag.partition("=")[0] in result.stderr


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_under_load(stop):
    with Daemon("--log-level=info", stderr=subprocess.PIPE) as daemon:
        yard = tensoryard.connect(daemon.address, timeout=3)
        yard.raw_ops.MutableHashTableV2(key_dtype="int64", value_dtype="int64")  # Opens a scope.
        variable = yard.container().variable("v", np.zeros(1 << 20))
        errors = []

        def write():
            try:
                while True:
                    variable.assign_add(np.ones(1 << 20))
            except tensoryard.Error as error:
                errors.append(type(error))

        writers = [threading.Thread(target=write) for _ in range(3)]
        for writer in writers:
            writer.start()
        daemon.process.send_signal(stop)
        assert daemon.process.wait(20) == 0
        for writer in writers:
            writer.join()
        assert errors == [tensoryard.UnavailableError] * 3
        assert f"stopping on {stop.name}" in daemon.process.stderr.read()


def test_a_size_may_have_a_fraction():
    with Daemon("--memory-limit=1.5Gi", "--quota=a=0.25 GB") as daemon:
        assert tensoryard.connect(daemon.address).server_info().memory_limit_bytes == 3 << 29
