"""How networks run. `torch/test_torch_functions.py` and the conformance suite check what each layer computes."""

import itertools

import pytest
import torch
from torch import nn

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy.torch import Vi, Vj


def network(*widths):
    torch.manual_seed(0)
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).double()


def points(count, width=3):
    return torch.randn(count, width, dtype=torch.float64, requires_grad=True)


def assert_same(found, expected, inputs, order=1):
    for _ in range(order + 1):
        assert (found - expected).norm() <= 1e-12 * expected.norm()
        if _ < order:
            seed = torch.randn_like(expected)
            found, expected = (
                torch.cat(
                    [
                        part.flatten()
                        for part in torch.autograd.grad((out * out * seed).sum(), inputs, create_graph=True)
                    ]
                )
                for out in (found, expected)
            )


@pytest.mark.parametrize("widths", [(3, 1, 1), (3, 17, 70, 2), (3, 512, 512, 1)], ids=str)
def test_widths(widths):
    mlp, x, y = network(*widths), points(37), points(5)
    assert_same(mlp(Vi(x) - Vj(y)).sum(dim=1), mlp(x[:, None] - y).sum(1), [x, y, *mlp.parameters()])


@pytest.mark.parametrize("lanes", [1, 2, 16])
def test_second_derivatives_with_a_shared_layer(spy, lanes):
    layer, x, y = network(9, 9), points(21, 9), points(5, 9)
    with portalazy.use(spy.variant(overrides=PlanOverrides(lanes=lanes, unroll=1))):
        found = layer(layer(Vi(x) * Vj(y)).tanh()).sum(dim=0)
    assert_same(found, layer(layer(x[:, None] * y).tanh()).sum(0), [x, *layer.parameters()], order=2)


def test_the_text_does_not_grow_with_the_width(spy):
    def lines(width):
        spy.sources.clear()
        network(3, width, width, 1)(Vi(points(2)) - Vj(points(2))).sum(dim=1).sum().backward()
        return sum(source.text.count("\n") for source in spy.sources)

    assert lines(512) < 1.05 * lines(64)


def test_weights_of_any_depth_take_one_pass_and_bounded_memory(spy):
    mlp = network(3, *[20] * 6, 1)

    def backward_bytes(rows):
        result = mlp(Vi(points(rows).detach()) - Vj(points(3).detach())).sum(dim=1).sum()
        spy.allocated.clear()
        result.backward()
        return sum(spy.allocated)

    enough = 64 * 64 * spy.limits.compute_units
    assert backward_bytes(enough) == backward_bytes(3 * enough)
    assert len(spy.sources) == 2


@pytest.mark.parametrize("entries", [0, 3000])
def test_weights_that_a_batch_shares_have_no_partial_sum_per_entry(spy, entries):
    mlp = network(3, 40, 40, 1)
    x, y = (torch.randn(entries, count, 3, dtype=torch.float64) for count in (2, 3))
    found = mlp(Vi(x) - Vj(y)).sum(dim=2)
    assert_same(found, mlp(x[:, :, None] - y[:, None]).sum(2), list(mlp.parameters()))
    assert max(spy.allocated) <= 8 * 40 * 40 * 100 * spy.limits.compute_units


def test_a_layer_of_one_point_runs_once_per_point():
    left, right, x, y = network(3, 40, 8), network(3, 40, 8), points(6), points(50)
    lazy = (left(Vi(x)) | right(Vj(y))).sin()
    explained = lazy.explain()
    assert "8 values, once for each of 6 points" in str(explained)
    assert "8 values, once for each of 50 points" in str(explained)
    assert "tanh" not in explained.source
    expected = (left(x) @ right(y).T).sin()
    inputs = [x, y, *left.parameters(), *right.parameters()]
    assert_same(lazy.sum(dim=1), expected.sum(1, keepdim=True), inputs, order=2)
    assert_same(lazy.dense(), expected, inputs)
    assert_same(lazy.Kmin(2, dim=0), expected.topk(2, 0, largest=False).values.T, inputs)


def test_computed_weights_are_computed_once():
    x, y, weights = points(6), points(5), torch.randn(90, dtype=torch.float64, requires_grad=True)
    lazy = (Vi(x) - Vj(y)).vecmatmult(portalazy.torch.Pm(weights).exp())
    assert "90 values, once for each of 1 points" in str(lazy.explain())
    assert_same(lazy.sum(dim=1), ((x[:, None] - y) @ weights.exp().view(3, 30)).sum(1), [x, weights])
