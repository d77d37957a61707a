"""The Python package as users install it."""

import re
import shutil
import subprocess
import sys

from tools.daemon import ROOT


def test_the_installed_client_passes_with_its_oldest_dependencies(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT / "client/python",
        source / "client/python",
        ignore=shutil.ignore_patterns("*.egg-info"),
    )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    declared = re.search(r"^dependencies = (.*)", (ROOT / "pyproject.toml").read_text(), re.M)[1]
    oldest = [
        f"{name}=={version}.*" for name, version in re.findall(r'"(\w+)>=([\d.]+)"', declared)
    ]
    assert len(oldest) == 5
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    python = tmp_path / "venv/bin/python"
    subprocess.run(
        [python, "-m", "pip", "install", "-q", source, *oldest, "pytest", "pytest-timeout"],
        check=True,
    )
    tests = [
        "tests/conformance/test_conformance.py",
        "tests/clients/test_python_client.py",
        "tests/resources/test_variables.py",
    ]
    subprocess.run(
        [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests], cwd=ROOT, check=True
    )
    assert list((tmp_path / "venv").glob("lib/*/site-packages/tensoryard/py.typed"))
