"""Every contestant's server with the same rows, and the ways to call each."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from collections.abc import Callable, Sequence
from typing import NamedTuple

from benchmarks import servers, stores
from benchmarks.drivers import WHOLE, CppDriver, PythonDriver, Timer
from benchmarks.turns import Contestant, Result, race
from benchmarks.workload import Case, Layout
from tools.daemon import Daemon

OURS, TENSORFLOW, FLOOR = "tensoryard", "TensorFlow", "Bare socket"
# The routes to a server: shared memory or a Unix socket where it has one, or TCP in any case.
SAME_HOST, TCP = ROUTES = "Same host", "TCP"
_KEYS_A_COMMAND = WHOLE, 1024, 256, 64, 16


class _Entry(NamedTuple):
    client: str
    route: str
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


def daemon_for(route: str, *flags: str) -> Daemon:
    shares = "off" if route == TCP else "on"
    return Daemon("--durability=memory", f"--shared-memory={shares}", *flags)


class Arena:
    """The servers last as long as `stack`. They can be reached by the given `routes`."""

    def __init__(
        self, stack: contextlib.ExitStack, layout: Layout, routes: Sequence[str] = (SAME_HOST,)
    ) -> None:
        self.layout = layout
        self._stack = stack
        self._entries: list[_Entry] = []
        self._routes = routes
        self._shared: dict[tuple[str, str], Contestant] = {}  # By client and route.
        self.daemons = [self._add_daemon(route) for route in routes]
        for name, program in servers.redis_programs().items():
            for threads in (1, max(2, min(os.cpu_count() or 1, 8))):
                self._add_redis(name, program, threads)
        self._add_tensorflow()
        bare = stack.enter_context(servers.bare_server(layout))
        floor = Contestant(self._filled("bare", bare.address).time, bare.pid)
        for route in routes:
            self._add("C++", route, FLOOR, floor)
            self._add_python(route, FLOOR, lambda: stores.BareStore(bare.port, layout), bare.pid)
        self.names = list(dict.fromkeys(entry.name for entry in self._entries))

    def race(
        self,
        client: str,
        case: Case,
        rounds: int,
        route: str = SAME_HOST,
        shares_client: bool = False,
    ) -> Outcome:
        """With `shares_client`, the threads use one tensoryard client between them."""
        entries = [each for each in self._entries if (each.client, each.route) == (client, route)]
        chosen = {
            name: self._choose(setups, case) if rounds > 1 else setups[0]
            for name in self.names
            if (setups := [each for each in entries if each.name == name])
        }
        contestants = {name: entry.contestant for name, entry in chosen.items()}
        if shares_client:
            contestants[OURS] = self._shared[client, route]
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

    def _add(self, client: str, route: str, name: str, contestant: Contestant, *setup: int) -> None:
        self._entries.append(_Entry(client, route, name, contestant, *setup))

    def _add_python(
        self, route: str, name: str, connect: Callable[[], stores.Store], pid: int
    ) -> None:
        self._add("Python", route, name, Contestant(self._python_timer(connect), pid))

    def _python_timer(self, connect: Callable[[], stores.Store]) -> Timer:
        stores.check_overwrites(connect(), self.layout)
        return PythonDriver(connect, self.layout).time

    def _filled(self, store: str, address: str) -> CppDriver:
        driver = self._stack.enter_context(CppDriver(store, address, self.layout))
        driver.fill()
        return driver

    def _add_daemon(self, route: str) -> Daemon:
        daemon = self._stack.enter_context(daemon_for(route))
        address, pid = daemon.address, daemon.process.pid
        connect = functools.partial(stores.open_table, address, self.layout)
        self._add("C++", route, OURS, Contestant(self._filled("tensoryard", address).time, pid))
        self._add_python(route, OURS, connect, pid)
        shared = self._stack.enter_context(CppDriver("shared", address, self.layout))
        self._shared["C++", route] = Contestant(shared.time, pid)
        threads = PythonDriver(functools.cache(connect), self.layout)
        self._shared["Python", route] = Contestant(threads.time, pid)
        return daemon

    def _add_redis(self, name: str, program: str, threads: int) -> None:
        flags = "--io-threads", str(threads), "--io-threads-do-reads", "yes"
        server = self._stack.enter_context(servers.redis_server(*flags, program=program))
        for route in self._routes:
            address = server.address if route == TCP else server.unix_address
            driver = self._filled("redis", address)
            for keys in _KEYS_A_COMMAND:
                connect = functools.partial(stores.RedisStore, address, self.layout, keys)
                timers: dict[str, Timer] = {
                    "C++": functools.partial(driver.time, keys_a_command=keys),
                    "Python": self._python_timer(connect),
                }
                for client, timer in timers.items():
                    contestant = Contestant(timer, server.pid, is_paused=threads > 1)
                    self._add(client, route, name, contestant, threads, keys)
        if threads > 1:
            os.kill(server.pid, signal.SIGSTOP)

    def _add_tensorflow(self) -> None:
        server = self._stack.enter_context(servers.tensorflow_server())
        store = stores.TensorFlowStore(server.port, self.layout)
        self._stack.callback(store.close)
        stores.fill(store, self.layout)
        for route in self._routes:
            self._add_python(route, TENSORFLOW, lambda: store, server.pid)


def _cost(result: Result, case: Case) -> float:
    return result.median if case.clients == 1 else 1 / result.calls_a_second
