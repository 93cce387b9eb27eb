"""Derivatives through torch's sparse tensors are right, or raise."""

import pytest
import scipy.sparse
import torch

from portalazy.torch import Vi, Vij, Vj

pytestmark = [pytest.mark.torch_release, pytest.mark.filterwarnings("ignore:Sparse")]
EDGES = torch.tensor([[0, 0, 1, 3], [1, 2, 3, 0]])


def coo(weights, **options):
    return torch.sparse_coo_tensor(EDGES, weights, (4, 4), **options)


MATRICES = {
    "coo": coo,
    "known to be coalesced": lambda weights: coo(weights, is_coalesced=True),
    "coalesced": lambda weights: coo(weights).coalesce(),
    "scaled and transposed": lambda weights: (2 * coo(weights / 2).t()).t(),
    "converted to csr": lambda weights: coo(weights).to_sparse_csr(),
    "csr": lambda weights: torch.sparse_csr_tensor(torch.tensor([0, 2, 3, 3, 4]), EDGES[1], weights, (4, 4)),
    "from dense": lambda weights: weights.new_zeros(4, 4).index_put(tuple(EDGES), weights).to_sparse(),
}


def lazy_loss(matrix, x):
    return (Vij(matrix) * Vi(x).sqdist(Vj(x))).sum(dim=1).sin().sum()


def dense_loss(weights, x):
    return x.new_zeros(4).index_add(0, EDGES[0], weights * (x[EDGES[0]] - x[EDGES[1]]).square().sum(1)).sin().sum()


def derivative(loss, *inputs):
    """Differentiate in each input in turn. The added terms keep torch from noticing a gradient with no history."""
    for each in inputs:
        (gradient,) = torch.autograd.grad(loss, each, create_graph=True)
        loss = gradient.square().sum() + sum(other.square().sum() for other in inputs)
    return gradient


@pytest.fixture
def inputs():
    return [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in (4, (4, 2))]


@pytest.mark.parametrize("order", ["w", "xx", "xw"])
@pytest.mark.parametrize("kind", MATRICES)
def test_one_derivative_in_the_values_is_right(kind, order, inputs):
    w, x = inputs
    chosen = [{"w": w, "x": x}[name] for name in order]
    found = derivative(lazy_loss(MATRICES[kind](w), x), *chosen)
    torch.testing.assert_close(found, derivative(dense_loss(w, x), *chosen))


@pytest.mark.parametrize("order", ["ww", "wx", "www"])
@pytest.mark.parametrize("kind", MATRICES)
def test_a_higher_derivative_is_right_or_raises(kind, order, inputs):
    w, x = inputs
    chosen = [{"w": w, "x": x}[name] for name in order]
    try:
        found = derivative(lazy_loss(MATRICES[kind](w), x), *chosen)
    except RuntimeError as error:
        message = str(error)
    else:
        torch.testing.assert_close(found, derivative(dense_loss(w, x), *chosen))
        return
    assert "indices=indices" in message or kind == "csr"  # There torch raises by itself.


@pytest.mark.parametrize("kind", ["known to be coalesced", "csr", "scipy"])
def test_the_gradient_uses_the_values_of_the_forward_pass(kind, inputs):
    w, x = inputs[0].detach(), inputs[1]
    matrix = (
        scipy.sparse.csr_array((w.numpy(), EDGES[1].numpy(), [0, 2, 3, 3, 4])) if kind == "scipy" else MATRICES[kind](w)
    )
    expected, loss = torch.autograd.grad(dense_loss(w, x), x), lazy_loss(matrix, x)
    w.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
