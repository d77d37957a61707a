"""The forms in which PyTorch programs hold ids, bags and values."""

import numpy as np
import pyarrow
import pytest
import torch

import tensoryard
from tensoryard.torch import Embedding, EmbeddingBag, EmbeddingCollection
from tests.support.trainable_tables import make_table

IDS, OFFSETS = torch.tensor([3, 0, 1, 0, 2, 2]), torch.tensor([0, 3, 3, 4, 6])


def jagged(values):
    return torch.nested.nested_tensor_from_jagged(values, OFFSETS)


def with_gaps(values):
    padded = torch.nested.to_padded_tensor(jagged(values), 1)
    return torch.nested.narrow(
        padded, 1, torch.zeros(4, dtype=torch.long), OFFSETS.diff(), layout=torch.jagged
    )


def as_lists(values):
    return [each.tolist() for each in values.tensor_split(OFFSETS[1:-1])]


FORMS = {
    "last offset": lambda values: values,
    "jagged": jagged,
    "jagged with gaps": with_gaps,
    "lists": as_lists,
    "arrays": lambda values: [np.array(each) for each in as_lists(values)],
    "tensors": lambda values: list(values.tensor_split(OFFSETS[1:-1])),
    "arrow": lambda values: pyarrow.array([each or None for each in as_lists(values)]),
    "arrow chunks": lambda values: pyarrow.chunked_array(
        [as_lists(values)[:3], as_lists(values)[3:]]
    ),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("padding_idx", [None, 0])
@pytest.mark.parametrize(("mode", "is_weighted"), [("mean", False), ("sum", True)])
def test_bags_in_any_form_train_as_pytorchs(box, form, padding_idx, mode, is_weighted):
    table = make_table(box, optimizer=tensoryard.SGD(0.5))
    options = {"mode": mode, "padding_idx": padding_idx, "include_last_offset": True}
    theirs = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(table.lookup(range(4))), False, **options
    )
    weights = torch.arange(1.0, 7.0) if is_weighted else None
    expected = theirs(IDS, OFFSETS, weights)
    rows = EmbeddingBag(table, **options)(
        FORMS[form](IDS),
        OFFSETS if form == "last offset" else None,
        FORMS[form](weights) if is_weighted else None,
    )
    torch.testing.assert_close(rows, expected)
    for each in rows, expected:
        (each - 1).square().sum().backward()
    torch.optim.SGD(theirs.parameters(), 0.5).step()
    np.testing.assert_allclose(table.find(range(4)), theirs.weight.detach(), atol=1e-5)


def test_learned_weights_skip_the_padding(box):
    table = make_table(box)
    theirs = torch.nn.EmbeddingBag.from_pretrained(
        torch.tensor(table.lookup(range(4))), mode="sum", padding_idx=0
    )
    results = []
    for bag in EmbeddingBag(table, "sum", padding_idx=0), theirs:
        weights = torch.ones(3, 2, requires_grad=True)
        rows = bag(IDS.view(3, 2), None, weights)
        rows.square().sum().backward()
        results.append((rows, weights.grad))
    torch.testing.assert_close(*results)


def test_padding_is_neither_created_nor_trained(box):
    table = make_table(
        box,
        width=1,
        key_dtype="string",
        initializer=tensoryard.Constant(1),
        optimizer=tensoryard.Adam(0.5),
    )
    embedding = Embedding(table, padding_idx="")
    rows = embedding([["a", ""], ["", ""]])
    assert rows[..., 0].tolist() == [[1, 0], [0, 0]]
    rows.sum().backward()
    assert table.export()[0].tolist() == [b"a"]
    table.insert("", [7])
    embedding([""]).sum().backward()
    assert embedding(["", "a"])[:, 0].tolist() == [7, 0.5]


@pytest.mark.parametrize("form", ["jagged", "lists", "arrow"])
def test_ragged_ids_give_jagged_rows(box, form):
    table = make_table(box, initializer=tensoryard.Constant(1), optimizer=tensoryard.SGD(1))
    rows = Embedding(table)(FORMS[form](IDS))
    assert [len(each) for each in rows.unbind()] == [3, 0, 1, 2]
    rows.values().sum().backward()
    assert table.find(range(4))[:, 0].tolist() == [-1, 0, -1, 0]


def test_ragged_strings_and_unsigned_hashes(box):
    words, hashes = make_table(box, "words", key_dtype="string"), make_table(box)
    model = EmbeddingCollection(
        {"tags": EmbeddingBag(words, "sum"), "hash": hashes, "hashes": EmbeddingBag(hashes, "sum")}
    )
    large = [2**64 - 1, 2**63 + 5]
    for tags in [["a", "b"], [], ["a"]], pyarrow.array([["a", "b"], None, ["a"]]):
        features = {
            "tags": tags,
            "hash": torch.tensor(large, dtype=torch.uint64),
            "hashes": [large, [1]],
        }
        rows = {name: each.detach() for name, each in model(features).items()}
        a, b = words.find(["a", "b"])
        np.testing.assert_allclose(rows["tags"], [a + b, 0 * a, a])
        np.testing.assert_array_equal(rows["hash"], hashes.find([-1, 5 - 2**63]))
        np.testing.assert_allclose(rows["hashes"][0], rows["hash"].sum(0))
    assert len(hashes) == 3
    assert model({"tags": [[], []]})["tags"].tolist() == [[0] * 5] * 2


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn]
)
def test_a_tensor_is_taken_wherever_an_array_is(box, dtype):
    values = torch.tensor([[1.5, -2.0]], dtype=dtype, requires_grad=True)
    name = "float32" if dtype.itemsize == 1 else dtype
    table = make_table(box, width=2, value_dtype=name, optimizer=tensoryard.SGD(1))
    table.insert(torch.tensor([1], dtype=torch.int16), values)
    table.apply_gradients(torch.tensor([1]), values, learning_rate=torch.tensor(0.5))
    assert table.find(1).tolist() == [0.75, -1]
    variable = box.variable("v", values)
    variable.assign_add(list(values))
    assert (variable.read().tolist(), variable.dtype) == ([[3, -4]], table.value_dtype)
    staged = box.staging_map("m", [name])
    staged.put(1, [values])
    assert staged.take()[0].tolist() == [[1.5, -2]]
    stream = box.quantile_stream("q", 2)
    stream.add(values)


def test_an_arrow_column_of_vectors_is_a_matrix(box):
    table = make_table(box, width=2)
    table.insert(
        pyarrow.array([1, 2]), pyarrow.array([[1, 2], [3, 4]], pyarrow.list_(pyarrow.float32(), 2))
    )
    assert table.find([1, 2]).tolist() == [[1, 2], [3, 4]]


def test_evaluation_is_no_use_of_a_row(box):
    table = make_table(box, max_rows=20)
    model = EmbeddingCollection({"id": table, "bag": EmbeddingBag(table)})
    cold, hot = torch.arange(10), torch.arange(10, 20)
    for ids in cold, hot:
        model({"id": ids})
    model.eval()({"id": cold, "bag": cold[None]})
    table.lookup(range(20, 30))
    assert table.contains(hot).all()
