"""Every public name of PyKeOps is here, or in the table of absent names in docs/pykeops.md.

The names come from the installed PyKeOps's source, which is read and never imported.
"""

import ast
import importlib
import importlib.metadata
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import portalazy
from portalazy._keops.installation import MODULES
from portalazy._keops.vocabulary import OPERATIONS

PAGE = (Path(__file__).parents[2] / "docs/pykeops.md").read_text()
FIRST_CELLS = re.findall(r"^\| (.*?) \|", PAGE.partition("## Absent names")[2], re.MULTILINE)
ABSENT = set(re.findall(r"`([^`]+)`", " ".join(FIRST_CELLS)))
NOT_THE_LIBRARY = {"test", "benchmarks", "examples", "tutorials", "sandbox"}


@pytest.fixture(scope="module")
def root(missing):
    portalazy.install_as_pykeops()
    try:
        return Path(importlib.metadata.distribution("pykeops").locate_file(""))
    except importlib.metadata.PackageNotFoundError:
        missing("PyKeOps is not installed")


def statements(path):
    return ast.parse(path.read_text(encoding="utf-8")).body


def is_public(name):
    return not name.startswith("_") or name.endswith("__")


def defined(body, with_variables=False):
    found = {node.name: node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in body if with_variables else ():
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            found[node.targets[0].id] = node
    return {name: node for name, node in found.items() if is_public(name)}


def exported(path):
    """What a package's `__init__.py` takes from its own modules."""
    imports = [node for node in ast.walk(ast.Module(statements(path), [])) if isinstance(node, ast.ImportFrom)]
    return {alias.name for node in imports if node.level and node.module for alias in node.names} - {"*"}


def modules(root):
    for path in sorted((root / "pykeops").rglob("*.py")):
        parts = path.relative_to(root).with_suffix("").parts
        if NOT_THE_LIBRARY.isdisjoint(parts):
            yield ".".join(parts).removesuffix(".__init__"), path


def unaccounted(names, is_here):
    """Those that are neither here nor documented, and those that are both."""
    return sorted(name for name in names if is_here(name) == (name in ABSENT))


def test_modules_functions_and_classes(root):
    wrong, count = [], 0
    for name, path in [*modules(root), ("keopscore", root / "keopscore/__init__.py")]:
        if name not in MODULES:
            wrong += [] if any(f"{name}.".startswith(f"{absent}.") for absent in ABSENT) else [name]
            continue
        holds_settings = name in ("pykeops", "pykeops.config", "keopscore")
        names = set(defined(statements(path), holds_settings)) | (exported(path) if path.stem == "__init__" else set())
        module, count = importlib.import_module(name), count + len(names)
        wrong += [f"{name}.{lost}" for lost in unaccounted(names, lambda public, m=module: hasattr(m, public))]
    assert not wrong, " ".join(wrong)
    assert count > 100


@pytest.mark.parametrize("library", [np, torch], ids=["numpy", "torch"])
def test_what_a_lazy_tensor_has(root, library):
    ours = importlib.import_module(f"pykeops.{library.__name__}")
    classes = defined(statements(root / "pykeops/common/lazy_tensor.py"))
    for name, dtype in ("GenericLazyTensor", library.float32), ("ComplexGenericLazyTensor", library.complex64):
        lazy, names = ours.Vi(library.ones((2, 1), dtype=dtype)), defined(classes[name].body, with_variables=True)
        assert len(names) > 15
        names = {f"LazyTensor.{public}" if public in ours.__all__ else public for public in names}
        assert not (wrong := unaccounted(names, lambda public, lazy=lazy: public in dir(lazy))), " ".join(wrong)


def test_argument_names_and_their_order(root):
    def pairs(body, holder):
        for name, node in defined(body).items():
            ours = getattr(holder, name, None)
            if isinstance(node, ast.ClassDef) and ours is not None:
                yield from pairs(node.body, ours)
            elif inspect.isfunction(ours) and (not name.endswith("__") or name in ("__init__", "__call__")):
                yield node, ours

    wrong, count = [], 0
    for name, path in modules(root):
        for node, ours in pairs(statements(path), importlib.import_module(name)) if name in MODULES else ():
            parameters, count = inspect.signature(ours).parameters, count + 1
            theirs = [argument.arg for argument in node.args.args]
            passes_on = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters.values())
            keywords = {argument.arg for argument in node.args.kwonlyargs}
            if not keywords <= set(parameters) or (not passes_on and list(parameters)[: len(theirs)] != theirs):
                wrong.append(f"{name}.{node.name}({', '.join(theirs)})")
    assert not wrong
    assert count > 150


def test_the_operations_of_formula_strings(root):
    names = set().union(*map(exported, (root / "keopscore/formulas").glob("*/__init__.py")))
    reductions = {name for name in names if name.endswith("Reduction")}
    assert len(names - reductions) > 90
    assert not unaccounted(names - reductions, lambda name: name in OPERATIONS or name == "Var")

    def is_a_reduction(name):
        try:
            portalazy.torch.Genred("x", ["x = Vi(1)"], name.removesuffix("_Reduction"))
        except ValueError as error:
            return "Unknown" not in str(error)
        return True

    assert len(reductions) > 10
    assert not unaccounted(reductions, is_a_reduction)
