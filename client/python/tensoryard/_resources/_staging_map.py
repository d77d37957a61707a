from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from tensoryard._base import _tensors
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._tensors import Array
from tensoryard._resources import _consumer
from tensoryard._resources._resource import Call, Resource, command
from tensoryard._resources._staged import StagedBatch, StagedTuple
from tensoryard._transport import _framing
from tensoryard._transport._connection import Connection
from tensoryard._transport._framing import Op

_INT64: _tensors.DType = np.dtype(np.int64)
_DEFAULT_LEASE = 30.0


@dataclasses.dataclass(frozen=True)
class StagingStats:
    """A staging map at one instant."""

    ready: int
    leased: int
    incomplete: int
    failed: int  # Set aside after `max_attempts`.
    expired: int  # The incomplete tuples that have ever been dropped for their age.
    waiting: int  # Producers and consumers.
    tuple_bytes: int  # What counts toward `memory_limit`.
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

    A call that waits has no deadline unless it is given a `timeout`. When that runs out it raises
    DeadlineExceededError, which says what it waited for, and has changed nothing.

    Attributes:
        names: Of the components. They are "0", "1" and so on if none were given.
        dtypes: Of the components.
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
        """Puts components under `key`, and waits for room. The tuple is ready once it has all.

        Args:
            values: A dict of some or all components by name, or a tuple or list of all.
            exist_ok: Components that the key has already stay as they are, with no error.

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
        """Refused, since Python would otherwise answer by looping, and so drain the map."""
        raise TypeError(
            f"{self.handle}: `in` is not supported; use `peek` with a timeout, or `scan`"
        )

    def consume(
        self, *, lease: float = _DEFAULT_LEASE, renew: bool = True, timeout: float | None = None
    ) -> Iterable[StagedTuple]:
        """Yields tuples until the map is closed and drained. `timeout` is for each wait.

        Each is acknowledged when the loop asks for the next. It goes back at once if the loop ends
        before that, by an exception or a `break`, and after `lease` seconds if the process dies.
        With `renew`, a thread keeps the lease for as long as the body takes. Losing one all the
        same gives a RuntimeWarning, and another consumer does that tuple again.

        So do the work in the body. What reads ahead, as `list` or a pool's `map` does, acknowledges
        each tuple as soon as it has it; use `take` there.
        """

        def tuples() -> Iterator[StagedTuple]:
            with contextlib.closing(self._loop(1, 1, None, lease, renew, timeout)) as batches:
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
        timeout: float | None = None,
    ) -> Iterable[StagedBatch]:
        """Like `consume`, with batches as `take_batch` gives them. None is empty."""
        return _consumer.Loop(lambda: self._loop(at_least, at_most, within, lease, renew, timeout))

    def take(
        self, key: int | None = None, *, lease: float = _DEFAULT_LEASE, timeout: float | None = None
    ) -> StagedTuple:
        """Waits for the tuple under `key`, or for any, and leases it for `lease` seconds.

        It comes back unless it is acknowledged by then, with `ack()` or a `with` block.

        Raises:
            OutOfRangeError: The map is closed, and no such tuple is ready or can come back.
        """
        return self._fetch(self._take(key, 1, 1, None, self._lease(lease)), timeout)[0]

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
            at_least: How many to wait for; `at_most` by default. A closed map gives what is left.
            within: After this many seconds, take whatever is ready, even nothing.
            lease: None removes them for good, as `pop` does.

        Raises:
            ResourceExhaustedError: `at_least` of them do not fit, and there is no `within`.
        """
        term = 0 if lease is None else self._lease(lease)
        return self._fetch(self._take(None, at_least, at_most, within, term), timeout)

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
        """Makes a failed tuple ready, with no attempts. It waits for room."""
        inputs: dict[str, Any] = {"map": self.handle, "key": self._key(key)}
        self._run(command(Op("StagingMapRequeue", inputs, waits=True)), timeout)

    def discard(self, keys: Any, *, timeout: float | None = None) -> None:
        """Drops the failed and the incomplete tuples under one key or several."""
        inputs: dict[str, Any] = {"map": self.handle, "keys": self._convert(keys, _INT64, "keys")}
        self._run(command(Op("StagingMapDiscard", inputs)), timeout)

    def clear(self, *, timeout: float | None = None) -> None:
        """Drops every tuple, the leased too. Consumers go on waiting."""
        self._run(command(Op("StagingMapClear", {"map": self.handle})), timeout)

    def close(self, *, timeout: float | None = None) -> None:
        """Closes the map for everyone, for good: producers fail, and consumers drain it."""
        self._run(command(Op("StagingMapClose", {"map": self.handle})), timeout)

    def stats(self, *, timeout: float | None = None) -> StagingStats:
        state = self.describe(timeout=timeout).state
        return StagingStats(*(state[field.name] for field in dataclasses.fields(StagingStats)))

    def __len__(self) -> int:
        """The ready tuples."""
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

    def _fetch(self, op: Op, timeout: float | None) -> StagedBatch:
        return StagedBatch(self, self._connection.run(op, timeout=timeout))

    def _loop(
        self,
        at_least: int | None,
        at_most: int,
        within: float | None,
        lease: float,
        renew: bool,
        timeout: float | None,
    ) -> Generator[StagedBatch, None, None]:
        take = self._take(None, at_least, at_most, within, self._lease(lease))
        take_any = self._take(None, 1, at_most, None, lease)
        return _consumer.consume(self, take, take_any, lease / 3 if renew else None, timeout)

    def _lease_op(self, name: str, leases: list[int]) -> Op:
        return Op(name, {"map": self.handle, "leases": np.array(leases, _INT64)})

    def _send(self, name: str, leases: list[int], timeout: float | None) -> None:
        if leases:
            self._connection.run(self._lease_op(name, leases), timeout=timeout)
