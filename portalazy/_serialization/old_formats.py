"""Reads formats 1 and 2, in which a stream names our modules, classes and attributes as they were then.

The old modules are made on demand, when a stream imports one. They hold records in place of the old classes. A record
only collects what the stream gives it, turns that into the data of format 3, and becomes what `load` makes of it.
Format 1 differs from 2 only in that integer divisors have no check for 0.

Six names in these streams are in modules that still exist, so they get no record and must stay where they are:
`_runtime.call.Number`, `_keops.strings.expression`, `numpy._library._MEMORY` and `NumpyLibrary`, and
`torch._library._memory_of` and `TorchLibrary`. If such a module goes, give it a row in `_MODULES`.
"""

import sys
from abc import ABC
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Generic

from portalazy._compiler.functions import divisions
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.inputs.array_types import Array
from portalazy._frontend.inputs.clusters import swap_axes
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.patterns import Pattern
from portalazy._frontend.inputs.resident import resident
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor.lookup import lookup
from portalazy._keops.genred import GenericGenred, GenericKernelSolve
from portalazy._keops.reduction_names import KeopsLazyTensor
from portalazy._runtime.call import Number
from portalazy._runtime.devices.discovery import devices
from portalazy._runtime.devices.explicit import use
from portalazy._serialization.stream import Data, load


def _load(kind: str, **fields: Any) -> Any:
    return load(3, {"kind": kind, **fields})


class _Object:
    """The record of an ordinary object."""

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Tuple(tuple[Any, ...]):
    """The record of a named tuple."""

    kind: str
    names: Sequence[str]
    defaults: Data  # For the last fields, which the earliest streams lack.

    def __new__(cls, *values: Any) -> "_Tuple":
        return super().__new__(cls, values)

    def fields(self) -> Data:
        return self.defaults | dict(zip(self.names, self, strict=False))


def _named_tuple(kind: str, names: str, **defaults: Any) -> type:
    return type(kind, (_Tuple,), {"kind": kind, "names": [*names.split(), *defaults], "defaults": defaults})


def _migrate(target: Any, state: Data, kind: str, fields: Callable[[Data], Data]) -> None:
    """Give `target` the class and the attributes of the loaded object, since the stream has it in use already.

    `fields` pops from `state` all that was ours. What it leaves is a user's.
    """
    state = dict(state)
    loaded = _load(kind, **fields(state))
    target.__class__ = type(loaded)
    vars(target).update(vars(loaded), **state)


def _record(kind: str, fields: Callable[[Data], Data], derived: str = "", base: type = object) -> type:
    """A record class. `derived` names the old attributes that format 3 works out again."""

    def set_state(self: Any, state: Data) -> None:
        _migrate(self, _without(state, derived), kind, fields)

    return type(kind, (base,), {"__setstate__": set_state})


def _pattern(kind: str, fields: Callable[[Data], Data], derived: str = "_frame") -> type:
    """Python lets an object change its class only if the two classes have a like base, and that of Pattern is ABC."""
    return _record(kind, fields, derived, ABC)


class _LikeOperator(Generic[Array]):
    """The base of a product's record. It must be like that of LazyOperator, for the same reason."""


def _without(state: Data, names: str) -> Data:
    return {name: value for name, value in state.items() if name not in names.split()}


def _renamed(**old_names: str) -> Callable[[Data], Data]:
    return lambda state: {new: state.pop(old) for new, old in old_names.items()}


def _unpacked(old_name: str, names: str) -> Callable[[Data], Data]:
    return lambda state: dict(zip(names.split(), state.pop(old_name), strict=True))


# Formulas and lazy tensors.


def _formula(version: int, rows: Sequence[tuple[Any, ...]], values: Sequence[Any], frame: _Tuple) -> Any:
    nodes = [
        {
            "op": op,
            "args": args,
            "dtype": dtype,
            "width": width,
            "setting": {"kind": attr.kind, **attr.fields()} if isinstance(attr, _Tuple) else attr,
            "axes": ("", "i", "j", "ij")[axes],
            "promotes_as": ("number", "0-d array", "array")[rank],
        }
        for op, args, dtype, width, attr, axes, rank in rows
    ]
    formula = _load("formula", nodes=nodes, inputs=list(map(_input, values)), **frame.fields())
    return _with_checked_divisors(formula) if version == 1 else formula


def _input(value: Any) -> Any:
    """In format 2, a tensor carries the attributes that the front end had put on it."""
    attributes = getattr(value, "__dict__", {})
    attributes.pop("_anchor", None)
    return _load("array", values=value, may_be_a_shard=True) if attributes.pop("_may_be_a_shard", False) else value


def _with_checked_divisors(formula: Formula) -> Formula:
    def checked(node: Node, args: tuple[Node, ...]) -> Node:
        if node.op in ("remainder", "fmod") and not _is_nonzero_number(args[1], formula.values):
            args = args[0], divisions.checked_divisor(args[1])
        return graph.with_args(node, args)

    return formula._replace(handle=graph.rewrite([formula.node], checked)[0].handle)


def _is_nonzero_number(node: Node, values: Sequence[Any]) -> bool:
    leaf = node.args[0] if node.op == "abs" else node  # `fmod` divides by the absolute value.
    return leaf.op == "input" and isinstance(value := values[leaf.attr.slot], Number) and value.value != 0


def _lazy_tensor(cls: type, formula: Formula) -> Any:
    return _load("lazy_tensor", cls=cls, formula=formula, backend=None, is_slice=False)


def _lazy_tensor_fields(state: Data) -> Data:
    backend, is_slice = state.pop("backend", None), state.pop("_is_slice", False)
    return {"formula": state.pop("_formula"), "backend": backend, "is_slice": is_slice}


# Patterns.


def _radius_fields(state: Data) -> Data:
    return {**_unpacked("_arrays", "x y")(state), "radius": state.pop("_radius")}


def _subpattern_fields(state: Data) -> Data:
    (height, rows), (width, columns) = state.pop("rows"), state.pop("columns")
    return {"whole": state.pop("whole"), "shape": (height, width), "rows": rows, "columns": columns}


def _sparse_submatrix_fields(state: Data) -> Data:
    """Its `_part` has become a subpattern by now, whose fields have the same names."""
    _, (_, data), *_ = state.pop("_part").__reduce_ex__(2)
    return {**_without(data, "kind"), "whole": state.pop("_whole")}


def _sparse_entries_fields(state: Data) -> Data:
    frame = state.pop("_frame")
    return {"indices": state.pop("_indices"), "values": _input(state.pop("_values")), "shape": frame[1:3]}


# Routines and explanations.


def _operation(tag: str, names: str) -> type:
    """The record of the function in a routine's `partial`, which has to be callable. Its arguments have these names."""
    return type(tag, (), {"tag": tag, "names": names.split()})


def _routine_fields(state: Data) -> Data:
    run = state.pop("run")
    given = dict(zip(run.func.names, run.args, strict=True))
    return {"operation": run.func.tag, "given": given, **_renamed(argument_count="count", options="options")(state)}


def _string_routine_fields(state: Data) -> Data:
    formula = state.pop("_expressions")[0]
    return {"formula": formula._text, "aliases": formula._aliases, **_renamed(axis="axis", options="_options")(state)}


def _genred_fields(state: Data) -> Data:
    weight = next((part._text for part in state["_expressions"][1:]), None)
    return {**_string_routine_fields(state), **_renamed(reduction="reduction_op", k="opt_arg")(state), "weight": weight}


def _kernel_solve_fields(state: Data) -> Data:
    return {**_string_routine_fields(state), "unknown": state.pop("_variables")[state.pop("_unknown")]}


def _explanation_fields(state: Data) -> Data:
    plan = {name: value for name, value in state.pop("plan").state.items() if type(value) in (bool, int, float, str)}
    return {**_renamed(device="device", source="source", summary="_summary")(state), "plan": plan}


def _read_old_state(cls: Any, kind: str, fields: Callable[[Data], Data], sign: str, derived: str = "") -> None:
    """For a public class, which old streams name itself. Only an old state has the key `sign`."""

    def set_state(self: Any, state: Data) -> None:
        if sign in state:
            _migrate(self, _without(state, derived), kind, lambda rest: {"cls": type(self), **fields(rest)})
        else:
            vars(self).update(state)

    cls.__setstate__ = set_state


_DERIVED = "formula aliases nargs _orders"
_read_old_state(Symbolic, "lazy_tensor", _lazy_tensor_fields, "_formula")
_read_old_state(GenericGenred, "genred", _genred_fields, "_expressions", f"{_DERIVED} formula2 _variables")
_read_old_state(GenericKernelSolve, "kernel_solve", _kernel_solve_fields, "_expressions", f"{_DERIVED} varinvpos")

_MODULES: dict[str, Data] = {
    "_frontend.pickling": {"readable": int, "restored": _formula, "lazy_tensor": _lazy_tensor},
    "_frontend.formula": {"Frame": _named_tuple("frame", "batch rows columns device", mask=())},
    "_compiler.graph": {
        "Leaf": _named_tuple("input", "slot storage placement", is_table=False, is_sparse=False, is_transposed=False),
        "Node": _Object,
    },
    "_compiler.vectors": {
        "Product": _named_tuple("matmul", "rows inner columns left_transposed right_transposed"),
        "Permutation": _named_tuple("permutation", "shape order"),
    },
    "_compiler.recurrences": {
        "Warp": _named_tuple("soft_dtw", "rows columns keeps_table"),
        "Sweep": _named_tuple("linear_recurrence", "length offsets is_backward"),
    },
    "_frontend.stored": {"PairArray": _record("pair_array", lambda state: {"values": _input(state.pop("array"))})},
    "_frontend.masking": {
        "Condition": _record("condition", _renamed(formula="holds")),
        "Masking": KeopsLazyTensor,
        "_Assigned": _pattern("assigned_ranges", _renamed(pattern="pattern", ranges="shown")),
    },
    "_frontend.patterns": {
        "Pattern": Pattern,
        "Stack": _pattern("stack", _renamed(parts="_parts")),
        "_Union": _pattern("union", _renamed(parts="_parts")),
        "_Intersection": _pattern("intersection", _renamed(parts="_parts")),
        "_Complement": _pattern("complement", _renamed(pattern="_original")),
        "_Transposed": _pattern("transpose", _renamed(pattern="_original")),
        "_Ranges": _pattern("ranges", _renamed(arrays="_arrays")),
    },
    "_frontend.ready_patterns": {
        "Band": _pattern("band", _unpacked("_limits", "below above")),
        "Blocks": _pattern("blocks", _unpacked("_arrays", "row_ranges column_ranges keep")),
        "Segments": _pattern("segments", _unpacked("_arrays", "row_labels column_labels")),
        "Radius": _pattern("radius", _radius_fields),
    },
    "_frontend.sparse": {
        "SparseMatrix": _pattern("sparse_matrix", _renamed(matrix="matrix"), "_frame is_tensor width"),
        "SparseEntries": _pattern("sparse_entries", _sparse_entries_fields, "is_tensor width"),
    },
    "_frontend.slicing": {
        "Chosen": _Tuple,
        "_Subpattern": _pattern("subpattern", _subpattern_fields),
        "_SparseSubmatrix": _pattern("sparse_submatrix", _sparse_submatrix_fields, "_frame width"),
    },
    "_frontend.products": {"LazyProduct": _record("product", _renamed(factors="_factors"), "_batch", _LikeOperator)},
    "_frontend.placeholders": {
        "_shared": lambda position, width, category: _load(
            "placeholder", position=position, width=width, category=category
        ),
        "Routine": _record("routine", _routine_fields, "library variables"),
    },
    "_frontend.reducing": {
        "Reducing": KeopsLazyTensor,
        "_reduce_later": _operation("reduce", "operands reduction over_j k"),
    },
    "_frontend.lazy_tensor": {
        "GenericLazyTensor": KeopsLazyTensor,
        "_multiply_later": _operation("matmul", "matrix array"),
        "_multiply_from_left_later": _operation("rmatmul", "matrix array"),
    },
    "_frontend.systems": {"_solve_later": _operation("solve", "matrix right_side unknown is_flat")},
    # An explanation, and the parts of its plan.
    "_runtime.explanation": {"Explanation": _record("explanation", _explanation_fields)},
    "_compiler.planner": {"Plan": _Object},
    "_compiler.tile_plans": {"TiledPlan": _Object, "WideSum": _Tuple},
    "_compiler.tile_terms": {"Bilinear": _Tuple, "Product": _Tuple},
    "_compiler.placement": {"Placement": _Tuple},
    "_compiler.dtypes": {"DType": _Tuple},
    # Public functions, which those formats name by the module that defined them.
    "_frontend.clusters": {"swap_axes": swap_axes},
    "_frontend.tables": {"lookup": lookup},
    "_frontend.resident": {"resident": resident},
    "_runtime.discovery": {"devices": devices},
    "_runtime.selection": {"use": use},
    # A method such as `LazyTensor.sum` is stored as an attribute of the mixin that defined it. This class has them all.
    "_frontend.elementwise": {"Elementwise": KeopsLazyTensor},
    "_frontend.vector_axis": {"VectorAxis": KeopsLazyTensor},
    "_frontend.calculus": {"Calculus": KeopsLazyTensor},
}


class _Importer:
    """Comes last among Python's finders, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        package, _, rest = name.partition(".")
        return ModuleSpec(name, self) if package == "portalazy" and rest in _MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(_MODULES[module.__name__.partition(".")[2]])


sys.meta_path.append(_Importer())
