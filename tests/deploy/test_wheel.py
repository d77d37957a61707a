"""Runs the wheel and the tarball on other Debians, as an ordinary user. It needs root."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tensoryard
from tests.deploy.commands import run, run_readme
from tools.daemon import ROOT, Daemon

pytestmark = pytest.mark.timeout(1800)
USER = 1234
# Runs its arguments in the root "$0", with mounts that no other process sees.
ENTER = f"""mount --rbind /dev "$0/dev" && mount --rbind /proc "$0/proc" &&
exec chroot --userspec={USER}:{USER} "$0" env --ignore-environment --chdir=/home/user \\
  HOME=/home/user PATH=/home/user/.local/bin:/usr/bin:/bin "$@"
"""


@pytest.fixture(scope="module", params=["bullseye", "trixie"])
def debian(request, tmp_path_factory):
    """The root folder of a Debian with Python, and with the two files in the user's home."""
    root = tmp_path_factory.mktemp(request.param)
    run("debootstrap", "--variant=minbase", "--include=python3-venv", request.param, root)
    root.chmod(0o755)
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")  # As an installer would.
    home = root / "home/user"
    home.mkdir()
    os.chown(home, USER, USER)
    for pattern in ("tensoryard_server-*.whl", "tensoryard-*-linux-*.tar.gz"):
        shutil.copy(*(ROOT / "out").glob(pattern), home)
    yield root
    run("rm", "-rf", "--one-file-system", root)


@pytest.mark.parametrize(
    ("install", "folder"),
    [
        ("python3 -m venv 'my env' && 'my env/bin/pip' install --no-index *.whl", "my env"),
        ("mkdir unpacked && tar xf *.tar.gz -C unpacked --strip-components=1", "unpacked"),
    ],
    ids=["wheel", "tarball"],
)
def test_the_programs_serve_the_readmes_example(debian, tmp_path, install, folder):
    enter = ["unshare", "--mount", "sh", "-c", ENTER, str(debian)]
    run(*enter, "sh", "-c", install)
    programs, home = Path("/home/user", folder, "bin"), debian / "home/user"
    data_dir = programs.parent / "data"
    with Daemon(data_dir=data_dir, programs=programs, launcher=enter, host="localhost") as daemon:
        process = Path(f"/proc/{daemon.process.pid}")
        assert (process / "comm").read_text() == "tensoryard-server"[:15] + "\n"
        assert f"Uid:\t{USER}" in (process / "status").read_text()
        mapped = [line for line in (process / "maps").read_text().splitlines() if ".so" in line]
        assert {"tensoryard-bundle" in line for line in mapped} == {True}

        cli = [*enter, str(programs / "tensoryard"), f"--address={daemon.address}"]
        run_readme(daemon.address, sys.executable, shlex.join(cli), tmp_path)
        run(*cli, "export", "ads/users", f"{folder}.parquet")
        run(*cli, "import", "ads/copy", f"{folder}.parquet")
        daemon.restart()
        copy = tensoryard.connect(daemon.address).container("ads").table("copy")
        np.testing.assert_array_equal(copy.find([7, 8]), [[1, 2], [3, 4]])
    licenses = {path.name for path in (home / folder / "lib/tensoryard-bundle/licenses").iterdir()}
    assert licenses >= {"libc6.txt", "arrow", "tensoryard.txt", "SOURCES.txt"}
