"""The inputs on which a matrix product goes wrong where the formula does not, which random samples never are."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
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


class Seen(NamedTuple):
    check: str
    got: Tensor
    expected: Tensor
    tolerance: float = TOLERANCE["float32"]


Draw = Callable[..., Tensor]


def _wide(*arrays: Tensor) -> list[Tensor]:
    return [array.detach().cpu().double().requires_grad_() for array in arrays]


def _distances(x: Tensor, y: Tensor) -> Tensor:
    return (x[:, None] - y).square().sum(-1)


def _with_gradients(
    check: str, lazy: Callable[..., Any], dense: Callable[..., Tensor], *arrays: Tensor
) -> Iterator[Seen]:
    sides = []
    for function, inputs in ((lazy, [array.detach().requires_grad_() for array in arrays]), (dense, _wide(*arrays))):
        result = function(*inputs)
        seed = torch.arange(result.numel()).cos().reshape(result.shape).to(result)
        sides.append((result, *torch.autograd.grad(result, inputs, seed)))
    names = (check, *(f"{check}, gradient {number}" for number in range(len(arrays))))
    return (Seen(*each) for each in zip(names, *sides, strict=True))


def _softmin(x: Tensor, y: Tensor) -> Any:
    return (-Vi(x).sqdist(Vj(y))).logsumexp(dim=1)


def near_duplicates(draw: Draw) -> Iterator[Seen]:
    """Each row's result comes from its twin alone, at a distance that `|x|² - 2 x·y + |y|²` would lose whole."""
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


def same_bits_backwards(draw: Draw) -> Iterator[Seen]:
    """Values of 1e9, whose last bit is worth a factor of e^64 in a gradient. One column wins each row."""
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


def not_finite(draw: Draw) -> Iterator[Seen]:
    """A row is spoilt by what it keeps, and by nothing else in its tile."""
    x, y, values = draw(_ROWS, _WIDTH), draw(_COLUMNS, _WIDTH), draw(_COLUMNS, 70)
    x[:, 0], x[3, 1] = x[:, 0].abs(), math.nan
    y[5, 0], y[40, 2], values[20, 66], values[30, 1], values[9, 3] = -math.inf, math.nan, math.inf, math.nan, 1e37
    wide = _wide(x, y, values)
    rows = [_dense_attention(wide[0][i : i + 1], wide[1][: i + 1], wide[2][: i + 1]) for i in range(_ROWS)]
    got, expected = _attention(x, y, values, is_causal=True), torch.cat(rows)
    yield Seen("under a mask", got[:, 4:], expected[:, 4:])
    yield Seen("beside a huge value", got[:, :4], expected[:, :4])


def halves(draw: Draw) -> Iterator[Seen]:
    """A product of two halves is exact, so beside a float32 the result is as good as any."""
    for dtype, width in ((torch.float16, 37), (torch.bfloat16, 150)):
        x, y, values = (draw(count, width).to(dtype) for count in (_ROWS, _COLUMNS, _COLUMNS))
        bias = draw(_COLUMNS, 1)
        got = ((Vi(x) | Vj(y)) / 16 + Vj(bias)).sumsoftmaxweight(Vj(values), dim=1)
        x, y, values, bias = _wide(x, y, values, bias)
        yield Seen(str(dtype), got, (x @ y.T / 16 + bias.T).softmax(1) @ values)


def exact_selections(draw: Draw) -> Iterator[Seen]:
    """Columns come in sixes that only the true formula tells apart, and are judged by the order that it gives."""
    x, y = draw(_ROWS, 40), draw(30, 40).repeat(6, 1) + 1e-6 * draw(180, 40)
    y[::7] = draw(26, 40)
    distances, products = Vi(x).sqdist(Vj(y)), Vi(x) | Vj(y)
    yield Seen("distances", distances.argKmin(3, dim=1), distances.dense().argsort(stable=True)[:, :3])
    yield Seen("dot products", products.argmax(dim=1), products.dense().argmax(1, keepdim=True))


@contextmanager
def _tf32_allowed() -> Iterator[None]:
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def tf32(draw: Draw) -> Iterator[Seen]:
    """The setting ends before the gradient is taken, which must still have the bits of its value."""
    x, y, values = draw(_ROWS, _WIDTH), draw(_COLUMNS, _WIDTH), draw(_COLUMNS, _WIDTH)
    bias = torch.zeros_like(y[:, :1], requires_grad=True)
    with _tf32_allowed():
        got = _attention(x, y, values)
        steep = ((Vi(x) | Vj(y)) * 1e4 + Vj(bias)).logsumexp(dim=1)
        selections = list(exact_selections(draw))
    yield Seen("attention", got, _dense_attention(*_wide(x, y, values)), _TF32_TOLERANCE)
    yield Seen("a softmax sums to 1", torch.autograd.grad(steep.sum(), bias)[0].sum(), torch.tensor(float(_ROWS)))
    yield from selections


PROBES = (near_duplicates, same_bits_backwards, not_finite, halves, exact_selections, tf32)


def check(probe: Callable[[Draw], Iterator[Seen]], backend: Backend, device: torch.device) -> Outcome:
    """Not for threads: a probe may change torch's settings."""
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
