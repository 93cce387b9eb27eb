"""How the helpers of `Expressions` ask it for the values of nodes, without recursion and without importing it."""

from collections.abc import Generator, Sequence
from typing import Any, Protocol, TypeVar

from portalazy._compiler.codegen.builder import Index
from portalazy._compiler.codegen.tree.arrays import Reader
from portalazy._compiler.codegen.tree.expr import Operand
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ROW, Node

_T = TypeVar("_T")
# A step yields the steps whose results it needs, and `run` keeps the stack: formulas can be deeper than Python's.
Step = Generator[Any, Any, _T]


def run(step: Step[_T]) -> _T:
    stack: list[Step[Any]] = [step]
    answer: Any = None
    while True:
        try:
            stack.append(stack[-1].send(answer))
            answer = None
        except StopIteration as finished:
            stack.pop()
            answer = finished.value
            if not stack:
                return answer  # type: ignore[no-any-return]


def varies(node: Node) -> bool:
    """Whether the node differs from row to row, and so is a vector of rows in each copy."""
    return bool(node.axes & ROW)


class Values(Protocol):
    """The interface of `Expressions` that its helpers use. That class describes the methods."""

    def operand(self, node: Node, index: Index, varying: bool) -> Step[Operand]: ...

    def array(self, node: Node, varying: bool = False) -> Step[Reader]: ...

    def computed_ahead(self, entries: Sequence[tuple[Node, int]]) -> Step[list[Reader]]: ...

    def apply(self, name: str, dtype: DType, varying: bool, *operands: Operand) -> Operand: ...

    def summands(self, node: Node, varying: bool) -> tuple[str, tuple[Node, ...]]: ...

    def add_to(self, total: Operand, sign: str, factors: Sequence[Operand], dtype: DType, varying: bool) -> Operand: ...
