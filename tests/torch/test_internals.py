"""Only portalazy/torch/_internals uses torch's private names, and it copes with a release that lacks them."""

import ast
import os
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch

import portalazy
from portalazy.torch import _internals

pytestmark = pytest.mark.torch_release


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


TENSOR_ATTRIBUTES = set(filter(is_private, dir(torch.Tensor) + dir(torch.UntypedStorage)))


def private_names(source):
    """Those that are imported from torch, reached from one of its imports, or are private attributes of tensors."""
    nodes, from_torch = list(ast.walk(ast.parse(source))), set()
    for node in nodes:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = ".".join(filter(None, (getattr(node, "module", None), alias.name))).split(".")
            if path[0] in ("torch", "functorch"):
                from_torch.add(alias.asname or alias.name.partition(".")[0])
                yield from filter(is_private, path)
    for node in nodes:
        match node:
            case ast.Attribute(owner, name):
                pass
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [owner, ast.Constant(str(name)), *_]):
                pass
            case _:
                continue
        root = ast.unparse(owner).partition(".")[0]
        is_of_a_tensor = name in TENSOR_ATTRIBUTES and ast.unparse(owner) not in ("self", "cls")
        if is_private(name) and (root in from_torch or is_of_a_tensor or "dynamo" in name):
            yield name


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._subclasses import FakeTensor",
        "from torch.autograd.forward_ad import _set_fwd_grad_enabled",
        "import torch\ntorch._C.DispatchKey",
        "import torch.distributed as dist\ndist.distributed_c10d._world",
        "from torch.autograd import forward_ad\nforward_ad._current_level",
        "self.table._version",
        "getattr(view, '_base', None)",
        "x.untyped_storage()._cdata",
        "function._dynamo_marked_constant = True",
    ],
)
def test_the_search_finds_each_kind_of_use(source):
    assert list(private_names(source))


def test_no_other_module_uses_a_private_name():
    package = Path(portalazy.__file__).parent
    paths = [Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names]
    uses = {str(path): set(private_names(path.read_text())) for path in paths if path.suffix == ".py"}
    inside = str(Path(_internals.__file__).parent)
    assert any(names for path, names in uses.items() if path.startswith(inside))
    assert not {path: names for path, names in uses.items() if names and not path.startswith(inside)}


def test_this_release_has_every_name():
    stand_ins = [value for value in vars(_internals).values() if isinstance(value, partial)]
    assert not [value.args for value in stand_ins if value.func is _internals._raise_missing]


def test_a_missing_name_has_a_fallback_or_raises_when_it_is_used(monkeypatch):
    monkeypatch.delattr(torch, "_assert_async")
    monkeypatch.delattr(torch._C._functorch, "is_legacy_batchedtensor")
    monkeypatch.delattr(torch.autograd.forward_ad, "_current_level")
    loaded = runpy.run_path(_internals.__file__)
    assert loaded["is_legacy_batched"](torch.ones(1)) is False
    for use, name in [
        (lambda: loaded["assert_on_device"](torch.tensor(True), ""), "torch._assert_async"),
        (loaded["dual_level"], "torch.autograd.forward_ad._current_level"),
        (lambda: loaded["_getter"]("Tensor._gone")(torch.ones(1)), "torch.Tensor._gone"),
        (lambda: loaded["required"]("_gone.module:name"), "torch._gone.module.name"),
    ]:
        with pytest.raises(RuntimeError) as raised:
            use()
        assert f"{name} for this, and torch {torch.__version__} does not" in str(raised.value)
