"""Times contestants in turns."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import numpy as np

from benchmarks import stores

BATCH_SIZES = (1, 64, 1024, 16384)
TARGET_BATCH = 1024

# Times `calls` calls of (op, keys a call), in microseconds.
Timer = Callable[[str, int, int], list[float]]


def time_python(
    find: Callable[[stores.Keys], stores.Rows],
    insert: Callable[[stores.Keys, stores.Rows], None] | None,
    random: np.random.Generator,
    rows: int,
    op: str,
    batch: int,
    calls: int,
) -> list[float]:
    times = []
    for _ in range(calls):
        keys = random.integers(0, rows, batch)
        expected = stores.rows_for(keys)
        start = time.perf_counter()
        if op == "find":
            found = find(keys)
        elif insert is not None:
            insert(keys, expected)
        times.append((time.perf_counter() - start) * 1e6)
        if op == "find" and not np.array_equal(found, expected):
            raise RuntimeError(f"{find} gave wrong rows")
    return times


def race(timers: dict[str, Timer], op: str, batch: int, rounds: int) -> dict[str, float]:
    """Median microseconds. Contestants take turns, so that drift in the machine hits all alike."""
    calls = max(4, min(200, 65536 // batch))
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            times[name] += timer(op, batch, calls + 2)[2:]  # The first two warm up.
    return {name: statistics.median(samples) for name, samples in times.items()}
