"""Lets the front end run on fake tensors, which have shapes and no values, by skipping the work that needs values."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch


class FakeRun:
    """What is known about one run of the front end on fake tensors."""

    has_skipped_work = False  # If so, its results have the right shapes and dtypes, but would have the wrong values.
    outside_views: Sequence[torch.Tensor] = ()  # The views held by lazy tensors that entered the graph from outside.


_CURRENT: ContextVar[FakeRun | None] = ContextVar("portalazy.fake_run", default=None)


@contextmanager
def fake_run() -> Iterator[FakeRun]:
    """Allow `leave_out` in the block. If work was skipped, the caller must compute the results in another way."""
    token = _CURRENT.set(run := FakeRun())
    try:
        yield run
    finally:
        _CURRENT.reset(token)


def is_in_fake_run() -> bool:
    return _CURRENT.get() is not None


def outside_views() -> Sequence[torch.Tensor]:
    run = _CURRENT.get()
    return () if run is None else run.outside_views


def leave_out(work: str) -> None:
    """Note that the named work is being skipped because it needs values. Outside a `fake_run`, that is an error."""
    run = _CURRENT.get()
    if run is None:
        raise NotImplementedError(f"{work} reads its tensors' values, and so can be traced only by torch.compile.")
    run.has_skipped_work = True
