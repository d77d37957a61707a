"""A transaction of three ops, beside the same ops as a batch and as Redis's MULTI."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable

import numpy as np
import redis

import tensoryard
from benchmarks import servers
from benchmarks.report import Report
from tools.daemon import Daemon

CALLS_A_TURN = 100
ROW = np.ones((1, 64), np.float32)
TOKENS = np.arange(128)

Step = Callable[[int], object]


def ours(box: tensoryard.Container, start: Callable[[], tensoryard.Batch]) -> Step:
    table = box.table("rows", key_dtype="int64", value_dtype="float32", value_shape=ROW.shape[1])
    staged, count = box.staging_map("tuples", ["int64"]), box.variable("count", np.int64(0))

    def step(key: int) -> None:
        with start() as ops:
            ops.insert(table, np.array([key]), ROW)
            ops.put(staged, key, [TOKENS])
            ops.assign_add(count, 1)

    return step


def with_multi(client: redis.Redis) -> Step:
    def step(key: int) -> None:
        ops = client.pipeline(transaction=True)
        ops.set(str(key), ROW.tobytes())
        ops.rpush("tuples", TOKENS.tobytes())
        ops.incr("count")
        ops.execute()

    return step


def race(contestants: dict[str, Step], rounds: int) -> list[float]:
    """Median microseconds. Contestants take turns, so that drift in the machine hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for turn in range(rounds):
        for name, step in contestants.items():
            for key in range(turn * CALLS_A_TURN, (turn + 1) * CALLS_A_TURN):
                start = time.perf_counter()
                step(key)
                times[name].append((time.perf_counter() - start) * 1e6)
    return [statistics.median(samples) for samples in times.values()]


def run(report: Report, _: int, rounds: int) -> None:
    columns = "Durability", "Transaction", "Batch", "Redis MULTI", "Times the batch"
    add, ratios = report.table("Transactions", *columns), []
    for level in ("memory", "journal", "sync"):
        with contextlib.ExitStack() as stack:
            daemon = stack.enter_context(Daemon(f"--durability={level}"))
            yard = stack.enter_context(tensoryard.connect(daemon.address))
            box = yard.container("transacted")
            contestants = {
                "transaction": ours(box, box.transaction),
                "batch": ours(yard.container("batched"), yard.batch),
            }
            if level == "memory":
                port = stack.enter_context(servers.redis_server()).port
                contestants["multi"] = with_multi(redis.Redis("127.0.0.1", port))
            together, apart, *multi = race(contestants, 3 * rounds)
        ratios.append(together / apart)
        peer = f"{multi[0]:,.0f}" if multi else ""
        add(f"`{level}`", f"{together:,.0f}", f"{apart:,.0f}", peer, f"{ratios[-1]:.2f}")
    report.at_most(1.2, "A transaction of three ops, times the same batch", max(ratios))
