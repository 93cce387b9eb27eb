"""A mask over all ranks' points, from the pattern that each rank has given for its own shards.

A band counts in global indices. The labels of segments and the points of a radius are sharded like any other array.
The other patterns list local pairs, and say nothing of this rank's rows with another's columns.
"""

from collections.abc import Sequence
from typing import Any

from portalazy._frontend.inputs import patterns
from portalazy._frontend.inputs.builtin_patterns import Band, Radius, Segments
from portalazy._frontend.inputs.patterns import Pattern
from portalazy._frontend.tensor.masking import _Assigned

# A pattern's class, and then its settings or its parts. It holds no array, so that the ranks can compare it.
Outline = tuple[Any, ...]

_COMPOUNDS = {"not": patterns._Complement, "and": patterns._Intersection, "or": patterns._Union}


class Outliner:
    def __init__(self) -> None:
        self.arrays: list[Any] = []  # For each pattern that has any, that of the rows and that of the columns.
        self.counts_points = False
        self._done: dict[tuple[Pattern, bool], Outline] = {}

    def outline(self, pattern: Pattern, is_flipped: bool) -> Outline:
        if (pattern, is_flipped) not in self._done:
            self._done[pattern, is_flipped] = self._made(pattern, is_flipped)
        return self._done[pattern, is_flipped]

    def _made(self, pattern: Pattern, is_flipped: bool) -> Outline:
        order = slice(None, None, -1 if is_flipped else 1)
        match pattern:
            case Band():
                self.counts_points = True
                return "band", *pattern._limits[order]
            case Segments():
                self.arrays += [labels[:, None] for labels in pattern._arrays[order]]
                return "segments", len(self.arrays) - 2
            case Radius():
                self.arrays += pattern._arrays[order]
                return "radius", len(self.arrays) - 2, pattern._checked_radius()
            case _Assigned():
                return self.outline(pattern.pattern, is_flipped)
            case patterns._Transposed():
                return self.outline(pattern._original, not is_flipped)
            case patterns._Complement():
                return "not", self.outline(pattern._original, is_flipped)
            case patterns._Compound() | patterns.Stack():
                kind = next((name for name, known in _COMPOUNDS.items() if type(pattern) is known), "stack")
                return kind, *(self.outline(part, is_flipped) for part in pattern._parts)
        raise NotImplementedError(
            "With group=, a mask cannot be ranges, blocks, a sparse matrix or a slice of a pattern: those name only "
            "the pairs of a rank's own rows and columns. Use a lazy condition, or band, causal, segments or radius."
        )


def placed(outline: Outline, arrays: Sequence[Any], lead: int) -> Pattern:
    """The pattern for some rows and columns, of which the first column's index is `lead` above the first row's."""
    kind, *parts = outline
    if kind == "band":
        return Band(parts[0] + lead, parts[1] - lead)
    if kind == "segments":
        return Segments(arrays[parts[0]][:, 0], arrays[parts[0] + 1][:, 0])
    if kind == "radius":
        return Radius(arrays[parts[0]], arrays[parts[0] + 1], parts[1])
    made = {part: placed(part, arrays, lead) for part in dict.fromkeys(parts)}
    operands = [made[part] for part in parts]
    return patterns.Stack(operands) if kind == "stack" else _COMPOUNDS[kind](*operands)
