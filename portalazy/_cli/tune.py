"""`portalazy tune`: find the fastest plans for a program's kernels on this machine, and keep them."""

import argparse
from dataclasses import asdict
from functools import partial

import numpy as np

from portalazy._cli.run import execute
from portalazy._runtime.devices import discovery, explicit
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.strategies.autotune import Finding, tuning
from portalazy.numpy import Vi, Vj


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="default: the first GPU, or else cpu")
    parser.add_argument("script", nargs="?", help="a program whose kernels to tune; default: a few common ones")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the program's own")


def run(arguments: argparse.Namespace) -> int:
    everything = map(discovery.backend, discovery.devices())
    device = discovery.backend(arguments.device) if arguments.device else explicit.selected()
    device = device or next((each for each in everything if each.limits.is_gpu), discovery.backend("cpu"))
    if isinstance(device, DeviceSet):
        raise ValueError(f"PORTALAZY_DEVICE names {device.name}. Tune one device at a time, with --device.")
    findings: list[Finding] = []

    def report(finding: Finding) -> None:
        findings.append(finding)
        print(_line(finding), flush=True)

    print(f"device   {device.name} ({device.description})")
    # Not a `with`, which the program's threads would not see.
    start, status = partial(explicit.use, tuning(device, report)), 0
    if arguments.script:
        status = execute([arguments.script, *arguments.arguments], False, start)
    else:
        start()
        _common_kernels(50_000 if device.limits.is_gpu else 5_000)
        if device.limits.is_gpu:
            _wide_kernels(16_384)
    faster = sum(finding.gain > 1 for finding in findings)
    print(f"stored   faster plans for {faster} of {len(findings)} kernels that were large enough to time")
    return status


def _line(finding: Finding) -> str:
    call, choices = (
        finding.call,
        {name: value for name, value in asdict(finding.overrides).items() if value is not None},
    )
    kinds = ", ".join(dict.fromkeys(type(fold.monoid).__name__ for fold in call.program.folds)) or "Scatter"
    outcome = f"{finding.gain:.2f}x with {', '.join(f'{name}={value}' for name, value in choices.items())}"
    return f"kernel   {kinds} of {call.rows} x {call.columns}: {outcome if choices else 'the plan stands'}"


def _common_kernels(points: int) -> None:
    random = np.random.default_rng(0)
    for width in (2, 3):
        x, y, b = (random.standard_normal((points, each), np.float32) for each in (width, width, 1))
        distances = Vi(x).sqdist(Vj(y))
        (-distances / 0.5).exp() @ b
        (Vj(b) - distances / 0.5).logsumexp(dim=1)
        distances.argmin(dim=1)


def _wide_kernels(points: int) -> None:
    x, y, b = np.random.default_rng(0).standard_normal((3, points, 64), np.float32)
    ((Vi(x) | Vj(y)) / 8).sumsoftmaxweight(Vj(b), dim=1)
    (-Vi(x).sqdist(Vj(y)) / 64).exp() @ b
    Vi(x).sqdist(Vj(y)).argKmin(10, dim=1)
