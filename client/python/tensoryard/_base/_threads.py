"""Threading primitives that are safe with signal handlers and under gevent.

Python runs a signal handler on the main thread, between any two bytecodes. The handler may call the
client again, or raise. So a thread that calls the client holds no lock that another call needs:
shared state changes in single atomic steps, such as `dict.pop`, and code that does hold locks,
including all of grpcio, runs as a `Job` on another thread. The caller can then also stop waiting at
its deadline, even if the job is stuck.

`threading.Thread`, `Event` and `Condition` take locks internally, so calling threads never use
them. Under gevent's monkey patches, the threads here are greenlets.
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

from tensoryard._base import _bridge
from tensoryard._base._errors import Overdue

# The most seconds that a caller waits for a call or a channel to be closed. That usually takes
# under a millisecond, and is waited for so that the caller can fork afterwards.
_TIDY_SECONDS = 0.25
_WORKER_IDLE_SECONDS = 1.0  # A worker thread exits after this long without a job.

T = TypeVar("T")


def start(name: str, work: Callable[..., object], *arguments: Any) -> None:
    """Runs `work` on a new thread, which does not keep the program from exiting."""

    def launch() -> None:
        try:
            threading.Thread(target=work, name=name, args=arguments, daemon=True).start()
        except RuntimeError:  # No further thread can be had.
            work(*arguments)

    _thread.start_new_thread(launch, ())


class Mailbox(Generic[T]):
    """A queue that any thread can put into, and that one thread takes from.

    It replaces `queue.SimpleQueue`, whose `get` can block forever if a signal handler runs past the
    timeout. Under asyncio, `take` suspends its task in place of the thread.
    """

    _task_bell: _bridge.Bell | None = None

    def __init__(self) -> None:
        self._items: collections.deque[T] = collections.deque()
        self._bell = threading.Lock()  # Released to wake the taker.
        self._bell.acquire()

    def put(self, item: T) -> None:
        self._items.append(item)
        if (bell := self._task_bell) is not None:
            bell.ring_from_any_thread()
        if self._bell.locked():
            with contextlib.suppress(RuntimeError):  # Another thread has just released it.
                self._bell.release()

    def take(self, seconds: float = math.inf) -> T:
        """Removes and returns the oldest item. Raises Overdue if none comes within `seconds`."""
        deadline = time.monotonic() + seconds
        while not self._items:
            if (left := deadline - time.monotonic()) <= 0:
                raise Overdue
            if _bridge.is_active():
                self._suspend(left if left < math.inf else None)
            else:
                self._bell.acquire(timeout=left if left < threading.TIMEOUT_MAX else -1)
        return self._items.popleft()

    def _suspend(self, seconds: float | None) -> None:
        self._task_bell = bell = _bridge.Bell()
        try:
            if not self._items:
                bell.wait(seconds)
        finally:
            self._task_bell = None

    def wait(self, seconds: float) -> bool:
        """Waits up to `seconds` for an item, then discards all items. False if none came."""
        try:
            self.take(seconds)
        except Overdue:
            return False
        self._items.clear()
        return True


# The inboxes of idle worker threads. A thread that pops an inbox must put a job into it.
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
        # Become idle before waking the caller, so that its next job needs no new thread.
        _idle_workers[inbox] = True
        job.done.put(None)
        del job


def _hand_over(job: Job[Any]) -> bool:
    """Gives `job` to a worker thread. False if none can be had, as when the program is exiting."""
    if sys.is_finalizing():
        return False
    try:
        inbox, _ = _idle_workers.popitem()
    except KeyError:
        inbox = Mailbox()
        try:
            start("tensoryard-worker", _serve, inbox)
        except RuntimeError as error:
            if "new thread" not in str(error):  # The error came from a signal handler.
                raise
            return False
    inbox.put(job)
    return True


class Job(Generic[T]):
    """Runs `work` on a worker thread. It starts at once, and finishes even if nobody waits.

    If no thread can be started, the constructor runs `work` itself.
    """

    def __init__(self, work: Callable[[], T]) -> None:
        self.done: Mailbox[None] = Mailbox()
        self._work = work
        self._errors: list[BaseException] = []
        if not _hand_over(self):
            self.run()
            self.done.put(None)

    def result(self, seconds: float) -> T:
        """Returns the work's result or raises its error, once. Raises Overdue after `seconds`."""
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
    """Runs `close` as a Job, and waits at most `_TIDY_SECONDS` for it."""
    with contextlib.suppress(Overdue):
        Job(close).result(_TIDY_SECONDS)
