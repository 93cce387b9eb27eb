"""The cases of `portalazy conformance --tiles`, for register tiles and tensor cores, which are off by default."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from portalazy.backends.interface import Backend
from portalazy.conformance import reductions, sparsity
from portalazy.conformance.cases import Case
from portalazy.conformance.operations import column, dot, parameter, row, sqdist
from portalazy.conformance.records import Formula, Input
from portalazy.conformance.subjects import Subject


def _layer(matrix: Tensor, vector: Tensor) -> Tensor:
    return (torch.unflatten(matrix, -1, (-1, vector.shape[-1])) * vector[..., None, :]).sum(-1)


_VALUES = Input("reduced", width=40, special=False)
_ATTEND = replace(reductions.SOFTMAX, inputs=(_VALUES,))
_MULTIPLY = replace(reductions.MATMUL, inputs=(replace(_VALUES, low=-1, width=150, lazy=False),))

# No width is a multiple of a tensor-core fragment's. Some exceed what fits in local memory at once, or in registers.
_SCORES = Formula("dot products of 36", (row(-1, 1, 36), column(-1, 1, 36)), lambda x, y: x | y, dot)
_FAR = Formula(
    "a Gaussian in 70 dimensions, far from the origin",
    (row(100, 100.25, 70), column(100, 100.25, 70)),
    lambda x, y: (-x.sqdist(y)).exp(),
    lambda x, y: (-sqdist(x, y)).exp(),
)
_COSTS = Formula(
    "costs in 20 dimensions",
    (row(-1, 1, 20), column(-1, 1, 20), Input("reduced")),
    lambda x, y, g: g - x.sqdist(y) / 3,
    lambda x, y, g: g - sqdist(x, y) / 3,
)
_SEVERAL = Formula(
    "a dot product, a distance and a sum of sizes",
    (row(-1, 1, 24), column(-1, 1, 24), column(-1, 1, 24), parameter(0, 1, 24, special=False)),
    lambda x, y, z, p: ((x * p) | y) - x.sqdist(z) / 8 - (x - y).abs().sum(-1) / 8,
    lambda x, y, z, p: dot(x * p, y) - sqdist(x, z) / 8 - (x - y).abs().sum(-1, keepdim=True) / 8,
    order=1,
)
_LONG = Formula(
    "distances in 600 dimensions", (row(0, 1, 600), column(0, 1, 600)), lambda x, y: x.sqdist(y), sqdist, order=1
)
_EXACT = Formula(
    "distances in 40 dimensions",
    (row(-1, 1, 40, coarse=True), column(-1, 1, 40, coarse=True)),
    lambda x, y: x.sqdist(y),
    sqdist,
    order=1,
)
_LEVEL = Formula(
    "terms of one size",
    (row(1, 1.1), column(1, 1.1, 20)),
    lambda x, y: x * y[0] * y,
    lambda x, y: x * y[..., :1] * y,
    order=0,
)

_NETWORK = Formula(
    "a network with layers of 34 and 17",
    (row(-1, 1, 3), column(-1, 1, 3), parameter(-1, 1, 34 * 3, special=False), parameter(-0.5, 0.5, 17 * 34)),
    lambda x, y, first, second: second.matvecmult(first.matvecmult(x - y).tanh()),
    lambda x, y, first, second: _layer(second, _layer(first, x - y).tanh()),
)

_SUBJECTS = (
    (_ATTEND, _SCORES, "batched", "j"),
    (_MULTIPLY, _FAR, "unbatched", "j"),
    (reductions.WEIGHTED_LOGSUMEXP, _COSTS, "broadcast", "i"),
    (reductions.LOGSUMEXP, _SEVERAL, "unbatched", "j"),
    (reductions.SUM, _LONG, "unbatched", "i"),
    (reductions.KMIN_ARGKMIN, _EXACT, "unbatched", "j"),
    (sparsity.with_mask(sparsity.ranges, _ATTEND), replace(_SCORES, order=1), "unbatched", "j"),
    (sparsity.with_mask(sparsity.band_or_segments, reductions.SUM), replace(_FAR, order=1), "batched", "i"),
)
# Only tensor cores change how a network is computed.
_NETWORK_SUBJECTS = (
    (reductions.SUM, _NETWORK, "batched", "j"),
    (sparsity.with_mask(sparsity.ranges, reductions.LOGSUMEXP), replace(_NETWORK, order=1), "unbatched", "i"),
)


def variants(device: Backend) -> Iterator[Backend]:
    """The device in each matrix-product mode that it supports. An OpenCL device that is a CPU gets a GPU's plans."""
    limits = device.limits
    if not (device.runs_in_process or limits.is_gpu):
        limits = replace(limits, is_gpu=True, simd_bytes=0, local_bytes=min(limits.local_bytes, 32 * 1024))
    for mode in ("plain", "tensor")[: limits.is_gpu + limits.tensor_cores]:
        yield device.variant(limits, policy=device.policy._replace(matmul_mode=mode))


def family(device: Backend) -> str:
    return "tensor cores" if device.policy.matmul_mode == "tensor" else "register tiles"


def cases(device: Backend) -> list[Case]:
    found = [
        Case(
            Subject(family(device), f"{reduction.name} of {formula.name}", (formula,), reduction),
            "float32",
            batch,
            axis,
            "planned",
            2,
        )
        for reduction, formula, batch, axis in _SUBJECTS + _NETWORK_SUBJECTS * (device.policy.matmul_mode == "tensor")
    ]
    long = Subject(family(device), "sum of many terms of one size", (_LEVEL,), reductions.SUM, ((2, 20_003),))
    found.append(Case(long, "float32", "unbatched", "j", "planned", 0))
    if device.limits.float64 and device.policy.matmul_mode == "plain":
        found += [replace(case, dtype="float64", order=1) for case in found[:2]]
    return found
