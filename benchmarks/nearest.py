"""`top_k` beside Faiss's exact index in the client's own process."""

from __future__ import annotations

import time

import faiss
import numpy as np

import tensoryard
from benchmarks.report import Report
from benchmarks.tiered import in_turns, micros
from benchmarks.workload import WIDTH
from tensoryard._base._tensors import Array
from tools.daemon import Daemon

K = 10
MOST_TIMES_FAISS = {1: 1, 64: 1.5}  # By the number of queries.


def race(
    tables: list[tensoryard.Table], index: faiss.Index, queries: Array, metric: str, rounds: int
) -> list[float]:
    if (tables[0].top_k(queries, K, metric)[0] == index.search(queries, K)[1]).mean() < 0.99:
        raise RuntimeError("the contestants have found different rows")

    def theirs() -> list[float]:
        taken = micros(index.search, queries, K)
        time.sleep(0.25)  # Faiss's threads spin for a while, on the cores that the daemon needs.
        return [taken]

    float32, uint8 = tables
    turns = {
        "float32": lambda: [micros(float32.top_k, queries, K, metric)],
        "uint8": lambda: [micros(uint8.top_k, queries, K, metric)],
        "Faiss": theirs,
    }
    return in_turns(turns, rounds)


def run(report: Report, rows: int, rounds: int) -> None:
    random = np.random.default_rng(1)
    values = random.standard_normal((rows, WIDTH), np.float32)
    add = report.table(
        "Nearest neighbours", "Metric", "Queries", "`float32`", "8-bit", "Faiss", "Ratio"
    )
    with Daemon("--durability=memory") as daemon, tensoryard.connect(daemon.address) as yard:
        tables = [
            yard.container().table(
                str(name),
                key_dtype="int64",
                value_dtype="float32",
                value_shape=WIDTH,
                quantization=name,
            )
            for name in (None, "uint8")
        ]
        for table in tables:
            table.replace(np.arange(rows), values)
        for metric, index in (("dot", faiss.IndexFlatIP(WIDTH)), ("l2", faiss.IndexFlatL2(WIDTH))):
            index.add(values)
            for count, most in MOST_TIMES_FAISS.items():
                queries = random.standard_normal((count, WIDTH), np.float32)
                times = race(tables, index, queries, metric, rounds)
                ratio = times[0] / times[-1]
                add(f"`{metric}`", count, *(f"{each / 1e3:.1f}" for each in times), f"{ratio:.2f}x")
                report.at_most(most, f"`top_k` by `{metric}` for {count}, times Faiss", ratio)
