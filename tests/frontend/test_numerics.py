"""Hard values, counts and arrays, on `cpu` and on OpenCL. The conformance suite has the ordinary ones."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import Vi, Vij, Vj


@pytest.fixture
def in_use(device):
    with portalazy.use(device):
        yield


def _best(values, count, descending=False):
    columns = values.argsort(dim=1, descending=descending, stable=True)[:, :count]
    return values.gather(1, columns), columns


def _extreme(values, columns):
    return values.gather(1, columns[:, None]), columns[:, None]


REDUCTIONS = {
    "sum": (lambda K, w: K.sum(dim=1), lambda k, w: k.sum(1, keepdim=True)),
    "logsumexp": (lambda K, w: K.logsumexp(dim=1), lambda k, w: k.logsumexp(1, keepdim=True)),
    "softmax": (lambda K, w: K.sumsoftmaxweight(Vj(w), dim=1), lambda k, w: k.softmax(1) @ w),
    "min": (lambda K, w: K.min_argmin(dim=1), lambda k, w: _extreme(k, k.argmin(1))),
    "max": (lambda K, w: K.max_argmax(dim=1), lambda k, w: _extreme(k, k.argmax(1))),
    "Kmin": (lambda K, w: K.Kmin_argKmin(3, dim=1), lambda k, w: _best(k, 3)),
    "Kmax": (lambda K, w: K.Kmax_argKmax(3, dim=1), lambda k, w: _best(k, 3, True)),
}


@pytest.mark.parametrize(
    ("device", "name"),
    [*(("cpu", name) for name in REDUCTIONS), ("opencl", "softmax"), ("opencl", "Kmin")],
    indirect=["device"],
)
def test_nan_and_infinities_in_every_position(device, name):
    """Tries every row of five such values: within a column tile, across column tiles and across splits."""
    lazy, dense = REDUCTIONS[name]
    rows = torch.tensor(list(itertools.product([math.nan, math.inf, -math.inf, 1.0, -200.0], repeat=5)))
    weights = torch.rand(5, 9)
    for splits in (1, 3):
        with portalazy.use(device.variant(overrides=PlanOverrides(tile=2, splits=splits))):
            assert_close(lazy(Vij(rows), weights), dense(rows, weights), equal_nan=True)


def test_float32_sums_of_a_hundred_million_terms(device, in_use):
    """A plain running sum would stop growing at about 2e6."""
    x, y, scale = torch.full((1000, 1), 0.1), torch.ones(100_000, 1), torch.ones(1, requires_grad=True)
    (Vi(x) * Vj(y) * scale).sum(dim=1).sum().backward()
    assert_close(scale.grad, torch.tensor([1e7]), rtol=1e-5, atol=0)
    one_row = Vi(x[:1]) * Vj(torch.ones(10**8, 1, dtype=torch.bool))
    for splits in (1, None):
        with portalazy.use(device.variant(overrides=PlanOverrides(splits=splits, lanes=1, unroll=1, group_size=1))):
            assert_close(one_row.sum(dim=1), torch.tensor([[1e7]]), rtol=1e-5, atol=0)


def test_a_parameters_gradient_over_millions_of_rows():
    """Each group adds its tiles of rows one by one, and equal terms all round the same way."""
    rows, scale, cpu = 2**21, torch.ones(1, requires_grad=True), backend("cpu")
    with portalazy.use(cpu.variant(replace(cpu.limits, compute_units=1), PlanOverrides(lanes=4, unroll=1))):
        (Vi(torch.full((rows, 1), 0.1)) * scale).sum(dim=1).sum().backward()
    assert_close(scale.grad, torch.tensor([rows / 10]), rtol=1e-5, atol=0)


def test_indices_beyond_float32(device, in_use):
    size = 2**24 + 4
    y = torch.zeros(size, 1, dtype=torch.int8)
    y[[-3, -1]] = torch.tensor([[-2], [-1]], dtype=torch.int8)
    for splits in (1, 5):
        with portalazy.use(device.variant(overrides=PlanOverrides(splits=splits, lanes=1, unroll=1, group_size=1))):
            assert (Vj(y) * 0.5).argKmin(2, dim=1).tolist() == [[size - 3, size - 1]]
    assert y[:, 0][Vi(torch.tensor([[size - 3], [size - 2], [-1]]))].sum(dim=1).tolist() == [[-2], [0], [-1]]


def test_labels_out_of_range_are_not_hot(in_use):
    floats = torch.tensor([[-1], [3], [2.0**32], [1e30], [math.inf], [-math.inf], [math.nan], [1]])
    integers = torch.tensor([[-1], [3], [2**32], [2**32 + 1], [2**63 - 1], [-(2**63)], [-3], [1]])
    found = Vi(floats).one_hot(3).concat(Vi(integers).one_hot(3)).sum(dim=1)
    assert found.tolist() == [[0] * 6] * 7 + [[0, 1, 0] * 2]


def test_arrays_of_any_layout(in_use):
    base = np.arange(60, dtype=np.float32).reshape(5, 12)
    frozen = base.copy()
    frozen.flags.writeable = False
    records = np.zeros((5, 12), [("flag", "u1"), ("value", "f4")])
    records["value"] = base
    shifted = [np.frombuffer(bytes(by) + base.tobytes(), np.float32, offset=by).reshape(5, 12) for by in (1, 4)]
    expanded = [np.broadcast_to(part, (5, 12)) for part in (base[:1], base[:, :1], base[1, 1])]
    others = [base[::-1, ::-1], np.asfortranarray(base), base.astype(">f4"), records["value"], base[:0]]
    for x in (frozen, *shifted, *expanded, *others):
        matrix = portalazy.numpy.Vi(x) | portalazy.numpy.Vj(x)
        np.testing.assert_allclose(matrix @ x, x @ x.T @ x, rtol=1e-6)
