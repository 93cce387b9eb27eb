"""The findings so far, which are written to disk after every step."""

import argparse
import json
import time
import traceback
from collections.abc import Sequence
from typing import Any

from tools.gpu_report import tables
from tools.gpu_report.steps import Status, Step
from tools.gpu_report.worker import write_atomically

_VERDICTS = {
    0: "Every step that could run here passed.",
    1: "Some steps went wrong.",
    2: "There was no device to check.",
    3: "Nothing of ours has gone wrong, but not every step has run.",
}
_MOST_FAULTS_IN_SUMMARY = 12


class Report:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._started = options, time.monotonic()
        self.steps: list[Step] = []
        self.software: dict[str, Any] = {}
        self.devices: dict[str, str] = {}
        self.notes: list[str] = []
        self.jobs = 0
        self.is_finished = False
        self.write()

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self._started

    def add(self, steps: Sequence[Step]) -> None:
        self.steps += steps
        self.write()

    def update(self, step: Step) -> None:
        self.write()
        if step.went_wrong or (step.status == Status.PASSED and step.stage not in ("conformance", "compiles")):
            print(f"{self._seconds:4.0f} s  {step.status}: {step.stage}: {step.name}", flush=True)

    def exit_status(self) -> int:
        if any(step.went_wrong and not step.is_peer for step in self.steps):
            return 1
        if not self.is_finished or any(step.status == Status.NOT_RUN for step in self.steps):
            return 3
        return 0 if self.devices else 2

    def write(self) -> None:
        fields = ("stage", "name", "device", "status", "detail")
        content = {
            "finished": self.is_finished,
            "exit_status": self.exit_status(),
            "seconds": round(self._seconds, 1),
            "options": {name: value for name, value in vars(self._options).items() if name != "out"},
            "workers": self.jobs,
            "software": self.software,
            "devices": self.devices,
            "notes": self.notes,
            "steps": [
                {name: getattr(step, name) for name in fields} | {"seconds": round(step.seconds, 1), "data": step.data}
                for step in self.steps
            ],
        }
        # JSON has no infinity, which is the error of a result that holds NaN.
        strict = json.loads(json.dumps(content), parse_constant=str)
        write_atomically(self._options.out / "report.json", json.dumps(strict, indent=1))
        try:
            text = self._markdown()
        except Exception:  # The figures are safe in the other file, and the run must go on.
            text = f"See report.json. This page could not be made:\n\n{traceback.format_exc()}"
        write_atomically(self._options.out / "report.md", text)

    def _verdict(self) -> str:
        return f"{_VERDICTS[self.exit_status()]} {self._seconds:.0f} s of {60 * self._options.minutes:.0f} were used."

    def _markdown(self) -> str:
        facts = [f"- `{name}`: {description}" for name, description in self.devices.items()]
        for name, value in self.software.items():
            text = ", ".join(f"{key} {each}" for key, each in value.items()) if isinstance(value, dict) else value
            facts += [f"- {name}: {text}"] if text else []
        wrong = [step for step in self.steps if step.went_wrong]
        sections = {
            "Machine": facts,
            "Notes": [f"- {note}" for note in self.notes],
            "Steps": tables.counts(self.steps),
            "What went wrong": [f"### {_title(step)}\n\n````\n{step.detail.strip()}\n````\n" for step in wrong],
            "Conformance": tables.conformance(self.steps),
            "Benchmarks": tables.benchmarks(self.steps) + tables.peers_ways(self.steps),
            "Skipping": tables.trees(self.steps),
            "Far fields": tables.far_fields(self.steps),
            "Other plans": tables.plans(self.steps),
            "Left out": tables.left_out(self.steps),
        }
        parts = (f"## {title}\n\n" + "\n".join(lines) for title, lines in sections.items() if lines)
        return "\n\n".join(("# portalazy GPU report", self._verdict(), *parts)) + "\n"

    def summary(self) -> str:
        wrong = sorted((step for step in self.steps if step.went_wrong), key=lambda step: step.is_peer)
        faults = [f"{_title(step)}: {step.detail.partition(chr(10))[0]}"[:240] for step in wrong]
        if len(faults) > _MOST_FAULTS_IN_SUMMARY:
            faults[_MOST_FAULTS_IN_SUMMARY:] = [f"... and {len(faults) - _MOST_FAULTS_IN_SUMMARY} more"]
        parts = (
            [f"{name}: {description}" for name, description in self.devices.items()] + self.notes,
            tables.benchmarks(self.steps),
            tables.trees(self.steps),
            tables.far_fields(self.steps),
            tables.best_plans(self.steps),
            tables.counts(self.steps),
            faults,
            [self._verdict(), f"The report is in {self._options.out / 'report.md'} and report.json."],
        )
        return "".join("\n" + "\n".join(lines) + "\n" for lines in parts if lines).rstrip()


def _title(step: Step) -> str:
    return f"{step.stage}: {step.name} {step.status}{' (a peer)' * step.is_peer}"
