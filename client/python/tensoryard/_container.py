from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensoryard import (
    _backup,
    _dataset,
    _errors,
    _framing,
    _resource,
    _tensors,
    _training,
    _values,
    _variable,
)
from tensoryard._changes import ChangeFeed
from tensoryard._connection import Connection
from tensoryard._dataset import Dataset
from tensoryard._framing import Op
from tensoryard._pipeline import Pipeline
from tensoryard._quantile_stream import QuantileStream
from tensoryard._staging_map import StagingMap
from tensoryard._table import Table
from tensoryard._training import Initializer, Optimizer
from tensoryard._values import BackupInfo, ContainerInfo, Handle, ResourceInfo
from tensoryard._variable import Variable
from tensoryard.v1 import resources_pb2, values_pb2

_MAP_KINDS = ("ordered_map", "unordered_map")
# What a table's spec leaves out.
_UNSET_TABLE_SETTINGS = {
    "initializer": None,
    "optimizer": None,
    "max_rows": 0,
    "max_bytes": 0,
    "eviction": "lru",
    "time_to_live": 0,
    "admit_after": 1,
    "sharded": False,
}


def list_resources(
    connection: Connection, container: str, timeout: float | None
) -> list[ResourceInfo]:
    request = resources_pb2.ListResourcesRequest(container=container)
    pages = connection.pages("ListResources", request, resources_pb2.ListResourcesResponse, timeout)
    return [_values.info_from_proto(info) for page in pages for info in page.resources]


class Container:
    """A namespace of resources. `Client.container` gives one.

    Attributes:
        name: The container's name.
    """

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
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
        admit_after: int | None = None,
        sharded: bool | None = None,
        timeout: float | None = None,
    ) -> Table:
        """Creates a table if both dtypes are given and there is none, and opens it.

        Args:
            key_dtype: "int32", "int64" or "string".
            value_shape: Of one row. A new table's rows are scalars unless it is given.
            initializer: Makes the rows that `lookup` does not find.
            optimizer: For `apply_gradients`.
            max_rows: New rows evict old ones beyond this. 0, the default, is no limit.
            max_bytes: Likewise, for the memory of keys, rows and slots.
            eviction: "lru", the default, or "lfu".
            time_to_live: Seconds without use until a row is removed. 0, the default, is never.
            admit_after: A key gets its row when `lookup` has seen it this often. 1 by default.
            sharded: Has a cluster spread the rows over all its shards. The caps are then for each
                shard. One daemon keeps such a table whole.

        Raises:
            NotFoundError: There is no such table, and a dtype was left out.
            InvalidArgumentError: The table exists, and differs in something that was given.
        """
        handle = self._handle(name, "table")
        wanted: dict[str, Any] = {}
        for attr, dtype in (("key_dtype", key_dtype), ("value_dtype", value_dtype)):
            if dtype is not None:
                wanted[attr] = _tensors.dtype_name(_tensors.as_dtype(dtype))
        can_create = len(wanted) == 2
        if value_shape is not None:
            wanted["value_shape"] = _values.as_shape(value_shape, "value_shape")
        attrs, settings = _encode_given(
            {
                **_training.to_attrs(Initializer, initializer),
                **_training.to_attrs(Optimizer, optimizer),
                "max_rows": ("int", max_rows),
                "max_bytes": ("int", max_bytes),
                "eviction": ("string", eviction.lower() if isinstance(eviction, str) else eviction),
                "time_to_live": ("float", time_to_live),
                "admit_after": ("int", admit_after),
                "sharded": ("bool", sharded),
            }
        )
        info = self._find(handle, can_create, timeout)
        if info is None:
            attrs += _framing.attrs(
                key_dtype=("dtype", key_dtype),
                value_dtype=("dtype", value_dtype),
                value_shape=("shape", wanted.get("value_shape", ())),
            )
            create = Op("OpenTable", {}, _name_attrs(handle) + attrs)
            (handle,) = self._connection.run(create, timeout=timeout)
            info = _resource.describe(self._connection, handle, timeout)
        # A setting of another initializer or optimizer differs only because that does.
        spec = _UNSET_TABLE_SETTINGS | info.spec
        wanted |= {attr: value for attr, value in settings.items() if attr in spec}
        _check_spec(dataclasses.replace(info, spec=spec), wanted)
        return Table(self._connection, info)

    def variable(
        self,
        name: str,
        initial_value: Any = None,
        *,
        dtype: Any = None,
        shape: Sequence[int] | int | None = None,
        timeout: float | None = None,
    ) -> Variable:
        """Creates a variable if there is none, and opens it. One that exists keeps its value.

        Args:
            initial_value: Of any size. Python numbers become int32 or float32 unless `dtype` is
                given. Without a value, `dtype` and `shape` together create zeros.

        Raises:
            NotFoundError: There is no such variable, and too little was given to create it.
            InvalidArgumentError: The variable exists with another dtype or shape.
        """
        handle = self._handle(name, "variable")
        wanted: dict[str, Any] = {}
        inputs = {}
        if shape is not None:
            wanted["shape"] = _values.as_shape(shape, "shape")
        if initial_value is not None:
            what = f"{handle}: initial_value"
            inputs["initial_value"] = value = (
                _tensors.infer(initial_value, what)
                if dtype is None
                else _tensors.convert(initial_value, _tensors.as_dtype(dtype), what)
            )
            dtype = value.dtype
            if wanted.setdefault("shape", value.shape) != value.shape:
                raise _errors.InvalidArgumentError(
                    f"{what} must have shape {list(wanted['shape'])}, got {list(value.shape)}"
                )
        if dtype is not None:
            wanted["dtype"] = _tensors.dtype_name(_tensors.as_dtype(dtype))
        info = self._find(handle, len(wanted) == 2, timeout)
        if info is not None:
            _check_spec(info, wanted)
            return Variable(self._connection, info.handle, _tensors.as_dtype(info.spec["dtype"]))
        if inputs and not _variable.fits_one_message(self._connection, value):
            _variable.upload(self._connection, handle, inputs.pop("initial_value"), True, timeout)
        spec = _framing.attrs(dtype=("dtype", dtype), shape=("shape", wanted["shape"]))
        create = Op("OpenVariable", inputs, _name_attrs(handle) + spec)
        (handle,) = self._connection.run(create, timeout=timeout)
        return Variable(self._connection, handle, _tensors.as_dtype(dtype))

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
        timeout: float | None = None,
    ) -> StagingMap:
        """Creates a staging map if `components` is given and there is none, and opens it.

        Args:
            components: The dtype of each by name, or just a list of dtypes. Shapes are free.
            ordered: Whether the smallest key comes out first, as it does by default. Otherwise
                tuples come in the order in which they became complete.
            capacity: The most tuples that are ready or leased. 0, the default, is no limit.
            memory_limit: The most bytes in all tuples but the failed. Likewise.
            max_attempts: After this many lost leases a tuple is set aside. 5 by default, 0 never.
            expire_after: Seconds until an incomplete tuple is dropped. 0, the default, is never.

        Raises:
            NotFoundError: There is no such map, and `components` was left out.
            InvalidArgumentError: The map exists, and differs in something that was given.
        """
        given: dict[str, tuple[str, Any]] = {
            "capacity": ("int", capacity),
            "memory_limit": ("int", memory_limit),
            "max_attempts": ("int", max_attempts),
            "expire_after": ("float", expire_after),
        }
        if isinstance(components, Mapping):
            given["names"] = ("string_list", list(components))
            given["dtypes"] = ("dtype_list", list(components.values()))
        elif components is not None:
            given["dtypes"] = ("dtype_list", _values.as_list(components, "components"))
        attrs, wanted = _encode_given(given)
        handles = [
            self._handle(name, kind) for kind in _MAP_KINDS[:: -1 if ordered is False else 1]
        ]

        def find() -> ResourceInfo | None:
            found = [info for handle in handles if (info := self._find(handle, True, timeout))]
            if found and ordered is not None and found[0].handle.kind != handles[0].kind:
                raise _errors.InvalidArgumentError(
                    f"{found[0].handle}: it exists with ordered {not ordered}, not {ordered}"
                )
            if len(found) > 1 and ordered is None:  # TensorFlow's ops can make both.
                raise _errors.InvalidArgumentError(
                    f"{handles[0]} and {handles[1]} both exist; say which with `ordered`"
                )
            return found[0] if found else None

        attrs += _framing.attrs(ordered=("bool", True if ordered is None else ordered))
        create = None if components is None else "OpenStagingMap"
        info = self._find_or_create(find, create, handles[0], attrs, timeout)
        if abs(wanted.get("expire_after", -1) - info.spec["expire_after"]) < 1e-6:
            del wanted["expire_after"]  # The daemon keeps whole microseconds.
        _check_spec(info, wanted)
        return StagingMap(self._connection, info)

    def quantile_stream(
        self,
        name: str,
        features: int | Sequence[str] | None = None,
        *,
        epsilon: float | None = None,
        timeout: float | None = None,
    ) -> QuantileStream:
        """Creates a quantile stream if `features` is given and there is none, and opens it.

        Args:
            features: How many there are, or their names.
            epsilon: The most that a rank may be off, as a share of the weight. 0.001 by default.

        Raises:
            NotFoundError: There is no such stream, and `features` was left out.
            InvalidArgumentError: The stream exists, and differs in something that was given.
        """
        handle = self._handle(name, "quantile_stream")
        given: dict[str, tuple[str, Any]] = {
            "epsilon": ("float", epsilon),
            "features": ("int", features),
        }
        if features is not None and not isinstance(features, (int, np.integer)):
            names = _values.as_list(features, "features")
            given |= {"names": ("string_list", names), "features": ("int", len(names))}
        attrs, wanted = _encode_given(given)
        create = None if features is None else "OpenQuantileStream"
        info = self._find_or_create(
            lambda: self._find(handle, True, timeout), create, handle, attrs, timeout
        )
        if epsilon is not None and float(np.float32(epsilon)) == info.spec["epsilon"]:
            del wanted["epsilon"]  # TensorFlow's op can give only a float32.
        _check_spec(info, wanted)
        return QuantileStream(self._connection, info)

    def dataset(
        self, name: str, pipeline: Pipeline | None = None, *, timeout: float | None = None
    ) -> Dataset:
        """Registers `pipeline` if it is given and there is no such dataset, and opens the dataset.

        Args:
            name: With a pipeline it may be "". The dataset then gets a generated name, and expires
                when it is long unused.

        Raises:
            NotFoundError: There is no such dataset, and `pipeline` was left out.
            InvalidArgumentError: The dataset exists with another pipeline or other data.
            UnimplementedError: The daemon cannot run one of the pipeline's ops.
        """
        if pipeline is not None:
            dataset_id = _dataset.register(self._connection, pipeline, self.name, name, timeout)
            name = name or dataset_id.rpartition("/")[2]
        info = _resource.describe(self._connection, self._handle(name, "dataset"), timeout)
        return Dataset(self._connection, info.handle, timeout)

    def changes(self, position: str | None = None, *, timeout: float | None = None) -> ChangeFeed:
        """Follows what happens in the container after `position`, or from now on.

        Raises:
            OutOfRangeError: The position is too old. Start a new feed, then read all again.
        """
        return ChangeFeed(self._connection, self.name, position, timeout)

    def resources(self, *, timeout: float | None = None) -> list[ResourceInfo]:
        """Sorted by name and kind."""
        return list_resources(self._connection, self.name, timeout)

    def describe(self, name: str, *, kind: str = "", timeout: float | None = None) -> ResourceInfo:
        """`kind` is needed only where two kinds share the name."""
        return _resource.describe(self._connection, self._handle(name, kind), timeout)

    def delete(
        self, name: str, *, kind: str = "", missing_ok: bool = False, timeout: float | None = None
    ) -> None:
        """`kind` is needed only where two kinds share the name."""
        _resource.delete(self._connection, self._handle(name, kind), missing_ok, timeout)

    def reset(self, *, timeout: float | None = None) -> int:
        """Deletes every resource in the container, and returns how many there were."""
        request = resources_pb2.ResetContainerRequest(container=self.name)
        return self._connection.call(
            "ResetContainer", request, resources_pb2.ResetContainerResponse, timeout
        ).deleted_count

    def info(self, *, timeout: float | None = None) -> ContainerInfo:
        """Its size and durability."""
        request = resources_pb2.DescribeContainerRequest(container=self.name)
        response = self._connection.call(
            "DescribeContainer", request, resources_pb2.DescribeContainerResponse, timeout
        )
        return _values.container_from_proto(response.info)

    def set_durability(self, durability: str | None, *, timeout: float | None = None) -> None:
        """Sets "memory", "journal" or "sync", or with None goes back to the daemon's default.

        Leaving "memory" stores the container first, which takes time in proportion to its size.
        Entering it discards what was stored. The setting itself always persists.
        """
        level = _values.DURABILITIES.get(str(durability).lower())
        if level is None and durability is not None:
            raise _errors.InvalidArgumentError(
                f'a durability is "memory", "journal", "sync" or None, got {durability!r}'
            )
        request = resources_pb2.ConfigureContainerRequest(
            container=self.name, durability=level or resources_pb2.DURABILITY_UNSPECIFIED
        )
        self._connection.call(
            "ConfigureContainer", request, resources_pb2.ConfigureContainerResponse, timeout
        )

    def backup(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> BackupInfo:
        """Saves the container as it was at one instant during the call, while writes go on.

        A file at `path` is replaced only by a whole backup. `timeout` is for each part of it.

        Raises:
            NotFoundError: There is no such container.
            OSError: The file cannot be written.
        """
        return _backup.backup(self._connection, self.name, path, timeout)

    def restore(self, path: str | os.PathLike[str], *, timeout: float | None = None) -> BackupInfo:
        """Replaces all that the container holds with a backup of any container, at one instant.

        A failure changes nothing. `timeout` is for each part of the file.

        Raises:
            DataLossError: The file is cut or altered.
            OSError: The file cannot be read.
        """
        return _backup.restore(self._connection, self.name, path, timeout)

    def _handle(self, name: str, kind: str) -> Handle:
        return Handle(self.name, _values.as_name(name, "a resource's name"), kind)

    def _find_or_create(
        self,
        find: Callable[[], ResourceInfo | None],
        create: str | None,
        handle: Handle,
        attrs: tuple[tuple[str, bytes], ...],
        timeout: float | None,
    ) -> ResourceInfo:
        if info := find():
            return info
        if create is not None:
            try:
                op = Op(create, {}, _name_attrs(handle) + attrs)
                (handle,) = self._connection.run(op, timeout=timeout)
            except _errors.InvalidArgumentError:
                # Another client may have just made it, with settings that this call left open.
                if info := find():
                    return info
                raise
        return _resource.describe(self._connection, handle, timeout)

    def _find(self, handle: Handle, missing_ok: bool, timeout: float | None) -> ResourceInfo | None:
        with contextlib.suppress(*([_errors.NotFoundError] if missing_ok else [])):
            return _resource.describe(self._connection, handle, timeout)
        return None


def _name_attrs(handle: Handle) -> tuple[tuple[str, bytes], ...]:
    return _framing.attrs(
        container=("string", handle.container), shared_name=("string", handle.name)
    )


def _encode_given(
    given: dict[str, tuple[str, Any]],
) -> tuple[tuple[tuple[str, bytes], ...], dict[str, Any]]:
    """Those that are not None: as attributes, and as a spec would show them."""
    attrs = _framing.attrs(**{name: typed for name, typed in given.items() if typed[1] is not None})
    decoded = {name: _values.decode_attr(values_pb2.AttrValue.FromString(v)) for name, v in attrs}
    return attrs, decoded


def _check_spec(info: ResourceInfo, wanted: dict[str, Any]) -> None:
    def show(value: Any) -> Any:
        return list(value) if isinstance(value, tuple) else value

    differences = [
        f"{name} {show(info.spec[name])}, not {show(value)}"
        for name, value in wanted.items()
        if info.spec[name] != value
    ]
    if differences:
        raise _errors.InvalidArgumentError(
            f"{info.handle}: it exists with {'; '.join(differences)}"
        )
