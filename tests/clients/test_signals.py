"""Signal handlers that use the Python client, or raise, in the middle of one of its calls."""

import contextlib
import errno
import itertools
import os
import signal
import sys
import time
import traceback

import pytest

import tensoryard
from tests.support.apart import apart
from tests.support.daemons import freeze
from tests.support.polling import wait_until
from tools.cluster import Cluster
from tools.daemon import Daemon

WAYS = ["sockets", "grpcio", "cluster"]


@contextlib.contextmanager
def connected(way):
    flag = "--durability=memory"
    with Cluster("ab", flag) if way == "cluster" else Daemon(flag) as daemon:
        address = f"ipv4:{daemon.address}" if way == "grpcio" else daemon.address
        with tensoryard.connect(address, timeout=20) as yard:
            yield daemon, yard


def is_in_finalizer(frame):
    """Python drops what is raised there. A socket's finalizer calls its `__repr__`."""
    return any(
        each.f_code.co_name in ("__del__", "__repr__", "_warn_unawaited_coroutine")
        or "weakref" in each.f_code.co_filename
        for each, _ in traceback.walk_stack(frame)
    )


@contextlib.contextmanager
def signalled(handler, is_due):
    """Sends the signal before each line that this thread runs, in any module, if `is_due()`."""

    def trace(frame, event, argument):
        if frame.f_code.co_filename in (__file__, contextlib.__file__):
            return None
        if event == "call" and is_in_finalizer(frame):
            return None
        if event == "line" and is_due():
            signal.raise_signal(signal.SIGUSR1)
        return trace

    signal.signal(signal.SIGUSR1, lambda *_: handler())
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def unnamed_table(yard):
    return yard.raw_ops.MutableHashTableV2(key_dtype="int64", value_dtype="int64")


@pytest.mark.parametrize("way", WAYS)
@apart()
def test_a_handler_can_use_the_client_at_any_line(way):
    with connected(way) as (_, yard):
        box = yard.container()
        steps, saves = box.variable("steps", 0), box.variable("saves", 0)
        table = box.table("t", key_dtype="int64", value_dtype="int64", sharded=True)
        staged = box.staging_map("m", ["int64"])
        staged.put(1, [1])
        staged.close()
        unnamed_table(yard)
        lines, handled = set(), []

        def is_new_line():
            frame = sys._getframe(2)
            place = frame.f_code, frame.f_lineno, frame.f_back.f_code
            return place not in lines and not lines.add(place)

        def save():
            saves.assign_add(1)
            saves.describe()
            unnamed_table(yard)
            handled.append(True)

        with signalled(save, is_new_line):
            steps.assign_add(1)
            table.replace([1, 2, 3], [4, 5, 6])
            assert table.find([1, 2, 3]).tolist() == [4, 5, 6]
            assert table.find(1) == 4
            assert len(box.resources()) == 4
            unnamed_table(yard)
            assert [item.key for item in staged.consume()] == [1]
        assert len(handled) > 100
        assert (steps.read(), saves.read()) == (1, len(handled))


@pytest.mark.parametrize("way", WAYS)
@apart()
def test_what_a_handler_raises_at_any_line_comes_out_and_leaves_the_client_sound(way):
    kinds = KeyboardInterrupt, TimeoutError, lambda: OSError(errno.ENOSPC, "a save has failed")
    with connected(way) as (_, yard):
        steps = yard.container().variable("steps", 0)

        def read_after_idling():
            time.sleep(0.003)
            steps.read()

        for call, make_error in itertools.product((read_after_idling, steps.describe), kinds):
            for line in itertools.count():
                error, countdown, raised = make_error(), itertools.count(line, -1), []

                def fail(error=error, raised=raised):
                    raised.append("".join(traceback.format_stack(limit=6)))
                    raise error

                try:
                    with signalled(fail, lambda countdown=countdown: next(countdown) == 0):
                        call()
                except BaseException as caught:
                    if caught is not error:
                        raise
                else:
                    assert not raised, f"{error!r} was swallowed at\n{raised[0]}"
                    break
                call()


@pytest.mark.parametrize("way", WAYS)
@apart()
def test_a_handler_can_satisfy_the_wait_that_it_interrupts_or_close_the_client(way):
    with connected(way) as (_, yard):
        staged = yard.container().staging_map("m", ["int64"])
        signal.signal(signal.SIGALRM, lambda *_: staged.put(7, [0]))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        assert staged.pop().key == 7
        signal.signal(signal.SIGALRM, lambda *_: yard.close())
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        with pytest.raises((tensoryard.CancelledError, tensoryard.FailedPreconditionError)):
            staged.pop()


@pytest.mark.parametrize("way", WAYS)
@apart()
def test_timeouts_hold_in_a_handler_and_in_the_call_that_it_outlasts(way):
    with connected(way) as (daemon, yard):
        steps = yard.container().variable("steps", 0)
        for each in daemon.daemons if way == "cluster" else [daemon]:
            freeze(each.process)
            os.waitpid(each.process.pid, os.WUNTRACED)
        timed_out = []

        def time_out(call, seconds):
            with pytest.raises((tensoryard.DeadlineExceededError, tensoryard.UnavailableError)):
                call(timeout=seconds)
            timed_out.append(call)

        for call in (steps.read, steps.describe):
            signal.signal(signal.SIGALRM, lambda *_, call=call: time_out(call, 0.4))
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            time_out(call, 0.2)
        wait_until(lambda: len(timed_out) == 4)
