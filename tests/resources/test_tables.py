import numpy as np
import pytest

import tensoryard
from tests.support.arrays import DTYPES, bits, random_array, strings
from tests.support.polling import wait_until
from tests.support.resource_contents import contents

pytestmark = pytest.mark.usefixtures("each_store")


@pytest.fixture
def table(box):
    return box.table("t", key_dtype="int64", value_dtype="float32", value_shape=[2])


@pytest.mark.parametrize("key_dtype", ["int32", "int64", "string"])
@pytest.mark.parametrize("value_dtype", DTYPES)
def test_every_dtype_pair_and_rank_comes_back_bit_for_bit(box, key_dtype, value_dtype):
    random = np.random.default_rng(1)
    keys = strings([[b"", b"a\0"], [b"\xff", b"a"]])
    if key_dtype != "string":
        keys = np.array([[0, -1], [np.iinfo(key_dtype).min, np.iinfo(key_dtype).max]], key_dtype)
    for shape in [(), (3,), (2, 0), (2, 1, 3)]:
        table = box.table(
            f"t{shape}", key_dtype=key_dtype, value_dtype=value_dtype, value_shape=shape
        )
        values = random_array(random, value_dtype, (2, 2, *shape))
        table.insert(keys, values)
        found = table.find(keys)
        assert bits(found) == bits(values)
        assert found.flags.writeable
        before = contents(table)
        table.replace(*table.export())
        assert contents(table) == before
        assert len(table) == 4


def test_absent_keys_get_the_default(table):
    table.insert([1], [[1, 2]])
    assert table.find([1, 2]).tolist() == [[1, 2], [0, 0]]
    assert table.find([1, 2], -1).tolist() == [[1, 2], [-1, -1]]
    assert table.find(2, [7, 8]).tolist() == [7, 8]
    assert table.find([2, 3], [[1, 1], [2, 2]]).tolist() == [[1, 1], [2, 2]]
    assert table.contains([1, 2]).tolist() == [True, False]
    assert 1 in table
    assert 2 not in table
    table.insert([], [])
    assert table.find([]).shape == (0, 2)


def test_clients_that_name_a_table_share_it(daemon, table):
    table.insert([1], [[1, 2]])
    with tensoryard.connect(daemon.address) as other:
        same = other.container("box").table("t")
        assert (same.key_dtype, same.value_dtype, same.value_shape) == (np.int64, np.float32, (2,))
        assert same.find(1).tolist() == [1, 2]


def test_opening_names_what_differs(box, table):
    with pytest.raises(tensoryard.InvalidArgumentError) as caught:
        box.table("t", key_dtype="int64", value_dtype="float64", value_shape=[3])
    assert str(caught.value) == (
        'table "box/t": it exists with value_dtype float32, not float64; value_shape [2], not [3]'
    )
    with pytest.raises(tensoryard.NotFoundError, match='table "box/other" does not exist'):
        box.table("other")


def test_an_object_does_not_outlive_its_table(box, table):
    table.delete()
    box.table("t", key_dtype="int64", value_dtype="float32", value_shape=[2])
    for call in (lambda: table.find([1]), lambda: table.replace([1], [[1, 2]]), table.delete):
        with pytest.raises(tensoryard.NotFoundError, match="was deleted"):
            call()


def test_lossless_dtypes_are_converted(table):
    table.insert(np.array([1], np.uint8), np.array([[1, 2]], np.float16))
    table.insert(np.array([2], ">i8"), np.array([[3, 9, 4]], ">f4")[:, ::2])
    assert table.find(range(1, 3)).tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("keys", "values", "text"),
    [
        ([1], np.ones((1, 2), np.float64), "values must be float32, got float64"),
        ([1], [[1e300, 0]], "too large"),
        ([1.5], [[1, 2]], "keys must be int64, got float64"),
        (["a"], [[1, 2]], "keys must be int64, got strings"),
        ([2**64], [[1, 2]], "keys must fit int64"),
        ([-1, 2**63], [[1, 2]] * 2, "keys must fit int64"),
        ([1, 2], [[1, 2], [3]], "cannot be made into an array"),
        (
            [1, 2],
            [[1, 2, 3]] * 2,
            r"values must be float32\[2,2\] for keys int64\[2\], got float32\[2,3\]",
        ),
    ],
)
def test_a_bad_insert_names_the_table_and_changes_nothing(table, keys, values, text):
    with pytest.raises(tensoryard.InvalidArgumentError, match=f'table "box/t": .*{text}'):
        table.insert(keys, values)
    assert len(table) == 0


def test_a_table_larger_than_a_message_moves_in_pages(yard, table):
    keys = np.arange(200_000)
    values = np.stack([keys, -keys], axis=1).astype(np.float32)
    table.replace(keys, values)
    assert sum(1 for _ in table.export_pages()) > 3
    exported_keys, exported_values = table.export()
    assert np.array_equal(np.sort(exported_keys), keys)
    assert np.array_equal(exported_values, values[exported_keys])
    with pytest.raises(tensoryard.ResourceExhaustedError, match="message limit"):
        yard.raw_ops.LookupTableExportV2(table_handle=table, Tkeys="int64", Tvalues="float32")


def test_pages_of_strings_are_measured_by_their_text(box):
    table = box.table("s", key_dtype="string", value_dtype="string")
    keys = [f"{i}".ljust(20_000 * (i % 3), "k") for i in range(100)]
    table.replace(keys, ["v" * 30_000] * 100)
    assert sorted(table.export()[0]) == sorted(key.encode() for key in keys)


def test_an_import_shows_only_at_its_end_and_a_failed_one_leaves_nothing(yard, table):
    table.insert([1], [[1, 1]])
    used = yard.server_info().memory_used_bytes

    def pages():
        yield np.arange(50_000), np.zeros((50_000, 2), np.float32)
        assert table.find([1]).tolist() == [[1, 1]]
        assert len(yard.resources()) == 1
        raise KeyError("the source broke")

    with pytest.raises(KeyError):
        table.replace_pages(pages())
    assert len(table) == 1
    table.delete()
    wait_until(lambda: yard.server_info().memory_used_bytes <= used)


def test_an_import_aborts_an_export_under_way(table):
    table.replace(np.arange(50_000), np.zeros((50_000, 2), np.float32))
    pages = table.export_pages()
    next(pages)
    table.replace([1], [[1, 1]])
    with pytest.raises(tensoryard.AbortedError, match="import replaced"):
        next(pages)


def test_static_and_dense_tables_keep_their_rules_through_pages(yard, box):
    yard.raw_ops.HashTable(key_dtype="int64", value_dtype="int64", container="box", shared_name="s")
    static = box.table("s")
    keys = np.arange(100_000)
    static.replace(keys, keys)
    static.replace(keys[::-1], keys[::-1])
    with pytest.raises(tensoryard.FailedPreconditionError, match="already holds"):
        static.replace(keys, -keys)
    with pytest.raises(tensoryard.UnimplementedError):
        static.insert([1], [1])

    yard.raw_ops.MutableDenseHashTable(
        empty_key=[0, 0], deleted_key=[1, 1], value_dtype="int64", container="box", shared_name="d"
    )
    dense = box.table("d")
    dense.replace([[1, 2]], [5])
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"key \[1,1\] is reserved"):
        dense.replace([[1, 1]], [6])
    assert [part.tolist() for part in dense.export()] == [[[1, 2]], [5]]


def test_every_table_op_has_its_name_without_v2(yard):
    ops = [op for op in yard.ops() if "Table" in op.name and op.name.endswith("V2")]
    assert len(ops) == 12
    assert all(list(op.aliases) == [op.name.removesuffix("V2")] for op in ops)


def test_a_table_without_a_shared_name_takes_the_node_name_or_is_private(daemon, yard):
    spec = {"key_dtype": "int64", "value_dtype": "int64", "container": "box"}
    create = yard.raw_ops.MutableHashTableOfTensorsV2
    assert create(**spec, use_node_name_sharing=True, name="node").name == "node"
    assert create(**spec, use_node_name_sharing=True).name == "MutableHashTableOfTensorsV2"
    private = create(**spec)
    assert create(**spec) == private
    assert create(**spec, name="other") != private
    assert len(yard.resources()) == 2
    dense = [yard.raw_ops.MutableDenseHashTable(empty_key=k, value_dtype="int8") for k in (0, "")]
    assert dense[0] != dense[1]
    with tensoryard.connect(daemon.address) as other:
        assert other.raw_ops.MutableHashTableOfTensorsV2(**spec) != private
