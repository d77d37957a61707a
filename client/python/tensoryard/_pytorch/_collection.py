"""EmbeddingCollection, which looks several features up in one request."""

from __future__ import annotations

import concurrent.futures
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tensoryard._base import _errors
from tensoryard._base._tensors import Array
from tensoryard._protocol._framing import Op
from tensoryard._pytorch._anchor import Options
from tensoryard._pytorch._embedding import Embedding, TableModule
from tensoryard._pytorch._lookups import Lookup
from tensoryard._pytorch._request import Request, id_of, read_all, run_all
from tensoryard._resources._resource import query
from tensoryard._resources._table import Table


class _Prefetch:
    """Rows that are being read in the background."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self._requests = requests
        # Use a new thread for each prefetch. A lasting thread would be lost in a fork, and could
        # outlive the module.
        pool = concurrent.futures.ThreadPoolExecutor(1)
        self.future = pool.submit(lambda: (self._contents_ids(), read_all(requests)))
        pool.shutdown(wait=False)

    def rows_for(self, requests: Sequence[Request]) -> list[Array] | None:
        """Returns None for other requests, or if a rollback or an import has come in between."""
        if len(requests) != len(self._requests) or not all(
            map(Request.asks_the_same, requests, self._requests)
        ):
            return None
        contents_ids, rows = self.future.result()
        return rows if contents_ids == self._contents_ids() else None

    def _contents_ids(self) -> list[int]:
        tables = {id_of(request.table): request.table for request in self._requests}
        calls = [
            query(Op("TableContentsId", {"table_handle": each.handle})) for each in tables.values()
        ]
        return [int(each) for each in run_all(self._requests[0].table._connection, calls)]


class EmbeddingCollection(TableModule):
    """Several embeddings on one daemon, with one lookup request for all of them.

    Args:
        embeddings: A table, an Embedding or an EmbeddingBag for each feature name. Features may
            share a table, which then takes one step with the sum of their gradients.

    Attributes:
        embeddings: The module of each feature, which can be frozen or have options of its own.
    """

    def __init__(
        self,
        embeddings: Mapping[str, Table | Embedding],
        *,
        learning_rate: float | None = None,
        auto_step: bool | None = None,
        live_rows: bool | None = None,
    ) -> None:
        super().__init__(Options(learning_rate, auto_step, live_rows))
        self.embeddings = {
            name: each if isinstance(each, Embedding) else Embedding(each)
            for name, each in embeddings.items()
        }
        addresses = {each.table._connection.address for each in self.embeddings.values()}
        if len(addresses) != 1:
            raise _errors.InvalidArgumentError(
                f"a collection takes tables of one daemon, got tables of {sorted(addresses)}"
            )
        # Not a ModuleDict, which refuses such names as "items" and "user.id". The names are escaped
        # for `state_dict`, in which a dot leads to a submodule.
        for name, member in self.embeddings.items():
            member._options.collection = self._options
            self.add_module(f"feature_{name}".replace("%", "%25").replace(".", "%2E"), member)
        self._prefetch: _Prefetch | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prefetch": None}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Returns rows by feature name. A feature is ids, or a tuple of a bag's arguments."""
        lookups = self._lookups(features)
        requests = [request for lookup in lookups.values() for request in lookup.requests]
        prefetch, self._prefetch = self._prefetch, None
        rows = iter((prefetch and prefetch.rows_for(requests)) or read_all(requests))
        return {
            name: self.embeddings[name]._result(
                lookup, list(itertools.islice(rows, len(lookup.requests)))
            )
            for name, lookup in lookups.items()
        }

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, features: Mapping[str, Any]) -> None:
        """Starts the lookup for the next `forward`, which uses it if it gets the same features.

        Call it before `backward` to overlap the two. The rows may then be one step stale. A table
        with `memory_bytes` reads its cold rows meanwhile, and then has them for the step too.
        """
        lookups = self._lookups(features).values()
        self._prefetch = _Prefetch([request for lookup in lookups for request in lookup.requests])

    def _lookups(self, features: Mapping[str, Any]) -> dict[str, Lookup]:
        if not isinstance(features, Mapping) or not features or features.keys() - self.embeddings:
            given = list(features) if isinstance(features, Mapping) else type(features).__name__
            raise _errors.InvalidArgumentError(
                f"expected a dict with some of the features {list(self.embeddings)}, got {given}"
            )
        members = self.embeddings
        return {
            name: members[name]._lookup(*members[name]._arguments(each))
            for name, each in features.items()
        }
