"""Container: opens, lists, backs up and configures the resources in one namespace."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tensoryard._api import _backup
from tensoryard._api._raw_ops import OpCatalog
from tensoryard._api._transaction import Transaction
from tensoryard._base import _errors, _infos, _values
from tensoryard._base._infos import BackupInfo, ContainerInfo, ResourceInfo, SnapshotInfo
from tensoryard._base._values import Handle
from tensoryard._datasets import _dataset, _reader
from tensoryard._datasets._dataset import Dataset
from tensoryard._datasets._pipeline import Pipeline
from tensoryard._resources import _resource, _training
from tensoryard._resources._changes import ChangeFeed
from tensoryard._resources._model import Model
from tensoryard._resources._opening import Given, Opener
from tensoryard._resources._quantile_stream import QuantileStream
from tensoryard._resources._replay_buffer import ReplayBuffer
from tensoryard._resources._staging_map import StagingMap
from tensoryard._resources._table import Table
from tensoryard._resources._training import Initializer, Optimizer
from tensoryard._resources._variable import Variable
from tensoryard._transport._connection import Connection
from tensoryard.v1 import backups_pb2, resources_pb2


def list_resources(
    connection: Connection, container: str, timeout: float | None
) -> list[ResourceInfo]:
    request = resources_pb2.ListResourcesRequest(container=container)
    pages = connection.pages(request, resources_pb2.ListResourcesResponse, timeout)
    return [_infos.info_from_proto(info) for page in pages for info in page.resources]


class Container:
    """A namespace of resources. `Client.container` gives one.

    Attributes:
        name: The container's name.
    """

    def __init__(self, connection: Connection, catalog: OpCatalog, name: str) -> None:
        self._connection = connection
        self._catalog = catalog
        self.name = _values.as_name(name, "a container's name") or "default"

    def __repr__(self) -> str:
        return f'<container "{self.name}">'

    def table(
        self,
        name: str,
        *,
        key_dtype: Any = None,
        value_dtype: Any = None,
        value_shape: Sequence[int] | int | None = None,
        initializer: Initializer | None = None,
        optimizer: Optimizer | None = None,
        max_rows: int | None = None,
        max_bytes: int | None = None,
        eviction: str | None = None,
        time_to_live: float | None = None,
        expiry: str | None = None,
        admit_after: int | None = None,
        memory_bytes: int | None = None,
        quantization: str | None = None,
        sharded: bool | None = None,
        timeout: float | None = None,
    ) -> Table:
        """Opens a table. If it does not exist and both dtypes are given, creates it.

        Args:
            key_dtype: "int32", "int64" or "string".
            value_shape: The shape of one row. By default a new table's rows are scalars.
            initializer: Makes the rows that `lookup` does not find.
            optimizer: Updates the rows in `apply_gradients`.
            max_rows: Beyond this many rows, new rows evict old ones. 0, the default, is no limit.
            max_bytes: Like `max_rows`, for the memory of keys, rows and optimizer slots.
            eviction: "lru", the default, or "lfu".
            time_to_live: Seconds without use until a row is removed. 0, the default, is never.
            expiry: "use", the default, or "write", to count `time_to_live` from the last write.
            admit_after: A key gets its row when `lookup` has seen it this often. 1 by default.
            memory_bytes: Keeps only this much in memory, the hot rows, and the rest on disk.
            quantization: "uint8" stores float32 rows with a byte for each element.
            sharded: Whether a cluster spreads the rows over all its shards. Outside a cluster, the
                daemon holds all rows.

        Raises:
            NotFoundError: There is no such table, and a dtype was left out.
            InvalidArgumentError: The table exists, but differs from a setting that was given.
        """
        settings = {
            **_training.to_attrs(Initializer, initializer),
            **_training.to_attrs(Optimizer, optimizer),
            **_training.table_attrs(
                max_rows=max_rows,
                max_bytes=max_bytes,
                eviction=eviction,
                time_to_live=time_to_live,
                expiry=expiry,
                admit_after=admit_after,
                memory_bytes=memory_bytes,
                quantization=quantization,
            ),
            "sharded": ("bool", sharded),
        }
        opener = self._opener(name, "table", timeout)
        return opener.table(key_dtype, value_dtype, value_shape, settings)

    def variable(
        self,
        name: str,
        initial_value: Any = None,
        *,
        dtype: Any = None,
        shape: Sequence[int] | int | None = None,
        timeout: float | None = None,
    ) -> Variable:
        """Opens a variable, creating it if necessary. An existing variable keeps its value.

        Args:
            initial_value: May be of any size. Python numbers become int32 or float32 unless `dtype`
                is given. Without a value, `dtype` and `shape` together create zeros.

        Raises:
            NotFoundError: There is no such variable, and too little was given to create it.
            InvalidArgumentError: The variable exists with another dtype or shape.
        """
        return self._opener(name, "variable", timeout).variable(initial_value, dtype, shape)

    def staging_map(
        self,
        name: str,
        components: Mapping[str, Any] | Sequence[Any] | None = None,
        *,
        ordered: bool | None = None,
        capacity: int | None = None,
        memory_limit: int | None = None,
        max_attempts: int | None = None,
        expire_after: float | None = None,
        group_size: int | None = None,
        timeout: float | None = None,
    ) -> StagingMap:
        """Opens a staging map. If it does not exist and `components` is given, creates it.

        Args:
            components: A dict from name to dtype, or a list of dtypes. Shapes may vary by tuple.
            ordered: Whether the smallest key comes out first, as it does by default. Otherwise
                tuples come in the order in which they became complete.
            capacity: The most tuples that are ready or leased. 0, the default, is no limit.
            memory_limit: The most bytes in tuples, except failed ones. 0, the default, is no limit.
            max_attempts: After this many lost leases a tuple is set aside. 5 by default, 0 never.
            expire_after: Seconds until an incomplete tuple is dropped. 0, the default, is never.
            group_size: Tuples are taken in whole groups of this many. 0, the default, is singly.

        Raises:
            NotFoundError: There is no such map, and `components` was left out.
            InvalidArgumentError: The map exists, but differs from a setting that was given.
        """
        given: Given = {
            "capacity": ("int", capacity),
            "memory_limit": ("int", memory_limit),
            "max_attempts": ("int", max_attempts),
            "expire_after": ("float", expire_after),
            "group_size": ("int", group_size),
        }
        return self._opener(name, "", timeout).staging_map(components, ordered, given)

    def model(self, name: str, *, keep: int | None = None, timeout: float | None = None) -> Model:
        """Opens a model, creating it if necessary.

        Args:
            keep: How many versions it keeps. 3 by default.

        Raises:
            InvalidArgumentError: The model exists with another `keep`.
        """
        return self._opener(name, "model", timeout).model(keep)

    def replay_buffer(
        self,
        name: str,
        components: Mapping[str, Any] | None = None,
        *,
        capacity: int | None = None,
        priority_exponent: float | None = None,
        min_size: int | None = None,
        samples_per_insert: float | None = None,
        rate_slack: int | None = None,
        timeout: float | None = None,
    ) -> ReplayBuffer:
        """Opens a replay buffer. If it does not exist, `components` and `capacity` create it.

        Args:
            components: A dict from name to dtype.
            capacity: Beyond this many items, the oldest make way.
            priority_exponent: An item is sampled in proportion to its priority raised to this. 1 by
                default, and 0 is uniform.
            min_size: Sampling waits for this many items. 1 by default.
            samples_per_insert: Each added item allows this many samples, and adding waits while
                samplers lag. With 0, the default, neither waits for the other.
            rate_slack: How many samples the samplers may lag, beyond those of the first `min_size`
                items. 1,024 by default.

        Raises:
            NotFoundError: There is no such buffer, and too little was given to create it.
            InvalidArgumentError: The buffer exists, but differs from a setting that was given.
        """
        given: Given = {
            "capacity": ("int", capacity),
            "priority_exponent": ("float", priority_exponent),
            "min_size": ("int", min_size),
            "samples_per_insert": ("float", samples_per_insert),
            "rate_slack": ("int", rate_slack),
        }
        return self._opener(name, "replay_buffer", timeout).replay_buffer(components, given)

    def quantile_stream(
        self,
        name: str,
        features: int | Sequence[str] | None = None,
        *,
        epsilon: float | None = None,
        timeout: float | None = None,
    ) -> QuantileStream:
        """Opens a quantile stream. If it does not exist and `features` is given, creates it.

        Args:
            features: The number of features, or their names.
            epsilon: The largest rank error, as a fraction of the total weight. 0.001 by default.

        Raises:
            NotFoundError: There is no such stream, and `features` was left out.
            InvalidArgumentError: The stream exists, but differs from a setting that was given.
        """
        return self._opener(name, "quantile_stream", timeout).quantile_stream(features, epsilon)

    def dataset(
        self, name: str, pipeline: Pipeline | Dataset | None = None, *, timeout: float | None = None
    ) -> Dataset:
        """Opens a dataset. If it does not exist and `pipeline` is given, registers the pipeline.

        Args:
            name: May be "" if `pipeline` is given. The dataset then gets a generated name, and
                expires after a long time without use.
            pipeline: May also be a dataset that you may read, in any container. This one then gives
                the same elements, and has jobs of its own.

        Raises:
            NotFoundError: There is no such dataset, and `pipeline` was left out.
            InvalidArgumentError: The dataset exists with another pipeline or other data.
            UnimplementedError: The daemon cannot run one of the pipeline's ops.
        """
        if pipeline is not None:
            dataset_id = (
                pipeline._copy_to(self._connection, self.name, name, timeout)
                if isinstance(pipeline, Dataset)
                else _dataset.register(self._connection, pipeline, self.name, name, timeout)
            )
            name = name or dataset_id.rpartition("/")[2]
        info = _resource.describe(self._connection, self._handle(name, "dataset"), timeout)
        return Dataset(self._connection, info.handle, timeout)

    def transaction(self, *, timeout: float | None = None) -> Transaction:
        """Returns an empty Transaction, whose ops apply together or not at all."""
        return Transaction(self._connection, self._catalog, self.name, timeout)

    def changes(self, position: str | None = None, *, timeout: float | None = None) -> ChangeFeed:
        """Returns a feed of the container's changes after `position`, or from now on.

        Raises:
            OutOfRangeError: The position is too old. Start a new feed, then reread the resources.
        """
        return ChangeFeed(self._connection, self.name, position, timeout)

    def resources(self, *, timeout: float | None = None) -> list[ResourceInfo]:
        """Lists the container's resources, sorted by name and kind."""
        return list_resources(self._connection, self.name, timeout)

    def describe(self, name: str, *, kind: str = "", timeout: float | None = None) -> ResourceInfo:
        """Describes a resource. `kind` is needed only if two resources share the name."""
        return _resource.describe(self._connection, self._handle(name, kind), timeout)

    def delete(
        self, name: str, *, kind: str = "", missing_ok: bool = False, timeout: float | None = None
    ) -> None:
        """Deletes a resource. `kind` is needed only if two resources share the name."""
        _resource.delete(self._connection, self._handle(name, kind), missing_ok, timeout)

    def reset(self, *, timeout: float | None = None) -> int:
        """Deletes every resource in the container, and returns how many there were."""
        request = resources_pb2.ResetContainerRequest(container=self.name)
        return self._connection.call(
            request, resources_pb2.ResetContainerResponse, timeout
        ).deleted_count

    def info(self, *, timeout: float | None = None) -> ContainerInfo:
        """Returns the container's size and durability."""
        request = resources_pb2.DescribeContainerRequest(container=self.name)
        response = self._connection.call(request, resources_pb2.DescribeContainerResponse, timeout)
        return _infos.container_from_proto(response.info)

    def set_durability(self, durability: str | None, *, timeout: float | None = None) -> None:
        """Sets the durability to "memory", "journal" or "sync", or None for the daemon's default.

        A change from "memory" first writes the container to disk, which takes time in proportion to
        its size. A change to "memory" discards the copy on disk. The setting itself always
        persists.
        """
        level = _infos.DURABILITIES.get(str(durability).lower())
        if level is None and durability is not None:
            raise _errors.InvalidArgumentError(
                f'a durability is "memory", "journal", "sync" or None, got {durability!r}'
            )
        request = resources_pb2.ConfigureContainerRequest(
            container=self.name, durability=level or resources_pb2.DURABILITY_UNSPECIFIED
        )
        self._connection.call(request, resources_pb2.ConfigureContainerResponse, timeout)

    def backup(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> BackupInfo:
        """Saves the container as it was at one instant during the call, while writes go on.

        A file at `path` is replaced only once the backup is complete. `timeout` is per message.

        Raises:
            NotFoundError: There is no such container.
            OSError: The file cannot be written.
        """
        return _backup.backup(self._connection, self.name, path, timeout)

    def restore(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> BackupInfo:
        """Atomically replaces the container's contents with a backup, taken from any container.

        A failure changes nothing. `timeout` is per message.

        Raises:
            DataLossError: The file is truncated or corrupt.
            OSError: The file cannot be read.
        """
        info = _backup.restore(self._connection, self.name, path, timeout)
        self._void_loops()
        return info

    def snapshot(
        self, name: str, *, replace: bool = False, timeout: float | None = None
    ) -> SnapshotInfo:
        """Keeps one instant of the container on the daemon's disk, while writes go on.

        In the body of a loop over a job, this first acknowledges all that the loop has yielded,
        including the current element or batch. By default there is no timeout.

        Raises:
            AlreadyExistsError: The container has a snapshot of this name, and `replace` is false.
            ResourceExhaustedError: The container has the most snapshots, or the disk is full.
        """
        request = backups_pb2.TakeSnapshotRequest(
            container=self.name, name=_values.as_name(name, "a snapshot's name"), replace=replace
        )
        for reader in _reader.loops_in(self._connection, self.name):
            reader.acknowledge_yielded()
        response = self._connection.call(
            request, backups_pb2.TakeSnapshotResponse, timeout, is_long=True
        )
        return _infos.snapshot_from_proto(response.info)

    def snapshots(self, *, timeout: float | None = None) -> list[SnapshotInfo]:
        """Returns the container's snapshots, oldest first."""
        request = backups_pb2.ListSnapshotsRequest(container=self.name)
        response = self._connection.call(request, backups_pb2.ListSnapshotsResponse, timeout)
        return [_infos.snapshot_from_proto(info) for info in response.snapshots]

    def rollback(self, name: str, *, timeout: float | None = None) -> SnapshotInfo:
        """Atomically replaces the container's contents with a snapshot. All snapshots stay.

        Open objects go on with the snapshot's data, and all leases end. A failure changes nothing.
        By default there is no timeout.

        Raises:
            NotFoundError: The container has no such snapshot.
        """
        request = backups_pb2.RollbackRequest(
            container=self.name, name=_values.as_name(name, "a snapshot's name")
        )
        response = self._connection.call(
            request, backups_pb2.RollbackResponse, timeout, is_long=True
        )
        self._void_loops()
        return _infos.snapshot_from_proto(response.info)

    def delete_snapshot(self, name: str, *, timeout: float | None = None) -> None:
        """Deletes a snapshot and frees its disk space. Raises NotFoundError if there is none."""
        request = backups_pb2.DeleteSnapshotRequest(
            container=self.name, name=_values.as_name(name, "a snapshot's name")
        )
        self._connection.call(request, backups_pb2.DeleteSnapshotResponse, timeout)

    def _void_loops(self) -> None:
        """Makes this thread's loops over jobs drop what they fetched from replaced contents."""
        for reader in _reader.loops_in(self._connection, self.name):
            reader.is_void = True

    def _handle(self, name: str, kind: str) -> Handle:
        return Handle(self.name, _values.as_name(name, "a resource's name"), kind)

    def _opener(self, name: str, kind: str, timeout: float | None) -> Opener:
        return Opener(self._connection, self._handle(name, kind), timeout)
