"""Fills, trains, kills and reads back a table that is several times the daemon's memory limit."""

from __future__ import annotations

import argparse
import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import numpy as np

import tensoryard
from benchmarks.report import Report
from benchmarks.tiered import drop_cached_pages
from benchmarks.workload import Case
from tensoryard._base._tensors import Array
from tools.daemon import ROOT, Daemon

ROWS, WIDTH = 100_000_000, 16
MEMORY_LIMIT, MEMORY_BYTES = 2 << 30, 1 << 30
PAGE = 65536
STEPS, IDS_A_STEP = 1000, 8192


def first_rows(keys: Array) -> Array:
    """Whole numbers, so that steps are exact, which differ by key and hardly compress."""
    hashes = (keys[:, None] * WIDTH + np.arange(WIDTH)).astype(np.uint32) * np.uint32(2654435761)
    return np.asarray(hashes >> 10, np.float32)


def tier_bytes(daemon: Daemon) -> int:
    total = 0
    for file in (daemon.data_dir / "tier").glob("*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


@contextlib.contextmanager
def stage(add: Callable[..., None], work: str, daemon: Daemon) -> Iterator[None]:
    sizes, done, start = [0], threading.Event(), time.monotonic()

    def watch() -> None:
        while not done.wait(1):
            sizes.append(tier_bytes(daemon))

    threading.Thread(target=watch, daemon=True).start()
    yield
    done.set()
    sizes.append(tier_bytes(daemon))
    figures = sizes[-1], max(sizes), daemon.peak_resident_bytes()
    add(work, f"{time.monotonic() - start:,.1f}", *(f"{each / 2**30:.2f}" for each in figures))


def run(report: Report, rows: int) -> None:
    columns = "Work", "Seconds", "On disk after (GiB)", "At most (GiB)", "Peak resident (GiB)"
    add = report.table("A huge table", *columns)
    with Daemon(f"--memory-limit={MEMORY_LIMIT}") as daemon:
        table = (
            tensoryard.connect(daemon.address, timeout=600)
            .container("bench")
            .table(
                "t",
                key_dtype="int64",
                value_dtype="float32",
                value_shape=WIDTH,
                optimizer=tensoryard.SGD(1),
                memory_bytes=MEMORY_BYTES,
            )
        )
        with stage(add, f"Fill {rows:,} rows", daemon):
            for first in range(0, rows, PAGE):
                keys = np.arange(first, min(first + PAGE, rows))
                table.insert(keys, first_rows(keys))
        ids = Case("find", IDS_A_STEP, is_zipf=True).draw(np.random.default_rng(1), rows, STEPS)[0]
        drop_cached_pages(daemon.data_dir)
        with stage(add, f"Train {STEPS:,} steps of {IDS_A_STEP:,} Zipf ids", daemon):
            for step, keys in enumerate(ids):
                table.find(keys)
                table.prefetch(ids[(step + 1) % STEPS])
                table.apply_gradients(keys, np.full((len(keys), WIDTH), -1, np.float32))
        daemon.stop()
        drop_cached_pages(daemon.data_dir)
        with stage(add, "Restart after a kill", daemon):
            daemon.start()
            size = len(table)
        steps, seen = np.bincount(ids.ravel(), minlength=rows), np.zeros(rows, np.uint8)
        with stage(add, "Export and check every row", daemon):
            for keys, values in table.export_pages():
                seen[keys] += 1
                if not np.array_equal(values, first_rows(keys) + steps[keys, None]):
                    raise RuntimeError("a row has come back wrong")
        if size != rows or not (seen == 1).all():
            raise RuntimeError("a row is missing or has come twice")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=ROWS, help="only the default writes the docs")
    options, figures = parser.parse_args(), Report()
    run(figures, options.rows)
    if options.rows == ROWS:
        figures.write_into(ROOT / "docs/benchmarks.md")
