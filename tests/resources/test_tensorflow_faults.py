"""Inputs on which TensorFlow crashes, hangs, loses data or refuses something harmless."""

import numpy as np
import pytest

import tensoryard
from tests.support.arrays import bits, f32


@pytest.fixture
def raw(yard):
    return yard.raw_ops


@pytest.fixture
def dense(raw):
    def create(empty_key=-1, deleted_key=-2, **attrs):
        return raw.MutableDenseHashTableV2(
            empty_key=empty_key,
            deleted_key=deleted_key,
            value_dtype="float32",
            shared_name="d",
            **attrs,
        )

    return create


@pytest.fixture
def static(raw):
    return raw.HashTableV2(key_dtype="int32", value_dtype="float32", shared_name="s")


def export(raw, table):
    keys, values = raw.LookupTableExportV2(table_handle=table, Tkeys="int32", Tvalues="float32")
    return sorted(zip(keys.tolist(), values.tolist(), strict=True))


def test_export_with_the_wrong_dtypes(raw, dense):
    with pytest.raises(tensoryard.InvalidArgumentError, match="must be int32 and float32"):
        raw.LookupTableExportV2(table_handle=dense(), Tkeys="string", Tvalues="float32")


def test_dense_import_of_a_key_vector_or_of_nothing(raw, dense):
    table = dense(initial_num_buckets=3)
    raw.LookupTableImportV2(table_handle=table, keys=[5, -1, 6], values=f32([1, 2, 3]))
    assert raw.LookupTableFindV2(table_handle=table, keys=[6, 5], default_value=0.0).tolist() == [
        3,
        1,
    ]
    raw.LookupTableImportV2(
        table_handle=table, keys=np.zeros((0, 1), "i4"), values=np.zeros((0, 1), "f4")
    )
    raw.LookupTableInsertV2(table_handle=table, keys=[1], values=f32([1]))
    assert export(raw, table) == [([1], [1])]


def test_dense_removals_leave_no_trace(raw, dense):
    table = dense(initial_num_buckets=4)
    for key in range(64):
        raw.LookupTableInsertV2(table_handle=table, keys=[key, 100], values=f32([0, key]))
        raw.LookupTableRemoveV2(table_handle=table, keys=[key])
    assert export(raw, table) == [([100], [63])]
    assert raw.LookupTableFindV2(table_handle=table, keys=7, default_value=-9.0) == -9


def test_a_dense_export_does_not_change_with_later_inserts(yard, raw, dense):
    table = dense()
    raw.LookupTableInsertV2(table_handle=table, keys=[1], values=f32([1]))
    with yard.batch() as batch:
        before = batch.raw_ops.LookupTableExportV2(
            table_handle=table, Tkeys="int32", Tvalues="float32"
        )
        batch.raw_ops.LookupTableInsertV2(table_handle=table, keys=[1], values=f32([2]))
    assert before.values.result().tolist() == [[1]]


def test_a_reserved_key_fails_the_whole_batch(raw, dense):
    table = dense()
    with pytest.raises(tensoryard.InvalidArgumentError, match="key -2 is reserved"):
        raw.LookupTableInsertV2(table_handle=table, keys=[1, -2], values=f32([1, 2]))
    assert export(raw, table) == []


def test_dense_keys_with_several_batch_axes_and_matrix_rows(raw, dense):
    table = dense([0, 0], [0, 1], value_shape=[2, 2])
    keys = np.arange(8, dtype=np.int32).reshape(2, 2, 2) + 5
    values = np.arange(16, dtype=np.float32).reshape(2, 2, 2, 2)
    raw.LookupTableInsertV2(table_handle=table, keys=keys, values=values)
    assert bits(raw.LookupTableFindV2(table_handle=table, keys=keys, default_value=0.0)) == bits(
        values
    )


def test_each_key_gets_its_own_default(raw, dense, static):
    raw.InitializeTableV2(table_handle=static, keys=np.zeros(0, np.int32), values=f32([]))
    for table in (dense(), static):
        found = raw.LookupTableFindV2(table_handle=table, keys=[1, 2], default_value=f32([7, 8]))
        assert found.tolist() == [7, 8]


def test_refilling_a_static_table_compares_the_data(raw, static):
    with pytest.raises(tensoryard.FailedPreconditionError, match="key 9 has two"):
        raw.InitializeTableV2(table_handle=static, keys=[8, 9, 9], values=f32([0, 1, 2]))
    for _ in range(2):
        raw.InitializeTableV2(table_handle=static, keys=[1, 2, 1], values=f32([1, 2, 1]))
    with pytest.raises(tensoryard.FailedPreconditionError, match="not the same"):
        raw.InitializeTableV2(table_handle=static, keys=[1, 2], values=f32([1, 3]))
    assert export(raw, static) == [(1, 1), (2, 2)]


def test_initialize_on_a_mutable_table(raw):
    table = raw.MutableHashTableV2(key_dtype="int32", value_dtype="float32", shared_name="m")
    raw.InitializeTableV2(table_handle=table, keys=[1], values=f32([2]))
    assert export(raw, table) == [(1, 2)]


ROWS = f32([[1, 1], [1, 1]])
FTRL = {"lr": 0.1, "l1": 0.0, "l2": 0.0, "lr_power": -0.5}
NO_SLICE = {"begin": [1], "end": [1], "strides": [1]}


@pytest.mark.parametrize(
    ("op", "resources", "arguments"),
    [
        ("ResourceGather", "resource", {"indices": [0], "dtype": "int32"}),
        ("ResourceGather", "resource", {"indices": [[0]] * 2, "dtype": "float32", "batch_dims": 1}),
        (
            "ResourceGather",
            "resource",
            {"indices": [[2], [0], [0]], "dtype": "float32", "batch_dims": 1},
        ),
        ("ResourceScatterAdd", "resource", {"indices": [0, 1], "updates": f32([[1, 1, 1]] * 2)}),
        ("ResourceScatterAdd", "resource", {"indices": [0, 3], "updates": ROWS}),
        ("ResourceScatterUpdate", "resource", {"indices": [0, 3], "updates": ROWS}),
        ("ResourceScatterNdAdd", "ref", {"indices": [[0]], "updates": np.ones((1, 2))}),
        ("ResourceScatterNdUpdate", "ref", {"indices": [[0], [3]], "updates": ROWS}),
        ("ResourceScatterNdUpdate", "ref", {"indices": [0, 1], "updates": ROWS}),
        ("ResourceStridedSliceAssign", "ref", {**NO_SLICE, "value": f32([1, 2, 3])}),
        ("ResourceApplyGradientDescent", "var", {"alpha": 1.0, "delta": np.ones((3, 2))}),
        ("ResourceSparseApplyFtrl", "var accum linear", {"grad": f32(1), "indices": [0], **FTRL}),
        ("ResourceSparseApplyFtrl", "var accum linear", {"grad": ROWS, "indices": [0, 3], **FTRL}),
    ],
)
def test_a_bad_variable_op_is_refused_and_changes_nothing(raw, box, op, resources, arguments):
    value = np.full((3, 2), 5, np.float32)
    variables = {name: box.variable(name, value) for name in resources.split()}
    with pytest.raises(tensoryard.InvalidArgumentError, match='variable "box/'):
        getattr(raw, op)(**variables, **arguments)
    assert all(bits(variable.read()) == bits(value) for variable in variables.values())


def test_scatter_on_a_scalar(raw, box):
    with pytest.raises(tensoryard.InvalidArgumentError, match="scalar has no axis"):
        raw.ResourceScatterAdd(resource=box.variable("v", 1.0), indices=[0], updates=1.0)


def test_division_at_the_edges(raw, box):
    integers = box.variable("i", [-(2**31)])
    raw.ResourceScatterDiv(resource=integers, indices=[0], updates=[-1])
    assert integers.read().tolist() == [-(2**31)]
    floats = box.variable("f", [-1.0])
    raw.ResourceScatterDiv(resource=floats, indices=[0], updates=[0.0])
    assert floats.read().tolist() == [-np.inf]


def test_long_scatters_keep_duplicates_in_order(raw, box):
    variable = box.variable("v", [0, 0])
    count = np.arange(5000, dtype=np.int32)
    raw.ResourceScatterUpdate(resource=variable, indices=count % 2, updates=count)
    assert variable.read().tolist() == [4998, 4999]


def test_an_optimizer_on_a_missing_variable_is_not_found(raw):
    missing = raw.VarHandleOp(dtype="float32", shape=[], shared_name="missing")
    with pytest.raises(tensoryard.NotFoundError):
        raw.ResourceApplyGradientDescent(var=missing, alpha=1.0, delta=1.0)


def test_slices_of_high_rank(box):
    model = np.zeros((2,) * 12, np.int8)
    variable = box.variable("v", model)
    index = (slice(None, None, -1), 1) * 6
    model[index] = variable[index] = np.arange(64).reshape((2,) * 6)
    assert bits(variable.read()) == bits(model)
