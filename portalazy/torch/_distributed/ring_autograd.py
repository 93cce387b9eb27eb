"""Work that takes one trip round the ring, under autograd. The derivative of a trip is a trip, so every order works.

A trip saves only this rank's inputs. Its derivative sends the columns round again, and so keeps no other rank's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from portalazy.torch._compile.guards import untraced
from portalazy.torch._distributed.ring import Ring, layout_of

Terms = Sequence[Tensor | None]


class RingPass(ABC):
    """An input or an output that `travels` belongs to this rank's columns. Those are alike on all ranks."""

    outputs_travel: Sequence[bool]
    constant_outputs: Sequence[int] = ()
    needed_outputs: Sequence[int] = ()  # Those that `share` reads.

    def __init__(self, ring: Ring, inputs_travel: Sequence[bool], untracked: Sequence[int]) -> None:
        """`untracked` are the ranks that record no graph."""
        self.ring, self.inputs_travel, self.untracked = ring, inputs_travel, untracked
        self.number = ring.ranks.meetings

    @abstractmethod
    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """The outputs."""

    @abstractmethod
    def share(self, owner: int, inputs: Sequence[Tensor], needed: Sequence[Tensor]) -> Terms:
        """A term for each output, from the `inputs` with the columns of `owner`.

        Only its derivative counts: summed over all rows and all owners, that is the output's.
        """

    def tracked(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """`run`, with a graph even if no input of this rank needs one: the others need its columns and its rows."""
        anchor = torch.empty(0, device=self.ring.device, dtype=torch.float32, requires_grad=True)
        return _Travelling.apply(self, anchor, *inputs)  # type: ignore[no-any-return, no-untyped-call]

    def columns_of(self, inputs: Sequence[Any]) -> list[Any]:
        return [value for value, travels in zip(inputs, self.inputs_travel, strict=True) if travels]

    def with_columns(self, inputs: Sequence[Any], columns: Sequence[Any]) -> list[Any]:
        visiting = iter(columns)
        return [next(visiting) if travels else own for own, travels in zip(inputs, self.inputs_travel, strict=True)]


class _Gradient(RingPass):
    """Its inputs are the original's, then the outputs that that needs, and then the adjoints of the `seeded` ones."""

    def __init__(
        self, original: RingPass, wanted: Sequence[int], seeded: Sequence[int], untracked: Sequence[int]
    ) -> None:
        outputs = [original.outputs_travel[number] for number in (*original.needed_outputs, *seeded)]
        super().__init__(original.ring, [*original.inputs_travel, *outputs], untracked)
        self._original, self._wanted, self._seeded = original, wanted, seeded
        self.outputs_travel = [original.inputs_travel[number] for number in wanted]

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        wanted = [(inputs[number], self.inputs_travel[number]) for number in self._wanted]
        kept: dict[int, Tensor] = {}

        def visit(owner: int, columns: Sequence[Tensor]) -> Terms:
            terms = self.share(owner, self.with_columns(inputs, columns), ())
            for number, (term, (like, travels)) in enumerate(zip(terms, wanted, strict=True)):
                if not travels:
                    if number not in kept:
                        kept[number] = like.new_zeros(like.shape, dtype=_summed_in(like))
                    if term is not None:
                        kept[number] += term
            return [term for term, travels in zip(terms, self.outputs_travel, strict=True) if travels]

        sums = [layout_of(like, _summed_in(like)) for like, travels in wanted if travels]
        returned = iter(self.ring.circulate(visit, self.columns_of(inputs), sums))
        return [next(returned) if travels else kept[number] for number, travels in enumerate(self.outputs_travel)]

    def share(self, owner: int, inputs: Sequence[Tensor], needed: Sequence[Tensor]) -> Terms:
        count, first_adjoint = len(self._original.inputs_travel), len(inputs) - len(self._seeded)

        def seeded_shares(given: Sequence[Tensor]) -> Terms:
            terms = self._original.share(owner, given, inputs[count:first_adjoint])
            return [terms[number] for number in self._seeded]

        return _pulled_back(seeded_shares, inputs[:count], self._wanted, inputs[first_adjoint:])


def _summed_in(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _pulled_back(
    function: Callable[[Sequence[Tensor]], Terms],
    inputs: Sequence[Tensor],
    wanted: Sequence[int],
    adjoints: Sequence[Tensor],
) -> Terms:
    keeps_graph, given = torch.is_grad_enabled(), list(inputs)
    with torch.enable_grad():
        for number in wanted:  # New tensors, through which nothing else depends on the inputs.
            tensor = inputs[number]
            given[number] = tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
        pairs = zip(function(given) if wanted else [None] * len(adjoints), adjoints, strict=True)
    live = [(term, adjoint.to(term.dtype)) for term, adjoint in pairs if term is not None and term.requires_grad]
    if not live:
        return [None] * len(wanted)
    terms, seeds = zip(*live, strict=True)
    return torch.autograd.grad(terms, [given[k] for k in wanted], seeds, create_graph=keeps_graph, allow_unused=True)


def _union(own: Sequence[bool], travel: Sequence[bool], told: Sequence[Sequence[bool]]) -> list[int]:
    """The positions that this rank has marked or, of those that travel, that any has. `told` lists only those."""
    by_any = map(any, zip(*told, strict=True))
    return [
        k for k, (marked, travels) in enumerate(zip(own, travel, strict=True)) if (travels and next(by_any)) or marked
    ]


class _Travelling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, trip: RingPass, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = trip.run([tensor.detach() for tensor in inputs])
        ctx.trip, ctx.layouts = trip, [(output.shape, output.dtype) for output in outputs]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[number] for number in trip.constant_outputs))
        ctx.save_for_backward(*inputs, *(outputs[number] for number in trip.needed_outputs))
        return tuple(outputs)

    @staticmethod
    @untraced
    def backward(ctx: Any, *adjoints: Tensor | None) -> tuple[Tensor | None, ...]:
        trip: RingPass = ctx.trip
        if trip.untracked:
            raise RuntimeError(
                f"This gradient needs every rank, but rank {trip.untracked[0]} recorded no graph: it ran under "
                "no_grad or inference_mode, or differentiated without create_graph."
            )
        needs, given = ctx.needs_input_grad[2:], [adjoint is not None for adjoint in adjoints]
        with trip.ring.ranks.together():
            saved = ctx.saved_tensors
            if any(adjoint is not None and _is_mapped(adjoint) for adjoint in adjoints):
                raise NotImplementedError("A reduction over a group takes one gradient at a time, not a batch of them.")
            for_columns = [flag for flag, travels in zip(given, trip.outputs_travel, strict=True) if travels]
            facts = trip.columns_of(needs), for_columns, torch.is_grad_enabled()
            told = trip.ring.ranks.meet(f"the gradient of what began at the group's meeting {trip.number}", facts)
        wanted = _union(needs, trip.inputs_travel, [each[0] for each in told])
        seeded = _union(given, trip.outputs_travel, [each[1] for each in told])
        seeds = [
            torch.zeros(ctx.layouts[k][0], dtype=ctx.layouts[k][1], device=trip.ring.device) if seed is None else seed
            for k, seed in enumerate(adjoints)
            if k in seeded
        ]
        gradient = _Gradient(trip, wanted, seeded, [rank for rank, each in enumerate(told) if not each[2]])
        found = dict(zip(wanted, gradient.tracked([*saved, *seeds]), strict=True))
        return None, None, *(found[number] if needed else None for number, needed in enumerate(needs))


def _is_mapped(tensor: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._are_functorch_transforms_active()
