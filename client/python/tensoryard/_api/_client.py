"""`connect` and Client, the entry points of the package."""

from __future__ import annotations

import os
from typing import Any

from tensoryard._api import _backup, _container, _raw_ops
from tensoryard._api._batch import Batch
from tensoryard._api._container import Container
from tensoryard._base import _infos
from tensoryard._base._infos import BackupInfo, ClusterInfo, ContainerInfo, ResourceInfo, ServerInfo
from tensoryard._base._values import as_name
from tensoryard._transport._connection import Connection, open_connection
from tensoryard._transport._credentials import Credentials, FilePath
from tensoryard.v1 import cluster_pb2, ops_pb2, resources_pb2, service_pb2


def connect(
    address: str | None = None,
    *,
    timeout: float | None = 60.0,
    connect_timeout: float = 3.0,
    token: str | None = None,
    tls: bool | None = None,
    ca_cert: FilePath | None = None,
    client_cert: FilePath | None = None,
    client_key: FilePath | None = None,
    server_name: str | None = None,
) -> Client:
    """Connects to a daemon, or to the cluster that it is in.

    Args:
        address: HOST:PORT. For a cluster, one or more of its daemons, separated by commas; the
            client learns the others from any that answers. Defaults to $TENSORYARD_ADDRESS, or else
            127.0.0.1:7470.
        timeout: Seconds that a call may take unless it is given its own timeout. None is no limit.
            A call that waits for other clients, such as a take from a staging map, is limited only
            by its own timeout; there, this value limits the wait for a daemon that is down.
        connect_timeout: Seconds to wait for the daemon's first answer.
        token: The access token, if the daemon requires one. This argument and the following ones
            default to $TENSORYARD_TOKEN, $TENSORYARD_TLS, $TENSORYARD_CA_CERT and so on.
        tls: Whether to use TLS. Any of the next four arguments implies TLS.
        ca_cert: A PEM file of the authority that signed the daemon's certificate. Defaults to the
            system's trusted authorities.
        client_cert: A PEM file of the client's certificate, for mutual TLS.
        client_key: A PEM file of the private key for `client_cert`.
        server_name: The name that the daemon's certificate must have, if not the address's host.

    Raises:
        UnauthenticatedError: The daemon needs a token, or does not know this one.
        UnavailableError: No daemon answered.
    """
    address = address or os.environ.get("TENSORYARD_ADDRESS") or "127.0.0.1:7470"
    credentials = Credentials.load(token, tls, ca_cert, client_cert, client_key, server_name)
    return Client(
        open_connection(as_name(address, "address"), credentials, timeout, connect_timeout)
    )


class Client:
    """A connection to a daemon or a cluster. `connect` makes one. Thread-safe.

    A forked or unpickled copy reconnects by itself, as do the objects that were opened through it.

    If the daemon is restarting, a call waits for it and is retried, until the call's timeout. A
    retried write is applied only once.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._catalog = _raw_ops.OpCatalog(connection)

    def __repr__(self) -> str:
        return f"<tensoryard client of {self.address}>"

    @property
    def address(self) -> str:
        return self._connection.address

    @property
    def raw_ops(self) -> _raw_ops.RawOps:
        """Every op as a function that mirrors `tf.raw_ops`, and also takes `timeout`."""
        return _raw_ops.RawOps(self._catalog, self._run_raw)

    def container(self, name: str = "default") -> Container:
        """Returns a Container. Sends nothing: a container exists once it holds a resource."""
        return Container(self._connection, self._catalog, name)

    def batch(self, *, timeout: float | None = None) -> Batch:
        """Returns an empty Batch, which runs several ops in one round trip."""
        return Batch(self._connection, self._catalog, timeout)

    def containers(self, *, timeout: float | None = None) -> list[ContainerInfo]:
        """Lists the containers, sorted by name."""
        request = resources_pb2.ListContainersRequest()
        pages = self._connection.pages(request, resources_pb2.ListContainersResponse, timeout)
        return [_infos.container_from_proto(info) for page in pages for info in page.containers]

    def resources(self, *, timeout: float | None = None) -> list[ResourceInfo]:
        """Lists the resources of every container, sorted by container, name and kind."""
        return _container.list_resources(self._connection, "", timeout)

    def ops(self) -> list[ops_pb2.OpDef]:
        """The declaration of every op, sorted by name."""
        return [op for name, op in self._catalog.by_name().items() if name == op.name]

    def server_info(self, *, timeout: float | None = None) -> ServerInfo:
        request = service_pb2.GetServerInfoRequest()
        info = self._connection.call(request, service_pb2.GetServerInfoResponse, timeout)
        return _infos.server_from_proto(info)

    def cluster_info(self, *, timeout: float | None = None) -> ClusterInfo:
        """The shards and their daemons. Raises FailedPreconditionError outside a cluster."""
        request = cluster_pb2.DescribeClusterRequest()
        response = self._connection.call(request, cluster_pb2.DescribeClusterResponse, timeout)
        return _infos.cluster_from_proto(response.info)

    def restore(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> BackupInfo:
        """Restores a backup into the container that it was taken from. See `Container.restore`."""
        return _backup.restore(self._connection, "", path, timeout)

    def checkpoint(self, *, timeout: float | None = None) -> None:
        """Has the daemon write a checkpoint to its data folder now. It also does so by itself."""
        request = service_pb2.CheckpointRequest()
        self._connection.call(request, service_pb2.CheckpointResponse, timeout)

    def close(self) -> None:
        """Ends the connection, and frees the unnamed tables that were made through it."""
        self._connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run_raw(self, definition: ops_pb2.OpDef, name: str, arguments: dict[str, Any]) -> Any:
        timeout = arguments.pop("timeout", None)
        call = _raw_ops.bind(definition, name, arguments)
        if not _raw_ops.needs_scope(definition, arguments):
            return call.read(self._connection.run(call.op, timeout=timeout))
        outputs, error = self._connection.execute_in_own_scope([call.op], timeout)
        if error is not None:
            raise error
        return call.read(outputs[0])
