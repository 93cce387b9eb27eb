"""The masks of attention: a causal mask behind a cache of keys, packed sequences, and padding."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch
from test_patterns import assert_is, random_mask
from torch.testing import assert_close

import portalazy
from portalazy import masks
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy.torch import Vi, Vj

B, M, N = 2, 5, 8


@pytest.fixture(autouse=True)
def on_cpu():
    with portalazy.use("cpu"):
        yield


def attention(q, k, mask):
    return (Vi(q) | Vj(k)).masked(mask).sumsoftmaxweight(Vj(k), dim=2)


def dense_attention(q, k, kept):
    return (q @ k.mT).masked_fill(~kept, -torch.inf).softmax(-1).nan_to_num() @ k


def below(offset):
    return torch.ones(M, N, dtype=torch.bool).tril(offset)


@pytest.mark.parametrize("offset", [-M, -2, 0, N - M, 10**15])
def test_causal_with_an_offset(offset):
    assert_is(masks.causal(offset)._intervals(M, N), below(min(offset, N)).numpy())


def test_decoding_behind_a_cache_gives_the_rows_of_the_whole_sequence():
    x = torch.randn(B, N, 3)
    whole = attention(x, x, masks.causal())
    for first, end in ((0, 3), (3, 4), (4, N)):
        assert_close(attention(x[:, first:end], x[:, :end], masks.causal(first)), whole[:, first:end])


def test_segments_with_batched_labels():
    random = np.random.default_rng(0)
    for trial in range(200):
        shapes = [(*[(), (3,), (2, 1), (0, 1)][random.integers(n)], random.choice([0, 1, 6, 30])) for n in (4, 2)]
        labels = [random.integers(0, 5, shape) for shape in shapes]
        if trial % 2:  # Runs of equal labels in no order, as when padding has the label -1.
            labels = [np.array([7, 2**40, -1, 3, 0])[np.sort(each)] for each in labels]
        pattern, sizes = masks.segments(*labels), (shapes[0][-1], shapes[1][-1])
        assert_is(pattern._intervals(*sizes), labels[0][..., None] == labels[1][..., None, :])
        assert trial % 2 == 0 or isinstance(pattern._structures(*sizes)[0], BlockRanges)


def test_boolean_arrays_combine_with_patterns_in_either_order():
    random = np.random.default_rng(1)
    for _ in range(200):
        rows, columns = map(int, random.choice([0, 2, 9, 40], 2))
        keep = random_mask(
            random, [(), (2,)][random.integers(2)], random.choice([1, rows]), random.choice([1, columns])
        )
        whole, lower = np.broadcast_to(keep, (*keep.shape[:-2], rows, columns)), np.tri(rows, columns, 1, bool)
        array = [keep, whole, torch.from_numpy(keep), torch.from_numpy(keep).expand(whole.shape)][random.integers(4)]
        for pattern, expected in (
            (masks.causal(1) & array, lower & whole),
            (array | masks.causal(1), lower | whole),
            (~(array & masks.causal(1)), ~(lower & whole)),
            (masks.stack([array, masks.causal(1) | array]), np.stack([whole, lower | whole])),
        ):
            assert_is(pattern._intervals(rows, columns).expanded(expected.shape[:-2]), expected)


def test_attention_under_each_mask_follows_edits_and_survives_pickling():
    q, k = torch.randn(B, M, 3, requires_grad=True), torch.randn(B, N, 3, requires_grad=True)
    is_key, documents = torch.rand(B, 1, N) < 0.6, torch.tensor([[1, 1, 2, 2, 2, 0, 0, 0], [1, 2, 1, 2, 3, 3, 1, 1]])
    cases = [
        (masks.causal(3) & is_key, lambda: below(3) & is_key),
        (is_key.numpy() & masks.causal(3), lambda: below(3) & is_key),
        (is_key | masks.causal(), lambda: below(0) | is_key),
        (masks.segments(documents[:, :M], documents), lambda: documents[:, :M, None] == documents[:, None]),
    ]
    for _ in range(2):
        for mask, kept in cases:
            found, expected = attention(q, k, mask), dense_attention(q, k, kept())
            assert_close(found, expected)
            assert_close(attention(q, k, pickle.loads(pickle.dumps(mask))), expected)
        is_key.logical_not_()
        documents[1] = documents[1].sort().values


def test_padding_may_be_mapped_over():
    q, k, is_key = torch.randn(B, M, 3), torch.randn(B, N, 3), torch.rand(4, B, 1, N) < 0.6
    found = torch.func.vmap(lambda keep: attention(q, k, masks.causal(3) & keep))(is_key)
    assert_close(found, dense_attention(q, k, below(3) & is_key))


def test_a_broadcast_mask_takes_linear_memory():
    count = 50_000
    is_key = np.broadcast_to(np.arange(count) % 3 > 0, (count, count))
    ones = portalazy.numpy.Vi(np.ones((count, 1))) * portalazy.numpy.Vj(np.ones((count, 1)))
    tracemalloc.start()
    try:
        padded = ones.masked(masks.band(1) & is_key).sum(dim=1)
        rows = ones.masked(masks.band(1) & (is_key.T | masks.band(0))).sum(dim=1)
        columns = ones.masked(masks.band(1) & (is_key | masks.band(0))).sum(dim=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert [each[3:6, 0].tolist() for each in (padded, rows, columns)] == [[2, 2, 2], [1, 3, 3], [3, 2, 2]]
    assert peak < 1000 * count


@pytest.mark.torch_release
def test_a_growing_cache_compiles_once():
    def step(q, k, is_key):
        return attention(q, k, is_key[:, None] & masks.causal(k.shape[1] - q.shape[1]))

    torch._dynamo.reset()
    is_one_graph = torch.__version__ >= "2.8"
    compiled = torch.compile(step, backend="aot_eager", dynamic=True, fullgraph=is_one_graph)
    with torch._dynamo.config.patch(error_on_recompile=is_one_graph):
        for keys in (8, 9, 11):
            arguments = torch.randn(B, M, 3), torch.randn(B, keys, 3), torch.rand(B, keys) < 0.7
            assert_close(compiled(*arguments), step(*arguments))


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: masks.causal(0.5), TypeError, "offset must be an integer"),
        (lambda: masks.causal() & torch.ones(M, N), TypeError, "must be boolean"),
        (lambda: torch.ones(N).bool().numpy() & masks.causal(), ValueError, r"mask\[None\]"),
        (lambda: masks.causal() & torch.ones(B, N).bool(), ValueError, r"mask of shape \(2, 8\) does not fit"),
        (lambda: masks.causal() & torch.ones(1, 1).bool().expand(M, 3), ValueError, "does not fit"),
        (lambda: masks.segments(torch.ones(2, M).long(), torch.ones(3, N).long()), ValueError, "do not broadcast"),
        (lambda: masks.segments(torch.ones(M, 1).long(), torch.ones(M, 1).long()), ValueError, "does not fit"),
        (lambda: masks.segments(torch.tensor(1)), ValueError, "one label for each point"),
    ],
)
def test_mistakes(make, error, message):
    with pytest.raises(error, match=message):
        attention(torch.ones(B, M, 3), torch.ones(B, N, 3), make())
