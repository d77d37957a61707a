"""What durability costs, beside Redis with its append-only file."""

from __future__ import annotations

import concurrent.futures
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import redis

import tensoryard
from benchmarks import servers
from benchmarks.drivers import CppDriver, Micros
from benchmarks.report import Report
from benchmarks.turns import Contestant, race
from benchmarks.workload import Case, Layout
from tools.daemon import Daemon

BATCH = 1024
CROWD = 16
PEERS = {"journal": "everysec", "sync": "always"}

_random = np.random.default_rng(1)


def time_calls(driver: CppDriver, case: Case, rows: int, calls: int) -> Micros:
    return driver.time(case.op, case.draw(_random, rows, calls)).calls


def await_redis(port: int) -> None:
    """Until it has loaded its data and has no rewrite under way."""
    busy = ("loading", "aof_rewrite_in_progress", "aof_rewrite_scheduled", "rdb_bgsave_in_progress")
    with redis.Redis("127.0.0.1", port) as client:
        while any(client.info("persistence")[name] for name in busy):
            time.sleep(0.01)


def race_inserts(
    report: Report, add: Callable[..., None], level: str, rows: int, rounds: int
) -> None:
    with (
        Daemon(f"--durability={level}") as daemon,
        tensoryard.connect(daemon.address) as yard,
        servers.redis_server("--appendonly", "yes", "--appendfsync", PEERS[level]) as server,
        CppDriver("tensoryard", daemon.address, Layout(rows)) as ours,
        CppDriver("redis", server.unix_address, Layout(rows)) as peer,
    ):
        times: dict[CppDriver, list[Micros]] = {ours: [], peer: []}
        for driver in times:
            driver.fill()
        # Both start a turn with a short log. It overwrites the table twice, and so pays for a
        # checkpoint or a rewrite.
        for _ in range(rounds):
            for driver, samples in times.items():
                await_redis(server.port)
                redis.Redis("127.0.0.1", server.port).bgrewriteaof()
                await_redis(server.port)
                yard.checkpoint()
                os.sync()
                samples.append(time_calls(driver, Case("insert", BATCH), rows, 2 * rows // BATCH))
        for driver in times:
            driver.check()
    for name, driver in ((f"`{level}`", ours), (f"Redis, `{PEERS[level]}`", peer)):
        mean = np.mean(times[driver])
        figures = 1e6 * BATCH / mean, mean, *np.percentile(times[driver], [50, 99])
        add(name, *(f"{figure:,.0f}" for figure in figures))
    name, least = f"`{level}` over Redis with `{PEERS[level]}`", 3.5 if level == "journal" else 2.5
    typical = float(np.median(times[peer]) / np.median(times[ours]))
    report.at_least(least, f"{name}, median insert", typical)
    sustained = float(np.mean(times[peer]) / np.mean(times[ours]))
    report.at_least(least, f"{name}, sustained through checkpoints", sustained)


def race_crowd(report: Report, rows: int, rounds: int) -> None:
    columns = "Writers", "Writes a second", "Writes a sync", "Redis, `always`: writes a second"
    add = report.table("Shared syncs", *columns)
    with (
        Daemon("--durability=sync") as daemon,
        tensoryard.connect(daemon.address) as yard,
        servers.redis_server("--appendonly", "yes", "--appendfsync", "always") as server,
        CppDriver("tensoryard", daemon.address, Layout(rows)) as ours,
        CppDriver("redis", server.unix_address, Layout(rows)) as peer,
    ):
        for writers in (1, CROWD):
            syncs, case = yard.server_info().sync_count, Case("insert", 1, writers)
            contestants = {each: Contestant(each.time) for each in (ours, peer)}
            calls, turns = min(rows // 100, 300), 3 * rounds
            results = race(contestants, case, rows, turns, calls)
            rate, peer_rate = (result.calls_a_second for result in results.values())
            shared = writers * calls * turns / (yard.server_info().sync_count - syncs)
            add(writers, f"{rate:,.0f}", f"{shared:.1f}", f"{peer_rate:,.0f}")
            name = f"Single rows from {writers} at `sync`, times Redis with `always`"
            report.at_least(0.9, name, rate / peer_rate)
    report.at_least(2, f"Writes a sync among {CROWD} writers", shared)


def watch_checkpoints(report: Report, daemon: Daemon, rows: int, rounds: int) -> None:
    idle: list[Micros] = []
    busy: list[Micros] = []
    growths, seconds = [], []
    with (
        tensoryard.connect(daemon.address) as yard,
        CppDriver("tensoryard", daemon.address, Layout(rows)) as driver,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):

        def look_up() -> Micros:
            return time_calls(driver, Case("find", BATCH), rows, 100)

        for _ in range(rounds):
            time_calls(driver, Case("insert", 1), rows, 1)  # Or it would be skipped.
            os.sync()
            idle += [look_up() for _ in range(40)]
            Path(f"/proc/{daemon.process.pid}/clear_refs").write_text("5")  # Forgets the peak.
            before, start = daemon.resident_bytes(), time.perf_counter()
            checkpoint = pool.submit(yard.checkpoint, timeout=600)
            while not (busy and checkpoint.done()):
                busy.append(look_up())
            checkpoint.result()
            seconds.append(time.perf_counter() - start)
            growths.append(100 * (daemon.peak_resident_bytes() / before - 1))
    add = report.table("A large checkpoint", "Microseconds", "Median", "p99", "p99.9")
    during = f"During a checkpoint of {statistics.median(seconds):.1f} s"
    for name, samples in (("Idle", idle), (during, busy)):
        add(name, *(f"{figure:,.0f}" for figure in np.percentile(samples, [50, 99, 99.9])))
    report.at_most(20, "Resident memory that a checkpoint adds, in percent", max(growths))
    slowdown = float(np.percentile(busy, 99) / np.percentile(idle, 99))
    report.at_most(3, "Lookup p99 during a checkpoint of five times the rows, times idle", slowdown)


def time_recovery(daemon: Daemon, rows: int) -> float:
    daemon.stop()
    start = time.perf_counter()
    daemon.start()
    seconds = time.perf_counter() - start
    with CppDriver("tensoryard", daemon.address, Layout(rows)) as driver:
        driver.check()
    return seconds


def time_redis_load(folder: str, rows: int, *flags: str) -> float:
    start = time.perf_counter()
    with servers.redis_server(*flags, folder=folder) as server:
        await_redis(server.port)
        seconds = time.perf_counter() - start
        with CppDriver("redis", server.address, Layout(rows)) as driver:
            driver.check()
    return seconds


def run_large_table(report: Report, rows: int, rounds: int) -> None:
    # Redis loads fastest without compression, and its log is kept as a log for the comparison.
    dump = ("--rdbcompression", "no")
    log = ("--appendonly", "yes", "--auto-aof-rewrite-percentage", "0")
    with Daemon() as daemon, tempfile.TemporaryDirectory() as folder:
        with (
            servers.redis_server(*dump, *log, folder=folder) as server,
            redis.Redis("127.0.0.1", server.port, socket_timeout=600) as client,
        ):
            for store, address in (("tensoryard", daemon.address), ("redis", server.address)):
                with CppDriver(store, address, Layout(rows)) as driver:
                    driver.fill()
            client.save()

        def race_starts(*flags: str) -> tuple[float, float]:
            os.sync()
            turns = [
                (time_recovery(daemon, rows), time_redis_load(folder, rows, *flags))
                for _ in range(rounds)
            ]
            ours, peer = np.median(turns, axis=0)
            return ours, peer

        from_logs = race_starts(*log)
        watch_checkpoints(report, daemon, rows, rounds)
        from_checkpoints = race_starts(*dump)
    add = report.table("Recovery", "From", "tensoryard", "Redis")
    add("The journal, or the append-only file", *(f"{s:.1f}" for s in from_logs))
    add("A checkpoint, or an RDB file", *(f"{s:.1f}" for s in from_checkpoints))
    ratio = max(from_logs[0], from_checkpoints[0]) / min(from_logs[1], from_checkpoints[1])
    report.at_most(1, "The slower recovery, over Redis's faster one", ratio)


def run(report: Report, rows: int, rounds: int) -> None:
    rounds = min(rounds, 3)  # Its turns are long.
    add = report.table(
        "Durable writes", "", "Rows a second", "Mean (µs)", "Median (µs)", "p99 (µs)"
    )
    for level in PEERS:
        race_inserts(report, add, level, rows, rounds)
    race_crowd(report, rows, rounds)
    run_large_table(report, 5 * rows, rounds)
