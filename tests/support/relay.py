"""A port forward."""

import contextlib
import socket
import threading

from tensoryard._transport import _socket_stream


class Relay:
    """Passes TCP connections on, in pieces of `piece()` bytes. It notes who speaks on each."""

    def __init__(self, address, piece=lambda: 1 << 16, drops_ours=False):
        host, port = address.split(":")
        self._target, self._piece, self._drops_ours = (host, int(port)), piece, drops_ours
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self.our_connections = 0
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        ours = _socket_stream.opening("", "", "")[:45]  # The preface and the settings.
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                is_ours = near.recv(len(ours), socket.MSG_PEEK | socket.MSG_WAITALL) == ours
                is_ours |= b"tensoryard-turns" in near.recv(4096, socket.MSG_PEEK)  # With TLS.
                self.our_connections += is_ours
                if is_ours and self._drops_ours:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pump, args=ends, daemon=True).start()

    def _pump(self, source, sink):
        with contextlib.suppress(OSError), source:
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(self._piece()):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)
