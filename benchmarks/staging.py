"""Handing tuples over, beside a TensorFlow `ps` and a Redis list."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import redis

import tensoryard
from benchmarks import servers, stores
from benchmarks.report import Report
from benchmarks.session_calls import callable_of
from benchmarks.waiters import parked
from benchmarks.workload import Rows
from tools.daemon import Daemon

KIBIBYTES = (1, 256, 4096)
TARGET_KIBIBYTES = 256
LEADS_OVER_REDIS = {1: 1, 256: 1.5}  # The least, by KiB.
WAITERS = 10_000
COMPONENTS = {"obs": "float32", "reward": "float32"}

# Stages a tuple under a key, and then unstages whatever is next, in two calls.
HandOver = Callable[[int, Rows, Rows], Sequence[Rows]]


def without_lease(
    staged: tensoryard.StagingMap, key: int, obs: Rows, reward: Rows
) -> Sequence[Rows]:
    staged.put(key, (obs, reward))
    item = staged.pop()
    return item["obs"], item["reward"]


def with_lease(staged: tensoryard.StagingMap, key: int, obs: Rows, reward: Rows) -> Sequence[Rows]:
    staged.put(key, (obs, reward))
    with staged.take() as item:
        return item["obs"], item["reward"]


def through_redis(
    link: redis.connection.AbstractConnection, key: int, obs: Rows, reward: Rows
) -> Sequence[Rows]:
    """Only the bytes travel: the consumer is taken to know the dtypes and shapes."""
    link.send_command(b"RPUSH", b"tuples", b"".join([obs.data, reward.data]), check_health=False)
    link.read_response()
    link.send_command(b"BLPOP", b"tuples", b"0", check_health=False)
    numbers = np.frombuffer(link.read_response()[1], np.float32)
    return numbers[: obs.size].reshape(obs.shape), numbers[obs.size :]


def tensorflow_hand_over(port: int, stack: contextlib.ExitStack) -> HandOver:
    import tensorflow as tf

    with tf.Graph().as_default():
        same = {"indices": [0, 1], "dtypes": [tf.float32] * 2, "shared_name": "tuples"}
        fed = [tf.compat.v1.placeholder(dtype) for dtype in (tf.int64, tf.float32, tf.float32)]
        stage_op = tf.raw_ops.OrderedMapStage(key=fed[0], values=fed[1:], **same)
        unstage_op = tf.raw_ops.OrderedMapUnstageNoKey(**same).values
        session = tf.compat.v1.Session(f"grpc://127.0.0.1:{port}")
    stack.callback(session.close)
    stage, unstage = callable_of(session, stage_op, fed), callable_of(session, unstage_op)

    def hand_over(key: int, obs: Rows, reward: Rows) -> Sequence[Rows]:
        stage(key, obs, reward)
        values: Sequence[Rows] = unstage()
        return values

    return hand_over


def race(contestants: dict[str, HandOver], kibibytes: int, rounds: int) -> dict[str, float]:
    """Median microseconds. Contestants take turns, so that drift in the machine hits all alike."""
    random = np.random.default_rng(1)
    sent = random.random((kibibytes, 255), np.float32), random.random(kibibytes, np.float32)
    times: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name, hand_over in contestants.items():
            for key in range(-2, min(100, 40_000 // kibibytes)):
                sent[1][0] = key
                start = time.perf_counter()
                received = hand_over(key, *sent)
                if key >= 0:  # The first two warm up.
                    times[name].append((time.perf_counter() - start) * 1e6)
                if not all(map(np.array_equal, received, sent)):
                    raise RuntimeError(f"{name} gave a wrong tuple")
    return {name: statistics.median(samples) for name, samples in times.items()}


def open_map(stack: contextlib.ExitStack) -> tuple[Daemon, tensoryard.StagingMap]:
    daemon = stack.enter_context(Daemon("--durability=memory"))
    yard = stack.enter_context(tensoryard.connect(daemon.address))
    return daemon, yard.container("bench").staging_map("tuples", COMPONENTS)


def run_peers(report: Report, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        _, staged = open_map(stack)
        contestants: dict[str, HandOver] = {
            "tensoryard": functools.partial(without_lease, staged),
            "With a lease": functools.partial(with_lease, staged),
            "TensorFlow": tensorflow_hand_over(
                stack.enter_context(servers.tensorflow_server()).port, stack
            ),
            "Redis list": functools.partial(
                through_redis,
                stores.redis_connection(stack.enter_context(servers.redis_server()).unix_address),
            ),
        }
        add = report.table(
            "Staging", "KiB", *contestants, "Lead over TensorFlow", "Lead over Redis"
        )
        leads = {}
        for size in KIBIBYTES:
            medians = race(contestants, size, rounds * (3 if size in LEADS_OVER_REDIS else 1))
            ours, _, *peers = medians.values()
            leads[size] = peers[0] / ours
            if size in LEADS_OVER_REDIS:
                name = f"Stage and unstage of {size} KiB, times a Redis list"
                report.at_least(LEADS_OVER_REDIS[size], name, peers[1] / ours)
            add(
                f"{size:,}",
                *(f"{m:,.0f}" for m in medians.values()),
                *(f"{peer / ours:.1f}x" for peer in peers),
            )
    name = f"Stage and unstage of {TARGET_KIBIBYTES} KiB, times TensorFlow"
    report.at_least(1.5, name, leads[TARGET_KIBIBYTES])


def run_waiters(report: Report, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        (_, quiet), (daemon, crowded) = open_map(stack), open_map(stack)
        contestants: dict[str, HandOver] = {
            "quiet": functools.partial(without_lease, quiet),
            "crowded": functools.partial(without_lease, crowded),
        }
        race(contestants, 1, 1)
        threads, resident = daemon.thread_count(), daemon.resident_bytes()
        with parked(daemon.address, crowded, range(WAITERS, 2 * WAITERS)):
            added = daemon.thread_count() - threads
            each = (daemon.resident_bytes() - resident) / WAITERS
            without, among = race(contestants, 1, 3 * rounds).values()
    columns = ("Waiters", "Threads", "Resident bytes a waiter", "Stage and unstage of 1 KiB (µs)")
    add = report.table("Waiters", *columns)
    add(0, threads, "", f"{without:,.0f}")
    add(f"{WAITERS:,}", threads + added, f"{each:,.0f}", f"{among:,.0f}")
    report.at_most(1.1, "Stage and unstage among them, times the time without", among / without)


def run(report: Report, _: int, rounds: int) -> None:
    run_peers(report, rounds)
    run_waiters(report, rounds)
