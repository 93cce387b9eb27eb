"""The handshake that opens a reduction: the ranks check that they mean the same one, and learn each other's sizes."""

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
from portalazy.torch._distributed.local_call import LocalCall


class JointCall(NamedTuple):
    """The reduction that all ranks have agreed on, with this rank's values."""

    roots: tuple[Node, ...]
    values: list[Any]  # For the slots of those roots. An array that is read in two ways has two slots.
    axes: list[int]  # For each slot: ROW, COLUMN or UNIFORM.
    rows: list[int]  # The number on each rank.
    columns: list[int]
    is_tracked: bool  # On any rank.
    untracked: list[int]  # The ranks that have turned autograd off.


def handshake(ranks: Ranks, own: LocalCall) -> JointCall:
    """Compare this rank's call with those of the others. If they are equal, that takes one all-gather round.

    After that round, every error follows from what all ranks know, and so is raised on all.
    """
    text, contents = unify_axes.serialised(own.roots), list(map(_content, own.values))
    digest = _digest(json.dumps([own.terms, text, contents]).encode())
    facts = digest, own.frame.rows, own.frame.columns, own.is_tracked, torch.is_grad_enabled()
    digests, rows, columns, tracked, enabled = zip(*ranks.all_gather("a reduction", facts), strict=True)
    if len(set(digests)) == 1:
        joint, position = unify_axes.unify((text,), own.roots), 0
        assert isinstance(joint, unify_axes.JointGraph)
    else:
        gathered = ranks.all_gather("a comparison of formulas", (own.terms, text, contents, described(own.shown)))
        joint, position = _unify_or_raise(gathered, own, {ROW: rows, COLUMN: columns})
    values = [own.values[joint_input.slots[position]] for joint_input in joint.inputs]
    axes = [joint_input.axes for joint_input in joint.inputs]
    if ranks.size > 1:
        parameters = [value for value, axis in zip(values, axes, strict=True) if axis == UNIFORM]
        _check_nothing_is_ambiguous(ranks, own, rows, columns, parameters)
    rows_of, columns_of = ([1 if size is None else size for size in sizes] for sizes in (rows, columns))
    untracked = [rank for rank, flag in enumerate(enabled) if not flag]
    return JointCall(joint.roots, values, axes, rows_of, columns_of, any(tracked), untracked)


def _content(value: Any) -> str:
    """Describe what must be equal in a slot on all ranks and is not in the graph: a number, or a batch shape."""
    if isinstance(value, Number):
        return f"the number {value.value!r}"
    return f"an array with the batch shape {tuple(value.shape[:-2])}" if hasattr(value, "shape") else ""


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=16).hexdigest()


def _unify_or_raise(
    gathered: Sequence[Any], own: LocalCall, sizes: dict[int, Sequence[int | None]]
) -> tuple[unify_axes.JointGraph, int]:
    """Unify calls whose digests differ, or raise an error that names the difference.

    It returns the joint graph, and the position of this rank's graph among the distinct ones.
    """
    terms, texts, contents, shown = zip(*gathered, strict=True)
    # A few operations, such as indexing the vector axis, are built otherwise for what looks like a parameter.
    advice = " If a shard has one point, say what it is with Vi or Vj." * (None in (*sizes[ROW], *sizes[COLUMN]))
    for name, first in terms[0].items():
        for rank, other in enumerate(terms):
            if other[name] != first:
                raise ValueError(
                    f"The ranks disagree on {name}: rank 0 has {first}, and rank {rank} has {other[name]}.{advice}"
                )
    distinct = tuple(dict.fromkeys(texts))
    joint = unify_axes.unify(distinct, own.roots)
    if isinstance(joint, unify_axes.Mismatch):
        rank = texts.index(distinct[joint.position])
        raise ValueError(
            f"The ranks disagree on the formula, or on the type, length or role of one of its arrays: rank 0 has "
            f"{shown[0]}, and rank {rank} has {shown[rank]}.{advice}"
        )
    positions = [distinct.index(text) for text in texts]
    for joint_input in joint.inputs:
        first = contents[0][joint_input.slots[0]]
        for rank, position in enumerate(positions):
            if (other := contents[rank][joint_input.slots[position]]) != first:
                raise ValueError(
                    f"The ranks disagree on the formula: rank 0 has {first} where rank {rank} has {other}. What "
                    "differs between ranks must be in the arrays of their rows or columns."
                )
            is_misread = joint_input.seen_as[position] == UNIFORM != joint_input.axes
            if is_misread and (points := sizes[joint_input.axes][rank]) not in (None, 1):
                raise ValueError(
                    f"Rank {rank} has a shard of {points} points, but only one point of an array "
                    "that other ranks have sharded. Expand that array to the size of the shard."
                )
    return joint, distinct.index(unify_axes.serialised(own.roots))


def _check_nothing_is_ambiguous(
    ranks: Ranks, own: LocalCall, rows: Sequence[int | None], columns: Sequence[int | None], parameters: Sequence[Any]
) -> None:
    """Raise if the result depends on whether an array of one point is a shard or a parameter.

    With one point on every rank, no rank can tell. For a row, that mostly makes no difference.
    """
    advice = "If each rank has one point, say which arrays are rows and which are columns with Vi and Vj."
    if set(columns) == {None}:
        raise ValueError(f"On no rank does the formula depend on the points that it is reduced over. {advice}")
    if own.uses_indices and set(rows) == {None}:
        raise ValueError(f"The mask needs the indices of the points that are kept, and no rank has any. {advice}")
    arrays = [value for value in parameters if not isinstance(value, Number)]
    if arrays and set(columns) <= {None, 1}:
        assert own.frame.memory is not None
        found = _digest(b"".join(own.frame.memory.on_host(array).tobytes() for array in arrays))
        is_ambiguous = any(array is guess for array in arrays for guess in own.ambiguous)
        digests, guesses = zip(*ranks.all_gather("a comparison of parameters", (found, is_ambiguous)), strict=True)
        if len(set(digests)) > 1:
            raise ValueError(f"An array that looks like a parameter differs between the ranks. {advice}")
        if any(guesses):
            raise ValueError(
                "An array of shape (..., 1, 1, D) needs a gradient, which depends on whether it is a parameter or a "
                f"shard of one point. {advice} For a parameter, write Pm(p.squeeze(-2))."
            )
