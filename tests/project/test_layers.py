"""Imports point one way: the front end needs the runtime, which needs the backends, which need the compiler."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

import portalazy

# A module may import from its own layer, and from those before it. It belongs to the longest name that it starts with.
LAYERS = """
    _version _memo _scoped _cache _progress templates
    _compiler.ir _compiler.analysis _compiler.autodiff _compiler.functions _compiler.transforms _compiler.planning
    _compiler.signature _compiler.codegen _compiler
    backends _sparsity
    _runtime.devices _runtime _runtime.launch _runtime.skipping _runtime.far_field _runtime.partition
    _runtime.strategies
    _frontend.inputs _frontend _frontend.evaluation _frontend.linalg _frontend.tensor
    masks _keops _serialization numpy torch conformance _cli __main__
""".split()  # noqa: SIM905 - each line is one part of the library


def imported_names(tree):
    """Those inside functions and for the type checker too. `from a import b` gives `a.b`, and then `a`."""
    for statement in ast.walk(tree):
        if isinstance(statement, ast.ImportFrom):
            assert not statement.level, "imports are absolute"
            yield from ((f"{statement.module}.{alias.name}", statement.module) for alias in statement.names)
        elif isinstance(statement, ast.Import):
            yield from ((alias.name,) for alias in statement.names)


@pytest.fixture(scope="module")
def imports():
    """For each of our modules, the modules that it imports: ours, and the top names of the others."""
    package = Path(portalazy.__file__).parent
    paths = [Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names]
    modules = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
        if path.suffix == ".py"
    }
    return {
        module: {
            next(filter(modules.get, names), names[0].partition(".")[0])
            for names in imported_names(ast.parse(path.read_text()))
        }
        for module, path in modules.items()
    }


def layer_of(module):
    """The package itself connects the core with both array libraries."""
    if module == "portalazy":
        return LAYERS.index("torch")
    return LAYERS.index(max((name for name in LAYERS if f"{module}.".startswith(f"portalazy.{name}.")), key=len))


def test_each_layer_imports_only_those_before_it(imports):
    assert "portalazy._compiler.ir.graph" in imports["portalazy._compiler.ir.program"]
    upwards = [
        f"{module} -> {other}"
        for module, others in imports.items()
        for other in sorted(others & imports.keys())
        if layer_of(other) > layer_of(module)
    ]
    assert not upwards, "\n".join(upwards)


def test_imports_make_no_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()


def test_only_torchs_side_imports_torch(imports):
    importers = {module.split(".")[1] for module, others in imports.items() if "torch" in others}
    assert importers == {"torch", "conformance"}


def test_the_compiler_needs_only_numpy(imports):
    needed = {other for module, others in imports.items() if "._compiler" in module for other in others}
    assert needed - imports.keys() - sys.stdlib_module_names == {"numpy"}


def test_numpy_use_is_silent_and_imports_neither_torch_nor_a_driver(tmp_path, monkeypatch):
    script = """
import sys, numpy as np
from portalazy.numpy import Vi
assert Vi(np.ones((3, 1))).sum(dim=0) == 3
assert not {"torch", "pyopencl", "cuda.bindings"} & set(sys.modules)

sys.modules["torch"] = None  # As if it were not installed.
try:
    import portalazy.torch
except ModuleNotFoundError as error:
    sys.exit(0 if "pip install torch" in error.__notes__[0] else "no advice")
sys.exit("imported without torch")
"""
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_tensors_work_where_the_user_has_not_imported_torchs_side():
    script = """
import sys, numpy as np, portalazy, torch
from portalazy.numpy import Vi, Vj
ones = np.ones((3, 1))
labels = portalazy.masks.segments(torch.tensor([0, 0, 1]))
assert "portalazy.torch" not in sys.modules
assert (Vi(ones) * Vj(ones)).masked(labels).sum(dim=1).tolist() == [[2], [2], [1]]
assert portalazy.resident(torch.ones(2)).tolist() == [1, 1]
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
