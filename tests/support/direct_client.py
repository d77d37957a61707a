"""A client that talks to one daemon of a cluster and does no routing of its own."""

import tensoryard
from tensoryard._transport._connection import Connection
from tensoryard._transport._credentials import Credentials
from tensoryard._transport._retries import Unserved

PATIENCE = 120  # Seconds, after which a call counts as failed.


class _Unaware(Connection):
    """Like any gRPC client, it tries again when its daemon is stopping."""

    def _exchange(self, *arguments):
        reply = super()._exchange(*arguments)
        if isinstance(reply.error, tensoryard.UnavailableError):
            raise Unserved(str(reply.error))
        return reply


def connect_to_one(address, timeout=PATIENCE, token=None):
    """A client that knows nothing of clusters, so that its daemon forwards all."""
    connection = _Unaware(address, Credentials.load(token, *[None] * 5), timeout)
    connection.handshake(10)
    return tensoryard.Client(connection)
