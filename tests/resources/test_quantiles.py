"""Quantile streams from Python."""

import concurrent.futures
import json

import numpy as np
import pytest

import tensoryard
from benchmarks.rank_error import rank_error
from tests.support.resource_contents import everything
from tools.daemon import Daemon

INF, NAN = np.inf, np.nan
SHAPES = {
    "uniform": lambda random, n: random.random(n),
    "heavy-tailed": lambda random, n: random.standard_cauchy(n),
    "sorted": lambda random, n: np.sort(random.normal(size=n)),
    "mostly duplicates": lambda random, n: np.where(
        random.random(n) < 0.9, random.integers(0, 5, n), random.uniform(-1, 6, n)
    ),
}


@pytest.fixture
def stream(box):
    return box.quantile_stream("q", 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_ten_million_weighted_values_from_eight_workers_are_ranked_within_epsilon(stream, shape):
    random = np.random.default_rng(1)
    count = 10_000_000
    values, weights = SHAPES[shape](random, count), random.lognormal(0, 2, count)

    def work(slot, begin, end):
        start = slot * count // 8
        for first in range(start + begin, start + end, 12_500):
            stream.add(values[first : first + 12_500], weights[first : first + 12_500])

    memory = []
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for begin, end in ((0, 12_500), (12_500, 125_000), (125_000, 1_250_000)):
            list(pool.map(work, range(8), [begin] * 8, [end] * 8))
            memory.append(stream.describe().bytes)

    probabilities = np.linspace(0, 1, 10_001)
    error = rank_error(values, weights, probabilities, stream.quantiles(probabilities)[:, 0])
    stats = stream.stats()
    assert error - 1e-9 <= stats.error[0] <= stream.epsilon == 0.001
    assert stats.count == count
    assert stats.weight == pytest.approx(weights.sum())
    for values_so_far, held in zip((1e5, 1e6, 1e7), memory, strict=True):
        assert held <= 32 / stream.epsilon * np.log2(
            stream.epsilon * values_so_far
        )  # 32 bytes a row.


def test_few_values_give_what_numpy_gives(box):
    values = np.random.default_rng(1).normal(size=(997, 3))
    stream = box.quantile_stream("q", 3)
    for part in np.array_split(values, 7):
        stream.add(part)
    wanted = np.linspace(0, 1, 12).reshape(3, 4)
    assert np.array_equal(
        stream.quantiles(wanted), np.quantile(values, wanted, 0, method="inverted_cdf")
    )
    assert not stream.stats().error.any()


@pytest.mark.parametrize(
    ("values", "weights", "quantiles", "boundaries"),
    [
        ([], None, [NAN] * 3, []),
        ([NAN, NAN], None, [NAN] * 3, []),
        ([1, 2], 0, [NAN] * 3, []),
        ([1, 2, 3], [0, 5, 0], [2, 2, 2], [2]),
        ([7] * 5000, None, [7, 7, 7], [7]),
        ([0] * 5 + [1] * 95, None, [0, 1, 1], [0, 1]),
        ([-0.0, 0.0], None, [0, 0, 0], [0]),
        ([INF, 1, NAN, -INF], None, [-INF, 1, INF], [-INF, 1, INF]),
        ([1, 2], [1e-300, 1e280], [1, 2, 2], [1, 2]),
    ],
)
def test_odd_input_has_defined_results(stream, values, weights, quantiles, boundaries):
    stream.add(values, weights)
    np.testing.assert_array_equal(stream.quantiles([0, 0.5, 1])[:, 0], quantiles)
    stats = stream.stats()
    assert (stats.nan_count, stats.error) == (np.isnan(values).sum(), 0)
    assert stream.flush(4)[0].tolist() == boundaries


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda s: s.add([[1, 2]]), r"shape \[n, 1\]"),
        (lambda s: s.add(["a"]), "values"),
        (lambda s: s.add({"a": [1]}), "have no names"),
        (lambda s: s.add([{"a": 1}]), "must be numbers, got a list of object"),
        (lambda s: s.add([1j]), "values"),
        (lambda s: s.add([1, 2], [1]), r"shape \[2\]"),
        (lambda s: s.add([1, 2], [1, -1]), "row 1 has -1"),
        (lambda s: s.add([1], NAN), "has nan"),
        (lambda s: s.add([1], INF), "has inf"),
        (lambda s: s.add(np.ones(200_000), np.arange(200_000)[::-1] - 1), "row 199999 has -1"),
        (lambda s: s.add([1], part=1.5), "part must be"),
        (lambda s: s.add([1], part="x" * 1025), "1024 bytes"),
        (lambda s: s.quantiles(50), "from 0 to 1, got 50"),
        (lambda s: s.quantiles(NAN), "from 0 to 1"),
        (lambda s: s.flush(0), "num_buckets must be"),
        (lambda s: s.flush(2**40), "num_buckets must be"),
        (lambda s: s.set_boundaries([[2, 1]]), "in order"),
        (lambda s: s.set_boundaries([[NAN]]), "not NaN"),
        (lambda s: s.set_boundaries([[1], [2]]), "got boundaries for 2"),
    ],
)
def test_a_bad_call_names_the_stream_and_changes_nothing(box, stream, call, text):
    stream.add([1, 2])
    before = everything(box)
    with pytest.raises(tensoryard.InvalidArgumentError, match=f'"box/q": .*{text}'):
        call(stream)
    assert everything(box) == before


@pytest.mark.parametrize(
    ("features", "epsilon"),
    [(1, 0), (1, 1), (1, NAN), (0, 0.1), (2**17, 0.1), (["a", "a"], 0.1), ("abc", 0.1)],
)
def test_a_bad_layout_creates_nothing(box, features, epsilon):
    with pytest.raises(tensoryard.InvalidArgumentError):
        box.quantile_stream("q", features, epsilon=epsilon)
    assert box.resources() == []


@pytest.mark.parametrize("checkpoint", [False, True])
def test_unflushed_values_and_their_parts_survive_a_restart(checkpoint):
    with Daemon("--max-message-size=1MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        stream = yard.container().quantile_stream("q", 1)
        large = np.random.default_rng(1).random(300_000)
        assert stream.add(large, part="large")
        assert stream.add([NAN, 5], part=7)
        before = everything(yard.container())
        if checkpoint:
            yard.checkpoint()
        daemon.restart()
        assert not stream.add(large, part="large")
        assert not stream.add([5, NAN], part="7")
        with pytest.raises(tensoryard.AlreadyExistsError):
            stream.add([1], part=7)
        assert everything(yard.container()) == before
        stream.flush(2)
        daemon.restart()
        assert not stream.add([5, NAN], part=7)
        stream.flush(2, forget_parts=True)
        assert stream.add([1], part=7)


def test_missing_values_count_as_nan_and_a_second_flush_loses_nothing(stream):
    stream.add_pages([np.ma.array([1, -9999], mask=[0, 1]), [2, None]])
    assert stream.stats().nan_count == 2
    assert [stream.flush(2)[0].tolist() for _ in range(2)] == [[1, 2]] * 2


def test_a_part_in_pages_counts_whole_or_not_at_all(stream):
    def pages(fail):
        yield [1, 2], None
        if fail:
            raise OSError
        yield [3], 2

    with pytest.raises(OSError):  # noqa: PT011
        stream.add_pages(pages(fail=True), part="p")
    assert stream.stats().weight == 0
    assert stream.add_pages(pages(fail=False), part="p")
    assert stream.stats().weight == 4


def test_named_features_are_binned_into_equal_weights(box):
    stream = box.quantile_stream("q", ["age", "flag"])
    columns = {"flag": np.arange(100) >= 90, "unused": [], "age": np.arange(100)}
    with pytest.raises(tensoryard.FailedPreconditionError, match="no boundaries"):
        stream.bucketize(columns)
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"lacks \['flag'\]"):
        stream.add({"age": [1]})
    stream.add(columns)
    assert [ends.tolist() for ends in stream.flush(4)] == [[24, 49, 74, 99], [0, 1]]
    assert not stream.stats().weight.any()
    assert np.bincount(stream.bucketize(columns)[:, 0]).tolist() == [25] * 4
    stream.set_boundaries({"flag": [], "age": [10, 20]})
    assert stream.bucketize([[10, 5], [99, NAN]]).tolist() == [[0, 0], [1, -1]]


def test_tensorflows_ops_and_raw_values_meet_in_one_stream(yard, stream):
    ops, handle = yard.raw_ops, {"quantile_stream_resource_handle": stream}
    summaries = ops.BoostedTreesMakeQuantileSummaries(
        float_values=[[1.0, NAN, 2.0]], example_weights=[1.0], epsilon=0.1
    )
    ops.BoostedTreesQuantileStreamResourceAddSummaries(summaries=summaries, **handle)
    with pytest.raises(tensoryard.InvalidArgumentError, match="only raw values can be merged"):
        ops.QuantileStreamMerge(stream=stream, source=stream)
    stream.add([3, 4])
    assert stream.quantiles([0, 0.5, 1]).ravel().tolist() == [1, 2, 4]
    ops.BoostedTreesQuantileStreamResourceFlush(num_buckets=np.int64(8), **handle)
    assert stream.boundaries()[0].tolist() == [1, 2, 3, 4]


def test_describe_draws_the_distribution(cli, box):
    stream = box.quantile_stream("q", ["bell", "flat", "constant", "empty", "extreme"])
    random = np.random.default_rng(1)
    stream.add(
        {
            "bell": random.normal(size=20_000),
            "flat": random.random(20_000),
            "constant": np.ones(20_000),
            "empty": np.full(20_000, NAN),
            "extreme": np.tile([-INF, -1.7e308, 1.7e308, INF], 5000),
        }
    )
    lines = {line.split()[0]: line for line in cli("describe", "box/q").stdout.splitlines() if line}
    bars = {name: [c for c in line if "▁" <= c <= "█"] for name, line in lines.items()}
    assert max(bars["bell"][0], bars["bell"][-1]) <= "▂" < "▇" <= bars["bell"][16]
    assert min(bars["flat"]) >= "▆"
    assert [len(bars[name]) for name in ("flat", "constant", "empty", "extreme")] == [32, 1, 0, 2]
    features = json.loads(cli("describe", "box/q", "--json").stdout)["features"]
    assert features[3]["nan_count"] == 20_000
    stream.flush(4)
    assert cli("describe", "box/q").stdout.count("┼") >= 8


def test_a_part_stays_counted_after_a_flush_and_other_rows_are_refused(box):
    stream = box.quantile_stream("parts", 1)
    parts = np.arange(12 * 100_000, dtype=np.float64).reshape(12, -1)  # Each takes several pages.
    for number, part in enumerate(parts):
        stream.add(part, part=number)
    (boundaries,) = stream.flush(4)
    assert not stream.add(parts[3][::-1].astype(np.float32), part=3)
    assert not stream.add_pages(np.array_split(parts[3], 7), part=3)
    for other in ({"values": parts[3][1:]}, {"values": parts[3], "weights": 2}):
        with pytest.raises(tensoryard.AlreadyExistsError, match='part "3" has been counted'):
            stream.add(**other, part=3)
    assert stream.flush(4, forget_parts=True)[0].tolist() == boundaries.tolist()
    assert stream.add([1.0], part=3)


@pytest.mark.parametrize(
    ("values", "asked", "sizes"),
    [
        ([0] * 900 + list(range(1, 101)), 10, [900] + [12] + [11] * 8),
        ([1] * 3 + [2] * 4 + [3] * 8 + [4] * 30 + [5] * 55, 5, [3, 4, 8, 30, 55]),
        ([0] * 16 + [3, 3, 7, 7], 3, [16, 2, 2]),
        ([*range(-20, 0), *[0] * 500, *range(1, 41)], 7, [10, 10, 500, 10, 10, 10, 10]),
        ([1] * 5 + [2] * 90 + [3] * 5, 2, [95, 5]),
    ],
)
def test_a_heavy_value_gets_one_bucket_and_the_rest_share_the_others(stream, values, asked, sizes):
    stream.add(values)
    stream.flush(asked)
    assert np.bincount(stream.bucketize(values)).tolist() == sizes


@pytest.mark.parametrize("pieces", [1, 40])
@pytest.mark.parametrize("named", [False, True])
def test_a_feature_of_mostly_zeros_gets_all_its_buckets(stream, pieces, named):
    random = np.random.default_rng(1)
    values = np.where(random.random(400_000) < 0.95, 0, random.normal(size=400_000))
    for number, piece in enumerate(np.array_split(values, pieces)):
        stream.add(piece, part=number if named else None)
    assert len(stream.flush(256)[0]) == 256
    buckets = stream.bucketize(values)
    (zeros,) = set(buckets[values == 0].tolist())
    others = np.bincount(buckets[values != 0], minlength=256)
    assert others[zeros] == 0
    assert np.delete(others, zeros) == pytest.approx((values != 0).sum() / 255, rel=0.5)


@pytest.mark.parametrize("seed", range(20))
def test_a_flush_gives_as_many_buckets_as_there_are_values_to_fill(stream, seed):
    random = np.random.default_rng(seed)
    values, asked = random.zipf(1.2 + seed / 10, 900) * random.choice([-1, 1], 900), 1 + 3 * seed
    stream.add(values)
    (ends,) = stream.flush(asked)
    assert len(ends) == min(asked, len(set(values)))
    assert np.bincount(stream.bucketize(values)).all()


def test_named_parts_give_the_same_bytes_in_any_order_and_after_a_restart():
    random = np.random.default_rng(1)
    parts = [random.lognormal(size=(rows, 2)) for rows in [2000] * 9 + [1, 70, 9000, 200_000]]
    weights = [random.random(len(part)) for part in parts]
    results = set()
    with Daemon() as daemon, tensoryard.connect(daemon.address) as yard:
        stream = yard.container().quantile_stream("q", 2)
        for attempt in range(4):
            for place, number in enumerate(random.permutation(len(parts))):
                stream.add(parts[number], weights[number], part=number)
                if place == attempt == 3:
                    yard.checkpoint()
                    daemon.restart()
            seen = [stream.quantiles([0.1, 0.5]), stream.stats().weight]
            results.add(tuple(a.tobytes() for a in seen + stream.flush(256, forget_parts=True)))
    assert len(results) == 1
