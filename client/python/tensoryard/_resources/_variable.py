"""Variable: a tensor in the daemon, with paged transfers for values over the message limit."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from tensoryard._base import _errors, _tensors
from tensoryard._base._tensors import Array, DType
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op, OutputRef
from tensoryard._resources import _indexing
from tensoryard._resources._resource import Call, Resource, command, query
from tensoryard._transport._connection import Connection

_KEEP_SHAPE = _framing.attrs(validate_shape=("bool", True))
_AS_INT64 = _framing.attrs(out_type=("dtype", "int64"))


def fits_one_message(connection: Connection, value: Array) -> bool:
    room = connection.max_message_bytes // 2
    if value.dtype != _tensors.STRING:
        return value.nbytes <= room
    return len(_tensors.page_bounds(room, value.reshape(-1))) <= 1


def upload(
    connection: Connection, handle: Handle, value: Array, keep_existing: bool, timeout: float | None
) -> None:
    """Sends a value of any size in pages, then assigns it or creates the variable atomically.

    With `keep_existing`, a variable that already exists keeps its value.
    """
    spec = _framing.attrs(dtype=("dtype", value.dtype), shape=("shape", value.shape))
    flat = value.reshape(-1)

    def send() -> None:
        with connection.new_scope(timeout) as scope:
            start = Op("VariableDraft", {"resource": handle}, spec + _KEEP_SHAPE)
            (draft,) = connection.run(start, timeout=timeout, scope=scope)
            for begin, end in _tensors.page_bounds(connection.page_bytes, flat):
                page = {"resource": draft, "start": np.array(begin), "values": flat[begin:end]}
                connection.run(Op("VariableAssignRange", page), timeout=timeout)
            commit = _framing.attrs(keep_existing=("bool", keep_existing))
            connection.run(Op("CommitDraft", {"draft": draft}, commit), timeout=timeout)

    connection.start_over_after_outage(send, timeout)


class Variable(Resource):
    """A tensor on the daemon, indexed like a NumPy array. `Container.variable` opens one.

    `v[index]` fetches only the selected elements, and `v[index] = value` changes only them.
    Each is atomic: a read never sees half a write. `v[index] += x` is a read and then a write, so
    use `assign_add` or `scatter_add` where workers add at the same time.

    Values are converted as for a Table.
    """

    def __init__(self, connection: Connection, handle: Handle, dtype: DType) -> None:
        super().__init__(connection, handle)
        self.dtype = dtype
        self._dtype_attr = _framing.attrs(dtype=("dtype", dtype))

    def __repr__(self) -> str:
        return f"<{self.handle}: {_tensors.dtype_name(self.dtype)}>"

    @property
    def shape(self) -> tuple[int, ...]:
        """The current shape. Asks the daemon each time, since AssignVariableOp can change it."""
        return self._shape(self.handle, None)

    def read(self, index: Any = ..., *, timeout: float | None = None) -> Array:
        """Returns `v[index]`, by default the whole value. A large result is fetched in pages."""
        call = self._read(index, timeout)
        with contextlib.suppress(_errors.ResourceExhaustedError):
            return self._run(call, timeout)
        return call.read([self._download(call.op, timeout)])

    def assign(self, value: Any, index: Any = ..., *, timeout: float | None = None) -> None:
        """Does `v[index] = value`, by default on the whole variable. `value` is broadcast.

        A value that replaces the whole variable, and has its shape, may be of any size. Any other
        value must fit one message.
        """
        array = self._convert(value, self.dtype, "the value")
        whole = index is Ellipsis or (isinstance(index, slice) and index == slice(None))
        if (
            whole
            and not fits_one_message(self._connection, array)
            and array.shape == self._shape(self.handle, timeout)
        ):
            upload(self._connection, self.handle, array, False, timeout)
        else:
            self._run(self._assign(array, index, timeout), timeout)

    def assign_add(self, value: Any, *, timeout: float | None = None) -> None:
        """Adds a value of the variable's shape, atomically."""
        self._run(self._update("AssignAddVariableOp", value), timeout)

    def assign_sub(self, value: Any, *, timeout: float | None = None) -> None:
        """Subtracts a value of the variable's shape, atomically."""
        self._run(self._update("AssignSubVariableOp", value), timeout)

    def scatter_add(self, indices: Any, updates: Any, *, timeout: float | None = None) -> None:
        """Adds `updates[i]` to row `indices[i]`, atomically. Repeated indices accumulate."""
        self._run(self._scatter_add(indices, updates), timeout)

    def __getitem__(self, index: Any) -> Array:
        return self.read(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.assign(value, index)

    def __len__(self) -> int:
        if shape := self.shape:
            return shape[0]
        raise TypeError(f"{self.handle} is a scalar, which has no length")

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(), dtype)

    def _shape(self, handle: Handle, timeout: float | None) -> tuple[int, ...]:
        shape = self._run(query(Op("VariableShape", {"input": handle}, _AS_INT64)), timeout)
        return tuple(shape.tolist())

    def _download(self, op: Op, timeout: float | None) -> Array:
        """Has the daemon keep the output of `op`, and fetches that in pages."""
        run = self._connection.run
        container = _framing.attrs(container=("string", self.handle.container))
        hold = Op("HoldTensor", {"value": OutputRef(0, 0)}, container)

        def fetch() -> Array:
            with self._connection.new_scope(timeout) as scope:
                (held,) = run(op._replace(discard_outputs=True), hold, timeout=timeout, scope=scope)
                value = np.empty(self._shape(held, timeout), self.dtype)
                flat = value.reshape(-1)
                start = 0
                while start < flat.size:
                    inputs = {"resource": held, "start": np.array(start)}
                    (page,) = run(Op("VariableReadRange", inputs), timeout=timeout)
                    flat[start : start + page.size] = page
                    start += page.size
            return value

        return self._connection.start_over_after_outage(fetch, timeout)

    @contextlib.contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        try:
            yield
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            raise self._invalid(f"bad {what}: {error}") from None

    def _read(self, index: Any, timeout: float | None) -> Call[Array]:
        whole = Op("ReadVariableOp", {"resource": self.handle}, self._dtype_attr)
        if index is Ellipsis:
            return query(whole)
        with self._checking("index"):
            if _indexing.is_basic(index):
                bounds, masks = _indexing.strided_slice(index)
                return query(Op("ResourceStridedSlice", {"ref": self.handle, **bounds}, masks))
            shape = self._shape(self.handle, timeout)
            picks = _indexing.coordinates(index, shape, self._connection.max_message_bytes // 2)
        if picks is None:
            return Call(whole, lambda outputs: outputs[0][index])
        inputs: dict[str, Any] = {"resource": self.handle, "indices": picks}
        return query(Op("ResourceGatherNd", inputs, self._dtype_attr))

    def _assign(self, value: Any, index: Any, timeout: float | None) -> Call[None]:
        array = self._convert(value, self.dtype, "the value")
        with self._checking("index"):
            if _indexing.is_basic(index):
                bounds, masks = _indexing.strided_slice(index)
                inputs: dict[str, Any] = {"ref": self.handle, "value": array, **bounds}
                return command(Op("ResourceStridedSliceAssign", inputs, masks))
            shape = self._shape(self.handle, timeout)
            picks = _indexing.coordinates(index, shape, self._connection.max_message_bytes)
        if picks is None:
            raise _errors.ResourceExhaustedError(
                f"{self.handle}: the coordinates of this index are over the message limit; "
                "assign in parts, or by slices"
            )
        if array.ndim:
            target = picks.shape[:-1] + shape[picks.shape[-1] :]
            while array.ndim > len(target) and len(array) == 1:
                array = array.reshape(array.shape[1:])
            with self._checking(f"value for the shape {list(target)}"):
                array = np.broadcast_to(array, target)
        inputs = {"ref": self.handle, "indices": picks, "updates": array}
        return command(Op("ResourceScatterNdUpdate", inputs))

    def _update(self, op: str, value: Any) -> Call[None]:
        array = self._convert(value, self.dtype, "the value")
        return command(Op(op, {"resource": self.handle, "value": array}))

    def _scatter_add(self, indices: Any, updates: Any) -> Call[None]:
        inputs: dict[str, Any] = {
            "resource": self.handle,
            "indices": self._convert(indices, np.dtype(np.int64), "indices"),
            "updates": self._convert(updates, self.dtype, "updates"),
        }
        if inputs["indices"].shape == inputs["updates"].shape == (0,):  # Two empty lists.
            inputs["updates"] = np.zeros((), self.dtype)
        return command(Op("ResourceScatterAdd", inputs))
