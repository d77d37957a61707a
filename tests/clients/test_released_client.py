"""The Python client of the last release, taken from git's history, against today's daemon."""

import shutil
import subprocess
import sys

import pytest

from tests.support.apart import run_to_end
from tools.daemon import ROOT, clean_environment

RELEASE = "1d1f45190dece091eaa02c8e3b9209c96d078226"


def extract_release(repository, folder):
    parts = "client/python", "docs", "examples", "tests", "tools"
    archive = subprocess.run(
        ["git", "archive", RELEASE, *parts], cwd=repository, capture_output=True
    )
    if archive.returncode != 0:
        pytest.fail(
            f"git's history lacks the release's commit {RELEASE}. This test needs a full clone; in "
            f"a shallow one, run `git fetch --unshallow`. git says: {archive.stderr.decode()}",
            pytrace=False,
        )
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)


def test_a_job_runs_on_the_released_client(tmp_path):
    release = tmp_path.resolve() / "release"
    extract_release(ROOT, release)
    (release / "out").symlink_to(ROOT / "out")
    job = shutil.copy(ROOT / "tests/support/released_job.py", release)
    shutil.copy(ROOT / "tests/support/restored.py", release / "tests")
    environment = clean_environment() | {"PYTHONPATH": str(release / "client/python")}
    run_to_end([sys.executable, job, release, tmp_path], 200, cwd=release, env=environment)


def test_a_history_without_the_release_is_named_as_the_cause(tmp_path):
    subprocess.run(["git", "init", "--quiet", tmp_path], check=True)
    with pytest.raises(pytest.fail.Exception, match="--unshallow"):
        extract_release(tmp_path, tmp_path / "release")
