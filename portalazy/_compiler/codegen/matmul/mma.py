"""One step of a matrix product on NVIDIA's tensor cores. The macros and functions are in helpers/tensor_cores.mako.

A warp takes a block of 32 x 32 results, as 2 x 4 instructions of 16 x 8. Lane 4 * g + q holds `sums[i]`, for
i = 16 * m + 4 * n + 2 * h + c, at row 16 * m + 8 * h + g and column 8 * n + 2 * q + c of the block.
"""

from typing import Literal, NamedTuple

from portalazy._compiler.codegen.matmul.staging import unrolled_loop
from portalazy._compiler.codegen.tree.expr import Operand
from portalazy._compiler.codegen.tree.statements import Code, assign, constants, evaluate, variables

# How a factor reaches the tensor cores: with its own bits, rounded to TF32, or as a high and a low part in TF32.
Encoding = Literal["stored", "rounded", "split"]


class MmaScheme(NamedTuple):
    """The instructions that make up one product."""

    instruction: str
    rows: Encoding
    columns: Encoding
    passes: tuple[tuple[int, int], ...]  # A part of the row and of the column (0 is high), the smallest products first.
    is_chained: bool  # Whether the sums of all steps stay inside the tensor cores.

    def step(self, left: Operand, right: Operand) -> Code:
        """Add eight words of each factor to `sums`. `left` is a row's word `r`, and `right` word `h` of block `n`."""
        products = [evaluate(f"mma_{self.instruction}(c, a[{a}] + 4 * m, b[{b}])") for a, b in self.passes]
        multiply: Code
        if self.is_chained:
            multiply = variables("float*", c="sums + 16 * m + 4 * n"), products
        else:
            add_up = unrolled_loop("i", 4, assign("sums[16 * m + 4 * n + i]", "c[i]", "+="))
            multiply = variables("float", ("c[4]", "{0}")), products, add_up
        columns = unrolled_loop("h", 2, _encoded(right, self.columns, "b[0][h]", "b[1][h]"))
        return (
            variables("uint", ("a[2][8]", None), ("b[2][2]", None)),
            unrolled_loop("r", 8, _encoded(left, self.rows, "a[0][r]", "a[1][r]")),
            unrolled_loop("n", 4, columns, unrolled_loop("m", 2, multiply)),
        )


def _encoded(value: Operand, encoding: Encoding, high: str, low: str) -> Code:
    function = {"stored": "__float_as_int", "rounded": "round_tf32", "split": "high_tf32"}[encoding]
    rest = assign(low, f"low_tf32(value, {high})") if encoding == "split" else None
    return constants("float", value=value), assign(high, f"{function}(value)"), rest
