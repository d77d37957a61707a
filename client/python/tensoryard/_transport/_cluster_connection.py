"""Connects to a daemon or a cluster, and routes a cluster's ops to their shards."""

from __future__ import annotations

import contextlib
import os
import time
import weakref
from collections.abc import Sequence
from typing import Any

from tensoryard._base import _errors
from tensoryard._base._threads import Latest
from tensoryard._base._values import Handle
from tensoryard._transport import _framing, _hash_slots, _split
from tensoryard._transport._channel import Channel
from tensoryard._transport._connection import Connection
from tensoryard._transport._credentials import Credentials
from tensoryard._transport._framing import Op, OutputRef, Reply
from tensoryard._transport._grpc_transport import CallError
from tensoryard._transport._request_ids import IdSequence
from tensoryard._transport._retries import Unserved, is_outage
from tensoryard._transport._roster import Roster, Routes
from tensoryard._transport._socket_stream import Buffers
from tensoryard._transport._streams import StreamLost
from tensoryard.v1 import ops_pb2

_DIRECT = ops_pb2.ExecuteRequest(direct=True).SerializeToString()
_RULES_TIMEOUT = 1.0
_RULES_PAUSE = 5.0  # Seconds between attempts to fetch the rules.
_VIEW_LAG = 0.25  # Seconds by which a daemon's cluster map may lag behind etcd's.


def open_connection(
    address: str, credentials: Credentials, timeout: float | None, connect_timeout: float
) -> Connection:
    """Returns a Connection, or a ClusterConnection if the daemon that answers is in a cluster.

    `address` names one daemon, or several daemons of one cluster separated by commas.
    """
    is_one = address.startswith(("ipv4:", "ipv6:", "unix:"))  # In gRPC's own syntax.
    addresses = [address] if is_one else [each.strip() for each in address.split(",")]
    addresses = [each for each in addresses if each] or [address]
    if any(each.lower().startswith(("http://", "https://")) for each in addresses):
        raise _errors.InvalidArgumentError(
            f"address must be HOST:PORT, with tls=True in place of https, got {address!r}"
        )
    start = time.monotonic()
    first = _first_to_answer(addresses, credentials, timeout, connect_timeout)
    if not first.cluster and len(addresses) == 1:
        return first
    first.close()
    if not first.cluster:
        raise _errors.FailedPreconditionError(
            f"several addresses must be those of one cluster, but {first.address} is in none"
        )
    addresses.sort(key=lambda each: each != first.address)
    connection = ClusterConnection(
        address, credentials, timeout, first.max_message_bytes, addresses
    )
    deadline = start + connection.seconds(connect_timeout)
    connection.roster().refresh(max(deadline - time.monotonic(), 1e-3))
    connection.fetch_split_rules(deadline - time.monotonic())
    return connection


def _first_to_answer(
    addresses: list[str], credentials: Credentials, timeout: float | None, connect_timeout: float
) -> Connection:
    """Tries the addresses in turn, doubling the time allowed each round, until one answers."""
    connection = Connection(addresses[0], credentials, timeout)
    if len(addresses) == 1:
        connection.handshake(connect_timeout)
        return connection
    deadline = time.monotonic() + connection.seconds(connect_timeout)
    patience = 0.1
    while True:
        for address in addresses:
            connection = Connection(address, credentials, timeout)
            try:
                connection.handshake(min(patience, max(deadline - time.monotonic(), 1e-3)))
                return connection
            except _errors.UnavailableError as error:
                if time.monotonic() >= deadline:
                    raise _errors.UnavailableError(
                        f"none of {', '.join(addresses)} answered within {connect_timeout:g} s; "
                        f"the last attempt: {error}"
                    ) from None
        patience *= 2


def _only_shard(ops: Sequence[Op], routes: Routes) -> int | None:
    """Returns the shard that owns every resource that `ops` name, or None if no one shard does.

    Also None if an op names no resource, names a private one, or takes another op's output.
    """
    assert routes.shard_of_slot is not None
    shards: set[int] = set()
    for op in ops:
        sources = [value for value in op.inputs.values() if isinstance(value, tuple)]
        if not sources or any(isinstance(each, OutputRef) or each.scope for each in sources):
            return None
        shards.update(
            routes.shard_of_slot[_hash_slots.of_name(each.container, each.name)]
            for each in sources
            if isinstance(each, Handle)
        )
    return int(shards.pop()) if len(shards) == 1 else None


class ClusterConnection(Connection):
    """A Connection that sends ops straight to the primaries of their shards. Thread-safe.

    Ops on sharded tables are split by key. Requests that cannot be routed here, and all other RPCs,
    go to the roster's home daemon, which forwards them as needed. Each process has its own Roster.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        timeout: float | None,
        max_message_bytes: int,
        addresses: list[str],
    ) -> None:
        super().__init__(address, credentials, timeout, max_message_bytes)
        self._addresses = addresses
        self._roster: Latest[Roster] = Latest()
        self._split_rules: dict[str, _split.SplitRule] | None = None  # Until they are fetched.
        self._next_rules_attempt = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterConnection, (*super().__reduce__()[1], self._known_addresses())

    def close(self) -> None:
        super().close()
        if (roster := self._roster.peek()) is not None and roster.pid == os.getpid():
            roster.close()

    def roster(self) -> Roster:
        roster = self._roster.peek()
        if roster is not None and roster.pid == os.getpid() and not self._closed:
            return roster
        return self._open_in_this_process(self._roster, self._new_roster)

    def _new_roster(self) -> Roster:
        roster = Roster(self._known_addresses(), self._credentials)
        weakref.finalize(self, roster.close_soon).atexit = False
        return roster

    def _known_addresses(self) -> list[str]:
        roster = self._roster.peek()
        if roster is None:
            return self._addresses
        return list(dict.fromkeys([roster.home.address, *roster.addresses]))

    def _open(self) -> Channel:
        return self.roster().home

    def _await_daemon(self, deadline: float, cause: str) -> float:
        while (left := deadline - time.monotonic()) > 0:
            if not (problem := self.roster().refresh(left)):
                return max(deadline - time.monotonic(), 1e-3)
            cause = problem
            time.sleep(max(min(deadline - time.monotonic(), 0.1), 0))
        raise _errors.UnavailableError(f"the cluster at {self.address} is not serving: {cause}")

    def _timed_out(self, seconds: float) -> _errors.Error:
        roster = self._roster.peek()
        trouble = roster and roster.trouble()
        return _errors.DeadlineExceededError(
            f"the cluster at {self.address} did not answer within {seconds:g} s"
            + (f": {trouble}" if trouble else "")
        )

    def _outage_count(self) -> object:
        return self._outages, self.roster().changes

    def _look_for_outages(self, seconds: float) -> None:
        """Refreshes the map: a failover or move ends scopes and cursors even if no call failed."""
        lag = min(_VIEW_LAG, seconds / 2)
        time.sleep(lag)
        self.roster().refresh(seconds - lag)

    def _prepare(self, seconds: float) -> bool:
        if self._split_rules is not None or time.monotonic() < self._next_rules_attempt:
            return self.roster().refresh_if_due(seconds)
        deadline = time.monotonic() + seconds
        self.roster().refresh_if_due(seconds)
        self.fetch_split_rules(deadline - time.monotonic())
        return True

    def fetch_split_rules(self, seconds: float) -> None:
        """Asks the home daemon how ops are split. Until it has answered, it splits them itself."""
        self._next_rules_attempt = time.monotonic() + _RULES_PAUSE
        patience = min(max(seconds, 1e-3) / 2, _RULES_TIMEOUT)
        with contextlib.suppress(CallError):
            reply = self._open().transport.ask("ListOps", b"", patience)()
            self._split_rules = _split.rules_of(ops_pb2.ListOpsResponse.FromString(reply))

    def _exchange(
        self,
        channel: Channel,
        ops: Sequence[Op],
        lane: IdSequence,
        fields: bytes,
        seconds: float,
        scope: int,
    ) -> Reply:
        roster = self.roster()
        routes = roster.routes
        # Retry directly only with a new map. With the old one, the same daemon would refuse the
        # request again.
        is_new_map = not lane.is_retry or lane.revision != routes.revision
        lane.revision = routes.revision
        reply = None
        if routes.shard_of_slot is None:
            roster.refresh_soon()
        elif is_new_map and not scope and ops:
            reply = self._try_direct(roster, routes, ops, lane, fields, seconds)
        if reply is None:
            reply = super()._exchange(channel, ops, lane, fields, seconds, scope)
            if isinstance(reply.error, _errors.UnavailableError):
                time.sleep(0.01)
        if isinstance(reply.error, _errors.UnavailableError):
            raise Unserved(str(reply.error))
        return reply

    def _try_direct(
        self,
        roster: Roster,
        routes: Routes,
        ops: Sequence[Op],
        lane: IdSequence,
        fields: bytes,
        seconds: float,
    ) -> Reply | None:
        """Runs the ops on their shards' primaries. Returns None if they must be forwarded."""
        assert routes.shard_of_slot is not None
        keyed = []
        if all(op.sharding is not None for op in ops):
            rules = self._split_rules or {}
            maybe = [
                _split.KeyedOp.of(op, rules[op.name], routes.shard_of_slot, len(routes.primaries))
                for op in ops
                if op.name in rules
            ]
            keyed = [each for each in maybe if each is not None]
            shards = [
                shard
                for shard in range(len(routes.primaries))
                if len(keyed) == len(ops) and any(len(each.places[shard]) for each in keyed)
            ]
        else:
            shards = [] if (only := _only_shard(ops, routes)) is None else [only]
        channels = [
            each for shard in shards if (each := routes.primaries[shard]) and not each.closed
        ]
        if len(channels) < len(shards):
            roster.refresh_soon()
        if len(channels) < len(shards) or not shards:
            return None
        if not keyed:
            (data,) = self._fan(
                roster, channels, [self._encode(ops, lane, fields + _DIRECT)], lane, seconds
            )
            return _framing.decode_reply(data)
        requests = [
            self._encode(
                [each.part(shard) for each in keyed], lane, fields + routes.slot_fields[shard]
            )
            for shard in shards
        ]
        # Check the size of the unsplit request too. A retry may send it whole through one daemon,
        # and success must not depend on the route.
        if (
            len(requests) > 1
            and sum(len(part) for each in requests for part in each) > self.max_message_bytes
        ):
            self._encode(ops, lane, fields)
        replies = [
            _framing.decode_reply(data, copy=False)
            for data in self._fan(roster, channels, requests, lane, seconds)
        ]
        for reply in replies:
            if isinstance(reply.error, _errors.UnavailableError):
                return reply
        return _split.join_replies(keyed, shards, replies)

    def _fan(
        self,
        roster: Roster,
        channels: list[Channel],
        requests: list[Buffers],
        lane: IdSequence,
        seconds: float,
    ) -> list[memoryview]:
        """Sends each request on its channel, and only then waits for the replies."""
        deadline = time.monotonic() + seconds
        loans, replies = [], []
        channel, key, waited_for = channels[0], object(), 0
        try:
            for channel, request in zip(channels, requests, strict=True):
                channel.calls[key] = time.monotonic()
                left = deadline - time.monotonic()
                loans.append(channel.streams.send(request, left, lane.is_retry))
            for channel, loan in zip(channels, loans, strict=True):
                waited_for += 1
                replies.append(channel.streams.receive(loan, deadline - time.monotonic()))
            return replies
        except CallError as error:
            if not is_outage(error):
                raise
            if not isinstance(error, StreamLost):
                roster.drop(channel)
            raise Unserved(f"the daemon at {channel.address} cannot be reached") from None
        finally:
            for each in channels:
                each.calls.pop(key, None)
            for each, loan in list(zip(channels, loans, strict=False))[waited_for:]:
                each.streams.cancel(loan)
