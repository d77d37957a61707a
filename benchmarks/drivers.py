"""Makes a turn's calls from C++ or from Python, times them, and checks every row that comes."""

from __future__ import annotations

import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from benchmarks.servers import PROGRAMS
from benchmarks.stores import Store, open_table
from benchmarks.workload import Ids, Layout

WHOLE = 1 << 30  # As the keys a command: one command for a batch.

Micros = npt.NDArray[np.float64]


class Turn(NamedTuple):
    calls: Micros  # By client and call.
    total: float  # Microseconds, the checks included.


# Runs "find" or "insert" on ids by client, call and key. Each client has a thread.
Timer = Callable[[str, Ids], Turn]


class CppDriver:
    """A context manager around benchmarks/cpp_driver.cc, which lists the kinds of `store`."""

    _PROGRAM: tuple[object, ...] = (PROGRAMS / "cpp_driver",)

    def __init__(
        self, store: str, address: str, layout: Layout, launcher: Sequence[str] = ()
    ) -> None:
        arguments = *self._PROGRAM, store, address, layout.width, int(layout.has_strings)
        self._layout = layout
        self._process = subprocess.Popen(
            [*launcher, *map(str, arguments)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    def time(self, op: str, ids: Ids, keys_a_command: int = WHOLE) -> Turn:
        assert self._process.stdin is not None
        assert self._process.stdout is not None
        clients, calls, batch = ids.shape
        self._process.stdin.write(f"{op} {clients} {calls} {batch} {keys_a_command}\n".encode())
        self._process.stdin.write(ids.data)
        self._process.stdin.flush()
        answer = self._process.stdout.read(8 * (clients * calls + 1))
        if not answer:
            raise RuntimeError("the C++ driver failed")
        times = np.frombuffer(answer)
        return Turn(times[:-1].reshape(clients, calls), times[-1])

    def fill(self) -> Turn:
        """Inserts all rows in order, 1,000 a call."""
        return self.time("insert", np.arange(self._layout.rows).reshape(1, -1, 1000))

    def check(self) -> None:
        """That a sample of the rows is right."""
        self.time("find", np.random.default_rng(1).integers(0, self._layout.rows, (1, 20, 1000)))

    def __enter__(self) -> CppDriver:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()


class PythonProcess(CppDriver):
    """A PythonDriver for tensoryard in a process of its own, which takes the same jobs."""

    _PROGRAM = sys.executable, "-m", "benchmarks.drivers"


class PythonDriver:
    """Calls `connect` once for each client."""

    def __init__(self, connect: Callable[[], Store], layout: Layout) -> None:
        self._connect = connect
        self._layout = layout
        self._stores: list[Store] = []

    def time(self, op: str, ids: Ids) -> Turn:
        self._stores += [self._connect() for _ in ids[len(self._stores) :]]
        start: list[float] = []
        ready = threading.Barrier(len(ids), lambda: start.append(time.perf_counter()))

        def run(client: int) -> list[float]:
            ready.wait()
            return self._run(self._stores[client], op, ids[client])

        with ThreadPoolExecutor(len(ids)) as pool:
            calls = list(pool.map(run, range(len(ids)))) if len(ids) > 1 else [run(0)]
            return Turn(1e6 * np.array(calls), 1e6 * (time.perf_counter() - start[0]))

    def _run(self, store: Store, op: str, batches: Ids) -> list[float]:
        seconds = []
        for ids in batches:
            keys, expected = self._layout.keys_for(ids), self._layout.rows_for(ids)
            start = time.perf_counter()
            if op == "find":
                found = store.find(keys)
            else:
                store.insert(keys, expected)
            seconds.append(time.perf_counter() - start)
            if op == "find" and not np.array_equal(found, expected):
                raise RuntimeError(f"{store} gave wrong rows")
        return seconds


def serve_jobs(address: str, layout: Layout) -> None:
    driver = PythonDriver(lambda: open_table(address, layout), layout)
    for line in sys.stdin.buffer:
        op, *numbers = line.decode().split()
        clients, calls, batch, _ = map(int, numbers)
        ids = np.frombuffer(sys.stdin.buffer.read(8 * clients * calls * batch), np.int64)
        turn = driver.time(op, ids.reshape(clients, calls, batch))
        sys.stdout.buffer.write(np.append(turn.calls, turn.total).tobytes())
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    serve_jobs(sys.argv[2], Layout(0, int(sys.argv[3]), sys.argv[4] == "1"))
