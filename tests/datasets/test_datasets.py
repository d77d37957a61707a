"""Pipelines that are built, registered and read from Python."""

import collections
import itertools
import json
import math
import pickle

import numpy as np
import pytest

import tensoryard
from tensoryard import data
from tensoryard._datasets._graph import GraphWriter
from tensoryard.v1 import graph_pb2
from tests.support.arrays import DTYPES, bits, random_array
from tests.support.polling import wait_until
from tools.daemon import Daemon

Pair = collections.namedtuple("Pair", "left right")
TEN = data.range(10)
MATRIX = np.arange(-5, 7, dtype=np.float32).reshape(3, 4)


def listed(box, pipeline):
    return [np.asarray(element).tolist() for element in box.dataset("", pipeline)]


@pytest.mark.parametrize(
    ("pipeline", "expected", "cardinality"),
    [
        (data.range(5, -5, -4), [5, 1, -3], 3),
        (TEN.skip(3).take(5).shard(2, 1), [4, 6], 2),
        (TEN.take(5).batch(2), [[0, 1], [2, 3], [4]], 3),
        (TEN.batch(4, drop_remainder=True).unbatch(), list(range(8)), None),
        (TEN.take(2).cache().repeat(2).concatenate(TEN.take(1)).prefetch(), [0, 1, 0, 1, 0], 5),
        (TEN.filter(lambda x: x > 99).repeat(), [], math.inf),
        (
            TEN.filter(lambda x: x < 2).concatenate(TEN.filter(lambda x: x < 0).repeat()),
            [0, 1],
            math.inf,
        ),
        (data.zip(TEN.repeat(), TEN.skip(8)), [[0, 8], [1, 9]], 2),
        (TEN.take(4).flat_map(data.range), [0, 0, 1, 0, 1, 2], None),
        (
            data.range(1, 4).interleave(lambda n: data.from_tensors(n).repeat(n), 2),
            [1, 2, 2, 3, 3, 3],
            None,
        ),
        (
            data.range(1, 3)
            .flat_map(lambda n: data.range(n).batch(9))
            .padded_batch(2, padding_values=-1),
            [[[0, -1], [0, 1]]],
            None,
        ),
        (data.range(6).shuffle(4, seed=7).repeat(2), [0, 4, 2, 3, 5, 1, 1, 3, 0, 2, 4, 5], 12),
    ],
)
def test_stages(box, pipeline, expected, cardinality):
    assert listed(box, pipeline) == expected
    assert box.dataset("", pipeline).cardinality == cardinality


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2 - 1) / 4 + x[0],
        lambda x: (x // 2, x % -3, -(abs(x) ** 2)),
        lambda x: np.where((x > 0) & ~(x == 3) | (x <= -5), x, 0.5),
        lambda x: (x.astype("int16") // 3, x.astype("int64") / 2, x.astype(bool)),
        lambda x: (x[::-1, None, 1:], x[..., -1], x.T, x.reshape(2, -1)),
        lambda x: (np.stack([x, x + 1], -1), np.concatenate([x, x[:1]]), np.squeeze(x[:1])),
        lambda x: (np.clip(x, -1, 2), np.take(x, [2, 0], 1), np.floor(x / 3), np.zeros_like(x)),
        lambda x: tuple(x),
    ],
)
def test_a_traced_function_gives_what_numpy_does(box, function):
    dataset = box.dataset("", data.from_tensors(MATRIX).map(lambda x: {"y": function(x)}))
    (element,) = dataset
    results = [r if isinstance(r, tuple) else (r,) for r in (element["y"], function(MATRIX))]
    specs = dataset.element_spec["y"]
    for found, expected, spec in zip(
        *results, [specs] if isinstance(specs, data.TensorSpec) else specs, strict=True
    ):
        np.testing.assert_array_equal(found, expected, strict=True)
        assert spec == (expected.dtype, expected.shape)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (np.sin, "numpy.sin"),
        (np.mean, "numpy.mean"),
        (lambda x: x.sum(), r"\.sum"),
        (lambda x: 1 if x > 0 else 0, "`if`"),
        (math.sqrt, "Python number"),
        (lambda x: x.astype("string"), "a cast"),
        (lambda x: f"part-{x}", "as text"),
        (str, "as text"),
        (lambda x: np.maximum(x, 0, out=x), "out="),
        (lambda x: np.zeros_like(x, dtype=float), "dtype="),
        (lambda x: x & 1, "are for bools"),
        (lambda x: np.arange(10)[x], "Python number|data.take"),
    ],
)
def test_what_cannot_be_traced_fails_at_once_by_name(function, name):
    with pytest.raises(tensoryard.UnimplementedError, match=name):
        TEN.map(function)


def test_elements_keep_their_structure_and_every_bit(box):
    random = np.random.default_rng(1)
    arrays = {dtype: random_array(random, dtype, (3, 2)) for dtype in DTYPES}
    dataset = box.dataset("d", data.from_tensor_slices((arrays, Pair([1, 2, 3], ["a", "b", "c"]))))
    for i, (found, pair) in enumerate(pickle.loads(pickle.dumps(dataset))):
        assert {k: bits(v) for k, v in found.items()} == {k: bits(v[i]) for k, v in arrays.items()}
        assert (pair.left, pair.right) == (i + 1, b"abc"[i : i + 1])
    assert i == 2


def test_arrays_far_over_the_message_limit_go_in_pieces(box):
    rows = np.arange(1_500_000).reshape(-1, 500)
    pipeline = data.from_tensor_slices({"row": rows, "text": rows[:, 0].astype(str)}).batch(100)
    box.dataset("d", pipeline)
    assert np.array_equal(
        np.concatenate([batch["row"] for batch in box.dataset("d", pipeline)]), rows
    )
    rows[-1, -1] = 0
    with pytest.raises(tensoryard.InvalidArgumentError, match='"box/d": it exists with another'):
        box.dataset("d", pipeline)
    with pytest.raises(tensoryard.ResourceExhaustedError, match="reply with element 0"):
        list(box.dataset("", data.from_tensor_slices(rows).batch(1000)))


def test_a_name_keeps_its_first_content(box):
    for _ in range(2):
        box.dataset("d", TEN.map(lambda x: {"x": x + 1}))
    for other in (TEN.map(lambda x: {"x": x + 2}), TEN.map(lambda x: {"y": x + 1})):
        with pytest.raises(tensoryard.InvalidArgumentError, match="exists with another"):
            box.dataset("d", other)


def test_each_epoch_and_each_unseeded_pass_has_its_own_shuffle(box):
    seeded, unseeded = (
        box.dataset("", data.range(50).shuffle(50, seed=seed)) for seed in (1, None)
    )
    assert list(seeded) == list(seeded.read(epoch=0)) != list(seeded.read(epoch=1))
    assert list(unseeded) != list(unseeded)
    assert sorted(unseeded) == list(range(50))


@pytest.mark.parametrize(
    ("pipeline", "text"),
    [
        (TEN.batch(0), "BatchDatasetV2: batch_size must be at least 1"),
        (TEN.shard(2, 2), "ShardDataset: index must be at most 1"),
        (TEN.shuffle(0), "buffer_size must be positive"),
        (data.range(0, 1, 0), "step must not be 0"),
        (data.from_text_lines("a"), "TextLineDataset: .*--dataset-root"),
    ],
)
def test_a_pipeline_that_cannot_run_is_refused_when_it_is_registered(box, pipeline, text):
    with pytest.raises(tensoryard.Error, match=text):
        box.dataset("d", pipeline)
    assert box.resources() == []


def test_a_failure_comes_after_the_elements_before_it(box):
    seen = []
    with pytest.raises(
        tensoryard.InvalidArgumentError, match=r'"box/d": map: FloorDiv: .* not be 0'
    ):
        seen.extend(box.dataset("d", data.range(3, -1, -1).map(lambda x: 6 // x)))
    with pytest.raises(tensoryard.InvalidArgumentError, match="FloorDiv"):
        seen.extend(
            box.dataset(
                "", data.range(3, -1, -1).map(lambda x: 6 // x).map(abs, num_parallel_calls=8)
            )
        )
    assert seen == [2, 3, 6] * 2


def test_a_slow_parallel_map_keeps_its_order(box):
    wide = np.ones((1000, 1), np.int64)
    pipeline = data.range(40).map(lambda x: (x * wide * wide.T)[-1, -1], num_parallel_calls=-1)
    assert listed(box, pipeline) == list(range(40))


def test_pipelines_that_would_never_yield_or_would_fill_the_memory_harm_nobody():
    with Daemon("--memory-limit=64MiB") as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container()
        barren = box.dataset("", TEN.repeat().filter(lambda x: x < 0))
        with pytest.raises(tensoryard.DeadlineExceededError, match="element 0 to be prepared"):
            list(barren.read(timeout=0.3))
        doubled = TEN
        for _ in range(40):
            doubled = data.zip(doubled, doubled).map(lambda a, b: a)
        for greedy in (TEN.repeat().shuffle(2**60), TEN.repeat().batch(2**60), doubled):
            with pytest.raises(tensoryard.ResourceExhaustedError):
                list(box.dataset("", greedy))
        endless = box.dataset("", data.from_tensors(np.ones(1 << 15)).repeat().map(lambda x: x + 1))
        assert len(list(itertools.islice(endless, 500))) == 500
        box.reset()
        wait_until(lambda: yard.server_info().memory_used_bytes < 100_000)


def test_functions_cannot_chain_stages_beyond_the_limit(yard):
    def chain(length, step):
        dataset = graph_pb2.Node(name="0", op="DummyMemoryCache")
        return [dataset, *(graph_pb2.Node(name=str(i + 1), **step(str(i))) for i in range(length))]

    function = graph_pb2.Function(
        signature={"name": "f", "inputs": [{"name": "0"}], "outputs": [{"name": "out"}]},
        nodes=chain(400, lambda last: {"op": "UnbatchDataset", "inputs": [last]})[1:],
        results={"out": "400"},
    )
    call = {"op": "PartitionedCall", "attrs": {"f": {"function": {"name": "f"}}}}
    nodes = [
        *chain(400, lambda last: call | {"inputs": [last]}),
        {"op": "_Retval", "inputs": ["400"]},
    ]
    graph = graph_pb2.Graph(nodes=nodes, library={"functions": [function]})
    with pytest.raises(tensoryard.ResourceExhaustedError, match="at most 1000 stages"):
        yard.raw_ops.RegisterDatasetV2(dataset=graph.SerializeToString(), address="", protocol="")


def test_mutated_graphs_are_refused_or_run(yard, box):
    pipeline = data.zip(TEN.shuffle(3).cache(), data.from_tensor_slices(MATRIX).repeat(2)).filter(
        lambda n, row: n > 1
    )
    pipeline = (
        pipeline.padded_batch(2)
        .map(lambda n, rows: data.one_hot(n, 4) + rows[::-1])
        .flat_map(data.from_tensor_slices)
    )
    whole, random, ran = GraphWriter(None).write(pipeline._source), np.random.default_rng(1), 0
    for round_ in range(1500):
        graph = bytearray(whole)
        graph[random.integers(len(graph))] = random.choice([0, 1, 2, 3, 7, 9, 48, 49, 127, 255])
        try:
            names = {"container": "box", "requested_dataset_id": str(round_)}
            yard.raw_ops.RegisterDatasetV2(dataset=bytes(graph), address="", protocol="", **names)
            ran += bool(list(itertools.islice(box.dataset(str(round_)).read(timeout=1), 5)))
        except tensoryard.Error as error:
            assert not isinstance(error, (tensoryard.InternalError, tensoryard.UnavailableError))  # noqa: PT017
    assert ran > 50


def test_only_a_dataset_with_a_generated_name_expires_and_only_when_unused():
    with Daemon("--dataset-expiry=2") as daemon, tensoryard.connect(daemon.address) as yard:
        box = yard.container()
        kept = [box.dataset(name, TEN) for name in ("named", "")]
        box.dataset("", TEN)
        wait_until(lambda: list(kept[1]) and len(box.resources()) == 2)
        assert {info.handle for info in box.resources()} == {dataset.handle for dataset in kept}


def test_registering_elsewhere_takes_the_operators_leave(yard):
    def register(client, address, **attrs):
        return client.raw_ops.RegisterDatasetV2(
            dataset=TEN, address=address, **{"protocol": "grpc"} | attrs
        ).item()

    assert register(yard, f"grpc://{yard.address}", requested_dataset_id="box/own") == b"box/own"
    for attrs, error in (
        ({"protocol": "x"}, tensoryard.NotFoundError),
        ({"external_state_policy": 7}, tensoryard.InvalidArgumentError),
    ):
        with pytest.raises(error):
            register(yard, "", **attrs)
    with (
        Daemon(f"--allow-dial={yard.address}") as daemon,
        tensoryard.connect(daemon.address) as other,
    ):
        with pytest.raises(tensoryard.PermissionDeniedError, match="--allow-dial"):
            register(yard, daemon.address)
        assert register(other, yard.address, requested_dataset_id="box/far") == b"box/far"
        assert other.resources() == []
    assert list(yard.container("box").dataset("far")) == list(range(10))


def test_the_command_line_reads_and_describes(cli, box):
    box.dataset("d", data.zip(TEN, TEN).batch(2))
    assert cli("read", "box/d", "--job=j", "--limit=1").stdout == "[[0,1],[0,1]]\n"
    assert json.loads(cli("describe", "box/d", "--json").stdout)["jobs"]["j"]["acknowledged"] == 1
    assert len(cli("read", "box/d", "--job=j").stdout.splitlines()) == 4
    assert "int64[?], int64[?]" in cli("ls").stdout


def test_pages_that_come_ahead_give_whole_arrays_of_the_loops_own(box):
    rows = np.arange(40 * 20_000, dtype=np.float32).reshape(40, -1)
    batches = list(box.dataset("d", data.from_tensor_slices(rows).repeat(2).batch(3)))
    assert bits(np.concatenate(batches)) == bits(np.concatenate([rows, rows]))
    assert all(batch.flags.writeable and batch.flags.aligned for batch in batches)


def test_a_page_that_is_not_ready_ahead_is_waited_for_in_its_turn(box):
    first = data.range(2**62).filter(lambda x: x == 0)
    elements = iter(box.dataset("d", first).read(timeout=0.7))
    assert next(elements) == 0
    with pytest.raises(tensoryard.DeadlineExceededError, match="element 1 to be prepared"):
        next(elements)


def test_a_function_can_look_up_and_assign_in_place(box):
    def look_up(x):
        x -= 2
        return data.take(np.array([5, 6, 7]), x)

    assert list(box.dataset("d", data.range(4).map(look_up))) == [6, 7, 5, 6]
