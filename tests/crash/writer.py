"""A thread that writes at random, and keeps a model of every state that it has passed through."""

import dataclasses
import math
import threading
import time

import numpy as np

import tensoryard

KEYS, WIDTH = 8192, 64  # The table and the grid each get a snapshot file of several pages.
GRID_ROWS, GRID_WIDTH = 512, 512
SLOTS = 8  # Of the counter that a container's writers share.


@dataclasses.dataclass(frozen=True)
class State:
    """All of one writer's resources. Each row is one number repeated, so that a torn row shows."""

    rows: bytes = bytes(8 * KEYS)  # By key. 0 is absent.
    grid: bytes = bytes(8 * GRID_ROWS)
    count: int = 0
    steps: int = 0  # Of an optimizer, which writes two variables at once.
    extra: int | None = None  # A variable that comes and goes.


@dataclasses.dataclass
class Step:
    state: State
    sent: float = -math.inf
    acknowledged: float = math.inf


def numbers(packed):
    return np.frombuffer(packed, np.int64).copy()


def one_number_a_row(matrix):
    assert (matrix == matrix[:, :1]).all(), "a row is torn"
    return matrix[:, 0].astype(np.int64)


class Resources:
    def __init__(self, yard, container, slot, create=False):
        self.yard, self.slot = yard, slot
        self.box = box = yard.container(container)

        def variable(name, shape, dtype):
            return box.variable(name, np.zeros(shape, dtype) if create else None)

        layout = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": WIDTH}
        self.table = box.table(f"table{slot}", **(layout if create else {}))
        self.grid = variable(f"grid{slot}", (GRID_ROWS, GRID_WIDTH), np.int64)
        self.weight = variable(f"weight{slot}", 4, np.float64)
        self.accumulator = variable(f"accumulator{slot}", 4, np.float64)
        self.counter = variable("counter", SLOTS, np.int64)
        self.extra = f"extra{slot}"

    def read(self):
        rows = np.zeros(KEYS, np.int64)
        keys, values = self.table.export()
        rows[keys] = one_number_a_row(values)
        steps = int(self.accumulator.read()[0])
        weight = -np.sum(np.arange(1, steps + 1) ** -0.5)
        assert np.allclose(self.weight.read(), weight, 1e-9), "a weight and its slot disagree"
        names = [info.handle.name for info in self.box.resources()]
        return State(
            rows.tobytes(),
            one_number_a_row(self.grid.read()).tobytes(),
            int(self.counter.read()[self.slot]),
            steps,
            int(self.box.variable(self.extra).read()) if self.extra in names else None,
        )


class Writer:
    """`history` ends with the steps that are in flight, if any."""

    def __init__(self, container, slot, seed):
        self.container, self.slot = container, slot
        self.history = [Step(State(), acknowledged=-math.inf)]
        self.failure = None
        self.writes = 0
        self._random = np.random.default_rng([seed, slot])
        self._stamp = 0

    def start(self, address):
        self._yard = tensoryard.connect(address, timeout=120)
        self._on = Resources(self._yard, self.container, self.slot, create=True)
        self._stopping = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def stop(self, abandon=False):
        """With `abandon`, the call in flight is not sent again."""
        self._stopping = True
        if abandon:
            self._yard.close()
        self._thread.join()
        self._yard.close()

    def _run(self):
        ops = [self._insert] * 6 + [self._add, self._add_twice, self._patch, self._remove] * 2
        ops += [self._scatter_add, self._optimize, self._create_or_delete, self._replace_something]
        try:
            while not self._stopping:
                self._stamp += 1
                ops[self._random.integers(len(ops))](self.history[-1].state)
                self.writes += 1
        except Exception as error:
            if not (self._stopping and isinstance(error, tensoryard.Error)):
                self.failure = error

    def _send(self, call, *changes):
        steps = []
        for change in changes:
            state = dataclasses.replace((steps or self.history)[-1].state, **change)
            steps.append(Step(state, time.monotonic()))
        self.history.extend(steps)
        call()
        for step in steps:
            step.acknowledged = time.monotonic()

    def _keys(self, most):
        return self._random.integers(0, KEYS, self._random.integers(1, most))

    def _store(self, method, rows, keys):
        rows[keys] = self._stamp
        values = np.full((len(keys), WIDTH), self._stamp, np.float32)
        self._send(lambda: method(keys, values), {"rows": rows.tobytes()})

    def _insert(self, state):
        most = 6000 if self._random.random() < 0.05 else 600  # Some records take several chunks.
        self._store(self._on.table.insert, numbers(state.rows), self._keys(most))

    def _remove(self, state):
        rows, keys = numbers(state.rows), self._keys(300)
        rows[keys] = 0
        self._send(lambda: self._on.table.remove(keys), {"rows": rows.tobytes()})

    def _replace_something(self, state):
        if self._random.random() < 0.7:
            return self._add(state)
        if self._random.random() < 0.5:
            return self._store(self._on.table.replace, np.zeros(KEYS, np.int64), self._keys(KEYS))
        value = np.full((GRID_ROWS, GRID_WIDTH), self._stamp)
        self._send(lambda: self._on.grid.assign(value), {"grid": value[:, 0].tobytes()})

    def _patch(self, state):
        grid = numbers(state.grid)
        where = slice(int(self._random.integers(64)), None, int(self._random.integers(1, 64)))
        grid[where] = self._stamp
        self._send(lambda: self._on.grid.__setitem__(where, self._stamp), {"grid": grid.tobytes()})

    def _scatter_add(self, state):
        grid, rows = numbers(state.grid), self._random.integers(0, GRID_ROWS, 8)
        np.add.at(grid, rows, 1)
        self._send(lambda: self._on.grid.scatter_add(rows, 1), {"grid": grid.tobytes()})

    def _add(self, state):
        one = np.eye(SLOTS, dtype=np.int64)[self.slot]
        self._send(lambda: self._on.counter.assign_add(one), {"count": state.count + 1})

    def _add_twice(self, state):
        def call():
            one, counter = np.eye(SLOTS, dtype=np.int64)[self.slot], self._on.counter
            with self._yard.batch() as batch:
                seen = []
                for _ in range(2):
                    seen.append(batch.read(counter))
                    batch.assign_add(counter, one)
            counts = [pending.result()[self.slot] for pending in seen]
            assert counts == [state.count, state.count + 1], "a read saw a later write"

        self._send(call, {"count": state.count + 1}, {"count": state.count + 2})

    def _optimize(self, state):
        def call():
            self._yard.raw_ops.ResourceSparseApplyAdagradV2(
                var=self._on.weight,
                accum=self._on.accumulator,
                lr=np.float64(1),
                epsilon=np.float64(0),
                grad=np.ones(4),
                indices=np.arange(4),
            )

        self._send(call, {"steps": state.steps + 1})

    def _create_or_delete(self, state):
        box, name = self._on.box, self._on.extra
        if state.extra is None:
            self._send(lambda: box.variable(name, self._stamp), {"extra": self._stamp})
        else:
            self._send(lambda: box.delete(name), {"extra": None})
