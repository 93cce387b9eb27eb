"""`install_as_pykeops`, `portalazy run`, and the settings and helpers that scripts use."""

import importlib
import importlib.util
import os
import subprocess
import sys
import types

import numpy as np
import pytest
import torch

import portalazy
import portalazy.torch
from portalazy._keops import installation
from portalazy.numpy import utils


@pytest.fixture
def pykeops():
    portalazy.install_as_pykeops()
    return importlib.import_module("pykeops")


@pytest.fixture
def not_yet_installed(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [finder for finder in sys.meta_path if finder is not installation._IMPORTER])
    for name in ("pykeops", "keopscore", *installation._CLIENTS):
        monkeypatch.delitem(sys.modules, name, raising=False)


def test_every_module_imports_and_has_its_names(pykeops):
    for name in installation.MODULES:
        module = importlib.import_module(name)
        assert all(hasattr(module, public) for public in module.__all__), name
    assert pykeops.torch.operations.KernelSolve is portalazy.torch.KernelSolve
    assert isinstance(pykeops.torch.Pm(1.0), pykeops.common.lazy_tensor.GenericLazyTensor)
    assert callable(pykeops.torch.cluster.grid_cluster)
    assert importlib.util.find_spec("pykeops.common.keops_io") is None
    assert pykeops.config.gpu_available == ("cuda:0" in portalazy.devices())


def test_it_is_too_late_after_the_real_one(not_yet_installed, monkeypatch):
    monkeypatch.setitem(sys.modules, "pykeops", types.ModuleType("pykeops"))
    with pytest.raises(RuntimeError, match="real pykeops has been imported"):
        portalazy.install_as_pykeops()


def test_a_client_that_came_first_is_named(not_yet_installed, monkeypatch):
    monkeypatch.setitem(sys.modules, "geomloss", types.ModuleType("geomloss"))
    with pytest.warns(RuntimeWarning, match="geomloss has already found no PyKeOps"):
        portalazy.install_as_pykeops()


def test_housekeeping(pykeops, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", first := pykeops.get_build_folder())
    monkeypatch.setattr(pykeops, "verbose", True)
    pykeops.test_torch_bindings()
    pykeops.set_verbose(False)
    pykeops.test_numpy_bindings()
    assert capsys.readouterr().out == "portalazy, in the place of PyKeOps, works with torch.\n"

    pykeops.set_build_folder(tmp_path)
    (tmp_path / "notes.txt").touch()
    pykeops.numpy.Genred("Asin(x) * 417", ["x = Vi(1)"])(np.zeros((1, 1)))
    assert list(tmp_path.glob("*.kernel"))
    pykeops.clean_pykeops()
    assert os.listdir(tmp_path) == ["notes.txt"]
    pykeops.set_build_folder()
    assert pykeops.get_build_folder() == first


def test_conjugate_gradients_on_a_function(pykeops):
    matrix, b = np.diag([1.0, 2, 3]) + 0.5, np.arange(3.0)
    found = pykeops.common.operations.ConjugateGradientSolver("numpy", lambda v: matrix @ v, b, eps=1e-12)
    np.testing.assert_allclose(found, np.linalg.solve(matrix, b))


@pytest.mark.parametrize(
    ("kernel", "profile"),
    [
        ("gaussian", lambda r: (-r * r).exp()),
        ("laplacian", lambda r: (-r).exp()),
        ("cauchy", lambda r: 1 / (1 + r * r)),
        ("inverse_multiquadric", lambda r: (1 + r * r).rsqrt()),
    ],
)
def test_dense_helpers(pykeops, kernel, profile):
    x, y, q, p = (torch.randn(count, 2, dtype=torch.float64) for count in (4, 5, 4, 5))
    tracked, arguments = x.clone().requires_grad_(), (x.numpy(), y.numpy(), 0.7, kernel)
    matrix = profile(torch.cdist(tracked, y) / 0.7)
    torch.testing.assert_close(pykeops.torch.utils.torch_kernel(x, y, 0.7, kernel), matrix)
    np.testing.assert_allclose(utils.np_kernel(*arguments), matrix.detach())
    np.testing.assert_allclose(utils.log_sum_exp(utils.log_np_kernel(*arguments), 1), matrix.detach().sum(1).log())
    gradient = utils.chain_rules(q.numpy(), x.numpy(), y.numpy(), utils.grad_np_kernel(*arguments), p.numpy())
    np.testing.assert_allclose(gradient, torch.autograd.grad(matrix @ p, tracked, q)[0], rtol=1e-6)


def test_kernels_on_the_sphere():
    a, b = np.array([[1.0, 0]]), np.array([[-0.6, 0.8]])
    expected = {"linear": -0.6, "binet": 0.36, "gaussian_oriented": np.exp(-0.8), "gaussian_unoriented": np.exp(-0.32)}
    assert {name: utils.np_kernel_sphere(a, b, 2, name).item() for name in expected} == pytest.approx(expected)


SCRIPT = """
import multiprocessing, sys
import numpy as np
import keopscore, neighbour
from pykeops.numpy import Vi

def total():
    print(Vi(np.ones((3, 1))).sum(dim=0).item(), Vi.__module__, "torch" in sys.modules, flush=True)

if __name__ == "__main__":
    keopscore.auto_factorize = keopscore.config.use_cuda = False
    worker = multiprocessing.get_context("spawn").Process(target=total)
    worker.start()
    worker.join()
    print(sys.argv[1:])
    raise KeyError("the script's own")
"""


def portalazy_run(*arguments, folder=None):
    command = [sys.executable, "-m", "portalazy", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, cwd=folder, check=False)


def test_run_gives_a_script_its_arguments_its_workers_and_its_traceback(tmp_path):
    (tmp_path / "neighbour.py").touch()
    (tmp_path / "script.py").write_text(SCRIPT)
    done = portalazy_run(tmp_path / "script.py", "--help", "-m", "--", "x")
    assert (done.returncode, done.stdout) == (1, "3.0 portalazy.numpy False\n['--help', '-m', '--', 'x']\n")
    assert done.stderr.splitlines()[1].startswith(f'  File "{tmp_path / "script.py"}"')
    assert done.stderr.endswith("""KeyError: "the script's own"\n""")


def test_run_takes_a_module_and_passes_on_its_status(tmp_path):
    (tmp_path / "job.py").write_text("import pykeops, sys; sys.exit(7 * (pykeops.__spec__.origin == 'portalazy'))")
    assert portalazy_run("-m", "job", folder=tmp_path).returncode == 7
    assert portalazy_run("absent.py").stderr == "portalazy run: there is no file 'absent.py'.\n"
