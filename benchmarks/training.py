"""A training step on many embedding tables: look rows up, then apply Adagrad to them."""

from __future__ import annotations

import contextlib
import statistics
import subprocess
import time
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import redis

import tensoryard
from benchmarks import servers
from benchmarks.report import Report
from benchmarks.session_calls import callable_of
from benchmarks.workload import WIDTH, Keys, Rows
from tools.daemon import Daemon

TABLES, IDS, STEPS_A_TURN = 26, 1024, 8
START = 0.5
ADAGRAD = tensoryard.Adagrad(learning_rate=0.05, initial_accumulator=0.1, epsilon=1e-7)


class Trainer(Protocol):
    """Each call takes a sequence with an entry for each table. Every element starts as START."""

    def look_up(self, ids: Sequence[Keys]) -> Sequence[Rows]: ...

    def update(self, ids: Sequence[Keys], gradients: Sequence[Rows]) -> None: ...


def open_tables(yard: tensoryard.Client, rows: int) -> list[tensoryard.Table]:
    tables = [
        yard.container("bench").table(
            f"table {i}",
            key_dtype="int64",
            value_dtype="float32",
            value_shape=[WIDTH],
            initializer=tensoryard.Constant(START),
            optimizer=ADAGRAD,
        )
        for i in range(TABLES)
    ]
    for table in tables:
        table.lookup(np.arange(rows))
    return tables


class YardTrainer:
    def __init__(self, address: str, rows: int) -> None:
        self._yard = tensoryard.connect(address)
        self._tables = open_tables(self._yard, rows)

    def look_up(self, ids: Sequence[Keys]) -> Sequence[Rows]:
        with self._yard.batch() as batch:
            found = list(map(batch.lookup, self._tables, ids))
        return [each.result() for each in found]

    def update(self, ids: Sequence[Keys], gradients: Sequence[Rows]) -> None:
        with self._yard.batch() as batch:
            for arguments in zip(self._tables, ids, gradients, strict=True):
                batch.apply_gradients(*arguments)


class RedisTrainer:
    """A value is a row and then its accumulator, so that a step is one read and one write."""

    def __init__(self, address: str, rows: int) -> None:
        self._redis = redis.Redis(unix_socket_path=address.removeprefix("unix:"))
        fresh = np.tile(
            np.repeat(np.array([START, ADAGRAD.initial_accumulator], np.float32), WIDTH), (rows, 1)
        )
        for table in range(TABLES):
            self._redis.execute_command("MSET", *self._pairs(table, np.arange(rows), fresh))

    @staticmethod
    def _keys(table: int, ids: Keys) -> Any:
        return (ids * TABLES + table).view("V8").tolist()

    def _pairs(self, table: int, ids: Keys, values: Rows) -> list[Any]:
        words: list[Any] = [None] * (2 * len(ids))
        words[::2], words[1::2] = (
            self._keys(table, ids),
            values.view(f"V{8 * WIDTH}").ravel().tolist(),
        )
        return words

    def look_up(self, ids: Sequence[Keys]) -> Sequence[Rows]:
        pipeline = self._redis.pipeline(transaction=False)
        for table, keys in enumerate(ids):
            pipeline.execute_command("MGET", *self._keys(table, keys))
        self._read = [
            np.frombuffer(b"".join(found), np.float32).reshape(-1, 2 * WIDTH)
            for found in pipeline.execute()
        ]
        return [values[:, :WIDTH] for values in self._read]

    def update(self, ids: Sequence[Keys], gradients: Sequence[Rows]) -> None:
        pipeline = self._redis.pipeline(transaction=False)
        for table, (keys, given, read) in enumerate(zip(ids, gradients, self._read, strict=True)):
            distinct, first, places = np.unique(keys, return_index=True, return_inverse=True)
            sums, values = given[first], read[first]
            repeats = first[places] != np.arange(len(keys))
            np.add.at(sums, places[repeats], given[repeats])
            values[:, WIDTH:] += sums * sums
            values[:, :WIDTH] -= (
                ADAGRAD.learning_rate * sums / (np.sqrt(values[:, WIDTH:]) + ADAGRAD.epsilon)
            )
            pipeline.execute_command("MSET", *self._pairs(table, distinct, values))
        pipeline.execute()


class TensorFlowTrainer:
    """Dense variables on a `ps` task, with the ops that its sparse Adagrad runs there."""

    def __init__(self, port: int, rows: int) -> None:
        import tensorflow as tf

        with tf.Graph().as_default():
            ids = [tf.compat.v1.placeholder(tf.int64, [None]) for _ in range(TABLES)]
            gradients = [tf.compat.v1.placeholder(tf.float32, [None, WIDTH]) for _ in ids]
            found, updates = [], []
            for keys, given in zip(ids, gradients, strict=True):
                table, accumulator = (
                    tf.Variable(tf.fill([rows, WIDTH], x))
                    for x in (START, ADAGRAD.initial_accumulator)
                )
                distinct, places = tf.unique(keys)
                found.append(table.sparse_read(keys))
                updates.append(
                    tf.raw_ops.ResourceSparseApplyAdagradV2(
                        var=table.handle,
                        accum=accumulator.handle,
                        lr=ADAGRAD.learning_rate,
                        epsilon=ADAGRAD.epsilon,
                        grad=tf.math.unsorted_segment_sum(given, places, tf.size(distinct)),
                        indices=distinct,
                    )
                )
            self.session = tf.compat.v1.Session(f"grpc://127.0.0.1:{port}")
            self.session.run(tf.compat.v1.global_variables_initializer())
            self._update = callable_of(self.session, tf.group(updates), ids + gradients)
        self._look_up = callable_of(self.session, found, ids)

    def look_up(self, ids: Sequence[Keys]) -> Sequence[Rows]:
        rows: Sequence[Rows] = self._look_up(*ids)
        return rows

    def update(self, ids: Sequence[Keys], gradients: Sequence[Rows]) -> None:
        self._update(*ids, *gradients)


def race(trainers: dict[str, Trainer], rows: int, rounds: int) -> dict[str, list[float]]:
    """Median milliseconds to look up, to update, and for both. All must read the same rows."""
    random = np.random.default_rng(1)
    gradients = list(random.standard_normal((TABLES, IDS, WIDTH), np.float32))
    times: dict[str, list[tuple[float, ...]]] = {name: [] for name in trainers}
    for _ in range(rounds):
        steps = random.integers(0, rows, (STEPS_A_TURN + 1, TABLES, IDS))
        last_rows = []
        for name, trainer in trainers.items():
            for step, ids in enumerate(map(list, steps)):
                start = time.perf_counter()
                found = trainer.look_up(ids)
                middle = time.perf_counter()
                trainer.update(ids, gradients)
                end = time.perf_counter()
                if step > 0:  # The first warms up.
                    times[name].append((middle - start, end - middle, end - start))
            last_rows.append(np.stack(found))
            if not np.allclose(last_rows[-1], last_rows[0], atol=1e-4):
                raise RuntimeError(f"{name} has trained other rows than the first contestant")
    return {
        name: [1e3 * statistics.median(part) for part in zip(*steps, strict=True)]
        for name, steps in times.items()
    }


def run(report: Report, total_rows: int, rounds: int) -> None:
    rows = total_rows // TABLES
    with contextlib.ExitStack() as stack:
        memory, journal = (
            stack.enter_context(Daemon(f"--durability={level}")).address
            for level in ("memory", "journal")
        )
        tensorflow = TensorFlowTrainer(stack.enter_context(servers.tensorflow_server()).port, rows)
        stack.callback(tensorflow.session.close)
        trainers: dict[str, Trainer] = {
            "tensoryard, `memory`": YardTrainer(memory, rows),
            "tensoryard, `journal`": YardTrainer(journal, rows),
            "Redis": RedisTrainer(stack.enter_context(servers.redis_server()).unix_address, rows),
            "TensorFlow": tensorflow,
        }
        medians = race(trainers, rows, rounds)
    add = report.table("Training", "", "Lookup", "Update", "Step", "Times the first")
    ours, _, redis_step, tensorflow_step = (parts[-1] for parts in medians.values())
    for name, parts in medians.items():
        add(name, *(f"{part:.1f}" for part in parts), f"{parts[-1] / ours:.1f}x")
    report.at_least(5, "A training step, times Redis", redis_step / ours)
    report.at_least(1.7, "A training step, times a TensorFlow `ps`", tensorflow_step / ours)

    output = subprocess.check_output([servers.PROGRAMS / "row_kernels"], text=True)
    columns, *lines = (line.split("\t") for line in output.splitlines())
    add = report.table("Row kernels", *columns)
    for cells in lines:
        add(*cells)
