"""A mistake raises at the user's line, says what is wrong, and launches nothing."""

import numpy as np
import pytest
import torch

import portalazy.numpy
from portalazy._frontend.inputs.formula import Frame
from portalazy.torch import LazyTensor, Pm, Vi, Vj

torch.manual_seed(0)
x, y = torch.randn(4, 3), torch.randn(5, 3)
X, Y = Vi(x), Vj(y)
D = X.sqdist(Y)
I = Vi(torch.arange(4)[:, None])  # noqa: E741

MISTAKES = [
    (lambda: LazyTensor(x), ValueError, r"\(4, 3\) could be rows or columns"),
    (lambda: LazyTensor(torch.ones(4, 5, 3)), ValueError, r"not \(4, 5, 3\)"),
    (lambda: LazyTensor(x, axis=3), ValueError, "axis must be"),
    (lambda: Vi(x[:, 0]), ValueError, r"x\[:, None\]"),
    (lambda: Vi(2.0), ValueError, "parameters"),
    (lambda: Vi(x[:, :0]), ValueError, "cannot be empty"),
    (lambda: Pm(x), ValueError, "Flatten a matrix"),
    (lambda: Pm([[1.0]]), TypeError, "flat lists"),
    (lambda: Pm([]), TypeError, "flat lists"),
    (lambda: Vi(x.to("meta")), ValueError, "meta"),
    (lambda: X + "1", TypeError, "numbers, not '1'"),
    (lambda: X + Vi(y), ValueError, r"4 rows \(i\) with 5"),
    (lambda: Y + Vj(x), ValueError, r"5 columns \(j\) with 4"),
    (lambda: X + Vi(x[:1]), ValueError, r"4 rows \(i\) with 1"),
    (lambda: X + Y[:2], ValueError, "lengths 3 and 2"),
    (lambda: X | Y[0], ValueError, "not 3 and 1"),
    (lambda: Vi(x.expand(2, 4, 3)) + Vj(y.expand(3, 5, 3)), ValueError, r"\(2,\) and \(3,\)"),
    (lambda: X + x[0].numpy(), TypeError, "NumPy and torch"),
    (lambda: X + portalazy.numpy.Vj(y.numpy()), TypeError, "cannot mix"),
    (lambda: portalazy.numpy.Vi(x), TypeError, "NumPy and torch"),
    (lambda: portalazy.numpy.Vi(np.ma.masked_less(x.numpy(), 0)), TypeError, "mask would be ignored"),
    (lambda: D @ y.numpy(), TypeError, "torch array"),
    (lambda: D @ x, ValueError, r"needs 5 rows.*F\.linear"),
    (lambda: D @ torch.ones(1, 3), ValueError, "needs 5 rows"),
    (lambda: X @ y, ValueError, "needs 3 rows"),
    (lambda: y.T @ D, ValueError, "a @ K"),
    (lambda: D.sum(dim=3), ValueError, "dim=0 .* dim=1"),
    (lambda: D.sum(dim=-2), ValueError, "not -2"),
    (lambda: D.sum(dim=1.0), TypeError, "integer"),
    (lambda: D.sum(axis=0, dim=1), ValueError, "give one"),
    (lambda: Vi(x.expand(2, 4, 3)).sum(dim=0), ValueError, "dim=1 .* dim=2"),
    (lambda: D.logsumexp(), ValueError, "not None"),
    (lambda: (X - Y).logsumexp(dim=1, weight=Y[:2]), ValueError, "lengths 3 and 2"),
    (lambda: D.sumsoftmaxweight(None, dim=1), TypeError, "needs a weight"),
    (lambda: D.Kmin(6, dim=1), ValueError, "the 5 points"),
    (lambda: D.Kmin(5, dim=0), ValueError, "the 4 points"),
    (lambda: D.Kmin(0, dim=1), ValueError, "not 0"),
    (lambda: D.explain("mode"), ValueError, "Unknown reduction"),
    (lambda: D.explain("Kmin"), TypeError, "needs K"),
    (lambda: X.norm(1), ValueError, "vector axis"),
    (lambda: X[3], IndexError, "length 3"),
    (lambda: X[2:2], IndexError, "leaves nothing"),
    (lambda: X.extract(2, 2), IndexError, "2:4"),
    (lambda: X.one_hot(3), ValueError, "scalar"),
    (lambda: X.matvecmult(Y[:2]), ValueError, "side of 2"),
    (lambda: X.weightedsqnorm(Y[:2]), ValueError, "1, 3 or 9"),
    (lambda: LazyTensor.cat((X, Y), 0), ValueError, "vector axis"),
    (lambda: D & D, TypeError, "condition"),
    (lambda: ~D, TypeError, "condition"),
    (lambda: I % 0, ZeroDivisionError, "zero"),
    (lambda: 0 < D < 1, TypeError, "truth value"),
    (lambda: np.asarray(D), TypeError, "dense"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES)
def test_mistake(spy, mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()
    assert not spy.launches


def test_arrays_on_two_devices():
    elsewhere = Y._of(Y._formula._replace(frame=Frame(columns=5, memory="cuda:0")))
    with pytest.raises(ValueError, match="cpu and some on cuda:0"):
        X - elsewhere


def test_ranges_are_never_ignored():
    with pytest.raises(TypeError, match="ranges_i must be"):
        (-D).ranges = (1, 2, 3, 4, 5, 6)
