"""The `interval` column of the table of operations: bounds on a result, from bounds on the operands.

A rule takes the node `y` and an `Interval` for each operand. Its bounds hold for the values that a kernel computes,
and not only for real numbers. Rounding is monotone, so a correctly rounded operation needs only to be applied to the
right ends. Any other is widened by more than twice the error that a device may make.
"""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import replace

from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import PAIR, Node, constant, with_args
from portalazy._compiler.ir.interval import (
    FALSE,
    TRUE,
    Ends,
    Interval,
    all_of,
    any_entry,
    any_of,
    at_most,
    equal,
    larger,
    less,
    minus,
    negated,
    negation,
    operation,
    over_entries,
    plus,
    reduced,
    repeated,
    select,
    smaller,
    times,
    unbounded,
)

Rule = Callable[..., Interval]

_MOST_PIECES = 4  # Enough for a wrap in each direction.
_ULP = {DType.FLOAT32: 2.0**-23, DType.FLOAT64: 2.0**-52}  # Relative to the number, at most.
_SMALLEST_NORMAL = {DType.FLOAT32: 2.0**-126, DType.FLOAT64: 2.0**-1022}
# OpenCL lets a quotient or a root be off by 3 ulp, and other functions by up to 16. Both an end and a value may be.
_DIVISION_ULPS, _FUNCTION_ULPS = 8, 64
_SUMMABLE_INTEGER, _MULTIPLIABLE_INTEGER = 2**62, 2**31


def _unknown(*operands: Interval) -> Node:
    return any_of(*(x.unknown for x in operands))


def _common_sign(*operands: Interval) -> int:
    return operands[0].sign if len({x.sign for x in operands}) == 1 else 0


def _is_negative(end: Node, sign: int) -> Node:
    """Whether an end of an interval with this `sign` is negative. At 0 it may give either answer."""
    return {1: FALSE, -1: TRUE}.get(sign) or less(end, 0)


def may_wrap(*operands: Interval, limit: int = _SUMMABLE_INTEGER) -> Node:
    """Whether an integer operand may reach `limit` in size, beyond which the result could wrap round."""
    beyond = (any_of(at_most(x.low, -limit), negation(less(x.high, limit))) for x in operands if not x.dtype.is_float)
    return any_of(*map(any_entry, beyond))


def _widened(x: Interval, ulps: float) -> Interval:
    """`x` with its ends moved outwards by a relative amount, so that 0 stays 0."""
    more, fewer = (constant(1 + side * ulps * _ULP[x.dtype], x.dtype) for side in (1, -1))
    low = times(x.low, select(_is_negative(x.low, x.sign), more, fewer))
    high = times(x.high, select(_is_negative(x.high, x.sign), fewer, more))
    return replace(x, low=low, high=high, known_magnitude=x.known_magnitude and times(x.known_magnitude, more))


def _underflow_error(size: Node, count: int = 1) -> Node:
    """A bound on what `count` operations lose to underflow, even if they flush it. Nothing, where `size` is 0."""
    error = constant(2 * count * _SMALLEST_NORMAL[size.dtype], size.dtype)
    return select(equal(size, 0), constant(0, size.dtype), error)


def _summation_error(size: Node, count: int) -> Node:
    """How far two sums of `count` products can differ by order and by fusing, if their magnitudes add up to `size`."""
    return plus(times(size, 2 * (count + 2) * _ULP[size.dtype]), _underflow_error(size, count))


def _piecewise(rule: Rule) -> Rule:
    """The rule, applied also to every combination of the operands' pieces."""

    @functools.wraps(rule)
    def with_pieces(y: Node, *operands: Interval) -> Interval:
        whole, parts = rule(y, *operands), [x.parts for x in operands]
        if whole.pieces or not 1 < math.prod(map(len, parts)) <= _MOST_PIECES:
            return whole
        return replace(whole, pieces=tuple(rule(y, *each).ends for each in itertools.product(*parts)))

    return with_pieces


def _applied(y: Node, *ends: Node) -> Node:
    """The operation of `y` on other operands."""
    return with_args(y, tuple(repeated(end, arg.width) for end, arg in zip(ends, y.args, strict=True)))


def _at_ends(y: Node, *operands: Interval) -> Ends:
    return _applied(y, *(x.low for x in operands)), _applied(y, *(x.high for x in operands))


# Copies and conversions.


def unchanged(y: Node, *operands: Interval) -> Interval:
    """The rule for an operation that returns its last operand, such as `exact`."""
    return operands[-1]


def expand(y: Node, x: Interval) -> Interval:
    return x


@_piecewise
def rearranged(y: Node, *operands: Interval) -> Interval:
    """The rule for an operation that only moves a vector's entries, such as a slice."""
    magnitude = _applied(y, *(x.magnitude for x in operands)) if y.dtype.is_float else None
    is_finite = all(x.is_finite for x in operands)
    ends = _at_ends(y, *operands)
    return Interval(*ends, _unknown(*operands), _common_sign(*operands), is_finite, known_magnitude=magnitude)


def concat(y: Node, *operands: Interval) -> Interval:
    """The rule for joining vectors.

    Each entry may lie in a different piece, so the operands' pieces are joined too, one by one.
    """
    parts = [x.parts for x in operands]
    count = max(map(len, parts))
    pieces = tuple(_at_ends(y, *(each[k % len(each)] for each in parts)) for k in range(count) if count > 1)
    return replace(rearranged(y, *(replace(x, pieces=()) for x in operands)), pieces=pieces)


@_piecewise
def cast(y: Node, x: Interval) -> Interval:
    if y.dtype == DType.BOOL:
        return unbounded(y.dtype)
    if x.dtype == DType.BOOL:
        low, high = _at_ends(y, x)
        return Interval(low, high, sign=1, is_finite=True, pieces=((low, low), (high, high)))
    if x.dtype.is_float and not y.dtype.is_float:
        fits, zero = less(x.magnitude, float(_SUMMABLE_INTEGER)), constant(0, x.dtype)
        low, high = (_applied(y, select(fits, end, zero)) for end in x.ends)  # C leaves the others undefined.
        return Interval(low, high, any_of(x.unknown, any_entry(negation(fits))), x.sign)
    is_finite = not x.dtype.is_float or (x.is_finite and y.dtype >= x.dtype)
    return Interval(*_at_ends(y, x), x.unknown, x.sign, is_finite)


# Arithmetic.


def _opposite(x: Interval) -> Interval:
    return replace(x, low=negated(x.high), high=negated(x.low), sign=-x.sign, pieces=())


@_piecewise
def neg(y: Node, x: Interval) -> Interval:
    return replace(_opposite(x), unknown=any_of(x.unknown, may_wrap(x)))


def _both_infinite(a: Interval, b: Interval) -> Node:
    return all_of(a.may_be_infinite, b.may_be_infinite)


def _sum_may_be_nan(a: Interval, b: Interval) -> Node:
    """Whether either term of `a + b` may be NaN, or they may be infinities of opposite signs."""
    if _common_sign(a, b) or _both_infinite(a, b) is FALSE or _unknown(a, b) is TRUE:
        return _unknown(a, b)
    for signed, other in ((a, b), (b, a)):
        if signed.sign and other.low.width == other.high.width == 1:
            opposed = other.high if signed.sign < 0 else negated(other.low)
            return any_of(_unknown(a, b), all_of(signed.may_be_infinite, negation(less(opposed, math.inf))))
    if PAIR in (a.may_be_infinite.axes, b.may_be_infinite.axes):
        return any_of(a.unknown, b.unknown, _both_infinite(a, b))
    # The same test, for a row and a box. Each is graded once, which leaves one comparison for the two together.
    finite, infinite, unknown = (constant(grade, a.dtype) for grade in range(3))
    first, second = (select(x.unknown, unknown, select(x.may_be_infinite, infinite, finite)) for x in (a, b))
    return less(minus(infinite, first), second)


def _sum(low: Node, high: Node, a: Interval, b: Interval) -> Interval:
    """The interval of `a + b`, given its ends."""
    return Interval(low, high, any_of(_sum_may_be_nan(a, b), may_wrap(a, b)), _common_sign(a, b))


@_piecewise
def add(y: Node, a: Interval, b: Interval) -> Interval:
    return _sum(plus(a.low, b.low), plus(a.high, b.high), a, b)


@_piecewise
def sub(y: Node, a: Interval, b: Interval) -> Interval:
    # Negating an integer could wrap round, and only the size of its ends matters here.
    added = _opposite(b) if b.dtype.is_float else replace(b, sign=-b.sign)
    return _sum(minus(a.low, b.high), minus(a.high, b.low), a, added)


def _product_ends(a: Interval, b: Interval) -> Ends:
    for x, factor in sorted([(a, b), (b, a)], key=lambda pair: not pair[1].is_point):
        if factor.is_point or x.sign > 0:
            low = times(factor.low, select(_is_negative(factor.low, factor.sign), x.high, x.low))
            return low, times(factor.high, select(_is_negative(factor.high, factor.sign), x.low, x.high))
    if a.sign or b.sign:
        low, high = _product_ends(_opposite(a), b) if a.sign else _product_ends(a, _opposite(b))
        return negated(high), negated(low)
    corners = [times(p, q) for p in a.ends for q in b.ends]
    return functools.reduce(smaller, corners), functools.reduce(larger, corners)


def _zero_times_infinity(x: Interval, other: Interval) -> Node:
    if x.is_nonzero:
        return FALSE
    return all_of(any_entry(equal(x.low, 0)) if x.is_point else TRUE, other.may_be_infinite)


@_piecewise
def _product(y: Node, a: Interval, b: Interval) -> Interval:
    invalid = any_of(_zero_times_infinity(a, b), _zero_times_infinity(b, a))
    unknown = any_of(a.unknown, b.unknown, invalid, may_wrap(a, b, limit=_MULTIPLIABLE_INTEGER))
    return Interval(*_product_ends(a, b), unknown, a.sign * b.sign, known_magnitude=times(a.magnitude, b.magnitude))


def mul(y: Node, a: Interval, b: Interval) -> Interval:
    return square(y, a) if y.args[0] is y.args[1] else _product(y, a, b)


def square(y: Node, x: Interval) -> Interval:
    unknown = any_of(x.unknown, may_wrap(x, limit=_MULTIPLIABLE_INTEGER))
    return Interval(operation("square", x.least_magnitude), operation("square", x.magnitude), unknown, 1)


def absolute(y: Node, x: Interval) -> Interval:
    return Interval(x.least_magnitude, x.magnitude, any_of(x.unknown, may_wrap(x)), 1, x.is_finite)


def _spans_zero(x: Interval) -> Node:
    """Whether the interval may hold 0, for each entry."""
    if x.is_nonzero:
        return FALSE
    return all_of(TRUE if x.sign < 0 else at_most(x.low, 0), TRUE if x.sign > 0 else negation(less(x.high, 0)))


def _quotient(a: Interval, b: Interval) -> Interval:
    """The interval of `a / b`, valid where `b` does not hold 0. Both are first negated if `b` is negative."""
    flips = _is_negative(b.high, b.sign)
    top_low, top_high = select(flips, negated(a.high), a.low), select(flips, negated(a.low), a.high)
    least, most = select(flips, negated(b.high), b.low), select(flips, negated(b.low), b.high)
    sign = a.sign * b.sign
    unknown = any_of(a.unknown, b.unknown, _both_infinite(a, b))
    low_is_negative, high_is_negative = _is_negative(top_low, sign), _is_negative(top_high, sign)
    if least.axes | most.axes == PAIR:
        low = operation("div", top_low, select(low_is_negative, least, most))
        high = operation("div", top_high, select(high_is_negative, most, least))
        magnitude = operation("div", a.magnitude, least)
        return _widened(Interval(low, high, unknown, sign, known_magnitude=magnitude), _DIVISION_ULPS)
    # This divisor is the same for many rows or many nodes, so its widened reciprocal saves a division at each.
    small, large = (operation("div", constant(1, b.dtype), end) for end in (most, least))
    small, large = _widened(Interval(small, large, sign=1), 2 * _DIVISION_ULPS).ends
    is_normal = all_of(at_most(constant(_SMALLEST_NORMAL[b.dtype], b.dtype), small), less(large, math.inf))
    low = times(top_low, select(low_is_negative, large, small))
    high = times(top_high, select(high_is_negative, small, large))
    unknown = any_of(unknown, any_entry(negation(is_normal)))
    return Interval(low, high, unknown, sign, known_magnitude=times(a.magnitude, large))


@_piecewise
def div(y: Node, a: Interval, b: Interval) -> Interval:
    quotient = _quotient(a, b)
    return replace(quotient, unknown=any_of(quotient.unknown, any_entry(_spans_zero(b))))


def _zero_at_zero(x: Interval, elsewhere: Interval, is_singular: Node) -> Interval:
    """The interval of a function of `x` that has a pole at 0, but is defined to be 0 there.

    `elsewhere` bounds it away from the pole, and `is_singular` says that `x` may reach the pole.
    """
    is_zero, zero = equal(x.magnitude, 0), constant(0, x.dtype)
    unknown = any_of(x.unknown, any_entry(all_of(any_of(is_singular, elsewhere.unknown), negation(is_zero))))
    return Interval(
        select(is_zero, zero, elsewhere.low), select(is_zero, zero, elsewhere.high), unknown, elsewhere.sign
    )


def reciprocal_or_zero(y: Node, x: Interval) -> Interval:
    one = constant(1, y.dtype)
    return _zero_at_zero(x, _quotient(Interval(one, one, sign=1, is_finite=True), x), _spans_zero(x))


def rsqrt(y: Node, x: Interval) -> Interval:
    high, low = _at_ends(y, x)
    return _zero_at_zero(x, _widened(Interval(low, high, sign=1), 2 * _DIVISION_ULPS), at_most(x.low, 0))


def _extreme(pick: Callable[[Node, Node], Node], side: int, a: Interval, b: Interval) -> Interval:
    sign = side if side in (a.sign, b.sign) else _common_sign(a, b)
    return Interval(pick(a.low, b.low), pick(a.high, b.high), _unknown(a, b), sign, a.is_finite and b.is_finite)


def minimum(y: Node, a: Interval, b: Interval) -> Interval:
    return _extreme(smaller, -1, a, b)


def maximum(y: Node, a: Interval, b: Interval) -> Interval:
    return _extreme(larger, 1, a, b)


def clamp(y: Node, x: Interval, low: Interval, high: Interval) -> Interval:
    return minimum(y, high, maximum(y, low, x))


def relu(y: Node, x: Interval) -> Interval:
    return Interval(larger(x.low, 0), larger(x.high, 0), x.unknown, 1, x.is_finite)


def unless_vanishing(y: Node, first: Interval, x: Interval) -> Interval:
    return Interval(smaller(x.low, 0), larger(x.high, 0), _unknown(first, x), x.sign, x.is_finite)


# Jumps.


def monotone(y: Node, x: Interval) -> Interval:
    """The rule for a function that never decreases as a kernel computes it, and is 0 at 0."""
    return Interval(*_at_ends(y, x), x.unknown, x.sign)


def whole_number(y: Node, x: Interval) -> Interval:
    """The rule for `floor` and `rint`.

    The lowest result is a piece of its own, so `r - L * round(r / L)` has a piece for each periodic image.
    """
    if not y.dtype.is_float:
        return x
    low, high = _at_ends(y, x)
    return Interval(low, high, x.unknown, x.sign, x.is_finite, pieces=((low, low), (smaller(plus(low, 1), high), high)))


def _invalid_remainder(x: Interval, modulus: Interval) -> Node:
    invalid = any_of(x.may_be_infinite, modulus.may_be_infinite, any_entry(_spans_zero(modulus)))
    return any_of(x.unknown, modulus.unknown, invalid, may_wrap(x, modulus))


def remainder(y: Node, x: Interval, modulus: Interval) -> Interval:
    """The rule for `x % modulus`. An `x` that spans less than a period gives one piece, or two if it wraps."""
    bottom, top = smaller(modulus.low, 0), larger(modulus.high, 0)
    whole = Interval(bottom, top, _invalid_remainder(x, modulus), modulus.sign, is_finite=True)
    if not modulus.is_point:
        return whole
    first, last = _at_ends(y, x, modulus)
    # The margin keeps rounding from hiding a wrap.
    is_short = less(
        minus(x.high, x.low), times(modulus.magnitude, 1 - 2**-10) if y.dtype.is_float else modulus.magnitude
    )
    is_unbroken = all_of(is_short, at_most(first, last))
    low, high = select(is_unbroken, first, bottom), select(is_unbroken, last, top)
    pieces = (select(is_short, first, bottom), high), (low, select(is_short, last, top))
    return replace(whole, low=low, high=high, pieces=pieces)


def fmod(y: Node, x: Interval, modulus: Interval) -> Interval:
    low, high = larger(smaller(x.low, 0), negated(modulus.magnitude)), smaller(larger(x.high, 0), modulus.magnitude)
    return Interval(low, high, _invalid_remainder(x, modulus), x.sign, is_finite=True)


def bitand(y: Node, x: Interval, bits: Interval) -> Interval:
    """The rule for `x & bits`, if `bits` is a constant that is not negative. It is exact if `x` has one value."""
    if y.args[1].op != "constant" or int(y.args[1].attr) < 0:
        return unbounded(y.dtype)
    is_one_value, value = equal(x.low, x.high), _applied(y, x.low, bits.low)
    return Interval(
        select(is_one_value, value, constant(0, y.dtype)), select(is_one_value, value, bits.low), x.unknown, 1
    )


def random_bits(y: Node, row_key: Interval, column_key: Interval, counter: Interval) -> Interval:
    """The whole range of the hash. It reads no bound on the keys, so a tree needs no box for them."""
    return Interval(constant(0, y.dtype), constant(2**24 - 1, y.dtype), sign=1)


# Tables.


def gather(y: Node, table: Interval, *indices: Interval) -> Interval:
    """The rule for a lookup: the bounds of its whole table, if that has a box.

    It need not allow for a bad index, since the check of that index stops a node from being skipped.
    """
    return unbounded(y.dtype) if table.is_point or y.width != y.args[0].width else table


def rank(y: Node, table: Interval, first: Interval, end: Interval, key: Interval) -> Interval:
    """Within one sorted list, the position rises with the key. Nothing is known across several lists."""
    several = (negation(equal(*x.ends)) for x in (first, end) if not x.is_point)
    low, high = (_applied(y, table.low, first.low, end.low, each) for each in key.ends)
    return Interval(low, high, any_of(_unknown(first, end, key), *several), 1)


# Functions of the math library.


def increasing(start: float = -math.inf, end: float = math.inf, *, keeps_sign: bool = True) -> Rule:
    """The rule for a function that increases from `start` to `end`, and is NaN elsewhere."""

    def rule(y: Node, x: Interval) -> Interval:
        bounds = Interval(*_at_ends(y, x), any_of(x.unknown, _outside(x, start, end)), x.sign * keeps_sign)
        return _widened(bounds, _FUNCTION_ULPS)

    return rule


def _outside(x: Interval, start: float, end: float) -> Node:
    below = FALSE if start == -math.inf or x.sign > 0 else less(x.low, start)
    above = FALSE if end == math.inf or x.sign < 0 else negation(at_most(x.high, end))
    return any_entry(any_of(below, above))


def sqrt(y: Node, x: Interval) -> Interval:
    unknown = any_of(x.unknown, _outside(x, 0, math.inf))
    return _widened(Interval(*_at_ends(y, x), unknown, 1, x.is_finite), _DIVISION_ULPS)


def exp(y: Node, x: Interval) -> Interval:
    """The rule for exponentials.

    A relative margin also serves for subnormal results, whose arguments lie too far apart for an error to reorder them.
    """
    return _widened(Interval(*_at_ends(y, x), x.unknown, 1, x.sign < 0), _FUNCTION_ULPS)


def sigmoid(y: Node, x: Interval) -> Interval:
    return replace(exp(y, x), is_finite=True)


def acos(y: Node, x: Interval) -> Interval:
    high, low = _at_ends(y, x)
    return _widened(Interval(low, high, any_of(x.unknown, _outside(x, -1, 1)), 1, True), _FUNCTION_ULPS)


def atan2(y: Node, a: Interval, b: Interval) -> Interval:
    half_turn = constant(math.pi, y.dtype)
    return _widened(Interval(negated(half_turn), half_turn, _unknown(a, b), is_finite=True), _FUNCTION_ULPS)


def _widened_past_underflow(low: Node, high: Node, unknown: Node, size: Node) -> Interval:
    """The widened interval of a result that is not negative, may be subnormal, and is exact where `size` is 0."""
    bounds, error = _widened(Interval(low, high, sign=1), _FUNCTION_ULPS), _underflow_error(size)
    return Interval(larger(minus(bounds.low, error), 0), plus(bounds.high, error), unknown, 1)


def hypot(y: Node, a: Interval, b: Interval) -> Interval:
    low, high = _applied(y, a.least_magnitude, b.least_magnitude), _applied(y, a.magnitude, b.magnitude)
    return _widened_past_underflow(low, high, _unknown(a, b), high)


def power(y: Node, base: Interval, exponent: Interval) -> Interval:
    """The rule for `base ** exponent`. For a positive base it is monotone in each, so its extremes are at corners."""
    if exponent.is_point and exponent.sign:
        low, high = (_applied(y, end, exponent.low) for end in base.ends[:: exponent.sign])
    else:
        corners = list(dict.fromkeys(_applied(y, b, e) for b in base.ends for e in exponent.ends))
        low, high = functools.reduce(smaller, corners), functools.reduce(larger, corners)
    pole = all_of(_spans_zero(base), _is_negative(exponent.low, exponent.sign))  # The sign of a zero would matter.
    unknown = any_of(base.unknown, exponent.unknown, _outside(base, 0, math.inf), any_entry(pole))
    return _widened_past_underflow(low, high, unknown, base.high)


def wave(crest: float) -> Rule:
    """The rule for a sinusoid that is 1 at `crest` turns."""

    def rule(y: Node, x: Interval) -> Interval:
        error, one = _FUNCTION_ULPS * _ULP[y.dtype], constant(1, y.dtype)
        margin = times(plus(x.magnitude, 1), error)
        first = minus(times(x.low, 1 / math.tau), margin)
        last = plus(times(x.high, 1 / math.tau), margin)

        def passes(turns: float) -> Node:
            return at_most(minus(first, turns), operation("floor", minus(last, turns)))

        a, b = _at_ends(y, x)
        slack = times(smaller(plus(x.magnitude, larger(operation("abs", a), operation("abs", b))), 1), error)
        low = minus(select(passes(crest + 0.5), negated(one), smaller(a, b)), slack)
        high = plus(select(passes(crest), one, larger(a, b)), slack)
        return Interval(low, high, any_of(x.unknown, x.may_be_infinite), is_finite=True)

    return rule


# Special functions.


def decreasing(start: float = -math.inf, *, is_finite: bool = False) -> Rule:
    """The rule for a function that is not negative, decreases from `start` on, and is NaN below."""

    def rule(y: Node, x: Interval) -> Interval:
        high, low = _at_ends(y, x)
        unknown = any_of(x.unknown, _outside(x, start, math.inf))
        return _widened(Interval(low, high, unknown, 1, is_finite), _FUNCTION_ULPS)

    return rule


def even(rule: Rule) -> Rule:
    """The rule for an even function, from its rule for operands that are not negative."""
    return lambda y, x: rule(y, absolute(y, x))


def nan_at_infinity(rule: Rule) -> Rule:
    """The rule, for a function that is NaN where its last operand is infinite."""

    def with_nan(y: Node, *operands: Interval) -> Interval:
        bounds = rule(y, *operands)
        return replace(bounds, unknown=any_of(bounds.unknown, operands[-1].may_be_infinite))

    return with_nan


def within_one(y: Node, *operands: Interval) -> Interval:
    """The rule for a function that never exceeds 1 in size. It lets another factor's decay show."""
    bounds = Interval(constant(-1, y.dtype), constant(1, y.dtype), _unknown(*operands), is_finite=True)
    return _widened(bounds, _FUNCTION_ULPS)


def log_ndtr(y: Node, x: Interval) -> Interval:
    return _widened(Interval(*_at_ends(y, x), x.unknown, -1), _FUNCTION_ULPS)


def lgamma(y: Node, x: Interval) -> Interval:
    """For positive operands it falls to -0.1215 between 1 and 2, and then rises."""
    first, last = _at_ends(y, x)
    low = select(all_of(less(x.low, 2), negation(less(x.high, 1))), constant(-0.1215, y.dtype), smaller(first, last))
    unknown = any_of(x.unknown, _outside(x, 0, math.inf))
    return _widened(Interval(low, larger(first, last), unknown), _FUNCTION_ULPS)


def digamma(y: Node, x: Interval) -> Interval:
    """It rises for positive operands. At 0 the sign of its infinity depends on that of the zero."""
    return _widened(Interval(*_at_ends(y, x), any_of(x.unknown, any_entry(at_most(x.low, 0)))), _FUNCTION_ULPS)


def zeta(y: Node, order: Interval, x: Interval) -> Interval:
    """It falls for positive operands, and has a pole at each other whole number."""
    high, low = _at_ends(y, order, x)
    return _widened_past_underflow(low, high, any_of(x.unknown, any_entry(at_most(x.low, 0))), x.high)


def bessel_iv(y: Node, order: Interval, x: Interval) -> Interval:
    """It rises for positive operands, and is odd or even as its order is. It is NaN where I0 overflows."""
    x = x if float(y.args[0].attr) % 2 else absolute(y, x)
    bounds = _widened(Interval(*_at_ends(y, order, x), sign=x.sign), _FUNCTION_ULPS)
    error = _underflow_error(x.magnitude)
    overflows = any_entry(negation(less(operation("exp", plus(x.magnitude, 1)), math.inf)))
    return Interval(minus(bounds.low, error), plus(bounds.high, error), any_of(x.unknown, overflows))


def bessel_y(y: Node, x: Interval) -> Interval:
    """Y0 and Y1 rise from minus infinity at 0, and then oscillate between -0.35 and 0.53."""
    unknown = any_of(x.unknown, _outside(x, 0, math.inf), x.may_be_infinite)
    return _widened(Interval(smaller(_applied(y, x.low), -0.35), constant(0.53, y.dtype), unknown), _FUNCTION_ULPS)


# Conditions.


def _condition(surely: Node, maybe: Node, *operands: Interval) -> Interval:
    unknown = _unknown(*operands)
    return Interval(all_of(surely, negation(unknown)), any_of(maybe, unknown))


def ordered(y: Node, a: Interval, b: Interval) -> Interval:
    """The rule for `<` and `<=`."""
    return _condition(_applied(y, a.high, b.low), _applied(y, a.low, b.high), a, b)


def eq(y: Node, a: Interval, b: Interval) -> Interval:
    if y.args[0] is y.args[1]:  # A test for NaN.
        return _condition(TRUE, TRUE, a)
    if y.args[0].op == "floor" and y.args[0].args[0] is y.args[1] and y.args[1].op in ("floor", "rint"):
        return _condition(TRUE, TRUE, b)  # The check that an index is whole.
    surely = all_of(at_most(a.high, b.low), at_most(b.high, a.low))
    return _condition(surely, all_of(at_most(a.low, b.high), at_most(b.low, a.high)), a, b)


def ne(y: Node, a: Interval, b: Interval) -> Interval:
    return logical_not(y, eq(y, a, b))


def logical_not(y: Node, x: Interval) -> Interval:
    return Interval(negation(x.high), negation(x.low))


def logical_and(y: Node, a: Interval, b: Interval) -> Interval:
    return Interval(all_of(a.low, b.low), all_of(a.high, b.high))


def logical_or(y: Node, a: Interval, b: Interval) -> Interval:
    return Interval(any_of(a.low, b.low), any_of(a.high, b.high))


def where(y: Node, condition: Interval, a: Interval, b: Interval) -> Interval:
    """The rule for `where`: the pieces of both branches.

    A branch that no column takes is replaced by the other, so that its values and its NaN do not count.
    """
    takes_a, skips_b = condition.high, condition.low

    def chosen(test: Node, first: Ends, second: Ends) -> Ends:
        return select(test, first[0], second[0]), select(test, first[1], second[1])

    first, second = chosen(takes_a, a.ends, b.ends), chosen(skips_b, a.ends, b.ends)
    pieces = [chosen(takes_a, part.ends, b.parts[0].ends) for part in a.parts]
    pieces += [chosen(skips_b, a.parts[0].ends, part.ends) for part in b.parts]
    unknown = any_of(all_of(any_entry(takes_a), a.unknown), all_of(any_entry(negation(skips_b)), b.unknown))
    bounds = Interval(smaller(first[0], second[0]), larger(first[1], second[1]), unknown)
    if y.dtype == DType.BOOL:
        return bounds
    return replace(
        bounds,
        sign=_common_sign(a, b),
        is_finite=a.is_finite and b.is_finite,
        pieces=tuple(pieces) if len(pieces) <= _MOST_PIECES else (first, second),
        known_magnitude=larger(*(select(test, a.magnitude, b.magnitude) for test in (takes_a, skips_b))),
    )


# Sums along the vector axis.


def _fused_operation(term: Node) -> str | None:
    """The product, if any, that a kernel adds to a sum without rounding it."""
    while term.op in ("exact", "gate"):
        term = term.args[-1]
    return term.op if term.op in ("mul", "square") else None


def reduce(y: Node, x: Interval) -> Interval:
    (terms,), (low, high) = y.args, _at_ends(y, x)
    if y.attr != "add":
        return Interval(low, high, x.unknown, x.sign, x.is_finite)
    wraps = may_wrap(x, limit=_SUMMABLE_INTEGER // terms.width)
    fused = {_fused_operation(repeated(each, terms.width)) for each in (terms, *x.ends)}
    if not y.dtype.is_float or fused in ({None}, {"square"}):
        # A kernel adds the ends by the same instructions as the values, in the same order, and each is monotone.
        return Interval(low, high, any_of(x.unknown, wraps, FALSE if x.sign else x.may_be_infinite), x.sign)
    size = reduced(repeated(x.magnitude, terms.width), "add")
    error = _summation_error(size, terms.width)
    low, high, magnitude = minus(low, error), plus(high, error), plus(size, error)
    unknown = any_of(x.unknown, negation(less(magnitude, math.inf)))
    low, high = larger(low, 0) if x.sign > 0 else low, smaller(high, 0) if x.sign < 0 else high
    return Interval(low, high, unknown, x.sign, known_magnitude=magnitude)


def contract(y: Node, a: Interval, b: Interval) -> Interval:
    """The rule for a matrix product, by midpoints and radii. It takes two products if one factor is a point."""
    if not y.dtype.is_float:
        return unbounded(y.dtype)
    count = y.attr.inner

    def midpoint(x: Interval) -> Node:
        return x.low if x.is_point else plus(times(x.low, 0.5), times(x.high, 0.5))

    def radius(x: Interval) -> Node:
        """Half of the interval's length, plus this factor's share of the rounding of the sums."""
        reach = larger(minus(x.high, midpoint(x)), minus(midpoint(x), x.low))
        return plus(reach, times(_summation_error(x.magnitude, count), 2))

    radii = [] if a.is_point else [_applied(y, radius(a), b.magnitude)]
    radii += [] if b.is_point and radii else [_applied(y, a.magnitude, radius(b))]
    sizes = [over_entries(x.magnitude, "add") for x in (a, b)]
    reach = plus(functools.reduce(plus, radii), _underflow_error(smaller(*sizes), 4 * count))
    centre = _applied(y, midpoint(a), midpoint(b))
    overflows = negation(less(times(*sizes), 1 / (4 * count * _SMALLEST_NORMAL[y.dtype])))
    return Interval(minus(centre, reach), plus(centre, reach), any_of(a.unknown, b.unknown, overflows))
