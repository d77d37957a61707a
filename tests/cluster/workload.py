"""Clients that record what they ask of a cluster, and what they are told."""

import itertools
import json
import random
import re
import subprocess
import threading
import time
from collections import Counter

import numpy as np

import tensoryard
from tensoryard import data
from tests.support.direct_client import PATIENCE, connect_to_one
from tests.support.flow import Flow
from tools.daemon import ROOT

CHECKER = ROOT / "out/tools/linearizable"
ROWS, VARIABLES, COUNTERS, IMPORTED, MAPS = 48, 6, 4096, 64, 3
PROMPTS, LEASE = 1 << 16, 3600


def check_history(operations):
    """Each is an object, a kind, a value, and the times of its call and its return."""
    fields = "Object", "Kind", "Value", "Call", "Return"
    lines = "\n".join(json.dumps(dict(zip(fields, each, strict=True))) for each in operations)
    return subprocess.run([CHECKER], input=lines, capture_output=True, text=True)


def expect_a_bad_disk(error):
    """A snapshot or a rollback needs the disks of primaries and of standbys, and may not wait."""
    if not re.search("disk|Input/output error|No space left", str(error)):
        raise error


class Objects:
    def __init__(self, yard):
        box = yard.container("faults")
        # A gradient of -1 adds 1, and float32 holds all the sums exactly.
        counting = {
            "key_dtype": "int64",
            "value_dtype": "float32",
            "value_shape": 1,
            "initializer": tensoryard.Constant(0),
            "optimizer": tensoryard.SGD(1.0),
            "sharded": True,
        }
        self.rows = box.table("rows", **counting)
        self.counters = box.table("counters", **counting, memory_bytes=32 << 10)
        self.imported = box.table("imported", key_dtype="int64", value_dtype="int64", sharded=True)
        self.variables = [box.variable(f"v{i}", np.int64(0)) for i in range(VARIABLES)]
        self.maps = [box.staging_map(f"m{i}", ["int64"]) for i in range(MAPS)]
        self.box = box
        self.prompts = box.dataset("flow/prompts", data.range(PROMPTS))
        self.staged = box.staging_map("flow/staged", ["int64"])
        self.staged_count = box.variable("flow/staged-count", np.int64(0))
        self.done = box.table("flow/done", **counting | {"sharded": False})


class Workload:
    """No call may fail, so that the counts must come out exactly."""

    def __init__(self, address, forwarders, seed):
        self.history, self.failures = [], []
        self.write_times = []  # When each write to every shard, by a client that routes, returned.
        self._added = np.zeros(COUNTERS, np.int64)
        self._put, self._taken = Counter(), Counter()
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._own = Objects(tensoryard.connect(address, timeout=PATIENCE))
        direct = [Objects(tensoryard.connect(address, timeout=PATIENCE)) for _ in range(2)]
        forwarded = [Objects(connect_to_one(each)) for each in forwarders]
        jobs = [(self._use_anything, each, 0.02) for each in direct + direct + forwarded]
        jobs += [(self._count_everywhere, self._own, 0.02), (self._import, direct[0], 1.5)]
        yard = tensoryard.connect(address, timeout=PATIENCE)
        self._flows = [Flow(yard, name, PATIENCE) for name in ("flow-small", "flow-large")]
        for flow in self._flows:
            flow.on_refusal = expect_a_bad_disk
            jobs.append((Flow.step, flow, 0.5))
        self._threads = [
            threading.Thread(
                target=self._repeat, args=(*job, random.Random(f"{seed} {i}")), daemon=True
            )
            for i, job in enumerate(jobs)
        ]
        for thread in self._threads:
            thread.start()

    def _repeat(self, step, objects, pause, chance):
        try:
            while not self._stop.wait(chance.uniform(0, 2 * pause)):
                step(objects, chance)
        except Exception as error:
            self.failures.append(error)

    def _record(self, names, kind, call, values=None):
        start = time.monotonic_ns()
        result = call()
        end = time.monotonic_ns()
        values = np.ravel(result) if values is None else values
        self.history.extend(
            (name, kind, int(value), start, end) for name, value in zip(names, values, strict=True)
        )

    def _use_anything(self, objects, chance):
        steps = [self._use_rows, self._use_variable, self._read_import, self._stage, self._count]
        chance.choices([*steps, self._pass_on], [4, 3, 1, 1, 1, 1])[0](objects, chance)

    def _use_rows(self, objects, chance):
        keys = chance.sample(range(ROWS), 3)
        names, rows = [f"row {key}" for key in keys], objects.rows
        kind = chance.choice(["read", "read", "write", "add"])
        values = np.float32([[chance.randrange(1, 10_000)] for _ in keys])
        if kind == "read":
            self._record(names, kind, lambda: rows.find(keys))
        elif kind == "write":
            self._record(names, kind, lambda: rows.insert(keys, values), values.ravel())
        else:
            self._record(names, kind, lambda: rows.apply_gradients(keys, -values), values.ravel())

    def _use_variable(self, objects, chance):
        variable = chance.choice(objects.variables)
        names, value = [variable.handle.name], chance.randrange(1, 10**9)
        kind = chance.choice(["read", "read", "write", "add"])
        if kind == "read":
            self._record(names, kind, variable.read)
        else:
            change = variable.assign if kind == "write" else variable.assign_add
            self._record(names, kind, lambda: change(value), [value])

    def _import(self, objects, chance):
        """All rows of an import are one object, so it must appear on every shard at once."""
        value = next(self._numbers)
        keys, values = np.arange(IMPORTED), np.full(IMPORTED, value)
        self._record(["import"], "write", lambda: objects.imported.replace(keys, values), [value])

    def _read_import(self, objects, chance):
        self._record(
            ["import"], "read", lambda: objects.imported.find([chance.randrange(IMPORTED)])
        )

    def _count(self, objects, chance):
        keys = chance.sample(range(COUNTERS), 64)
        objects.counters.apply_gradients(keys, np.full((len(keys), 1), -1, np.float32))
        with self._lock:
            self._added[keys] += 1

    def _count_everywhere(self, objects, chance):
        self._count(objects, chance)
        self.write_times.append(time.monotonic())

    def _stage(self, objects, chance):
        """It puts before it takes, so there is always a tuple unless one has been lost."""
        staged, key = chance.choice(objects.maps), next(self._numbers)
        staged.put(key, [key], timeout=PATIENCE)
        (taken,) = staged.pop(timeout=PATIENCE).values()
        with self._lock:
            self._put[key] += 1
            self._taken[int(taken)] += 1

    def _pass_on(self, objects, chance):
        """Moves one prompt from unread to staged, and one from staged to done."""
        prompt = objects.prompts.take("job", lease=LEASE, timeout=PATIENCE)
        with objects.box.transaction(timeout=PATIENCE) as t:
            t.ack(prompt)
            t.put(objects.staged, prompt.value, [prompt.value])
            t.assign_add(objects.staged_count, 1)
        item = objects.staged.take(lease=LEASE, timeout=PATIENCE)
        with objects.box.transaction() as t:
            t.ack(item)
            t.assign_sub(objects.staged_count, 1)
            t.apply_gradients(objects.done, [item.key], [[-1]])
        with objects.box.transaction() as t:
            read = t.raw_ops.DatasetJobs(dataset=objects.prompts).acknowledged
            staged, done = (
                t.read(objects.staged_count),
                t.raw_ops.LookupTableSizeV2(table_handle=objects.done),
            )
        assert read.result().sum() == staged.result() + done.result(), "a prompt is in two places"

    def finish(self):
        """Fails unless all is as it must be, and gives the checker's verdict."""
        self._stop.set()
        for thread in self._threads:
            thread.join()
        if self.failures:
            raise self.failures[0]
        own = self._own
        self._record(
            [f"row {key}" for key in range(ROWS)], "read", lambda: own.rows.find(np.arange(ROWS))
        )
        for variable in own.variables:
            self._record([variable.handle.name], "read", variable.read)
        np.testing.assert_array_equal(own.counters.find(np.arange(COUNTERS))[:, 0], self._added)
        assert len(own.counters) == np.count_nonzero(self._added)
        assert self._put == self._taken, (self._put - self._taken, self._taken - self._put)
        assert [len(staged) for staged in own.maps] == [0] * MAPS
        prompts, times = own.done.export()
        assert len(prompts) == sum(job.acknowledged for job in own.prompts.jobs().values())
        assert (times == 1).all()
        assert len(own.staged) == own.staged_count.read() == 0
        for flow in self._flows:
            flow.check()
        verdict = check_history(self.history)
        assert verdict.returncode == 0, verdict.stdout + verdict.stderr
        return (
            f"{verdict.stdout.strip()}; {self._added.sum()} increments, "
            f"{self._put.total()} tuples and {len(prompts)} prompts are each there once; "
            f"{dict(sum((flow.counts for flow in self._flows), Counter()))}"
        )
