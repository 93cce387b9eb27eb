"""A reduction as one rank has written it, checked and laid out for comparison with those of the others."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from portalazy._compiler.functions.pair_values import pair_leaves
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import NUMBER, UNIFORM, Node
from portalazy._frontend.evaluation import reductions
from portalazy._frontend.inputs import array_cache, formula, reading
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.patterns import Condition
from portalazy._frontend.inputs.random_keys import scrambled
from portalazy._runtime.call import Memory
from portalazy.torch._autograd.fold import has_tangent
from portalazy.torch._distributed.patterns import PatternDescriber, PatternSpec
from portalazy.torch._internals import are_transforms_active, dual_level


class LocalCall(NamedTuple):
    """One rank's reduction, transposed if need be so that it runs over j."""

    shown: Formula  # The first operand as the user wrote it, for error messages.
    roots: tuple[Node, ...]  # The operands, and then the conditions.
    values: tuple[Any, ...]
    frame: Frame  # Without its mask.
    device: torch.device
    pattern_specs: list[PatternSpec]
    pattern_arrays: list[Any]  # For each pattern that has arrays: that of its rows, then that of its columns.
    uses_indices: bool  # Whether a pattern depends on the points' indices.
    is_tracked: bool
    ambiguous: list[Any]  # Tracked arrays of shape (..., 1, 1, D): parameters, or shards of one point.
    terms: dict[str, str]  # What must be equal on all ranks beside the graph, keyed by its name in errors.


def describe_local_call(
    library: Library, name: str, operands: Sequence[Formula], axis: int | None, count: int | None
) -> LocalCall:
    """Check that a group supports this reduction, and describe it for the handshake."""
    originals, operands = operands, reading.current(operands)
    ambiguous = [
        value
        for original, operand in zip(originals, operands, strict=True)
        for given, value in zip(original.values, operand.values, strict=True)
        if getattr(given, "_may_be_a_shard", False) and library.is_tracked([value])
    ]
    is_flipped = not reductions.is_over_j(name, operands, axis)
    frame = formula.share_slots(operands)[2]
    memory = frame.memory or library.default_memory()
    device = getattr(memory, "device", torch.device("cpu"))
    conditions = [term.holds for term in frame.mask if isinstance(term, Condition)]
    layouts, values, _ = formula.share_slots([*operands, *conditions])
    roots = tuple(formula.nodes_of(layouts))
    _check_supported(roots, values)
    describer = PatternDescriber()
    pattern_specs = [describer.spec(term, is_flipped) for term in frame.mask if not isinstance(term, Condition)]
    arrays = [_on_formulas_device(array, library, memory, device) for array in describer.arrays]

    leaves = [leaf.attr for leaf in graph.inputs(roots) if leaf.attr.storage != NUMBER]
    weight, number = " with a weight" * (len(operands) > 1), "" if count is None else f" with K={count}"
    terms = {
        "the reduction": f"{name} over {'i' if is_flipped else 'j'}{weight}{number}",
        "the kind of array": f"{library.name} arrays on {device.type}",
        "the dtype": " and ".join(sorted({leaf.storage for leaf in leaves})),
        "the default dtype": library.default_float().label,
        "the batch shape": str(frame.batch),
        "the mask": f"{len(conditions)} conditions and the patterns {pattern_specs}",
        "the arrays of the mask": str([(*array.shape[:-2], array.shape[-1], str(array.dtype)) for array in arrays]),
        "the sizes of the tables": str([values[leaf.slot].shape[-2] for leaf in leaves if leaf.is_table]),
    }
    if is_flipped:
        roots, frame = graph.transposed(roots), frame._replace(rows=frame.columns, columns=frame.rows)
    frame, is_tracked = frame._replace(memory=memory, mask=()), library.is_tracked(values)
    uses_indices = describer.uses_indices
    return LocalCall(
        operands[0], roots, values, frame, device, pattern_specs, arrays, uses_indices, is_tracked, ambiguous, terms
    )


def with_keys_of_rank(own: LocalCall, rank: int) -> LocalCall:
    """Give the points of each rank but the first other keys for their random numbers.

    Ranks are often seeded alike. They then draw the same keys, and all blocks of the matrix would have equal numbers.
    """
    slots = {key.attr.slot for key in _random_keys(own.roots)} if rank else ()
    values = (scrambled(value ^ rank) if slot in slots else value for slot, value in enumerate(own.values))
    return own._replace(values=tuple(values))


def _random_keys(roots: Sequence[Node]) -> list[Node]:
    return graph.inputs(node for node in graph.walk(roots) if node.op == "random_bits")


def _check_supported(roots: Sequence[Node], values: Sequence[Any]) -> None:
    if any(map(pair_leaves, roots)):
        raise NotImplementedError(
            "With group=, a formula cannot have Vij or a dense or sparse mask: those hold only the pairs of a rank's "
            "own rows and columns. Give each point its global index with Vi and Vj, and look the pair up in a table."
        )
    if any(key.axes == UNIFORM for key in _random_keys(roots)):
        raise NotImplementedError(
            "With group=, random numbers need a formula that varies with i or j: each rank would draw its own for a "
            "parameter. Drop entries of the tensor before it is made lazy, or if it is one point, write Vi or Vj."
        )
    tensors = (value for value in values if isinstance(value, Tensor))
    has_tangents = dual_level() >= 0 and any(map(has_tangent, tensors))
    if are_transforms_active() or has_tangents:
        raise NotImplementedError(
            "A reduction over a group does not work under torch.func or in forward mode. Use batch axes in place of "
            "vmap, and backward or torch.autograd.grad for derivatives of any order."
        )


def _on_formulas_device(array: Any, library: Library, memory: Memory, device: torch.device) -> Any:
    """Convert a pattern's array, which may be of either library and on any device, to match the formula's arrays."""
    if isinstance(array, Tensor) and library.name == "torch":
        return array.detach().to(device)
    return memory.adopt(array_cache.copy_on_host(array) if isinstance(array, Tensor) else np.array(array, order="C"))
