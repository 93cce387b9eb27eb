"""The base class of lazy tensors: the formula that one holds, its shape, and how an operation makes the next one."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, Self

import numpy as np

from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._frontend.inputs import arrays, formula, placeholders, reading, variables
from portalazy._frontend.inputs.array_types import is_sparse
from portalazy._frontend.inputs.foreign import is_array_like
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.library import MIXED_LIBRARIES, Library

_new = object.__new__


def _is_matrix(x: Any) -> bool:
    shape: tuple[int, ...] = np.shape(x) if is_array_like(x) and not is_sparse(x) else ()
    return len(shape) == 2 and shape[0] > 1


def sources_of(operand: Any, built: Formula) -> Sequence[Any]:
    """The `_sources` of a lazy operand, or for any other operand the values of its formula `built`."""
    return getattr(operand, "_sources", built.values)


class Symbolic:
    """A Formula and its array library. The mixins in `tensor/` add the methods that users call."""

    # For `callfun`: a list of the operands' own `_sources`, in PyKeOps's order, or a tuple of values in no known order.
    # As a slot, it stays out of pickles and of torch.compile's records.
    __slots__ = ("__dict__", "__weakref__", "_sources")

    __pandas_priority__ = 5000  # Above a DataFrame's, so that `series * K` comes here.

    _library: ClassVar[Library]
    _formula: Formula
    _is_slice = False  # In torch it would be a view, through which an in-place edit reaches the whole.

    def __init_subclass__(cls, **options: Any) -> None:
        """Give each method that a factory has made the name that it has in the class, for `help` and for pickle."""
        super().__init_subclass__(**options)
        made = {name: each for name, each in vars(cls).items() if isinstance(each, FunctionType)}
        for name in [name for name, each in made.items() if each.__name__ == "method"]:
            made[name].__name__, made[name].__qualname__ = name, f"{cls.__name__}.{name}"

    def __init__(
        self, x: Any, axis: int | None = None, is_complex: bool = False, *, placement: str | None = None
    ) -> None:
        library = self._library
        if not is_complex and axis != 2 and isinstance(x, library.array_type):  # The usual case comes first.
            self._formula = built = variables.variable(library, x, axis, placement)
            self._sources: Sequence[Any] = built.values
            return
        if isinstance(x, Symbolic) and axis is None and placement is None:
            self._formula = self._operand(x)
        elif type(x) is tuple and axis is None and placeholders.Placeholder.fits(x):
            self._formula = placeholders.placeholder(*x)
        elif axis == 2 and placement is None and _is_matrix(x):  # One parameter for each batch entry.
            self._formula = arrays.of_weights(self._library, x, 1)
        else:
            self._formula = variables.variable(self._library, x, axis, placement)
        if is_complex and not self.is_complex:
            self._formula = placeholders.as_complex(self._formula)
        self._sources = sources_of(x, self._formula)

    @classmethod
    def _of(cls, built: Formula) -> Self:
        """Wrap a formula in a lazy tensor of this class, without any check."""
        lazy = _new(cls)
        lazy._formula, lazy._sources = built, built.values
        return lazy

    def _with(self, built: Formula) -> Self:
        """Like `_of`, for a formula that has the same variables as this tensor, whose order it keeps."""
        lazy = _new(type(self))
        lazy._formula, lazy._sources = built, getattr(self, "_sources", built.values)
        return lazy

    def _operand(self, other: Any) -> Formula:
        """The formula of an operand: a lazy tensor of the same library, an array, a number or a list."""
        if not isinstance(other, Symbolic):
            return formula.of_number(other) if type(other) is float else variables.variable(self._library, other)
        if other._library is not self._library:
            raise TypeError(MIXED_LIBRARIES)
        return other._formula

    def _map(self, build: Callable[..., Node], *settings: Hashable) -> Self:
        """The lazy tensor of `build(node, *settings)`, for this tensor's node."""
        lazy, own = _new(type(self)), self._formula
        lazy._formula, lazy._sources = formula.apply_to_one(build, own, settings), getattr(self, "_sources", own.values)
        return lazy

    def _combine(self, build: Callable[..., Node], *operands: Any) -> Self:
        """The lazy tensor of `build(*nodes)`, for the nodes of the operands, whose shapes must broadcast."""
        parts = [*map(self._operand, operands)]
        lazy = self._of(formula.apply(build, parts))
        lazy._sources = [getattr(self, "_sources", ()), *map(sources_of, operands, parts)]
        return lazy

    def _combine_with(self, build: Callable[..., Node], other: Any, reflected: bool) -> Self:
        """`_combine` for this tensor and one more operand, which comes first if `reflected`. Operators use it."""
        kind, own = type(self), self._formula
        if type(other) is kind:
            part = other._formula
            sources = getattr(other, "_sources", part.values)
        elif type(other) is float:
            part = formula.of_number(other)
            sources = part.values
        else:
            part = self._operand(other)
            sources = sources_of(other, part)
        lazy = _new(kind)
        lazy._formula = formula.apply(build, (part, own) if reflected else (own, part))
        lazy._sources = [getattr(self, "_sources", own.values), sources]
        return lazy

    @property
    def _shape(self) -> tuple[int, ...]:
        """(..., M, N, D), even when D is 1."""
        return self._formula.shape

    @property
    def shape(self) -> tuple[int, ...]:
        """(..., M, N, D), or (..., M, N) when D is 1."""
        shape = self._shape
        return shape[:-1] if shape[-1] == 1 else shape

    @property
    def dtype(self) -> str:
        """One of "float16", "bfloat16", "float32", "float64", "complex64", "complex128", "int64" and "bool"."""
        return arrays.dtype_of_formula(self._library, self._formula)

    @property
    def is_complex(self) -> bool:
        """Whether the values are complex. As in PyKeOps, this is not a method."""
        return is_complex(self._formula.node)

    @property
    def ndim(self) -> int:
        """D, the length of the vector axis, as in PyKeOps. For the number of axes, see `dim`."""
        return self._formula.node.width

    def dim(self) -> int:
        """The number of axes, counting the vector axis even when its length is 1."""
        return len(self._formula.frame.batch) + 3

    @property
    def ni(self) -> int | None:
        """M, or None if nothing depends on i."""
        return self._formula.frame.rows

    @property
    def nj(self) -> int | None:
        """N, or None if nothing depends on j."""
        return self._formula.frame.columns

    @property
    def batchdims(self) -> tuple[int, ...] | None:
        """The batch shape, or None if there is none."""
        return self._formula.frame.batch or None

    @property
    def nbatchdims(self) -> int:
        """The number of batch axes."""
        return len(self._formula.frame.batch)

    @property
    def axis(self) -> int | None:
        """For a variable: 0 for rows, 1 for columns, 2 for a parameter. None for anything computed."""
        node = self._formula.node
        return {ROW: 0, COLUMN: 1}.get(node.axes, 2) if node.op == "input" and len(self._formula.values) == 1 else None

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A lazy tensor has no truth value. Write conditions with &, | and ~, as in (a < x) & (x < b), "
            "and choose between values with ifelse."
        )

    if TYPE_CHECKING:

        def __iter__(self) -> Iterator[Self]: ...  # Python makes this of `__getitem__`, as in `x, y, z = Vi(points)`.

    else:  # These only raise, and a type checker would take them to mean that the call works.

        def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
            raise TypeError(
                f"A lazy tensor of shape {self.shape} stores no values. Reduce it, or call .dense(). "
                "To index a NumPy array with it, write portalazy.lookup(array, index). "
                "For a DataFrame or a Series on the left of @, write x.to_numpy() @ K."
            )

        def __len__(self) -> NoReturn:
            """This is also the first thing that `torch.tensor` and `torch.as_tensor` ask for."""
            raise TypeError(
                f"A lazy tensor of shape {self.shape} stores no values, and has no len(). For an array of its "
                "values, call .dense(), and for its sizes, read .shape."
            )

        def __float__(self) -> NoReturn:
            raise TypeError(
                f"A lazy tensor of shape {self.shape} is not a number. Reduce it over i or j, as in K.sum(dim=1). "
                "For a function of each entry, use a method such as K.exp(), and not the module math."
            )

        __int__ = __float__

        def __setitem__(self, key: Any, value: Any) -> NoReturn:
            raise TypeError(
                "A lazy tensor stores no values to assign to. Write condition.ifelse(value, K) to replace some, or "
                "K.masked(mask) to leave pairs out."
            )

    def __copy__(self) -> Self:
        return self._with(self._formula)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        ((handle, values, frame),) = reading.current([self._formula])
        values, mask = copy.deepcopy((values, frame.mask), memo)
        return self._of(Formula(handle, values, frame._replace(mask=mask)))
