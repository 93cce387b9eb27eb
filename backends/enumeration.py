"""Lists a driver's devices once, on first use, and guards the driver against use in a forked child."""

import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from portalazy.backends.interface import Backend


class Findings(NamedTuple):
    backends: list[Backend]
    advice: list[str]  # What is missing and how to get it, a line each.


class DeviceList:
    """Runs `search` once however many threads ask, so that each device has one backend.

    `is_started_by_others` says whether other code in this process has used the driver, which a fork breaks just the
    same.
    """

    def __init__(
        self, driver: str, search: Callable[[], Findings], is_started_by_others: Callable[[], bool] = lambda: False
    ) -> None:
        self._driver = driver
        self._search = search
        self._is_started_by_others = is_started_by_others
        self._lock = threading.Lock()
        self._findings: Findings | None = None
        self._started = False
        # A driver's threads and locks do not survive a fork: in the child, its calls hang or fail.
        self._inherited = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def findings(self) -> Findings:
        if self._inherited:
            return Findings([], [self._fork_advice()])
        if self._findings is None:
            with self._lock:
                if self._findings is None:
                    self._started = True
                    self._findings = self._search()
        return self._findings

    def refuse_forked_child(self) -> None:
        if self._inherited:
            raise RuntimeError(self._fork_advice())

    def _after_fork(self) -> None:
        self._lock = threading.Lock()
        self._inherited = self._started or self._is_started_by_others()

    def _fork_advice(self) -> str:
        return (
            f"{self._driver} cannot run in a process forked from one that has used it. "
            "Start workers with the 'spawn' method, or call portalazy.use('cpu') in them."
        )
