"""Dataclasses that describe resources, containers, backups, the daemon and its cluster."""

from __future__ import annotations

import datetime
from dataclasses import dataclass, fields
from typing import Any

from tensoryard._base._values import Handle, decode_attr, handle_from_proto
from tensoryard.v1 import backups_pb2, cluster_pb2, resources_pb2, service_pb2


@dataclass(frozen=True)
class ResourceInfo:
    """A resource at one instant.

    Attributes:
        spec: The settings it was created with. Dtypes are names; shapes and lists are tuples.
        size: A table's rows, a variable's elements, a map's ready tuples, or the rows that a
            quantile stream has been given since its last flush.
        bytes: The memory that it holds.
        state: Further details that depend on the kind, such as a staging map's counts.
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
        has_own_durability: If false, the container follows the daemon's default.
    """

    name: str
    resource_count: int
    bytes: int
    durability: str
    has_own_durability: bool


@dataclass(frozen=True)
class BackupInfo:
    """The result of a backup or a restore."""

    container: str  # The container that was backed up, or restored into.
    resource_count: int
    file_bytes: int


@dataclass(frozen=True)
class SnapshotInfo:
    """A named instant of a container, which the daemon keeps on its disk."""

    name: str
    time: datetime.datetime  # In UTC.
    resource_count: int
    file_bytes: int


@dataclass(frozen=True)
class ServerInfo:
    """A daemon's version, limits and state at one instant."""

    version: str
    max_message_bytes: int
    memory_limit_bytes: int
    memory_used_bytes: int
    recovering: bool  # While this is true, the fields below are not meaningful.
    default_durability: str
    disk_used_bytes: int
    disk_problem: str  # Why the disk would refuse a write now. Empty if it would not.
    sync_count: int  # Since the daemon started.
    checkpoint_count: int
    cluster: str = ""  # The name of the daemon's cluster. Empty outside a cluster.


@dataclass(frozen=True)
class ShardInfo:
    """One shard of a cluster.

    Attributes:
        term: A number that rises with each new primary.
        daemons: Each daemon's role by address: "primary", "in_sync", "catching_up" or "down".
        slot_count: How many hash slots the shard owns.
        planned_slot_count: How many hash slots it will own once all moves are done.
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
        slots_to_move: How many hash slots have yet to move to another shard.
        activity: What the moves are doing or waiting for. Empty once they are all done.
        problem: Why the daemon's view may be out of date. Normally empty.
    """

    name: str
    shards: tuple[ShardInfo, ...]
    slots_to_move: int
    activity: str
    problem: str


def cluster_from_proto(info: cluster_pb2.ClusterInfo) -> ClusterInfo:
    def shard_from_proto(shard: cluster_pb2.ShardInfo) -> ShardInfo:
        roles: dict[str, str] = {}
        for each in shard.daemons:  # A replaced daemon's address is listed again, as down.
            roles.setdefault(each.address, each.Role.Name(each.role).lower())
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


def server_from_proto(info: service_pb2.GetServerInfoResponse) -> ServerInfo:
    values = {field.name: getattr(info, field.name) for field in fields(ServerInfo)}
    values["default_durability"] = durability_name(info.default_durability)
    return ServerInfo(**values)


def snapshot_from_proto(info: backups_pb2.SnapshotInfo) -> SnapshotInfo:
    time = datetime.datetime.fromtimestamp(info.time_micros / 1e6, datetime.timezone.utc)
    return SnapshotInfo(info.name, time, info.resource_count, info.file_bytes)
