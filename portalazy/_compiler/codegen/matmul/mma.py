"""One step of a matrix product on NVIDIA's tensor cores. The macros and functions are in helpers/tensor_cores.mako.

A warp takes a block of 32 x 32 results, as 2 x 4 instructions of 16 x 8. Lane 4 * g + q holds `sums[i]`, for
i = 16 * m + 4 * n + 2 * h + c, at row 16 * m + 8 * h + g and column 8 * n + 2 * q + c of the block.
"""

from typing import Literal, NamedTuple

from portalazy._compiler.analysis.bilinear import stored_half
from portalazy._compiler.codegen.matmul.staging import unrolled_loop
from portalazy._compiler.codegen.tree.expr import Operand
from portalazy._compiler.codegen.tree.statements import Code, assign, constants, evaluate, variables
from portalazy._compiler.ir.graph import Node

LARGEST_PRODUCT = "1e30f"  # A result below this has not overflowed on the way.

# How a factor reaches the tensor cores: with its own bits, rounded to TF32, or as a high and a low part in TF32.
Encoding = Literal["stored", "rounded", "split"]


class MmaScheme(NamedTuple):
    """The instructions that make up one product."""

    instruction: str
    rows: Encoding
    columns: Encoding
    passes: tuple[tuple[int, int], ...]  # A part of the row and of the column (0 is high), the smallest products first.
    is_chained: bool  # Whether the sums of all steps stay inside the tensor cores.

    def step(self, left: Operand, right: Operand, blocks: int = 4) -> Code:
        """Add eight words of each factor to `sums`. `left` is a row's word `r`, and `right` word `h` of block `n`.

        With fewer than four `blocks` of eight columns, `sums` has `4 * blocks` values for each `m`.
        """
        products = [evaluate(f"mma_{self.instruction}(c, a[{a}] + 4 * m, b[{b}])") for a, b in self.passes]
        multiply: Code
        if self.is_chained:
            multiply = variables("float*", c=f"sums + {4 * blocks} * m + 4 * n"), products
        else:
            add_up = unrolled_loop("i", 4, assign(f"sums[{4 * blocks} * m + 4 * n + i]", "c[i]", "+="))
            multiply = variables("float", ("c[4]", "{0}")), products, add_up
        columns = unrolled_loop("h", 2, _encoded(right, self.columns, "b[0][h]", "b[1][h]"))
        return (
            variables("uint", ("a[2][8]", None), ("b[2][2]", None)),
            unrolled_loop("r", 8, _encoded(left, self.rows, "a[0][r]", "a[1][r]")),
            unrolled_loop("n", blocks, columns, unrolled_loop("m", 2, multiply)),
        )


def encoding(factor: Node | None, tf32: bool) -> Encoding:
    """How a factor becomes TF32. A `factor` of None stands for a value that the kernel has computed.

    A stored float16 or bfloat16 fits TF32 exactly. Any other value is split in two, or rounded if the user allows it.
    """
    return "stored" if factor and stored_half(factor) else "rounded" if tf32 else "split"


def scheme(rows: Encoding, columns: Encoding, is_row_first: bool = True) -> MmaScheme:
    """Choose the instructions for a product of two factors in TF32.

    Their order follows the formula and not the axes, so that a transposed kernel gives the same bits.
    """
    rests = [(1, 0)] * (rows == "split") + [(0, 1)] * (columns == "split")
    passes = (*(rests if is_row_first else reversed(rests)), (0, 0))
    return MmaScheme("tf32", rows, columns, passes, "rounded" in (rows, columns))


def empty_sums(blocks: int) -> Code:
    """Declare `sums`. They start from -0, since adding to that takes no instruction."""
    count = 8 * blocks
    return variables("float", (f"sums[{count}]", None)), unrolled_loop("i", count, assign("sums[i]", "-0.0f"))


def _encoded(value: Operand, encoding: Encoding, high: str, low: str) -> Code:
    function = {"stored": "__float_as_int", "rounded": "round_tf32", "split": "high_tf32"}[encoding]
    rest = assign(low, f"low_tf32(value, {high})") if encoding == "split" else None
    return constants("float", value=value), assign(high, f"{function}(value)"), rest
