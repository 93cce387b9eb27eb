"""How a row tile walks its domain: which ranges of columns it visits, and which of their pairs exist.

To add a kind of domain, subclass `DomainWalk`, list it in `_WALKS`, and name its tables in `signature.DOMAIN_TABLES`.
The walk of a tree also consults the sinks, and is in tree_walk.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Protocol

from portalazy._compiler.codegen.builder import KernelBuilder, SpecialCase
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.tree.expr import Operand, added, c
from portalazy._compiler.codegen.tree.statements import Code, constants, for_, variables
from portalazy._compiler.codegen.values import Values, run
from portalazy._compiler.ir.domains import FULL_RANGE, Walk
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, UNIFORM, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.tensor_layers import TensorLayersPlan


class VisitColumns(Protocol):
    def __call__(self, start: Operand, end: Operand, *, each_tile: Code = None, is_one_tile: bool = False) -> Code:
        """The loops that feed the columns from `start` to `end` to every sink. `each_tile` runs first in each tile.

        `is_one_tile` takes only the first tile, and leaves it to the walk to pause a resumable kernel.
        """


class DomainWalk(ABC):
    def __init__(self, code: KernelBuilder) -> None:
        self.code, self.plan = code, code.plan

    @abstractmethod
    def visit(self, columns: VisitColumns) -> Code:
        """The code that takes `row_tile` through its columns between `first_column` and `end_column`."""

    def pair_exists(self) -> Operand | None:
        """Emit the test of whether each row has the current column. None says that every visited pair exists."""
        return None

    def ensures(self, condition: Node, program: Program, values: Values) -> bool:
        """Arrange, if the walk can, to visit only the pairs that meet one of the Program's conditions."""
        return False

    def watch(self, contexts: Sequence[FoldContext]) -> Code:
        """Meet the folds, once they have their state. Returns the code to run after each tile, before they close it."""
        return None

    def batch_offsets(self, entry: str) -> list[tuple[str, str]]:
        """For a domain with batch axes: its tables, each with the offset at which the batch entry `entry` starts."""
        return []


class _Dense(DomainWalk):
    def visit(self, columns: VisitColumns) -> Code:
        return columns("first_column", "end_column")


class _BlockSparse(DomainWalk):
    """Each row tile has a list of column ranges, with a bit for each pair: see `TileLists`."""

    def visit(self, columns: VisitColumns) -> Code:
        own_word = f"ITEM_ID * {self.plan.bits_per_item} / 32"
        words = f"all_words + range[2] + (tile_start - range[0]) * word_step + {own_word}"
        return for_(
            "number",
            "lists[2 * row_tile]",
            "lists[2 * row_tile + 1]",
            variables("GLOBAL const i64*", range="ranges + 4 * number"),
            constants("i64", range_start="range[0] > first_column ? range[0] : first_column"),
            constants("i64", range_end="range[1] < end_column ? range[1] : end_column"),
            constants("int", word_step="(int)range[3]"),
            columns("range_start", "range_end", each_tile=variables("GLOBAL const int*", words=words)),
            type="i64",
        )

    def pair_exists(self) -> Operand:
        """Each row's bit lies in the column's `words` where `Plan.row_bits` says."""
        code, plan, kind = self.code, self.plan, self.code.type(DType.BOOL, True)
        shift = f"(ITEM_ID * {plan.bits_per_item} % 32)" if plan.group_size > 1 else "0"
        code.emit(code.scopes[UNIFORM], constants("int", is_full=0))
        code.special_cases["range"] = SpecialCase(f"range[2] == {FULL_RANGE}", constants("int", is_full=1))
        for copy in range(plan.unroll):
            word, first = divmod(copy * plan.lanes, 32)
            bits = ", ".join(f"(int)({hex(1 << (first + lane))}u << {shift})" for lane in range(plan.lanes))
            code.emit(code.scopes[UNIFORM], constants(kind, (f"bits_{copy}", f"({kind})({bits})")))
            is_set = c("(({})(words[{}]) & {}) != 0", kind, added("t * word_step", word), f"bits_{copy}")
            exists = c("is_full ? {} : {}", code.literal(1, DType.BOOL, True), is_set)
            code.emit(code.scopes[COLUMN], constants(kind, (f"in_tile_{copy}", exists)))
        return "in_tile_@"

    def batch_offsets(self, entry: str) -> list[tuple[str, str]]:
        height = self.plan.rows_per_group
        return [("lists", f"{entry} * ((rows + {height - 1}) / {height} * 2)")]


class _Edges(DomainWalk):
    """Each row has a list of edges, and "column" `j` is step `j` of every list: see `by_step` in _sparsity."""

    _end: Operand = "first_steps[row_tile + 1] - first_steps[row_tile]"  # That of the tile's longest list.

    def ensures(self, condition: Node, program: Program, values: Values) -> bool:
        """A work-item with one row stops at the end of its own list, unless others need it to stay.

        A compiler then has no branch around each edge, and starts the loads of several edges together.
        """
        is_edge = condition.op == "lt" and condition.args[0].op == "step"
        works_together = program.has_totals or isinstance(self.plan, TensorLayersPlan)
        if not is_edge or self.plan.lanes * self.plan.unroll > 1 or works_together:
            return False
        (length,) = self.code.copies(run(values.operand(condition.args[1], 0, varying=True)))
        self._end = c(
            "(uint){}", length
        )  # It is stored in 32 bits. Without a sign, its tiles take fewer steps to find.
        return True

    def visit(self, columns: VisitColumns) -> Code:
        start = f"first_steps[row_tile] * {self.plan.rows_per_group} + (uint)ITEM_ID * {self.plan.lanes}"
        return (
            constants("i64", end_step=self._end),
            variables("GLOBAL const int*", targets=f"all_targets + {start}"),
            variables("GLOBAL const int*", numbers=f"all_numbers + {start}"),
            columns(0, "end_step"),
        )


_WALKS: Mapping[Walk, type[DomainWalk]] = {"dense": _Dense, "block_sparse": _BlockSparse, "edges": _Edges}


def walk_for(code: KernelBuilder) -> DomainWalk:
    return _WALKS[code.plan.walk](code)
