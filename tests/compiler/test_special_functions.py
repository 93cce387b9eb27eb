"""The special functions against mpmath and torch: values, derivatives, poles, and the pairs that they let us skip."""

import math
import re

import mpmath
import numpy as np
import pytest
import scipy.special
import torch

import portalazy
import portalazy.numpy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Vi
from tools.special_accuracy import largest_errors

SAMPLES, MOST_ULPS = 48, 8
SCIPY_NAMES = {
    **{name: name for name in ("erfc", "erfcx", "ndtr", "log_ndtr", "gammaln", "digamma", "i0", "i1", "i0e", "i1e")},
    **{f"bessel_{name}": name for name in ("j0", "j1", "y0", "y1")},
    **{f"modified_bessel_{name}": name for name in ("i0", "i1", "k0", "k1")},
    **{f"scaled_modified_bessel_{name}": f"{name}e" for name in ("k0", "k1")},
    "entr": "entr",
}


def assert_accurate(dtype):
    errors = largest_errors(dtype, SAMPLES)
    assert not {name: error for name, error in errors.items() if not error <= MOST_ULPS}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_errors_on_cpu(dtype):
    with portalazy.use("cpu"):
        assert_accurate(dtype)


def test_errors_with_opencls_built_ins(opencl_gpu):
    with portalazy.use(opencl_gpu.variant(overrides=PlanOverrides(unroll=1))):
        assert_accurate("float32")


def side_by_side(functions, x):
    """Function k of column k of `x`, all in one kernel."""
    x_i = Vi(x) if isinstance(x, torch.Tensor) else portalazy.numpy.Vi(x)
    return x_i.cat([function(x_i[k]) for k, function in enumerate(functions)]).sum(dim=1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_poles_infinities_and_nan_are_torchs(dtype):
    names = [*SCIPY_NAMES, "spherical_bessel_j0"]
    functions = [getattr(torch.special, name) for name in names]
    sizes = torch.tensor([0, 1e-30, 0.5, 1, 2, 8, 2000, math.inf, math.nan], dtype=dtype)
    x = torch.cat([sizes, -sizes])
    found = side_by_side(functions, x[:, None].repeat(1, len(names)))
    for name, function, column in zip(names, functions, found.T, strict=True):
        # torch's Bessel functions of the first two kinds have errors near 1e-6 even in float64, and its ndtr cancels.
        expected = function(x.double()).to(dtype)
        torch.testing.assert_close(
            column, expected, rtol=1e-5, atol=1e-16 * (name == "ndtr"), equal_nan=True, msg=f"{name}: {column}"
        )


def test_exact_values():
    functions = torch.erfc, torch.special.ndtr, torch.lgamma, torch.lgamma, torch.i0, torch.special.bessel_j0
    assert side_by_side(functions, torch.tensor([[0.0, 0, 1, 2, 0, 0]])).tolist() == [[1, 0.5, 0, 0, 1, 1]]


def test_scipys_ufuncs():
    functions = [getattr(scipy.special, name) for name in dict.fromkeys(SCIPY_NAMES.values())]
    functions += [scipy.special.log_expit, lambda x: scipy.special.xlog1py(x - 3, x)]
    x = np.array([-2.7, 0, 0.4, 3, 11])
    found = side_by_side(functions, np.tile(x[:, None], len(functions)))
    np.testing.assert_allclose(found, np.stack([function(x) for function in functions], 1), rtol=1e-13)


def scaled(function, sign):
    return lambda x: function(x) * mpmath.exp(sign * x)


def bessel(function, order):
    return lambda x: function(order, x)


ANYWHERE, POSITIVE = (0, 1e-5, -1.9, 2.3, -8.5), (0.1, 0.9, 1.2, 2.3, 9)
# Each function, the exact one, and where to compare their derivatives.
DERIVATIVES = [
    (torch.erfc, mpmath.erfc, ANYWHERE),
    (torch.special.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), (0, -3, -0.5, 0.7, 1.5)),
    (torch.special.ndtr, mpmath.ncdf, ANYWHERE),
    (torch.special.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), (0, -2, 1, 4, 45)),
    (torch.lgamma, lambda x: mpmath.loggamma(x).real, (0.01, -0.3, -4.6, 2.3, 300)),
    (lambda x: x.polygamma(2), bessel(mpmath.psi, 2), POSITIVE),
    (lambda x: x.mvlgamma(2), lambda x: mpmath.loggamma(x) + mpmath.loggamma(x - 0.5), (0.6, 1, 2, 5, 20)),
    (torch.i0, bessel(mpmath.besseli, 0), ANYWHERE),
    (torch.special.i0e, scaled(bessel(mpmath.besseli, 0), -1), (1e-5, 0.9, 1.2, 2.3, 8.5)),
    (torch.special.i1e, scaled(bessel(mpmath.besseli, 1), 1), (-1e-5, -0.9, -1.2, -2.3, -8.5)),
    (torch.special.bessel_j0, bessel(mpmath.besselj, 0), ANYWHERE),
    (torch.special.bessel_y0, bessel(mpmath.bessely, 0), POSITIVE),
    (torch.special.modified_bessel_k0, bessel(mpmath.besselk, 0), POSITIVE),
    (torch.special.scaled_modified_bessel_k0, scaled(bessel(mpmath.besselk, 0), 1), (0.1, 0.5, 0.9, 1.2, 2.3)),
]


def test_three_orders_of_derivative():
    functions, exact, points = zip(*DERIVATIVES, strict=True)
    x = torch.tensor(points, dtype=torch.float64).T.requires_grad_()
    expected = [[list(mpmath.diffs(f, each, 3)) for each in own] for f, own in zip(exact, points, strict=True)]
    found = side_by_side(functions, x)
    for order in (1, 2, 3):
        (found,) = torch.autograd.grad(found.sum(), x, create_graph=True)
        wanted = np.array(expected, float)[..., order].T
        np.testing.assert_allclose(found.detach(), wanted, rtol=1e-11, atol=1e-18, err_msg=f"order {order}")


def test_an_ewald_sum_skips_pairs():
    random = np.random.default_rng(0)
    x, charges = random.random((3000, 3), "float32") * 30, random.standard_normal((3000, 1), "float32")
    difference = portalazy.numpy.Vi(x + 0.01) - portalazy.numpy.Vj(x)
    r = (difference - 30 * (difference / 30).round()).norm2()
    K = r.erfc() / r * portalazy.numpy.Vj(charges)
    with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(tree=True))):
        share = re.search(r"a walk of a tree computes .* which is ([\d.]+)%", str(K.explain()))
        found = K.sum(axis=1)
    assert float(share[1]) < 25
    dense = (x[:50, None] + 0.01).astype(float) - x
    dense = np.linalg.norm(dense - 30 * np.round(dense / 30), axis=-1)
    np.testing.assert_allclose(found[:50], (scipy.special.erfc(dense) / dense) @ charges, rtol=1e-4)
