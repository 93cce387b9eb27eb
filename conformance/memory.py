"""Records for inputs that are not simply read in order: tables, long parameters, and each placement."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import portalazy
from portalazy._compiler.planning.placement import MEMORIES
from portalazy.conformance.operations import column, matvec, parameter, row, side_by_side
from portalazy.conformance.records import Formula, Input
from portalazy.torch import Vi, Vj


def _table(entries: int) -> Input:
    """A flat parameter that the formula gets as a plain array, to use as a table."""
    return parameter(width=entries, lazy=False)


def _lookup(flat: Any, shape: tuple[int, ...], *indices: Any) -> Any:
    return portalazy.lookup(flat.reshape((*flat.shape[:-2], *shape)), *indices, batch_dims=flat.ndim - 2)


def _at(flat: Tensor, positions: Tensor) -> Tensor:
    """The dense reference of a lookup: the entries of `flat` at these positions of its last axis."""
    shape = np.broadcast_shapes(flat.shape[:-1], positions.shape[:-1])
    return flat.expand(*shape, -1).gather(-1, positions.long().expand(*shape, -1))


# A work-item caches its rows of the table when it has more columns to visit than such a row has entries. These rows
# have 6 entries, and the trials have both more and fewer columns.
TABLES = (
    Formula(
        "a table of vectors at a row's and a column's labels",
        (_table(5 * 6 * 2), row(-5, 4, dtype="int64"), column(-6, 5, dtype="int16"), row(), column()),
        lambda table, i, j, x, y: (_lookup(table, (5, 6, 2), i, j) * (x + y)).sin(),
        lambda table, i, j, x, y: (_at(table, (i % 5 * 6 + j % 6) * 2 + torch.arange(2)) * (x + y)).sin(),
    ),
    Formula(
        "a table at a binned difference",
        (
            parameter(width=40),
            replace(row(-4, 4, coarse=True), special=False),
            replace(column(-4, 4, coarse=True), special=False),
        ),
        lambda table, x, y: (table[((x - y) * 2).floor()] * x * y).sin(),
        lambda table, x, y: (_at(table, ((x - y) * 2).floor() % 40) * x * y).sin(),
    ),
    Formula(
        "an embedding of each column, and a row's vector at a column's label",
        (_table(4 * 3), column(0, 3, dtype="uint8"), row(width=4)),
        lambda table, j, x: (_lookup(table, (4, 3), j) * x[j]).sin(),
        lambda table, j, x: (_at(table, j * 3 + torch.arange(3)) * _at(x, j)).sin(),
    ),
)


def _in_bfloat16(x: Tensor, y: Tensor, flat: Tensor, i: Any, j: Any) -> Any:
    return i.cat([Vi(x.bfloat16()) * Vj(y.bfloat16()), _lookup(flat.bfloat16(), (5, 20), i, j)])


def _rounded(x: Tensor) -> Tensor:
    return x.float().bfloat16().double()


# A product of two halves is exact in float32. Their gradients are rounded, and so beyond these tolerances.
_LABELS = (row(0, 4, dtype="int64"), column(0, 19, dtype="int64"))
HALVES = (
    Formula(
        "float16 arrays",
        (
            row(dtype="float16"),
            column(dtype="float16"),
            parameter(-1e-4, 1e-4, dtype="float16"),
            replace(_table(5 * 20), dtype="float16"),
            *_LABELS,
            parameter(),
        ),
        lambda x, y, tiny, table, i, j, p: x.cat([x * y * p, tiny * p * 1e4, _lookup(table, (5, 20), i, j)]),
        lambda x, y, tiny, table, i, j, p: side_by_side(x * y * p, tiny * p * 1e4, _at(table, i * 20 + j)),
        order=0,
    ),
    Formula(
        "bfloat16 arrays",
        (replace(row(), lazy=False), replace(column(), lazy=False), _table(5 * 20), *_LABELS),
        _in_bfloat16,
        lambda x, y, table, i, j: side_by_side(_rounded(x) * _rounded(y), _at(_rounded(table), i * 20 + j)),
        order=0,
        torch_only=True,
    ),
)


def _placed(memory: str) -> Formula:
    specs = (row(width=2), column(width=2), parameter(), parameter(-1, 1, 40, special=False))
    return Formula(
        f"inputs in {memory} memory",
        tuple(replace(spec, placement=memory) for spec in specs),
        lambda x, y, p, weights: weights.matvecmult(x * y + p).sin().sum(-1),
        lambda x, y, p, weights: matvec(weights, x * y + p).sin().sum(-1, keepdim=True),
        order=1,
    )


PLACED = tuple(map(_placed, MEMORIES))

# These lengths lie on both sides of a GPU's limits: 16 values in registers, 32 or 48 KB of local memory, and 64 KB of
# constant memory.
_LENGTHS = (16, 17, 1500, 7000, 17_000)
LONG_PARAMETERS = Formula(
    "parameters on both sides of each memory's size",
    (row(0, 1), column(0, 1), *(parameter(0, 1, length) for length in _LENGTHS)),
    lambda x, y, *parameters: x.cat([(weights * (x + y)).sin().sum(-1) for weights in parameters]),
    lambda x, y, *parameters: torch.stack([(weights * (x + y)).sin().sum(-1) for weights in parameters], -1),
    order=1,
)

PER_POINT = Formula(
    "a layer on each point, from flat weights",
    (row(-1, 1, 5), column(-1, 1, 5), parameter(-1, 1, 140, special=False)),
    lambda x, y, flat: flat[:70].matvecmult(x).sin() | flat[70:].matvecmult(y).sin(),
    lambda x, y, flat: (matvec(flat[..., :70], x).sin() * matvec(flat[..., 70:], y).sin()).sum(-1, keepdim=True),
)
