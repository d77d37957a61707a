"""Connects to a daemon or a cluster, and routes a cluster's ops to their shards."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from tensoryard._base import _errors
from tensoryard._base._shared import PerProcess
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing, _hash_slots, _split
from tensoryard._protocol._caller import Caller
from tensoryard._protocol._cluster_map import ClusterMap, Routes
from tensoryard._protocol._framing import Op, OutputRef, Reply
from tensoryard._protocol._request_ids import IdSequence
from tensoryard._protocol._retries import Outage, is_outage
from tensoryard._protocol._transport import Buffers, CallError, OpenTransport, StreamLost, Transport
from tensoryard.v1 import ops_pb2

_DIRECT = ops_pb2.ExecuteRequest(direct=True).SerializeToString()
_RULES_TIMEOUT = 1.0
_RULES_PAUSE = 5.0  # Seconds between attempts to fetch the rules.
_VIEW_LAG = 0.25  # Seconds by which a daemon's cluster map may lag behind etcd's.


def open_caller(
    address: str,
    open_transport: OpenTransport,
    map_type: type[ClusterMap],
    timeout: float | None,
    connect_timeout: float,
) -> Caller:
    """Returns a Caller, or a ClusterCaller if the daemon that answers is in a cluster.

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
    new_caller = functools.partial(Caller, open_transport=open_transport, timeout=timeout)
    first = _first_to_answer(addresses, new_caller, connect_timeout)
    if not first.cluster and len(addresses) == 1:
        return first
    first.close()
    if not first.cluster:
        raise _errors.FailedPreconditionError(
            f"several addresses must be those of one cluster, but {first.address} is in none"
        )
    addresses.sort(key=lambda each: each != first.address)
    caller = ClusterCaller(
        address, open_transport, timeout, first.max_message_bytes, map_type, addresses
    )
    deadline = start + caller.seconds(connect_timeout)
    caller.cluster_map().refresh(max(deadline - time.monotonic(), 1e-3))
    caller.fetch_split_rules(deadline - time.monotonic())
    return caller


def _first_to_answer(
    addresses: list[str], new_caller: Callable[[str], Caller], connect_timeout: float
) -> Caller:
    """Tries the addresses in turn, doubling the time allowed each round, until one answers."""
    caller = new_caller(addresses[0])
    if len(addresses) == 1:
        caller.handshake(connect_timeout)
        return caller
    deadline = time.monotonic() + caller.seconds(connect_timeout)
    patience = 0.1
    while True:
        for address in addresses:
            caller = new_caller(address)
            try:
                caller.handshake(min(patience, max(deadline - time.monotonic(), 1e-3)))
                return caller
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
    assert routes.shard_of_hash_slot is not None
    shards: set[int] = set()
    for op in ops:
        sources = [value for value in op.inputs.values() if isinstance(value, tuple)]
        if not sources or any(isinstance(each, OutputRef) or each.scope for each in sources):
            return None
        shards.update(
            routes.shard_of_hash_slot[_hash_slots.of_name(each.container, each.name)]
            for each in sources
            if isinstance(each, Handle)
        )
    return int(shards.pop()) if len(shards) == 1 else None


def _addresses_of(cluster_map: ClusterMap | None, given: list[str]) -> list[str]:
    """Returns the addresses with which another process should start."""
    if cluster_map is None:
        return given
    return list(dict.fromkeys([cluster_map.home.address, *cluster_map.addresses]))


class ClusterCaller(Caller):
    """A Caller that sends ops straight to the primaries of their shards. Thread-safe.

    Ops on sharded tables are split by key. Requests that cannot be routed here, and all other RPCs,
    go to the map's home daemon, which forwards them as needed. Each process has its own map.
    """

    def __init__(
        self,
        address: str,
        open_transport: OpenTransport,
        timeout: float | None,
        max_message_bytes: int,
        map_type: type[ClusterMap],
        addresses: list[str],
    ) -> None:
        super().__init__(address, open_transport, timeout, max_message_bytes)
        self._map_type, self._addresses = map_type, addresses
        self._opened = PerProcess(
            lambda parents: map_type(_addresses_of(parents, addresses), open_transport)
        )
        self.cluster_map: Callable[[], ClusterMap] = self._opened.get
        self._split_rules: dict[str, _split.SplitRule] | None = None  # Until they are fetched.
        self._next_rules_attempt = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        addresses = _addresses_of(self._opened.peek(), self._addresses)
        return ClusterCaller, (*super().__reduce__()[1], self._map_type, addresses)

    def transport(self) -> Transport:
        return self.cluster_map().home

    def _await_daemon(self, deadline: float, cause: str) -> None:
        while (left := deadline - time.monotonic()) > 0:
            if not (problem := self.cluster_map().refresh(left)):
                return
            cause = problem
            self.transport().sleep(max(min(deadline - time.monotonic(), 0.1), 0))
        raise _errors.UnavailableError(f"the cluster at {self.address} is not serving: {cause}")

    def _timed_out(self, seconds: float) -> _errors.Error:
        cluster_map = self._opened.peek()
        problem = cluster_map and cluster_map.describe_problem()
        return _errors.DeadlineExceededError(
            f"the cluster at {self.address} did not answer within {seconds:g} s"
            + (f": {problem}" if problem else "")
        )

    def _outage_count(self) -> object:
        return self._outages, self.cluster_map().changes

    def _look_for_outages(self, seconds: float) -> None:
        """Refreshes the map: a failover or move ends scopes and cursors even if no call failed."""
        lag = min(_VIEW_LAG, seconds / 2)
        self.transport().sleep(lag)
        self.cluster_map().refresh(seconds - lag)

    def _prepare(self, seconds: float) -> bool:
        if self._split_rules is not None or time.monotonic() < self._next_rules_attempt:
            return self.cluster_map().refresh_if_due(seconds)
        deadline = time.monotonic() + seconds
        self.cluster_map().refresh_if_due(seconds)
        self.fetch_split_rules(deadline - time.monotonic())
        return True

    def fetch_split_rules(self, seconds: float) -> None:
        """Asks the home daemon how ops are split. Until it has answered, it splits them itself."""
        self._next_rules_attempt = time.monotonic() + _RULES_PAUSE
        patience = min(max(seconds, 1e-3) / 2, _RULES_TIMEOUT)
        with contextlib.suppress(CallError):
            reply = self.transport().ask("ListOps", b"", patience)()
            self._split_rules = _split.rules_of(ops_pb2.ListOpsResponse.FromString(reply))

    def _exchange(
        self,
        transport: Transport,
        ops: Sequence[Op],
        ids: IdSequence,
        fields: bytes,
        seconds: float,
        scope: int,
    ) -> Reply:
        cluster_map = self.cluster_map()
        routes = cluster_map.routes
        # Retry directly only with a new map. With the old one, the same daemon would refuse the
        # request again.
        is_new_map = not ids.is_retry or ids.revision != routes.revision
        ids.revision = routes.revision
        reply = None
        if routes.shard_of_hash_slot is None:
            cluster_map.refresh_soon()
        elif is_new_map and not scope and ops:
            reply = self._try_direct(cluster_map, routes, ops, ids, fields, seconds)
        if reply is None:
            try:
                reply = super()._exchange(transport, ops, ids, fields, seconds, scope)
            except Outage:
                self.transport().sleep(0.01)
                raise
        if isinstance(reply.error, _errors.UnavailableError):
            raise Outage(str(reply.error))
        return reply

    def _try_direct(
        self,
        cluster_map: ClusterMap,
        routes: Routes,
        ops: Sequence[Op],
        ids: IdSequence,
        fields: bytes,
        seconds: float,
    ) -> Reply | None:
        """Runs the ops on their shards' primaries. Returns None if they must be forwarded."""
        assert routes.shard_of_hash_slot is not None
        keyed = []
        if all(op.sharding is not None for op in ops):
            rules = self._split_rules or {}
            maybe = [
                _split.KeyedOp.of(
                    op, rules[op.name], routes.shard_of_hash_slot, len(routes.primaries)
                )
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
        transports = [
            each for shard in shards if (each := routes.primaries[shard]) and not each.closed
        ]
        if len(transports) < len(shards):
            cluster_map.refresh_soon()
        if len(transports) < len(shards) or not shards:
            return None
        if not keyed:
            (data,) = self._send_to_all(
                cluster_map, transports, [self._encode(ops, ids, fields + _DIRECT)], ids, seconds
            )
            return _framing.decode_reply(data)
        requests = [
            self._encode(
                [each.part(shard) for each in keyed], ids, fields + routes.hash_slot_fields[shard]
            )
            for shard in shards
        ]
        # Check the size of the unsplit request too. A retry may send it whole through one daemon,
        # and success must not depend on the route.
        if (
            len(requests) > 1
            and sum(len(part) for each in requests for part in each) > self.max_message_bytes
        ):
            self._encode(ops, ids, fields)
        replies = [
            _framing.decode_reply(data, copy=False)
            for data in self._send_to_all(cluster_map, transports, requests, ids, seconds)
        ]
        for reply in replies:
            if isinstance(reply.error, _errors.UnavailableError):
                return reply
        return _split.join_replies(keyed, shards, replies)

    def _send_to_all(
        self,
        cluster_map: ClusterMap,
        transports: list[Transport],
        requests: list[Buffers],
        ids: IdSequence,
        seconds: float,
    ) -> list[memoryview]:
        """Sends each request on its transport, and only then waits for the replies."""
        deadline = time.monotonic() + seconds
        in_flight, replies = [], []
        transport, key, waited_for = transports[0], object(), 0
        try:
            for transport, request in zip(transports, requests, strict=True):
                transport.calls[key] = time.monotonic()
                left = deadline - time.monotonic()
                in_flight.append(transport.send(request, left, ids.is_retry))
            for transport, sent in zip(transports, in_flight, strict=True):
                waited_for += 1
                replies.append(transport.receive(sent, deadline - time.monotonic()))
            return replies
        except CallError as error:
            if not is_outage(error):
                raise
            if not isinstance(error, StreamLost):
                cluster_map.drop(transport)
            raise Outage(f"the daemon at {transport.address} cannot be reached") from None
        finally:
            for each in transports:
                each.calls.pop(key, None)
            for each, sent in list(zip(transports, in_flight, strict=False))[waited_for:]:
                each.cancel(sent)
