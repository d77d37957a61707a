"""The graph of a pipeline, and its serialization in TensorFlow's GraphDef format."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensoryard._base import _errors, _structure, _tensors
from tensoryard._base._tensors import Array
from tensoryard.v1 import graph_pb2

VARIANT = 21  # TensorFlow's DT_VARIANT, the dtype of a dataset.


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One op. Each input is another node's output or an array. "_Arg" is a function's argument."""

    op: str
    inputs: Sequence[Output | Array] = ()
    attrs: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def output(self, name: str = "output", index: int = 0) -> Output:
        return Output(self, name, index)


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    node: Node
    name: str
    index: int


@dataclasses.dataclass(frozen=True, eq=False)
class Function:
    """A traced function. Each argument and result is paired with its dtype's number."""

    arguments: Sequence[tuple[Node, int]]
    results: Sequence[tuple[Output, int]]


@dataclasses.dataclass(frozen=True)
class Shapes:
    """The value of an attribute that lists shapes."""

    items: Sequence[_structure.PartialShape]


@dataclasses.dataclass(frozen=True)
class Texts:
    """The value of an attribute that lists strings."""

    items: Sequence[str]


def tensor_proto(array: Array) -> graph_pb2.Tensor:
    proto = graph_pb2.Tensor(
        dtype=_tensors.NUMBER_OF_DTYPE[array.dtype], shape=_structure.shape_to_proto(array.shape)
    )
    if array.dtype == _tensors.STRING:
        proto.strings.extend(array.flat)
    else:
        proto.content = array.tobytes()
    return proto


class GraphWriter:
    """Serializes one pipeline's graph.

    Arrays are stored in the graph until they total `inline_bytes`, or without limit if that is
    None. Further arrays go to `constants`, for the caller to upload, and the graph refers to them
    by index. Tiny arrays and those inside functions are always stored in the graph.
    """

    def __init__(self, inline_bytes: int | None) -> None:
        self.graph = graph_pb2.Graph()
        self.constants: list[Array] = []
        self._room = inline_bytes or 0
        self._inlines_all = inline_bytes is None
        self._functions: dict[Function, str] = {}

    def write(self, result: Output) -> bytes:
        try:
            source = self._refer(result, self.graph.nodes, {}, is_function=False)
        except RecursionError:
            raise _errors.ResourceExhaustedError(
                "the pipeline has too many stages in a row"
            ) from None
        attrs = {"T": graph_pb2.Attr(dtype=VARIANT), "index": graph_pb2.Attr(int_value=0)}
        self.graph.nodes.add(name="dataset", op="_Retval", inputs=[source], attrs=attrs)
        return self.graph.SerializeToString()

    @classmethod
    def serialize(cls, function: Function) -> bytes:
        """Returns equal bytes for functions that do the same."""
        writer = cls(inline_bytes=None)
        writer._function(function)
        return writer.graph.SerializeToString(deterministic=True)

    def _refer(
        self, source: Output | Array, nodes: Any, names: dict[Node, str], is_function: bool
    ) -> str:
        if isinstance(source, np.ndarray):
            source = Node(
                "Const", attrs={"dtype": source.dtype, **self._constant(source, is_function)}
            ).output()
        node = source.node
        if node not in names:
            if node.op == "_Arg":
                raise _errors.InvalidArgumentError(
                    "a function uses a value of another function; pass that on in the element"
                )
            inputs = [self._refer(item, nodes, names, is_function) for item in node.inputs]
            attrs = {name: self._attr(value) for name, value in node.attrs.items()}
            names[node] = f"{node.op}_{len(nodes)}"
            nodes.add(name=names[node], op=node.op, inputs=inputs, attrs=attrs)
        if node.op == "_Arg":
            return names[node]
        return f"{names[node]}:{source.name}:{source.index}" if is_function else names[node]

    def _constant(self, array: Array, is_function: bool) -> dict[str, Any]:
        size = array.nbytes + (sum(map(len, array.flat)) if array.dtype == _tensors.STRING else 0)
        # String arrays go to `constants` even if there is room: each string would be a protobuf
        # field, and the daemon limits the number of fields in a graph.
        if (
            self._inlines_all
            or is_function
            or size <= 256
            or (size <= self._room and array.dtype != _tensors.STRING)
        ):
            self._room -= size
            return {"value": array}
        self.constants.append(array)
        return {"_constant": len(self.constants) - 1}

    def _attr(self, value: Any) -> graph_pb2.Attr:
        attr = graph_pb2.Attr()
        if isinstance(value, bool):
            attr.bool_value = value
        elif isinstance(value, int):
            attr.int_value = value
        elif isinstance(value, np.dtype):
            attr.dtype = _tensors.NUMBER_OF_DTYPE[value]
        elif isinstance(value, np.ndarray):
            attr.tensor.CopyFrom(tensor_proto(value))
        elif isinstance(value, Function):
            attr.function.name = self._function(value)
        elif isinstance(value, Texts):
            attr.list.strings.extend(text.encode() for text in value.items)
        elif isinstance(value, Shapes):
            attr.list.SetInParent()
            attr.list.shapes.extend(map(_structure.shape_to_proto, value.items))
        else:
            attr.list.SetInParent()
            attr.list.dtypes.extend(_tensors.NUMBER_OF_DTYPE[dtype] for dtype in value)
        return attr

    def _function(self, function: Function) -> str:
        if function in self._functions:
            return self._functions[function]
        proto = self.graph.library.functions.add()
        proto.signature.name = self._functions[function] = f"function_{len(self._functions)}"
        names: dict[Node, str] = {}
        for node, dtype in function.arguments:
            names[node] = proto.signature.inputs.add(
                name=f"argument_{len(names)}", dtype=dtype
            ).name
        for index, (source, dtype) in enumerate(function.results):
            name = proto.signature.outputs.add(name=f"result_{index}", dtype=dtype).name
            proto.results[name] = self._refer(source, proto.nodes, names, is_function=True)
        return proto.signature.name
