"""Placeholders, which stand for the arguments of a later call as in `Vi(0, 3)`, and the routines that take those."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from portalazy._compiler.functions import complex_dispatch
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW, UNIFORM
from portalazy._frontend.inputs import callfun, collective_checks, reading
from portalazy._frontend.inputs.foreign import accepted
from portalazy._frontend.inputs.formula import NO_FRAME, Formula, Frame, apply
from portalazy._frontend.inputs.library import Library
from portalazy._frontend.inputs.patterns import Condition, conditions_of
from portalazy._frontend.inputs.scalars import plain_number
from portalazy._runtime.call import Number

AXES = (ROW, COLUMN, UNIFORM)
_ARRAY_ATTRIBUTES = ("shape", "ndim", "nbytes")


@dataclass(frozen=True)
class Placeholder:
    """What a slot holds in place of an array, until the argument at `position` is given."""

    position: int
    width: int
    category: int  # 0 for rows, 1 for columns, 2 for a parameter.

    @staticmethod
    def fits(numbers: Sequence[Any]) -> bool:
        """Whether these are a valid position, width and category."""
        is_triple = len(numbers) == 3 and all(type(number) is int for number in numbers)
        return is_triple and numbers[0] >= 0 and numbers[1] >= 1 and 0 <= numbers[2] <= 2

    def __reduce__(self) -> tuple[Any, ...]:
        return _shared, (self.position, self.width, self.category)

    def __getitem__(self, key: Any) -> NoReturn:
        raise TypeError(self._error_message())

    def __getattr__(self, name: str) -> NoReturn:
        raise (TypeError if name in _ARRAY_ATTRIBUTES else AttributeError)(self._error_message())

    def _error_message(self) -> str:
        return (
            f"The placeholder for argument {self.position} has no values yet. "
            "Reduce the formula, and call the result with the arrays."
        )


@cache
def _shared(position: int, width: int, category: int) -> Placeholder:
    """The one Placeholder with these fields. Slots are shared by identity, and `Vi(0, 3)` twice is one variable."""
    return Placeholder(position, width, category)


def placeholder(position: Any, width: Any, category: Any) -> Formula:
    numbers = (plain_number(position), plain_number(width), category)
    if not Placeholder.fits(numbers):
        given = f"{position!r}, {width!r} and {category!r}"
        raise ValueError(f"A placeholder needs a position from 0, a length from 1 and a category, not {given}.")
    held = _shared(*numbers)
    return Formula(graph.array_input(0, "float32", held.width, AXES[category]).handle, (held,), NO_FRAME)


def as_complex(variable: Formula) -> Formula:
    """Make a variable complex.

    A placeholder's argument is read as (real, imaginary) pairs; other values are real parts.
    """
    holds_pairs = variable.node.op == "input" and placeholders_in(variable)
    return apply(complex_dispatch.view_as_complex if holds_pairs else complex_dispatch.from_real, [variable])


def placeholders_in(*formulas: Formula) -> list[Placeholder]:
    """The placeholders in these formulas and in the conditions of their masks."""
    whole = (*formulas, *(term.holds for term in conditions_of(formulas)))
    return [value for formula in whole for value in formula.values if type(value) is Placeholder]


def has_placeholders(formula: Formula) -> bool:
    """`bool(placeholders_in(formula))`, but quicker for a formula without conditions."""
    mask = formula.frame.mask
    if mask and Condition in map(type, mask):
        return bool(placeholders_in(formula))
    return Placeholder in map(type, formula.values)


def check_count(arguments: Sequence[Any], count: int) -> None:
    if len(arguments) != count:
        raise TypeError(f"The formula takes {count} arrays, not {len(arguments)}. Pass options by keyword.")


def _option(name: str) -> Any:
    """A property that reads and sets one of a routine's options."""

    def assign(self: "Routine", value: Any) -> None:
        self.options = {**self.options, name: value}

    return property(lambda self: self.options.get(name), assign, doc=f"What its calls take for `{name}`.")


@dataclass(eq=False)
class Routine:
    """A reduction or a solve that waits to be called: with an array for each placeholder, and with more options."""

    library: Library
    # Its first argument is the lazy tensor, or a list of them. That of a solve or a product has the other side next.
    run: partial[Any]
    count: int
    options: Mapping[str, Any]

    ranges, backend = _option("ranges"), _option("backend")

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        options = {**self.options, **options}
        if options.get("group") is not None:
            return self.library.operate(_run_in_group, self.run, self.count, arguments, options)
        check_count(arguments, self.count)
        return self.library.operate(self.run, arguments, options)

    @property
    def _lazies(self) -> list[Any]:
        first = self.run.args[0]
        return first if isinstance(first, list) else [first]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the formula, as in PyKeOps, and not that of the result. A placeholder counts as one point."""
        return self._lazies[0].shape  # type: ignore[no-any-return]

    @property
    def dtype(self) -> str | None:
        """The dtype of the formula, or None if it holds no array and the arguments will decide."""
        return None if self._lazies[0]._formula.frame.memory is None else self._lazies[0].dtype

    def _array_variables(self) -> list[callfun.Variable]:
        found = callfun.variables_of(self._lazies)
        return [variable for variable in found if type(variable.value) is not Placeholder]

    @cached_property
    def variables(self) -> tuple[Any, ...]:
        """The arrays in the formula, and its Python floats as arrays, as `callfun` takes them."""
        lazy, arrays = self._lazies[0], []
        memory = lazy._formula.frame.memory or self.library.default_memory()
        for value, leaf, _ in self._array_variables():
            if isinstance(value, Number):
                arrays.append(memory.adopt(np.array([value.value], "float64" if leaf.dtype.size == 8 else "float32")))
            else:
                array = reading.current_value(value)
                arrays.append(array[..., 0, :] if leaf.axes == UNIFORM else array)
        return (*arrays, *(other for other in self.run.args[1:2] if isinstance(other, self.library.array_type)))

    def callfun(self, *arguments: Any, **options: Any) -> Any:
        """Run on other arrays: those for the placeholders or a solve's right-hand side, and then for `variables`."""
        (first, *others), held, count = self.run.args, self._array_variables(), self.count
        if hasattr(others[0], "_formula") and not placeholders_in(right := others[0]._formula):
            others[0] = others[0]._of(placeholder(count, right.node.width, AXES.index(right.node.axes)))
            count += 1
        check_count(arguments, count + len(self.variables))
        requirement = "callfun takes {} arrays alone, also in the places of floats"
        arguments = tuple(accepted(self.library, argument, requirement) for argument in arguments)
        if len(self.variables) > len(held):
            *given, others[0] = arguments[count:]
        else:
            given = list(arguments[count:])
        callfun.check_order(
            [each for each, new, own in zip(held, given, self.variables, strict=False) if new is not own]
        )
        new = {
            id(value): _shared(position, leaf.width, AXES.index(leaf.axes))
            for position, (value, leaf, _) in enumerate(held, count)
        }
        opened = [
            lazy._of(Formula(handle, tuple(new.get(id(value), value) for value in values), Frame(mask=frame.mask)))
            for lazy in self._lazies
            for handle, values, frame in [lazy._formula]
        ]
        run = partial(self.run.func, opened if isinstance(first, list) else opened[0], *others)
        return Routine(self.library, run, count + len(held), self.options)(*arguments[:count], *given, **options)

    if not TYPE_CHECKING:  # These only raise, and a type checker would take them to mean that the call works.

        def __iter__(self) -> NoReturn:
            raise TypeError(self._error_message())

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"{name}: {self._error_message()}")

    @staticmethod
    def _error_message() -> str:
        return (
            "This reduction has no result until it is called with its arrays. With placeholders, reduce by a method, "
            "such as K.mean(dim) or K.max_argmax(dim), without keepdim, and work on what the call returns."
        )

    def __repr__(self) -> str:
        return f"<a reduction to be called with {self.count} arrays>"


def _run_in_group(run: Callable[..., Any], count: int, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    with collective_checks.sharing_errors(options):
        check_count(arguments, count)
        return run(arguments, options)


def routine(library: Library, run: partial[Any], wanted: Sequence[Placeholder], options: Mapping[str, Any]) -> Routine:
    """The Routine that calls `run(arguments, options)` with an argument for each of the `wanted` placeholders."""
    # A call with no options left takes the quickest way. None stands for the default, but for a preconditioner.
    given = {
        name: value
        for name, value in options.items()
        if name != "call" and (value is not None or name == "preconditioner")
    }
    return Routine(library, run, 1 + max((variable.position for variable in wanted), default=-1), given)
