"""Ways for threads to work together that survive signal handlers, and work under gevent.

Python runs a signal's handler on the main thread, between any two steps of what that was doing.
The handler may use the client, or raise. So a thread that calls the client holds no lock that
another call needs: shared state changes in single steps, such as `dict.pop`, and code that does
hold locks, which includes all of grpcio's, runs as a `Job` on another thread. That also lets the
caller stop waiting at its deadline, whatever the job is stuck on.

`threading.Thread`, `Event` and `Condition` hold locks, so callers touch none. Under gevent's monkey
patches, the threads here are greenlets.
"""

from __future__ import annotations

import _thread
import collections
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

# The most seconds that a caller waits for a call or a channel to be closed. That usually takes
# under a millisecond, and is waited for so that the caller can fork afterwards.
_TIDY_SECONDS = 0.25
_WORKER_IDLE_SECONDS = 1.0  # Then a thread that runs jobs ends.

T = TypeVar("T")


class Overdue(Exception):
    """What was waited for has not come by the deadline."""


def start(name: str, work: Callable[..., object], *arguments: Any) -> None:
    """Runs `work` on a new thread, which does not keep the program from exiting."""

    def launch() -> None:
        try:
            threading.Thread(target=work, name=name, args=arguments, daemon=True).start()
        except RuntimeError:  # No further thread can be had.
            work(*arguments)

    _thread.start_new_thread(launch, ())


class Mailbox(Generic[T]):
    """A queue into which any thread can put, and from which one thread takes.

    `queue.SimpleQueue.get` can wait for ever once a signal's handler has run past its timeout.
    """

    def __init__(self) -> None:
        self._items: collections.deque[T] = collections.deque()
        self._bell = threading.Lock()  # Released to wake the taker.
        self._bell.acquire()

    def put(self, item: T) -> None:
        self._items.append(item)
        if self._bell.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just released it.
                self._bell.release()

    def take(self, seconds: float = math.inf) -> T:
        """Raises Overdue if nothing comes within `seconds`."""
        deadline = time.monotonic() + seconds
        while not self._items:
            if (left := deadline - time.monotonic()) <= 0:
                raise Overdue
            self._bell.acquire(timeout=left if left < threading.TIMEOUT_MAX else -1)
        return self._items.popleft()

    def wait(self, seconds: float) -> bool:
        """Drops all that has come or, within `seconds`, comes. False if nothing does."""
        try:
            self.take(seconds)
        except Overdue:
            return False
        self._items.clear()
        return True


# The inboxes of the threads that have no job. Whoever pops one gives it the next.
_idle_workers: dict[Mailbox[Job[Any]], bool] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_workers.clear)


def _serve(inbox: Mailbox[Job[Any]]) -> None:
    while True:
        try:
            job = inbox.take(_WORKER_IDLE_SECONDS)
        except Overdue:
            if _idle_workers.pop(inbox, False):
                return
            job = inbox.take()
        job.run()
        _idle_workers[inbox] = True  # First, so that the caller's next job needs no new thread.
        job.done.put(None)
        del job


def _hand_over(job: Job[Any]) -> bool:
    """False if no other thread can run it, as when the program is exiting."""
    if sys.is_finalizing():
        return False
    try:
        inbox, _ = _idle_workers.popitem()
    except KeyError:
        inbox = Mailbox()
        try:
            start("tensoryard-worker", _serve, inbox)
        except RuntimeError as error:
            if "new thread" not in str(error):  # A signal's handler has raised it.
                raise
            return False
    inbox.put(job)
    return True


class Job(Generic[T]):
    """Work on another thread, which starts at once and goes on even if nobody waits for it."""

    def __init__(self, work: Callable[[], T]) -> None:
        self.done: Mailbox[None] = Mailbox()
        self._work = work
        self._errors: list[BaseException] = []
        if not _hand_over(self):
            self.run()
            self.done.put(None)

    def result(self, seconds: float) -> T:
        """For one call. Raises what the work has raised, or Overdue."""
        self.done.take(seconds)
        if self._errors:
            raise self._errors.pop()
        return self._value

    def run(self) -> None:
        try:
            self._value = self._work()
        except BaseException as error:
            self._errors.append(error)


def tidy(close: Callable[[], object]) -> None:
    """Runs `close` as a job, and waits a moment for it."""
    with contextlib.suppress(Overdue):
        Job(close).result(_TIDY_SECONDS)


class Latest(Generic[T]):
    """A shared value that is made on first use, and made again when it has become unfit.

    Threads that find it unfit at once each make one, and all take the first that is finished.
    """

    def __init__(self) -> None:
        # A value, and the list whose first entry is the pair that has taken its place.
        self._pair: tuple[T | None, list[Any]] = None, []

    def peek(self) -> T | None:
        return self._last_pair()[0]

    def get(
        self, is_fit: Callable[[T], bool], make: Callable[[], T], discard: Callable[[T], object]
    ) -> T:
        """`discard` is given a value that was made in vain."""
        while True:
            value, successors = self._last_pair()
            if value is not None and is_fit(value):
                return value
            made = make()
            successors.append((made, []))
            if successors[0][0] is made:
                return made
            discard(made)

    def _last_pair(self) -> tuple[T | None, list[Any]]:
        pair = self._pair
        while pair[1]:
            pair = self._pair = pair[1][0]
        return pair
