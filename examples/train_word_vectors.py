"""Trains word vectors from two PyTorch processes, kills the daemon halfway, and plots the loss.

The text is the Python language reference, which Python ships for `help()`. The same model is also
trained on a local `torch.nn.Embedding`. This needs `pip install torch matplotlib`, starts a daemon
of its own, and writes word-vectors.png.
"""

from __future__ import annotations

import concurrent.futures
import multiprocessing
import re
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

import tensoryard
import tensoryard.torch

WORKERS, STEPS, PAIRS, NEGATIVES, WINDOW, WIDTH = 2, 1000, 256, 4, 3, 32
ADAGRAD = tensoryard.Adagrad(learning_rate=0.3, initial_accumulator=0.1)
TABLES = ("words", "contexts")

VOCABULARY, TEXT = np.unique(
    re.findall(r"[a-z]+", " ".join(topics.values()).lower()), return_inverse=True
)

# From word ids to vectors, both by table.
Model = Callable[[dict[str, torch.Tensor]], dict[str, torch.Tensor]]


def skip_gram_loss(model: Model, step: int) -> torch.Tensor:
    """Of telling a word's neighbour from random words, summed over this step's pairs."""
    random = np.random.default_rng(step)
    places = random.integers(WINDOW, len(TEXT) - WINDOW, PAIRS)
    neighbours = places + random.integers(1, WINDOW + 1, PAIRS) * random.choice([-1, 1], PAIRS)
    others = np.column_stack([neighbours, random.integers(0, len(TEXT), (PAIRS, NEGATIVES))])
    vectors = model({"words": torch.tensor(TEXT[places]), "contexts": torch.tensor(TEXT[others])})
    scores = torch.einsum("pw,pcw->pc", vectors["words"], vectors["contexts"])
    return -torch.nn.functional.logsigmoid(scores * torch.tensor([1] + [-1] * NEGATIVES)).sum()


def train_shared(tables: dict[str, tensoryard.Table], steps: range) -> list[float]:
    """What a worker does. It knows nothing of the kill."""
    torch.set_num_threads(1)
    model = tensoryard.torch.EmbeddingCollection(tables, auto_step=True)
    losses = []
    for step in steps:
        loss = skip_gram_loss(model, step)
        loss.backward()  # This also updates the tables.
        losses.append(loss.item() / PAIRS)
    return losses


def train_locally() -> list[float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = {name: torch.nn.Embedding(len(VOCABULARY), WIDTH) for name in TABLES}
    optimizer = torch.optim.Adagrad(
        [torch.nn.init.uniform_(layer.weight, -0.05, 0.05) for layer in layers.values()],
        lr=ADAGRAD.learning_rate,
        initial_accumulator_value=ADAGRAD.initial_accumulator,
        eps=ADAGRAD.epsilon,
    )
    losses = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = skip_gram_loss(lambda ids: {name: layers[name](ids[name]) for name in ids}, step)
        loss.backward()
        optimizer.step()
        losses.append(loss.item() / PAIRS)
    return losses


def train_through_a_kill() -> Any:
    """Gives each step's loss."""
    with tensoryard.start() as yard:
        box = yard.container("word2vec")
        tables = {
            name: box.table(
                name,
                key_dtype="int64",
                value_dtype="float32",
                value_shape=[WIDTH],
                initializer=tensoryard.Uniform(-0.05, 0.05, seed=seed),
                optimizer=ADAGRAD,
            )
            for seed, name in enumerate(TABLES)
        }
        feed = box.changes()
        with concurrent.futures.ProcessPoolExecutor(
            WORKERS, multiprocessing.get_context("spawn")
        ) as pool:
            runs = [
                pool.submit(train_shared, tables, range(first, STEPS, WORKERS))
                for first in range(WORKERS)
            ]
            writes = 0
            while writes < STEPS * len(TABLES) * 0.6 and not any(run.done() for run in runs):
                writes += len(feed.poll())
                time.sleep(0.02)
            print(f"Killed the daemon under {sum(run.running() for run in runs)} workers")
            yard.restart()
            losses = np.column_stack([run.result() for run in runs]).ravel()
        print(f"The daemon holds {len(tables['words']):,} word vectors")
        return losses


def plot(curves: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots()
    for (label, losses), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.plot(
            np.arange(10, STEPS, 20), np.reshape(losses, (-1, 20)).mean(1), style, label=label
        )
    axes.set(
        xlabel="step", ylabel="loss, mean of 20 steps", title="Skip-gram on Python's reference"
    )
    axes.legend()
    figure.savefig(path, dpi=80)


def main() -> None:
    curves = {"tensoryard, two workers and a kill": train_through_a_kill()}
    curves["torch.nn.Embedding"] = train_locally()
    for label, losses in curves.items():
        print(f"{label}: loss from {losses[0]:.2f} to {np.mean(losses[-100:]):.2f}")
    plot(curves, "word-vectors.png")
    print("wrote word-vectors.png")


if __name__ == "__main__":
    main()
