"""Resource, the base class of the objects that a Container opens."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from tensoryard._base import _bridge, _errors, _infos, _tensors, _values
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._tensors import Array, DType
from tensoryard._base._values import Handle
from tensoryard._protocol._framing import Op
from tensoryard._transport._connection import Connection
from tensoryard.v1 import resources_pb2

T = TypeVar("T")


class Call(Generic[T]):
    """One op and how to read its outputs, so that it can run alone or in a batch."""

    __slots__ = ("op", "read")

    def __init__(self, op: Op, read: Callable[[list[Any]], T]) -> None:
        self.op = op
        self.read = read


def query(op: Op) -> Call[Array]:
    """Returns a Call whose result is the op's first output."""
    return Call(op, lambda outputs: outputs[0])


def command(op: Op) -> Call[None]:
    """Returns a Call that has no result."""
    return Call(op, lambda outputs: None)


def with_own_arrays(op: Op) -> Op:
    """Copies the op's arrays, which the caller may reuse before the op is sent, or sent again."""
    return op._replace(inputs={name: _copied(value) for name, value in op.inputs.items()})


def _copied(value: Any) -> Any:
    if isinstance(value, list):
        return [_copied(item) for item in value]
    if not isinstance(value, np.ndarray):
        return value
    if 0 not in value.strides:
        return value.copy()
    # A broadcast view stays one, so that it takes no memory until its size has been checked.
    distinct = value[tuple(slice(None) if stride else slice(1) for stride in value.strides)]
    return np.broadcast_to(distinct.copy(), value.shape)


def run(connection: Connection, call: Call[T], timeout: float | None) -> T:
    """Runs a call alone. Under asyncio it copies the arrays, since other tasks run meanwhile."""
    op = with_own_arrays(call.op) if _bridge.is_active() else call.op
    return call.read(connection.run(op, timeout=timeout))


def describe(connection: Connection, handle: Handle, timeout: float | None) -> ResourceInfo:
    request = resources_pb2.DescribeResourceRequest(resource=_values.handle_to_proto(handle))
    response = connection.call(request, resources_pb2.DescribeResourceResponse, timeout)
    return _infos.info_from_proto(response.info)


def delete(connection: Connection, handle: Handle, missing_ok: bool, timeout: float | None) -> None:
    request = resources_pb2.DeleteResourceRequest(
        resource=_values.handle_to_proto(handle), allow_missing=missing_ok
    )
    connection.call(request, resources_pb2.DeleteResourceResponse, timeout)


class Resource:
    """A resource on the daemon. Thread-safe, and it can be pickled or inherited by a worker.

    The object stays tied to the resource that was opened. Once that resource is deleted, calls
    raise NotFoundError, even if a new one takes its name.

    Every `timeout` is in seconds. None means the client's default, or no limit for a call that
    waits for other clients, such as `StagingMap.take`.

    Attributes:
        handle: Names the resource in `raw_ops`, which also accept this object itself.
    """

    def __init__(self, connection: Connection, handle: Handle) -> None:
        self._connection = connection
        self.handle = handle

    def describe(self, *, timeout: float | None = None) -> ResourceInfo:
        return describe(self._connection, self.handle, timeout)

    def delete(self, *, timeout: float | None = None) -> None:
        delete(self._connection, self.handle, False, timeout)

    def _run(self, call: Call[T], timeout: float | None) -> T:
        return run(self._connection, call, timeout)

    def _convert(self, value: Any, dtype: DType, what: str) -> Array:
        try:
            return _tensors.convert(value, dtype, what)
        except _errors.InvalidArgumentError as error:
            raise self._invalid(str(error)) from None

    def _invalid(self, message: str) -> _errors.Error:
        return _errors.InvalidArgumentError(f"{self.handle}: {message}")
