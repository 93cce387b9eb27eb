"""Vectors as small tensors: contractions and Kronecker products, short enough to unroll and long enough to loop."""

import math

import pytest
import torch

from portalazy.torch import LazyTensor, Vi, Vj


def rand(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def assert_same_to_second_order(lazy, dense, inputs):
    results = []
    for value in (lazy, dense):
        first = torch.autograd.grad(value.sin().sum(), inputs, create_graph=True)
        results.append((value, first, torch.autograd.grad(sum(part.square().sum() for part in first), inputs)))
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(
    ("equation", "a", "b", "rest"),
    [
        ("abc,cda->db", (2, 2, 3), (3, 2, 2), ((2, 0), (0, 2), (1, 0))),
        ("ka,bck->cab", (5, 3), (4, 6, 5), (0, 2, (1, 2, 0))),
    ],
)
def test_tensordot_is_einsum(equation, a, b, rest):
    x, y = rand(5, math.prod(a)), rand(7, math.prod(b))
    left, right, result = equation.replace("->", ",").split(",")
    dense = torch.einsum(f"i{left},j{right}->ij{result}", x.view(5, *a), y.view(7, *b)).flatten(2)
    assert_same_to_second_order(Vi(x).keops_tensordot(Vj(y), a, b, *rest).cos().sum(1), dense.cos().sum(1), (x, y))


def test_kron_is_torchs():
    x, y = rand(3, 6), rand(4, 20)
    dense = torch.stack([torch.kron(a.view(2, 1, 3), b.view(2, 5, 2)).flatten() for a in x for b in y])
    torch.testing.assert_close(Vi(x).keops_kron(Vj(y), (2, 1, 3), (2, 5, 2)).dense(), dense.view(3, 4, -1))


def test_kron_spreads_batched_features_over_a_networks_outputs():
    x, y, features, weights = rand(9, 2), rand(6, 2), rand(3, 9, 4), rand(128)
    ones = LazyTensor(torch.ones(1, 1, 1, 16, dtype=torch.float64))
    lazy = LazyTensor(weights).matvecmult(Vi(x) - Vj(y)) * Vi(features).keops_kron(ones, [4], [16])
    dense = (x[:, None] - y) @ weights.view(64, 2).T * features.repeat_interleave(16, -1)[:, :, None]
    results = [
        (total, torch.autograd.grad(total.sin().sum(), (features, weights))) for total in (lazy.sum(1), dense.sum(1))
    ]
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x.keops_kron(x, [6], [2, 3]), "as many axes"),
        (lambda x: x.keops_kron(x, [6], [5]), r"length 6 is not a tensor of shape \(5,\)"),
        (lambda x: x.keops_kron(x, [6.0], [6]), "dimfself must be an integer"),
        (lambda x: x.keops_tensordot(x, (2, 3), (2, 3), (0,), (1,)), "cannot be contracted"),
        (lambda x: x.keops_tensordot(x, (2, 3), (2, 3), (0, 0), (0, 0)), "not distinct axes"),
        (lambda x: x.keops_tensordot(x, (2, 3), (2, 3), (2,), (0,)), "not distinct axes"),
        (lambda x: x.keops_tensordot(x, (2, 3), (2, 3), (0,), (0,), (1, 1)), "not a permutation"),
    ],
)
def test_bad_shapes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(Vi(torch.ones(2, 6)))
