"""Random masks. Each function takes a generator and (batch, M, N), and returns a mask and its boolean matrix."""

import operator

import torch

from portalazy import masks
from portalazy.torch import Vi, Vj, cluster


def _offsets(rows, columns):
    return torch.arange(columns) - torch.arange(rows)[:, None]


def _chances(random, *shape):
    return torch.from_numpy(random.random(shape) < random.choice([0.03, 0.3, 0.7, 1.0]))


def band(random, batch, rows, columns):
    below, above = (int(random.choice([0, 1, 5, 40])) for _ in range(2))
    return masks.band(below, above), (-below <= _offsets(rows, columns)) & (_offsets(rows, columns) <= above)


def causal(random, batch, rows, columns):
    return masks.causal(), _offsets(rows, columns) <= 0


def _partition(random, size):
    """Ranges, some of them empty, and a matrix that says which holds each point. Some points may have none."""
    ends = torch.from_numpy(random.integers(0, size + 1, random.choice([2, 5, 30]))).sort().values
    ends[[0, -1]] = torch.tensor([0, size]) if random.random() < 0.7 else ends[[0, -1]]
    points = torch.arange(size)[:, None]
    return torch.stack([ends[:-1], ends[1:]], 1), ((ends[:-1] <= points) & (points < ends[1:])).float()


def blocks(random, batch, rows, columns, make=masks.blocks):
    (ranges_i, in_i), (ranges_j, in_j) = _partition(random, rows), _partition(random, columns)
    keep = _chances(random, *batch, len(ranges_i), len(ranges_j))
    return make(ranges_i, ranges_j, keep), in_i @ keep.float() @ in_j.T > 0


def ranges(random, batch, rows, columns):
    return blocks(random, (), rows, columns, cluster.from_matrix)


def segments(random, batch, rows, columns):
    labels = [torch.from_numpy(random.integers(0, 5, size)) for size in (rows, columns)]
    left, right = [each.sort().values for each in labels] if random.random() < 0.5 else labels
    return masks.segments(left, right), left[:, None] == right


def radius(random, batch, rows, columns):
    x, y = (torch.from_numpy(random.integers(0, 9, (*batch, size, 2))).float() for size in (rows, columns))
    reach = float(random.choice([1, 2.5, 5]))
    return masks.radius(x, y, reach), (x[..., None, :] - y[..., None, :, :]).square().sum(-1) < reach**2


def graph(random, batch, rows, columns):
    keep = _chances(random, rows, columns)
    keep[:1] = True  # A hub.
    edges = keep.nonzero()[random.permutation(int(keep.sum()))].T
    return torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1]), keep.shape, check_invariants=True), keep


def array(random, batch, rows, columns):
    keep = _chances(random, *batch, rows, columns)
    return keep, keep


def condition(random, batch, rows, columns):
    left, right = (torch.from_numpy(random.integers(0, 5, (*batch, size, 1))) for size in (rows, columns))
    return Vi(left) < Vj(right), left < right.mT


def stack(random, batch, rows, columns):
    if not batch:
        return band(random, batch, rows, columns)
    kinds = [band, blocks, graph, segments]
    parts = [kinds[random.integers(4)](random, (), rows, columns) for _ in range(batch[-1])]
    return masks.stack(mask for mask, _ in parts), torch.stack([keep for _, keep in parts])


def _combined(combine):
    def mask(random, batch, rows, columns):
        kinds = [band, causal, blocks, segments, radius, graph]
        parts = (kinds[random.integers(count)](random, batch, rows, columns) for count in (5, 6))
        return tuple(map(combine, *parts))

    return mask


MASKS = {
    **{
        kind.__name__: kind for kind in (band, causal, blocks, ranges, segments, radius, graph, array, condition, stack)
    },
    "and": _combined(operator.and_),
    "or": _combined(operator.or_),
    "not": _combined(lambda left, right: ~(left & right)),
}
