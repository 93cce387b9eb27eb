"""Forward mode, torch.func and what builds on them, against dense torch."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad, functional
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import portalazy
from portalazy.torch import Pm, Vi, Vij, Vj

pytestmark = [pytest.mark.torch_release, pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with portalazy.use("cpu"):
        yield


def points(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def lazy_and_dense(name):
    """Two functions of x (..., 4, 2), y (..., 5, 2) and a scale (1,)."""
    labels_i, labels_j = torch.tensor([0, 3, 3, 1]), torch.tensor([1, 0, 1, 1, 0])

    def lazy(x, y, scale):
        x_i, y_j = Vi(x), Vj(y)
        K, j = (x_i | y_j) * Pm(scale), max(x.ndim, y.ndim) - 1
        return {
            "sum": lambda: K.square().sum(dim=j - 1),
            "logsumexp": lambda: K.logsumexp(dim=j, weight=y_j.square()),
            "softmax": lambda: K.sumsoftmaxweight(y_j, dim=j),
            "min": lambda: (x_i * y_j * Pm(scale)).min(dim=j),
            "Kmin": lambda: K.Kmin(2, dim=j),
            "dense": lambda: K.dense(),
            "table": lambda: (K * x[Vi(labels_i[:, None]), Vj(labels_j[:, None])]).sum(dim=j),
        }[name]()

    def dense(x, y, scale):
        K = x @ y.mT * scale
        return {
            "sum": lambda: K.square().sum(-2)[..., None],
            "logsumexp": lambda: (K.exp() @ y.square()).log(),
            "softmax": lambda: K.softmax(-1) @ y,
            "min": lambda: (x[..., None, :] * y[..., None, :, :] * scale).amin(-2),
            "Kmin": lambda: K.topk(2, largest=False).values,
            "dense": lambda: K,
            "table": lambda: (K * x[labels_i[:, None], labels_j]).sum(-1, keepdim=True),
        }[name]()

    return lazy, dense


def loss_of(f):
    return lambda *inputs: f(*inputs).sin().sum()


def along_itself(f):
    return lambda *inputs: jvp(f, inputs, tuple(each.cos() for each in inputs))[1]


def stacked(array):
    return torch.stack([array, array.sin(), -array], 1)


def dual(f, x, y, scale):
    with forward_ad.dual_level(), torch.no_grad():
        return forward_ad.unpack_dual(f(*(forward_ad.make_dual(each, each.cos()) for each in (x, y, scale)))).tangent


ALL = (0, 1, 2)
TRANSFORMS = {
    "dual": dual,
    "grad": lambda f, *inputs: grad(loss_of(f), ALL)(*inputs),
    "vmap of grad": lambda f, x, y, scale: vmap(grad(loss_of(f), ALL), (None, 1, None))(x, stacked(y), scale),
    "jvp of grad": lambda f, *inputs: along_itself(grad(loss_of(f), ALL))(*inputs),
    "vjp": lambda f, *inputs: vjp(f, *inputs)[1](f(*inputs)),
    "jvp of jvp": lambda f, *inputs: along_itself(along_itself(f))(*inputs),
    "grad of jvp": lambda f, *inputs: grad(loss_of(along_itself(f)), ALL)(*inputs),
    "grad of vmap": lambda f, x, y, scale: grad(loss_of(vmap(f, (None, 1, None))), ALL)(x, stacked(y), scale),
    "vmap of vmap": lambda f, x, y, scale: vmap(vmap(f, (1, None, None)), (None, None, 1))(
        stacked(x), y, stacked(scale)
    ),
    "jacrev": lambda f, *inputs: jacrev(f, ALL)(*inputs),
    "jacfwd": lambda f, *inputs: jacfwd(f, ALL)(*inputs),
    "hessian": lambda f, *inputs: hessian(loss_of(f), ALL)(*inputs),
    "vectorized jacobian": lambda f, *inputs: functional.jacobian(f, inputs, vectorize=True),
    "vectorized forward": lambda f, *inputs: functional.jacobian(f, inputs, vectorize=True, strategy="forward-mode"),
    "vectorized hessian": lambda f, *inputs: functional.hessian(loss_of(f), inputs, vectorize=True),
}
# Each pair compiles several kernels, so only the sum meets every transform.
CASES = [
    *(("sum", transform) for transform in TRANSFORMS),
    *((name, "jvp of grad") for name in ("logsumexp", "softmax", "min", "table")),
    *((name, "vmap of grad") for name in ("Kmin", "dense", "table")),
    ("logsumexp", "jvp of jvp"),
]


@pytest.mark.parametrize(("name", "transform"), CASES)
def test_transform(name, transform):
    inputs = points(4, 2), points(5, 2), points(1)
    found, expected = (TRANSFORMS[transform](f, *inputs) for f in lazy_and_dense(name))
    assert_close(found, expected, rtol=1e-9, atol=1e-9)


def test_vmap_over_a_batch_keeps_each_entrys_parameter_gradient():
    x, y, scale = points(2, 4, 2), points(5, 2), points(1)
    found, expected = (TRANSFORMS["vmap of grad"](f, x, y, scale) for f in lazy_and_dense("sum"))
    assert_close(found, expected)


@pytest.mark.parametrize("transform", ["vmap of grad", "jvp of grad"])
def test_masks_and_pair_values(transform):
    i, j, stored = torch.arange(4)[:, None], torch.arange(5), points(4, 5)

    def lazy(x, y, scale):
        K = Vi(x) | Vj(y)
        return (K * Vij(stored * scale)).masked(portalazy.masks.band(1)).masked(K > -0.5).sum(dim=1)

    def dense(x, y, scale):
        K = x @ y.T
        return (K * stored * scale * ((i - j).abs() <= 1) * (K > -0.5)).sum(1, keepdim=True)

    inputs = points(4, 2), points(5, 2), points(1)
    assert_close(*(TRANSFORMS[transform](f, *inputs) for f in (lazy, dense)))


def test_vmap_is_one_launch_and_copies_nothing(spy):
    x, y = points(7, 4, 2), points(5, 2)
    lazy, dense = lazy_and_dense("sum")
    assert_close(vmap(lazy, (0, None, None))(x, y, y[0, :1]), dense(x, y, y[0, :1]))
    assert len(spy.launches) == 1
    assert sorted(spy.read) == [(1, 1), (5, 2), (7, 4, 2)]


def test_a_selection_under_vmap_reaches_ordinary_autograd():
    x, y, scale = points(3, 4, 2).requires_grad_(), points(5, 2), points(1)
    found, expected = (
        torch.autograd.grad(vmap(f, (0, None, None))(x, y, scale).sum(), x) for f in lazy_and_dense("Kmin")
    )
    assert_close(found, expected)
    nearest = vmap(lambda x: Vi(x).sqdist(Vj(y)).argmin(dim=1))(x)
    assert_close(nearest, torch.cdist(x, y).argmin(-1, keepdim=True))


def test_a_network_by_functional_call():
    network = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Tanh()).double()
    weights, x, y = dict(network.named_parameters()), points(3, 4, 8), points(5, 8)

    def lazy(weights, x):
        return functional_call(network, weights, Vi(x) * Vj(y)).sum(dim=1).square().sum()

    def dense(weights, x):
        return functional_call(network, weights, x[:, None] * y).sum(1).square().sum()

    def curvature(f):
        return lambda weights: jvp(lambda weights: grad(f)(weights, x[0]), (weights,), (weights,))[1]

    assert_close(*(vmap(grad(f), (None, 0))(weights, x) for f in (lazy, dense)))
    # The weights' gradient has a tangent of several terms, whose sum the outer jvp must see.
    assert_close(*(jvp(curvature(f), (weights,), (weights,)) for f in (lazy, dense)))


def test_tangents_that_are_zero_or_of_another_dtype():
    x, y = points(4, 2), points(5, 2)
    with forward_ad.dual_level():
        x_i = Vi(forward_ad.make_dual(x, x.float()))
        flat, linear = (forward_ad.unpack_dual(K.sum(dim=1)).tangent for K in (x_i.sign() * Vj(y), x_i * Vj(y)))
    assert_close(flat, torch.zeros_like(x))
    assert_close(linear, x.float() * y.sum(0))


def test_forward_mode_accepts_a_sparse_tensor_without_a_tangent():
    x, stored = torch.randn(4, 2), torch.eye(4).flip(0)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x.cos())
        found = ((Vi(dual) | Vj(x)) * Vij(stored.to_sparse())).sum(dim=1)
        expected = (dual @ x.T * stored).sum(1, keepdim=True)
        torch.testing.assert_close(*(forward_ad.unpack_dual(each).tangent for each in (found, expected)))


def test_gradcheck_with_every_option():
    inputs = [each.requires_grad_() for each in (points(4, 2), points(5, 2), points(1))]
    lazy = lazy_and_dense("sum")[0]
    options = {"check_batched_grad": True, "fast_mode": True}
    assert torch.autograd.gradcheck(lazy, inputs, check_forward_ad=True, check_batched_forward_grad=True, **options)
    assert torch.autograd.gradgradcheck(lazy, inputs, check_fwd_over_rev=True, **options)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    inputs = [each.requires_grad_() for each in (points(4, 2), points(5, 2), points(1))]
    lazy, dense = lazy_and_dense("logsumexp")
    checkpoint(loss_of(lazy), *inputs, use_reentrant=reentrant).backward()
    assert_close([each.grad for each in inputs], torch.autograd.grad(loss_of(dense)(*inputs), inputs))


@pytest.mark.parametrize(
    "transform",
    [lambda f, x: grad(f)(x[0, 0]), lambda f, x: vmap(vmap(grad(f), in_dims=2))(x.movedim(1, 3))],
    ids=["grad", "nested vmaps"],
)
def test_explain_inside_a_transform_describes_the_first_entry(transform):
    explained = []

    def explain(x):
        looked_up = portalazy.lookup(x, Vi(torch.arange(len(x))[:, None]))
        explained.append(str((-looked_up.sqdist(Vj(x)) * Pm(x[0, :1].abs() + 1000)).exp().explain()))
        return x.sum()

    x = torch.randn(2, 3, 20_000, 2)
    explain(x[0, 0].clone().requires_grad_())
    transform(explain, x)
    assert explained[1] == explained[0]
    assert "a walk of a tree" in explained[0]
