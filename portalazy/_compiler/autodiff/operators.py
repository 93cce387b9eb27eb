"""Derivatives of a formula with respect to one of its variables, as formulas over the same pairs."""

import functools
from collections.abc import Callable, Iterable

from portalazy._compiler.autodiff.forward import tangents
from portalazy._compiler.autodiff.reverse import adjoints
from portalazy._compiler.ir import graph, size_limits
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import NUMBER, Leaf, Node, constant
from portalazy._compiler.ir.half_types import half_type, with_float_type
from portalazy._compiler.ir.op_facts import Kind
from portalazy._compiler.ir.op_table import op_of
from portalazy._compiler.ir.ops import add, eq
from portalazy._compiler.ir.promotion import cast, common_dtype, promote
from portalazy._compiler.ir.vector_ops import concat, expand, extract, iota, permute, reduce

# Slots that no value has, for inputs that stand in for other nodes while a derivative is taken. forward.py uses -1.
_FOR_NUMBERS, _FIRST_FOR_SCALARS = -2, -3


def grad(f: Node, variable: Node, seed: Node) -> Node:
    """`seed` times the Jacobian: a vector as long as the variable."""
    _check_length(seed, f, "grad", "the formula")
    return _with_variable_as_input(f, variable, lambda f, x: _vjp(f, x, seed), seed)


def diff(f: Node, variable: Node, direction: Node) -> Node:
    """The Jacobian times `direction`: a vector as long as the formula."""
    _check_length(direction, variable, "diff", "the variable")
    return _with_variable_as_input(f, variable, lambda f, x: _jvp(f, x, direction), direction)


def jacobian(f: Node, variable: Node) -> Node:
    """The Jacobian as a row-major matrix, with a row for each entry of the formula."""

    def by_the_shorter_side(f: Node, x: Node) -> Node:
        _check_size(f, min(f.width, x.width))
        if f.width <= x.width:
            return concat(*(_vjp(extract(f, k, 1), x, constant(1, f.dtype)) for k in range(f.width)))
        columns = concat(*(_jvp(f, x, eq(iota(x.width), k)) for k in range(x.width)))
        return permute(columns, (x.width, f.width), (1, 0))

    return _with_variable_as_input(f, variable, by_the_shorter_side)


def divergence(f: Node, variable: Node) -> Node:
    if f.width != variable.width:
        raise ValueError(f"A divergence needs a formula as long as its variable, not {f.width} and {variable.width}.")
    return _with_variable_as_input(f, variable, _jacobian_trace)


def trace(f: Node, variable: Node) -> Node:
    """The trace of a formula that is linear in the variable. The result does not read the variable's values."""
    result = divergence(f, variable)
    if not set(_leaves(variable)).isdisjoint(graph.inputs([result])):
        raise ValueError("trace_operator needs a formula that is linear in the variable. For others, use divergence.")
    return result


def laplacian(f: Node, variable: Node) -> Node:
    """The Laplacian of each entry of the formula."""
    _check_size(f, f.width)
    entries = [extract(f, k, 1) for k in range(f.width)]
    return concat(*(divergence(jacobian(entry, variable), variable) for entry in entries))


def _check_size(f: Node, derivatives: int = 1) -> None:
    """Refuse derivatives that would be too large. Each is about as large as `f`, so nested ones grow exponentially."""
    size_limits.check_operations(derivatives * len(graph.walk([f])))


def _check_length(given: Node, model: Node, name: str, described: str) -> None:
    if given.width not in (1, model.width):
        raise ValueError(f"{name} needs a number or a vector as long as {described}, {model.width}, not {given.width}.")


def _leaves(variable: Node) -> tuple[Node, ...]:
    """The input nodes of a variable: one for an array, or one for each entry of a list of numbers."""
    leaves = variable.args if variable.op == "concat" else (variable,)
    if not variable.dtype.is_float or any(leaf.op == "cast" and not leaf.args[0].dtype.is_float for leaf in leaves):
        raise TypeError("A derivative needs a variable of floats, and this one holds integers or conditions.")
    if any(leaf.op != "input" or (len(leaves) > 1 and leaf.attr.storage != NUMBER) for leaf in leaves):
        raise TypeError(
            "A derivative is taken with respect to a variable, as made by LazyTensor, Vi, Vj or Pm, "
            "and not to a formula computed from one."
        )
    return leaves


def _with_variable_as_input(f: Node, variable: Node, derive: Callable[[Node, Node], Node], *others: Node) -> Node:
    """`derive(f, x)`, where x is one array input that stands for the variable."""
    _check_size(f)
    leaves = _leaves(variable)
    typed = (f, variable, *others)
    dtype = common_dtype(typed)
    f = promote(f, dtype)
    if leaves[0].attr.storage != NUMBER:
        if any(node.op == "gather" and node.args[0] is variable for node in graph.walk([f])):
            raise ValueError("A symbolic derivative cannot reach a variable that is indexed lazily. Use autograd.")
        result = derive(f, variable)
    else:
        # Each use of a number has the type of what it meets, so they are matched by slot.
        entries = {leaf.attr.slot: k for k, leaf in enumerate(leaves)}
        uses = [leaf for leaf in graph.inputs([f]) if leaf.attr.slot in entries]
        widest = max(leaf.dtype for leaf in (variable, *uses))
        x = graph.make("input", (), widest, variable.width, Leaf(_FOR_NUMBERS, widest.label))
        (f,) = graph.substitute([f], {leaf: cast(extract(x, entries[leaf.attr.slot], 1), leaf.dtype) for leaf in uses})
        (result,) = graph.replace_inputs(
            [derive(f, x)], lambda leaf: promote(variable, leaf.dtype) if leaf.attr.slot == _FOR_NUMBERS else leaf
        )
    result, promotion_rank = promote(result, dtype), max(node.promotion_rank for node in typed)
    return (
        with_float_type(result, half, promotion_rank)
        if (half := half_type(typed))
        else cast(result, dtype, promotion_rank)
    )


def _zeros(model: Node, width: int) -> Node:
    return expand(constant(0, model.dtype), width)


def _vjp(f: Node, x: Node, seed: Node) -> Node:
    return adjoints([(f, promote(seed, f.dtype))], frozenset([x.attr.slot])).get(x) or _zeros(x, x.width)


def _jvp(f: Node, x: Node, direction: Node) -> Node:
    return tangents([f], {x: direction})[0] or _zeros(f, f.width)


def _jacobian_trace(f: Node, x: Node) -> Node:
    """The trace of the Jacobian of `f` in `x`.

    Most vector fields are entrywise in x and a few scalars, such as a distance. The Jacobian is then a diagonal plus an
    outer product for each scalar, and its trace takes O(D) operations where a sum of derivatives takes O(D^2).
    """
    active: set[Node] = set()
    for node in graph.walk([f]):
        if node is x or (node.dtype.is_float and not active.isdisjoint(node.args)):
            active.add(node)
    vectors = graph.walk([f], lambda node: node in active and node.width > 1)
    scalars = list(dict.fromkeys(arg for node in vectors for arg in node.args if arg in active and arg.width == 1))
    if x.width == 1 or len(scalars) >= x.width or any(op_of(node).kind is Kind.VECTOR for node in vectors):
        _check_size(f, x.width)
        return _sum(extract(_jvp(f, x, eq(iota(x.width), k)), k, 1) for k in range(x.width))

    stand_ins = {
        scalar: graph.array_input(_FIRST_FOR_SCALARS - k, scalar.dtype.label, 1, scalar.axes, scalar.promotion_rank)
        for k, scalar in enumerate(scalars)
    }
    entrywise, one = graph.substitute([f], stand_ins)[0], constant(1, DType.FLOAT32)
    originals = {stand_in.attr.slot: scalar for scalar, stand_in in stand_ins.items()}
    diagonal, *slopes = graph.replace_inputs(
        [_jvp(entrywise, leaf, one) for leaf in (x, *stand_ins.values())],
        lambda leaf: promote(originals[leaf.attr.slot], leaf.dtype) if leaf.attr.slot in originals else leaf,
    )
    return _sum([reduce(diagonal), *(_jvp(scalar, x, slope) for scalar, slope in zip(scalars, slopes, strict=True))])


def _sum(terms: Iterable[Node]) -> Node:
    return functools.reduce(add, terms)
