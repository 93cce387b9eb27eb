"""Data flows one way: front end, compiler, backend."""

import ast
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
    assert "portalazy._compiler.graph" in imported
    outside = {name for name in imported if name.split(".")[0] not in sys.stdlib_module_names}
    assert not {name for name in outside if not name.startswith(allowed)}


def test_numpy_use_is_silent_and_imports_neither_torch_nor_a_driver(tmp_path, monkeypatch):
    script = """
import sys, numpy as np
from portalazy.numpy import Vi
assert Vi(np.ones((3, 1))).sum(dim=0) == 3
assert not {"torch", "pyopencl", "cuda.bindings"} & set(sys.modules)
"""
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
