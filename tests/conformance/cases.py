"""Lists the case files, and checks a run of replay.py on one of them."""

import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parent
CASE_FILES = sorted(FOLDER.glob("*.jsonl"))


def check_replay(cases, *flags, may_be_refused=None):
    command = [sys.executable, FOLDER / "replay.py", *flags, cases]
    result = subprocess.run(command, capture_output=True, text=True)
    lines = result.stdout.splitlines()
    others = [line for line in lines if not may_be_refused or may_be_refused not in line]
    count, refused = len(cases.read_text().splitlines()), len(lines) - len(others)
    assert others == [f"{count - refused} passed, {refused} failed"], result.stderr
