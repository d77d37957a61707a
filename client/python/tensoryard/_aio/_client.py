"""The asyncio client's entry points. The blocking classes of the same names explain the methods."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from tensoryard._aio import _resources
from tensoryard._aio._mirror import Mirror, awaited, awaited_as, immediate, unwrap
from tensoryard._api import _batch, _client, _container, _transaction
from tensoryard._api._raw_ops import RawOps, Runner
from tensoryard._base import _bridge

Blocking = TypeVar("Blocking", bound=_batch.Batch)
BatchT = TypeVar("BatchT", bound="Batch[Any]")
P = ParamSpec("P")


def _unwrapping(run: Runner) -> Runner:
    return lambda op, name, given: run(op, name, {key: unwrap(given[key]) for key in given})


class Batch(Mirror[Blocking]):
    """Adding an op needs no `await`. The ops are sent when the `async with` block ends."""

    find = immediate(_batch.Batch.find)
    lookup = immediate(_batch.Batch.lookup)
    apply_gradients = immediate(_batch.Batch.apply_gradients)
    contains = immediate(_batch.Batch.contains)
    insert = immediate(_batch.Batch.insert)
    remove = immediate(_batch.Batch.remove)
    read = immediate(_batch.Batch.read)
    assign = immediate(_batch.Batch.assign)
    assign_add = immediate(_batch.Batch.assign_add)
    assign_sub = immediate(_batch.Batch.assign_sub)
    scatter_add = immediate(_batch.Batch.scatter_add)
    put = immediate(_batch.Batch.put)
    set_min_version = immediate(_batch.Batch.set_min_version)
    publish = immediate(_batch.Batch.publish)
    add = immediate(_batch.Batch.add)
    sample = immediate(_batch.Batch.sample)
    update_priorities = immediate(_batch.Batch.update_priorities)

    @property
    def raw_ops(self) -> RawOps:
        return RawOps(self._blocking._catalog, _unwrapping(self._blocking._add_raw))

    async def run(self) -> None:
        await _bridge.run(self._blocking.run)

    async def __aenter__(self: BatchT) -> BatchT:
        return self

    async def __aexit__(
        self, error_type: object, error: BaseException | None, traceback: object
    ) -> None:
        await _bridge.run(self._blocking.__exit__, error_type, error, traceback)


class Transaction(Batch[_transaction.Transaction]):
    ack = immediate(_transaction.Transaction.ack)
    release = immediate(_transaction.Transaction.release)
    fill = immediate(_transaction.Transaction.fill)
    expect = immediate(_transaction.Transaction.expect)


class Container(Mirror[_container.Container]):
    table = awaited_as(_resources.Table, _container.Container.table)
    variable = awaited_as(_resources.Variable, _container.Container.variable)
    staging_map = awaited_as(_resources.StagingMap, _container.Container.staging_map)
    model = awaited_as(_resources.Model, _container.Container.model)
    replay_buffer = awaited_as(_resources.ReplayBuffer, _container.Container.replay_buffer)
    quantile_stream = awaited_as(_resources.QuantileStream, _container.Container.quantile_stream)
    dataset = awaited_as(_resources.Dataset, _container.Container.dataset)
    changes = awaited_as(_resources.ChangeFeed, _container.Container.changes)
    resources = awaited(_container.Container.resources)
    describe = awaited(_container.Container.describe)
    delete = awaited(_container.Container.delete)
    reset = awaited(_container.Container.reset)
    info = awaited(_container.Container.info)
    set_durability = awaited(_container.Container.set_durability)
    backup = awaited(_container.Container.backup)
    restore = awaited(_container.Container.restore)
    snapshot = awaited(_container.Container.snapshot)
    snapshots = awaited(_container.Container.snapshots)
    rollback = awaited(_container.Container.rollback)
    delete_snapshot = awaited(_container.Container.delete_snapshot)

    def transaction(self, *, timeout: float | None = None) -> Transaction:
        return Transaction(self._blocking.transaction(timeout=timeout))


class Client(Mirror[_client.Client]):
    """A connection to a daemon or a cluster. Any event loop may use it, on any thread."""

    containers = awaited(_client.Client.containers)
    resources = awaited(_client.Client.resources)
    ops = awaited(_client.Client.ops)
    server_info = awaited(_client.Client.server_info)
    cluster_info = awaited(_client.Client.cluster_info)
    restore = awaited(_client.Client.restore)
    checkpoint = awaited(_client.Client.checkpoint)
    close = awaited(_client.Client.close)

    @property
    def address(self) -> str:
        return self._blocking.address

    @property
    def raw_ops(self) -> RawOps:
        run = functools.partial(_bridge.run, self._blocking._run_raw)
        return RawOps(self._blocking._catalog, _unwrapping(run))

    def container(self, name: str = "default") -> Container:
        return Container(self._blocking.container(name))

    def batch(self, *, timeout: float | None = None) -> Batch[_batch.Batch]:
        return Batch(self._blocking.batch(timeout=timeout))

    async def __aenter__(self) -> Client:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()


def _connecting(blocking: Callable[P, _client.Client]) -> Callable[P, Coroutine[Any, Any, Client]]:
    @functools.wraps(blocking)
    async def connect(*arguments: P.args, **keywords: P.kwargs) -> Client:
        client = Client(await _bridge.run(blocking, *arguments, **keywords))
        await client.ops()  # `raw_ops` looks its names up without awaiting.
        return client

    return connect


connect = _connecting(_client.connect)
