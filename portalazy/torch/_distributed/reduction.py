"""Reduces this rank's rows over the columns of all ranks.

Each rank's columns make one ordinary call, which returns the monoid's unfinished state. The monoid's own kernel merges
those states.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from portalazy._compiler.functions.pair_values import ALWAYS
from portalazy._compiler.ir.graph import COLUMN
from portalazy._compiler.ir.monoids import TopK
from portalazy._compiler.ir.program import Fold, program
from portalazy._frontend.evaluation import at_pairs, hoisted, reductions
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.patterns import Condition
from portalazy._runtime.call import Call, Number
from portalazy._runtime.devices import explicit
from portalazy._runtime.partition import merge_states
from portalazy.torch._autograd.fold import DeviceUsed, OpaqueCall, gradients_of
from portalazy.torch._compile.boundary import untraced
from portalazy.torch._distributed.collectives import Ranks
from portalazy.torch._distributed.handshake import JointCall, handshake
from portalazy.torch._distributed.local_call import LocalCall, describe_local_call, with_keys_of_rank
from portalazy.torch._distributed.patterns import pattern_for_block
from portalazy.torch._distributed.ring import Ring
from portalazy.torch._distributed.ring_autograd import RingPass, Terms


def evaluate_on_ring(
    group: Any, library: Library, name: str, operands: Sequence[Formula], axis: int | None, count: int | None
) -> reductions.Folded:
    """With `group` given, the `reductions.Evaluator` that folds over the columns of all its ranks."""
    ranks, own = Ranks(group), describe_local_call(library, name, operands, axis, count)
    own = with_keys_of_rank(own, ranks.rank)
    joint = handshake(ranks, own)
    inputs, circulating = _inputs(own, joint)
    ring = Ring(ranks, joint.rows, joint.columns, own.device)
    ring_pass = _Reduction(ring, circulating, own, joint, library, name, len(operands), count)
    with torch.set_grad_enabled(joint.is_tracked and torch.is_grad_enabled()):
        results = ring_pass.tracked(inputs) if joint.is_tracked else ring_pass.run(inputs)
    return results, ring_pass.fold, ring_pass.half_type, sum(ring.columns)


def _inputs(own: LocalCall, joint: JointCall) -> tuple[list[Any], list[bool]]:
    """The inputs of the ring pass: the formula's arrays and then its patterns', and whether each circulates."""
    read = [slot for slot, value in enumerate(joint.values) if not isinstance(value, Number)]
    # One that has dropped out of the formula still gets its gradient of zeros.
    unread = [value for value in own.values if isinstance(value, Tensor) and id(value) not in map(id, joint.values)]
    circulating = [joint.axes[slot] == COLUMN for slot in read] + [False, True] * (len(own.pattern_arrays) // 2)
    return [*(joint.values[slot] for slot in read), *own.pattern_arrays, *unread], circulating + [False] * len(unread)


class _Reduction(RingPass):
    """The ring pass of a reduction. It holds no array: autograd does, and frees them after the backward pass."""

    fold: Fold
    half_type: str | None

    def __init__(
        self,
        ring: Ring,
        circulating: Sequence[bool],
        own: LocalCall,
        joint: JointCall,
        library: Library,
        name: str,
        operands: int,
        count: int | None,
    ) -> None:
        super().__init__(ring, circulating, joint.untracked)
        self._library, self._name, self._count, self._device = library, name, count, explicit.selected()
        self._operands, self._conditions = joint.roots[:operands], joint.roots[operands:]
        self._numbers = [value if isinstance(value, Number) else None for value in joint.values]
        self._frame, self._pattern_specs = own.frame, own.pattern_specs
        self._devices: dict[int, DeviceUsed] = {}
        self._is_tracked = joint.is_tracked

    def _block(self, owner: int, inputs: Sequence[Any]) -> tuple[Call, hoisted.Values]:
        """The call for this rank's rows and the columns of `owner`, which are among the `inputs`."""
        arrays, library, ring = iter(inputs), self._library, self.ring
        values = tuple([number or next(arrays) for number in self._numbers])
        frame = self._frame._replace(columns=ring.columns[owner])
        of_patterns, offset = list(arrays), ring.first_columns[owner] - ring.first_row
        mask: list[Any] = [Condition(Formula(root.handle, values, frame)) for root in self._conditions]
        frame = frame._replace(
            mask=(*mask, *(pattern_for_block(spec, of_patterns, offset) for spec in self._pattern_specs))
        )
        operands = [Formula(root.handle, values, frame) for root in self._operands]
        over_j, among = len(frame.batch) + 1, ring.first_columns[-1]
        call, values, _ = reductions.request(library, self._name, operands, over_j, self._count, among)
        self.half_type = call.program.half_type
        # Layers of one column are computed here, and not by its owner, so that their weights' gradients stay local.
        # The forward pass does not track its inputs, but must hoist what the backward pass does, to get the same bits.
        call = call._replace(device=self._device)
        return hoisted.compute_differentiably(library, call, values, self._is_tracked)

    def run(self, inputs: Sequence[Any]) -> Sequence[Any]:
        is_numpy = self._library.name == "numpy"
        state: list[Any] = []

        def visit(owner: int, columns: Sequence[Tensor]) -> Terms:
            arrays = [tensor.numpy() for tensor in columns] if is_numpy else columns
            call, values = self._block(owner, self.with_columns(inputs, arrays))
            if isinstance(call.program.folds[0].monoid, TopK):
                call, values = hoisted.compute_by_cost(self._library, call, values, self._library.fold)
            device = self._devices[owner] = DeviceUsed()
            found: Sequence[Any] = OpaqueCall(
                call._replace(program=merge_states.unfinished(call.program)), device
            ).launch(values)
            if not state:
                self._learn_outputs(call.program.folds[0])
            found = merge_states.renumbered(self.fold, found, self.ring.first_columns[owner])
            state[:] = (
                self._merged(merge_states.unfinished(program(self.fold)).folds[0], [state, found]) if state else found
            )
            return ()

        shard = self.columns_of(inputs)
        self.ring.circulate(visit, [torch.from_numpy(np.array(array)) for array in shard] if is_numpy else shard)
        return state if self.fold.results == self.fold.state else self._merged(self.fold, [state])

    def _learn_outputs(self, fold: Fold) -> None:
        """Record the fold and what RingPass needs to know of its outputs, once the first block has built it."""
        fields, is_selection = list(enumerate(fold.results)), isinstance(fold.monoid, TopK)
        self.fold = fold
        self.circulating_outputs = [False] * len(fields)
        self.constant_outputs = [
            k for k, field in fields if not (field.dtype.is_float and (is_selection or field.differentiable))
        ]
        self.needed_outputs = [1] if is_selection else [k for k, field in fields if field.needed_for_gradient]

    def _merged(self, fold: Fold, states: Sequence[Sequence[Any]]) -> list[Any]:
        frame = self._frame
        backend: Any = self._devices[self.ring.ranks.rank].backend
        assert frame.memory is not None
        return merge_states.merged(fold, states, (*frame.batch, frame.sizes[0]), frame.memory, backend)

    def block_terms(self, owner: int, inputs: Sequence[Tensor], needed: Sequence[Tensor]) -> Terms:
        if not self.ring.columns[owner]:
            return [None] * len(self.circulating_outputs)
        call, values = self._block(owner, inputs)
        if isinstance(self.fold.monoid, TopK):
            call = call._replace(policy=self._devices[owner].policy)
            return self._at_winners(call, values, needed[0] - self.ring.first_columns[owner]), None
        found = dict(zip(self.needed_outputs, needed, strict=True))
        results = [found.get(number) for number in range(len(self.circulating_outputs))]
        opaque = OpaqueCall(call, self._devices[owner])
        return _AlreadyReduced.apply(opaque, results, *values)  # type: ignore[no-any-return, no-untyped-call]

    def _at_winners(self, call: Call, values: Sequence[Any], winners: Tensor) -> Any:
        """The formula at those of the winners that are among the call's columns, and 0 at the others."""
        winners = winners.where((winners >= 0) & (winners < call.columns), -1)
        if not call.is_masked:  # Only a masked call expects slots without a winner.
            call = call._replace(program=program(*call.program.sinks, conditions=(ALWAYS,)))
        zero = winners.new_zeros((), dtype=getattr(torch, self.fold.dtype.label))
        return at_pairs.at_winners(self._library, call, values, zero, winners)


class _AlreadyReduced(torch.autograd.Function):
    """Stands for the call over one rank's columns in the backward pass, and launches nothing forward.

    The gradient of that call needs only the results over all the columns, which are known.
    """

    @staticmethod
    def forward(ctx: Any, opaque: OpaqueCall, results: Sequence[Tensor | None], *values: Any) -> tuple[Tensor, ...]:
        ctx.opaque, ctx.values = opaque, [*values, *results]
        ctx.set_materialize_grads(False)
        call, (fold,) = opaque.call, opaque.call.program.folds
        memory: Any = call.memory
        zero = torch.zeros((), dtype=getattr(torch, fold.dtype.label), device=memory.device)
        return tuple(map(zero.expand, fold.result_shapes(call.batch, call.rows, call.columns)))

    @staticmethod
    @untraced
    def backward(ctx: Any, *adjoints: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *gradients_of(ctx.opaque, ctx.values, ctx.needs_input_grad[2:], adjoints)
