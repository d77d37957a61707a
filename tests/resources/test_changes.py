"""The change feed, `mirror` and `digest`."""

import contextlib
import itertools
import json
import subprocess
import threading

import numpy as np
import pytest

import tensoryard
from tests.support import sample_state
from tests.support.polling import wait_until
from tests.support.resource_contents import contents
from tests.support.trainable_tables import make_table
from tools.daemon import BIN, Daemon, clean_environment

pytestmark = pytest.mark.usefixtures("each_store")


@pytest.fixture(scope="module")
def daemon():
    """Of its own, since a container that has been followed keeps its changes in memory."""
    with Daemon("--max-message-size=1MiB") as running:
        yield running


def drain(feed):
    changes = feed.poll()
    while not feed.caught_up:
        changes += feed.poll()
    return changes


def test_the_feed_tells_what_happened_in_order(yard, box):
    box.variable("earlier", 1)
    feed = box.changes()
    table = make_table(box, width=1, initializer=tensoryard.Constant(5), max_rows=2)
    table.lookup([1])
    table.lookup([2])
    table.lookup([3])
    table.remove([2])
    yard.container("other").variable("v", 1)
    box.variable("earlier").assign(2)
    changes = drain(feed)
    assert [
        (c.type, c.handle.name, None if c.keys is None else c.keys.tolist()) for c in changes
    ] == [
        ("changed", "t", None),
        ("removed", "t", [1]),  # Its row was gone when the change that stored it was read.
        ("stored", "t", [3]),
        ("removed", "t", [2]),
        ("changed", "earlier", None),
    ]
    assert changes[2].values.tolist() == [[5]]
    resumed = box.changes(changes[2].position)
    assert [c.position for c in itertools.islice(resumed, 2)] == [c.position for c in changes[3:]]
    assert resumed.position == feed.position
    table.replace([9], [[9]])
    assert [(c.type, c.handle.name) for c in drain(feed)] == [("changed", "t")]
    box.reset()
    assert [(c.type, c.handle.kind) for c in drain(feed)] == [
        ("deleted", "variable"),
        ("deleted", "table"),
    ]


def test_a_follower_that_pages_at_random_ends_with_the_same_rows(box):
    random = np.random.default_rng(1)
    table = box.table("t", key_dtype="string", value_dtype="string", max_rows=3000)
    position, copy = box.changes().position, {}

    def follow(changes):
        for change in changes:
            for i, key in enumerate(change.keys):
                copy.update({key: change.values[i]}) if change.type == "stored" else copy.pop(
                    key, 0
                )

    for step in range(40):
        keys = [f"key {n}" for n in random.integers(0, 5000, random.integers(2500))]
        table.remove(keys) if step % 5 == 4 else table.insert(keys, [f"{step}" * 40] * len(keys))
        taken = box.changes(position).poll()[: random.integers(4)]
        follow(taken)
        position = taken[-1].position if taken else position
    follow(drain(box.changes(position)))
    assert copy == dict(zip(*table.export(), strict=True))


def test_a_row_that_fills_a_message_gets_a_page_of_its_own(box):
    table, feed = box.table("t", key_dtype="int64", value_dtype="string"), box.changes()
    for key, size in enumerate([60_000, 1_000_000]):
        table.insert([key], [b"x" * size])
    assert [len(change.values[0]) for change in drain(feed)] == [60_000, 1_000_000]


def test_a_position_that_is_too_old_or_made_up_is_refused():
    with Daemon("--memory-limit=64MiB") as daemon:
        yard = tensoryard.connect(daemon.address)
        box, quiet = yard.container("box"), yard.container("quiet")
        table = box.table("t", key_dtype="int64", value_dtype="int8")
        old, other = box.changes(), quiet.changes()
        quiet.variable("v", 1)
        for _ in range(60):
            table.remove(np.arange(10_000))
        with pytest.raises(tensoryard.OutOfRangeError, match=r'"box".*too old.*keeps only'):
            old.poll()
        assert len(other.poll()) == 1
        history, event, _ = box.changes().position.split("-")
        for position in ("x", f"{history}-{event}-1", f"{history}-99999-0", f"{history}-1--1"):
            with pytest.raises(tensoryard.InvalidArgumentError, match="position"):
                box.changes(position)
        daemon.restart()
        with pytest.raises(tensoryard.OutOfRangeError, match="restarted"):
            other.poll()


def command(address, *arguments):
    return [BIN / "tensoryard", "--address", address, *arguments]


def digest(address, name="box"):
    """Empty if a resource was replaced under it."""
    arguments = command(address, "digest", name)
    return subprocess.run(arguments, env=clean_environment(), capture_output=True).stdout


@contextlib.contextmanager
def mirroring(source, target, log):
    with log.open("a") as file:
        arguments = command(source.address, "mirror", "box", "--to", target.address)
        process = subprocess.Popen(arguments, env=clean_environment(), stdout=file, stderr=file)
    try:
        yield
        assert process.poll() is None, log.read_text()
    finally:
        process.kill()
        process.wait()


@pytest.mark.parametrize("durability", ["journal", "memory"])
def test_a_mirror_equals_its_source_after_evictions_and_restarts(tmp_path, durability):
    log, random = tmp_path / "log", np.random.default_rng(2)
    with (
        Daemon() as source,
        Daemon(f"--durability={durability}", "--max-message-size=1MiB") as target,
    ):
        box = tensoryard.connect(source.address).container("box")
        table, steps = make_table(box, width=64, max_rows=30_000), box.variable("steps", 0)
        table.lookup(range(30_000))

        def train_during(action):
            thread = threading.Thread(target=action)
            thread.start()
            for keys in random.integers(0, 60_000, (30, 500)):
                table.apply_gradients(keys, table.lookup(keys))
                steps.assign_add(1)
            thread.join()

        def settle():
            expected = digest(source.address)
            assert len(expected) == 33
            wait_until(lambda: digest(target.address) == expected)

        with mirroring(source, target, log):
            for action in (lambda: None, target.restart, source.restart):
                train_during(action)
                settle()
            for action in (
                target.restart,
                tensoryard.connect(target.address).container("box").reset,
            ):
                action()  # While nothing is written.
                settle()
        assert table.describe().state["evicted"] > 0

        copies = log.read_text().count("copying")
        train_during(lambda: None)
        assert digest(target.address) != digest(source.address)
        with mirroring(source, target, log):
            settle()
            box.delete("steps")
            box.delete("t")
            make_table(box, width=3).lookup(range(10))
            settle()
        assert log.read_text().count("copying") == copies  # It went on from its position.
        copy = tensoryard.connect(target.address).container("box").table("t")
        assert (contents(copy), copy.initializer) == (contents(box.table("t")), None)


def test_every_type_of_table_and_variable_is_mirrored(yard, box, cli):
    for steps in (sample_state.create_all, sample_state.change_all):
        steps(yard, box)
        cli("mirror", "box", "--to", yard.address, "--to-container", "copy", "--once")
        assert digest(yard.address, "copy") == digest(yard.address) != b""
    assert contents(yard.container("copy").table("dense")) == contents(box.table("dense"))


def test_a_mirror_harms_nothing_by_mistake(yard, box, cli):
    box.variable("v", 1)
    other = yard.container("other")
    other.variable("precious", 2)
    to = "--to", yard.address, "--once"
    assert "its own mirror" in cli("mirror", "box", *to, "--overwrite", code=1).stderr
    to += "--to-container", "other"
    assert "--overwrite" in cli("mirror", "box", *to, code=1).stderr
    assert "no tables" in cli("mirror", "typo", *to, "--overwrite", code=1).stderr
    assert other.variable("precious").read() == 2
    cli("mirror", "box", *to, "--overwrite")
    assert [info.handle.name for info in other.resources()] == ["_mirror", "v"]
    with Daemon() as stranger:
        tensoryard.connect(stranger.address).container("box").variable("w", 1)
        mistake = command(stranger.address, "mirror", "box", *to)
        assert b"is no mirror" in subprocess.run(mistake, capture_output=True).stderr
    other.variable("v").assign(5)
    cli("mirror", "box", *to, "--overwrite")
    assert other.variable("v").read() == 1
    assert "no tables" in cli("digest", "typo", code=1).stderr


def test_a_digest_sees_every_difference_but_order(yard, cli):
    def digest_of(keys, values, name="t", dtype="int32"):
        box = yard.container("box")
        box.reset()
        box.table(name, key_dtype="string", value_dtype=dtype).insert(keys, values)
        return json.loads(cli("--json", "digest", "box").stdout)["digest"]

    digests = [
        digest_of(["a", "b"], [1, 2]),
        digest_of(["a", "b"], [2, 1]),
        digest_of(["a", "c"], [1, 2]),
        digest_of(["a", "b", ""], [1, 2, 0]),
        digest_of(["a", "b"], [1, 2], name="u"),
        digest_of(["a", "b"], [1, 2], dtype="uint32"),
        digest_of(["ab"], ["c"], dtype="string"),
        digest_of(["a"], ["bc"], dtype="string"),
    ]
    assert len(set(digests)) == len(digests)
    assert digest_of(["b", "a"], [2, 1]) == digests[0]
    assert "does not exist" in cli("digest", "box/missing", code=1).stderr
