"""A mirror's copy shows whole transactions and whole rollbacks, and survives a lost source."""

import concurrent.futures
import contextlib
import itertools
import re
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest

import tensoryard
from tests.support.daemons import fetch
from tests.support.polling import wait_until
from tools.daemon import BIN, Daemon, clean_environment

ROWS = {"key_dtype": "int64", "value_dtype": "int64", "value_shape": [16]}
KEYS = np.arange(20_000)


@pytest.fixture
def daemon():
    with Daemon("--max-message-size=1MiB", "--http=127.0.0.1:0") as running:
        yield running


@pytest.fixture
def target():
    with Daemon("--max-message-size=1MiB") as running:
        yield running


def mirror_command(source, target, *flags):
    return (
        BIN / "tensoryard",
        "--address",
        source.address,
        "mirror",
        "box",
        "--to",
        target.address,
        *flags,
    )


@contextlib.contextmanager
def mirroring(source, target):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        mirror_command(source, target), env=clean_environment(), **options
    ) as process:
        try:
            assert "has caught up" in process.stdout.readline()
            yield process
        finally:
            process.kill()


class Model:
    """Six tables and a variable, which all hold the same version."""

    def __init__(self, box, large_elements=1):
        self.box = box
        self.tables = [box.table(f"t{i}", **ROWS) for i in range(6)]
        self.version = box.variable("version", np.int64(0))
        self.large = box.variable("large", np.zeros(large_elements, np.int64))

    def write(self, version, keys):
        for page in np.array_split(keys, len(keys) // 1000 + 1):
            with self.box.transaction() as t:
                for table in self.tables:
                    t.insert(table, page, np.full((len(page), 16), version))
                t.assign(self.version, version)
                t.assign(self.large, version, index=0)

    def versions(self):
        with self.box.transaction() as t:
            reads = [t.find(table, [0]) for table in self.tables]
            reads += [t.read(self.version), t.read(self.large, 0)]
        return {int(each.result().ravel()[0]) for each in reads}


@contextlib.contextmanager
def watching(copy):
    """Fails if the copy ever shows two versions. Gives the set of versions that it has shown."""
    seen, stop = set(), threading.Event()

    def watch():
        while not stop.is_set():
            (version,) = copy.versions()
            seen.add(version)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield seen
        finally:
            stop.set()
            watcher.result()


def test_a_rollback_reaches_the_copy_at_one_instant(daemon, box, target):
    model = Model(box)
    for version in (1, 2):
        model.write(version, KEYS)
        box.snapshot(str(version))
    with mirroring(daemon, target):
        copy = Model(tensoryard.connect(target.address).container("box"))
        with watching(copy) as seen:
            for version in (1, 2, 1):
                box.rollback(str(version))
                wait_until(lambda version=version: copy.versions() == {version})
        assert seen == {1, 2}
        assert [len(table) for table in copy.tables] == [len(KEYS)] * 6


@pytest.mark.parametrize("rows", [1, 900])
def test_transactions_reach_the_copy_whole_while_they_keep_coming(daemon, box, target, rows):
    model = Model(box)
    model.write(0, KEYS[:rows])
    with mirroring(daemon, target):
        copy = Model(tensoryard.connect(target.address).container("box"))
        with watching(copy) as seen:
            for version in itertools.count(1):
                model.write(version, KEYS[:rows])
                if len(seen) > 10 or version == (5000 if rows == 1 else 60):
                    break
            wait_until(lambda: copy.versions() == {version})
        assert rows > 1 or len(seen) > 10


def test_a_variable_larger_than_a_page_keeps_step_too(daemon, box, target):
    model = Model(box, large_elements=100_000)
    model.write(0, KEYS[:1])
    with mirroring(daemon, target):
        copy = Model(tensoryard.connect(target.address).container("box"), 100_000)
        with watching(copy):
            for version in range(1, 6):
                model.write(version, KEYS[:1])
                wait_until(lambda version=version: copy.versions() == {version})
            model.large[1] = 7
            wait_until(lambda: copy.large[1] == 7)


def test_a_backlog_of_training_steps_does_not_send_the_model_once_for_each(daemon, box, target):
    layers = [box.variable(f"layer{i}", np.zeros(10_000)) for i in range(10)]
    subprocess.run(mirror_command(daemon, target, "--once"), check=True)
    for step in range(1, 101):
        for layer in layers:
            layer[0] = step
    subprocess.run(mirror_command(daemon, target, "--once"), check=True)
    metrics = fetch(daemon.announced("status page") + "/metrics")[1]
    assert int(re.search(r'^tensoryard_ops_total{.*"ReadChanges".*} (\d+)', metrics, re.M)[1]) < 30
    copy = tensoryard.connect(target.address).container("box")
    assert [copy.variable(f"layer{i}")[0] for i in range(10)] == [100] * 10


def test_a_backlog_may_touch_more_resources_than_a_transaction(daemon, box):
    variables = [box.variable(f"v{i}", 0) for i in range(1100)]
    with Daemon() as roomy:
        subprocess.run(mirror_command(daemon, roomy, "--once"), check=True)
        for half in (variables[:550], variables[550:]):
            with box.transaction() as t:
                for variable in half:
                    t.assign(variable, 1)
        subprocess.run(mirror_command(daemon, roomy, "--once"), check=True)
        copy = tensoryard.connect(roomy.address).container("box")
        assert [copy.variable(name).read() for name in ("v0", "v1099")] == [1, 1]


def test_a_feed_says_where_a_follower_may_have_half_a_rollback(box):
    Model(box)
    box.snapshot("s")
    feed = box.changes()
    box.rollback("s")
    next(iter(feed))
    assert feed.is_torn
    feed.poll()
    assert not feed.is_torn


def test_a_feed_says_where_a_follower_may_have_half_a_transaction(box):
    model, feed = Model(box), box.changes()
    model.write(1, KEYS[:2])
    changes = iter(feed)
    next(changes)
    assert feed.is_torn
    feed.poll()
    assert not feed.is_torn


@pytest.mark.parametrize("trainer_starts_again", [False, True])
def test_a_source_on_an_empty_folder_stops_the_mirror(daemon, box, target, trainer_starts_again):
    Model(box).write(1, KEYS[:10])
    with mirroring(daemon, target) as process:
        copy = Model(tensoryard.connect(target.address).container("box"))
        process.send_signal(signal.SIGSTOP)
        daemon.stop()
        shutil.rmtree(daemon.data_dir)
        daemon.start()
        if trainer_starts_again:
            Model(box)
        process.send_signal(signal.SIGCONT)
        assert process.wait(30) == 1
        assert "another history" in process.stderr.read()
    again = subprocess.run(mirror_command(daemon, target, "--once"), capture_output=True, text=True)
    assert (again.returncode, "--overwrite" in again.stderr) == (1, True)
    assert copy.versions() == {1}
    Model(box).write(5, KEYS[:10])
    subprocess.run(mirror_command(daemon, target, "--once", "--overwrite"), check=True)
    assert copy.versions() == {5}
