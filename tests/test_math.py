"""The kernels' math library, against references in higher precision. `pytest -s` prints the measured errors."""

import ctypes
import re
import shutil
import subprocess
from functools import cache

import mpmath
import numpy as np
import pytest

from portalazy._compiler.dtypes import DType
from portalazy._compiler.lowering.mathlib import definitions
from portalazy._compiler.target import Entry, Source
from portalazy.backends import zig
from portalazy.backends.cpu import CpuBackend
from portalazy.templates import render

FLOATS = [pytest.param(dtype, id=dtype.label) for dtype in (DType.FLOAT32, DType.FLOAT64)]
COUNT = 1 << 15
ENTRY = Entry("evaluate", "PP", 1)


def precise_erf(x):
    with mpmath.workprec(80):
        values = [mpmath.erf(float(value)) for value in np.clip(x, -10, 10)]
        high = np.array([float(value) for value in values], x.dtype)
        return np.copysign(high + [float(value - float(value)) for value in values], x)


# The reference, the range that gets dense samples, and the largest error of our own code in ulp.
FUNCTIONS = {
    "fma": (lambda x, y: x * y + x, (1, 2), 1.5),
    "fabs": (np.fabs, (-2, 2), 0),
    "floor": (np.floor, (-9, 9), 0),
    "rint": (np.rint, (-9, 9), 0),
    "sqrt": (np.sqrt, (0, 4), 0.501),
    "rsqrt": (lambda x: 1 / np.sqrt(x), (0, 4), 1.5),
    "fmod": (np.fmod, (-50, 50), 0),
    "exp2": (np.exp2, (-3, 3), 3),
    "exp2_nonpositive": (np.exp2, (-3, 0), 3),
    "expm1": (np.expm1, (-3, 3), 2.5),
    "log": (np.log, (0, 3), 1.5),
    "log1p": (np.log1p, (-1, 2), 2),
    "sin": (np.sin, (-7, 7), 3),
    "cos": (np.cos, (-7, 7), 3),
    "asin": (np.arcsin, (-1, 1), 3),
    "acos": (np.arccos, (-1, 1), 2),
    "atan": (np.arctan, (-3, 3), 2.5),
    "atan2": (np.arctan2, (-3, 3), 3),
    "pow": (np.power, (-4, 4), 48),
    "tanh": (np.tanh, (-3, 3), 3.5),
    "erf": (precise_erf, (-6.5, 6.5), 2),
}
ARGUMENTS = {"fma": "xyx", "fmod": "xy", "atan2": "xy", "pow": "xy"}
# What the OpenCL specification allows the built-ins, where that is more.
BUILTIN_ULP = {"pow": 16, "erf": 16, "atan2": 6, "atan": 5, "tanh": 5}


def special_values(real):
    info = np.finfo(real)
    whole = 2.0**info.nmant
    sizes = [0, info.smallest_subnormal, info.tiny / 3, info.tiny, 0.5, 1 - info.epsneg, 1, 1 + info.eps, 1.5, 2, 2.5]
    sizes += [3, whole / 2 + 0.5, whole - 0.5, whole + 1, 2 * whole, info.maxexp, info.max, np.inf, np.nan]
    return np.array(sizes + [-size for size in sizes], real)


@cache
def samples(name, dtype):
    """x and y: all pairs of special values, then dense, logarithmic and hard samples."""
    real, rng, part = np.dtype(dtype.label).type, np.random.default_rng(0), COUNT // 8
    info = np.finfo(real)

    def spread(low, high):
        return rng.choice([-1, 1], part) * np.exp2(rng.uniform(low, high, part))

    def general():
        anywhere = spread(info.minexp - info.nmant, info.maxexp)
        return np.concatenate([rng.uniform(*FUNCTIONS[name][1], 2 * part), anywhere, spread(-30, 30), spread(-2, 11)])

    x, y = general(), general()
    hard_x, hard_y = np.copysign(1 + spread(-info.nmant, -1), spread(0, 1)), spread(-4, 4)
    if name in ("sin", "cos"):
        hard_x = np.rint(spread(0, info.nmant // 2 + 4)) * (np.pi / 2)
        # The values of each type that come closest to a multiple of pi / 2.
        hard_x[0] = 16367173 * 2.0**72 if real is np.float32 else 6381956970095103 * 2.0**797
    elif name == "fmod":
        hard_y = spread(info.minexp - 5, info.maxexp - 30).astype(real)
        hard_x = hard_y * np.rint(spread(0, info.nmant // 2 + 3))
    elif name == "pow":
        hard_x = np.abs(np.concatenate([hard_x, spread(-1, 1), spread(info.minexp - 20, info.maxexp)])[::3])
        hard_y = rng.uniform(info.minexp, info.maxexp, part) / np.log2(hard_x)
        y[:part] = np.rint(8 * y[:part])
    elif name in ("floor", "rint"):
        hard_x = np.rint(spread(0, info.nmant + 2)) / 2
    pairs = np.meshgrid(special_values(real), special_values(real))
    x, y = (np.concatenate([a.ravel(), b, c]) for a, b, c in zip(pairs, (x, y), (hard_x, hard_y), strict=True))
    if name == "exp2_nonpositive":
        x = -np.abs(x)
    if name == "fma":  # Without cancellation, underflow or overflow, where fusing would change the answer.
        x, y = np.copysign(np.clip(np.abs(x), 1e-9, 1e9), x), np.clip(np.abs(y), 1e-9, 1e9)
    return np.resize(np.stack([x, y], 1), (COUNT, 2)).T.astype(real)


@cache
def reference(name, dtype):
    x, y = samples(name, dtype).astype(np.longdouble)
    with np.errstate(all="ignore"):
        return FUNCTIONS[name][0](*((x, y) if name in ARGUMENTS else (x,)))


def ulp_errors(found, exact):
    """Infinite for a wrong NaN, infinity or sign. Results below 1.5 times the smallest normal may be zero."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        unit = np.ldexp(np.longdouble(1), np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
        # An overflow is the next value after the largest.
        beyond = np.ldexp(np.longdouble(1), info.maxexp)
        errors = np.abs(np.clip(found.astype(np.longdouble), -beyond, beyond) - np.clip(exact, -beyond, beyond)) / unit
    errors[(found == 0) & (np.abs(exact) < 1.5 * info.tiny)] = 0
    errors[((exact == 0) | np.isinf(exact)) & (found != rounded)] = np.inf
    errors[np.isnan(found) | (np.signbit(found) != np.signbit(exact))] = np.inf
    return np.where(np.isnan(exact), np.where(np.isnan(found), 0, np.inf), errors)


def kernel_source(dialect, software, dtype, lanes, body, needed):
    """One kernel, whose group g runs `body` on the g-th vector of each row of `in` and `out`."""
    c_type = dtype.c_name(lanes)
    parameters = [f"GLOBAL const {dtype.c_name()}* in", f"GLOBAL {dtype.c_name()}* out"]
    lines = [
        render(dialect, "prelude", lanes=lanes, float64=dtype is DType.FLOAT64),
        definitions(needed, dialect, software),
        f"typedef struct __attribute__((packed)) {{ {c_type} value; }} unaligned;",
        f"#define AT(array, row) ((GLOBAL unaligned*)(array + (row) * {COUNT}))[GROUP_ID].value",
        render(dialect, "kernel", entry=ENTRY, parameters=parameters),
        "{",
        *body,
        "}",
        render(dialect, "epilogue", entries=[ENTRY]),
    ]
    return Source("\n".join(lines), (ENTRY,))


def library_source(dialect, software, dtype, lanes):
    """Function k reads rows 2k and 2k + 1 and writes row k."""
    body = []
    for k, name in enumerate(FUNCTIONS):
        arguments = ", ".join(f"AT(in, {2 * k + 'xy'.index(letter)})" for letter in ARGUMENTS.get(name, "x"))
        body.append(f"AT(out, {k}) = {name}_{dtype.c_name(lanes)}({arguments});")
    return kernel_source(dialect, software, dtype, lanes, body, [(name, dtype, lanes) for name in FUNCTIONS])


def library_inputs(dtype):
    with np.errstate(all="ignore"):
        return np.concatenate([samples(name, dtype) for name in FUNCTIONS])


def run(backend, source, lanes, inputs, rows):
    kernel = backend.compile(source)[ENTRY.name]
    with backend.queue() as queue:
        out = queue.allocate((rows, COUNT), inputs.dtype.name)
        queue.launch(kernel, COUNT // lanes, [queue.read(inputs), out], 0)
        return queue.fetch(out)


def check_library(outputs, dtype, software):
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype.label).nmant:
        pytest.skip("NumPy has no more precise type here to compute references in")
    failures = []
    for (name, (_, _, allowed)), found in zip(FUNCTIONS.items(), outputs, strict=True):
        errors = ulp_errors(found, reference(name, dtype))
        worst = errors.argmax()
        print(f"{dtype.label} {name} {errors[worst]:.2f} ulp")
        if not errors[worst] <= (allowed if software or allowed < 1 else BUILTIN_ULP.get(name, 4)):
            x, y = samples(name, dtype)[:, worst]
            failures.append(f"{name}({x!r}, {y!r}) = {found[worst]!r}, off by {errors[worst]:.2f} ulp")
    assert not failures, "\n".join(failures)


@pytest.fixture
def backend(request, missing):
    if request.param == "pocl":
        from portalazy.backends import opencl

        return next((found for found in opencl.discover() if not found.limits.is_gpu), None) or missing("no PoCL")
    feature = {"haswell": "avx2", "x86-64": "sse2"}.get(request.param)
    if feature and feature not in zig.toolchain().features:
        pytest.skip(f"this processor cannot run code for {request.param}")
    return CpuBackend(request.param)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("backend", "software", "lanes"),
    [
        *[("native", True, lanes) for lanes in (1, 2, 8, 16)],
        *[("haswell", True, lanes) for lanes in (1, 8)],
        *[("x86-64", True, lanes) for lanes in (1, 4)],
        *[("pocl", True, lanes) for lanes in (1, 16)],
        *[("pocl", False, lanes) for lanes in (1, 4)],
    ],
    indirect=["backend"],
)
def test_every_function_over_its_whole_range(backend, software, lanes, dtype):
    source = library_source(backend.dialect, software, dtype, lanes)
    check_library(run(backend, source, lanes, library_inputs(dtype), len(FUNCTIONS)), dtype, software)
