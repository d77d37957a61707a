"""`top_k` against NumPy in float64."""

import concurrent.futures
import json
import threading

import numpy as np
import pytest

import tensoryard

METRICS = "dot", "cosine", "l2"
pytestmark = pytest.mark.usefixtures("each_store")


def filled(box, keys, rows, key_dtype="int64", **settings):
    layout = {"value_dtype": rows.dtype, "value_shape": rows.shape[1:]}
    table = box.table("t", key_dtype=key_dtype, **layout, **settings)
    table.replace(keys, rows)
    return table


def check(table, queries, k, metric):
    keys, rows = table.export()
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    got_keys, got_scores = table.top_k(queries, k, metric)
    for query, found, scores in zip(queries, got_keys, got_scores, strict=True):
        query = query.astype(np.float64).ravel()
        exact = np.linalg.norm(rows - query, axis=1) if metric == "l2" else (rows * query).sum(1)
        if metric == "cosine":
            norms = np.linalg.norm(rows, axis=1) * np.linalg.norm(query)
            exact = np.divide(exact, norms, np.zeros(len(rows)), where=norms != 0)
        exact = exact.astype(scores.dtype)
        best = np.lexsort((keys, exact if metric == "l2" else -exact))[:k]
        assert found.tolist() == keys[best].tolist()
        np.testing.assert_allclose(scores, exact[best], 1e-7 if scores.itemsize == 4 else 1e-13)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "float64", "uint8"])
def test_agrees_with_numpy(box, metric, kind):
    random = np.random.default_rng(1)
    rows = random.normal(size=(3000, 37)).astype("float32" if kind == "uint8" else kind)
    settings = {"quantization": kind} if kind == "uint8" else {}
    table = filled(box, random.permutation(3000) - 1500, rows, **settings)
    for count, k in ((1, 10), (3, 1), (21, 40)):
        queries = random.normal(size=(count, 37))
        check(table, queries.astype("float64" if kind == "float64" else "float32"), k, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize(("centre", "spread"), [(1000, 1e-3), (0, 1e-18), (0, 1e17), (1, 1e-6)])
def test_is_exact_where_float32_is_not(box, metric, count, centre, spread):
    random = np.random.default_rng(2)
    rows, queries = (
        np.float32(centre + spread * random.normal(size=(n, 16))) for n in (2000, count)
    )
    check(filled(box, range(2000), rows), queries, 5, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("key_dtype", ["int32", "int64", "string"])
def test_ties_go_to_the_lower_key(box, metric, key_dtype):
    random = np.random.default_rng(3)
    keys = random.permutation(500) - 250
    if key_dtype == "string":
        keys = [b"\0" * (n % 3) + b"%d" % n + b"\xff" * (n % 29) for n in keys]
    rows = np.float32(random.integers(-1, 2, (500, 2)))
    table = filled(box, keys, rows, key_dtype)
    check(table, np.float32([[1, 0], [0, 0], [1, 1], [0, -1], [2, 0]]), 120, metric)


def test_shapes_follow_the_queries_and_a_short_table(box):
    table = filled(box, [4, 5, 6], np.float32([[[1, 0]], [[0, 1]], [[np.nan, 0]]]))
    keys, scores = table.top_k([[0, 2]], 10)
    assert keys.tolist() == [5, 4, 6]
    np.testing.assert_array_equal(scores, np.float32([2, 0, np.nan]))
    assert table.top_k(np.ones((2, 3, 1, 2)), 2)[0].shape == (2, 3, 2)
    assert table.top_k([], 2)[0].shape == (0, 2)
    table.remove([4, 5, 6])
    assert table.top_k([[[0, 2]]], 10)[0].shape == (1, 0)


def test_refusals_name_the_cause(box):
    table = filled(box, [1], np.float32([[1, 2]]))
    for arguments, cause in (
        (([1, 2, 3], 1), r"box/t.*rows of shape \[2\], got float64\[3\]"),
        (([1, 2], 0), "k must be at least 1"),
        (([1, 2], 1, "euclid"), 'metric must be "dot", "cosine" or "l2"'),
        (([1, np.inf], 1), "finite"),
    ):
        with pytest.raises(tensoryard.InvalidArgumentError, match=cause):
            table.top_k(*arguments)
    with pytest.raises(tensoryard.InvalidArgumentError, match="needs rows of one or more floats"):
        box.table("ints", key_dtype="int64", value_dtype="int64").top_k(1, 1)


def test_finds_the_lasting_rows_while_others_come_and_go(box):
    rows = np.float32(np.arange(20_000)[:, None] * [1, 0, 0, 0])
    table, done = filled(box, range(20_000), rows), threading.Event()

    def churn():
        while not done.is_set():
            table.remove(range(15_000))
            table.insert(range(15_000), rows[:15_000])

    with concurrent.futures.ThreadPoolExecutor() as pool:
        churning = pool.submit(churn)
        found = [table.top_k([1, 0, 0, 0], 50)[0].tolist() for _ in range(30)]
        done.set()
        churning.result()
    assert found == [list(range(19_999, 19_949, -1))] * 30


@pytest.mark.only_in_memory
def test_a_long_search_lets_writers_in_and_stops_at_its_deadline(yard, box):
    # Equal rows tie, so each needs an exact score: minutes of work.
    table = filled(box, range(200_000), np.ones((200_000, 64), np.float32))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        search = pool.submit(table.top_k, np.ones((3000, 64), np.float32), 1, timeout=1.5)
        while not search.done():
            table.insert([1], np.ones((1, 64), np.float32), timeout=20)
        with pytest.raises(tensoryard.DeadlineExceededError):
            search.result()
    assert table.top_k(np.ones(64), 1, timeout=20)[0].tolist() == [0]


def test_the_command_line_gives_the_neighbours_of_a_key(box, cli):
    filled(box, ["cat", "dog", "car"], np.float32([[1, 0], [2, 1], [0, 1]]), "string")
    assert cli("nearest", "box/t", "cat", "-n", "1").stdout.split()[0] == "dog"
    found = json.loads(cli("nearest", "box/t", "car", "--metric=l2", "--json").stdout)
    assert [(each["key"], round(each["score"], 3)) for each in found] == [
        ("cat", 1.414),
        ("dog", 2),
    ]
    assert 'no key "cow"' in cli("nearest", "box/t", "cow", code=1).stderr


def test_a_float64_query_is_not_rounded_to_the_rows_dtype(box):
    table = filled(box, [1, 2], np.float32([[2**24], [2**24 + 2]]))
    keys, scores = table.top_k([2**24 + 0.75], 2, "l2")
    assert (keys.tolist(), scores.tolist()) == ([1, 2], [0.75, 1.25])


def test_float64_rows_whose_squares_leave_its_range_get_their_true_scores(box):
    table = filled(box, [1, 2, 3], np.array([[1, 1], [1e200, 0], [1e-200, 0]]))
    keys, cosines = table.top_k([1, 0], 3, "cosine")
    assert keys.tolist() == [2, 3, 1]
    np.testing.assert_allclose(cosines, [1, 1, 0.5**0.5])
    np.testing.assert_allclose(table.top_k([0, 0], 3, "l2")[1], [1e-200, 2**0.5, 1e200])
