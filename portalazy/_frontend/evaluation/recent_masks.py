"""Remembers the Calls of masked reductions, so that a mask is planned only once.

A plan depends on the user's arrays only through their `MaskReading`, which is taken anew for every reduction. A Call is
remembered if each of its slots has one of the formulas' values, or the values of a sparse matrix. That leaves out those
that need a dense `Vij`, or a structure as a condition.
"""

import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from typing import Any, NamedTuple

from portalazy import _memo
from portalazy._compiler.analysis.zero_support import sign_of
from portalazy._frontend.evaluation.mask_planning import MaskReading
from portalazy._frontend.inputs.formula import Formula, share_slots
from portalazy._frontend.inputs.patterns import Condition
from portalazy._frontend.inputs.sparse_matrix import SparseMatrix
from portalazy._runtime.call import Call, Number

# A Call belongs to its mask's first structure, and is freed with it. A mask of conditions alone has no such owner.
_BY_STRUCTURE = _memo.by_owner()
_WITHOUT_STRUCTURE = _memo.bounded(256)


class _Remembered(NamedTuple):
    call: Call  # Without its domain.
    # Weak, since the domain may be the structure that owns this entry, which would then never be freed.
    domain: Callable[[], Any] | None
    sources: tuple[int, ...]  # For each slot, the position of its value among `MaskedCall._sources`.


class MaskedCall:
    """One masked reduction, which may `recall` the Call of an equal one, or else `remember` its own.

    `key` has everything that the Call depends on, apart from the mask and the `Vij` values.
    """

    def __init__(self, key: Hashable, operands: Sequence[Formula], mask: Sequence[Any], read: MaskReading) -> None:
        formulas = list(operands)
        for term in mask:
            if type(term) is Condition:
                formulas.append(term.holds)
        layouts, values, _ = share_slots(formulas)
        structures = list(read.structures)
        facts: list[Hashable] = []
        self._sources = [None, *values]
        if read.matrices:
            for edges, entries in read.matrices.values():
                structures.append(edges)
                self._sources.append(entries)
                facts.append((entries.dtype, entries.shape[-1]))
            # Where a formula is zero depends on the signs of its numbers, and on which slots share a matrix.
            positions = dict(zip(read.matrices, count()))
            for value in values:
                if type(value) is Number:
                    facts.append(sign_of(value.value))
                else:
                    facts.append(positions.get(value.identity) if SparseMatrix in type(value).__mro__ else None)
        self._key = key, layouts, len(values), len(read.structures), *facts, *map(weakref.ref, structures[1:])
        self._recent: _memo.Bounded = _WITHOUT_STRUCTURE
        if structures:
            self._recent = _BY_STRUCTURE.get(structures[0]) or _BY_STRUCTURE.setdefault(structures[0], _memo.Bounded())

    def recall(self) -> tuple[Call, tuple[Any, ...]] | None:
        """The Call and the values of its slots, if they are remembered."""
        found = self._recent.get(self._key)
        if found is None:
            return None
        call, find_domain, sources = found
        if find_domain is not None:
            if (domain := find_domain()) is None:
                return None
            call = call._replace(domain=domain)
        return call, tuple(map(self._sources.__getitem__, sources))

    def remember(self, call: Call, values: Sequence[Any]) -> None:
        positions = {id(source): position for position, source in enumerate(self._sources)}
        # If one array is in two places, nothing tells which of them a slot took it from.
        if len(positions) == len(self._sources) and all(id(value) in positions for value in values):
            sources = tuple(positions[id(value)] for value in values)
            domain = None if call.domain is None else weakref.ref(call.domain)
            self._recent.store(self._key, _Remembered(call._replace(domain=None), domain, sources))
