"""Finds the parts of a kernel that can have a pole or a sharp peak elsewhere than where its two points meet."""

from enum import Enum, auto

from portalazy._compiler.analysis.kernel_points import MARKERS
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of

_COPIES = MARKERS | {"neg", "extract", "concat", "expand", "cast"}
_BOUNDED = frozenset({"sin", "cos", "tanh", "sigmoid", "erf", "atan"})


class _Form(Enum):
    POINT = auto()  # One point's coordinates, each times a factor.
    OFFSET = auto()  # The same of `x - y`.
    RADIAL = auto()  # A function of the sizes of such offsets.
    CROSSING = auto()  # The same, if it is a difference or a wave, and so may pass through 0 at any distance.
    OTHER = auto()


def off_centre(kernels: Node, x: Node, y: Node) -> list[Node]:
    """The quotients, roots, exponentials and the like that read more than the offset `x - y` and its size.

    Periodic, shifted and mirrored kernels have some. So has a ring, such as `exp(-(r - 1) ** 2)`.
    """
    forms: dict[Node, _Form] = {}
    found = []
    for node in graph.walk([kernels], lambda node: bool(node.axes)):
        forms[node] = _form(node, [forms[arg] for arg in node.args if arg.axes], x, y)
        operands = node.args[1:] if node.op == "div" else node.args
        can_peak = op_of(node).kind is Kind.REAL and node.op not in _BOUNDED
        harmless = {None, _Form.OFFSET, _Form.RADIAL, _Form.CROSSING if node.op == "exp" else None}
        if can_peak and not harmless.issuperset(map(forms.get, operands)):
            found.append(node)
    return found


def _form(node: Node, operands: list[_Form], x: Node, y: Node) -> _Form:
    """`operands` has the forms of those that depend on a point."""
    forms = set(operands)
    if not forms:
        return _Form.POINT
    is_scaled = len(operands) == 1 and (node.op == "mul" or (node.op == "div" and not node.args[1].axes))
    if len(forms) == 1 and (is_scaled or node.op in _COPIES):
        return operands[0]
    if forms == {_Form.RADIAL}:
        return _Form.CROSSING if node.op in ("sub", "sin", "cos", "remainder") else _Form.RADIAL
    if forms == {_Form.OFFSET} and node.op in ("square", "abs", "hypot", "mul"):
        return _Form.RADIAL
    if forms == {_Form.POINT} and node.op == "sub" and x.width == y.width:
        row, column = sorted(node.args, key=lambda arg: arg.axes)
        if (row.axes, column.axes) == (ROW, COLUMN) and row is graph.substitute([column], {y: x})[0]:
            return _Form.OFFSET
    return _Form.OTHER
