from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClusterInfo(_message.Message):
    __slots__ = ["activity", "address", "etcd_problem", "name", "problem", "revision", "shards", "slot_shards", "slots_to_move"]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ETCD_PROBLEM_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_TO_MOVE_FIELD_NUMBER: _ClassVar[int]
    SLOT_SHARDS_FIELD_NUMBER: _ClassVar[int]
    activity: str
    address: str
    etcd_problem: str
    name: str
    problem: str
    revision: int
    shards: _containers.RepeatedCompositeFieldContainer[ShardInfo]
    slot_shards: _containers.RepeatedScalarFieldContainer[int]
    slots_to_move: int
    def __init__(self, name: _Optional[str] = ..., revision: _Optional[int] = ..., shards: _Optional[_Iterable[_Union[ShardInfo, _Mapping]]] = ..., slot_shards: _Optional[_Iterable[int]] = ..., slots_to_move: _Optional[int] = ..., activity: _Optional[str] = ..., problem: _Optional[str] = ..., address: _Optional[str] = ..., etcd_problem: _Optional[str] = ...) -> None: ...

class DaemonInfo(_message.Message):
    __slots__ = ["address", "holds", "problem", "role"]
    class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = []
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    CATCHING_UP: DaemonInfo.Role
    DOWN: DaemonInfo.Role
    HOLDS_FIELD_NUMBER: _ClassVar[int]
    IN_SYNC: DaemonInfo.Role
    PRIMARY: DaemonInfo.Role
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    ROLE_UNSPECIFIED: DaemonInfo.Role
    address: str
    holds: str
    problem: str
    role: DaemonInfo.Role
    def __init__(self, address: _Optional[str] = ..., role: _Optional[_Union[DaemonInfo.Role, str]] = ..., holds: _Optional[str] = ..., problem: _Optional[str] = ...) -> None: ...

class DescribeClusterRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DescribeClusterResponse(_message.Message):
    __slots__ = ["info"]
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ClusterInfo
    def __init__(self, info: _Optional[_Union[ClusterInfo, _Mapping]] = ...) -> None: ...

class PromoteRequest(_message.Message):
    __slots__ = ["accept_loss", "address"]
    ACCEPT_LOSS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    accept_loss: str
    address: str
    def __init__(self, address: _Optional[str] = ..., accept_loss: _Optional[str] = ...) -> None: ...

class PromoteResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class RebalanceRequest(_message.Message):
    __slots__ = ["drain", "include"]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_FIELD_NUMBER: _ClassVar[int]
    drain: _containers.RepeatedScalarFieldContainer[str]
    include: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, drain: _Optional[_Iterable[str]] = ..., include: _Optional[_Iterable[str]] = ...) -> None: ...

class RebalanceResponse(_message.Message):
    __slots__ = ["info"]
    INFO_FIELD_NUMBER: _ClassVar[int]
    info: ClusterInfo
    def __init__(self, info: _Optional[_Union[ClusterInfo, _Mapping]] = ...) -> None: ...

class ShardInfo(_message.Message):
    __slots__ = ["daemons", "drained", "name", "planned_slot_count", "problem", "slot_count", "term"]
    DAEMONS_FIELD_NUMBER: _ClassVar[int]
    DRAINED_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLANNED_SLOT_COUNT_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    SLOT_COUNT_FIELD_NUMBER: _ClassVar[int]
    TERM_FIELD_NUMBER: _ClassVar[int]
    daemons: _containers.RepeatedCompositeFieldContainer[DaemonInfo]
    drained: bool
    name: str
    planned_slot_count: int
    problem: str
    slot_count: int
    term: int
    def __init__(self, name: _Optional[str] = ..., term: _Optional[int] = ..., daemons: _Optional[_Iterable[_Union[DaemonInfo, _Mapping]]] = ..., slot_count: _Optional[int] = ..., planned_slot_count: _Optional[int] = ..., drained: bool = ..., problem: _Optional[str] = ...) -> None: ...
