"""A whole PyTorch training step with its embeddings in the daemon, beside local ones."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Mapping

import numpy as np
import torch

import tensoryard
from benchmarks.report import Report
from benchmarks.training import ADAGRAD, IDS, START, STEPS_A_TURN, TABLES, open_tables
from benchmarks.workload import WIDTH
from tensoryard.torch import EmbeddingCollection
from tools.daemon import Daemon

LOCAL = "`nn.Embedding(sparse=True)`"
MOST_TIMES_LOCAL = {"memory": 0.8, "journal": 1.2}
SECONDS_A_ROUND = 6  # Of the long run, which takes a minute by default.

Features = Mapping[str, torch.Tensor]


class LocalEmbeddings(torch.nn.ModuleDict):  # type: ignore[misc]
    def __init__(self, rows: int) -> None:
        super().__init__()
        for table in range(TABLES):
            weights = torch.full((rows, WIDTH), START)
            self[str(table)] = torch.nn.Embedding(rows, WIDTH, sparse=True, _weight=weights)

    def forward(self, features: Features) -> Features:
        return {name: self[name](ids) for name, ids in features.items()}


class Trainer:
    """Its loss is linear in the rows, so that nearly all of a step's time is the embeddings'."""

    def __init__(self, embeddings: torch.nn.Module) -> None:
        self.embeddings = embeddings
        self._weights = torch.randn(IDS, WIDTH, generator=torch.Generator().manual_seed(1))
        self._optimizer = torch.optim.Adagrad(
            embeddings.parameters(),
            ADAGRAD.learning_rate,
            initial_accumulator_value=ADAGRAD.initial_accumulator,
            eps=ADAGRAD.epsilon,
        )

    def step(self, features: Features) -> float:
        """Returns the milliseconds that it took."""
        start = time.perf_counter()
        self._optimizer.zero_grad()
        rows = list(self.embeddings(features).values())
        torch.autograd.backward(rows, [self._weights] * TABLES)
        self._optimizer.step()
        return 1e3 * (time.perf_counter() - start)


def draw(rows: int) -> Features:
    return {str(table): torch.randint(rows, (IDS,)) for table in range(TABLES)}


def race(trainers: dict[str, Trainer], rows: int, rounds: int) -> dict[str, float]:
    """Median milliseconds. All must end with the same rows."""
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(rounds):
        steps = [draw(rows) for _ in range(STEPS_A_TURN + 1)]
        for name, trainer in trainers.items():
            times[name] += list(map(trainer.step, steps))[1:]  # The first warms up.
    with torch.no_grad():
        first, *others = (
            torch.stack(list(each.embeddings(steps[0]).values())) for each in trainers.values()
        )
    if not all(np.allclose(first, other, atol=1e-4) for other in others):
        raise RuntimeError("the contestants have trained different rows")
    return {name: statistics.median(each) for name, each in times.items()}


def mean_over(seconds: float, trainer: Trainer, rows: int) -> float:
    end, times = time.monotonic() + seconds, []
    while time.monotonic() < end:
        times.append(trainer.step(draw(rows)))
    return statistics.mean(times)


def run(report: Report, total_rows: int, rounds: int) -> None:
    rows = total_rows // TABLES
    with contextlib.ExitStack() as stack:
        trainers = {LOCAL: Trainer(LocalEmbeddings(rows))}
        for level in MOST_TIMES_LOCAL:
            daemon = stack.enter_context(Daemon(f"--durability={level}"))
            tables = open_tables(tensoryard.connect(daemon.address), rows)
            features = {str(number): table for number, table in enumerate(tables)}
            trainers[level] = Trainer(EmbeddingCollection(features))
        medians = race(trainers, rows, 3 * rounds)
        seconds = SECONDS_A_ROUND * rounds if rounds > 1 else 0.1
        means = {name: mean_over(seconds, trainer, rows) for name, trainer in trainers.items()}
    add = report.table("PyTorch", "Embeddings", "Median", "Times local", "Mean over a minute")
    for name, median in medians.items():
        label = name if name == LOCAL else f"tensoryard, `{name}`"
        add(label, f"{median:.1f}", f"{median / medians[LOCAL]:.2f}x", f"{means[name]:.1f}")
    for level, most in MOST_TIMES_LOCAL.items():
        name = f"A PyTorch step at `{level}`, times the time with local embeddings"
        report.at_most(most, name, medians[level] / medians[LOCAL])
