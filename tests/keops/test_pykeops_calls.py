"""Loose spellings that PyKeOps accepts in its calls."""

import pickle

import numpy as np
import pytest
import torch
from scipy.sparse.linalg import aslinearoperator, cg, eigsh
from torch.testing import assert_close

import portalazy.numpy
from portalazy import masks
from portalazy.torch import Genred, KernelSolve, LazyTensor, Pm, Vi, Vj


def rand(*shape):
    return torch.rand(shape, dtype=torch.float64)


def test_methods_take_the_keywords_of_reduction():
    x, y, w = rand(4, 2), rand(6, 2), rand(6, 1)
    lazy, dense = Vi(x) | Vj(y), x @ y.T
    for found in (
        lazy.logsumexp(1, other=Vj(w)),
        lazy.logsumexp_reduction(dim=1, other=Vj(w), opt_arg=None, call=False)(),
        lazy.logsumexp(1, other=Vj(0, 1))(w),
    ):
        assert_close(found, (dense.exp() @ w).log())
    assert_close(lazy.sum(1, other=None, opt_arg=0), dense.sum(1, keepdim=True))
    top = dense.amax(1, keepdim=True)
    state = lazy.reduction("Max_SumShiftExpWeight", Vj(w), axis=1)
    assert_close(state, torch.cat([top, (dense - top).exp() @ w], 1))
    with pytest.raises(TypeError, match="weight twice"):
        lazy.logsumexp(1, weight=Vj(w), other=Vj(w))
    with pytest.raises(TypeError, match="takes no weight"):
        lazy.sum(1, other=Vj(w))


def test_is_complex_says_how_to_read_a_sum():
    pairs = rand(6, 2)
    z = torch.view_as_complex(pairs)[:, None]
    assert_close(Vj(pairs).sum(1, is_complex=True), z.sum(0, keepdim=True))
    assert_close(Vj(z).reduction("Sum", axis=1, is_complex=False), pairs.sum(0, keepdim=True))


ROUTINES = {
    "strings": lambda: Genred("(x | y) * w", ["x = Vi(2)", "y = Vj(2)", "w = Vj(1)"], axis=1),
    "placeholders": lambda: ((Vi(0, 2) | Vj(1, 2)) * Vj(2, 1)).sum(1),
}


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize("kind", ROUTINES)
def test_flat_and_complex_arguments(kind, batch):
    routine, x, y, w = ROUTINES[kind](), rand(*batch, 4, 2), rand(*batch, 6, 2), rand(*batch, 6).requires_grad_()
    z = torch.view_as_complex(y.requires_grad_())
    expected = x @ y.mT @ w[..., None]
    for columns in (y, z, z[..., None], z.conj().resolve_conj().conj()) * 2:  # A second call takes a quicker way.
        found = routine(x, columns, w)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(each.sum(), (y, w), retain_graph=True) for each in (found, expected)))
    with pytest.raises(ValueError, match="Argument 2 is declared"):
        routine(x, y, torch.stack([w, w], -1))
    with pytest.raises(TypeError, match="Argument 2 is complex"):
        routine(x, y, z)


def test_complex_parameters_on_numpy():
    z, factor = np.array([[1 + 2j, 3j], [4, -1j]]), np.array(2 - 1j)
    routine = portalazy.numpy.Genred("ComplexMult(z, f)", ["z = Vi(4)", "f = Pm(2)"], axis=1)
    np.testing.assert_allclose(routine(z, factor).view(complex), z * factor)


def test_kernel_solve_takes_a_flat_right_hand_side():
    x, b, alpha = rand(5, 2), rand(5), 1 + rand(5)
    solve = KernelSolve("(x | y) * a", ["x = Vi(2)", "y = Vj(2)", "a = Vj(1)"], "a", axis=1)
    assert_close(solve(x, x, b, alpha=alpha, eps=1e-12), torch.linalg.solve(x @ x.T + alpha.diag(), b))


def test_callfun_takes_other_arrays():
    old, (x, y, w, s) = (rand(2, 2), rand(3, 2), rand(3, 1)), (rand(4, 2), rand(6, 2), rand(6, 1), rand(1))
    K, w_j = Vi(old[0]) | Vj(old[1]), Vj(old[2])
    expected = x @ y.T @ w
    assert_close((K * w_j).sum(1, call=False).callfun(x, y, w, backend="CPU"), expected)
    assert_close((w_j * K).sum(1, call=False).callfun(w, x, y), expected)
    assert_close((K * Vj(0, 1)).sum(1).callfun(w, x, y), expected)
    assert_close((0.5 * K * w_j * 2).sum(1, call=False).callfun(x, y, s, w), 2 * s * expected)
    assert_close(K.matvec(old[2], call=False).callfun(x, y, w), expected)
    solve = (Vi(old[1]) | Vj(old[1])).solve(old[2], call=False)
    assert_close(solve.callfun(w, y, y, alpha=1, eps=1e-12), torch.linalg.solve(y @ y.T + torch.eye(6), w))


ORDERS = {  # Each takes three arrays (points, 1, 2) or (1, points, 2), which PyKeOps lists in the order a, b, c.
    "bare array on the left": lambda a, b, c, lazy: (b - lazy(a)) * lazy(c),
    "inside a deeper operand": lambda a, b, c, lazy: lazy(a) * (c / lazy(b)),
    "comparisons": lambda a, b, c, lazy: c < (lazy(a) > lazy(b)) / 2,
    "bare dot product": lambda a, b, c, lazy: (b | lazy(a)) + lazy(c),
    "rearranging method": lambda a, b, c, lazy: lazy(a).weightedsqdist(lazy(b), lazy(c)),
    "transpose": lambda a, b, c, lazy: ((b - lazy(a)).t().t() * c)[1],
}


@pytest.mark.parametrize("library", [portalazy.numpy, portalazy.torch], ids=["numpy", "torch"])
@pytest.mark.parametrize("name", ORDERS)
def test_callfun_takes_arrays_in_the_order_of_pykeops(name, library):
    def arrays(*sizes):
        return [rand(size, 2).numpy() if library is portalazy.numpy else rand(size, 2) for size in sizes]

    def formula(a, b, c):
        return ORDERS[name](a[None], b[:, None], c[None], library.LazyTensor)

    new = arrays(5, 5, 5)  # With equal shapes, no other order would raise.
    assert_close(formula(*arrays(3, 2, 3)).sum(1, call=False).callfun(*new), formula(*new).sum(1))


def test_callfun_guesses_no_order():
    x, y, s, t = rand(4, 2), rand(6, 2), rand(1), rand(1)
    lazy = 0.5 * ((Vi(x) | Vj(y)) + Pm(s))
    assert_close(lazy.sum(1, call=False).callfun(x, y, t, s), (s * (x @ y.T + t)).sum(1, keepdim=True))
    routine = pickle.loads(pickle.dumps(lazy)).sum(1, call=False)
    with pytest.raises(TypeError, match="cannot tell which arrays"):
        routine.callfun(x, y, t, s)
    assert_close(routine.callfun(*routine.variables), routine())
    edited = [2 * each if each.shape == (6, 2) else each for each in routine.variables]
    assert_close(routine.callfun(*edited), (x @ y.T + s / 2).sum(1, keepdim=True))
    with pytest.raises(TypeError, match="takes 4 arrays, not 2"):
        routine.callfun(x, y)
    x_i = Vi(x)
    with pytest.raises(TypeError, match="dropped out"):  # Without x, the sum would have one term.
        (x_i | Vj(y)).grad(x_i, 1).sum(0, call=False).callfun(y)


def test_a_routine_has_the_shape_and_dtype_of_its_formula():
    x, y = rand(4, 2), rand(6, 2)
    routines = (Vi(x) | Vj(y)).sum(1, call=False), (Vi(0, 2) * Vj(y)).sum(1), (Vi(0, 2) * Vj(1, 2)).sum(1)
    expected = [((4, 6), "float64"), ((1, 6, 2), "float64"), ((1, 1, 2), None)]
    assert [(routine.shape, routine.dtype) for routine in routines] == expected


@pytest.mark.parametrize("kind", ROUTINES)
def test_weights_in_a_row(kind):
    routine, x, y, w = ROUTINES[kind](), rand(4, 2), rand(6, 2), rand(6, 1)
    assert_close(routine(x, y, w.T), x @ y.T @ w)
    with pytest.raises(ValueError, match="Argument 2 is declared"):
        routine(x, y[:1], w.T)


@pytest.mark.parametrize("shape", [(3, 4), (12,), (1, 3, 4)])
def test_out_may_be_flat(shape):
    routine, x, y, w = ROUTINES["strings"](), rand(3, 4, 2), rand(6, 2), rand(6, 1)
    out = rand(*shape)
    assert routine(x, y, w, out=out) is out
    assert_close(out, (x @ y.T @ w).view(shape))
    with pytest.raises(ValueError, match="out must be"):
        routine(x, y, w, out=rand(4, 3))


def test_a_parameter_for_each_batch_entry():
    x, p = rand(3, 4, 2), rand(3, 2).requires_grad_()
    found, expected = (LazyTensor(x[:, :, None]) * LazyTensor(p, axis=2)).sum(2), x * p[:, None]
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.sum(), p) for each in (found, expected)))


def test_a_routine_takes_ranges_by_assignment():
    x, y = rand(4, 2), rand(6, 2)
    routine = (Vi(x) | Vj(y)).sum(1, call=False)
    routine.ranges = masks.causal()
    assert_close(routine(), (x @ y.T).tril().sum(1, keepdim=True))


def test_scipy_takes_torch_kernels_and_their_products():
    x, y, b = rand(9, 2).requires_grad_(), rand(5, 2), rand(9).numpy()[::-1]
    lazy, dense = Vi(x) | Vj(y), (x @ y.T).detach().numpy()
    np.testing.assert_allclose(aslinearoperator(lazy).T @ b, dense.T @ b)
    gram = dense @ dense.T
    np.testing.assert_allclose(eigsh(lazy @ lazy.T, k=2)[0], np.linalg.eigvalsh(gram)[-2:])
    ridge = aslinearoperator(lazy @ lazy.T) + aslinearoperator(np.eye(9))
    np.testing.assert_allclose(cg(ridge, b, rtol=1e-12)[0], np.linalg.solve(gram + np.eye(9), b))
    for matrix in lazy.T, lazy @ lazy.T:  # Elsewhere a NumPy array would lose the gradient in silence.
        with pytest.raises(TypeError, match="needs a torch array"):
            matrix @ b


def test_a_bfloat16_product_reaches_numpy_as_numbers():
    x = torch.tensor([[1.0], [-2.5]], dtype=torch.bfloat16)
    np.testing.assert_array_equal((Vi(x) * Vj(x)).matvec(np.array([1, 2])), [-4, 10])


@pytest.fixture
def float64_default():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


TIMES = torch.tensor([[2**30 + 1], [2**30 + 3]])


def test_integer_arguments_follow_the_default_dtype(request):
    routines = (Vi(0, 1) * 0.1).sum(1), Genred("t / IntCst(10)", ["t = Vi(1)"], axis=1)
    assert [routine(TIMES).dtype for routine in routines] == [torch.float32] * 2
    request.getfixturevalue("float64_default")
    for routine in routines:
        assert_close(routine(TIMES), TIMES * 0.1, rtol=1e-14, atol=0)


def test_integer_arguments_keep_their_digits_beside_float64():
    start = torch.tensor([2.0**30], dtype=torch.float64)
    assert_close((Vi(0, 1) - LazyTensor(start)).sum(1)(TIMES), TIMES - start)
    assert_close((Vi(0, 1) - LazyTensor(start) + Pm(1, 1)).sum(1)(TIMES, torch.zeros(1)), TIMES - start)
