"""Checks that a device which lacks a feature either gives the right answer, or raises an error that says what to do."""

import re
from collections.abc import Iterator
from dataclasses import replace
from types import SimpleNamespace

import torch

import portalazy
from portalazy.backends.opencl.driver import OpenClBackend
from portalazy.torch import LazyTensor


def _error(device: OpenClBackend, dtype: torch.dtype, table_rows: int = 2) -> float:
    """The largest error in a sum of lookups and in its table's gradient, which needs atomics."""
    table = torch.rand(table_rows, 3, dtype=dtype, requires_grad=True)
    i, j = torch.arange(5) % 2, torch.arange(4) % 3
    with portalazy.use(device):
        ours = portalazy.lookup(table, LazyTensor(i[:, None, None]), LazyTensor(j[None, :, None])).square().sum(dim=1)
        (gradient,) = torch.autograd.grad(ours.sum(), table)
    dense = table[i[:, None], j].square().sum(1, keepdim=True)
    return max((ours - dense).abs().max().item(), (gradient - torch.autograd.grad(dense.sum(), table)[0]).abs().max())


def _without(device: OpenClBackend, extension: str) -> OpenClBackend:
    """A variant of the device that refuses the kernels which need this OpenCL extension."""
    real, lesser = device._device, device.variant()
    sizes = {name: getattr(real, name) for name in ("max_work_group_size", "max_work_item_sizes")}
    extensions = real.extensions.replace(extension, "")
    pretended = SimpleNamespace(extensions=extensions, **sizes)

    def compile_or_refuse(source):
        lesser._device = pretended if extension in source.text else real
        return OpenClBackend.compile(lesser, source)

    lesser.compile = compile_or_refuse
    return lesser


def faults(device: OpenClBackend) -> Iterator[str]:
    """A line for each limitation that is handled wrongly. `device` is Oclgrind's, which has no float atomics."""
    assert "float_atomics" not in device._device.extensions

    def limited(**changes: object) -> OpenClBackend:
        return device.variant(limits=replace(device.limits, **changes))

    single, double, no_atomics = torch.float32, torch.float64, _without(device, "cl_khr_int64_base_atomics")
    for name, arguments, refusal in (
        ("no float atomics", (device, double), ""),
        ("no float64, in float32", (limited(float64=False), single), ""),
        ("no float64", (limited(float64=False), double), r"TypeError.*no float64.*use\('cpu'\)"),
        ("no 64-bit atomics", (no_atomics, double), r"TypeError.*no 64-bit atomics.*use\('cpu'\)"),
        ("1 KB of local memory", (limited(local_bytes=1024, constant_bytes=0), single), ""),
        ("small allocations", (limited(max_allocation=512), single), ""),
        ("a table beyond them", (limited(max_allocation=512), single, 100), ""),
        ("no room for one entry", (limited(max_allocation=4), single), r"MemoryError.*use\('cpu'\)"),
    ):
        try:
            error = _error(*arguments)
        except Exception as raised:
            if not (refusal and re.match(refusal, repr(raised).replace("\\", ""))):
                yield f"with {name}: {raised!r}"
        else:
            if refusal or not error < 1e-5:
                yield f"with {name}: no refusal, and an error of {error:.1e}"
