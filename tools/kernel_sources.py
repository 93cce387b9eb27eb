"""Writes the source of every conformance case and benchmark row to a folder, for each kind of device. Nothing compiles.

Run it before and after a change, and compare the folders with `diff -r`: that shows which kernels the change touches.
"""

import argparse
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from portalazy._compiler.planning.dialect import CPU, CUDA, OPENCL, Dialect
from portalazy._compiler.planning.target import Limits, PlanOverrides, Policy
from portalazy.conformance import cases, tiles
from portalazy.conformance.observations import observe
from portalazy.conformance.trials import Trial, order_of
from tools.ports import benchmark_rows, covering, gpus
from tools.ports.recording import Recorder, kernels_of

_CPU = Limits(
    is_gpu=False,
    compute_units=2,
    simd_bytes=64,
    max_group_size=1,
    local_bytes=0,
    argument_bytes=4096,
    max_allocation=2**40,
    float64=True,
    workers=2,
)
_AMD, _H100 = gpus.OPENCL[0].limits, gpus.NVIDIA.limits
TARGETS = {
    "cpu": (CPU, _CPU, "off"),
    "opencl-cpu": (OPENCL, replace(gpus.SMALLEST, is_gpu=False, simd_bytes=32), "off"),
    "opencl-gpu": (OPENCL, _AMD, "off"),
    "cuda": (CUDA, _H100, "off"),
    "opencl-gpu-plain": (OPENCL, _AMD, "plain"),
    "cuda-plain": (CUDA, _H100, "plain"),
    "cuda-tensor": (CUDA, _H100, "tensor"),
}


def _run(case: cases.Case) -> None:
    trial = Trial(11, max(14, case.subject.reduction.fewest), order_of(case), splits=2, strips=2)
    list(observe(case, trial, torch.device("cpu"), 0))


def _works(
    dialect: Dialect, limits: Limits, policy: Policy
) -> Iterator[tuple[str, Callable[[], object], PlanOverrides]]:
    """A device with register tiles or tensor cores gets only the cases that have long sums."""
    has_tiles = policy.matmul_mode != "off"
    for case in tiles.cases(Recorder(dialect, limits, PlanOverrides(), policy)) if has_tiles else cases.pairwise(True):
        yield f"case {case}", partial(_run, case), case.overrides
    if not has_tiles:
        for scene in covering.SCENES if limits.is_gpu else covering.CPU_SCENES:
            yield f"scene {scene.name}", partial(scene.compute, True), scene.overrides
        for name, work in benchmark_rows.rows(sweeps=False):
            yield f"row {name}", work, PlanOverrides()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.kernel_sources", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--only", default="", help="a regular expression for the names of cases, scenes and rows")
    parser.add_argument("--every", type=int, default=1, help="take every n-th of them")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(1)
    for target in options.targets:
        (folder := options.folder / target).mkdir(parents=True, exist_ok=True)
        dialect, limits, matmul_mode = TARGETS[target]
        policy = Policy(matmul_mode)
        works = [work for work in _works(dialect, limits, policy) if re.search(options.only, work[0])][:: options.every]
        for name, work, overrides in works:
            torch.manual_seed(0)
            stem = re.sub(r"\W+", "_", name).strip("_")
            for number, kernel in enumerate(kernels_of(work, dialect, limits, overrides, policy)):
                (folder / f"{stem}.{number}.c").write_text(kernel.lowered.source.text)
                if dialect != CPU and number < 2:
                    (folder / f"{stem}.{number}.resumable.c").write_text(kernel.lowered.resumable().source.text)
        print(f"{target}: {len(list(folder.iterdir()))} sources", flush=True)


if __name__ == "__main__":
    main()
