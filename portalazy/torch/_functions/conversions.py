"""Implements `to`, `clone`, `detach`, `size` and the dtype conversions of Tensor on lazy tensors."""

import math
from typing import Any

import torch

from portalazy._compiler.functions import bitwise, complex_dispatch, elementary
from portalazy._compiler.ir.dtypes import HALVES, DType
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.reading import Deferred
from portalazy._frontend.inputs.sparse_matrix import SparseMatrix
from portalazy._frontend.tensor.bits import uint64_slots
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch import _rebinding
from portalazy.torch._functions.registry import METHODS, implements

# Integers compute in int64, however they are stored.
_DTYPES = {
    "bool": DType.BOOL,
    "int32": DType.INT64,
    "int64": DType.INT64,
    "float16": DType.FLOAT32,
    "bfloat16": DType.FLOAT32,
    "float32": DType.FLOAT32,
    "float64": DType.FLOAT64,
    "complex64": DType.FLOAT32,
    "complex128": DType.FLOAT64,
}


def device_of(lazy: Lazy) -> torch.device:
    return torch.device(str(lazy._formula.frame.memory or lazy._library.default_memory()))


def _converted(input: Lazy, dtype: torch.dtype | str) -> Lazy:
    name = str(dtype).removeprefix("torch.")
    if name in ("complex64", "complex128"):
        return input._map(complex_dispatch.converted, _DTYPES[name])
    if name not in _DTYPES:
        raise ValueError(f"A lazy tensor cannot be converted to {dtype}. Use one of: {', '.join(_DTYPES)}.")
    result = (
        input._map(elementary.rounded_to_half, name)
        if name in HALVES
        else input._map(elementary.converted, _DTYPES[name])
    )
    if _DTYPES[name] == DType.INT64:
        result = result._map(bitwise.as_int64, uint64_slots(result._formula))
    # Like torch, return the input itself if nothing changes, so that a later in-place edit shows under both names.
    return input if result._formula.handle == input._formula.handle else result


@implements("to", "type_as")
def to(input: Any, *targets: Any, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Any:
    for target in targets:
        if isinstance(target, Lazy):
            device, dtype = device_of(target), getattr(torch, target.dtype)
        elif isinstance(target, torch.Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, torch.dtype) or target in _DTYPES:  # A lazy tensor's own dtype is a string.
            dtype = target
        else:
            device = target
    if not isinstance(input, Lazy):
        return input.to(device=device, dtype=dtype, non_blocking=non_blocking)
    if device is not None and torch.empty(0, device=device).device != device_of(input):
        raise ValueError(
            f"A lazy tensor on {device_of(input)} cannot move to {device}. Move the tensors that it is made from."
        )
    return input if dtype is None else _converted(input, dtype)


@implements(torch.clone)
def clone(input: Lazy) -> Lazy:
    return input._of(input._formula)


@implements(torch.detach)
def detach(input: Lazy) -> Lazy:
    return input._of(input._formula._replace(values=tuple(map(_detached, input._formula.values))))


def _detached(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _rebinding.detached(value)
    if isinstance(value, Deferred):
        return value._replace(source=_detached(value.source))
    is_pair_value = isinstance(value, PairArray | SparseMatrix) and value.array is not None
    return value.with_array(_detached(value.array)) if is_pair_value else value


def size(input: Lazy, dim: int | None = None) -> Any:
    """Return the shape. Like `dim()`, and unlike `shape`, this counts the vector axis even when its length is 1."""
    return torch.Size(input._shape) if dim is None else input._shape[dim]


METHODS.update(
    size=size,
    numel=lambda input: math.prod(input._shape),
    ndimension=lambda input: input.dim(),
    clone=clone,
    detach=detach,
    contiguous=lambda input: input,
    half=lambda input: _converted(input, "float16"),
    bfloat16=lambda input: _converted(input, "bfloat16"),
    float=lambda input: _converted(input, "float32"),
    double=lambda input: _converted(input, "float64"),
    int=lambda input: _converted(input, "int32"),
    long=lambda input: _converted(input, "int64"),
    bool=lambda input: _converted(input, "bool"),
)
