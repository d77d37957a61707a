"""A thread that writes at random, and keeps a model of every state that it has passed through."""

import dataclasses
import math
import threading
import time
import typing

import numpy as np

import tensoryard
from tensoryard import data

KEYS, WIDTH = 8192, 64  # The table and the grid each get a dump file of several pages.
GRID_ROWS, GRID_WIDTH = 512, 512
SLOTS = 8  # Of the counter that a container's writers share.
TUPLES, TUPLE_WIDTH = 40, 4096  # Enough of them for a dump file too.
LEASE = 86400  # No lease runs out, since the model has no clock.
PART = 3000
TRAINED_KEYS = 256


class Staged(typing.NamedTuple):
    key: int
    state: str
    attempts: int = 0


@dataclasses.dataclass(frozen=True)
class State:
    """All of one writer's resources. Each row is one number repeated, so that a torn row shows."""

    rows: bytes = bytes(8 * KEYS)  # By key. 0 is absent.
    grid: bytes = bytes(8 * GRID_ROWS)
    trained: bytes = bytes(8 * TRAINED_KEYS)  # How many gradient steps each row of a table has had.
    count: int = 0
    steps: int = 0  # Of an optimizer, which writes two variables at once.
    extra: int | None = None  # A variable that comes and goes.
    tuples: frozenset = frozenset()  # Of Staged.
    parts: int = 0  # That a quantile stream has had since its flush, each with PART values.
    highest: float | None = None  # Of those values.
    boundary: float | None = None
    job: tuple[int, int] | None = None  # A dataset's acknowledged and leased elements.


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
        # One writer of each durability has tiered tables, with a tenth of their rows in memory.
        tiers = [
            {"memory_bytes": count * 40} if slot >= 2 else {} for count in (KEYS, TRAINED_KEYS)
        ]
        self.table = box.table(f"table{slot}", **(layout | tiers[0] if create else {}))
        rules = {
            "initializer": tensoryard.Constant(0),
            "optimizer": tensoryard.Adagrad(1, initial_accumulator=1),
        }
        self.trained = box.table(f"trained{slot}", **(layout | rules | tiers[1] if create else {}))
        self.grid = variable(f"grid{slot}", (GRID_ROWS, GRID_WIDTH), np.int64)
        self.weight = variable(f"weight{slot}", 4, np.float64)
        self.accumulator = variable(f"accumulator{slot}", 4, np.float64)
        self.counter = variable("counter", SLOTS, np.int64)
        self.extra = f"extra{slot}"
        components = {"data": "int64", "label": "string"} if create else None
        self.map = box.staging_map(f"map{slot}", components, ordered=slot < 2, max_attempts=2)
        self.stream = box.quantile_stream(f"stream{slot}", 1 if create else None)
        self.dataset = box.dataset(f"dataset{slot}", data.range(1 << 40) if create else None)

    def _read_tuples(self):
        found, total = set(), 0
        for state in ("incomplete", "ready", "leased", "failed"):
            for item in self.map.scan(state):
                assert np.array_equal(item["data"], np.full(TUPLE_WIDTH, item.key)), (
                    "a tuple is torn"
                )
                found.add(Staged(item.key, state, item.attempts))
                total += item["data"].nbytes + 25 * len(item.keys() & {"label"})
        stats = self.map.stats()
        assert stats.tuple_bytes + stats.failed_bytes == total, "a map's bytes are miscounted"
        return frozenset(found)

    def _read_trained(self):
        keys, rows, slots = self.trained.export_with_slots()
        steps = np.zeros(TRAINED_KEYS, np.int64)
        steps[keys] = one_number_a_row(slots) - 1
        after = -np.cumsum(np.append(0, np.arange(2, steps.max() + 2) ** -0.5))
        assert np.allclose(rows.T, after[steps[keys]], 1e-3), "a row and its slots disagree"
        return steps.tobytes()

    def _read_stream(self):
        stats, parts = self.stream.stats(), self.stream.describe().state["parts"]
        counts = stats.count, stats.weight, stats.nan_count
        assert counts == (parts * PART, parts * PART, parts), "a part is torn, or counts twice"
        highest = self.stream.quantiles(1).item() if parts else None
        return parts, highest, max(self.stream.boundaries()[0], default=None)

    def read(self):
        rows = np.zeros(KEYS, np.int64)
        keys, values = self.table.export()
        rows[keys] = one_number_a_row(values)
        assert len(self.table) == len(keys), "a table's rows are miscounted"
        steps = int(self.accumulator.read()[0])
        weight = -np.sum(np.arange(1, steps + 1) ** -0.5)
        assert np.allclose(self.weight.read(), weight, 1e-9), "a weight and its slot disagree"
        names = [info.handle.name for info in self.box.resources()]
        job = self.dataset.jobs().get("job")
        return State(
            rows.tobytes(),
            one_number_a_row(self.grid.read()).tobytes(),
            self._read_trained(),
            int(self.counter.read()[self.slot]),
            steps,
            int(self.box.variable(self.extra).read()) if self.extra in names else None,
            self._read_tuples(),
            *self._read_stream(),
            job and (job.acknowledged, job.leased),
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
        ops += [self._put, self._take, self._end_lease] * 2 + [
            self._add_part,
            self._advance_job,
            self._train,
            self._transact,
        ] * 2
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

    def _gradients(self, state):
        """Gives keys, their gradients, and the state's `trained` after that step."""
        steps, keys = numbers(state.trained), self._random.permutation(TRAINED_KEYS)[:32]
        steps[keys] += 1
        return keys, np.ones((len(keys), WIDTH), np.float32), steps.tobytes()

    def _train(self, state):
        keys, gradients, trained = self._gradients(state)
        self._send(lambda: self._on.trained.apply_gradients(keys, gradients), {"trained": trained})

    def _transact(self, state):
        """Changes every kind at once. A leased element becomes a tuple, and a tuple is done."""
        on, key, done = self._on, self._stamp, self._pick(state, "leased")
        acknowledged, leased = state.job or (0, 0)
        if not leased or len(state.tuples) >= TUPLES:
            return self._advance_job(state)
        rows, keys, grid = numbers(state.rows), self._keys(600), numbers(state.grid)
        rows[keys] = key
        grid[key % GRID_ROWS] += 2
        trained_keys, gradients, trained = self._gradients(state)
        held = [found for found in on.map.scan("leased") if done and found.key == done.key]

        def call():
            with on.box.transaction() as t:
                t.raw_ops.DatasetJobAck(dataset=on.dataset, job="job", reader=1)
                t.raw_ops.StagingMapAck(map=on.map, leases=[item.lease_id for item in held])
                t.put(on.map, key, {"data": np.full(TUPLE_WIDTH, key)})
                t.put(on.map, key, {"label": "x"})
                t.insert(on.table, keys, np.full((len(keys), WIDTH), key, np.float32))
                t.apply_gradients(on.trained, trained_keys, gradients)
                for _ in range(2):
                    t.scatter_add(on.grid, [key % GRID_ROWS], 1)
                t.assign_add(on.counter, np.eye(SLOTS, dtype=np.int64)[self.slot])
                counts = t.read(on.counter)
                values = np.append(key - np.arange(PART) / PART, np.nan)
                t.raw_ops.QuantileStreamAdd(stream=on.stream, values=values, part=key)
            assert counts.result()[self.slot] == state.count + 1, "a transaction ran twice"

        change = {
            "job": (acknowledged + 1, 0),
            "tuples": state.tuples - {done} | {Staged(key, "ready")},
            "rows": rows.tobytes(),
            "trained": trained,
            "grid": grid.tobytes(),
            "count": state.count + 1,
            "parts": state.parts + 1,
            "highest": key,
        }
        self._send(call, change)

    def _create_or_delete(self, state):
        box, name = self._on.box, self._on.extra
        if state.extra is None:
            self._send(lambda: box.variable(name, self._stamp), {"extra": self._stamp})
        else:
            self._send(lambda: box.delete(name), {"extra": None})

    def _pick(self, state, *wanted):
        found = sorted(item for item in state.tuples if item.state in wanted)
        return found[self._random.integers(len(found))] if found else None

    def _move(self, call, state, before, after):
        self._send(call, {"tuples": (state.tuples - {before} | {after}) - {None}})

    def _put(self, state):
        staged, key, chance = self._on.map, self._stamp, self._random.random()
        if len(state.tuples) >= TUPLES:
            return (
                self._take(state)
                if chance < 0.95
                else self._send(staged.clear, {"tuples": frozenset()})
            )
        if chance < 0.4 and (half := self._pick(state, "incomplete")):
            whole = half._replace(state="ready")
            return self._move(lambda: staged.put(half.key, {"label": "x"}), state, half, whole)
        values = {"data": np.full(TUPLE_WIDTH, key)} | ({"label": "x"} if chance < 0.7 else {})
        added = Staged(key, "ready" if "label" in values else "incomplete")
        self._move(lambda: staged.put(key, values), state, None, added)

    def _take(self, state):
        staged, item = self._on.map, self._pick(state, "ready", "failed")
        if item is None:
            return self._add(state)
        if item.state == "failed":
            return self._move(
                lambda: staged.requeue(item.key), state, item, Staged(item.key, "ready")
            )
        leased = (
            Staged(item.key, "leased", item.attempts + 1) if self._random.random() < 0.8 else None
        )

        def call():
            taken = staged.take(item.key, lease=LEASE) if leased else staged.pop(item.key)
            assert (taken["data"] == item.key).all(), "a take gave another tuple"

        self._move(call, state, item, leased)

    def _end_lease(self, state):
        item = self._pick(state, "leased")
        if item is None:
            return self._put(state)
        (held,) = (found for found in self._on.map.scan("leased") if found.key == item.key)
        if self._random.random() < 0.5:
            return self._move(held.ack, state, item, None)
        self._move(
            held.release,
            state,
            item,
            item._replace(state="ready" if item.attempts < 2 else "failed"),
        )

    def _add_part(self, state):
        stream, part = self._on.stream, self._stamp
        values = np.append(part - np.arange(PART) / PART, np.nan)

        def flush():
            assert stream.flush(1, forget_parts=True)[0].tolist() == [state.highest], (
                "a flush ran twice"
            )

        def add():
            assert stream.add(values, part=part), "a retry was taken for a repeat"

        if state.parts and self._random.random() < 0.1:
            self._send(flush, {"parts": 0, "highest": None, "boundary": state.highest})
        else:
            self._send(add, {"parts": state.parts + 1, "highest": part})
            # Only after that step counts as acknowledged, since a power cut may take it back.
            assert not stream.add(values, part=part), "a part counted twice"

    def _advance_job(self, state):
        ops, who = self._yard.raw_ops, {"dataset": self._on.dataset, "job": "job", "reader": 1}
        done, leased = state.job or (0, 0)

        def take(count):
            page = ops.DatasetJobTake(**who, ticket=self._stamp, max_elements=count, lease=LEASE)
            assert page.indices.tolist() == [done] * count, "a job skipped or repeated an element"

        def acknowledge():
            assert not len(ops.DatasetJobAck(**who, indices=[done])), "a lease was lost"

        if state.job is None:
            self._send(lambda: take(0), {"job": (0, 0)})
        elif leased:
            self._send(acknowledge, {"job": (done + 1, 0)})
        else:
            self._send(lambda: take(1), {"job": (done, 1)})
