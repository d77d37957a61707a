"""SocketStream: one streaming gRPC call on its own connection, without grpcio.

grpcio passes each message through three threads and copies it up to three times, which takes longer
than the daemon's own work. This module speaks just enough HTTP/2 (RFC 9113) to send arrays without
copying them, and to receive into the array that the caller gets. It decodes no headers, so it
cannot tell why a call has ended. The client uses grpcio for that, and for proxies.

On the daemon's host, a stream gives way to one with a SharedArea, through which most messages go.
"""

from __future__ import annotations

import collections
import contextlib
import errno
import math
import os
import socket
import struct
import time
import weakref
from collections.abc import Callable

from tensoryard._base import _buffers
from tensoryard._protocol._transport import Buffers
from tensoryard._transport import _shared_area
from tensoryard._transport._endpoint import Endpoint
from tensoryard._transport._suspending_socket import SuspendingSocket
from tensoryard._transport._tls_socket import TlsSocket

_DATA, _HEADERS, _RST_STREAM, _SETTINGS, _PING, _GOAWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_ALTSVC = 10  # The frame in which the daemon offers shared memory.
_ACK = _END_STREAM = 1
_END_HEADERS, _PADDED = 4, 8
_INITIAL_WINDOW_SIZE, _MAX_FRAME_SIZE = 4, 5
# A custom HTTP/2 setting. Sent first, it promises that the connection has one call, whose requests
# and replies alternate and whose status is not needed. The daemon then serves the call on a faster
# path. Other servers ignore the setting.
_TAKES_TURNS = 0xF7A9
_CALL = 1  # The HTTP/2 stream id of the connection's only call.
_FIRST_WINDOW, _LARGEST_WINDOW = 65535, (1 << 31) - 1
_FIRST_FRAME, _LARGEST_FRAME = 1 << 14, (1 << 24) - 1
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_MOST_PARTS = 512  # In one system call.
# The size of the read buffer. A reply that fits takes one system call. The rest of a larger reply
# is received straight into its destination.
_BUFFER_BYTES = 24 << 10

_FRAME_HEADER = struct.Struct(">IBI")  # The length with the type, the flags, and the stream.
_MESSAGE_HEADER = struct.Struct(">BI")  # Whether it is compressed, and its length.
_BOTH_HEADERS = struct.Struct(">IBIBI")

# The errnos with which a connected socket can fail, besides those of ConnectionError.
_SOCKET_ERRORS = {
    *(errno.EBADF, errno.ENOTCONN, errno.ETIMEDOUT, errno.ENOBUFS, errno.ENOMEM, errno.EPERM),
    *(errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ENETDOWN, errno.ENETRESET, errno.ENETUNREACH),
}

_streams: weakref.WeakSet[SocketStream] = weakref.WeakSet()


def _leave_to_parent() -> None:
    """Closes the streams in a forked child, or the daemon would not notice the parent's death."""
    for each in list(_streams):
        each.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_to_parent)


def is_socket_error(error: BaseException) -> bool:
    """Whether `error` came from a socket, and not from a signal handler (a bare TimeoutError)."""
    return isinstance(error, ConnectionError) or (
        isinstance(error, OSError) and error.errno in _SOCKET_ERRORS
    )


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME_HEADER.pack(len(payload) << 8 | kind, flags, stream) + payload


_RING = _frame(_PING, _ACK, 0, bytes(8))  # Wakes the daemon, and needs no answer.


def _literal(text: str) -> bytes:
    """Encodes `text` as an HPACK string literal, without Huffman coding."""
    length, rest = [min(len(text), 127)], len(text) - 127
    while rest >= 0:
        length.append(rest & 127 | (128 if rest > 127 else 0))
        rest = rest >> 7 or -1
    return bytes(length) + text.encode("ascii")


def opening(address: str, path: str, token: str) -> bytes:
    """Returns the bytes that start a call: the HTTP/2 preface, settings, window and headers."""
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": address}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    if token:
        headers["authorization"] = f"Bearer {token}"
    block = b"".join(b"\x10" + _literal(name) + _literal(value) for name, value in headers.items())
    sizes = _INITIAL_WINDOW_SIZE, _LARGEST_WINDOW, _MAX_FRAME_SIZE, _LARGEST_FRAME
    return (
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
        + _frame(_SETTINGS, 0, 0, struct.pack(">HIHIHI", _TAKES_TURNS, 1, *sizes))
        + _frame(_WINDOW_UPDATE, 0, 0, struct.pack(">I", _LARGEST_WINDOW - _FIRST_WINDOW))
        + _frame(_HEADERS, _END_HEADERS, _CALL, block)
    )


class SocketStream:
    """A gRPC call whose requests and replies alternate. For one thread at a time.

    `send` and `receive` block with no timeout; another thread ends them with `interrupt`. Any
    failure is an OSError, after which the stream must be closed.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        opening: bytes,
        connect_timeout: float,
        encrypt: Callable[[socket.socket | SuspendingSocket], TlsSocket] | None = None,
        secrets: tuple[bytes, bytes] | None = None,
        suspends: bool = False,
    ) -> None:
        """`secrets` are the ticket and the proof of an offer of shared memory.

        With `suspends`, sending and receiving under asyncio do not block the thread.
        """
        self._endpoint, self._opening, self._suspends = endpoint, opening, suspends
        self._area: _shared_area.SharedArea | None = None
        self._is_in_area = False  # Whether the request in flight went through the area.
        self.offer = b""  # Set once the daemon has offered shared memory.
        self._socket = endpoint.connect(connect_timeout)
        _streams.add(self)
        started = time.monotonic()
        try:
            plain = SuspendingSocket(self._socket) if suspends else self._socket
            self._wire = encrypt(plain) if encrypt else plain
            if secrets:
                self._area = _shared_area.ask_for_area(self._socket, *secrets)
            self._socket.settimeout(None)
            self._send_all(opening)
        except BaseException as error:
            # The program's signal handler may raise a TimeoutError too.
            patience = self._socket.gettimeout()
            self.close()
            if isinstance(error, TimeoutError) and time.monotonic() - started >= (
                patience or math.inf
            ):
                raise ConnectionError("the daemon does not answer") from None
            raise
        # gevent's sockets only seem to block, and wait in spite of MSG_DONTWAIT.
        self._is_cooperative = not os.get_blocking(self._socket.fileno())
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._start = self._end = 0  # The range of unread bytes in `_buffer`.
        self._data_left = 0  # Unread payload bytes of the current DATA frame.
        self._received = 0  # Payload bytes since the last WINDOW_UPDATE was sent.
        self._message_header = memoryview(bytearray(_MESSAGE_HEADER.size))
        # The daemon's limits on sending: flow-control windows and the frame size.
        self._connection_window = self._call_window = self._initial_window = _FIRST_WINDOW
        self._frame_bytes = _FIRST_FRAME
        self.has_replied = False
        self.is_ending = False  # If true, send no more requests. A pending reply may still come.

    def take_up_offer(self, seconds: float) -> SocketStream:
        """Gives way to a stream with shared memory, and returns that. On failure, returns self."""
        words, self.offer = self.offer.split(b" "), b""
        # A client that has dialed another port is behind a proxy, which it must not bypass.
        if len(words) != 4 or words[0] != b"%d" % self._endpoint.port:
            return self
        _, name, ticket, proof = words
        place = Endpoint("\0" + os.fsdecode(name), 0) if self._endpoint.port else self._endpoint
        try:
            shared = SocketStream(
                place, self._opening, seconds, None, (ticket, proof), self._suspends
            )
        except OSError as error:
            if not is_socket_error(error):
                raise
            return self
        self.close()
        return shared

    def send(self, parts: Buffers) -> None:
        length = sum(map(len, parts))
        if (area := self._area) and (needs_ring := area.post(parts, length)) is not None:
            self._is_in_area = True
            if needs_ring:
                self._send_all(_RING)
            return
        size = length + _MESSAGE_HEADER.size
        if size <= self._room() and len(parts) < _MOST_PARTS:
            self._write([_BOTH_HEADERS.pack(size << 8 | _DATA, 0, _CALL, 0, length), *parts], size)
            return
        left = collections.deque(memoryview(p) for p in (_MESSAGE_HEADER.pack(0, length), *parts))
        while left:
            while (room := self._room()) <= 0:
                self._read_control_frame()
            taken: list[memoryview] = []
            size = 0
            while left and size < room and len(taken) < _MOST_PARTS:
                part = left.popleft()
                if len(part) > room - size:
                    left.appendleft(part[room - size :])
                taken.append(part[: room - size])
                size += len(taken[-1])
            self._write([_FRAME_HEADER.pack(size << 8 | _DATA, 0, _CALL), *taken], size)

    def receive(self, may_spin: bool) -> memoryview:
        """Returns the next reply, in a writable buffer that is aligned like a NumPy array."""
        if self._is_in_area and (area := self._area):
            self._is_in_area = False
            if area.spin_for_reply(may_spin):
                return area.take_reply()
            while not self._data_left:
                self._read_frame()
                if area.has_reply():
                    return area.take_reply()
            area.end_call()
        self._read_data(self._message_header)
        is_compressed, length = _MESSAGE_HEADER.unpack(self._message_header)
        if is_compressed:
            raise ConnectionError("the reply is compressed")
        reply = _buffers.empty_bytes(length).data
        self._read_data(reply)
        if self._received > _LARGEST_WINDOW // 4:
            more, self._received = struct.pack(">I", self._received), 0
            self._send_all(b"".join(_frame(_WINDOW_UPDATE, 0, i, more) for i in (0, _CALL)))
        if self._start < self._end:
            self.is_ending = not self.is_open()
        self.has_replied = True
        return reply

    def is_open(self) -> bool:
        """Whether an idle stream can take another request. Answers pings, and does not wait."""
        if self._is_cooperative:
            self._socket.settimeout(0)
        try:
            while True:
                self._read_control_frame(socket.MSG_DONTWAIT)
        except BlockingIOError:
            return not self.is_ending
        except OSError as error:
            if not is_socket_error(error):
                raise
            return False
        finally:
            if self._is_cooperative:
                self._socket.settimeout(None)

    def interrupt(self) -> None:
        """Makes a blocked `send` or `receive` fail. Any thread may call this."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._area = None
        self._socket.close()

    def _room(self) -> int:
        return min(self._connection_window, self._call_window, self._frame_bytes)

    def _send_all(self, data: bytes) -> None:
        self._wire.sendall(data, _NO_SIGPIPE)

    def _write(self, frame: Buffers, payload_bytes: int) -> None:
        self._connection_window -= payload_bytes
        self._call_window -= payload_bytes
        sent = self._wire.sendmsg(frame, (), _NO_SIGPIPE)
        if sent < _FRAME_HEADER.size + payload_bytes:  # Cut short by a signal, or under gevent.
            self._send_all(b"".join(frame)[sent:])

    def _read_data(self, target: memoryview) -> None:
        while target:
            while not self._data_left:
                self._read_frame()
            count = min(self._data_left, len(target))
            if self._start < self._end:
                count = min(count, self._end - self._start)
                target[:count] = self._buffer[self._start : self._start + count]
                self._start += count
            elif not (count := self._wire.recv_into(target, count)):
                raise ConnectionError("the daemon has closed the connection")
            self._data_left -= count
            target = target[count:]

    def _buffer_at_least(self, count: int, flags: int) -> None:
        held = self._end - self._start
        if held:
            self._buffer[:held] = self._buffer[self._start : self._end]
        self._start, self._end = 0, held
        while self._end < count:  # A frame larger than the buffer also ends in the error below.
            if not (got := self._wire.recv_into(self._buffer[self._end :], 0, flags)):
                raise ConnectionError("the daemon has closed the connection")
            self._end += got

    def _read_control_frame(self, flags: int = 0) -> None:
        self._read_frame(flags)
        if self._data_left:
            raise ConnectionError("the daemon has answered out of turn")

    def _read_frame(self, socket_flags: int = 0) -> None:
        """Reads and handles one frame. Leaves a DATA frame's payload for `_read_data`."""
        if self._end - self._start < _FRAME_HEADER.size:
            self._buffer_at_least(_FRAME_HEADER.size, socket_flags)
        word, flags, stream = _FRAME_HEADER.unpack_from(self._buffer, self._start)
        length, kind = word >> 8, word & 255
        if kind == _DATA and not flags & _PADDED:
            self._start += _FRAME_HEADER.size
            self._data_left = length
            self._received += length
            if flags & _END_STREAM:
                raise ConnectionError("the daemon has ended the call")
            return
        if self._end - self._start < _FRAME_HEADER.size + length:
            self._buffer_at_least(_FRAME_HEADER.size + length, socket_flags)
        self._start += _FRAME_HEADER.size + length
        self._obey(kind, flags, stream, bytes(self._buffer[self._start - length : self._start]))

    def _obey(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        """Handles any frame but unpadded DATA. Raises ConnectionError if it ends the call."""
        if kind == _WINDOW_UPDATE:
            more = int.from_bytes(payload, "big") & _LARGEST_WINDOW
            if stream == _CALL:
                self._call_window += more
            else:
                self._connection_window += more
        elif kind == _PING and not flags & _ACK:
            self._send_all(_frame(_PING, _ACK, 0, payload))
        elif kind == _SETTINGS and not flags & _ACK and len(payload) % 6 == 0:
            for setting, value in struct.iter_unpack(">HI", payload):
                if setting == _INITIAL_WINDOW_SIZE:
                    self._call_window += value - self._initial_window
                    self._initial_window = value
                elif setting == _MAX_FRAME_SIZE:
                    self._frame_bytes = min(value, _LARGEST_FRAME)
            self._send_all(_frame(_SETTINGS, _ACK, 0))
        elif kind == _ALTSVC and _shared_area.IS_SUPPORTED and type(self._wire) is not TlsSocket:
            self.offer = payload[2:]
        elif kind == _GOAWAY:
            self.is_ending = True
        elif kind in (_DATA, _RST_STREAM) or (kind == _HEADERS and flags & _END_STREAM):
            raise ConnectionError("the daemon has ended the call")
