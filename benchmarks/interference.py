"""Lookups beside a writer, an export of the same table, a checkpoint, and a snapshot."""

from __future__ import annotations

import contextlib
import re
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import tensoryard
from benchmarks import stores
from benchmarks.drivers import CppDriver, Micros
from benchmarks.report import Report
from benchmarks.workload import Case, Layout
from tools.daemon import BIN, Daemon

BATCH = 1024
CALLS_A_TURN = 2000
# The other clients stand for other machines, so they get only what the cores have to spare.
ELSEWHERE = "chrt", "--idle", "0"

Load = Callable[[], None]


@contextlib.contextmanager
def repeating(loads: list[Load]) -> Iterator[None]:
    stop = threading.Event()

    def repeat(load: Load) -> None:
        while not stop.is_set():
            load()

    with ThreadPoolExecutor() as pool:
        running = [pool.submit(repeat, load) for load in loads]
        try:
            yield
        finally:
            stop.set()
    for each in running:
        each.result()


def work_done(page: str) -> np.ndarray[Any, Any]:
    """The inserts and the pages of exports that the daemon has served."""
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        page + "/metrics"
    ) as got:
        text = got.read().decode()
    patterns = (
        rf'tensoryard_ops_total{{.*"{op}".*}} (\S+)' for op in ("LookupTableInsertV2", "TableScan")
    )
    return np.array([sum(map(float, re.findall(pattern, text))) for pattern in patterns])


def run(report: Report, rows: int, rounds: int) -> None:
    layout, random = Layout(rows), np.random.default_rng(1)
    with (
        Daemon("--http=127.0.0.1:0") as daemon,
        tensoryard.connect(daemon.address) as yard,
        CppDriver("tensoryard", daemon.address, layout) as reader,
        CppDriver("tensoryard", daemon.address, layout, ELSEWHERE) as writer,
    ):
        bench, page = yard.container("bench"), daemon.announced("status page")
        reader.fill()
        # A checkpoint passes over a table at `memory` durability, so it gets one more to write.
        stored = yard.container("stored").table(
            "rows", key_dtype="int64", value_dtype="float32", value_shape=[layout.width]
        )
        stores.fill(stored, layout)
        written = Case("insert", BATCH).draw(random, rows, 200)

        def write() -> None:
            writer.time("insert", written)

        def export() -> None:
            command = BIN / "tensoryard", "--address", daemon.address, "digest", "bench/rows"
            subprocess.run([*ELSEWHERE, *command], check=True, stdout=subprocess.DEVNULL)

        def checkpoint() -> None:
            stored.insert([0], layout.rows_for(np.array([0])))  # Or it is skipped.
            yard.checkpoint(timeout=600)

        def snapshot() -> None:
            bench.snapshot("bench", replace=True)

        cases: dict[tuple[str, str], list[Load]] = {
            ("memory", "Nothing"): [],
            ("memory", "A writer"): [write],
            ("memory", "An export"): [export],
            ("memory", "A checkpoint"): [checkpoint],
            ("memory", "All three"): [write, export, checkpoint],
            ("memory", "A snapshot"): [snapshot],
            ("journal", "All three"): [write, export, checkpoint],
        }
        times: dict[tuple[str, str], list[Micros]] = {case: [] for case in cases}
        rates: dict[tuple[str, str], list[Any]] = {case: [] for case in cases}
        for _ in range(min(rounds, 5)):
            for case, loads in cases.items():
                bench.set_durability(case[0], timeout=600)
                ids = Case("find", BATCH).draw(random, rows, min(CALLS_A_TURN, rows // 100))
                with repeating(loads):
                    before, start = work_done(page), time.perf_counter()
                    turn = reader.time("find", ids)
                    rates[case].append((work_done(page) - before) / (time.perf_counter() - start))
                times[case].append(turn.calls)
    columns = "Beside", "Durability", "Inserts a second", "Pages a second", "Median", "p99"
    add = report.table("Interference", *columns, "p99 over idle")
    idle = np.percentile(times["memory", "Nothing"], 99)
    for (level, name), samples in times.items():
        median, p99 = np.percentile(samples, [50, 99])
        figures = *np.mean(rates[level, name], axis=0), median, p99
        add(name, f"`{level}`", *(f"{each:,.0f}" for each in figures), f"{p99 / idle:.1f}x")
        if level == "memory" and cases[level, name]:
            report.at_most(3, f"Lookup p99 beside {name.lower()}, times idle", p99 / idle)
