"""PyKeOps's routines over formula strings, for either array library."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._frontend.evaluation.reductions import REDUCTIONS
from portalazy._frontend.inputs import collective_checks
from portalazy._frontend.inputs.array_types import Array
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.options import checked
from portalazy._frontend.inputs.placeholders import check_count
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.inputs.substitution import lay_out_arguments
from portalazy._frontend.linalg import systems
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor
from portalazy._keops.reduction_names import REDUCTION_NAMES
from portalazy._keops.strings import Expression, alias, expression


class _StringRoutine:
    """What `Genred` and `KernelSolve` share: parsed formula strings, and the variables that a call's arguments fill."""

    _kind: ClassVar[type[GenericLazyTensor]]

    def __init__(self, formulas: Sequence[str], aliases: Sequence[str], axis: int, **options: Any) -> None:
        if isinstance(aliases, str):
            raise TypeError(f"aliases is a list of strings, one for each argument: write [{aliases!r}].")
        if not all(isinstance(text, str) for text in (*formulas, *aliases)):
            raise TypeError(f"Formulas and aliases must be strings, not {formulas[0]!r} and {aliases!r}.")
        if axis not in (0, 1):
            raise ValueError(f"axis must be 0 (over i) or 1 (over j), whatever the batch axes, not {axis!r}.")
        self.formula, self.aliases, self.axis = formulas[0], list(aliases), axis
        self._expressions = [expression(text, tuple(aliases)) for text in formulas]
        self._options = options if checked(options, type(self).__name__).sums_in_float64 else {}
        # An alias that no formula uses still counts towards M, N and the batch shape.
        declared = self._expressions[0].declared
        self._variables = list(dict.fromkeys([*declared, *(v for part in self._expressions for v in part.variables)]))
        self.nargs = 1 + max((variable.position for variable in self._variables), default=-1)
        if not self.nargs:
            raise ValueError("A formula needs at least one argument: list them in aliases.")
        self._orders = [self._order(part) for part in self._expressions]

    def _order(self, part: Expression) -> list[int]:
        """The positions in `_variables` of an expression's operands: its own variables, and then all the others."""
        own = [self._variables.index(variable) for variable in part.variables]
        return own + [index for index in range(len(self._variables)) if index not in own]

    def _operands(self, arguments: Sequence[Any]) -> list[GenericLazyTensor]:
        """Check a call's arguments, and return a lazy tensor for each of `_variables`."""
        check_count(arguments, self.nargs)
        arrays = lay_out_arguments(self._kind._library, self._variables, arguments)
        return [self._kind(array, variable.category) for variable, array in zip(self._variables, arrays, strict=True)]

    def _built(self, operands: Sequence[GenericLazyTensor]) -> list[GenericLazyTensor]:
        """The lazy tensor of each formula string."""
        return [
            operands[0]._combine(part, *[operands[index] for index in order])
            for part, order in zip(self._expressions, self._orders, strict=True)
        ]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.formula!r}, {self.aliases}, axis={self.axis})"


class GenericGenred(_StringRoutine):
    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        reduction_op: str = "Sum",
        axis: int = 0,
        dtype: Any = None,
        opt_arg: int | None = None,
        formula2: str | None = None,
        cuda_type: Any = None,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: Any = False,
        use_fast_math: bool = True,
    ) -> None:
        self.reduction_op, self.formula2 = reduction_op, formula2 or None
        self.opt_arg = None if opt_arg is None else whole_number(opt_arg, "opt_arg")
        self._check_reduction()
        formulas = [formula, formula2] if formula2 else [formula]
        super().__init__(
            formulas, aliases, axis, dtype_acc=dtype_acc, use_double_acc=use_double_acc, sum_scheme=sum_scheme
        )

    def _check_reduction(self) -> None:
        name = self.reduction_op
        if name not in REDUCTION_NAMES:
            raise ValueError(f"Unknown reduction_op {name!r}. The reductions are: {', '.join(REDUCTION_NAMES)}.")
        reduction = REDUCTIONS.get(REDUCTION_NAMES[name], REDUCTIONS["logsumexp"])
        if bool(self.formula2) not in ((1,) if name == "LogSumExpWeight" else reduction.weights):
            raise ValueError(f"{name} {'takes no' if self.formula2 else 'needs a'} weight, formula2.")
        if bool(self.opt_arg) != reduction.takes_count:
            raise ValueError(f"{name} {'takes no' if self.opt_arg else 'needs a'} K, opt_arg.")

    def __call__(
        self,
        *args: Any,
        backend: str = "auto",
        device_id: int = -1,
        ranges: Any = None,
        out: Any = None,
        group: Any = None,
    ) -> Any:
        """Vi arguments are (..., M, D), Vj ones (..., N, D), and Pm ones (D,) or (..., D)."""
        options = self._options
        if backend != "auto" or device_id != -1 or ranges is not None or out is not None:
            options = {**options, "backend": backend, "device_id": device_id, "ranges": ranges, "out": out}
        if group is None:
            return self._reduced(args, options)
        with collective_checks.sharing_errors(options := {**options, "group": group}):
            return self._reduced(args, options)

    def _reduced(self, args: Sequence[Any], options: dict[str, Any]) -> Any:
        lazy, *weights = self._built(self._operands(args))
        weight, axis = weights[0] if weights else None, lazy.nbatchdims + self.axis
        return lazy._reduce(REDUCTION_NAMES[self.reduction_op], axis, weight, self.opt_arg or None, **options)


class GenericKernelSolve(_StringRoutine, Generic[Array]):
    def __init__(
        self,
        formula: str,
        aliases: Sequence[str],
        varinvalias: str,
        axis: int = 0,
        dtype_acc: str = "auto",
        use_double_acc: bool = False,
        sum_scheme: str = "auto",
        enable_chunks: bool = True,
        rec_multVar_highdim: Any = None,
        dtype: Any = None,
        cuda_type: Any = None,
        use_fast_math: bool = True,
    ) -> None:
        super().__init__(
            [formula], aliases, axis, dtype_acc=dtype_acc, use_double_acc=use_double_acc, sum_scheme=sum_scheme
        )
        (part,) = self._expressions
        unknown = alias(varinvalias, 0).variable if "(" in varinvalias else part.named.get(varinvalias.strip())
        if unknown is None or unknown not in part.variables or unknown.category == 2:
            raise ValueError(f"varinvalias must name a Vi or Vj variable that the formula uses, not {varinvalias!r}.")
        self.varinvpos, self._unknown = unknown.position, self._variables.index(unknown)

    def __call__(
        self,
        *args: Any,
        backend: str = "auto",
        device_id: int = -1,
        alpha: Any = 1e-10,
        eps: float = 1e-6,
        ranges: Any = None,
        max_iter: int | None = None,
        x0: Any = None,
        preconditioner: Any = "auto",
    ) -> Array:
        """The arguments are as for `Genred`, with the right-hand side in the place of the unknown."""
        operands = self._operands(args)

        def product(vector: Any) -> tuple[Formula, int]:
            unknown = operands[self._unknown] = self._kind(vector, self._variables[self._unknown].category)
            (lazy,) = self._built(operands)
            return lazy._formula, systems.slot_of(unknown._formula.values[0], lazy._formula)

        options = {**self._options, "backend": backend, "device_id": device_id, "ranges": ranges}
        options |= {"alpha": alpha, "eps": eps, "max_iter": max_iter, "x0": x0, "preconditioner": preconditioner}
        given, b = args[self.varinvpos], operands[self._unknown]._formula.values[0]
        is_flat = np.ndim(given) < b.ndim and b.shape[-1] == 1
        kept = (COLUMN, ROW)[self.axis]
        solution: Array = systems.solve_formula(self._kind._library, product, b, kept, is_flat, options)
        return solution


_Genred = TypeVar("_Genred", bound=GenericGenred)


def shorthand(genred: type[_Genred], reduction_op: str) -> Callable[..., _Genred]:
    """Make `generic_sum`, or its counterpart for another reduction."""
    name, library = f"generic_{reduction_op.lower()}", genred._kind._library.name

    def generic(formula: str, output: str, *aliases: str, **kwargs: Any) -> _Genred:
        result = alias(output, 0).variable
        if result.category == 2:
            raise ValueError(f"The output is Vi(dim), for a reduction over j, or Vj(dim), and not {output!r}.")
        count: dict[str, Any] = {"opt_arg": result.width} if reduction_op == "ArgKMin" else {}
        return genred(formula, aliases, reduction_op, 1 - result.category, **count, **kwargs)

    generic.__name__ = generic.__qualname__ = name
    generic.__module__ = genred.__module__
    generic.__doc__ = f"""The `Genred` of {reduction_op}: over j if `output` is a Vi, and over i if it is a Vj.

    >>> import {library}
    >>> routine = {name}("SqDist(x, y)", "a = Vi(1)", "x = Vi(2)", "y = Vj(2)")
    >>> routine({library}.ones((2, 2)), {library}.zeros((1, 2))).tolist()
    {[[0], [0]] if reduction_op.startswith("Arg") else [[2.0], [2.0]]}
    """
    return generic
