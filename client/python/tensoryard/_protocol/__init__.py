"""What a client decides: how ops are encoded, retried, routed to shards and split among them.

Nothing here touches a socket or waits by itself. It is written as coroutines that do all I/O and
all waiting through a `Transport`, so that a blocking client and an asyncio client can share it.

- `Caller` runs ops and RPCs. `ClusterCaller` also routes them to shards, by a `ClusterMap`.
- `Retrier`, the base of both, applies timeouts and retries after outages.
"""
