"""Every contestant's server with the same rows, and the ways to call each."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from benchmarks import servers, stores
from benchmarks.drivers import WHOLE, CppDriver, PythonDriver
from benchmarks.turns import Contestant, Result, race
from benchmarks.workload import Case, Layout
from tools.daemon import Daemon

OURS, TENSORFLOW, FLOOR = "tensoryard", "TensorFlow", "Bare socket"
_KEYS_A_COMMAND = WHOLE, 1024, 256, 64, 16


class _Entry(NamedTuple):
    client: str
    name: str
    contestant: Contestant
    io_threads: int = 1
    keys_a_command: int = WHOLE

    def setup(self) -> str:
        details = [f"{self.io_threads} I/O threads"] * (self.io_threads > 1)
        details += [f"{self.keys_a_command:,} keys a command"] * (self.keys_a_command != WHOLE)
        return ", ".join([self.name, *details])


class Outcome(NamedTuple):
    results: dict[str, Result]
    best_peer: str
    best_setup: str
    lead: float  # Of tensoryard over that peer: in medians, or with many clients in calls a second.


class Arena:
    """The servers last as long as `stack`."""

    def __init__(self, stack: contextlib.ExitStack, layout: Layout) -> None:
        self.layout = layout
        self._stack = stack
        self._entries: list[_Entry] = []
        self.daemon = stack.enter_context(Daemon("--durability=memory"))
        self._add_daemon()
        for name, program in servers.redis_programs().items():
            for threads in (1, max(2, min(os.cpu_count() or 1, 8))):
                self._add_redis(name, program, threads)
        self._add_tensorflow()
        bare = stack.enter_context(servers.bare_server(layout))
        self._add("C++", FLOOR, Contestant(self._filled("bare", bare.address).time, bare.pid))
        self._add_python(FLOOR, lambda: stores.BareStore(bare.port, layout), bare.pid)
        self.names = list(dict.fromkeys(entry.name for entry in self._entries))

    def race(self, client: str, case: Case, rounds: int, shares_client: bool = False) -> Outcome:
        """With `shares_client`, the threads use one tensoryard client between them."""
        entries = [each for each in self._entries if each.client == client]
        chosen = {
            name: self._choose(setups, case) if rounds > 1 else setups[0]
            for name in self.names
            if (setups := [each for each in entries if each.name == name])
        }
        contestants = {name: entry.contestant for name, entry in chosen.items()}
        if shares_client:
            contestants[OURS] = self._shared[client]
        results = race(contestants, case, self.layout.rows, rounds)
        costs = {name: _cost(result, case) for name, result in results.items()}
        peer = min(costs.keys() - {OURS, FLOOR}, key=costs.__getitem__)
        return Outcome(results, peer, chosen[peer].setup(), costs[peer] / costs[OURS])

    def _choose(self, setups: list[_Entry], case: Case) -> _Entry:
        """The fastest in a trial, and then in a second among the best three."""
        setups = [each for each in setups if not case.batch <= each.keys_a_command < WHOLE]
        for rounds, kept in ((1, 3), (2, 1)):
            if len(setups) > kept:
                trial = race({e: e.contestant for e in setups}, case, self.layout.rows, rounds)
                setups = [e for e, _ in sorted(trial.items(), key=lambda e: _cost(e[1], case))]
            setups = setups[:kept]
        return setups[0]

    def _add(self, client: str, name: str, contestant: Contestant, *setup: int) -> None:
        self._entries.append(_Entry(client, name, contestant, *setup))

    def _add_python(
        self, name: str, connect: Callable[[], stores.Store], pid: int, *setup: int
    ) -> None:
        stores.check_overwrites(connect(), self.layout)
        self._add("Python", name, Contestant(PythonDriver(connect, self.layout).time, pid), *setup)

    def _filled(self, store: str, address: str) -> CppDriver:
        driver = self._stack.enter_context(CppDriver(store, address, self.layout))
        driver.fill()
        return driver

    def _add_daemon(self) -> None:
        address, pid = self.daemon.address, self.daemon.process.pid
        connect = functools.partial(stores.open_table, address, self.layout)
        self._add("C++", OURS, Contestant(self._filled("tensoryard", address).time, pid))
        self._add_python(OURS, connect, pid)
        shared = self._stack.enter_context(CppDriver("shared", address, self.layout))
        self._shared = {
            "C++": Contestant(shared.time, pid),
            "Python": Contestant(PythonDriver(functools.cache(connect), self.layout).time, pid),
        }

    def _add_redis(self, name: str, program: str, threads: int) -> None:
        flags = "--io-threads", str(threads), "--io-threads-do-reads", "yes"
        server = self._stack.enter_context(servers.redis_server(*flags, program=program))
        driver = self._filled("redis", server.address)
        for keys in _KEYS_A_COMMAND:
            timer = functools.partial(driver.time, keys_a_command=keys)
            self._add("C++", name, Contestant(timer, server.pid), threads, keys)
            connect = functools.partial(stores.RedisStore, server.port, self.layout, keys)
            self._add_python(name, connect, server.pid, threads, keys)

    def _add_tensorflow(self) -> None:
        server = self._stack.enter_context(servers.tensorflow_server())
        store = stores.TensorFlowStore(server.port, self.layout)
        self._stack.callback(store.close)
        stores.fill(store, self.layout)
        self._add_python(TENSORFLOW, lambda: store, server.pid)


def _cost(result: Result, case: Case) -> float:
    return result.median if case.clients == 1 else 1 / result.calls_a_second
