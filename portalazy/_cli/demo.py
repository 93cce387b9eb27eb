"""`portalazy demo`: a Gaussian kernel sum over more pairs than memory could hold, checked on sample rows."""

import argparse
import contextlib
import sys
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.devices.explicit import use
from portalazy._runtime.tolerance import tolerance

_BANDWIDTH = 0.5
_SAMPLE_ROWS = 32
_TOLERANCE = 1e-5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=_positive, default=100_000, help="points in each cloud (default: 100000)")
    parser.add_argument("--device", help="a name from `portalazy devices` (default: the automatic choice)")


def run(arguments: argparse.Namespace) -> int:
    size = arguments.size
    random = np.random.default_rng(0)
    x, y = random.random((2, size, 3), dtype=np.float32)
    b = random.random((size, 1), dtype=np.float32)

    with use(arguments.device) if arguments.device else contextlib.nullcontext(), tolerance(0):
        print(f"formula  a_i = sum_j exp(-|x_i - y_j|^2 / (2 s^2)) b_j over {size:,} x {size:,} pairs, in float32")
        terms = _terms(x, y, b)
        device = backend(terms.explain("sum", dim=1).device)
        print(f"device   {device.name} ({device.description})", flush=True)
        start = time.perf_counter()
        result = terms.sum(dim=1)
        seconds = time.perf_counter() - start
    print(f"time     {seconds:.2f} s with any compiling, {size**2 / seconds / 1e9:.2f} billion pairs a second")

    rows = np.linspace(0, size - 1, min(size, _SAMPLE_ROWS)).astype(int)
    expected = _reference(x[rows], y, b)
    error = np.linalg.norm(result[rows] - expected) / np.linalg.norm(expected)
    print(f"error    {error:.1e}, relative to float64 on {len(rows)} rows")
    if error <= _TOLERANCE:  # False for NaN.
        return 0
    print(f"portalazy demo: the error on {device.name} is above {_TOLERANCE}. Please report this.", file=sys.stderr)
    return 1


def _terms(x: NDArray[Any], y: NDArray[Any], b: NDArray[Any]) -> Any:
    from portalazy.numpy import LazyTensor  # The other commands do without the compiler.

    x_i, y_j, b_j = LazyTensor(x[:, None, :]), LazyTensor(y[None, :, :]), LazyTensor(b[None, :, :])
    return (-((x_i - y_j) ** 2).sum(-1) / (2 * _BANDWIDTH**2)).exp() * b_j


def _reference(x: NDArray[Any], y: NDArray[Any], b: NDArray[Any]) -> NDArray[np.float64]:
    y = y.astype(np.float64)
    return np.array([np.exp(-((row - y) ** 2).sum(-1) / (2 * _BANDWIDTH**2)) @ b for row in x])


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)
