"""Pickled lazy tensors. The stored ones came from other processes, whose handles named other nodes."""

import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import portalazy
from portalazy import _serialization, masks
from portalazy.numpy import LazyTensor, Pm, Vi, Vij, Vj
from portalazy.numpy.cluster import from_matrix
from portalazy.torch import Vi as TorchVi
from portalazy.torch import Vj as TorchVj

STORED = Path(__file__).parents[1] / "stored"


def sample():
    """What `lazy_tensors_1.pickle` holds. Never write that file again: a new format gets a file of its own."""
    x_i, y_j, scale = Vi(np.linspace(0, 1, 12).reshape(3, 4)), Vj(np.linspace(1, 2, 8).reshape(2, 4)), Pm(0.5)
    parts = [
        (-x_i.sqdist(y_j) * scale).exp(),
        x_i.keops_kron(y_j, (2, 2), (2, 2))[1:4].max(-1),
        x_i.softdtw_sqdist(y_j, 1.0),
        portalazy.lookup(np.arange(5.0), x_i.argmax(-1)) * (x_i[0] < 0.5),
    ]
    return {"formula": LazyTensor.cat(parts), "x_i": x_i, "scale": scale}


def masked_sample():
    """What `masked_lazy_tensors_1.pickle` holds."""
    x, labels, halves = np.linspace(0, 1, 4)[:, None], np.array([0, 0, 1, 1]), np.array([[0, 2], [2, 4]])
    K = Vi(x + 1j) * Vj(x) * Vij(np.arange(16.0).reshape(4, 4))
    blocks = masks.blocks(halves, halves, np.eye(2) > 0)
    patterns = masks.stack([masks.band(1), masks.segments(labels) | blocks]) & masks.radius(x, x, 0.7)
    K = K.masked(patterns).masked(Vi(x) < 0.9).t()
    K.ranges = from_matrix(halves, halves, np.tri(2) > 0)
    return K


def test_masks_and_complex_values_in_format_1_still_open():
    stored, expected = pickle.loads((STORED / "masked_lazy_tensors_1.pickle").read_bytes()), masked_sample().dense()
    assert 0 < np.count_nonzero(expected) < expected.size / 2
    np.testing.assert_array_equal(stored.dense(), expected)
    assert len(stored.ranges) == 6


def division_sample():
    """What `divisions_1.pickle` holds."""
    a, b = Vi(np.arange(-5, 6)[:, None]), Vj(np.array([[3], [0], [-2]]))
    quotients = LazyTensor.cat([a % b, a // b, np.fmod(a, b), a.mod(b, 1)])
    return {"quotients": quotients, "b": b, "by_numbers": a % 3 + a // 2 + np.fmod(a, 4)}


def test_divisions_in_format_1_raise_as_new_ones_do():
    stored, new = pickle.loads((STORED / "divisions_1.pickle").read_bytes()), division_sample()
    assert stored["by_numbers"]._formula.node is new["by_numbers"]._formula.node
    np.testing.assert_array_equal(*(each["quotients"].masked(each["b"] != 0).sum(dim=1) for each in (stored, new)))
    for entry in range(2):
        with pytest.raises(ZeroDivisionError):
            stored["quotients"][entry].sum(dim=1)


def with_derivatives(formula, x_i, scale):
    return LazyTensor.cat([formula, formula[0].grad(x_i, 1), formula[0].grad(scale, 1)]).sum(dim=1)


def test_format_1_still_opens():
    stored = pickle.loads((STORED / "lazy_tensors_1.pickle").read_bytes())
    assert stored["formula"].shape == (3, 2, 4)
    expected = with_derivatives(**sample())
    assert expected[:, 4:].all()
    np.testing.assert_array_equal(with_derivatives(**stored), expected)


@pytest.mark.parametrize("protocol", [0, pickle.HIGHEST_PROTOCOL])
def test_a_deep_formula_with_shared_parts(protocol):
    lazy = Vi(np.ones((2, 1)))
    for _ in range(3000):
        lazy = lazy * lazy
    lazy = lazy + 0.5
    lazy.backend = "CPU"
    loaded = pickle.loads(pickle.dumps(lazy, protocol))
    assert loaded._formula.node is lazy._formula.node and loaded.backend == "CPU"
    assert loaded._formula.frame == lazy._formula.frame


def test_torch_save_and_map_location():
    x, y, file = torch.rand(4, 2, requires_grad=True), torch.rand(5, 2), io.BytesIO()
    torch.save(TorchVi(x).sqdist(TorchVj(y)).masked(torch.ones(4, 5).to_sparse()), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    total = (loaded + TorchVi(x[:, :1])).sum(dim=1)
    torch.testing.assert_close(total, (torch.cdist(x, y).square() + x[:, :1]).sum(1, keepdim=True))
    with pytest.raises(ValueError, match="on the device 'meta'"):
        torch.load(io.BytesIO(file.getvalue()), map_location="meta", weights_only=False)


def test_a_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_serialization, "VERSION", _serialization.VERSION + 1)
        stream = pickle.dumps(Pm(1.0))
    with pytest.raises(pickle.UnpicklingError, match="Upgrade"):
        pickle.loads(stream)
