"""Bitwise operations against NumPy's and torch's, which work in the arrays' own types."""

import operator
import pickle

import numpy as np
import pytest
import torch

import portalazy
import portalazy.torch
from portalazy.numpy import LazyTensor, Vi, Vij, Vj

NARROW = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64"]


def edge_values(dtype):
    limits = np.iinfo(dtype)
    values = [limits.min, limits.min + 1, limits.max, limits.max // 3, 0, 1, 7, limits.bits - 1, limits.bits, 64]
    return np.array([*values, -1 if limits.min else limits.max // 2 + 1], dtype)[:, None]


def ones(array):
    return np.vectorize(lambda value: int(value).bit_count(), [int])(array)


def either(a, b):
    return a.bitwise_or(b) if isinstance(a, LazyTensor) else a | b


def operations(a, b):
    return [a & b, either(a, b), (a ^ 1) | b, a ^ b, ~a, a << b, a >> b, 3 << b, ~(a ^ 5) >> 1, np.maximum(a, b) << 1]


def test_every_type_gives_numpys_values():
    types = [*zip(NARROW, NARROW, strict=True), ("uint8", "int8"), ("int16", "uint32")]
    lazy, dense = [], []
    for x, y in (map(edge_values, pair) for pair in types):
        lazy += [*operations(Vi(x), Vj(y)), (Vi(x) ^ Vj(y)).bitwise_count()]
        dense += [*operations(x, y.T), ones(x ^ y.T)]
    np.testing.assert_array_equal(LazyTensor.cat(lazy).dense(), np.stack(np.broadcast_arrays(*dense), -1))


def test_uint64_has_all_64_bits():
    x = edge_values("uint64")
    a, b = Vi(x.astype(x.dtype.newbyteorder())), Vj(x)

    def results(a, b, where):
        chosen = where(np.arange(11)[None, :, None] > 4, a ^ b, b)
        return [*operations(a, b)[:-1], a & 0xFF00_0000_0000_0001, ~chosen, a ^ np.uint64(2**63)]

    lazy = [*results(a, b, lambda keep, first, second: LazyTensor(keep).ifelse(first, second)), ~Vij(x * x.T)]
    dense = [*results(x[:, None], x[None], np.where), ~(x * x.T)[..., None]]
    halves = LazyTensor.cat([part for each in lazy for part in (each >> 32, each & 0xFFFF_FFFF)]).dense()
    whole = np.concatenate(np.broadcast_arrays(*dense), -1)
    np.testing.assert_array_equal(
        halves.astype("uint64")[..., ::2] << np.uint64(32) | halves[..., 1::2].astype("uint64"), whole
    )


def test_a_uint64_beyond_int64_raises_wherever_it_would_be_a_number():
    x = np.array([[1], [2**63]], "uint64")
    for lazy in (Vi(x) ^ Vj(x), (Vi(x) + 1) ^ Vj(x) >> 1, (Vi(x) > 1).ifelse(Vi(x), 0).bitwise_count()):
        with pytest.raises(ValueError, match=r"2\*\*63"):
            lazy.sum(dim=1)
    assert (Vi(x) ^ Vj(x)).masked(np.eye(2) > 0).sum(dim=1).tolist() == [[0], [0]]


def assert_hamming_neighbours(library, array):
    bits = np.random.default_rng(0).random((70, 128)) < 0.5
    codes = array(np.packbits(bits, axis=1).view("uint64"))
    distances = (library.Vi(codes) ^ library.Vj(codes)).bitwise_count().sum(-1)
    codes[0], bits[0] = codes[1], bits[1]  # Arrays are read at the reduction.
    values, indices = pickle.loads(pickle.dumps(distances)).Kmin_argKmin(3, dim=1)
    dense = (bits[:, None] != bits).sum(-1)
    np.testing.assert_array_equal(values, np.sort(dense)[:, :3])
    np.testing.assert_array_equal(indices, np.argsort(dense, kind="stable")[:, :3])


def test_hamming_neighbours(device):
    with portalazy.use(device):
        assert_hamming_neighbours(portalazy.numpy, np.array)
        assert_hamming_neighbours(portalazy.torch, torch.from_numpy)


def test_narrow_codes_are_counted_by_words():
    lazy, dense = [], []
    for dtype, width in [("uint8", 3), ("uint8", 139), ("uint16", 9), ("uint32", 4), ("int8", 8)]:
        x, y = (np.random.default_rng(seed).integers(0, 2**32, (5, width)).astype(dtype) for seed in (0, 1))
        for results, a, b, count in ((lazy, Vi(x), Vj(y), LazyTensor.bitwise_count), (dense, x[:, None], y, ones)):
            results += [count(codes).sum(-1) for codes in (a ^ b, ~(a & b) | (b << 1), (a ^ b) >> 1 ^ a)]
    np.testing.assert_array_equal(LazyTensor.cat(lazy).sum(dim=1), np.stack(dense, -1).sum(1))
    bytes_ = np.zeros((5, 8), "uint8")
    sources = [(Vi(x) ^ Vj(x)).bitwise_count().sum(-1).explain().source for x in (bytes_, bytes_.view("uint64"))]
    assert sources[0].count("popcount") == sources[1].count("popcount")


def test_a_uint64_tensor_follows_its_new_data():
    codes = torch.zeros(2, 1, dtype=torch.uint64)
    counts = portalazy.torch.Vi(codes).bitwise_count()
    codes.data = torch.tensor([[-1], [5]]).view(torch.uint64)
    assert counts.sum(dim=1).tolist() == [[64], [2]]


def test_torchs_spellings_and_types():
    x, y, t = (torch.tensor(values, dtype=torch.uint8) for values in ([[[200]], [[3]]], [[[77], [255]]], [6]))

    def results(a, b):
        binary = torch.bitwise_and, torch.bitwise_or, torch.bitwise_xor, torch.bitwise_left_shift
        reflected = operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift
        return [
            *(function(a, b) for function in binary),
            *(apply(t, a & 3) for apply in reflected),
            *(a.long() << 8, a << torch.tensor(4), a ^ -1, torch.bitwise_not(b), b.bitwise_right_shift(2)),
            *((a > 5) ^ (b > 99), (a > 5) & b),
        ]

    lazy = torch.cat(results(portalazy.torch.LazyTensor(x), portalazy.torch.LazyTensor(y)), -1).dense()
    assert lazy.tolist() == torch.cat([each.long().expand(2, 2, 1) for each in results(x, y)], -1).tolist()


def test_the_bar_stays_the_dot_product_of_plain_vectors():
    x, y = np.array([[1, 6]], "uint8"), np.array([[3, 5]], "uint8")
    a, b = Vi(x), Vj(y)
    results = [
        a | b,
        (a > 0) | (b > 0),
        a[1] | 2.0,
        a.bitwise_or(8),
        (a << 4) | b,
        np.bitwise_or(a, b),
        y[0] | a,
        y[0] ^ a,
    ]
    expected = [33, 2, 12, 9, 14, 19, 101, 3, 7, 33, 2, 3]
    assert LazyTensor.cat(results).dense().ravel().tolist() == expected


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda a: a * 0.5 ^ a, "condition or integers, but got float32"),
        (lambda a: a << 1.0, "condition or integers"),
        (lambda a: a | a.t(), r"bitwise_or\(b\) for OR, or a \* b"),
        (lambda a: 4 | a.concat(a), "could mean OR"),
        (lambda a: (a > 0) | a, "could mean OR"),
        (lambda a: np.ones(1, "int8") | a, "could mean OR"),
        (lambda a: (a.concat(a) | a.concat(a).t()).t().bitwise_count(), "For OR, write a.bitwise_or"),
        (lambda a: ~((a.concat(a) > 0) | (a.concat(a) < 0)), "For OR, write a.bitwise_or"),
    ],
)
def test_mistakes(mistake, words):
    with pytest.raises(TypeError, match=words):
        mistake(Vi(np.ones((2, 1), "int8")))
