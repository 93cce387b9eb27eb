"""Forward-mode differentiation of the graph, which is derived from the reverse rules."""

import torch
from torch.nn import functional as F
from torch.testing import assert_close

from portalazy._compiler.autodiff.forward import tangents
from portalazy._compiler.ir import graph
from portalazy.torch import Vi, Vj


def test_structural_and_elementwise_rules():
    x, y, weight = (torch.randn(*shape, dtype=torch.float64) for shape in ((4, 3), (5, 3), (2, 3)))

    def formula(x, y, weight):
        hidden = F.linear(x - y, weight).tanh()
        extreme = torch.amax(hidden * x[..., :2], -1, keepdim=True)
        ratio = hidden[..., 1:] / torch.sum(x * y, -1, keepdim=True)
        return torch.cat([ratio, extreme, (x + y).floor(), torch.where(x < y, x.float(), y).sin()], -1)

    lazy = formula(Vi(x), Vj(y), weight)
    leaves = graph.inputs([lazy._formula.node])
    seeds = {leaf: leaf for leaf in leaves if leaf.attr.storage == "float64"}  # Each input moves along itself.
    (tangent,) = tangents([lazy._formula.node], seeds)
    found = lazy._of(lazy._formula._replace(handle=tangent.handle)).dense()
    primals = (x[:, None], y[None], weight)
    assert_close(found, torch.func.jvp(formula, primals, primals)[1], rtol=1e-6, atol=1e-6)


def test_zero_is_none():
    x = graph.array_input(0, "float32", 3, graph.ROW)
    flat = Vi(torch.ones(2, 3)).sign()._formula.node
    assert tangents([flat, x], {x: x}) == [None, x]
