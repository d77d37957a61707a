"""PyTorch's DataLoader. Each case has a process of its own, which has no TensorFlow to fork."""

import subprocess
import sys

from tools.daemon import clean_environment

START = """
import itertools, tensoryard, torch
from tensoryard.torch import DataLoader, IterableDataset
dataset = tensoryard.connect().container("box").dataset("d", tensoryard.data.range(200).shuffle(50))
def numbers(batches): return torch.cat(list(batches)).tolist()
"""


def run(yard, script):
    environment = clean_environment() | {"TENSORYARD_ADDRESS": yard.address}
    subprocess.run([sys.executable, "-c", START + script], env=environment, check=True, timeout=120)


def test_workers_of_pytorchs_own_loader_divide_one_shuffle(yard):
    run(
        yard,
        """
elements = IterableDataset(dataset)
loader = torch.utils.data.DataLoader(elements, 8, num_workers=2, persistent_workers=True)
first, second = numbers(loader), numbers(loader)
assert first != second and sorted(first) == sorted(second) == list(range(200))
""",
    )


def test_what_workers_have_only_prefetched_is_not_acknowledged(yard):
    run(
        yard,
        """
loader = DataLoader(IterableDataset(dataset, "job"), 8, num_workers=2)
finished = numbers(itertools.islice(loader, 4))[:24]
job = dataset.jobs()["job"]
assert (job.acknowledged, job.leased) == (24, 0), job
assert sorted(finished + numbers(loader)) == list(range(200))
assert sorted(numbers(loader)) == list(range(200)) and dataset.jobs()["job"].epoch == 1
""",
    )


def test_persistent_workers_follow_the_epoch(yard):
    run(
        yard,
        """
pipeline = tensoryard.data.range(9).shuffle(9, seed=3)
seeded = tensoryard.connect().container("box").dataset("s", pipeline)
loader = DataLoader(IterableDataset(seeded), 3, num_workers=1, persistent_workers=True)
for epoch in range(3):
    assert numbers(loader) == list(seeded.read(epoch=epoch))
""",
    )


def test_a_loop_that_takes_snapshots_and_rolls_back_trains_on_each_batch_once(yard):
    run(
        yard,
        """
box = tensoryard.connect().container("box")
counts = box.variable("counts", [0] * 200)
loader = DataLoader(IterableDataset(dataset, "job"), 8, num_workers=2)
for step, batch in enumerate(loader):
    counts.scatter_add(batch.numpy(), [1] * len(batch))
    if step in (7, 19):
        box.rollback("last")
    elif step % 5 == 4:
        box.snapshot("last", replace=True)
assert counts.read().tolist() == [1] * 200
""",
    )
