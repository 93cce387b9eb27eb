"""Whether torch is tracing a graph, and what becomes of work that needs its tensors' values while it is."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch

_MODES = torch._C._TorchDispatchModeKey


class Sketch:
    """A result that is rough has the right shape and dtype, and the wrong values."""

    is_rough = False
    inherited: Sequence[torch.Tensor] = ()  # The views in the lazy tensors that entered the graph from outside.


_SKETCH: ContextVar[Sketch | None] = ContextVar("portalazy.sketch", default=None)


def is_tracing() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(mode) for mode in (_MODES.FAKE, _MODES.PROXY, _MODES.FUNCTIONAL)
    )


@contextmanager
def sketching() -> Iterator[Sketch]:
    token = _SKETCH.set(sketch := Sketch())
    try:
        yield sketch
    finally:
        _SKETCH.reset(token)


def inherited_views() -> Sequence[torch.Tensor]:
    sketch = _SKETCH.get()
    return () if sketch is None else sketch.inherited


def leave_out(work: str) -> None:
    """Skip work that cannot be traced. Only a caller that will compute the result in another way allows that."""
    sketch = _SKETCH.get()
    if sketch is None:
        raise NotImplementedError(f"{work} reads its tensors' values, and so can be traced only by torch.compile.")
    sketch.is_rough = True
