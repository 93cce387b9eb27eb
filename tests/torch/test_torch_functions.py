"""torch's functions and modules on lazy tensors, against the same calls on dense tensors."""

import math
import operator
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from portalazy.conformance.networks import hardswish, softshrink
from portalazy.conformance.operations import clamp
from portalazy.torch import LazyTensor, Vi, Vj

pytestmark = pytest.mark.torch_release

INF, NAN = math.inf, math.nan


def draw(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def pairs(width=4, dtype=torch.float64):
    """x_i - y_j, lazy and dense, and the tensors that it is made from."""
    x, y = draw(5, width, dtype=dtype).requires_grad_(), draw(7, width, seed=1, dtype=dtype).requires_grad_()
    return Vi(x) - Vj(y), x[:, None] - y, [x, y]


def assert_same(found, expected, name=""):
    tolerance = 1e-5 if found.dtype == torch.float32 else 1e-12
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance, equal_nan=True, msg=lambda text: f"{name}: {text}"
    )


def derivatives(value, inputs, order):
    """The value, then for each order the gradients of a random sum of what came before."""
    found, last = [value], [value]
    for _ in range(order):
        total = sum((part * draw(*part.shape, seed=2, dtype=part.dtype)).sum() for part in last)
        last = torch.autograd.grad(total, inputs, create_graph=True, materialize_grads=True)
        found += last
    return found


# The references of the functions on which torch's releases disagree.
SPELLED_OUT = {
    str(nn.Hardswish()): hardswish,
    str(nn.Softshrink()): softshrink,
    "clamp": lambda x: clamp(x, 0).pow(2) + clamp(x, high=1) + clamp(x, -1) + torch.max(x, -x),
}


def at_points(functions, *points, order=0):
    """Each function at each point, in one kernel. Each has its own columns, so their derivatives stay apart."""
    inputs = [point[:, None].repeat(1, len(functions)).requires_grad_(order > 0) for point in points]
    columns = [Vi(array).unbind(2) if len(functions) > 1 else [Vi(array)] for array in inputs]
    lazy = torch.cat([f(*(parts[k] for parts in columns)) for k, f in enumerate(functions.values())], -1)
    references = [SPELLED_OUT.get(name, f) for name, f in functions.items()]
    dense = torch.stack([f(*(array[:, k] for array in inputs)) for k, f in enumerate(references)], -1)
    results = derivatives(lazy.sum(dim=1), inputs, order), derivatives(dense, inputs, order)
    return [
        (f"{name}, result {number}", found[:, k], expected[:, k])
        for number, (found, expected) in enumerate(zip(*results, strict=True))
        for k, name in enumerate(functions)
    ]


def named(*names):
    return {name: getattr(torch, name) for name in names}


ACTIVATIONS = {
    str(module): module
    for module in (
        *(nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(0.2), nn.RReLU().eval(), nn.Threshold(0.5, -2), nn.Hardtanh(-0.5, 3)),
        *(nn.ELU(0.7), nn.SELU(), nn.CELU(1.5), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Hardswish()),
        *(nn.Softplus(), nn.Softplus(2, 1), nn.Softplus(-1), nn.LogSigmoid(), nn.Sigmoid(), nn.Tanh()),
        *(nn.Softsign(), nn.Hardshrink(1), nn.Softshrink(), nn.Tanhshrink(), nn.Identity(), nn.Dropout().eval()),
    )
}
KINKS = [0.0, -0.0, 0.3, -0.7, 0.5, -0.5, 1, -1, 3, -3, 6, 2.2, -4.5, 19, 25, -25, 100, -100, 1000, -1000, 1e12, -1e12]
SPECIAL = [INF, -INF, NAN]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_activations_have_torchs_derivatives_at_kinks_and_far_out(dtype):
    for name, found, expected in at_points(ACTIVATIONS, torch.tensor(KINKS, dtype=dtype), order=2):
        assert_same(found, expected, name)


def test_activations_of_infinities_and_nan():
    for name, found, expected in at_points(ACTIVATIONS, torch.tensor(SPECIAL, dtype=torch.float64)):
        assert_same(found, expected, name)


def test_slopes_at_kinks_do_not_follow_torchs_release():
    # Each function, its kink, and the slope there.
    kinks = [
        (lambda h: h.clamp(-1, 2), -1, 1),
        (lambda h: torch.clamp(h, max=2), 2, 1),
        (lambda h: h.clamp(3 * h - 2, 5), 1, 1),
        (lambda h: torch.fmax(h, 3 * h - 2), 1, 1),
        (lambda h: torch.fmin(3 * h - 2, h), 1, 3),
        (F.hardswish, -3, 0),
        (F.hardswish, 3, 1),
    ]
    functions, places, slopes = zip(*kinks, strict=True)
    x = torch.tensor([places], dtype=torch.float32, requires_grad=True)
    total = torch.cat([f(h) for f, h in zip(functions, Vi(x).unbind(2), strict=True)], -1).sum(dim=1)
    assert torch.autograd.grad(total.sum(), x)[0].tolist() == [list(slopes)]


def test_activations_whose_second_derivative_torch_lacks_or_overflows():
    functions = {"mish": F.mish, "hardsigmoid": F.hardsigmoid}
    for name, found, expected in at_points(functions, torch.tensor(KINKS), order=1):
        assert_same(found, expected, name)
    x = torch.tensor([[-1e30], [-1000.0], [1000.0], [1e30]], requires_grad=True)
    total = (F.mish(Vi(x)) + F.gelu(Vi(x), approximate="tanh")).sum(dim=1)
    (slope,) = torch.autograd.grad(total.sum(), x, create_graph=True)
    assert slope.flatten().tolist() == [0, 0, 2, 2]
    assert torch.autograd.grad(slope.sum(), x)[0].flatten().tolist() == [0, 0, 0, 0]


SMOOTH = named("tan", "sinh", "cosh", "asinh", "exp2", "frac") | {
    "atanh": lambda x: torch.atanh(x / 40),
    "acosh": lambda x: torch.acosh(1.5 + x * x),
    "log2": lambda x: torch.log2(0.25 + x * x),
    "log10": lambda x: torch.log10(1 + x * x),
    "reciprocal": lambda x: torch.reciprocal(x + 0.1),
    "logit": lambda x: torch.logit(x / 10 + 0.5, 0.01),
    "hypot": lambda x: torch.hypot(x, 1 + x),
    "logaddexp": lambda x: torch.logaddexp(x, -x),
    "xlogy": lambda x: torch.xlogy(x, 2 + x * x),
    "lerp": lambda x: torch.lerp(x, x * x, x),
    "fmod": lambda x: torch.fmod(x * x * x, -1.75),
    "addcmul": lambda x: torch.addcmul(x, x, x + 1, value=0.5) + torch.addcdiv(x, x, x + 0.1, value=2),
    "alpha": lambda x: torch.add(x, x * x, alpha=3) * torch.sub(x, 1, alpha=0.5) + torch.rsub(x, 2, alpha=3),
    "where": lambda x: torch.where(x > 0, x * x, torch.zeros_like(x)).masked_fill(x > 2, 1.5).where(x < 9, -x),
    "clamp": lambda x: x.clamp(min=0).pow(2) + torch.clamp(x, max=1) + x.clamp_min(-1) + torch.max(x, -x),
    "detach": lambda x: x * x.detach(),
}


def test_elementwise_functions_and_their_derivatives():
    points = torch.tensor([0, 1e-9, 0.3, -0.7, 1, -1, 2, -4.5, 21, -30], dtype=torch.float64)
    for name, found, expected in at_points(SMOOTH, points, order=2):
        assert_same(found, expected, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_elementwise_functions_keep_their_relative_accuracy_and_special_values(dtype):
    functions = named("tan", "sinh", "cosh", "asinh", "acosh", "atanh", "exp2", "log2", "log10", "reciprocal", "ceil")
    functions |= named("trunc", "frac", "deg2rad", "rad2deg", "nan_to_num", "logit", "sign", "round", "ones_like")
    functions |= named("isnan", "isinf", "isfinite", "logical_not")
    sizes = [0, 1e-30, 1e-6, 0.3, 0.999, 1, 1.0001, 2.5, 19, 21, 89, 1e4, 1e20, 8e37]
    points = torch.tensor([*sizes, *(-size for size in sizes), *SPECIAL], dtype=dtype)
    for name, found, expected in at_points(functions, points):
        if "deg2rad" in name or "rad2deg" in name or "sinh" in name or "cosh" in name:
            expected = getattr(torch, name.partition(",")[0])(points.double()).to(dtype)  # torch overflows early.
        tolerance = 1e-5 if dtype == torch.float32 else 1e-12
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=0, equal_nan=True, msg=name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_of_powers_are_integers(dtype):
    exponents = torch.arange(11, dtype=dtype)
    h = Vi(torch.stack([2 ** (9 * exponents - 40), 10**exponents], -1))
    found = torch.cat([torch.log2(h[0]), torch.log10(h[1])], -1).sum(dim=1)
    assert torch.equal(found, torch.stack([9 * exponents - 40, exponents], -1))


DIVISIONS = named("fmod", "remainder", "floor_divide") | {"trunc": partial(torch.div, rounding_mode="trunc")}


def test_binary_functions_at_special_values():
    functions = DIVISIONS | named("hypot", "logaddexp", "xlogy", "fmin", "fmax", "gt", "ge", "min", "pow")
    functions |= named("logical_and", "logical_or", "logical_xor")
    values = torch.tensor([0, 0.1, 1, -1, -7.5, 1e-200, 1e20, *SPECIAL], dtype=torch.float64)
    for name, found, expected in at_points(functions, *torch.cartesian_prod(values, values).T):
        assert_same(found, expected, name)


def test_integer_division_is_exact():
    numerators = torch.tensor([0, 7, -7, 2**24 + 1, 2**53 + 1, 2**63 - 1, -(2**63) + 1, 10**18 + 3])
    divisors = torch.tensor([1, -1, 2, -3, 10**9 + 7, 2**62 + 1])
    for name, found, expected in at_points(DIVISIONS, *torch.cartesian_prod(numerators, divisors).T):
        assert torch.equal(found, expected), name


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(4), nn.Linear(4, 6)
        self.down, self.tied = nn.Parameter(torch.empty(3, 4)), nn.Parameter(torch.empty(4, 4))

    def forward(self, h):
        value, gate = self.up(self.norm(h)).chunk(2, dim=-1)
        out = (value * gate.sigmoid()).contiguous() @ self.down
        out += h @ self.tied.T / h.size(-1)
        return torch.matmul(out.type_as(h), self.tied)


class Both(nn.Bilinear):
    def forward(self, h):
        return super().forward(*h.split([1, 3], -1))


def randomized(module):
    module = module.double().eval()
    for seed, tensor in enumerate(module.state_dict().values()):
        if tensor.is_floating_point():
            tensor.copy_(draw(*tensor.shape, seed=seed).abs() * (1 if tensor.ndim == 1 else draw(*tensor.shape)))
    return module


def assert_same_derivatives(lazy, dense, inputs):
    results = derivatives(lazy.sum(dim=1), inputs, 2), derivatives(dense.sum(1), inputs, 2)
    for number, (found, expected) in enumerate(zip(*results, strict=True)):
        assert (found - expected).norm() <= 1e-12 * expected.norm(), number


def test_layers_and_the_derivatives_of_their_weights():
    layers = nn.ModuleList([Residual(), Both(1, 3, 2), nn.RMSNorm(4), nn.GLU(), nn.PReLU(), nn.Softmax(-1)])
    layers += [nn.LogSoftmax(-1), nn.Softmin(2), nn.Sequential(nn.Linear(4, 1, bias=False), nn.Linear(1, 3))]
    by_channel = nn.Sequential(nn.BatchNorm1d(4), nn.PReLU(4))  # Dense torch wants their channels on axis 1.
    everything = randomized(nn.ModuleList([layers, by_channel]))
    h, dense, points = pairs()
    lazy = torch.cat([*(layer(h) for layer in layers), by_channel(h)], dim=-1)
    dense = torch.cat([*(layer(dense) for layer in layers), by_channel(dense.flatten(0, 1)).view(5, 7, 4)], dim=-1)
    assert_same_derivatives(lazy, dense, [*points, *everything.parameters()])


@pytest.mark.parametrize("padding", [None, 2, -1])
def test_embedding_and_its_padding_row(padding):
    table, i, j = draw(6, 3).requires_grad_(), torch.arange(5) % 4, torch.arange(7) % 3
    lazy = F.embedding(Vi(i[:, None]) + Vj(j[:, None]), table, padding)
    assert_same_derivatives(lazy.sin(), F.embedding(i[:, None] + j, table, padding).sin(), [table])


def test_a_tensor_takes_lazy_indices():
    table, i, j = draw(4, 3, 2), torch.arange(5) % 4, torch.arange(7) % 3
    I_i, J_j = Vi(i[:, None]), Vj(j[:, None])
    lazy = torch.cat([table[I_i, J_j], table[I_i, 1, :], nn.Parameter(table[0])[J_j]], -1)
    dense = torch.broadcast_tensors(table[i[:, None], j], table[i[:, None], 1], table[0][j])
    assert_same(lazy.sum(dim=1), torch.cat(dense, -1).sum(1))


def statistics(h):
    return [
        *(h.mean(-1, keepdim=True), h.sum(-1, keepdim=True), h.var(-1, keepdim=True), h.softmax(-1)),
        *(h.std(-1, False, True), h.logsumexp(-1, True), h.max(-1, keepdim=True).values, torch.amin(h, -1, True)),
        *(h.norm(order, dim=-1, keepdim=True) for order in (1, 2, 3.5, INF)),
        *(F.normalize(h, dim=-1), F.cosine_similarity(h, h * h, -1).unsqueeze(-1)),
        *(F.pairwise_distance(h, -h, keepdim=True), torch.stack(h.unbind(-1)[::-1], -1)),
    ]


def test_statistics_of_the_vector_axis():
    h, dense, points = pairs()
    assert_same_derivatives(torch.cat(statistics(h), -1), torch.cat(statistics(dense), -1), points)


def test_ties_zeros_and_infinities_along_the_vector_axis():
    def apply(h):
        parts = torch.amax(h, -1, True), h.softmax(-1), h.log_softmax(-1), torch.logsumexp(h, -1, True)
        return torch.cat([*parts, F.normalize(h, 3, -1, 0.5), F.layer_norm(h, (3,)), h.any(-1, True) * h], -1)

    x = torch.tensor([[0.1, 0.1, 0.1], [0, 0, 0], [2, -1, 2], [1000, -1000, 999]], dtype=torch.float64)
    x.requires_grad_()
    results = derivatives(apply(Vi(x)).sum(dim=1), [x], 1), derivatives(apply(x), [x], 1)
    for found, expected in zip(*results, strict=True):
        assert_same(found, expected)
    x = torch.tensor([[-INF, 0, 1], [-INF, -INF, -INF], [INF, 0, 1], [NAN, 0, 1]], dtype=torch.float64)
    assert_same(apply(Vi(x)).sum(dim=1), apply(x))


def test_a_dim_of_i_or_j_computes_a_reduction():
    h, dense, _ = pairs()
    assert_same(torch.sum(h, dim=1), dense.sum(1))
    assert_same(torch.mean(h, 0), dense.mean(0))
    assert_same(torch.logsumexp(h, axis=1), dense.logsumexp(1))
    assert torch.equal(torch.max(h, 1).indices, dense.max(1).indices)
    assert_same((h - h.mean(1, keepdim=True)).sum(0, keepdim=True), (dense - dense.mean(1, True)).sum(0, True))


def test_a_tensor_on_the_left_of_an_operator():
    h, dense, _ = pairs()
    t = nn.Parameter(draw(4).abs())
    operators = [getattr(operator, name) for name in ("add", "sub", "mul", "truediv", "mod", "pow", "lt", "ge", "ne")]
    lazy = [*(apply(t, h) for apply in operators), t | h, (t > 1) & (h > 0)]
    dense = [*(apply(t, dense) for apply in operators), (dense @ t)[..., None], (t > 1) & (dense > 0)]
    assert_same(torch.cat(lazy, -1).dense(), torch.cat(dense, -1))
    assert_same(draw(2, 5) @ h[0], draw(2, 5) @ h[0].dense())


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "mod", "pow", "or"])
def test_an_augmented_assignment_leaves_the_tensor_alone(name):
    h, t = pairs()[0], draw(4)
    result = getattr(operator, f"__i{name}__")(t, h)
    assert result._formula.handle == getattr(operator, f"__{name}__")(t, h)._formula.handle
    assert torch.equal(t, draw(4))


def test_an_edit_in_place_shows_in_the_argument_and_not_in_its_arrays():
    modules = nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.SiLU, nn.Mish, nn.ReLU6, nn.Hardswish, nn.Hardsigmoid
    edits = [*(module(inplace=True) for module in modules), torch.relu_, F.elu_, lambda h: h.mul_(2).clamp_(max=1)]
    x = draw(6, 2, dtype=torch.float32)
    lazy, dense = [Vi(x) for _ in edits], [x.clone() for _ in edits]
    for edit, h, tensor in zip(edits, lazy, dense, strict=True):
        assert edit(h) is h
        edit(tensor)
    assert_same(torch.cat(lazy, -1).sum(dim=1), torch.cat(dense, -1))
    assert torch.equal(x, draw(6, 2, dtype=torch.float32))


def test_types_promote_and_convert():
    h, dense, _ = pairs(dtype=torch.float32)
    layer = nn.Linear(4, 2).double()
    assert_same(layer(h).sum(dim=1), layer(dense.double()).sum(1))
    assert [h.double().dtype, h.to(torch.int32).dtype, h.bool().dtype] == ["float64", "int64", "bool"]
    assert h.double().to(h.dtype).dtype == h.double().to(h).dtype == "float32"
    assert h.float() is h.to(h.device) is h
    assert draw(2).type_as(h).dtype == torch.float32
    assert torch.equal((3 * h).long().sum(dim=1), (3 * dense).long().sum(1))


@pytest.mark.parametrize(
    "apply", [F.linear, lambda h, W: h @ W, lambda h, W: h @ W.T, lambda h, W: F.linear(h, W.T)], ids=list("abcd")
)
def test_weights_are_not_copied(apply):
    h, dense, _ = pairs()
    weight = draw(4, 4)
    lazy = apply(h, weight)
    weight.mul_(2)
    assert_same(lazy.sum(dim=1), apply(dense, weight).sum(1))


def test_new_numbers_compile_nothing(spy):
    h = pairs()[0]

    def run(number):
        F.softplus(F.leaky_relu(F.layer_norm(h, (4,), eps=number), number), number).sum(dim=1)
        return len(spy.sources)

    assert 0 < run(0.1) == run(0.3)


H = Vi(torch.ones(5, 4)) - Vj(torch.ones(7, 4))
K = H.sum(-1)
W = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: torch.cummax(H, -1), TypeError, "torch.cummax is not supported.*before they are made lazy"),
        (lambda: torch.cumsum(H, 1), ValueError, "vector axis"),
        (lambda: K.cumsum(-1), ValueError, "could mean j"),
        (lambda: torch.linalg.cross(H, H), ValueError, "length 3, not 4"),
        (lambda: H.view(-1), AttributeError, "Tensor.view.*flat"),
        (lambda: H.no_such_thing, AttributeError, "no attribute 'no_such_thing'"),
        (lambda: torch.exp(H, out=W), TypeError, "torch.exp.*'out'"),
        (lambda: torch.sum(H, -1, dtype=torch.float64), TypeError, r"torch.sum.*\.to\(dtype\)"),
        (lambda: F.softmax(H, -1, dtype=torch.float64), TypeError, "softmax.*'dtype'"),
        (lambda: torch.argmax(H), ValueError, "needs one axis"),
        (lambda: torch.sum(K, dim=-1), ValueError, "ambiguous.*dim=2.*dim=1"),
        (lambda: K.softmax(-1), ValueError, "ambiguous"),
        (lambda: nn.Softmax(dim=1)(H), ValueError, "vector axis.*sumsoftmaxweight"),
        (lambda: F.normalize(H), ValueError, "vector axis"),
        (lambda: torch.cat([H, H]), ValueError, "vector axis"),
        (lambda: torch.stack([H, H], -1), ValueError, "torch.cat"),
        (lambda: H.split([1, 2], -1), ValueError, "length 4"),
        (lambda: H.unsqueeze(-1), ValueError, "one vector axis"),
        (lambda: nn.Linear(2, 4)(H), ValueError, r"\(4, 4\).*not \(4, 2\)"),
        (lambda: F.linear(H, W[:1], W[0]), ValueError, "bias"),
        (lambda: F.linear(H, H), TypeError, "matvecmult"),
        (lambda: nn.Bilinear(2, 8, 1)(H, H), ValueError, "weight of bilinear"),
        (lambda: nn.LayerNorm(7)(K), ValueError, r"must be \(1,\)"),
        (lambda: nn.PReLU(7)(K), ValueError, "weight of prelu"),
        (lambda: nn.GLU()(H[:3]), ValueError, "even"),
        (lambda: nn.BatchNorm1d(4)(H), ValueError, r"eval\(\)"),
        (lambda: nn.Embedding(3, 2, max_norm=1)(K), ValueError, "max_norm"),
        (lambda: W[0].add_(H), TypeError, "not in place"),
        (lambda: H[:2].relu_(), ValueError, "slice"),
        (lambda: K.clone().add_(H), ValueError, "cannot change the shape"),
        (lambda: H.to(torch.int8), ValueError, "float32"),
        (lambda: H.to("meta"), ValueError, "cannot move"),
        (lambda: torch.floor_divide(H.long(), 0), ZeroDivisionError, "zero"),
    ],
)
def test_errors_say_what_to_write_instead(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_valid_calls_that_resemble_those_errors():
    assert nn.Dropout(0)(H) is H
    assert K.sum(-1).shape == torch.sum(K, dim=2).shape == K.squeeze(-1).shape == (5, 7)
    assert K.size() == (5, 7, 1)
    assert isinstance(H[:2].clone().relu_(), LazyTensor)
    assert H.logsumexp(-1).shape == (5, 7)
