import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "conformance"
CASE_FILES = sorted(FOLDER.glob("*.jsonl"))


def check_replay(cases, *flags, may_be_refused=None):
    command = [sys.executable, FOLDER / "replay.py", *flags, cases]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = result.stdout.splitlines()
    others = [line for line in lines if not may_be_refused or may_be_refused not in line]
    count, refused = len(cases.read_text().splitlines()), len(lines) - len(others)
    assert others == [f"{count - refused} passed, {refused} failed"], result.stderr


@pytest.mark.parametrize("cases", CASE_FILES, ids=lambda path: path.stem)
def test_the_daemon_gives_what_tensorflow_gave(yard, cases):
    check_replay(cases, "--backend", "tensoryard", "--address", yard.address)
