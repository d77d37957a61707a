"""Embedding and EmbeddingBag, whose rows live in a table. tensoryard.torch exports them."""

from __future__ import annotations

import contextvars
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from tensoryard._base import _errors
from tensoryard._base._tensors import Array
from tensoryard._pytorch import _backward, _ddp, _lookups, _steps
from tensoryard._pytorch._anchor import Anchor, Options
from tensoryard._pytorch._lookups import Lookup
from tensoryard._pytorch._request import read_all, to_torch
from tensoryard._resources._table import Table

# The entry of a `state_dict` that says which rows its dense weights go with.
_DIGEST = "rows_digest"

# Set while `save` or `load` deals with the rows, so that `state_dict` need not.
rows_are_handled = contextvars.ContextVar("rows_are_handled", default=False)


class _Option:
    """An attribute of a module that is kept in its Options."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: TableModule | None, owner: type) -> Any:
        return self if module is None else getattr(module._options, self._name)

    def __set__(self, module: TableModule, value: Any) -> None:
        setattr(module._options, self._name, value)


class TableModule(torch.nn.Module):  # type: ignore[misc]
    """The base of Embedding, EmbeddingBag and EmbeddingCollection.

    A member of a collection takes each of these attributes that is None from the collection.

    Attributes:
        learning_rate: Stands in for the table's learning rate. A schedule multiplies either.
        auto_step: When the rows step. By default, they do when a torch optimizer that has the
            module's parameters steps, or at the end of `backward` if none has them. With True they
            always step in `backward`, and with False only in `step`.
        live_rows: Whether `load_state_dict` may pair the dense weights with whatever rows the table
            has, as a server or an asynchronous trainer wants.
    """

    learning_rate = _Option()
    auto_step = _Option()
    live_rows = _Option()

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self) -> None:
        """Takes one step on each table with the accumulated gradients, and discards them."""
        anchors = [each for each in self.parameters() if isinstance(each, Anchor)]
        parts = [
            (each, _steps.part_of(each, each.options.get("learning_rate"))) for each in anchors
        ]
        for anchor in anchors:
            anchor.grad = None
        _steps.send_held((anchor, part) for anchor, part in parts if part)


class Embedding(TableModule):
    """Like `torch.nn.Embedding`, for any ids. The table's own optimizer trains it.

    In training mode it creates missing rows. In eval mode an absent id gives zeros, and a read does
    not delay a row's eviction or expiry. The id `padding_idx` gives its row if the table has one
    and otherwise zeros, and is never created or trained. TableModule has the other arguments.
    """

    def __init__(
        self,
        table: Table,
        *,
        padding_idx: Any = None,
        learning_rate: float | None = None,
        auto_step: bool | None = None,
        live_rows: bool | None = None,
    ) -> None:
        if not isinstance(table, Table):
            raise _errors.InvalidArgumentError(
                f"expected a table from Container.table, got {type(table).__name__}"
            )
        super().__init__(Options(learning_rate, auto_step, live_rows))
        self.table = table
        self.embedding_dim = math.prod(table.value_shape)
        self.padding_idx = padding_idx
        self._padding()
        # In a copy that has not been trained itself: the rows that its dense weights go with.
        self._digest_when_copied: int | None = None
        dtype = getattr(torch, table.value_dtype.name, torch.int8)
        self._anchor = Anchor(
            torch.zeros(1, dtype=dtype if dtype.is_floating_point else torch.float32),
            dtype.is_floating_point,
        )

    def extra_repr(self) -> str:
        return repr(self.table)

    def forward(self, input: Any) -> torch.Tensor:
        rows: torch.Tensor = self._look_up(input)
        return rows

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _look_up(self, *arguments: Any) -> torch.Tensor:
        lookup = self._lookup(*arguments)
        return self._result(lookup, read_all(lookup.requests))

    def _arguments(self, feature: Any) -> tuple[Any, ...]:
        """Returns `forward`'s arguments, given this module's entry in a collection's features."""
        return (feature,)

    def _lookup(self, input: Any, *rest: Any) -> Lookup:
        return _lookups.of_rows(self.table, input, self._padding(), self.training)

    def _padding(self) -> Array | None:
        if self.padding_idx is None:
            return None
        key = self.table._keys(self.padding_idx)
        if key.shape != self.table.key_shape:
            raise self.table._invalid(f"padding_idx must be one key, got {self.padding_idx!r}")
        return key

    def _result(self, lookup: Lookup, arrays: Sequence[Array]) -> torch.Tensor:
        """The rows go to the module's device or, while that is the CPU, to that of the ids."""
        source = self._anchor
        follows_ids = source.device.type == "cpu" and lookup.device is not None
        rows = [
            each.to(
                lookup.device if follows_ids else source.device,
                source.dtype if each.is_floating_point() else each.dtype,
            )
            for each in map(to_torch, arrays)
        ]
        if source.requires_grad and torch.is_grad_enabled() and rows[0].is_floating_point():
            anchor = self._trained_anchor()
            # Outside training mode, only an optimizer's step may change the rows.
            if self.training or (anchor.optimizers and self._options.get("auto_step") is None):
                if self.training:
                    self._digest_when_copied = None
                rows[0] = _backward.attach(rows[0], lookup.requests[0], anchor, source)
        return lookup.finish(*rows)

    def _trained_anchor(self) -> Anchor:
        (anchor,) = self._own_anchor
        if self._anchor is not anchor and not getattr(self, "_is_replica", False):
            raise _errors.FailedPreconditionError(
                f"{self.table.handle}: its rows cannot train, since a wrapper such as FSDP has "
                "replaced the module's parameter; have the wrapper ignore this module"
            )
        anchor.table = self.table
        if isinstance(anchor.replicas, _ddp.Replicas):
            anchor.replicas.note_lookup()
        return anchor

    # PyTorch replaces a module's parameters in these three methods.

    def register_parameter(self, name: str, param: torch.nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._link_anchor()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._link_anchor()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._link_anchor()

    def _link_anchor(self) -> None:
        anchor = self._parameters.get("_anchor")
        if type(anchor) is torch.nn.Parameter:
            Anchor.adopt(anchor)
        if isinstance(anchor, Anchor):
            anchor.table, anchor.options = self.table, self._options
            self._own_anchor = (anchor,)  # In a tuple, or it would be registered a second time.

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_digest_when_copied": self._digest_to_save()}

    def _rows_digest(self) -> int:
        return self.table._digest() - 2**63  # Signed, for an int64 tensor.

    def _digest_to_save(self) -> int | None:
        if self._options.get("live_rows") or rows_are_handled.get():
            return None
        return self._rows_digest() if self._digest_when_copied is None else self._digest_when_copied

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (digest := self._digest_to_save()) is not None:
            destination[prefix + _DIGEST] = torch.tensor([digest], device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved = state_dict.pop(prefix + _DIGEST, None)
        is_checked = not self._options.get("live_rows") and not rows_are_handled.get()
        is_in_state = saved is not None or prefix + "_anchor" in state_dict
        if is_checked and is_in_state and (saved is None or saved.item() != self._rows_digest()):
            problem = (
                "does not say which rows it goes with"
                if saved is None
                else "was saved with other rows"
            )
            error_messages = rest[-1]
            error_messages.append(
                f"{self.table.handle}: the state {problem}. Use tensoryard.torch.save and load, "
                "which keep the rows too, or set live_rows=True on the module to use the table "
                "as it is"
            )
        self._digest_when_copied = None
        super()._load_from_state_dict(state_dict, prefix, *rest)


class EmbeddingBag(Embedding):
    """Like `torch.nn.EmbeddingBag`, with a `mode` of "sum" or "mean". The daemon pools the rows.

    The bags may also come as a jagged tensor or a ragged list. A weighted mean divides by the sum
    of the weights. If the weights require a gradient, the rows are pooled in this process instead.
    """

    def __init__(
        self,
        table: Table,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: Any = None,
        learning_rate: float | None = None,
        auto_step: bool | None = None,
        live_rows: bool | None = None,
    ) -> None:
        super().__init__(
            table,
            padding_idx=padding_idx,
            learning_rate=learning_rate,
            auto_step=auto_step,
            live_rows=live_rows,
        )
        if mode not in ("sum", "mean"):
            raise table._invalid(f'mode must be "sum" or "mean", got {mode!r}')
        self.mode = mode
        self.include_last_offset = include_last_offset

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
                f"a bag takes ids, offsets and weights, got {len(feature)} items; if they are "
                "the bags, pass them as a tuple of one list"
            )
        return tuple(feature)

    def _lookup(self, input: Any, *rest: Any) -> Lookup:
        offsets, weights = (*rest, None, None)[:2]
        return _lookups.of_bags(
            self.table,
            (input, offsets, weights),
            self.mode,
            self._padding(),
            self.include_last_offset,
            self.training,
        )
