"""A model on tables and its twin on `torch.nn.Embedding`, to put through the same loop."""

import numpy as np
import torch

import tensoryard
from tensoryard.torch import Embedding, EmbeddingBag, EmbeddingCollection

IDS, WIDTH = 12, 4

# Each is a table's optimizer, and PyTorch's with the same arguments and all other defaults.
OPTIMIZERS = {
    "sgd": (tensoryard.SGD(0.1), lambda groups, **more: torch.optim.SGD(groups, 0.1, **more)),
    "momentum": (
        tensoryard.SGD(0.05, 0.9),
        lambda groups, **more: torch.optim.SGD(groups, 0.05, 0.9, **more),
    ),
    "adagrad": (
        tensoryard.Adagrad(0.05),
        lambda groups, **more: torch.optim.Adagrad(groups, 0.05, **more),
    ),
    "adam": (tensoryard.Adam(0.01), lambda groups, **more: torch.optim.Adam(groups, 0.01, **more)),
}


def open_tables(box, optimizer, **settings):
    layout = {"key_dtype": "int64", "value_dtype": "float32", "value_shape": WIDTH} | settings
    return {
        name: box.table(name, initializer=tensoryard.Normal(), optimizer=optimizer, **layout)
        for name in ("users", "items")
    }


class _Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head = torch.nn.Sequential(
            torch.nn.Linear(4 * WIDTH, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )

    def forward(self, batch):
        scores = self.head(torch.cat(self.embed(batch), 1))[:, 0]
        return (scores.float() - batch["label"]).square().mean()


class Shared(_Model):
    """Three modules use the items: two in a collection, and one beside it."""

    def __init__(self, tables, **options):
        super().__init__()
        self.tables = tables
        bag = EmbeddingBag(tables["items"], "mean", padding_idx=IDS)
        features = {"user": tables["users"], "item": tables["items"], "history": bag}
        self.features = EmbeddingCollection(features, **options)
        self.last = Embedding(tables["items"], **options)

    def embed(self, batch):
        rows = self.features({name: batch[name] for name in ("user", "item", "history")})
        return [*rows.values(), self.last(batch["last"])]

    def user_parameters(self):
        return list(self.features.embeddings["user"].parameters())

    def rows(self):
        return [torch.tensor(table.find(range(IDS))) for table in self.tables.values()]


class Local(_Model):
    def __init__(self, tables):
        super().__init__()
        users, items = (torch.tensor(table.lookup(range(IDS))) for table in tables.values())
        self.users = torch.nn.Embedding.from_pretrained(users, freeze=False)
        padded = torch.cat([items, torch.zeros(1, WIDTH)])
        self.items = torch.nn.Embedding.from_pretrained(padded, freeze=False)
        self.history = torch.nn.EmbeddingBag(IDS + 1, WIDTH, mode="mean", padding_idx=IDS)
        self.history.weight = self.items.weight

    def embed(self, batch):
        return [
            self.users(batch["user"]),
            self.items(batch["item"]),
            self.history(batch["history"]),
            self.items(batch["last"]),
        ]

    def user_parameters(self):
        return [self.users.weight]

    def rows(self):
        return [self.users.weight.detach(), self.items.weight.detach()[:IDS]]


def batches(count, seed=0, has_every_id=True):
    """PyTorch's momentum and Adam move rows without a gradient too, so they need every id."""
    random = np.random.default_rng(seed)
    for _ in range(count):

        def ids():
            drawn = random.integers(0, IDS, IDS + 4)
            return (
                np.concatenate([random.permutation(IDS), drawn[:4]])
                if has_every_id
                else drawn // 2 * 2 % (1 + random.integers(IDS))
            )

        batch = {
            "user": ids(),
            "item": ids(),
            "last": ids(),
            "history": random.integers(0, IDS + 1, (IDS + 4, 3)),
        }
        batch["label"] = random.standard_normal(IDS + 4, np.float32)
        yield {name: torch.tensor(each) for name, each in batch.items()}


def assert_trained_alike(shared, local, tolerance=1e-5):
    for ours, theirs in zip(
        [*shared.rows(), *shared.head.parameters()],
        [*local.rows(), *local.head.parameters()],
        strict=True,
    ):
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
