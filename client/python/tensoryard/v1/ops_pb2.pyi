from tensoryard.v1 import values_pb2 as _values_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

ATTACHED: TensorEncoding
DESCRIPTOR: _descriptor.FileDescriptor
PACKED: TensorEncoding
TYPED: TensorEncoding

class ArgDef(_message.Message):
    __slots__ = ["dtype", "dtype_group", "kind", "name", "optional", "split", "type"]
    class Split(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_GROUP_FIELD_NUMBER: _ClassVar[int]
    ENTRIES: ArgDef.Split
    FINITE_ROWS: ArgDef.Split
    KEYS: ArgDef.Split
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    ROWS: ArgDef.Split
    ROWS_OR_ONE: ArgDef.Split
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    WHOLE: ArgDef.Split
    dtype: _values_pb2.DataType
    dtype_group: str
    kind: str
    name: str
    optional: bool
    split: ArgDef.Split
    type: str
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., kind: _Optional[str] = ..., optional: bool = ..., dtype_group: _Optional[str] = ..., dtype: _Optional[_Union[_values_pb2.DataType, str]] = ..., split: _Optional[_Union[ArgDef.Split, str]] = ...) -> None: ...

class AttrDef(_message.Message):
    __slots__ = ["default_value", "name", "optional", "type"]
    DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    default_value: _values_pb2.AttrValue
    name: str
    optional: bool
    type: str
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., default_value: _Optional[_Union[_values_pb2.AttrValue, _Mapping]] = ..., optional: bool = ...) -> None: ...

class ExecuteRequest(_message.Message):
    __slots__ = ["attachments", "cancel", "direct", "id", "ops", "reply_encoding", "scope", "slots", "tag", "timeout_micros", "transaction", "waited_micros"]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    OPS_FIELD_NUMBER: _ClassVar[int]
    REPLY_ENCODING_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MICROS_FIELD_NUMBER: _ClassVar[int]
    TRANSACTION_FIELD_NUMBER: _ClassVar[int]
    WAITED_MICROS_FIELD_NUMBER: _ClassVar[int]
    attachments: _containers.RepeatedScalarFieldContainer[bytes]
    cancel: bool
    direct: bool
    id: RequestId
    ops: _containers.RepeatedCompositeFieldContainer[Op]
    reply_encoding: TensorEncoding
    scope: int
    slots: bytes
    tag: int
    timeout_micros: int
    transaction: _containers.RepeatedCompositeFieldContainer[Op]
    waited_micros: int
    def __init__(self, ops: _Optional[_Iterable[_Union[Op, _Mapping]]] = ..., reply_encoding: _Optional[_Union[TensorEncoding, str]] = ..., id: _Optional[_Union[RequestId, _Mapping]] = ..., scope: _Optional[int] = ..., tag: _Optional[int] = ..., timeout_micros: _Optional[int] = ..., cancel: bool = ..., waited_micros: _Optional[int] = ..., direct: bool = ..., slots: _Optional[bytes] = ..., transaction: _Optional[_Iterable[_Union[Op, _Mapping]]] = ..., attachments: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ExecuteResponse(_message.Message):
    __slots__ = ["attachments", "failure", "is_repeated", "padding", "results", "tag"]
    ATTACHMENTS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    IS_REPEATED_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    attachments: _containers.RepeatedScalarFieldContainer[bytes]
    failure: Failure
    is_repeated: bool
    padding: bytes
    results: _containers.RepeatedCompositeFieldContainer[OpResult]
    tag: int
    def __init__(self, results: _Optional[_Iterable[_Union[OpResult, _Mapping]]] = ..., tag: _Optional[int] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., is_repeated: bool = ..., padding: _Optional[bytes] = ..., attachments: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ["code", "message", "op_index"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    OP_INDEX_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    op_index: int
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., op_index: _Optional[int] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ["output", "resource", "tensor", "tensor_list"]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    TENSOR_LIST_FIELD_NUMBER: _ClassVar[int]
    output: OutputRef
    resource: _values_pb2.ResourceRef
    tensor: _values_pb2.Tensor
    tensor_list: _values_pb2.TensorList
    def __init__(self, tensor: _Optional[_Union[_values_pb2.Tensor, _Mapping]] = ..., resource: _Optional[_Union[_values_pb2.ResourceRef, _Mapping]] = ..., output: _Optional[_Union[OutputRef, _Mapping]] = ..., tensor_list: _Optional[_Union[_values_pb2.TensorList, _Mapping]] = ...) -> None: ...

class ListOpsRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ListOpsResponse(_message.Message):
    __slots__ = ["ops"]
    OPS_FIELD_NUMBER: _ClassVar[int]
    ops: _containers.RepeatedCompositeFieldContainer[OpDef]
    def __init__(self, ops: _Optional[_Iterable[_Union[OpDef, _Mapping]]] = ...) -> None: ...

class Op(_message.Message):
    __slots__ = ["attrs", "discard_outputs", "inputs", "node_name", "op"]
    class AttrsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: _values_pb2.AttrValue
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[_values_pb2.AttrValue, _Mapping]] = ...) -> None: ...
    class InputsEntry(_message.Message):
        __slots__ = ["key", "value"]
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Input
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Input, _Mapping]] = ...) -> None: ...
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    DISCARD_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODE_NAME_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    attrs: _containers.MessageMap[str, _values_pb2.AttrValue]
    discard_outputs: bool
    inputs: _containers.MessageMap[str, Input]
    node_name: str
    op: str
    def __init__(self, op: _Optional[str] = ..., attrs: _Optional[_Mapping[str, _values_pb2.AttrValue]] = ..., inputs: _Optional[_Mapping[str, Input]] = ..., node_name: _Optional[str] = ..., discard_outputs: bool = ...) -> None: ...

class OpDef(_message.Message):
    __slots__ = ["aliases", "attrs", "doc", "inputs", "name", "outputs", "pooled_by", "stateless", "uses_scope", "waits", "writes"]
    ALIASES_FIELD_NUMBER: _ClassVar[int]
    ATTRS_FIELD_NUMBER: _ClassVar[int]
    DOC_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    POOLED_BY_FIELD_NUMBER: _ClassVar[int]
    STATELESS_FIELD_NUMBER: _ClassVar[int]
    USES_SCOPE_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    aliases: _containers.RepeatedScalarFieldContainer[str]
    attrs: _containers.RepeatedCompositeFieldContainer[AttrDef]
    doc: str
    inputs: _containers.RepeatedCompositeFieldContainer[ArgDef]
    name: str
    outputs: _containers.RepeatedCompositeFieldContainer[ArgDef]
    pooled_by: str
    stateless: bool
    uses_scope: bool
    waits: bool
    writes: bool
    def __init__(self, name: _Optional[str] = ..., aliases: _Optional[_Iterable[str]] = ..., doc: _Optional[str] = ..., attrs: _Optional[_Iterable[_Union[AttrDef, _Mapping]]] = ..., inputs: _Optional[_Iterable[_Union[ArgDef, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ArgDef, _Mapping]]] = ..., writes: bool = ..., uses_scope: bool = ..., waits: bool = ..., stateless: bool = ..., pooled_by: _Optional[str] = ...) -> None: ...

class OpResult(_message.Message):
    __slots__ = ["outputs"]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[_values_pb2.Value]
    def __init__(self, outputs: _Optional[_Iterable[_Union[_values_pb2.Value, _Mapping]]] = ...) -> None: ...

class OutputRef(_message.Message):
    __slots__ = ["index", "op"]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    OP_FIELD_NUMBER: _ClassVar[int]
    index: int
    op: int
    def __init__(self, op: _Optional[int] = ..., index: _Optional[int] = ...) -> None: ...

class RequestId(_message.Message):
    __slots__ = ["acknowledged", "client", "retry_age_micros", "sequence"]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    RETRY_AGE_MICROS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    acknowledged: int
    client: bytes
    retry_age_micros: int
    sequence: int
    def __init__(self, client: _Optional[bytes] = ..., sequence: _Optional[int] = ..., acknowledged: _Optional[int] = ..., retry_age_micros: _Optional[int] = ...) -> None: ...

class TensorEncoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
