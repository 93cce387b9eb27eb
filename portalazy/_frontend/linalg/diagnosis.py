"""Finds out why a system does not converge, and says so."""

import math
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from portalazy._frontend.inputs.library import library_of
from portalazy._frontend.linalg.krylov import Space
from portalazy._frontend.linalg.operators import Matvec

SLIGHTLY_UNSYMMETRIC, CLEARLY_UNSYMMETRIC = 1e-4, 1e-2  # Rounding in float32 gives about 1e-6.


class Examination(NamedTuple):
    """What three products with random vectors show of each system's matrix A."""

    gain: Any  # The root mean square of its singular values. The rounding error of a product is in proportion to it.
    asymmetry: Any  # About |A - A'| / |A|, in Frobenius's norm.


def random_like(array: Any, generator: np.random.Generator, shape: tuple[int, ...]) -> Any:
    """Real normal numbers, with the dtype and the device of `array`. No library's global generator is touched."""
    library = library_of(array)
    _, dtype, memory = library.admit(array)
    return library.converted(memory.adopt(generator.standard_normal(shape, np.float32)), dtype)


def examine(space: Space, times: Matvec, like: Any) -> Examination:
    generator, shape = np.random.default_rng(0), tuple(like.shape)
    vectors = [random_like(like, generator, shape) for _ in range(3)]
    if "complex" in str(like.dtype):
        vectors = [vector + 1j * random_like(like, generator, shape) for vector in vectors]
    products = [(vector, times(vector)) for vector in vectors]
    gain = space.xp.sqrt(sum(space.dot(image, image) for _, image in products) / 3)
    # u . A v has about the size of the norm of A v. One pair alone could agree by chance.
    gaps = [space.dot(u, of_v) - space.dot(of_u, v) for (u, of_u), (v, of_v) in combinations(products, 2)]
    unknowns = math.prod(shape[axis] for axis in space.axes)
    return Examination(gain, space.xp.sqrt(sum(gap**2 for gap in gaps) * unknowns / 3) / gain)


def not_finite(is_in_b: bool) -> str:
    if is_in_b:
        return "solve needs a finite system, but the right-hand side is not finite: it holds NaN or infinity."
    return (
        "solve needs a finite system, but the matrix or alpha is not finite: a product gives NaN or infinity. Check "
        "the points, and K.diagonal(): a formula such as r * r * r.log() or 1 / r has no value at a distance of 0."
    )


def cause(asymmetry: float, dtype: str, has_users_preconditioner: bool) -> str:
    """Why a finite system has stalled, and what to do about it."""
    if asymmetry > SLIGHTLY_UNSYMMETRIC:
        kind, adjoint = ("Hermitian", "K.conj().T") if "complex" in dtype else ("symmetric", "K.T")
        return (
            f"The matrix seems not to be {kind}: it differs from {adjoint} by about {asymmetry:.1g} of its size. "
            f"Check that its rows and its columns have the same points and the same mask, or solve "
            f"({adjoint} @ K).solve({adjoint} @ b, alpha=...)."
        )
    wider = {"float32": ", or float64", "complex64": ", or complex128"}.get(dtype, "")
    check = " Check too that the preconditioner is symmetric and positive definite." * has_users_preconditioner
    return f"The matrix seems singular, or too ill-conditioned for {dtype}. Use a larger alpha or eps{wider}.{check}"
