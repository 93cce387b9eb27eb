"""Two steps of `_compile/tracing.py` that Dynamo traces by itself only from torch 2.12 on.

Each is called through `comptime`, and looks at the local variable `value` of the function that is being traced.
"""

from typing import Any


def attribute_names(context: Any) -> tuple[str, ...]:
    """The keys of `vars(value)`. The graph then holds only for objects with these attributes."""
    from torch._dynamo import guards, source, variables

    variable = _variable(context)
    if variable.source is not None:
        names = source.AttrSource(variable.source, "__dict__")
        guards.install_guard(names.make_guard(guards.GuardBuilder.DICT_KEYS_MATCH))
    effects = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output.side_effects
    attributes = vars(variable.value) | effects.store_attr_mutations.get(variable, {})
    return tuple(name for name, value in attributes.items() if not isinstance(value, variables.DeletedVariable))


def very_object(context: Any) -> Any:
    """`value` itself. The graph then holds only for this object."""
    from torch._dynamo import exc, guards

    variable = _variable(context)
    if variable.is_python_constant():
        return variable.as_python_constant()
    if variable.source is None:
        raise exc.Unsupported(f"portalazy cannot trace a {variable.python_type().__name__} made in the graph.")
    guards.install_guard(variable.source.make_guard(guards.GuardBuilder.ID_MATCH))
    return variable.value


def _variable(context: Any) -> Any:
    return context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker().realize()
