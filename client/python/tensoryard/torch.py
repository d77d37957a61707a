"""For PyTorch: embeddings in tables (docs/pytorch.md), and loaders (docs/datasets.md)."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch.utils.data

from tensoryard._base import _errors
from tensoryard._datasets import _reader
from tensoryard._datasets._dataset import DEFAULT_LEASE, Dataset
from tensoryard._pytorch._checkpoint import load, save
from tensoryard._pytorch._collection import EmbeddingCollection
from tensoryard._pytorch._embedding import Embedding, EmbeddingBag

__all__ = [
    "DataLoader",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "IterableDataset",
    "load",
    "save",
]


class IterableDataset(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """A tensoryard Dataset for PyTorch. A loader's workers divide the elements among them.

    With a `job`, all loaders that name the job share one pass, as in `Dataset.read`. A job requires
    this module's DataLoader, because only it knows which batches the training loop has finished.
    `allow_failed` is as in `Dataset.read`.
    """

    def __init__(
        self,
        dataset: Dataset,
        job: str | None = None,
        *,
        epoch: int = 0,
        lease: float = DEFAULT_LEASE,
        allow_failed: bool = False,
    ) -> None:
        if not isinstance(dataset, Dataset):
            raise _errors.InvalidArgumentError(
                f"expected a dataset from Container.dataset, got {type(dataset).__name__}"
            )
        self.dataset, self.job, self.lease = dataset, job, lease
        self.allow_failed = allow_failed
        # In shared memory, so that persistent workers see `set_epoch`.
        self._epoch = torch.tensor(epoch).share_memory_()
        self._seed = _reader.random_id()

    @property
    def epoch(self) -> int:
        return int(self._epoch)

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the passes that start from now on."""
        self._epoch.fill_(epoch)

    def __iter__(self) -> Iterator[Any]:
        if self.job is not None:
            raise _errors.FailedPreconditionError(
                f"{self.dataset.handle}: to read a job, use tensoryard.torch.DataLoader; PyTorch's "
                "own cannot tell a batch that was trained on from one that was only fetched"
            )
        worker = torch.utils.data.get_worker_info()
        # `worker.seed - worker.id` is equal in all workers, so they derive one seed without
        # communicating. The increment gives persistent workers a new seed for each pass.
        seed = (
            _reader.random_id()
            if worker is None
            else (self._seed ^ (worker.seed - worker.id)) % 2**63
        )
        self._seed += 1
        shard = (0, 1) if worker is None else (worker.id, worker.num_workers)
        rows = _reader.read_whole(
            self.dataset._connection, self.dataset.handle, self.epoch, seed, shard, None
        )
        return map(self.dataset._builder(), rows)


class _Share(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Yields the (index, element) pairs that one worker takes from a job."""

    def __init__(self, dataset: Dataset, reader: _reader.JobReader) -> None:
        self._dataset, self._reader = dataset, reader

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        build = self._dataset._builder()
        return ((index, build(row)) for index, row in self._reader.take_all())


@dataclasses.dataclass
class _CollateWithIndices:
    """Wraps a `collate_fn` so that each batch carries the indices to acknowledge."""

    collate: Callable[[Any], Any]
    is_batched: bool

    def __call__(self, fetched: Any) -> tuple[list[int], Any]:
        if not self.is_batched:
            return [fetched[0]], self.collate(fetched[1])
        return [index for index, _ in fetched], self.collate([element for _, element in fetched])


class DataLoader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """A PyTorch DataLoader for this module's IterableDataset. Each full pass advances the epoch.

    In a job, a batch's elements are acknowledged when the loop asks for the next batch. If this
    trainer stops or dies, the elements that its workers had only prefetched go to the other
    trainers. `persistent_workers` is ignored in a job.
    """

    def __iter__(self) -> Iterator[Any]:
        source = self.dataset
        if not isinstance(source, IterableDataset):
            raise _errors.InvalidArgumentError(
                f"expected a tensoryard.torch.IterableDataset, got {type(source).__name__}"
            )
        yield from super().__iter__() if source.job is None else self._share(source)
        source.set_epoch(source.epoch + 1)

    def _share(self, source: IterableDataset) -> Iterator[Any]:
        dataset = source.dataset
        reader = _reader.JobReader(
            dataset._connection,
            dataset.handle,
            dataset._reached,
            source.job or "",
            source.epoch,
            source.lease,
            None,
            allow_failed=source.allow_failed,
        )
        inner = copy.copy(self)
        collate = _CollateWithIndices(self.collate_fn, self.batch_size is not None)
        # PyTorch forbids setting some of these on a loader that exists.
        inner.__dict__.update(
            dataset=_Share(dataset, reader), collate_fn=collate, persistent_workers=False
        )
        # Repeat, since a dead trainer's elements can come free after the workers have run out.
        while reader.await_work():
            # This forks, and no thread may be in a call then, so the renewer starts afterwards.
            batches = torch.utils.data.DataLoader.__iter__(inner)
            renewer = reader.keep()
            try:
                for indices, batch in batches:
                    with reader.lent(indices):
                        yield batch
                    if reader.is_void:
                        break
                    reader.acknowledge_yielded()
                else:
                    reader.acknowledge(None)  # The elements that `drop_last` has left out.
            finally:
                del batches  # Stop the workers first, so that they take nothing after the release.
                renewer.end()
