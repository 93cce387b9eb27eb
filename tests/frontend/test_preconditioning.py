"""The preconditioners of `solve`, its refinement in float32, its first guess and its progress bar.

Cost is counted in products with the system's matrix.
"""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import _progress, masks
from portalazy._frontend.linalg import low_rank, neighbours, preconditioning
from portalazy._frontend.linalg.operators import Shifted
from portalazy.torch import KernelSolve, Vi, Vj

pytestmark = pytest.mark.filterwarnings("error:solve")


@pytest.fixture
def calls(monkeypatch):
    """A list that gains a word for each product, each block of pivots, each search for neighbours and each sketch."""
    made, bind = [], Shifted.bind

    def counting(operator):
        times = bind(operator)
        return lambda vector: made.append("product") or times(vector)

    def note(owner, name, word):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: made.append(word) or function(*given))

    monkeypatch.setattr(Shifted, "bind", counting)
    note(low_rank.PivotedCholesky, "grow", "pivots")
    note(neighbours, "inverse", "neighbours")
    note(low_rank, "sketched", "sketch")
    return made


@pytest.fixture
def as_if_large(monkeypatch):
    """Makes a product look as dear, beside a preconditioner, as it is at tens of thousands of points."""
    monkeypatch.setattr(preconditioning, "_WORK_OF_A_START", 0)
    monkeypatch.setattr(preconditioning, "_WORK_OF_A_STEP", 1e9)


def gaussian(x, library=portalazy.torch):
    return (-library.Vi(x).sqdist(library.Vj(x))).exp()


def exponential(x):
    return (-Vi(x).sqdist(Vj(x)).sqrt()).exp()


def distances(x):
    return torch.cdist(x.double(), x.double(), compute_mode="donot_use_mm_for_euclid_dist")


def residual(dense, alpha, found, b):
    """The worst of any system, relative to its right-hand side, in double precision."""
    found = torch.as_tensor(found).to(dense.dtype)
    return ((dense @ found + alpha * found - b).norm(dim=-2) / b.norm(dim=-2)).max()


def test_a_smooth_kernel_takes_a_few_products_and_its_gradient_reuses_the_factor(calls, as_if_large):
    x, b = 3 * torch.rand(1500, 3), torch.randn(1500, 1, requires_grad=True)
    dense, adjoint = (-(distances(x) ** 2)).exp(), torch.randn(1500, 1)
    state = torch.get_rng_state()
    found = gaussian(x).solve(b, alpha=0.01, eps=1e-3)
    assert residual(dense, 0.01, found, b) <= 1e-3
    assert calls.count("product") <= 8
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(found, gaussian(x).solve(b, alpha=0.01, eps=1e-3))

    calls.clear()
    found.backward(adjoint)
    assert residual(dense, 0.01, b.grad, adjoint) <= 1e-3
    assert calls == ["product"] * len(calls)
    assert len(calls) <= 8

    calls.clear()
    assert residual(dense, 0.01, gaussian(x).solve(b, alpha=0.01, eps=1e-3, preconditioner=None), b) <= 1e-3
    assert calls == ["product"] * len(calls)
    assert len(calls) > 100


def test_a_small_hard_system_gets_a_preconditioner_once_its_steps_show_the_need(calls):
    x, b = 3 * torch.rand(1500, 3), torch.randn(1500, 1)
    found = gaussian(x.numpy(), portalazy.numpy).solve(b.numpy(), alpha=0.01, eps=1e-3)
    assert residual((-(distances(x) ** 2)).exp(), 0.01, found, b) <= 1e-3
    assert calls[0] == "product"
    assert calls.count("product") <= 50


@pytest.mark.parametrize(("spread", "alpha"), [(3, 300.0), (200, 0.01)], ids=["much noise", "narrow"])
def test_an_easy_system_takes_no_more_products(spread, alpha, calls):
    x, b = spread * torch.rand(1500, 3), torch.randn(1500, 1)
    gaussian(x).solve(b, alpha=alpha, eps=1e-3, preconditioner=None)
    plain = len(calls)
    gaussian(x).solve(b, alpha=alpha, eps=1e-3)
    assert calls == ["product"] * 2 * plain


@pytest.mark.parametrize("spread", [4, 25], ids=["rough", "rough and narrow"])
def test_neighbours(spread, calls, as_if_large):
    x, b = spread * torch.rand(2, 1200, 2), torch.randn(2, 1200, 1)
    found = exponential(x).solve(b, alpha=1e-3, eps=1e-3)
    assert residual((-distances(x)).exp(), 1e-3, found, b) <= 1e-3
    assert calls.count("neighbours") == 1
    assert calls.count("product") <= 15


@pytest.mark.parametrize("shape", [(600, 1), (3, 1, 1, 1), (2,)], ids=["by point", "by batch entry", "by column"])
def test_batches_and_columns_with_their_own_noise(shape, calls, as_if_large):
    x, b, alpha = 2 * torch.rand(2, 600, 3), torch.randn(3, 1, 600, 2), 10 ** (-2 * torch.rand(shape))
    found = gaussian(x).solve(b, alpha=alpha, eps=1e-3)
    assert residual((-(distances(x) ** 2)).exp(), alpha, found, b) <= 1e-3
    assert calls.count("product") <= 8


@pytest.mark.parametrize("kind", ["pattern", "condition"])
def test_masks(kind, calls, as_if_large):
    x, b, labels = 2 * torch.rand(1200, 3), torch.randn(1200, 1), torch.arange(1200)[:, None] // 600
    mask = masks.segments(labels[:, 0]) if kind == "pattern" else Vi(labels) == Vj(labels)
    found = gaussian(x).masked(mask).solve(b, alpha=0.01, eps=1e-3)
    assert residual((-(distances(x) ** 2)).exp() * (labels == labels.T), 0.01, found, b) <= 1e-3
    assert calls.count("product") <= 12


def test_kernel_solve_is_preconditioned(calls, as_if_large):
    x, b = 3 * torch.rand(1500, 3), torch.randn(1500, 2)
    solve = KernelSolve("a * Exp(-SqDist(x, y)) / IntCst(2)", ["x = Vi(3)", "y = Vj(3)", "a = Vi(2)"], "a", axis=0)
    assert residual((-(distances(x) ** 2)).exp() / 2, 0.01, solve(x, x, b, alpha=0.01, eps=1e-3), b) <= 1e-3
    assert calls.count("product") <= 8


def test_a_hermitian_kernel_is_preconditioned(calls, as_if_large):
    x, b = 10 * torch.rand(600, 1), torch.randn(600, 1, dtype=torch.complex64)
    gap, dense_gap = Vi(x) - Vj(x), (x - x.T).double()
    found = (1j * gap - gap**2).exp().solve(b, alpha=0.01, eps=1e-3)
    assert residual((1j * dense_gap - dense_gap**2).exp(), 0.01, found, b) <= 1e-3
    assert calls.count("product") <= 5


def test_a_product_and_a_matrix_valued_kernel_are_sketched(calls, as_if_large):
    x, b, mixing = 3 * torch.rand(200, 2).double(), torch.randn(200, 2).double(), torch.tensor([2.0, 1, 1, 1]).double()
    dense = (-(distances(x) ** 2)).exp()
    found = (gaussian(x) @ gaussian(x)).solve(b, alpha=1e-4, eps=1e-8)
    assert residual(dense @ dense, 1e-4, found, b) <= 1e-8
    assert calls.count("product") <= 40

    calls.clear()
    aliases = ["x = Vi(2)", "y = Vj(2)", "a = Vj(2)", "m = Pm(4)"]
    solve = KernelSolve("Exp(-SqDist(x, y)) * MatVecMult(m, a)", aliases, "a", axis=1)
    found = solve(x, x, b, mixing, alpha=1e-4, eps=1e-8)
    assert residual(torch.kron(dense, mixing.view(2, 2)), 1e-4, found.reshape(-1, 1), b.view(-1, 1)) <= 1e-8
    assert calls.count("product") <= 80


def test_the_factor_keeps_to_its_memory(monkeypatch, as_if_large):
    ranks, grow = [], low_rank.PivotedCholesky.grow
    monkeypatch.setattr(low_rank.PivotedCholesky, "grow", lambda *given: ranks.append(given[-1]) or grow(*given))
    monkeypatch.setattr(preconditioning, "_MOST_BYTES", 1500 * 4 * 150)
    gaussian(3 * torch.rand(1500, 3)).solve(torch.randn(1500, 1), alpha=0.01, eps=1e-3)
    assert 0 < sum(ranks) <= 150


def test_vmap_makes_a_factor_for_each_matrix(calls, as_if_large):
    x, b = 2 * torch.rand(2, 600, 3), torch.randn(2, 600, 1)
    dense = (-(distances(x) ** 2)).exp()

    def solve(x, b):
        return gaussian(x).solve(b, alpha=0.01, eps=1e-3, x0=b)

    assert residual(dense, 0.01, torch.func.vmap(solve)(x, b), b) <= 1e-3
    assert residual(dense[0], 0.01, torch.func.vmap(solve, (None, 0))(x[0], b), b) <= 1e-3
    assert calls.count("product") <= 24


def test_autocast_does_not_reach_the_factor(as_if_large):
    x, b = 3 * torch.rand(1500, 3), torch.randn(1500, 1)
    with torch.autocast("cpu"):
        found = gaussian(x).solve(b, alpha=0.01, eps=1e-3)
    assert torch.equal(found, gaussian(x).solve(b, alpha=0.01, eps=1e-3))


@pytest.mark.parametrize(
    ("kernel", "alpha", "message"),
    [
        (gaussian, 0, "seems singular"),
        (lambda x: exponential(x[torch.arange(1500) // 2]), 0, "seems singular"),
        (lambda x: (-Vi(x).sqdist(Vj(x.roll(1, 0)))).exp(), 0.01, "seems not to be symmetric"),
        (lambda x: gaussian(x.index_fill(0, torch.tensor([700]), torch.nan)), 0.01, "not finite"),
    ],
    ids=["no noise", "repeated points", "unsymmetric", "NaN"],
)
def test_a_large_bad_system_raises_within_a_few_products(kernel, alpha, message, calls, as_if_large):
    with pytest.raises(RuntimeError, match=message):
        kernel(3 * torch.rand(1500, 3)).solve(torch.randn(1500, 1), alpha=alpha)
    assert calls.count("product") <= 30


@pytest.mark.parametrize("eps", [1e-2, 2e-3])
def test_a_singular_system_with_a_smooth_right_hand_side_is_solved_as_the_plain_method_solves_it(eps, as_if_large):
    x = torch.rand(1500, 3)
    b = x[:, :1].sin()
    for preconditioner in (None, "auto"):
        found = gaussian(x).solve(b, eps=eps, preconditioner=preconditioner)
        assert residual((-(distances(x) ** 2)).exp(), 0, found, b) <= eps


def test_neighbours_that_do_too_little_give_way_to_a_higher_rank(calls, as_if_large, monkeypatch):
    monkeypatch.setattr(preconditioning.Automatic, "_more_rank_pays", lambda *_: False)
    monkeypatch.setattr(preconditioning.Automatic, "_best_neighbours", lambda *_: (0, 15, 64))
    monkeypatch.setattr(preconditioning, "_next_block", lambda rank: 64 if "neighbours" in calls else 10**6)
    x, b = 3 * torch.rand(1500, 3), torch.randn(1500, 1)
    found = gaussian(x).solve(b, alpha=0.003, eps=1e-3)
    assert residual((-(distances(x) ** 2)).exp(), 0.003, found, b) <= 1e-3
    assert "pivots" in calls[calls.index("neighbours") :]
    assert calls.count("product") <= 20


def test_float32_reaches_a_tolerance_below_the_rounding_of_its_products(as_if_large):
    x, b = torch.rand(3000, 3), torch.randn(3000, 1)
    dense, lazy = (-(distances(x) ** 2)).exp(), gaussian(x)
    found = lazy.solve(b, alpha=0.01, eps=2e-4)
    assert found.dtype == torch.float32
    assert (lazy @ found - dense @ found.double()).norm() > 2e-4 * b.norm()
    assert residual(dense, 0.01, found, b) <= 2e-4


def test_a_first_guess(calls):
    x, b = 3 * torch.rand(200, 2).double(), torch.randn(200).double()
    lazy, expected = gaussian(x), torch.linalg.solve((-(distances(x) ** 2)).exp() + torch.eye(200), b)
    assert_close(lazy.solve(b, alpha=1, x0=expected), expected)
    assert len(calls) == 1
    counts = []
    for guess in (expected + 1e-8 * b, torch.zeros(200), 1e12 * b):
        calls.clear()
        assert_close(lazy.solve(b, alpha=1, eps=1e-10, x0=guess), expected)
        counts.append(len(calls))
    assert counts[0] < 0.7 * counts[1]
    assert not lazy.solve(0 * b, alpha=1, x0=b).any()

    b, guess = b.requires_grad_(), expected.clone().requires_grad_()
    lazy.solve(b, alpha=1, eps=1e-10, x0=guess).backward(b.detach())
    assert_close(b.grad, expected)
    assert guess.grad is None


def test_the_users_preconditioner_serves_derivatives_too(calls):
    x, b = 3 * torch.rand(50, 2).double(), torch.randn(50).double()
    inverse = torch.linalg.inv((-(distances(x) ** 2)).exp() + 0.01 * torch.eye(50).double())

    def solve(b):
        return gaussian(x).solve(b, alpha=0.01, eps=1e-9, preconditioner=lambda r: r.copy_(inverse.mv(r)))

    assert_close(solve(b), inverse @ b)
    assert_close(torch.func.jacrev(solve)(b), inverse)
    assert len(calls) == 6


def test_a_long_solve_draws_one_bar_with_its_residual(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_progress, "_shown", True)
    x = np.random.default_rng(0).random((200, 2))
    gaussian(x, portalazy.numpy).solve(x[:, 0], alpha=0.1)
    drawn = capsys.readouterr().err
    assert "step 2, residual " in drawn
    assert "portalazy solve 100%" in drawn
    assert "portalazy on" not in drawn
