"""The kernels' math library: the C text of the functions that a source calls, and of nothing else.

Each function is a `<%def>` in templates/math/, written once for every type and lane count. It calls another as
`${lib.fma}(a, b, c)`, which prints that function's name and notes that it must be defined first.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from fractions import Fraction
from functools import cache

import numpy as np

from portalazy._compiler.codegen.avx512 import Avx512
from portalazy._compiler.codegen.tree.expr import MathFunction
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.ops import SCALE
from portalazy._compiler.planning.dialect import Dialect
from portalazy.templates import render

_BESSEL = "i0 i1 iv i0e i1e ive j0 j1 jv y0 y1 k0 k1 k0e k1e"
_BESSEL_SERIES = "near_i near_j near_k near_y far_i far_k real_h imag_h"
_CONTENTS = {
    "math/basic": "any fma fabs copysign clamp floor rint sqrt rsqrt upper_bits",
    "math/relu": "relu",
    "math/exponential": "exp2 exp2_nonpositive scaled_exp2 scaled_exp2_nonpositive unless_vanishing expm1 tanh erf",
    "math/logarithm": "log log1p pow split_exponent",
    "math/estimates": "sqrt_estimate rsqrt_estimate reciprocal_estimate div_estimate log_estimate log_of_rounded "
    "sqrt_flushed rsqrt_flushed reciprocal_flushed log_flushed log2_flushed "
    "twice_sqrt twice_rsqrt sqrt_bare rsqrt_bare twice_sqrt_bare twice_rsqrt_bare reciprocal_bare",
    "math/remainder": "fmod fmod_slow fmod_lane",
    "math/trigonometry": "sin cos turned_sin reduce_huge asin acos asin_folded atan atan2",
    "math/constants": "exp2_series expm1_series log_series log1p_series sin_series cos_series "
    "asin_series atan_series erf_series erfc_series",
}
# GPUs compute these with our own code too: their languages lack most of them, or set no bound on their errors.
_EVERYWHERE = {
    "math/error_function": "erfc erfcx ndtr log_ndtr inverse_erfcx gaussian precise_exp exp_of_parts",
    "math/gamma": "lgamma digamma zeta positive_zeta whole_power",
    "math/bessel": " ".join(f"bessel_{name}" for name in _BESSEL.split()),
    "math/special_constants": "erfcx_series lgamma_series stirling_series digamma_series far_digamma_series "
    + " ".join(f"{name}{order}_series" for name in _BESSEL_SERIES.split() for order in (0, 1)),
    "math/bits": "popcount",
    "math/random": "random_bits",
}
_TEMPLATE_OF = {name: template for template, names in (_CONTENTS | _EVERYWHERE).items() for name in names.split()}
_OPERAND_TYPES = {"any": DType.BOOL, "popcount": DType.INT64, "random_bits": DType.INT64}  # All others take floats.
_GPU_ESTIMATES = {"exp2", "exp2_nonpositive", *_CONTENTS["math/estimates"].split()}

_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")
_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_TURNS_PER_RADIAN = Fraction(  # 1 / (2 pi), to 1200 bits.
    int(
        "28be60db9391054a7f09d5f47d4d377036d8a5664f10e4107f9458eaf7aef1586dc91b8e909374b801924bba827464873f87"
        "7ac72c4a69cfba208d7d4baed1213a671c09ad17df904e64758e60d4ce7d272117e2ef7e4a0ec7fe25fff7816603fbcbc462"
        "d6829b47db4d9fb3c9f2c26dd3d18fd9a797fa8b5d49eeb1faf97c5ecf41ce7de294a4ba9afed7ec47e357421580cc11bf1e",
        16,
    ),
    2**1200,
)


def definitions(
    needed: Iterable[MathFunction], dialect: Dialect, software: bool, not_inlined: Collection[MathFunction] = ()
) -> str:
    """C text, to follow the dialect's prelude, that defines `<function>_<type>` for everything `needed`.

    `software` selects our own vectorised code, for CPUs; without it the functions are a GPU's instructions, and the
    language's built-ins.
    """
    texts: dict[MathFunction, str] = {}

    def define(function: MathFunction) -> None:
        if function not in texts:
            text, callees = _definition(function, dialect, software, function not in not_inlined)
            for callee in callees:
                define(callee)
            texts[function] = text

    for function in sorted(needed):
        define(function)
    return "\n".join(texts.values())


@cache
def _definition(
    function: MathFunction, dialect: Dialect, software: bool, may_inline: bool
) -> tuple[str, tuple[MathFunction, ...]]:
    """One function's text, and the functions that it calls."""
    name, dtype, lanes = function
    if name not in _TEMPLATE_OF or not (dtype is _OPERAND_TYPES[name] if name in _OPERAND_TYPES else dtype.is_float):
        raise ValueError(f"The math library has no {name} for {dtype.label}")
    spelling = _Spelling(dtype, lanes)
    names = spelling.names() | {"dialect": dialect, "software": software}
    names |= {"inline": "INLINE", "static": "static"} if may_inline else {"inline": "NOINLINE", "static": "NOINLINE"}
    if not software:
        names["static"] = names["inline"]  # CUDA would take a plain static function for the host's.
    if software or name in ("any", "relu") or _TEMPLATE_OF[name] in _EVERYWHERE:
        text = render(_TEMPLATE_OF[name], name, **names)
    elif name in _GPU_ESTIMATES:
        text = render("math/gpu_estimates", name, **names)
    else:
        text = render("math/builtin", function=name, **names)
    return text.strip() + "\n", tuple(spelling.callees)


class _Library:
    """The functions of one type. `lib.name` and `lib["name"]` give a function's C name, and add it to `callees`."""

    def __init__(self, dtype: DType, lanes: int, callees: list[MathFunction]) -> None:
        self._dtype, self._lanes, self._callees = dtype, lanes, callees

    def __getitem__(self, name: str) -> str:
        self._callees.append(MathFunction(name, self._dtype, self._lanes))
        return f"{name}_{self._dtype.c_name(self._lanes)}"

    def __getattr__(self, name: str) -> str:
        return self[name]


class _Spelling:
    """How C writes the types, constants and functions of one float type at one lane count."""

    def __init__(self, dtype: DType, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        self.callees: list[MathFunction] = []  # What the template has called so far.
        self._library = _Library(dtype, lanes, self.callees)

    @property
    def wide(self) -> bool:
        return self.dtype is DType.FLOAT64

    def names(self) -> dict[str, object]:
        """The names that the templates can use."""
        integer = DType.INT64 if self.wide else DType.INT32
        fraction_bits = 52 if self.wide else 23
        return {
            "T": self.dtype.c_name(self.lanes),
            "S": self.dtype.c_name(),  # One lane of T.
            "I": integer.c_name(self.lanes),  # The integers, and the masks, as wide as T.
            "as_I": "as_" + integer.c_name(self.lanes).replace("i64", "long"),
            "lib": self._library,
            "scalar_lib": _Library(self.dtype, 1, self.callees),
            "lanes": self.lanes,
            "size": self.dtype.size,
            "wide": self.wide,
            "fraction_bits": fraction_bits,
            # sin and cos reduce an angle quickly while it is under 2 ** turn_bits quarter turns.
            "turn_bits": 26 if self.wide else 13,
            "bias": 1023 if self.wide else 127,
            # Adding this rounds a small number to a whole one, which then stands in the low bits of the sum.
            "rounder": 1.5 * 2**fraction_bits,
            "half_pi": _HALF_PI,
            "turns_per_radian": _TURNS_PER_RADIAN,
            "ln2": _LN2,
            "scale": SCALE,
            "real": self.real,
            "bits": self.bits,
            "split": self.split,
            "any_lane": self.any_lane,
            "series": self.series,
            "avx512": Avx512(self.dtype, self.lanes),
        }

    def real(self, value: float | Fraction) -> str:
        return repr(float(value)) if self.wide else str(np.float32(float(value))) + "f"

    def bits(self, value: float) -> str:
        """The integer constant with the bits of a positive `value`."""
        return f"{np.float64(value).view(np.int64):#x}L" if self.wide else f"{np.float32(value).view(np.int32):#x}"

    def split(self, value: Fraction, count: int, digits: int) -> list[str]:
        """Constants that add up to `value`. All but the last have `digits` bits, to make short products exact."""
        found = []
        for _ in range(count - 1):
            unit = Fraction(2) ** (math.frexp(value)[1] - digits)
            found.append(round(value / unit) * unit)
            value -= found[-1]
        return [self.real(part) for part in (*found, value)]

    def any_lane(self, mask: str) -> str:
        if self.lanes == 1:
            return mask
        narrow = f"convert_int{self.lanes}({mask})" if self.wide else mask
        return f"{_Library(DType.BOOL, self.lanes, self.callees).any}({narrow})"

    def series(
        self, name: str, meaning: str, float32: Sequence[float], float64: Sequence[float] = (), is_scaled: bool = False
    ) -> str:
        """A function that evaluates a polynomial, given from the highest power down.

        If it `is_scaled` it also takes a constant factor, which the compiler folds into the coefficients.
        """
        first, *rest = (self.real(each) + " * scale" * is_scaled for each in (float64 if self.wide else float32))
        c_type = self.dtype.c_name(self.lanes)
        parameters = f"{c_type} x" + f", {self.dtype.c_name()} scale" * is_scaled
        steps = "".join(f"    p = {self._library.fma}(p, x, {coefficient});\n" for coefficient in rest)
        head = f"/* {meaning} */\nINLINE {c_type} {name}_series_{c_type}({parameters})\n"
        return f"{head}{{\n    {c_type} p = {first};\n{steps}    return p;\n}}\n"
