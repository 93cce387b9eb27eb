"""Corrects Dynamo where it does not treat a class that has `__torch_function__` as Python does.

Depending on its release, Dynamo turns `K @ b` into `b @ K`, fails on `-K`, on `K @ K` and on `K < r` once `r` is
dynamic, does not look inside the tuple of `A[I, J]` or `torch.cat((g, h))`, and takes `torch.rand_like` for a function
that cannot be overridden. The patches change nothing for any other class. They are applied the first time that Dynamo
meets one of ours, and that trace then starts again.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import wraps
from types import NotImplementedType
from typing import Any, NoReturn, get_args

import numpy as np
import torch

from portalazy._frontend.inputs.patterns import Pattern
from portalazy._frontend.linalg.lazy_operators import LazyOperator
from portalazy._frontend.symbolic import Symbolic
from portalazy._keops.complex_metaclass import ByValues
from portalazy.torch._internals import optional, required
from portalazy.torch._internals.dynamo import constant_folded, current_tracer

_LAZY = Symbolic, LazyOperator
_OURS = *_LAZY, Pattern
_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_BITWISE = ("and", "or", "xor", "lshift", "rshift")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", *_BITWISE)
_OPERATORS = {
    getattr(operator, f"__{name}__"): name
    for name in (*_REFLECTED, *_ARITHMETIC, *(f"i{each}" for each in _ARITHMETIC))
}
_UNARY = {operator.neg: "__neg__", operator.pos: "__pos__", operator.invert: "__invert__", abs: "__abs__"}
_is_applied = _are_operators_patched = False


def _type_of(variable: Any) -> type:
    """Return the Python type of one of Dynamo's variables, without realising it, which would add a guard."""
    try:
        return variable.python_type() if variable.is_realized() else type(variable._cache.value)
    except Exception:  # Dynamo does not know it, so it is none of ours.
        return object


def _methods(name: str, left: Any, right: Any) -> Iterator[tuple[Any, str, Any]]:
    """Yield (operand, method name, other operand) for each method of ours that Python would try for an operator."""
    plain, first, second = name.removeprefix("i"), _type_of(left), _type_of(right)
    if issubclass(first, _OURS):
        yield from ((left, method, right) for method in (f"__{name}__", f"__{plain}__") if hasattr(first, method))
    # A tensor on the left handles a lazy tensor through `__torch_function__`, unless the operator is in place.
    defers = issubclass(first, (int, float, np.ndarray, *_LAZY)) or (
        issubclass(first, torch.Tensor) and (issubclass(second, (LazyOperator, Pattern)) or name != plain)
    )
    reflected = f"__{_REFLECTED.get(name, f'r{plain}')}__"
    if defers and issubclass(second, _OURS) and hasattr(second, reflected):
        yield right, reflected, left


def _classes(given: Any) -> list[Any]:
    """Return the classes in the second argument of `isinstance`, which may be a nest of tuples and unions."""
    parts = given if isinstance(given, tuple) else get_args(given)
    return [kind for part in parts for kind in _classes(part)] if parts else [given]


def _is_instance(tracer: Any, lazy: Any, kinds: list[Any]) -> Any:
    """Trace `isinstance(lazy, kinds)` where one of the kinds is a class of complex lazy tensors.

    Dynamo would ask a placeholder object that has no formula whether it is complex, and would not guard the answer.
    """
    variables = required("_dynamo:variables")
    if any(issubclass(_type_of(lazy), kind) for kind in kinds):
        return variables.ConstantVariable.create(True)
    if any(isinstance(kind, ByValues) and issubclass(_type_of(lazy), kind._kind) for kind in kinds):
        function = variables.UserFunctionVariable(_is_complex)
        return function.call_function(tracer, [lazy], {})
    return variables.ConstantVariable.create(False)


def _is_complex(lazy: Symbolic) -> bool:
    return lazy.is_complex


def _patch_operators(builtin: Any) -> None:
    """Make Dynamo call our own methods for operators and for `isinstance`."""
    original = builtin.call_function

    @wraps(original, assigned=())
    def call_function(self: Any, tracer: Any, arguments: Sequence[Any], options: Any) -> Any:
        if len(arguments) == 2 and self.fn in _OPERATORS:
            for owner, method, other in _methods(_OPERATORS[self.fn], *arguments):
                result = owner.call_method(tracer, method, [other], {})
                if _type_of(result) is not NotImplementedType:
                    return result
        if len(arguments) == 1 and self.fn in _UNARY and issubclass(_type_of(arguments[0]), _OURS):
            return arguments[0].call_method(tracer, _UNARY[self.fn], [], {})
        if len(arguments) == 2 and self.fn is isinstance and issubclass(_type_of(arguments[0]), Symbolic):
            kinds = _classes(arguments[1].as_python_constant()) if arguments[1].is_python_constant() else []
            if any(isinstance(kind, ByValues) for kind in kinds):
                return _is_instance(tracer, arguments[0], kinds)
        return original(self, tracer, arguments, options)

    builtin.call_function = call_function
    # This table has bound the original method already.
    comparisons = optional("_dynamo.symbolic_convert:compare_op_handlers") or {}
    for symbol, handler in comparisons.items():
        if getattr(handler, "__func__", None) is original:
            comparisons[symbol] = handler.__self__.call_function


def _patch_tuples(module: Any, tuple_variable: type[Any]) -> None:
    """Make Dynamo look for lazy tensors inside tuples when it decides whether to call `__torch_function__`."""
    original = module._flatten_vts

    @wraps(original, assigned=())
    def flatten(given: Iterable[Any]) -> list[Any]:
        found: list[Any] = original(given)
        tuples = [variable for variable in found if variable.is_realized() and isinstance(variable, tuple_variable)]
        return found + [item for each in tuples for item in each.items if issubclass(_type_of(item), Symbolic)]

    module._flatten_vts = flatten


def _patch_random_functions(function_variable: Any) -> None:
    """Make Dynamo send `rand_like` and `randn_like` of a lazy tensor to `__torch_function__`, as eager mode does."""
    original = function_variable.torch_function_override_enabled

    @wraps(original, assigned=())
    def is_enabled(self: Any, tracer: Any, arguments: Sequence[Any], options: Any) -> Any:
        is_random = self.value is torch.rand_like or self.value is torch.randn_like
        if is_random and any(issubclass(_type_of(each), Symbolic) for each in (*arguments, *options.values())):
            return True
        return original(self, tracer, arguments, options)

    function_variable.torch_function_override_enabled = is_enabled


def apply_if_tracing() -> None:
    """Patch Dynamo if it is tracing and has not been patched yet. In that case, raise to restart the trace."""
    global _is_applied, _are_operators_patched
    if _is_applied or (tracer := current_tracer()) is None:
        return
    _is_applied = True
    builtin = optional("_dynamo.variables:BuiltinVariable")
    if not (hasattr(builtin, "call_function") and optional("_dynamo.variables:VariableTracker.is_realized")):
        return
    _patch_operators(builtin)
    _are_operators_patched = True
    module = optional("_dynamo.variables.torch_function:")
    if hasattr(module, "_flatten_vts"):
        _patch_tuples(module, required("_dynamo.variables:TupleVariable"))
    function_variable = optional("_dynamo.variables:TorchInGraphFunctionVariable")
    if hasattr(function_variable, "torch_function_override_enabled"):
        _patch_random_functions(function_variable)

    # Dynamo is in the middle of an operation on our object, which it may have begun wrongly. The second attempt can
    # take another path, so it must not be checked against this one's log.
    required("_dynamo.symbolic_convert:SpeculationLog.clear")(tracer.speculation_log)
    raise required("_dynamo.exc:RestartAnalysis")(restart_reason="portalazy has patched Dynamo for lazy tensors")


@constant_folded
def keeps_operand_order() -> bool:
    """Whether the operands that reach `__torch_function__` can be trusted to be in the user's order."""
    apply_if_tracing()
    return _are_operators_patched


class _FirstUse:
    """A class attribute that behaves as if it were missing, and patches Dynamo when Dynamo looks it up."""

    def __get__(self, instance: object, owner: type) -> NoReturn:
        apply_if_tracing()
        raise AttributeError(f"{owner.__name__} is not a dataclass")


def apply_on_first_use() -> None:
    """Arrange for the patches to be applied when Dynamo first meets a lazy tensor, a lazy product or a pattern.

    A recorded call applies them, but that can be too late: given `K` from outside, Dynamo fails on `-K` without
    running any of our methods. It does ask of each new object whether it is a dataclass, and that lookup costs eager
    code nothing. A release that does not ask breaks the graph at such a first operation.
    """
    for kind in _OURS:
        kind.__dataclass_fields__ = _FirstUse()  # type: ignore[union-attr]


def apply_on_complex_check(kind: Any) -> None:
    """Also apply the patches from `kind.is_complex`, for the old releases that may not ask about dataclasses.

    They read that property while tracing `isinstance(K, ComplexLazyTensor)`, and unpatched would not guard the answer.
    """
    getter = kind.is_complex.fget

    @wraps(getter)
    def is_complex(lazy: Symbolic) -> Any:
        apply_if_tracing()
        return getter(lazy)

    kind.is_complex = property(is_complex)
