"""Checks kernels for devices and systems that this machine lacks. The tests run a small part of this."""

import argparse
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import portalazy
from portalazy.conformance import cases
from portalazy.conformance.checks import _judge, check
from portalazy.conformance.observations import observe
from portalazy.conformance.outcomes import Outcome
from portalazy.conformance.report import failure_lines
from portalazy.conformance.trials import Trial, order_of
from tools.ports import benchmark_rows, covering, foreign, gpus, limited, oclgrind, sorting
from tools.ports.recording import kernels_of

Faults = Iterator[str]


def _cases(float64: bool, options: argparse.Namespace) -> list[cases.Case]:
    """Some of the quick conformance cases, with first derivatives.

    Long sums are left out: they would simulate for hours.
    """
    short = [case for case in cases.pairwise(float64, options.seed) if not case.subject.sizes]
    able = [replace(case, order=1) for case in short if float64 or not case.subject.needs_float64]
    return able[:: options.every] if options.every else []


def _trial(case: cases.Case) -> Trial:
    return Trial(11, max(14, case.subject.reduction.fewest), order_of(case), splits=2, strips=2)


def _gpus(options: argparse.Namespace) -> list[gpus.Gpu]:
    return [gpu for gpu in (*gpus.OPENCL, gpus.NVIDIA) if gpu.name in options.gpus]


def _benchmarks(options: argparse.Namespace) -> Faults:
    """Print the resources of each benchmark kernel on each GPU. Scratch memory counts as a fault."""
    print("| Kernel | GPU | Registers | Scratch | Workspace | Local memory |\n|---|---|---|---|---|---|")
    seen = set()
    for name, work in benchmark_rows.rows(sweeps=True):
        for gpu in _gpus(options):
            for number, (plan, lowered, *_) in enumerate(kernels_of(work, gpu.dialect, gpu.limits), 1):
                if (gpu.name, lowered.source) in seen:
                    continue
                seen.add((gpu.name, lowered.source))
                usage = gpu.compile(lowered.source.text)
                fold, workspace = usage["fold"], lowered.workspace_bytes // plan.group_size
                cells = f"{name} {number}", gpu.name, fold.registers, fold.scratch, workspace, fold.local
                print(f"| {' | '.join(map(str, cells))} |", flush=True)
                yield from (f"{name} on {gpu.name}: {fault}" for fault in gpu.faults(usage, may_use_scratch=False))
    print("\nRegisters are of 32 bits. Scratch and workspace are bytes for a work-item, and local memory for a group.")


def _compile(options: argparse.Namespace) -> Faults:
    """Compile the covering set and the conformance cases for each GPU."""
    for gpu in _gpus(options):
        float64, count = gpu.limits.float64, 0
        works = [(scene.name, partial(scene.compute, float64), scene.overrides) for scene in covering.SCENES]
        for case in _cases(float64, options):
            work = partial(lambda case: list(observe(case, _trial(case), torch.device("cpu"), 0)), case)
            works.append((str(case), work, case.overrides))
        for position, (name, work, overrides) in enumerate(works):
            for kernel in kernels_of(work, gpu.dialect, gpu.limits, overrides):
                for lowered in (kernel.lowered, *[kernel.lowered.resumable()] * (position < len(covering.SCENES))):
                    count += 1
                    try:
                        faults = gpu.faults(gpu.compile(lowered.source.text), may_use_scratch=True)
                    except RuntimeError as error:
                        faults = [str(error)]
                    yield from (f"{name} on {gpu.name}: {fault}" for fault in faults)
        texts = sorting.source_texts(gpu.dialect, gpu.limits)
        usage = {name: each for text in texts for name, each in gpu.compile(text).items()}
        yield from (f"sorting on {gpu.name}: {fault}" for fault in gpu.faults(usage, False, expected="partition"))
        print(f"{gpu.name}: compiled {count + len(texts)} sources", flush=True)


def _oclgrind(options: argparse.Namespace) -> Faults:
    """Run the cases under Oclgrind.

    Its check for uninitialised values crashes on some shuffles of vectors. Such a case runs again without that check.
    """
    chosen = (f"--every={options.every}", f"--seed={options.seed}", f"--group-size={options.group_size}")
    runs = [(options.first, sys.maxsize, True)]
    while runs:
        first, end, is_strict = runs.pop()
        arguments = ["-m", "tools.ports", "inside-oclgrind", *chosen, f"--first={first}", f"--end={end}"]
        status, output, log = oclgrind.run_python(arguments, uninitialised=is_strict)
        yield from re.findall(r"(?m)^FAULT (.*)", output)
        if log:
            yield f"Oclgrind logged:\n{log[:4000]}"
        started = re.findall(r"(?m)^case (\d+): (.*)", output)
        if "Oclgrind: ran" in output:
            print(f"Oclgrind: ran {len(started)} conformance cases from number {first}", flush=True)
        elif started and is_strict and status < 0:
            number, name = int(started[-1][0]), started[-1][1]
            print(f"Oclgrind: ran {len(started) - 1} cases; uninitialised values go unchecked in {name}", flush=True)
            runs += [(number + 1, end, True), (number, number + 1, False)]
        else:
            yield f"Oclgrind ended with status {status}:\n{output[-2000:]}"


def _inside_oclgrind(options: argparse.Namespace) -> Faults:
    device, chosen = oclgrind.simulated_gpu(options.group_size), _cases(True, options)
    if not options.first:
        yield from (fault for scene in covering.SCENES for fault in covering.failures(scene, device))
        yield from sorting.failures(device)
        yield from limited.faults(device)
    for number, case in list(enumerate(chosen))[options.first : options.end]:
        print(f"case {number}: {case}", flush=True)
        outcome, trial = Outcome(device.name, case.subject.family, str(case)), _trial(case)
        with portalazy.use(device.variant(overrides=replace(case.overrides, splits=2, strips=2))):
            _judge(case, trial, torch.device("cpu"), 0, outcome)
        yield from failure_lines(outcome)
    print("Oclgrind: ran to the end")


def _systems(options: argparse.Namespace) -> Faults:
    """Run the covering set and the conformance cases as each other system's machine code."""
    chosen = _cases(True, options)
    for name in foreign.SYSTEMS:
        with foreign.ForeignCpu(name) as device:
            faults = [fault for scene in covering.CPU_SCENES for fault in covering.failures(scene, device)]
            faults += sorting.failures(device)
            faults += [line for case in chosen for line in failure_lines(check(case, device))]
        yield from (f"{name}: {fault}" for fault in faults)
        print(f"{name}: ran {len(covering.CPU_SCENES)} scenes and {len(chosen)} conformance cases", flush=True)


_PARTS: dict[str, Callable[[argparse.Namespace], Faults]] = {
    "benchmarks": _benchmarks,
    "compile": _compile,
    "oclgrind": _oclgrind,
    "systems": _systems,
}


def main() -> int:
    names, parts = [gpu.name for gpu in (*gpus.OPENCL, gpus.NVIDIA)], _PARTS | {"inside-oclgrind": _inside_oclgrind}
    parser = argparse.ArgumentParser(prog="python -m tools.ports", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(_PARTS)}")
    parser.add_argument("--gpus", nargs="+", choices=names, default=names)
    parser.add_argument("--every", type=int, default=1, help="take every n-th conformance case, or none for 0")
    parser.add_argument("--seed", type=int, default=0, help="another gives another cover of the cases")
    parser.add_argument("--group-size", type=int, default=256, help="the most on Oclgrind; 32 is quicker")
    parser.add_argument("--first", type=int, default=0, help="the case at which Oclgrind starts")
    parser.add_argument("--end", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    if absent := gpus.absent_packages():
        parser.error(f"first: apt-get install {' '.join(absent)}")
    warnings.filterwarnings("ignore", "Sparse")
    torch.set_num_threads(1)
    count = 0
    for part in options.parts or _PARTS:
        for fault in parts[part](options):
            count += 1
            print(f"FAULT {fault}", flush=True)
    return int(count > 0)


if __name__ == "__main__":
    sys.exit(main())
