"""docs/reference.md has every public name, argument, variable and command, and none that is not there."""

import argparse
import ast
import inspect
import os
import re
from importlib import import_module
from pathlib import Path

import portalazy.torch
from portalazy._cli.main import _COMMANDS
from portalazy._frontend.inputs.options import Options
from portalazy._frontend.linalg.lazy_operators import LazyProduct
from portalazy._frontend.linalg.systems import DEFAULTS
from portalazy._keops.reduction_names import REDUCTION_NAMES
from portalazy._keops.vocabulary import OPERATIONS
from portalazy.torch._functions.registry import METHODS

PAGE = (Path(__file__).parents[2] / "docs/reference.md").read_text()
STRINGS = PAGE.partition("### Operations in strings")[2].partition("\n## ")[0]
MODULES = ["", ".masks", *(f".{lib}{part}" for lib in ("numpy", "torch") for part in ("", ".cluster", ".utils"))]


def spans(text):
    return set(re.findall(r"`([^`]+)`", text))


def calls(text):
    """Each `name(arguments)`, with its literals as Python prints them."""
    found = [span for span in spans(text) if re.fullmatch(r"\w+\(.*\)", span)]
    return [ast.parse(f"def {span}: pass").body[0] for span in found]


def spelled(name, function):
    signature = inspect.signature(function)
    bare = [each.replace(annotation=each.empty) for each in signature.parameters.values() if each.name != "self"]
    if "options" in signature.parameters:  # `help` lists them one by one, and the page has a table of them.
        bare = [
            each for each in bare if each.kind != each.KEYWORD_ONLY or each.name not in (*Options._fields, *DEFAULTS)
        ]
    return f"{name}{inspect.Signature(bare)}"


def public():
    for module in (import_module(f"portalazy{suffix}") for suffix in MODULES):
        yield from ((name, getattr(module, name)) for name in module.__all__)
        yield from (("__call__", vars(module)[name].__call__) for name in {"Genred", "KernelSolve"} & set(vars(module)))
    for kind in (portalazy.numpy.LazyTensor, LazyProduct):
        yield from ((name, getattr(kind, name)) for name in dir(kind) if not name.startswith("_"))
    # The page on networks covers Tensor's methods, and the arguments that Tensor adds to PyKeOps's.
    own = set(dir(portalazy.torch.LazyTensor)) - set(dir(portalazy.numpy.LazyTensor)) - set(METHODS)
    yield from ((name, getattr(portalazy.torch.LazyTensor, name)) for name in own if not name.startswith("_"))


def test_names_and_arguments():
    names, signatures = set(), set()
    for name, thing in public():
        if callable(thing) and name not in ("Pattern", "torchsolve") and not name.endswith("_reduction"):
            signatures.add(spelled(name, thing))
        else:
            names.add(name)
    explanation = portalazy.torch.Pm(1.0).explain()
    names |= {*Options._fields, *(name for name in vars(explanation) if not name.startswith("_"))}
    assert names | set(REDUCTION_NAMES) <= spans(PAGE)
    assert {f"{call.name}({ast.unparse(call.args)})" for call in calls(PAGE.replace(STRINGS, ""))} == signatures


def test_operations_in_strings():
    listed = {call.name: (len(call.args.args), len(call.args.defaults)) for call in calls(STRINGS)}
    known = {name: (len(kinds), sum(map(str.isupper, kinds))) for name, (kinds, _) in OPERATIONS.items()}
    assert listed == {"Var": (3, 0)} | {name: counts for name, counts in known.items() if name.isidentifier()}


def test_environment_variables():
    folders = os.walk(Path(portalazy.__file__).parent, followlinks=True)
    sources = [Path(folder, name).read_text() for folder, _, names in folders for name in names if name.endswith(".py")]
    read = {name for text in sources for name in re.findall(r'"((?:PORTALAZY|PYKEOPS)_[A-Z_]+)"', text)}
    assert set(re.findall(r"^\| `((?:PORTALAZY|PYKEOPS)_\w+)`", PAGE, re.MULTILINE)) == read


def test_commands():
    usages = set()
    for name, (module, _) in _COMMANDS.items():
        parser = argparse.ArgumentParser(prog=f"portalazy {name}", add_help=False)
        module.add_arguments(parser)
        usages.add(" ".join(re.sub(r"\x1b\[[\d;]*m", "", parser.format_usage()).split()[1:]))
    assert set(re.findall(r"^\| `(portalazy \w.*?)`", PAGE, re.MULTILINE)) == usages
