"""Runs the built daemon on a free loopback port, for tests, benchmarks and generators."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, ClassVar

from tools.ports import free_port

ROOT = Path(__file__).resolve().parent.parent
BIN = ROOT / "out" / "bin"


def clean_environment() -> dict[str, str]:
    """Without the developer's own TENSORYARD_* settings."""
    return {name: value for name, value in os.environ.items() if not name.startswith("TENSORYARD_")}


def resident_bytes(pid: int) -> int:
    pages = Path(f"/proc/{pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGE_SIZE")


class Daemon:
    """A context manager. Unless told not to `wait`, the daemon serves once this is constructed.

    Without a `data_dir` it gets a temporary one, which lasts through restarts. A `launcher` must
    replace itself with the daemon, as nsenter does. With `path`, it listens on that Unix socket.
    """

    common_variables: ClassVar[dict[str, str]] = {}  # For every daemon that this process starts.

    def __init__(
        self,
        *flags: str,
        data_dir: Path | None = None,
        stderr: int | IO[str] | None = None,
        variables: Mapping[str, str] | None = None,
        wait: bool = True,
        programs: Path = BIN,
        host: str = "127.0.0.1",
        port: int = 0,
        path: Path | None = None,
        launcher: Sequence[str] = (),
    ) -> None:
        self._command = [*launcher, str(programs / "tensoryard-server")]
        self._scratch = None if data_dir else tempfile.TemporaryDirectory(prefix="tensoryard-")
        self.data_dir = Path(self._scratch.name if self._scratch else str(data_dir))
        self._flags = ["--log-level=warning", "--http=off", f"--data-dir={self.data_dir}", *flags]
        self._stderr = stderr
        self._variables = clean_environment() | self.common_variables | dict(variables or {})
        self.address = f"unix:{path}" if path else f"{host}:{port or free_port()}"
        self.start(wait=wait)

    def start(self, *flags: str, wait: bool = True) -> None:
        """On the address and folder that it had, and with these further flags."""
        self.process = subprocess.Popen(
            [*self._command, f"--listen={self.address}", *self._flags, *flags],
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            text=True,
            env=self._variables,
            # gevent forks in Python, which restarts grpcio's threads in the child. They abort if
            # their descriptors are closed before the exec, which closes them in any case.
            close_fds=False,
        )
        if wait:
            self.wait_until_serving()

    def wait_until_serving(self) -> None:
        assert self.process.stdout is not None
        announced = re.search(r"listening on (\S+)", self.process.stdout.readline())
        if announced is None:
            raise RuntimeError(f"the daemon exited with {self.process.wait()}")
        self.address = announced[1]

    def announced(self, what: str) -> str:
        """The address of "TensorFlow" or the "status page". Ask in that order, and once a start."""
        assert self.process.stdout is not None
        return next(line for line in self.process.stdout if line.startswith(what)).split()[-1]

    def stop(self, how: signal.Signals = signal.SIGKILL) -> int:
        self.process.send_signal(how)
        self.process.communicate()
        return self.process.returncode

    def restart(self, *flags: str) -> None:
        """After a kill."""
        self.stop()
        self.start(*flags)

    def resident_bytes(self) -> int:
        return resident_bytes(self.process.pid)

    def thread_count(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/task"))

    def descriptor_count(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def peak_resident_bytes(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) << 10

    def __enter__(self) -> Daemon:
        return self

    def __exit__(self, *exception: object) -> None:
        if self.process.stdout is not None and not self.process.stdout.closed:
            self.stop()
        if self._scratch:
            self._scratch.cleanup()
