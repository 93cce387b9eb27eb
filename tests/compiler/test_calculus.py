"""Symbolic derivatives, against torch.func on the same formula."""

import numpy as np
import pytest
import torch
from torch.func import hessian, jacrev, vmap

import portalazy.numpy
from portalazy._compiler.ir.graph import walk
from portalazy._compiler.ir.program import cost
from portalazy.torch import LazyTensor, Pm, Vi, Vj


def rand(*shape):
    return torch.randn(*shape, dtype=torch.float64, requires_grad=True)


def over_pairs(function, x, y):
    return vmap(vmap(function, (None, 0)), (0, None))(x, y)


@pytest.mark.parametrize("width", [3, 20])
def test_every_derivative_matches_torch_func_and_has_gradients(width):
    x, y, p, matrix = rand(4, width), rand(5, width), rand(width), rand(width, width) / width

    def radial(x, y):
        return (x - y) * (-((x - y) ** 2).sum(-1) / width).exp() + (x * y).sum(-1).sin() * x.cos()

    def mixing(x, y):
        return ((x * y) @ matrix).tanh()

    def by_torch(x, y):
        traces = [jacrev(field)(x, y).trace() for field in (radial, mixing)]
        traces.append(hessian(lambda y: radial(x, y).sum(-1))(y).trace())
        jacobian = jacrev(radial)(x, y)
        return torch.cat([(x * p) @ jacobian, jacobian @ (y * p), jacobian[:2].flatten(), torch.stack(traces)])

    x_i, y_j = Vi(x), Vj(y)
    f = radial(x_i, y_j)
    parts = [f.grad(x_i, x_i * p), f.diff(x_i, y_j * p), f[:2].grad_matrix(x_i), f.divergence(x_i)]
    parts += [mixing(x_i, y_j).divergence(x_i), f.sum(-1).laplacian(y_j)]
    lazy, dense = LazyTensor.cat(parts).sum(dim=1), over_pairs(by_torch, x, y).sum(1)
    torch.testing.assert_close(lazy, dense)
    if width == 3:
        torch.testing.assert_close(*(torch.autograd.grad(total.sin().sum(), (x, y, p)) for total in (lazy, dense)))


def test_the_laplacian_of_a_radial_kernel_takes_linear_time():
    def operations(width):
        x_i, y_j = Vi(torch.ones(2, width)), Vj(torch.ones(2, width))
        return sum(map(cost, walk([(-x_i.sqdist(y_j)).exp().laplacian(x_i)._formula.node])))

    assert operations(400) < 2.1 * operations(200)


def test_numbers_transposes_and_remade_variables():
    x = np.random.default_rng(0).normal(size=(4, 2))
    lazy = portalazy.numpy
    x_i, scale, shift = lazy.Vi(x), lazy.Pm(0.1), lazy.Pm([0.3, 0.7])
    f = (x_i * scale + shift) ** 2 * x_i.t()
    parts = [f.grad_matrix(scale), f.grad(shift, 1), f.diff(lazy.Vi(x), 1), f.diff(x_i.t(), 1), f.laplacian(x_i)]
    with pytest.warns(RuntimeWarning, match="does not hold this variable"):
        parts.append(f.diff(lazy.Vi(x.copy()), 1))
    inner = (x * 0.1 + [0.3, 0.7])[:, None]
    slope = 2 * inner * x
    expected = np.broadcast_arrays(slope * x[:, None], slope, slope * 0.1, inner**2, 0.02 * x, 0)
    np.testing.assert_allclose(lazy.LazyTensor.cat(parts).dense(), np.concatenate(expected, -1), rtol=1e-13)


def test_a_remade_variable_is_found_under_transforms_and_halves_keep_their_type():
    x, y = rand(2, 4, 3), rand(5, 3)
    slopes = vmap(lambda x: (Vi(x) | Vj(y)).grad(Vi(x), 1).sum(dim=1))(x)
    torch.testing.assert_close(slopes, y.sum(0).expand_as(x))
    x_i = Vi(x.half())
    assert x_i.exp().divergence(x_i).dtype == x_i.laplacian(x_i).dtype == "float16"


def test_placeholders_are_variables_and_a_trace_drops_its_own():
    x, y = rand(4, 3), rand(5, 3)
    x_i, y_j, u = Vi(0, 3), Vj(1, 3), Vi(2, 3)
    traced = (x_i - y_j).square().square().diff(x_i, u).trace_operator(u)
    torch.testing.assert_close(traced.sum(dim=1)(x, y)[:, 0], (4 * (x[:, None] - y) ** 3).sum((1, 2)))


X, P = torch.ones(4, 3), torch.ones(3)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x.grad(X, 1), "lazy variable, not a Tensor"),
        (lambda x: x.grad(2 * x, 1), "not to a formula computed"),
        (lambda x: x.grad(Vi(X.long()), 1), "variable of floats"),
        (lambda x: x.grad(Pm([1, 2.0]), 1), "variable of floats"),
        (lambda x: x.grad(x, x[:2]), "as long as the formula, 3, not 2"),
        (lambda x: x.diff(x, x[:2]), "as long as the variable, 3, not 2"),
        (lambda x: x[:2].divergence(x), "not 2 and 3"),
        (lambda x: x.exp().trace_operator(x), "linear in the variable"),
        (lambda x: (x * Vi(X)).grad(x, 1), "2 variables made from this one array"),
        (lambda x: Pm(P)[x.argmax(-1)].grad(Pm(P), 1), "indexed lazily"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build(Vi(X))


def test_a_variable_that_the_formula_lacks_gives_a_warning():
    x = torch.randn(3, 2)
    with pytest.warns(RuntimeWarning, match="does not hold this variable") as caught:
        Vi(x).sqnorm2().grad(Vi(x.clone()), 1)
    assert caught[0].filename == __file__


def test_a_variable_is_rearranged_as_its_formula_was_or_is_refused():
    x, y, order = torch.randn(3, 2), torch.randn(3, 2), torch.tensor([2, 0, 1])
    x_i = Vi(x)
    D = x_i.sqdist(Vj(y))
    torch.testing.assert_close(D[order, :].grad(x_i[order, :], 1).dense(), 2 * (x[order, None] - y))
    for formula, variable in ((D.t(), x_i), (D[order, :], x_i), (D, x_i[order, :]), (D[order, :], x_i[::-1, :])):
        with pytest.raises(ValueError, match="only transposed, or with other points"):
            formula.grad(variable, 1)
