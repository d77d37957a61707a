"""What a released cluster stored still opens. `python -m` on this, with a folder, writes one."""

import base64
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import tensoryard
from tests.cluster.operators import advice, etcdctl
from tests.support import sample_state
from tests.support.resource_contents import everything
from tools.cluster import Cluster, Etcd
from tools.daemon import ROOT

SAMPLE = sample_state.SAMPLES["format-1-sharded"]


def saved_number(cluster):
    """What --restore-etcd takes. A daemon says it once etcd is empty."""
    etcdctl(cluster.etcd, "del", "--prefix", "/tensoryard/")
    cluster.daemons[0].start()
    number = int(advice(cluster, r"has state (\d+)")[1])
    cluster.daemons[0].stop()
    return number


def write_fixture(folder):
    """The folders of two killed shards, etcd's keys, and a backup."""
    folder.mkdir()
    with Cluster("ab", "--etcd-lease=2") as cluster:
        yard = tensoryard.connect(cluster.address)
        for write in SAMPLE:
            write(yard, yard.container("sample"))
        yard.container("sample").backup(folder / "sample.backup")
        time.sleep(1)  # Until they have saved the last state.
        for daemon in cluster.daemons:
            daemon.stop()
        dump = etcdctl(cluster.etcd, "get", "--prefix", "/tensoryard/", "--write-out=json")
        kept = [each for each in json.loads(dump)["kvs"] if "lease" not in each]
        for daemon in cluster.daemons:
            archive = folder / daemon.data_dir.name
            shutil.make_archive(archive, "xztar", daemon.data_dir, owner="root", group="root")
        stored = {
            "number": saved_number(cluster),
            "keys": {each["key"]: each["value"] for each in kept},
        }
        (folder / "etcd.json").write_text(json.dumps(stored, indent=1))


@pytest.mark.parametrize(
    "fixture", sorted((ROOT / "tests/fixtures").glob("cluster-*")), ids=lambda path: path.name
)
@pytest.mark.parametrize("source", ["etcd's keys", "the saved state"])
def test_what_an_earlier_cluster_stored_opens_whole(fixture, source, tmp_path):
    etcd, stored = Etcd(tmp_path), json.loads((fixture / "etcd.json").read_text())
    with Cluster("", "--etcd-lease=2", folder=tmp_path, etcd=etcd) as cluster:
        for name in ("a-0", "b-1"):
            (tmp_path / name).mkdir()
            archive = fixture / f"{name}.tar.xz"
            subprocess.run(["tar", "-xf", archive, "-C", tmp_path / name], check=True)
        if source == "etcd's keys":
            for key, value in stored["keys"].items():
                etcdctl(etcd, "put", base64.b64decode(key), input=base64.b64decode(value))
            for saved in tmp_path.glob("*/STATE"):
                saved.unlink()
        cluster.add("a", f"--restore-etcd={stored['number']}")
        cluster.add("b")
        cluster.wait_until_whole()
        yard = tensoryard.connect(cluster.address)
        for write in SAMPLE:
            write(yard, yard.container("fresh"))
        yard.container("restored").restore(fixture / "sample.backup")
        for name in ("sample", "restored"):
            assert everything(yard.container(name)) == everything(yard.container("fresh"))


if __name__ == "__main__":
    write_fixture(Path(sys.argv[1]))
