"""Reads the values of a sparse tensor in the order of its edges, differentiably."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from portalazy._runtime.call import Memory
from portalazy._runtime.launch.domain_tables import adopted
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers
from portalazy.torch._internals import uncoalesced_values

_GUARDED = "portalazy.guarded"


def edge_values(matrix: torch.Tensor, structure: Edges, entry_edges: Integers | None, memory: Memory) -> torch.Tensor:
    """Return one value for each edge of `structure`.

    `entry_edges` gives the edge of each stored entry. It is None if the entries are already the edges, in order.
    """
    if matrix.layout is not torch.sparse_coo or matrix.is_coalesced():
        stored = matrix.values()
        _guard(stored.grad_fn)
        return by_edge(stored, structure, entry_edges, memory)
    values: torch.Tensor = _Coalesced.apply(matrix, structure, entry_edges, memory)  # type: ignore[no-untyped-call]
    _guard(values.grad_fn)
    return values


def _guard(node: Any) -> None:
    """Make a second derivative through this autograd node raise, where torch would silently drop it.

    The gradient of a sparse tensor's constructor has no history. A hook finds such nodes by following sparse gradients
    back, and acts only in a backward pass with `create_graph=True`.
    """
    if node is not None and _GUARDED not in node.metadata:
        node.metadata[_GUARDED] = True
        node.register_hook(partial(_after_backward, [earlier for earlier, _ in node.next_functions]))


def _after_backward(earlier: Sequence[Any], gradients: Sequence[Any], adjoints: Sequence[Any]) -> Any:
    """The hook of `_guard`. It guards the `earlier` nodes in turn, and marks each gradient that lost its history."""
    tracked = [adjoint for adjoint in adjoints if adjoint is not None and adjoint.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        return None
    checked = []
    for node, gradient in zip(earlier, gradients, strict=True):
        if gradient is not None and gradient.layout is not torch.strided:
            _guard(node)
            _guard(gradient.grad_fn)
        has_lost_history = gradient is not None and not gradient.requires_grad
        checked.append(_NotDifferentiable.apply(gradient, *tracked) if has_lost_history else gradient)  # type: ignore[no-untyped-call]
    return tuple(checked)


class _NotDifferentiable(torch.autograd.Function):
    """Links a gradient to the adjoints that it was computed from, and raises if it is differentiated."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *adjoints: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "torch cannot differentiate twice through the making of a sparse tensor. For higher derivatives in the "
            "values, write Vij(values, indices=indices, shape=shape) in place of the sparse tensor."
        )


def by_edge(stored: torch.Tensor, structure: Edges, entry_edges: Integers | None, memory: Memory) -> torch.Tensor:
    """Put stored entries in the order of the edges, adding up those of the same edge."""
    if entry_edges is None:
        return stored
    (positions,) = adopted(structure, "numbers", memory, lambda: [entry_edges])
    return stored.new_zeros((structure.pairs, *stored.shape[1:])).index_add(0, positions, stored)


class _Coalesced(torch.autograd.Function):
    """`matrix.coalesce().values()`, without sorting the indices on every call."""

    @staticmethod
    def forward(ctx: Any, matrix: torch.Tensor, structure: Edges, entry_edges: Any, memory: Memory) -> torch.Tensor:
        ctx.structure, ctx.memory, ctx.shape = structure, memory, matrix.shape
        return by_edge(uncoalesced_values(matrix).clone(), structure, entry_edges, memory)

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        structure, memory = ctx.structure, ctx.memory
        (indices,) = adopted(structure, "indices", memory, lambda: [np.stack((structure.sources, structure.targets))])
        # The user may edit a gradient in place, so it gets indices of its own.
        gradient = torch.sparse_coo_tensor(
            indices.clone(), adjoint, ctx.shape, is_coalesced=True, check_invariants=False
        )
        return gradient, None, None, None
