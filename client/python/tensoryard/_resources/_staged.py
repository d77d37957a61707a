"""Tuples that have come out of a staging map, and their leases."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, overload

import numpy as np

from tensoryard._base import _errors
from tensoryard._base._tensors import Array, DType
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op, Recall
from tensoryard._resources._leased import Leased
from tensoryard._resources._resource import Call, run
from tensoryard._transport._connection import Connection

_NO_ATTEMPT = _framing.attrs(count_attempt=("bool", False))
_NO_TAG = -(2**63)  # Stands for the group or the version of a tuple that has none.


def _give_back(take: Op, outputs: list[Any]) -> Op | None:
    inputs = {"map": take.inputs["map"], "leases": outputs[4]}
    return Op("StagingMapRelease", inputs, _NO_ATTEMPT) if len(outputs[4]) else None


RECALL = Recall(_framing.attrs(within=("float", 0)), _give_back)  # For a take with a lease.


class TupleSource(Protocol):
    """The members of StagingMap that its tuples use."""

    handle: Handle
    names: tuple[str, ...]
    dtypes: tuple[DType, ...]
    _connection: Connection

    def _invalid(self, message: str) -> _errors.Error: ...
    def _put(self, key: int, values: Any, exist_ok: bool, **numbers: int | None) -> Call[None]: ...


class _Staged(Leased):
    """The leases of StagedTuple and StagedBatch."""

    def __init__(self, source: TupleSource, lease_seconds: float) -> None:
        self._map = source
        self._connection = source._connection
        self._resource = source.handle
        self._lease_seconds = lease_seconds
        self._taken_at = time.monotonic()

    def _lease_op(self, verb: str, parts: Sequence[StagedTuple]) -> Op:
        leases = np.array([item.lease_id for item in parts], np.int64)
        inputs: dict[str, Any] = {"map": self._map.handle, "leases": leases}
        if verb == "GiveBack":
            return Op("StagingMapRelease", inputs, _NO_ATTEMPT)
        return Op(f"StagingMap{verb}", inputs)


class StagedTuple(_Staged, Mapping[str, Array]):
    """One tuple's components by name. Strings are `bytes`.

    Attributes:
        key: The key that the tuple was put under.
        attempts: How many times the tuple has been leased, this time included.
        lease_id: The lease's id, or 0 if it was not taken under one.
        group: The group that the tuple was put in, or None.
        version: The oldest version that its components were put with, or None.
    """

    group: int | None = None
    version: int | None = None

    def __init__(
        self, batch: StagedBatch, key: int, components: dict[str, Array], attempts: int, lease: int
    ) -> None:
        super().__init__(batch._map, batch._lease_seconds)
        self._components = components
        self.key = key
        self.attempts = attempts
        self.lease_id = lease

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}: {a.dtype}{list(a.shape)}" for name, a in self.items())
        return f"<tuple {self.key} of {self._map.handle}: {shapes}>"

    def __getitem__(self, name: str | int) -> Array:
        """Returns a component by name, or by its index in the map's `names`."""
        names = self._map.names
        is_place = isinstance(name, (int, np.integer)) and -len(names) <= name < len(names)
        return self._components[names[int(name)] if is_place else str(name)]

    def __iter__(self) -> Iterator[str]:
        return iter(self._components)

    def __len__(self) -> int:
        return len(self._components)

    def fill(
        self, values: Any, *, version: int | None = None, timeout: float | None = None
    ) -> None:
        """Adds components to a tuple that was taken with `lacking`, and acknowledges its lease.

        Raises:
            AbortedError: The lease has been lost, so nothing was added.
        """
        run(self._connection, self._fill(values, version), timeout)
        self._note_settled("Fill")

    def _fill(self, values: Any, version: int | None) -> Call[None]:
        if not self.lease_id:
            raise self._map._invalid(
                f"key {self.key} was taken without a lease, and cannot be filled"
            )
        return self._map._put(self.key, values, False, version=version, lease=self.lease_id)

    def _place(self) -> int:
        return self.key

    def _parts(self) -> Sequence[StagedTuple]:
        return (self,) if self.lease_id else ()


class StagedBatch(_Staged, Sequence[StagedTuple]):
    """Tuples that were taken together. Of whole groups, each group's tuples are side by side.

    `ack`, `release` and `renew` skip tuples that have already been acknowledged or released.

    Attributes:
        keys: The tuples' keys, as an int64 vector.
    """

    def __init__(self, source: TupleSource, outputs: list[Any], lease_seconds: float = 0) -> None:
        super().__init__(source, lease_seconds)
        self.keys, values, present, attempts, leases = outputs[:5]
        rest = iter(values)
        columns = (column.tolist() for column in (self.keys, present, attempts, leases))
        self._items: list[StagedTuple] = []
        for key, row, attempt, lease in zip(*columns, strict=True):
            arrays = {name: next(rest) for name, has in zip(source.names, row, strict=True) if has}
            self._items.append(StagedTuple(self, key, arrays, attempt, lease))
        if tags := [column.tolist() for column in rest]:
            for item, *pair in zip(self._items, *tags, strict=True):
                item.group, item.version = (None if tag == _NO_TAG else tag for tag in pair)

    def __repr__(self) -> str:
        return f"<{len(self)} tuples of {self._map.handle}>"

    @overload
    def __getitem__(self, index: int) -> StagedTuple: ...
    @overload
    def __getitem__(self, index: slice) -> list[StagedTuple]: ...
    def __getitem__(self, index: int | slice) -> StagedTuple | list[StagedTuple]:
        if isinstance(index, str):
            raise TypeError(f"a batch is a list of tuples; for a component, use stack({index!r})")
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    def stack(self, name: str | int) -> Array:
        """Stacks one component of all the tuples along a new first axis. Shapes must agree."""
        arrays = [item[name] for item in self._items]
        if not arrays:
            place = name if isinstance(name, int) else self._map.names.index(name)
            return np.empty(0, self._map.dtypes[place])
        if len(shapes := {array.shape for array in arrays}) > 1:
            raise self._map._invalid(
                f"{name!r} has the shapes {sorted(shapes)}, which do not stack"
            )
        return np.stack(arrays)

    def _parts(self) -> Sequence[StagedTuple]:
        return [item for item in self._items if item.lease_id]

    def _targets(self) -> Sequence[StagedTuple]:
        return self._open_parts()
