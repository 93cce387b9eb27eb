"""A formula string and its aliases, as a function from the arguments' nodes to a node."""

import difflib
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import Node
from portalazy._compiler.ir.half_types import cast_like
from portalazy._compiler.ir.promotion import cast, common_dtype, promote
from portalazy._frontend.inputs.placeholders import AXES, Placeholder
from portalazy._frontend.inputs.substitution import exact_on_integers
from portalazy._keops.grammar import Term, parse_alias, parse_formula, syntax_error
from portalazy._keops.vocabulary import OPERATIONS, number

_CATEGORIES = {"Vi": 0, "Vj": 1, "Pm": 2, "Vx": 0, "Vy": 1}
_KINDS = {"f": "a formula", "v": "a variable", "i": "an integer", "n": "a number", "l": "a list of integers"}


class Alias(NamedTuple):
    name: str | None
    variable: Placeholder


def alias(text: str, position: int) -> Alias:
    """Parse an alias. `x = Vi(3)` is the argument at `position`, and `x = Vi(0, 3)` gives its own position."""
    name, term = parse_alias(text)
    if isinstance(term, Term) and term.operands and term.name == "Var":
        return Alias(name, _variable(text, term, term.operands))
    if not (isinstance(term, Term) and term.name in _CATEGORIES and term.operands and len(term.operands) <= 2):
        offset = term.offset if isinstance(term, Term) else 0
        raise syntax_error(
            text, offset, "an alias is `name = Vi(dim)` or `name = Vi(position, dim)`, with Vi, Vj or Pm."
        )
    return Alias(name, _variable(text, term, (position, *term.operands, _CATEGORIES[term.name])[-3:]))


def _variable(text: str, term: Term, numbers: Sequence[Any]) -> Placeholder:
    if not Placeholder.fits(numbers):
        problem = "a variable has a position from 0, a length from 1, and in Var the category 0 (i), 1 (j) or 2."
        raise syntax_error(text, term.offset, problem)
    return Placeholder(*numbers)


class Expression:
    """A parsed formula string. Calling it with a node for each of its `variables` builds its graph.

    `formula.apply` caches the result, so that happens once for each set of dtypes.
    """

    def __init__(self, text: str, aliases: tuple[str, ...]) -> None:
        self._text, self._aliases = text, aliases
        declared = [alias(line, position) for position, line in enumerate(aliases)]
        self.declared = tuple(variable for _, variable in declared)
        self.named: dict[str, Placeholder] = {}
        for line, (name, variable) in zip(aliases, declared, strict=True):
            if name is not None and self.named.setdefault(name, variable) != variable:
                raise syntax_error(line, line.index(name), f"an earlier alias is called {name!r} too.")
        self._root = parse_formula(text)
        self._steps = _operands_first(self._root)
        self._leaves = {term: read for term in self._steps if (read := self._variable_of(term))}
        self.variables = tuple(dict.fromkeys(self._leaves.values()))
        # Mistakes in lengths show now, and not at the first call.
        trial = [graph.array_input(slot, "float32", v.width, AXES[v.category]) for slot, v in enumerate(self.variables)]
        self.width = self(*trial).width

    def __reduce__(self) -> tuple[Any, ...]:
        return expression, (self._text, self._aliases)

    def _variable_of(self, term: Term) -> Placeholder | None:
        if term.operands is not None:
            return _variable(self._text, term, term.operands) if term.name == "Var" else None
        if term.name not in self.named:
            known = f"The aliases are: {', '.join(self.named)}." if self.named else "There are no aliases."
            raise syntax_error(self._text, term.offset, f"{term.name!r} is not a variable. {known}")
        return self.named[term.name]

    def __call__(self, *leaves: Node) -> Node:
        """Build the graph. Any leaves beyond those of the `variables` count only towards the result's dtype."""
        dtype = common_dtype(leaves, DType.FLOAT32)
        inputs = dict(zip(self.variables, leaves, strict=False))
        nodes: dict[Term, Node] = {}
        for term in self._steps:
            node = inputs[self._leaves[term]] if term in self._leaves else self._applied(term, nodes)
            nodes[term] = node if node.dtype.is_float else cast(node, dtype)
        root = self._converted(self._root, "f", nodes)
        if root is None:
            raise syntax_error(self._text, 0, "this is not a formula.")
        # A formula of numbers and comparisons alone takes the type of the arguments.
        model = max(leaves, key=lambda leaf: leaf.dtype, default=root)
        return cast_like(promote(exact_on_integers(root), dtype), dtype, model)

    def _applied(self, term: Term, nodes: dict[Term, Node]) -> Node:
        """The node of one operation, given the `nodes` of its operands."""
        if term.name not in OPERATIONS:
            close = difflib.get_close_matches(term.name.capitalize(), OPERATIONS, 1)
            advice = f" Did you mean {close[0]}?" if close else ""
            if term.name.endswith("_Reduction"):
                advice = " Name the reduction with reduction_op."
            raise syntax_error(self._text, term.offset, f"{term.name!r} is not an operation.{advice}")
        (kinds, build), given = OPERATIONS[term.name], term.operands or ()
        fewest = sum(map(str.islower, kinds))
        if not fewest <= len(given) <= len(kinds):
            counts = " or ".join(map(str, range(fewest, len(kinds) + 1)))
            problem = f"{term.name} takes {counts} operand{'s' * (len(kinds) > 1)}, not {len(given)}."
            raise syntax_error(self._text, term.offset, problem)
        operands = []
        for position, (operand, kind) in enumerate(zip(given, kinds, strict=False), 1):
            if operand is None and kind.isupper():
                break
            operands.append(self._converted(operand, kind.lower(), nodes))
            if operands[-1] is None:
                offset = operand.offset if isinstance(operand, Term) else term.offset
                raise syntax_error(
                    self._text, offset, f"operand {position} of {term.name} must be {_KINDS[kind.lower()]}."
                )
        try:
            return build(*operands)
        except (ValueError, IndexError, TypeError, ArithmeticError) as error:
            raise syntax_error(self._text, term.offset, f"{term.name}: {error}") from None

    def _converted(self, operand: Any, kind: str, nodes: dict[Term, Node]) -> Any:
        """The operand as an operation takes it, or None if it is not of that kind, a letter of `_KINDS`."""
        if isinstance(operand, Term):
            return nodes[operand] if kind == "f" or (kind == "v" and operand in self._leaves) else None
        if isinstance(operand, tuple):
            return operand if kind == "l" and all(type(item) is int for item in operand) else None
        if operand is not None and kind == "f":
            return number(operand)
        return operand if kind == "n" or (kind == "i" and type(operand) is int) else None


@cache
def expression(text: str, aliases: tuple[str, ...]) -> Expression:
    """The one Expression for this text and these aliases. It is the key under which its graphs are cached."""
    return Expression(text, aliases)


def _operands_first(root: Any) -> list[Term]:
    """The terms of a tree, each after its operands."""
    order, stack = [], [root]
    while stack:
        term = stack.pop()
        if isinstance(term, Term):
            order.append(term)
            stack += term.operands or ()
    return order[::-1]
