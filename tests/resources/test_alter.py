"""Tables that are altered and renamed while in use, and what new tables start with."""

import concurrent.futures
import json
import pickle
import threading

import numpy as np
import pytest

import tensoryard
from tensoryard import SGD, Adagrad, Adam, Constant, Ftrl, Uniform
from tests.support.polling import wait_until
from tests.support.resource_contents import contents, everything, with_slots
from tests.support.trainable_tables import counting_table, make_table, train_until
from tools.daemon import Daemon

pytestmark = pytest.mark.usefixtures("each_store")


def test_a_trainer_loses_no_step_to_alter_and_rename(box):
    table, done = counting_table(box), threading.Event()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        steps = pool.submit(train_until, box.table("t"), done)
        for number in range(1, 30):
            table.alter(max_rows=100 * (number % 3), time_to_live=60 * (number % 2), admit_after=1)
            table.rename(f"name {number}")
        done.set()
    assert table.find(range(50)).tolist() == [steps.result()] * 50
    assert [info.handle.name for info in box.resources()] == ["name 29"]


def test_each_altered_setting_takes_effect(box):
    table = counting_table(box)
    table.lookup(range(100))
    table.alter(learning_rate=0.5)
    table.apply_gradients([0], [-1], rate_factor=4)
    assert (table.find(0), table.optimizer) == (2, SGD(0.5))
    table.alter(max_rows=200, eviction="LFU")
    table.find([*range(10)] * 5)
    table.alter(max_rows=10)
    assert sorted(table.export()[0]) == [*range(10)]
    table.alter(max_rows=0, admit_after=2)
    assert "eviction" not in table.describe().spec
    table.lookup([500, 501, 501])
    assert table.contains([500, 501]).tolist() == [False, True]
    table.alter(time_to_live=0.1)
    wait_until(lambda: len(table) == 0)


def test_a_far_lower_cap_is_reached_in_steps(box):
    table = box.table("t", key_dtype="int64", value_dtype="int8")
    table.replace(np.arange(400_000), np.zeros(400_000, np.int8))
    table.alter(max_rows=1000)
    wait_until(lambda: len(table) == 1000)
    assert table.describe().state["evicted"] == 399_000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"eviction": "lfu"}, "no effect without max_rows"),
        ({"expiry": "write"}, "no effect without a time_to_live"),
        ({"max_rows": -1}, "max_rows must be from 0"),
        ({"max_rows": 5, "learning_rate": float("nan")}, "learning_rate must be from 0"),
    ],
)
def test_a_bad_alteration_changes_nothing(box, settings, message):
    table = counting_table(box)
    before = table.describe()
    with pytest.raises(tensoryard.InvalidArgumentError, match=f"box/t.*{message}"):
        table.alter(**settings)
    assert table.describe() == before


def test_the_line_that_made_a_table_opens_it_after_alter(yard, box):
    make_table(box, max_rows=10).alter(max_rows=20, learning_rate=0.5)
    for max_rows in 10, 20:
        assert make_table(box, max_rows=max_rows).optimizer == Adagrad(0.5)
    with pytest.raises(tensoryard.InvalidArgumentError, match="max_rows 20, not 30"):
        make_table(box, max_rows=30)
    line = {
        "container": "box",
        "shared_name": "t",
        "key_dtype": "int64",
        "value_dtype": "float32",
        "value_shape": [5],
    }
    yard.raw_ops.OpenTable(**line, max_rows=10, optimizer="adagrad")
    with pytest.raises(tensoryard.InvalidArgumentError, match="max_rows 20, not 30"):
        yard.raw_ops.OpenTable(**line, max_rows=30)


def test_an_import_keeps_an_alteration_or_fails(box):
    table = counting_table(box)
    box.table("t").alter(max_rows=5)
    table.replace([1], [2])

    def pages():
        yield [7], [7]
        table.alter(max_rows=6)

    with pytest.raises(tensoryard.AbortedError, match="altered"):
        table.replace_pages(pages())
    assert (table.describe().spec["max_rows"], table.find(1)) == (6, 2)


def test_open_objects_follow_a_rename_and_not_the_name(box):
    table, stale, other = counting_table(box), box.table("t"), counting_table(box, "other")
    with pytest.raises(tensoryard.AlreadyExistsError, match="box/other"):
        table.rename("other")
    for bad in "", "_private":
        with pytest.raises(tensoryard.InvalidArgumentError, match="name"):
            table.rename(bad)
    feed = box.changes()
    table.rename("old")
    assert {(each.type, each.handle.name) for each in feed.poll()} == {
        ("changed", "old"),
        ("deleted", "t"),
    }
    other.rename("t")
    with box.transaction() as t:
        t.insert(stale, [1], [5])
        t.insert(other, [1], [6])
    assert [box.table(name).find(1) for name in ("old", "t")] == [5, 6]
    assert stale.describe().handle == table.handle
    stale.delete()
    assert [info.handle.name for info in box.resources()] == ["t"]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_alterations_and_renames_survive_a_kill_and_a_backup(tmp_path, checkpoints):
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container("box")
        first, second, stale = make_table(box, "a"), make_table(box, "b"), box.table("a")
        first.replace(range(50), np.ones((50, 5), np.float32))
        yard.checkpoint()
        box.snapshot("before")
        first.alter(max_rows=20, time_to_live=1000, expiry="write", learning_rate=2)
        for table, name in (first, "spare"), (second, "a"), (first, "b"):
            table.rename(name)
        expected = everything(box)
        if checkpoints:
            yard.checkpoint()
        daemon.restart()
        assert everything(box) == expected
        assert len(stale) == 20
        make_table(box, "b")
        box.backup(tmp_path / "backup")
        yard.container("copy").restore(tmp_path / "backup")
        assert everything(yard.container("copy")) == expected
        box.rollback("before")
        assert len(box.table("a")) == 50


def test_a_rollback_takes_an_alteration_back_under_open_objects(box):
    table = counting_table(box)
    box.snapshot("before")
    table.alter(learning_rate=0.25)
    box.rollback("before")
    box.delete_snapshot("before")
    table.apply_gradients([1], [-1])
    assert table.find(1) == 1


def test_open_objects_keep_their_own_tables_through_a_rollback_of_renames(box):
    live = counting_table(box, "t/live")
    live.insert([1], [5])
    box.snapshot("before")
    new = counting_table(box, "t/new")
    live.rename("t/old")
    new.rename("t/live")
    box.rollback("before")
    box.delete_snapshot("before")
    assert (live.find(1), live.describe().handle.name) == (5, "t/live")
    with pytest.raises(tensoryard.NotFoundError):
        new.find(1)


def test_new_tables_have_pytorchs_defaults_and_a_seed_from_their_name(yard, box):
    for name, optimizer in ("sgd", SGD()), ("adagrad", Adagrad()), ("adam", Adam()):
        assert make_table(box, name, optimizer=optimizer).optimizer == optimizer
    assert vars(box.table("adagrad").optimizer) == {
        "learning_rate": 0.01,
        "initial_accumulator": 0,
        "epsilon": 1e-10,
    }
    rows = [
        make_table(yard.container(container), name, initializer=Uniform()).lookup(1).tolist()
        for container, name in [("x", "users"), ("y", "users"), ("x", "items")]
    ]
    assert rows[0] == rows[1] != rows[2]


def test_only_given_settings_are_compared(box):
    make_table(box, initializer=Uniform(seed=0), optimizer=Adagrad(0.05, 0.1, 1e-7))
    table = make_table(
        box, initializer=Uniform(), optimizer=pickle.loads(pickle.dumps(Adagrad(0.05)))
    )
    assert (table.initializer.seed, table.optimizer.initial_accumulator) == (0, 0.1)
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"initial_accumulator 0.1, not 0"):
        make_table(box, initializer=Uniform(), optimizer=Adagrad(0.05, 0.0))


@pytest.mark.parametrize(("dtype", "start"), [("bfloat16", 1), ("float16", 1), ("float16", 2**-20)])
def test_narrow_rows_round_without_bias_by_the_key_and_the_step(box, dtype, start):
    step = start * (1e-4 if start == 1 else 1e-2)
    tables = [
        make_table(
            box, name, 100, value_dtype=dtype, initializer=Constant(start), optimizer=SGD(step)
        )
        for name in "ab"
    ]
    for number in range(200):
        tables[0].apply_gradients(range(20), -np.ones((20, 100)))
        for keys in range(19, 9, -1), range(10):
            tables[1].apply_gradients(keys, -np.ones((10, 100)))
        if number == 77:
            tables[1].replace(*tables[1].export_with_slots())
    assert with_slots(tables[0]) == with_slots(tables[1])
    moved = (tables[0].find(range(20)).astype(float) - start) / step
    assert moved.mean() == pytest.approx(200, rel=0.02)
    assert not (moved[0] == moved[1]).all()


def test_slots_of_another_optimizer_are_refused(box):
    source, target = make_table(box), make_table(box, "momentum", optimizer=SGD(0.1, 0.9))
    source.apply_gradients([1, 2], np.ones((2, 5)))
    keys, rows, slots = pickle.loads(pickle.dumps(source.export_with_slots()))
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"SGD with momentum.*Adagrad"):
        target.replace(keys[:1], rows[:1], slots[:1])
    target.replace(keys, rows)
    assert contents(target) == contents(source)


@pytest.mark.parametrize("optimizer", [Ftrl(0.1), Ftrl(0.1, 0.5, 0.01, 0.2, 1), Ftrl(0.1, 0)])
def test_a_row_survives_ftrls_first_step_and_a_new_rate(box, optimizer):
    table = make_table(box, width=3, optimizer=optimizer)
    table.insert([1], [[3, -2, 0]])
    table.apply_gradients([1], [[0, 0, 0]])
    np.testing.assert_allclose(table.find(1), [3, -2, 0], 1e-6)
    table.apply_gradients([1], [[1, 1, 1]])
    trained = table.find(1)
    assert (([3, -2, 0] - trained > 0) & ([3, -2, 0] - trained < 0.11)).all()
    for rate in 0.001, 0, 10:
        table.apply_gradients([1], [[0, 0, 0]], learning_rate=rate)
        np.testing.assert_allclose(table.find(1), trained, 1e-4)


def test_the_command_line_alters_renames_and_prints_the_first_rows(box, cli):
    table = counting_table(box)
    table.insert(range(30), np.arange(30, dtype=np.float32))
    assert len(cli("head", "box/t").stdout.splitlines()) == 10
    assert json.loads(cli("head", "box/t", "-n", "2", "--json").stdout) == [
        {"key": key, "value": key} for key in table.export()[0][:2]
    ]
    altered = cli("alter", "box/t", "--max-rows=5", "--learning-rate", "0.5", "--json")
    assert json.loads(altered.stdout)["spec"]["max_rows"] == len(table) == 5
    cli("alter", "box/t", code=2)
    cli("rename", "box/t", "u")
    cli("rename", "box/u", "box/v/w")
    assert "stays in its container" in cli("rename", "box/v/w", "other/t", code=1).stderr
    assert box.table("v/w").optimizer == SGD(0.5)
