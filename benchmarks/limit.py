"""The lower bound on a row's time that follows from the device's rate of multiply-adds."""

from functools import partial

import torch
from contenders import seconds
from races import on
from workloads import Work

from portalazy.torch import Vi, Vj

_CHAINS, _LINKS = 6, 48
# In multiply-adds: a CPU's polynomial has degree 5, and a GPU has an eighth as many exponential units as multipliers.
_CPU_EXPONENTIAL, _GPU_EXPONENTIAL = 5, 8


def multiply_adds_per_second(device: str, tensors: str, points: int | None = None) -> float:
    """The device's best rate, measured with a kernel that has nothing but independent chains of multiply-adds."""
    points = points or (4096 if tensors == "cpu" else 131_072)
    x, y = torch.rand(points, _CHAINS).to(tensors), torch.rand(points, 1).to(tensors)
    value, y_j = Vi(x), Vj(y)
    for _ in range(_LINKS):
        value = value * y_j + y_j
    contender = partial(on, device, lambda: [value.sum(dim=1)])
    return points**2 * _CHAINS * _LINKS / min(seconds(contender) for _ in range(30))


def multiply_adds(work: Work, on_gpu: bool) -> float:
    """The cost of one pair, in multiply-adds.

    A GPU computes exponentials and roots in parallel with its products. A CPU's roots are not counted.
    """
    if on_gpu:
        return max(work.products, _GPU_EXPONENTIAL * (work.exponentials + work.roots))
    return work.products + _CPU_EXPONENTIAL * work.exponentials
