"""The covering set: a few computations that together use every template, domain and placement, with references."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import portalazy
from portalazy import masks
from portalazy._compiler.planning.target import PlanOverrides
from portalazy.backends.interface import Backend
from portalazy.conformance.checks import TOLERANCE, error
from portalazy.conformance.random_numbers import _uniform
from portalazy.torch import LazyTensor, Vi, Vij, Vj

Results = list[tuple[Tensor, Tensor]]  # Ours, and what they should be.


class Scene(NamedTuple):
    """One computation of the covering set, and the overrides that make the planner choose the code to cover."""

    name: str
    compute: Callable[[bool], Results]  # Given whether the device has float64.
    overrides: PlanOverrides = PlanOverrides()


def _random(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def _network_and_table(float64: bool) -> Results:
    """Covers dense domains, all placements, half types, checked indices, atomics, layers and outer products."""
    rows, columns = 21, 3
    arrays = [_random(rows, 3), _random(columns, 3), _random(3, 4), _random(22 * 3) - 0.5, _random(22), _random(1)]
    halves = _random(rows, 1, dtype=torch.float16), _random(columns, 1, dtype=torch.bfloat16)
    i, j = torch.arange(rows) % 3, torch.arange(columns) % 4
    x, y, table, weights, bias, scale = arrays
    exact = [array.double().requires_grad_() for array in arrays]
    table.requires_grad_(), weights.requires_grad_()

    difference = Vi(x) - LazyTensor(y[None], placement="global")
    layer = LazyTensor(weights, placement="local").matvecmult(difference) + LazyTensor(bias, placement="constant")
    entry = portalazy.lookup(table, LazyTensor(i[:, None, None]), LazyTensor(j[None, :, None]))
    factor = Vi(halves[0]) * LazyTensor(scale, placement="private") + Vj(halves[1])
    second = _random(16, 22) - 0.3
    layer = LazyTensor(second.view(-1)).matvecmult(layer.relu())
    ours = (layer.relu().sum(-1) * entry * factor).sum(dim=1)

    hidden = (exact[0][:, None] - exact[1]) @ exact[3].view(22, 3).T + exact[4]
    hidden = hidden.relu() @ second.double().T
    factor = halves[0].double() * exact[5] + halves[1].double().T
    dense = (hidden.relu().sum(-1) * exact[2][i[:, None], j] * factor).sum(1, keepdim=True)
    gradients = torch.autograd.grad(ours.sum(), (table, weights)), torch.autograd.grad(dense.sum(), exact[2:4])
    return [(ours, dense), *zip(*gradients, strict=True)]


def _neighbours_in_blocks(float64: bool) -> Results:
    """Covers block-sparse domains, a sparse matrix that is searched, a long top-k, and a distance in register tiles."""
    x, y = _random(20, 16), _random(40, 16)
    blocks = torch.tensor([[0, 7], [7, 20]]), torch.tensor([[0, 3], [3, 31], [31, 40]])
    keep = torch.tensor([[True, True, False], [False, True, True]])
    distances = ((Vi(x) - Vj(y)) ** 2).sum(-1).masked(masks.blocks(*blocks, keep))
    sparse = _random(20, 40) * (_random(20, 40) < 0.2)
    values, indices = (distances + Vij(sparse.to_sparse())).Kmin_argKmin(17, dim=1)

    kept = keep.repeat_interleave(torch.tensor([7, 13]), 0).repeat_interleave(torch.tensor([3, 28, 9]), 1)
    dense = ((x.double()[:, None] - y).square().sum(-1) + sparse).masked_fill(~kept, torch.inf).topk(17, largest=False)
    return [(values, dense.values), (indices, dense.indices)]


def _functions_on_a_graph(float64: bool) -> Results:
    """Covers edge lists with a batch, several groups in a block, each math template, and float64 where it exists.

    The columns have four entries, which a CPU loads together and shuffles into lanes.
    """
    dtype = torch.float64 if float64 else torch.float32
    x, y = _random(2, 9, 1, 1, dtype=dtype), _random(2, 1, 50, 4, dtype=dtype)
    kept = (torch.arange(9)[:, None] * 7 + torch.arange(50)) % 23 == 0

    def formula(x: Tensor, y: Tensor) -> Tensor:
        y = y.sum(-1) if isinstance(y, LazyTensor) else y.sum(-1, keepdim=True)
        bits = (4 * x).long()
        ones = bits.bitwise_count() if isinstance(bits, LazyTensor) else bits - bits // 2
        special = (x - y).erfc() + torch.special.i0e(x + y).lgamma() + ones
        return (x - y).sin() + (x + y + 1).log() + torch.fmod(x + 3, y + 2) + special

    ours = formula(LazyTensor(x), LazyTensor(y)).masked(kept.to_sparse()).logsumexp(dim=2)
    return [(ours, formula(x.double(), y.double()).masked_fill(~kept[..., None], -torch.inf).logsumexp(2))]


def _exponentials_in_blocks(float64: bool) -> Results:
    """Covers the loop in which a GPU takes a few blocks of columns, and then the last columns one by one."""
    x, y = _random(5, 1), 30 * _random(19, 1)
    return [((Vi(x) * Vj(y)).logsumexp(dim=1), (x.double() * y.T).logsumexp(1, keepdim=True))]


def _narrow_kernel_on_a_tree(float64: bool) -> Results:
    """Covers the walk of a tree: bounds on a condition and on a sum, the choice of a child, and a short last leaf."""
    x, y, b = _random(19, 2), _random(45, 2), _random(45, 1)
    distances, dense = Vi(x).sqdist(Vj(y)), (x.double()[:, None] - y).square().sum(-1)
    ours = ((-300 * distances).exp() * Vj(b)).masked(distances < 0.3).sum(dim=1)
    return [(ours, ((-300 * dense).exp() * (dense < 0.3)) @ b.double())]


def _histograms(float64: bool) -> Results:
    """Covers counts, which a GPU shares in local memory, and sums of weights, which each work-item keeps apart."""
    x, y, edges = _random(19, 1), _random(11, 1), torch.tensor([0.1, 0.2, 1.5])
    lazy, dense = Vi(x) + Vj(y), (x + y.T).double()
    return [
        (lazy.histogram(6, (0, 1.5))[0], dense.histogram(6, range=(0, 1.5)).hist.long()),
        (lazy.histogram(edges, weight=lazy)[0], dense.histogram(edges.double(), weight=dense).hist),
    ]


def _random_pairs(float64: bool) -> Results:
    """Covers lists of pairs, and random numbers."""
    x, y = _random(19, 1), _random(11, 1)
    drawn, dense = (Vi(x) + Vj(y)).rand_like(generator=0), _uniform(torch.Size((19, 11, 1)), seed=0)[..., 0]
    return [((drawn < Vi(x)).nonzero(), (dense < x).nonzero())]


_SHARED_SCENES = (
    Scene("network and table", _network_and_table),
    Scene("histograms", _histograms),
    Scene("random pairs", _random_pairs),
    Scene("neighbours in blocks", _neighbours_in_blocks, PlanOverrides(matmul_mode="plain")),
    Scene("functions on a graph", _functions_on_a_graph, PlanOverrides(group_size=8, groups_per_block=2)),
    Scene("narrow kernel on a tree", _narrow_kernel_on_a_tree, PlanOverrides(tree=True, leaf=8)),
)
SCENES = (*_SHARED_SCENES, Scene("exponentials in blocks", _exponentials_in_blocks))


def _large_frame(float64: bool) -> Results:
    """Covers a CPU's largest private arrays, which are on the stack, and row and column gradients at once."""
    arrays = _random(9, 700), _random(9, 1).requires_grad_(), _random(5, 1).requires_grad_()
    x, u, y = (array.detach().double().requires_grad_() for array in arrays)
    ours = (Vi(arrays[0]) * Vj(arrays[2]) + Vi(arrays[1])).square().sum(dim=1)
    dense = (x[:, None] * y + u[:, None]).square().sum(1)
    gradients = torch.autograd.grad(ours.sum(), arrays[1:]), torch.autograd.grad(dense.sum(), (u, y))
    return [(ours, dense), *zip(*gradients, strict=True)]


CPU_SCENES = (*_SHARED_SCENES, Scene("large frame", _large_frame))


def failures(scene: Scene, device: Backend) -> list[str]:
    """Run the scene on a device. Returns a line for each result that misses the conformance suite's tolerance."""
    with portalazy.use(device.variant(overrides=scene.overrides)):
        results = scene.compute(device.limits.float64)
    found = []
    for number, (ours, dense) in enumerate(results):
        distance = error(ours.detach(), dense.detach())
        if ours.shape != dense.shape or not distance <= TOLERANCE.get(str(ours.dtype).removeprefix("torch."), 0):
            found.append(f"{scene.name}: result {number} is off by {distance:.1e}")
    return found
