"""Quantile ingest, beside a KLL sketch and NumPy."""

from __future__ import annotations

import functools
import itertools
import statistics
import time
from collections.abc import Callable

import datasketches
import numpy as np

import tensoryard
from benchmarks.rank_error import Array, rank_error
from benchmarks.report import Report
from tools.daemon import Daemon

EPSILON = 0.001
BATCH = 100_000
PROBABILITIES = np.linspace(0, 1, 257)

# Takes values and their weights, if any. Gives the quantiles, and the bytes that it had to keep.
Finder = Callable[[Array, Array | None], tuple[Array, int]]


def with_tensoryard(
    box: tensoryard.Container, values: Array, weights: Array | None
) -> tuple[Array, int]:
    stream = box.quantile_stream("values", 1, epsilon=EPSILON)
    for start in range(0, len(values), BATCH):
        rows = slice(start, start + BATCH)
        stream.add(values[rows], None if weights is None else weights[rows])
    result = stream.quantiles(PROBABILITIES)[:, 0], stream.describe().bytes
    stream.delete()
    return result


def with_kll(k: int, values: Array, _: Array | None) -> tuple[Array, int]:
    sketch = datasketches.kll_floats_sketch(k)
    for start in range(0, len(values), BATCH):
        sketch.update(values[start : start + BATCH])
    return np.array(sketch.get_quantiles(PROBABILITIES.tolist())), len(sketch.serialize())


def with_numpy(values: Array, weights: Array | None) -> tuple[Array, int]:
    found = np.quantile(values, PROBABILITIES, method="inverted_cdf", weights=weights)
    return found, values.nbytes + (0 if weights is None else weights.nbytes)


def run(report: Report, rows: int, rounds: int) -> None:
    count = 10 * rows
    random = np.random.default_rng(1)
    values, weights = random.lognormal(size=(2, count)).astype(np.float32)
    bound = datasketches.kll_floats_sketch.get_normalized_rank_error
    same_k = next(k for k in itertools.count(200, 100) if bound(k, False) <= EPSILON)
    with Daemon("--durability=memory") as daemon, tensoryard.connect(daemon.address) as yard:
        ours = functools.partial(with_tensoryard, yard.container("bench"))
        contestants: dict[str, tuple[Finder, Array | None]] = {
            "tensoryard": (ours, None),
            f"KLL, k = {same_k:,}": (functools.partial(with_kll, same_k), None),
            "KLL, k = 200": (functools.partial(with_kll, 200), None),
            "`numpy.quantile`": (with_numpy, None),
            "tensoryard, weighted": (ours, weights),
            "`numpy.quantile`, weighted": (with_numpy, weights),
        }
        seconds: dict[str, list[float]] = {name: [] for name in contestants}
        results = {}
        for _ in range(min(rounds, 5)):
            for name, (find, given) in contestants.items():
                start = time.perf_counter()
                results[name] = find(values, given)
                seconds[name].append(time.perf_counter() - start)

    add = report.table("Quantiles", "", "Million values a second", "Worst rank error", "KiB kept")
    for name, (_, given) in contestants.items():
        found, kept = results[name]
        error = rank_error(values, np.ones(count) if given is None else given, PROBABILITIES, found)
        rate = count / statistics.median(seconds[name]) / 1e6
        add(name, f"{rate:.1f}", f"{error:.5f}", f"{kept / 1024:,.0f}")
