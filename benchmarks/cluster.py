"""What shards, forwarding and standbys cost, against one daemon."""

from __future__ import annotations

import contextlib
import functools
import time

import numpy as np

import tensoryard
from benchmarks import stores
from benchmarks.driver import CppDriver
from benchmarks.report import print_header, print_row
from benchmarks.turns import Timer, race, time_python
from tensoryard._connection import Connection
from tensoryard._credentials import Credentials
from tools.cluster import Cluster
from tools.daemon import Daemon

FLAGS = "--durability=memory", "--memory-limit=2GiB"
SETUPS = {
    "One shard": ("a",),
    "Two shards": ("ab",),
    "An `async` standby": ("aa", "--replication=async"),
    "A standby": ("aa",),
}
CASES = ("find", 1), ("find", 1024), ("find", 16384), ("insert", 1), ("insert", 1024)


def filled(address: str, rows: int) -> tensoryard.Table:
    bench = tensoryard.connect(address).container("bench")
    table = bench.table(
        "rows", key_dtype="int64", value_dtype="float32", value_shape=[stores.WIDTH], sharded=True
    )
    for keys in np.array_split(np.arange(rows), max(1, rows // 16384)):
        table.insert(keys, stores.rows_for(keys))
    return table


def forwarded_by(daemon: Daemon) -> tensoryard.Table:
    """As a client that knows nothing of shards sees it."""
    connection = Connection(daemon.address, Credentials.load(*[None] * 6), None)
    connection.handshake(10)
    return tensoryard.Client(connection).container("bench").table("rows")


def print_costs(client: str, timers: dict[str, Timer], rounds: int) -> None:
    titles = [f"{op.capitalize()} {batch:,}" for op, batch in CASES]
    print_header(f"From {client}, median microseconds, and times one daemon's:", "", *titles)
    medians = [race(timers, op, batch, rounds) for op, batch in CASES]
    for name in timers:
        cells = [f"{each[name]:,.0f} ({each[name] / each['One daemon']:.2f}x)" for each in medians]
        print_row(name, *cells)


def time_copies(cluster: Cluster, table: tensoryard.Table) -> None:
    print_header("Copying rows between daemons:", "", "Rows", "Seconds", "Rows a second")
    cluster.add("c")
    cluster.wait_until_whole()
    start = time.monotonic()
    cluster.run("cluster", "rebalance")
    moved = time.monotonic()
    cluster.add("c")
    cluster.wait_until_whole()
    copied = time.monotonic()
    count = table.describe().state["shard_sizes"][-1]
    for name, seconds in (("A rebalance", moved - start), ("A new standby", copied - moved)):
        print_row(name, f"{count:,}", f"{seconds:.1f}", f"{count / seconds:,.0f}")


def run(rows: int, rounds: int) -> None:
    with contextlib.ExitStack() as stack:
        clusters = {
            name: stack.enter_context(Cluster(shards, *FLAGS, *flags))
            for name, (shards, *flags) in SETUPS.items()
        }
        addresses = {"One daemon": stack.enter_context(Daemon(*FLAGS)).address}
        addresses |= {name: cluster.address for name, cluster in clusters.items()}
        tables = {name: filled(address, rows) for name, address in addresses.items()}
        tables["Forwarded to one shard"] = forwarded_by(
            clusters["An `async` standby"].with_role("a", "in_sync")[0]
        )
        tables["Split by a daemon over two"] = forwarded_by(clusters["Two shards"].daemons[0])

        drivers = {
            name: stack.enter_context(contextlib.closing(CppDriver(address, 0)))
            for name, address in addresses.items()
        }
        cpp: dict[str, Timer] = {
            name: functools.partial(driver.time, "tensoryard", "random", rows)
            for name, driver in drivers.items()
        }
        random = np.random.default_rng(1)
        python: dict[str, Timer] = {
            name: functools.partial(time_python, table.find, table.insert, random, rows)
            for name, table in tables.items()
        }
        print_costs("C++", cpp, rounds)
        print_costs("Python", python, rounds)
        time_copies(clusters["Two shards"], tables["Two shards"])
