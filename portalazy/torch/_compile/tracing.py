"""Lazy tensors under torch.compile. This file is all of portalazy that Dynamo traces.

While it does, a lazy tensor holds a record of the calls that made it, in place of a formula. A call whose result is a
tensor becomes one node of Dynamo's graph, which replays the record. Dynamo therefore need not understand the front end.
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
from portalazy._frontend.inputs.patterns import Pattern
from portalazy._frontend.linalg.products import LazyProduct
from portalazy._frontend.symbolic import Symbolic
from portalazy._frontend.tensor.masking import Condition
from portalazy._runtime.call import Number
from portalazy.torch._compile import dynamo_patches, older_dynamo, shape_inference
from portalazy.torch._compile.fake_mode import is_tracing
from portalazy.torch._compile.guards import (
    CAN_RECORD,
    RELEASE,
    Function,
    constant_folded,
    is_watching,
    never_compiled_alone,
    untraced,
)
from portalazy.torch._compile.records import RECORDS, Description, replay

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
_LEFT_ALONE = ("__getattr__", "__hash__", "__init__", "__reduce_ex__", "__setstate__")
_NOTHING = "items", dict, ()
_CLASSES: list[Any] = []
_ANSWERS: list[tuple[Any, ...]] = []  # Dynamo traces one function at a time.

dynamo_patches.install()


def recorded(function: Function) -> Function:
    """Under torch.compile, a call is recorded. It must have no effect but its result, and edits of lazy operands."""
    eagerly = untraced(function)

    @wraps(function)
    @never_compiled_alone
    def call(*arguments: Any, **options: Any) -> Any:
        if is_dynamo_compiling():
            return _record(function, arguments, options)
        if is_watching() is None:
            return function(*arguments, **options)
        return eagerly(*arguments, **options)

    return cast(Function, call) if CAN_RECORD else eagerly


def with_recorded_methods(kind: _Class) -> _Class:
    """Every public method, operator and property of a lazy tensor's class and of its products, and its constructor."""
    _record_methods(kind)
    _record_methods(LazyProduct)
    kind.__init__ = recorded(kind.__init__)  # type: ignore[misc]
    _CLASSES.append(kind)
    return kind


def _record_methods(kind: type) -> None:
    for name in dir(kind):
        member = inspect.getattr_static(kind, name)
        if name in _LEFT_ALONE or (name.startswith("_") and not name.endswith("__")):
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
    key, pick, leaves = state["_record"]
    state.update(vars(replay(RECORDS[key], leaves).lazies[operator.index(pick)]) | state)
    del state["_record"]


def record_torch_function(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The record has the function itself: Dynamo skips its Python wrapper, which puts the arguments in order."""
    if not dynamo_patches.keeps_operand_order:
        torch._dynamo.graph_break()
    return _record(function, arguments, options)


def _record(function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    from torch._dynamo.comptime import comptime

    leaves: list[Any] = []
    lazies: list[Any] = []
    call = [("constant", function), _described(options, leaves, lazies) if options else _NOTHING]
    for argument in arguments:
        call.append(_described(argument, leaves, lazies))
    if options.get("out") is not None:
        torch._dynamo.graph_break(msg="portalazy cannot trace out=. Use the value that the call returns.")
    comptime(_examine)
    refusal, key, positions, result, edited, is_computed = _last_answer()
    if refusal:
        torch._dynamo.graph_break(msg=refusal)
    kept = tuple([leaves[position] for position in positions])
    for pick in edited:
        if "_formula" in lazies[pick].__dict__:
            del lazies[pick]._formula
        lazies[pick]._record = key, pick, kept
    return _built(result, lazies, key, kept, shape_inference.computed(key, *kept) if is_computed else ())


def _examine(context: Any) -> None:
    """Dynamo runs this, and does not trace it."""
    call, leaves = context.get_local("call").as_python_constant(), context.get_local("leaves").as_proxy()
    _ANSWERS[:] = [shape_inference.examine(call, leaves)]


@constant_folded
def _last_answer() -> tuple[Any, ...]:
    return tuple(_ANSWERS.pop())


if RELEASE >= (2, 12):

    @constant_folded
    def _pinned(value: Any) -> int:
        """The graph then holds for this very object."""
        return shape_inference.pin(value)

    def _attributes(value: Any) -> dict[str, Any]:
        return dict(value.__dict__)

else:

    def _pinned(value: Any) -> int:
        from torch._dynamo.comptime import comptime

        comptime(_pin)
        return _last_answer()[0]  # type: ignore[no-any-return]

    def _attributes(value: Any) -> dict[str, Any]:
        from torch._dynamo.comptime import comptime

        comptime(_list_attributes)
        return {name: getattr(value, name) for name in _last_answer()}

    def _pin(context: Any) -> None:
        _ANSWERS[:] = [(shape_inference.pin(older_dynamo.very_object(context)),)]

    def _list_attributes(context: Any) -> None:
        _ANSWERS[:] = [older_dynamo.attribute_names(context)]


def _described(value: Any, leaves: list[Any], lazies: list[Any], in_object: bool = False) -> Description:
    """Dynamo spends a millisecond on every few lines, so the usual cases come first."""
    if isinstance(value, Symbolic):
        state = _attributes(value)
        record = state.pop("_record", None)
        attributes = _described(state, leaves, lazies, True) if state else _NOTHING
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
    if isinstance(value, (Number, Pattern, Condition, PairArray, LazyProduct)):
        state = {"value": value.value} if isinstance(value, Number) else _attributes(value)
        return "object", type(value), _described(state, leaves, lazies, True)
    if isinstance(value, np.ndarray) and value.ndim == 0:  # So Dynamo sees NumPy's scalars.
        return _described(value.item(), leaves, lazies)
    if isinstance(value, np.ndarray) and in_object:
        return "items", _array_of, (_described(torch.from_numpy(value), leaves, lazies),)
    if not type(value).__module__.startswith("portalazy."):
        torch._dynamo.graph_break(msg=f"portalazy cannot trace an argument of type {type(value).__name__}.")
    return "constant", "pinned", _pinned(value)


def _array_of(items: list[torch.Tensor]) -> Any:
    """A graph takes a pattern's NumPy array as a tensor."""
    return items[0] if is_tracing() else items[0].numpy()


def _partial_of(items: list[Any]) -> Callable[..., Any]:
    return partial(items[0], *items[1:])


def _built(result: Description, lazies: list[Any], key: str, leaves: tuple[Any, ...], outputs: Any) -> Any:
    tag, detail = result[:2]
    if tag == "recorded":
        # Dynamo cannot guard a class that comes from a folded constant.
        lazy = object.__new__(type(lazies[0]) if lazies else _CLASSES[0])
        lazy._record = key, detail, leaves
        return lazy
    if tag == "items":
        return shape_inference.SEQUENCES[detail]([_built(item, lazies, key, leaves, outputs) for item in result[2]])
    if tag == "product":
        product = object.__new__(LazyProduct)
        product._factors, product._batch = _built(detail, lazies, key, leaves, outputs)
        return product
    if tag == "operand":
        return lazies[detail]
    if tag == "constant":
        return detail
    return outputs[detail] if tag == "tensor" else outputs[detail].shape[0]
