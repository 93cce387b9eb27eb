"""Ring passes under autograd. The derivative of a ring pass is another ring pass, so every order works.

A ring pass saves only this rank's inputs. Its derivative sends the columns round again, and so stores no other rank's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from portalazy.torch._compile.boundary import untraced
from portalazy.torch._distributed.ring import Ring, layout_of
from portalazy.torch._internals import are_transforms_active, is_legacy_batched

Terms = Sequence[Tensor | None]


class RingPass(ABC):
    """A computation in which every rank's columns visit every rank once.

    An input or an output circulates if it belongs to this rank's columns. Which ones do is the same on all ranks.
    """

    circulating_outputs: Sequence[bool]
    constant_outputs: Sequence[int] = ()
    needed_outputs: Sequence[int] = ()  # Those that `block_terms` reads.

    def __init__(self, ring: Ring, circulating_inputs: Sequence[bool], untracked: Sequence[int]) -> None:
        """`untracked` are the ranks that record no graph."""
        self.ring, self.circulating_inputs, self.untracked = ring, circulating_inputs, untracked
        self.number = ring.ranks.rounds

    @abstractmethod
    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Go round the ring and return the outputs, without recording a graph."""

    @abstractmethod
    def block_terms(self, owner: int, inputs: Sequence[Tensor], needed: Sequence[Tensor]) -> Terms:
        """A term for each output, from this rank's rows and the columns of `owner`, which are among the `inputs`.

        Only the terms' derivatives count: summed over all ranks' rows and all owners, they are the outputs'
        derivatives.
        """

    def tracked(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """`run` under autograd. It records a graph even if no input of this rank needs a gradient.

        The gradients of the other ranks still need this rank's columns and rows.
        """
        anchor = torch.empty(0, device=self.ring.device, dtype=torch.float32, requires_grad=True)
        return _RingFunction.apply(self, anchor, *inputs)  # type: ignore[no-any-return, no-untyped-call]

    def columns_of(self, inputs: Sequence[Any]) -> list[Any]:
        return [value for value, circulates in zip(inputs, self.circulating_inputs, strict=True) if circulates]

    def with_columns(self, inputs: Sequence[Any], columns: Sequence[Any]) -> list[Any]:
        visiting = iter(columns)
        return [
            next(visiting) if circulates else own
            for own, circulates in zip(inputs, self.circulating_inputs, strict=True)
        ]


class _Gradient(RingPass):
    """The backward ring pass of another.

    Its inputs are the original's inputs, then the original's needed outputs, and then the adjoints of its `seeded`
    outputs.
    """

    def __init__(
        self, original: RingPass, wanted: Sequence[int], seeded: Sequence[int], untracked: Sequence[int]
    ) -> None:
        outputs = [original.circulating_outputs[number] for number in (*original.needed_outputs, *seeded)]
        super().__init__(original.ring, [*original.circulating_inputs, *outputs], untracked)
        self._original, self._wanted, self._seeded = original, wanted, seeded
        self.circulating_outputs = [original.circulating_inputs[number] for number in wanted]

    def run(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        wanted = [(inputs[number], self.circulating_inputs[number]) for number in self._wanted]
        kept: dict[int, Tensor] = {}

        def visit(owner: int, columns: Sequence[Tensor]) -> Terms:
            terms = self.block_terms(owner, self.with_columns(inputs, columns), ())
            for number, (term, (like, circulates)) in enumerate(zip(terms, wanted, strict=True)):
                if not circulates:
                    if number not in kept:
                        kept[number] = like.new_zeros(like.shape, dtype=_summed_in(like))
                    if term is not None:
                        kept[number] += term
            return [term for term, circulates in zip(terms, self.circulating_outputs, strict=True) if circulates]

        sums = [layout_of(like, _summed_in(like)) for like, circulates in wanted if circulates]
        returned = iter(self.ring.circulate(visit, self.columns_of(inputs), sums))
        return [
            next(returned) if circulates else kept[number] for number, circulates in enumerate(self.circulating_outputs)
        ]

    def block_terms(self, owner: int, inputs: Sequence[Tensor], needed: Sequence[Tensor]) -> Terms:
        count, first_adjoint = len(self._original.circulating_inputs), len(inputs) - len(self._seeded)

        def seeded_terms(given: Sequence[Tensor]) -> Terms:
            terms = self._original.block_terms(owner, given, inputs[count:first_adjoint])
            return [terms[number] for number in self._seeded]

        return _vjp(seeded_terms, inputs[:count], self._wanted, inputs[first_adjoint:])


def _summed_in(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _vjp(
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


def _union(own: Sequence[bool], circulating: Sequence[bool], gathered: Sequence[Sequence[bool]]) -> list[int]:
    """The positions that this rank has marked, and the circulating ones that any rank has.

    `gathered` has each rank's marks for the circulating positions alone.
    """
    by_any = map(any, zip(*gathered, strict=True))
    return [
        k
        for k, (marked, circulates) in enumerate(zip(own, circulating, strict=True))
        if (circulates and next(by_any)) or marked
    ]


class _RingFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ring_pass: RingPass, anchor: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        outputs = ring_pass.run([tensor.detach() for tensor in inputs])
        ctx.ring_pass, ctx.layouts = ring_pass, [(output.shape, output.dtype) for output in outputs]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[number] for number in ring_pass.constant_outputs))
        ctx.save_for_backward(*inputs, *(outputs[number] for number in ring_pass.needed_outputs))
        return tuple(outputs)

    @staticmethod
    @untraced
    def backward(ctx: Any, *adjoints: Tensor | None) -> tuple[Tensor | None, ...]:
        ring_pass: RingPass = ctx.ring_pass
        if ring_pass.untracked:
            raise RuntimeError(
                f"This gradient needs every rank, but rank {ring_pass.untracked[0]} recorded no graph: it ran under "
                "no_grad or inference_mode, or differentiated without create_graph."
            )
        needs, given = ctx.needs_input_grad[2:], [adjoint is not None for adjoint in adjoints]
        with ring_pass.ring.ranks.sharing_errors():
            saved = ctx.saved_tensors
            if any(adjoint is not None and _is_vmapped(adjoint) for adjoint in adjoints):
                raise NotImplementedError("A reduction over a group takes one gradient at a time, not a batch of them.")
            for_columns = [
                flag for flag, circulates in zip(given, ring_pass.circulating_outputs, strict=True) if circulates
            ]
            facts = ring_pass.columns_of(needs), for_columns, torch.is_grad_enabled()
            gathered = ring_pass.ring.ranks.all_gather(
                f"the gradient of the reduction that began in the group's round {ring_pass.number}", facts
            )
        wanted = _union(needs, ring_pass.circulating_inputs, [each[0] for each in gathered])
        seeded = _union(given, ring_pass.circulating_outputs, [each[1] for each in gathered])
        seeds = [
            torch.zeros(ctx.layouts[k][0], dtype=ctx.layouts[k][1], device=ring_pass.ring.device)
            if seed is None
            else seed
            for k, seed in enumerate(adjoints)
            if k in seeded
        ]
        gradient = _Gradient(ring_pass, wanted, seeded, [rank for rank, each in enumerate(gathered) if not each[2]])
        found = dict(zip(wanted, gradient.tracked([*saved, *seeds]), strict=True))
        return None, None, *(found[number] if needed else None for number, needed in enumerate(needs))


def _is_vmapped(tensor: Tensor) -> bool:
    return bool(is_legacy_batched(tensor) or are_transforms_active())
