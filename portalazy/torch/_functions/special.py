"""Implements the functions of torch.special that are not elementary, on lazy tensors."""

from collections.abc import Callable
from typing import Any

import torch

from portalazy._compiler.functions import special
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._functions.registry import HANDLERS, METHODS, Handler, combine, implements

# Each key lists the names in torch.special of one function, separated by spaces.
_UNARY: dict[str, str | Callable[..., Node]] = {
    **{name: name for name in ("erfc", "erfcx", "ndtr", "log_ndtr")},
    **{name: name for name in ("bessel_j0", "bessel_j1", "bessel_y0", "bessel_y1")},
    "gammaln": "lgamma",
    "digamma psi": "digamma",
    "i0 modified_bessel_i0": "bessel_i0",
    "i1 modified_bessel_i1": "bessel_i1",
    "i0e": "bessel_i0e",
    "i1e": "bessel_i1e",
    "modified_bessel_k0": "bessel_k0",
    "modified_bessel_k1": "bessel_k1",
    "scaled_modified_bessel_k0": "bessel_k0e",
    "scaled_modified_bessel_k1": "bessel_k1e",
    "spherical_bessel_j0": special.spherical_bessel_j0,
    "entr": special.entr,
}


def _unary(operation: str | Callable[..., Node]) -> Handler:
    return lambda input: combine(operation, input)


for _names, _operation in _UNARY.items():
    implements(*(getattr(torch.special, name) for name in _names.split()))(_unary(_operation))
for _name in ("erfc", "lgamma", "digamma"):
    implements(_name)(_unary(_name))
implements("i0")(_unary("bessel_i0"))


@implements(torch.special.xlog1py)
def xlog1py(input: Any, other: Any) -> Lazy:
    return combine(special.xlog1py, input, other)


@implements(torch.polygamma, torch.special.polygamma)
def polygamma(n: int, input: Lazy) -> Lazy:
    return input._map(special.polygamma, whole_number(n, "The order of polygamma"))


@implements("mvlgamma", torch.special.multigammaln)
def multigammaln(input: Lazy, p: int) -> Lazy:
    return input._map(special.multigammaln, whole_number(p, "p"))


METHODS["polygamma"] = HANDLERS[torch.Tensor.polygamma] = lambda input, n: polygamma(n, input)
