"""The small functions of `pykeops.common`."""

import importlib
from collections.abc import Callable
from typing import Any

from portalazy._frontend.linalg import iteration
from portalazy._frontend.linalg.krylov import Space
from portalazy._runtime.devices.discovery import devices


def axis2cat(axis: int) -> int:
    """The category of a reduction's result: a sum over i (0) is a Vj (1), and the other way round."""
    if axis not in (0, 1):
        raise ValueError(f"Expected 0 (i) or 1 (j), not {axis!r}.")
    return 1 - axis


def cat2axis(cat: int) -> int:
    return axis2cat(cat)


def _name_of(binding: str) -> str:
    if binding not in ("numpy", "torch", "pytorch"):
        raise ValueError(f"The array library is 'numpy' or 'torch', not {binding!r}.")
    return binding.removeprefix("py")


def ConjugateGradientSolver(binding: str, linop: Callable[[Any], Any], b: Any, eps: float = 1e-6) -> Any:
    """The `a` with `linop(a) == b`, for any symmetric positive definite function."""
    xp = importlib.import_module(_name_of(binding))
    return iteration.solve(Space(xp, tuple(range(b.ndim))), linop, b, eps)


def WarmUpGpu(lang: str) -> None:
    """Start the drivers and the compiler, so that a timing which follows does not pay for them."""
    xp, ours = importlib.import_module(_name_of(lang)), importlib.import_module(f"portalazy.{_name_of(lang)}")
    devices()
    ours.Vi(xp.ones((1, 1), dtype=xp.float32)).sum(dim=0)


def pyKeOps_Print(message: str, **kwargs: Any) -> None:
    if importlib.import_module("pykeops").verbose:
        print(message, **kwargs)


def pyKeOps_Message(message: str, use_tag: bool = True, **kwargs: Any) -> None:
    pyKeOps_Print(f"[portalazy] {message}" if use_tag else message, **kwargs)


def pyKeOps_Warning(message: str) -> None:
    pyKeOps_Message(f"Warning: {message}")
