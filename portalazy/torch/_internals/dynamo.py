"""The private parts of Dynamo, torch.compile's tracer of Python code, that portalazy uses.

Importing Dynamo takes seconds, so only functions that run during a compilation import it.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from portalazy.torch._internals import optional, required

Function = TypeVar("Function", bound=Callable[..., Any])

# Only for differences in behaviour, which no lookup of a name can detect.
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))

_frames = optional("_C._dynamo.eval_frame")
# Whether Dynamo can trace `_compile/tracing.py`. If it cannot, each operation on a lazy tensor breaks the graph.
# torch 2.7 has this getter too, but calling it there crashes the interpreter.
CAN_RECORD = _RELEASE >= (2, 8) and hasattr(_frames, "get_eval_frame_callback")

# Returns None or False unless Dynamo would compile the functions that are called from here. The fallback errs on the
# safe side: Dynamo compiles nothing until it has been imported.
frame_callback: Callable[[], Any] = (
    _frames.get_eval_frame_callback if CAN_RECORD else lambda: "torch._dynamo" in sys.modules
)

PINNED: list[Any] = []  # The objects that `pinned_index` has been given.
_COMPILE_TIME_RESULT: list[tuple[Any, ...]] = []  # One is enough, as Dynamo traces one function at a time.


def never_compiled_alone(function: Function) -> Function:
    """Stop Dynamo from compiling the function as a frame of its own. It may still be inlined into a caller."""
    if hasattr(_frames, "set_code_exec_strategy"):
        actions = required("_C._dynamo.eval_frame._FrameAction")
        strategy = required("_C._dynamo.eval_frame._FrameExecStrategy")(actions.SKIP, actions.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    elif hasattr(_frames, "skip_code"):
        _frames.skip_code(function.__code__)
    return function


def constant_folded(function: Function) -> Function:
    """Do what `torch.compiler.assume_constant_result` does, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def current_tracer() -> Any:
    """Return Dynamo's bytecode interpreter if it is tracing a function on this thread, and otherwise None."""
    state = getattr(sys.modules.get("torch._dynamo.symbolic_convert"), "tls", None)
    return getattr(state, "current_tx", None)


@contextmanager
def on_fake_tensors() -> Iterator[Any]:
    """Run code on the fake tensors of the graph that is being traced. Yields an object that identifies that graph."""
    context = required("_guards:TracingContext").get()
    with context.fake_mode, required("_dispatch.python:enable_python_dispatcher")():
        yield context


def example_value(node: Any) -> Any:
    """Return the fake tensor or symbolic number that a node of Dynamo's graph stands for. Other values stay."""
    return node.meta["example_value"] if isinstance(node, torch.fx.Node) else node


# Dynamo traces the public functions below. It runs the ones that are passed to `comptime`, and does not trace them.


def graph_break(message: str) -> None:
    torch._dynamo.graph_break(msg=message)


def at_compile_time(function: Callable[[Any, Any], tuple[Any, ...]], constant: Any, traced: Any) -> tuple[Any, ...]:
    """Call `function(constant, traced)` now, untraced, and return its result as a constant of the graph.

    The function gets the tensors and symbolic numbers in the list `traced` as proxies of the graph's nodes.
    """
    from torch._dynamo.comptime import comptime

    comptime(_call_function)
    return _compile_time_result()


def _call_function(context: Any) -> None:
    function, constant = (context.get_local(name).as_python_constant() for name in ("function", "constant"))
    _COMPILE_TIME_RESULT[:] = [function(constant, context.get_local("traced").as_proxy())]


@constant_folded
def _compile_time_result() -> tuple[Any, ...]:
    return tuple(_COMPILE_TIME_RESULT.pop())


def _pin(value: Any) -> int:
    if not any(known is value for known in PINNED):
        PINNED.append(value)
    return next(index for index, known in enumerate(PINNED) if known is value)


if _RELEASE >= (2, 12):

    @constant_folded
    def pinned_index(value: Any) -> int:
        """Return the object's index in `PINNED`, and guard the graph on the object's identity."""
        return _pin(value)

    def attributes_of(value: Any) -> dict[str, Any]:
        """Return a copy of `vars(value)`, and guard the graph on its keys."""
        return dict(value.__dict__)

else:  # These releases cannot trace the two functions above, so the guards are installed by hand.

    def pinned_index(value: Any) -> int:
        from torch._dynamo.comptime import comptime

        comptime(_pin_value)
        return _compile_time_result()[0]  # type: ignore[no-any-return]

    def attributes_of(value: Any) -> dict[str, Any]:
        from torch._dynamo.comptime import comptime

        comptime(_list_attributes)
        return {name: getattr(value, name) for name in _compile_time_result()}


def _pin_value(context: Any) -> None:
    variable = _value_variable(context)
    if variable.is_python_constant():
        value = variable.as_python_constant()
    elif variable.source is None:
        message = f"portalazy cannot trace a {variable.python_type().__name__} made in the graph."
        raise required("_dynamo.exc:Unsupported")(message)
    else:
        _install_guard(variable.source, "ID_MATCH")
        value = variable.value
    _COMPILE_TIME_RESULT[:] = [(_pin(value),)]


def _list_attributes(context: Any) -> None:
    variable = _value_variable(context)
    if variable.source is not None:
        _install_guard(required("_dynamo.source:AttrSource")(variable.source, "__dict__"), "DICT_KEYS_MATCH")
    assigned = current_tracer().output.side_effects.store_attr_mutations.get(variable, {})
    deleted = required("_dynamo.variables:DeletedVariable")
    attributes = vars(variable.value) | assigned
    _COMPILE_TIME_RESULT[:] = [tuple(name for name, value in attributes.items() if not isinstance(value, deleted))]


def _value_variable(context: Any) -> Any:
    """Return Dynamo's own representation of the local variable `value` of the function that is being traced."""
    variable_of = required("_dynamo.comptime:ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker")
    return variable_of(context.get_local("value")).realize()


def _install_guard(source: Any, kind: str) -> None:
    required("_dynamo.guards:install_guard")(source.make_guard(required(f"_dynamo.guards:GuardBuilder.{kind}")))
