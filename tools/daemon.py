"""Runs the built daemon on a free loopback port, for tests, benchmarks and generators."""

from __future__ import annotations

import os
import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BIN = ROOT / "out" / "bin"


def clean_environment() -> dict[str, str]:
    """Without the developer's own TENSORYARD_* settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TENSORYARD_")}


class Daemon:
    """A context manager. The daemon is listening once this is constructed."""

    def __init__(self, *flags: str, stderr: int | None = None) -> None:
        self.process = subprocess.Popen(
            [BIN / "tensoryard-server", "--listen=127.0.0.1:0", "--log-level=warning", *flags],
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
            env=clean_environment(),
        )
        assert self.process.stdout is not None
        announced = re.search(r"listening on (\S+)", self.process.stdout.readline())
        if announced is None:
            raise RuntimeError(f"the daemon exited with {self.process.wait()}")
        self.address = announced[1]

    def resident_bytes(self) -> int:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *exception: object) -> None:
        self.process.kill()
        self.process.communicate()
