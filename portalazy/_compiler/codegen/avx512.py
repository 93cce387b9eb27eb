"""C for the AVX-512 instructions that the math library uses, as calls to clang's built-ins.

A vector may fill part of a register, or two of them. Every lane count takes the same instructions, so that a value does
not depend on the plan.
"""

from dataclasses import dataclass

from portalazy._compiler.ir.dtypes import DType

_ESTIMATES = ("rsqrt14", "rcp14")  # They have no rounding mode.
_CURRENT_ROUNDING = 4
# `vfixupimm` has a table with four bits for each class of number.
_CLASSES = {"zero": 2, "minus_infinity": 4, "infinity": 5}
_REPLACEMENTS = {"same": 1, "zero": 8}


@dataclass(frozen=True)
class Avx512:
    dtype: DType
    lanes: int

    def registers(self, *names: str) -> str:
        """Declare variables that are both a vector, `name.all`, and the registers that hold it."""
        types = f"typedef {self.dtype.c_name()} part __attribute__((ext_vector_type({self._part_lanes})));"
        union = f"union {{ part part[{self._parts}]; {self.dtype.c_name(self.lanes)} all; }}"
        return f"{types}\n    {union} {', '.join(f'{name} = {{{{(part)0}}}}' for name in names)};"

    def apply(self, result: str, instruction: str, *operands: str | int) -> str:
        """`result = instruction(*operands)`, for variables of `registers` and immediate numbers."""
        return self._call(result, instruction, (*operands, result))

    def replace_special(self, result: str, tested: str, **replacements: str) -> str:
        """Overwrite the lanes in which `tested` is zero or infinite, with zero or with the `same` value as it has."""
        table = sum(_REPLACEMENTS[value] << 4 * _CLASSES[kind] for kind, value in replacements.items())
        integer = "long" if self.dtype.size == 8 else "int"
        tables = f"({integer} __attribute__((ext_vector_type({self._part_lanes})))){table:#x}"
        return self._call(result, "fixupimm", (result, tested, tables, 0))

    @property
    def _part_lanes(self) -> int:
        return min(max(self.lanes * self.dtype.size, 16), 64) // self.dtype.size

    @property
    def _parts(self) -> int:
        return max(self.lanes // self._part_lanes, 1)

    def _call(self, result: str, instruction: str, operands: tuple[str | int, ...]) -> str:
        bits = 8 * self._part_lanes * self.dtype.size
        builtin = f"__builtin_ia32_{instruction}p{'d' if self.dtype.size == 8 else 's'}{bits}_mask"
        ending = f"-1, {_CURRENT_ROUNDING}" if bits == 512 and instruction not in _ESTIMATES else "-1"  # All lanes.
        lines = []
        for index in range(self._parts):
            texts = (f"{each}.part[{index}]" if str(each).isidentifier() else str(each) for each in operands)
            lines.append(f"{result}.part[{index}] = {builtin}({', '.join(texts)}, {ending});")
        return "\n    ".join(lines)
