"""Bounds hold the values that kernels compute, bit for bit, for every operation and whatever the inputs are."""

import functools
import random

import numpy as np
import pytest
from boxed_formulas import Boxed, hard_values, sums_of, violations
from hypothesis import given, settings
from hypothesis import strategies as st

from portalazy._compiler.analysis.ranges import MODERATE, NEGATIVE, POSITIVE, Ranges
from portalazy._compiler.functions import composites
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import OPS
from portalazy._compiler.ir.ops import add, apply, div, exp, lt, mul, neg, square, sub, where
from portalazy._compiler.ir.promotion import cast
from portalazy._compiler.ir.vector_ops import concat, expand, extract, permute, reduce
from portalazy._runtime.call import Number
from portalazy._runtime.devices.discovery import backend

WITHOUT_RULE = {
    "leaves": "input constant iota step listed term sum",
    "gone before bounds are taken": "complex check",
    "unbounded": "bitor bitxor shift_left shift_right popcount recurrence",
    "made by `simplify`, after bounds are taken": """
        fma exp2 exp2_nonpositive scaled_exp2 scaled_exp2_nonpositive div_estimate reciprocal_estimate
        reciprocal_flushed sqrt_estimate sqrt_flushed rsqrt_estimate rsqrt_flushed log_estimate log_of_rounded
        log_flushed twice_sqrt twice_rsqrt rsqrt_factor
    """,
}
BINARY = ["add", "sub", "mul", "div", "minimum", "maximum", "remainder", "fmod", "hypot", "pow", "atan2"]
WITH_ORDER = ["bessel_jv", "bessel_iv", "bessel_ive", "zeta"]
SPECIAL = ["erfc", "erfcx", "ndtr", "log_ndtr", "log_ndtr_slope", "lgamma", "digamma"]
SPECIAL += [name for name, op in OPS.items() if name.startswith("bessel") and op.interval and name not in WITH_ORDER]
COMPARISONS = ["lt", "le", "eq", "ne"]
UNARY = [
    name
    for name, op in OPS.items()
    if op.interval and op.kind in (Kind.NUMERIC, Kind.REAL)
    if name not in (*BINARY, *SPECIAL, *WITH_ORDER, "clamp", "halve", "bitand", "random_bits", "unless_vanishing")
]
CHEAP_UNARY = ["neg", "square", "abs", "relu", "sign", "floor", "rint", "sqrt", "rsqrt", "reciprocal_or_zero", "exp"]


def leaves_of(storage):
    """Two rows, two columns and two parameters: a scalar and a vector of each."""
    layouts = [(width, axes) for axes in (ROW, COLUMN, UNIFORM) for width in (1, 3)]
    return [graph.array_input(slot, storage, *layout) for slot, layout in enumerate(layouts)]


def structural(storage):
    a, x, b, y, p, w = leaves_of(storage)
    d, r = sub(a, b), sub(x, y)
    near = lt(d, p)
    return [
        *(reduce(each) for each in (r, square(r), mul(x, y), mul(square(r), w), apply("abs", r), neg(square(r)))),
        *(reduce(r, combine) for combine in ("minimum", "maximum")),
        reduce(expand(d, 40)),
        permute(concat(r, d), (2, 2), (1, 0)),
        extract(concat(where(near, d, p), r), 0, 2),
        where(lt(r, w), r, mul(a, b)),
        where(near, lt(a, b), lt(b, p)),
        *(apply(name, near, lt(b, a)) for name in ("and", "or")),
        apply("not", near),
        apply("gate", near, r),
        apply("clamp", d, p, mul(a, b)),
        mul(near, d),
        mul(d, d),
        *(apply(name, d, d) for name in ("eq", "ne")),
        *(apply(name, d, other) for name in COMPARISONS for other in (p, b)),
        *(cast(d, dtype) for dtype in (DType.INT64, DType.FLOAT32, DType.FLOAT64)),
    ]


def every_float_operation(storage):
    a, x, b, y, p, w = leaves_of(storage)
    d, e, r = sub(a, b), mul(a, b), sub(x, y)
    # Another kernel computes these for the boxes, in vectors and not in scalars, and must get the same bits.
    features = [*(apply(name, b) for name in UNARY), apply("pow", b, p), composites.dot(y, w)]
    features.append(composites.matvecmult(concat(w, y), y))
    signed = [d, square(e), neg(square(d))]
    return [
        *(apply(name, d) for name in UNARY),
        *(apply(name, each) for name in CHEAP_UNARY for each in signed[1:]),
        *(apply(name, *pair) for name in BINARY for pair in ((d, p), (p, d), (d, e))),
        *(apply(name, first, second) for name in BINARY[:6] for first in signed for second in (p, *signed[1:])),
        apply("pow", apply("abs", d), square(p)),
        *(div(first, second) for first in (a, d) for second in (b, square(b))),
        *(mul(a, feature) for feature in features),
        apply("unless_vanishing", d, e),
        composites.matvecmult(concat(w, x), r),
        composites.matvecmult(concat(y, r), r),
        composites.tensorprod(r, w),
        *(square(each) for each in periodic_differences(d, p, p)),
        *structural(storage),
    ]


def every_special_function(storage):
    a, _, b, *_ = leaves_of(storage)
    d = sub(a, b)
    operands = d, apply("abs", d)
    with_order = (apply(name, order, d) for name in WITH_ORDER for order in (2, 3))
    return [*(apply(name, x) for name in SPECIAL for x in operands), *with_order]


def every_integer_operation(storage):
    a, _, b, _, p, _ = leaves_of(storage)
    d, e = sub(a, b), mul(a, b)
    return [
        *(apply(name, d) for name in ("neg", "square", "abs", "relu", "sign", "floor", "rint", "halve")),
        apply("bitand", d, 5),
        apply("random_bits", a, b, p),
        *(apply(name, *pair) for name in BINARY[:8] for pair in ((d, p), (p, d), (d, e))),
        *structural(storage),
    ]


def periodic_differences(r, period, again):
    half = mul(period, 0.5)
    wrapped = where(lt(half, r), sub(r, period), r)
    return [
        sub(r, mul(period, apply("rint", div(r, again)))),
        sub(apply("remainder", add(r, half), period), half),
        where(lt(wrapped, neg(half)), add(wrapped, again), wrapped),
    ]


def random_formulas(seed, storage, count, depth=4):
    """Formulas that share parts, so that both operands of an operation are often related."""
    pick = random.Random(seed).choice
    a, x, b, y, p, w = leaves = leaves_of(storage)
    made = [sub(a, b), sub(x, y), mul(a, b), composites.sqdist(x, y)]

    def formula(depth):
        if not depth:
            return pick([pick(made), pick(made[:4]), pick(made[:4]), pick(leaves)])
        first = formula(depth - 1)

        def other():
            return pick([formula(pick(range(depth))), p, graph.constant(pick([0, 1, -1, 0.5]), p.dtype)])

        node = pick([
            lambda: apply(pick(UNARY), first),
            lambda: apply(pick(CHEAP_UNARY), first),
            lambda: apply(pick(BINARY), first, other()),
            lambda: apply(pick(BINARY[:6]), first, other()),
            lambda: apply(pick(BINARY[:4]), other(), first),
            lambda: where(apply(pick(COMPARISONS), other(), other()), first, other()),
            lambda: mul(apply(pick(COMPARISONS), first, other()), other()),
            lambda: reduce(first, pick(["add", "add", "minimum", "maximum"])),
            lambda: composites.matvecmult(concat(w, x, pick([w, y])), expand(first, 3)),
            lambda: concat(extract(first, 0, 1), extract(expand(other(), 3), 1, 2)),
            lambda: pick(periodic_differences(first, p, pick([p, a]))),
        ])()  # fmt: skip
        made.append(node) if node.depth < 8 else None
        return node

    return [formula(depth) for _ in range(count)]


def assert_contained(boxed, values):
    """Returns, for each formula, the share of its bounds that say something."""
    formulas, found = boxed.whole.values, boxed.of_values(values)
    for number, (value, bound) in enumerate(zip(boxed.at_pairs(formulas, values), found, strict=True)):
        wrong = violations(value, bound)
        assert not wrong, f"formula {number}, {[node.op for node in graph.walk([formulas[number]])]}: {wrong}"
    return [1 - bound.unknown.mean() for bound in found]


@functools.cache
def boxed_on(device, storage, formulas):
    return Boxed(sums_of(formulas(storage)), 6, device)


def some_random_formulas(storage):
    return random_formulas(0, storage, 24, depth=3)


def test_every_operation_has_a_rule_or_is_listed_without():
    assert {name for name, op in OPS.items() if not op.interval} == set(" ".join(WITHOUT_RULE.values()).split())


def test_every_rule_is_checked_here():
    """But for those that read tables, which tests/sparsity/test_masks_on_trees.py has."""
    formulas = [
        *every_float_operation("float32"),
        *every_special_function("float32"),
        *every_integer_operation("int64"),
    ]
    checked = {node.op for node in graph.walk(formulas) if node.axes == PAIR}
    assert checked | {"gather", "rank"} == {name for name, op in OPS.items() if op.interval}


@pytest.mark.parametrize(
    ("storage", "formulas"),
    [
        ("float32", every_float_operation),
        ("float32", every_special_function),
        ("int64", every_integer_operation),
        ("float64", some_random_formulas),
    ],
)
@settings(max_examples=25, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**32))
def test_bounds_hold_every_value(storage, formulas, seed):
    values = hard_values(np.random.default_rng(seed), leaves_of(storage))
    known = assert_contained(boxed_on(backend("cpu"), storage, formulas), values)
    assert np.median(known) > 0.4, "a bound that is always unknown proves nothing"


def test_bounds_hold_with_a_gpus_functions(opencl_gpu):
    a, x, b, y, p, w = leaves = leaves_of("float32")
    d, r = sub(a, b), sub(x, y)
    formulas = [apply(name, d) for name in ("exp", "log", "sin", "tanh", "rsqrt")]
    formulas += [composites.norm(r), composites.dot(x, y), div(d, p), apply("pow", d, p), composites.tensorprod(r, w)]
    boxed = Boxed(sums_of(formulas), 6, opencl_gpu)
    assert min(assert_contained(boxed, hard_values(np.random.default_rng(0), leaves, boxes=600))) > 0.1


def test_bounds_hold_when_the_classes_of_parameters_are_known():
    a, x, b, y, p, _ = leaves = leaves_of("float32")
    up, down = graph.number_input(6, DType.FLOAT32), graph.number_input(7, DType.FLOAT32)
    pairs = [(each, number) for each in (sub(a, b), composites.sqdist(x, y)) for number in (up, down, p)]
    formulas = [apply(name, *pair) for name in ("mul", "div", "pow", "remainder") for pair in pairs]
    formulas += [exp(div(neg(composites.sqdist(x, y)), up)), div(down, square(sub(a, b)))]
    boxed = Boxed(sums_of(formulas), 8, backend("cpu"), Ranges({4: MODERATE, 6: POSITIVE, 7: NEGATIVE}))
    generator = np.random.default_rng(0)
    values = hard_values(generator, leaves, boxes=600)
    values[4] = generator.choice(np.float32([-1e9, -3, -1, 1e-9, 0.3, 2]), values[4].shape)
    for number in (1e-9, 0.7, 3.0, 1e9):
        assert min(assert_contained(boxed, [*values, Number(number), Number(-number)])) > 0.1
