"""A step: one function call in a worker process, and how it ended."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed out"
    SKIPPED = "skipped"  # Something that it needs is absent.
    NOT_RUN = "not run"  # Not yet, or there was no time to finish it.


@dataclass(eq=False)
class Step:
    stage: str
    name: str
    job: str  # `module:function`. It may return a dict of data, in which `status` and `detail` are the step's own.
    arguments: list[Any]
    limit: float  # Seconds, after which it counts as hung.
    device: str = ""
    after: "Step | None" = None  # It waits for that step, and is skipped unless that one passes.
    is_peer: bool = False  # Whether it runs only a peer library, whose failure is not ours.
    status: Status = Status.NOT_RUN
    seconds: float = 0.0
    detail: str = ""
    data: dict[str, Any] = field(default_factory=dict)

    @property
    def went_wrong(self) -> bool:
        return self.status in (Status.FAILED, Status.CRASHED, Status.TIMED_OUT)

    def skip(self, reason: str) -> "Step":
        self.status, self.detail = Status.SKIPPED, reason
        return self
