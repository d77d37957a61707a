"""What a client decides: how ops are encoded, retried, routed to shards and split among them.

Nothing here touches a socket or waits by itself. All I/O and all waiting go through a `Transport`,
so that the blocking client and the asyncio client can share it.

- `Caller` runs ops and RPCs. `ClusterCaller` also routes them to shards, by a `ClusterMap`.
- `Retrier`, the base of both, applies timeouts and retries after outages.
"""
