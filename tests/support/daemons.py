"""Ways to run and reach a daemon, beyond those of tools/daemon.py."""

import os
import signal
import subprocess
import urllib.error
import urllib.request

from tools.daemon import BIN, clean_environment

MESSAGE_LIMIT = 1 << 20  # Of the daemon that the `daemon` fixture shares between tests.
IDLE_AREA_BYTES = 16 << 10  # The shared memory that an idle connection keeps.


def run_server(*flags, **variables):
    """For a daemon that is to exit by itself."""
    return subprocess.run(
        [BIN / "tensoryard-server", *flags],
        capture_output=True,
        text=True,
        timeout=20,
        env=clean_environment() | variables,
    )


def fetch(url, token=None, context=None, **headers):
    """Gives an HTTP status and the body."""
    if token:
        headers["Authorization"] = f"Bearer {token}"
    opener = urllib.request.build_opener(
        urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    )
    try:
        with opener.open(urllib.request.Request(url, headers=headers), timeout=20) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def freeze(process):
    """Sends SIGSTOP, and waits until it has taken effect, which on a busy machine takes a while."""
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
