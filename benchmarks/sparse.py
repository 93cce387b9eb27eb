"""The sparse rows of the table. As a script, it times sparse reductions against their number of pairs."""

import argparse
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from contenders import Contender, Ways, compiled, keops_tensor, timed, warm
from races import Race, default_devices, medians, on, sample
from spellings import BANDWIDTH
from torch import Tensor
from workloads import GAUSS_WORK, Work

import portalazy
from portalazy import masks
from portalazy._runtime.sorting import order_cache
from portalazy.torch import LazyTensor
from portalazy.torch.cluster import from_matrix

_POINTS, _BLOCK = 512, 32
_DIMENSION, _DEGREE = 16, 32
_BINS = 100


def distances(lazy: Any, x: Tensor, y: Tensor) -> Any:
    return ((lazy(x[..., :, None, :]) - lazy(y[..., None, :, :])) ** 2).sum(-1)


def gauss(lazy: Any, x: Tensor, y: Tensor, b: Tensor, ranges: Any = None, mask: Any = None) -> list[Tensor]:
    kernel = (-distances(lazy, x, y) / BANDWIDTH).exp()
    kernel.ranges = ranges
    return [(kernel if mask is None else kernel.masked(mask)) @ b]


def _even_blocks(points: int, length: int, device: Any) -> Tensor:
    starts = torch.arange(0, points, length, dtype=torch.int32, device=device)
    return torch.stack((starts, (starts + length).clamp(max=points)), 1)


def _in_chunks(function: Callable[..., Tensor], arrays: Sequence[Tensor], chunk: int) -> list[Tensor]:
    if chunk >= len(arrays[0]):
        return [function(*arrays)]
    return [torch.cat([function(*parts) for parts in zip(*(array.split(chunk) for array in arrays), strict=True)])]


def _ways(
    label: str, function: Callable[..., Tensor], arrays: Sequence[Tensor], chunks: Iterable[int], compiles: bool = False
) -> Ways:
    """A way to run the function for each chunk size.

    `arrays` are split along their first axis, or in one way left whole.
    """

    def make(chunk: int) -> Contender:
        return warm(partial(_in_chunks, compiled(function) if compiles else function, arrays, chunk))

    whole = len(arrays[0])
    ways = {f"{label}, {chunk:,} a chunk": partial(make, chunk) for chunk in chunks if chunk < whole}
    return ways | {f"{label}, whole": partial(make, whole)}


def _padded(array: Tensor) -> Tensor:
    """The array as (B, width, N), with a block of zeros at each end."""
    return torch.nn.functional.pad(array.mT, (_BLOCK, _BLOCK)).contiguous()


def _windows(padded: Tensor) -> Tensor:
    """(B, blocks, width, 3 * block): each block of points with its two neighbours."""
    return padded.unfold(2, 3 * _BLOCK, _BLOCK).transpose(1, 2)


def _band_by_products(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    squares = torch.linalg.vecdot(x, x)[..., None]
    rows = torch.cat((-2 * x, squares, torch.ones_like(squares)), 2).mul_(-1 / BANDWIDTH)
    columns = torch.cat((y, torch.ones_like(b), y.square().sum(1, keepdim=True)), 1)
    kernel = (rows.view(len(x), -1, _BLOCK, 5) @ _windows(columns)).exp_()
    return kernel.mul_(_windows(b)).sum(-1).view(squares.shape)


def _band_by_coordinate(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    rows, columns = x.view(len(x), -1, _BLOCK, 3, 1), _windows(y)[:, :, None]
    squares = sum((rows[..., axis, :] - columns[..., axis, :]) ** 2 for axis in range(3))
    return ((squares * (-1 / BANDWIDTH)).exp() * _windows(b)).sum(-1).view(len(x), -1, 1)


def _fused_by_hand(ranges: tuple[Tensor, ...], batch: int) -> tuple[Tensor, ...]:
    """The ranges of one matrix that has the batch entries along its diagonal."""
    entries = torch.arange(batch, dtype=torch.int32, device=ranges[0].device)
    steps = (_POINTS, len(ranges[2]), _POINTS, _POINTS, len(ranges[5]), _POINTS)
    shifted = (part + step * entries.view(-1, *[1] * part.ndim) for part, step in zip(ranges, steps, strict=True))
    return tuple(part.flatten(0, 1).int() for part in shifted)


def batched_ranges(device: str, peers: Sequence[str], points: int | None = None) -> Race:
    """The row for a batch under block-sparse ranges. `points` is the total over all the batch entries."""
    batch = max(1, points // _POINTS) if points else 500 if device == "cpu" else 10_000
    x, y, b = arrays = [torch.randn(batch, _POINTS, width).to(device) for width in (3, 3, 1)]
    blocks, numbers = _even_blocks(_POINTS, _BLOCK, device), torch.arange(_POINTS // _BLOCK, device=device)
    ranges = from_matrix(blocks, blocks, (numbers[:, None] - numbers).abs() <= 1)

    def keops() -> Contender:
        lazy, flat, fused = keops_tensor(), [array.flatten(0, 1) for array in arrays], _fused_by_hand(ranges, batch)
        return warm(lambda: [gauss(lazy, *flat, fused)[0].view(batch, _POINTS, 1)])

    laid_out, rows = (x, _padded(y), _padded(b)), sample(batch)
    ways = {
        "pykeops": {"batch fused by hand": keops},
        "torch": _ways("matrix product", _band_by_products, laid_out, (5, 20, 100) if device == "cpu" else (2500,)),
        "compile": _ways("by coordinate", _band_by_coordinate, laid_out, (), compiles=True),
    }
    return Race(
        "gauss on a band of three 32-blocks",
        f"{batch:,} of {_POINTS}²",
        partial(gauss, LazyTensor, *arrays, ranges),
        {peer: ways[peer] for peer in peers if peer in ways},
        rows,
        lambda: [_band_by_coordinate(*(array[rows].double() for array in laid_out))],
        batch * (3 * _POINTS - 2 * _BLOCK) * _BLOCK,
        GAUSS_WORK,
    )


def _random_graph(rows: int, degree: int, device: str) -> Tensor:
    """A sparse matrix with `degree` distinct columns in each row, spread over the whole matrix."""
    stride = rows // degree
    columns = torch.arange(degree) * stride + torch.randint(stride, (rows, degree))
    starts, values = torch.arange(rows + 1) * degree, torch.randn(rows * degree)
    with warnings.catch_warnings(action="ignore"):  # That CSR is in beta would land in the middle of a table.
        return torch.sparse_csr_tensor(starts, columns.flatten(), values, (rows, rows), check_invariants=True).to(
            device
        )


def _over_edges(x: Tensor, y: Tensor, graph: Tensor) -> list[Tensor]:
    return [(LazyTensor(graph) * distances(LazyTensor, x, y)).sum(dim=1)]


def _over_neighbours(y: Tensor, x: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    return ((x[:, None] - y[neighbours]).square().sum(-1) * weights).sum(1, keepdim=True)


def _over_neighbours_in_place(y: Tensor, x: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    squares = torch.nn.functional.embedding(neighbours, y).sub_(x[:, None]).square_()
    return (weights[:, None] @ squares).sum(-1)


def _by_weighted_sums(y: Tensor, x: Tensor, neighbours: Tensor, weights: Tensor) -> Tensor:
    """Expands the square, so that the work on the edges is torch's own fused kernel for weighted sums of rows."""
    sums = torch.nn.functional.embedding_bag(neighbours, y, mode="sum", per_sample_weights=weights)
    norms = (y * y).sum(1).index_select(0, neighbours.flatten()).view_as(weights)
    return ((x * (x * weights.sum(1, keepdim=True) - 2 * sums)).sum(1) + (norms * weights).sum(1))[:, None]


def graph_mask(device: str, peers: Sequence[str], points: int | None = None) -> Race:
    """The row for a sum over a graph's edges. All rows have equally many, so the peers get them as an (M, 32) array."""
    count = max(points, _DEGREE) if points else 50_000 if device == "cpu" else 1_000_000
    x, y = (torch.randn(count, _DIMENSION).to(device) for _ in range(2))
    graph = _random_graph(count, _DEGREE, device)
    arrays = x, graph.col_indices().view(count, _DEGREE).int(), graph.values().view(count, _DEGREE).clone()
    chunks, rows = (250, 1000, 5000) if device == "cpu" else (20_000,), sample(count)
    ways = {
        "torch": _ways("gathered", partial(_over_neighbours_in_place, y), arrays, chunks)
        | _ways("embedding_bag", partial(_by_weighted_sums, y), arrays, ()),
        "compile": _ways("gathered", partial(_over_neighbours, y), arrays, (), compiles=True)
        | _ways("embedding_bag", partial(_by_weighted_sums, y), arrays, (), compiles=True),
    }
    return Race(
        "`(A * D).sum`, 16-D, 32 edges a row",
        f"{count:,} rows",
        partial(_over_edges, x, y, graph),
        {peer: ways[peer] for peer in peers if peer in ways},
        rows,
        lambda: [_over_neighbours(y.double(), *(array[rows] for array in arrays))],
        count * _DEGREE,
        Work(_DIMENSION + 1),
    )


def _patterns(points: int, density: float, x: Tensor, y: Tensor) -> Iterator[tuple[Any, int]]:
    """Patterns that keep about this share of the pairs, each with its number of pairs."""
    blocks = _even_blocks(points, 64, x.device)
    keep = torch.rand(len(blocks), len(blocks), device=x.device) < density
    spans = torch.cdist(x[:256], y).flatten().sort().values
    for pattern in (
        masks.blocks(blocks, blocks, keep),
        masks.band(round(points * (1 - (1 - density) ** 0.5))),
        masks.radius(x, y, float(spans[int(density * len(spans))]) if density < 1 else float("inf")),
    ):
        yield pattern, int((distances(LazyTensor, x, y) >= 0).masked(pattern).sum(dim=1).sum())


def _densities(options: argparse.Namespace) -> Iterator[str]:
    points, rows = (32_768, 4_096) if options.tensors == "cpu" else (262_144, 16_384)
    x, y, b = (torch.randn(points, width).to(options.tensors) for width in (3, 3, 1))
    yield f"| Kept | blocks of 64 | band | radius | graph of {rows}² |\n|---|---|---|---|---|"
    for density in (1, 0.3, 0.1, 0.03, 0.01, 0.003, 0.001):
        cases = [(partial(gauss, LazyTensor, x, y, b, None, p), pairs) for p, pairs in _patterns(points, density, x, y)]
        graph = _random_graph(rows, round(density * rows), options.tensors)
        cases.append((partial(gauss, LazyTensor, x[:rows], y[:rows], b[:rows], None, graph), graph._nnz()))
        contenders = {str(k): partial(on, options.device, case[0]) for k, case in enumerate(cases)}
        times = medians(contenders, min(3, options.rounds)).values()
        cells = [f"{1e3 * time:.3g} ({1e9 * time / pairs:.2f})" for time, (_, pairs) in zip(times, cases, strict=True)]
        yield f"| {density:.1%} | {' | '.join(cells)} |"
    dense = medians({"dense": partial(on, options.device, partial(gauss, LazyTensor, x, y, b))}, 3)["dense"]
    yield f"\nms (ns per kept pair), of {points}². Without a mask: {1e3 * dense:.3g} ({1e9 * dense / points**2:.2f})."


def _fine_grains(options: argparse.Namespace) -> Iterator[str]:
    """Time patterns whose blocks have fewer rows than a SIMD vector, against the same call without a mask."""
    yield "| Pattern | With it, ms | Without, ms |\n|---|---|---|"
    for title, batch, points, block, density in (
        ("2,000² in clusters of 2, all kept", (), 2_000, 2, 1),
        ("the same, half kept", (), 2_000, 2, 0.5),
        ("100,000 matrices of 7 x 7, half kept", (100_000,), 7, 1, 0.5),
    ):
        arrays = [torch.randn(*batch, points, width).to(options.tensors) for width in (3, 3, 1)]
        blocks = _even_blocks(points, block, options.tensors)
        ranges = from_matrix(blocks, blocks, torch.rand(len(blocks), len(blocks)) < density)
        both = {
            str(k): partial(on, options.device, partial(gauss, LazyTensor, *arrays, each))
            for k, each in enumerate((ranges, None))
        }
        yield f"| {title} | {' | '.join(f'{1e3 * time:.3g}' for time in medians(both, options.rounds).values())} |"


def _radial_row(options: argparse.Namespace, points: int, reach: float, is_periodic: bool) -> str:
    """The times of one histogram of distances in the unit cube, after checking its counts against SciPy's."""
    from scipy.spatial import cKDTree

    x, side = torch.rand(points, 3), 1.0
    on_device = x.to(options.tensors)
    offsets = LazyTensor(on_device[:, None]) - LazyTensor(on_device[None])
    lengths = (offsets - side * (offsets / side).round() if is_periodic else offsets).norm()

    def histogram() -> list[Tensor]:
        order_cache._orders().clear()  # So that it pays for its own sort, as SciPy does.
        return list(lengths.histogram(_BINS, (0, reach)))

    def by_scipy() -> list[Tensor]:
        tree = cKDTree(x.numpy(), boxsize=side if is_periodic else None)
        return [torch.from_numpy(tree.count_neighbors(tree, edges[1:].cpu().numpy(), cumulative=False))]

    with portalazy.use(options.device):  # Not through `on`, which forbids skipping.
        counts, edges = histogram()
        contenders = {"histogram": histogram, "sum": warm(lambda: [lengths.sum(dim=1)])}
        ours, plain = medians(contenders, options.rounds).values()
    peer, (expected,) = timed(by_scipy)
    # SciPy computes in float64, so a pair within a rounding of an edge may fall on its other side.
    if (share := float((counts.cpu() - expected).abs().sum() / expected.sum())) > 1e-4:
        raise RuntimeError(f"{share:.1e} of the pairs are in other bins than SciPy's.")
    times = f"{1e3 * ours:.3g} | {1e3 * plain:.3g} | {ours / plain:.2f} | {1e3 * peer:,.0f}"
    return f"| {points:,} | {'periodic' if is_periodic else 'open'} | {int(counts.sum()) / points**2:.2%} | {times} |"


def _radial(options: argparse.Namespace) -> Iterator[str]:
    """Time radial distribution functions, against the plain sum of the same distances and against SciPy."""
    titles = "Points", "Box", "Pairs in range", "Histogram, ms", "Plain sum, ms", "Histogram / sum", "cKDTree, ms"
    yield f"| {' | '.join(titles)} |\n|{'---|' * len(titles)}"
    for points, reach, is_periodic in ((10_000, 0.5, True), (50_000, 0.1, True), (10_000, 3**0.5, False)):
        yield _radial_row(options, points, reach, is_periodic)


def main() -> None:
    sweeps = {"density": _densities, "fine": _fine_grains, "radial": _radial}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sweeps", nargs="*", help=f"default: all of {', '.join(sweeps)}")
    parser.add_argument("--tensors", default="cuda" if torch.cuda.is_available() else "cpu", help="torch's device")
    parser.add_argument("--device", help="ours to time; default: the tensors' own")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    if unknown := set(options.sweeps) - set(sweeps):
        parser.error(f"no such sweep: {', '.join(sorted(unknown))}")
    options.device = options.device or default_devices(options.tensors)[0]
    torch.manual_seed(0)
    for name in options.sweeps or sweeps:
        for line in (*sweeps[name](options), ""):
            print(line, flush=True)


if __name__ == "__main__":
    main()
