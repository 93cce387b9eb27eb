"""The rules for vjp, jvp and vmap of a Call need no torch: here NumPy is the array library."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import portalazy
from portalazy._frontend.evaluation import derivatives
from portalazy._runtime.strategies.dispatch import launch
from portalazy.numpy import LazyTensor, Vi, Vj


def sum_to_shape(array, shape):
    array = array.sum(tuple(range(array.ndim - len(shape))))
    return array.sum(tuple(axis for axis, size in enumerate(shape) if size == 1), keepdims=True)


OPS = derivatives.ArrayOps(np.zeros_like, np.ndarray.astype, np.moveaxis, np.broadcast_to, sum_to_shape)
X, Y, SEED = (np.random.default_rng(size).normal(size=shape) for size, shape in enumerate([(4, 2), (5, 2), (4, 2)]))


@pytest.fixture
def sines():
    """The Call and the values of sum_j sin(x_i - y_j), and a function that evaluates the Calls derived from it."""
    library = LazyTensor._library
    with portalazy.use("cpu"), mock.patch.object(library, "fold", wraps=library.fold) as fold:
        (Vi(X) - Vj(Y)).sin().sum(dim=1)
    original, values = fold.call_args.args

    def evaluate(call, values):
        changed = {name for name in call._fields if getattr(call, name) is not getattr(original, name)}
        assert changed <= {"program", "batch", "checks_input"}  # The device and the policy stay.
        return launch(call, values)[0]

    return original, list(values), evaluate


def test_vjp(sines):
    call, values, evaluate = sines
    of_x, of_y = derivatives.vjp(OPS, evaluate, call, [*values, None], [True, True], [SEED])
    terms = np.cos(X[:, None] - Y) * SEED[:, None]
    assert_allclose(of_x, terms.sum(1))
    assert_allclose(of_y, -terms.sum(0))


def test_jvp(sines):
    call, values, evaluate = sines
    (tangent,) = derivatives.jvp(OPS, evaluate, call, [*values, None], [SEED, None])
    assert_allclose(tangent, np.cos(X[:, None] - Y).sum(1) * SEED)


def test_vmap(sines):
    call, values, evaluate = sines
    (stack,) = derivatives.vmap(OPS, evaluate, call, [np.stack([X, SEED], 1), values[1]], [1, None], 2)
    assert_allclose(stack, [np.sin(x[:, None] - Y).sum(1) for x in (X, SEED)])
