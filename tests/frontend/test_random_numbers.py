"""Random numbers and dropout: a pair has one number, however it is reached, and the numbers look independent."""

import copy
import pickle

import numpy as np
import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from small_devices import SmallDevice
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import portalazy
import portalazy.numpy as on_numpy
from portalazy import masks
from portalazy._compiler.functions.random_numbers import random_bits_in_numpy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._compiler.planning.tree_walk import TreePlan
from portalazy._frontend.inputs.random_keys import scrambled
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Pm, Vi, Vij, Vj

B, M, N = 2, 9, 13


@pytest.fixture(autouse=True)
def on_cpu():
    with portalazy.use("cpu"):
        yield


def dots(x, y):
    return Vi(x) | Vj(y)


def points():
    return torch.randn(B, M, 3, requires_grad=True), torch.randn(B, N, 3, requires_grad=True)


def ones(*shape, width=1):
    *batch, rows, columns = shape
    return on_numpy.Vi(np.ones((*batch, rows, width), np.float32)) * on_numpy.Vj(np.ones((columns, 1), np.float32))


def factors(seed, p, lazy):
    """What the first dropout after this seed multiplies a tensor of the same shape by."""
    torch.manual_seed(seed)
    found = F.dropout(torch.ones_like(lazy), p).dense().detach()
    torch.manual_seed(seed)
    return found


def computed_in_numpy(uniform):
    rows, columns = uniform._formula.values
    return random_bits_in_numpy(rows[:, :, None], columns[:, None], np.arange(uniform.ndim)) / 2**24


def test_the_keys_are_those_of_splitmix64():
    known = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]  # Its first outputs from the state 0.
    for counters in (np.arange(1, 4), torch.arange(1, 4)):
        assert [key % 2**64 for key in scrambled(counters).tolist()] == known


def test_every_device_and_library_gives_the_same_bits(device):
    lazy = ones(B, M, N, width=3).rand_like(generator=5)
    expected = computed_in_numpy(lazy)
    with portalazy.use(device):
        np.testing.assert_array_equal(lazy.dense(), expected)
        in_torch = (Vi(torch.ones(B, M, 3)) * Vj(torch.ones(N, 1))).rand_like(generator=5)
        np.testing.assert_array_equal(in_torch.dense(), expected)


def test_a_pair_has_one_number_in_every_reduction():
    U = torch.rand_like(dots(*points()))
    dense, order = U.dense(), torch.tensor([7, 0, 7, 3])
    assert dense.shape == (B, M, N) and not dense.requires_grad
    assert torch.equal(U.max(dim=2)[..., 0], dense.amax(2)) and torch.equal(U.max(dim=1)[..., 0], dense.amax(1))
    assert torch.equal(U.t().dense(), dense.mT)
    assert torch.equal(U[..., order, :][..., :, 1::2].dense(), dense[:, order, 1::2])
    assert torch.equal(U.masked(masks.band(1, 2)).dense(), dense.triu(-1).tril(2))
    edges = (torch.rand(M, N) < 0.3).float()
    assert_close((U * Vij(edges.to_sparse())).sum(dim=1)[..., 0], (dense * edges).sum(1))
    for again in (pickle.loads(pickle.dumps(U)), copy.deepcopy(U)):
        assert torch.equal(again.dense(), dense)


def test_a_tree_skips_pairs_and_keeps_their_numbers():
    x = np.random.default_rng(0).random((600, 2), np.float32)
    K = (-500 * on_numpy.Vi(x).sqdist(on_numpy.Vj(x))).exp().dropout(0.5, generator=0)
    expected = K.sum(axis=1)
    with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(tree=True))):
        assert isinstance(K.explain().plan, TreePlan)
        np.testing.assert_allclose(K.sum(axis=1), expected, rtol=1e-5)


def test_chunks_and_several_devices_keep_the_numbers():
    lazy, small = ones(B, 300, 400).rand_like(generator=0), SmallDevice("small", 1024, 2**14)
    expected = lazy.max_argmax(axis=2)
    for devices in (small, {SmallDevice("a"): 1, SmallDevice("b"): 2}):
        with portalazy.use(devices):
            np.testing.assert_array_equal(lazy.max_argmax(axis=2), expected)
    assert len(small.calls) > 4


def test_attention_with_dropout_on_its_weights():
    (q, k), v = points(), torch.randn(B, N, 4, requires_grad=True)
    scores = dots(q, k).masked(masks.causal(N - M))
    kept = factors(1, 0.3, scores)
    found = scores.sumsoftmaxweight(F.dropout(torch.ones_like(scores), 0.3) * Vj(v), dim=2)
    weights = (q @ k.mT).masked_fill(torch.ones(M, N).triu(N - M + 1) > 0, -torch.inf).softmax(-1)
    expected = (weights * kept) @ v
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), (q, k, v)) for each in (found, expected)))


def test_dropout_in_a_network():
    (x, y), network = points(), nn.Sequential(nn.Linear(3, 20), nn.Dropout(0.25, inplace=True), nn.Linear(20, 1))
    kept = factors(2, 0.25, network[0](Vi(x) - Vj(y)))
    found = network(Vi(x) - Vj(y)).sum(dim=2)
    expected = network[2](network[0](x[:, :, None] - y[:, None]) * kept).sum(2)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(each.sum(), network[0].weight) for each in (found, expected)))
    assert_close(kept.unique(), torch.tensor([0, 4 / 3]))
    state, h = torch.get_rng_state(), Vi(x) - Vj(y)
    assert network.eval()[1](h) is h and F.dropout(h, 0) is h and torch.equal(torch.get_rng_state(), state)


def test_an_axis_that_the_tensor_lacks_broadcasts():
    y_j = Vj(torch.ones(N, 2))
    U = y_j.rand_like(generator=3)
    assert (U.shape, U.ni, U.dense().unique().numel()) == ((1, N, 2), None, 2 * N)
    assert torch.equal((Vi(torch.ones(1, 1)) * y_j).rand_like(generator=3).dense(), U.dense())
    assert Pm(torch.ones(B, 1, 2)).rand_like().dense().unique().numel() == 2 * B


def test_a_new_draw_is_new_and_compiles_nothing(spy):
    K = dots(*points())
    first = F.dropout(K, 0.5).sum(dim=2)
    compiled = len(spy.sources)
    assert not torch.equal(F.dropout(K, 0.5).sum(dim=2), first)
    assert not F.dropout(K, 1).sum(dim=2).any()
    assert len(spy.sources) == compiled > 0


@pytest.mark.parametrize(
    ("lazy", "seeded"),
    [
        (lambda: ones(M, N), lambda: np.random.seed(1)),
        (lambda: ones(M, N), lambda: np.random.default_rng(1)),
        (lambda: Vi(torch.ones(M, 1)) * Vj(torch.ones(N, 1)), lambda: torch.Generator().manual_seed(1)),
    ],
)
def test_generators(lazy, seeded):
    generator = seeded()
    first, second = (lazy().rand_like(generator=generator).dense() for _ in range(2))
    assert (lazy().rand_like(generator=seeded()).dense() == first).all() and (first != second).all()


def test_the_numbers_look_uniform_and_independent():
    """Each statistic is a standard normal number, or a p-value, if they are. The seeds are neighbours on purpose."""
    draws = np.stack([ones(2, 300, 300, width=3).rand_like(generator=seed).dense() for seed in range(2)])
    z = (draws.astype(np.float64) - 0.5) * 12**0.5
    products = [z, z[0] * z[1], z[:, 0] * z[:, 1], z[..., 0] * z[..., 1], z[..., 0] * z[..., 1] * z[..., 2]]
    along_rows = z[:, :, ::2] * z[:, :, 1::2]
    products += [along_rows, z[:, :, :, ::2] * z[:, :, :, 1::2], along_rows[:, :, :, ::2] * along_rows[:, :, :, 1::2]]
    products.append((z * z.swapaxes(2, 3))[:, :, *np.triu_indices(300, 1)])
    assert max(abs(each.mean()) * each.size**0.5 for each in products) < 4
    bits = (draws * 2**24).astype(np.int64)
    corners = bits[:, :, ::2, ::2] ^ bits[:, :, 1::2, ::2] ^ bits[:, :, ::2, 1::2] ^ bits[:, :, 1::2, 1::2]
    for part in (bits >> 12, bits & 4095, corners >> 12, corners & 4095):
        assert 1e-4 < scipy.stats.chisquare(np.bincount(part.ravel())).pvalue < 1 - 1e-4
    # Any pattern of low rank would stand out of a random matrix's spectrum, which ends at 2 sqrt(n).
    assert np.linalg.norm(z[0, 0, ..., 0], 2) < 2.05 * 300**0.5


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "complex64"])
def test_dtypes_and_distributions(dtype):
    model = ones(200, 200)
    uniform, normal = (draw(dtype=dtype, generator=0).dense() for draw in (model.rand_like, model.randn_like))
    assert uniform.dtype == normal.dtype == dtype
    if dtype == "complex64":
        uniform, normal = uniform.view("float32"), normal.view("float32") * 2**0.5
    assert uniform.min() >= 0 and uniform.max() < 1
    assert scipy.stats.kstest(uniform.ravel().astype(float), "uniform").pvalue > 1e-3
    assert scipy.stats.kstest(normal.ravel().astype(float), "norm").pvalue > 1e-3
    assert (uniform != uniform.astype("float32")).any() == (dtype == "float64")
    assert on_numpy.Vi(np.ones((2, 1), dtype)).dropout().dtype == dtype


def test_the_default_dtype_does_not_widen_the_input():
    K = dots(*points())
    torch.set_default_dtype(torch.float64)
    try:
        layers = torch.rand_like, torch.randn_like, nn.Dropout(), nn.AlphaDropout(), nn.RReLU()
        assert {layer(K).dtype for layer in layers} == {"float32"}
    finally:
        torch.set_default_dtype(torch.float32)


def test_alpha_dropout_and_rrelu_are_torchs_for_the_same_numbers():
    x = torch.randn(300, 1)
    K, dense = Vi(x) * Vj(torch.ones(300, 1)), x.expand(300, 300)
    found, expected = nn.AlphaDropout(0.2)(K).dense(), nn.AlphaDropout(0.2)(dense)
    assert_close([found.amin(1), found.amax(1)], [expected.amin(1), expected.amax(1)])
    assert abs((found == found.ravel().mode().values).float().mean() - 0.2) < 0.01
    slopes = nn.RReLU(0.1, 0.3)(K).dense() / dense
    assert (slopes[dense > 0] == 1).all()
    assert scipy.stats.kstest(slopes[dense < 0].numpy(), "uniform", (0.1, 0.2)).pvalue > 1e-3


def test_vmap_follows_its_randomness():
    def total(x):
        return torch.rand_like(Vi(x) * Vj(x)).sum(dim=1)

    x = torch.ones(3, M, 1)
    same, different = (torch.func.vmap(total, randomness=kind)(x) for kind in ("same", "different"))
    assert torch.equal(same[0], same[1]) and (different[0] != different[1]).all()
    with pytest.raises(RuntimeError, match="randomness"):
        torch.func.vmap(total)(x)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_draws_the_same_numbers_again(use_reentrant):
    x, y = points()
    kept = factors(3, 0.5, dots(x, y))
    checkpoint(lambda x: F.dropout(dots(x, y)).sum(dim=2), x, use_reentrant=use_reentrant).sum().backward()
    assert_close(x.grad, kept @ y)


@pytest.mark.torch_release
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_compiled_function_draws_once_for_each_call():
    layer = nn.Dropout(0.5)

    def function(w):
        K = layer(Vij(w))
        # The pattern makes a reduction that is replayed when the graph runs, and again for its gradient.
        return K.sum(dim=1), K.masked(masks.band(99)).sum(dim=0), K, Vij(w).rand_like() - torch.rand_like(K)

    torch._dynamo.reset()
    is_one_graph, earlier = torch.__version__ >= "2.8", None
    compiled = torch.compile(function, backend="aot_eager", dynamic=True, fullgraph=is_one_graph)
    with torch._dynamo.config.patch(error_on_recompile=is_one_graph):
        for rows in (M, M, M + 1):
            w = torch.ones(rows, N, requires_grad=True)
            by_row, by_column, K, difference = compiled(w)
            kept = K.dense().detach()
            assert kept.unique().tolist() == [0, 2] and difference.dense().all()
            assert earlier is None or not torch.equal(kept, earlier)
            assert_close([by_row[:, 0], by_column[:, 0]], [kept.sum(1), kept.sum(0)])
            assert_close(torch.autograd.grad(by_row.sum() + 3 * by_column.sum(), w)[0], 4 * kept)
            earlier = kept


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda K: K.dropout(1.5), ValueError, "between 0 and 1"),
        (lambda K: K.dropout(float("nan")), ValueError, "between 0 and 1"),
        (lambda K: K.dropout(K), TypeError, "must be a number"),
        (lambda K: torch.rand_like(K > 0), TypeError, "cannot be bool. Pass dtype="),
        (lambda K: torch.randn_like(K, device="meta"), ValueError, "cannot move"),
        (lambda K: K.rand_like(generator=np.random.default_rng()), TypeError, "torch.Generator or an int"),
        (lambda K: ones(2, 2).rand_like(generator=torch.Generator()), TypeError, "np.random.Generator or an int"),
        (lambda K: F.dropout(K * Vj(0, 1)), TypeError, "placeholder"),
        (lambda K: nn.Dropout2d()(K), ValueError, "whole channels"),
    ],
)
def test_mistakes(call, error, message):
    with pytest.raises(error, match=message):
        call(dots(*points()))
