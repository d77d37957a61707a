"""Makes the asyncio client's classes and methods out of the blocking client's."""

from __future__ import annotations

import functools
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Iterable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from tensoryard._base import _bridge, _errors

Blocking = TypeVar("Blocking")
MirrorT = TypeVar("MirrorT", bound="Mirror[Any]")
P = ParamSpec("P")
T = TypeVar("T")

_END: Any = object()


class Mirror(Generic[Blocking]):
    """Wraps an object of the blocking client, and shows its public attributes."""

    def __init__(self, blocking: Blocking) -> None:
        self._blocking = blocking

    def __repr__(self) -> str:
        return repr(self._blocking)

    def __getattr__(self, name: str) -> Any:
        # The class's own members may block.
        if name.startswith("_") or name not in vars(self._blocking):
            raise AttributeError(f"tensoryard.aio.{type(self).__name__} has no attribute {name!r}")
        return getattr(self._blocking, name)


def unwrap(value: Any) -> Any:
    """Replaces a Mirror, or a list that starts with one, by what it wraps."""
    if isinstance(value, Mirror):
        return value._blocking
    is_list = type(value) in (list, tuple) and value and isinstance(value[0], Mirror)
    return [unwrap(item) for item in value] if is_list else value


def immediate(method: Callable[..., T]) -> Callable[..., T]:
    """Mirrors a method that sends nothing. It takes mirrors where `method` takes resources."""

    @functools.wraps(method)
    def call(self: Mirror[Any], /, *arguments: Any, **keywords: Any) -> T:
        given = {name: unwrap(value) for name, value in keywords.items()}
        return method(self._blocking, *map(unwrap, arguments), **given)

    return call


def awaited(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    """Mirrors a method that blocks, as a coroutine function."""

    @functools.wraps(method)
    async def call(self: Mirror[Any], /, *arguments: P.args, **keywords: P.kwargs) -> T:
        return await _bridge.run(method, self._blocking, *arguments, **keywords)

    return call


def awaited_as(
    mirror: type[MirrorT], method: Callable[Concatenate[Any, P], Any]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, MirrorT]]:
    """Like `awaited`, for a method whose result `mirror` wraps."""
    unwrapping = immediate(method)

    @functools.wraps(method)
    async def call(self: Mirror[Any], /, *arguments: P.args, **keywords: P.kwargs) -> MirrorT:
        return mirror(await _bridge.run(unwrapping, self, *arguments, **keywords))

    return call


class _Steps(AsyncIterator[T]):
    """An asynchronous generator that, once a step has failed, does not end as if it were done."""

    def __init__(self, generator: AsyncGenerator[T, None]) -> None:
        self._generator = generator
        self._is_broken = False

    async def __anext__(self) -> T:
        if self._is_broken:
            raise _errors.FailedPreconditionError(
                "an earlier step of this loop failed or was cancelled; start the loop again"
            )
        try:
            return await anext(self._generator)
        except BaseException as error:
            self._is_broken = not isinstance(error, StopAsyncIteration)
            raise

    async def aclose(self) -> None:
        await self._generator.aclose()


def iterated(
    method: Callable[Concatenate[Any, P], Iterable[T]],
) -> Callable[Concatenate[Any, P], AsyncIterator[T]]:
    """Mirrors a method that yields, as one that returns an asynchronous iterator."""

    async def generate(make: Callable[[], Iterable[T]]) -> AsyncGenerator[T, None]:
        items = iter(make())
        try:
            while (item := await _bridge.run(next, items, _END)) is not _END:
                yield item
        finally:
            await _bridge.run(getattr(items, "close", tuple))

    @functools.wraps(method)
    def call(self: Mirror[Any], /, *arguments: P.args, **keywords: P.kwargs) -> AsyncIterator[T]:
        return _Steps(generate(lambda: method(self._blocking, *arguments, **keywords)))

    return call
