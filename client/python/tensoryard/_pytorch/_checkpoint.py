"""`save` and `load`: a model's dense weights, rows and optimizer state in one file.

docs/formats.md describes the file.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import json
import os
import pickle
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn.parallel import DataParallel, DistributedDataParallel

from tensoryard._base import _errors, _files, _tensors
from tensoryard._base._tensors import Array
from tensoryard._base._values import Handle
from tensoryard._protocol import _framing
from tensoryard._protocol._framing import Op
from tensoryard._pytorch._embedding import Embedding, rows_are_handled
from tensoryard._pytorch._request import TableId, id_of
from tensoryard._resources import _training
from tensoryard._resources._table import Table

_FORMAT = 1
_MANIFEST, _STATE = "manifest.json", "state.pt"

Optimizers: TypeAlias = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def save(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    **extras: Any,
) -> None:
    """Writes the model's dense weights, its tables' rows and all optimizer state to one file.

    The file replaces an earlier one only once it is whole. Under DDP, one rank's call is enough.

    Args:
        optimizer: A torch optimizer, or a list of them.
        extras: More to keep, by name: objects with a `state_dict`, such as a scheduler or a
            GradScaler, and tensors or plain values, such as the number of the step.
    """
    model = _unwrapped(model)
    objects = {
        name: each.state_dict() for name, each in extras.items() if hasattr(each, "state_dict")
    }
    values = {name: each for name, each in extras.items() if name not in objects}
    _check_loadable({**objects, **values})
    with _handling_rows():
        state = {
            "model": model.state_dict(),
            "optimizers": [each.state_dict() for each in _listed(optimizer)],
            "objects": objects,
            "values": values,
        }
    with _files.replacing(Path(path)) as file, zipfile.ZipFile(file, "w") as archive:
        with archive.open(_STATE, "w", force_zip64=True) as entry:
            torch.save(state, entry)
        tables: dict[TableId, dict[str, Any]] = {}
        page_numbers = itertools.count()
        for name, module in _embeddings_of(model).items():
            if id_of(module.table) not in tables:
                tables[id_of(module.table)] = _write_table(archive, module.table, page_numbers)
            tables[id_of(module.table)]["modules"].append(name)
        archive.writestr(
            _MANIFEST, json.dumps({"format": _FORMAT, "tables": list(tables.values())})
        )


def load(
    path: str | os.PathLike[str],
    model: torch.nn.Module,
    optimizer: Optimizers = None,
    *,
    live_rows: bool | None = None,
    **objects: Any,
) -> dict[str, Any]:
    """Puts a model, its tables' rows and its optimizer back as `save` found them.

    The tables may have other names, or be on another daemon. They change last, so they stay as they
    are if anything else fails. Under DDP, every rank calls this.

    Args:
        live_rows: Whether to leave the tables as they are. By default each module's own decides.
        objects: The objects whose `state_dict` was saved under these names.

    Returns:
        The extras of `save` that were tensors or plain values.
    """
    model, optimizers = _unwrapped(model), _listed(optimizer)
    modules = _embeddings_of(model)
    restored = {
        name: module
        for name, module in modules.items()
        if not (module._options.get("live_rows") if live_rows is None else live_rows)
    }
    with _reading(path) as archive:
        manifest = json.loads(archive.read(_MANIFEST))
        if manifest["format"] != _FORMAT:
            raise _errors.FailedPreconditionError(f"{path}: it needs a newer tensoryard client")
        state = torch.load(io.BytesIO(archive.read(_STATE)), "cpu", weights_only=True)
        if optimizers and len(optimizers) != len(state["optimizers"]):
            raise _errors.InvalidArgumentError(
                f"{path}: it has {len(state['optimizers'])} optimizers, not {len(optimizers)}"
            )
        if missing := objects.keys() - state["objects"]:
            raise _errors.InvalidArgumentError(
                f"{path}: it has no state for {sorted(missing)}, only for {list(state['objects'])}"
            )
        tables = _match_tables(path, manifest["tables"], restored)

        def put_back() -> None:
            with contextlib.ExitStack() as scopes:
                drafts = [
                    (table, table._fill_draft(scope, _read_pages(archive, table, saved), None))
                    for same in _by_container(tables)
                    for scope in [scopes.enter_context(same[0][0]._connection.new_scope(None))]
                    for table, saved in same
                ]
                with _handling_rows():
                    model.load_state_dict(state["model"])
                for each, saved in zip(optimizers, state["optimizers"], strict=False):
                    each.load_state_dict(saved)
                for name, each in objects.items():
                    each.load_state_dict(state["objects"][name])
                for same_container in _by_container(drafts):
                    _commit(same_container)

        if tables:
            tables[0][0]._connection.start_over_after_outage(put_back, None)
        else:
            put_back()
    values: dict[str, Any] = state["values"]
    return values


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """Returns the model inside DDP and `torch.compile`, so that a file loads without them too."""
    if isinstance(model, (DataParallel, DistributedDataParallel)):
        return _unwrapped(model.module)
    return _unwrapped(model._orig_mod) if "_orig_mod" in model._modules else model


def _listed(optimizer: Optimizers) -> list[torch.optim.Optimizer]:
    if optimizer is None:
        return []
    return list(optimizer) if isinstance(optimizer, (list, tuple)) else [optimizer]


def _embeddings_of(model: torch.nn.Module) -> dict[str, Embedding]:
    return {
        name: each
        for name, each in model.named_modules(remove_duplicate=False)
        if isinstance(each, Embedding)
    }


@contextlib.contextmanager
def _handling_rows() -> Iterator[None]:
    token = rows_are_handled.set(True)
    try:
        yield
    finally:
        rows_are_handled.reset(token)


@contextlib.contextmanager
def _reading(path: str | os.PathLike[str]) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            if _MANIFEST not in archive.namelist():
                raise zipfile.BadZipFile("it has no manifest")
            yield archive
    except zipfile.BadZipFile as error:
        raise _errors.DataLossError(
            f"{path}: it is damaged, or was not written by tensoryard.torch.save: {error}"
        ) from None


def _check_loadable(extras: dict[str, Any]) -> None:
    """`load` runs no code from a file. This finds now what it would refuse on resuming."""
    for name, value in extras.items():
        buffer = io.BytesIO()
        torch.save(value, buffer)
        try:
            torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
        except pickle.UnpicklingError:
            raise _errors.InvalidArgumentError(
                f"{name} must hold only tensors and Python's own numbers, strings, lists and "
                f"dicts, got {value!r:.100}"
            ) from None


def _layout_of(table: Table) -> str:
    keys, values = map(_tensors.dtype_name, (table.key_dtype, table.value_dtype))
    return f"{keys}{list(table.key_shape)} -> {values}{list(table.value_shape)}"


def _write_table(
    archive: zipfile.ZipFile, table: Table, page_numbers: Iterator[int]
) -> dict[str, Any]:
    """Writes the table's rows, and returns its entry for the manifest."""

    is_bounded = bool(table.describe().spec.keys() & {"max_rows", "max_bytes", "time_to_live"})

    def write_pages() -> list[list[int]]:
        pages = []
        for keys, values, slots in table._scan("TableScanWithSlots", None):
            pages.append([number := next(page_numbers), *slots.shape])
            columns = {"keys": keys, "values": values, "slots": slots}
            if is_bounded:
                columns["usage"] = table._usage(keys)
            for name, array in columns.items():
                archive.writestr(f"{number}.{name}", _tensors.pack(array))
        return pages

    return {
        "modules": [],
        "layout": _layout_of(table),
        "optimizer": _training.slot_kind(table.optimizer),
        "has_usage": is_bounded,
        "pages": table._connection.start_over_after_outage(write_pages, None),
    }


def _read_pages(
    archive: zipfile.ZipFile, table: Table, saved: dict[str, Any]
) -> Iterator[tuple[Array | None, ...]]:
    def read(name: str, dtype: Any, *shape: int) -> Array:
        return _tensors.unpack(np.dtype(dtype), shape, memoryview(archive.read(name)), copy=False)

    for number, count, slot_width in saved["pages"]:
        keys = read(f"{number}.keys", table.key_dtype, count, *table.key_shape)
        values = read(f"{number}.values", table.value_dtype, count, *table.value_shape)
        slots = read(f"{number}.slots", np.float32, count, slot_width)
        usage = read(f"{number}.usage", np.int64, count, 3) if saved["has_usage"] else None
        yield keys, values, None if table.optimizer is None else slots, usage


def _match_tables(
    path: str | os.PathLike[str], saved_tables: list[dict[str, Any]], modules: dict[str, Embedding]
) -> list[tuple[Table, dict[str, Any]]]:
    """Pairs each of the modules' tables with what the same module had when it was saved."""
    by_module = {name: saved for saved in saved_tables for name in saved["modules"]}
    pairs: dict[TableId, tuple[Table, dict[str, Any]]] = {}
    for name, module in modules.items():
        table, saved = module.table, by_module.get(name)
        if saved is None:
            raise table._invalid(
                f"{path} has no rows for the module {name!r}, only for {list(by_module)}"
            )
        if saved["layout"] != _layout_of(table):
            raise table._invalid(f"it is {_layout_of(table)}, but {path} has {saved['layout']}")
        kinds = _training.slot_kind(table.optimizer), saved["optimizer"]
        if kinds[0] != kinds[1] and _training.slot_kind(None) not in kinds:
            raise table._invalid(f"it has {kinds[0]}, but {path} has the state of {kinds[1]}")
        if pairs.setdefault(id_of(table), (table, saved))[1] is not saved:
            raise table._invalid(
                f"several modules share it, but in {path} they have different tables"
            )
    return list(pairs.values())


def _by_container(pairs: Sequence[tuple[Table, Any]]) -> list[list[tuple[Table, Any]]]:
    groups: dict[tuple[str, str], list[tuple[Table, Any]]] = {}
    for table, other in pairs:
        groups.setdefault((table._connection.address, table.handle.container), []).append(
            (table, other)
        )
    return list(groups.values())


def _commit(drafts: Sequence[tuple[Table, Handle]]) -> None:
    """Puts the drafts of one container in place: on one daemon, all at one instant."""
    first = drafts[0][0]
    if first._connection.is_cluster:
        for _, draft in drafts:
            first._connection.run(Op("CommitDraft", {"draft": draft}), timeout=None)
        return
    inputs: dict[str, Any] = {
        "first": Handle(first.handle.container, first.handle.name),
        "scopes": np.array([draft.scope for _, draft in drafts], np.int64),
    }
    attrs = _framing.attrs(
        names=("string_list", [draft.name for _, draft in drafts]),
        kinds=("string_list", [draft.kind for _, draft in drafts]),
    )
    first._connection.run(Op("ReplaceResources", inputs, attrs), timeout=None)
