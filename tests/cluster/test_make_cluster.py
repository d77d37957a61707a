"""What `make cluster` runs."""

import contextlib
import signal
import subprocess
import sys

import tensoryard
from tools.daemon import ROOT
from tools.ports import free_port_range


@contextlib.contextmanager
def running(*flags):
    command = [sys.executable, "-m", "tools.cluster", *flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        try:
            line = next(line for line in process.stdout if "listening on" in line)
            yield tensoryard.connect(line.split()[-1])
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def test_it_starts_four_daemons_and_keeps_their_data(tmp_path):
    flags = f"--port={free_port_range(10) + 2}", f"--data-dir={tmp_path}"
    for value in (1, 2):
        with running(*flags) as yard:
            assert [len(shard.daemons) for shard in yard.cluster_info().shards] == [2, 2]
            assert yard.container().variable("v", value).read() == 1
