"""Reading a dataset, beside the stock tf.data service."""

from __future__ import annotations

import contextlib
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

import tensoryard
from benchmarks.report import Report
from tensoryard import data
from tools.daemon import Daemon

TURN_SECONDS = 1.0
ROWS = np.arange(4096 * 1024, dtype=np.float32).reshape(4096, 1024)
BATCH = 64  # 256 KiB.
STOCK_DISPATCHER = """
import tensorflow as tf
dispatcher = tf.data.experimental.service.DispatchServer()
print(dispatcher.target, flush=True)
dispatcher.join()
"""
STOCK_WORKER = """
import sys, tensorflow as tf
service = tf.data.experimental.service
worker = service.WorkerServer(service.WorkerConfig(sys.argv[1].split("://")[1]))
print(flush=True)
worker.join()
"""


def start(stack: contextlib.ExitStack, script: str, *arguments: str) -> str:
    """Runs `script` until `stack` closes, and gives the first line that it prints."""
    command = [sys.executable, "-c", script, *arguments]
    process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(process.kill)
    return next(iter(process.stdout or ())).strip()


def rate(elements: Iterable[Any], step: int, period: int) -> float:
    """Elements a second of one turn. Each must start with `step` more than the one before."""
    iterator = iter(elements)
    next(iterator)  # Setting up is not counted.
    count, start = 0, time.perf_counter()
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        *_, last = itertools.islice(iterator, 16)
        count += 16
    if np.asarray(last).flat[0] != count * step % period:
        raise RuntimeError("a contestant gave a wrong element")
    return count / seconds


def run(report: Report, _: int, rounds: int) -> None:
    compare_services(report, rounds)
    compare_dispatchers(report, rounds)


def compare_dispatchers(report: Report, rounds: int) -> None:
    import tensorflow as tf

    service = tf.data.experimental.service
    # The daemon cannot run these ops, so both dispatchers have their worker compress.
    scalars = tf.data.Dataset.range(2**62).map(
        lambda x: tf.strings.to_number(tf.strings.as_string(x), tf.int64)
    )
    batches = scalars.map(lambda x: tf.fill([BATCH * ROWS.shape[1] // 2], x))
    datasets = {"Scalars": scalars, "256 KiB batches": batches}
    cases = list(itertools.product(datasets, ("OFF", "DYNAMIC")))
    medians: dict[tuple[str, str], tuple[list[float], ...]] = {case: ([], []) for case in cases}
    # Two equal workers can differ by a tenth for as long as they run. So each dispatcher gets
    # several workers in turn, and its worker starts first as often as second.
    for order in ((0, 1), (1, 0), (1, 0), (0, 1))[:rounds]:
        with contextlib.ExitStack() as stack:
            daemon = stack.enter_context(Daemon())
            addresses = [f"grpc://{daemon.address}", start(stack, STOCK_DISPATCHER)]
            for side in order:
                start(stack, STOCK_WORKER, addresses[side])
            for name, policy in cases:
                mode = service.ShardingPolicy[policy]
                remotes = [
                    datasets[name].apply(service.distribute(mode, addresses[side]))
                    for side in order
                ]
                turns = [[rate(each, 1, 2**62) for each in remotes] for _ in range(min(rounds, 3))]
                for side, rates in zip(order, zip(*turns, strict=True), strict=True):
                    medians[name, policy][side].append(statistics.median(rates))
    add = report.table(
        "Workers", "Elements", "Sharding", "Under tensoryard", "Under TensorFlow's dispatcher"
    )
    for (name, policy), sides in medians.items():
        ours, theirs = map(statistics.mean, sides)
        add(name, f"`{policy}`", f"{ours:,.0f}", f"{theirs:,.0f}")
        measure = f"{name} through a worker with `{policy}`, times the stock dispatcher"
        report.at_least(0.95, measure, ours / theirs)


def compare_services(report: Report, rounds: int) -> None:
    import tensorflow as tf

    service = tf.data.experimental.service
    with contextlib.ExitStack() as stack:
        daemon = stack.enter_context(Daemon())
        box = stack.enter_context(tensoryard.connect(daemon.address)).container("bench")
        addresses = [f"grpc://{daemon.address}", start(stack, STOCK_DISPATCHER)]
        start(stack, STOCK_WORKER, addresses[1])
        add = report.table(
            "Datasets",
            *("Elements", "Python client", "In a named job", "TensorFlow from tensoryard"),
            *("TensorFlow from its own service", "The same, uncompressed"),
        )
        for name, least, step, period, ours, theirs in (
            ("Scalars", 20, 1, 2**62, data.range(2**62), tf.data.Dataset.range(2**62)),
            (
                "256 KiB batches",
                3,
                BATCH * ROWS.shape[1],
                ROWS.size,
                data.from_tensor_slices(ROWS).repeat().batch(BATCH),
                tf.data.Dataset.from_tensor_slices(ROWS).repeat().batch(BATCH),
            ),
        ):
            dataset = box.dataset(name, ours)
            remotes = [
                theirs.apply(
                    service.distribute("parallel_epochs", address, compression=compression)
                )
                for address, compression in (
                    (addresses[0], "AUTO"),
                    (addresses[1], "AUTO"),
                    (addresses[1], None),
                )
            ]
            turns = [
                [
                    rate(each, step, period)
                    for each in (dataset, dataset.read(f"job {turn}"), *remotes)
                ]
                for turn in range(min(rounds, 5))
            ]
            whole, _job, _door, *peers = medians = list(
                map(statistics.median, zip(*turns, strict=True))
            )
            add(name, *(f"{median:,.0f}" for median in medians))
            best = max(peers)
            report.at_least(least, f"{name} from Python, times the stock service", whole / best)
