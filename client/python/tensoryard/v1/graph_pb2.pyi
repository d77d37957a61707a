from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Attr(_message.Message):
    __slots__ = ["bool_value", "dtype", "float_value", "function", "int_value", "list", "shape", "string_value", "tensor"]
    class FunctionName(_message.Message):
        __slots__ = ["name"]
        NAME_FIELD_NUMBER: _ClassVar[int]
        name: str
        def __init__(self, name: _Optional[str] = ...) -> None: ...
    class List(_message.Message):
        __slots__ = ["dtypes", "functions", "ints", "shapes", "strings"]
        DTYPES_FIELD_NUMBER: _ClassVar[int]
        FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
        INTS_FIELD_NUMBER: _ClassVar[int]
        SHAPES_FIELD_NUMBER: _ClassVar[int]
        STRINGS_FIELD_NUMBER: _ClassVar[int]
        dtypes: _containers.RepeatedScalarFieldContainer[int]
        functions: _containers.RepeatedCompositeFieldContainer[Attr.FunctionName]
        ints: _containers.RepeatedScalarFieldContainer[int]
        shapes: _containers.RepeatedCompositeFieldContainer[Shape]
        strings: _containers.RepeatedScalarFieldContainer[bytes]
        def __init__(self, strings: _Optional[_Iterable[bytes]] = ..., ints: _Optional[_Iterable[int]] = ..., dtypes: _Optional[_Iterable[int]] = ..., shapes: _Optional[_Iterable[_Union[Shape, _Mapping]]] = ..., functions: _Optional[_Iterable[_Union[Attr.FunctionName, _Mapping]]] = ...) -> None: ...
    BOOL_VALUE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FLOAT_VALUE_FIELD_NUMBER: _ClassVar[int]
    FUNCTION_FIELD_NUMBER: _ClassVar[int]
    INT_VALUE_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRING_VALUE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    bool_value: bool
    dtype: int
    float_value: float
    function: Attr.FunctionName
    int_value: int
    list: Attr.List
    shape: Shape
    string_value: bytes
    tensor: Tensor
    def __init__(self, list: _Optional[_Union[Attr.List, _Mapping]] = ..., string_value: _Optional[bytes] = ..., int_value: _Optional[int] = ..., float_value: _Optional[float] = ..., bool_value: bool = ..., dtype: _Optional[int] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., tensor: _Optional[_Union[Tensor, _Mapping]] = ..., function: _Optional[_Union[Attr.FunctionName, _Mapping]] = ...) -> None: ...

class Function(_message.Message):
    __slots__ = ["nodes", "results", "signature"]
    class ResultsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NODES_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    results: _containers.ScalarMap[str, str]
    signature: Signature
    def __init__(self, signature: _Optional[_Union[Signature, _Mapping]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., results: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ["library", "nodes"]
    LIBRARY_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    library: Library
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., library: _Optional[_Union[Library, _Mapping]] = ...) -> None: ...

class Library(_message.Message):
    __slots__ = ["functions"]
    FUNCTIONS_FIELD_NUMBER: _ClassVar[int]
    functions: _containers.RepeatedCompositeFieldContainer[Function]
    def __init__(self, functions: _Optional[_Iterable[_Union[Function, _Mapping]]] = ...) -> None: ...

class Metadata(_message.Message):
    __slots__ = ["cardinality", "compression", "element_spec"]
    CARDINALITY_FIELD_NUMBER: _ClassVar[int]
    COMPRESSION_FIELD_NUMBER: _ClassVar[int]
    ELEMENT_SPEC_FIELD_NUMBER: _ClassVar[int]
    cardinality: int
    compression: int
    element_spec: bytes
    def __init__(self, element_spec: _Optional[bytes] = ..., compression: _Optional[int] = ..., cardinality: _Optional[int] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ["attrs", "device", "inputs", "name", "op"]
    class AttrsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Attr
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Attr, _Mapping]] = ...) -> None: ...
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    attrs: _containers.MessageMap[str, Attr]
    device: str
    inputs: _containers.RepeatedScalarFieldContainer[str]
    name: str
    op: str
    def __init__(self, name: _Optional[str] = ..., op: _Optional[str] = ..., inputs: _Optional[_Iterable[str]] = ..., device: _Optional[str] = ..., attrs: _Optional[_Mapping[str, Attr]] = ...) -> None: ...

class Shape(_message.Message):
    __slots__ = ["axes", "unknown_rank"]
    class Axis(_message.Message):
        __slots__ = ["size"]
        SIZE_FIELD_NUMBER: _ClassVar[int]
        size: int
        def __init__(self, size: _Optional[int] = ...) -> None: ...
    AXES_FIELD_NUMBER: _ClassVar[int]
    UNKNOWN_RANK_FIELD_NUMBER: _ClassVar[int]
    axes: _containers.RepeatedCompositeFieldContainer[Shape.Axis]
    unknown_rank: bool
    def __init__(self, axes: _Optional[_Iterable[_Union[Shape.Axis, _Mapping]]] = ..., unknown_rank: bool = ...) -> None: ...

class Signature(_message.Message):
    __slots__ = ["inputs", "is_stateful", "name", "outputs"]
    class Argument(_message.Message):
        __slots__ = ["dtype", "name"]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        dtype: int
        name: str
        def __init__(self, name: _Optional[str] = ..., dtype: _Optional[int] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    IS_STATEFUL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[Signature.Argument]
    is_stateful: bool
    name: str
    outputs: _containers.RepeatedCompositeFieldContainer[Signature.Argument]
    def __init__(self, name: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Signature.Argument, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[Signature.Argument, _Mapping]]] = ..., is_stateful: bool = ...) -> None: ...

class Structure(_message.Message):
    __slots__ = ["dict", "list", "named_tuple", "tensor", "tuple"]
    class Dict(_message.Message):
        __slots__ = ["items"]
        class ItemsEntry(_message.Message):
            __slots__ = ["key", "value"]
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Structure
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Structure, _Mapping]] = ...) -> None: ...
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.MessageMap[str, Structure]
        def __init__(self, items: _Optional[_Mapping[str, Structure]] = ...) -> None: ...
    class NamedTuple(_message.Message):
        __slots__ = ["items", "name"]
        class Item(_message.Message):
            __slots__ = ["key", "value"]
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Structure
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Structure, _Mapping]] = ...) -> None: ...
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Structure.NamedTuple.Item]
        name: str
        def __init__(self, name: _Optional[str] = ..., items: _Optional[_Iterable[_Union[Structure.NamedTuple.Item, _Mapping]]] = ...) -> None: ...
    class Sequence(_message.Message):
        __slots__ = ["items"]
        ITEMS_FIELD_NUMBER: _ClassVar[int]
        items: _containers.RepeatedCompositeFieldContainer[Structure]
        def __init__(self, items: _Optional[_Iterable[_Union[Structure, _Mapping]]] = ...) -> None: ...
    class TensorSpec(_message.Message):
        __slots__ = ["dtype", "shape"]
        DTYPE_FIELD_NUMBER: _ClassVar[int]
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        dtype: int
        shape: Shape
        def __init__(self, shape: _Optional[_Union[Shape, _Mapping]] = ..., dtype: _Optional[int] = ...) -> None: ...
    DICT_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    NAMED_TUPLE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    dict: Structure.Dict
    list: Structure.Sequence
    named_tuple: Structure.NamedTuple
    tensor: Structure.TensorSpec
    tuple: Structure.Sequence
    def __init__(self, tensor: _Optional[_Union[Structure.TensorSpec, _Mapping]] = ..., list: _Optional[_Union[Structure.Sequence, _Mapping]] = ..., tuple: _Optional[_Union[Structure.Sequence, _Mapping]] = ..., dict: _Optional[_Union[Structure.Dict, _Mapping]] = ..., named_tuple: _Optional[_Union[Structure.NamedTuple, _Mapping]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["bools", "complex128_parts", "complex64_parts", "content", "doubles", "dtype", "floats", "half_bits", "int32s", "int64s", "resources", "shape", "strings", "uint32s", "uint64s"]
    class Resource(_message.Message):
        __slots__ = ["container", "device", "name", "type_name"]
        CONTAINER_FIELD_NUMBER: _ClassVar[int]
        DEVICE_FIELD_NUMBER: _ClassVar[int]
        NAME_FIELD_NUMBER: _ClassVar[int]
        TYPE_NAME_FIELD_NUMBER: _ClassVar[int]
        container: str
        device: str
        name: str
        type_name: str
        def __init__(self, device: _Optional[str] = ..., container: _Optional[str] = ..., name: _Optional[str] = ..., type_name: _Optional[str] = ...) -> None: ...
    BOOLS_FIELD_NUMBER: _ClassVar[int]
    COMPLEX128_PARTS_FIELD_NUMBER: _ClassVar[int]
    COMPLEX64_PARTS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    DOUBLES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    FLOATS_FIELD_NUMBER: _ClassVar[int]
    HALF_BITS_FIELD_NUMBER: _ClassVar[int]
    INT32S_FIELD_NUMBER: _ClassVar[int]
    INT64S_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    STRINGS_FIELD_NUMBER: _ClassVar[int]
    UINT32S_FIELD_NUMBER: _ClassVar[int]
    UINT64S_FIELD_NUMBER: _ClassVar[int]
    bools: _containers.RepeatedScalarFieldContainer[bool]
    complex128_parts: _containers.RepeatedScalarFieldContainer[float]
    complex64_parts: _containers.RepeatedScalarFieldContainer[float]
    content: bytes
    doubles: _containers.RepeatedScalarFieldContainer[float]
    dtype: int
    floats: _containers.RepeatedScalarFieldContainer[float]
    half_bits: _containers.RepeatedScalarFieldContainer[int]
    int32s: _containers.RepeatedScalarFieldContainer[int]
    int64s: _containers.RepeatedScalarFieldContainer[int]
    resources: _containers.RepeatedCompositeFieldContainer[Tensor.Resource]
    shape: Shape
    strings: _containers.RepeatedScalarFieldContainer[bytes]
    uint32s: _containers.RepeatedScalarFieldContainer[int]
    uint64s: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dtype: _Optional[int] = ..., shape: _Optional[_Union[Shape, _Mapping]] = ..., content: _Optional[bytes] = ..., floats: _Optional[_Iterable[float]] = ..., doubles: _Optional[_Iterable[float]] = ..., int32s: _Optional[_Iterable[int]] = ..., strings: _Optional[_Iterable[bytes]] = ..., complex64_parts: _Optional[_Iterable[float]] = ..., int64s: _Optional[_Iterable[int]] = ..., bools: _Optional[_Iterable[bool]] = ..., complex128_parts: _Optional[_Iterable[float]] = ..., half_bits: _Optional[_Iterable[int]] = ..., resources: _Optional[_Iterable[_Union[Tensor.Resource, _Mapping]]] = ..., uint32s: _Optional[_Iterable[int]] = ..., uint64s: _Optional[_Iterable[int]] = ...) -> None: ...
