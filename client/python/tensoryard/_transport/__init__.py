"""How ops reach a daemon or a cluster: connections, framing, retries and routing.

From the caller down to the network:

- `Connection` runs ops and RPCs. `ClusterConnection` also routes them to shards, by a `Roster`.
- `RetryingConnection`, the base of both, applies timeouts and retries after outages.
- `Channel` holds one process's connections to one address.
- `StreamPool` lends each thread a stream for its ops: a `SocketStream`, or else a grpcio call.
- `Transport` makes all calls that go through grpcio.
"""
