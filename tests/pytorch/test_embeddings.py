"""Tables and their modules beside PyTorch's own. They run apart from TensorFlow."""

import pickle
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import tensoryard
from tensoryard import SGD, Adagrad, Adam, RowwiseAdagrad
from tensoryard._transport._connection import Connection
from tensoryard.torch import Embedding, EmbeddingBag, EmbeddingCollection
from tests.support.doc_examples import PYTORCH_PAGE, run_page
from tests.support.resource_contents import contents
from tests.support.trainable_tables import make_table
from tools.daemon import Daemon


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (SGD(0.1), lambda rows: torch.optim.SGD(rows, 0.1)),
        (SGD(0.1, 0.9), lambda rows: torch.optim.SGD(rows, 0.1, 0.9)),
        (Adagrad(0.1), lambda rows: torch.optim.Adagrad(rows, 0.1)),
        (RowwiseAdagrad(0.1), lambda rows: torch.optim.Adagrad(rows, 0.1, 0, 0, 0.1, 1e-7)),
        (Adam(0.1), lambda rows: torch.optim.Adam(rows, 0.1)),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_optimizer_matches_pytorchs_across_a_kill(ours, theirs):
    """With a parameter for each row, PyTorch's optimizers are lazy too."""
    random = np.random.default_rng(1)
    with Daemon() as daemon:
        yard = tensoryard.connect(daemon.address)
        table = make_table(yard.container(), width=19, optimizer=ours)
        rows = [torch.tensor(row, requires_grad=True) for row in table.lookup(range(30))]
        optimizer = theirs(rows)
        for step in range(100):
            keys, gradients = (
                random.integers(0, 30, 20),
                random.standard_normal((20, 19), np.float32),
            )
            rate = optimizer.param_groups[0]["lr"] = 0.1 * 0.98**step
            table.apply_gradients(keys, gradients, learning_rate=rate)
            optimizer.zero_grad()
            torch.stack([rows[key] for key in keys]).backward(torch.tensor(gradients))
            if isinstance(ours, RowwiseAdagrad):
                step_row_wise(optimizer, [rows[key] for key in set(keys)])
            else:
                optimizer.step()
            if step == 25:
                yard.checkpoint()
            if step == 50:
                daemon.restart()
        np.testing.assert_allclose(table.find(range(30)), torch.stack(rows).detach(), 1e-4, 1e-5)


def step_row_wise(adagrad, rows):
    """PyTorch has no such optimizer, but its Adagrad adds each square to what is put here."""
    for row in rows:
        adagrad.state[row]["sum"] += row.grad.square().mean() - row.grad.square()
    adagrad.step()


def twin(table):
    return torch.tensor(table.lookup(range(20)), requires_grad=True)


def assert_same(table, weights):
    np.testing.assert_allclose(table.find(range(20)), weights.detach(), atol=1e-5)


def test_an_embedding_that_is_used_twice_takes_one_step(box):
    table = make_table(box)
    ours, weights = Embedding(table), twin(table)
    optimizer = torch.optim.Adagrad([weights], 0.1)
    for first, second in torch.randint(20, (10, 2, 4, 3), generator=torch.manual_seed(1)):
        optimizer.zero_grad()
        for embed in ours, lambda ids: weights[ids]:
            (embed(first) * embed(second) - 1).square().sum().backward()
        optimizer.step()
    assert_same(table, weights)


@pytest.mark.parametrize(
    ("mode", "weighting"), [("mean", None), ("sum", None), ("sum", "fixed"), ("sum", "learned")]
)
@pytest.mark.parametrize("uses", [1, 2])
@pytest.mark.parametrize("offsets", [None, torch.tensor([0, 0, 5, 12])])
def test_a_bag_trains_as_pytorchs(box, mode, weighting, offsets, uses):
    table = make_table(box)
    ours, weights = EmbeddingBag(table, mode), twin(table)
    optimizer = torch.optim.Adagrad([weights], 0.1)
    torch.manual_seed(2)

    def theirs(ids, offsets, factors):
        return torch.nn.functional.embedding_bag(
            ids, weights, offsets, mode=mode, per_sample_weights=factors
        )

    for batches in torch.randint(20, (5, uses, 4, 3) if offsets is None else (5, uses, 12)):
        optimizer.zero_grad()
        start, results = torch.rand(batches[0].shape), []
        for bag in ours, theirs:
            factors = weighting and start.clone().requires_grad_(weighting == "learned")
            pooled = sum(bag(ids, offsets, factors) for ids in batches)
            (pooled - 1).square().sum().backward()
            results.append((pooled, factors.grad if weighting else None))
        torch.testing.assert_close(*results)
        optimizer.step()
    assert_same(table, weights)


def test_a_collection_makes_two_calls_a_step_and_prefetches_stale_rows(box):
    users, items = (make_table(box, name, optimizer=SGD(1)) for name in ("users", "items"))
    frozen = make_table(box, "frozen", key_dtype="string", value_dtype="bfloat16", optimizer=None)
    model = EmbeddingCollection(
        {"user": users, "item": items, "history": EmbeddingBag(items, "sum"), "tag": frozen}
    ).float()
    model.embeddings["tag"].requires_grad_(False)
    ids = torch.tensor([1, 2])
    features = {
        "user": ids,
        "item": ids,
        "history": (torch.tensor([1, 1, 3]), torch.tensor([0, 2])),
        "tag": ["a", "b"],
    }
    before = items.lookup([1, 2, 3])
    with mock.patch.object(
        Connection, "execute", autospec=True, side_effect=Connection.execute
    ) as calls:
        rows = model(features)
        model.prefetch(features)
        model._prefetch.future.result()
        sum(each.sum() for each in rows.values()).backward()
        assert torch.equal(model(features)["user"], rows["user"])
        # The calls of three ops check that no table has been replaced since the prefetch.
        assert [len(call.args[1]) for call in calls.mock_calls] == [4, 3, 4, 2, 3]
    assert (rows["tag"].dtype, rows["tag"].requires_grad) == (torch.float32, False)
    np.testing.assert_allclose((before - items.find([1, 2, 3]))[:, 0], [3, 1, 1], 1e-6)
    model.prefetch(features)
    copy = pickle.loads(pickle.dumps(model))
    for each in model, copy:
        np.testing.assert_array_equal(
            each({"user": ids.flip(0)})["user"].detach(), users.find([2, 1])
        )
    with pytest.raises(tensoryard.InvalidArgumentError, match=r"features.*typo"):
        model({"typo": ids})


def test_eval_only_reads_and_steps_can_be_taken_by_hand(box):
    table = make_table(box, initializer=tensoryard.Constant(1), optimizer=SGD(1))
    embedding, ids = Embedding(table, auto_step=False), torch.tensor([1])
    assert not embedding.eval()(ids).any()
    assert len(table) == 0
    embedding.train()(ids).sum().backward()
    torch.nn.Sequential(embedding).zero_grad()
    before = contents(table)
    for _ in range(3):
        loss = embedding(ids).sum()
        ids += 1  # The module keeps its own copy.
        loss.backward()
        ids -= 1
    assert contents(table) == before
    embedding.learning_rate = 0.5
    embedding.step()
    assert table.find(1)[0] == -0.5


def test_a_bad_gradient_fails_backward_and_is_dropped(box):
    table = make_table(box, initializer=tensoryard.Constant(1), optimizer=SGD(1))
    embedding, ids = Embedding(table), torch.tensor([1])
    with pytest.raises(tensoryard.InvalidArgumentError, match="finite"):
        (embedding(ids) * torch.nan).sum().backward()
    failing = torch.ones(1, requires_grad=True)
    failing.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        (failing * 2 + embedding(ids)).sum().backward()
    embedding(ids).sum().backward()
    assert table.find(1)[0] == 0


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_checkpointed_segments_share_one_step(box, use_reentrant):
    table = make_table(box)
    ours, weights, ids, gradients = Embedding(table), twin(table), torch.tensor([1, 2]), []
    for embed in ours, lambda ids: weights[ids]:
        x = start = torch.ones(2, 5, requires_grad=True)
        for _ in range(2):
            x = checkpoint(
                lambda x, f=embed: x * (f(ids) + 1), x + embed(ids), use_reentrant=use_reentrant
            )
        x.sum().backward()
        gradients.append(start.grad)
    torch.optim.Adagrad([weights], 0.1).step()
    torch.testing.assert_close(*gradients)
    assert_same(table, weights)


def test_a_model_is_cast_compiled_and_frozen_as_a_whole(box):
    table, ids = (
        make_table(box, initializer=tensoryard.Constant(1), optimizer=SGD(1)),
        torch.tensor([1]),
    )
    model = torch.nn.Sequential(Embedding(table), torch.nn.Linear(5, 1)).to(torch.bfloat16)
    torch.nn.init.ones_(model[1].weight)
    torch.compile(model, backend="eager")(ids).sum().backward()
    assert table.find(1)[0] == 0
    model.requires_grad_(False)[1].requires_grad_(True)
    model(ids).sum().backward()
    assert table.find(1)[0] == 0


def test_a_collection_takes_what_a_loader_collates(box):
    words, numbers = make_table(box, "words", key_dtype="string"), make_table(box)
    model = EmbeddingCollection({"word": words, "bag": EmbeddingBag(numbers)})
    rows = model({"word": ("a",), "bag": [torch.tensor([5, 6, 7]), torch.tensor([0, 1, 2])]})
    assert (rows["word"].shape, rows["bag"].shape, len(numbers)) == ((1, 5), (3, 5), 3)
    with pytest.raises(tensoryard.InvalidArgumentError, match="offsets"):
        model({"bag": torch.tensor([5, 6])})


def test_the_page_and_its_example_give_what_they_show(tmp_path):
    run_page(PYTORCH_PAGE, tmp_path)
    assert (tmp_path / "word-vectors.png").stat().st_size > 5000


def test_a_collections_prefetch_warms_a_tiered_tables_rows(box):
    table = make_table(box, optimizer=SGD(1), memory_bytes=1 << 20)
    for ids in torch.arange(200_000).reshape(-1, 5000):
        table.lookup(ids)
    model, features = EmbeddingCollection({"id": table}), {"id": torch.arange(0, 100_000, 200)}
    before = table.describe().state["disk_reads"]
    model.prefetch(features)
    model._prefetch.future.result()
    warmed = table.describe().state["disk_reads"]
    model(features)["id"].sum().backward()
    assert before < warmed == table.describe().state["disk_reads"]
