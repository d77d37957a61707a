"""Batch: several ops in one round trip."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

from tensoryard._api import _raw_ops
from tensoryard._base import _errors
from tensoryard._base._tensors import Array
from tensoryard._protocol._framing import Op, OutputRef, Reply
from tensoryard._resources._model import Model, Publication
from tensoryard._resources._replay_buffer import ReplayBatch, ReplayBuffer
from tensoryard._resources._resource import Call, Resource, with_own_arrays
from tensoryard._resources._staging_map import StagingMap
from tensoryard._resources._table import Table
from tensoryard._resources._variable import Variable
from tensoryard._transport._connection import Connection
from tensoryard.v1 import ops_pb2

T = TypeVar("T")
BatchT = TypeVar("BatchT", bound="Batch")


class Pending(Generic[T]):
    """The result of an op in a Batch. A later raw op of that batch can take it as an input."""

    def __init__(self, batch: Batch, source: OutputRef, read: Callable[[list[Any]], T]) -> None:
        self._batch = batch
        self._source = source
        self._read = read

    def result(self) -> T:
        """Returns the op's result. Raises the batch's error if the op failed or was not reached."""
        reply = self._batch._reply
        if reply is None:
            raise _errors.FailedPreconditionError("the batch has not run yet")
        if reply.error is not None and self._source.op >= len(reply.outputs):
            raise reply.error
        return self._read(reply.outputs[self._source.op])


class Batch:
    """Several ops in one round trip. `Client.batch` returns one, for use by one thread.

    The ops are sent when the `with` block ends, or by `run`, with their arrays as they were
    when they were added. They run in order, up to the first that fails. The ops before a failure
    stay applied; use `Container.transaction` for ops that must apply together.

    The methods mirror those of the resources, but only `publish` splits a transfer into pages. If
    an op can wait, as `put` can, the batch has no deadline unless it was given a timeout.
    """

    def __init__(
        self, connection: Connection, catalog: _raw_ops.OpCatalog, timeout: float | None
    ) -> None:
        self._connection = connection
        self._timeout = timeout
        self._ops: list[Op] = []
        self._publications: list[Publication] = []
        self._needs_scope = False
        self._reply: Reply | None = None
        self._catalog = catalog

    @property
    def raw_ops(self) -> _raw_ops.RawOps:
        """Like `Client.raw_ops`, giving a Pending for each output."""
        return _raw_ops.RawOps(self._catalog, self._add_raw)

    def find(
        self,
        table: Table,
        keys: Any,
        default: Any = None,
        *,
        combiner: str | None = None,
        offsets: Any = None,
        weights: Any = None,
        counts_as_use: bool = True,
    ) -> Pending[Array]:
        return self._add(
            table._find(keys, default, combiner, offsets, weights, counts_as_use), table
        )

    def lookup(
        self,
        table: Table,
        keys: Any,
        *,
        combiner: str | None = None,
        offsets: Any = None,
        weights: Any = None,
    ) -> Pending[Array]:
        return self._add(table._lookup(keys, combiner, offsets, weights), table)

    def apply_gradients(
        self,
        table: Table,
        keys: Any,
        gradients: Any,
        *,
        learning_rate: float | None = None,
        rate_factor: float = 1.0,
        combiner: str | None = None,
        offsets: Any = None,
        weights: Any = None,
    ) -> Pending[None]:
        call = table._apply_gradients(
            keys, gradients, learning_rate, rate_factor, combiner, offsets, weights
        )
        return self._add(call, table)

    def contains(self, table: Table, keys: Any) -> Pending[Array]:
        return self._add(table._contains(keys), table)

    def insert(self, table: Table, keys: Any, values: Any) -> Pending[None]:
        return self._add(table._insert(keys, values), table)

    def remove(self, table: Table, keys: Any) -> Pending[None]:
        return self._add(table._remove(keys), table)

    def read(self, variable: Variable, index: Any = ...) -> Pending[Array]:
        return self._add(variable._read(index, self._timeout), variable)

    def assign(self, variable: Variable, value: Any, index: Any = ...) -> Pending[None]:
        return self._add(variable._assign(value, index, self._timeout), variable)

    def assign_add(self, variable: Variable, value: Any) -> Pending[None]:
        return self._add(variable._update("AssignAddVariableOp", value), variable)

    def assign_sub(self, variable: Variable, value: Any) -> Pending[None]:
        return self._add(variable._update("AssignSubVariableOp", value), variable)

    def scatter_add(self, variable: Variable, indices: Any, updates: Any) -> Pending[None]:
        return self._add(variable._scatter_add(indices, updates), variable)

    def put(
        self,
        staging_map: StagingMap,
        key: int,
        values: Any,
        *,
        exist_ok: bool = False,
        group: int | None = None,
        version: int | None = None,
    ) -> Pending[None]:
        return self._add(
            staging_map._put(key, values, exist_ok, group=group, version=version), staging_map
        )

    def set_min_version(self, staging_map: StagingMap, version: int) -> Pending[None]:
        return self._add(staging_map._set_min_version(version), staging_map)

    def publish(self, model: Model, tensors: Any) -> Pending[int]:
        publication = Publication(model, tensors, copies=True)
        pending = self._add(publication.call, model)
        self._publications.append(publication)
        return pending

    def add(
        self, buffer: ReplayBuffer, values: Mapping[str, Any], priorities: Any = None
    ) -> Pending[Array]:
        return self._add(buffer._add(values, priorities), buffer)

    def sample(self, buffer: ReplayBuffer, count: int) -> Pending[ReplayBatch]:
        return self._add(buffer._sample(count), buffer)

    def update_priorities(self, buffer: ReplayBuffer, keys: Any, priorities: Any) -> Pending[None]:
        return self._add(buffer._update_priorities(keys, priorities), buffer)

    def run(self) -> None:
        """Sends the ops. If one fails, raises its error, whose `op_index` says which."""
        self._check_not_run()
        try:
            for publication in self._publications:
                publication.upload(self._timeout)
            self._reply = self._send()
        except _errors.Error as error:
            self._reply = Reply([], error)
        self._ops.clear()
        publications, self._publications = self._publications, []
        if self._reply.error is not None:
            for publication in publications:
                publication.abandon(self._reply.error)
            raise self._reply.error

    def __enter__(self: BatchT) -> BatchT:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None and self._reply is None:
            self.run()

    def _send(self) -> Reply:
        if self._needs_scope:
            return self._connection.execute_in_own_scope(self._ops, self._timeout)
        return self._connection.execute(self._ops, self._timeout)

    def _check_connection(self, connection: Connection, what: object) -> None:
        if connection.address != self._connection.address:
            raise _errors.InvalidArgumentError(
                f"{what}: it was not opened at {self._connection.address}"
            )

    def _check_not_run(self) -> None:
        if self._reply is not None:
            raise _errors.FailedPreconditionError(
                f"the {type(self).__name__.lower()} has already run"
            )

    def _add(self, call: Call[T], resource: Resource | None = None) -> Pending[T]:
        self._check_not_run()
        if resource is not None:
            self._check_connection(resource._connection, resource.handle)
        self._ops.append(with_own_arrays(call.op))
        return Pending(self, OutputRef(len(self._ops) - 1, 0), call.read)

    def _add_raw(self, definition: ops_pb2.OpDef, name: str, arguments: dict[str, Any]) -> Any:
        resolved = {key: self._resolve(value) for key, value in arguments.items()}
        place = self._add(_raw_ops.bind(definition, name, resolved))._source.op
        self._needs_scope |= _raw_ops.needs_scope(definition, arguments)
        outputs = [
            Pending(self, OutputRef(place, index), operator.itemgetter(index))
            for index in range(len(definition.outputs))
        ]
        return _raw_ops.shape_outputs(definition, outputs)

    def _resolve(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)) and any(isinstance(v, Pending) for v in value):
            raise _errors.InvalidArgumentError(
                "a Pending can stand for a whole list of tensors, but not for one of its items"
            )
        if not isinstance(value, Pending):
            return value
        return value._source if value._batch is self else value.result()
