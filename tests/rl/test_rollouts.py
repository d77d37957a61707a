"""Tuples that workers fill, that come in groups, and that go stale."""

import collections
import concurrent.futures
import random

import numpy as np
import pytest

import tensoryard
from tensoryard import data
from tests.support.credentials import token_of, write_tokens
from tests.support.polling import wait_until
from tools.daemon import Daemon

COMPONENTS = {"tokens": "int64", "reward": "float32", "advantage": "float32"}
TO_SCORE = {"having": ["tokens"], "lacking": ["reward"]}
WHOLE = {"tokens": [1], "reward": 0, "advantage": 0}
Invalid, Late = tensoryard.InvalidArgumentError, tensoryard.DeadlineExceededError


def test_workers_fill_a_tuple_in_stages_under_their_leases(box):
    rollouts = box.staging_map("rollouts", COMPONENTS)
    rollouts.put(0, {"advantage": 0})
    rollouts.put(1, {"tokens": [4, 5]}, group=-3, version=7)
    with rollouts.take(**TO_SCORE) as rollout:
        assert (rollout.key, list(rollout), rollout.group, rollout.version) == (
            1,
            ["tokens"],
            -3,
            7,
        )
        with pytest.raises(Late, match="a tuple to fill"):
            rollouts.take(**TO_SCORE, timeout=0.1)
        rollout.fill({"reward": 2}, version=9)
    with rollouts.take(having="reward", lacking="advantage") as rollout:
        rollouts.put(rollout.key, {"advantage": 3})  # A plain put will do too.
    done = rollouts.take()
    assert ([each.tolist() for each in done.values()], done.version, done.attempts) == (
        [[4, 5], 2, 3],
        7,
        1,
    )


def test_only_the_worker_that_holds_the_lease_fills_the_tuple(box):
    rollouts = box.staging_map("rollouts", {"tokens": "int64", "reward": "float32"})
    rollouts.put(1, {"tokens": 1})
    slow = rollouts.take(**TO_SCORE, lease=0.05)
    quick = rollouts.take(**TO_SCORE)
    for late in (lambda: slow.fill({"reward": 1}), slow.ack):
        with pytest.raises(tensoryard.AbortedError):
            late()
    quick.fill({"reward": 2})
    quick.ack()
    with pytest.raises(tensoryard.AbortedError):
        quick.fill({"reward": 3})
    assert rollouts.pop()["reward"] == 2


@pytest.mark.parametrize("order", ["fill", "fill ack", "ack put", "put ack"])
def test_a_transaction_fills_once_or_not_at_all(box, order):
    rollouts = box.staging_map("rollouts", {"tokens": "int64", "reward": "float32"}, max_attempts=2)
    rollouts.put(1, {"tokens": 1})

    def score(rollout, reward):
        with box.transaction() as t:
            for step in order.split():
                if step == "put":
                    t.put(rollouts, 1, {"reward": reward})
                else:
                    t.fill(rollout, {"reward": reward}) if step == "fill" else t.ack(rollout)

    lost = rollouts.take(**TO_SCORE, lease=0.05)
    with rollouts.take(**TO_SCORE) as held:
        with pytest.raises(tensoryard.AbortedError):
            score(lost, 1)
        score(held, 2)
    assert rollouts.pop()["reward"] == 2


def test_a_tuple_that_no_worker_can_fill_is_set_aside_and_can_be_requeued(box):
    rollouts = box.staging_map("rollouts", COMPONENTS, max_attempts=2)
    rollouts.put(1, {"tokens": 1})
    rollouts.take(**TO_SCORE).release()
    rollouts.take(**TO_SCORE).ack()  # Without filling it.
    assert [(each.key, list(each)) for each in rollouts.scan("failed")] == [(1, ["tokens"])]
    rollouts.requeue(1)
    assert (rollouts.stats().incomplete, rollouts.take(**TO_SCORE).attempts) == (1, 1)


def test_a_closed_map_is_drained_through_its_scorers(box):
    rollouts = box.staging_map(
        "rollouts", {"tokens": "int64", "reward": "float32"}, memory_limit=80
    )
    for key in range(10):
        rollouts.put(key, {"tokens": key})
    first = rollouts.take(**TO_SCORE)
    rollouts.close()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        learned = pool.submit(lambda: [int(each["reward"]) for each in rollouts])
        wait_until(lambda: rollouts.stats().waiting)
        first.fill({"reward": 0})  # The tuples fill the memory_limit, and still can be filled.
        for rollout in rollouts.consume(**TO_SCORE):
            rollout.fill({"reward": rollout.key})
        assert learned.result() == list(range(10))


def test_a_take_that_could_never_work_is_explained(box):
    grouped, plain = (
        box.staging_map("g", COMPONENTS, group_size=2, capacity=4),
        box.staging_map("p", COMPONENTS),
    )
    for call, message in (
        (lambda: plain.take(having=["tokens"]), "`lacking` must name"),
        (lambda: plain.take(lacking=["rewards"]), 'no component "rewards"'),
        (lambda: plain.take(1, lacking=["reward"]), "neither a key"),
        (lambda: plain.take_groups(1), "needs a map with a group_size"),
        (grouped.take, "take whole groups"),
        (lambda: grouped.take_groups(3), "3 groups can never be ready"),
        (lambda: grouped.put(1, WHOLE), "needs a group"),
    ):
        with pytest.raises(Invalid, match=message):
            call()


def test_groups_come_whole_and_short_ones_take_no_place(box):
    rollouts = box.staging_map("rollouts", COMPONENTS, group_size=3, capacity=3)
    for key in range(8):
        rollouts.put(key, WHOLE, group=key % 4, timeout=20)
    with pytest.raises(Late, match="8 ready tuples wait for the rest of their group of 3"):
        rollouts.take_groups(1, timeout=0.1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(rollouts.take_groups, 1)
        wait_until(lambda: rollouts.stats().waiting)
        rollouts.put(10, WHOLE, group=2)
        assert waiting.result().keys.tolist() == [2, 6, 10]
        with pytest.raises(Late, match="room for key 11"):
            rollouts.put(11, WHOLE, group=3, timeout=0.1)
        waiting.result().release()
    rollouts.close()
    groups = iter(rollouts.consume_groups(1))
    assert [each.group for each in next(groups)] == [2, 2, 2]
    with pytest.raises(tensoryard.FailedPreconditionError, match="6 of its tuples are in groups"):
        next(groups)


def test_stale_tuples_are_dropped_and_counted_whenever_they_become_ready(box):
    rollouts = box.staging_map("rollouts", COMPONENTS)
    for key, version in enumerate([1, 2, 5, None]):
        rollouts.put(key, WHOLE, version=version)
    leased = rollouts.take()
    assert rollouts.take_batch(9, at_least=1, min_version=5, lease=None).keys.tolist() == [2, 3]
    assert rollouts.stats().stale == 1
    leased.release()
    rollouts.put(9, WHOLE, version=4)
    assert (rollouts.stats().stale, len(rollouts)) == (3, 0)


@pytest.mark.parametrize("seed", range(4))
def test_random_transactions_give_the_groups_that_a_model_gives(yard, box, seed):
    chance, size = random.Random(seed), 3
    rollouts = box.staging_map("rollouts", {"a": "int64", "b": "int64"}, group_size=size)
    unscored, ready, oldest, stale, keys = (
        {},
        collections.defaultdict(dict),
        0,
        0,
        list(range(9999)),
    )
    chance.shuffle(keys)

    def whole_groups():
        members = [sorted(group) for group in ready.values()]
        return sorted(
            each[i : i + size] for each in members for i in range(0, len(each) - size + 1, size)
        )

    def remove(tuples):
        return [group.pop(key) for key in tuples for group in ready.values() if key in group]

    def drop_stale():
        versions = {key: version for group in ready.values() for key, version in group.items()}
        return sum(
            len(remove(each)) for each in whole_groups() if min(map(versions.get, each)) < oldest
        )

    for _ in range(150):
        expected = []
        with box.transaction() as t:
            for action in chance.choices("ppppffotl", k=chance.randint(1, 8)):
                if action == "p":
                    key, tags = keys.pop(), (chance.randrange(5), oldest + chance.randint(-1, 6))
                    t.put(rollouts, key, {"a": key}, group=tags[0], version=tags[1])
                    unscored[key] = tags
                for key in sorted(unscored)[: 2 * (action == "f")]:
                    t.put(rollouts, key, {"b": key})
                    group, version = unscored.pop(key)
                    ready[group][key] = version
                    stale += drop_stale()
                if action == "o":
                    t.set_min_version(rollouts, oldest := oldest + chance.randint(0, 1))
                    stale += drop_stale()
                elif action == "t":
                    taken = t.raw_ops.StagingMapTake(map=rollouts, groups=True, at_most=2, within=0)
                    expected.append(
                        (taken.keys, [key for each in whole_groups()[:2] for key in each])
                    )
                    remove(expected[-1][1])
                elif action == "l":
                    taken = t.raw_ops.StagingMapTake(
                        map=rollouts, lacking=["b"], at_most=3, within=0, lease=60
                    )
                    t.raw_ops.StagingMapRelease(
                        map=rollouts, leases=taken.leases, count_attempt=False
                    )
                    expected.append((taken.keys, sorted(unscored)[:3]))
        assert [taken.result().tolist() for taken, _ in expected] == [each for _, each in expected]
        stats = rollouts.stats()
        assert (stats.stale, stats.incomplete) == (stale, len(unscored))
        assert stats.in_short_groups == sum(len(group) % size for group in ready.values())
    assert stale > 0


def test_a_token_that_may_only_read_a_dataset_keeps_its_cursor_in_its_own_container(tmp_path):
    (tmp_path / "secret.txt").write_text("hidden\n")
    (tmp_path / "prompts.txt").write_text("a\nb\nc\n")
    tokens = write_tokens(tmp_path / "tokens", root="admin:*", team="read:shared admin:rl")
    with Daemon(tokens, f"--dataset-root={tmp_path}") as daemon:
        root, team = (
            tensoryard.connect(daemon.address, token=token_of(name)) for name in ("root", "team")
        )
        root.container("shared").dataset("lines", data.from_text_lines("prompts.txt"))
        root.container("shared").dataset(
            "rows", data.from_tensor_slices(np.arange(100_000)).batch(50_000)
        )
        shared, rl = team.container("shared"), team.container("rl")
        with pytest.raises(tensoryard.PermissionDeniedError):
            shared.dataset("lines").take("job")
        lines, rows = (rl.dataset(name, shared.dataset(name)) for name in ("lines", "rows"))
        assert np.array_equal(np.concatenate(list(rows.read("job"))), np.arange(100_000))
        lines.take("job").ack()
        rl.snapshot("one")
        with rl.transaction() as t:
            t.ack(lines.take("job"))
        rl.rollback("one")
        daemon.restart()
        assert list(rl.dataset("lines", shared.dataset("lines")).read("job")) == [b"b", b"c"]
        assert shared.dataset("lines").jobs() == {}
        with pytest.raises(Invalid, match="differ from those of its copy"):
            team.raw_ops.RegisterDatasetV2(
                dataset=data.from_text_lines("secret.txt"),
                address="",
                protocol="",
                container="rl",
                requested_dataset_id="stolen",
                copy_of="shared/lines",
            )


def test_the_command_line_copies_a_dataset(yard, box, cli):
    box.dataset("rows", data.from_tensor_slices(np.arange(50_000)).take(2))
    cli("copy-dataset", "box/rows", "mine/rows")
    assert list(yard.container("mine").dataset("rows")) == [0, 1]


@pytest.mark.parametrize("tag", ["group", "version"])
def test_a_map_that_is_closed_before_any_worker_has_begun_is_drained_through_all(box, tag):
    rollouts = box.staging_map("rollouts", COMPONENTS, group_size=2 if tag == "group" else 0)
    for key in range(4):
        rollouts.put(key, {"tokens": key}, **{tag: key // 2})
    rollouts.close()

    def fill(having, lacking):
        for rollout in rollouts.consume(having=having, lacking=lacking, timeout=60):
            rollout.fill({lacking: rollout[having].astype(np.float32) + 1})

    batches = (rollouts.consume_groups if tag == "group" else rollouts.consume_batches)(1)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        learned = pool.submit(lambda: [int(x) for each in batches for x in each.stack("advantage")])
        later = pool.submit(fill, "reward", "advantage")
        wait_until(lambda: rollouts.stats().waiting == 2)
        fill("tokens", "reward")
        assert (later.result(), sorted(learned.result())) == (None, [2, 3, 4, 5])


def test_a_loop_that_leaves_incomplete_tuples_behind_says_so(box):
    staged = box.staging_map("m", COMPONENTS)
    staged.put(1, {"tokens": 1})
    staged.close()
    with pytest.warns(RuntimeWarning, match="without 1 incomplete"):
        assert list(staged) == []


def test_short_groups_cannot_fill_the_memory_limit(box):
    rollouts = box.staging_map("rollouts", COMPONENTS, group_size=2, memory_limit=40)
    with box.transaction(timeout=20) as t:
        for key in range(5):
            t.put(rollouts, key, WHOLE, group=key)
    for key in range(5, 8):
        rollouts.put(key, WHOLE, group=key, timeout=20)
    rollouts.put(10, WHOLE, group=0, timeout=20)
    with pytest.raises(Late, match="8 of its memory_limit of 40 are free"):
        rollouts.put(11, WHOLE, group=1, timeout=0.1)
    rollouts.take_groups(1).ack()
    rollouts.put(11, WHOLE, group=1, timeout=20)
