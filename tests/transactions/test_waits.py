"""Transactions that have to wait."""

import concurrent.futures
import time

import numpy as np
import pytest

import tensoryard
from tests.support.polling import wait_until


@pytest.fixture
def pool():
    with concurrent.futures.ThreadPoolExecutor(16) as running:
        yield running


def put_and_count(box, puts, timeout=60):
    with box.transaction(timeout=timeout) as t:
        t.assign_add(box.variable("count"), 1)
        for staged, key in puts:
            t.put(staged, key, [key])


def full_map(box, name="m", capacity=1):
    box.variable("count", 0)
    staged = box.staging_map(name, ["int64"], capacity=capacity)
    for key in range(capacity):
        staged.put(-1 - key, [0])
    return staged


def test_nothing_applies_or_is_held_up_while_it_waits(box, pool):
    staged, count = full_map(box), box.variable("count")
    waiting = pool.submit(put_and_count, box, [(staged, 1)])
    wait_until(lambda: staged.stats().waiting == 1)
    count.assign_add(10)
    assert count.read() == 10
    staged.pop()
    waiting.result()
    assert (count.read(), staged.pop().key, staged.stats().waiting) == (11, 1, 0)


def test_a_timeout_says_what_it_waited_for(box):
    staged = full_map(box)
    with pytest.raises(tensoryard.DeadlineExceededError, match=r"op 1 .* room for key 1") as raised:
        put_and_count(box, [(staged, 1)], timeout=0.2)
    assert raised.value.op_index == 1
    assert (box.variable("count").read(), staged.stats().waiting) == (0, 0)


def test_transactions_and_puts_get_room_in_their_order_of_arrival(box, pool):
    staged = full_map(box)
    for key in range(6):
        pool.submit(put_and_count, box, [(staged, key)]) if key % 2 else pool.submit(
            staged.put, key, [key], timeout=60
        )
        wait_until(lambda key=key: staged.stats().waiting == key + 1)
    assert [staged.pop(timeout=60).key for _ in range(7)] == list(range(-1, 6))


def test_it_waits_until_all_its_puts_fit(box, pool):
    staged = full_map(box, capacity=2)
    waiting = pool.submit(put_and_count, box, [(staged, 1), (staged, 2)])
    wait_until(lambda: staged.stats().waiting == 1)
    staged.pop()
    time.sleep(0.1)
    assert not waiting.done()
    assert len(staged) == 1
    staged.pop()
    waiting.result()
    assert len(staged) == 2


def test_puts_that_can_never_fit_fail_at_once(box):
    staged = full_map(box, capacity=2)
    staged.clear()
    with pytest.raises(tensoryard.ResourceExhaustedError, match="own tuples leave no room"):
        put_and_count(box, [(staged, key) for key in range(3)])


def test_an_acknowledgement_makes_room_for_its_own_put(box):
    staged = full_map(box)
    with staged.take() as item, box.transaction(timeout=60) as t:
        t.ack(item)
        t.put(staged, item.key, [7])
    assert staged.pop()[0] == 7


def test_a_lease_that_is_lost_during_the_wait_aborts_it(box, pool):
    staged, source = full_map(box), full_map(box, "source")
    item = source.take()

    def pass_on():
        with box.transaction(timeout=60) as t:
            t.ack(item)
            t.put(staged, 1, [1])

    waiting = pool.submit(pass_on)
    wait_until(lambda: staged.stats().waiting == 1)
    behind = pool.submit(staged.put, 2, [2], timeout=60)
    wait_until(lambda: staged.stats().waiting == 2)
    item.release()
    staged.pop()
    assert isinstance(waiting.exception(), tensoryard.AbortedError)
    behind.result()
    assert (staged.pop().key, len(source)) == (2, 1)


@pytest.mark.parametrize("event", ["close", "delete", "restore"])
def test_a_wait_follows_what_becomes_of_the_map(box, pool, tmp_path, event):
    staged = full_map(box)
    box.backup(tmp_path / "backup")
    waiting = pool.submit(put_and_count, box, [(staged, 1)])
    wait_until(lambda: staged.stats().waiting == 1)
    if event == "restore":
        box.restore(tmp_path / "backup")
        staged.pop()
        waiting.result()
    else:
        getattr(staged, event)()
        error = (
            tensoryard.NotFoundError if event == "delete" else tensoryard.FailedPreconditionError
        )
        assert isinstance(waiting.exception(), error)
    assert box.variable("count").read() == (event == "restore")


def test_waits_on_several_maps_in_any_order_never_deadlock(box, pool):
    maps = [box.staging_map(f"m{i}", ["int64"], capacity=2) for i in range(3)]
    box.variable("count", 0)
    producers, rounds = 8, 60

    def produce(producer):
        random, put = np.random.default_rng(producer), 0
        for turn in range(rounds):
            chosen = random.permutation([0, 0, 1, 1, 2, 2])[: random.integers(1, 5)]
            first = (producer * rounds + turn) * 4
            put_and_count(box, [(maps[which], first + i) for i, which in enumerate(chosen)])
            put += len(chosen)
        return put

    consumers = [pool.submit(lambda each=each: sum(1 for _ in each)) for each in maps]
    try:
        put = sum(pool.map(produce, range(producers)))
    finally:
        for staged in maps:
            staged.close()
    assert sum(consumer.result() for consumer in consumers) == put
    assert box.variable("count").read() == producers * rounds
