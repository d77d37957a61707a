"""Weights: one version of a model's tensors, and how they reach a module's own."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from tensoryard._base import _errors, _tensors
from tensoryard._base._tensors import Array, DType


class Version(int):
    """A version's number. It also knows which version of that number it is, for `Model.wait`."""

    _stamp: int

    @staticmethod
    def _of(number: Array, stamp: Array) -> Version:
        version = Version(number)
        version._stamp = int(stamp)
        return version


class Spec(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]


class Weights(Mapping[str, Any]):
    """The tensors of one version of a model, by name: NumPy arrays, or those they were read into.

    Attributes:
        version: The version's number.
    """

    def __init__(self, version: int, tensors: Mapping[str, Any]) -> None:
        self.version = version
        self._tensors = tensors

    def __repr__(self) -> str:
        return f"<version {self.version}: {len(self)} tensors>"

    def __getitem__(self, name: str) -> Any:
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def load_into(self, target: Any) -> None:
        """Copies the tensors into those of a torch module, or of a dict of arrays or tensors.

        Raises:
            InvalidArgumentError: The names or shapes differ. Nothing was copied.
        """
        self._load_into(target)

    def _load_into(self, target: Any) -> Mapping[str, Any]:
        arrays = {name: _tensors.as_array(value, name) for name, value in self.items()}
        specs = {name: Spec(array.dtype, array.shape) for name, array in arrays.items()}
        tensors = tensors_to_fill(target, specs)
        for name, array in arrays.items():
            copy_into(tensors[name], array)
        finish_loading(target, tensors)
        return tensors


def named_tensors(holder: Any) -> Mapping[str, Any]:
    """Returns a module's state dict, or `holder` itself if it is a mapping."""
    tensors = holder.state_dict() if hasattr(holder, "state_dict") else holder
    if not isinstance(tensors, Mapping):
        raise _errors.InvalidArgumentError(
            f"expected a torch module or a dict of tensors, got {type(holder).__name__}"
        )
    return tensors


def tensors_to_fill(holder: Any, specs: Mapping[str, Spec]) -> Mapping[str, Any]:
    """Returns the holder's tensors, which must match `specs`. Fill them, then `finish_loading`."""
    tensors = named_tensors(holder)
    problems = [f"it lacks {name!r}" for name in specs if name not in tensors]
    for name, tensor in tensors.items():
        if name not in specs:
            problems.append(f"the version has no {name!r}")
        elif not _is_writable(tensor):
            problems.append(f"its {name!r} is no writable array or plain torch tensor")
        elif tuple(tensor.shape) != specs[name].shape:
            problems.append(f"its {name!r} is {list(tensor.shape)}, not {list(specs[name].shape)}")
    if problems:
        more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise _errors.InvalidArgumentError(
            f"the weights do not fit their target: {'; '.join(problems[:3])}{more}"
        )
    if not hasattr(holder, "state_dict"):
        return tensors
    # A state dict can have copies, even in another dtype, as under FSDP or with a hook.
    own, state = _storages_of(holder), copy.copy(tensors)
    assert isinstance(state, dict)
    for name, (dtype, shape) in specs.items():
        if isinstance(state[name], np.ndarray):
            state[name] = np.empty(shape, dtype)
        elif state[name].untyped_storage().data_ptr() not in own:
            torch = sys.modules["torch"]
            state[name] = torch.empty(shape, dtype=getattr(torch, dtype.name))
    return state


def finish_loading(holder: Any, tensors: Mapping[str, Any]) -> None:
    """Has a module take the tensors that are not its own, and run its hooks."""
    if hasattr(holder, "state_dict"):
        holder.load_state_dict(tensors)


def _storages_of(holder: Any) -> set[int]:
    """Returns the addresses of the memory behind a torch module's parameters and buffers."""
    tensors = [*holder.parameters(), *holder.buffers()] if hasattr(holder, "buffers") else []
    return {each.untyped_storage().data_ptr() for each in tensors if _is_writable(each)}


def _is_writable(tensor: Any) -> bool:
    if isinstance(tensor, np.ndarray):
        return bool(tensor.flags.writeable)
    torch = sys.modules.get("torch")
    is_plain = torch is not None and type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and not tensor.is_meta


def as_bytes(array: Array) -> Array:
    """Returns the array's bytes in row-major order. They are a view if the array is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def own_bytes(tensor: Any, dtype: DType) -> Array | None:
    """Returns a view of the bytes of `tensor`, if it has `dtype` and is contiguous on the CPU."""
    if isinstance(tensor, np.ndarray):
        return as_bytes(tensor) if tensor.dtype == dtype and tensor.flags.c_contiguous else None
    torch = sys.modules["torch"]
    if (
        str(tensor.dtype) != f"torch.{dtype.name}"
        or not tensor.is_cpu
        or not tensor.is_contiguous()
    ):
        return None
    # So that autograd notices if a pending backward pass needs the old values.
    torch.autograd.graph.increment_version(tensor)
    view: Array = tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy()
    return view


def copy_into(tensor: Any, array: Array) -> None:
    """Copies and converts, as `load_state_dict` does."""
    if isinstance(tensor, np.ndarray):
        np.copyto(tensor, array, casting="unsafe")
    elif array.size:
        torch = sys.modules["torch"]
        source = torch.from_numpy(as_bytes(array)).view(getattr(torch, array.dtype.name))
        tensor.detach().copy_(source.reshape(array.shape))
