"""Exposes the daemon's ops as Python functions, built from the declarations that it serves."""

from __future__ import annotations

import collections
import difflib
import functools
from collections.abc import Callable
from typing import Any

from tensoryard._base import _errors, _structure, _tensors, _values
from tensoryard._base._values import Handle
from tensoryard._datasets._graph import GraphWriter
from tensoryard._datasets._pipeline import Pipeline
from tensoryard._protocol._framing import Op, OutputRef
from tensoryard._resources._resource import Call, Resource
from tensoryard._transport._connection import Connection
from tensoryard.v1 import ops_pb2


class OpCatalog:
    """The daemon's op declarations, fetched on first use."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._by_name: dict[str, ops_pb2.OpDef] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OpCatalog, (self._connection,)

    def by_name(self) -> dict[str, ops_pb2.OpDef]:
        """Returns the declarations by name and by alias."""
        if not self._by_name:
            request = ops_pb2.ListOpsRequest()
            ops = self._connection.call(request, ops_pb2.ListOpsResponse, None).ops
            self._by_name = {name: op for op in ops for name in (op.name, *op.aliases)}
        return self._by_name


class _UnknownOpError(_errors.UnimplementedError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


# Gets the op's declaration, the name it was called by, and the caller's keyword arguments.
Runner = Callable[[ops_pb2.OpDef, str, dict[str, Any]], Any]


class RawOps:
    """One function for each op, called with keywords as in `tf.raw_ops`.

    Besides the op's attributes and inputs, a function takes `name`, the node's name. It returns
    None, the op's only output, or a named tuple of the outputs. Inputs are not converted to a
    resource's dtypes: as in TensorFlow, Python numbers become int32 or float32, unless the op fixes
    the input's dtype.
    """

    def __init__(self, catalog: OpCatalog, run: Runner) -> None:
        self._catalog = catalog
        self._run = run

    def __dir__(self) -> list[str]:
        return sorted(self._catalog.by_name())

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        ops = self._catalog.by_name()
        if name not in ops:
            hint = "".join(f"; did you mean {m}?" for m in difflib.get_close_matches(name, ops, 1))
            raise _UnknownOpError(f'there is no op "{name}"{hint}')
        definition = ops[name]

        def op(**arguments: Any) -> Any:
            return self._run(definition, name, arguments)

        parameters = [arg.name for arg in definition.inputs] + [a.name for a in definition.attrs]
        op.__name__ = op.__qualname__ = name
        op.__doc__ = f"{name}({', '.join(parameters)})\n\n{definition.doc}"
        return op


def bind(definition: ops_pb2.OpDef, name: str, arguments: dict[str, Any]) -> Call[Any]:
    """Sorts keyword arguments into an op's attributes and inputs."""
    rest = dict(arguments)
    node_name = _values.as_name(rest.pop("name", None) or "", "name")
    attrs = []
    for attr in definition.attrs:
        if attr.name not in rest:
            continue
        value = rest.pop(attr.name)
        # None selects the default. For a shape attribute with no default, it means unknown rank.
        if value is not None or (attr.type == "shape" and not attr.HasField("default_value")):
            attrs.append((attr.name, _values.encode_attr(attr.type, value, f"{name}: {attr.name}")))
    given = [(arg, v) for arg in definition.inputs if (v := rest.pop(arg.name, None)) is not None]
    if rest:
        known = [arg.name for arg in definition.inputs] + [attr.name for attr in definition.attrs]
        raise _errors.InvalidArgumentError(
            f'{name}: there is no argument "{next(iter(rest))}"; the op has {", ".join(known)}'
        )

    for _, value in given:
        if isinstance(value, Pipeline) and not arguments.keys() & {"element_spec", "metadata"}:
            spec = _structure.to_proto(value.element_spec).SerializeToString()
            attrs.append(("element_spec", _values.encode_attr("bytes", spec, name)))
    inputs: dict[str, Any] = {}
    group_dtypes: dict[str, _tensors.DType] = {}
    # Arrays first, so that they set the dtype of the plain numbers in their group.
    for arg, value in sorted(given, key=lambda item: _tensors.is_plain(item[1])):
        what = f"{name}: {arg.name}"
        if isinstance(value, (Handle, OutputRef)):
            inputs[arg.name] = value
        elif arg.type == "resource":
            if not isinstance(value, Resource):
                raise _errors.InvalidArgumentError(
                    f"{what} must be a resource or its handle, got {type(value).__name__}"
                )
            inputs[arg.name] = value.handle
        elif arg.type == "tensor_list":
            inputs[arg.name] = [_tensor(arg, item, what) for item in _values.as_list(value, what)]
        elif _tensors.is_plain(value) and arg.dtype_group in group_dtypes:
            inputs[arg.name] = _tensors.convert(value, group_dtypes[arg.dtype_group], what)
        else:
            inputs[arg.name] = array = _tensor(arg, value, what)
            if arg.dtype_group:
                group_dtypes.setdefault(arg.dtype_group, array.dtype)
    op = Op(name, inputs, tuple(attrs), node_name, waits=definition.waits)
    return Call(op, functools.partial(shape_outputs, definition))


def _tensor(arg: ops_pb2.ArgDef, value: Any, what: str) -> _tensors.Array:
    if isinstance(value, Pipeline):
        value = GraphWriter(inline_bytes=None).write(value._source)
    if arg.dtype and _tensors.is_plain(value):
        return _tensors.convert(value, _tensors.DTYPE_OF_NUMBER[arg.dtype], what)
    return _tensors.infer(value, what)


def needs_scope(definition: ops_pb2.OpDef, arguments: dict[str, Any]) -> bool:
    """Whether the op creates an unnamed, private resource, which a scope must own."""
    named = arguments.get("shared_name") or arguments.get("use_node_name_sharing")
    return definition.uses_scope and not named


@functools.cache
def _tuple_type(op: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(op, fields)


def shape_outputs(definition: ops_pb2.OpDef, outputs: list[Any]) -> Any:
    """Returns None, the only output, or a named tuple of the outputs, as `tf.raw_ops` does."""
    if len(outputs) <= 1:
        return outputs[0] if outputs else None
    return _tuple_type(definition.name, tuple(arg.name for arg in definition.outputs))(*outputs)
