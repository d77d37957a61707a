"""Random ops on every kind of resource, to add to a batch or a transaction."""

import numpy as np

import tensoryard
from tensoryard import data
from tests.support.arrays import bits

KEYS, ROWS, WIDTH = 12, 6, 3


class Kinds:
    """One resource of each kind and setting, all on one shard. No op here ever waits."""

    def __init__(self, box):
        rows = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": WIDTH}
        rules = {"initializer": tensoryard.Normal(seed=1), "optimizer": tensoryard.Adam(0.1)}
        self.trained = [
            box.table("k/plain", **rows, **rules),
            box.table("k/capped", **rows, **rules, max_rows=KEYS),
            box.table("k/admitting", **rows, **rules, admit_after=3),
        ]
        self.words = box.table("k/words", key_dtype="string", value_dtype="string")
        self.grid = box.variable("k/grid", np.zeros((ROWS, WIDTH), np.float32))
        self.names = box.variable("k/names", ["x"] * ROWS)
        self.map = box.staging_map("k/map", {"a": "int64", "b": "string"})
        self.stream = box.quantile_stream("k/stream", 1)
        self.dataset = box.dataset("k/dataset", data.range(5))

    def add_op(self, to, seed):
        """Adds the op that `seed` decides, and gives its pending results."""
        random = np.random.default_rng(seed)
        adders = [self._table] * 3 + [self._words, self._grid, self._grid, self._names]
        adders += [self._map, self._map, self._stream, self._job]
        choices = adders[random.integers(len(adders))](to, random)
        pending = choices[random.integers(len(choices))]()
        return list(pending) if isinstance(pending, tuple) else [pending] * (pending is not None)

    def _table(self, to, random):
        table, keys = self.trained[random.integers(3)], random.integers(0, KEYS, (2, 2))
        rows = random.normal(size=(2, 2, WIDTH)).astype(np.float32)
        return [
            lambda: to.insert(table, keys, rows),
            lambda: to.remove(table, keys),
            lambda: to.find(table, keys, -1),
            lambda: to.find(table, keys, combiner="mean"),
            lambda: to.contains(table, keys),
            lambda: to.lookup(table, keys),
            lambda: to.lookup(table, keys, combiner="sum"),
            lambda: to.apply_gradients(table, keys, rows),
            lambda: to.raw_ops.LookupTableSizeV2(table_handle=table),
            lambda: to.raw_ops.LookupTableImportV2(table_handle=table, keys=keys, values=rows),
        ]

    def _words(self, to, random):
        keys = [f"key {i}" * 4 for i in random.integers(0, 4, 2)]
        values = ["word" * int(i) for i in random.integers(0, 20, 2)]
        return [
            lambda: to.insert(self.words, keys, values),
            lambda: to.remove(self.words, keys[:1]),
            lambda: to.find(self.words, keys, "none"),
        ]

    def _grid(self, to, random):
        grid, rows = self.grid, random.integers(0, ROWS, 3)
        value = random.normal(size=(ROWS, WIDTH)).astype(np.float32)
        return [
            lambda: to.assign(grid, value[0], np.s_[1::2]),
            lambda: to.assign(grid, value[0, 0], (rows, [0, 1, 2])),
            lambda: to.raw_ops.AssignVariableOp(resource=grid, value=value),
            lambda: to.assign_add(grid, value),
            lambda: to.scatter_add(grid, rows, value[:3]),
            lambda: to.scatter_add(grid, rows, value[3:]),
            lambda: to.read(grid),
            lambda: to.read(grid, np.s_[::-2, 1]),
            lambda: to.read(grid, rows),
        ]

    def _names(self, to, random):
        rows, name = random.integers(0, ROWS, 2), "name" * int(random.integers(20))
        return [
            lambda: to.assign(self.names, name, rows),
            lambda: to.assign(self.names, name, np.s_[::2]),
            lambda: to.read(self.names),
            lambda: to.read(self.names, rows),
        ]

    def _map(self, to, random):
        key, ops, staged = int(random.integers(4)), to.raw_ops, self.map

        def take_and(verb):
            taken = ops.StagingMapTake(map=staged, at_most=2, within=0.0, lease=60.0)
            getattr(ops, f"StagingMap{verb}")(map=staged, leases=taken.leases)
            return taken[:-1]  # Lease ids come from the clock.

        return [
            lambda: to.put(staged, key, {"a": key}, exist_ok=True),
            lambda: to.put(staged, key, {"b": "text"}, exist_ok=True),
            lambda: to.put(staged, key, {"a": -key, "b": ""}, exist_ok=True),
            lambda: take_and("Ack"),
            lambda: take_and("Release"),
            lambda: ops.StagingMapTake(map=staged, within=0.0),
            lambda: ops.StagingMapScan(map=staged, state="incomplete"),
            lambda: ops.StagingMapDiscard(map=staged, keys=[key]),
        ]

    def _stream(self, to, random):
        ops, stream = to.raw_ops, self.stream

        def add_part(part):
            return ops.QuantileStreamAdd(stream=stream, values=np.arange(5.0) + part, part=part)

        def add_and_read():
            ops.QuantileStreamAdd(stream=stream, values=random.normal(size=9))
            return ops.QuantileStreamQuantiles(stream=stream, probabilities=[0.1, 0.5])

        return [
            lambda: add_part(int(random.integers(3))),
            add_and_read,
        ]

    def _job(self, to, random):
        ops = to.raw_ops

        def start_and_delete():
            ops.DatasetJobTake(dataset=self.dataset, job="j", reader=1, ticket=1, epoch=3)
            jobs = ops.DatasetJobs(dataset=self.dataset)
            ops.DatasetJobDelete(dataset=self.dataset, job="j")
            return jobs

        return [start_and_delete, lambda: ops.DatasetJobs(dataset=self.dataset)]


def results_of(pendings):
    """Bit for bit, so that `==` compares them."""

    def plain(value):
        if isinstance(value, list):
            return [plain(item) for item in value]
        return None if value is None else bits(np.asarray(value))

    return [plain(pending.result()) for pending in pendings]


def check_against_batches(yard, seed, rounds):
    """Transactions must give what batches do in a twin container, and a failed one must do nothing.

    Returns the two containers.
    """
    random = np.random.default_rng(seed)
    boxes = yard.container("batched"), yard.container("box")
    batched, transacted = map(Kinds, boxes)
    for _ in range(rounds):
        seeds = random.integers(1 << 30, size=random.integers(1, 25))
        doomed = boxes[1].transaction()
        for each in random.integers(1 << 30, size=10):
            transacted.add_op(doomed, each)
        doomed.expect(transacted.names, "never")
        try:
            doomed.run()
        except tensoryard.AbortedError:
            pass
        else:
            raise AssertionError("the expectation held")
        with yard.batch() as batch:
            expected = [pending for each in seeds for pending in batched.add_op(batch, each)]
        with boxes[1].transaction() as t:
            found = [pending for each in seeds for pending in transacted.add_op(t, each)]
        assert results_of(found) == results_of(expected)
    return boxes
