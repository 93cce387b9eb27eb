"""Contenders: the ways to run a workload. Each is a function that returns the result, and then any gradients."""

import importlib.util
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from spellings import Data, Spelling
from torch import Tensor
from workloads import Workload

import portalazy
import portalazy.torch

Contender = Callable[[], Sequence[Tensor]]
# A peer's ways to run one row, by label. Each function compiles what it needs, and returns a contender that is warm.
Ways = dict[str, Callable[[], Contender]]

PEERS = {"pykeops": "PyKeOps", "torch": "torch", "compile": "`torch.compile`", "flash": "flash-sinkhorn"}
_PACKAGES = {"pykeops": "pykeops", "torch": "torch", "compile": "torch", "flash": "flash_sinkhorn"}

# Values in a chunk: those to try on a CPU, and those on a GPU. Each size is another compile for `torch.compile`.
_EAGER_CHUNKS = (2**17, 2**18, 2**19, 2**20, 2**22, 2**24), (2**22, 2**25, 2**28)
_COMPILED_CHUNKS = (2**19, 2**22), (2**28,)
_INDEXED_IN_32_BITS = 2**30  # Triton's kernels over more pairs than this count in 64 bits.
_CACHED_COLUMNS = 2**22  # Pairs in a chunk of a few rows, whose columns then stay in a CPU's cache.
_FEW_ROWS = 20_000  # PyKeOps gives a GPU a thread for each row, unless it is told to cut the columns too.

_COMPILER_OPTIONS = {
    "cpp.enable_floating_point_contract_flag": "fast",  # Fused multiply-adds, which portalazy uses too.
    "assert_indirect_indexing": False,
    "max_autotune_pointwise": True,  # Triton tries more block sizes,
    "autotune_local_cache": False,  # and does not trust a choice that was timed on a busy GPU.
}
# Else the compiler stores a value that is used twice, for every pair.
_RECOMPUTING = {"realize_reads_threshold": 100, "realize_opcount_threshold": 1000}


def is_installed(peer: str) -> bool:
    return importlib.util.find_spec(_PACKAGES[peer]) is not None


def timed(contender: Contender) -> tuple[float, Sequence[Tensor]]:
    _synchronise()
    start = time.perf_counter()
    results = contender()
    _synchronise()
    return time.perf_counter() - start, results


def seconds(contender: Contender) -> float:
    return timed(contender)[0]


def _synchronise() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def warm(contender: Contender) -> Contender:
    contender()
    return contender


def compiled(function: Callable[..., Any], recomputes: bool = False) -> Callable[..., Any]:
    """The function under `torch.compile`.

    With `fullgraph`, the compiler raises where it would fall back to eager torch.
    """
    options = _COMPILER_OPTIONS | (_RECOMPUTING if recomputes else {})
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def keops_tensor() -> Any:
    import pykeops.torch

    pykeops.set_verbose(False)
    return pykeops.torch.LazyTensor


def _with_gradients(workload: Workload, data: Data, result: Tensor) -> list[Tensor]:
    if not workload.differentiated:
        return [result]
    inputs = [data[name] for name in workload.differentiated]
    return [result.detach(), *torch.autograd.grad(result, inputs, data["seed"])]


def _lazy(lazy: Any, workload: Workload, data: Data) -> list[Tensor]:
    return _with_gradients(workload, data, workload.lazy(lazy, data))


def lazily(workload: Workload, data: Data) -> Contender:
    return partial(_lazy, portalazy.torch.LazyTensor, workload, data)


def keops_ways(workload: Workload, data: Data) -> Ways:
    def make(**options: str) -> Contender:
        def run(data: Data) -> list[Tensor]:
            return _with_gradients(workload, data, workload.peers.keops(lazy, data, **options))

        lazy = keops_tensor()
        # Its kernels serve any size, and a call at the full one can take many seconds.
        run(data | {name: data[name][:64] for name in ("x", "y", "b", "seed") if name in data})
        return partial(run, data)

    if workload.peers.keops is None:
        return {}
    splits_columns = data["x"].is_cuda and workload.peers.is_sum and len(data["x"]) < _FEW_ROWS
    return {"default": make} | ({"GPU_2D": partial(make, backend="GPU_2D")} if splits_columns else {})


def pairs(data: Data) -> int:
    return data["x"].shape[:-1].numel() * data["y"].shape[-2]


def _cuts_columns(workload: Workload, data: Data) -> bool:
    """Whether dense torch chunks the columns, because a chunk of rows would spend most of its time reading them."""
    return workload.peers.is_sum and not workload.differentiated and len(data["y"]) > 16 * len(data["x"])


def _chunks(workload: Workload, data: Data, values: int) -> Iterator[Data]:
    """The data in chunks whose largest temporary has about this many values."""
    names = ("y", "b") if _cuts_columns(workload, data) else (*workload.row_inputs, "seed")
    length = _chunk_length(workload, data, values)
    for start in range(0, len(data[names[0]]), length):
        yield data | {name: data[name][start : start + length] for name in names if name in data}


def _chunk_length(workload: Workload, data: Data, values: int) -> int:
    count = len(data["y" if _cuts_columns(workload, data) else "x"])
    most = min(count, max(1, values * count // (pairs(data) * workload.width)))
    # Even chunks, where a divisor is near, spare the compiler a second shape.
    return next((length for length in range(most, most // 2, -1) if count % length == 0), most)


def _whole(workload: Workload, data: Data, spelling: Spelling) -> list[Tensor]:
    return _with_gradients(workload, data, spelling.compute(spelling.prepare(data)))


def in_chunks(workload: Workload, data: Data, spelling: Spelling, values: int) -> list[Tensor]:
    """Run and differentiate a dense spelling chunk by chunk, which keeps torch's temporaries in cache and within
    memory.
    """
    prepared = spelling.prepare(data)
    leaves = {name: array.detach().requires_grad_() for name, array in prepared.items() if array.requires_grad}
    parts = []
    for chunk in _chunks(workload, prepared | leaves, values):
        part = spelling.compute(chunk)
        if leaves:
            part.backward(chunk["seed"])
        parts.append(part.detach())
    result = torch.stack(parts).sum(0) if _cuts_columns(workload, data) else torch.cat(parts)
    if not leaves:
        return [result]
    outputs, adjoints = [prepared[name] for name in leaves], [leaf.grad for leaf in leaves.values()]
    return [result, *torch.autograd.grad(outputs, [data[name] for name in workload.differentiated], adjoints)]


def by_coordinate(points: Tensor) -> Tensor:
    """The same points, stored as a contiguous (D, N) array. This is not timed, since a user could keep them so."""
    return points.mT.contiguous().mT


def _laid_out(data: Data, spelling: Spelling) -> Data:
    if not spelling.by_coordinate:
        return data
    return data | {name: by_coordinate(data[name].detach()).requires_grad_(data[name].requires_grad) for name in "xy"}


def _dense_ways(workload: Workload, data: Data, spelling: Spelling, sizes: Iterable[int], compiles: bool) -> Ways:
    """A way to run the spelling for each chunk size in `sizes`."""

    def make(values: int) -> Contender:
        way = (
            spelling._replace(compute=compiled(spelling.compute, recomputes=not spelling.is_chunked))
            if compiles
            else spelling
        )
        arguments = workload, _laid_out(data, spelling), way
        contender = partial(_whole, *arguments) if values >= total else partial(in_chunks, *arguments, values)
        return warm(contender) if compiles else contender

    total, axis = pairs(data) * workload.width, "columns" if _cuts_columns(workload, data) else "rows"
    labels = {
        "whole" if values >= total else f"{_chunk_length(workload, data, values):,} {axis} a chunk": values
        for values in sizes
    }
    return {f"{spelling.label}, {label}": partial(make, values) for label, values in labels.items()}


def eager_ways(workload: Workload, data: Data) -> Ways:
    ways: Ways = {}
    for spelling in workload.peers.eager:
        sizes = _EAGER_CHUNKS[data["x"].is_cuda] if spelling.is_chunked else [pairs(data)]
        ways |= _dense_ways(workload, data, spelling, sizes, compiles=False)
    return ways


def compiled_ways(workload: Workload, data: Data) -> Ways:
    ways: Ways = {}
    on_gpu = data["x"].is_cuda
    for spelling in (each for each in workload.peers.compiled if not (on_gpu and each.is_for_cpu)):
        sizes = _COMPILED_CHUNKS[on_gpu] if spelling.is_chunked else (pairs(data),)
        if spelling.by_coordinate and not spelling.is_chunked:
            sizes += (_INDEXED_IN_32_BITS,) if on_gpu else (_CACHED_COLUMNS,) * _cuts_columns(workload, data)
        ways |= _dense_ways(workload, data, spelling, sizes, compiles=True)
    return ways


WAYS = {"pykeops": keops_ways, "torch": eager_ways, "compile": compiled_ways}
