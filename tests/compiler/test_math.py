"""The kernels' math library, against references in higher precision. `pytest -s` prints the measured errors."""

import re
from functools import cache

import mpmath
import numpy as np
import pytest

from portalazy._compiler.codegen.mathlib import definitions
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.planning.dialect import CPU, CUDA, OPENCL
from portalazy._compiler.planning.target import Entry, Source
from portalazy.backends import opencl
from portalazy.backends.cpu import CpuBackend, zig
from portalazy.backends.cuda import nvrtc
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
    "sqrt_estimate": (np.sqrt, (0, 4), 1.5),
    "rsqrt_estimate": (lambda x: np.where(x == 0, 0, 1 / np.sqrt(x)), (0, 4), 1.5),
    "reciprocal_estimate": (lambda x: 1 / x, (-4, 4), 1),
    "div_estimate": (np.divide, (-4, 4), 1),
    "log_estimate": (np.log, (0, 3), 4.5),
    "fmod": (np.fmod, (-50, 50), 0),
    "exp2": (np.exp2, (-3, 3), 3.2),
    "exp2_nonpositive": (np.exp2, (-3, 0), 3.2),
    "expm1": (np.expm1, (-3, 3), 2.5),
    "log": (np.log, (0, 3), 1.5),
    "log1p": (np.log1p, (-1, 2), 2),
    "sin": (np.sin, (-7, 7), 3),
    "cos": (np.cos, (-7, 7), 3),
    "asin": (np.arcsin, (-1, 1), 3),
    "acos": (np.arccos, (-1, 1), 2),
    "atan": (np.arctan, (-3, 3), 2.5),
    "atan2": (np.arctan2, (-3, 3), 3),
    "pow": (np.power, (-4, 4), 32),
    "tanh": (np.tanh, (-3, 3), 3.5),
    "erf": (precise_erf, (-6.5, 6.5), 2),
}
ARGUMENTS = {"fma": "xyx", "fmod": "xy", "atan2": "xy", "pow": "xy", "div_estimate": "xy"}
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
        # In float32 these are all the multiples of pi / 2 that the fast path handles.
        quarter_turns = np.arange(2 * part) if real is np.float32 else np.rint(spread(0, 30))
        hard_x = hard_y = quarter_turns * (np.pi / 2)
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
    """Infinite for a wrong NaN, infinity or sign."""
    info = np.finfo(found.dtype)
    with np.errstate(all="ignore"):
        rounded = exact.astype(found.dtype)
        unit = np.ldexp(np.longdouble(1), np.maximum(np.frexp(exact)[1] - 1, info.minexp) - info.nmant)
        # An overflow is the next value after the largest.
        beyond = np.ldexp(np.longdouble(1), info.maxexp)
        errors = np.abs(np.clip(found.astype(np.longdouble), -beyond, beyond) - np.clip(exact, -beyond, beyond)) / unit
    errors[((exact == 0) | np.isinf(exact)) & (found != rounded)] = np.inf
    errors[np.isnan(found) | (np.signbit(found) != np.signbit(exact))] = np.inf
    return np.where(np.isnan(exact), np.where(np.isnan(found), 0, np.inf), errors)


def kernel_source(dialect, software, dtype, lanes, body, needed):
    """One kernel, whose group g runs `body` on the g-th vector of each row of `in` and `out`."""
    c_type = dtype.c_name(lanes)
    parameters = [f"GLOBAL const {dtype.c_name()}* in", f"GLOBAL {dtype.c_name()}* out"]
    lines = [
        render(dialect.template, "prelude", lanes=lanes, float64=dtype is DType.FLOAT64),
        definitions(needed, dialect, software),
        f"typedef struct __attribute__((packed)) {{ {c_type} value; }} unaligned;",
        f"#define AT(array, row) ((GLOBAL unaligned*)(array + (row) * {COUNT}))[GROUP_ID].value",
        render(dialect.template, "kernel", entry=ENTRY, parameters=parameters),
        "{",
        *body,
        "}",
        render(dialect.template, "epilogue", entries=[ENTRY]),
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


def check_library(outputs, dtype, software, ignored=()):
    if np.finfo(np.longdouble).nmant <= np.finfo(dtype.label).nmant:
        pytest.skip("NumPy has no more precise type here to compute references in")
    failures = []
    for (name, (_, _, allowed)), found in zip(FUNCTIONS.items(), outputs, strict=True):
        if name in ignored:
            continue
        errors = ulp_errors(found, reference(name, dtype))
        if not software or name.startswith("exp2"):  # A built-in may flush a subnormal argument to either zero.
            errors[(found == 0) & (np.abs(reference(name, dtype)) < np.finfo(found.dtype).tiny)] = 0
        worst = errors.argmax()
        print(f"{dtype.label} {name} {errors[worst]:.2f} ulp")
        if not errors[worst] <= (allowed if software or allowed < 1 else BUILTIN_ULP.get(name, 4)):
            x, y = samples(name, dtype)[:, worst]
            failures.append(f"{name}({x!r}, {y!r}) = {found[worst]!r}, off by {errors[worst]:.2f} ulp")
    assert not failures, "\n".join(failures)


@pytest.fixture
def backend(request, missing):
    if request.param == "pocl":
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
    outputs = run(backend, source, lanes, library_inputs(dtype), len(FUNCTIONS))
    # PoCL 3.1's own vector sin and cos get a small float32 wrong when another lane is huge.
    check_library(outputs, dtype, software, ignored=("sin", "cos") if lanes > 1 and not software else ())


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("root", ["sqrt", "rsqrt"])
def test_twice_a_root_and_the_forms_without_a_guard(root, dtype):
    """A form without its guard has the same bits wherever it gives a number."""
    names = [f"twice_{root}", f"twice_{root}_bare", f"{root}_estimate", f"{root}_bare"]
    body = [f"AT(out, {k}) = {name}_{dtype.c_name(8)}(AT(in, 0));" for k, name in enumerate(names)]
    source = kernel_source(CPU, True, dtype, 8, body, [(name, dtype, 8) for name in names])
    inputs = np.ascontiguousarray(samples(names[2], dtype))
    found = run(CpuBackend(), source, 8, inputs, len(names))
    error = ulp_errors(found[0], 2 * reference(names[2], dtype)).max()
    print(f"{dtype.label} {names[0]} {error:.2f} ulp")
    assert error <= 2.5
    is_ordinary = (inputs[0] > 0) & np.isfinite(inputs[0])
    for guarded, bare in found.reshape(2, 2, -1):
        assert ((guarded == bare) | (np.isnan(bare) & ~is_ordinary)).all()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("backend", ["pocl"], indirect=True)
def test_opencl_text_needs_no_processor_builtins(backend, dtype):
    hidden = "".join(f"#undef __{macro}__\n" for macro in ("AVX512DQ", "SSE4_1", "x86_64", "aarch64"))
    source = Source(hidden + library_source(OPENCL, True, dtype, 8).text, (ENTRY,))
    check_library(run(backend, source, 8, library_inputs(dtype), len(FUNCTIONS)), dtype, software=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("backend", ["native", "haswell", "x86-64", "pocl"], indirect=True)
def test_exp2_keeps_the_promises_that_softmax_relies_on(backend, dtype):
    info = np.finfo(dtype.label)
    whole = np.resize(np.arange(info.minexp + 1, info.maxexp), COUNT)
    below_zero = -np.geomspace(1e-30, 1, COUNT)
    underflowing = np.linspace(info.minexp - info.nmant - 2, info.minexp + 1, COUNT)
    top = np.resize([np.nextafter(info.dtype.type(info.maxexp), 0), info.maxexp], COUNT)
    inputs = np.array([whole, below_zero, underflowing, top], info.dtype)
    body = [f"AT(out, {row}) = exp2_{dtype.c_name(16)}(AT(in, {row}));" for row in range(4)]
    source = kernel_source(backend.dialect, True, dtype, 16, body, [("exp2", dtype, 16)])
    powers, up_to_one, small, large = run(backend, source, 16, inputs, 4)
    np.testing.assert_array_equal(powers, np.ldexp(1.0, whole))
    assert up_to_one.max() <= 1
    assert np.all((small == 0) | (small >= info.tiny))
    assert np.isfinite(large[0])
    assert large[1] == np.inf


@pytest.mark.parametrize(
    ("backend", "software", "lanes"),
    [("native", True, 1), ("native", True, 16), ("x86-64", True, 2), ("pocl", True, 16), ("pocl", False, 4)],
    indirect=["backend"],
)
def test_any_sees_each_lane(backend, software, lanes):
    x = (np.random.default_rng(0).random((1, COUNT)) < 0.5 / lanes).astype(np.float32)
    body = [f"AT(out, 0) = any_{DType.BOOL.c_name(lanes)}(AT(in, 0) > 0);"]
    source = kernel_source(backend.dialect, software, DType.FLOAT32, lanes, body, [("any", DType.BOOL, lanes)])
    found = run(backend, source, lanes, x, 1)
    np.testing.assert_array_equal(found[0, ::lanes], x.reshape(-1, lanes).max(1))


@pytest.mark.parametrize("dtype", FLOATS)
def test_cuda_text_compiles(dtype, missing):
    try:
        nvrtc.version()
    except (ImportError, RuntimeError):
        missing("no NVRTC")
    assert nvrtc.compile_source(library_source(CUDA, False, dtype, 1).text, 90).startswith(b"\x7fELF")


def test_opencl_text_for_nvidia_compiles_to_its_instructions():
    names = ("exp2", "sqrt_estimate", "rsqrt_estimate", "reciprocal_estimate", "log_of_rounded")
    library = definitions([(name, DType.FLOAT32, 1) for name in names], OPENCL, False)
    calls = "".join(f"p[{k}] = {name}_float(p[{k}]);" for k, name in enumerate(names))
    prelude = render("dialects/opencl", "prelude", lanes=1, float64=False)
    text = f"{prelude}#define fabs __builtin_fabsf\n{library}__kernel void k(__global float* p) {{ {calls} }}"
    flags = ("-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "--target=nvptx64-nvidia-nvcl", "-O2", "-S", "-", "-o", "-")
    ptx = zig._zig("clang", *flags, text=text)
    assert set(re.findall(r"(\w+)\.approx\.ftz", ptx)) == {"ex2", "sqrt", "rsqrt", "rcp", "lg2"}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("lanes", [1, 4])
def test_cpu_text_links_against_nothing_on_arm(dtype, lanes, tmp_path):
    compiled, library = str(tmp_path / "kernel.o"), tmp_path / "kernel.so"
    flags = (*zig._FLAGS, "--target=aarch64-linux-gnu", "-fPIC")
    # Only the library and a kernel's body: the epilogue belongs to the backend.
    text = library_source(CPU, True, dtype, lanes).text.split("typedef union")[0]
    zig._zig("clang", *flags, "-c", "-", "-o", compiled, text=text.replace("static __attribute__((noinline)) ", ""))
    zig._zig("ld.lld", "-shared", "--no-undefined", compiled, "-o", str(library))
    assert ENTRY.name.encode() in library.read_bytes()


@pytest.mark.parametrize("backend", ["native", "pocl"], indirect=True)
def test_scalars_and_vectors_of_both_types_share_a_source(backend):
    needed = [(name, dtype, lanes) for name in FUNCTIONS for dtype in DType if dtype.is_float for lanes in (1, 4)]
    body = ["AT(out, 0) = sin_double4(AT(in, 0)) + fmod_float(7, 4);"]
    x = np.geomspace(1, 1e20, COUNT)[None]
    found = run(backend, kernel_source(backend.dialect, True, DType.FLOAT64, 4, body, needed), 4, x, 1)
    np.testing.assert_allclose(found, np.sin(x) + 3, rtol=1e-15)


@pytest.mark.parametrize(("dialect", "software"), [(OPENCL, True), (OPENCL, False), (CUDA, False)])
def test_float32_text_has_no_float64(dialect, software):
    text = definitions([(name, DType.FLOAT32, 1) for name in FUNCTIONS], dialect, software)
    assert "double" not in text
    numbers = re.findall(r"(?<![\w.])\d[\w.]*(?:[-+]\d+f?)?", text)
    assert [number for number in numbers if re.fullmatch(r"\d+[.e][\d.e+-]*", number)] == []


def test_only_what_is_needed_is_defined_and_in_one_order():
    needed = [("tanh", DType.FLOAT32, 8), ("expm1", DType.FLOAT32, 8), ("sqrt", DType.FLOAT64, 1)]
    text = definitions(needed, CPU, True)
    assert text == definitions(needed[::-1] * 2, CPU, True)
    helpers = ["clamp", "copysign", "expm1", "expm1_series", "fabs", "fma"]
    expected = [*(f"{name}_float8" for name in helpers), "sqrt_double", "tanh_float8"]
    assert sorted(re.findall(r"^INLINE \w+ (\w+)", text, re.MULTILINE)) == sorted(expected)


@pytest.mark.parametrize(("name", "dtype"), [("gamma", DType.FLOAT32), ("log", DType.INT64), ("any", DType.FLOAT32)])
def test_an_unknown_function_is_named(name, dtype):
    with pytest.raises(ValueError, match=f"no {name} for {dtype.label}"):
        definitions([(name, dtype, 1)], CPU, True)
