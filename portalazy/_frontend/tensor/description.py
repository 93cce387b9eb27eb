"""Writes a formula as a short expression, for `repr` and for error messages."""

from portalazy._compiler.functions.bitwise import unchecked
from portalazy._compiler.functions.divisions import is_checked_divisor
from portalazy._compiler.ir.graph import NUMBER, Node
from portalazy._frontend.inputs.formula import Formula
from portalazy._runtime.call import Number

_SIGNS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "lt": "<",
    "le": "<=",
    "eq": "==",
    "ne": "!=",
    "and": "&",
    "or": "|",
    "bitand": "&",
    "bitor": "|",
    "bitxor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
}
_SILENT = ("cast", "expand", "exact", "rounded")
_NAMES = ("p{}", "x{}_i", "y{}_j", "w{}_ij")
_MOST_NODES, _MOST_ARGUMENTS = 30, 4


def described(formula: Formula) -> str:
    """The formula as text. Its deepest parts are replaced by `...` until it is short."""
    depth = next(
        (depth for depth in range(1, _MOST_NODES) if _size(formula.node, depth + 1) > _MOST_NODES), _MOST_NODES
    )
    return _text(formula, formula.node, depth, is_operand=False)


def _shown(node: Node) -> tuple[Node, ...]:
    """The arguments of a node that its text shows."""
    if node.op == "check":
        return node.args[2:3]
    return node.args[: 1 + len(node.args) // 2] if node.op == "gather" else node.args[:_MOST_ARGUMENTS]


def _size(node: Node, depth: int) -> int:
    return 1 + sum(_size(arg, depth - 1) for arg in _shown(node) if depth)


def _text(formula: Formula, node: Node, depth: int, is_operand: bool) -> str:
    if node.op == "input":
        value = formula.values[node.attr.slot]
        if node.attr.storage == NUMBER and isinstance(value, Number):
            return f"{value.value:g}"
        name = _NAMES[node.axes].format(node.attr.slot)
        return name.replace("ij", "ji") if node.attr.is_flipped else name
    if node.op == "constant":
        return f"{float(node.attr):g}"
    if not depth:
        return "..."
    if node.op == "random_bits":
        return "random_bits()"
    if node.op in (*_SILENT, "check") or is_checked_divisor(node) or unchecked(node) is not node:
        return _text(formula, _shown(node)[0], depth - 1, is_operand)
    is_operator = node.op in (*_SIGNS, "neg", "extract")
    parts = [_text(formula, arg, depth - 1, is_operator) for arg in _shown(node)]
    if node.op in _SIGNS:
        text = f" {_SIGNS[node.op]} ".join(parts)
        return f"({text})" if is_operand else text
    if node.op == "neg":
        return f"-{parts[0]}"
    if node.op == "extract":
        return f"{parts[0]}[{node.attr}:{node.attr + node.width}]"
    if node.op == "gather":
        return f"{parts[0]}[{', '.join(parts[1:])}]"
    name = {"add": "sum", "minimum": "min", "maximum": "max"}[node.attr] if node.op == "reduce" else node.op
    return f"{name}({', '.join(parts + ['...'] * (len(node.args) > len(parts)))})"
