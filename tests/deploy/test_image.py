"""Builds the image on a bare Debian, and runs it. It needs root, but no container engine."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tensoryard
from tests.deploy.commands import run, run_readme
from tools.daemon import ROOT, clean_environment
from tools.ports import free_port

pytestmark = pytest.mark.timeout(3600)


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    """The start of its command, for a store that has the image."""
    folder = tmp_path_factory.mktemp("image")
    command = [
        "env",
        "BUILDAH_ISOLATION=chroot",
        "buildah",
        "--storage-driver=vfs",
        f"--root={folder}/store",
        f"--runroot={folder}/run",
    ]
    run("debootstrap", "--variant=minbase", "bookworm", folder / "debian")
    run("sh", "-c", "rm -r var/cache/apt/archives/*.deb var/lib/apt/lists/*", cwd=folder / "debian")
    base = run(*command, "from", "scratch").strip()
    run(*command, "add", base, folder / "debian", "/")
    run(*command, "commit", "--rm", base, "bare")
    run(
        *command,
        "bud",
        "--format=docker",
        "--pull-never",
        "--build-arg=BASE=localhost/bare",
        "--file=deploy/Dockerfile",
        "--tag=tensoryard",
        ROOT,
        cwd=ROOT,
    )
    print(run(*command, "images"))
    yield command
    run("rm", "-rf", folder)


def descendant(pid, name):
    parents = {pid}
    for line in run("ps", "-eo", "pid=,ppid=,comm=", "--forest").splitlines():
        child, parent, command = line.split(maxsplit=2)
        if int(parent) in parents:
            parents.add(int(child))
            if command.endswith(name[:15]):
                return int(child)
    raise AssertionError(f"{name} is not running")


def test_it_writes_stops_cleanly_and_reads_back_from_its_volume(buildah, tmp_path):
    config = json.loads(run(*buildah, "inspect", "--type=image", "tensoryard"))["Docker"]["config"]
    assert (config["Volumes"], config["StopSignal"]) == ({"/data": {}}, "SIGTERM")
    volume, address = tmp_path / "volume", f"127.0.0.1:{free_port()}"
    volume.mkdir()
    os.chown(volume, 7470, 7470)

    def inside(*options):
        container = run(*buildah, "from", "--pull-never", "tensoryard").strip()
        # Buildah would mount a scratch folder for the declared volume, in place of ours.
        run(*buildah, "config", "--volume=/data-", container)
        return [*buildah, "run", f"--env=TENSORYARD_ADDRESS={address}", *options, container, "--"]

    def is_healthy():
        kind, *check = config["Healthcheck"]["Test"]
        assert kind == "CMD"
        return subprocess.run([*tools, *check], env=clean_environment()).returncode == 0

    @contextlib.contextmanager
    def serving():
        start = inside(
            f"--volume={volume}:/data",
            f"--env=TENSORYARD_LISTEN={address}",
            "--env=TENSORYARD_HTTP=127.0.0.1:0",
        )
        with subprocess.Popen(
            [*start, *config["Entrypoint"]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        ) as container:
            assert "listening on" in container.stdout.readline()
            daemon = descendant(container.pid, "tensoryard-server")
            try:
                assert "Uid:\t7470\t7470" in Path(f"/proc/{daemon}/status").read_text()
                assert is_healthy()
                yield
            finally:
                os.kill(daemon, signal.SIGTERM)
        assert container.returncode == 0

    tools = inside()
    # The image's own addresses are beyond loopback. With this folder it could not get to listen.
    refused = subprocess.run(
        [*tools, *config["Entrypoint"], "--data-dir=/dev/null/data"], capture_output=True, text=True
    )
    assert "--allow-anonymous" in refused.stderr
    assert run(*tools, "sh", "-c", "stat -c %u /data; command -v g++ bazel || true") == "7470\n"
    with serving():
        run_readme(address, sys.executable, shlex.join([*tools, "tensoryard"]), tmp_path)
    assert not is_healthy()
    with serving(), tensoryard.connect(address) as yard:
        assert yard.container("ads").table("users").find(8).tolist() == [3, 4]
