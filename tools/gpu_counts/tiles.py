"""The registers, memory and tensor core instructions of the kernels that have tiles."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from portalazy._compiler.planning.dialect import CUDA, Dialect
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.target import Limits, Policy
from portalazy._compiler.planning.tensor_layers import TensorLayersPlan
from portalazy.torch import Vi, Vj
from tools.gpu_counts.listings import listings
from tools.ports import gpus
from tools.ports.recording import kernels_of

GPUS = {gpu.name: gpu for gpu in (replace(gpus.NVIDIA, name="sm_80"), gpus.NVIDIA, *gpus.OPENCL)}
_MODES = {"plain": Policy("plain"), "tensor": Policy("tensor"), "TF32": Policy("tensor", tf32=True)}


def _points(width: int, dtype: torch.dtype, tracked: bool) -> torch.Tensor:
    return torch.zeros(200, width, dtype=dtype, requires_grad=tracked)


def _attention(width: int, dtype: torch.dtype = torch.float32, tracked: bool = False) -> Any:
    x, y, b = (_points(width, dtype, tracked) for _ in range(3))
    return ((Vi(x) | Vj(y)) / 8).sumsoftmaxweight(Vj(b), dim=1)


def _distances(width: int, tracked: bool = False) -> Any:
    return Vi(_points(width, torch.float32, tracked)).sqdist(Vj(_points(width, torch.float32, tracked)))


def _network() -> Any:
    first, second, last = torch.nn.Linear(3, 32), torch.nn.Linear(32, 32), torch.nn.Linear(32, 1)
    points = _points(3, torch.float32, False)
    return last(second(first((Vi(points) - Vj(points)).abs()).relu()).relu()).sum(dim=1)


WORKLOADS: dict[str, Callable[[], Any]] = {
    "knn128": lambda: _distances(128).argKmin(10, dim=1),
    "attention64": lambda: _attention(64),
    "attention64, float16": lambda: _attention(64, torch.float16),
    "attention128, bfloat16": lambda: _attention(128, torch.bfloat16),
    "attention64, gradients": lambda: _attention(64, tracked=True).sum().backward(),
    "logsumexp64, gradients": lambda: (-_distances(64, True)).logsumexp(dim=1).sum().backward(),
    "Gaussian 1024 @ 256": lambda: (-_distances(1024)).exp() @ _points(256, torch.float32, False),
    "mlp": _network,
    "mlp, gradients": lambda: _network().sum().backward(),
}


def sources(name: str, limits: Limits, policy: Policy, dialect: Dialect = CUDA) -> list[str]:
    """Those of a workload's kernels that have tiles; the forward one is left out where it has gradients."""
    kernels = kernels_of(WORKLOADS[name], dialect, limits, policy=policy._replace(is_never_cut=True))
    texts = [kernel.lowered.source.text for kernel in kernels if isinstance(kernel.plan, TiledPlan | TensorLayersPlan)]
    return texts[name.endswith("gradients") :]


def _resources(text: str, gpu: gpus.Gpu) -> tuple[object, ...]:
    if gpu.dialect != CUDA:
        return *gpu.compile(text)["fold"], "-"
    instructions, _, usage = listings(text, gpu)["fold"]
    return *usage, sum(each.opcode.startswith("HMMA") for each in instructions)


def print_table(names: Sequence[str], gpu_names: Sequence[str]) -> None:
    print("| Kernel | For | Tiles | Registers | Scratch bytes | Local bytes | HMMA |\n" + "|---" * 7 + "|")
    for name in names:
        for gpu in map(GPUS.__getitem__, gpu_names):
            modes: dict[str, str] = {}  # The first that gives each text.
            for mode, policy in _MODES.items():
                for text in sources(name, gpu.limits, policy, gpu.dialect):
                    modes.setdefault(text, mode)
            for text, mode in modes.items():
                cells = (name, gpu.name, mode, *map(str, _resources(text, gpu)))
                print(f"| {' | '.join(cells)} |", flush=True)
