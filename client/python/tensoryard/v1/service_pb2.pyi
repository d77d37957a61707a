from tensoryard.v1 import backups_pb2 as _backups_pb2
from tensoryard.v1 import cluster_pb2 as _cluster_pb2
from tensoryard.v1 import ops_pb2 as _ops_pb2
from tensoryard.v1 import resources_pb2 as _resources_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class CheckpointRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class CheckpointResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetServerInfoRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetServerInfoResponse(_message.Message):
    __slots__ = ["checkpoint_count", "cluster", "default_durability", "disk_problem", "disk_used_bytes", "max_message_bytes", "memory_limit_bytes", "memory_used_bytes", "recovering", "sync_count", "version"]
    CHECKPOINT_COUNT_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_DURABILITY_FIELD_NUMBER: _ClassVar[int]
    DISK_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    DISK_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RECOVERING_FIELD_NUMBER: _ClassVar[int]
    SYNC_COUNT_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    checkpoint_count: int
    cluster: str
    default_durability: _resources_pb2.Durability
    disk_problem: str
    disk_used_bytes: int
    max_message_bytes: int
    memory_limit_bytes: int
    memory_used_bytes: int
    recovering: bool
    sync_count: int
    version: str
    def __init__(self, version: _Optional[str] = ..., max_message_bytes: _Optional[int] = ..., memory_limit_bytes: _Optional[int] = ..., memory_used_bytes: _Optional[int] = ..., recovering: bool = ..., default_durability: _Optional[_Union[_resources_pb2.Durability, str]] = ..., disk_used_bytes: _Optional[int] = ..., disk_problem: _Optional[str] = ..., sync_count: _Optional[int] = ..., checkpoint_count: _Optional[int] = ..., cluster: _Optional[str] = ...) -> None: ...

class OpenScopeRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class OpenScopeResponse(_message.Message):
    __slots__ = ["scope"]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    scope: int
    def __init__(self, scope: _Optional[int] = ...) -> None: ...
