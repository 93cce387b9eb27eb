"""The elementwise rows of the table of operations. op_facts.py describes the columns; op_table.py has the other rows.

A new operation is one row: `Op(kind, code, derivative, cost, care)`, and then whichever facts hold for it. In a
derivative, `g` is the result's adjoint and `y` is the result.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from portalazy._compiler.ir import interval_rules as rules
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node, make
from portalazy._compiler.ir.interval import Interval
from portalazy._compiler.ir.op_facts import (
    Care,
    Kind,
    Op,
    Trait,
    Zero,
    least_of_product,
    least_of_root,
    least_of_sum,
    least_operand,
    positive,
    same_sign,
)
from portalazy._compiler.ir.promotion import Operand, common_dtype, promote


def apply(name: str, *operands: Operand) -> Node:
    """The operation on operands promoted to one type. Width 1 broadcasts."""
    kind = ELEMENTWISE_OPS[name].kind
    conditions = {Kind.LOGIC: len(operands), Kind.CHOICE: 1}.get(kind, 0)
    least = {Kind.REAL: DType.FLOAT32, Kind.LOGIC: DType.BOOL, Kind.CHOICE: DType.BOOL}.get(kind, DType.INT64)
    dtype = common_dtype(operands[conditions:], least)
    args = (*map(_condition, operands[:conditions]), *(promote(value, dtype) for value in operands[conditions:]))
    return make(name, args, DType.BOOL if kind is Kind.COMPARISON else dtype, common_width(*args))


def common_width(*nodes: Node) -> int:
    """The width that the nodes broadcast to."""
    widths = {node.width for node in nodes} - {1}
    if len(widths) > 1:
        listed = " and ".join(str(node.width) for node in nodes)
        raise ValueError(f"Cannot combine vectors of lengths {listed}: the last axes must be equal, or 1.")
    return widths.pop() if widths else 1


def _condition(operand: Operand) -> Node:
    if isinstance(operand, Node) and operand.dtype == DType.BOOL:
        return operand
    found = operand.dtype.label if isinstance(operand, Node) else "a number"
    raise TypeError(f"Expected a condition, but got {found}. Make one with a comparison, such as `x != 0`.")


add, sub, mul, div, neg, square = (partial(apply, name) for name in ("add", "sub", "mul", "div", "neg", "square"))
lt, le, eq, ne, both, either = (partial(apply, name) for name in ("lt", "le", "eq", "ne", "and", "or"))
where, exp, log = (partial(apply, name) for name in ("where", "exp", "log"))


def _shared_at_ties(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The derivative of `minimum` and `maximum`. Equal operands get half of the adjoint each, as in torch."""
    share = where(eq(a, b), mul(g, 0.5), g)
    return where(both(eq(y, b), ne(a, b)), 0, share), where(both(eq(y, a), ne(a, b)), 0, share)


def _clamp_derivative(g: Node, y: Node, x: Node, low: Node, high: Node) -> tuple[Node, Node, Node]:
    inside, below = both(le(low, x), le(x, high)), both(lt(x, low), lt(low, high))
    return where(inside, g, 0), where(below, g, 0), where(either(lt(high, x), lt(high, low)), g, 0)


def _pow_derivative(g: Node, y: Node, x: Node, power: Node) -> tuple[Node, Node]:
    # The guards sit inside as well as outside, or the next derivative would meet 0 * inf.
    lower = apply("pow", x, where(both(eq(power, 0), eq(x, 0)), 1, sub(power, 1)))
    vanishes = both(eq(x, 0), le(0, power))
    return mul(g, where(both(eq(power, 0), ne(x, x)), 0, mul(power, lower))), mul(g, mul(y, log(where(vanishes, 1, x))))


def _atan2_derivative(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    inverse = apply("reciprocal_or_zero", add(square(a), square(b)))
    return mul(g, mul(inverse, b)), neg(mul(g, mul(inverse, a)))


def scale_for_squares(size: Node) -> Node:
    """A power of two that brings numbers of this size to where their squares neither overflow nor underflow."""
    high, low, shift = (2.0**500, 2.0**-450, 2.0**600) if size.dtype == DType.FLOAT64 else (2.0**50, 2.0**-38, 2.0**90)
    return where(lt(high, size), 1 / shift, where(lt(size, low), shift, 1.0))


def _scale_for_hypot(a: Node, b: Node) -> Node:
    return scale_for_squares(apply("maximum", apply("abs", a), apply("abs", b)))


def _hypot(a: Node, b: Node) -> Node:
    scale = _scale_for_hypot(a, b)
    length = div(apply("sqrt", add(square(mul(a, scale)), square(mul(b, scale)))), scale)
    return where(either(eq(apply("abs", a), math.inf), eq(apply("abs", b), math.inf)), math.inf, length)


def _hypot_derivative(g: Node, y: Node, a: Node, b: Node) -> tuple[Node, Node]:
    """The adjoint multiplies the finished unit vector, since multiplying it by the scale could overflow."""
    scale = _scale_for_hypot(a, b)
    inverse = apply("reciprocal_or_zero", mul(y, scale))
    return mul(g, mul(mul(a, scale), inverse)), mul(g, mul(mul(b, scale), inverse))


def _arcsine_slope(x: Node) -> Node:
    return div(1, apply("sqrt", mul(sub(1, x), add(1, x))))


def _remainder(x: Node, modulus: Node) -> Node:
    rest = apply("fmod", x, modulus)
    return where(both(ne(rest, 0), ne(lt(rest, 0), lt(modulus, 0))), add(rest, modulus), rest)


def _leading_bits(x: Node, count: int) -> Node:
    """A float32 rounded to `count` significant bits, to nearest and to even, by Veltkamp's split."""
    spread = mul(x, 2.0 ** (24 - count) + 1)
    return sub(spread, sub(spread, x))


def _to_float16(x: Node) -> Node:
    size, subnormal = apply("abs", x), mul(apply("rint", mul(x, 2.0**24)), 2.0**-24)
    finite = where(lt(size, 2.0**-14), subnormal, _leading_bits(x, 11))
    return apply("exact", where(le(65520, size), mul(x, math.inf), finite))


def _to_bfloat16(x: Node) -> Node:
    size = apply("abs", x)
    scale = where(lt(2.0**100, size), 2.0**32, 1.0)  # The split would overflow before the result does.
    subnormal = mul(mul(apply("rint", mul(mul(x, 2.0**126), 2.0**7)), 2.0**-7), 2.0**-126)
    finite = where(lt(size, 2.0**-126), subnormal, mul(_leading_bits(div(x, scale), 8), scale))
    return apply("exact", where(eq(size, math.inf), x, finite))


def _bell(x: Node, rate: float, height: float) -> Node:
    return mul(exp(mul(square(x), -rate)), height)


def _bessel_slope(family: str, order: int, y: Node, x: Node) -> Node:
    """The slope of `y`, a Bessel function of the first kind. `family` is a name with a gap for the order, as "i{}e".

    It is a mean of the neighbouring orders. The usual quotient by x would have no derivatives at 0.
    """

    def of_order(n: int) -> Node:
        return apply(f"bessel_{family.format(n)}", x) if n < 2 else apply(f"bessel_{family.format('v')}", n, x)

    above = neg(of_order(order + 1)) if family == "j{}" else of_order(order + 1)
    slope = mul(add(of_order(order - 1), above), 0.5) if order else above
    return sub(slope, mul(apply("sign", x), y)) if family == "i{}e" else slope


def _first_kind(family: str, order: int | None, **facts: Any) -> Op:
    """The row of a Bessel function of the first kind. With no `order`, a constant one above 1 is an operand."""

    def derivative(g: Node, y: Node, *operands: Node) -> tuple[Node | None, ...]:
        slope = _bessel_slope(family, int(float(operands[0].attr)) if order is None else order, y, operands[-1])
        return *[None] * (order is None), mul(g, slope)

    call = f"{family.format('v')}_{{T}}({{0}}, {{1}})" if order is None else f"{family.format(order)}_{{T}}({{0}})"
    return Op(Kind.REAL, f"bessel_{call}", derivative, 200 if order is None else 80, **facts)


def _second_kind(name: str, slope: Callable[[Node, Node], Node], interval: Callable[..., Interval]) -> Op:
    """The row of a Bessel function that is singular at 0. `slope` takes its value and its operand."""
    code, care = f"bessel_{name}_{{T}}({{0}})", (Care.RELATIVE,)
    return Op(Kind.REAL, code, lambda g, y, x: (mul(g, slope(y, x)),), 100, care, interval=interval)


SCALE = 2.0**56  # `scaled_exp(x)` is `SCALE * exp(x)`.

# Short names, for the table.
NUMERIC, REAL, COMPARISON, LOGIC, CHOICE = Kind.NUMERIC, Kind.REAL, Kind.COMPARISON, Kind.LOGIC, Kind.CHOICE
FIRST, ANY, ALL = Zero.FIRST, Zero.ANY, Zero.ALL
LINEAR, SELECTS, ROUNDS, POLYNOMIAL = Trait.LINEAR, Trait.SELECTS, Trait.ROUNDS, Trait.POLYNOMIAL
KEEPS_RELATIVE_ERROR, KEEPS_ROUNDING = Trait.KEEPS_RELATIVE_ERROR, Trait.KEEPS_ROUNDING
KEEPS_INFINITY, NEVER_UNDERFLOWS = Trait.KEEPS_INFINITY, Trait.NEVER_UNDERFLOWS
NEEDS_RANGE, ERRATIC = Trait.NEEDS_RANGE, Trait.ERRATIC
_EXP2 = Trait.EXPONENTIAL | ROUNDS | NEVER_UNDERFLOWS | POLYNOMIAL
_EDGE, _JUMP = (Care.RELATIVE,), (Care.EXACT, Care.EXACT)

# fmt: off
ELEMENTWISE_OPS: dict[str, Op] = {
    "add": Op(NUMERIC, "{0} + {1}", lambda g, y, a, b: (g, g),
              zero=ALL, sign=same_sign, least=least_of_sum, traits=LINEAR | KEEPS_ROUNDING | KEEPS_INFINITY,
              interval=rules.add),
    "sub": Op(NUMERIC, "{0} - {1}", lambda g, y, a, b: (g, neg(g)),
              zero=ALL, sign=lambda s: same_sign([s[0], -s[1]]), least=least_of_sum,
              traits=LINEAR | KEEPS_ROUNDING | KEEPS_INFINITY, interval=rules.sub),
    "mul": Op(NUMERIC, "{0} * {1}", lambda g, y, a, b: (mul(g, b), mul(g, a)),
              zero=ANY, sign=math.prod, exponent=sum, least=least_of_product,
              traits=KEEPS_RELATIVE_ERROR | KEEPS_ROUNDING | KEEPS_INFINITY, interval=rules.mul),
    "div": Op(REAL, "{0} / {1}", lambda g, y, a, b: (div(g, b), neg(mul(g, div(y, b)))), 12, (Care.LOOSE, *_EDGE),
              zero=FIRST, sign=math.prod, exponent=sum, traits=KEEPS_RELATIVE_ERROR | NEEDS_RANGE, interval=rules.div),
    "neg": Op(NUMERIC, "-{0}", lambda g, y, x: (neg(g),),
              zero=FIRST, sign=lambda s: -s[0], exponent=max, least=least_operand,
              traits=LINEAR | SELECTS | KEEPS_RELATIVE_ERROR | KEEPS_ROUNDING | KEEPS_INFINITY, interval=rules.neg),
    "square": Op(NUMERIC, "{0} * {0}", lambda g, y, x: (mul(mul(g, 2), x),),
                 zero=FIRST, sign=positive, exponent=lambda e: 2 * e[0], least=least_of_product,
                 traits=KEEPS_RELATIVE_ERROR | ROUNDS | KEEPS_INFINITY, interval=rules.square),
    "abs": Op(NUMERIC, "fabs_{T}({0})", lambda g, y, x: (mul(g, apply("sign", x)),),
              integer_code="{0} < {zero} ? -{0} : {0}",
              zero=FIRST, sign=positive, exponent=max, least=least_operand,
              traits=SELECTS | KEEPS_RELATIVE_ERROR | KEEPS_ROUNDING | KEEPS_INFINITY, interval=rules.absolute),
    "sign": Op(NUMERIC, "{0} > {zero} ? {one} : {0} < {zero} ? -{one} : {zero}", None, 4, _EDGE, zero=FIRST,
               interval=rules.monotone),
    "relu": Op(NUMERIC, "{0} < {zero} ? {zero} : {0}", lambda g, y, x: (where(le(y, 0), 0, g),),
               zero=FIRST, traits=SELECTS, interval=rules.relu),
    "minimum": Op(NUMERIC, "({0} < {1}) | ({0} != {0}) ? {0} : {1}", _shared_at_ties, 3,
                  zero=ALL, nonzero_by_sign=min, sign=same_sign, traits=SELECTS | KEEPS_ROUNDING,
                  interval=rules.minimum),
    "maximum": Op(NUMERIC, "({0} > {1}) | ({0} != {0}) ? {0} : {1}", _shared_at_ties, 3,
                  zero=ALL, nonzero_by_sign=max, sign=same_sign, traits=SELECTS | KEEPS_ROUNDING,
                  interval=rules.maximum),
    "clamp": Op(NUMERIC, lambda x, low, high: apply("minimum", high, apply("maximum", low, x)), _clamp_derivative, 6,
                nonzero_by_sign=lambda x, low, high: min(max(x, low), high), interval=rules.clamp),
    "floor": Op(NUMERIC, "floor_{T}({0})", None, 2, _JUMP, integer_code="{0}", zero=FIRST, interval=rules.whole_number),
    "rint": Op(NUMERIC, "rint_{T}({0})", None, 2, _JUMP, integer_code="{0}", zero=FIRST, interval=rules.whole_number),
    "remainder": Op(NUMERIC, _remainder, lambda g, y, x, m: (g, mul(g, apply("rint", div(sub(y, x), m)))), 30, _JUMP,
                    interval=rules.remainder),
    "sqrt": Op(REAL, "sqrt_{T}({0})", lambda g, y, x: (mul(mul(g, apply("reciprocal_or_zero", y)), 0.5),), 16, _EDGE,
               zero=FIRST, sign=same_sign, exponent=max, least=least_of_root,
               traits=KEEPS_RELATIVE_ERROR | NEEDS_RANGE, interval=rules.sqrt),
    "rsqrt": Op(REAL, "{0} == {zero} ? {zero} : rsqrt_{T}({0})",
                lambda g, y, x: (mul(mul(mul(mul(g, y), y), y), -0.5),), 28, _EDGE,
                zero=FIRST, exponent=max, traits=KEEPS_RELATIVE_ERROR | NEEDS_RANGE, interval=rules.rsqrt),
    "hypot": Op(REAL, _hypot, _hypot_derivative, 48, interval=rules.hypot),
    "pow": Op(REAL, "pow_{T}({0}, {1})", _pow_derivative, 60, (Care.RELATIVE, Care.EXACT),
              nonzero_by_sign=lambda base, exponent: base or exponent <= 0, traits=POLYNOMIAL, interval=rules.power),
    "exp": Op(REAL, lambda x: apply("exp2", mul(x, math.log2(math.e))), lambda g, y, x: (mul(g, y),), 9,
              traits=NEEDS_RANGE, interval=rules.exp),
    "expm1": Op(REAL, "expm1_{T}({0})", lambda g, y, x: (mul(g, exp(x)),), 20, zero=FIRST, traits=POLYNOMIAL,
                interval=rules.increasing()),
    "log": Op(REAL, "log_{T}({0})", lambda g, y, x: (div(g, x),), 24, _EDGE, traits=NEEDS_RANGE | POLYNOMIAL,
              interval=rules.increasing(0, keeps_sign=False)),
    "log1p": Op(REAL, "log1p_{T}({0})", lambda g, y, x: (div(g, add(1, x)),), 40, _JUMP, zero=FIRST, traits=POLYNOMIAL,
                interval=rules.increasing(-1)),
    "sin": Op(REAL, "sin_{T}({0})", lambda g, y, x: (mul(g, apply("cos", x)),), 20,
              zero=FIRST, traits=POLYNOMIAL | ERRATIC, interval=rules.wave(0.25)),
    "cos": Op(REAL, "cos_{T}({0})", lambda g, y, x: (neg(mul(g, apply("sin", x))),), 20, traits=POLYNOMIAL | ERRATIC,
              interval=rules.wave(0)),
    "asin": Op(REAL, "asin_{T}({0})", lambda g, y, x: (mul(g, _arcsine_slope(x)),), 40, _JUMP, zero=FIRST,
               interval=rules.increasing(-1, 1)),
    "acos": Op(REAL, "acos_{T}({0})", lambda g, y, x: (neg(mul(g, _arcsine_slope(x))),), 40, _JUMP,
               interval=rules.acos),
    "atan": Op(REAL, "atan_{T}({0})", lambda g, y, x: (div(g, add(1, square(x))),), 30, zero=FIRST,
               interval=rules.increasing()),
    "atan2": Op(REAL, "atan2_{T}({0}, {1})", _atan2_derivative, 40, (*_EDGE, *_EDGE), interval=rules.atan2),
    "tanh": Op(REAL, "tanh_{T}({0})", lambda g, y, x: (mul(g, sub(1, square(y))),), 30, zero=FIRST, traits=POLYNOMIAL,
               interval=rules.increasing()),
    "sigmoid": Op(REAL, lambda x: div(1, add(1, exp(neg(x)))), lambda g, y, x: (mul(g, mul(y, sub(1, y))),), 22,
                  traits=NEEDS_RANGE, interval=rules.sigmoid),
    "erf": Op(REAL, "erf_{T}({0})", lambda g, y, x: (mul(mul(g, exp(neg(square(x)))), 2 / math.sqrt(math.pi)),), 30,
              zero=FIRST, traits=POLYNOMIAL, interval=rules.increasing()),
    "erfc": Op(REAL, "erfc_{T}({0})", lambda g, y, x: (mul(g, _bell(x, 1, -2 / math.sqrt(math.pi))),), 60,
               traits=POLYNOMIAL, interval=rules.decreasing(is_finite=True)),
    "erfcx": Op(REAL, "erfcx_{T}({0})", lambda g, y, x: (mul(g, sub(mul(mul(x, y), 2), 2 / math.sqrt(math.pi))),), 45,
                traits=POLYNOMIAL, interval=rules.decreasing()),
    "ndtr": Op(REAL, "ndtr_{T}({0})", lambda g, y, x: (mul(g, _bell(x, 0.5, 1 / math.sqrt(math.tau))),), 60,
               traits=POLYNOMIAL, interval=rules.sigmoid),
    "log_ndtr": Op(REAL, "log_ndtr_{T}({0})", lambda g, y, x: (mul(g, apply("log_ndtr_slope", x)),), 100,
                   traits=POLYNOMIAL, interval=rules.log_ndtr),
    # The normal density over its integral. It has a rule of its own, since erfcx overflows where the slope vanishes.
    "log_ndtr_slope": Op(REAL, lambda x: div(math.sqrt(2 / math.pi), apply("erfcx", mul(x, -math.sqrt(0.5)))),
                         lambda g, y, x: (neg(mul(g, mul(y, add(x, y)))),), 60, interval=rules.decreasing()),
    "lgamma": Op(REAL, "lgamma_{T}({0})", lambda g, y, x: (mul(g, apply("digamma", x)),), 70, _JUMP,
                 interval=rules.lgamma),
    "digamma": Op(REAL, "digamma_{T}({0})", lambda g, y, x: (mul(g, apply("zeta", 2, x)),), 80, _JUMP,
                  interval=rules.digamma),
    # Hurwitz's zeta function, of a constant whole order above 1 and of x.
    "zeta": Op(REAL, "zeta_{T}({0}, {1})",
               lambda g, y, s, x: (None, mul(mul(g, -float(s.attr)), apply("zeta", float(s.attr) + 1, x))), 100, _JUMP,
               interval=rules.zeta),
    "bessel_i0": _first_kind("i{}", 0, interval=rules.nan_at_infinity(rules.even(rules.increasing()))),
    "bessel_i1": _first_kind("i{}", 1, zero=FIRST, interval=rules.nan_at_infinity(rules.increasing())),
    "bessel_iv": _first_kind("i{}", None, interval=rules.bessel_iv),
    "bessel_i0e": _first_kind("i{}e", 0, interval=rules.even(rules.decreasing(is_finite=True))),
    "bessel_i1e": _first_kind("i{}e", 1, zero=FIRST, interval=rules.within_one),
    "bessel_ive": _first_kind("i{}e", None, interval=rules.within_one),
    "bessel_j0": _first_kind("j{}", 0, traits=ERRATIC, interval=rules.nan_at_infinity(rules.within_one)),
    "bessel_j1": _first_kind("j{}", 1, traits=ERRATIC, zero=FIRST, interval=rules.nan_at_infinity(rules.within_one)),
    "bessel_jv": _first_kind("j{}", None, traits=ERRATIC, interval=rules.nan_at_infinity(rules.within_one)),
    "bessel_y0": _second_kind("y0", lambda y, x: neg(apply("bessel_y1", x)), rules.bessel_y),
    "bessel_y1": _second_kind("y1", lambda y, x: sub(apply("bessel_y0", x), div(y, x)), rules.bessel_y),
    "bessel_k0": _second_kind("k0", lambda y, x: neg(apply("bessel_k1", x)), rules.decreasing(0)),
    "bessel_k1": _second_kind("k1", lambda y, x: neg(add(apply("bessel_k0", x), div(y, x))), rules.decreasing(0)),
    "bessel_k0e": _second_kind("k0e", lambda y, x: sub(y, apply("bessel_k1e", x)), rules.decreasing(0)),
    "bessel_k1e": _second_kind("k1e", lambda y, x: sub(sub(y, apply("bessel_k0e", x)), div(y, x)), rules.decreasing(0)),
    "lt": Op(COMPARISON, "{0} < {1}", care=_JUMP, nonzero_by_sign=operator.lt, interval=rules.ordered),
    "le": Op(COMPARISON, "{0} <= {1}", care=_JUMP, nonzero_by_sign=operator.le, interval=rules.ordered),
    "eq": Op(COMPARISON, "{0} == {1}", care=_JUMP, nonzero_by_sign=operator.eq, interval=rules.eq),
    "ne": Op(COMPARISON, "{0} != {1}", care=_JUMP, nonzero_by_sign=operator.ne, interval=rules.ne),
    "and": Op(LOGIC, "{0} & {1}", zero=ANY, interval=rules.logical_and),
    "or": Op(LOGIC, "{0} | {1}", zero=ALL, interval=rules.logical_or),
    "not": Op(LOGIC, "!{0}", interval=rules.logical_not),
    "where": Op(CHOICE, "{0} ? {1} : {2}", lambda g, y, c, a, b: (None, where(c, g, 0), where(c, 0, g)),
                traits=SELECTS | KEEPS_ROUNDING | KEEPS_INFINITY, interval=rules.where),

    # The compiler's own operations.
    # Marks a value whose rounding no rewrite may change.
    "exact": Op(NUMERIC, "{0}", lambda g, y, x: (g,), 0, _JUMP, zero=FIRST, sign=same_sign, interval=rules.unchanged),
    # Marks a value that must have the same bits in every kernel, such as the forward and the backward one.
    "rounded": Op(NUMERIC, "{0}", lambda g, y, x: (g,), 0, zero=FIRST, interval=rules.unchanged),
    "estimate": Op(NUMERIC, "{0}", lambda g, y, x: (g,), 0,
                   interval=rules.unchanged),  # Marks a value whose last bits do not matter.
    "frozen": Op(NUMERIC, "{0}", None, 0,
                 interval=rules.unchanged),  # For a shift or a scale that cancels, and so needs no derivative.
    "reciprocal_or_zero": Op(REAL, "{0} == {zero} ? {zero} : {one} / {0}",
                             lambda g, y, x: (neg(mul(mul(g, y), y)),), 14, _EDGE, interval=rules.reciprocal_or_zero),
    "to_float16": Op(REAL, _to_float16, lambda g, y, x: (g,), 12, interval=rules.monotone),
    "to_bfloat16": Op(REAL, _to_bfloat16, lambda g, y, x: (g,), 22, interval=rules.monotone),
    "bitand": Op(NUMERIC, "{0} & {1}", interval=rules.bitand),
    "bitor": Op(NUMERIC, "{0} | {1}", zero=ALL),
    "bitxor": Op(NUMERIC, "{0} ^ {1}", zero=ALL),
    # The count must be from 0 to 63. A right shift repeats the sign bit.
    "shift_left": Op(NUMERIC, "{0} << {1}", zero=FIRST),
    "shift_right": Op(NUMERIC, "{0} >> {1}", zero=FIRST),
    "popcount": Op(NUMERIC, "popcount_{T}({0})", cost=2, zero=FIRST),
    # 24 bits, hashed from a row's key, a column's key and a counter: see functions/random_numbers.py.
    "random_bits": Op(NUMERIC, "random_bits_{T}({0}, {1}, {2})", cost=22, interval=rules.random_bits),
    "halve": Op(NUMERIC, "{0} >> 1", interval=rules.monotone),
    "gate": Op(CHOICE, "{1}", lambda g, y, c, x: (None, where(c, g, 0)), 0,
               interval=rules.unchanged),  # x, with no gradient unless c holds.
    # These appear only after differentiation. An integer modulus of 0 or -1 would trap, so it gives 0.
    "fmod": Op(NUMERIC, "fmod_{T}({0}, {1})", None, 24, _JUMP,
               integer_code="{0} % (({1} == {zero}) | ({1} == -{one}) ? {one} : {1})", traits=ERRATIC,
               interval=rules.fmod),
    "fma": Op(NUMERIC, "fma_{T}({0}, {1}, {2})", integer_code="{0} * {1} + {2}",
              sign=lambda s: same_sign([s[0] * s[1], s[2]]), least=lambda bounds, sign: least_of_sum(bounds[2:], sign),
              traits=KEEPS_ROUNDING | KEEPS_INFINITY),
    "exp2": Op(REAL, "exp2_{T}({0})", cost=8, sign=positive, traits=_EXP2 | KEEPS_RELATIVE_ERROR),
    "exp2_nonpositive": Op(REAL, "exp2_nonpositive_{T}({0})", cost=7, sign=positive, traits=_EXP2),
    # `SCALE` times the value: see scaling.py.
    "scaled_exp": Op(REAL, lambda x: apply("scaled_exp2", mul(x, math.log2(math.e))), cost=9, interval=rules.exp),
    "scaled_exp2": Op(REAL, "scaled_exp2_{T}({0})", cost=8, sign=positive, traits=_EXP2 | KEEPS_RELATIVE_ERROR),
    "scaled_exp2_nonpositive": Op(REAL, "scaled_exp2_nonpositive_{T}({0})", cost=7, sign=positive, traits=_EXP2),
    "scaled_exp_from": Op(REAL, f"{{0}} * {SCALE.hex()}f",
                          interval=rules.monotone),  # Scales an `exp` that is also needed unscaled.
    # The second factor of a scaled product, or 0 if the product is 0 without the scale.
    "unless_vanishing": Op(REAL, "unless_vanishing_{T}({0}, {1})", cost=0, interval=rules.unless_vanishing),
    # An ulp or two off: see transforms/estimates.py. `flushed` ones may take a subnormal operand or result for zero.
    # The unguarded quotients divide by a quarter of the divisor, whose reciprocal is always normal.
    "div_estimate": Op(REAL, "div_estimate_{T}({0}, {1})", cost=10,
                       sign=math.prod, unguarded_code="{0} * (reciprocal_flushed_{T}({1} * 0.25f) * 0.25f)",
                       traits=ROUNDS),
    "reciprocal_estimate": Op(REAL, "reciprocal_estimate_{T}({0})", cost=6,
                              sign=same_sign, bare_code="reciprocal_bare_{T}({0})",
                              unguarded_code="reciprocal_flushed_{T}({0} * 0.25f) * 0.25f"),
    "reciprocal_flushed": Op(REAL, "reciprocal_flushed_{T}({0})", cost=6, sign=same_sign,
                             bare_code="reciprocal_bare_{T}({0})"),
    "sqrt_estimate": Op(REAL, "sqrt_estimate_{T}({0})", cost=8, bare_code="sqrt_bare_{T}({0})",
                        sign=same_sign, least=least_of_root, traits=ROUNDS | NEVER_UNDERFLOWS),
    "sqrt_flushed": Op(REAL, "sqrt_flushed_{T}({0})", cost=8, bare_code="sqrt_bare_{T}({0})",
                       sign=same_sign, traits=NEVER_UNDERFLOWS),
    "rsqrt_estimate": Op(REAL, "rsqrt_estimate_{T}({0})", cost=8, bare_code="rsqrt_bare_{T}({0})",
                         unguarded_code="{0} == {zero} ? {zero} : rsqrt_flushed_{T}({0})", traits=ROUNDS),
    "rsqrt_flushed": Op(REAL, "rsqrt_flushed_{T}({0})", cost=8, bare_code="rsqrt_bare_{T}({0})"),
    # See transforms/estimate_folding.py. The bare form of `rsqrt_factor` leaves its halving to the sum that it is in.
    "twice_sqrt": Op(REAL, "twice_sqrt_{T}({0})", cost=7, bare_code="twice_sqrt_bare_{T}({0})"),
    "twice_rsqrt": Op(REAL, "twice_rsqrt_{T}({0})", cost=7, bare_code="twice_rsqrt_bare_{T}({0})"),
    "rsqrt_factor": Op(REAL, "0.5f * twice_rsqrt_{T}({0})", cost=8, bare_code="twice_rsqrt_bare_{T}({0})"),
    "log_estimate": Op(REAL, "log_estimate_{T}({0})", cost=16, traits=POLYNOMIAL),
    # The last two may have an absolute error near 1, which is harmless if their operand has been rounded.
    "log_of_rounded": Op(REAL, "log_of_rounded_{T}({0})", cost=16,
                         unguarded_code="log_flushed_{T}({0})", traits=POLYNOMIAL),
    "log_flushed": Op(REAL, "log_flushed_{T}({0})", cost=16, traits=POLYNOMIAL),
}
# fmt: on
