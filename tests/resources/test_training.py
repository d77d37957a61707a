"""Lookups that create rows, optimizers and pooling. tests/pytorch compares them with PyTorch's."""

import concurrent.futures
import dataclasses

import numpy as np
import pytest
from safetensors.numpy import load_file

import tensoryard
from tensoryard import SGD, Adagrad, Adam, Constant, Ftrl, Normal, RowwiseAdagrad, Uniform
from tests.support.arrays import bits, strings
from tests.support.resource_contents import contents, with_slots
from tests.support.trainable_tables import make_table
from tools.daemon import Daemon

pytestmark = pytest.mark.usefixtures("each_store")

OPTIMIZERS = [
    SGD(0.05),
    SGD(0.05, momentum=0.9),
    Adagrad(0.1, 0.2, 1e-3),
    RowwiseAdagrad(0.1, 0.2, 1e-3),
    Adam(0.02, 0.8, 0.99, 1e-3),
    Ftrl(0.1, 0.2, l1=0.3, l2=0.1, beta=0.5),
]


def documented_step(rule, state, row, g, lr):
    """The formulas of docs/training.md. `state` is a dict that starts empty."""
    if isinstance(rule, SGD):
        state["v"] = rule.momentum * state.get("v", 0) + g
        return row - lr * state["v"]
    if isinstance(rule, Adam):
        t = state["t"] = state.get("t", 0) + 1
        m = state["m"] = rule.beta1 * state.get("m", 0) + (1 - rule.beta1) * g
        v = state["v"] = rule.beta2 * state.get("v", 0) + (1 - rule.beta2) * g * g
        return row - lr * m / (1 - rule.beta1**t) / (
            np.sqrt(v / (1 - rule.beta2**t)) + rule.epsilon
        )
    old = state.get("acc", rule.initial_accumulator)
    acc = state["acc"] = old + (np.mean(g * g) if isinstance(rule, RowwiseAdagrad) else g * g)
    if not isinstance(rule, Ftrl):
        return row - lr * g / (np.sqrt(acc) + rule.epsilon)
    z = state.get("z", 0)
    if state.get("lr", lr) != lr:
        divisor = (np.sqrt(old) + rule.beta) / lr + 2 * rule.l2
        z = np.where(row == 0, z, -row * divisor - np.sign(row) * rule.l1)
    state["lr"] = lr
    z = state["z"] = z + g - (np.sqrt(acc) - np.sqrt(old)) / lr * row
    return (np.clip(z, -rule.l1, rule.l1) - z) / ((np.sqrt(acc) + rule.beta) / lr + 2 * rule.l2)


@pytest.mark.parametrize("rule", OPTIMIZERS, ids=repr)
def test_an_optimizer_follows_its_formula_with_repeated_keys_and_changing_rates(box, rule):
    table, random = make_table(box, width=21, optimizer=rule), np.random.default_rng(1)
    rows = make_table(box, "twin", width=21).lookup(range(30)).astype(float)
    states = [{} for _ in rows]
    for step in range(100):
        keys, gradients = random.integers(0, 30, (4, 5)), random.normal(size=(4, 5, 21))
        rate = None if step % 2 else random.uniform(0.01, 0.1)
        table.apply_gradients(keys, gradients, learning_rate=rate)
        for key in np.unique(keys):
            total = gradients[keys == key].sum(0)
            rows[key] = documented_step(
                rule, states[key], rows[key], total, rate or rule.learning_rate
            )
    np.testing.assert_allclose(table.find(range(30)), rows, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_narrow_rows_are_computed_in_float32_and_rounded_to_a_neighbour(box, dtype):
    narrow, wide = make_table(box, value_dtype=dtype), make_table(box, "wide")
    keys, random = np.arange(50), np.random.default_rng(2)
    assert bits(narrow.lookup(keys)) == bits(wide.lookup(keys).astype(dtype))
    for gradient_dtype in (dtype, "float32"):
        exported, rows, slots = narrow.export_with_slots()
        wide.replace(exported, rows.astype("float32"), slots[:, :-1])
        ids, gradients = (
            random.integers(0, 50, 200),
            random.normal(size=(200, 5)).astype(gradient_dtype),
        )
        for table in narrow, wide:
            table.apply_gradients(ids, gradients)
        rounded = narrow.find(keys)
        assert (abs(rounded - wide.find(keys)) <= abs(np.spacing(rounded))).all()
        narrow_slots, wide_slots = (
            slots[np.argsort(keys)]
            for keys, _, slots in map(tensoryard.Table.export_with_slots, (narrow, wide))
        )
        assert bits(narrow_slots[:, :-1]) == bits(wide_slots)
    narrow.insert([1, 2], np.array([[2048] * 5, [1] * 5], dtype))
    assert narrow.lookup([1] + [2] * 32, combiner="sum")[0] == 2080


@pytest.mark.parametrize("initializer", [Uniform(-2, 3, seed=7), Normal(1, 2, seed=-7)], ids=repr)
@pytest.mark.parametrize("key_dtype", ["int32", "int64", "string"])
def test_a_new_row_depends_only_on_the_seed_and_the_key(box, initializer, key_dtype):
    keys = strings(list(map(str, range(2000)))) if key_dtype == "string" else np.arange(2000)
    first, second, reseeded = (
        make_table(box, name, 33, key_dtype, initializer=dataclasses.replace(initializer, **change))
        for name, change in {"a": {}, "b": {}, "c": {"seed": 8}}.items()
    )
    rows = first.lookup(keys)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(second.lookup, np.random.default_rng(3).choice(keys, (40, 100))))
    assert bits(second.lookup(keys[::-1])[::-1]) == bits(rows)
    assert len(second) == len(np.unique(rows, axis=0)) == 2000
    assert abs(np.corrcoef(rows.ravel(), reseeded.lookup(keys).ravel())[0, 1]) < 0.02
    expected = (
        [-1.5, -0.75, 0.5, 1.75, 2.5]
        if isinstance(initializer, Uniform)
        else [-1.563, -0.349, 1, 2.349, 3.563]
    )
    np.testing.assert_allclose(np.quantile(rows, [0.1, 0.25, 0.5, 0.75, 0.9]), expected, atol=0.05)


def test_only_lookups_and_gradients_create_rows(box):
    table = make_table(box, width=2, initializer=Constant(3), optimizer=SGD(1))
    assert table.find([1]).tolist() == table.find([[1]], combiner="sum").tolist() == [[0, 0]]
    assert table.lookup([]).shape == (0, 2)
    table.apply_gradients([], [])
    assert len(table) == 0
    assert table.lookup(1).tolist() == [3, 3]
    table.apply_gradients([2], [[1, 2]])
    assert table.find([1, 2]).tolist() == [[3, 3], [2, 1]]

    plain = make_table(box, "plain", 1, initializer=None, optimizer=None)
    with pytest.raises(tensoryard.FailedPreconditionError, match=r"box/plain.*initializer"):
        plain.lookup([1])
    with pytest.raises(tensoryard.FailedPreconditionError, match="optimizer"):
        plain.apply_gradients([1], [[1]])
    loaded = make_table(box, "loaded", 1, initializer=None, optimizer=SGD(1))
    loaded.insert([1], [[5]])
    with pytest.raises(tensoryard.FailedPreconditionError, match="key 2 has no row"):
        loaded.apply_gradients([1, 2], [[1], [1]])
    loaded.apply_gradients([1], [[1]])
    assert loaded.find(1) == 4


def test_a_table_keeps_its_settings_and_an_insert_resets_slots(box):
    make_table(box, optimizer=Adam(0.5), max_rows=9)
    table = box.table("t")
    assert (table.initializer, table.optimizer) == (Uniform(seed=1), Adam(0.5))
    for differing, message in [
        ({"optimizer": Adam(0.25)}, "learning_rate 0.5, not 0.25"),
        ({"optimizer": SGD(0.5)}, "optimizer adam, not sgd$"),
        ({"initializer": Uniform(seed=0)}, "seed 1, not 0"),
        ({"time_to_live": 5}, "time_to_live 0, not 5"),
        ({"max_rows": 0}, "max_rows 9, not 0"),
    ]:
        with pytest.raises(tensoryard.InvalidArgumentError, match=message):
            box.table("t", **differing)
    table.apply_gradients([1], np.ones((1, 5)))
    assert table.export_with_slots()[2].all()
    table.insert([1], np.ones((1, 5), np.float32))
    assert not table.export_with_slots()[2].any()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"value_dtype": "int32"}, "float32, float16 or bfloat16"),
        ({"width": 0}, "one or more"),
        ({"width": 100_000}, "with its slots"),
        ({"initializer": Uniform(1, 0)}, "low must not exceed high"),
        ({"initializer": Normal(stddev=np.nan)}, "stddev"),
        ({"initializer": Constant(1e5), "value_dtype": "float16"}, "float16 cannot hold"),
        ({"initializer": Uniform}, r"tensoryard.Uniform\(...\)"),
        ({"initializer": Uniform(low=None)}, "low"),
        ({"optimizer": "adam"}, "tensoryard.Adam"),
        ({"optimizer": SGD(-1)}, "learning_rate"),
        ({"optimizer": Adam(beta2=1)}, "beta2"),
        ({"optimizer": Adagrad(1, 0, 0)}, "epsilon"),
        ({"max_rows": -1}, "max_rows"),
        ({"max_rows": 1, "eviction": "fifo"}, "lru, lfu"),
        ({"eviction": "lfu"}, "without max_rows or max_bytes"),
        ({"initializer": None, "admit_after": 2}, "without an initializer"),
        ({"time_to_live": np.inf}, "time_to_live"),
    ],
)
def test_bad_settings_are_named(box, settings, message):
    with pytest.raises(tensoryard.InvalidArgumentError, match=message):
        make_table(box, **settings)
    assert box.resources() == []


@pytest.mark.parametrize(
    ("gradients", "options", "message"),
    [
        ([[1], [np.nan], [1]], {}, "finite.*key 2"),
        ([[-np.inf]], {"combiner": "sum", "offsets": [0]}, "finite.*bag 0"),
        ([[1], [1], [1e30]], {}, "key 3 .* slots"),
        ([[1], [1], [1]], {"learning_rate": 1e6}, "key 1 .* float16"),
        ([[1], [1], [1]], {"learning_rate": np.nan}, "learning_rate"),
        ([[1], [1], [1]], {"learning_rate": [1]}, "scalar"),
        ([[1], [1]], {}, r"must be float32\[3,1\]"),
        ([[1]], {"offsets": [0]}, "combiner"),
        ([[1]], {"combiner": "sum", "offsets": [1]}, "start at 0"),
        ([[1]] * 2, {"combiner": "sum", "offsets": [0, 4]}, "at most 3"),
        ([[1]] * 3, {"combiner": "sum", "offsets": [0, 2, 1]}, "1 follows 2"),
        ([], {"combiner": "sum", "offsets": []}, "no bag"),
        ([1], {"combiner": "sum", "weights": [1, 2]}, "one for each key"),
        ([1], {"combiner": "sum", "weights": [1, 2, np.inf]}, "weights must be finite"),
    ],
)
def test_a_bad_step_changes_nothing(box, gradients, options, message):
    table = make_table(box, width=1, value_dtype="float16")
    table.lookup([1, 2])
    before = with_slots(table)
    with pytest.raises(tensoryard.InvalidArgumentError, match=f"box/t.*{message}"):
        table.apply_gradients([1, 2, 3], gradients, **options)
    assert with_slots(table) == before


@pytest.mark.parametrize("combiner", ["sum", "mean"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_pooling_and_its_gradient_are_a_matrix_and_its_transpose(yard, box, combiner, is_weighted):
    pooled, plain, random = (
        make_table(box, "a", (2, 3)),
        make_table(box, "b", (2, 3)),
        np.random.default_rng(4),
    )
    for step in range(20):
        keys = random.integers(0, 25, 12)
        weights = random.uniform(0.5, 2, 12) if is_weighted else None
        offsets = np.sort([0, *random.integers(0, 13, 5)]) if step % 2 else np.arange(0, 12, 2)
        matrix = np.zeros((6, 12))
        matrix[np.searchsorted(offsets, range(12), "right") - 1, range(12)] = (
            1 if weights is None else weights
        )
        if combiner == "mean":
            matrix /= np.maximum(matrix.sum(1, keepdims=True), 1e-9)
        gradients = random.normal(size=(6, 2, 3))
        expected = np.tensordot(matrix, plain.lookup(keys), 1)
        plain.apply_gradients(keys, np.tensordot(matrix.T, gradients, 1))
        if step % 2 == 0:
            keys, offsets, weights = (
                keys.reshape(6, 2),
                None,
                weights.reshape(6, 2) if is_weighted else None,
            )
        bags = {"combiner": combiner, "offsets": offsets, "weights": weights}
        with yard.batch() as batch:
            reads = batch.lookup(pooled, keys, **bags), batch.find(pooled, keys, **bags)
            batch.apply_gradients(pooled, keys, gradients, **bags)
        for read in reads:
            np.testing.assert_allclose(read.result(), expected, atol=1e-5)
    np.testing.assert_allclose(pooled.find(range(25)), plain.find(range(25)), atol=1e-5)


def test_pooling_refuses_work_beyond_reason(box):
    table = make_table(box, width=100_000, optimizer=None)
    with pytest.raises(tensoryard.ResourceExhaustedError, match="at most 8"):
        table.lookup(np.zeros(50_000, np.int64), combiner="sum")
    with pytest.raises(tensoryard.ResourceExhaustedError):
        table.lookup(np.zeros((1 << 30, 0), np.int64), combiner="sum")
    with pytest.raises(tensoryard.ResourceExhaustedError, match="message"):
        table.lookup(range(10))
    assert len(table) == 0


@pytest.mark.parametrize("durability", ["memory", "sync"])
def test_eight_trainers_lose_no_update_even_across_a_kill(durability):
    with Daemon(f"--durability={durability}") as daemon:
        box = tensoryard.connect(daemon.address).container("box")
        table = make_table(box, width=3, initializer=Constant(), optimizer=SGD(1))
        counted = make_table(box, "counted", width=3, optimizer=Adagrad(initial_accumulator=0))
        batches = np.random.default_rng(5).integers(0, 300, (8, 60, 40))

        def train(steps):
            for step, keys in enumerate(steps):
                table.lookup(keys[:20])
                table.apply_gradients(keys, -np.ones((40, 3)))
                counted.apply_gradients(np.unique(keys), np.ones((len(set(keys)), 3)))
                if step == 30 and steps is first and durability == "sync":
                    daemon.restart()

        first, *others = batches
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(train, [first, *others]))
        assert (np.bincount(batches.ravel()) == table.find(range(300)).T).all()
        keys, _, slots = counted.export_with_slots()
        assert ([(batches == key).any(-1).sum() for key in keys] == slots.T).all()


def test_a_lookup_of_keys_that_exist_writes_nothing(yard):
    box = yard.container("followed")
    box.set_durability("sync")
    table, feed = make_table(box), box.changes()
    table.lookup([1, 2])
    assert len(feed.poll()) == 1
    syncs = yard.server_info().sync_count
    for _ in range(20):
        table.lookup([2, 1])
    assert feed.poll() == []
    assert yard.server_info().sync_count <= syncs + 1  # The timer's.
    box.set_durability(None)


@pytest.mark.parametrize("rule", OPTIMIZERS, ids=repr)
def test_slots_and_settings_travel_with_their_rows(yard, box, cli, tmp_path, rule):
    table, keys = make_table(box, width=40, optimizer=rule, max_rows=10**6), np.arange(3000)
    gradients = np.random.default_rng(6).normal(size=(3000, 40))
    table.apply_gradients(keys, gradients)
    cli("export", "box/t", "t.safetensors")
    cli("import", "imported/t", "t.safetensors")
    box.backup(tmp_path / "backup")
    yard.container("restored").restore(tmp_path / "backup")
    make_table(yard.container("replaced"), width=40, optimizer=rule, max_rows=10**6).replace(
        *table.export_with_slots()
    )
    assert ("slots" in load_file(tmp_path / "t.safetensors")) == (rule != SGD(0.05))
    table.apply_gradients(keys, gradients)
    for name in ("imported", "restored", "replaced"):
        copy = yard.container(name).table("t")
        copy.apply_gradients(keys, gradients)
        assert (copy.describe().spec, with_slots(copy)) == (
            table.describe().spec,
            with_slots(table),
        )


@pytest.mark.parametrize("rule", OPTIMIZERS, ids=repr)
def test_the_command_line_shows_a_table_with_settings(box, cli, rule):
    make_table(box, optimizer=rule, max_rows=5, time_to_live=99).lookup([1])
    assert "int64 -> float32[5]" in cli("ls").stdout
    assert all(word in cli("describe", "box/t").stdout for word in ("learning_rate", "evicted"))
    assert cli("get", "box/t", "1").stdout.startswith("1  [")


def test_slots_that_cannot_be_kept_are_mentioned(box, cli):
    table = make_table(box)
    table.apply_gradients([1], np.ones((1, 5)))
    serving = make_table(box, "serving", initializer=None, optimizer=None)
    assert "safetensors keep settings and slots" in cli("export", "box/t", "t.csv").stderr
    cli("export", "box/t", "t.safetensors")
    assert "slots are left out" in cli("import", "box/serving", "t.safetensors").stderr
    assert contents(serving) == contents(table)
    with pytest.raises(tensoryard.InvalidArgumentError, match="has no optimizer"):
        serving.replace(*table.export_with_slots())
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"slots must be float32\[1,5\]"):
        table.replace(*table.export(), [[1, 2]])
