"""Pickles of every format. The stored ones came from other processes, whose handles named other nodes."""

import copy
import importlib
import io
import os
import pickle
import pickletools
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.sparse
import torch

import portalazy
import portalazy.numpy
import portalazy.numpy.cluster
import portalazy.numpy.utils
import portalazy.torch
from portalazy import masks
from portalazy._compiler.ir.ops import ELEMENTWISE_OPS
from portalazy._serialization import stream
from portalazy.numpy import Genred, LazyTensor, Pm, Vi, Vij, Vj
from portalazy.numpy.cluster import from_matrix
from portalazy.torch import Vi as TorchVi
from portalazy.torch import Vj as TorchVj

STORED = Path(__file__).parents[1] / "stored"
samples = SimpleNamespace(**runpy.run_path(str(STORED / "samples.py")))
FORMATS = range(1, stream.VERSION + 1)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


def stored_samples(library, version):
    if library is portalazy.numpy:
        return pickle.loads((STORED / f"numpy_{version}.pickle").read_bytes())
    return torch.load(STORED / f"torch_{version}.pt", weights_only=False)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


def check_results(with_results, library):
    for name, (sample, expected) in with_results.items():
        for found, wanted in zip(samples.results(name, sample, library), expected, strict=True):
            assert wanted.any(), name
            np.testing.assert_allclose(found, wanted, rtol=1e-10, strict=True, err_msg=name)


@pytest.mark.parametrize("version", FORMATS)
@pytest.mark.parametrize("library", [portalazy.numpy, portalazy.torch], ids=["numpy", "torch"])
def test_every_kind_gives_what_it_gave_in_the_release_that_stored_it(library, version):
    stored = stored_samples(library, version)
    assert len(stored) > 20
    check_results(stored, library)
    check_results(torch.load(saved(stored), weights_only=False), library)
    check_results(pickle.loads(pickle.dumps(stored)), library)
    if library is portalazy.numpy:
        check_results(copy.deepcopy(stored), library)
        assert (stored["attributes"][0].backend, stored["attributes"][0].label) == ("CPU", "a user's attribute")


@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_tensor_that_needed_a_gradient_gets_one(version):
    K, _ = stored_samples(portalazy.torch, version)["kernel"]
    (loaded,) = (value for value in K._formula.values if getattr(value, "requires_grad", False))
    x, y, b = (torch.tensor(array, requires_grad=True) for array in (samples.X, samples.Y, samples.B))
    dense = (-(x[:, None] - y).square().sum(-1)).exp()
    torch.testing.assert_close(torch.autograd.grad((K @ b).sum(), loaded), torch.autograd.grad((dense @ b).sum(), x))


def test_the_operations_that_stored_formulas_name_still_exist():
    """Renaming or removing one of these needs an upgrade of the stored graphs: see portalazy/_serialization."""
    stored = """
        add sub mul div neg square abs sign relu minimum maximum clamp floor rint remainder fmod sqrt rsqrt hypot pow
        exp expm1 log log1p sin cos asin acos atan atan2 tanh sigmoid erf lt le eq ne and or not where exact rounded
        frozen reciprocal_or_zero to_float16 to_bfloat16 bitand halve gate fma
        erfc erfcx ndtr log_ndtr log_ndtr_slope lgamma digamma zeta bitor bitxor shift_left shift_right popcount
        bessel_i0 bessel_i1 bessel_iv bessel_i0e bessel_i1e bessel_ive bessel_j0 bessel_j1 bessel_jv bessel_y0 bessel_y1
        bessel_k0 bessel_k1 bessel_k0e bessel_k1e random_bits
    """
    assert set(stored.split()) <= ELEMENTWISE_OPS.keys()


def words_in(value):
    """All the strings in the value's pickle. Protocol 2 gives a class or a function as "module name"."""
    with zipfile.ZipFile(saved(value)) as archive:
        data = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    return [(opcode.name, word) for opcode, word, _ in pickletools.genops(data) if isinstance(word, str)]


def test_streams_hold_every_kind_and_no_private_name():
    fresh = [samples.numpy_samples(), samples.operator_samples(), samples.attention_samples(), samples.torch_samples()]
    migrated = [
        stored_samples(library, version) for library in (portalazy.numpy, portalazy.torch) for version in (1, 2)
    ]
    words = words_in([fresh, migrated])
    public = {
        f"portalazy.{side} {name}" for side in ("numpy", "torch") for name in ("LazyTensor", "Genred", "KernelSolve")
    }
    ours = {word for opcode, word in words if opcode == "GLOBAL" and word.startswith("portalazy")}
    assert ours == {"portalazy._serialization load", *public}
    strings = {word for opcode, word in words if opcode != "GLOBAL"}
    assert strings >= stream._BY_TAG.keys()
    matrix = scipy.sparse.csr_array(np.eye(2))
    assert matrix.has_canonical_format  # SciPy notes the answer in private attributes.
    theirs = {word for _, word in words_in([torch.nn.Module(), matrix])}
    assert not {word for word in strings - theirs if word.startswith("_") and word.isidentifier()}


def test_a_loaded_object_has_no_attribute_that_a_new_one_lacks():
    new = samples.numpy_samples()
    for version in FORMATS:
        for name, (loaded, _) in stored_samples(portalazy.numpy, version).items():
            if name in new and name != "with variables":
                assert (type(loaded), vars(loaded).keys()) == (type(new[name]), vars(new[name]).keys()), name


@pytest.mark.parametrize("version", FORMATS[1:])
def test_a_point_that_may_be_a_shard_stays_marked(version):
    lazy, _ = stored_samples(portalazy.torch, version)["one point"]
    assert list(map(vars, lazy._formula.values)) == [{"_may_be_a_shard": True}]


def test_an_old_pickle_is_the_first_thing_that_a_process_imports():
    script = f"""
import pickle, sys
assert pickle.load(open({os.fspath(STORED / "lazy_tensors_1.pickle")!r}, "rb"))["formula"].shape == (3, 2, 4)
assert "portalazy._frontend.sparse" not in sys.modules, "only the old modules that a stream names are made"
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("module", "public"),
    [
        ("_frontend.tables", portalazy.lookup),
        ("_frontend.resident", portalazy.resident),
        ("_frontend.patterns", masks.Pattern),
        ("_runtime.discovery", portalazy.devices),
        ("_runtime.selection", portalazy.use),
        ("_frontend.clusters", portalazy.numpy.cluster.swap_axes),
        ("_keops.dense", portalazy.numpy.utils.squared_distances),
        ("_keops.installation", portalazy.install_as_pykeops),
        ("_progress", portalazy.show_progress),
    ],
)
def test_public_functions_open_under_their_old_paths(module, public):
    assert pickle.loads(f"cportalazy.{module}\n{public.__name__}\n.".encode()) is public


@pytest.mark.parametrize(
    "method",
    [
        "elementwise.Elementwise.clamp",
        "vector_axis.VectorAxis.sqdist",
        "calculus.Calculus.grad",
        "masking.Masking.masked",
        "reducing.Reducing.sum",
        "reducing.Reducing.reduction",
        "lazy_tensor.GenericLazyTensor.dense",
    ],
)
def test_methods_open_under_their_old_paths(method):
    module, mixin, name = method.split(".")
    stored = f"cbuiltins\ngetattr\n(cportalazy._frontend.{module}\n{mixin}\nV{name}\ntR."
    assert pickle.loads(stored.encode()) is getattr(portalazy.numpy.LazyTensor, name)


@pytest.mark.parametrize(
    "module", ["", ".masks", *(f".{side}{part}" for side in ("numpy", "torch") for part in ("", ".cluster", ".utils"))]
)
def test_public_names_are_stored_by_a_public_module(module):
    module = importlib.import_module(f"portalazy{module}")
    for public in filter(callable, map(vars(module).get, module.__all__)):
        assert pickle.loads(pickle.dumps(public)) is public
        assert not [word for _, word in words_in(public) if word.startswith("portalazy") and "._" in word]


class Scaled(Genred):
    def __init__(self, scale):
        super().__init__(samples.GAUSSIAN, samples.ALIASES, axis=1)
        self._scale, self.itself, self.cache = scale, self, lambda: None

    def __getstate__(self):
        return {**vars(self), "cache": None}


def test_a_subclass_keeps_its_class_and_its_attributes():
    loaded = pickle.loads(pickle.dumps(Scaled(2.0)))
    assert (type(loaded), loaded._scale, loaded.itself, loaded.cache) == (Scaled, 2.0, loaded, None)
    assert (loaded.formula, loaded.aliases, loaded.axis) == (samples.GAUSSIAN, samples.ALIASES, 1)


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
        patch.setattr(stream, "VERSION", stream.VERSION + 1)
        newer = pickle.dumps(Pm(1.0))
    with pytest.raises(pickle.UnpicklingError, match="Upgrade"):
        pickle.loads(newer)
