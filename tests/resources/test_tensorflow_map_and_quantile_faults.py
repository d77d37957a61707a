"""Staging and quantile inputs on which TensorFlow crashes, hangs or loses data."""

import types

import numpy as np
import pytest

import tensoryard
from tests.support.arrays import f32
from tests.support.resource_contents import everything

ONE, TWO = np.int64(1), np.int64(2)
PAIR = ["int32", "float32"]


@pytest.fixture(params=["OrderedMap", "Map"])
def ops(request, yard):
    def op(verb):
        names = {"container": "box", "shared_name": "m", "dtypes": PAIR}
        return lambda **given: getattr(yard.raw_ops, request.param + verb)(**names | given)

    verbs = ("Stage", "Peek", "Unstage", "UnstageNoKey", "Size", "IncompleteSize")
    return types.SimpleNamespace(**{verb: op(verb) for verb in verbs})


@pytest.mark.parametrize(
    "call",
    [
        lambda ops: ops.Peek(key=ONE, indices=[0, 1], dtypes=["int32"]),
        lambda ops: ops.Stage(key=TWO, indices=[0, 1], values=[1]),
        lambda ops: ops.Stage(key=TWO, indices=[0, 1], values=[1.0, 1]),
        lambda ops: ops.Stage(key=TWO, indices=[0, 5], values=[1, 1.0]),
        lambda ops: ops.Stage(key=np.array([2, 3]), indices=[0], values=[1]),
        lambda ops: ops.UnstageNoKey(indices=[2], dtypes=["int32"]),
        lambda ops: ops.Unstage(key=ONE, indices=[0, 7]),
        lambda ops: ops.Unstage(key=ONE, indices=[0, 1], dtypes=["int32", "int32"]),
    ],
)
def test_a_bad_map_op_loses_no_tensor(box, ops, call):
    ops.Stage(key=ONE, indices=[0, 1], values=[1, 2.0])
    before = everything(box)
    with pytest.raises(tensoryard.InvalidArgumentError):
        call(ops)
    assert everything(box) == before


def test_a_failed_first_op_creates_no_map(box, ops):
    with pytest.raises(tensoryard.InvalidArgumentError):
        ops.Stage(key=ONE, indices=[0, 1], values=[1])
    assert box.resources() == []


def test_unstaging_a_component_that_is_gone(ops):
    ops.Stage(key=ONE, indices=[0, 1], values=[1, 2.0])
    ops.UnstageNoKey(indices=[0], dtypes=["int32"])
    with pytest.raises(tensoryard.InvalidArgumentError, match="unstaged already"):
        ops.UnstageNoKey(indices=[0, 1])
    assert ops.Unstage(key=ONE, indices=[1], dtypes=["float32"]) == [2]


def test_peeks_and_dropped_repeats_leave_the_byte_count_exact(box, ops):
    for _ in range(5):
        ops.Stage(key=ONE, indices=[0, 1], values=[1, 2.0], memory_limit=16, timeout=5)
        ops.Peek(key=ONE, indices=[0, 1])
        assert box.staging_map("m").stats().tuple_bytes == 8


def test_a_partial_stage_does_not_complete_beyond_capacity(ops):
    ops.Stage(key=ONE, indices=[0, 1], values=[1, 2.0], capacity=1)
    ops.Stage(key=TWO, indices=[0], values=[1])
    with pytest.raises(tensoryard.DeadlineExceededError, match="capacity is 1"):
        ops.Stage(key=TWO, indices=[1], values=[2.0], timeout=0.3)
    assert (ops.Size(), ops.IncompleteSize()) == (1, 1)


@pytest.fixture
def stream(box):
    opened = box.quantile_stream("q", 2)
    opened.add([[1, 2]])
    return opened


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("CreateQuantileStreamResource", {"epsilon": 1.0, "num_streams": ONE}),
        ("CreateQuantileStreamResource", {"epsilon": 0.1, "num_streams": ONE, "max_elements": 0}),
        ("QuantileStreamResourceFlush", {"num_buckets": ONE}),
        ("QuantileStreamResourceDeserialize", {"bucket_boundaries": [[1.0]] * 3}),
        ("FlushQuantileSummaries", {"num_features": 3}),
        ("QuantileStreamResourceGetBucketBoundaries", {"num_features": 1}),
        ("QuantileStreamResourceAddSummaries", {"summaries": [f32([[1, 1, 0, 1]])]}),
        ("QuantileStreamResourceAddSummaries", {"summaries": [f32([[1, 1, 0]])] * 2}),
        (
            "QuantileStreamResourceAddSummaries",
            {"summaries": [f32([[1, 1, 0, 1]]), f32([[np.nan, 1, 0, 1]])]},
        ),
    ],
)
def test_a_bad_stream_op_changes_nothing(yard, box, stream, op, arguments):
    before = everything(box)
    with pytest.raises(tensoryard.InvalidArgumentError, match='"box/q"'):
        getattr(yard.raw_ops, "BoostedTrees" + op)(
            quantile_stream_resource_handle=stream, **arguments
        )
    assert everything(box) == before


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        (
            "MakeQuantileSummaries",
            {"float_values": [[1.0]], "example_weights": [1.0], "epsilon": 0.0},
        ),
        (
            "MakeQuantileSummaries",
            {"float_values": [[1.0, 2.0], [1.0]], "example_weights": [1.0, 1.0], "epsilon": 0.1},
        ),
        ("Bucketize", {"float_values": [1.0], "bucket_boundaries": [[1.0]]}),
    ],
)
def test_a_bad_stateless_op_is_refused(yard, op, arguments):
    with pytest.raises(tensoryard.InvalidArgumentError):
        getattr(yard.raw_ops, "BoostedTrees" + op)(**arguments)


def test_generating_two_quantiles_and_then_from_no_data(yard, stream):
    for expected in ([[1, 1], [2, 2]], [[], []]):
        yard.raw_ops.BoostedTreesQuantileStreamResourceFlush(
            quantile_stream_resource_handle=stream, num_buckets=TWO, generate_quantiles=True
        )
        assert [ends.tolist() for ends in stream.boundaries()] == expected
