"""Races tensoryard against Redis and a TensorFlow parameter server. See docs/benchmarks.md."""

from __future__ import annotations

import argparse
import contextlib
import functools
import statistics
import sys

import numpy as np

from benchmarks import (
    cluster,
    datasets,
    durability,
    parameter_server,
    quantiles,
    staging,
    stores,
    training,
)
from benchmarks.driver import CppDriver
from benchmarks.report import Target, print_header, print_row, print_targets
from benchmarks.turns import BATCH_SIZES, TARGET_BATCH, Timer, race, time_python
from tools.daemon import Daemon


def run_races(rows: int, rounds: int, redis_port: int) -> dict[str, float]:
    """Gives each client's lead over its better peer, for lookups of TARGET_BATCH keys."""
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon("--durability=memory"))
        tensorflow = stores.TensorFlowStore(stack.enter_context(stores.tensorflow_server()))
        stack.callback(tensorflow.close)
        driver = stack.enter_context(contextlib.closing(CppDriver(daemon.address, redis_port)))
        python_stores: dict[str, stores.Store] = {
            "tensoryard": stores.tensoryard_store(daemon.address),
            "Redis": stores.RedisStore(redis_port),
            f"TensorFlow {tensorflow.version}": tensorflow,
        }
        for keys in np.array_split(np.arange(rows), max(1, rows // 16384)):
            for store in python_stores.values():
                store.insert(keys, stores.rows_for(keys))

        random = np.random.default_rng(1)
        clients: dict[str, dict[str, Timer]] = {
            "C++": {
                name: functools.partial(driver.time, name.lower(), "random", rows)
                for name in ("tensoryard", "Redis")
            },
            "Python": {
                name: functools.partial(time_python, store.find, store.insert, random, rows)
                for name, store in python_stores.items()
            },
        }
        leads = {}
        # Inserts go first, so that the lookups check what they wrote.
        for op in ("insert", "find"):
            title = f"Median microseconds to {op} in {rows:,} rows of {stores.WIDTH} float32:"
            print_header(
                title, "Client", "Keys a call", *python_stores, "Lead over the better peer"
            )
            for client, timers in clients.items():
                for batch in BATCH_SIZES:
                    is_target = (op, batch) == ("find", TARGET_BATCH)
                    # The machine's pace shifts over seconds, so the targets get a longer look.
                    medians = race(timers, op, batch, rounds * (6 if is_target else 1))
                    ours, *peers = medians.values()
                    cells = [f"{medians[n]:,.0f}" if n in medians else "" for n in python_stores]
                    print_row(client, f"{batch:,}", *cells, f"{min(peers) / ours:.1f}x")
                    if is_target:
                        leads[client] = min(peers) / ours
        return leads


def grow(rows: int, daemons: int, redis_port: int) -> tuple[float, float, float, float]:
    """Fills new daemons in turn, and keeps them all until the end.

    Gives the seconds and resident bytes that one takes, and the median and slowest insert.
    """
    times, grown = [], 0
    with contextlib.ExitStack() as stack:
        for _ in range(daemons):
            daemon = stack.enter_context(Daemon("--durability=memory"))
            idle = daemon.resident_bytes()
            with contextlib.closing(CppDriver(daemon.address, redis_port)) as driver:
                times += driver.time("tensoryard", "fresh", 0, "insert", 1000, rows // 1000)
                grown += daemon.resident_bytes() - idle
                driver.time("tensoryard", "random", rows // 1000 * 1000, "find", 1000, 20)
    return sum(times) / 1e6 / daemons, grown / daemons, statistics.median(times), max(times)


def run_growth(rows: int, redis_port: int) -> tuple[float, float, float]:
    """Gives the bytes a row, and how much more time and memory ten times the rows take."""
    columns = ("Rows", "Seconds", "Resident bytes a row", "Median insert (µs)", "Slowest (µs)")
    print_header("Filling an empty table from C++, 1,000 keys a call (median of 3 runs):", *columns)
    # Ten small daemons take as much from the system as the large one. A single one would get only
    # pages that were just freed, which a virtual machine hands out several times faster.
    runs = [[grow(rows, 10, redis_port), grow(10 * rows, 1, redis_port)] for _ in range(3)]
    small, large = np.median(runs, axis=0)
    for count, (seconds, grown, median, slowest) in ((rows, small), (10 * rows, large)):
        print_row(
            f"{count:,}",
            f"{seconds:.2f}",
            f"{grown / count:.0f}",
            f"{median:,.0f}",
            f"{slowest:,.0f}",
        )
    return small[1] / rows, large[0] / small[0], large[1] / small[1]


def run_in_memory(rows: int, rounds: int) -> list[Target]:
    with stores.redis_server() as redis_port:
        leads = run_races(rows, rounds, redis_port)
        row_bytes, time_factor, memory_factor = run_growth(rows, redis_port)
    return [
        Target("C++ lookup of 1,024 keys, times Redis", leads["C++"], least=5),
        Target("Python lookup of 1,024 keys, times the better peer", leads["Python"], least=3),
        Target("Resident bytes a row", row_bytes, most=300),
        Target("Time for ten times the rows", time_factor, most=12),
        Target("Memory for ten times the rows", memory_factor, most=12),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--rows", type=int, default=1_000_000, help="the targets are for the default"
    )
    parser.add_argument("--rounds", type=int, default=10, help="turns that each contestant takes")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parts = (
        "memory",
        "durability",
        "staging",
        "quantiles",
        "datasets",
        "tensorflow",
        "training",
        "cluster",
    )
    parser.add_argument("--only", choices=parts, nargs="+", default=parts, help="run just these")
    options = parser.parse_args()

    targets = []
    if "memory" in options.only:
        targets += run_in_memory(options.rows, options.rounds)
    if "durability" in options.only:
        targets += durability.run(options.rows, min(options.rounds, 3))  # Its turns are long.
    if "staging" in options.only:
        targets += staging.run(options.rounds)
    if "quantiles" in options.only:
        quantiles.run(10 * options.rows, min(options.rounds, 5))
    if "datasets" in options.only:
        targets += datasets.run(min(options.rounds, 5))
    if "tensorflow" in options.only:
        targets += parameter_server.run(options.rows, options.rounds)
    if "training" in options.only:
        targets += training.run(options.rows, options.rounds)
    if "cluster" in options.only:
        cluster.run(options.rows, options.rounds)
    all_met = not targets or print_targets(targets)
    return int(options.check and not all_met)


if __name__ == "__main__":
    sys.exit(main())
