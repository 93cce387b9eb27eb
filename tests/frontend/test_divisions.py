"""An integer divisor of 0 raises, unless a mask drops its pairs."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy.numpy
from portalazy import masks
from portalazy._compiler.ir import graph
from portalazy.torch import Pm, Vi, Vj

A, B = torch.arange(-18, 19)[:, None], torch.tensor([[3], [-2], [0], [5], [1]])


@pytest.mark.usefixtures("device_in_use")
def test_only_kept_pairs_raise():
    quotients = Vi(A) // Vj(B)
    with pytest.raises(ZeroDivisionError):
        quotients.sum(dim=1)
    kept = B[B != 0]
    assert_close((Vi(A) // Vj(kept[:, None])).sum(dim=1), (A // kept).sum(1, keepdim=True))
    assert_close(quotients.masked(Vj(B) != 0).sum(dim=1), (A // kept).sum(1, keepdim=True))
    with pytest.raises(ZeroDivisionError):
        quotients.masked(Vj(B) != 3).sum(dim=1)


@pytest.mark.parametrize(
    "divide",
    [
        lambda a, b: a % b,
        lambda a, b: 7 % b + a,
        lambda a, b: 7 // b + a,
        lambda a, b: a.mod(b, 1),
        lambda a, b: torch.fmod(a, b),
        lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        lambda a, b: torch.remainder(a, b != 0),
        lambda a, b: a % Pm(0),
        lambda a, b: a % [2, 0, 3],
        lambda a, b: (a % b == 1) * 0.5,
    ],
)
def test_every_spelling_raises(divide):
    with pytest.raises(ZeroDivisionError):
        divide(Vi(A), Vj(B)).sum(dim=1)


def test_numpy_raises_too():
    with pytest.raises(ZeroDivisionError):
        np.remainder(portalazy.numpy.Vj(A.numpy()), portalazy.numpy.Vi(B.numpy())).max(dim=1)


def test_a_pattern_may_drop_the_zeros_of_a_pair():
    """On the diagonal, i - j is 0."""
    n = torch.arange(37)[:, None]
    rests = Vi(A) % (Vi(n) - Vj(n))
    expected = (A % (n - n.T).clamp(min=1)).tril(-1).sum(1, keepdim=True)
    for below in masks.band(40, -1), torch.ones(37, 37).tril(-1).to_sparse():
        assert_close(rests.masked(below).sum(dim=1), expected)
    with pytest.raises(ZeroDivisionError):
        rests.masked(masks.causal()).sum(dim=1)


def test_a_divisor_inside_an_index_is_checked_under_a_mask():
    """The lookup is computed ahead of the pairs, for every column."""
    table = torch.rand(9)
    values = table[7 % Vj(B)] * Vi(A)
    expected = table[7 % B[B != 0]].sum() * A
    assert_close(values.masked(Vj(B) != 0).sum(dim=1), expected)
    with pytest.raises(ZeroDivisionError):
        values.masked(Vj(B) != 3).sum(dim=1)


def test_floats_do_not_raise():
    assert (Vi(A) % Vj(B.float())).sum(dim=1).isnan().all()


@pytest.mark.parametrize(
    "divide",
    [
        lambda a: a % 3,
        lambda a: a // -3,
        lambda a: a.mod(3, 1),
        lambda a: a % [2, 3],
        lambda a: a // Pm(3),
        lambda a: torch.fmod(a, np.int64(3)),
        lambda a: torch.div(a, 3, rounding_mode="trunc"),
    ],
)
def test_a_python_divisor_needs_no_check_in_the_kernel(divide):
    assert "check" not in {node.op for node in graph.walk([divide(Vi(A))._formula.node])}


def test_a_computed_divisor_of_python_numbers_is_checked():
    with pytest.raises(ZeroDivisionError):
        (Vi(A) % (Pm(3) - 3)).sum(dim=1)


def test_the_check_is_not_printed():
    assert "remainder(x0_i, y1_j)" in repr(Vi(A) % Vj(B))
