"""Complex formulas, against the same spelling on dense complex tensors."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import portalazy
import portalazy.numpy
from portalazy import masks
from portalazy.torch import LazyTensor, Pm, Vi, Vij, Vj

pytestmark = pytest.mark.torch_release


def rand(*shape, dtype=torch.complex128):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def pairs(x, y):
    return torch.broadcast_tensors(x[..., :, None, :], y[..., None, :, :])


def both(function, *arrays):
    """The function's results side by side: as lazy tensors of rows, columns and then rows, and as dense ones."""
    lazy = function(Vi(arrays[0]), Vj(arrays[1]), *map(Vi, arrays[2:]))
    dense = function(*pairs(*arrays[:2]), *(pairs(array, arrays[1])[0] for array in arrays[2:]))
    return LazyTensor.cat(lazy), torch.cat([part.to(arrays[0].dtype) for part in dense], -1)


def derivatives(value, inputs, order):
    found = [value]
    for _ in range(order):
        loss = (value * (0.6 + 0.8j)).real.sin().sum()
        value = torch.cat([part.flatten() for part in torch.autograd.grad(loss, inputs, create_graph=True)])
        found.append(value)
    return found


def test_arithmetic_with_reals_on_either_side_to_second_order():
    def formulas(z, w, r):
        mixed = (r - z) * (w + r) + 2j * r - (1 + 2j) / w + r / (z * r) + (3 - 1j) * z.conj() + (-z) ** 3 + w**-2
        return [mixed, (z * w).exp(), (1j * r * w.imag).exp(), (z + w).abs() * (z - w).angle() + z.real]

    inputs = rand(2, 4, 1), rand(5, 1), rand(4, 1, dtype=torch.float64)
    lazy, dense = both(formulas, *inputs)
    assert (lazy.dtype, lazy.shape, lazy.is_complex, lazy.real.is_complex) == ("complex128", (2, 4, 5, 4), True, False)
    torch.testing.assert_close(*(derivatives(value.sum(1), inputs, 2) for value in (lazy, dense)))


def test_functions_and_their_gradients():
    names = ("sqrt", "rsqrt", "log", "expm1", "sin", "cos", "tan", "sinh", "cosh", "tanh", "sgn", "reciprocal")

    def formulas(z, w):
        chosen = torch.where(z.real < w.real, z, torch.polar(w.abs(), z.imag))
        return [*(getattr(torch, name)(z * w) for name in names), z**w, chosen, torch.complex(z.imag, w.real) ** 1.5]

    inputs = rand(6, 1), rand(7, 1)
    torch.testing.assert_close(*(derivatives(value.sum(1), inputs, 1) for value in both(formulas, *inputs)))


def test_edges_and_extremes_in_complex64():
    special = [0, -4, complex(-4, -0.0), 4j, -3e30 + 4e30j, 3e-30 - 4e-30j, 200 + 1j, 1e-6j]
    z = torch.tensor(special, dtype=torch.complex64)[:, None]

    def formulas(z, w):
        safe = torch.where(z == 0, 1, z)
        return [z.sqrt(), z.abs(), z.angle(), safe.log(), w / safe, z.sgn(), z**0, z ** (w / 4), z != 0]

    lazy, dense = both(formulas, z, torch.ones(1, 1, dtype=torch.complex64))
    assert lazy.dtype == "complex64"
    torch.testing.assert_close(lazy.dense(), dense, rtol=1e-5, atol=0)


@pytest.mark.parametrize("width", [2, 20])
def test_vector_operations(width):
    z, w, matrix, bias = rand(4, width), rand(5, width), rand(3, width), rand(3)

    def formulas(z, w):
        is_lazy = isinstance(z, LazyTensor)
        keep = (lambda x: x) if is_lazy else (lambda x: x[..., None])
        dot = z | w if is_lazy else (z * w).sum(-1)
        norm = (z - w).norm2() if is_lazy else (z - w).norm(dim=-1)
        parts = [F.linear(z * w, matrix, bias), (z - w) @ matrix.mH, keep(z[..., 1]), (z * w)[..., :2]]
        return [*parts, *map(keep, (dot, norm, torch.linalg.vecdot(z, w))), F.normalize(z + w, dim=-1)]

    lazy, dense = both(formulas, z, w)
    order = int(width == 2)
    torch.testing.assert_close(*(derivatives(value.sum(0), (z, w, matrix), order) for value in (lazy, dense)))


def test_limits_at_infinity_and_at_a_divisor_of_zero():
    parts = torch.tensor([0, 0.5, -3, math.inf, -math.inf])
    z = torch.complex(*torch.cartesian_prod(parts, parts).T)[:, None]
    functions = torch.exp, torch.sqrt, torch.rsqrt, torch.tanh, torch.sin, torch.cos, lambda z: (2 - 1j) / z
    found = torch.cat([function(Vi(z)) for function in functions], -1).dense()[:, 0]
    # One by one, since torch's vector code has other answers at infinity.
    expected = torch.stack([torch.cat([function(each) for function in functions]) for each in z])
    torch.testing.assert_close(found[~expected.isnan()], expected[~expected.isnan()])


def test_a_fourier_transform_is_one_kernel_with_no_exponential(spy):
    x, frequencies, signal = torch.arange(16.0)[:, None], torch.arange(16.0)[:, None] / 16, rand(16, 2).detach()
    K = (-2j * math.pi * (Vi(frequencies.double()) | Vj(x))).exp()
    torch.testing.assert_close(K @ signal, torch.fft.fft(signal, dim=0))
    assert len(spy.sources) == 1 and "exp2" not in K.explain().source
    torch.testing.assert_close(K.rmatvec(K.matvec(signal)), 16 * signal)


def test_numpy():
    lazy, generator = portalazy.numpy, np.random.default_rng(0)
    z, table = (generator.normal(size=(4, 1, 2)).astype("float32").view("complex64")[:, 0] for _ in range(2))
    y, labels = generator.normal(size=(3, 1)).astype("float32"), np.array([[2], [0], [3]])
    z_i, y_j = lazy.Vi(z), lazy.Vj(y)
    K = np.conj(z_i) * y_j.exp1j() + y_j.imag2complex() - y_j.real2complex() * np.complex64(2 + 1j) + z[0] * y_j
    K += portalazy.lookup(table, lazy.Vj(labels)) + lazy.Pm([1j, 2]).sum(-1)
    dense = z.conj() * np.exp(1j * y.T) + 1j * y.T - y.T * (2 + 1j) + z[0] * y.T + table[labels[:, 0]].T + (2 + 1j)
    for got, want in (
        (K.dense(), dense),
        (z[:, 0] @ K, z[:, 0] @ dense),
        (K.abs().T @ z, abs(dense).T @ z),
        (K.sum(1, dtype_acc="float64"), dense.sum(1, keepdims=True)),
        (y_j.sumsoftmaxweight(K, 1), dense @ (np.exp(y) / np.exp(y).sum())),
    ):
        assert got.dtype == np.complex64
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


def test_masks_sparse_factors_and_stored_pairs():
    z, w, stored = rand(2, 6, 1), rand(7, 1), rand(6, 7)
    edges = (torch.rand(6, 7) < 0.5).double()
    K, dense = Vi(z) * Vj(w) + Vij(stored), z * w.T + stored
    lazy = K.masked(masks.causal()).t().sum(1) + (Vij(edges.to_sparse()) * K).sum(2)
    dense = (dense.tril() + edges * dense).sum(2, keepdim=True)
    torch.testing.assert_close(*(derivatives(value, (z, w, stored), 1) for value in (lazy, dense)))


def test_conjugated_views_symbolic_derivatives_and_forward_mode():
    z, x = rand(4, 1), rand(3, 1, dtype=torch.float64)
    x_j = Vj(x)
    wave = (Vi(z.conj()) * x_j).exp()
    torch.testing.assert_close(wave.laplacian(x_j).dense(), z.conj() ** 2 * (z.conj() * x.T).exp())
    functions = (lambda z: (Vi(z) * x_j).exp().sum(1)), (lambda z: (z * x.T).exp().sum(1, keepdim=True))
    torch.testing.assert_close(*(torch.func.jvp(function, (z,), (z * z,)) for function in functions))


def test_types_promote_as_in_torch():
    ones = torch.ones(2, 1)
    for a in (ones, ones.double(), ones.long(), ones > 0, ones.bfloat16(), ones.cfloat(), ones.cdouble()):
        for b in (1j, 1 + 1j, torch.tensor(1j, dtype=torch.complex128), ones[0].cfloat(), ones[0].cdouble()):
            # A formula has no complex type of half precision. torch has one for bfloat16 from 2.14 on.
            expected = ((a.float() if a.dtype == torch.bfloat16 else a) * b).dtype
            assert (Vi(a) * b).dtype == (b + Vi(a)).dtype == str(expected).removeprefix("torch."), (a, b)
    assert Vi(ones).to(torch.complex128).imag.dtype == "float64"
    torch.set_default_dtype(torch.float64)
    try:
        torch.testing.assert_close((Vi(ones.long()) * 0.1j + 0.3).sum(1), ones.long() * 0.1j + 0.3, rtol=1e-15, atol=0)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda z: z < 1, "lt does not take complex values"),
        (lambda z: z.real.minimum(1j), "minimum does not take complex"),
        (lambda z: z.relu(), r"z\.real, z\.imag or z\.abs"),
        (lambda z: z.float(), "does not take complex"),
        (lambda z: z.max(-1), "does not take complex"),
        (lambda z: z.logsumexp(1), "only sums"),
        (lambda z: z.sumsoftmaxweight(z.real, 1), "only sums"),
        (lambda z: z.ifelse(1, 2), "has no sign"),
        (lambda z: z.real.grad(z, 1), "derivative's variable"),
        (lambda z: Pm(torch.ones(3))[z[0]], "does not take complex"),
        (lambda z: (z * z.t()).concat(z).solve(torch.ones(2, 1)), "needs a scalar formula K"),
        (lambda z: Vi(0, 1).sum(1)(torch.ones(2, 1).cfloat()), "Argument 0 is complex"),
        (lambda z: z * [1j, "2"], "flat lists of numbers"),
    ],
)
def test_what_has_no_complex_meaning_says_so(build, message):
    with pytest.raises(TypeError, match=message):
        build(Vi(torch.ones(2, 3, dtype=torch.complex64)))
