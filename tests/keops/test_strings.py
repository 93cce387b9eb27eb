"""Formula strings: their grammar, each operation, each reduction, and their errors."""

import pickle
import re

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot, pad

import portalazy.numpy
from portalazy._keops import grammar, strings, vocabulary
from portalazy.torch import Genred, generic_argkmin, generic_logsumexp, generic_sum
from portalazy.torch.cluster import from_matrix

ALIASES = ["x = Vi(2)", "y = Vj(2)", "a = Vi(1)", "b = Vj(1)", "w = Vj(4)", "p = Pm(1)"]


@pytest.fixture
def arrays():
    shapes = (5, 2), (7, 2), (5, 1), (7, 1), (7, 4), (1,)
    return [(0.1 + 0.8 * torch.rand(shape, dtype=torch.float64)).requires_grad_() for shape in shapes]


def total(x):
    return x.sum(-1, keepdim=True)


def as_complex(x):
    return torch.complex(x[..., 0::2], x[..., 1::2])


def as_pairs(z):
    return torch.view_as_real(z.resolve_conj()).flatten(-2)


def outer(x, y):
    return (x[..., :, None] * y[..., None, :]).flatten(-2)


def pointwise(x, y, a, b, w, p):
    d = x - y
    return {
        "Abs(x - y) + Sign(x - y) + Step(x - y) + ReLU(x - y)": d.abs() + d.sign() + (d >= 0) + d.relu(),
        "Exp(a) * Log(b) + XLogX(a) - Sqrt(b) / Rsqrt(a)": a.exp() * b.log() + a * a.log() - b.sqrt() * a.sqrt(),
        "Sin(a) + Cos(b) * Asin(a) + Acos(b) * Atan(a)": a.sin() + b.cos() * a.asin() + b.acos() * a.atan(),
        "Atan2(a, b) + SinXDivX(b) + Inv(Square(a))": a.atan2(b) + b.sin() / b + a**-2,
        "Divide(Add(a, Minus(b)), Mult(p, Subtract(2, b)))": (a - b) / (p * (2 - b)),
        "Pow(a, -3) + Powf(a, b) + a**0.3 + 2**b + Pow(a - 1, 19)": a**-3 + a**b + a**0.3 + 2**b + (a - 1) ** 19,
        "-a**2 - b - p / a / b + +a": -(a**2) - b - p / a / b + a,
        "a**b**2 * IntInv(3) + RatCst(2, 7) + IntCst(-2*3) + 1/3 + 1e-1": a**b**2 / 3 + 2 / 7 - 6 + 1 / 3 + 0.1,
        "Floor(7*a) + Round(7*b, 0) + Round(a, 2)": (7 * a).floor() + (7 * b).round() + a.round(decimals=2),
        "Mod(5*a, b, p) + Mod(5*a, b)": (5 * a - p) % b + p + 5 * a % b,
        "Clamp(a, b/2, b) + ClampInt(9*a, 2, 5)": a.clamp(b / 2, b) + (9 * a).clamp(2, 5),
        "DiffClampInt(9*a, 2, 5) + IfElse(a - b, p, a)": ((9 * a >= 2) & (9 * a <= 5)) + torch.where(a >= b, p, a),
        "(a < b) + 2*(a > b) + 4*(a <= a) + 8*(a >= 1) + (a == b) - (a != b)": (a < b) + 2.0 * (a > b) + 3,
        "LessThan(a, b) + LessOrEqual(b, b) + 2*Equal(a, a) + NotEqual(b, b)": (a < b) + 3.0,
        # A comparison is a number: 0 counts as not negative, and | multiplies.
        "IfElse(a < 0, p, b) + ((a < b) | (b < 1))": p + (a < b),
        "(x | y + 1) + Scalprod(a, y)": total(x * (y + 1)) + a * total(y),
        "SqDist(x, y) + SqNorm2(y) * Norm2(x)": total(d**2) + total(y**2) * total(x**2).sqrt(),
        "Normalize(x - y) + Zero(2) + SumT(a, 2)": d / total(d**2).sqrt() + a,
        "SqNormIso(p, x) + SqNormDiag(y, x) + SymSqNorm(w, x)": total((p + y) * x**2) + total(w * outer(x, x)),
        "WeightedSqNorm(y, x) + WeightedSqDist(w, x, y)": total(y * x**2) + total(w * outer(d, d)),
        "Min(w) + Max(w)*2 + Sum(w)": w.amin(-1, True) + 2 * w.amax(-1, True) + total(w),
        "ArgMin(w) / 3 + ArgMax(w)": w.argmin(-1, True).double() / 3 + w.argmax(-1, True),
        "Elem(w, 3) * Extract(w, 1, 2)": w[..., 3:] * w[..., 1:3],
        "ElemT(a, 4, 1) + ExtractT(y, 2, 4)": pad(a, (1, 2)) + pad(y, (2, 0)),
        "OneHot(2*a, 3) * Concat(b, x)": one_hot((2 * a[..., 0]).round().long(), 3) * torch.cat([b, x], -1),
        "MatVecMult(w, x)": (w.unflatten(-1, (2, 2)) * x[..., None, :]).sum(-1),
        "VecMatMult(x, w)": (w.unflatten(-1, (2, 2)) * x[..., None]).sum(-2),
        "TensorProd(x, y) + Kron(y, x, [2, 1], (1, 2))": outer(x, y) + outer(y, x),
        "TensorDot(x, y, [2], (2,), [], (), [1, 0]) + TensorDot(x, y, [2], [2], [0], [0])": outer(y, x) + total(x * y),
        "AutoFactorize(Factorize(Var(2, 1, 0) * Var(3,1,1), a))": a * b,
    }


def complex_numbers(x, y, a, b, w, p):
    z, v = as_complex(x), as_complex(w)
    return {
        "ComplexAdd(x, ComplexMult(Conj(w), ComplexSubtract(x, w)))": as_pairs(z + v.conj() * (z - v)),
        "ComplexDivide(ComplexExp(w), x) + ComplexExp1j(y)": as_pairs(v.exp() / z + (1j * y).exp()),
        "ComplexRealScal(p, Real2Complex(y)) + ComplexRealScal(Imag2Complex(x), a)": as_pairs(p * y + 1j * x * a),
        "ComplexReal(w) * ComplexAbs(w) + ComplexImag(w) * ComplexAngle(w)": v.real * v.abs() + v.imag * v.angle(),
        "ComplexSumT(ComplexSum(w), 4) * ComplexSquareAbs(x)": as_pairs(total(v).expand_as(v) * z.abs() ** 2),
    }


def derivatives_and_series(x, y, a, b, w, p):
    d, matrix = x - y, w.unflatten(-1, (2, 2))
    k = (-total(d**2)).exp()
    costs = (x[..., :, None] - y[..., None, :]).square().flatten(-2)
    paths = costs[..., [0]] + costs[..., [3]] + pad(costs[..., 1:3], (1, 0))
    return {
        "Grad(Exp(-SqDist(x, y)) * w, x, w)": -2 * d * k * total(w**2),
        "Grad(Grad(Exp(-SqDist(x, y)), x, 1), Var(1, 2, 1), x)": 2 * k * x - 4 * d * k * total(d * x),
        "Diff(Sin(x) * b, x, y) + Grad(a, y, b)": x.cos() * b * y,
        "GradMatrix(MatVecMult(w, Square(x)), x)": (matrix * 2 * x[..., None, :]).flatten(-2),
        "Divergence(x**3, x) + Laplacian(Exp(-SqDist(x, y)), y)": total(3 * x**2) + (4 * total(d**2) - 4) * k,
        "TraceOperator(MatVecMult(w, x), x) + 2 * SumLinOperator(MatVecMult(w, x), x)": total(w[..., ::3])
        + 2 * total(w),
        "AdjointOperator(MatVecMult(w, x), x, y)": (matrix * y[..., None]).sum(-2),
        "BSpline(Concat(Concat(0, b), 1), a, 1)": torch.where(a < b, a / b, (1 - a) / (1 - b)),
        "SoftDTW_SqDist(x, y, p)": -p * (-paths / p).logsumexp(-1, True),
    }


FAMILIES = [pointwise, complex_numbers, derivatives_and_series]


def dense(family, arrays):
    x, y, a, b, w, p = arrays
    pairs = x[:, None], y[None], a[:, None], b[None], w[None], p[None, None]
    return family(*(array.expand(5, 7, -1) for array in pairs))


@pytest.mark.parametrize("family", FAMILIES)
def test_operations(family, arrays):
    expected = dense(family, arrays)
    packed = "".join(f"Concat({text},\n" for text in expected) + "a" + ")" * len(expected)
    widths = [value.shape[-1] for value in expected.values()]
    found = Genred(packed, ALIASES, axis=1)(*arrays).split([*widths, 1], -1)
    for got, (text, value) in zip(found, expected.items(), strict=False):
        torch.testing.assert_close(got, value.sum(1).double(), rtol=1e-12, atol=1e-12, msg=text)


def test_every_operation_is_tried(arrays):
    tried = " ".join(text for family in FAMILIES for text in dense(family, arrays))
    assert {name for name in vocabulary.OPERATIONS if name.isidentifier()} <= set(re.findall(r"\w+", tried))


def test_gradients_of_two_orders(arrays):
    routine = Genred("Exp(-p * SqDist(x, y)) * b * a * Sum(w)", ALIASES, axis=0)
    assert torch.autograd.gradgradcheck(routine, arrays, fast_mode=True)


@pytest.mark.parametrize("axis", [0, 1])
def test_reductions(arrays, axis):
    x, y, _, b, w, _ = arrays = [array.detach() for array in arrays]
    values, shift = (x @ y.T)[..., None], (x @ y.T).amax(axis)[:, None]
    nearest = values[..., 0].topk(2, axis, largest=False)
    expected = {
        ("LogSumExp", "b", None): (values.exp() * b).sum(axis).log(),
        ("SumSoftMaxWeight", "w", None): (values.softmax(axis) * w).sum(axis),
        ("Max_ArgMax", None, None): tuple(values.max(axis)),
        ("KMin_ArgKMin", None, 2): tuple(part if axis else part.T for part in nearest),
        ("Max_SumShiftExpWeight", "w", None): torch.cat([shift, (values.exp() * w).sum(axis) / shift.exp()], -1),
    }
    for (name, weight, count), value in expected.items():
        routine = Genred("x|y", ALIASES, name, axis, opt_arg=count, formula2=weight)
        torch.testing.assert_close(routine(*arrays), value, msg=name)


def test_ranges_mean_the_same_pairs_over_either_axis():
    x, y, keep = torch.randn(4, 2), torch.randn(3, 2), torch.tensor([[True, False], [True, True]])
    ranges = from_matrix(torch.tensor([[0, 1], [1, 4]]), torch.tensor([[0, 1], [1, 3]]), keep)
    kept = x @ y.T * keep[[0, 1, 1, 1]][:, [0, 1, 1]]
    for axis in (0, 1):
        found = Genred("x|y", ALIASES[:2], axis=axis)(x, y, ranges=ranges)
        torch.testing.assert_close(found[:, 0], kept.sum(axis))


def test_the_shorthands_take_their_axis_and_count_from_the_output():
    x, y = torch.randn(5, 2), torch.randn(7, 2)
    variables = "x = Vi(2)", "y = Vj(2)"
    torch.testing.assert_close(generic_sum("x|y", "a = Vj(1)", *variables)(x, y), (y @ x.T).sum(1, True))
    torch.testing.assert_close(generic_logsumexp("x|y", "Vi(1)", *variables)(x, y), (x @ y.T).logsumexp(1, True))
    assert torch.equal(generic_argkmin("x|y", "a = Vi(3)", *variables)(x, y), (x @ y.T).argsort(1)[:, :3])


def test_positions_batches_and_the_shapes_of_parameters():
    x, y, p = torch.randn(3, 1, 5, 2), torch.randn(4, 7, 2), torch.randn(3, 4, 1)
    routine = Genred("(x|y) * Var(2,1,2)", ["x = Vi(1, 2)", "y = Vj(0, 2)"], axis=1)
    expected = (x @ y.mT).sum(-1, True)
    torch.testing.assert_close(routine(y, x, p), expected * p[..., None])
    torch.testing.assert_close(routine(y, x, p[..., None]), expected * p[..., None])
    for single in p[0, 0, 0], p[0, 0], p[0, :1]:
        torch.testing.assert_close(routine(y[0], x[0, 0], single), expected[0, 0] * p[0, 0])


def test_a_cauchy_kernel_as_state_space_models_write_it():
    v, z, w = (
        torch.randn(shape, dtype=torch.complex128).requires_grad_() for shape in ((3, 2, 6), (1, 1, 5), (1, 2, 6))
    )
    cauchy = Genred("ComplexDivide(v, z - w)", ["v = Vj(2)", "z = Vi(2)", "w = Vj(2)"], reduction_op="Sum", axis=1)
    found = torch.view_as_complex(cauchy(*map(torch.view_as_real, (v, z, w)), backend="GPU"))
    expected = (v[..., None, :] / (z[..., None] - w[..., None, :])).sum(-1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(result.abs().sum(), (v, z, w)) for result in (found, expected)))


def test_an_unused_alias_sets_its_size_and_integers_become_floats():
    count = portalazy.numpy.Genred("Exp(IntCst(1)) * k / 2", ["x = Vi(1)", "k = Vj(1)"], axis=1)
    found = count(np.ones((3, 1)), np.arange(4)[:, None])
    np.testing.assert_allclose(found, np.full((3, 1), 3 * np.e), rtol=1e-14, strict=True)


def test_a_routine_is_parsed_and_built_once_and_can_be_pickled(monkeypatch):
    x, y = torch.randn(5, 2), torch.randn(7, 2)
    routine = Genred("x|y", ["x = Vi(2)", "y = Vj(2)"], axis=1)
    expected, saved = routine(x, y), pickle.dumps(routine)
    with monkeypatch.context() as patch:
        patch.setattr(grammar, "_parse", None)
        patch.setattr(strings.Expression, "__call__", None)
        out = torch.empty(5, 1)
        assert Genred("x|y", ["x = Vi(2)", "y = Vj(2)"], axis=1)(x, y, backend="GPU", out=out) is out
    strings.expression.cache_clear()
    assert torch.equal(pickle.loads(saved)(x, y), expected) and torch.equal(out, expected)


@pytest.mark.parametrize("text", ["x * y / 2", "(x < y) / 2"])
def test_half_arguments_give_a_half_result(text):
    found = Genred(text, ["x = Vi(1)", "y = Vj(1)"], axis=1)(torch.ones(1, 1).half(), torch.full((1024, 1), 2).half())
    assert (found.dtype, found.item()) == (torch.float16, 512 if "<" in text else 1024)


def test_deep_nesting():
    depth = 3000
    assert strings.expression("Sin(" * depth + "x" + ")" * depth, ("x = Vi(2)",)).width == 2
    assert strings.expression("-" * depth + "x" + "+1" * depth, ("x = Vi(2)",)).width == 2
    assert Genred("(" * depth + "x" + ")" * depth, ["x = Vi(1)"])(torch.ones(4, 1)).item() == 4


@pytest.mark.parametrize(
    ("text", "place", "problem"),
    [
        ("Exp(-SqDist(x,z))", "column 15", "'z' is not a variable. The aliases are: x, y,"),
        ("a + exp(x)", "column 5", "Did you mean Exp"),
        ("a +\n  (x | w)", "line 2, column 6", "lengths 2 and 4"),
        ("Exp(x, y)", "column 1", "takes 1 operand, not 2"),
        ("Extract(w, a, 1)", "column 12", "operand 2 of Extract must be an integer"),
        ("a * Elem(x, 2)", "column 5", "not a part of a vector"),
        ("a * IntInv(0)", "column 5", "division by zero"),
        ("Conj(a)", "column 1", "are pairs of real ones"),
        ("Var(0, 2, 3)", "column 1", "category"),
        ("Grad(a * b, 2 * a, b)", "column 15", "must be a variable"),
        ("Exp(x", "column 6", "bracket is still open"),
        ("", "column 1", "something must follow"),
        ("x y", "column 3", "'y' cannot come here"),
        ("a < b < p", "column 7", "'<' cannot come here"),
        ("x^2", "column 2", r"x\*\*2"),
        ("x.exp()", "column 2", "no meaning"),
        ("print(x)", "column 1", "not an operation"),
        ("[x, y]", "column 1", "not a formula"),
        ("Sum_Reduction(x, 0)", "column 1", "reduction_op"),
    ],
)
def test_a_mistake_is_shown_where_it_is(text, place, problem):
    with pytest.raises(ValueError, match=f"At {place}: .*{problem}") as caught:
        Genred(text, ALIASES)
    assert str(caught.value).splitlines()[-1] == " " * (3 + int(place.split()[-1])) + "^"


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Genred("x", ["x = Vk(2)"]), ValueError, "column 5: an alias is"),
        (lambda: Genred("x", ["x = Vi(0)"]), ValueError, "a length from 1"),
        (lambda: Genred("x", ["x = Vi(1)", "x = Vj(1)"]), ValueError, "earlier alias"),
        (lambda: Genred(["x"], ALIASES), TypeError, "must be strings"),
        (lambda: Genred("x", "x = Vi(1)"), TypeError, "list of strings"),
        (lambda: Genred("x", ALIASES, "sum"), ValueError, "Unknown reduction_op"),
        (lambda: Genred("x", ALIASES, "KMin"), ValueError, "needs a K"),
        (lambda: Genred("x", ALIASES, "SoftMax"), ValueError, "needs a weight"),
        (lambda: Genred("x", ALIASES, axis=2), ValueError, "axis must be"),
        (lambda: generic_sum("x", "a = Pm(1)", *ALIASES), ValueError, "The output is"),
        (lambda: Genred("x", ALIASES)(torch.ones(3, 2)), TypeError, "takes 6 arrays, not 1"),
        (lambda: Genred("x", ALIASES[:1])(torch.ones(3, 1)), ValueError, r"rows, \(..., M, 2\), but has shape"),
        (lambda: Genred("x", ALIASES[:1])(np.ones((3, 2))), TypeError, "must be a torch array"),
        (lambda: Genred("p", ["p = Pm(2)"])(torch.ones(3)), ValueError, "a parameter"),
    ],
)
def test_bad_routines_and_arguments(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()
