"""Runs steps in worker processes.

Importing torch takes seconds, so a worker is reused until a step goes wrong in it.
"""

import contextlib
import itertools
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from tools.gpu_report.steps import Status, Step

ROOT = Path(__file__).parents[2]
_POLL_SECONDS = 0.02
_GRACE_SECONDS = 1.0  # For a worker to print where it hangs, and for one that is killed to leave the GPU.
_LOG_CHARACTERS = 4000
_MOST_HANGS = 3


class _Worker:
    def __init__(self, stem: Path, environment: dict[str, str]) -> None:
        self._log, self._answer = stem.with_suffix(".log"), stem.with_suffix(".json")
        with self._log.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tools.gpu_report.worker"],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                cwd=ROOT,
                env=environment,
                start_new_session=True,  # So that its compilers can be killed with it.
            )

    def start(self, step: Step) -> None:
        self.step, self._started, self._logged = step, time.monotonic(), self._log.stat().st_size
        request = {"job": step.job, "arguments": step.arguments, "limit": step.limit, "answer": str(self._answer)}
        with contextlib.suppress(OSError):  # If it has died, `finish` says so.
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())

    def finish(self) -> bool:
        """Fill in the step's outcome, if it has one by now."""
        step, code = self.step, self._process.poll()
        step.seconds = time.monotonic() - self._started
        if self._answer.exists():
            step.data = json.loads(self._answer.read_text(encoding="utf-8"))
            self._answer.unlink()
            step.status, step.detail = Status(step.data.pop("status", "passed")), step.data.pop("detail", "")
        elif step.seconds > step.limit + (_GRACE_SECONDS if code is None else 0):
            step.status, step.detail = Status.TIMED_OUT, f"It was stopped after {step.limit:g} s.\n{self._output()}"
        elif code is not None:
            cause = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
            step.status, step.detail = Status.CRASHED, f"Its process ended with {cause}.\n{self._output()}"
        return step.status != Status.NOT_RUN

    def _output(self) -> str:
        text = self._log.read_bytes()[self._logged :].decode(errors="replace").partition("\nExtension modules:")[0]
        half = _LOG_CHARACTERS // 2
        return text if len(text) <= _LOG_CHARACTERS else f"{text[:half]}\n...\n{text[-half:]}"

    def kill(self) -> None:
        """Kill the worker, and every process that it has started."""
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                subprocess.run(["taskkill", "/F", "/T", "/PID", str(self._process.pid)], capture_output=True)
            else:
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.stdin.close()

    def wait(self, until: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver cannot be killed.
            self._process.wait(max(0, until - time.monotonic()))


def _end(workers: Sequence[_Worker]) -> None:
    for worker in workers:
        worker.kill()
    until = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        worker.wait(until)


class Pool:
    """The worker processes.

    `folder` is for their logs and answers, and `notify` is called with each step as it ends.
    """

    def __init__(self, folder: Path, notify: Callable[[Step], None]) -> None:
        self.folder, self._notify, self._numbers = folder, notify, itertools.count()
        path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        # The workers are the parallelism: with its default, each would start a compiler for every core.
        self.environment = os.environ | {"PYTHONPATH": path, "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        self.environment.setdefault("PORTALAZY_DRIVER_SECONDS", "40")  # A busy machine is no driver that hangs.
        self.environment.pop("PORTALAZY_DEVICE", None)
        self._idle: list[_Worker] = []
        self._busy: list[_Worker] = []
        self._ended: list[Step] = []

    def run(self, steps: Sequence[Step], width: int, until: float, patience: float = math.inf) -> None:
        """Run the steps that have not run yet, in order and `width` at a time, until the time `until`.

        Once cores are idle and only peers are running, those get `patience` seconds more, and are then skipped.
        """
        end = until
        waiting = [step for step in steps if step.status == Status.NOT_RUN]
        while (waiting or self._busy) and time.monotonic() < end:
            for step in list(waiting):
                if reason := self._obstacle(step):
                    waiting.remove(step)
                    self._notify(step.skip(reason))
                elif len(self._busy) < width and (step.after is None or step.after.status == Status.PASSED):
                    waiting.remove(step)
                    self._start(step)
            if not self._busy:  # What is left waits for a step that is not among these.
                break
            if (not waiting or len(self._busy) < width) and all(worker.step.is_peer for worker in self._busy):
                end = min(end, time.monotonic() + patience)
            while not self._collect() and time.monotonic() < end:
                time.sleep(_POLL_SECONDS)
        for worker in self._busy:
            worker.step.detail = f"Time ran out after {worker.step.seconds:.0f} s."
            if end < until:
                self._notify(worker.step.skip("the peer was too slow to wait for"))
        _end(self._busy)
        self._busy = []

    def close(self) -> None:
        """End the workers. Later steps get new ones, with the environment as it is then."""
        _end(self._busy + self._idle)
        self._busy, self._idle = [], []

    def _start(self, step: Step) -> None:
        fresh = not self._idle
        worker = _Worker(self.folder / str(next(self._numbers)), self.environment) if fresh else self._idle.pop()
        self._busy.append(worker)
        worker.start(step)

    def _collect(self) -> bool:
        """Take the outcomes of the steps that have ended. Returns whether there were any."""
        finished = [worker for worker in self._busy if worker.finish()]
        # After a fault in a kernel, every call fails in that process.
        _end([worker for worker in finished if worker.step.went_wrong])
        for worker in finished:
            self._busy.remove(worker)
            self._idle += [] if worker.step.went_wrong else [worker]
            self._ended.append(worker.step)
            self._notify(worker.step)
        return bool(finished)

    def _obstacle(self, step: Step) -> str:
        """The reason to skip the step, or an empty string."""
        if step.after and step.after.status not in (Status.PASSED, Status.NOT_RUN):
            return f"it needs the step '{step.after.name}'"
        statuses = [other.status for other in self._ended if other.device == step.device]
        if step.device and statuses.count(Status.TIMED_OUT) >= _MOST_HANGS and Status.PASSED not in statuses:
            return f"every step so far has hung or failed on {step.device}"
        return ""
