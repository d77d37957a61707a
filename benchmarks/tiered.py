"""Tables with `memory_bytes`, beside tables in memory and RocksDB by itself."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

import tensoryard
from benchmarks.report import Report
from benchmarks.workload import WIDTH, Case
from tensoryard._base._tensors import Array
from tools.daemon import ROOT, Daemon

BATCH = 1024
ROW_BYTES = 8 + 2 * 4 * WIDTH + 24  # A key, its row, its Adagrad slots and its share of the index.
_random = np.random.default_rng(1)


def drop_cached_pages(folder: Path) -> None:
    """Makes the next reads of the folder's table files go to the disk."""
    for file in folder.glob("**/*.sst"):
        with contextlib.suppress(FileNotFoundError), file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def filled_table(
    yard: tensoryard.Client, rows: int, memory_bytes: int, width: int = WIDTH
) -> tensoryard.Table:
    table = yard.container("bench").table(
        "t",
        key_dtype="int64",
        value_dtype="float32",
        value_shape=width,
        initializer=tensoryard.Uniform(seed=1),
        optimizer=tensoryard.Adagrad(0.1),
        memory_bytes=memory_bytes,
    )
    values = _random.random((16384, width), np.float32)
    for first in range(0, rows, len(values)):
        keys = np.arange(first, min(first + len(values), rows))
        table.insert(keys, values[: len(keys)])
    yard.checkpoint()
    return table


def wait_for_compactions(daemon: Daemon) -> None:
    def processor_seconds() -> float:
        return time.clock_gettime(~daemon.process.pid << 3 | 2)

    before = -1.0
    while processor_seconds() - before > 0.05:
        before = processor_seconds()
        time.sleep(0.5)


def micros(call: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    call(*arguments)
    return 1e6 * (time.perf_counter() - start)


def in_turns(turns: Mapping[str, Callable[[], list[float]]], rounds: int) -> list[float]:
    """Gives each one's median."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            times[name] += turn()
    return list(map(statistics.median, times.values()))


def race_hot(
    tiered: tensoryard.Table, plain: tensoryard.Table, rows: int, rounds: int
) -> list[float]:
    hot = _random.permutation(rows)[: rows // 20]
    for part in np.array_split(hot, 20):
        tiered.find(part)

    def turn(table: tensoryard.Table) -> list[float]:
        return [micros(table.find, keys) for keys in _random.choice(hot, (100, BATCH))]

    return in_turns({"tiered": lambda: turn(tiered), "plain": lambda: turn(plain)}, 3 * rounds)


def race_cold(daemon: Daemon, table: tensoryard.Table, rows: int, rounds: int) -> list[float]:
    """The cache is made too small to have any of a batch's rows."""
    memory_bytes = table.describe().spec["memory_bytes"]
    table.alter(memory_bytes=1)
    wait_for_compactions(daemon)
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(next((daemon.data_dir / "tier").iterdir()), f"{scratch}/copy"))
        os.sync()
        command = [ROOT / "out/bazel-bin/benchmarks/bare_rocksdb", copy]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as bare:
            assert bare.stdin is not None
            assert bare.stdout is not None
            requests, replies = bare.stdin, bare.stdout
            replies.readline()

            def ours() -> list[float]:
                drop_cached_pages(daemon.data_dir / "tier")
                return [micros(table.find, _random.integers(0, rows, BATCH))]

            def theirs() -> list[float]:
                drop_cached_pages(copy)
                os.write(requests.fileno(), b"%d\n" % BATCH)
                return [float(replies.readline())]

            medians = in_turns({"tiered": ours, "bare": theirs}, 3 * rounds)
    table.alter(memory_bytes=memory_bytes)
    return medians


def race_training(
    daemon: Daemon, tiered: tensoryard.Table, plain: tensoryard.Table, rows: int, rounds: int
) -> list[float]:
    """Gives mean times, so that waits for spills count. A step has as many ids as in `training`."""
    batch = min(26 * BATCH, rows // 30)
    gradients = _random.normal(size=(batch, WIDTH)).astype(np.float32)

    def step(table: tensoryard.Table, keys: Array, following: Array) -> None:
        table.lookup(keys)
        table.prefetch(following)
        table.apply_gradients(keys, gradients)

    times: list[list[float]] = [[], []]
    for turn in range(rounds + 2):
        batches = Case("find", batch, is_zipf=True).draw(_random, rows, 21)[0]
        for table, kept in zip((tiered, plain), times, strict=True):
            for keys, following in itertools.pairwise(batches):
                drop_cached_pages(daemon.data_dir / "tier")
                taken = micros(step, table, keys, following)
                kept += [taken] * (turn >= 2)  # The first turns warm the cache.
            wait_for_compactions(daemon)
    if not np.allclose(tiered.find(batches[0]), plain.find(batches[0])):
        raise RuntimeError("the contestants have trained different rows")
    return list(map(statistics.mean, times))


def restart_micros(rows: int, rounds: int) -> float:
    """From the start of the process to the first lookup's reply."""
    with Daemon() as daemon:
        with tensoryard.connect(daemon.address) as yard:
            filled_table(yard, rows, rows * 16, width=16)
        wait_for_compactions(daemon)

        def restart() -> None:
            daemon.start()
            with tensoryard.connect(daemon.address) as yard:
                yard.container("bench").table("t").find([rows // 2])

        times = []
        for _ in range(rounds):
            daemon.stop(signal.SIGKILL)
            drop_cached_pages(daemon.data_dir)
            times.append(micros(restart))
    return statistics.median(times)


def run(report: Report, rows: int, rounds: int) -> None:
    add = report.table("Disk tier", "Work", "Tiered (ms)", "Beside", "That (ms)", "Ratio")

    def judge(work: str, peer: str, most: float, times: list[float]) -> None:
        ours, theirs = times
        add(work, f"{ours / 1e3:.3g}", peer, f"{theirs / 1e3:.3g}", f"{ours / theirs:.2f}x")
        report.at_most(most, f"Disk tier: {work[0].lower()}{work[1:]}, times {peer}", ours / theirs)

    with Daemon() as daemon, Daemon() as other:
        state = _random.bit_generator.state
        tiered = filled_table(tensoryard.connect(daemon.address), rows, rows * ROW_BYTES // 10)
        _random.bit_generator.state = state
        plain = filled_table(tensoryard.connect(other.address), rows, 0)
        wait_for_compactions(daemon)
        in_memory = "a table in memory"
        judge("1,024 hot keys", in_memory, 1.3, race_hot(tiered, plain, rows, rounds))
        judge("1,024 cold keys", "a bare `MultiGet`", 1.3, race_cold(daemon, tiered, rows, rounds))
        judge("A training step", in_memory, 3, race_training(daemon, tiered, plain, rows, rounds))
    restarts = [restart_micros(count, rounds) for count in (10 * rows, rows)]
    judge("A restart with ten times the rows", "one with the fewer", 2, restarts)
