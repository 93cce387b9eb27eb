"""The meeting that opens a reduction: the ranks check that they mean the same one, and learn each other's sizes."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM, Node
from portalazy._frontend.tensor.description import described
from portalazy._runtime.call import Number
from portalazy.torch._distributed import unify_axes
from portalazy.torch._distributed.collectives import Ranks
from portalazy.torch._distributed.local_call import Proposal


class Agreement(NamedTuple):
    roots: tuple[Node, ...]
    values: list[Any]  # For the slots of those roots, in each of which an array is read in one way.
    axes: list[int]
    rows: list[int]  # Of each rank.
    columns: list[int]
    is_tracked: bool  # On any rank.
    untracked: list[int]  # The ranks that have turned autograd off.


def agreed(ranks: Ranks, own: Proposal) -> Agreement:
    """Past the first meeting, each error follows from what all ranks know, and so is raised on all."""
    text, contents = unify_axes.written(own.roots), list(map(_content, own.values))
    digest = _digest(json.dumps([own.terms, text, contents]).encode())
    facts = digest, own.frame.rows, own.frame.columns, own.is_tracked, torch.is_grad_enabled()
    digests, rows, columns, tracked, enabled = zip(*ranks.meet("a reduction", facts), strict=True)
    if len(set(digests)) == 1:
        joint, position = unify_axes.joined((text,), own.roots), 0
        assert isinstance(joint, unify_axes.Joint)
    else:
        told = ranks.meet("a comparison of formulas", (own.terms, text, contents, described(own.shown)))
        joint, position = _reconciled(told, own, {ROW: rows, COLUMN: columns})
    values = [own.values[reading.slots[position]] for reading in joint.readings]
    axes = [reading.axes for reading in joint.readings]
    if ranks.size > 1:
        parameters = [value for value, axis in zip(values, axes, strict=True) if axis == UNIFORM]
        _check_nothing_is_ambiguous(ranks, own, rows, columns, parameters)
    rows_of, columns_of = ([1 if size is None else size for size in sizes] for sizes in (rows, columns))
    untracked = [rank for rank, flag in enumerate(enabled) if not flag]
    return Agreement(joint.roots, values, axes, rows_of, columns_of, any(tracked), untracked)


def _content(value: Any) -> str:
    """What the graph does not say of a slot."""
    if isinstance(value, Number):
        return f"the number {value.value!r}"
    return f"an array with the batch shape {tuple(value.shape[:-2])}" if hasattr(value, "shape") else ""


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _reconciled(
    told: Sequence[Any], own: Proposal, sizes: dict[int, Sequence[int | None]]
) -> tuple[unify_axes.Joint, int]:
    """The joint graph, and which of those that it joins is this rank's."""
    terms, texts, contents, shown = zip(*told, strict=True)
    # A few operations, such as indexing the vector axis, are built otherwise for what looks like a parameter.
    advice = " If a shard has one point, say what it is with Vi or Vj." * (None in (*sizes[ROW], *sizes[COLUMN]))
    for name, first in terms[0].items():
        for rank, other in enumerate(terms):
            if other[name] != first:
                raise ValueError(
                    f"The ranks disagree on {name}: rank 0 has {first}, and rank {rank} has {other[name]}.{advice}"
                )
    distinct = tuple(dict.fromkeys(texts))
    joint = unify_axes.joined(distinct, own.roots)
    if isinstance(joint, unify_axes.Mismatch):
        rank = texts.index(distinct[joint.position])
        raise ValueError(
            f"The ranks disagree on the formula, or on the type, length or role of one of its arrays: rank 0 has "
            f"{shown[0]}, and rank {rank} has {shown[rank]}.{advice}"
        )
    positions = [distinct.index(text) for text in texts]
    for reading in joint.readings:
        first = contents[0][reading.slots[0]]
        for rank, position in enumerate(positions):
            if (other := contents[rank][reading.slots[position]]) != first:
                raise ValueError(
                    f"The ranks disagree on the formula: rank 0 has {first} where rank {rank} has {other}. What "
                    "differs between ranks must be in the arrays of their rows or columns."
                )
            if reading.seen_as[position] == UNIFORM != reading.axes and sizes[reading.axes][rank] not in (None, 1):
                raise ValueError(
                    f"Rank {rank} has a shard of {sizes[reading.axes][rank]} points, but only one point of an array "
                    "that other ranks have sharded. Expand that array to the size of the shard."
                )
    return joint, distinct.index(unify_axes.written(own.roots))


def _check_nothing_is_ambiguous(
    ranks: Ranks, own: Proposal, rows: Sequence[int | None], columns: Sequence[int | None], parameters: Sequence[Any]
) -> None:
    """With one point on every rank, none can tell a shard from a parameter. For a row, that is mostly no matter."""
    advice = "If each rank has one point, say which arrays are rows and which are columns with Vi and Vj."
    if set(columns) == {None}:
        raise ValueError(f"On no rank does the formula depend on the points that it is reduced over. {advice}")
    if own.counts_points and set(rows) == {None}:
        raise ValueError(f"The mask needs the indices of the points that are kept, and no rank has any. {advice}")
    arrays = [value for value in parameters if not isinstance(value, Number)]
    if arrays and set(columns) <= {None, 1}:
        assert own.frame.memory is not None
        found = _digest(b"".join(own.frame.memory.on_host(array).tobytes() for array in arrays))
        is_guess = any(array is guess for array in arrays for guess in own.guessed)
        digests, guesses = zip(*ranks.meet("a comparison of parameters", (found, is_guess)), strict=True)
        if len(set(digests)) > 1:
            raise ValueError(f"An array that looks like a parameter differs between the ranks. {advice}")
        if any(guesses):
            raise ValueError(
                "An array of shape (..., 1, 1, D) needs a gradient, which depends on whether it is a parameter or a "
                f"shard of one point. {advice} For a parameter, write Pm(p.squeeze(-2))."
            )
