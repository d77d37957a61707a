"""Importing a Parquet file and reading it as a dataset, beside pyarrow."""

from __future__ import annotations

import contextlib
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tensoryard
from benchmarks.report import Report
from tensoryard import data
from tools.daemon import BIN, Daemon

WIDTH = 64
BATCH = 1024
LAYOUTS = ("A list column", "64 columns")
# The small file loads pyarrow's modules and starts its threads, which is not timed.
FIRST_READ = """
import sys, time, pyarrow as pa, pyarrow.parquet as pq
pq.write_table(pa.table({"x": [1]}), sys.argv[1] + ".small")
pq.read_table(sys.argv[1] + ".small")
start = time.perf_counter()
table = pq.read_table(sys.argv[1])
print(time.perf_counter() - start)
"""


def write_file(path: Path, layout: str, rows: int, copies: int) -> None:
    """Writes `copies` times `rows` rows with pyarrow's defaults."""
    matrix = np.random.default_rng(1).standard_normal((rows, WIDTH), np.float32)
    columns = {f"e{i}": matrix[:, i] for i in range(WIDTH)}
    if layout == LAYOUTS[0]:
        columns = {"e": pa.ListArray.from_arrays(np.arange(rows + 1) * WIDTH, matrix.ravel())}
    tables = [pa.table({"id": np.arange(rows) + copy * rows, **columns}) for copy in range(copies)]
    with pq.ParquetWriter(path, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)


def import_file(daemon: Daemon, path: Path, rows: int) -> int:
    """Returns the command's peak resident bytes."""
    command = [str(BIN / "tensoryard"), "--address", daemon.address, "import", "bench/t", str(path)]
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        while process.poll() is None:
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = int(found[1]) << 10 if found else peak
            time.sleep(0.005)
        if f" {rows} rows" not in process.communicate()[0]:
            raise RuntimeError("the import has failed")
    return peak


def read_dataset(box: tensoryard.Container, path: Path, rows: int) -> None:
    dataset = box.dataset("", data.from_parquet(path).batch(BATCH))
    if sum(int(batch["id"].sum()) for batch in dataset) != rows * (rows - 1) // 2:
        raise RuntimeError("the dataset gave wrong rows")


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def race(path: Path, rows: int, rounds: int) -> list[float]:
    """The median seconds of each contestant, in the order of `take_turn`."""
    turns = []
    for _ in range(rounds):
        with contextlib.ExitStack() as stack:
            plain, journaled = (
                stack.enter_context(Daemon(f"--dataset-root={path.parent}", *flags))
                for flags in (["--durability=memory"], [])
            )
            box = stack.enter_context(tensoryard.connect(plain.address)).container("bench")
            turns.append(take_turn(path, rows, plain, journaled, box))
    return list(map(statistics.median, zip(*turns, strict=True)))


def take_turn(
    path: Path, rows: int, plain: Daemon, journaled: Daemon, box: tensoryard.Container
) -> list[float]:
    first_read = float(subprocess.check_output([sys.executable, "-c", FIRST_READ, path]))
    return [first_read] + [
        seconds_of(work)
        for work in (
            lambda: pq.read_table(path),
            lambda: import_file(plain, path, rows),
            lambda: sum(len(batch) for batch in pq.ParquetFile(path).iter_batches(BATCH)),
            lambda: read_dataset(box, path, rows),
            lambda: import_file(journaled, path, rows),  # Last, as a checkpoint follows it.
        )
    ]


def extra_memory(path: Path, rows: int) -> list[float]:
    """The peak MiB of the import's command, of its daemon beyond the table, and of a dataset's."""
    flags = f"--dataset-root={path.parent}", "--durability=memory"
    with Daemon(*flags) as daemon, tensoryard.connect(daemon.address) as yard:
        read_dataset(yard.container("bench"), path, rows)
        reading = daemon.peak_resident_bytes()
    with Daemon(*flags) as daemon:
        command = import_file(daemon, path, rows)
        beyond = daemon.peak_resident_bytes() - daemon.resident_bytes()
    return [size / 2**20 for size in (command, beyond, reading)]


def run(report: Report, rows: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.parquet")
        add = report.table(
            "Parquet",
            "Layout",
            "`read_table`",
            "The same, called again",
            "`import`",
            "`import` with a journal",
            "`iter_batches`",
            "A dataset",
        )
        for layout in LAYOUTS:
            write_file(path, layout, rows, 1)
            whole, again, imported, batches, dataset, journaled = race(path, rows, min(rounds, 5))
            add(
                layout,
                *(
                    f"{seconds:.2f}"
                    for seconds in (whole, again, imported, journaled, batches, dataset)
                ),
            )
            report.at_most(
                2,
                f"Parquet import of {layout.lower()}, times `read_table`'s time",
                imported / whole,
            )
            report.at_most(2, "The same, times a repeated `read_table`'s", imported / again)
            report.at_least(
                0.5,
                f"Parquet dataset of {layout.lower()}, times `iter_batches`' rate",
                batches / dataset,
            )
        add = report.table(
            "Parquet memory",
            "Rows",
            "`import`",
            "Its daemon, beyond the table",
            "A dataset's daemon",
        )
        totals = []
        for copies in (1, 10):
            write_file(path, LAYOUTS[0], rows, copies)
            sizes = extra_memory(path, rows * copies)
            add(f"{rows * copies:,}", *(f"{size:.0f}" for size in sizes))
            totals.append(sum(sizes))
        report.at_most(
            1.2, "Memory beyond the table at ten times the Parquet file", totals[1] / totals[0]
        )
