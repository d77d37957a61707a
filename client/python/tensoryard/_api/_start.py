"""`start`, which runs a daemon for one program."""

from __future__ import annotations

import atexit
import contextlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from tensoryard._api._client import Client
from tensoryard._base._errors import FailedPreconditionError, InvalidArgumentError
from tensoryard._transport._connection import Connection, open_connection
from tensoryard._transport._credentials import Credentials, FilePath

_PROGRAM = "tensoryard-server"
_ANNOUNCEMENT = f"{_PROGRAM} listening on "
_USAGE_ERROR = 2
_MAX_SOCKET_PATH_BYTES = 107

_running: set[_Daemon] = set()


# Registered at import, so that it runs after the program's own exit handlers, which may still save.
@atexit.register
def _stop_all() -> None:
    for daemon in list(_running):
        daemon.stop()


def start(
    data_dir: FilePath | None = None,
    *,
    timeout: float | None = 60.0,
    token: str | None = None,
    **flags: Any,
) -> OwningClient:
    """Starts a daemon of this program's own, and returns a client that is connected to it.

    The daemon stops when the client is closed or this process ends, however it ends. It listens on
    a Unix socket that only this user can reach, unless `listen` names another address. Workers on
    this machine can be handed the client, what it has opened, or its `address`.

    Args:
        data_dir: The daemon's data folder. By default it is temporary, and goes with the daemon.
        timeout: As for `connect`.
        token: As for `connect`. Only a daemon that is given `tokens` needs one.
        **flags: The daemon's flags, with "_" for "-", such as `memory_limit="4GiB"`. A list repeats
            its flag. The daemon gets none of this process's TENSORYARD_* variables.

    Raises:
        InvalidArgumentError: The daemon does not know a flag, or refuses its value.
        FailedPreconditionError: The daemon is not installed, or cannot start. The message says why.
    """
    daemon = _Daemon(data_dir, flags)
    try:
        daemon.launch()
        tls = None if "tls_cert" in flags else False
        credentials = Credentials.load(token, tls, None, None, None, None)
        return OwningClient(open_connection(daemon.address, credentials, timeout, 60), daemon)
    except BaseException:
        daemon.stop()
        raise


class OwningClient(Client):
    """A client with the daemon that `start` has started for it. A copy in a worker owns nothing."""

    def __init__(self, connection: Connection, daemon: _Daemon) -> None:
        super().__init__(connection)
        self._daemon = daemon

    def __enter__(self) -> OwningClient:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return Client, (self._connection,)

    def restart(self) -> None:
        """Kills the daemon, as a crash would, and starts it again with its address and data."""
        self._daemon.restart()

    def close(self) -> None:
        """Ends the connection and stops the daemon."""
        super().close()
        self._daemon.stop()


def _find_program() -> str:
    # A notebook's kernel often runs without its environment's scripts on the PATH.
    schemes = sysconfig.get_default_scheme(), sysconfig.get_preferred_scheme("user")
    own, users = (sysconfig.get_path("scripts", scheme) for scheme in schemes)
    program = shutil.which(_PROGRAM, path=os.pathsep.join([own, *os.get_exec_path(), users]))
    if program is None:
        raise FailedPreconditionError(
            f"{_PROGRAM} is not on the PATH; pip install the tensoryard_server wheel that "
            "`make wheel` leaves in out/, or add out/bin to the PATH after `make build`"
        )
    return program


def _arguments(flags: Mapping[str, Any]) -> list[str]:
    arguments = []
    for name, given in flags.items():
        for value in given if isinstance(given, list | tuple) else [given]:
            if value == "":
                raise InvalidArgumentError(f"{name} is empty; give a value, or None")
            text = ("on" if value else "off") if isinstance(value, bool) else value
            if value is not None:
                arguments.append(f"--{name.replace('_', '-')}={text}")
    return arguments


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        # The daemon would block on its log if a closed stderr ended this loop.
        with contextlib.suppress(OSError, ValueError):
            print(line, end="", file=sys.stderr)


class _Daemon:
    """The daemon's process, and the temporary folder of its socket."""

    def __init__(self, data_dir: FilePath | None, flags: Mapping[str, Any]) -> None:
        if taken := flags.keys() & {"parent", "scratch_dir"}:
            raise InvalidArgumentError(f"start sets {min(taken)} itself")
        self._program = _find_program()
        self._owner = os.getpid()
        self._folder = tempfile.mkdtemp(prefix="tensoryard-")  # Only its user can enter it.
        self._keeps_data = data_dir is not None
        self._flags = {
            "http": False,
            "log_level": "warning",
            **flags,
            "data_dir": os.path.join(self._folder, "data")
            if data_dir is None
            else os.path.expanduser(data_dir),
            "parent": self._owner,
            "scratch_dir": self._folder,
        }
        self.address: str = flags.get("listen") or f"unix:{self._folder}/socket"
        self._working_dir = os.getcwd()  # Relative paths must mean the same at a restart.
        self._process: subprocess.Popen[str] | None = None
        self._log_reader: threading.Thread | None = None
        _running.add(self)

    def launch(self) -> None:
        """Returns once the daemon serves."""
        path = self.address.removeprefix("unix:")
        if path.startswith(self._folder) and len(os.fsencode(path)) > _MAX_SOCKET_PATH_BYTES:
            raise FailedPreconditionError(f"{path} is too long for a socket; set a shorter TMPDIR")
        self._process = process = subprocess.Popen(
            [self._program, *_arguments(self._flags | {"listen": self.address})],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            cwd=self._working_dir,
            env={
                name: os.environ[name] for name in os.environ if not name.startswith("TENSORYARD_")
            },
            start_new_session=True,  # Ctrl-C in a notebook interrupts a cell, not the daemon.
        )
        assert process.stdout is not None
        log: list[str] = []
        while not (line := process.stdout.readline()).startswith(_ANNOUNCEMENT):
            if not line:
                is_usage = process.wait() == _USAGE_ERROR
                error = InvalidArgumentError if is_usage else FailedPreconditionError
                raise error(f"the daemon exited with {process.wait()}: {''.join(log).strip()}")
            log.append(line)
        self.address = line.removeprefix(_ANNOUNCEMENT).rstrip("\n")
        _show(log)
        self._log_reader = threading.Thread(target=_show, args=(process.stdout,), daemon=True)
        self._log_reader.start()

    def restart(self) -> None:
        if os.getpid() != self._owner or self._process is None:
            raise FailedPreconditionError("the daemon has been stopped, or is another process's")
        self._end_process(gently=False)
        self.launch()

    def stop(self) -> None:
        if os.getpid() != self._owner:
            return
        _running.discard(self)
        self._end_process(gently=self._keeps_data)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _end_process(self, *, gently: bool) -> None:
        process, self._process = self._process, None
        if process is None:
            return
        process.terminate() if gently else process.kill()
        process.wait()
        if self._log_reader is not None:
            self._log_reader.join()
        assert process.stdout is not None
        process.stdout.close()
