"""Runs the stages in order of value.

Each gets only a share of the remaining time, so that the later ones get a turn.
"""

import argparse
import contextlib
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path

from tools.gpu_report import stages
from tools.gpu_report.pool import Pool
from tools.gpu_report.report import Report
from tools.gpu_report.stages import Device
from tools.gpu_report.steps import Step

STAGES = ("calls", "conformance", "hardware", "benchmarks", "trees", "far", "plans")
USUAL_MINUTES = 9
_SHARE_FOR_LATE_PEERS = 0.1
_WORKER_BYTES = 1.5e9  # Of the host's memory and of the GPU's: torch, a context and a compiler.


class Agenda:
    def __init__(self, options: argparse.Namespace, pool: Pool, report: Report, end: float) -> None:
        self._options, self._pool, self._report, self._end = options, pool, report, end
        self._jobs = options.jobs or _usable_cores()

    def _add(self, steps: Iterable[Step]) -> list[Step]:
        added = list(steps)
        for step in added:
            step.limit *= max(1, self._options.minutes / USUAL_MINUTES)  # A slow machine is given more minutes.
        self._report.add(added)
        return added

    def _run(self, steps: list[Step], share: float = 1, alone: bool = False) -> None:
        """Run the steps for at most this share of the time that is left. With `alone`, one runs at a time."""
        now = time.monotonic()
        left = self._end - now
        self._pool.run(steps, 1 if alone else self._jobs, now + share * left, _SHARE_FOR_LATE_PEERS * left)

    def run(self) -> None:
        wanted = self._options.stages
        devices = self._find_devices()
        if not devices:
            return
        facts = self._report.software
        checks = self._add(stages.calls(devices) if "calls" in wanted else ())
        for device in devices:
            checks += self._add(stages.conformance(device) if "conformance" in wanted else ())
            if device is devices[0] and "hardware" in wanted:
                checks += self._add(stages.hardware(devices, facts.get("packages", {})))
        rows, peers = self._rows_and_peers(devices) if {"benchmarks", "plans"} & set(wanted) else ([], [])
        races, is_racing = (
            stages.Races(devices, rows, self._options.points, self._jobs),
            "benchmarks" in wanted and rows,
        )

        compiles = self._add(races.compiles(peers) if is_racing else ())
        self._run(checks + compiles, 0.5 if rows else 1)
        self._run(compiles, 0.25)
        timings = self._add(races.timings(peers) if is_racing else ())
        self._run(timings, 0.7, alone=True)
        timings = self._add(races.without_peers(timings)) + timings
        self._run(checks)
        trees = self._add(stages.trees(devices, self._options.points) if "trees" in wanted else ())
        far = self._add(stages.far_fields(devices, self._options.points) if "far" in wanted else ())
        self._run(trees, 0.35 if far else 0.5, alone=True)
        self._run(far, 0.35, alone=True)
        timings += trees + far
        if "plans" in wanted:
            self._run(self._add(races.plan_compiles()), 0.4)
            timings = self._add(races.plan_timings()) + timings
        self._run(timings, alone=True)

    def _find_devices(self) -> list[Device]:
        """The devices to check: those that were named, or else one GPU of each model."""
        named = self._options.device
        kinds = dict.fromkeys(name.partition(":")[0] for name in named or ("cuda", "opencl"))
        software, *drivers = self._add([stages.software(), *map(stages.driver, kinds)])
        self._run([software, *drivers], 0.5)
        self._report.software = software.data
        if any(step.data.get("unregistered") for step in drivers) and "OCL_ICD_VENDORS" not in os.environ:
            drivers = [step for step in drivers if step.name != "opencl"] + self._register_nvidia()
        found = {device["name"]: device for step in drivers for device in step.data.get("devices", ())}
        self._report.notes += [note for step in drivers for note in step.data.get("notes", ())]
        if missing := [name for name in named or () if name not in found]:
            self._report.notes.append(f"No device {' or '.join(missing)} was found.")
            return []
        gpus = [device for device in found.values() if device["is_gpu"]]
        # Of several cards of one model, the first is enough.
        models = [device["description"] for device in gpus]
        distinct = [device for number, device in enumerate(gpus) if models.index(device["description"]) == number]
        chosen = [found[name] for name in dict.fromkeys(named)] if named else distinct
        if not chosen:
            self._report.notes.append("No GPU was found. To try another device, name it with --device.")
        elif not self._options.jobs:
            self._jobs = max(1, min(self._jobs, *(int(device["memory"] / _WORKER_BYTES) for device in chosen)))
        self._report.devices = {device["name"]: device["description"] for device in chosen}
        self._report.jobs = self._jobs
        return chosen

    def _register_nvidia(self) -> list[Step]:
        """Register NVIDIA's OpenCL driver for our workers.

        Containers often have the library without the file that names it.
        """
        folder = self._pool.folder / "vendors"
        folder.mkdir()
        for known in Path("/etc/OpenCL/vendors").glob("*.icd"):
            shutil.copy(known, folder)
        (folder / "nvidia.icd").write_text("libnvidia-opencl.so.1\n")
        self._pool.close()
        self._pool.environment["OCL_ICD_VENDORS"] = f"{folder}/"
        self._report.notes.append("NVIDIA's OpenCL driver was not registered, so OCL_ICD_VENDORS was set for this run.")
        again = self._add([stages.driver("opencl")])
        self._run(again, 0.5)
        return again

    def _rows_and_peers(self, devices: list[Device]) -> tuple[list[str], list[str]]:
        """The rows and the peers that can run here."""
        (step,) = self._add([stages.rows_and_peers(self._options.rows, self._options.peers, devices)])
        self._run([step], 0.5)
        self._report.notes += step.data.get("notes", [])
        return step.data.get("rows", []), step.data.get("peers", [])


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(AttributeError, ValueError):  # Windows does not tell its memory in this way.
        cores = min(cores, int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / _WORKER_BYTES))
    return max(1, cores)
