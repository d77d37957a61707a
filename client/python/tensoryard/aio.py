"""The asyncio client. Start with `await connect()`.

It has the blocking client's classes and methods, and raises the same errors. Await each method that
calls the daemon, and write `async with` and `async for` in place of `with` and `for`.
"""

from tensoryard._aio._client import Batch, Client, Container, Transaction, connect
from tensoryard._aio._leased import LeasedElement, StagedBatch, StagedTuple
from tensoryard._aio._resources import (
    ChangeFeed,
    Dataset,
    Model,
    QuantileStream,
    ReplayBuffer,
    Resource,
    StagingMap,
    Table,
    Variable,
)

__all__ = [
    "Batch",
    "ChangeFeed",
    "Client",
    "Container",
    "Dataset",
    "LeasedElement",
    "Model",
    "QuantileStream",
    "ReplayBuffer",
    "Resource",
    "StagedBatch",
    "StagedTuple",
    "StagingMap",
    "Table",
    "Transaction",
    "Variable",
    "connect",
]
