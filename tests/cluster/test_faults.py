"""A short run of `make cluster-test`, and proof that its checker can fail."""

import subprocess

import pytest

from tests.cluster.workload import check_history
from tools import loopback_only
from tools.daemon import ROOT


@pytest.mark.slow
def test_a_cluster_comes_through_kills_pauses_partitions_and_mistakes():
    faults = "kill a primary", "pause a primary", "cut a primary from etcd", "kill one of etcd"
    faults += "cut a standby from all", "kill a whole shard", "fill a primary's disk"
    faults += "put back a stale folder in a shard that is down", "put back an old etcd"
    flags = ["--faults=9", "--lease=2", "--seed=1", *(f"--only={name}" for name in faults)]
    command = loopback_only.command("tests.cluster.faults", *flags)
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "9 faults of 9 kinds" in result.stdout


def test_the_checker_rejects_a_stale_read_and_a_doubled_write():
    writes = [("v", "write", 5, 0, 10), ("v", "add", 1, 20, 30)]
    for value, start, code in ((6, 40, 0), (5, 25, 0), (5, 40, 1), (7, 40, 1)):
        assert check_history([*writes, ("v", "read", value, start, 50)]).returncode == code
