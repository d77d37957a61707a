import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent / "conformance"
CASE_FILES = sorted(FOLDER.glob("*.jsonl"))


def check_replay(cases, *flags):
    command = [sys.executable, FOLDER / "replay.py", *flags, cases]
    result = subprocess.run(command, capture_output=True, text=True)
    count = len(cases.read_text().splitlines())
    assert result.stdout.splitlines() == [f"{count} passed, 0 failed"], result.stderr


@pytest.mark.parametrize("cases", CASE_FILES, ids=lambda path: path.stem)
def test_the_daemon_gives_what_tensorflow_gave(yard, cases):
    check_replay(cases, "--backend", "tensoryard", "--address", yard.address)
