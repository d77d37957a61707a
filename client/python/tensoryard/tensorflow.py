"""Wraps named tables and variables as TensorFlow objects. See docs/tensorflow.md.

The program must have connected to the daemon as a task of its TensorFlow cluster, or use the daemon
as a session's target.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.ops import handle_data_util, resource_variable_ops

from tensoryard._base import _errors, _tensors
from tensoryard._resources._table import Table
from tensoryard._resources._variable import Variable

__all__ = ["table", "variable"]

_FIRST_PS = "/job:ps/task:0"


class _NamedTable(tf.lookup.experimental.MutableHashTable):  # type: ignore[misc]
    def __init__(self, source: Table, default_row: Any, device: str) -> None:
        self._source, self._source_device = source.handle, device
        # With `checkpoint`, the constructor would export every row.
        super().__init__(
            _dtype(source.key_dtype), _dtype(source.value_dtype), default_row, checkpoint=False
        )

    def _create_resource(self) -> Any:
        self._table_name = None
        with tf.device(self._source_device):
            handle = tf.raw_ops.MutableHashTableOfTensorsV2(
                container=self._source.container,
                shared_name=self._source.name,
                key_dtype=self._key_dtype,
                value_dtype=self._value_dtype,
                value_shape=self._value_shape,
            )
        _describe(handle, ((), self._key_dtype), (self._value_shape, self._value_dtype))
        return handle


def table(source: Table, default: Any = None, *, device: str = _FIRST_PS) -> Any:
    """Returns a `tf.lookup.experimental.MutableHashTable` whose rows are those of `source`.

    An absent key gets `default`, a scalar or one row, or else zeros or empty strings. `device`
    names the daemon's task in the TensorFlow cluster.
    """
    _check(source, Table, device)
    if source.key_shape:
        raise _errors.InvalidArgumentError(
            f"{source.handle}: TensorFlow's table takes scalar keys, got {list(source.key_shape)}"
        )
    if default is None:
        default = b"" if source.value_dtype == _tensors.STRING else np.zeros((), source.value_dtype)
    row = _tensors.convert(default, source.value_dtype, "default")
    if row.shape not in ((), source.value_shape):
        raise _errors.InvalidArgumentError(
            f"{source.handle}: default must be a scalar or have shape {list(source.value_shape)}, "
            f"got {list(row.shape)}"
        )
    with tf.init_scope():
        return _NamedTable(source, np.broadcast_to(row, source.value_shape).copy(), device)


def variable(source: Variable, *, trainable: bool | None = None, device: str = _FIRST_PS) -> Any:
    """Returns a `tf.Variable` whose value is that of `source`.

    By default it is trainable if it holds floats. `device` names the daemon's task in the
    TensorFlow cluster.
    """
    _check(source, Variable, device)
    dtype, shape = _dtype(source.dtype), source.shape
    with tf.init_scope(), tf.device(device):
        handle = tf.raw_ops.VarHandleOp(
            container=source.handle.container,
            shared_name=source.handle.name,
            dtype=dtype,
            shape=shape,
        )
        _describe(handle, (shape, dtype))
        # No public constructor takes a handle.
        wrapped = resource_variable_ops.ResourceVariable(
            handle=handle,
            dtype=dtype,
            shape=shape,
            trainable=dtype.is_floating if trainable is None else trainable,
        )
    # Optimizers key their optimizer slots by `_unique_id`, and the constructor above gives every
    # variable the same one.
    wrapped._unique_id = f"{device} {source.handle}"
    return wrapped


def _describe(handle: Any, *parts: tuple[Any, Any]) -> None:
    """Attaches (shape, dtype) pairs to `handle`, so that `tf.function` can infer its reads."""
    first, *rest = (
        handle_data_util.create_handle_data(tf.TensorShape(shape), dtype) for shape, dtype in parts
    )
    for part in rest:
        first.MergeFrom(part)
    handle_data_util.set_handle_data(handle, first)


def _dtype(dtype: _tensors.DType) -> Any:
    return tf.as_dtype(_tensors.dtype_name(dtype))


def _check(source: object, kind: type, device: str) -> None:
    if not isinstance(source, kind):
        raise TypeError(f"expected a tensoryard.{kind.__name__}, got {type(source).__name__}")
    with tf.init_scope():
        if not tf.executing_eagerly():
            return
    # If the task is unknown, TensorFlow would silently create a local resource instead.
    wanted = tf.DeviceSpec.from_string(device)
    devices = [tf.DeviceSpec.from_string(each.name) for each in tf.config.list_logical_devices()]
    if (wanted.job, wanted.task or 0) not in {(each.job, each.task) for each in devices}:
        raise _errors.FailedPreconditionError(
            f"TensorFlow has no task {device}; call tf.config.experimental_connect_to_cluster "
            "first, and pass the daemon's place in the cluster as `device`"
        )
