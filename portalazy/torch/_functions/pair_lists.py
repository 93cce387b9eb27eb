"""`nonzero` and `to_sparse`, in the forms that torch has."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor import pair_lists
from portalazy.torch._functions.registry import implements


class PairLists(Symbolic):
    @overload
    def nonzero(self, *, as_tuple: Literal[False] = ...) -> Tensor: ...
    @overload
    def nonzero(self, *, as_tuple: Literal[True]) -> tuple[Tensor, ...]: ...
    @overload
    def nonzero(self, *, as_tuple: bool) -> Tensor | tuple[Tensor, ...]: ...
    def nonzero(self, *, as_tuple: bool = False) -> Tensor | tuple[Tensor, ...]:
        """The indices at which `dense()` is true or not zero, in row-major order, as int64 (entries, axes of `shape`).

        Its transpose is contiguous, and is the `edge_index` of a graph. With `as_tuple`, there is a vector for each
        axis. It skips pairs as a reduction does, and its memory is proportional to the result.

        >>> from portalazy.torch import Vi, Vj
        >>> x = torch.tensor([[0.0], [1.0], [5.0]])
        >>> (Vi(x).sqdist(Vj(x)) < 2).nonzero().T.tolist()
        [[0, 0, 1, 1, 2], [0, 1, 0, 1, 2]]
        """
        indices: Tensor = pair_lists.nonzero(self)
        return indices.unbind() if as_tuple else indices.T

    def to_sparse(self) -> Tensor:
        """The pairs that the mask keeps, or without a mask the nonzeros, as a coalesced COO tensor.

        Its values are differentiable. The batch axes, i and j are its sparse axes, and a vector is a dense one.

        >>> from portalazy.torch import Vi, Vj
        >>> D_ij = Vi(torch.tensor([[0.0], [1.0]])).sqdist(Vj(torch.tensor([[1.0], [5.0]])))
        >>> D_ij.masked(D_ij < 2).to_sparse().values().tolist()
        [1.0, 0.0]
        """
        indices, values = pair_lists.entries(self)
        return torch.sparse_coo_tensor(
            indices, values.squeeze(-1), self.shape, is_coalesced=True, check_invariants=False
        )


@implements(torch.nonzero)
def nonzero(input: PairLists, *, as_tuple: bool = False) -> Any:
    return input.nonzero(as_tuple=as_tuple)


@implements("argwhere")
def argwhere(input: PairLists) -> Tensor:
    return input.nonzero()
