"""Trains a click model under DDP, kills the job halfway, resumes it, and prints its AUC.

The model has string ids and a bag of tags, and trains with mixed precision, clipping and a
schedule. The same loop then trains it with PyTorch's own embeddings. The clicks are made up. This
needs `pip install torch`, and a daemon at TENSORYARD_ADDRESS, whose container "clicks" it resets.
"""

from __future__ import annotations

import itertools
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

import tensoryard
import tensoryard.torch

ADDRESS = os.environ.get("TENSORYARD_ADDRESS", "127.0.0.1:7470")
RANKS, STEPS, SAVE_EVERY, KILLED_AT, BATCH, WIDTH, RATE = 2, 300, 100, 170, 256, 8, 0.1
SIZES = {"user": 2000, "ad": 500, "tags": 300}
# How much each id adds to the odds of a click. The model has to learn this.
APPEAL = {name: np.random.default_rng(size).standard_normal(size) for name, size in SIZES.items()}

Features = dict[str, Any]


def make_batch(seed: int, size: int) -> tuple[Features, torch.Tensor]:
    random = np.random.default_rng(seed)
    users, ads = (random.integers(SIZES[name], size=size) for name in ("user", "ad"))
    tags = [random.integers(SIZES["tags"], size=count) for count in random.integers(5, size=size)]
    odds = (
        APPEAL["user"][users]
        + APPEAL["ad"][ads]
        + [APPEAL["tags"][each].sum() / 2 for each in tags]
    )
    features = {
        "user": [f"user-{each}" for each in users],
        "ad": [f"ad-{each}" for each in ads],
        "tags": [[f"tags-{each}" for each in bag] for bag in tags],
    }
    return features, torch.tensor(random.logistic(size=size) < odds).float()


def shared_embeddings() -> nn.Module:
    clicks = tensoryard.connect(ADDRESS).container("clicks")
    user, ad, tags = (
        clicks.table(
            name,
            key_dtype="string",
            value_dtype="float32",
            value_shape=WIDTH,
            initializer=tensoryard.Normal(stddev=0.01),
            optimizer=tensoryard.Adagrad(RATE),
        )
        for name in SIZES
    )
    bag = tensoryard.torch.EmbeddingBag(tags, "sum")
    return tensoryard.torch.EmbeddingCollection({"user": user, "ad": ad, "tags": bag})


class LocalEmbeddings(nn.Module):  # type: ignore[misc]
    """The same with PyTorch's modules, which must know all ids in advance and number them."""

    def __init__(self) -> None:
        super().__init__()
        self.user, self.ad = (nn.Embedding(SIZES[name], WIDTH) for name in ("user", "ad"))
        self.tags = nn.EmbeddingBag(SIZES["tags"], WIDTH, mode="sum")
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.01)

    def forward(self, features: Features) -> dict[str, torch.Tensor]:
        def numbers(ids: Any) -> torch.Tensor:
            return torch.tensor([int(each.partition("-")[2]) for each in ids])

        bags = features["tags"]
        offsets = torch.tensor([0, *itertools.accumulate(map(len, bags[:-1]))])
        return {
            "user": self.user(numbers(features["user"])),
            "ad": self.ad(numbers(features["ad"])),
            "tags": self.tags(numbers(itertools.chain(*bags)), offsets),
        }


class ClickModel(nn.Module):  # type: ignore[misc]
    def __init__(self, embeddings: nn.Module) -> None:
        super().__init__()
        self.embeddings = embeddings
        torch.manual_seed(0)
        self.head = nn.Sequential(nn.Linear(len(SIZES) * WIDTH, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, features: Features) -> torch.Tensor:
        rows = self.embeddings(features)
        return self.head(torch.cat(list(rows.values()), dim=1))[:, 0]


def auc_of(model: nn.Module) -> float:
    """The chance that a click gets a higher score than an impression without one."""
    features, clicked = make_batch(seed=10**6, size=20_000)
    with torch.no_grad():
        ordered = clicked[model.eval()(features).argsort()].double()
    misses_below = (1 - ordered).cumsum(0)
    return float((ordered * misses_below).sum() / (ordered.sum() * misses_below[-1]))


def train(rank: int, folder: Path, run: str) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"  # All ranks are on this machine.
    distributed.init_process_group("gloo", (folder / run).as_uri(), world_size=RANKS, rank=rank)
    is_local = run == "local"
    model = nn.parallel.DistributedDataParallel(
        ClickModel(LocalEmbeddings() if is_local else shared_embeddings())
    )
    optimizer = torch.optim.Adagrad(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    scaler = torch.amp.GradScaler("cpu")
    checkpoint, others, first = folder / "checkpoint", {"schedule": schedule, "scaler": scaler}, 0
    if not is_local and checkpoint.exists():
        first = tensoryard.torch.load(checkpoint, model, optimizer, **others)["step"]
        if rank == 0:
            print(f"Resumed at step {first}", flush=True)
    for step in range(first, STEPS):
        if run == "killed" and step == KILLED_AT and rank == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        features, clicked = make_batch(step * RANKS + rank, BATCH)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = nn.functional.binary_cross_entropy_with_logits(model(features), clicked)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)  # This also steps the rows, once for all ranks.
        scaler.update()
        schedule.step()
        if not is_local and rank == 0 and (step + 1) % SAVE_EVERY == 0:
            tensoryard.torch.save(checkpoint, model, optimizer, **others, step=step + 1)
    if rank == 0:
        print(
            f"{'torch.nn.Embedding' if is_local else 'tensoryard'}: AUC {auc_of(model.module):.3f}"
        )
    distributed.destroy_process_group()


def run_job(folder: Path, run: str) -> None:
    context = torch.multiprocessing.get_context("spawn")
    ranks = [context.Process(target=train, args=(rank, folder, run)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    ranks[0].join()
    for rank in ranks:
        rank.kill()
        rank.join()
    if ranks[0].exitcode == -signal.SIGKILL:
        print(f"Killed at step {KILLED_AT}", flush=True)
    elif ranks[0].exitcode != 0:
        raise SystemExit(f"the {run} run has failed")


def main() -> None:
    tensoryard.connect(ADDRESS).container("clicks").reset()
    with tempfile.TemporaryDirectory() as folder:
        for run in "killed", "resumed", "local":
            run_job(Path(folder), run)


if __name__ == "__main__":
    main()
