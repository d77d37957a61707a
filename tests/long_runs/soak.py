"""Mixed ops over 200 connections, whose processes are killed at random. For `make soak`.

Bad neighbours come and go meanwhile. It passes if the data is right throughout, no call of a
well-behaved container fails, and the daemon's memory, threads and descriptors are as high in the
last quarter of the run as in the second.
"""

import argparse
import collections
import contextlib
import itertools
import multiprocessing
import os
import random
import statistics
import threading
import time
import traceback

import numpy as np

import tensoryard
from tensoryard import data
from tests.support import neighbours
from tools.daemon import Daemon

PROCESSES, CONNECTIONS_EACH = 20, 10
CONNECTIONS = PROCESSES * CONNECTIONS_EACH
KEYS, WIDTH, JOB_LENGTH = 50_000, 32, 10**9
PAUSE_SECONDS = 0.2  # Between a connection's ops, on average.
SPAWN = multiprocessing.get_context("spawn")
HABITS = [
    neighbours.frozen_reader,
    neighbours.abandoned_passes,
    neighbours.long_ops,
    neighbours.churning_tables,
]


def rows(keys, stamp):
    """Each row tells its key, and is whole only if all of it has one stamp."""
    return np.column_stack([keys, np.full((len(keys), WIDTH - 1), stamp)])


def check_rows(keys, found):
    assert (found[:, 0] == keys).all()
    assert (found[:, 1:] == found[:, 1:2]).all()


class Worker:
    def __init__(self, address, slot, counts):
        self.yard, self.slot, self.counts = tensoryard.connect(address), slot, counts
        self.box, self.random = self.yard.container("soak"), np.random.default_rng()
        self.table, self.counter = self.box.table("rows"), self.box.variable("counts")
        self.staged, self.stream = (
            self.box.staging_map("tuples"),
            self.box.quantile_stream("values"),
        )
        # The one before it may have died with an increment on its way.
        stored = self.counter[slot]
        assert stored - counts[slot] in (0, 1), (stored, counts[slot])
        counts[slot] = stored
        counts[2 * CONNECTIONS + slot] = os.getpid()

    def count(self):
        self.counter.scatter_add([self.slot], [1])
        self.counts[self.slot] += 1
        assert self.counter[self.slot] == self.counts[self.slot]

    def write(self):
        keys = self.random.integers(0, KEYS, self.random.integers(1, 500))
        self.table.insert(keys, rows(keys, self.random.integers(1 << 40)))

    def read(self):
        keys = self.random.integers(0, KEYS, self.random.integers(1, 2000))
        check_rows(keys, self.table.find(keys))

    def put(self):
        key = int(self.random.integers(1 << 62))
        with contextlib.suppress(tensoryard.DeadlineExceededError):
            self.staged.put(key, {"x": np.full(self.random.integers(1, 10_000), key)}, timeout=0.5)

    def take(self):
        with contextlib.suppress(tensoryard.DeadlineExceededError, tensoryard.AbortedError):
            taken = self.staged.take(lease=5, timeout=0.5)
            assert (taken["x"] == taken.key).all()
            taken.ack()

    def summarize(self):
        self.stream.add(self.random.random(200))

    def train(self):
        for _, pair in zip(range(5), self.box.dataset("pairs").read("job", lease=5), strict=False):
            assert pair[1] == pair[0] * 2

    def churn(self):
        keys = np.arange(self.random.integers(1, 3000))
        own = self.box.table(
            f"own {self.slot % CONNECTIONS_EACH} {os.getpid()}",
            key_dtype="int64",
            value_dtype="int64",
            value_shape=[WIDTH],
        )
        own.replace(keys, rows(keys, 1))
        own.delete()

    def hold(self):
        """A private table, which must go with its process."""
        self.yard.raw_ops.MutableHashTableV2(key_dtype="int64", value_dtype="int64")

    def run(self):
        ops = [
            self.count,
            self.write,
            self.read,
            self.read,
            self.put,
            self.take,
            self.summarize,
            self.train,
            self.churn,
            self.hold,
        ]
        while True:
            random.choice(ops)()
            self.counts[CONNECTIONS + self.slot] += 1
            time.sleep(random.expovariate(1 / PAUSE_SECONDS))


def serve(address, process, counts):
    def fail(arguments):
        traceback.print_exception(arguments.exc_value)
        os._exit(1)

    threading.excepthook = fail
    for slot in range(process * CONNECTIONS_EACH, (process + 1) * CONNECTIONS_EACH):
        threading.Thread(target=lambda slot=slot: Worker(address, slot, counts).run()).start()
    threading.Event().wait()


class WellBehaved(threading.Thread):
    """A client that makes small calls, times them, and notes which neighbour each one met."""

    def __init__(self, address):
        super().__init__(daemon=True)
        box = tensoryard.connect(address, timeout=10).container("well-behaved")
        self.counter, self.staged = box.variable("counter", 0), box.staging_map("m", ["int64"])
        self.table = box.table("t", key_dtype="int64", value_dtype="int64", value_shape=[WIDTH])
        self.neighbour, self.stop = "none", threading.Event()
        self.delays, self.failures = collections.defaultdict(list), []

    def time_out(self):
        """Gives the time that it was meant to take."""
        with contextlib.suppress(tensoryard.DeadlineExceededError):
            self.staged.take(timeout=0.01)
        return 0.01

    def run(self):
        keys = np.arange(100)
        calls = [
            lambda: self.counter.assign_add(1),
            lambda: self.table.insert(keys, rows(keys, 1)),
            lambda: check_rows(keys, self.table.find(keys)),
            self.time_out,
        ]
        for call in itertools.cycle(calls):
            if self.stop.wait(0.005):
                return
            neighbour, start = self.neighbour, time.monotonic()
            try:
                meant = call() or 0
                self.delays[neighbour].append(time.monotonic() - start - meant)
            except (tensoryard.Error, AssertionError) as error:
                self.failures.append(f"beside {neighbour}: {error!r}")

    def report(self):
        self.stop.set()
        self.join()
        count = sum(map(len, self.delays.values()))
        print(f"a well-behaved container: {len(self.failures)} failures in {count:,} calls")
        for neighbour, delays in sorted(self.delays.items()):
            p99, most = 1000 * np.quantile(delays, [0.99, 1])
            print(f"  neighbour {neighbour}: p99 {p99:.1f} ms, at most {most:.0f} ms")
        assert not self.failures, self.failures[:5]


def host_neighbour(yard, well_behaved, habit):
    """For some seconds. What it leaves behind is deleted."""
    well_behaved.neighbour = habit.__name__.replace("_", " ")
    with habit(yard.address):
        time.sleep(5)
    well_behaved.neighbour = "none"
    for container in yard.containers():
        if container.name not in ("soak", "well-behaved"):
            yard.container(container.name).reset()


def set_up(box):
    keys = np.arange(KEYS)
    box.table("rows", key_dtype="int64", value_dtype="int64", value_shape=[WIDTH]).insert(
        keys, rows(keys, 0)
    )
    box.variable("counts", np.zeros(CONNECTIONS, np.int64))
    box.staging_map("tuples", {"x": "int64"}, capacity=100, max_attempts=0)
    box.quantile_stream("values", 1)
    box.dataset("pairs", data.range(JOB_LENGTH).map(lambda x: (x, x * 2)))


def check_data(box, counts):
    keys, found = box.table("rows").export()
    assert len(keys) == KEYS
    check_rows(keys, found)
    assert set(box.variable("counts").read() - counts[:CONNECTIONS]) <= {0, 1}
    assert abs(box.quantile_stream("values").quantiles(0.5) - 0.5) < 0.02
    assert box.dataset("pairs").jobs()["job"].acknowledged > 0


def check_flat(samples):
    quarter = len(samples) // 4
    columns = zip(*samples, strict=True)
    for (name, slack), values in zip(
        (("resident MiB", 16), ("threads", 4), ("descriptors", 10)), columns, strict=True
    ):
        medians = [statistics.median(values[i * quarter : (i + 1) * quarter]) for i in range(4)]
        print(f"{name}, by quarter: {medians}")
        assert medians[3] <= medians[1] + slack, f"{name} grew"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=20)
    seconds = parser.parse_args().minutes * 60
    # For each connection: its increments, all its steps, and the process that has it.
    counts = SPAWN.RawArray("q", 3 * CONNECTIONS)
    with Daemon("--memory-limit=512MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("soak")
        set_up(box)
        well_behaved = WellBehaved(daemon.address)
        well_behaved.start()
        habits = itertools.cycle(HABITS)
        descriptors = daemon.descriptor_count()

        def start(process):
            child = SPAWN.Process(target=serve, args=(daemon.address, process, counts), daemon=True)
            child.start()
            return child

        def all_are_connected():
            assert all(child.is_alive() for child in children), "a client found a fault"
            return set(counts[2 * CONNECTIONS :]) == {child.pid for child in children}

        def kill(child):
            child.kill()
            child.join()
            time.sleep(0.5)  # For what it had sent.
            for slot in range(CONNECTIONS_EACH):
                box.delete(f"own {slot} {child.pid}", missing_ok=True)

        children, samples, end = list(map(start, range(PROCESSES))), [], time.monotonic() + seconds
        while time.monotonic() < end:
            time.sleep(random.uniform(1, 4))
            while not all_are_connected():
                time.sleep(0.1)
            samples.append(
                (daemon.resident_bytes() >> 20, daemon.thread_count(), daemon.descriptor_count())
            )
            if len(samples) % 2 == 0:
                host_neighbour(yard, well_behaved, next(habits))
            victim = random.randrange(PROCESSES)
            kill(children[victim])
            children[victim] = start(victim)
        for child in children:
            kill(child)

        print(f"{sum(counts[CONNECTIONS : 2 * CONNECTIONS]):,} steps, {len(samples)} kills")
        well_behaved.report()
        check_flat(samples)
        assert (box.staging_map("tuples").stats().waiting, len(yard.resources())) == (0, 8)
        assert daemon.descriptor_count() <= descriptors + 10
        check_data(box, counts)
        daemon.restart()
        check_data(box, counts)
        print("passed")


if __name__ == "__main__":
    main()
