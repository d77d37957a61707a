"""Replay buffers, against NumPy's arithmetic."""

import concurrent.futures

import numpy as np
import pytest

import tensoryard
from tests.support.polling import wait_until
from tools.daemon import Daemon

Invalid, Late = tensoryard.InvalidArgumentError, tensoryard.DeadlineExceededError


def numbered(first, end):
    numbers = np.arange(first, end)
    return {"obs": np.repeat(numbers, 3).reshape(-1, 3).astype(np.float32), "number": numbers}


def open_buffer(box, **settings):
    return box.replay_buffer("replay", {"obs": "float32", "number": "int64"}, **settings)


def held(buffer):
    """The priority of each item, by its number."""
    pages = [
        zip(items["number"].tolist(), p.tolist(), strict=True) for _, p, items in buffer.scan()
    ]
    return dict(pair for page in pages for pair in page)


def assert_drawn_by(buffer, weights):
    """`weights` is by number. A right sampler fails the chi-squared test once in 10^9 runs."""
    numbers, chances = np.array(list(weights)), np.array(list(weights.values()), float)
    chances /= chances.sum()
    counts = np.zeros(len(numbers))
    for _ in range(20):
        batch = buffer.sample(10_000)
        places = np.searchsorted(numbers, batch["number"])
        assert (numbers[places] == batch["number"]).all()
        assert (batch["obs"] == batch["number"][:, None]).all()
        np.testing.assert_allclose(batch.probabilities, chances[places], rtol=1e-9)
        counts += np.bincount(places, minlength=len(numbers))
    assert not counts[chances == 0].any()
    expected = counts.sum() * chances[chances > 0]
    statistic, freedom = ((counts[chances > 0] - expected) ** 2 / expected).sum(), len(expected) - 1
    assert statistic < freedom + 2 * np.sqrt(21 * freedom) + 42  # Laurent and Massart's bound.


@pytest.mark.parametrize("exponent", [0, 0.6, 1])
def test_items_are_drawn_by_their_priority_also_after_a_restart(exponent):
    random, priorities = np.random.default_rng(1), {}
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        buffer = open_buffer(yard.container(), capacity=333, priority_exponent=exponent)
        for first in range(0, 1000, 125):
            given = random.uniform(1, 20, 125)
            keys = buffer.add(numbered(first, first + 125), priorities=given)
            given[::7] = random.choice([0, 50], len(given[::7]))
            buffer.update_priorities(keys[::7], given[::7])
            priorities |= zip(range(first, first + 125), given.tolist(), strict=True)
            if first == 500:
                yard.checkpoint()
        kept = {number: priorities[number] for number in range(667, 1000)}
        for _ in range(2):
            assert held(buffer) == kept
            assert_drawn_by(buffer, {number: p**exponent for number, p in kept.items()})
            daemon.restart()


@pytest.mark.parametrize("capacity", [1, 7, 64, 1000])
def test_random_writes_leave_what_a_dict_would_have(box, capacity):
    random, buffer = np.random.default_rng(capacity), open_buffer(box, capacity=capacity)
    model, end = {}, 0
    for _ in range(60):
        with box.transaction() as t:
            for _ in range(random.integers(1, 4)):
                count = int(random.choice([1, 3, 50, capacity + 2]))
                given = random.integers(1, 9, count)
                t.add(buffer, numbered(end, end + count), given)
                model |= zip(range(end, end + count), given.tolist(), strict=True)
                end += count
                model = {key: p for key, p in model.items() if key >= end - capacity}
                keys, given = (
                    random.integers(end - 2 * capacity, end + 2, 9),
                    random.integers(1, 9, 9),
                )
                t.update_priorities(buffer, keys, given)
                model |= {
                    k: p for k, p in zip(keys.tolist(), given.tolist(), strict=True) if k in model
                }
            sample = t.sample(buffer, 20)
        batch, total = sample.result(), sum(model.values())
        assert (batch.keys.tolist(), batch.buffer_size) == (batch["number"].tolist(), len(model))
        np.testing.assert_allclose(batch.probabilities, [model[key] / total for key in batch.keys])
        assert held(buffer) == model


def test_a_failed_transaction_leaves_the_weights_as_they_were(box):
    buffer, guard = open_buffer(box, capacity=4), box.variable("guard", 0)
    buffer.add(numbered(0, 3), [1, 2, 3])
    t = box.transaction()
    t.add(buffer, numbered(3, 6), 100)
    t.sample(buffer, 1)
    t.expect(guard, 1)
    with pytest.raises(tensoryard.AbortedError):
        t.run()
    assert_drawn_by(buffer, {0: 1, 1: 2, 2: 3})


def test_default_zero_and_extreme_priorities(box):
    buffer = open_buffer(box, capacity=3)
    keys = buffer.add(numbered(0, 2))
    buffer.update_priorities(keys[:1], [5])
    buffer.add(numbered(2, 3))
    assert held(buffer) == {0: 5, 1: 1, 2: 5}
    buffer.update_priorities([0, 1, 2], [1e280, 1e-20, 1e-20])
    buffer.update_priorities([0], 2e-20)  # A sum that was only adjusted would now be 0.
    assert_drawn_by(buffer, {0: 2, 1: 1, 2: 1})
    buffer.update_priorities([0, 1, 2], 0)
    assert_drawn_by(buffer, {0: 1, 1: 1, 2: 1})


@pytest.mark.parametrize("bad", [-1e-9, np.nan, np.inf, -np.inf])
def test_a_priority_that_is_negative_or_not_finite_changes_nothing(box, bad):
    buffer = open_buffer(box, capacity=9)
    keys = buffer.add(numbered(0, 2), [1, 2])
    with pytest.raises(Invalid, match="finite and not negative, but number 1"):
        buffer.add(numbered(2, 4), [1, bad])
    with pytest.raises(Invalid, match="finite and not negative"):
        buffer.update_priorities(keys, np.float32([7, bad]))
    assert held(buffer) == {0: 1, 1: 2}


def test_a_batch_that_does_not_fit_is_explained(box):
    buffer = open_buffer(box, capacity=9)
    buffer.add(numbered(0, 2))
    for values, priorities, message in (
        ({"obs": [1, 2, 3], "number": 4}, None, "first axis"),
        ({"obs": [[1, 2, 3]], "number": [4, 5]}, None, "first axis"),
        ({"obs": [[1, 2]], "number": [4]}, None, r"float32\[3\] in each item"),
        ({"obs": [[1, 2, 3]]}, None, "all of"),
        (numbered(0, 2), [1, 2, 3], "one for each of 2 items"),
    ):
        with pytest.raises(Invalid, match=message):
            buffer.add(values, priorities)
    with pytest.raises(Invalid, match="capacity 9, not 8"):
        open_buffer(box, capacity=8)
    with pytest.raises(tensoryard.ResourceExhaustedError, match="message"):
        buffer.sample(30_000)
    assert len(buffer) == 2


def test_strings_outlive_their_batch_and_memory_follows_the_capacity(yard, box):
    buffer = box.replay_buffer("texts", {"text": "string"}, capacity=100)
    for first in range(0, 3000, 30):
        buffer.add({"text": [f"{i:>1000}" for i in range(first, first + 30)]})
    batch = buffer.sample(500)
    assert [int(text) for text in batch["text"]] == batch.keys.tolist()
    assert buffer.describe().bytes < 200_000


def test_sampling_waits_for_min_size(box):
    buffer = open_buffer(box, capacity=9, min_size=3)
    buffer.add(numbered(0, 2))
    with pytest.raises(Late, match="min_size of 3 items; it holds 2"):
        buffer.sample(1, timeout=0.2)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        waiting = pool.submit(buffer.sample, 5)
        wait_until(lambda: buffer.describe().state["waiting"])
        buffer.add(numbered(2, 3))
        assert waiting.result().buffer_size == 3


def test_the_rate_holds_both_sides_back_and_survives_a_restart():
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        buffer = open_buffer(yard.container(), capacity=99, samples_per_insert=2, rate_slack=8)
        buffer.add(numbered(0, 5))
        with pytest.raises(Late, match="10 samples are owed"):
            buffer.add(numbered(5, 6), timeout=0.2)
        buffer.sample(7)
        daemon.restart()
        with pytest.raises(Late, match="3 samples may be drawn now, not 4"):
            buffer.sample(4, timeout=0.5)
        with pytest.raises(Invalid, match="rate_slack"):
            buffer.sample(11)
        with concurrent.futures.ThreadPoolExecutor(6) as pool:
            calls = [pool.submit(lambda: [buffer.sample(4) for _ in range(50)]) for _ in range(3)]
            calls += [
                pool.submit(lambda: [buffer.add(numbered(0, 1)) for _ in range(100)])
                for _ in range(3)
            ]
            wait_until(lambda: buffer.describe().state["added"] > 50)
            daemon.restart()
            for call in calls:
                call.result()
        state = buffer.describe().state
        assert (state["added"], state["sampled"]) == (305, 607)


def test_after_a_rollback_an_old_key_never_names_a_new_item(box):
    buffer = open_buffer(box, capacity=4)
    kept = buffer.add(numbered(0, 2), 1)
    box.snapshot("two", replace=True)
    undone = buffer.add(numbered(2, 4), 1)
    box.rollback("two")
    fresh = buffer.add(numbered(20, 22), 1)
    buffer.update_priorities([kept[0], *undone, fresh[1]], 9)
    assert held(buffer) == {0: 9, 1: 1, 20: 1, 21: 9}
    batch = buffer.sample(50)
    key_of = dict(zip([0, 1, 20, 21], [*kept, *fresh], strict=True))
    assert batch.keys.tolist() == [key_of[number] for number in batch["number"]]
    box.delete_snapshot("two")
