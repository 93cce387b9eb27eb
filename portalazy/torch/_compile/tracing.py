"""Lazy tensors under torch.compile. Dynamo traces this module in place of the front end.

While it does, a lazy tensor holds a record of the calls that made it, and no formula. A call whose result is a tensor
becomes one node of Dynamo's graph, which replays the record. Dynamo therefore need not understand the front end.
"""

import inspect
import operator
from collections.abc import Callable
from functools import partial, wraps
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch.compiler import is_dynamo_compiling

from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.pair_arrays import PairArray
from portalazy._frontend.inputs.patterns import Condition, Pattern
from portalazy._frontend.linalg.lazy_operators import LazyOperator
from portalazy._frontend.symbolic import Symbolic
from portalazy._runtime.call import Number
from portalazy.torch._compile import shape_inference
from portalazy.torch._compile.boundary import untraced
from portalazy.torch._compile.records import RECORDS, Description, replay
from portalazy.torch._internals import dynamo_patches, is_tracing
from portalazy.torch._internals.dynamo import (
    CAN_RECORD,
    Function,
    at_compile_time,
    attributes_of,
    frame_callback,
    graph_break,
    never_compiled_alone,
    pinned_index,
)
from portalazy.torch._seeds import new_seed, with_seed

_Class = TypeVar("_Class", bound=type)
_CONSTANTS = (
    *shape_inference.PLAIN,
    complex,
    type,
    FunctionType,
    BuiltinFunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
_NOT_RECORDED = ("__getattr__", "__hash__", "__init__", "__reduce_ex__", "__setstate__")
_EMPTY_DICT = "items", dict, ()
_CLASSES: list[Any] = []

dynamo_patches.apply_on_first_use()


def recorded(function: Function) -> Function:
    """Make torch.compile record calls of the function, and not trace into it.

    The function must have no effect other than returning its result and editing its lazy operands.
    """
    if not CAN_RECORD:
        return untraced(function)
    eagerly = untraced(function)

    @wraps(function)
    @never_compiled_alone
    def call(*arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return _record(function, arguments, options)
        if frame_callback() is None:
            return function(*arguments, **options) if options else function(*arguments)
        return eagerly(*arguments, **options)

    return cast(Function, call)


def with_recorded_methods(kind: _Class) -> _Class:
    """Apply `recorded` to the constructor and the public members of a lazy tensor's class, and to the operators'."""
    if not CAN_RECORD:
        dynamo_patches.apply_on_complex_check(kind)
    _record_methods(kind)
    _record_methods(LazyOperator)
    kind.__init__ = recorded(kind.__init__)  # type: ignore[misc]
    _CLASSES.append(kind)
    return kind


def _record_methods(kind: type) -> None:
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if name in _NOT_RECORDED or (name.startswith("_") and not name.endswith("__")):
            continue
        if isinstance(member, FunctionType):
            setattr(kind, name, recorded(member))
        elif isinstance(member, staticmethod):
            setattr(kind, name, staticmethod(recorded(member.__func__)))
        elif isinstance(member, property):
            accessors = (accessor and recorded(accessor) for accessor in (member.fget, member.fset))
            setattr(kind, name, property(*accessors, doc=member.__doc__))  # type: ignore[arg-type, misc]


@untraced
def restore(lazy: Symbolic) -> None:
    """Give a formula to a lazy tensor that has outlived the graph that recorded it."""
    state = vars(lazy)
    key, index, leaves = state["_record"]
    state.update(vars(replay(RECORDS[key], leaves).lazies[operator.index(index)]) | state)
    del state["_record"]


def record_torch_function(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Record a call of a torch function that has reached `__torch_function__`.

    The record holds the function itself, and not our handler: Dynamo skips the function's Python wrapper, which puts
    the arguments in order, so the replay must run it.
    """
    if not dynamo_patches.keeps_operand_order():
        graph_break("portalazy cannot trace torch's functions on lazy tensors with this release of torch.")
    return _record(function, arguments, options)


def _record(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Record one call, and return what stands for its result in the graph."""
    leaves: list[Any] = []
    lazies: list[Any] = []
    call = [("constant", function), _described(options, leaves, lazies) if options else _EMPTY_DICT]
    for argument in arguments:
        call.append(_described(argument, leaves, lazies))
    if options.get("out") is not None:
        graph_break("portalazy cannot trace out=. Use the value that the call returns.")
    inferred = at_compile_time(shape_inference.infer, call, leaves)
    if seed_device := inferred[-1]:
        call = [("constant", with_seed), call[1], _described(new_seed(seed_device), leaves, lazies), call[0], *call[2:]]
        inferred = at_compile_time(shape_inference.infer, call, leaves)
    break_reason, key, positions, result, edited, needs_node, _ = inferred
    if break_reason:
        graph_break(break_reason)
    kept = tuple([leaves[position] for position in positions])
    for index in edited:
        if "_formula" in lazies[index].__dict__:
            del lazies[index]._formula
        lazies[index]._record = key, index, kept
    return _built(result, lazies, key, kept, shape_inference.evaluate_record(key, *kept) if needs_node else ())


def _described(value: Any, leaves: list[Any], lazies: list[Any], in_object: bool = False) -> Description:
    """Describe an argument as `records.py` does, and append its leaves and its lazy tensors to the two lists.

    A lazy tensor that has a record becomes ("recorded", key, index, first leaf, end of leaves, attributes). Dynamo
    spends a millisecond on every few lines, so the usual cases come first.
    """
    if isinstance(value, Symbolic):
        state = attributes_of(value)
        record = state.pop("_record", None)
        attributes = _described(state, leaves, lazies, True) if state else _EMPTY_DICT
        lazies.append(value)
        if record is None:
            return "object", type(value), attributes
        first = len(leaves)
        leaves.extend(record[2])
        return "recorded", record[0], operator.index(record[1]), first, len(leaves), attributes
    if isinstance(value, _CONSTANTS):
        return "constant", value
    if isinstance(value, (torch.Tensor, int, float)):
        leaves.append(value)
        return "leaf", len(leaves) - 1
    if isinstance(value, (tuple, list, dict, slice)):
        items: Any = value.items() if isinstance(value, dict) else value
        items = (value.start, value.stop, value.step) if isinstance(value, slice) else items
        items = (operator.index(value.handle), value.values, value.frame) if isinstance(value, Formula) else items
        return "items", type(value), tuple([_described(item, leaves, lazies, in_object) for item in items])
    if isinstance(value, partial) and not value.keywords:
        return "items", _partial_of, _described((value.func, *value.args), leaves, lazies)[2]
    if isinstance(value, (Number, Pattern, Condition, PairArray, LazyOperator)):
        state = {"value": value.value} if isinstance(value, Number) else attributes_of(value)
        return "object", type(value), _described(state, leaves, lazies, True)
    if isinstance(value, np.ndarray) and value.ndim == 0:  # Dynamo presents NumPy's scalars as such arrays.
        return _described(value.item(), leaves, lazies)
    if isinstance(value, np.ndarray) and in_object:
        return "items", _array_of, (_described(torch.from_numpy(value), leaves, lazies),)
    if not type(value).__module__.startswith("portalazy."):
        graph_break(f"portalazy cannot trace an argument of type {type(value).__name__}.")
    return "constant", "pinned", pinned_index(value)


def _array_of(items: list[torch.Tensor]) -> Any:
    """Turn a tensor back into a pattern's NumPy array, which the graph took as a tensor."""
    return items[0] if is_tracing() else items[0].numpy()


def _partial_of(items: list[Any]) -> Callable[..., Any]:
    return partial(items[0], *items[1:])


def _built(result: Description, lazies: list[Any], key: str, leaves: tuple[Any, ...], outputs: Any) -> Any:
    """Build a call's result from the description that `shape_inference.infer` gave, and the node's `outputs`."""
    tag, detail = result[:2]
    if tag == "recorded":
        # Dynamo cannot guard a class that comes from a folded constant.
        lazy = object.__new__(type(lazies[0]) if lazies else _CLASSES[0])
        lazy._record = key, detail, leaves
        return lazy
    if tag == "items":
        return shape_inference.SEQUENCES[detail]([_built(item, lazies, key, leaves, outputs) for item in result[2]])
    if tag == "operator":
        made = object.__new__(shape_inference.OPERATORS[detail])
        made._parts, made._batch = _built(result[2], lazies, key, leaves, outputs)
        return made
    if tag == "operand":
        return lazies[detail]
    if tag == "constant":
        return detail
    return outputs[detail] if tag == "tensor" else outputs[detail].shape[0]
