"""TlsSocket: TLS for a SocketStream."""

from __future__ import annotations

import functools
import os
import socket
import ssl
from collections.abc import Iterable

from tensoryard._transport._credentials import Credentials
from tensoryard._transport._suspending_socket import SuspendingSocket

# The daemon knows a SocketStream by the first name, and every server chooses the second.
_PROTOCOLS = ["tensoryard-turns", "h2"]
# How much is encrypted for one write to the socket. The daemon decrypts it while this end goes on.
_CHUNK_BYTES = 64 << 10


@functools.lru_cache(maxsize=16)
def context_for(credentials: Credentials) -> ssl.SSLContext | None:
    """Returns a context that trusts what grpcio does, or None if only grpcio can use them."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.set_alpn_protocols(_PROTOCOLS)
    try:
        if credentials.ca_cert is not None:
            context.load_verify_locations(cadata=credentials.ca_cert.decode("ascii", "ignore"))
        elif roots := os.environ.get("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH"):
            context.load_verify_locations(roots)
        else:
            context.load_default_certs()
        if credentials.client_cert is not None and credentials.client_key is not None:
            if not hasattr(os, "memfd_create"):
                return None
            # `ssl` reads a key only from a file, and this one is on no disk.
            with open(os.memfd_create("key"), "wb", buffering=0) as file:
                file.write(credentials.client_cert + b"\n" + credentials.client_key)
                context.load_cert_chain(f"/proc/self/fd/{file.fileno()}", password="")
    except (ssl.SSLError, FileNotFoundError, PermissionError):
        return None
    return context


class TlsSocket:
    """The socket methods by which a SocketStream sends and receives, with TLS around them.

    Unlike `ssl.SSLSocket`, it takes their flags, reads many records in one system call, and leaves
    the socket itself free to be shut down by another thread. A failure of TLS is a ConnectionError.
    """

    def __init__(
        self, plain: socket.socket | SuspendingSocket, context: ssl.SSLContext, server_name: str
    ) -> None:
        """Makes the handshake, within the socket's timeout for each step."""
        self._plain = plain
        self._received, self._unsent = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._received, self._unsent, server_hostname=server_name)
        self._buffer = memoryview(bytearray(2 * _CHUNK_BYTES))
        while True:
            try:
                self._tls.do_handshake()
                return
            except ssl.SSLWantReadError:
                plain.sendall(self._unsent.read(), getattr(socket, "MSG_NOSIGNAL", 0))
                self._receive(0)
            except ssl.SSLError as error:
                raise ConnectionError(str(error)) from None

    def sendall(self, data: bytes, flags: int) -> None:
        view = memoryview(data)
        for start in range(0, len(view), _CHUNK_BYTES):
            try:
                self._tls.write(view[start : start + _CHUNK_BYTES])
            except ssl.SSLError as error:
                raise ConnectionError(str(error)) from None
            self._plain.sendall(self._unsent.read(), flags)

    def sendmsg(self, parts: Iterable[bytes | memoryview], _: tuple[()], flags: int) -> int:
        data = b"".join(parts)
        self.sendall(data, flags)
        return len(data)

    def recv_into(self, target: memoryview, count: int, flags: int = 0) -> int:
        count, filled = count or len(target), 0
        while filled < count and (not filled or self._received.pending):
            try:
                got: int = self._tls.read(count - filled, target[filled:])  # type: ignore[assignment]
            except ssl.SSLWantReadError:
                if not filled:
                    self._receive(flags)
            except ssl.SSLError as error:
                raise ConnectionError(str(error)) from None
            else:
                if not got:
                    break
                filled += got
        return filled

    def _receive(self, flags: int) -> None:
        if not (count := self._plain.recv_into(self._buffer, 0, flags)):
            raise ConnectionError("the daemon has closed the connection")
        self._received.write(self._buffer[:count])
