"""`dense` and its gradients as ordinary loops over pairs."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import LazyTensor, Pm, Vi, Vj

# Each takes the rows and the columns. The first has register tiles; the last has a costly part for a mask to skip.
FORMULAS = {
    "distances": (37, lambda x, y: x.sqdist(y).sqrt() / 3),
    "vectors": (3, lambda x, y: x * y),
    "long vectors": (19, lambda x, y: x - y),
    "conditions": (1, lambda x, y: x < y),
    "masked": (2, lambda x, y: ((x * y).sin().exp().atan() / y).masked(x[0] < y[0] - 2)),
}


def on(device, **choices):
    return portalazy.use(device.variant(overrides=PlanOverrides(**choices)))


def lazy(x, y):
    return LazyTensor(x[..., :, None, :]), LazyTensor(y[..., None, :, :])


def assert_same_bits(device, name, **choices):
    width, formula = FORMULAS[name]
    for rows, columns in ((16, 2), (83, 150)):
        matrix = formula(*lazy(torch.randn(2, 1, rows, width), torch.randn(1, 3, columns, width)))
        with on(device, shortcuts=False):
            expected = matrix.dense()
        with on(device, shortcuts=True, **choices):
            found = matrix.dense()
        assert found.shape == expected.shape
        assert found.numpy().tobytes() == expected.numpy().tobytes()


@pytest.mark.parametrize("name", FORMULAS)
def test_tiles_of_pairs_have_the_bits_of_the_plain_way(name):
    assert_same_bits(backend("cpu"), name, splits=2)


def test_tiles_of_pairs_on_pocl(pocl):
    assert_same_bits(pocl, "vectors", lanes=4, unroll=2, group_size=2)


def test_a_large_matrix_goes_through_register_tiles(spy):
    x, y = torch.randn(500, 64), torch.randn(600, 64)
    found = Vi(x).sqdist(Vj(y)).dense()
    assert_close(found, (x[:, None] - y).square().sum(-1))
    assert found.data_ptr() % 64 == 0
    assert "contracted" in spy.sources[0].text


@pytest.mark.parametrize("shortcuts", [False, True])
@pytest.mark.parametrize("width", [1, 19])
def test_an_absent_pair_is_plus_zero_and_a_kept_zero_has_its_sign(width, shortcuts, device):
    x, y = torch.randint(-1, 2, (20, width)).float(), torch.randint(-1, 2, (40, width)).float()
    with on(device, shortcuts=shortcuts):
        found = (Vi(x) * Vj(y)).masked(Vi(x)[0] < Vj(y)[0]).dense()
    expected = torch.where(x[:, None, :1] < y[:, :1], x[:, None] * y, 0)
    assert found.numpy().tobytes() == expected.numpy().tobytes()


def test_a_matrix_and_its_gradient_may_be_edited_in_place_under_autograd():
    x, y = torch.randn(20, 3, requires_grad=True), torch.randn(30, 3, requires_grad=True)

    def second_derivative(matrix):
        (slope,) = torch.autograd.grad(matrix.mul_(2).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.mul_(3).sum(), y)

    with on(backend("cpu"), shortcuts=True):
        found = second_derivative((Vi(x) * Vj(y)).dense())
    assert_close(found, second_derivative(x[:, None] * y), rtol=1e-4, atol=1e-4)


def test_a_large_numpy_result_owns_its_memory():
    x = np.ones((2**18, 1), np.float32)
    with portalazy.use("cpu"):
        found = (portalazy.numpy.Vi(x) * portalazy.numpy.Vj(x[:3])).sum(axis=1)
    assert found.flags.owndata and found.base is None and (found == 3).all()


@pytest.mark.parametrize("width", [3, 20])
def test_gradients_store_nothing_for_each_pair(width, spy):
    x, y = torch.randn(2, 70, width, requires_grad=True), torch.randn(1, 90, width, requires_grad=True)
    scale, weights = torch.tensor([0.1], requires_grad=True), torch.randn(2, 70, 90)
    x_i, y_j = lazy(x, y)
    matrix = (-x_i.sqdist(y_j) * Pm(scale)).exp().dense()
    spy.allocated.clear()
    found = torch.autograd.grad(matrix, (x, y, scale), weights)
    assert max(spy.allocated) < weights.nbytes * width / 3
    exact = (-(x[:, :, None].double() - y[:, None]).square().sum(-1) * scale).exp()
    assert_close(found, torch.autograd.grad(exact, (x, y, scale), weights.double()), rtol=1e-4, atol=1e-5)


def test_second_derivatives_and_an_expanded_adjoint(device):
    def derivatives(matrix_of):
        (slope,) = torch.autograd.grad(matrix_of().sum(), x, create_graph=True)
        return slope, *torch.autograd.grad(slope.square().sum(), (x, y))

    x, y = (torch.randn(count, 2, dtype=torch.float64, requires_grad=True) for count in (17, 5))
    with portalazy.use(device):
        found = derivatives(lambda: (Vi(x) | Vj(y)).square().dense())
    assert_close(found, derivatives(lambda: (x @ y.T).square()))
