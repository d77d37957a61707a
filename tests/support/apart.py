"""Runs a test in a process of its own, for one that changes the process or could hang it."""

import contextlib
import functools
import os
import signal
import subprocess
import sys

import pytest

from tools.daemon import ROOT, clean_environment


def run_to_end(command, seconds, **options):
    """Fails the test unless it exits with 0 in time. Ends whatever it has left running."""
    with subprocess.Popen(command, start_new_session=True, **options) as process:
        try:
            code = process.wait(seconds)
        except subprocess.TimeoutExpired:
            code = f"a hang of {seconds} s"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if code != 0:
        pytest.fail(f"the process ended with {code}; see its stderr", pytrace=False)


def apart(first="", launcher=(), seconds=60):
    """A decorator. The statement `first` runs before any import. Arguments travel by `repr`."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            script = f"""
{first}
import faulthandler, os, traceback
from pathlib import PosixPath
faulthandler.dump_traceback_later({seconds - 1})
from {test.__module__} import {test.__name__} as test
try:
    test.__wrapped__(**{arguments!r})
except BaseException:
    traceback.print_exc()
    os._exit(1)  # Without waiting for the threads that the failure has left stuck.
"""
            command = [*launcher, sys.executable, "-c", script]
            run_to_end(command, seconds, cwd=ROOT, env=clean_environment())

        return run

    return decorate
