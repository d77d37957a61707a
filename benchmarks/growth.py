"""What ten times the rows cost, in filling a table and in reading it."""

from __future__ import annotations

import contextlib

import numpy as np

from benchmarks.drivers import CppDriver, Micros
from benchmarks.report import Report
from benchmarks.turns import Contestant, race
from benchmarks.workload import Case, Layout
from tools.daemon import Daemon


def fill_new_daemon(stack: contextlib.ExitStack, rows: int) -> tuple[Contestant, Micros, int]:
    """Also gives each insert's time, and the resident bytes that the rows have added."""
    daemon = stack.enter_context(Daemon("--durability=memory"))
    idle = daemon.resident_bytes()
    driver = stack.enter_context(CppDriver("tensoryard", daemon.address, Layout(rows)))
    times = driver.fill().calls
    grown = daemon.resident_bytes() - idle
    driver.check()
    return Contestant(driver.time, daemon.process.pid), times, grown


def grow(rows: int, daemons: int) -> tuple[float, ...]:
    """Gives the seconds and resident bytes that one takes, and the median and slowest insert."""
    with contextlib.ExitStack() as stack:
        _, times, grown = zip(*(fill_new_daemon(stack, rows) for _ in range(daemons)), strict=True)
    return np.sum(times) / 1e6 / daemons, np.mean(grown), np.median(times), np.max(times)


def race_lookups(report: Report, rows: int, rounds: int) -> None:
    case = Case("find", 1024)
    with contextlib.ExitStack() as stack:
        tables = {count: fill_new_daemon(stack, count)[0] for count in (rows, 10 * rows)}
        turns = [
            [race({count: table}, case, count, 2)[count] for count, table in tables.items()]
            for _ in range(3 * rounds)
        ]
    add = report.table("Large tables", "Rows", "Median (µs)", "p99 (µs)", "Server CPU a row (ns)")
    small, large = medians = np.median(turns, axis=0)
    for count, figures in zip(tables, medians, strict=True):
        add(f"{count:,}", *(f"{figure:,.0f}" for figure in figures[:3]))
    report.at_most(1.5, "Lookup time in ten times the rows", large[0] / small[0])


def run(report: Report, rows: int, rounds: int) -> None:
    race_lookups(report, rows, rounds)
    # Ten small daemons take as much from the system as the large one. A single one would get only
    # pages that were just freed, which a virtual machine hands out several times faster.
    runs = [[grow(rows, 10), grow(10 * rows, 1)] for _ in range(min(rounds, 3))]
    small, large = np.median(runs, axis=0)
    columns = "Rows", "Seconds", "Resident bytes a row", "Median insert (µs)", "Slowest (µs)"
    add = report.table("Growth", *columns)
    for count, (seconds, grown, *inserts) in ((rows, small), (10 * rows, large)):
        add(f"{count:,}", f"{seconds:.2f}", f"{grown / count:.0f}", *(f"{t:,.0f}" for t in inserts))
    report.at_most(300, "Resident bytes a row", small[1] / rows)
    report.at_most(12, "Time to fill ten times the rows", large[0] / small[0])
    report.at_most(12, "Memory for ten times the rows", large[1] / small[1])
