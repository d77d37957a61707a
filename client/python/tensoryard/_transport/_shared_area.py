"""SharedArea: the memory that one connection shares with a daemon on the same host.

This is the counterpart of the C++ client's ClientArea. The daemon's wire/shared_memory/area.h
describes the layout, and docs/architecture.md the steps.
"""

from __future__ import annotations

import mmap
import os
import platform
import socket
import sys
import threading
import time
from typing import Any

from tensoryard._base import _buffers
from tensoryard._protocol._transport import Buffers
from tensoryard._transport._endpoint import REFUSALS

# Python cannot order its loads and stores, so it relies on the order that this processor keeps.
IS_SUPPORTED = sys.platform == "linux" and platform.machine() == "x86_64"

_GREETING = b"tensoryard area\n"
_HEADER_BYTES = 4096
# The places of the header's fields, in 32-bit words.
_REQUEST_NUMBER, _REQUEST_BYTES, _IS_CLIENT_ASLEEP, _IS_IN_USE = 0, 1, 16, 32
_REPLY_NUMBER, _PIECE_COUNT, _IS_WATCHED, _GRANTED_BYTES, _PIECES = 48, 49, 50, 51, 52
_SMALL_BYTES = 8 << 10  # The daemon never lowers a grant to this, so it needs no handshake.

_SPIN_SECONDS = 90e-6
_POLLS_BETWEEN_YIELDS = range(100)
_MOST_SKIPPED = 1024


def ask_for_area(opened: socket.socket, ticket: bytes, proof: bytes) -> SharedArea:
    """Takes up an offer on a new Unix socket. ConnectionError unless its maker answers."""
    opened.sendall(_GREETING + ticket, socket.MSG_NOSIGNAL)
    received: list[Any] = []
    try:
        # Called through `map`, so that no signal handler can raise before the file is noted.
        sizes = [len(proof)], [socket.CMSG_LEN(4)]
        received.extend(map(opened.recvmsg, *sizes, [socket.MSG_CMSG_CLOEXEC]))
        answer, files, _, _ = received[0]
        if not files or answer != proof:
            raise ConnectionError("the daemon has given no shared memory")
        return SharedArea(mmap.mmap(int.from_bytes(files[0][2], sys.byteorder), 0))
    except OSError as error:
        if error.errno in REFUSALS:
            raise ConnectionError("the shared memory cannot be mapped") from None
        raise
    finally:
        if received and received[0][1]:
            os.close(int.from_bytes(received[0][1][0][2], sys.byteorder))


class SharedArea:
    """Posts requests, and copies their replies out. For one thread at a time.

    Nothing here blocks; the owner rings and sleeps on the socket. The memory is unmapped with the
    last reference to this object, since no result refers to it.
    """

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self._bytes = memoryview(memory)
        self._words = self._bytes[:_HEADER_BYTES].cast("I")
        self._number = 0
        # Taking a lock keeps a later load from passing an earlier store.
        self._fence = threading.Lock()
        # Each wasted spin doubles the number of calls that go without one.
        self._calls_to_skip = self._penalty = 0

    def post(self, parts: Buffers, length: int) -> bool | None:
        """Posts a request of `length` bytes, and returns whether the daemon needs a ring.

        Returns None if it does not fit, and must go through the socket. Otherwise call `end_call`
        once its reply has come through the socket, or else `take_reply`.
        """
        words = self._words
        words[_IS_IN_USE] = 1
        if length > _SMALL_BYTES:
            with self._fence:
                pass
        if length >= words[_GRANTED_BYTES]:
            words[_IS_IN_USE] = 0
            return None
        if length <= _SMALL_BYTES:
            self._memory[_HEADER_BYTES : _HEADER_BYTES + length] = b"".join(parts)
        else:
            end = _HEADER_BYTES
            for part in parts:
                self._memory[end : (end := end + len(part))] = part
        words[_REQUEST_BYTES] = length
        words[_REQUEST_NUMBER] = self._number = self._number % 0xFFFFFFFF + 1
        with self._fence:
            return not words[_IS_WATCHED]

    def spin_for_reply(self, may_spin: bool) -> bool:
        """May wait a moment for the reply. Without it, asks for a ring and returns False."""
        words, number = self._words, self._number
        if self._calls_to_skip:
            self._calls_to_skip -= 1
        elif may_spin:
            end = time.monotonic() + _SPIN_SECONDS
            while True:
                for _ in _POLLS_BETWEEN_YIELDS:
                    if words[_REPLY_NUMBER] == number:
                        self._penalty >>= 1
                        return True
                os.sched_yield()
                if time.monotonic() > end:
                    break
            self._calls_to_skip = self._penalty
            self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
        words[_IS_CLIENT_ASLEEP] = 1
        with self._fence:
            return self.has_reply()

    def has_reply(self) -> bool:
        return self._words[_REPLY_NUMBER] == self._number

    def take_reply(self) -> memoryview:
        """Returns a copy of the reply, in a writable buffer that is aligned like a NumPy array."""
        words = self._words
        if words[_PIECE_COUNT] == 1 and (length := words[_PIECES + 1]) <= _SMALL_BYTES:
            start = _HEADER_BYTES + words[_PIECES]
            reply = memoryview(bytearray(self._bytes[start : start + length]))
        else:
            pieces = words[_PIECES : _PIECES + 2 * words[_PIECE_COUNT]].tolist()
            reply, end = _buffers.empty_bytes(sum(pieces[1::2])).data, 0
            for offset, length in zip(pieces[::2], pieces[1::2], strict=True):
                start = _HEADER_BYTES + offset
                reply[end : (end := end + length)] = self._bytes[start : start + length]
        if words[_REPLY_NUMBER] != self._number:  # The daemon has taken the memory back.
            raise ConnectionError("the daemon has closed the connection")
        words[_IS_CLIENT_ASLEEP] = words[_IS_IN_USE] = 0
        return reply

    def end_call(self) -> None:
        self._words[_IS_CLIENT_ASLEEP] = self._words[_IS_IN_USE] = 0
