"""Every array is read at the reduction, whatever its layout and however it was given new values."""

import copy
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import vector_to_parameters
from torch.testing import assert_close

import portalazy.numpy
from portalazy import lookup, masks
from portalazy.torch import LazyTensor, Vi, Vij, Vj

pytestmark = pytest.mark.torch_release

ROWS, COLUMNS = torch.arange(6) % 3, torch.arange(5) % 3
ORDER = torch.tensor([4, 0, 4, 2, 5, 1])
Y = torch.linspace(-1, 1, 15).reshape(5, 3)


def differences(x, is_lazy):
    return Vi(x) - Vj(Y) if is_lazy else x[:, None] - Y


def table(choose):
    def formula(x, W, is_lazy):
        entries = choose(W)
        if is_lazy:
            return Vi(x) * entries[Vi(ROWS[:, None]), Vj(COLUMNS[:, None])]
        return x[:, None] * entries[ROWS[:, None], COLUMNS, None]

    return formula


def embedded(x, W, is_lazy):
    labels = Vj(COLUMNS[:, None]) if is_lazy else COLUMNS
    return differences(x, is_lazy) * F.embedding(labels, W[:3, :3], padding_idx=1)


def bilinear(x, W, is_lazy):
    h = differences(x, is_lazy)
    return F.bilinear(h, h, W.view(2, 3, 8)[..., :3])


def complex_weight(x, W, is_lazy):
    h, weight = differences(x, is_lazy), torch.view_as_complex(W.view(6, 4, 2))[:3, :3].conj()
    return (h @ weight if is_lazy else h.cfloat() @ weight).imag


def pair_values(x, W, is_lazy):
    if is_lazy:
        return (Vi(x) * Vij(W[:, :5]))[ORDER, :][:, ::-1]
    return (x[:, None] * W[:, :5, None])[ORDER].flip(1)


def under_a_condition(x, W, is_lazy):
    h = differences(x, is_lazy)
    holds = (h @ W[:3, 2:3]) > 0
    return h.masked(holds) if is_lazy else h * holds


# Each takes points (6, 3) and a parameter (6, 8), and gives a lazy tensor or the same values in dense torch.
FORMULAS = {
    "sliced weight": lambda x, W, is_lazy: differences(x, is_lazy) @ W[:3, :3],
    "sliced transposed weight": lambda x, W, is_lazy: differences(x, is_lazy) @ W[:3, :3].t(),
    "expanded weight": lambda x, W, is_lazy: differences(x, is_lazy) @ W[0, :3].expand(3, 3),
    "linear": lambda x, W, is_lazy: F.linear(differences(x, is_lazy), W[::2, 1:4]),
    "transposed linear": lambda x, W, is_lazy: F.linear(differences(x, is_lazy), W[::2, 1:4].t()),
    "bilinear": bilinear,
    "complex weight": complex_weight,
    "sliced table": table(lambda W: W[:3, :3]),
    "expanded table": table(lambda W: W[:3, :1].expand(3, 3)),
    "whole table": table(lambda W: W),
    "embedding": embedded,
    "chosen rows": lambda x, W, is_lazy: (
        (LazyTensor(x[:, None]) * Vj(W[:5, :3]))[ORDER, :][1:, :] if is_lazy else (x[:, None] * W[:5, :3])[ORDER[1:]]
    ),
    "chosen pair values": pair_values,
    "detached": lambda x, W, is_lazy: differences(x, is_lazy) * (differences(x, is_lazy) @ W[:3, :3]).detach(),
    "condition": under_a_condition,
}


def in_place(parameters):
    with torch.no_grad():
        for parameter in parameters:
            parameter.normal_()


def from_a_population(parameters):
    """The second row leaves the storage as it is, and changes only the offsets."""
    for row in torch.randn(2, sum(parameter.numel() for parameter in parameters)):
        vector_to_parameters(row, parameters)
        yield


def in_another_layout(parameters):
    for parameter in parameters:
        parameter.data = torch.randn(parameter.shape[::-1]).t()


@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients_follow_every_kind_of_update(name):
    x, W = parameters = nn.Parameter(torch.randn(6, 3)), nn.Parameter(torch.randn(6, 8))
    lazy = FORMULAS[name](x, W, True)

    def check():
        plain = [parameter.detach().contiguous().requires_grad_() for parameter in parameters]
        found, expected = lazy.sum(dim=1), FORMULAS[name](*plain, False).sum(1)
        assert_close(found, expected, rtol=1e-4, atol=1e-4)
        pairs = (found, parameters), (expected, plain)
        gradients = [torch.autograd.grad(each.square().sum(), leaves, materialize_grads=True) for each, leaves in pairs]
        assert_close(*gradients, rtol=1e-4, atol=1e-3)

    for update in (in_place, in_another_layout, in_place):
        update(parameters)
        check()
    for _ in from_a_population(parameters):
        check()


def test_a_gradient_uses_the_weights_that_its_forward_call_saw():
    x, W = nn.Parameter(torch.randn(6, 3)), nn.Parameter(torch.randn(6, 8))
    formula = FORMULAS["sliced weight"]
    found, dense = formula(x, W, True).sum(dim=1), formula(x, W, False).sum(1)
    expected = torch.autograd.grad(dense.square().sum(), [x, W])
    vector_to_parameters(torch.randn(66), [x, W])
    assert_close(torch.autograd.grad(found.square().sum(), [x, W]), expected, rtol=1e-4, atol=1e-3)


def test_every_way_out_of_a_formula_reads_the_arrays_again():
    x, W = torch.linspace(0, 1, 18).view(6, 3), torch.randn(6, 8, dtype=torch.float16)
    lazy = FORMULAS["sliced table"](x, W, True)
    x.data, W.data = torch.randn(6, 3), torch.randn(6, 8).half()
    expected = FORMULAS["sliced table"](x, W, False)
    assert_close(lazy.dense(), expected)
    for other in (copy.deepcopy(lazy), pickle.loads(pickle.dumps(lazy))):
        assert_close(other.dense(), expected)
    assert_close(lazy.grad(Vi(x), 1)[0].dense(), W[ROWS[:, None], COLUMNS], check_dtype=False)


def test_a_solve_and_a_product_read_their_arrays_again():
    x, W, b = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((6, 3), (6, 8), (6, 1)))
    scale = torch.tensor(2.0, dtype=torch.float64)
    K = (-((Vi(x) - Vj(x)) @ W[:3, :3]).sqnorm2()).exp()
    later, product = K.solve(b, alpha=1.0, eps=1e-12, call=False), (K @ K) / scale
    vector_to_parameters(torch.randn(73, dtype=torch.float64), [x, W, b, scale])
    dense = (-((x[:, None] - x) @ W[:3, :3]).square().sum(2)).exp()
    for found, matrix in (
        (later(), dense),
        (product.solve(b, alpha=9.0, eps=1e-12), dense @ dense / scale + 8 * torch.eye(6)),
    ):
        expected = torch.linalg.solve(matrix + torch.eye(6), b)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(each.sum(), [x, W, b], retain_graph=True) for each in (found, expected)))


@pytest.mark.skipif(torch.__version__ < "2.8", reason="before torch 2.8, no formula enters a graph")
@pytest.mark.parametrize(
    "reduce",
    [lambda K: K.dense(), lambda K: K.argmin(dim=1), lambda K: K.masked(masks.causal()).sum(dim=1)],
    ids=["dense", "argmin", "pattern"],
)
def test_a_formula_that_enters_a_compiled_function_follows_edits_and_refuses_new_data(reduce):
    x, W = nn.Parameter(torch.randn(6, 3)), nn.Parameter(torch.randn(6, 8))
    lazy = FORMULAS["sliced weight"](x, W, True)
    compiled = torch.compile(lambda: reduce(lazy), backend="aot_eager", fullgraph=True)
    torch.compiler.reset()
    for _ in range(2):
        in_place([x, W])
        assert_close(compiled(), reduce(lazy))
    W.data = torch.randn(6, 8)
    with pytest.raises(RuntimeError, match="entered this compiled function"):
        compiled()


def test_data_of_another_type_or_shape_is_refused():
    layer = nn.Linear(3, 3)
    lazy = layer(Vi(Y) - Vj(Y))
    layer.double()
    with pytest.raises(RuntimeError, match=r"replaced by torch\.float64.*Build the formula again"):
        lazy.sum(dim=1)
    x = torch.ones(4, 1)
    lazy = Vi(x) * Vj(x)
    x.share_memory_()  # The memory moves with its views.
    assert lazy.sum(dim=1).tolist() == [[4.0]] * 4
    lazy = Vi(x) * Vj(x)
    x.data = torch.ones(5, 1)
    with pytest.raises(RuntimeError, match=r"shape \(4, 1\).*shape \(5, 1\)"):
        lazy.sum(dim=1)


@pytest.mark.parametrize("dtype", ["=f4", ">f4"])
def test_numpy_arrays_with_gaps_or_the_other_byte_order_are_read_again(dtype):
    x, W, labels = np.zeros((6, 3), dtype), np.zeros((6, 8), dtype), COLUMNS.numpy()[:, None]
    x_i, J_j = portalazy.numpy.Vi(x), portalazy.numpy.Vj(labels)
    lazy = ((x_i @ W[:3, :3]) * lookup(W[:, :3], J_j, J_j))[ORDER.numpy(), :]
    x[:], W[:] = np.random.default_rng(0).normal(size=x.shape), np.random.default_rng(1).normal(size=W.shape)
    expected = (x @ W[:3, :3])[ORDER.numpy()] * W[labels, labels].sum()
    np.testing.assert_allclose(lazy.sum(dim=1), expected, rtol=1e-5)


@pytest.mark.parametrize("library", ["numpy", "swapped", "torch"])
def test_each_reduction_checks_that_uint64_fits_int64(library):
    memory = np.full((2, 2), 2**63, np.dtype(np.uint64).newbyteorder("S" if library == "swapped" else "="))
    module, convert = (portalazy.torch, torch.from_numpy) if library == "torch" else (portalazy.numpy, np.asarray)
    array, indices = convert(memory), convert(np.array([[0], [1]]))
    i, j = module.Vi(indices), module.Vj(indices)
    listed = module.Vij(array[:, 0], indices=np.array([[0, 1], [1, 0]]), shape=(2, 2))
    columns = module.Vj(array[:, :1])
    lazies = [columns + i, (columns + i)[:, [1, 0]], module.Vij(array), lookup(array, i, j), listed]
    lazies.append((i + j).masked(columns > 0))
    for value in (3, 2**63 + 3):
        memory[...] = value
        for lazy, expected in zip(lazies, (14, 14, 12, 12, 6, 4), strict=True):
            if value == 3:
                assert lazy.sum(dim=1).sum() == expected
            else:
                with pytest.raises(ValueError, match="uint64"):
                    lazy.sum(dim=1)
