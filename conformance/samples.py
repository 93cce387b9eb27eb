"""Draws the random array of an input for a trial."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy.conformance.cases import BATCHES, Case
from portalazy.conformance.records import REAL, Input
from portalazy.conformance.trials import SPECIAL, SPRINKLES, Trial

_GRID = {"float16": 2.0**-24, "float32": 2.0**-19, "float64": 2.0**-47}
_COARSE_GRID = 2.0**-8


def role_of(spec: Input, case: Case) -> str:
    """Whether the input is a row, a column or a parameter in this case."""
    return _reduced_role(case) if spec.role == "reduced" else spec.role


def _reduced_role(case: Case) -> str:
    return "column" if case.axis == "j" else "row"


def draw(spec: Input, case: Case, trial: Trial, random: np.random.Generator) -> NDArray[Any]:
    """An array of shape (..., length, width). A parameter's length is 1."""
    role = role_of(spec, case)
    reduced = role == _reduced_role(case)
    length = 1 if role == "parameter" else trial.reduced if reduced else trial.kept
    shape = (*BATCHES[case.batch][role], length, spec.width)
    dtype = case.dtype if spec.dtype == REAL else spec.dtype
    if dtype == "bool":
        return random.random(shape) < 0.5
    if dtype not in _GRID or trial.data == "ties":
        return random.integers(math.ceil(spec.low), math.floor(spec.high), shape, endpoint=True).astype(dtype)

    step = _COARSE_GRID if spec.coarse else _GRID[dtype]
    values: NDArray[Any] = np.round(random.uniform(spec.low, spec.high, shape) / step) * step
    if spec.special and trial.data == "special":
        values = random.choice(SPECIAL, shape)
        if role != "parameter":
            values[..., 0] = SPECIAL[trial.variant] if reduced else np.resize(SPECIAL, length)
    if spec.special and trial.data == "sprinkled" and reduced:
        for where, value in SPRINKLES[trial.variant]:
            values[..., slice(*where), 0] = value
    if spec.special and trial.data == "stray" and not reduced and role != "parameter":
        values[..., :3, 0] = SPECIAL[:3]
    return values.astype(dtype)
