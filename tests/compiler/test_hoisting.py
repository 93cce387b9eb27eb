"""Work on one point leaves the loop over pairs where that pays, and changes nothing but rounding."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import portalazy
from portalazy import masks
from portalazy._frontend.evaluation import worth_hoisting
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import LazyTensor, Pm, Vi, Vj

MAKES_ONE_GRAPH = torch.__version__ >= "2.8"

pytestmark = pytest.mark.torch_release

SPY = backend("cpu").variant()


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(worth_hoisting, "_HOST_CALL_WORK", -math.inf)


def launched(compute):
    """What `compute` returns, and the calls that reached a kernel."""
    calls = []
    SPY.before_launch = lambda call, values, prepared: calls.append(call)
    with portalazy.use(SPY):
        return compute(), calls


def clouds(width, rows=9, columns=11, tracked=True, dtype=torch.float64):
    return [torch.randn(count, width, dtype=dtype, requires_grad=tracked) for count in (rows, columns)]


def hoisted(lazy, reduction="logsumexp"):
    """The width of each part that runs first, and its number of points."""
    lines = (line.split() for line in repr(lazy.explain(reduction)).splitlines())
    return [(int(words[1]), int(words[-2])) for words in lines if words[0] == "first"]


def cosine(x, y):
    return F.cosine_similarity(x, y, dim=-1)


OF_A_POINT = {
    "normalize": lambda x: x.normalize(),
    "F.normalize": lambda x: F.normalize(x, dim=-1),
    "layer norm": lambda x: F.layer_norm(x, (784,)),
    "softmax": lambda x: x.softmax(-1),
    "tanh": lambda x: x.tanh(),
}


@pytest.mark.parametrize("function", OF_A_POINT.values(), ids=OF_A_POINT)
def test_a_large_call_is_left_with_the_bare_dot_product(function):
    x, y = clouds(784, 1000, 4000, dtype=torch.float32)
    lazy = function(Vi(x)) | function(Vj(y))
    assert hoisted(lazy) == [(784, 1000), (784, 4000)]
    assert lazy.explain("logsumexp").plan.register_tile
    with torch.no_grad():  # A row's work is then done once anyway.
        assert hoisted(lazy) == [(784, 4000)]


def test_the_norms_of_a_cosine_are_hoisted_in_each_spelling():
    x, y = clouds(784, 1000, 4000, dtype=torch.float32)
    x, y = Vi(x), Vj(y)
    assert hoisted(cosine(x, y)) == [(784, 1000), (784, 4000)]
    assert hoisted((x | y) / (x.norm2() * y.norm2())) == [(1, 1000), (1, 4000)]
    assert hoisted((x * y / (x.norm2() * y.norm2())).sum(-1)) == [(1, 1000), (1, 4000)]
    assert hoisted(x.sqnorm2() + y.sqnorm2() - 2 * (x | y)) == [(1, 1000), (1, 4000)]


def test_nothing_is_hoisted_that_would_not_pay():
    def formula(*sizes):
        x, y = clouds(*sizes, dtype=torch.float32)
        return cosine(Vi(x), Vj(y))

    assert not hoisted(formula(3, 100, 100))
    assert not hoisted(formula(64, 30, 30))
    assert hoisted(formula(64, 1, 100_000), "sum") == [(64, 1)]  # Each column is in only one pair.
    x, y = clouds(3, 50_000, 50_000, dtype=torch.float32)
    sigma = torch.ones(1, requires_grad=True)
    assert not hoisted((-Vi(x).sqdist(Vj(y)) / (2 * Pm(sigma) ** 2)).exp(), "sum")
    assert not hoisted(Vi(x).sqdist(Vj(y)).sin() * (Vj(y)[:, :, 0] + 1), "sum")
    assert not hoisted(formula(64, 5000, 5000).masked(masks.band(0)))


def test_a_part_stores_no_more_than_a_few_times_the_calls_arrays():
    x, t = torch.randn(2000, 512), torch.randn(100_000, 1)
    features = (Vj(t) * Pm(torch.randn(512))).sin()
    assert hoisted(Vi(x) | features) == []
    assert hoisted(Vi(x) | (Vj(t[:4000]) * Pm(torch.randn(512))).sin()) == [(512, 4000)]

    # With a shift for each batch entry, the unit vectors do not fit, but their norms do.
    y, shifts = torch.randn(20_000, 64), LazyTensor(torch.randn(100, 1, 1, 64))
    assert hoisted(Vi(x[:, :64]) | (Vj(y) + shifts).normalize()) == [(1, 20_000)]
    assert hoisted(Vi(x[:, :64]) | Vj(y.expand(100, -1, -1)).normalize()) == [(1, 20_000)]


def test_an_input_that_the_user_has_placed_stays_in_the_kernel():
    x, y = clouds(64, 5000, 5000, False, torch.float32)
    assert hoisted(cosine(Vi(x), Vj(y)))
    assert not hoisted(cosine(Vi(x), LazyTensor(y[None], placement="global")))


def test_both_sides_share_one_kernel_and_have_every_derivative(at_any_size):
    x, y = clouds(20)

    def lazy(x, y):
        return cosine(Vi(x), Vj(y)).logsumexp(dim=1)

    def dense(x, y):
        return cosine(x[:, None], y).logsumexp(1, keepdim=True)

    def second(function):
        first = torch.autograd.grad(function(x, y).square().sum(), (x, y), create_graph=True)
        return first, torch.autograd.grad(sum(each.square().sum() for each in first), (x, y))

    _, (of_x, of_y, _) = launched(lambda: lazy(x, y))
    assert of_x.program is of_y.program
    assert_close(second(lazy), second(dense))
    tangents = torch.randn_like(x), torch.randn_like(y)
    assert_close(*(torch.func.jvp(function, (x, y), tangents) for function in (lazy, dense)))
    stack = torch.randn(3, *y.shape, dtype=y.dtype)
    assert_close(*(torch.vmap(function, (None, 0))(x, stack) for function in (lazy, dense)))


def test_a_side_without_a_gradient_gets_none(at_any_size):
    x, y = clouds(20)
    _, calls = launched(lambda: torch.autograd.grad(cosine(Vi(x), Vj(y.detach())).logsumexp(dim=1).sum(), x))
    assert [(call.rows, call.columns) for call in calls] == [(9, 1), (11, 1), (9, 11), (9, 11), (9, 1)]


def splats(x, centres, angles, widths):
    along = (x - centres).sum(-1) * angles.cos() + angles.sin()
    return (-((along * widths.exp()) ** 2)).exp()


@pytest.mark.parametrize("kind", ["condition", "graph"])
def test_one_call_computes_several_parts_and_padding_stays_out_of_their_gradients(kind, at_any_size):
    x, y = clouds(1)
    is_real = torch.arange(11) < 8
    angles = torch.randn(11, 1, dtype=x.dtype).where(is_real[:, None], torch.nan).requires_grad_()
    scale = torch.tensor([0.5], dtype=x.dtype, requires_grad=True)
    lazy = splats(Vi(x), Vj(y), Vj(angles), Vj(angles) * Pm(scale))
    lazy = lazy.masked(Vj(is_real[:, None]) if kind == "condition" else is_real.expand(9, 11).to_sparse())
    assert hoisted(lazy, "sum") == [(3, 11)]
    dense = splats(x[:, None], y[:8], angles[:8, 0], angles[:8, 0] * scale).sum(1, keepdim=True)
    found, arrays = lazy.sum(dim=1), (x, y, angles, scale)
    assert_close(found, dense)
    assert_close(*(torch.autograd.grad(each.square().sum(), arrays) for each in (found, dense)))


def test_a_selection_keeps_its_bits_and_its_gradient_meets_only_the_winners(monkeypatch):
    x, y = clouds(20, 20, 40, dtype=torch.float32)
    y.data[7], y.data[30:] = torch.nan, y.data[20:30]

    def search():
        lazy = cosine(Vi(x).softmax(-1), Vj(y).tanh() / 3)
        with torch.no_grad():
            untracked = lazy.Kmin(12, dim=1)
        values, columns = lazy.Kmin_argKmin(12, dim=1)
        return untracked, values, columns, lazy.argKmin(12, dim=1), torch.autograd.grad(values.sum(), y)[0]

    expected, plain_calls = launched(search)
    monkeypatch.setattr(worth_hoisting, "_HOST_CALL_WORK", -math.inf)
    found, calls = launched(search)
    assert len(calls) == len(plain_calls) + 3
    assert_close(found, expected, rtol=0, atol=0)
    assert found[0].equal(found[1])


def test_half_types_are_rounded_only_once(monkeypatch):
    x, y = clouds(20, dtype=torch.bfloat16)
    expected = cosine(x.double()[:, None], y.double()).sum(1, keepdim=True)
    monkeypatch.setattr(worth_hoisting, "_HOST_CALL_WORK", -math.inf)
    found, calls = launched(lambda: cosine(Vi(x), Vj(y)).sum(dim=1))
    assert len(calls) == 3
    assert_close(found, expected.bfloat16(), rtol=2**-8, atol=1e-6)


def test_only_a_pair_that_is_kept_reports_a_divisor_of_zero(at_any_size):
    x, y = clouds(20, tracked=False)
    counts = Vj(torch.arange(11)[:, None])
    lazy = Vi(x) | (Vj(y).normalize() * (7 // counts))
    expected = x @ (F.normalize(y) * (7 // torch.arange(11).clamp(1))[:, None])[1:].T
    assert_close(lazy.masked(counts > 0).sum(dim=1)[:, 0], expected.sum(1))
    with pytest.raises(ZeroDivisionError):
        lazy.sum(dim=1)


@pytest.mark.skipif(not MAKES_ONE_GRAPH, reason="fullgraph=True needs torch 2.8")
def test_a_graph_with_symbolic_sizes_is_traced_once(monkeypatch):
    monkeypatch.setattr(worth_hoisting, "_HOST_CALL_WORK", 1e5)
    graphs = []

    def counting(graph, example):
        graphs.append(graph)
        return graph

    compiled = torch.compile(
        lambda x, y: cosine(Vi(x), Vj(y)).logsumexp(dim=1), backend=counting, dynamic=True, fullgraph=True
    )
    for rows, columns in ((100, 120), (5, 7)):
        x, y = clouds(20, rows, columns)
        torch._dynamo.mark_static(x, 1), torch._dynamo.mark_static(y, 1)
        found, calls = launched(lambda: compiled(x, y))  # noqa: B023
        assert len(calls) == (3 if rows == 100 else 1)
        assert_close(found, cosine(x[:, None], y).logsumexp(1, keepdim=True))
    assert len(graphs) == 1
