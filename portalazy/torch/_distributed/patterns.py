"""Builds a mask over all ranks' points from the pattern that each rank has given for its own shards.

A band counts in global indices. The labels of segments and the points of a radius are sharded like any other array. The
other patterns list local pairs, and say nothing of this rank's rows with another's columns, so they are refused.
"""

from collections.abc import Sequence
from typing import Any

from portalazy._frontend.inputs import patterns
from portalazy._frontend.inputs.builtin_patterns import Band, Radius, Segments
from portalazy._frontend.inputs.patterns import Pattern
from portalazy._frontend.tensor.masking import _Assigned

# A pattern's class, and then its settings or its parts. It holds no array, so that the ranks can compare it.
PatternSpec = tuple[Any, ...]

_COMPOUNDS = {"not": patterns._Complement, "and": patterns._Intersection, "or": patterns._Union}


class PatternDescriber:
    """Splits patterns into their specs, which the ranks compare, and their arrays, which are sharded."""

    def __init__(self) -> None:
        self.arrays: list[Any] = []  # For each pattern that has any, that of the rows and that of the columns.
        self.uses_indices = False
        self._done: dict[tuple[Pattern, bool], PatternSpec] = {}

    def spec(self, pattern: Pattern, is_flipped: bool) -> PatternSpec:
        if (pattern, is_flipped) not in self._done:
            self._done[pattern, is_flipped] = self._new_spec(pattern, is_flipped)
        return self._done[pattern, is_flipped]

    def _new_spec(self, pattern: Pattern, is_flipped: bool) -> PatternSpec:
        order = slice(None, None, -1 if is_flipped else 1)
        match pattern:
            case Band():
                self.uses_indices = True
                return "band", *pattern._limits[order]
            case Segments():
                self.arrays += [labels[..., None] for labels in pattern._arrays[order]]
                return "segments", len(self.arrays) - 2
            case Radius():
                self.arrays += pattern._arrays[order]
                return "radius", len(self.arrays) - 2, pattern._checked_radius()
            case _Assigned():
                return self.spec(pattern.pattern, is_flipped)
            case patterns._Transposed():
                return self.spec(pattern._original, not is_flipped)
            case patterns._Complement():
                return "not", self.spec(pattern._original, is_flipped)
            case patterns._Compound() | patterns.Stack():
                kind = next((name for name, known in _COMPOUNDS.items() if type(pattern) is known), "stack")
                return kind, *(self.spec(part, is_flipped) for part in pattern._parts)
        raise NotImplementedError(
            "With group=, a mask cannot be ranges, blocks, a sparse matrix or a slice of a pattern: those name only "
            "the pairs of a rank's own rows and columns. Use a lazy condition, or band, causal, segments or radius. "
            "A boolean row or column must be on the formula's device, and joined to the whole pattern by `&`."
        )


def pattern_for_block(spec: PatternSpec, arrays: Sequence[Any], offset: int) -> Pattern:
    """Rebuild a pattern for one block of rows and columns.

    `offset` is the global index of the block's first column minus that of its first row.
    """
    kind, *parts = spec
    if kind == "band":
        return Band(parts[0] + offset, parts[1] - offset)
    if kind == "segments":
        return Segments(arrays[parts[0]][..., 0], arrays[parts[0] + 1][..., 0])
    if kind == "radius":
        return Radius(arrays[parts[0]], arrays[parts[0] + 1], parts[1])
    made = {part: pattern_for_block(part, arrays, offset) for part in dict.fromkeys(parts)}
    operands = [made[part] for part in parts]
    return patterns.Stack(operands) if kind == "stack" else _COMPOUNDS[kind](*operands)
