"""tensoryard against itself: TLS beside plain TCP, and shared memory among many processes."""

from __future__ import annotations

import contextlib
import functools
import subprocess
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import stores
from benchmarks.arena import ROUTES, SAME_HOST, TCP, daemon_for
from benchmarks.drivers import CppDriver, PythonDriver, PythonProcess, Turn
from benchmarks.report import Report
from benchmarks.tables import BATCH, CLIENTS, CROWD
from benchmarks.turns import Contestant, race
from benchmarks.workload import Case, Ids, Layout


def race_tls(report: Report, layout: Layout, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cert, key = folder / "cert", folder / "key"
        names = "-subj", "/CN=bench", "-addext", "subjectAltName=IP:127.0.0.1"
        command = ["openssl", "req", "-x509", "-nodes", *names, "-keyout", key, "-out", cert]
        subprocess.run(list(map(str, command)), check=True, capture_output=True)
        contestants: dict[str, dict[str, Contestant]] = {client: {} for client in CLIENTS}
        for name, ca_cert in ((TCP, None), ("TLS", cert)):
            flags = [f"--tls-cert={cert}", f"--tls-key={key}"] if ca_cert else []
            daemon = stack.enter_context(daemon_for(TCP, *flags))
            launcher = ["env", f"TENSORYARD_CA_CERT={cert}"] if ca_cert else []
            cpp = stack.enter_context(CppDriver("tensoryard", daemon.address, layout, launcher))
            cpp.fill()
            connect = functools.partial(stores.open_table, daemon.address, layout, ca_cert=ca_cert)
            for client, timer in (
                ("C++", cpp.time),
                ("Python", PythonDriver(connect, layout).time),
            ):
                contestants[client][name] = Contestant(timer, daemon.process.pid)
        add = report.table("TLS", "Client", TCP, "TLS", "Times the time without")
        for client, both in contestants.items():
            plain, tls = race(both, Case("find", BATCH), layout.rows, 3 * rounds).values()
            add(client, plain.cell(), tls.cell(), f"{tls.median / plain.median:.1f}x")
            name = f"{client} lookup of 1,024 keys with TLS, times the time without"
            report.at_most(2, name, tls.median / plain.median)


def time_together(
    pool: ThreadPoolExecutor, drivers: Sequence[CppDriver], op: str, ids: Ids
) -> Turn:
    start = time.perf_counter()
    turns = list(pool.map(lambda driver, own: driver.time(op, own[None]), drivers, ids))
    return Turn(np.concatenate([turn.calls for turn in turns]), 1e6 * (time.perf_counter() - start))


def race_processes(report: Report, layout: Layout, rounds: int) -> None:
    add = report.table("Many processes", "Client", "Keys a call", *ROUTES, "Times TCP")
    count = CROWD if rounds > 1 else 2
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(count))
        daemons = {route: stack.enter_context(daemon_for(route)) for route in ROUTES}
        for daemon in daemons.values():
            stores.fill(stores.open_table(daemon.address, layout), layout)
        for client, start in zip(CLIENTS, (CppDriver, PythonProcess), strict=True):
            with contextlib.ExitStack() as processes:
                contestants = {}
                for route, daemon in daemons.items():
                    drivers = [
                        processes.enter_context(start("tensoryard", daemon.address, layout))
                        for _ in range(count)
                    ]
                    timer = functools.partial(time_together, pool, drivers)
                    contestants[route] = Contestant(timer, daemon.process.pid)
                for batch in (1, BATCH):
                    calls = min(layout.rows // 1000, 1000 if batch == 1 else 50)
                    case = Case("find", batch, count)
                    results = race(contestants, case, layout.rows, min(rounds, 5), calls)
                    shared, tcp = (results[route].calls_a_second for route in (SAME_HOST, TCP))
                    add(
                        client,
                        f"{batch:,}",
                        f"{shared:,.0f}",
                        f"{tcp:,.0f}",
                        f"{shared / tcp:.1f}x",
                    )
                    name = f"Lookups of {batch:,} from {CROWD} {client} processes, times TCP's rate"
                    report.at_least(1, name, shared / tcp)


def run(report: Report, rows: int, rounds: int) -> None:
    race_tls(report, Layout(rows), rounds)
    race_processes(report, Layout(rows), rounds)
