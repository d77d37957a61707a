"""Runs the blocking client's code under asyncio, without a thread.

`run` calls a function in a greenlet, which is a call stack of its own. Wherever that function would
block, it calls `wait` instead if `is_active()`. That suspends the stack, and has the task that
called `run` await in its place. So the asyncio client shares all of the blocking client's logic.
Outside such a greenlet, as on the thread that renews leases, the same code blocks as usual.
"""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet

T = TypeVar("T")


class _Call(greenlet):
    may_suspend = True


def is_active() -> bool:
    """Whether the caller runs under `run`, and so must not block its thread."""
    current = getcurrent()
    return type(current) is _Call and current.may_suspend


async def run(work: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
    """Calls `work`. If the task is cancelled, the `wait` that it is in raises CancelledError."""
    call = _Call(work)
    outcome = call.switch(*arguments, **keywords)
    while not call.dead:
        try:
            result = await outcome
        except BaseException as error:
            call.may_suspend = not isinstance(error, GeneratorExit)  # The task is being destroyed.
            outcome = call.throw(error)
        else:
            outcome = call.switch(result)
    value: T = outcome
    return value


def wait(awaitable: Awaitable[T]) -> T:
    """Awaits `awaitable`. Only where `is_active()`."""
    task_stack = getcurrent().parent
    assert task_stack is not None
    result: T = task_stack.switch(awaitable)
    return result


def sleep(seconds: float) -> None:
    if is_active():
        wait(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)


def wait_for_socket(descriptor: int, is_writing: bool) -> None:
    """Waits until the socket can be read or written. Only where `is_active()`."""
    bell, loop = Bell(), asyncio.get_running_loop()
    (loop.add_writer if is_writing else loop.add_reader)(descriptor, bell.ring)
    try:
        bell.wait(None)
    finally:
        (loop.remove_writer if is_writing else loop.remove_reader)(descriptor)


class Bell:
    """Wakes one `wait`, once. Only where `is_active()`."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._rung = self._loop.create_future()

    def ring(self) -> None:
        if not self._rung.done():
            self._rung.set_result(None)

    def ring_from_any_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            self._loop.call_soon_threadsafe(self.ring)

    def wait(self, seconds: float | None) -> None:
        timer = None if seconds is None else self._loop.call_later(seconds, self.ring)
        try:
            wait(self._rung)
        finally:
            if timer is not None:
                timer.cancel()
