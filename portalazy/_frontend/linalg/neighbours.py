"""A sparse inverse Cholesky factor, known as Vecchia's approximation, for rough and narrow kernels.

The unknowns are put in a random order. Each is regressed on the few earlier ones with which the matrix correlates it
most, which takes one small block of entries. The early unknowns are far apart, and so cover the long distances. The
neighbours come from the entries themselves, so nothing need be known of the points.
"""

from typing import Any

import numpy as np

from portalazy._compiler.ir import ops
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.evaluation import reductions
from portalazy._frontend.inputs.formula import Formula, apply, of_number
from portalazy._frontend.inputs.pair_arrays import listed_variable
from portalazy._frontend.inputs.patterns import Condition
from portalazy._frontend.inputs.variables import variable
from portalazy._frontend.linalg import low_rank
from portalazy._frontend.linalg.entries import Entries
from portalazy._frontend.linalg.formula_operators import Execution, MatrixOperator
from portalazy._frontend.linalg.operators import Matvec

_WEAKEST_CORRELATION = 1e-4  # A weaker one makes no neighbour, which also lets the search skip far pairs.
_VALUES_AT_ONCE = 2**20  # In the blocks of one chunk of unknowns, so that they stay in a cache.


def _magnitude(value: Node) -> Node:
    return ops.apply("abs", value)


def search(entries: Entries, count: int) -> reductions.Request:
    """The selection that finds `count` neighbours for each unknown, or -1 where it has fewer."""
    library = entries.library
    order = entries.memory.adopt(np.random.default_rng(0).permutation(entries.size).astype(np.int32)[:, None])
    strength = apply(_magnitude, [entries.formula])
    is_earlier = apply(ops.lt, [variable(library, order, 1), variable(library, order, 0)])
    is_strong = apply(ops.lt, [of_number(_WEAKEST_CORRELATION), strength])
    return reductions.request(
        library, "argKmax", [_where(strength, is_earlier, is_strong)], len(strength.frame.batch) + 1, count
    )


def _where(formula: Formula, *conditions: Formula) -> Formula:
    terms = (Condition(holds._replace(frame=holds.frame._replace(mask=()))) for holds in conditions)
    return formula._replace(frame=formula.frame._replace(mask=(*formula.frame.mask, *terms)))


def inverse(execution: Execution, entries: Entries, noise: Any, factor: Any, count: int) -> Matvec:
    """Roughly the inverse of the real matrix A that is `entries` plus the diagonal `noise`, which is (B, N).

    Given a `factor` L of low rank, the sparse G has G'G near the inverse of A - L L'. That of A is then
    G' (I + (G L)(G L)')^-1 G.
    """
    library, memory, xp = entries.library, entries.memory, entries.library.xp
    systems, size = entries.count, entries.size
    (_, found), *_ = reductions.run(library, "argKmax", search(entries, count))
    found = memory.inspect(found).reshape((systems, size, count)).swapaxes(0, 1)
    own = np.broadcast_to(np.arange(size)[:, None, None], (size, systems, 1))
    # For each unknown and each system, its block: the unknown itself, and then its neighbours.
    exists = np.concatenate([own, found], -1) >= 0
    members = np.where(exists, np.concatenate([own, found], -1), own)
    offsets = np.arange(systems)[:, None] * size  # The systems become the diagonal blocks of one sparse matrix.

    rank = 0 if factor is None else factor.shape[-1]
    flat_factor = rank and factor.reshape((systems * size, rank))
    flat_noise = noise.reshape(-1) + entries.rounding
    identity = library.converted(memory.adopt(np.eye(count + 1, dtype=np.float32)), entries.dtype)
    step = max(1, _VALUES_AT_ONCE // (systems * (count + 1) * max(count + 1, rank // 4)))
    weights, whitened = [], []
    for start in range(0, size, step):
        chosen, is_there = members[start : start + step], memory.adopt(exists[start : start + step])
        flat = memory.adopt((chosen + offsets).reshape(-1))
        blocks = entries.blocks(chosen)
        if rank:
            rows = library.gather(flat_factor, flat).reshape((*chosen.shape, rank))
            blocks -= rows @ rows.swapaxes(-1, -2)
        blocks += identity * flat_noise[flat].reshape((*chosen.shape, 1))
        if not exists[start : start + step].all():
            blocks = xp.where(is_there[..., None] & is_there[..., None, :], blocks, identity)
        weights.append(_regressions(xp, blocks, identity))
        if rank:
            whitened.append((weights[-1][..., None, :] @ rows)[..., 0, :])

    indices = np.stack([np.broadcast_to(own + offsets, members.shape)[exists], (members + offsets)[exists]])
    values = xp.concatenate(weights, 0)[memory.adopt(exists)]
    sparse = listed_variable(library, values, indices, (systems * size,) * 2, vector=False)
    matrix = MatrixOperator(execution._replace(sums_in_float64=False), sparse).snapshot()
    forwards, backwards = matrix.bind(), matrix.adjoint().bind()
    deflation = low_rank.inverse_of_identity_plus(xp.concatenate(whitened, 0).swapaxes(0, 1)) if rank else None

    def precondition(vectors: Any) -> Any:
        shape, flat_shape = vectors.shape, (systems * size, vectors.shape[-1])
        image = forwards(vectors.reshape(flat_shape))
        if deflation:
            image = deflation(image.reshape(shape)).reshape(flat_shape)
        return backwards(image).reshape(shape)

    return precondition


def _regressions(xp: Any, blocks: Any, identity: Any) -> Any:
    """The row of G for each block: the first column of its inverse, divided by the root of that column's first entry.

    A block that is not positive definite may give no such row, and then takes that of the identity.
    """
    column = xp.linalg.solve(blocks, xp.broadcast_to(identity[:, :1], (*blocks.shape[:-1], 1)))[..., 0]
    row = column / xp.sqrt(column[..., :1])
    return xp.where(xp.isfinite(row.sum(-1))[..., None], row, identity[0])
