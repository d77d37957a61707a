"""Roster: one process's map of a cluster, and its channels to the daemons."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from tensoryard._base import _errors, _threads
from tensoryard._base._grpc import grpc
from tensoryard._base._tensors import Array
from tensoryard._base._threads import Job, Mailbox, Overdue
from tensoryard._transport._channel import Channel
from tensoryard._transport._credentials import Credentials
from tensoryard._transport._grpc_transport import CallError
from tensoryard.v1 import cluster_pb2, ops_pb2

# All times are in seconds. Once a call has taken `_STALL`, its daemon is probed and has
# `_SIGN_OF_LIFE` to answer. The sum is below a daemon's default lease in etcd, so the call is being
# retried by the time a standby takes over.
_STALL = 1.0
_SIGN_OF_LIFE = 3.0
_FIRST_CONTACT = 0.5  # For a primary to answer on a new channel.
_MAP_LIFE = 3.0  # Calls refresh a map older than this, to learn of new standbys before a failover.
# The back-off for a primary that this process cannot reach, as from outside Kubernetes.
_SHORTEST_SHUN, _LONGEST_SHUN = 0.5, 30.0
_SLACK = 0.05  # Extra time after its deadline for a refresh to report why it failed.
_SILENCE = "no daemon answers"


class Routes(NamedTuple):
    """An immutable snapshot of which shard owns each hash slot, and how to reach its primary."""

    revision: int = 0
    shard_of_slot: Array | None = None  # None until the hash slots have owners.
    primaries: tuple[Channel | None, ...] = ()  # By shard; None if there is no reachable primary.
    # By shard: its hash slots, serialized as the `slots` field of an ExecuteRequest.
    slot_fields: tuple[bytes, ...] = ()


def _slots_field(owns: Array) -> bytes:
    slots = np.packbits(owns, bitorder="little").tobytes()
    return ops_pb2.ExecuteRequest(slots=slots).SerializeToString()


def _primary(shard: cluster_pb2.ShardInfo) -> str | None:
    """Returns the address of the shard's primary. None if it has no primary or no hash slots."""
    leads = shard.daemons and shard.daemons[0].role == cluster_pb2.DaemonInfo.PRIMARY
    return shard.daemons[0].address if leads and shard.slot_count else None


def _ask(channel: Channel, seconds: float) -> Callable[[], cluster_pb2.ClusterInfo]:
    """Starts DescribeCluster. Returns a function that waits for the answer, or raises CallError."""
    answer = channel.transport.ask("DescribeCluster", b"", seconds)
    return lambda: cluster_pb2.DescribeClusterResponse.FromString(answer()).info


class Roster:
    """One process's copy of the cluster map, and its channels to the daemons. Thread-safe.

    The map says which shard owns each hash slot, and which daemon is each shard's primary. A
    refresh fetches the map from a daemon that holds its lease in etcd, and replaces `routes`.
    Refreshes run one at a time, on background threads. A watcher thread probes the daemons whose
    calls have stalled, and closes the channel of any that stays silent, so that those calls are
    retried.

    Attributes:
        home: The channel for calls that are for no particular shard, and for ops that a daemon must
            forward. It is replaced only when its daemon fails, because scopes live there.
        changes: A counter that rises whenever a refresh finds a failover or a move.
    """

    def __init__(self, addresses: Iterable[str], credentials: Credentials) -> None:
        self.pid = os.getpid()
        self.addresses = list(addresses)  # The given addresses, and those learnt from the map.
        self._given = list(self.addresses)
        self._credentials = credentials
        self._lock = threading.Lock()  # Held during a refresh; a calling thread never takes it.
        self.home = Channel(self.addresses[0], credentials, is_one_daemon=False)
        self._primaries: dict[str, Channel] = {}
        # Unreachable primaries by address: when to try again, and the current back-off.
        self._shunned: dict[str, tuple[float, float]] = {}
        self._info = cluster_pb2.ClusterInfo()
        self._refreshed = self._due = -math.inf
        self._problem = ""
        self.routes = Routes()
        self.changes = 0
        self.closed = False
        self._wanted: Mailbox[None] = Mailbox()
        _threads.start("tensoryard-roster", self._watch)

    def refresh_soon(self) -> None:
        self._wanted.put(None)

    def refresh(self, seconds: float) -> str:
        """Fetches the map, waiting up to `seconds`. Returns "", or the reason for failing."""
        asked = time.monotonic()
        try:
            return Job(lambda: self._refresh_in_turn(asked, seconds)).result(seconds + _SLACK)
        except Overdue:
            return self._problem or _SILENCE

    def refresh_if_due(self, seconds: float) -> bool:
        """Refreshes an old map before a call with a timeout of `seconds`. True if it tried.

        A call with a short timeout skips this. The refresh blocks the caller, who may fork next: no
        gRPC call may be in flight during a fork.
        """
        if (now := time.monotonic()) <= self._due or seconds <= 2 * _SIGN_OF_LIFE:
            return False
        self._due = now + _MAP_LIFE
        self.refresh(_SIGN_OF_LIFE)
        return True

    def trouble(self) -> str:
        """Describes the last known problem that could delay a call, for error messages."""
        idle = [each.name for each in self._info.shards if each.slot_count and not _primary(each)]
        return self._problem or ", ".join(f"shard {name} has no primary" for name in idle)

    def drop(self, channel: Channel) -> None:
        """Closes a primary's channel that has failed. Its calls fail too, and are retried."""
        if channel is not self.home:
            channel.close()

    def close(self) -> None:
        self.closed = True
        self._wanted.put(None)
        for channel in self._channels():
            channel.close()

    def close_soon(self) -> None:
        """Closes on another thread. For finalizers, which must not block."""
        if self.pid == os.getpid() and not self.closed:
            _threads.start("tensoryard-close", self.close)

    def _channels(self) -> list[Channel]:
        return [self.home, *self._primaries.values()]

    def _refresh_in_turn(self, asked: float, seconds: float) -> str:
        """Refreshes under the lock, unless a refresh that began after `asked` has succeeded."""
        if not self._lock.acquire(timeout=min(seconds, threading.TIMEOUT_MAX)):
            return _SILENCE
        try:
            self._problem = "" if self._refreshed > asked else self._refresh(asked + seconds)
            return self._problem
        finally:
            self._lock.release()
            if self.closed:  # A concurrent `close` may have missed the new channels.
                self.close()

    def _refresh(self, deadline: float) -> str:
        began, cause = time.monotonic(), _SILENCE
        others = [address for address in self.addresses if address != self.home.address]
        # Ask the home daemon first, or last if its channel has failed.
        for address in (
            [*others, self.home.address] if self.home.closed else [self.home.address, *others]
        ):
            if self.closed or (left := deadline - time.monotonic()) <= 0:
                break
            is_home = address == self.home.address and not self.home.closed
            channel = (
                self.home if is_home else Channel(address, self._credentials, is_one_daemon=False)
            )
            try:
                info = _ask(channel, min(left, _SIGN_OF_LIFE if is_home else _STALL))()
                cause = info.problem and f"the daemon at {address} has no lease: {info.problem}"
            except CallError as error:
                if error.code == grpc.StatusCode.UNAUTHENTICATED:
                    raise _errors.UnauthenticatedError(error.details) from None
                cause = f"{address}: {error.details}"
                if is_home:
                    channel.close()
            if not cause:
                if not is_home:
                    self.home.close()
                    self.home = channel
                self._adopt(info)
                self._refreshed, self._due = began, began + _MAP_LIFE
                return ""
            if not is_home:
                channel.close()
                self.addresses.append(self.addresses.pop(self.addresses.index(address)))
        return cause

    def _adopt(self, info: cluster_pb2.ClusterInfo) -> None:
        """Takes `info` as the map unless it is older, and updates the channels and `routes`."""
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
        for address, channel in list(self._primaries.items()):
            if address not in wanted:
                channel.close()
        self._primaries = {at: each for at, each in self._primaries.items() if not each.closed}
        self._connect([at for at in wanted if at is not None and at not in self._primaries])
        shard_of_slot = np.array(info.slot_shards, np.uint16)
        self.routes = Routes(
            info.revision,
            shard_of_slot if info.slot_shards else None,
            tuple(self._primaries.get(address or "") for address in wanted),
            tuple(_slots_field(shard_of_slot == shard) for shard in range(len(wanted))),
        )

    def _connect(self, addresses: list[str]) -> None:
        """Opens channels to the primaries at `addresses`, backing off from any that fail."""
        now = time.monotonic()
        due = [each for each in addresses if self._shunned.get(each, (now, 0))[0] <= now]
        channels = [Channel(address, self._credentials, is_one_daemon=True) for address in due]
        for channel, answer in [(each, _ask(each, _FIRST_CONTACT)) for each in channels]:
            address = channel.address
            with contextlib.suppress(CallError):
                # Check who answered: on this process's network, the address may lead to another
                # daemon.
                if (info := answer()).address == address and info.name == self._info.name:
                    self._primaries = {**self._primaries, address: channel}
                    self._shunned.pop(address, None)
                    continue
            channel.close()
            last = self._shunned.get(address, (now, 0))[1]
            pause = min(max(2 * last, _SHORTEST_SHUN), _LONGEST_SHUN)
            self._shunned[address] = time.monotonic() + pause, pause

    def _watch(self) -> None:
        while not self.closed:
            is_wanted = self._wanted.wait(_STALL / 2)
            if self.pid != os.getpid():
                return  # Under gevent this is a greenlet, which a forked child inherits.
            with contextlib.suppress(_errors.Error):
                if not self._check_stalled() or is_wanted:
                    self._refresh_in_turn(time.monotonic(), 2 * _SIGN_OF_LIFE)
                    time.sleep(0.05)
        self.close()

    def _check_stalled(self) -> bool:
        """Probes the daemons that have stalled calls, and closes the channels of silent ones.

        Returns False if any probed daemon is silent or has lost its lease.
        """
        too_early = time.monotonic() - _STALL
        stalled = [
            channel
            for channel in self._channels()
            if not channel.closed
            and min(channel.calls.copy().values(), default=math.inf) < too_early
        ]
        are_well = True
        for channel, answer in [(each, _ask(each, _SIGN_OF_LIFE)) for each in stalled]:
            try:
                are_well &= not answer().problem
            except CallError:
                channel.close()
                are_well = False
        return are_well
