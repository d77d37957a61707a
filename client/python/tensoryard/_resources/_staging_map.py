"""StagingMap: hands tuples of arrays from producers to consumers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import warnings
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tensoryard._base import _errors, _tensors
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._tensors import Array
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources import _consumer
from tensoryard._resources._resource import Call, Resource, command
from tensoryard._resources._staged import RECALL, StagedBatch, StagedTuple
from tensoryard._transport._connection import Connection

_INT64: _tensors.DType = np.dtype(np.int64)
DEFAULT_LEASE = 30.0
_ISOLATES = _framing.attrs(isolates=("bool", True))
GROUPS = _framing.attrs(groups=("bool", True))


@dataclasses.dataclass(frozen=True)
class StagingStats:
    """A staging map's counts at one instant. The first four count the tuples in each state."""

    ready: int
    leased: int
    incomplete: int
    failed: int  # Set aside after `max_attempts`.
    expired: int  # The total of incomplete tuples dropped because of `expire_after`.
    waiting: int  # Producers and consumers that are blocked.
    tuple_bytes: int  # The bytes that count toward `memory_limit`.
    failed_bytes: int
    closed: bool
    stale: int = 0  # The total of tuples dropped for a version below the minimum.
    in_short_groups: int = 0  # The ready tuples that wait for the rest of their group.


@functools.lru_cache(maxsize=256)
def _put_attrs(names: tuple[str, ...], exist_ok: bool) -> _framing.Attrs:
    return _framing.attrs(names=("string_list", names), exist_ok=("bool", exist_ok))


@functools.lru_cache(maxsize=256)
def _take_attrs(at_least: int, at_most: int, within: float | None, lease: float) -> _framing.Attrs:
    return _framing.attrs(
        at_least=("int", at_least),
        at_most=("int", at_most),
        within=("float", -1 if within is None else within),
        lease=("float", lease),
    )


def to_fill(having: Sequence[str], lacking: Sequence[str]) -> _framing.Attrs:
    """Returns the attributes that make a take one of incomplete tuples, if any names are given."""
    if not having and not lacking:
        return ()
    having, lacking = ([each] if isinstance(each, str) else each for each in (having, lacking))
    return _framing.attrs(having=("string_list", having), lacking=("string_list", lacking))


class StagingMap(Resource):
    """Hands tuples of arrays from producers to consumers. `Container.staging_map` opens one.

    A tuple has an int64 key and a fixed set of named arrays, its components. It is incomplete until
    all components have been put, and then ready. A consumer takes it under a lease, and
    acknowledges it to remove it. If the lease runs out or is released, the tuple is ready again;
    after `max_attempts` leases it is set aside as failed instead.

    A call that waits has no deadline unless it is given a `timeout`. When that runs out, the call
    changes nothing and raises DeadlineExceededError, which says what it was waiting for.

    Attributes:
        names: The components' names. They are "0", "1" and so on if none were given.
        dtypes: The components' dtypes, in the order of `names`.
        group_size: How many tuples make a group, or 0 if the map gives them out one by one.
    """

    def __init__(self, connection: Connection, info: ResourceInfo) -> None:
        super().__init__(connection, info.handle)
        self.names: tuple[str, ...] = info.spec["names"]
        self.dtypes = tuple(map(_tensors.as_dtype, info.spec["dtypes"]))
        self.group_size: int = info.spec["group_size"]
        self._dtype_of = dict(zip(self.names, self.dtypes, strict=True))

    def __repr__(self) -> str:
        typed = (f"{name}: {_tensors.dtype_name(dtype)}" for name, dtype in self._dtype_of.items())
        return f"<{self.handle}: {', '.join(typed)}>"

    def put(
        self,
        key: int,
        values: Any,
        *,
        exist_ok: bool = False,
        group: int | None = None,
        version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Puts components under `key`, waiting for room. A tuple is ready once it is complete.

        Args:
            values: A dict of some or all components by name, or a tuple or list of all.
            exist_ok: Keep any components that the key already has, and raise no error.
            group: The tuple's group, which its first put must give if the map has a `group_size`.
            version: That of the model which made the values. See `set_min_version`.

        Raises:
            AlreadyExistsError: The key has one of these components, or a complete tuple.
            FailedPreconditionError: The map is closed.
            ResourceExhaustedError: The tuple alone is over `memory_limit` or the message limit.
        """
        self._run(self._put(key, values, exist_ok, group=group, version=version), timeout)

    def __iter__(self) -> Iterator[StagedTuple]:
        """See `consume`."""
        return iter(self.consume())

    def __contains__(self, key: object) -> bool:
        """Raises TypeError. Otherwise Python would answer `in` by iterating, and drain the map."""
        raise TypeError(
            f"{self.handle}: `in` is not supported; use `peek` with a timeout, or `scan`"
        )

    def consume(
        self,
        *,
        having: Sequence[str] = (),
        lacking: Sequence[str] = (),
        lease: float = DEFAULT_LEASE,
        renew: bool = True,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> Iterable[StagedTuple]:
        """Yields tuples until the map is closed and drained. `timeout` applies to each wait.

        A tuple is acknowledged when the loop asks for the next one. It returns to the map at once
        if an exception or a `break` ends the loop first, and after `lease` seconds if the process
        dies. Each of those but a `break` counts as an attempt. With `renew`, a thread renews the
        lease for as long as the loop's body runs. If a lease is lost anyway, a RuntimeWarning is
        issued and the tuple is delivered again.

        Do the work in the loop's body. Code that reads ahead, such as `list` or a pool's `map`,
        acknowledges tuples before they have been processed; use `take` there.

        With `lacking`, it yields incomplete tuples for the body to `fill`, as `take` does.

        Raises:
            FailedPreconditionError: At the end, the map has failed tuples, and `allow_failed` is
                false.
        """

        def tuples() -> Iterator[StagedTuple]:
            with contextlib.closing(
                self._loop(
                    1, 1, None, to_fill(having, lacking), lease, renew, allow_failed, timeout
                )
            ) as batches:
                for batch in batches:
                    yield batch[0]

        return _consumer.Loop(tuples)

    def consume_batches(
        self,
        at_most: int,
        *,
        at_least: int | None = None,
        within: float | None = None,
        having: Sequence[str] = (),
        lacking: Sequence[str] = (),
        lease: float = DEFAULT_LEASE,
        renew: bool = True,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> Iterable[StagedBatch]:
        """Like `consume`, but yields batches as `take_batch` returns them, never an empty one.

        A tuple that is on the last of several attempts comes in a batch of its own, so that no
        other tuple's failure can set it aside. The batch before it may be short.
        """
        which = to_fill(having, lacking)
        return _consumer.Loop(
            lambda: self._loop(
                at_least, at_most, within, which, lease, renew, allow_failed, timeout
            )
        )

    def consume_groups(
        self,
        at_most: int,
        *,
        at_least: int | None = None,
        within: float | None = None,
        lease: float = DEFAULT_LEASE,
        renew: bool = True,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> Iterable[StagedBatch]:
        """Like `consume_batches`, for batches of up to `at_most` whole groups.

        Unless `allow_failed`, it also fails at the end if some group has never become whole.
        """
        return _consumer.Loop(
            lambda: self._loop(
                at_least, at_most, within, GROUPS, lease, renew, allow_failed, timeout
            )
        )

    def take(
        self,
        key: int | None = None,
        *,
        having: Sequence[str] = (),
        lacking: Sequence[str] = (),
        min_version: int | None = None,
        lease: float = DEFAULT_LEASE,
        timeout: float | None = None,
    ) -> StagedTuple:
        """Waits for the tuple under `key`, or for any, and leases it for `lease` seconds.

        Acknowledge the tuple in that time, or it is ready again. A `with` block renews the lease
        while it runs, and acknowledges at its end.

        Args:
            having: With `lacking`: the components that the tuple must have.
            lacking: Lease an incomplete tuple that lacks these components, in order to `fill` it.
                Acknowledging such a tuple leaves it in the map.
            min_version: First does `set_min_version`.

        Raises:
            OutOfRangeError: The map is closed, and no such tuple is ready or can come back.
        """
        return self._fetch(
            self._take(key, 1, 1, None, self._lease(lease), to_fill(having, lacking)),
            timeout,
            lease,
            min_version,
        )[0]

    def pop(self, key: int | None = None, *, timeout: float | None = None) -> StagedTuple:
        """Like `take` with no lease: the tuple is gone, even if this process then dies."""
        return self._fetch(self._take(key, 1, 1, None, 0), timeout)[0]

    def take_batch(
        self,
        at_most: int,
        *,
        at_least: int | None = None,
        within: float | None = None,
        having: Sequence[str] = (),
        lacking: Sequence[str] = (),
        min_version: int | None = None,
        lease: float | None = DEFAULT_LEASE,
        timeout: float | None = None,
    ) -> StagedBatch:
        """Like `take`, for up to `at_most` tuples, and no more than fit one message.

        Args:
            at_least: How many to wait for; `at_most` by default. A closed map may return fewer.
            within: After this many seconds, take whatever is ready, even nothing.
            lease: Seconds. None removes the tuples for good, as `pop` does.

        Raises:
            ResourceExhaustedError: `at_least` tuples do not fit one message, and `within` is None.
        """
        term = 0 if lease is None else self._lease(lease)
        take = self._take(None, at_least, at_most, within, term, to_fill(having, lacking))
        return self._fetch(take, timeout, term, min_version)

    def take_groups(
        self,
        at_most: int,
        *,
        at_least: int | None = None,
        within: float | None = None,
        min_version: int | None = None,
        lease: float = DEFAULT_LEASE,
        timeout: float | None = None,
    ) -> StagedBatch:
        """Like `take_batch`, for whole groups, which `at_most` and `at_least` count."""
        take = self._take(None, at_least, at_most, within, self._lease(lease), GROUPS)
        return self._fetch(take, timeout, lease, min_version)

    def set_min_version(self, version: int, *, timeout: float | None = None) -> None:
        """From now on, drops each ready tuple whose version is older, and counts it as `stale`.

        It holds for all consumers. A map with a `group_size` drops each whole group that has such a
        tuple. A tuple without a version is never stale.
        """
        self._run(self._set_min_version(version), timeout)

    def peek(self, key: int | None = None, *, timeout: float | None = None) -> StagedTuple:
        """Like `take`, but the tuple stays ready."""
        return self._fetch(Op("StagingMapPeek", self._keyed(key), waits=True), timeout)[0]

    def scan(self, state: str, *, timeout: float | None = None) -> Iterator[StagedTuple]:
        """Yields copies of the "incomplete", "ready", "leased" or "failed" tuples, by key."""
        attrs = _framing.attrs(state=("string", state))
        inputs: dict[str, Any] = {"map": self.handle}
        while True:
            outputs = self._connection.run(Op("StagingMapScan", inputs, attrs), timeout=timeout)
            page = StagedBatch(self, outputs)
            yield from page
            if outputs[-1]:
                return
            inputs["after"] = np.asarray(page.keys[-1])

    def requeue(self, key: int, *, timeout: float | None = None) -> None:
        """Makes a failed tuple ready again, and resets its count of attempts. Waits for room."""
        inputs: dict[str, Any] = {"map": self.handle, "key": self._key(key)}
        self._run(command(Op("StagingMapRequeue", inputs, waits=True)), timeout)

    def discard(self, keys: Any, *, timeout: float | None = None) -> None:
        """Drops the failed and the incomplete tuples under one key or several."""
        inputs: dict[str, Any] = {"map": self.handle, "keys": self._convert(keys, _INT64, "keys")}
        self._run(command(Op("StagingMapDiscard", inputs)), timeout)

    def clear(self, *, timeout: float | None = None) -> None:
        """Drops every tuple, including leased ones. Waiting consumers keep waiting."""
        self._run(command(Op("StagingMapClear", {"map": self.handle})), timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """Closes the map for everyone, for good: producers fail, and consumers drain it."""
        self._run(command(Op("StagingMapClose", {"map": self.handle})), timeout)

    def stats(self, *, timeout: float | None = None) -> StagingStats:
        state = self.describe(timeout=timeout).state
        return StagingStats(*(state.get(each.name, 0) for each in dataclasses.fields(StagingStats)))

    def __len__(self) -> int:
        """Returns the number of ready tuples."""
        return self.describe().size

    def _key(self, key: Any, what: str = "key") -> Array:
        try:
            return np.array(operator.index(key), _INT64)
        except (TypeError, OverflowError):
            raise self._invalid(f"a {what} must be an int64, got {key!r}") from None

    def _keyed(self, key: int | None) -> dict[str, Any]:
        return {"map": self.handle} if key is None else {"map": self.handle, "key": self._key(key)}

    def _lease(self, lease: float) -> float:
        if not isinstance(lease, (int, float)) or not lease > 0:
            raise self._invalid(f"lease must be positive seconds, got {lease!r}")
        return lease

    def _set_min_version(self, version: int) -> Call[None]:
        inputs: dict[str, Any] = {"map": self.handle, "version": self._key(version, "version")}
        return command(Op("StagingMapSetMinVersion", inputs))

    def _put(self, key: int, values: Any, exist_ok: bool, **numbers: int | None) -> Call[None]:
        """`numbers` are the op's optional inputs."""
        if isinstance(values, Mapping):
            names, values = tuple(values), list(values.values())
        elif isinstance(values, (tuple, list)) and len(values) == len(self.names):
            names = self.names
        else:
            length = f" of {len(values)}" if isinstance(values, (tuple, list)) else ""
            raise self._invalid(
                f"values must be a dict by name, or a tuple of all of {list(self.names)}; got "
                f"{type(values).__name__}{length}"
            )
        if not names or not self._dtype_of.keys() >= set(names):
            raise self._invalid(f"its components are {list(self.names)}, got {list(names)}")
        arrays = [
            self._convert(value, self._dtype_of[name], name)
            for name, value in zip(names, values, strict=True)
        ]
        inputs: dict[str, Any] = {"map": self.handle, "key": self._key(key), "values": arrays}
        for name, number in numbers.items():
            if number is not None:
                inputs[name] = self._key(number, name)
        attrs = _put_attrs(() if names == self.names else names, bool(exist_ok))
        return command(Op("StagingMapPut", inputs, attrs, waits=True))

    def _take(
        self,
        key: int | None,
        at_least: int | None,
        at_most: int,
        within: float | None,
        lease: float,
        which: _framing.Attrs = (),
    ) -> Op:
        if within is not None and not (isinstance(within, (int, float)) and within >= 0):
            raise self._invalid(f"within must be seconds from 0 on, got {within!r}")
        attrs = _take_attrs(at_most if at_least is None else at_least, at_most, within, lease)
        recall = RECALL if lease else None
        return Op("StagingMapTake", self._keyed(key), attrs + which, waits=True, recall=recall)

    def _fetch(
        self, op: Op, timeout: float | None, lease: float = 0, min_version: int | None = None
    ) -> StagedBatch:
        ops = [op] if min_version is None else [self._set_min_version(min_version).op, op]
        return StagedBatch(self, self._connection.run(*ops, timeout=timeout), lease)

    def _loop_takes(
        self,
        at_least: int | None,
        at_most: int,
        within: float | None,
        which: _framing.Attrs,
        lease: float,
    ) -> tuple[Op, Op]:
        """Returns a loop's take, and the one that follows it if that gives nothing."""
        which += _ISOLATES if at_most > 1 else ()
        take = self._take(None, at_least, at_most, within, self._lease(lease), which)
        return take, self._take(None, 1, at_most, None, lease, which)

    def _loop(
        self,
        at_least: int | None,
        at_most: int,
        within: float | None,
        which: _framing.Attrs,
        lease: float,
        renew: bool,
        allow_failed: bool,
        timeout: float | None,
    ) -> Generator[StagedBatch, None, None]:
        take, take_any = self._loop_takes(at_least, at_most, within, which, lease)
        yield from _consumer.consume(self, take, take_any, lease, renew, timeout)
        if not allow_failed:
            self._check_all_done(which)

    def _check_all_done(self, which: _framing.Attrs) -> None:
        """For a loop at its end: fails if the map has tuples that it could not deliver."""
        # Another client may delete the map as soon as it is drained.
        with contextlib.suppress(_errors.NotFoundError):
            stats = self.stats()
            if stats.failed:
                raise _errors.FailedPreconditionError(
                    f"{self.handle} is drained, but {stats.failed} of its tuples have failed and "
                    "are not done; requeue or discard them, or pass allow_failed=True"
                )
            if which == GROUPS and stats.in_short_groups:
                raise _errors.FailedPreconditionError(
                    f"{self.handle} is drained, but {stats.in_short_groups} of its tuples are in "
                    f"groups that never reached {self.group_size}; pass allow_failed=True "
                    "if that is fine"
                )
            if stats.incomplete and "lacking" not in dict(which):
                warnings.warn(
                    f"{self.handle} is closed, and the loop has ended without {stats.incomplete} "
                    "incomplete tuples; if workers are to fill them, put them with a version",
                    RuntimeWarning,
                    stacklevel=3,
                )
