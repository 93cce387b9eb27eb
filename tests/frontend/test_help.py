"""`help` shows real parameters, and an unsupported call names the lazy spelling. tests/typecheck has the types."""

import ast
import inspect
import math
import pickle
import pydoc
from typing import get_type_hints

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy.numpy
import portalazy.torch
from portalazy._frontend.advice import advice_for
from portalazy._frontend.inputs.options import Options, ReductionOptions, SolveOptions
from portalazy._frontend.linalg.systems import DEFAULTS
from portalazy.torch._functions import tensor_methods

X = torch.linspace(0, 1, 4)[:, None]
K = portalazy.torch.Vi(X) - 2 * portalazy.torch.Vj(X)
L = portalazy.numpy.Vi(X.numpy()) - 2 * portalazy.numpy.Vj(X.numpy())
OPTIONS = "out=None, group=None, call=True, ranges=None, backend='auto', device_id=-1, dtype_acc='auto'"


@pytest.mark.parametrize(
    ("method", "text"),
    [
        (L.sum, f"sum(axis=-1, dim=None, *, {OPTIONS}, **options)"),
        (K.sum, f"sum(axis=-1, dim=None, *, {OPTIONS}, keepdim=False, **options)"),
        (K.Kmin_reduction, f"Kmin_reduction(K, axis=None, dim=None, *, {OPTIONS}, **options)"),
        (K.solve, "solve(other, var=None, call=True, *, alpha=1e-10, eps=1e-06, max_iter=None, x0=None, precond"),
        ((K @ K).solve, "solve(other, *, alpha=1e-10, "),
        (K.clamp, "clamp(other1=None, other2=None, *, min=None, max=None)"),
        (K.add_, "add_(other, *, alpha=1)"),
        (L.exp, "exp()"),
    ],
)
def test_help_shows_the_name_and_the_parameters(method, text):
    assert f"\n{text}" in pydoc.plain(pydoc.render_doc(method))


@pytest.mark.parametrize("lazy", [K, L], ids=["torch", "numpy"])
def test_every_method_has_a_name_a_docstring_and_named_parameters(lazy):
    methods = {name: each for name, each in inspect.getmembers(lazy, inspect.ismethod) if not name.startswith("_")}
    assert len(methods) > 90
    for name, method in methods.items():
        assert getattr(lazy, method.__name__) == method and method.__doc__, name
        assert "arguments" not in inspect.signature(method).parameters, name
    assert pickle.loads(pickle.dumps(lazy.exp))().shape == lazy.shape


def test_type_checkers_know_every_option():
    assert set(get_type_hints(ReductionOptions)) == {*Options._fields, "other", "opt_arg"}
    assert set(get_type_hints(SolveOptions)) == {*Options._fields, *DEFAULTS} - {"group", "call", "is_complex"}


def test_type_checkers_know_every_method_of_tensor_and_its_parameters():
    kind = next(node for node in ast.parse(inspect.getsource(tensor_methods)).body if isinstance(node, ast.ClassDef))
    declared = {}
    for node in kind.body[0].body:
        if isinstance(node, ast.FunctionDef):
            declared[node.name] = [each.arg for each in (*node.args.args, *node.args.kwonlyargs)]
        else:
            declared |= {target.id: declared[node.value.id] for target in node.targets}
    made = {name: each for name, each in vars(tensor_methods.TensorMethods).items() if not name.startswith("_")}
    assert {name for name in declared if not name.startswith("_")} == made.keys()
    for name, method in made.items():
        parameters = inspect.signature(method).parameters.values()
        named = [each.name for each in parameters if each.kind != each.VAR_POSITIONAL]
        assert declared[name] == named or name == "type_as", name


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ("torch.tril(K)", TypeError, "masks.causal()"),
        ("K.triu_(1)", AttributeError, "~causal(k - 1)"),
        ("np.tril(L)", TypeError, "masks.causal()"),
        ("np.fill_diagonal(L, 0)", TypeError, "masks.band(0)"),
        ("torch.as_tensor(K)", TypeError, ".dense()"),
        ("torch.tensor(K @ K)", TypeError, ".dense()"),
        ("np.asarray(L)", TypeError, ".dense()"),
        ("K.numpy()", AttributeError, ".dense()"),
        ("K.toarray()", AttributeError, ".dense()"),
        ("(L @ L).todense()", AttributeError, "K.dense()"),
        ("torch.tril(K @ K)", TypeError, "or call .dense()"),
        ("K.sum().backward()", AttributeError, "K.sum(dim=(0, 1))"),
        ("math.exp(L)", TypeError, "K.exp()"),
        ("len(L)", TypeError, ".shape"),
        ("K[0, 1] = 0", TypeError, "ifelse"),
        ("np.linalg.solve(L, X)", TypeError, "K.solve(b"),
        ("np.linalg.eigh(L)", TypeError, "eigsh"),
        ("K[K > 0]", TypeError, "K.masked(condition)"),
        ("np.dot(L, X)", TypeError, "K @ b"),
        ("L.cosh()", AttributeError, "function np.cosh"),
        ("L.transpose()", AttributeError, "K.t()"),
        ("L.nothing", AttributeError, "has no attribute 'nothing'"),
        ("L.sum(axis=1, keepdims=True)", TypeError, "Vi or Vj"),
        ("K.sum(dim=1, bakend='CPU')", TypeError, "Did you mean backend?"),
        ("L.sum(dims=1)", TypeError, "Did you mean dim?"),
    ],
)
def test_an_unsupported_call_names_the_lazy_spelling(call, error, words):
    with pytest.raises(error) as raised:
        exec(call, {"K": K, "L": L, "X": X, "math": math, "np": np, "torch": torch})
    assert words in str(raised.value)


@pytest.mark.parametrize(
    ("name", "spelling", "expected"),
    [
        ("tril", "K.masked(portalazy.masks.causal())", torch.tril),
        ("triu", "K.masked(~portalazy.masks.causal(-1))", torch.triu),
        ("fill_diagonal_", "K.masked(~portalazy.masks.band(0))", lambda dense: dense.fill_diagonal_(0)),
        ("trace", "K.diagonal().sum()", torch.trace),
    ],
)
def test_the_advice_gives_what_was_asked_for(name, spelling, expected):
    assert spelling in advice_for("torch", name)
    result = eval(spelling, {"K": K, "portalazy": portalazy})
    assert_close(result if torch.is_tensor(result) else result.dense(), expected(X - 2 * X.T))


def test_having_no_length_leaves_unpacking_and_truth_alone():
    assert [part.ndim for part in list(K.concat(K))] == [1, 1]
    assert K @ K
