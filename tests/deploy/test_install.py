"""What users install, run from outside the checkout. The clones have only what is committed."""

import shlex
import sys

import pytest

from tests.deploy.commands import run, run_readme
from tools.daemon import ROOT, Daemon, clean_environment

pytestmark = pytest.mark.timeout(1800)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed from a clone, which is gone by then."""
    folder = tmp_path_factory.mktemp("install")
    run("git", "clone", f"file://{ROOT}", folder / "clone")
    run("make", "install", f"PREFIX={folder}/a prefix", cwd=folder / "clone")
    run("bazel", "clean", "--expunge", cwd=folder / "clone")
    run("rm", "-rf", folder / "clone")
    return folder / "a prefix"


def python_with(requirement, folder):
    run(sys.executable, "-m", "venv", folder / "venv")
    run(folder / "venv/bin/pip", "install", requirement, cwd=folder)
    return folder / "venv/bin/python"


def check_readme(programs, python, folder):
    with Daemon(programs=programs) as daemon:
        run_readme(daemon.address, python, shlex.quote(str(programs / "tensoryard")), folder)


def test_the_package_and_a_wheel_run_the_readme(tmp_path):
    package = max(ROOT.glob("out/tensoryard_*.deb"), key=lambda path: path.stat().st_mtime)
    run("dpkg-deb", "--extract", package, tmp_path / "root")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    check_readme(tmp_path / "root/usr/bin", python_with(wheel, tmp_path), tmp_path)

    unit = (tmp_path / "root/lib/systemd/system/tensoryard.service").read_text()
    (tmp_path / "tensoryard.service").write_text(
        unit.replace("=/usr/bin/", f"={tmp_path}/root/usr/bin/")
    )
    assert run("sh", "-c", "systemd-analyze verify ./tensoryard.service 2>&1", cwd=tmp_path) == ""


def test_make_install_and_pip_from_git_run_the_readme(prefix, tmp_path):
    check_readme(prefix / "bin", python_with(f"git+file://{ROOT}", tmp_path), tmp_path)


def test_a_program_outside_links_the_cpp_client(prefix, tmp_path):
    environment = clean_environment() | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "tensoryard", env=environment))
    source = (ROOT / "examples/cpp_client.cc").read_text() + '#include "tensoryard/v1/ops.pb.h"\n'
    (tmp_path / "main.cc").write_text(source)
    run("g++", "-std=c++20", "main.cc", *flags, cwd=tmp_path)
    with Daemon(programs=prefix / "bin") as daemon:
        assert run(tmp_path / "a.out", daemon.address) == "float32[2] starts with 3\n70707070\n"
