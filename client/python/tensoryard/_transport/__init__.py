"""The client's I/O: sockets, grpcio and threads. `_protocol` decides what is sent.

From the caller down to the network:

- `Connection` wraps a `Caller`, and adds scopes and read-ahead.
- `ThreadedClusterMap` keeps a cluster's map current.
- `BlockingTransport` holds one process's connections to one address.
- `StreamPool` lends each thread a stream for its ops: a `SocketStream`, or else a grpcio call.
- `GrpcioChannel` makes all calls that go through grpcio.

The asyncio client runs the same code through `_base/_bridge.py`, on an `AsyncioTransport`.
"""
