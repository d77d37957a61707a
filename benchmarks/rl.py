"""Replay beside Reverb, a model's way to a reader, and asyncio beside the blocking client."""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tensoryard
from benchmarks import servers
from benchmarks.arena import ROUTES, TCP
from benchmarks.report import Report
from benchmarks.workload import WIDTH, Rows
from tools.daemon import ROOT, Daemon
from tools.ports import free_port

BATCH, ITEM_WIDTH = 256, 256
REVERB = [str(ROOT / "out/reverb/bin/python"), str(Path(__file__).with_name("reverb_peer.py"))]
KEYS = 1024

# Makes a number of calls of "add" or "sample", and gives their median seconds.
Replay = Callable[[str, int], float]


def median_seconds(call: Callable[[], object], count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def our_replay(box: tensoryard.Container, capacity: int) -> Replay:
    buffer = box.replay_buffer(
        "replay", {"obs": "float32"}, capacity=capacity, priority_exponent=0.6
    )
    random = np.random.default_rng(1)
    rows, priorities = random.random((BATCH, ITEM_WIDTH), np.float32), random.random(BATCH) + 0.1

    def sample() -> None:
        batch = buffer.sample(BATCH)
        if not np.array_equal(batch["obs"][-1], rows[batch.keys[-1] % BATCH]):
            raise RuntimeError("tensoryard gave a wrong item")
        buffer.update_priorities(batch.keys, priorities)

    calls = {"add": lambda: buffer.add({"obs": rows}, priorities), "sample": sample}
    return lambda name, count: median_seconds(calls[name], count)


def reverb_replay(stack: contextlib.ExitStack, capacity: int) -> Replay:
    port = free_port()
    stack.enter_context(servers.listening([*REVERB, "serve", str(port), str(capacity)], port))
    pipes = subprocess.Popen(
        [*REVERB, "drive", str(port)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    driver = stack.enter_context(pipes)

    def call(name: str, count: int) -> float:
        assert driver.stdout is not None
        print(name, count, file=driver.stdin, flush=True)
        return float(driver.stdout.readline())

    return call


def race_replay(report: Report, capacity: int, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        yard = stack.enter_context(tensoryard.connect(stack.enter_context(Daemon()).address))
        contestants = {"tensoryard": our_replay(yard.container(), capacity)}
        if Path(REVERB[0]).exists():
            contestants["Reverb"] = reverb_replay(stack, capacity)
        for replay in contestants.values():
            replay("add", capacity // BATCH + 1)
        add = report.table("Replay", "256 items of 1 KiB", *contestants)
        for name, work in (("add", "Add"), ("sample", "Sample, and update their priorities")):
            turns = [[each(name, 50) for each in contestants.values()] for _ in range(rounds)]
            ours, *peers = (statistics.median(times) for times in zip(*turns, strict=True))
            add(work, *(f"{seconds * 1e6:,.0f}" for seconds in (ours, *peers)))
            for peer in peers:
                report.at_least(5, f"Replay: {work.lower()}, times Reverb", peer / ours)


def race_model(report: Report, size: int, rounds: int) -> None:
    tensors, own = (
        {str(i): np.full(size // 256, fill, np.float32) for i in range(64)} for fill in (1, 0)
    )

    def copy() -> None:
        for name, tensor in tensors.items():
            np.copyto(own[name], tensor)

    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        policy = yard.container().model("policy", keep=1)
        calls: dict[str, Callable[[], object]] = {
            "Read into the reader's tensors": lambda: policy.latest(into=own),
            "Read into new arrays": policy.latest,
            "`memcpy`": copy,
        }
        medians = {"Publish": median_seconds(lambda: policy.publish(tensors), min(rounds, 3))}
        if not all(each.all() for each in policy.latest(into=own).values()):
            raise RuntimeError("tensoryard gave wrong weights")
        yard.checkpoint()
        turns = [[median_seconds(call, 1) for call in calls.values()] for _ in range(rounds)]
        medians |= zip(calls, map(statistics.median, zip(*turns, strict=True)), strict=True)
    add = report.table("Models", f"{size >> 20} MiB", "Milliseconds", "Times `memcpy`")
    for name, seconds in medians.items():
        add(name, f"{seconds * 1e3:,.0f}", f"{seconds / medians['`memcpy`']:.1f}")
    ratio = medians["Read into the reader's tensors"] / medians["`memcpy`"]
    report.at_most(4, "A model into a reader's tensors, times `memcpy`", ratio)


async def race_lookups(address: str, rows: int, rounds: int) -> tuple[float, float]:
    """Gives the median seconds of a blocking lookup, and of one under asyncio."""
    random = np.random.default_rng(1)
    values: Rows = random.random((rows, WIDTH), np.float32)
    times: tuple[list[float], list[float]] = [], []
    with tensoryard.connect(address) as yard:
        table = yard.container().table(
            "t", key_dtype="int64", value_dtype="float32", value_shape=WIDTH
        )
        table.replace(np.arange(rows), values)
        async with await tensoryard.aio.connect(address) as client:
            awaited = await client.container().table("t")
            for turn in range(6 * rounds):
                for keys in random.integers(rows, size=(100, KEYS)):
                    start = time.perf_counter()
                    found = await awaited.find(keys) if turn % 2 else table.find(keys)
                    times[turn % 2].append(time.perf_counter() - start)
                    if not np.array_equal(found, values[keys]):
                        raise RuntimeError("tensoryard gave wrong rows")
    return statistics.median(times[0]), statistics.median(times[1])


def run(report: Report, rows: int, rounds: int) -> None:
    race_replay(report, max(rows // 10, BATCH), rounds)
    race_model(report, max(round(rows * 512 / 1e6), 1) << 20, rounds)
    add = report.table("asyncio", "Route", "Blocking", "asyncio")
    for route in ROUTES:
        with Daemon(f"--shared-memory={'off' if route == TCP else 'on'}") as daemon:
            blocking, awaited = asyncio.run(race_lookups(daemon.address, rows, rounds))
        add(route, f"{blocking * 1e6:,.0f}", f"{awaited * 1e6:,.0f}")
        report.at_most(
            1.3,
            f"{route}, asyncio's lookup of 1,024 keys, times the blocking client's",
            awaited / blocking,
        )
