"""Tuples that have come out of a staging map, and their leases."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar, overload

import numpy as np

from tensoryard._base import _errors
from tensoryard._base._tensors import Array, DType
from tensoryard._base._values import Handle

LeasedT = TypeVar("LeasedT", bound="_Leased")


class TupleSource(Protocol):
    """The members of StagingMap that its tuples use."""

    handle: Handle
    names: tuple[str, ...]
    dtypes: tuple[DType, ...]

    def _send(self, name: str, leases: list[int], timeout: float | None) -> None: ...
    def _invalid(self, message: str) -> _errors.Error: ...


class _Leased:
    """The lease methods of StagedTuple and StagedBatch.

    A `with` block acknowledges at its end, or releases if it raises.
    """

    _map: TupleSource

    def ack(self, *, timeout: float | None = None) -> None:
        """Acknowledges the tuples, which removes them from the map. Repeating this is harmless.

        Raises:
            AbortedError: A lease ran out or was released, so another consumer gets that tuple.
                Nothing was acknowledged.
        """
        self._settle("StagingMapAck", timeout)

    def release(self, *, timeout: float | None = None) -> None:
        """Gives the tuples back now, which counts as an attempt. Ignores leases that have ended."""
        self._settle("StagingMapRelease", timeout)

    def renew(self, *, timeout: float | None = None) -> None:
        """Extends the leases to their full length from now. Raises AbortedError as `ack` does."""
        self._map._send("StagingMapRenew", self._targets(), timeout)

    def __enter__(self: LeasedT) -> LeasedT:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self._map._send("StagingMapAck", self._open_leases(), None)
        else:
            with contextlib.suppress(_errors.Error):  # The lease runs out in any case.
                self.release()

    def _tuples(self) -> Sequence[StagedTuple]:
        raise NotImplementedError

    def _open_leases(self) -> list[int]:
        return [item.lease_id for item in self._tuples() if item.lease_id and not item._is_settled]

    def _targets(self) -> list[int]:
        """Returns the ids of the leases that `ack`, `release` and `renew` act on."""
        return self._open_leases()

    def _settle(self, op: str, timeout: float | None) -> None:
        self._map._send(op, self._targets(), timeout)
        for item in self._tuples():
            item._is_settled = True


class StagedTuple(_Leased, Mapping[str, Array]):
    """One tuple's components by name. Strings are `bytes`.

    Attributes:
        key: The key that the tuple was put under.
        attempts: How many times the tuple has been leased, this time included.
        lease_id: The lease's id, or 0 if it was not taken under one.
    """

    def __init__(
        self, source: TupleSource, key: int, components: dict[str, Array], attempts: int, lease: int
    ) -> None:
        self._map = source
        self._components = components
        self._is_settled = False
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

    def _tuples(self) -> Sequence[StagedTuple]:
        return (self,)

    def _targets(self) -> list[int]:
        return [self.lease_id] if self.lease_id else []


class StagedBatch(_Leased, Sequence[StagedTuple]):
    """Tuples that were taken together.

    `ack`, `release` and `renew` skip tuples that have already been acknowledged or released.

    Attributes:
        keys: The tuples' keys, as an int64 vector.
    """

    def __init__(self, source: TupleSource, outputs: list[Any]) -> None:
        self._map = source
        self.keys, values, present, attempts, leases = outputs[:5]
        rest = iter(values)
        columns = (column.tolist() for column in (self.keys, present, attempts, leases))
        self._items: list[StagedTuple] = []
        for key, row, attempt, lease in zip(*columns, strict=True):
            arrays = {name: next(rest) for name, has in zip(source.names, row, strict=True) if has}
            self._items.append(StagedTuple(source, key, arrays, attempt, lease))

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

    def _tuples(self) -> Sequence[StagedTuple]:
        return self._items
