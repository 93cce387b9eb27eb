"""Records for torch's functions and layers. The same call serves the lazy and the dense side."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributions import Cauchy

from portalazy.conformance.operations import XY3, column, parameter, row, unary
from portalazy.conformance.records import Formula

record = partial(Formula, torch_only=True)


def function(name: str, apply: Callable[[Any], Any], dense: Any = None, low: float = -4, high: float = 4) -> Formula:
    return replace(unary(name, apply, dense, low, high), torch_only=True)


# A layer's weights must be plain tensors, so they cannot be inputs of a record, which are lazy. These values are exact
# in float32.
def _weights(like: Any, *shape: int) -> Tensor:
    steps = torch.arange(int(np.prod(shape)), device=like.device) * 7 % 11 - 4
    return (steps / 8).view(shape).to(getattr(torch, str(like.dtype).removeprefix("torch.")))


def _perceptron(x: Any, y: Any) -> Any:
    hidden = F.linear(x - y, _weights(x, 4, 3), _weights(x, 4)).tanh()
    return hidden @ _weights(x, 2, 4).T


def _bilinear(x: Any, y: Any) -> Any:
    return F.bilinear(x + y, x - y, _weights(x, 2, 3, 3))


def _offset(x: Any, y: Any) -> Any:
    """A vector whose entries are far apart, since a normalisation magnifies the rounding of a small spread."""
    return x + y + 16 * _weights(x, 3)


def _variance(x: Tensor, y: Tensor) -> Tensor:
    """The variance, written out because `var` warns about an empty tensor."""
    return (x + y - (x + y).mean(-1, keepdim=True)).square().sum(-1, keepdim=True) / 2


def hardswish(x: Tensor) -> Tensor:
    """At -3 and 3 the slope is that of the straight side. Older releases of torch take the curved side's."""
    return torch.where(x >= 3, x, x * torch.where(x <= -3, 0, (x + 3) / 6))


def softshrink(x: Tensor) -> Tensor:
    """NaN stays NaN. Older releases of torch give 0."""
    return torch.where(x.abs() <= 0.5, 0, x - x.sign() / 2)


def _bessel_series(x: Tensor, sign: int, has_logarithm: bool = False) -> Tensor:
    """J0 or I0 for the sign -1 or 1, and with the logarithm pi Y0 / 2 or -K0. Most of torch's have no derivatives."""
    term, total, harmonic = torch.ones_like(x), torch.zeros_like(x), 0.0
    z, logarithm = sign * x * x / 4, (x / 2).log() + np.euler_gamma
    for k in range(1, 17):
        total = total + (term * (logarithm - harmonic) if has_logarithm else term)
        term, harmonic = term * z / k**2, harmonic + 1 / k
    return total


def _bessel(name: str, dense: Callable[[Tensor], Tensor]) -> Formula:
    inputs = row(0.25, 1.5, special=False), column(0.25, 1.5, special=False)
    return record(name, inputs, lambda x, y: getattr(torch.special, name)(x + y), lambda x, y: dense(x + y))


def _log_prob(x: Any, y: Any) -> Any:
    return Cauchy(y, 1.5, validate_args=False).log_prob(x)  # type: ignore[no-untyped-call]


_FINITE = row(-1, 1, 3, special=False), column(-1, 1, 3, special=False)

# The records under each name share one kernel.
NETWORKS = {
    "activations": (
        function("leaky_relu", partial(F.leaky_relu, negative_slope=0.25)),
        function("elu", partial(F.elu, alpha=0.5)),
        function("celu", partial(F.celu, alpha=2.0)),
        # torch's float64 gelu of +inf is inf or NaN, by the instruction set.
        function("gelu", F.gelu, lambda x: x * (1 + torch.erf(x / 2**0.5)) / 2, -2, 2),
        function("gelu, tanh", partial(F.gelu, approximate="tanh"), low=-2, high=2),
        function("silu", F.silu),
        function("softplus", partial(F.softplus, beta=0.5, threshold=1.75)),
        function("logsigmoid", F.logsigmoid),
        function("hardswish", F.hardswish, hardswish),
        function("relu6", F.relu6, high=8),
        function("softshrink", F.softshrink, softshrink),
        function("log2", lambda x: x.log2(), low=2, high=16),
        function("NumPy's cosh", np.cosh, torch.cosh),
    ),
    # The derivatives of the Bessel functions of order 0 are those of the higher orders.
    "special functions": (
        function("ndtr", torch.special.ndtr, lambda x: torch.erfc(-x / 2**0.5) / 2, -2, 2),
        function("log_ndtr", torch.special.log_ndtr, low=-2, high=2),
        function("erfcx", torch.special.erfcx, low=-2, high=1),
        _bessel("i0", partial(_bessel_series, sign=1)),
        _bessel("bessel_j0", partial(_bessel_series, sign=-1)),
        _bessel("bessel_y0", lambda x: _bessel_series(x, -1, True) * 2 / np.pi),
        _bessel("modified_bessel_k0", lambda x: -_bessel_series(x, 1, True)),
        record("log_prob", (row(), column()), _log_prob),
        function("huber_loss", lambda x: F.huber_loss(x, x * 0.5, reduction="none")),
        function("NumPy's where", lambda x: np.where(x > 1, x * x, x), lambda x: torch.where(x > 1, x * x, x)),
    ),
    "layers": (
        record("linear", _FINITE, _perceptron),
        record("bilinear", _FINITE, _bilinear),
        # These outputs have a fixed sum, so without weights of both signs their gradients would cancel.
        record("softmax", XY3, lambda x, y: (x + y).softmax(-1) * _weights(x, 3)),
        record("layer_norm", _FINITE, lambda x, y: F.layer_norm(_offset(x, y), (3,), _weights(x, 3), eps=4.0)),
        record("rms_norm", _FINITE, lambda x, y: F.rms_norm(_offset(x, y), (3,), eps=4.0)),
        record("glu", (row(width=2), column(width=2)), lambda x, y: F.glu(x + y)),
        record("variance", XY3, lambda x, y: (x + y).var(-1, keepdim=True), _variance),
        record("where", (row(), column(), parameter()), lambda x, y, p: torch.where(x < y, x * y, p)),
    ),
}
