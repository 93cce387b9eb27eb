"""Data flows one way: front end, compiler, backend."""

import ast
import graphlib
import os
import subprocess
import sys
from pathlib import Path

import portalazy._compiler


def test_the_compiler_imports_no_array_library_driver_or_backend():
    allowed = ("portalazy._compiler", "portalazy.templates", "numpy")
    imported = set()
    for path in Path(portalazy._compiler.__file__).parent.rglob("*.py"):
        for statement in ast.walk(ast.parse(path.read_text())):
            if isinstance(statement, ast.Import | ast.ImportFrom):
                imported |= {getattr(statement, "module", alias.name) for alias in statement.names}
    assert "portalazy._compiler.ir.graph" in imported
    outside = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert not {name for name in outside if not name.startswith(allowed)}


def imports_when_run(tree):
    """Those inside functions too, and not those for the type checker."""
    if isinstance(tree, ast.If) and ast.unparse(tree.test) == "TYPE_CHECKING":
        return
    if isinstance(tree, ast.ImportFrom):
        yield from ((f"{tree.module}.{alias.name}", tree.module) for alias in tree.names)
    elif isinstance(tree, ast.Import):
        yield from ((alias.name,) for alias in tree.names)
    for child in ast.iter_child_nodes(tree):
        if not isinstance(child, ast.expr):
            yield from imports_when_run(child)


def test_imports_make_no_cycle():
    package = Path(portalazy.__file__).parent
    paths = [Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names]
    modules = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): path
        for path in paths
        if path.suffix == ".py"
    }
    needs = {
        module: {next(filter(modules.get, names), None) for names in imports_when_run(ast.parse(path.read_text()))}
        for module, path in modules.items()
    }
    # A pattern's operators take a sparse matrix, which is a pattern. Pickles name both modules, so they stay two.
    needs["portalazy._frontend.inputs.patterns"].remove("portalazy._frontend.inputs.sparse_matrix")
    graphlib.TopologicalSorter(needs).prepare()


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
