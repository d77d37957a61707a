"""Finds or creates a named resource, and checks that its settings match the caller's."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tensoryard._base import _errors, _tensors, _values
from tensoryard._base._infos import ResourceInfo
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._resources import _resource, _variable
from tensoryard._resources._model import Model
from tensoryard._resources._quantile_stream import QuantileStream
from tensoryard._resources._replay_buffer import ReplayBuffer
from tensoryard._resources._staging_map import StagingMap
from tensoryard._resources._table import Table
from tensoryard._resources._variable import Variable
from tensoryard._transport._connection import Connection
from tensoryard.v1 import values_pb2

# Op attributes by name, as (type, value). A value of None means that the caller gave none.
Given = dict[str, tuple[str, Any]]

_MAP_KINDS = ("ordered_map", "unordered_map")
# The defaults of the settings that a table's spec omits when they are unset.
_UNSET_TABLE_SETTINGS = {
    "initializer": None,
    "optimizer": None,
    "max_rows": 0,
    "max_bytes": 0,
    "eviction": "lru",
    "time_to_live": 0,
    "expiry": "use",
    "admit_after": 1,
    "memory_bytes": 0,
    "quantization": None,
    "sharded": False,
}


class Opener:
    """Opens one named resource. The `Container` methods of the same names explain the arguments."""

    def __init__(self, connection: Connection, handle: Handle, timeout: float | None) -> None:
        self._connection = connection
        self._handle = handle
        self._timeout = timeout

    def table(self, key_dtype: Any, value_dtype: Any, value_shape: Any, given: Given) -> Table:
        handle = self._handle
        wanted: dict[str, Any] = {}
        for attr, dtype in (("key_dtype", key_dtype), ("value_dtype", value_dtype)):
            if dtype is not None:
                wanted[attr] = _tensors.dtype_name(_tensors.as_dtype(dtype, attr))
        can_create = len(wanted) == 2
        if value_shape is not None:
            wanted["value_shape"] = _values.as_shape(value_shape, "value_shape")
        attrs, settings = _encode_given(given)
        if can_create:
            attrs += _framing.attrs(
                key_dtype=("dtype", key_dtype),
                value_dtype=("dtype", value_dtype),
                value_shape=("shape", wanted.get("value_shape", ())),
            )
        if (wanted or settings) and not can_create and not self._find():
            raise _errors.NotFoundError(
                f"{handle} does not exist; to create it, give both key_dtype and value_dtype"
            )
        info = self._find_or_create(self._find, "OpenTable" if can_create else None, handle, attrs)
        # Skip settings that the spec lacks. They belong to another kind of initializer or
        # optimizer, and that mismatch is reported by itself.
        spec = _UNSET_TABLE_SETTINGS | info.spec
        for attr, value in settings.items():
            # The line that created a table still opens it after `alter`.
            if attr in spec and info.state.get(f"original_{attr}") != value:
                wanted[attr] = value
        _check_spec(dataclasses.replace(info, spec=spec), wanted)
        return Table(self._connection, info)

    def variable(self, initial_value: Any, dtype: Any, shape: Any) -> Variable:
        handle = self._handle
        wanted: dict[str, Any] = {}
        inputs = {}
        if shape is not None:
            wanted["shape"] = _values.as_shape(shape, "shape")
        if initial_value is not None:
            what = f"{handle}: initial_value"
            inputs["initial_value"] = value = (
                _tensors.infer(initial_value, what)
                if dtype is None
                else _tensors.convert(initial_value, _tensors.as_dtype(dtype), what)
            )
            dtype = value.dtype
            if wanted.setdefault("shape", value.shape) != value.shape:
                raise _errors.InvalidArgumentError(
                    f"{what} must have shape {list(wanted['shape'])}, got {list(value.shape)}"
                )
        if dtype is not None:
            wanted["dtype"] = _tensors.dtype_name(_tensors.as_dtype(dtype))
        info = self._find() if len(wanted) == 2 else self._describe(handle)
        if info is not None:
            _check_spec(info, wanted)
            return Variable(self._connection, info.handle, _tensors.as_dtype(info.spec["dtype"]))
        if inputs and not _variable.fits_one_message(self._connection, value):
            _variable.upload(
                self._connection, handle, inputs.pop("initial_value"), True, self._timeout
            )
        spec = _framing.attrs(dtype=("dtype", dtype), shape=("shape", wanted["shape"]))
        create = Op("OpenVariable", inputs, _name_attrs(handle) + spec)
        (handle,) = self._connection.run(create, timeout=self._timeout)
        return Variable(self._connection, handle, _tensors.as_dtype(dtype))

    def staging_map(self, components: Any, ordered: bool | None, given: Given) -> StagingMap:
        attrs, wanted = _encode_given(given | _given_components(components))
        handles = [
            self._handle._replace(kind=kind)
            for kind in _MAP_KINDS[:: -1 if ordered is False else 1]
        ]

        def find() -> ResourceInfo | None:
            found = [info for handle in handles if (info := self._find(handle))]
            if found and ordered is not None and found[0].handle.kind != handles[0].kind:
                raise _errors.InvalidArgumentError(
                    f"{found[0].handle}: it exists with ordered {not ordered}, not {ordered}"
                )
            if len(found) > 1 and ordered is None:  # TensorFlow's ops can make both.
                raise _errors.InvalidArgumentError(
                    f"{handles[0]} and {handles[1]} both exist; say which with `ordered`"
                )
            return found[0] if found else None

        attrs += _framing.attrs(ordered=("bool", True if ordered is None else ordered))
        create = None if components is None else "OpenStagingMap"
        info = self._find_or_create(find, create, handles[0], attrs)
        if abs(wanted.get("expire_after", -1) - info.spec["expire_after"]) < 1e-6:
            del wanted["expire_after"]  # The daemon keeps whole microseconds.
        _check_spec(info, wanted)
        return StagingMap(self._connection, info)

    def quantile_stream(
        self, features: int | Sequence[str] | None, epsilon: float | None
    ) -> QuantileStream:
        handle = self._handle
        given: Given = {"epsilon": ("float", epsilon), "features": ("int", features)}
        if features is not None and not isinstance(features, (int, np.integer)):
            names = _values.as_list(features, "features")
            given |= {"names": ("string_list", names), "features": ("int", len(names))}
        attrs, wanted = _encode_given(given)
        create = None if features is None else "OpenQuantileStream"
        info = self._find_or_create(self._find, create, handle, attrs)
        if epsilon is not None and float(np.float32(epsilon)) == info.spec["epsilon"]:
            del wanted["epsilon"]  # TensorFlow's op can give only a float32.
        _check_spec(info, wanted)
        return QuantileStream(self._connection, info)

    def model(self, keep: int | None) -> Model:
        attrs, _ = _encode_given({"keep": ("int", keep)})
        if keep == 0:  # To the op, that means any number.
            raise _errors.InvalidArgumentError(f"{self._handle}: keep must be at least 1")
        op = Op("OpenModel", {}, _name_attrs(self._handle) + attrs)
        return Model(self._connection, *self._connection.run(op, timeout=self._timeout))

    def replay_buffer(self, components: Any, given: Given) -> ReplayBuffer:
        attrs, wanted = _encode_given(given | _given_components(components))
        if components is not None and "capacity" not in wanted and not self._find():
            raise _errors.NotFoundError(
                f"{self._handle} does not exist; to create it, give a capacity"
            )
        create = None if components is None else "OpenReplayBuffer"
        info = self._find_or_create(self._find, create, self._handle, attrs)
        _check_spec(info, wanted)
        return ReplayBuffer(self._connection, info)

    def _find_or_create(
        self,
        find: Callable[[], ResourceInfo | None],
        create: str | None,
        handle: Handle,
        attrs: _framing.Attrs,
    ) -> ResourceInfo:
        if info := find():
            return info
        if create is not None:
            try:
                op = Op(create, {}, _name_attrs(handle) + attrs)
                (handle,) = self._connection.run(op, timeout=self._timeout)
            except _errors.InvalidArgumentError:
                # Another client may have just created the resource, with other values for settings
                # that this call did not give.
                if info := find():
                    return info
                raise
        return self._describe(handle)

    def _find(self, handle: Handle | None = None) -> ResourceInfo | None:
        try:
            return self._describe(handle or self._handle)
        except _errors.NotFoundError:
            return None

    def _describe(self, handle: Handle) -> ResourceInfo:
        return _resource.describe(self._connection, handle, self._timeout)


def _name_attrs(handle: Handle) -> _framing.Attrs:
    return _framing.attrs(
        container=("string", handle.container), shared_name=("string", handle.name)
    )


def _given_components(components: Any) -> Given:
    if isinstance(components, Mapping):
        return {
            "names": ("string_list", list(components)),
            "dtypes": ("dtype_list", list(components.values())),
        }
    return (
        {}
        if components is None
        else {"dtypes": ("dtype_list", _values.as_list(components, "components"))}
    )


def _encode_given(given: Given) -> tuple[_framing.Attrs, dict[str, Any]]:
    """Returns the settings that are not None, both as op attributes and as a spec shows them."""
    attrs = _framing.attrs(**{name: typed for name, typed in given.items() if typed[1] is not None})
    decoded = {name: _values.decode_attr(values_pb2.AttrValue.FromString(v)) for name, v in attrs}
    return attrs, decoded


def _check_spec(info: ResourceInfo, wanted: dict[str, Any]) -> None:
    def show(value: Any) -> Any:
        return list(value) if isinstance(value, tuple) else value

    differences = [
        f"{name} {show(info.spec[name])}, not {show(value)}"
        for name, value in wanted.items()
        if info.spec[name] != value
    ]
    if differences:
        raise _errors.InvalidArgumentError(
            f"{info.handle}: it exists with {'; '.join(differences)}"
        )
