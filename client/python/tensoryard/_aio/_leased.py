"""What an asynchronous consumer holds under a lease, and the loops that hand it out."""

from __future__ import annotations

import asyncio
import warnings
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, overload

from tensoryard._aio._mirror import Mirror, awaited, immediate
from tensoryard._base import _bridge
from tensoryard._base._tensors import Array
from tensoryard._datasets import _element
from tensoryard._resources import _leased, _staged

Blocking = TypeVar("Blocking", bound=_leased.Leased)
LeasedT = TypeVar("LeasedT", bound="Leased[Any]")


class Leased(Mirror[Blocking]):
    """`async with` renews the lease, and acknowledges at its end or releases if it raises."""

    ack = awaited(_leased.Leased.ack)
    release = awaited(_leased.Leased.release)
    renew = awaited(_leased.Leased.renew)

    async def __aenter__(self: LeasedT) -> LeasedT:
        await _bridge.run(self._blocking.__enter__)
        return self

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        await _bridge.run(self._blocking.__exit__, error_type, error, traceback)


class StagedTuple(Leased[_staged.StagedTuple], Mapping[str, Array]):
    """One tuple's components by name. See `tensoryard.StagedTuple`."""

    fill = awaited(_staged.StagedTuple.fill)

    @property
    def group(self) -> int | None:
        return self._blocking.group

    @property
    def version(self) -> int | None:
        return self._blocking.version

    def __getitem__(self, name: str | int) -> Array:
        return self._blocking[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._blocking)

    def __len__(self) -> int:
        return len(self._blocking)


class StagedBatch(Leased[_staged.StagedBatch], Sequence[StagedTuple]):
    """Tuples that were taken together. See `tensoryard.StagedBatch`."""

    stack = immediate(_staged.StagedBatch.stack)

    @overload
    def __getitem__(self, index: int) -> StagedTuple: ...
    @overload
    def __getitem__(self, index: slice) -> list[StagedTuple]: ...
    def __getitem__(self, index: int | slice) -> StagedTuple | list[StagedTuple]:
        picked = self._blocking[index]
        return list(map(StagedTuple, picked)) if isinstance(picked, list) else StagedTuple(picked)

    def __len__(self) -> int:
        return len(self._blocking)


class LeasedElement(Leased[_element.LeasedElement]):
    """One element of a job. See `tensoryard.LeasedElement`."""


class LeasedItems(AsyncIterator[LeasedT]):
    """Yields what `take` gives until that is None, and acknowledges none of it.

    It goes on after a step that failed or was cancelled. A program that expects the blocking
    client's loop would acknowledge nothing, and so do all its work again. It is warned as soon as
    it has let go of its first item.
    """

    def __init__(self, take: Callable[[], Awaitable[LeasedT | None]]) -> None:
        self._take = take
        self._has_begun = False
        self._first: tuple[weakref.ref[LeasedT], _leased.Leased] | None = None

    async def __anext__(self) -> LeasedT:
        if (item := await self._take()) is None:
            raise StopAsyncIteration
        if not self._has_begun:
            self._has_begun, self._first = True, (weakref.ref(item), item._blocking)
        elif self._first is not None and self._first[0]() is None:
            _warn_if_forgotten(self._first[1])
            self._first = None
        return item

    async def aclose(self) -> None:
        """For `contextlib.aclosing`. The loop holds nothing between its steps."""


def _warn_if_forgotten(leased: _leased.Leased) -> None:
    if len(leased._open_parts_with("none")) == len(leased._parts()):
        message = (
            f"`async for` has handed out {leased!r}, which was not acknowledged, and so comes "
            "again when its lease runs out; do the work in `async with`, or await its `ack()`"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=3)


async def remove_for_good(item: LeasedT) -> LeasedT:
    """Acknowledges `item` and returns it. A cancellation meanwhile hits the caller's next await.

    The acknowledgement cannot be undone, so raising CancelledError here would lose the item.
    """
    acknowledging = asyncio.ensure_future(item.ack())
    is_cancelled = False
    while not acknowledging.done():
        try:
            await asyncio.wait([acknowledging])
        except asyncio.CancelledError:
            is_cancelled = True
    if is_cancelled:
        asyncio.get_running_loop().call_soon(_cancel_again, asyncio.current_task())
    acknowledging.result()
    return item


def _cancel_again(task: Any) -> None:
    # From Python 3.11 on, a task counts its cancellations, and a timeout withdraws its own.
    if not hasattr(task, "uncancel"):
        task.cancel()
    elif task.cancelling():
        task.uncancel()
        task.cancel()
