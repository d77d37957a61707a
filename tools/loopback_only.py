"""Runs a Python module in a network namespace that has only loopback.

TensorFlow's servers, and its eager clients, listen on every address that there is, and cannot be
told otherwise.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import sys

_SET_INTERFACE_FLAGS, _UP = 0x8914, 1
_MARK = "IN_LOOPBACK_ONLY"


def is_inside() -> bool:
    return _MARK in os.environ


def command(module: str, *arguments: str) -> list[str]:
    """To be run from the root of the repository."""
    return [
        "unshare",
        "--map-root-user",
        "--net",
        sys.executable,
        "-m",
        "tools.loopback_only",
        module,
        *arguments,
    ]


if __name__ == "__main__":
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))
    os.environ.setdefault("NO_GCE_CHECK", "true")  # Or TensorFlow looks for a cloud's metadata.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ[_MARK] = "1"
    os.execv(sys.executable, [sys.executable, "-m", *sys.argv[1:]])
