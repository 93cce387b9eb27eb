"""Prints a tree as indented C, in the macros that every dialect defines."""

from collections.abc import Iterator

from portalazy._compiler.codegen.tree.arrays import Array
from portalazy._compiler.codegen.tree.expr import Callee, Element, Expr, LaneCast, Part
from portalazy._compiler.codegen.tree.statements import (
    Allocate,
    Assign,
    Barrier,
    Block,
    Body,
    Decl,
    Evaluate,
    For,
    Function,
    If,
    IfDefined,
    Jump,
    Statement,
    Unroll,
)

_INDENT = "    "


def printed(body: Body, depth: int = 0) -> str:
    return "\n".join(_lines(body, _INDENT * depth))


def printed_function(function: Function) -> str:
    return f"NOINLINE void {function.name}({', '.join(function.parameters)})\n{{\n{printed(function.body, 1)}\n}}"


def text(expression: Expr) -> str:
    return "".join([part if isinstance(part, str) else _part(part) for part in expression.parts])


def line_count(body: Body) -> int:
    """The lines that the statements will take, which is how passes measure the size of code."""
    count = len(body)
    for statement in body:
        count += sum(line_count(inner) + 1 for inner in statement.bodies if inner)
        count += isinstance(statement, For) and statement.unroll is not None
    return count


def _part(part: Part) -> str:
    if isinstance(part, Element):
        return f"{part.array}[{text(part.index)}]{f'[{text(part.copy)}]' if part.copy else ''}"
    if isinstance(part, Callee):
        return part.text
    return f"({part.lane_type}*)" if isinstance(part, LaneCast) else str(part)


def _lines(body: Body, indent: str) -> Iterator[str]:
    for statement in body:
        if not statement.bodies:
            yield f"{indent}{_simple(statement)};"
        elif isinstance(statement, IfDefined):
            yield from (f"#ifdef {statement.macro}", *_lines(statement.body, indent), "#endif")
        elif isinstance(statement, If):
            yield from _branches(statement, indent)
        else:
            assert isinstance(statement, Block | For)
            if isinstance(statement, For) and statement.unroll not in (None, Unroll.AUTO):
                yield f"{indent}#pragma unroll{f' {statement.unroll}' if isinstance(statement.unroll, int) else ''}"
            yield f"{indent}{_header(statement)} {{" if isinstance(statement, For) else f"{indent}{{"
            yield from _lines(statement.body, indent + _INDENT)
            yield f"{indent}}}"


def _simple(statement: Statement) -> str:
    match statement:
        case Decl():
            each = [f"{text(name)} = {text(value)}" if value else text(name) for name, value in statement.variables]
            return f"{'const ' * statement.is_const}{statement.type} {', '.join(each)}"
        case Assign():
            return f"{text(statement.target)} {statement.operator} {text(statement.value)}"
        case Evaluate(expression):
            return text(expression)
        case Allocate(array):
            return array.declarator if array.is_private else f"{array.declarator} = {group_start(array)} + ITEM_ID"
        case Barrier():
            return "BARRIER()"
        case Jump(keyword):
            return keyword
    raise TypeError(f"Cannot print {statement}")


def group_start(array: Array) -> str:
    """The address of the first work-item's first element, for an array in local memory or in the workspace."""
    return f"{array.name}_all" if array.memory == "local" else f"(GLOBAL {array.type}*)(workspace + {array.offset})"


def _header(loop: For) -> str:
    if loop.step is None:
        return f"while ({text(loop.test)})"
    return f"for ({_simple(loop.start) if loop.start else ''}; {text(loop.test)}; {text(loop.step)})"


def _branches(branch: If, indent: str, before: str = "") -> Iterator[str]:
    test = f"RARELY({text(branch.test)})" if branch.is_rare else text(branch.test)
    yield f"{indent}{before}if ({test}) {{"
    yield from _lines(branch.body, indent + _INDENT)
    match branch.otherwise:
        case ():
            yield f"{indent}}}"
        case (If() as following,):
            yield from _branches(following, indent, "} else ")
        case otherwise:
            yield from (f"{indent}}} else {{", *_lines(otherwise, indent + _INDENT), f"{indent}}}")
