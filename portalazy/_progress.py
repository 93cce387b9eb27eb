"""The progress bar of a long call."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

_QUIET_SECONDS = 3.0
_OFF = ("0", "false", "no", "off")
_FORMAT = "portalazy {desc} {percentage:3.0f}%|{bar}| {elapsed} spent, {remaining} left{postfix}"

_shown: bool | None = None
_current: ContextVar["Progress | None"] = ContextVar("portalazy.progress", default=None)
_report_to_parent: ContextVar[Callable[[float], None] | None] = ContextVar("portalazy.whole", default=None)


def show_progress(shown: bool | None) -> None:
    """Whether a call that lasts more than three seconds draws a bar on stderr, in every thread.

    `None` returns to the default: a bar if stderr is a terminal, unless PORTALAZY_PROGRESS is 0.

    >>> import portalazy
    >>> portalazy.show_progress(False)
    >>> portalazy.show_progress(None)
    """
    global _shown
    if shown is not None and not isinstance(shown, bool):
        raise TypeError(f"show_progress() takes True, False or None, not {shown!r}.")
    _shown = shown


def _is_wanted() -> bool:
    if _shown is not None:
        return _shown and sys.stderr is not None
    if os.environ.get("PORTALAZY_PROGRESS", "").lower() in _OFF:
        return False
    try:
        return bool(sys.stderr.isatty())
    except (AttributeError, ValueError):  # It is absent, closed, or no file.
        return False


def _new_bar(title: str, total: float, spent: float) -> Any:
    from tqdm.std import tqdm  # Not `tqdm.tqdm`, which some programs replace with a function.

    # tqdm's own lock would fix multiprocessing's start method, and its monitor thread would outlive the call.
    alone = type("Bar", (tqdm,), {"monitor_interval": 0, "_lock": threading.RLock()})
    bar = alone(desc=title, total=total, leave=False, bar_format=_FORMAT, smoothing=0)
    if not bar.disable:  # As by TQDM_DISABLE. Such a bar has no clock, and draws nothing.
        bar.start_t -= spent
    return bar


class Stopped(Exception):
    """Raised in one part of a call to end it, after another thread's part has failed or been interrupted."""


class Progress:
    """Tracks how much of `total` is done, and draws the bar. Inside its `with`, backends update it through `report`."""

    def __init__(self, device: str, total: float, *, title: str = "") -> None:
        self._title, self._total, self._remark = title or f"on {device}", total, ""
        self._done = 0.0
        self._bar: Any = None
        self._start = time.monotonic()
        self._report_to_parent, self._thread = _report_to_parent.get(), threading.get_ident()
        self._parts: dict[object, float] = {}  # How much each running part has done so far.
        self._is_stopped = False

    def __enter__(self) -> Self:
        self._token = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._token)
        if self._bar is not None:
            self._bar.close()

    def advance(self, amount: float) -> None:
        self._done += amount
        self.show(0)

    @property
    def is_long(self) -> bool:
        """Whether enough time has passed for a bar. Until then, nobody need work out what `move_to` takes."""
        return time.monotonic() - self._start >= _QUIET_SECONDS / 2 and _is_wanted()

    def move_to(self, done: float, remark: str) -> None:
        """Set how much is done, for work that does not add up in parts. The remark is drawn after the bar."""
        self._done, self._remark = done, remark
        self.show(0)

    @contextmanager
    def part(self, amount: float) -> Iterator[None]:
        """Count the block, which may run in any thread, as `amount` of the total.

        A Progress that is made inside the block reports to this one, and draws no bar of its own.
        """

        def note(fraction: float) -> None:
            if self._is_stopped:
                raise Stopped
            self._parts[note] = fraction * amount
            if threading.get_ident() == self._thread:
                self.show(0)

        note(0)
        token = _report_to_parent.set(note)
        try:
            yield
        finally:
            _report_to_parent.reset(token)
            del self._parts[note]
        self._done += amount

    def stop(self) -> None:
        """Make each part raise `Stopped` at its next report."""
        self._is_stopped = True

    def show(self, under_way: float) -> None:
        """Update the bar. `under_way` is how much the running launch has done, beyond what `advance` has counted."""
        under_way += sum(self._parts.copy().values())
        done, spent = min(self._done + under_way, self._total), time.monotonic() - self._start
        if self._report_to_parent:
            return self._report_to_parent(done / (self._total or 1))
        if self._bar is None and spent >= _QUIET_SECONDS and _is_wanted():
            self._bar = _new_bar(self._title, self._total, spent)
        if self._bar is not None:
            self._bar.n, self._bar.postfix = done, self._remark
            self._bar.refresh()


def report(under_way: float) -> None:
    """Tell the current Progress, if there is one, how much the running launch has done so far."""
    if current := _current.get():
        current.show(under_way)
