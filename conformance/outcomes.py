"""The outcome of a case, as plain data for the report."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Failure:
    record: str
    check: str
    trial: str
    detail: str


@dataclass
class Outcome:
    device: str
    family: str
    case: str
    checks: int = 0
    worst: dict[str, float] = field(default_factory=dict)  # The largest passing error, by float type.
    failures: list[Failure] = field(default_factory=list)
    skipped: str = ""  # The reason, if the device cannot run it.
