"""The values of a sparse tensor in the order of its edges, with their gradient."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch

from portalazy._runtime.call import Memory
from portalazy._runtime.launch.domain_tables import adopted
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers

_GUARDED = "portalazy.guarded"


def edge_values(matrix: torch.Tensor, structure: Edges, numbers: Integers | None, memory: Memory) -> torch.Tensor:
    """`numbers` has each stored entry's edge, unless the entries are the edges."""
    if matrix.layout is not torch.sparse_coo or matrix.is_coalesced():
        stored = matrix.values()
        _guard(stored.grad_fn)
        return by_edge(stored, structure, numbers, memory)
    values: torch.Tensor = _Coalesced.apply(matrix, structure, numbers, memory)  # type: ignore[no-untyped-call]
    _guard(values.grad_fn)
    return values


def _guard(node: Any) -> None:
    """Make a derivative of this autograd node's gradient raise, if torch would silently leave it out.

    The gradient of a sparse tensor's constructor has no history. The guard finds such nodes by following sparse
    gradients, and only in a backward pass that is recorded.
    """
    if node is not None and _GUARDED not in node.metadata:
        node.metadata[_GUARDED] = True
        node.register_hook(partial(_after_backward, [earlier for earlier, _ in node.next_functions]))


def _after_backward(earlier: Sequence[Any], gradients: Sequence[Any], adjoints: Sequence[Any]) -> Any:
    tracked = [adjoint for adjoint in adjoints if adjoint is not None and adjoint.requires_grad]
    if not tracked or not torch.is_grad_enabled():
        return None
    checked = []
    for node, gradient in zip(earlier, gradients, strict=True):
        if gradient is not None and gradient.layout is not torch.strided:
            _guard(node)
            _guard(gradient.grad_fn)
        is_cut = gradient is not None and not gradient.requires_grad
        checked.append(_NotDifferentiable.apply(gradient, *tracked) if is_cut else gradient)  # type: ignore[no-untyped-call]
    return tuple(checked)


class _NotDifferentiable(torch.autograd.Function):
    """A gradient, tied again to the adjoints that it was computed from."""

    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *adjoints: torch.Tensor) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> NoReturn:
        raise RuntimeError(
            "torch cannot differentiate twice through the making of a sparse tensor. For higher derivatives in the "
            "values, write Vij(values, indices=indices, shape=shape) in place of the sparse tensor."
        )


def by_edge(stored: torch.Tensor, structure: Edges, numbers: Integers | None, memory: Memory) -> torch.Tensor:
    if numbers is None:
        return stored
    (positions,) = adopted(structure, "numbers", memory, lambda: [numbers])
    return stored.new_zeros((structure.pairs, *stored.shape[1:])).index_add(0, positions, stored)


class _Coalesced(torch.autograd.Function):
    """`matrix.coalesce().values()`, without sorting the indices on every call."""

    @staticmethod
    def forward(ctx: Any, matrix: torch.Tensor, structure: Edges, numbers: Any, memory: Memory) -> torch.Tensor:
        ctx.structure, ctx.memory, ctx.shape = structure, memory, matrix.shape
        return by_edge(matrix._values().clone(), structure, numbers, memory)

    @staticmethod
    def backward(ctx: Any, adjoint: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        structure, memory = ctx.structure, ctx.memory
        (indices,) = adopted(structure, "indices", memory, lambda: [np.stack((structure.sources, structure.targets))])
        # The user may edit a gradient in place, so it gets indices of its own.
        gradient = torch.sparse_coo_tensor(
            indices.clone(), adjoint, ctx.shape, is_coalesced=True, check_invariants=False
        )
        return gradient, None, None, None
