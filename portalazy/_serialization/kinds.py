"""The table of kinds. Tags and field names are the format, and stay. The code around them follows the classes."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from portalazy._frontend.inputs import builtin_patterns, patterns, placeholders, reading
from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.formula import Formula, Frame
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.patterns import Condition, Pattern
from portalazy._frontend.inputs.placeholders import Placeholder, Routine
from portalazy._frontend.inputs.sparse_matrix import SparseEntries, SparseMatrix
from portalazy._frontend.linalg import systems
from portalazy._frontend.linalg.blocks import LazyBlock
from portalazy._frontend.linalg.lazy_operators import LazyOperator, LazyProduct, LazySum
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor import lazy_tensor, masking, reducing, slicing
from portalazy._keops.genred import GenericGenred, GenericKernelSolve
from portalazy._runtime.call import Memory, Number
from portalazy._runtime.strategies.explain import Explanation
from portalazy._serialization import graphs
from portalazy._serialization.stream import Data, make_picklable, proxy, register

# The values in a formula's slots.


def _slot(value: Any) -> Any:
    if isinstance(value, Pattern):
        return value
    return proxy(value, type(value) if isinstance(value, Number | Placeholder | PairArray) else np.ndarray)


def _array_fields(value: Any) -> Data:
    """What a reduction would read now, without the attributes that the front end puts on its views of tensors."""
    array = reading.current_value(value)
    may_be_a_shard = getattr(array, "_may_be_a_shard", False)
    if is_tensor(array):
        array = array.detach().requires_grad_(array.requires_grad)
    return {"values": array, "may_be_a_shard": may_be_a_shard}


def _array(values: Any, may_be_a_shard: bool) -> Any:
    if may_be_a_shard:
        values._may_be_a_shard = True
    return values


def _placeholder(position: int, width: int, category: int) -> Placeholder:
    return placeholders.placeholder(position, width, category).values[0]  # type: ignore[no-any-return]


register("array", np.ndarray, _array_fields, _array)
register("number", Number, lambda number: {"value": number.value}, Number)
register("pair_array", PairArray, lambda pairs: {"values": _slot(pairs.array)}, lambda values: PairArray(values))
register(
    "placeholder",
    Placeholder,
    lambda held: {"position": held.position, "width": held.width, "category": held.category},
    _placeholder,
)

# Lazy tensors. Inside one, `tensor_class` is the LazyTensor of its array library.


def _formula_fields(formula: Formula, tensor_class: type) -> Data:
    frame = formula.frame
    return {
        "nodes": graphs.flatten(formula.node),
        "inputs": list(map(_slot, formula.values)),
        "batch": frame.batch,
        "rows": frame.rows,
        "columns": frame.columns,
        "device": frame.memory and proxy(frame.memory, Memory, tensor_class),
        "mask": [proxy(term, Condition, tensor_class) if isinstance(term, Condition) else term for term in frame.mask],
    }


def _formula(
    nodes: Sequence[Data],
    inputs: Sequence[Any],
    batch: tuple[int, ...],
    rows: int | None,
    columns: int | None,
    device: Memory | None,
    mask: Sequence[Any],
) -> Formula:
    return Formula(graphs.unflatten(nodes).handle, tuple(inputs), Frame(batch, rows, columns, device, tuple(mask)))


def _lazy_tensor_fields(lazy: Any) -> Data:
    tensor_class = next(cls for cls in type(lazy).__mro__ if "_library" in vars(cls))
    formula = proxy(lazy._formula, Formula, tensor_class)
    return {"cls": type(lazy), "formula": formula, "backend": lazy.backend, "is_slice": lazy._is_slice}


def _lazy_tensor(cls: Any, formula: Formula, backend: str | None, is_slice: bool) -> Any:
    lazy = cls._of(formula)
    if backend is not None:
        lazy.backend = backend
    if is_slice:
        lazy._is_slice = True
    return lazy


# A device is stored as an empty array on it, so that `map_location` moves it with the other arrays.
register(
    "device",
    Memory,
    lambda memory, tensor_class: {"cls": tensor_class, "example": memory.adopt(np.empty(0, np.float32))},
    lambda cls, example: cls._library.admit(example)[2],
)
register("formula", Formula, _formula_fields, _formula)
register(
    "condition",
    Condition,
    lambda condition, tensor_class: {"formula": proxy(condition.holds, Formula, tensor_class)},
    lambda formula: Condition(formula),
)
register("lazy_tensor", Symbolic, _lazy_tensor_fields, _lazy_tensor)
register(
    "product", LazyProduct, lambda product: {"factors": list(product._parts)}, lambda factors: LazyProduct(*factors)
)
register("operator_sum", LazySum, lambda total: {"terms": list(total._parts)}, lambda terms: LazySum(*terms))
register(
    "block_operator", LazyBlock, lambda grid: {"rows": list(map(list, grid._parts))}, lambda rows: LazyBlock(*rows)
)
make_picklable(Symbolic, {"_formula", "_is_slice", "backend"})
make_picklable(LazyOperator, {"_parts", "_batch"})

# Patterns and sparse matrices.


def _named(names: str, values: Sequence[Any]) -> Data:
    return dict(zip(names.split(), values, strict=True))


def _radius(x: Any, y: Any, radius: Any) -> Pattern:
    # The constructor would read a radius that is a tensor, which torch's legacy files fill only after unpickling.
    pattern = builtin_patterns.Radius(x, y, 0)
    pattern._radius = radius
    return pattern


def _selection_fields(part: Any) -> Data:
    """`rows` and `columns` are slices or arrays of indices, into a matrix of this shape."""
    return {"shape": (part.rows.size, part.columns.size), "rows": part.rows.key, "columns": part.columns.key}


def _selected(cls: type, whole: Pattern, shape: tuple[int, int], rows: Any, columns: Any) -> Any:
    return cls(whole, slicing.Chosen(shape[0], rows), slicing.Chosen(shape[1], columns))


register(
    "band",
    builtin_patterns.Band,
    lambda band: _named("below above", band._limits),
    lambda below, above: builtin_patterns.Band(below, above),
)
register(
    "blocks",
    builtin_patterns.Blocks,
    lambda blocks: _named("row_ranges column_ranges keep", blocks._arrays),
    lambda row_ranges, column_ranges, keep: builtin_patterns.Blocks(row_ranges, column_ranges, keep),
)
register(
    "segments",
    builtin_patterns.Segments,
    lambda segments: _named("row_labels column_labels", segments._arrays),
    lambda row_labels, column_labels: builtin_patterns.Segments(row_labels, column_labels),
)
register("radius", builtin_patterns.Radius, lambda ball: _named("x y radius", (*ball._arrays, ball._radius)), _radius)
register(
    "ranges", patterns._Ranges, lambda ranges: {"arrays": list(ranges._arrays)}, lambda arrays: patterns._Ranges(arrays)
)
register(
    "dense_mask",
    patterns.DensePattern,
    lambda dense: {"keep": dense._keep, "shape": (*dense._frame.batch, *dense._frame.sizes)},
    patterns.DensePattern,
)
register("stack", patterns.Stack, lambda stack: {"parts": list(stack._parts)}, lambda parts: patterns.Stack(parts))
register("union", patterns._Union, lambda union: {"parts": list(union._parts)}, lambda parts: patterns._Union(*parts))
register(
    "intersection",
    patterns._Intersection,
    lambda intersection: {"parts": list(intersection._parts)},
    lambda parts: patterns._Intersection(*parts),
)
register(
    "complement",
    patterns._Complement,
    lambda complement: {"pattern": complement._original},
    lambda pattern: patterns._Complement(pattern),
)
register(
    "transpose",
    patterns._Transposed,
    lambda transpose: {"pattern": transpose._original},
    lambda pattern: patterns._Transposed(pattern),
)
register(
    "assigned_ranges",
    masking._Assigned,
    lambda assigned: {"pattern": assigned.pattern, "ranges": assigned.shown},
    lambda pattern, ranges: masking._Assigned(pattern, ranges),
)
register(
    "subpattern",
    slicing._Subpattern,
    lambda part: {"whole": part.whole, **_selection_fields(part)},
    partial(_selected, slicing._Subpattern),
)
# A mask that was made of a sparse matrix is loaded as one with values too, which nothing reads.
register(
    "sparse_matrix",
    patterns.SparsePattern,
    lambda sparse: {"matrix": sparse.matrix},
    lambda matrix: SparseMatrix(matrix),
)
register(
    "sparse_entries",
    SparseEntries,
    lambda sparse: {
        "indices": sparse._entry_indices,
        "values": _slot(sparse._entry_values),
        "shape": sparse._frame.sizes,
    },
    lambda indices, values, shape: SparseEntries(indices, values, shape),
)
register(
    "sparse_submatrix",
    slicing._SparseSubmatrix,
    lambda sparse: {"whole": sparse._whole, **_selection_fields(sparse._part)},
    partial(_selected, slicing._SparseSubmatrix),
)
make_picklable(
    Pattern, {"pattern", "shown", "whole", "rows", "columns", "matrix", "is_tensor", "width"}, keeps_private=False
)

# Routines.

# What a routine does when it is called: each tag's function, and the stored names of the arguments that it has already.
_OPERATIONS: dict[str, tuple[Any, str]] = {
    "reduce": (reducing._reduce_later, "operands reduction over_j k"),
    "matmul": (lazy_tensor._multiply_later, "matrix array"),
    "rmatmul": (lazy_tensor._multiply_from_left_later, "matrix array"),
    "solve": (systems._solve_later, "matrix right_side unknown is_flat"),
}


def _routine_fields(routine: Routine) -> Data:
    operation = next(tag for tag, (function, _) in _OPERATIONS.items() if function is routine.run.func)
    values = [_slot(value) if isinstance(value, Placeholder) else value for value in routine.run.args]
    given = _named(_OPERATIONS[operation][1], values)
    return {"operation": operation, "given": given, "argument_count": routine.count, "options": dict(routine.options)}


def _routine(operation: str, given: Data, argument_count: int, options: Data) -> Routine:
    function, names = _OPERATIONS[operation]
    lazy = given["operands"][0] if operation == "reduce" else given["matrix"]
    return Routine(lazy._library, partial(function, *(given[name] for name in names.split())), argument_count, options)


def _string_routine_fields(routine: Any) -> Data:
    formula = routine._expressions[0]
    return {
        "cls": type(routine),
        "formula": formula._text,
        "aliases": list(formula._aliases),
        "axis": routine.axis,
        "options": dict(routine._options),
    }


def _genred_fields(routine: GenericGenred) -> Data:
    weight = routine._expressions[1]._text if len(routine._expressions) > 1 else None
    return {
        **_string_routine_fields(routine),
        "reduction": routine.reduction_op,
        "k": routine.opt_arg,
        "weight": weight,
    }


def _genred(
    cls: Any, formula: str, aliases: list[str], axis: int, options: Data, reduction: str, k: int | None, weight: Any
) -> Any:
    routine = object.__new__(cls)  # A subclass may have another constructor.
    GenericGenred.__init__(routine, formula, aliases, reduction, axis, opt_arg=k, formula2=weight, **options)
    return routine


def _kernel_solve_fields(routine: GenericKernelSolve) -> Data:
    return {**_string_routine_fields(routine), "unknown": _slot(routine._variables[routine._unknown])}


def _kernel_solve(cls: Any, formula: str, aliases: list[str], axis: int, options: Data, unknown: Placeholder) -> Any:
    routine, alias = object.__new__(cls), f"Var({unknown.position}, {unknown.width}, {unknown.category})"
    GenericKernelSolve.__init__(routine, formula, aliases, alias, axis, **options)
    return routine


register("routine", Routine, _routine_fields, _routine)
register("genred", GenericGenred, _genred_fields, _genred)
register("kernel_solve", GenericKernelSolve, _kernel_solve_fields, _kernel_solve)
make_picklable(Routine, {"library", "run", "count", "options", "variables"})
_OF_STRING_ROUTINES = {"formula", "aliases", "axis", "nargs", "_expressions", "_options", "_variables", "_orders"}
make_picklable(GenericGenred, _OF_STRING_ROUTINES | {"reduction_op", "opt_arg", "formula2"})
make_picklable(GenericKernelSolve, _OF_STRING_ROUTINES | {"varinvpos", "_unknown"})

# Explanations. The planner's record changes between releases, so only its numbers and words are kept, by their names.


def _explanation_fields(explanation: Explanation) -> Data:
    plan = {name: value for name, value in vars(explanation.plan).items() if type(value) in (bool, int, float, str)}
    return {"device": explanation.device, "source": explanation.source, "plan": plan, "summary": repr(explanation)}


def _explanation(device: str, source: str, plan: Data, summary: str) -> Explanation:
    return Explanation(device, source, SimpleNamespace(**plan), summary)  # type: ignore[arg-type]


register("explanation", Explanation, _explanation_fields, _explanation)
make_picklable(Explanation, {field.name for field in dataclasses.fields(Explanation)})
