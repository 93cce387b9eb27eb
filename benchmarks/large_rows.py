"""The rows of large.py: calls on up to millions of points, in which few pairs matter, and the specialists at each."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from contenders import Contender, seconds
from torch import Tensor

import portalazy
from portalazy._runtime.sorting import order_cache
from portalazy.backends.cpu.threads import allowed_cores
from portalazy.torch import Vi, Vj

NEIGHBOURS = 10
_DENSITY, _CUTOFF = 0.8, 2.5
_DEGREE = 30


class Row(NamedTuple):
    summary: str
    points: int
    compute: Callable[[slice], Sequence[Tensor]]  # Our results for these rows, against all the columns.
    peers: dict[str, Contender]
    reference: Callable[[], Sequence[Tensor]]  # In float64, for the rows `sample(points)`.
    by_point: Callable[[Sequence[Tensor]], Sequence[Tensor]] = list  # Gives results the form of that. It is not timed.

    def ours(self) -> Sequence[Tensor]:
        return afresh(partial(self.compute, slice(None)))

    def every_pair_seconds(self, thinning: int = 50) -> float:
        """The time without skipping, scaled up from that of one row in `thinning`."""
        with portalazy.tolerance(0):
            some = partial(self.compute, slice(max(1, self.points // thinning)))
            return thinning * min(seconds(some) for _ in range(2))  # The first call may compile.


def sample(points: int) -> slice:
    """The evenly spaced rows on which a result is checked: 64, or as many as have 10^8 pairs if that is fewer."""
    return slice(None, None, max(1, points // 64, points**2 // 10**8))


def afresh(contender: Contender) -> Sequence[Tensor]:
    """Run it without the orders of points that earlier calls have left, so that it pays for its own sorts."""
    order_cache._orders().clear()
    return contender()


def _by_row(reduce: Callable[[Tensor], Sequence[Tensor]], x: Tensor, y: Tensor) -> list[Tensor]:
    """The results of `reduce` for each sample row, from its squared distances (N,) in float64."""
    columns = y.double().T.contiguous()
    found = [reduce((columns - row[:, None]).square_().sum(0)) for row in x[sample(len(x))].double()]
    return [torch.stack(results) for results in zip(*found, strict=True)]


def _pykdtree(points: Any, queries: Any, k: int) -> tuple[Any, Any]:
    from pykdtree.kdtree import KDTree

    distances, indices = KDTree(points).query(queries, k, sqr_dists=True)
    return distances, indices.view(np.int32)


def _ckdtree(points: Any, queries: Any, k: int) -> tuple[Any, Any]:
    from scipy.spatial import cKDTree

    distances, indices = cKDTree(points, balanced_tree=False, compact_nodes=False).query(queries, k, workers=-1)
    return np.square(distances, out=distances), indices


def _by_cell(points: Tensor) -> tuple[Tensor, Tensor]:
    """The points, sorted by their cells in a grid, and their order."""
    (low, high), across = points.aminmax(), round(len(points) ** (1 / 3))
    cells = ((points - low) * (across / (high - low))).int()
    order = torch.from_numpy(((cells[:, 0] * across + cells[:, 1]) * across + cells[:, 2]).numpy().argsort())
    return points.index_select(0, order), order


def _search(tree: Callable[..., Any], sorts: bool, x: Tensor, y: Tensor, k: int) -> list[Tensor]:
    """The squared distances and the indices of the k nearest.

    Few users sort the clouds first, but a large tree then finds what it needs in cache, and that repays the sort.
    """
    if not sorts:
        return [torch.from_numpy(found) for found in tree(y.numpy(), x.numpy(), k)]
    (x, x_order), (y, y_order) = _by_cell(x), _by_cell(y)
    distances, places = _search(tree, False, x, y, k)
    indices = y_order.index_select(0, places.flatten()).view(places.shape)
    return [torch.empty_like(found).index_copy_(0, x_order, found) for found in (distances, indices)]


def _with_trees(compute: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> dict[str, Contender]:
    return {
        "pykdtree": partial(compute, _pykdtree, False, *inputs),
        "pykdtree, clouds sorted": partial(compute, _pykdtree, True, *inputs),
        "cKDTree, clouds sorted": partial(compute, _ckdtree, True, *inputs),
    }


def clouds(points: int, device: str, draw: Callable[..., Tensor] = torch.randn) -> Sequence[Tensor]:
    torch.manual_seed(0)
    return [draw(points, 3).to(device) for _ in range(2)]


def knn_large(points: int = 1_000_000, device: str = "cpu") -> Row:
    x, y = clouds(points, device)
    return Row(
        f"the {NEIGHBOURS} nearest, with their distances",
        points,
        lambda rows: Vi(x[rows]).sqdist(Vj(y)).Kmin_argKmin(NEIGHBOURS, dim=1),
        _with_trees(partial(_search, k=NEIGHBOURS), x, y),
        partial(_by_row, lambda squares: squares.topk(NEIGHBOURS, largest=False), x, y),
    )


def _chamfer_results(there: Tensor, back: Tensor, x: Tensor, y: Tensor) -> list[Tensor]:
    return [there.detach(), back.detach(), *torch.autograd.grad(there.mean() + back.mean(), (x, y))]


def _chamfer_by_trees(tree: Callable[..., Any], sorts: bool, x: Tensor, y: Tensor) -> list[Tensor]:
    nearest_y, nearest_x = (_search(tree, sorts, a.detach(), b.detach(), 1)[1] for a, b in ((x, y), (y, x)))
    there, back = x - y.index_select(0, nearest_y), y - x.index_select(0, nearest_x)
    return _chamfer_results(there.square().sum(1), back.square().sum(1), x, y)


def chamfer(points: int = 1_000_000, device: str = "cpu") -> Row:
    x, y = (cloud.requires_grad_() for cloud in clouds(points, device))

    def compute(rows: slice) -> list[Tensor]:
        there, back = Vi(x[rows]).sqdist(Vj(y)).min(dim=1), Vi(x).sqdist(Vj(y[rows])).min(dim=0)
        return _chamfer_results(there[:, 0], back[:, 0], x, y)

    def reference() -> list[Tensor]:
        """A point's gradient depends on every point that has it as its nearest, so this takes trees too."""
        results = _chamfer_by_trees(_ckdtree, True, x.cpu().double(), y.cpu().double())
        return [result[sample(points)].to(device) for result in results]

    summary = "the nearest point both ways, with gradients"
    return Row(summary, points, compute, _with_trees(_chamfer_by_trees, x, y), reference)


def kde(points: int = 1_000_000, device: str = "cpu") -> Row:
    """At other sizes the bandwidth follows the spacing of the points, so that as many are within its reach."""
    (x, y), b = clouds(points, device), torch.randn(points, 1).to(device)
    bandwidth = 0.05 * (1e6 / points) ** (1 / 3)
    scale = 2 * bandwidth**2
    return Row(
        f"`exp(-D / 2s²) @ b`, s = {bandwidth:.2g}",
        points,
        lambda rows: [(-Vi(x[rows]).sqdist(Vj(y)) / scale).exp() @ b],
        {},
        partial(_by_row, lambda squares: [squares.div_(-scale).clamp_(min=-700).exp_() @ b.double()], x, y),
    )


def softmin(points: int = 300_000, device: str = "cpu") -> Row:
    """A step of Sinkhorn's algorithm. The potential moves each row's best column by 0.11, many times the blur."""
    x, y = clouds(points, device, torch.rand)
    g = y @ torch.tensor([[0.2], [-0.1], [0.05]], device=device) / 1e-4
    return Row(
        "`logsumexp` of `g_j - D / 1e-4` in the unit cube, `g` linear in `y`",
        points,
        lambda rows: [(Vj(g) - Vi(x[rows]).sqdist(Vj(y)) / 1e-4).logsumexp(dim=1)],
        {},
        partial(_by_row, lambda squares: [(g[:, 0] - squares / 1e-4).logsumexp(0, keepdim=True)], x, y),
    )


def _energies_and_forces(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """The energy of each pair, and the force on its first atom, from the offsets (P, 3) of that from the second."""
    inverse = torch.einsum("pk,pk->p", offsets, offsets).reciprocal_()
    sixth = inverse**3
    return 4 * sixth * (sixth - 1), offsets * (48 * inverse * sixth * (sixth - 0.5))[:, None]


def _over_pairs(x: Tensor, side: float, pairs: Any) -> list[Tensor]:
    """Each atom's energy and force, from a list (P, 2) that has each pair once. Its chunks stay in cache."""
    totals = torch.zeros(4, len(x))
    for chunk in torch.from_numpy(pairs.view(np.int64)).split(2**16):
        i, j = chunk.T.contiguous()
        offsets = x.index_select(0, i) - x.index_select(0, j)
        energies, forces = _energies_and_forces(offsets.sub_((offsets / side).round_(), alpha=side))
        for total, terms, sign in zip(totals, (energies, *forces.T), (1, -1, -1, -1), strict=True):
            total.scatter_add_(0, i, terms).scatter_add_(0, j, sign * terms)
    return [totals[0] / 2, totals[1:].T]


def _over_pairs_by_autograd(x: Tensor, side: float, pairs: Any) -> list[Tensor]:
    atoms, (i, j) = x.detach().requires_grad_(), torch.from_numpy(pairs.view(np.int64)).T.contiguous()
    offsets = atoms.index_select(0, i) - atoms.index_select(0, j)
    offsets = offsets - side * (offsets.detach() / side).round_()
    sixth = offsets.square().sum(1).reciprocal() ** 3
    energies = 4 * sixth * (sixth - 1)
    halves = energies.detach() / 2
    totals = torch.zeros(len(x)).scatter_add_(0, i, halves).scatter_add_(0, j, halves)
    return [totals, -torch.autograd.grad(energies.sum(), atoms)[0]]


def _by_vesin(over_pairs: Callable[..., list[Tensor]], x: Tensor, side: float) -> list[Tensor]:
    from vesin import NeighborList

    neighbours = NeighborList(cutoff=_CUTOFF, full_list=False)
    return over_pairs(x, side, *neighbours.compute(x.double().numpy(), side * np.eye(3), True, "P", copy=False))


def _by_ckdtree(x: Tensor, side: float) -> list[Tensor]:
    from scipy.spatial import cKDTree

    tree = cKDTree(x.numpy(), boxsize=side, balanced_tree=False)
    return _over_pairs(x, side, tree.query_pairs(_CUTOFF, output_type="ndarray"))


def lennard_jones(points: int = 100_000, device: str = "cpu", by_autograd: bool = False) -> Row:
    """The atoms are near the sites of a cubic lattice, and in its order, which suits the peers' lists of pairs."""
    torch.manual_seed(0)
    side, across = float(np.float32((points / _DENSITY) ** (1 / 3))), math.ceil(points ** (1 / 3))
    sites = torch.cartesian_prod(*[torch.arange(across)] * 3)[torch.randperm(across**3)[:points].sort().values]
    x = ((sites + 0.4 + 0.2 * torch.rand(points, 3)) * (side / across)).to(device)

    def compute(rows: slice) -> list[Tensor]:
        atoms = x.detach().requires_grad_(by_autograd)
        r_ij = Vi(atoms[rows]) - Vj(atoms)
        r_ij = r_ij - side * (r_ij / side).round()
        D_ij = (r_ij**2).sum(-1)
        inverse_ij, is_near_ij = 1 / D_ij, (D_ij > 0) & (D_ij < _CUTOFF**2)
        sixth_ij = inverse_ij**3
        energy_ij = 2 * sixth_ij * (sixth_ij - 1)  # Half of the pair's.
        if by_autograd:
            energies = energy_ij.masked(is_near_ij).sum(dim=1)
            return [energies.detach()[:, 0], -torch.autograd.grad(energies.sum(), atoms)[0]]
        both = energy_ij.concat(48 * inverse_ij * sixth_ij * (sixth_ij - 0.5) * r_ij).masked(is_near_ij).sum(dim=1)
        return [both[:, 0], both[:, 1:]]

    def reference() -> list[Tensor]:
        found = []
        for atom in x[sample(points)]:
            offsets = (atom.double() - x + side / 2) % side - side / 2
            lengths = offsets.norm(dim=1)
            energies, forces = _energies_and_forces(offsets[(lengths > 1e-9) & (lengths < _CUTOFF)])
            found.append((energies.sum() / 2, forces.sum(0)))
        return [torch.stack(results) for results in zip(*found, strict=True)]

    peers = {"vesin and torch": partial(_by_vesin, _over_pairs, x, side)}
    if by_autograd:
        peers["vesin and autograd"] = partial(_by_vesin, _over_pairs_by_autograd, x, side)
        return Row("the same, with our forces by autograd", points, compute, peers, reference)
    peers["cKDTree and torch"] = partial(_by_ckdtree, x, side)
    summary = f"energies and forces, periodic, cut-off {_CUTOFF} at density {_DENSITY}"
    return Row(summary, points, compute, peers, reference)


def _half_list(x: Tensor, radius: float) -> list[Tensor]:
    from scipy.spatial import cKDTree

    tree = cKDTree(x.numpy(), balanced_tree=False, compact_nodes=False)
    return [torch.from_numpy(tree.query_pairs(radius, output_type="ndarray"))]


def _half_list_on_all_cores(x: Tensor, radius: float) -> list[Tensor]:
    """`query_pairs` takes one core, so each core gets a slab of the sorted cloud, and the border of the next slab."""
    from scipy.spatial import cKDTree

    (points, order), cores = (each.numpy() for each in _by_cell(x)), allowed_cores()
    cuts = np.linspace(0, len(x), cores + 1).astype(int)

    def slab(first: int, end: int) -> list[Any]:
        own, names = cKDTree(points[first:end], balanced_tree=False, compact_nodes=False), order[first:end]
        border = end + np.flatnonzero(points[end:, 0] < own.maxes[0] + radius)
        across = own.sparse_distance_matrix(cKDTree(points[border]), radius, output_type="ndarray")
        inside = names.take(own.query_pairs(radius, output_type="ndarray"))
        return [inside, np.stack((names[across["i"]], order[border[across["j"]]]), 1)]

    with ThreadPoolExecutor(cores) as pool:
        return [torch.from_numpy(part) for parts in pool.map(slab, cuts[:-1], cuts[1:]) for part in parts]


def _neighbour_sums(pairs: Tensor, points: int) -> list[Tensor]:
    """For each point, the number of its neighbours and the sum of their indices."""
    i, j = pairs.T
    return [i.bincount(minlength=points), i.new_zeros(points).index_add_(0, i, j)]


def radius_graph(points: int = 1_000_000, device: str = "cpu") -> Row:
    """We list each pair both ways, in order. The peers do less: they list it once, in any order, in several arrays."""
    x, _ = clouds(points, device, torch.rand)
    radius = (_DEGREE / points * 3 / (4 * math.pi)) ** (1 / 3)

    def by_point(lists: Sequence[Tensor]) -> list[Tensor]:
        pairs = torch.cat(list(lists))
        if not (pairs[:, 0] == pairs[:, 1]).any():  # It is a peer's.
            pairs = torch.cat((pairs, pairs.flip(1), torch.arange(points)[:, None].expand(-1, 2)))
        return _neighbour_sums(pairs, points)

    def of_one_row(squares: Tensor) -> list[Tensor]:
        neighbours = (squares < radius**2).nonzero()
        return [neighbours.new_tensor(len(neighbours)), neighbours.sum()]

    return Row(
        f"`(D < r²).nonzero()` in the unit cube, with {_DEGREE} neighbours",
        points,
        lambda rows: [(Vi(x[rows]).sqdist(Vj(x)) < radius**2).nonzero()],
        {
            "cKDTree.query_pairs": partial(_half_list, x, radius),
            "cKDTree.query_pairs, a sorted slab for each core": partial(_half_list_on_all_cores, x, radius),
        },
        partial(_by_row, of_one_row, x, x),
        by_point,
    )


ROWS: dict[str, Callable[..., Row]] = {
    **{row.__name__: row for row in (knn_large, chamfer, kde, softmin, radius_graph, lennard_jones)},
    "lennard_jones_autograd": partial(lennard_jones, by_autograd=True),
}
