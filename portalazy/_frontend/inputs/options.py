"""PyKeOps's keyword options for reductions: what each may be, and what it does here."""

import difflib
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, TypedDict

from portalazy._compiler.functions import complex_dispatch
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import ARRAY_RANK, Node
from portalazy._compiler.ir.promotion import cast, promote
from portalazy._frontend.inputs.formula import Frame
from portalazy._frontend.inputs.library import library_of
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._runtime.devices import explicit
from portalazy._runtime.devices.discovery import DRIVERS
from portalazy._runtime.devices.location import HOST

_GPU_BACKENDS = ("GPU", *(f"GPU_{grid}{memory}" for grid in ("1D", "2D") for memory in ("", "_device", "_host")))
_CHOICES = {
    "backend": ("auto", "CPU", *_GPU_BACKENDS),
    "dtype_acc": ("auto", "float16", "bfloat16", "float32", "float64"),
    "sum_scheme": ("auto", "direct_sum", "block_sum", "kahan_scheme"),
}


class Options(NamedTuple):
    ranges: Any = None
    out: Any = None
    backend: str = "auto"
    device_id: int = -1
    dtype_acc: str = "auto"
    use_double_acc: bool = False
    call: bool = True
    is_complex: bool | None = None
    group: Any = None  # Not PyKeOps's; a group of torch.distributed.
    # The rest change nothing: sums are always blocked and compensated, and the planner lays out long vectors.
    sum_scheme: str = "auto"
    enable_chunks: bool = True
    rec_multVar_highdim: Any = None
    use_fast_math: bool = True
    optional_flags: Any = None

    @property
    def sums_in_float64(self) -> bool:
        return self.use_double_acc or self.dtype_acc == "float64"


class CommonOptions(TypedDict, total=False):
    """The keywords of Options that reductions, products and solves all take, for type checkers."""

    ranges: Any
    out: Any
    backend: str | None
    device_id: int | None
    dtype_acc: str | None
    use_double_acc: bool | None
    sum_scheme: str | None
    enable_chunks: bool | None
    rec_multVar_highdim: Any
    use_fast_math: bool | None
    optional_flags: Any


class NamedReductionOptions(CommonOptions, total=False):
    """The keywords of `reduction`, which has parameters of its own for the rest."""

    group: Any


class DeferredOptions(NamedReductionOptions, total=False):
    """The keywords of a reduction, other than `call`."""

    is_complex: bool | None
    other: Any
    opt_arg: int | None


class ReductionOptions(DeferredOptions, total=False):
    """The keywords of a reduction."""

    call: bool


class KeepingOptions(ReductionOptions, total=False):
    """The keywords of a reduction that can keep its axes: one over both i and j, or in torch any."""

    keepdim: bool
    keepdims: bool


class SolveOptions(CommonOptions, total=False):
    """The keywords of `solve`."""

    alpha: Any
    eps: float
    max_iter: int | None
    x0: Any
    preconditioner: Literal["auto"] | Callable[[Any], Any] | None


def checked(given: Mapping[str, Any], caller: str) -> Options:
    """Validate the keyword options that the function named `caller` was given. None stands for an option's default."""
    for name, value in given.items():
        if name not in Options._fields:
            raise TypeError(
                f"{caller} has no option {name!r}. {_advice_on(name)}The options are: {', '.join(Options._fields)}."
            )
        if name in _CHOICES and value is not None and value not in _CHOICES[name]:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, _CHOICES[name]))}, not {value!r}.")
    options = Options(**{name: value for name, value in given.items() if value is not None})
    whole_number(options.device_id, "device_id")
    if options.use_double_acc and options.dtype_acc not in ("auto", "float64"):
        raise ValueError(f"use_double_acc=True means dtype_acc='float64', and not {options.dtype_acc!r}: give one.")
    return options


def _advice_on(unknown: str) -> str:
    """A sentence on what to write in place of an option that does not exist, or nothing."""
    if unknown == "dtype":
        return "To add up in float64, pass dtype_acc='float64'. For another type of result, convert the arrays. "
    if unknown in ("keepdim", "keepdims"):
        return "To use a result in a formula, wrap it in Vi or Vj. "
    if unknown in ("where", "mask"):
        return "To leave pairs out, reduce K.masked(mask). "
    return "".join(
        f"Did you mean {name}? " for name in difflib.get_close_matches(unknown, ("dim", "axis", *Options._fields), 1)
    )


def check_for_vector_axis(given: Mapping[str, Any], caller: str) -> None:
    """Validate the options of a reduction over the vector axis, whose result is lazy."""
    options = checked(given, caller)
    if options.out is not None or options.ranges is not None or options.group is not None:
        raise TypeError(
            f"{caller} over the vector axis gives a lazy tensor, and takes no out or ranges, and no group. Pass dim."
        )


def device_for(options: Options, frame: Frame) -> AbstractContextManager[None]:
    """A context that selects the device that the options ask for.

    A device that the user has selected wins, since libraries hard-code these options.
    """
    if options.backend == "CPU":
        return nullcontext() if explicit.selected() else explicit.use("cpu")
    if options.device_id < 0 or explicit.selected():
        return nullcontext()
    location = frame.memory.location if frame.memory else HOST
    if location.kind == "cuda" and location.index != options.device_id:
        raise ValueError(
            f"device_id is {options.device_id}, but the tensors are on cuda:{location.index}. Leave it out."
        )
    if location == HOST and DRIVERS["cuda"].discover():
        return explicit.use(f"cuda:{options.device_id}")
    return nullcontext()


@complex_dispatch.takes_complex
def widened(node: Node) -> Node:
    """The node in float64, for a sum that is to accumulate in that type."""
    return cast(promote(node, DType.FLOAT64), DType.FLOAT64, ARRAY_RANK)


def write_out(result: Any, out: Any) -> Any:
    """Copy a result into `out`, with its derivatives, and return `out`. A pair of results needs a pair of arrays."""
    if isinstance(result, tuple):
        if not isinstance(out, tuple | list) or len(out) != len(result):
            raise TypeError("This reduction gives values and indices, so out must be a pair of arrays.")
        return tuple(map(write_out, result, out))
    if not isinstance(out, type(result)):
        raise TypeError(f"out must be a {type(result).__name__}, like the result, and not a {type(out).__name__}.")
    if _can_hold(tuple(out.shape), tuple(result.shape)):
        result = result.reshape(out.shape)
    if _description(out) != _description(result):
        raise ValueError(f"out must be {_description(result)}, like the result, and not {_description(out)}.")
    if getattr(out, "grad_fn", None) is not None:
        # A buffer that a loop fills again would otherwise keep every earlier step's graph.
        library_of(out).drop_history(out)
    out[...] = result
    return out


def _can_hold(out: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Whether a result may be reshaped to fill `out`.

    PyKeOps fills the memory of an `out` of any shape. We take the shapes that leave no doubt about the entries' order.
    """
    return [size for size in out if size != 1] in ([size for size in result if size != 1], [math.prod(result)])


def _description(array: Any) -> str:
    return f"{array.dtype} of shape {tuple(array.shape)} on {getattr(array, 'device', 'cpu')}"
