"""The Python client of tensoryard. Begin with `connect`, or with `start`."""

from tensoryard import aio, data
from tensoryard._api._batch import Batch, Pending
from tensoryard._api._client import Client, connect
from tensoryard._api._container import Container
from tensoryard._api._raw_ops import RawOps
from tensoryard._api._start import OwningClient, start
from tensoryard._api._transaction import Transaction
from tensoryard._base._errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    UnknownOutcomeError,
)
from tensoryard._base._infos import (
    BackupInfo,
    ClusterInfo,
    ContainerInfo,
    ResourceInfo,
    ServerInfo,
    ShardInfo,
    SnapshotInfo,
)
from tensoryard._base._values import Handle
from tensoryard._datasets._dataset import Dataset, JobInfo
from tensoryard._datasets._element import LeasedElement
from tensoryard._resources._changes import Change, ChangeFeed
from tensoryard._resources._model import Model
from tensoryard._resources._quantile_stream import QuantileStats, QuantileStream
from tensoryard._resources._replay_buffer import ReplayBatch, ReplayBuffer
from tensoryard._resources._resource import Resource
from tensoryard._resources._staged import StagedBatch, StagedTuple
from tensoryard._resources._staging_map import StagingMap, StagingStats
from tensoryard._resources._table import Table
from tensoryard._resources._training import (
    SGD,
    Adagrad,
    Adam,
    Constant,
    Ftrl,
    Initializer,
    Normal,
    Optimizer,
    RowwiseAdagrad,
    Uniform,
)
from tensoryard._resources._variable import Variable
from tensoryard._resources._weights import Weights

__all__ = [
    "SGD",
    "AbortedError",
    "Adagrad",
    "Adam",
    "AlreadyExistsError",
    "BackupInfo",
    "Batch",
    "CancelledError",
    "Change",
    "ChangeFeed",
    "Client",
    "ClusterInfo",
    "Constant",
    "Container",
    "ContainerInfo",
    "DataLossError",
    "Dataset",
    "DeadlineExceededError",
    "Error",
    "FailedPreconditionError",
    "Ftrl",
    "Handle",
    "Initializer",
    "InternalError",
    "InvalidArgumentError",
    "JobInfo",
    "LeasedElement",
    "Model",
    "Normal",
    "NotFoundError",
    "Optimizer",
    "OutOfRangeError",
    "OwningClient",
    "Pending",
    "PermissionDeniedError",
    "QuantileStats",
    "QuantileStream",
    "RawOps",
    "ReplayBatch",
    "ReplayBuffer",
    "Resource",
    "ResourceExhaustedError",
    "ResourceInfo",
    "RowwiseAdagrad",
    "ServerInfo",
    "ShardInfo",
    "SnapshotInfo",
    "StagedBatch",
    "StagedTuple",
    "StagingMap",
    "StagingStats",
    "Table",
    "Transaction",
    "UnauthenticatedError",
    "UnavailableError",
    "Uniform",
    "UnimplementedError",
    "UnknownOutcomeError",
    "Variable",
    "Weights",
    "aio",
    "connect",
    "data",
    "start",
]
