"""StagingMap: hands tuples of arrays from producers to consumers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensoryard._base import _errors, _tensors
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._tensors import Array
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources import _consumer
from tensoryard._resources._resource import Call, Resource, command
from tensoryard._resources._staged import StagedBatch, StagedTuple
from tensoryard._transport._connection import Connection

_INT64: _tensors.DType = np.dtype(np.int64)
_DEFAULT_LEASE = 30.0
_ISOLATES = _framing.attrs(isolates=("bool", True))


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
    """

    def __init__(self, connection: Connection, info: ResourceInfo) -> None:
        super().__init__(connection, info.handle)
        self.names: tuple[str, ...] = info.spec["names"]
        self.dtypes = tuple(map(_tensors.as_dtype, info.spec["dtypes"]))
        self._dtype_of = dict(zip(self.names, self.dtypes, strict=True))

    def __repr__(self) -> str:
        typed = (f"{name}: {_tensors.dtype_name(dtype)}" for name, dtype in self._dtype_of.items())
        return f"<{self.handle}: {', '.join(typed)}>"

    def put(
        self, key: int, values: Any, *, exist_ok: bool = False, timeout: float | None = None
    ) -> None:
        """Puts components under `key`, waiting for room. A tuple is ready once it is complete.

        Args:
            values: A dict of some or all components by name, or a tuple or list of all.
            exist_ok: Keep any components that the key already has, and raise no error.

        Raises:
            AlreadyExistsError: The key has one of these components, or a complete tuple.
            FailedPreconditionError: The map is closed.
            ResourceExhaustedError: The tuple alone is over `memory_limit` or the message limit.
        """
        self._run(self._put(key, values, exist_ok), timeout)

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
        lease: float = _DEFAULT_LEASE,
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

        Raises:
            FailedPreconditionError: At the end, the map has failed tuples, and `allow_failed` is
                false.
        """

        def tuples() -> Iterator[StagedTuple]:
            with contextlib.closing(
                self._loop(1, 1, None, lease, renew, allow_failed, timeout)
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
        lease: float = _DEFAULT_LEASE,
        renew: bool = True,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> Iterable[StagedBatch]:
        """Like `consume`, but yields batches as `take_batch` returns them, never an empty one.

        A tuple that is on the last of several attempts comes in a batch of its own, so that no
        other tuple's failure can set it aside. The batch before it may be short.
        """
        return _consumer.Loop(
            lambda: self._loop(at_least, at_most, within, lease, renew, allow_failed, timeout)
        )

    def take(
        self, key: int | None = None, *, lease: float = _DEFAULT_LEASE, timeout: float | None = None
    ) -> StagedTuple:
        """Waits for the tuple under `key`, or for any, and leases it for `lease` seconds.

        Acknowledge the tuple in that time, or it is ready again. A `with` block renews the lease
        while it runs, and acknowledges at its end.

        Raises:
            OutOfRangeError: The map is closed, and no such tuple is ready or can come back.
        """
        return self._fetch(self._take(key, 1, 1, None, self._lease(lease)), timeout, lease)[0]

    def pop(self, key: int | None = None, *, timeout: float | None = None) -> StagedTuple:
        """Like `take` with no lease: the tuple is gone, even if this process then dies."""
        return self._fetch(self._take(key, 1, 1, None, 0), timeout)[0]

    def take_batch(
        self,
        at_most: int,
        *,
        at_least: int | None = None,
        within: float | None = None,
        lease: float | None = _DEFAULT_LEASE,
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
        return self._fetch(self._take(None, at_least, at_most, within, term), timeout, term)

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
        return StagingStats(*(state[field.name] for field in dataclasses.fields(StagingStats)))

    def __len__(self) -> int:
        """Returns the number of ready tuples."""
        return self.describe().size

    def _key(self, key: Any) -> Array:
        try:
            return np.array(operator.index(key), _INT64)
        except (TypeError, OverflowError):
            raise self._invalid(f"a key must be an int64, got {key!r}") from None

    def _keyed(self, key: int | None) -> dict[str, Any]:
        return {"map": self.handle} if key is None else {"map": self.handle, "key": self._key(key)}

    def _lease(self, lease: float) -> float:
        if not isinstance(lease, (int, float)) or not lease > 0:
            raise self._invalid(f"lease must be positive seconds, got {lease!r}")
        return lease

    def _put(self, key: int, values: Any, exist_ok: bool) -> Call[None]:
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
        attrs = _put_attrs(() if names == self.names else names, bool(exist_ok))
        return command(Op("StagingMapPut", inputs, attrs, waits=True))

    def _take(
        self,
        key: int | None,
        at_least: int | None,
        at_most: int,
        within: float | None,
        lease: float,
    ) -> Op:
        if within is not None and not (isinstance(within, (int, float)) and within >= 0):
            raise self._invalid(f"within must be seconds from 0 on, got {within!r}")
        attrs = _take_attrs(at_most if at_least is None else at_least, at_most, within, lease)
        return Op("StagingMapTake", self._keyed(key), attrs, waits=True)

    def _fetch(self, op: Op, timeout: float | None, lease: float = 0) -> StagedBatch:
        return StagedBatch(self, self._connection.run(op, timeout=timeout), lease)

    def _loop(
        self,
        at_least: int | None,
        at_most: int,
        within: float | None,
        lease: float,
        renew: bool,
        allow_failed: bool,
        timeout: float | None,
    ) -> Generator[StagedBatch, None, None]:
        take = self._take(None, at_least, at_most, within, self._lease(lease))
        take_any = self._take(None, 1, at_most, None, lease)
        if at_most > 1:
            take, take_any = (op._replace(attrs=op.attrs + _ISOLATES) for op in (take, take_any))
        yield from _consumer.consume(self, take, take_any, lease, renew, timeout)
        # Another client may delete the map as soon as it is drained.
        with contextlib.suppress(_errors.NotFoundError):
            if not allow_failed and (failed := self.stats().failed):
                raise _errors.FailedPreconditionError(
                    f"{self.handle} is drained, but {failed} of its tuples have failed and are not "
                    "done; requeue or discard them, or pass allow_failed=True"
                )
