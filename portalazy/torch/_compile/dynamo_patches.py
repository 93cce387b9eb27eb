"""Where Dynamo does not do what Python does with a class that has `__torch_function__`.

Depending on its release, it turns `K @ b` into `b @ K`, fails on `-K`, on `K @ K` and on `K < r` once `r` is dynamic,
and does not look inside the tuple of `A[I, J]` or `torch.cat((g, h))`. The fixes change nothing for any other class.
They wait until something else imports Dynamo, since that takes seconds.
"""

import operator
import sys
from collections.abc import Iterable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, NotImplementedType
from typing import Any, get_args

import numpy as np
import torch

from portalazy._frontend.inputs.patterns import Pattern
from portalazy._frontend.linalg.products import LazyProduct
from portalazy._frontend.symbolic import Symbolic
from portalazy._keops.complex_metaclass import ByValues

_LAZY = Symbolic, LazyProduct
_OURS = *_LAZY, Pattern
_DYNAMO = "torch._dynamo"
_REFLECTED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le", "eq": "eq", "ne": "ne"}
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OPERATORS = {
    getattr(operator, f"__{name}__"): name
    for name in (*_REFLECTED, *_ARITHMETIC, *(f"i{each}" for each in _ARITHMETIC))
}
_UNARY = {operator.neg: "__neg__", operator.pos: "__pos__", operator.invert: "__invert__", abs: "__abs__"}
keeps_operand_order = False


def _type_of(variable: Any) -> type:
    """Without making Dynamo look at a value that it has not needed yet, which would add a guard."""
    try:
        return variable.python_type() if variable.is_realized() else type(variable._cache.value)
    except Exception:  # Dynamo does not know it, so it is none of ours.
        return object


def _methods(name: str, left: Any, right: Any) -> Iterator[tuple[Any, str, Any]]:
    """The methods of lazy operands that Python would try for an operator, each with its owner and its argument."""
    plain, first, second = name.removeprefix("i"), _type_of(left), _type_of(right)
    if issubclass(first, _OURS):
        yield from ((left, method, right) for method in (f"__{name}__", f"__{plain}__") if hasattr(first, method))
    # Beside a lazy tensor, a tensor has its own say, through `__torch_function__`, unless it would be edited.
    gives_way = issubclass(first, (int, float, np.ndarray, *_LAZY)) or (
        issubclass(first, torch.Tensor) and (second is LazyProduct or name != plain)
    )
    reflected = f"__{_REFLECTED.get(name, f'r{plain}')}__"
    if gives_way and issubclass(second, _LAZY) and hasattr(second, reflected):
        yield right, reflected, left


def _classes(given: Any) -> list[Any]:
    """Those in the second argument of `isinstance`."""
    parts = given if isinstance(given, tuple) else get_args(given)
    return [kind for part in parts for kind in _classes(part)] if parts else [given]


def _is_instance(tracer: Any, lazy: Any, kinds: list[Any]) -> Any:
    """Dynamo would ask a stand-in that has no formula whether it is complex, and would not guard the answer."""
    from torch._dynamo import variables

    if any(issubclass(_type_of(lazy), kind) for kind in kinds):
        return variables.ConstantVariable.create(True)
    if any(isinstance(kind, ByValues) and issubclass(_type_of(lazy), kind._kind) for kind in kinds):
        function = variables.UserFunctionVariable(_is_complex)  # type: ignore[arg-type]
        return function.call_function(tracer, [lazy], {})
    return variables.ConstantVariable.create(False)


def _is_complex(lazy: Symbolic) -> bool:
    return lazy.is_complex


def _fix_operators(builtin: Any) -> None:
    original = builtin.call_function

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
    comparisons = getattr(sys.modules[f"{_DYNAMO}.symbolic_convert"], "compare_op_handlers", {})
    for symbol, handler in comparisons.items():
        if getattr(handler, "__func__", None) is original:
            comparisons[symbol] = handler.__self__.call_function


def _fix_tuples(module: Any, tuple_variable: type[Any]) -> None:
    original = module._flatten_vts

    def flatten(given: Iterable[Any]) -> list[Any]:
        found: list[Any] = original(given)
        tuples = [variable for variable in found if variable.is_realized() and isinstance(variable, tuple_variable)]
        return found + [item for each in tuples for item in each.items if issubclass(_type_of(item), Symbolic)]

    module._flatten_vts = flatten


def _apply() -> None:
    global keeps_operand_order
    from torch._dynamo import variables

    if hasattr(variables.VariableTracker, "is_realized"):
        _fix_operators(variables.BuiltinVariable)
        keeps_operand_order = True
        module = sys.modules.get(f"{_DYNAMO}.variables.torch_function")
        if hasattr(module, "_flatten_vts"):
            _fix_tuples(module, variables.TupleVariable)


class _AfterImport:
    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _DYNAMO:
            return None
        spec: Any = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_fix(module: ModuleType) -> None:
            execute(module)
            _apply()

        spec.loader.exec_module = execute_and_fix
        return spec  # type: ignore[no-any-return]


def install() -> None:
    if _DYNAMO in sys.modules:
        _apply()
    else:
        sys.meta_path.insert(0, _AfterImport())
