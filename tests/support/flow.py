"""A small job with snapshots and rollbacks, for the tests that inject faults under it."""

import collections
import contextlib
import random
import threading
import typing

import numpy as np

import tensoryard
from tensoryard import data

LEASE = 86400
# The ballast fills over half of this quota, so a rollback of the large flow works in place.
LARGE_QUOTA = "--quota=flow-large=8MiB"
LARGE_BALLAST, SMALL_BALLAST = 5 << 17, 16
SPREAD_KEYS = np.arange(64)


class FlowState(typing.NamedTuple):
    read: int = 0  # The first `read` prompts are no longer unread.
    staged: frozenset = frozenset()
    done: frozenset = frozenset()
    stamp: int = 0  # What the ballast and the sharded table hold.


class Flow:
    """Moves prompts from unread to staged to done, takes snapshots and rolls back to them.

    One thread drives it, so `state` says exactly what the container must hold between two steps.
    """

    def __init__(self, yard, container, timeout=None):
        self.box = box = yard.container(container)
        self.state = FlowState()
        self.counts = collections.Counter()
        self._timeout, self._saved = timeout, {}
        layout = {"key_dtype": "int64", "value_dtype": "int64"}
        self._prompts = box.dataset("run/prompts", data.range(1 << 30))
        self._staged = box.staging_map("run/staged", ["int64"])
        self._done = box.table("run/done", **layout)
        self._spread = box.table("spread", **layout, sharded=True)
        size = LARGE_BALLAST if container == "flow-large" else SMALL_BALLAST
        names = [info.handle.name for info in box.resources()]
        zeros = None if "run/ballast" in names else np.zeros(size, np.int64)
        self._ballast = box.variable("run/ballast", zeros)

    def read(self):
        """Fails unless each prompt is in exactly one of unread, staged and done."""
        job = self._prompts.jobs().get("job")
        read = job.acknowledged if job else 0
        staged = [item.key for state in ("ready", "leased") for item in self._staged.scan(state)]
        done = self._done.export()[0].tolist()
        assert sorted(staged + done) == list(range(read)), "a prompt is lost, or in two places"
        (stamp,) = set(self._ballast[::4096].tolist())
        return FlowState(read, frozenset(staged), frozenset(done), stamp)

    def step(self, chance):
        steps = self._stage, self._finish, self._stamp, self._snapshot, self._roll_back
        chance.choices(steps, [4, 3, 1, 1, 1])[0](chance)

    def check(self):
        assert self.read() == self.state
        assert (self._spread.find(SPREAD_KEYS) == self.state.stamp).all()

    def _stage(self, chance):
        prompt = self._prompts.take("job", lease=LEASE, timeout=self._timeout)
        assert prompt.index == self.state.read
        with self.box.transaction(timeout=self._timeout) as t:
            t.ack(prompt)
            t.put(self._staged, prompt.index, [prompt.value])
        staged = self.state.staged | {prompt.index}
        self.state = self.state._replace(read=prompt.index + 1, staged=staged)

    def _finish(self, chance):
        if not self.state.staged:
            return
        key = chance.choice(sorted(self.state.staged))
        item = self._staged.take(key, lease=LEASE, timeout=self._timeout)
        with self.box.transaction() as t:
            t.ack(item)
            t.insert(self._done, [key], [1])
        staged, done = self.state.staged - {key}, self.state.done | {key}
        self.state = self.state._replace(staged=staged, done=done)

    def _stamp(self, chance):
        stamp = chance.randrange(1, 1 << 30)
        self._ballast[::4096] = stamp
        self._spread.insert(SPREAD_KEYS, np.full(len(SPREAD_KEYS), stamp))
        self.state = self.state._replace(stamp=stamp)

    def _snapshot(self, chance):
        name = f"s{self.counts['snapshots'] + self.counts['refused snapshots']}"
        try:
            self.box.snapshot(name)
        except tensoryard.Error as error:
            self.on_refusal(error)
            self.counts["refused snapshots"] += 1
            with contextlib.suppress(tensoryard.NotFoundError):
                self.box.delete_snapshot(name)
            return
        self.counts["snapshots"] += 1
        self._saved[name] = self.state
        if len(self._saved) > 3:
            oldest = next(iter(self._saved))
            self.box.delete_snapshot(oldest)
            del self._saved[oldest]
        assert [info.name for info in self.box.snapshots()] == list(self._saved)

    def _roll_back(self, chance):
        if not self._saved:
            return
        name = chance.choice(list(self._saved))
        try:
            self.box.rollback(name)
        except tensoryard.Error as error:
            self.on_refusal(error)
            self.counts["refused rollbacks"] += 1
        else:
            self.counts["rollbacks"] += 1
            self.state = self._saved[name]
        self.check()

    def on_refusal(self, error):
        """A test that breaks disks replaces this, since a snapshot or a rollback may then fail."""
        raise error


@contextlib.contextmanager
def running(flows, seed):
    """Drives each flow on a thread. Gives a function that raises the first failure, if any."""
    stop, failures = threading.Event(), []

    def drive(flow, chance):
        try:
            while not stop.wait(chance.uniform(0, 0.02)):
                flow.step(chance)
            flow.check()
        except Exception as error:
            failures.append(error)

    def raise_failure():
        if failures:
            raise failures[0]

    threads = [
        threading.Thread(target=drive, args=(flow, random.Random(f"{seed} {i}")), daemon=True)
        for i, flow in enumerate(flows)
    ]
    for thread in threads:
        thread.start()
    try:
        yield raise_failure
    finally:
        stop.set()
    for thread in threads:
        thread.join()
    raise_failure()
