"""Solving systems of lazy matrices, and the derivatives of their solutions."""

import numpy as np
import pytest
import scipy.sparse
import torch

import portalazy.numpy
from portalazy import masks
from portalazy._frontend.linalg import iteration
from portalazy._frontend.linalg.krylov import Space
from portalazy._frontend.linalg.operators import Shifted
from portalazy.torch import KernelSolve, Vi, Vij, Vj
from portalazy.torch.cluster import from_matrix

pytestmark = [pytest.mark.torch_release, pytest.mark.filterwarnings("error:solve did not converge")]


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64)


def lazy_kernel(x, y=None):
    return (-Vi(x).sqdist(Vj(x if y is None else y))).exp()


def dense_solve(x, b, alpha=0.5, y=None):
    kernel = (-(x[..., None, :] - (x if y is None else y)[..., None, :, :]).square().sum(-1)).exp()
    return torch.linalg.inv(kernel + alpha * torch.eye(x.shape[-2], dtype=x.dtype)) @ b


def lazy_solve(x, b, alpha=0.5, y=None):
    return lazy_kernel(x, y).solve(b, alpha=alpha, eps=1e-12)


def test_each_batch_entry_and_column_converges_whatever_its_size():
    x, b = rand(3, 20, 2), rand(3, 20, 2)
    scale = torch.tensor([[1e200, 1], [1e-200, 1e-9], [1, 0]], dtype=torch.float64)[:, None]
    found = lazy_solve(x, b * scale)
    torch.testing.assert_close(torch.where(scale > 0, found / scale, found), dense_solve(x, b) * (scale > 0))
    torch.testing.assert_close(lazy_solve(x, b[0]), dense_solve(x, b[0]))


def test_derivatives_of_three_orders():
    inputs = [value.requires_grad_() for value in (rand(8, 2), rand(8, 1), torch.tensor(0.5).double())]
    results = []
    for solve in lazy_solve, dense_solve:
        loss = solve(*inputs).square().sum()
        for _ in range(3):
            gradients = torch.autograd.grad(loss, inputs, create_graph=True)
            loss = sum(gradient.square().sum() for gradient in gradients).log()
        results.append(gradients)
    torch.testing.assert_close(*results)


def test_the_gradient_uses_the_transpose():
    x, b = rand(8, 2), rand(8, 1).requires_grad_()
    y = x + 1e-3 * rand(8, 2)
    torch.testing.assert_close(*(torch.autograd.grad(f(x, b, 5.0, y).sum(), b) for f in (lazy_solve, dense_solve)))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_stored_pairs_and_ranges(is_sparse):
    weights, b = rand(6, 6).requires_grad_(), rand(6, 1)
    blocks, keep = torch.tensor([[0, 2], [2, 6]]), torch.eye(2, dtype=torch.bool)
    matrix = weights @ weights.T
    stored = Vij(matrix.to_sparse() if is_sparse else matrix)
    found = stored.solve(b, alpha=1, eps=1e-12, ranges=from_matrix(blocks, blocks, keep))
    expected = torch.linalg.solve(torch.block_diag(matrix[:2, :2], matrix[2:, 2:]) + torch.eye(6), b)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(a.sum(), weights, retain_graph=True) for a in (found, expected)))


def test_transforms():
    x, b, direction = rand(6, 2), rand(6, 1), rand(6, 2)

    def derivatives(solve):
        def slope(x):
            return torch.func.jvp(lambda x: solve(x, b * x[:, :1]), (x,), (direction,))[1]

        with torch.autograd.forward_ad.dual_level():
            tangent = torch.autograd.forward_ad.unpack_dual(solve(torch.autograd.forward_ad.make_dual(x, direction), b))
        return (
            tuple(tangent),
            torch.func.jacrev(solve, (0, 1))(x, b),
            torch.func.jvp(slope, (x,), (direction,)),
            torch.func.vmap(solve, (0, None))(torch.stack([x, direction]), b),
        )

    torch.testing.assert_close(derivatives(lazy_solve), derivatives(dense_solve))


@pytest.mark.parametrize("strategy", ["reverse-mode", "forward-mode"])
def test_a_vectorized_jacobian(strategy):
    inputs = rand(6, 2), rand(6, 1)
    found = torch.autograd.functional.jacobian(lazy_solve, inputs, vectorize=True, strategy=strategy)
    torch.testing.assert_close(found, torch.func.jacrev(dense_solve, (0, 1))(*inputs))


def test_transforms_reach_the_arrays_of_a_condition():
    x, b = rand(6, 2), rand(6, 1)

    def lazy(x):
        return lazy_kernel(x).masked(Vi(x[:, :1]) * Vj(x[:, :1]) > 0).solve(b, alpha=0.5, eps=1e-12)

    def dense(x):
        kernel = (-(x[:, None] - x).square().sum(-1)).exp() * (x[:, :1] * x[:, 0] > 0)
        return torch.linalg.inv(kernel + 0.5 * torch.eye(6)) @ b

    def derivatives(solve):
        return torch.func.jvp(solve, (x,), (x.sin(),)), torch.func.vmap(solve)(torch.stack([x, x - 0.5]))

    torch.testing.assert_close(derivatives(lazy), derivatives(dense))


def test_a_flat_right_hand_side_takes_a_flat_alpha():
    x, b, noise = rand(6, 2), rand(6), rand(6).exp()
    torch.testing.assert_close(lazy_solve(x, b, noise), dense_solve(x, b, noise))


def test_spellings():
    x, b = rand(8, 2), rand(8, 1)
    expected, options = dense_solve(x, b), {"alpha": 0.5, "eps": 1e-12}
    kernel, waiting, a_j = lazy_kernel(x), (-Vi(0, 2).sqdist(Vj(1, 2))).exp(), Vj(2, 1)
    routine = KernelSolve("Exp(-SqDist(x, y)) * a", ["x = Vi(2)", "y = Vj(2)", "a = Vj(1)"], "a", axis=1)
    for found in (
        kernel.solve(b[:, 0], **options)[:, None],
        kernel.solve(2 * Vi(b / 2), **options),
        kernel.solve(Vj(b), **options),
        kernel.solve(b, call=False, alpha=0.5)(eps=1e-12),
        (kernel * a_j).solve(Vi(b), var=a_j, **options),
        waiting.solve(Vi(2, 1), **options)(x, x, b),
        (waiting * a_j).solve(Vi(2, 1), var=a_j, **options)(x, x, b),
        routine(x, x, b, **options),
    ):
        torch.testing.assert_close(found, expected)


def test_a_matrix_valued_kernel_is_one_system():
    x, b = np.random.default_rng(0).normal(size=(2, 9, 2))
    mixing = np.array([[2.0, 1], [1, 1]])
    aliases = ["x = Vi(2)", "y = Vj(2)", "a = Vj(2)", "m = Pm(4)"]
    solve = portalazy.numpy.KernelSolve("Exp(-SqDist(x, y)) * MatVecMult(m, a)", aliases, "Var(2,2,1)", axis=1)
    matrix = np.kron(np.exp(-((x[:, None] - x) ** 2).sum(-1)), mixing) + 0.1 * np.eye(18)
    np.testing.assert_allclose(solve(x, x, b, mixing, alpha=0.1, eps=1e-12).ravel(), np.linalg.solve(matrix, b.ravel()))


@pytest.fixture
def products(monkeypatch):
    """A list that gains an entry for each product with a system's matrix."""
    made, bind = [], Shifted.bind

    def counting(operator):
        times = bind(operator)
        return lambda vector: made.append(1) or times(vector)

    monkeypatch.setattr(Shifted, "bind", counting)
    return made


def test_float32_stops_early_and_stays_float32(products):
    x, b = torch.randn(300, 2), torch.randint(5, (300, 1))
    torch.testing.assert_close(lazy_kernel(x).solve(b, alpha=1), dense_solve(x, b.float(), 1), rtol=1e-4, atol=1e-4)
    assert len(products) < 60


def test_max_iter_gives_a_partial_result_and_a_warning_at_the_users_line():
    x, b = rand(20, 2), rand(20, 1)
    with pytest.warns(RuntimeWarning, match="after 2 iterations") as caught:
        found = lazy_kernel(x).solve(b, alpha=0, max_iter=2)
    assert f"the residual is {(lazy_kernel(x) @ found - b).norm() / b.norm():.3g} of" in str(caught[0].message)
    assert caught[0].filename == __file__


def crowded(count=400):
    """In float32, these points give a kernel matrix that is singular."""
    x = torch.rand(count, 2)
    return x, x[:, :1].cos() + torch.randn(count, 1) / 20


@pytest.mark.parametrize(
    "solve",
    [
        lambda x, b: lazy_kernel(x).solve(b),
        lambda x, b: lazy_kernel(x).solve(b * 1e25),
        lambda x, b: lazy_kernel(x).solve(b * 1e-25),
        lambda x, b: lazy_kernel(0 * x).solve(b, alpha=0),
        lambda x, b: (lazy_kernel(x) @ lazy_kernel(x)).solve(b),
        lambda x, b: KernelSolve("Exp(-SqDist(x, y)) * a", ["x=Vi(2)", "y=Vj(2)", "a=Vj(1)"], "a", 1)(x, x, b),
        lambda x, b: (-portalazy.numpy.Vi(x.numpy()).sqdist(portalazy.numpy.Vj(x.numpy()))).exp().solve(b.numpy()),
    ],
)
def test_a_stall_raises_soon(solve, products):
    with pytest.raises(RuntimeError, match=r"the residual is \d.* seems singular.* alpha .* max_iter"):
        solve(*crowded())
    assert len(products) < 400


def test_an_unsymmetric_system_raises_soon(products):
    x, b = (each.double() for each in crowded())
    with pytest.raises(RuntimeError, match=r"the residual is \d.* seems not to be symmetric.* max_iter"):
        lazy_kernel(x, x.roll(1, 0)).solve(b)
    assert len(products) < 60


def test_a_stall_with_max_iter_gives_the_best_iterate(products):
    x, b = crowded()
    with pytest.warns(RuntimeWarning, match="partial"):
        found = lazy_kernel(x).solve(b, max_iter=10**6)
    assert len(products) < 1000
    assert (lazy_kernel(x) @ found - b).norm() < 0.2 * b.norm()  # The noise is 6% of b.


def test_a_stall_in_the_gradient_raises():
    x, rough = crowded()
    b = torch.zeros_like(rough, requires_grad=True)
    found = lazy_kernel(x).solve(b)
    with pytest.raises(RuntimeError, match="did not converge"):
        found.backward(rough)


def differences(count):
    return 2 * np.eye(count) - np.eye(count, k=1) - np.eye(count, k=-1)


@pytest.mark.parametrize(
    "matrix",
    [
        differences(500).astype(np.float32),
        differences(300) @ differences(300),
        np.diag(np.logspace(0, -8, 100)),
        np.diag(np.linspace(-1, 1.3, 200)),
    ],
    ids=["rises at first", "rises for 3 N steps", "takes 30 N steps", "indefinite"],
)
def test_slow_and_uneven_convergence_is_no_stall(matrix):
    b = np.ones(len(matrix), matrix.dtype)
    found = iteration.solve(Space(np, (0,)), matrix.dot, b, 1e-6)
    np.testing.assert_allclose(found, np.linalg.solve(matrix.astype(float), b), rtol=1e-3)


@pytest.mark.parametrize(
    ("of_matrix", "of_b"),
    [(1e-38, 1e-38), (1e-34, 1e-34), (1e-37, 1), (1e38, 1), (2e38, 1e30), (1e37, 1e37), (1, 1e-38), (1, 3e37)],
)
def test_any_units(of_matrix, of_b):
    """These reach both ends of the range in which a dense float32 solver is accurate."""
    x, b = torch.randn(30, 2), torch.randn(30, 1)
    found = (lazy_kernel(x) * of_matrix).solve(b * of_b, alpha=0.5 * of_matrix)
    expected = dense_solve(x.double(), b.double())
    assert (found.double() * of_matrix / of_b - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_system_that_is_not_finite_raises_at_once(bad, products):
    x, b = rand(3, 20, 2), rand(3, 20, 2)
    spoilt = x.clone()
    spoilt[0, 4, 0] = bad
    with pytest.raises(RuntimeError, match="the right-hand side is not finite"):
        lazy_solve(x, spoilt)
    with pytest.raises(RuntimeError, match="the matrix or alpha is not finite"):
        lazy_solve(spoilt, b)
    with pytest.raises(RuntimeError, match="the matrix or alpha is not finite"):
        lazy_solve(x, b, bad)
    assert len(products) <= 4


def test_with_max_iter_nan_stays_in_its_own_system():
    x, b = rand(3, 20, 2), rand(3, 20, 2)
    x[0, 4], b[1, 7, 0] = torch.nan, torch.nan
    with pytest.warns(RuntimeWarning, match="not finite"):
        found = lazy_kernel(x).solve(b, alpha=0.5, eps=1e-12, max_iter=100)
    torch.testing.assert_close(found, dense_solve(x, b), equal_nan=True)


def test_a_gradient_passes_nan_on():
    """Loss scaling in mixed precision relies on it."""
    b, adjoint = rand(20, 2).requires_grad_(), rand(20, 2)
    adjoint[3, 0] = torch.inf
    lazy_solve(rand(20, 2), b).backward(adjoint)
    assert b.grad[:, 0].isnan().all()
    assert b.grad[:, 1].isfinite().all()


@pytest.mark.parametrize("kind", ["segments", "radius", "ranges", "edges", "sparse tensor", "scipy", "product"])
def test_the_gradient_uses_the_pairs_of_the_forward_pass(kind):
    x, b, labels = rand(6, 2).requires_grad_(), rand(6, 1), torch.tensor([0, 0, 1, 1, 1, 1])
    keep, places = labels[:, None] == labels, labels[:, None].double()
    edges, ones, blocks = keep.nonzero().T.contiguous(), torch.ones(20).double(), torch.tensor([[0, 2], [2, 6]])
    ranges = from_matrix(blocks, blocks, torch.eye(2, dtype=torch.bool))
    matrix = {
        "segments": lambda K: K.masked(masks.segments(labels)),
        "radius": lambda K: K.masked(masks.radius(places, places, 0.5)),
        "ranges": lambda K: K,
        "edges": lambda K: K * Vij(ones, indices=edges, shape=(6, 6)),
        "sparse tensor": lambda K: (
            K * Vij(torch.sparse_coo_tensor(edges, ones, K.shape, check_invariants=True, is_coalesced=True))
        ),
        "scipy": lambda K: K * Vij(scipy.sparse.coo_array((ones.numpy(), edges.numpy()))),
        "product": lambda K: K.masked(masks.segments(labels)) @ K.masked(masks.segments(labels)),
    }[kind](lazy_kernel(x))
    found = matrix.solve(b, alpha=1, eps=1e-12, **({"ranges": ranges} if kind == "ranges" else {}))
    for array in (labels, places, edges, ones, *ranges):
        array.zero_()
    dense = (-(x[:, None] - x).square().sum(-1)).exp() * keep
    expected = torch.linalg.solve((dense @ dense if kind == "product" else dense) + torch.eye(6), b)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (found, expected)))


def test_the_gradient_runs_on_the_device_of_the_forward_pass(spy, products):
    b = rand(6, 1).requires_grad_()
    with portalazy.use("cpu"):
        found = lazy_solve(rand(6, 2), b)
    products.clear()
    found.sum().backward()
    assert products
    assert not spy.launches


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: lazy_kernel(x[:3], x).solve(x), ValueError, "square system"),
        (lambda x: lazy_kernel(x).solve(x[:3]), ValueError, "Cannot combine"),
        (lambda x: lazy_kernel(x).solve(lazy_kernel(x)), ValueError, "i alone or on j alone"),
        (lambda x: lazy_kernel(x).solve(x, var=Vj(x)), ValueError, "var must be a placeholder"),
        (lambda x: lazy_kernel(x).solve(x, eps=-1), ValueError, "cannot be negative"),
        (lambda x: lazy_kernel(x).solve(x, alpha=torch.ones(3, 1, 1)), ValueError, "alpha must broadcast"),
        (lambda x: lazy_kernel(x).solve(x, alpha=torch.ones(5)), ValueError, r"each point has the shape \(N, 1\)"),
        (lambda x: lazy_kernel(x).solve(x, alpha=Vi(x)), TypeError, "alpha must be a number or a torch array"),
        (lambda x: lazy_kernel(x).solve(x, tol=1), TypeError, "no option 'tol'. Write eps="),
        (lambda x: lazy_kernel(x).solve(x, maxiter=1), TypeError, "Write max_iter="),
        (lambda x: lazy_kernel(x).solve(x, alpha=1j), TypeError, "alpha must be real"),
        (lambda x: lazy_kernel(x).solve(x, x0=x[:, 0]), ValueError, r"x0 must have the solution's shape, \(5, 2\)"),
        (lambda x: lazy_kernel(x).solve(x, x0=x.numpy()), TypeError, "x0 must be a torch array"),
        (lambda x: lazy_kernel(x).solve(x, x0=x / 0), ValueError, "x0 must be finite"),
        (lambda x: lazy_kernel(x).solve(x, preconditioner="ilu"), TypeError, "None or a function, not 'ilu'"),
        (lambda x: lazy_kernel(x).solve(x, preconditioner=x @ x.T), TypeError, "lambda r: M @ r"),
        (lambda x: lazy_kernel(x).solve(x, preconditioner=lambda r: r[0]), ValueError, r"argument's shape, \(5, 2\)"),
        (lambda x: lazy_kernel(x).solve(x, preconditioner=lambda r: r.numpy()), TypeError, "return a torch array"),
        (lambda x: lazy_kernel(x).solve(x, preconditioner=lambda r: r / 0), ValueError, "returned NaN"),
        (lambda x: KernelSolve("x * a", ["x = Vi(2)", "a = Vj(2)"], "b"), ValueError, "varinvalias must name"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(rand(5, 2))


def test_a_product_of_lazy_matrices():
    """Ridge regression, with a batch and a mask. The inner size is not that of the system."""
    x, y, b = (rand(*shape).requires_grad_() for shape in [(2, 6, 2), (9, 2), (6, 1)])
    keep = torch.rand(6, 9) < 0.7
    matrix = lazy_kernel(x, y).masked(keep)
    dense = (-(x[..., None, :] - y).square().sum(-1)).exp() * keep

    def derivatives(solution):
        first = torch.autograd.grad(solution.sin().sum(), (x, y, b), create_graph=True)
        return solution, *first, *torch.autograd.grad(first[2].square().sum(), b)

    found = (matrix @ matrix.t()).solve(b[:, 0], alpha=0.5, eps=1e-13)
    expected = torch.linalg.solve(dense @ dense.mT + 0.5 * torch.eye(6), b.expand(2, 6, 1))[..., 0]
    torch.testing.assert_close(derivatives(found), derivatives(expected))
    with pytest.raises(ValueError, match="not 6 x 9 and 6"):
        (matrix @ matrix.t() @ matrix).solve(b)
    with pytest.raises(AttributeError, match=r"no exp.*entry-by-entry"):
        (matrix @ matrix.t()).exp()
