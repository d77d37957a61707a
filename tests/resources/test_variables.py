import numpy as np
import pytest

import tensoryard
from tests.support.arrays import DTYPES, bits, random_array, strings
from tests.support.polling import wait_until


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_rank_comes_back_bit_for_bit(box, dtype):
    random = np.random.default_rng(1)
    for shape in [(), (0,), (3, 0, 2), (5,), (2, 1, 2, 1, 2, 1, 2, 1, 2, 1)]:
        value = random_array(random, dtype, shape)
        found = box.variable(f"v{shape}", value).read()
        assert bits(found) == bits(value)
        assert found.flags.writeable


def random_index(random, shape, advanced):
    def bound(size):
        return None if random.random() < 0.4 else int(random.integers(-size - 2, size + 3))

    def entry(size):
        roll = random.random()
        if advanced and roll < 0.35:
            return random.integers(-size, size, 2) if roll < 0.3 else np.arange(size) < 2
        if roll < 0.5:
            return int(random.integers(-size, size))
        return slice(bound(size), bound(size), [None, 1, 2, -1, -3][random.integers(5)])

    entries = [entry(size) for size in shape]
    start, end = sorted(random.integers(0, len(shape) + 1, 2))
    entries[start:] = [..., *entries[end:]] if random.random() < 0.5 else []
    if random.random() < 0.3:
        entries.insert(random.integers(len(entries) + 1), None)
    return tuple(entries)


@pytest.mark.parametrize("advanced", [False, True], ids=["basic", "advanced"])
@pytest.mark.parametrize("dtype", ["int8", "float64", "string"])
def test_indexing_agrees_with_numpy(box, dtype, advanced):
    random = np.random.default_rng(2)
    for rank in range(5):
        model = random_array(random, dtype, tuple(random.integers(2, 5, rank)))
        variable = box.variable(f"v{rank}", model)
        for _ in range(80):
            index = random_index(random, model.shape, advanced)
            assert bits(variable[index]) == bits(model[index]), index
            shape = np.shape(model[index])
            kept = [size if random.random() < 0.7 else 1 for size in shape]
            value = random_array(random, dtype, tuple(kept[random.integers(len(kept) + 1) :]))
            variable[index] = value
            model[index] = value[()]
            assert bits(variable.read()) == bits(model), index


def test_masks_and_lists_index_as_in_numpy(box):
    model = np.arange(12).reshape(3, 4)
    variable = box.variable("v", model)
    for index in (
        model % 5 == 0,
        [2, -1],
        [],
        ([0, 1], [1, 2]),
        True,
        (slice(None), [3]),
        np.uint8([1]),
    ):
        assert bits(variable[index]) == bits(model[index]), index
    assert np.array_equal(np.asarray(variable), model)
    assert [row.tolist() for row in variable] == model.tolist()
    assert (len(variable), variable.shape) == (3, (3, 4))


@pytest.mark.parametrize(
    "index", [3, (0, 0, 0), (..., ...), slice(0, 1, 0), 1.5, "a", [5], slice("a"), 2**70, [True]]
)
def test_a_bad_index_names_the_variable_and_changes_nothing(box, index):
    variable = box.variable("v", np.zeros((3, 2)))
    with pytest.raises(tensoryard.InvalidArgumentError, match='variable "box/v"'):
        variable[index]
    with pytest.raises(tensoryard.InvalidArgumentError, match='variable "box/v"'):
        variable[index] = 1
    assert not variable.read().any()


def test_opening_keeps_the_value_and_names_what_differs(box):
    box.variable("v", [1.0, 2.0]).assign_add([1, 1])
    assert box.variable("v", [0.0, 0.0]).read().tolist() == [2, 3]
    assert box.variable("v").dtype == np.float32
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"shape \[2\], not \[3\]"):
        box.variable("v", np.zeros(3, np.float32))
    with pytest.raises(tensoryard.NotFoundError):
        box.variable("other")
    assert box.variable("zeros", dtype="string", shape=2).read().tolist() == [b"", b""]


def test_updates_are_applied_on_the_daemon(box):
    variable = box.variable("v", np.zeros((3, 2), np.int64))
    variable.assign(5)
    variable.assign_sub([[1, 0]] * 3)
    variable.scatter_add([], [])
    variable.scatter_add([2, 2], [[1, 2], [3, 4]])
    assert variable.read().tolist() == [[4, 5], [4, 5], [8, 11]]


@pytest.mark.parametrize("dtype", ["int64", "string"])
def test_a_variable_larger_than_a_message_moves_in_pages(yard, box, dtype):
    value = np.arange(600_000).reshape(3, -1)
    if dtype == "string":
        value = strings([[b"%d" % (i * j) * 9000 for i in range(100)] for j in range(3)])
    used = yard.server_info().memory_used_bytes
    variable = box.variable("v", value)
    assert bits(variable.read()) == bits(value)
    variable.assign(value[::-1])
    assert bits(variable[::-1, 1:]) == bits(value[:, 1:])
    assert bits(variable[[2, 0]]) == bits(value[[0, 2]])
    columns = list(range(0, value.shape[1], 2))
    assert bits(variable[:, columns]) == bits(value[::-1][:, columns])
    variable.delete()
    wait_until(lambda: yard.server_info().memory_used_bytes < used + 20_000)  # Receipts remain.


def test_a_slice_of_a_large_variable_is_all_that_is_sent(yard, box):
    variable = box.variable("v", dtype="float32", shape=[4000, 4000])
    variable[5, :2] = [1, 2]
    # A raw op gets no paging, so this could not work if the whole had to travel.
    row = yard.raw_ops.ResourceStridedSlice(ref=variable, begin=[5, 0], end=[6, 3], strides=[1, 1])
    assert row.tolist() == [[1, 2, 0]]
