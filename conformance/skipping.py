"""Formulas in which few pairs matter, for the cases that walk a tree, and the check that those do skip pairs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from portalazy._runtime.call import Call
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import Prepared, prepare
from portalazy.backends.interface import Backend
from portalazy.conformance import pair_lists, reductions
from portalazy.conformance.operations import column, parameter, row, sqdist
from portalazy.conformance.records import Formula, Input

FAMILY = "skipping"
LEAF = 8
_MOST_SHARE = 0.9  # Of the pairs, for a walk that counts as skipping.

# Distances are exact in float32, so ties and cut-offs fall as in the reference. No kernel below reaches past 2.
_SIDE = 8
_POINTS = row(-_SIDE / 2, _SIDE / 2, 2, coarse=True), column(-_SIDE / 2, _SIDE / 2, 2, coarse=True)


def _periodic(offsets: Any) -> Any:
    return offsets - _SIDE * (offsets / _SIDE).round()


def _cut_off(x: Any, y: Any) -> Any:
    squares = (_periodic(x - y) ** 2).sum(-1)
    return (1 / (squares + 0.5)).masked((squares > 0) & (squares <= 1))


def _dense_cut_off(x: Tensor, y: Tensor) -> Tensor:
    squares: Tensor = _periodic(x - y).square().sum(-1, keepdim=True)
    return (squares + 0.5).reciprocal().where((squares > 0) & (squares <= 1), 0)


_GAUSSIAN = Formula(
    "a narrow Gaussian",
    (*_POINTS, parameter(12, 16, special=False)),
    lambda x, y, p: (-p * x.sqdist(y)).exp(),
    lambda x, y, p: (-p * sqdist(x, y)).exp(),
)
_DISTANCES = Formula("distances in the plane", _POINTS, lambda x, y: x.sqdist(y), sqdist)
_BIDS = Formula(
    "weights less Manhattan distances",
    (*_POINTS, Input("reduced", 0, 1, coarse=True)),
    lambda x, y, g: g - (x - y).abs().sum(-1),
    lambda x, y, g: g - (x - y).abs().sum(-1, keepdim=True),
)
_COSTS = Formula(
    "potentials less steep costs",
    (*_POINTS, Input("reduced", -4, 4, coarse=True)),
    lambda x, y, g: g - 16 * x.sqdist(y),
    lambda x, y, g: g - 16 * sqdist(x, y),
)
_BANDWIDTHS = Formula(
    "scores with a bandwidth for each point",
    (*_POINTS, Input("reduced", 10, 14, coarse=True, special=False)),
    lambda x, y, h: -h * x.sqdist(y),
    lambda x, y, h: -h * sqdist(x, y),
    order=1,
)
_COMPACT = Formula(
    "a compact kernel",
    (*_POINTS, Input("reduced", -1, 2)),
    lambda x, y, b: (1.5 - x.sqdist(y)).relu() ** 3 * b,
    lambda x, y, b: (1.5 - sqdist(x, y)).relu() ** 3 * b,
)

PAIRINGS = (
    (reductions.MATMUL, _GAUSSIAN),
    (reductions.KMIN_ARGKMIN, _DISTANCES),
    (reductions.MAX_ARGMAX, _BIDS),
    (reductions.WEIGHTED_LOGSUMEXP, _COSTS),
    (reductions.SOFTMAX, _BANDWIDTHS),
    (reductions.SUM, Formula("a periodic cut-off", _POINTS, _cut_off, _dense_cut_off)),
    (reductions.SUM, _COMPACT),
    (pair_lists.NONZERO, _DISTANCES),
)

Walk = tuple[Call, Sequence[Any], Prepared]


@contextmanager
def recorded(device: Backend) -> Iterator[list[Walk]]:
    """The walks of a tree that the device makes inside the block. No other thread may use that variant."""
    walks: list[Walk] = []
    device.before_launch = lambda call, *rest: walks.append((call, *rest)) if call.tree else None
    try:
        yield walks
    finally:
        device.before_launch = None


def fault(walks: Sequence[Walk]) -> str | None:
    """What is wrong, unless there is a walk and each one's Program skips pairs. This runs them again, to count."""
    shares = defaultdict(list)
    for call, values, prepared in walks:
        assert call.tree is not None
        counting = call._replace(tree=call.tree._replace(counts_visits=True))
        visits = traverse(counting, values, prepare(counting, values)._replace(known=prepared.known))[-1]
        shares[call.program].append(float(call.memory.inspect(visits).mean()) / call.columns)
    if not shares:
        return "no call walked a tree"
    most = max(sum(each) / len(each) for each in shares.values())
    return f"a walk computed {most:.0%} of the pairs" if most > _MOST_SHARE else None
