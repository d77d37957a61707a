"""Files that `make generate` writes, and facts that stand in two places."""

import importlib.metadata
import subprocess

from tools import op_reference
from tools.daemon import ROOT


def test_the_python_messages_are_current(tmp_path):
    subprocess.run([ROOT / "tools/generate-python-protos", tmp_path], check=True)

    def read(folder):
        return {path.name: path.read_text() for path in folder.glob("tensoryard/v1/*_pb2.py*")}

    assert read(tmp_path) == read(ROOT / "client/python") != {}, "run `make generate`"


def test_the_op_reference_is_current(yard):
    assert (ROOT / "docs/ops.md").read_text() == op_reference.render(yard), "run `make generate`"


def test_the_daemon_and_the_package_have_one_version(yard):
    assert yard.server_info().version == importlib.metadata.version("tensoryard")
