"""Complex arrays on their way into a formula and out of a reduction. Kernels see their two parts as real arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portalazy._compiler.functions import complex_dispatch, composites
from portalazy._compiler.functions.complex_dispatch import is_complex
from portalazy._compiler.ir import vector_ops
from portalazy._frontend.inputs.formula import Formula, apply
from portalazy._frontend.inputs.library import Library

STORAGE = ("complex64", "complex128")


def of_array(library: Library, array: Any, make: Callable[[Any], Formula]) -> Formula:
    """The formula of a complex array. `make` gives the formula of a real one.

    Both parts are views, so nothing is copied and gradients reach the complex array.
    """
    if getattr(array, "is_conj", bool)():  # torch has only noted that it is conjugated.
        return apply(complex_dispatch.conj, [of_array(library, library.anchored(array.conj(), array), make)])
    return apply(
        complex_dispatch.from_parts, [make(library.anchored(part, array)) for part in (array.real, array.imag)]
    )


def _items(data: Any) -> Sequence[Any]:
    return data if isinstance(data, list | tuple) else [data]


def has_complex_number(data: Any) -> bool:
    """Whether this is a complex number, or a list of numbers with a complex one among them."""
    kinds = [isinstance(item, complex | np.complexfloating) for item in _items(data)]
    return any(kinds) and all(isinstance(item, int | float | complex | np.number) for item in _items(data))


def of_numbers(data: Any, make: Callable[[Any], Formula]) -> Formula:
    """The formula of a complex number or a list of them. `make` gives the formula of a list of real numbers.

    A factor such as `2j` gets no real part, which halves the work.
    """
    numbers = list(map(complex, _items(data)))
    real, imaginary = [number.real for number in numbers], make([number.imag for number in numbers])
    if not any(real):
        return apply(complex_dispatch.times_i, [imaginary])
    return apply(complex_dispatch.from_parts, [make(real), imaginary])


def planar(formula: Formula) -> Formula:
    """A real formula of twice the width: all the real parts, and then all the imaginary parts."""
    return apply(complex_dispatch.planar, [formula])


def real_operands(name: str, operands: Sequence[Formula]) -> list[Formula]:
    """Real operands for a reduction of complex ones. Reducing them gives the complex result in `planar` form."""
    *logits, summed = operands
    if name not in ("sum", "mean", "sumsoftmaxweight") or any(is_complex(each.node) for each in logits):
        raise TypeError(
            f"{name} does not take complex values here: only sums, and the weight of sumsoftmaxweight, can be complex. "
            "Reduce z.real, z.imag or z.abs()."
        )
    if logits and logits[0].node.width > 1:
        width = logits[0].node.width
        summed = apply(composites.repeated, [summed], width) if summed.node.width == 1 else summed
        logits = [apply(vector_ops.concat, logits * 2)]
    return [*logits, planar(summed)]


def from_planar(library: Library, result: Any) -> Any:
    """The complex array whose real and imaginary parts are the two halves of the last axis of `result`."""
    half = result.shape[-1] // 2
    return library.complex_from_parts(result[..., :half], result[..., half:])
