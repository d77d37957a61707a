"""Times contestants in turns, so that drift in the machine hits all alike."""

from __future__ import annotations

import os
import signal
import statistics
import time
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from benchmarks.drivers import Timer, Turn
from benchmarks.workload import Case

_WARM_UP_CALLS = 2
_random = np.random.default_rng(1)

Name = TypeVar("Name")


class Contestant(NamedTuple):
    time: Timer
    server_pid: int = 0  # For the processor time; 0 is this process.
    # Whether the server is kept stopped outside its turns. A server's I/O threads can poll for
    # seconds after its last call, and would take a core from the next contestant.
    is_paused: bool = False


class Result(NamedTuple):
    median: float  # Microseconds a call.
    p99: float
    server_nanos_a_row: float
    calls_a_second: float  # Of all clients.

    def cell(self) -> str:
        return f"**{self.median:,.0f}** / {self.p99:,.0f} / {self.server_nanos_a_row:,.0f}"


def _processor_nanos(pid: int) -> int:
    return time.clock_gettime_ns(~pid << 3 | 2)  # Linux's clock for all threads of a process.


def race(
    contestants: Mapping[Name, Contestant], case: Case, rows: int, rounds: int, calls: int = 0
) -> dict[Name, Result]:
    """Each client makes `calls` in a turn, or by default a number that suits the case."""
    if not calls:
        calls = max(4, min(200, 65536 // case.batch, rows // 5000))  # Fewer on few rows.
        calls = calls if case.clients == 1 else max(calls // 4, 1)
    turns: dict[Name, list[Turn]] = {name: [] for name in contestants}
    nanos = dict.fromkeys(contestants, 0)
    for _ in range(rounds):
        for name, (timer, pid, is_paused) in contestants.items():
            if is_paused:
                os.kill(pid, signal.SIGCONT)
            timer(case.op, case.draw(_random, rows, _WARM_UP_CALLS))
            ids = case.draw(_random, rows, calls)
            nanos[name] -= _processor_nanos(pid)
            turns[name].append(timer(case.op, ids))
            nanos[name] += _processor_nanos(pid)
            if is_paused:
                os.kill(pid, signal.SIGSTOP)

    def summarize(name: Name) -> Result:
        median, p99 = np.percentile([turn.calls for turn in turns[name]], [50, 99])
        seconds = statistics.median(turn.total for turn in turns[name]) / 1e6
        count = calls * case.clients
        return Result(median, p99, nanos[name] / (rounds * count * case.batch), count / seconds)

    return {name: summarize(name) for name in contestants}
