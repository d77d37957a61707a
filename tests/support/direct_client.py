"""A client that talks to one daemon of a cluster and does no routing of its own."""

import functools

import tensoryard
from tensoryard._protocol._caller import Caller
from tensoryard._protocol._retries import Outage
from tensoryard._transport._blocking_transport import BlockingTransport, run_blocking
from tensoryard._transport._connection import Connection
from tensoryard._transport._credentials import Credentials

PATIENCE = 120  # Seconds, after which a call counts as failed.


class _Unaware(Caller):
    """Like any gRPC client, it tries again when its daemon is stopping."""

    async def _exchange(self, *arguments):
        reply = await super()._exchange(*arguments)
        if isinstance(reply.error, tensoryard.UnavailableError):
            raise Outage(str(reply.error))
        return reply


def connect_to_one(address, timeout=PATIENCE, token=None):
    """A client that knows nothing of clusters, so that its daemon forwards all."""
    credentials = Credentials.load(token, *[None] * 5)
    caller = _Unaware(address, functools.partial(BlockingTransport, credentials), timeout)
    run_blocking(caller.handshake(10))
    return tensoryard.Client(Connection(caller))
