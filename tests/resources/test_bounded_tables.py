"""Caps, time to live and admission."""

import time

import numpy as np
import pytest

import tensoryard
from tests.support.polling import wait_until
from tests.support.resource_contents import contents, with_slots
from tests.support.trainable_tables import make_table
from tools.daemon import Daemon

pytestmark = pytest.mark.usefixtures("each_store")


def test_random_calls_keep_a_table_within_its_cap_and_evict_nothing_else(box):
    table, random = (
        make_table(
            box,
            width=1,
            initializer=tensoryard.Constant(),
            optimizer=tensoryard.SGD(1),
            max_rows=40,
        ),
        np.random.default_rng(1),
    )
    model, evicted = {}, 0
    for step in range(300):
        keys = random.integers(0, 100, random.integers(0, 40)).tolist()
        if step % 4 == 0:
            assert table.lookup(keys).ravel().tolist() == [model.setdefault(k, 0) for k in keys]
        elif step % 4 == 1:
            table.insert(keys, np.full((len(keys), 1), step, np.float32))
            model |= dict.fromkeys(keys, step)
        elif step % 4 == 2:
            table.apply_gradients(keys, np.ones((len(keys), 1)))
            model |= {key: model.get(key, 0) - keys.count(key) for key in keys}
        else:
            table.remove(keys[:3])
            model, keys = {k: v for k, v in model.items() if k not in keys[:3]}, []
        held = dict(zip(*(column.ravel().tolist() for column in table.export()), strict=True))
        assert len(held) == min(len(model), 40)
        assert held.items() <= model.items()
        assert set(keys) <= held.keys()
        evicted, model = evicted + len(model) - len(held), held
    assert table.describe().state["evicted"] == evicted > 0


@pytest.mark.parametrize(("eviction", "survivors"), [("lru", "recent"), ("lfu", "frequent")])
def test_a_policy_keeps_the_rows_that_it_favours(box, eviction, survivors):
    table = make_table(box, max_rows=2000, eviction=eviction)
    groups = {"frequent": np.arange(1000), "recent": np.arange(1000, 2000)}
    for _ in range(10):
        table.lookup(groups["frequent"])
    table.lookup(groups["recent"])
    for keys in np.arange(2000, 2500).reshape(50, 10):
        table.lookup(keys)
    assert len(table) == 2000
    assert table.contains(groups[survivors]).mean() > 0.97


def test_rows_that_were_popular_long_ago_give_way(box):
    table = make_table(box, max_rows=100, eviction="lfu")
    for _ in range(5):
        table.lookup(range(90))
    for _ in range(30):
        for keys in np.arange(1000, 1080).reshape(8, 10):
            table.lookup(keys)
    assert table.contains(range(1000, 1080)).mean() > 0.95


@pytest.mark.parametrize("dtype", ["float32", "string"])
@pytest.mark.only_in_memory
def test_a_cap_in_bytes_bounds_memory(box, dtype):
    is_text, random = dtype == "string", np.random.default_rng(2)
    table = box.table(
        "t",
        key_dtype="string",
        value_dtype=dtype,
        value_shape=() if is_text else 64,
        max_bytes=1 << 20,
    )
    for step in range(100):
        values = (
            [b"x" * n for n in random.integers(0, 20 * step + 1, 200)]
            if is_text
            else np.ones((200, 64), dtype)
        )
        table.insert(list(map(str, random.integers(0, 20_000, 200))), values)
    assert 0.9 < table.describe().bytes / 2**20 < 1.3


def test_what_cannot_fit_is_refused(box):
    table = make_table(box, max_rows=3)
    table.lookup([1, 1, 2, 2, 3, 3])
    before, rows = contents(table), np.ones((4, 5), np.float32)
    for call in (table.insert, table.apply_gradients, table.replace, lambda k, _: table.lookup(k)):
        with pytest.raises(
            tensoryard.ResourceExhaustedError, match=r"box/t.*max_rows is 3.* 4 rows"
        ):
            call([3, 4, 5, 6], rows)
    assert contents(table) == before


@pytest.mark.only_in_memory
def test_a_capped_table_goes_on_training_in_a_daemon_that_is_full():
    with Daemon("--memory-limit=64MiB", "--max-message-size=1MiB", "--durability=memory") as daemon:
        box = tensoryard.connect(daemon.address).container("box")
        table, filler = (
            make_table(box, width=64, max_rows=5000),
            make_table(box, "filler", width=64),
        )
        for keys in np.arange(20_000).reshape(-1, 500):
            table.lookup(keys)
        with pytest.raises(tensoryard.ResourceExhaustedError):
            list(map(filler.lookup, np.arange(10**6).reshape(-1, 500)))
        for keys in np.arange(20_000, 30_000).reshape(-1, 500):
            table.apply_gradients(keys, table.lookup(keys))
        box.changes()  # What is kept for a follower must not take their room.
        for _ in range(100):
            table.remove(np.arange(-10_000, 0))
        table.apply_gradients(keys, table.lookup(keys))
        assert filler.lookup(range(500)).any()


def test_rows_expire_unless_they_are_used(box):
    table, start = make_table(box, time_to_live=1.5), time.monotonic()
    table.lookup(range(20_000))

    def only_the_used_are_left():
        table.find([1])
        table.apply_gradients([2], np.ones((1, 5)))
        assert table.contains([1, 2, 3]).sum() >= 2
        return len(table) == 2

    wait_until(only_the_used_are_left)
    assert time.monotonic() - start >= 1.5
    wait_until(lambda: len(table) == 0)
    assert table.describe().state["expired"] == 20_000


def test_a_key_gets_its_row_at_its_nth_sighting(box):
    table = make_table(
        box, width=1, initializer=tensoryard.Constant(1), optimizer=tensoryard.SGD(1), admit_after=3
    )
    assert table.lookup([1, 2, 2, 3, 3, 3]).ravel().tolist() == [0, 0, 0, 1, 1, 1]
    table.find([1, 1, 1])
    table.apply_gradients([1, 3, 1], [[5], [5], [5]])
    assert table.lookup([1, 2, 3]).ravel().tolist() == [0, 1, -4]
    table.remove([3])
    table.insert([4], [[7]])
    assert table.lookup([1, 3, 4]).ravel().tolist() == [1, 0, 7]


def test_evictions_and_expiries_outlast_a_kill():
    with Daemon() as daemon:
        yard = tensoryard.connect(daemon.address)
        box = yard.container("box")
        capped, brief = (
            make_table(box, max_rows=500, eviction="lfu"),
            make_table(box, "brief", time_to_live=0.3),
        )
        brief.lookup([1])
        for step, keys in enumerate(np.random.default_rng(3).integers(0, 5000, (40, 100))):
            capped.apply_gradients(keys, capped.lookup(keys))
            if step == 20:
                yard.checkpoint()
        wait_until(lambda: len(brief) == 0)
        before = with_slots(capped)
        brief.lookup([2])
        daemon.restart()
        assert with_slots(capped) == before
        assert 1 not in brief
        wait_until(lambda: len(brief) == 0)
        capped.lookup(range(-100, 0))
        assert len(capped) == 500


def test_time_to_live_starts_when_a_slow_import_lands(box):
    table = make_table(box, time_to_live=1)

    def pages():
        yield [1], np.ones((1, 5), np.float32)
        time.sleep(1.1)

    start = time.monotonic()
    table.replace_pages(pages())
    wait_until(lambda: len(table) == 0)
    assert time.monotonic() - start >= 2.1
