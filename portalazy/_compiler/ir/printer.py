"""Writes graphs and Programs as text, one node a line, for debugging. Nothing reads this text back."""

from collections.abc import Iterable, Iterator, Mapping

from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, NUMBER, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.program import Program, Scatter, Sink

_AXES = {UNIFORM: "", ROW: "i", COLUMN: "j", PAIR: "ij"}
_KEPT = {ROW: "for each row", COLUMN: "for each column", UNIFORM: "over all pairs"}


def graph_text(*roots: Node) -> str:
    """Each node under the roots, arguments first, with its type and the axes that it varies over."""
    return "\n".join(_node_lines(_names(roots)))


def program_text(program: Program) -> str:
    """A Program's nodes as in `graph_text`, then its conditions, and then its sinks."""
    names = _names(program.roots)
    conditions = (f"only where {names[condition]}" for condition in program.conditions)
    return "\n".join((*_node_lines(names), *conditions, *(_sink_line(sink, names) for sink in program.sinks)))


def _names(roots: Iterable[Node]) -> dict[Node, str]:
    """Nodes are numbered by position, since their handles depend on what the process built earlier."""
    return {node: f"%{number}" for number, node in enumerate(graph.walk(roots))}


def _node_lines(names: Mapping[Node, str]) -> Iterator[str]:
    for node, name in names.items():
        kind = node.dtype.label + (f"[{node.width}]" if node.width != 1 else "")
        yield f"{name:<3} = {_operation(node, names):<28} {kind:<11} {_AXES[node.axes]}".rstrip()


def _operation(node: Node, names: Mapping[Node, str]) -> str:
    if node.op == "input":
        kind = "number" if node.attr.storage == NUMBER else "table" if node.attr.is_table else "array"
        return f"{kind} in slot {node.attr.slot}"
    settings = [] if node.attr is None else [str(node.attr)]
    return f"{node.op}({', '.join([*(names[arg] for arg in node.args), *settings])})"


def _sink_line(sink: Sink, names: Mapping[Node, str]) -> str:
    if isinstance(sink, Scatter):
        return "scatter " + ", ".join(f"{names[value]} into {names[gather]}" for gather, value in sink.additions)
    values = ", ".join(names[value] for value in sink.values)
    return f"fold {values} by {type(sink.monoid).__name__}, {_KEPT[sink.keeps]}"
