"""The asyncio client's resources. The blocking classes of the same names explain the methods."""

from __future__ import annotations

from collections.abc import AsyncIterator, Sequence
from typing import Any, TypeVar

from tensoryard._aio import _leased
from tensoryard._aio._leased import LeasedElement, StagedBatch, StagedTuple
from tensoryard._aio._mirror import Mirror, awaited, awaited_as, iterated
from tensoryard._base import _bridge, _errors
from tensoryard._datasets import _dataset, _reader
from tensoryard._protocol._framing import Attrs
from tensoryard._resources import (
    _changes,
    _model,
    _quantile_stream,
    _replay_buffer,
    _resource,
    _staged,
    _staging_map,
    _table,
    _variable,
)
from tensoryard._resources._staging_map import DEFAULT_LEASE, GROUPS, to_fill

Blocking = TypeVar("Blocking", bound=_resource.Resource)


class Resource(Mirror[Blocking]):
    """A resource on the daemon. It can be pickled."""

    describe = awaited(_resource.Resource.describe)
    delete = awaited(_resource.Resource.delete)


class Table(Resource[_table.Table]):
    find = awaited(_table.Table.find)
    lookup = awaited(_table.Table.lookup)
    apply_gradients = awaited(_table.Table.apply_gradients)
    contains = awaited(_table.Table.contains)
    prefetch = awaited(_table.Table.prefetch)
    top_k = awaited(_table.Table.top_k)
    insert = awaited(_table.Table.insert)
    remove = awaited(_table.Table.remove)
    alter = awaited(_table.Table.alter)
    rename = awaited(_table.Table.rename)
    size = awaited(_table.Table.size)
    export = awaited(_table.Table.export)
    export_with_slots = awaited(_table.Table.export_with_slots)
    replace = awaited(_table.Table.replace)
    replace_pages = awaited(_table.Table.replace_pages)
    export_pages = iterated(_table.Table.export_pages)


class Variable(Resource[_variable.Variable]):
    read = awaited(_variable.Variable.read)
    assign = awaited(_variable.Variable.assign)
    assign_add = awaited(_variable.Variable.assign_add)
    assign_sub = awaited(_variable.Variable.assign_sub)
    scatter_add = awaited(_variable.Variable.scatter_add)

    async def shape(self) -> tuple[int, ...]:
        return await _bridge.run(lambda: self._blocking.shape)


class QuantileStream(Resource[_quantile_stream.QuantileStream]):
    add = awaited(_quantile_stream.QuantileStream.add)
    add_pages = awaited(_quantile_stream.QuantileStream.add_pages)
    quantiles = awaited(_quantile_stream.QuantileStream.quantiles)
    stats = awaited(_quantile_stream.QuantileStream.stats)
    flush = awaited(_quantile_stream.QuantileStream.flush)
    boundaries = awaited(_quantile_stream.QuantileStream.boundaries)
    set_boundaries = awaited(_quantile_stream.QuantileStream.set_boundaries)
    bucketize = awaited(_quantile_stream.QuantileStream.bucketize)


class Model(Resource[_model.Model]):
    """`publish` copies its tensors first, and `into` is filled in one step."""

    publish = awaited(_model.Model.publish)
    latest = awaited(_model.Model.latest)
    get = awaited(_model.Model.get)
    wait = awaited(_model.Model.wait)


class ReplayBuffer(Resource[_replay_buffer.ReplayBuffer]):
    add = awaited(_replay_buffer.ReplayBuffer.add)
    sample = awaited(_replay_buffer.ReplayBuffer.sample)
    update_priorities = awaited(_replay_buffer.ReplayBuffer.update_priorities)
    size = awaited(_replay_buffer.ReplayBuffer.size)
    scan = iterated(_replay_buffer.ReplayBuffer.scan)


class StagingMap(Resource[_staging_map.StagingMap]):
    """Its loops hand out leased items as `take` does, and acknowledge none: use `async with`."""

    put = awaited(_staging_map.StagingMap.put)
    set_min_version = awaited(_staging_map.StagingMap.set_min_version)
    requeue = awaited(_staging_map.StagingMap.requeue)
    discard = awaited(_staging_map.StagingMap.discard)
    clear = awaited(_staging_map.StagingMap.clear)
    close = awaited(_staging_map.StagingMap.close)
    stats = awaited(_staging_map.StagingMap.stats)
    take = awaited_as(StagedTuple, _staging_map.StagingMap.take)
    take_groups = awaited_as(StagedBatch, _staging_map.StagingMap.take_groups)
    peek = awaited_as(StagedTuple, _staging_map.StagingMap.peek)
    _take_batch = awaited_as(StagedBatch, _staging_map.StagingMap.take_batch)

    async def pop(self, key: int | None = None, *, timeout: float | None = None) -> StagedTuple:
        """Takes a tuple and acknowledges it, so that a cancellation loses none."""
        return await _leased.remove_for_good(await self.take(key, timeout=timeout))

    async def take_batch(
        self,
        at_most: int,
        *,
        at_least: int | None = None,
        within: float | None = None,
        having: Sequence[str] = (),
        lacking: Sequence[str] = (),
        min_version: int | None = None,
        lease: float | None = DEFAULT_LEASE,
        timeout: float | None = None,
    ) -> StagedBatch:
        removes = lease is None and not lacking
        batch = await self._take_batch(
            at_most,
            at_least=at_least,
            within=within,
            having=having,
            lacking=lacking,
            min_version=min_version,
            lease=DEFAULT_LEASE if removes else lease,
            timeout=timeout,
        )
        return await _leased.remove_for_good(batch) if removes else batch

    def scan(self, state: str, *, timeout: float | None = None) -> AsyncIterator[StagedTuple]:
        return iterated(lambda staged: map(StagedTuple, staged.scan(state, timeout=timeout)))(self)

    def __aiter__(self) -> AsyncIterator[StagedTuple]:
        return self.consume()

    def consume(
        self,
        *,
        having: Sequence[str] = (),
        lacking: Sequence[str] = (),
        lease: float = DEFAULT_LEASE,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> AsyncIterator[StagedTuple]:
        async def take() -> StagedTuple | None:
            batch = await self._next(
                1, 1, None, to_fill(having, lacking), lease, allow_failed, timeout
            )
            return None if batch is None else batch[0]

        return _leased.LeasedItems(take)

    def consume_batches(
        self,
        at_most: int,
        *,
        at_least: int | None = None,
        within: float | None = None,
        having: Sequence[str] = (),
        lacking: Sequence[str] = (),
        lease: float = DEFAULT_LEASE,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> AsyncIterator[StagedBatch]:
        which = to_fill(having, lacking)
        return _leased.LeasedItems(
            lambda: self._next(at_least, at_most, within, which, lease, allow_failed, timeout)
        )

    def consume_groups(
        self,
        at_most: int,
        *,
        at_least: int | None = None,
        within: float | None = None,
        lease: float = DEFAULT_LEASE,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> AsyncIterator[StagedBatch]:
        return _leased.LeasedItems(
            lambda: self._next(at_least, at_most, within, GROUPS, lease, allow_failed, timeout)
        )

    async def _next(
        self,
        at_least: int | None,
        at_most: int,
        within: float | None,
        which: Attrs,
        lease: float,
        allow_failed: bool,
        timeout: float | None,
    ) -> StagedBatch | None:
        """Returns a loop's next batch, or None once the map is closed and drained."""
        staged = self._blocking
        take, take_any = staged._loop_takes(at_least, at_most, within, which, lease)

        def fetch() -> _staged.StagedBatch:
            return staged._fetch(take, timeout, lease) or staged._fetch(take_any, timeout, lease)

        try:
            return StagedBatch(await _bridge.run(fetch))
        except _errors.OutOfRangeError:
            if not allow_failed:
                await _bridge.run(staged._check_all_done, which)
            return None


class Dataset(Resource[_dataset.Dataset]):
    take = awaited_as(LeasedElement, _dataset.Dataset.take)
    jobs = awaited(_dataset.Dataset.jobs)
    requeue = awaited(_dataset.Dataset.requeue)
    delete_job = awaited(_dataset.Dataset.delete_job)
    _read = iterated(_dataset.Dataset.read)

    @property
    def element_spec(self) -> Any:
        return self._blocking.element_spec

    def __aiter__(self) -> AsyncIterator[Any]:
        return self.read()

    def read(
        self,
        job: str | None = None,
        *,
        epoch: int = 0,
        lease: float = _dataset.DEFAULT_LEASE,
        max_attempts: int | None = _reader.DEFAULT_MAX_ATTEMPTS,
        allow_failed: bool = False,
        timeout: float | None = None,
    ) -> AsyncIterator[Any]:
        """Yields an epoch's elements. A job's are LeasedElements, and it acknowledges none."""
        if job is None:
            return self._read(epoch=epoch, timeout=timeout)

        async def take() -> LeasedElement | None:
            try:
                return await self.take(
                    job,
                    epoch=epoch,
                    lease=lease,
                    max_attempts=max_attempts,
                    allow_failed=allow_failed,
                    timeout=timeout,
                )
            except _errors.OutOfRangeError:
                return None

        return _leased.LeasedItems(take)


class ChangeFeed(Mirror[_changes.ChangeFeed]):
    poll = awaited(_changes.ChangeFeed.poll)
    __aiter__ = iterated(_changes.ChangeFeed.__iter__)

    @property
    def is_torn(self) -> bool:
        return self._blocking.is_torn
