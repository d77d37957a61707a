"""Handles, attributes and descriptions, and their messages."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tensoryard import _tensors
from tensoryard._errors import InvalidArgumentError
from tensoryard.v1 import cluster_pb2, resources_pb2, values_pb2


class Handle(NamedTuple):
    """Spells a resource's name. It keeps nothing alive.

    Attributes:
        kind: "table", "variable", "ordered_map", "unordered_map" or "quantile_stream"; empty for
            whichever fits.
        incarnation: If not 0, the handle stops working once that resource is deleted.
        scope: Not 0 for a private resource.
    """

    container: str
    name: str
    kind: str = ""
    incarnation: int = 0
    scope: int = 0

    def __str__(self) -> str:
        return f'{self.kind or "resource"} "{self.container or "default"}/{self.name}"'


@dataclass(frozen=True)
class ResourceInfo:
    """A resource at one instant.

    Attributes:
        spec: What it was created with. Dtypes are names, and shapes and lists are tuples.
        size: A table's rows, a variable's elements, a map's ready tuples, or the rows that a
            quantile stream has been given since its last flush.
        bytes: The memory that it holds.
        state: What else there is to say of it now, such as a map's counts.
    """

    handle: Handle
    spec: dict[str, Any]
    size: int
    bytes: int
    state: dict[str, Any]


@dataclass(frozen=True)
class ContainerInfo:
    """A container at one instant.

    Attributes:
        durability: "memory", "journal" or "sync".
        has_own_durability: If false, it follows the daemon's default.
    """

    name: str
    resource_count: int
    bytes: int
    durability: str
    has_own_durability: bool


@dataclass(frozen=True)
class BackupInfo:
    container: str  # That was backed up, or restored into.
    resource_count: int
    file_bytes: int


@dataclass(frozen=True)
class ServerInfo:
    version: str
    max_message_bytes: int
    memory_limit_bytes: int
    memory_used_bytes: int
    recovering: bool  # While it is, the fields below say nothing.
    default_durability: str
    disk_used_bytes: int
    disk_problem: str  # Why a write would be refused now, if it would.
    sync_count: int  # Since the daemon started.
    checkpoint_count: int
    cluster: str = ""  # The name of the one that it is in, if any.


@dataclass(frozen=True)
class ShardInfo:
    """One shard of a cluster.

    Attributes:
        term: Rises with each new primary.
        daemons: Each one's role by its address: "primary", "in_sync", "catching_up" or "down".
        planned_slot_count: What it will own once all moves are done.
    """

    name: str
    term: int
    daemons: dict[str, str]
    slot_count: int
    planned_slot_count: int
    drained: bool


@dataclass(frozen=True)
class ClusterInfo:
    """A cluster, as one of its daemons sees it.

    Attributes:
        activity: What the moves are doing or waiting for. Empty once they are all done.
        problem: Why that daemon cannot vouch for this, if it cannot.
    """

    name: str
    shards: tuple[ShardInfo, ...]
    slots_to_move: int
    activity: str
    problem: str


def cluster_from_proto(info: cluster_pb2.ClusterInfo) -> ClusterInfo:
    def shard_from_proto(shard: cluster_pb2.ShardInfo) -> ShardInfo:
        roles = {each.address: each.Role.Name(each.role).lower() for each in shard.daemons}
        return ShardInfo(
            shard.name, shard.term, roles, shard.slot_count, shard.planned_slot_count, shard.drained
        )

    shards = tuple(map(shard_from_proto, info.shards))
    return ClusterInfo(info.name, shards, info.slots_to_move, info.activity, info.problem)


DURABILITIES = {
    "memory": resources_pb2.MEMORY,
    "journal": resources_pb2.JOURNAL,
    "sync": resources_pb2.SYNC,
}


def durability_name(number: int) -> str:
    return next((name for name, known in DURABILITIES.items() if known == number), "")


def as_name(value: Any, what: str) -> str:
    """`value` as text that a message can hold."""
    try:
        return value.decode() if isinstance(value, bytes) else str.encode(value).decode()
    except (TypeError, UnicodeError):
        raise InvalidArgumentError(f"{what} must be text, got {value!r}") from None


def as_list(value: Any, what: str) -> list[Any]:
    if (
        isinstance(value, (str, bytes))
        or not isinstance(value, Iterable)
        or getattr(value, "ndim", 1) == 0
    ):
        raise InvalidArgumentError(f"{what} must be a list, got {type(value).__name__}")
    return list(value)


def as_shape(value: Any, what: str) -> tuple[int, ...]:
    """Takes one size or several. None is an unknown size."""
    try:
        sizes = value if isinstance(value, Iterable) else [value]
        return tuple(-1 if size is None else operator.index(size) for size in sizes)
    except TypeError:
        raise InvalidArgumentError(f"{what} must be a list of sizes, got {value!r}") from None


def handle_to_proto(handle: Handle) -> values_pb2.ResourceRef:
    try:
        return values_pb2.ResourceRef(**handle._asdict())
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{handle!r} is not a valid handle") from None


def handle_from_proto(ref: values_pb2.ResourceRef) -> Handle:
    return Handle(ref.container, ref.name, ref.kind, ref.incarnation, ref.scope)


def encode_attr(type_name: str, value: Any, what: str) -> bytes:
    """A serialized AttrValue of the type that an AttrDef names."""
    fields: dict[str, Any]
    if type_name == "string":
        fields = {"string_value": as_name(value, what)}
    elif type_name == "dtype":
        fields = {"dtype": _tensors.NUMBER_OF_DTYPE[_tensors.as_dtype(value)]}
    elif type_name == "shape":
        unknown = {"unknown_rank": True}
        fields = {"shape": unknown if value is None else {"dims": as_shape(value, what)}}
    elif type_name == "dtype_list":
        numbers = [_tensors.NUMBER_OF_DTYPE[_tensors.as_dtype(v)] for v in as_list(value, what)]
        fields = {"dtype_list": {"values": numbers}}
    elif type_name == "int_list":
        fields = {"int_list": {"values": as_list(value, what)}}
    elif type_name == "shape_list":
        shapes = [{"dims": as_shape(shape, what)} for shape in as_list(value, what)]
        fields = {"shape_list": {"values": shapes}}
    elif type_name == "bytes":
        fields = {"bytes_value": value.encode() if isinstance(value, str) else value}
    elif type_name == "string_list":
        fields = {"string_list": {"values": [as_name(v, what) for v in as_list(value, what)]}}
    else:
        fields = {f"{type_name}_value": value.item() if isinstance(value, np.generic) else value}
    try:
        return values_pb2.AttrValue(**fields).SerializeToString()
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{what} is not a valid {type_name}: {value!r}") from None


def decode_attr(attr: values_pb2.AttrValue) -> Any:
    field = attr.WhichOneof("value")
    if field == "dtype":
        return _tensors.dtype_name(_tensors.DTYPE_OF_NUMBER[attr.dtype])
    if field == "shape":
        return None if attr.shape.unknown_rank else tuple(attr.shape.dims)
    if field == "dtype_list":
        return tuple(
            _tensors.dtype_name(_tensors.DTYPE_OF_NUMBER[n]) for n in attr.dtype_list.values
        )
    if field in ("string_list", "int_list"):
        return tuple(getattr(attr, field).values)
    if field == "shape_list":
        return tuple(tuple(shape.dims) for shape in attr.shape_list.values)
    return getattr(attr, field) if field else None


def info_from_proto(info: resources_pb2.ResourceInfo) -> ResourceInfo:
    spec, state = (
        {name: decode_attr(attrs[name]) for name in sorted(attrs)}
        for attrs in (info.spec, info.state)
    )
    return ResourceInfo(handle_from_proto(info.resource), spec, info.size, info.bytes, state)


def container_from_proto(info: resources_pb2.ContainerInfo) -> ContainerInfo:
    durability = durability_name(info.durability)
    return ContainerInfo(
        info.name, info.resource_count, info.bytes, durability, info.has_own_durability
    )
