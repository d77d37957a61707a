"""Staging maps from Python: components, batches, leases, expiry, closing and loops."""

import concurrent.futures
import contextlib
import json
import pickle
import time

import numpy as np
import pytest

import tensoryard
from tests.support.arrays import DTYPES, bits, random_array
from tests.support.polling import wait_until

ROLLOUT = {"obs": "float32", "score": "float64"}


def fill(staged, keys):
    for key in keys:
        staged.put(key, ([key], key))


@pytest.fixture
def staged(box):
    return box.staging_map("m", ROLLOUT)


def test_every_dtype_comes_out_as_it_went_in(box):
    staged = box.staging_map("all", dict(zip(DTYPES, DTYPES, strict=True)))
    random = np.random.default_rng(1)
    for key, shape in ((-(2**63), ()), (0, (0, 2)), (2**63 - 1, (3, 2))):
        values = {dtype: random_array(random, dtype, shape) for dtype in DTYPES}
        staged.put(key, values)
        taken = staged.pop()
        assert taken.key == key
        assert [bits(taken[name]) for name in values] == list(map(bits, values.values()))


def test_opening_checks_what_is_given(box, staged):
    assert box.staging_map("m").names == ("obs", "score")
    assert pickle.loads(pickle.dumps(staged)).handle == staged.handle
    for wrong in (
        {"components": {"obs": "float32"}},
        {"capacity": 3},
        {"expire_after": 1},
        {"components": ROLLOUT, "ordered": False},
    ):
        with pytest.raises(tensoryard.InvalidArgumentError, match='"box/m": it exists with'):
            box.staging_map("m", **wrong)
    with pytest.raises(tensoryard.NotFoundError):
        box.staging_map("absent")


def test_a_name_goes_to_one_kind_of_map(yard, staged):
    with pytest.raises(tensoryard.InvalidArgumentError, match="cannot go to an unordered_map"):
        yard.raw_ops.OpenStagingMap(
            container="box", shared_name="m", dtypes=["int8"], ordered=False
        )


def test_racing_openers_agree_on_what_they_left_open(box):
    def opened(round_, capacity):
        with contextlib.suppress(tensoryard.InvalidArgumentError if capacity else ()):
            box.staging_map(
                str(round_), ROLLOUT, capacity=capacity, ordered=False if capacity else None
            )

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        for round_ in range(30):
            list(pool.map(opened, [round_] * 2, [8, None]))
    assert len(box.resources()) == 30


def test_asking_whether_a_key_is_in_the_map_takes_nothing(staged):
    fill(staged, [1])
    with pytest.raises(TypeError, match="use `peek`"):
        _ = 5 in staged
    assert staged.pop().get(9) is None


@pytest.mark.parametrize(
    "options",
    [
        {"components": []},
        {"components": ["int8"] * 1025},
        {"components": {"": "int8"}},
        {"components": {"a\n": "int8"}},
        {"components": {1: "int8"}},
        {"components": "float32"},
        {"components": ["float128"]},
        {"capacity": -1},
        {"memory_limit": 2**70},
        {"max_attempts": 1.5},
        {"expire_after": float("nan")},
    ],
    ids=lambda options: str(options)[:40],
)
def test_a_bad_layout_creates_nothing(box, options):
    with pytest.raises(tensoryard.InvalidArgumentError):
        box.staging_map("m", **({"components": ROLLOUT} | options))
    assert box.resources() == []


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda m: m.put(1.5, (1, 1)), "key must be an int64"),
        (lambda m: m.put(2**63, (1, 1)), "key must be an int64"),
        (lambda m: m.put(1, (1,)), "got tuple of 1"),
        (lambda m: m.put(1, {"reward": 1}), "its components are"),
        (lambda m: m.put(1, {"obs": np.ones(2)}), "must be float32, got float64"),
        (lambda m: m.take(lease=0), "lease must be positive"),
        (lambda m: m.take(lease=float("inf")), "to a year"),
        (lambda m: m.take_batch(0), "at_least must be from 1"),
        (lambda m: m.take_batch(2, at_least=3), "at_least must be from 1"),
        (lambda m: m.take_batch(2, within=-1), "within must be"),
        (lambda m: list(m.scan("lost")), "state must be"),
    ],
)
def test_a_bad_call_names_the_map_and_changes_nothing(staged, call, text):
    fill(staged, [7])
    before = staged.stats()
    with pytest.raises(tensoryard.InvalidArgumentError, match=f'"box/m": .*{text}'):
        call(staged)
    assert staged.stats() == before


def test_different_producers_fill_one_key(staged):
    staged.put(7, {"score": 0.5})
    with pytest.raises(tensoryard.DeadlineExceededError, match='key 7, which still lacks "obs"'):
        staged.take(7, timeout=0.3)
    with pytest.raises(tensoryard.AlreadyExistsError, match='"score" already'):
        staged.put(7, {"score": 9, "obs": [1]})
    staged.put(7, {"score": 9, "obs": [1]}, exist_ok=True)
    with pytest.raises(tensoryard.AlreadyExistsError, match="which is ready"):
        staged.put(7, {"obs": [2]})
    assert {name: array.tolist() for name, array in staged.peek(7).items()} == {
        "obs": [1],
        "score": 0.5,
    }


@pytest.mark.parametrize(("ordered", "keys"), [(True, [-5, 1, 3]), (False, [3, -5, 1])])
def test_the_order_is_by_key_or_by_completion_and_outlasts_a_release(box, ordered, keys):
    staged = box.staging_map("m", ROLLOUT, ordered=ordered)
    fill(staged, [3, -5, 1])
    staged.take().release()
    assert staged.take_batch(3).keys.tolist() == keys


def test_bytes_are_counted_exactly(box):
    staged = box.staging_map("m", {"text": "string", "ids": "int32"}, memory_limit=100)
    staged.put(1, {"text": ["ab", ""]})
    staged.put(1, {"ids": [1, 2, 3]})
    staged.put(1, (["dropped"], [1]), exist_ok=True)
    staged.peek()
    held = staged.take()
    assert staged.stats().tuple_bytes == 2 * 24 + 2 + 12
    with pytest.raises(tensoryard.DeadlineExceededError, match="needs 40 bytes, and 38 of"):
        staged.put(2, {"ids": range(10)}, timeout=0.3)
    with pytest.raises(tensoryard.ResourceExhaustedError, match="whole memory_limit of 100"):
        staged.put(2, {"ids": range(26)})
    held.ack()
    assert staged.stats().tuple_bytes == 0


def test_a_batch_has_from_least_to_most_or_what_is_ready_in_time(box):
    staged = box.staging_map("m", ROLLOUT, capacity=5)
    fill(staged, range(5))
    batch = staged.take_batch(3, at_least=1)
    assert batch.stack("obs").tolist() == [[0], [1], [2]]
    with pytest.raises(
        tensoryard.DeadlineExceededError, match="3 tuples; it holds 2 ready, 3 leased"
    ):
        staged.take_batch(3, timeout=0.3)
    assert staged.take_batch(3, within=0.05).keys.tolist() == [3, 4]
    assert len(staged.take_batch(3, within=0)) == 0
    with pytest.raises(tensoryard.InvalidArgumentError, match="can never be ready"):
        staged.take_batch(6)


def test_no_tuple_is_lost_to_the_message_limit(staged):
    large = np.ones(100_000, np.float32)
    for key in range(3):
        staged.put(key, (large, 0))
    with pytest.raises(tensoryard.ResourceExhaustedError, match="holds 2 of the 3"):
        staged.take_batch(3, lease=None)
    assert [item.key for item in staged.scan("ready")] == [0, 1, 2]
    staged.take_batch(3, at_least=1).release()
    assert len(staged.take_batch(3, within=1)) == 2
    with pytest.raises(tensoryard.ResourceExhaustedError, match="reply that takes key 9"):
        staged.put(9, (np.ones(261_000, np.float32), 0))


def test_a_late_acknowledgement_is_refused_and_a_repeated_one_is_harmless(staged):
    fill(staged, [1])
    late = staged.take(lease=0.02)
    again = staged.take()
    assert (again.key, again.attempts) == (1, 2)
    for refused in (late.ack, late.renew):
        with pytest.raises(tensoryard.AbortedError, match="is not held"):
            refused()
    late.release()
    again.ack()
    fill(staged, [1])
    again.ack()
    with pytest.raises(tensoryard.AbortedError):
        late.ack()
    assert len(staged) == 1


def test_acknowledging_a_batch_is_all_or_nothing(yard, staged):
    fill(staged, range(3))
    batch = staged.take_batch(3)
    yard.raw_ops.StagingMapRelease(map=staged, leases=np.array([batch[1].lease_id]))
    with pytest.raises(tensoryard.AbortedError):
        batch.ack()
    assert staged.stats().leased == 2
    batch[1].release()
    batch.ack()
    batch.ack()
    assert (staged.stats().leased, len(staged)) == (0, 1)


def test_a_tuple_that_keeps_failing_is_set_aside_where_it_can_be_seen(box):
    staged = box.staging_map("m", ROLLOUT, max_attempts=2, capacity=1)
    fill(staged, [1])
    with pytest.raises(ZeroDivisionError), staged.take():
        _ = 1 / 0
    staged.take(lease=0.01)
    fill(staged, [2])
    (failed,) = staged.scan("failed")
    assert (failed.key, failed.attempts, failed["score"]) == (1, 2, 1)
    assert (staged.stats().tuple_bytes, staged.stats().failed_bytes) == (12, 12)
    assert staged.pop().key == 2
    staged.requeue(1)
    with staged.take() as item:
        assert item.attempts == 1
    with pytest.raises(tensoryard.NotFoundError, match="no failed tuple"):
        staged.requeue(1)


def test_only_incomplete_tuples_expire(box):
    staged = box.staging_map("m", ROLLOUT, expire_after=0.05)
    fill(staged, [1])
    staged.put(2, {"score": 1})
    wait_until(lambda: staged.stats().expired == 1)
    stats = staged.stats()
    assert (stats.ready, stats.incomplete, stats.tuple_bytes) == (1, 0, 12)


def test_a_closed_map_refuses_producers_and_drains(staged):
    fill(staged, range(3))
    held = staged.take()
    staged.close()
    staged.close()
    with pytest.raises(tensoryard.FailedPreconditionError, match="closed"):
        fill(staged, [9])
    assert staged.take_batch(5, lease=None).keys.tolist() == [1, 2]
    with pytest.raises(tensoryard.DeadlineExceededError):
        staged.take(timeout=0.1)  # The leased one may yet come back.
    held.ack()
    with pytest.raises(tensoryard.OutOfRangeError, match="closed and drained"):
        staged.take()


def test_a_loop_acknowledges_only_what_its_body_has_finished(staged):
    fill(staged, range(4))
    staged.close()

    def fail_on(key):
        for item in staged:
            if item.key == key:
                raise KeyError

    with pytest.raises(KeyError):
        fail_on(1)
    for item in staged:
        assert (item.key, item.attempts) == (1, 2)
        break
    assert [(item.key, item.attempts) for item in staged] == [(1, 2), (2, 1), (3, 1)]
    assert staged.stats().tuple_bytes == 0


def test_a_loop_that_is_kept_in_a_variable_is_as_safe(staged):
    fill(staged, range(2))
    staged.close()
    for loop in (staged.consume(), staged.consume_batches(1)):
        with contextlib.suppress(KeyError):
            for _ in loop:
                raise KeyError
        assert staged.stats().leased == 0
    assert [batch.keys.item() for batch in loop] == [0, 1]


def test_a_loop_renews_its_lease_or_else_warns(staged):
    fill(staged, [1])
    staged.close()
    attempts = []

    def work():
        for item in staged.consume(lease=0.5, renew=False):
            attempts.append(item.attempts)
            if item.attempts == 2:
                break
            wait_until(lambda: len(staged) == 1)

    with pytest.warns(RuntimeWarning, match="in vain"):
        work()
    for item in staged.consume(lease=1):
        attempts.append(item.attempts)
        time.sleep(1.5)
    assert attempts == [1, 2, 2]


def test_a_loop_over_batches_ends_with_a_short_one(yard, staged):
    with yard.batch() as batch:
        for key in range(5):
            batch.put(staged, key, ([key], key))
    staged.close()
    assert [batch.keys.tolist() for batch in staged.consume_batches(2)] == [[0, 1], [2, 3], [4]]


def test_tensorflows_ops_reach_the_same_map(yard, staged):
    same = {"container": "box", "shared_name": "m"}
    yard.raw_ops.OrderedMapStage(
        key=np.int64(4), indices=[0], values=[[1.0]], dtypes=["float32", "float64"], **same
    )
    staged.put(4, {"score": 2})
    (score,) = yard.raw_ops.OrderedMapUnstage(
        key=np.int64(4), indices=[1], dtypes=["float64"], **same
    )
    assert (score, list(staged.pop())) == (2, ["obs"])


def test_the_command_line_describes_a_map_and_runs_its_ops(cli, staged):
    cli("exec", "StagingMapPut", "map=box/m", "key=3", "values=float32:[1,2]", "values=float64:5")
    assert "ordered_map" in cli("ls").stdout
    described = json.loads(cli("describe", "box/m", "--json").stdout)
    assert (described["spec"]["names"], described["state"]["tuple_bytes"]) == (list(ROLLOUT), 16)
    assert "[1.0,2.0]" in cli("exec", "StagingMapTake", "map=box/m").stdout
    assert "0 ready" in cli("exec", "StagingMapTake", "map=box/m", "--timeout=0.3", code=1).stderr
    assert "try `describe`" in cli("get", "box/m", code=1).stderr
