from tensoryard.v1 import ops_pb2 as _ops_pb2
from tensoryard.v1 import resources_pb2 as _resources_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class GetServerInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ["max_message_bytes", "memory_limit_bytes", "memory_used_bytes", "version"]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    max_message_bytes: int
    memory_limit_bytes: int
    memory_used_bytes: int
    version: str
    def __init__(self, version: _Optional[str] = ..., max_message_bytes: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., memory_used_bytes: _Optional[int] = ...) -> None: ...

class OpenScopeRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class OpenScopeResponse(_message.Message):
    __slots__ = ["scope"]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    scope: int
    def __init__(self, scope: _Optional[int] = ...) -> None: ...
