"""ClusterMap: one process's map of a cluster, and its transports to the daemons."""

from __future__ import annotations

import abc
import contextlib
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tensoryard._base import _errors
from tensoryard._base._grpc import grpc
from tensoryard._base._tensors import Array
from tensoryard._protocol._transport import CallError, OpenTransport, Transport
from tensoryard.v1 import cluster_pb2, ops_pb2

# All times are in seconds. Once a call has taken `STALL`, its daemon is probed and has
# `SIGN_OF_LIFE` to answer. The sum is below a daemon's default lease in etcd, so the call is being
# retried by the time a standby takes over.
STALL = 1.0
SIGN_OF_LIFE = 3.0
_FIRST_CONTACT = 0.5  # For a primary to answer on a new transport.
_MAP_LIFE = 3.0  # Calls refresh a map older than this, to learn of new standbys before a failover.
# The back-off for a primary that this process cannot reach, as from outside Kubernetes.
_SHORTEST_SHUN, _LONGEST_SHUN = 0.5, 30.0
SILENCE = "no daemon answers"


class Routes(NamedTuple):
    """An immutable record of which shard owns each hash slot, and how to reach its primary."""

    revision: int = 0
    shard_of_hash_slot: Array | None = None  # None until the hash slots have owners.
    primaries: tuple[Transport | None, ...] = ()  # By shard; None if there is no reachable primary.
    # By shard: its hash slots, serialized as the `slots` field of an ExecuteRequest.
    hash_slot_fields: tuple[bytes, ...] = ()


def _hash_slots_field(owns: Array) -> bytes:
    slots = np.packbits(owns, bitorder="little").tobytes()
    return ops_pb2.ExecuteRequest(slots=slots).SerializeToString()


def _primary(shard: cluster_pb2.ShardInfo) -> str | None:
    """Returns the address of the shard's primary. None if it has no primary or no hash slots."""
    leads = shard.daemons and shard.daemons[0].role == cluster_pb2.DaemonInfo.PRIMARY
    return shard.daemons[0].address if leads and shard.slot_count else None


def _ask(transport: Transport, seconds: float) -> Callable[[], bytes]:
    """Starts DescribeCluster."""
    return transport.ask("DescribeCluster", b"", seconds)


def _info(reply: bytes) -> cluster_pb2.ClusterInfo:
    return cluster_pb2.DescribeClusterResponse.FromString(reply).info


class ClusterMap(abc.ABC):
    """One process's copy of the cluster map, and its transports to the daemons. Thread-safe.

    The map says which shard owns each hash slot, and which daemon is each shard's primary. A
    refresh fetches the map from a daemon that holds its lease in etcd, and replaces `routes`.

    A subclass supplies the background work. It runs `_fetch`, one at a time, for `refresh` and
    `refresh_soon`, and calls `_check_stalled` every `STALL / 2` seconds, followed by a refresh if
    that returns False.

    Attributes:
        home: The transport for calls that are for no particular shard, and for ops that a daemon
            must forward. It is replaced only when its daemon fails, because scopes live there.
        changes: A counter that rises whenever a refresh finds a failover or a move.
    """

    def __init__(self, addresses: Iterable[str], open_transport: OpenTransport) -> None:
        self.pid = os.getpid()
        self.addresses = list(addresses)  # The given addresses, and those learnt from the map.
        self._given = list(self.addresses)
        self._open_transport = open_transport
        self.home = open_transport(self.addresses[0], False)
        self._primaries: dict[str, Transport] = {}
        # Unreachable primaries by address: when to try again, and the current back-off.
        self._shunned: dict[str, tuple[float, float]] = {}
        self._info = cluster_pb2.ClusterInfo()
        self._refreshed = self._due = -math.inf
        self._problem = ""
        self.routes = Routes()
        self.changes = 0
        self.closed = False

    @abc.abstractmethod
    def refresh_soon(self) -> None:
        """Asks for a refresh, without waiting for it."""

    @abc.abstractmethod
    def refresh(self, seconds: float) -> str:
        """Fetches the map, waiting up to `seconds`. Returns "", or the reason for failing."""

    def refresh_if_due(self, seconds: float) -> bool:
        """Refreshes an old map before a call with a timeout of `seconds`. True if it tried.

        A call with a short timeout skips this. The caller waits for the refresh, since it may fork
        next: no gRPC call may be in flight during a fork.
        """
        if (now := time.monotonic()) <= self._due or seconds <= 2 * SIGN_OF_LIFE:
            return False
        self._due = now + _MAP_LIFE
        self.refresh(SIGN_OF_LIFE)
        return True

    def describe_problem(self) -> str:
        """Describes the last known problem that could delay a call, for error messages."""
        idle = [each.name for each in self._info.shards if each.slot_count and not _primary(each)]
        return self._problem or ", ".join(f"shard {name} has no primary" for name in idle)

    def drop(self, transport: Transport) -> None:
        """Closes a primary's transport that has failed. Its calls fail too, and are retried."""
        if transport is not self.home:
            transport.close()

    def close(self) -> None:
        self.closed = True
        for transport in self._transports():
            transport.close()

    def _transports(self) -> list[Transport]:
        return [self.home, *self._primaries.values()]

    def _fetch(self, asked: float, seconds: float) -> str:
        """Refreshes, unless a refresh that began after `asked` has succeeded."""
        try:
            self._problem = "" if self._refreshed > asked else self._refresh(asked + seconds)
            return self._problem
        finally:
            if self.closed:  # A concurrent `close` may have missed the new transports.
                self.close()

    def _refresh(self, deadline: float) -> str:
        began, cause = time.monotonic(), SILENCE
        others = [address for address in self.addresses if address != self.home.address]
        # Ask the home daemon first, or last if its transport has failed.
        for address in (
            [*others, self.home.address] if self.home.closed else [self.home.address, *others]
        ):
            if self.closed or (left := deadline - time.monotonic()) <= 0:
                break
            is_home = address == self.home.address and not self.home.closed
            transport = self.home if is_home else self._open_transport(address, False)
            try:
                info = _info(_ask(transport, min(left, SIGN_OF_LIFE if is_home else STALL))())
                cause = info.problem and f"the daemon at {address} has no lease: {info.problem}"
            except CallError as error:
                if error.code == grpc.StatusCode.UNAUTHENTICATED:
                    raise _errors.UnauthenticatedError(error.details) from None
                cause = f"{address}: {error.details}"
                if is_home:
                    transport.close()
            if not cause:
                if not is_home:
                    self.home.close()
                    self.home = transport
                self._adopt(info)
                self._refreshed, self._due = began, began + _MAP_LIFE
                return ""
            if not is_home:
                transport.close()
                self.addresses.append(self.addresses.pop(self.addresses.index(address)))
        return cause

    def _adopt(self, info: cluster_pb2.ClusterInfo) -> None:
        """Takes `info` as the map unless it is older, and updates the transports and `routes`."""
        if info.revision >= self._info.revision:
            self.changes += self._info.slot_shards != info.slot_shards or [
                shard.term for shard in self._info.shards
            ] != [shard.term for shard in info.shards]
            self._info = info
        info = self._info
        members = [daemon.address for shard in info.shards for daemon in shard.daemons]
        known = dict.fromkeys([*self.addresses, *members])
        self.addresses = [each for each in known if each in members or each in self._given]

        wanted = [_primary(shard) for shard in info.shards]
        for address, transport in list(self._primaries.items()):
            if address not in wanted:
                transport.close()
        self._primaries = {at: each for at, each in self._primaries.items() if not each.closed}
        self._connect([at for at in wanted if at is not None and at not in self._primaries])
        shard_of_hash_slot = np.array(info.slot_shards, np.uint16)
        self.routes = Routes(
            info.revision,
            shard_of_hash_slot if info.slot_shards else None,
            tuple(self._primaries.get(address or "") for address in wanted),
            tuple(_hash_slots_field(shard_of_hash_slot == shard) for shard in range(len(wanted))),
        )

    def _connect(self, addresses: list[str]) -> None:
        """Opens transports to the primaries at `addresses`, backing off from any that fail."""
        now = time.monotonic()
        due = [each for each in addresses if self._shunned.get(each, (now, 0))[0] <= now]
        transports = [self._open_transport(address, True) for address in due]
        for transport, answer in [(each, _ask(each, _FIRST_CONTACT)) for each in transports]:
            address = transport.address
            with contextlib.suppress(CallError):
                # Check who answered: on this process's network, the address may lead to another
                # daemon.
                if (info := _info(answer())).address == address and info.name == self._info.name:
                    self._primaries = {**self._primaries, address: transport}
                    self._shunned.pop(address, None)
                    continue
            transport.close()
            last = self._shunned.get(address, (now, 0))[1]
            pause = min(max(2 * last, _SHORTEST_SHUN), _LONGEST_SHUN)
            self._shunned[address] = time.monotonic() + pause, pause

    def _check_stalled(self) -> bool:
        """Probes the daemons that have stalled calls, and closes the transports of silent ones.

        Returns False if any probed daemon is silent or has lost its lease.
        """
        too_early = time.monotonic() - STALL
        stalled = [
            transport
            for transport in self._transports()
            if not transport.closed
            and min(transport.calls.copy().values(), default=math.inf) < too_early
        ]
        are_well = True
        for transport, answer in [(each, _ask(each, SIGN_OF_LIFE)) for each in stalled]:
            try:
                are_well &= not _info(answer()).problem
            except CallError:
                transport.close()
                are_well = False
        return are_well
