"""Probes: inputs on which a formula goes wrong if it is carelessly computed as a matrix product.

Random samples never hit these, so each probe makes its own.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from portalazy import masks
from portalazy._runtime.devices.explicit import use
from portalazy.backends.interface import Backend
from portalazy.conformance.checks import TOLERANCE, error
from portalazy.conformance.outcomes import Failure, Outcome
from portalazy.conformance.tiles import family
from portalazy.torch import Vi, Vj

_ROWS, _COLUMNS, _WIDTH = 45, 70, 24
_TF32_TOLERANCE = 2e-3  # Four times the rounding of a factor.


class Comparison(NamedTuple):
    """One of our results, its reference, and the relative error that is allowed."""

    check: str
    got: Tensor
    expected: Tensor
    tolerance: float = TOLERANCE["float32"]


Draw = Callable[..., Tensor]


def _wide(*arrays: Tensor) -> list[Tensor]:
    """Float64 copies on the host, for the reference."""
    return [array.detach().cpu().double().requires_grad_() for array in arrays]


def _distances(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None] - y).square().sum(-1)


def _with_gradients(
    check: str, lazy: Callable[..., Any], dense: Callable[..., Tensor], *arrays: Tensor
) -> Iterator[Comparison]:
    """Compare the results of `lazy` and `dense`, and their gradients for each array."""
    sides = []
    for function, inputs in ((lazy, [array.detach().requires_grad_() for array in arrays]), (dense, _wide(*arrays))):
        result = function(*inputs)
        seed = torch.arange(result.numel()).cos().reshape(result.shape).to(result)
        sides.append((result, *torch.autograd.grad(result, inputs, seed)))
    names = (check, *(f"{check}, gradient {number}" for number in range(len(arrays))))
    return (Comparison(*each) for each in zip(names, *sides, strict=True))


def _softmin(x: Tensor, y: Tensor) -> Any:
    return (-Vi(x).sqdist(Vj(y))).logsumexp(dim=1)


def near_duplicates(draw: Draw) -> Iterator[Comparison]:
    """Each row has one column very near it, at a distance that `|x|² - 2 x·y + |y|²` would lose to rounding."""
    for offset in (0, 1000):
        y = 3 * draw(_COLUMNS, _WIDTH) + offset
        x = y[:_ROWS] + 1e-3 * draw(_ROWS, _WIDTH)
        yield from _with_gradients(
            f"{offset} from the origin",
            lambda x, y: (-Vi(x).sqdist(Vj(y)) / 2e-5).exp().sum(dim=1),
            lambda x, y: (-_distances(x, y) / 2e-5).exp().sum(1, keepdim=True),
            x,
            y,
        )


def same_bits_backwards(draw: Draw) -> Iterator[Comparison]:
    """The gradient must recompute the values bit for bit. They are near 1e9, where the last bit is a factor of e^64.

    One column dominates each row.
    """
    x, y = 1e4 * draw(_ROWS, _WIDTH), 1e4 * draw(_COLUMNS, _WIDTH)
    yield from _with_gradients("distances", _softmin, lambda x, y: (-_distances(x, y)).logsumexp(1, True), x, y)
    yield from _with_gradients(
        "dot products", lambda x, y: (Vi(x) | Vj(y)).logsumexp(dim=1), lambda x, y: (x @ y.T).logsumexp(1, True), x, y
    )


def _attention(x: Tensor, y: Tensor, values: Tensor, is_causal: bool = False) -> Any:
    scores = (Vi(x) | Vj(y)) / 4
    return (scores.masked(masks.causal()) if is_causal else scores).sumsoftmaxweight(Vj(values), dim=1)


def _dense_attention(x: Tensor, y: Tensor, values: Tensor) -> Tensor:
    return (x @ y.T / 4).softmax(1) @ values


def not_finite(draw: Draw) -> Iterator[Comparison]:
    """A NaN or an infinity must reach only the rows whose mask keeps it, and no other row of the same tile."""
    x, y, values = draw(_ROWS, _WIDTH), draw(_COLUMNS, _WIDTH), draw(_COLUMNS, 70)
    x[:, 0], x[3, 1] = x[:, 0].abs(), math.nan
    y[5, 0], y[40, 2], values[20, 66], values[30, 1], values[9, 3] = -math.inf, math.nan, math.inf, math.nan, 1e37
    wide = _wide(x, y, values)
    rows = [_dense_attention(wide[0][i : i + 1], wide[1][: i + 1], wide[2][: i + 1]) for i in range(_ROWS)]
    got, expected = _attention(x, y, values, is_causal=True), torch.cat(rows)
    yield Comparison("under a mask", got[:, 4:], expected[:, 4:])
    yield Comparison("beside a huge value", got[:, :4], expected[:, :4])


def halves(draw: Draw) -> Iterator[Comparison]:
    """A product of two half floats is exact in float32, so the result must meet the tolerance of float32."""
    for dtype, width in ((torch.float16, 37), (torch.bfloat16, 150)):
        x, y, values = (draw(count, width).to(dtype) for count in (_ROWS, _COLUMNS, _COLUMNS))
        bias = draw(_COLUMNS, 1)
        got = ((Vi(x) | Vj(y)) / 16 + Vj(bias)).sumsoftmaxweight(Vj(values), dim=1)
        x, y, values, bias = _wide(x, y, values, bias)
        yield Comparison(str(dtype), got, (x @ y.T / 16 + bias.T).softmax(1) @ values)


def exact_selections(draw: Draw) -> Iterator[Comparison]:
    """Selections must follow the exact formula.

    Columns come in groups of six that a matrix product cannot tell apart.
    """
    x, y = draw(_ROWS, 40), draw(30, 40).repeat(6, 1) + 1e-6 * draw(180, 40)
    y[::7] = draw(26, 40)
    distances, products = Vi(x).sqdist(Vj(y)), Vi(x) | Vj(y)
    yield Comparison("distances", distances.argKmin(3, dim=1), distances.dense().argsort(stable=True)[:, :3])
    yield Comparison("dot products", products.argmax(dim=1), products.dense().argmax(1, keepdim=True))


def _layers(draw: Draw, *widths: int) -> list[Tensor]:
    """A matrix and a bias for each layer of a network."""
    shapes = [shape for inputs, outputs in itertools.pairwise(widths) for shape in ((outputs, inputs), (outputs,))]
    return [draw(*shape) / shape[-1] ** 0.5 for shape in shapes]


def _network(is_lazy: bool, activation: Callable[[Any], Any], x: Tensor, y: Tensor, *layers: Tensor) -> Any:
    hidden: Any = Vi(x) - Vj(y) if is_lazy else x[:, None] - y
    for number, (matrix, bias) in enumerate(zip(layers[::2], layers[1::2], strict=True)):
        hidden = F.linear(activation(hidden) if number else hidden, matrix, bias)
    return hidden


def _summed_network(is_lazy: bool, activation: Callable[[Any], Any], *arrays: Tensor) -> Any:
    return _network(is_lazy, activation, *arrays).sum(dim=1)


def networks(draw: Draw) -> Iterator[Comparison]:
    """Layers, their transposes and their weights' gradients. No width is a multiple of a fragment's."""
    arrays = draw(_ROWS, 3), draw(5, 3), *_layers(draw, 3, 37, 21, 2)
    lazy, dense = (partial(_summed_network, is_lazy, torch.relu) for is_lazy in (True, False))
    yield from _with_gradients("a sum", lazy, dense, *arrays)


def networks_not_finite(draw: Draw) -> Iterator[Comparison]:
    """An infinity in a layer's input or in its weights stays an infinity, which an activation may make finite again."""
    x, y, (matrix, bias) = draw(_ROWS, _WIDTH), draw(3, _WIDTH), _layers(draw, _WIDTH, 28)
    x[3, 1], x[4, 2], x[40, 0] = math.inf, 3.4028e38, math.nan
    infinite = matrix.index_put((torch.tensor(5), torch.tensor(7)), matrix.new_tensor(-math.inf))
    for check, weights in (("inputs", matrix), ("weights", infinite)):
        arrays = x, y, weights, bias
        got = _network(True, torch.relu, *arrays).tanh().sum(dim=1)
        yield Comparison(check, got, _network(False, torch.relu, *_wide(*arrays)).tanh().sum(1))
    arrays = x[[0, 1, 2, 3, 5]], y, matrix.requires_grad_(), bias
    got, expected = (
        torch.autograd.grad(_summed_network(is_lazy, torch.relu, *given), given[2], given[0].new_ones(5, 28))[0]
        for is_lazy, given in ((True, arrays), (False, _wide(*arrays)))
    )
    yield Comparison("a weight's gradient", got, expected)


@contextmanager
def _tf32_allowed() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def tf32(draw: Draw) -> Iterator[Comparison]:
    """Checks TF32 products. The setting ends before the gradient is taken, which must still round as the value did."""
    x, y, values = draw(_ROWS, _WIDTH), draw(_COLUMNS, _WIDTH), draw(_COLUMNS, _WIDTH)
    bias = torch.zeros_like(y[:, :1], requires_grad=True)
    network = x, y[:5], *_layers(draw, _WIDTH, 28)
    with _tf32_allowed():
        got = _attention(x, y, values)
        steep = ((Vi(x) | Vj(y)) * 1e4 + Vj(bias)).logsumexp(dim=1)
        selections = list(exact_selections(draw))
        layer = _summed_network(True, torch.relu, *network)
    yield Comparison("attention", got, _dense_attention(*_wide(x, y, values)), _TF32_TOLERANCE)
    yield Comparison("a softmax sums to 1", torch.autograd.grad(steep.sum(), bias)[0].sum(), torch.tensor(float(_ROWS)))
    yield Comparison("a layer", layer, _summed_network(False, torch.relu, *_wide(*network)), _TF32_TOLERANCE)
    yield from selections


PROBES = (
    near_duplicates,
    same_bits_backwards,
    not_finite,
    halves,
    exact_selections,
    networks,
    networks_not_finite,
    tf32,
)


def check(probe: Callable[[Draw], Iterator[Comparison]], backend: Backend, device: torch.device) -> Outcome:
    """Run one probe. It may change torch's global settings, so nothing else may run on another thread meanwhile."""
    name, random = probe.__name__.replace("_", " "), torch.Generator().manual_seed(0)
    outcome = Outcome(backend.name, family(backend), name)
    try:
        # With shortcuts, so that a search for neighbours is filtered at any size.
        with use(backend.variant(overrides=replace(backend.overrides, shortcuts=probe in (exact_selections, tf32)))):
            observations = list(probe(lambda *shape: torch.randn(shape, generator=random).to(device)))
    except Exception as exception:  # One probe that a driver cannot build must not hide the others.
        outcome.failures.append(Failure(name, "runs", "", f"{type(exception).__name__}: {exception}"))
        return outcome
    for seen in observations:
        found = error(seen.got.detach().cpu(), seen.expected.detach().cpu())
        outcome.checks += 1
        if not found <= seen.tolerance:
            outcome.failures.append(Failure(name, seen.check, "its own inputs", f"error {found:.1e}"))
        elif seen.tolerance == TOLERANCE["float32"]:
            outcome.worst["float32"] = max(found, outcome.worst.get("float32", 0))
    return outcome
