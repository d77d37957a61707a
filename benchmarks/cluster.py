"""What shards, forwarding and standbys cost, against one daemon."""

from __future__ import annotations

import contextlib
import functools
import time

import tensoryard
from benchmarks import stores
from benchmarks.drivers import CppDriver, PythonDriver
from benchmarks.report import Report
from benchmarks.turns import Contestant, race
from benchmarks.workload import Case, Layout
from tensoryard._protocol._caller import Caller
from tensoryard._transport._blocking_transport import BlockingTransport
from tensoryard._transport._connection import Connection
from tensoryard._transport._credentials import Credentials
from tools.cluster import Cluster
from tools.daemon import Daemon

FLAGS = "--durability=memory", "--memory-limit=2GiB"
SETUPS = {
    "One shard": ("a",),
    "Two shards": ("ab",),
    "An `async` standby": ("aa", "--replication=async"),
    "A standby": ("aa",),
}
CASES = [
    *(Case("find", batch) for batch in (1, 1024, 16384)),
    *(Case("insert", batch) for batch in (1, 1024)),
]


def forwarded_by(daemon: Daemon) -> tensoryard.Table:
    """As a client that knows nothing of shards sees it."""
    open_transport = functools.partial(BlockingTransport, Credentials.load(*[None] * 6))
    caller = Caller(daemon.address, open_transport, None)
    caller.handshake(10)
    return tensoryard.Client(Connection(caller)).container("bench").table("rows")


def race_setups(
    report: Report, client: str, setups: dict[str, Contestant], rows: int, rounds: int
) -> None:
    titles = [f"{case.op.capitalize()} {case.batch:,}" for case in CASES]
    add = report.table(f"Clusters from {client}", "", *titles)
    results = [race(setups, case, rows, min(rounds, 6)) for case in CASES]
    for name in setups:
        medians = [(each[name].median, each["One daemon"].median) for each in results]
        add(name, *(f"{median:,.0f} ({median / alone:.2f}x)" for median, alone in medians))


def time_copies(report: Report, cluster: Cluster, table: tensoryard.Table) -> None:
    add = report.table("Copying rows", "", "Rows", "Seconds", "Rows a second")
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
        add(name, f"{count:,}", f"{seconds:.1f}", f"{count / seconds:,.0f}")


def run(report: Report, rows: int, rounds: int) -> None:
    layout = Layout(rows)
    with contextlib.ExitStack() as stack:
        clusters = {
            name: stack.enter_context(Cluster(shards, *FLAGS, *flags))
            for name, (shards, *flags) in SETUPS.items()
        }
        addresses = {"One daemon": stack.enter_context(Daemon(*FLAGS)).address}
        addresses |= {name: cluster.address for name, cluster in clusters.items()}
        tables = {
            name: stores.open_table(address, layout, sharded=True)
            for name, address in addresses.items()
        }
        for table in tables.values():
            stores.fill(table, layout)
        tables["Forwarded to one shard"] = forwarded_by(
            clusters["An `async` standby"].with_role("a", "in_sync")[0]
        )
        tables["Split by a daemon over two"] = forwarded_by(clusters["Two shards"].daemons[0])

        def from_cpp(address: str) -> Contestant:
            return Contestant(stack.enter_context(CppDriver("tensoryard", address, layout)).time)

        def from_python(table: tensoryard.Table) -> Contestant:
            return Contestant(PythonDriver(lambda: table, layout).time)

        cpp = {name: from_cpp(address) for name, address in addresses.items()}
        race_setups(report, "C++", cpp, rows, rounds)
        python = {name: from_python(table) for name, table in tables.items()}
        race_setups(report, "Python", python, rows, rounds)
        time_copies(report, clusters["Two shards"], tables["Two shards"])
