"""A client that talks to one daemon of a cluster and does no routing of its own."""

import functools

import tensoryard
from tensoryard._protocol._caller import Caller
from tensoryard._transport._blocking_transport import BlockingTransport
from tensoryard._transport._connection import Connection
from tensoryard._transport._credentials import Credentials

PATIENCE = 120  # Seconds, after which a call counts as failed.


def connect_to_one(address, timeout=PATIENCE, token=None):
    """A client that knows nothing of clusters, so that its daemon forwards all."""
    credentials = Credentials.load(token, *[None] * 5)
    caller = Caller(address, functools.partial(BlockingTransport, credentials), timeout)
    caller.handshake(10)
    return tensoryard.Client(Connection(caller))
