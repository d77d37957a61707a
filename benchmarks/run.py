"""Races tensoryard against its peers, and writes the figures into the docs."""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from benchmarks import (
    chart,
    cluster,
    datasets,
    durability,
    files,
    growth,
    interference,
    nearest,
    parameter_server,
    pytorch,
    quantiles,
    rl,
    servers,
    staging,
    tables,
    tiered,
    training,
    transactions,
    transports,
)
from benchmarks.arena import ROUTES
from benchmarks.report import Report
from tools.daemon import ROOT

ROWS, ROUNDS = 1_000_000, 10
OTHER_PARTS: dict[str, Callable[[Report, int, int], None]] = {
    "transports": transports.run,
    "growth": growth.run,
    "tiered": tiered.run,
    "nearest": nearest.run,
    "interference": interference.run,
    "durability": durability.run,
    "staging": staging.run,
    "transactions": transactions.run,
    "rl": rl.run,
    "quantiles": quantiles.run,
    "datasets": datasets.run,
    "files": files.run,
    "tensorflow": parameter_server.run,
    "training": training.run,
    "pytorch": pytorch.run,
    "cluster": cluster.run,
}
PARTS = ["tables", *OTHER_PARTS]


def describe_machine(report: Report) -> None:
    import tensorflow as tf

    model = re.search(r"Model name: *(.*)", subprocess.check_output("lscpu", text=True))
    versions = {
        name: subprocess.check_output([program, "--version"], text=True).split("v=")[1].split()[0]
        for name, program in servers.redis_programs().items()
    }
    versions["TensorFlow"] = tf.__version__
    versions |= {name: importlib.metadata.version(name) for name in ("grpcio", "datasketches")}
    versions["redis-py"] = importlib.metadata.version("redis")
    versions["Faiss"] = importlib.metadata.version("faiss-cpu")
    versions["NumPy"] = importlib.metadata.version("numpy")
    add = report.table("Machine", "Processor", "Cores", *versions)
    add(model[1] if model else "", os.cpu_count(), *versions.values())


def write_headline(report: Report, outcomes: tables.Outcomes) -> None:
    ways = [(route, client) for route in ROUTES for client in tables.CLIENTS]
    add = report.table("Headline", "Lead over the best peer", *(", ".join(way) for way in ways))
    for name, case in chart.CASES.items():
        each = [outcomes[route, client, case] for route, client in ways]
        add(name, *(f"{outcome.lead:.1f}x {outcome.best_peer}" for outcome in each))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS, help="a multiple of 1000")
    parser.add_argument(
        "--rounds", type=int, default=ROUNDS, help="turns that each takes; with 1, no peer is tuned"
    )
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS, help="run just these")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument(
        "--write-to",
        type=Path,
        metavar="FOLDER",
        help="that has README.md and docs/; without it, only a run with all defaults writes",
    )
    options = parser.parse_args()
    if options.rows < 1000 or options.rows % 1000:
        parser.error("--rows must be a multiple of 1000")
    is_standard = (options.rows, options.rounds, options.only) == (ROWS, ROUNDS, PARTS)
    folder = options.write_to or (ROOT if is_standard else None)

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the peers are stopped too.
    report = Report()
    describe_machine(report)
    outcomes = tables.run(report, options.rows, options.rounds) if "tables" in options.only else {}
    for name, run in OTHER_PARTS.items():
        if name in options.only:
            run(report, options.rows, options.rounds)
    if outcomes:
        write_headline(report, outcomes)
    all_met = report.finish()
    if folder is not None:
        report.write_into(folder / "README.md")
        report.write_into(folder / "docs/benchmarks.md")
        if outcomes:
            chart.draw(outcomes, folder / "docs/speed.png")
    return int(options.check and not all_met)


if __name__ == "__main__":
    sys.exit(main())
