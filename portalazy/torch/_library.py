"""The front end's adapter for torch, and the runtime's `Memory` for each of torch's devices."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.utils.weak import WeakIdKeyDictionary

from portalazy._compiler.ir.dtypes import DType
from portalazy._frontend.inputs.formula import accept_stand_in
from portalazy._frontend.inputs.library import ADAPTERS, Library
from portalazy._runtime.call import Memory
from portalazy.backends.interface import Backend, Queue
from portalazy.torch import _internals, _rebinding, _resident, _seeds, _sparse, _streams, _unsigned
from portalazy.torch._autograd import launching, recomputing
from portalazy.torch._autograd.fold import fold, has_memory, is_tracked
from portalazy.torch._autograd.solve import solution
from portalazy.torch._compile.fake_mode import leave_out
from portalazy.torch._compile.tracing import recorded
from portalazy.torch._internals import is_tracing, outside_transforms, unless_transformed
from portalazy.torch._memory import location_of, on_host, queue_for

accept_stand_in(torch.SymInt, int)
accept_stand_in(torch.SymFloat, float)


class _DeviceMemory:
    def __init__(self, example: torch.Tensor) -> None:
        self.location = location_of(example)
        self.device = example.device

    def __str__(self) -> str:
        return str(self.device)

    def __reduce__(self) -> tuple[Any, ...]:
        # As a tensor, so that `map_location` moves it with the others.
        return _memory_of, (torch.empty(0, device=self.device),)

    def queue(self, backend: Backend) -> Queue:
        return queue_for(backend, self.device)

    def strides(self, array: torch.Tensor) -> Sequence[int]:
        return array.stride()

    def defaults_to_float64(self) -> bool:
        return torch.get_default_dtype() is torch.float64

    def allows_tf32(self) -> bool:
        # The older setting raises once the newer one has been used.
        precision = getattr(torch.backends.cuda.matmul, "fp32_precision", None)
        return bool(precision == "tf32" if precision else torch.backends.cuda.matmul.allow_tf32)

    def adopt(self, array: Any) -> torch.Tensor:
        with outside_transforms(()):
            return _streams.upload(torch.from_numpy(array), self.device)

    def keep(self, arrays: Sequence[torch.Tensor]) -> None:
        _streams.keep(arrays, self.device)

    def on_host(self, array: torch.Tensor) -> Any:
        return on_host(array)

    def inspect(self, array: torch.Tensor) -> Any:
        return array.cpu().numpy()

    def is_capturing(self) -> bool:
        return _streams.is_capturing(self.device)

    def require(self, holds: torch.Tensor, message: str) -> None:
        _streams.require(holds, message)

    def join(self, arrays: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([array.detach() for array in arrays], -1)

    def argsort(self, keys: torch.Tensor) -> torch.Tensor:
        return keys.argsort(dim=-1, stable=True).int()

    def needs_fixed_order(self, backend: Backend) -> bool:
        if not torch.are_deterministic_algorithms_enabled():
            return False
        if not backend.limits.is_gpu:
            return True
        # One work-item at a time would take a GPU hours, so this does what torch's own such operations do.
        message = (
            f"The gradient of a lookup table does not have a deterministic implementation on {backend.name}, but you "
            "set torch.use_deterministic_algorithms(True). It has one under portalazy.use('cpu')."
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)
        return False


_TABLE_VIEWS: Any = WeakIdKeyDictionary()
_MEMORIES: dict[torch.device, Memory] = {}


def _memory_of(tensor: torch.Tensor) -> Memory:
    return _MEMORIES.get(tensor.device) or _MEMORIES.setdefault(tensor.device, _DeviceMemory(tensor))


@cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def _storage_of(dtype: torch.dtype) -> str:
    return "int64" if dtype is torch.uint64 else _name_of(dtype)  # Each reduction converts it: see inputs/reading.py.


class TorchLibrary(Library):
    name = "torch"
    xp = torch
    array_type = torch.Tensor

    def admit(self, array: torch.Tensor) -> tuple[Any, str, Memory]:
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError("This takes no sparse or nested tensor. A sparse matrix goes in Vij(A) or K.masked(A).")
        return array, _storage_of(array.dtype), _MEMORIES.get(array.device) or _memory_of(array)

    def describe_sparse(self, matrix: Any) -> tuple[str, Memory | None]:
        return _name_of(matrix.dtype), _memory_of(matrix)

    def default_memory(self) -> Memory:
        return _memory_of(torch.empty(0))

    def default_float(self) -> DType:
        return DType.FLOAT64 if torch.get_default_dtype() is torch.float64 else DType.FLOAT32

    def address(self, array: torch.Tensor) -> Any:
        # Not `data_ptr`, which tensors lack under torch.func and torch.compile.
        plain, level = _internals.unwrapped(array), _internals.transform_level(array)
        return _internals.storage_id(plain.untyped_storage()), plain.storage_offset(), array.requires_grad, level

    def shared_view(self, table: torch.Tensor, view: torch.Tensor) -> Any:
        if view.grad_fn is None or not has_memory(view):
            return view
        views = _TABLE_VIEWS.setdefault(table, WeakValueDictionary())
        key = view.data_ptr(), view.shape, view.stride(), view.dtype, _internals.version_of(table)
        return views.setdefault(key, view)

    def drop_history(self, array: torch.Tensor) -> None:
        if not _internals.is_view(array):  # torch cannot detach a view in place.
            array.detach_()

    @recorded
    def operate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    as_signed = staticmethod(_unsigned.as_signed)
    draw_seed = staticmethod(_seeds.draw_seed)
    resident = staticmethod(_resident.snapshot)
    sparse_values = staticmethod(_sparse.edge_values)
    summed_by_edge = staticmethod(_sparse.by_edge)
    solve = staticmethod(solution)
    outside_transforms = staticmethod(outside_transforms)
    as_constants = staticmethod(_internals.as_constants)
    examples_of = staticmethod(_internals.examples_of)
    unless_transformed = staticmethod(unless_transformed)
    anchored = staticmethod(_rebinding.anchored)
    gather = staticmethod(launching.gather)
    recomputed = staticmethod(recomputing.recomputed)
    is_tracing = staticmethod(is_tracing)
    example_size = staticmethod(_internals.example_size)
    leave_out = staticmethod(leave_out)
    fold = staticmethod(fold)
    is_tracked = staticmethod(is_tracked)

    def converted(self, array: torch.Tensor, dtype: str) -> torch.Tensor:
        return array.to(getattr(torch, dtype))

    def arange(self, count: int, like: Any) -> torch.Tensor:
        return torch.arange(count, device=like.device)

    def complex_from_parts(self, real: torch.Tensor, imag: torch.Tensor) -> torch.Tensor:
        return torch.complex(real, imag)

    def indices_on_gpu(self, indices: torch.Tensor) -> torch.Tensor | None:
        if not _streams.is_cuda(indices.device):
            return None
        with outside_transforms([indices]) as (plain,):
            copy: torch.Tensor = plain.long().clone()
        return copy

    def is_capturing(self, array: torch.Tensor) -> bool:
        return _streams.is_capturing(array.device)

    def sparse_indices(self, matrix: torch.Tensor) -> tuple[Any, str, tuple[Any, ...]]:
        if matrix.layout is torch.sparse_csr:
            return matrix, "csr", (matrix.col_indices(), matrix.crow_indices())
        if matrix.layout is torch.sparse_csc:
            return matrix, "csc", (matrix.row_indices(), matrix.ccol_indices())
        matrix = matrix if matrix.layout is torch.sparse_coo else matrix.to_sparse_coo()  # type: ignore[no-untyped-call]
        return matrix, "coo", tuple(_internals.uncoalesced_indices(matrix))

    # Only a call with a group imports torch.distributed.

    def sharing_errors(self, group: Any) -> AbstractContextManager[None]:
        from portalazy.torch._distributed.collectives import Ranks

        return Ranks(group).sharing_errors()

    def ring_evaluator(self, group: Any) -> Callable[..., Any]:
        from portalazy.torch._distributed.reduction import evaluate_on_ring

        return partial(evaluate_on_ring, group)


ADAPTERS["torch"] = TorchLibrary()
