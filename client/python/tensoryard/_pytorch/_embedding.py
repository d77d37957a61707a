"""PyTorch modules whose rows live in tables. tensoryard.torch exports them."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import math
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tensoryard._base import _errors
from tensoryard._base._tensors import Array
from tensoryard._pytorch._embedding_request import Request, read_all, run_all, to_numpy, to_torch
from tensoryard._resources._table import Table


class _Rows(torch.autograd.Function):  # type: ignore[misc]
    """Gives rows to autograd, and their gradients to the module that read them."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, module: _Module, requests: list[Request], rows: list[Any]
    ) -> tuple[torch.Tensor, ...]:
        ctx.module, ctx.requests = module, requests
        ctx.set_materialize_grads(False)
        tensors = tuple(module._place(*pair) for pair in zip(requests, rows, strict=True))
        frozen = (t for t, r in zip(tensors, requests, strict=True) if r.table.optimizer is None)
        ctx.mark_non_differentiable(*frozen)
        return tensors

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        ctx.module._collect(ctx.requests, gradients)
        return torch.zeros_like(ctx.module._anchor), None, None, None


_Gradients = list[tuple[Request, Array]]


class _BackwardPass:
    """Gathers the gradients of one `backward` call, and hands them to `finish` at its end.

    Only autograd holds a strong reference, so a `backward` that fails drops its gradients.
    """

    def __init__(self, finish: Callable[[_Gradients], None]) -> None:
        self.gradients: _Gradients = []
        self._finish = finish
        self._await_end()

    def _await_end(self) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(self._end)

    def _end(self) -> None:
        # Reentrant checkpointing runs a nested `backward` inside a node of the outer one. In that
        # case, wait for the outer one to end.
        outer = torch._C._current_autograd_node()
        if outer is None:
            return self._finish(self.gradients)

        def rejoin(*_: Any) -> None:
            hook.remove()
            self._await_end()

        hook = outer.register_hook(rejoin)


class _Module(torch.nn.Module):  # type: ignore[misc]
    """The base of Embedding, EmbeddingBag and EmbeddingCollection: collects and sends gradients.

    Attributes:
        learning_rate: The learning rate of later steps. None uses each table's own.
        auto_step: Whether `backward` ends with a step. If not, gradients accumulate until `step`.
    """

    def __init__(self, tables: list[Table], learning_rate: float | None, auto_step: bool) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.auto_step = auto_step
        # `_anchor` is a dummy parameter that stands in for the rows, so that `to`, `requires_grad_`
        # and `zero_grad` affect them.
        dtypes = {getattr(torch, table.value_dtype.name, torch.int8) for table in tables}
        floats = [dtype for dtype in dtypes if dtype.is_floating_point]
        self._anchor = torch.nn.Parameter(
            torch.zeros(1, dtype=floats[0] if len(floats) == 1 else torch.float32),
            requires_grad=any(table.optimizer is not None for table in tables),
        )
        self._gradients: _Gradients = []
        self._pass: weakref.ref[_BackwardPass] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_gradients": [], "_pass": None}

    def step(self) -> None:
        """Sends the accumulated gradients in one request, as one optimizer step on each table."""
        gathered, self._gradients = self._gathered(), []
        self._send(gathered)

    def _gathered(self) -> _Gradients:
        if self._anchor.grad is None:  # `zero_grad` has been called.
            self._gradients = []
        return self._gradients

    def _send(self, gathered: _Gradients) -> None:
        self._pass = None
        by_table: dict[Any, _Gradients] = {}
        for request, gradients in gathered:
            by_table.setdefault(request.table.handle, []).append((request, gradients))
        calls = []
        for parts in by_table.values():
            first, gradients = parts[0]
            keys, pooling = first.keys, (first.combiner, first.offsets, first.weights)
            if len(parts) > 1:
                keys, gradients = map(
                    np.concatenate, zip(*(r.unpool(g) for r, g in parts), strict=True)
                )
                pooling = None, None, None
            calls.append(
                first.table._apply_gradients(keys, gradients, self.learning_rate, *pooling)
            )
        if calls:
            run_all(gathered[0][0].table, calls)

    def _collect(self, requests: list[Request], gradients: Iterable[torch.Tensor | None]) -> None:
        current = None if self._pass is None else self._pass()
        if current is None:
            current = _BackwardPass(self._send if self.auto_step else self._keep)
            self._pass, self._gradients = weakref.ref(current), self._gathered()
        for request, gradient in zip(requests, gradients, strict=True):
            if gradient is not None and request.table.optimizer is not None:
                current.gradients.append((request, to_numpy(gradient)))

    def _keep(self, gathered: _Gradients) -> None:
        self._pass = None
        self._gradients += [(request, gradients.copy()) for request, gradients in gathered]

    def _place(self, request: Request, rows: Array) -> torch.Tensor:
        """Converts rows to a tensor on the module's device, or the ids' if the module is on CPU."""
        tensor, anchor = to_torch(rows), self._anchor
        follows_keys = anchor.device.type == "cpu" and request.device is not None
        return tensor.to(
            request.device if follows_keys else anchor.device,
            anchor.dtype if tensor.is_floating_point() else tensor.dtype,
        )

    def _attach(self, requests: list[Request], rows: list[Array]) -> Sequence[torch.Tensor]:
        if not self.training or not self._anchor.requires_grad or not torch.is_grad_enabled():
            return [self._place(*pair) for pair in zip(requests, rows, strict=True)]
        tensors: Sequence[torch.Tensor] = _Rows.apply(self._anchor, self, requests, rows)
        return tensors


class Embedding(_Module):
    """Like `torch.nn.Embedding`, for any ids. The table's own optimizer trains it.

    In training mode it creates missing rows, and `backward` updates them. In eval mode it only
    reads, and an absent id gives zeros. A table without an optimizer is frozen.
    """

    def __init__(
        self, table: Table, *, learning_rate: float | None = None, auto_step: bool = True
    ) -> None:
        if not isinstance(table, Table):
            raise _errors.InvalidArgumentError(
                f"expected a table from Container.table, got {type(table).__name__}"
            )
        super().__init__([table], learning_rate, auto_step)
        self.table = table
        self.embedding_dim = math.prod(table.value_shape)

    def extra_repr(self) -> str:
        return repr(self.table)

    def forward(self, input: Any) -> torch.Tensor:
        rows: torch.Tensor = self._look_up(input)
        return rows

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, *arguments: Any) -> torch.Tensor:
        requests = [self._request(*arguments)]
        (rows,) = self._attach(requests, read_all(requests, self.training))
        return self._finish(rows, *arguments)

    def _arguments(self, feature: Any) -> tuple[Any, ...]:
        """Returns `forward`'s arguments, given this module's entry in a collection's features."""
        return (feature,)

    def _request(self, input: Any, *rest: Any) -> Request:
        device = input.device if isinstance(input, torch.Tensor) else None
        return Request(self.table, self.table._keys(to_numpy(input)).copy(), device)

    def _finish(self, rows: torch.Tensor, *arguments: Any) -> torch.Tensor:
        return rows


class EmbeddingBag(Embedding):
    """Like `torch.nn.EmbeddingBag`, with a `mode` of "sum" or "mean". The daemon pools the rows.

    A weighted mean divides by the sum of the weights. If the weights require a gradient, the rows
    are pooled in this process instead.
    """

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        learning_rate: float | None = None,
        auto_step: bool = True,
    ) -> None:
        super().__init__(table, learning_rate=learning_rate, auto_step=auto_step)
        if mode not in ("sum", "mean"):
            raise table._invalid(f'mode must be "sum" or "mean", got {mode!r}')
        self.mode = mode

    def forward(
        self, input: Any, offsets: Any = None, per_sample_weights: Any = None
    ) -> torch.Tensor:
        rows: torch.Tensor = self._look_up(input, offsets, per_sample_weights)
        return rows

    def _arguments(self, feature: Any) -> tuple[Any, ...]:
        # A DataLoader turns tuples into lists. A list of lists is ids.
        parts = (torch.Tensor, np.ndarray, *([list] if isinstance(feature, tuple) else []))
        if not isinstance(feature, (tuple, list)) or not any(isinstance(x, parts) for x in feature):
            return (feature,)
        if len(feature) > 3:
            raise self.table._invalid(
                f"a bag takes ids, offsets and weights, got {len(feature)} items"
            )
        return tuple(feature)

    def _request(self, input: Any, *rest: Any) -> Request:
        offsets, weights = (*rest, None, None)[:2]
        if _is_learned(weights):
            return super()._request(input)
        return self._pooled(input, offsets, weights)

    def _pooled(self, input: Any, offsets: Any, weights: Any) -> Request:
        request = super()._request(input)
        if offsets is None and request.keys.ndim - len(self.table.key_shape) < 2:
            raise self.table._invalid("a bag needs offsets, or ids with two axes, got only one")
        inputs = self.table._bag_inputs(to_numpy(offsets), to_numpy(weights))
        copies = {name: array.copy() for name, array in inputs.items()}
        return dataclasses.replace(request, combiner=self.mode, **copies)  # type: ignore[arg-type]

    def _finish(self, rows: torch.Tensor, *arguments: Any) -> torch.Tensor:
        input, offsets, weights = (*arguments, None, None)[:3]
        if weights is None or not _is_learned(weights):
            return rows
        request, shape = self._pooled(input, offsets, weights), self.table.value_shape
        if weights.shape + shape != rows.shape:
            raise self.table._invalid(
                f"there must be a weight for each id, got {list(weights.shape)}"
            )
        bags, factors = request.bags(weights)
        outer = weights.shape[:-1] if offsets is None else (len(offsets),)
        scaled = rows.reshape(len(bags), math.prod(shape)) * factors[:, None]
        sums = scaled.new_zeros(math.prod(outer), math.prod(shape)).index_add(0, bags, scaled)
        return sums.reshape((*outer, *shape)).to(rows.dtype)


def _is_learned(weights: Any) -> bool:
    return isinstance(weights, torch.Tensor) and weights.requires_grad and torch.is_grad_enabled()


class EmbeddingCollection(_Module):
    """Several embeddings on one daemon, with one lookup request and one update request per step.

    Args:
        embeddings: A table, an Embedding or an EmbeddingBag for each feature name. Features may
            share a table, which then takes one step with the sum of their gradients. The
            collection's `learning_rate`, `auto_step` and training mode override its members'.
    """

    def __init__(
        self,
        embeddings: Mapping[str, Table | Embedding],
        *,
        learning_rate: float | None = None,
        auto_step: bool = True,
    ) -> None:
        members = {
            name: each if isinstance(each, Embedding) else Embedding(each)
            for name, each in embeddings.items()
        }
        addresses = {each.table._connection.address for each in members.values()}
        if len(addresses) != 1:
            raise _errors.InvalidArgumentError(
                f"a collection takes tables of one daemon, got tables of {sorted(addresses)}"
            )
        super().__init__([each.table for each in members.values()], learning_rate, auto_step)
        self.embeddings = members
        self._prefetched: tuple[list[Request], bool, concurrent.futures.Future[Any]] | None = None

    def extra_repr(self) -> str:
        return "\n".join(f"({name}): {each!r}" for name, each in self.embeddings.items())

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_prefetched": None}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Returns rows by feature name. A feature is ids, or a tuple of a bag's arguments."""
        requests = self._requests(features)
        prefetched, self._prefetched = self._prefetched, None
        if (
            prefetched is not None
            and (len(prefetched[0]), prefetched[1]) == (len(requests), self.training)
            and all(map(Request.asks_the_same, requests, prefetched[0]))
        ):
            rows = prefetched[2].result()
        else:
            rows = read_all(requests, self.training)
        tensors = self._attach(requests, rows)
        return {
            name: self.embeddings[name]._finish(
                tensor, *self.embeddings[name]._arguments(features[name])
            )
            for name, tensor in zip(features, tensors, strict=True)
        }

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def prefetch(self, features: Mapping[str, Any]) -> None:
        """Starts the lookup for the next `forward`, which uses it if it gets the same features.

        Call it before `backward` to overlap the two. The rows may then be one step stale.
        """
        requests = self._requests(features)
        # Use a new thread for each prefetch. A lasting thread would be lost in a fork, and could
        # outlive the module.
        pool = concurrent.futures.ThreadPoolExecutor(1)
        self._prefetched = requests, self.training, pool.submit(read_all, requests, self.training)
        pool.shutdown(wait=False)

    def _requests(self, features: Mapping[str, Any]) -> list[Request]:
        if not isinstance(features, Mapping) or not features or features.keys() - self.embeddings:
            given = list(features) if isinstance(features, Mapping) else type(features).__name__
            raise _errors.InvalidArgumentError(
                f"expected a dict with some of the features {list(self.embeddings)}, got {given}"
            )
        pairs = ((self.embeddings[name], feature) for name, feature in features.items())
        return [each._request(*each._arguments(feature)) for each, feature in pairs]
