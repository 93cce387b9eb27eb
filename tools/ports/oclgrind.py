"""Runs GPU plans on Oclgrind, which simulates a device with the smallest limits that OpenCL allows.

Oclgrind logs undefined behaviour: data races, reads of uninitialised memory, accesses out of bounds, and barriers that
some work-items miss.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import pyopencl as cl

from portalazy.backends import opencl
from portalazy.backends.interface import Backend
from tools.ports.gpus import SMALLEST

_OPTIONS = (
    "--data-races",
    *("--max-wgsize", SMALLEST.max_group_size, "--global-mem-size", SMALLEST.max_allocation),
    *("--local-mem-size", SMALLEST.local_bytes, "--constant-mem-size", SMALLEST.constant_bytes),
    # LLVM's optimiser adds `freeze`, on which --uninitialized aborts. It could also hide an access that the source has.
    *("--build-options", "-cl-opt-disable"),
)


def run_python(arguments: Sequence[str], uninitialised: bool = True) -> tuple[int, str, str]:
    """Run Python with these arguments under Oclgrind. Returns its status, its output, and the log, which should be
    empty.

    Oclgrind itself exits with 0 whatever it finds.
    """
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        done = subprocess.run(
            [
                "oclgrind",
                *map(str, _OPTIONS),
                *["--uninitialized"] * uninitialised,
                "--log",
                log,
                sys.executable,
                *arguments,
            ],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PORTALAZY_CACHE_DIR": folder},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        return done.returncode, done.stdout, log.read_text() if log.exists() else ""


def simulated_gpu(group_size: int) -> Backend:
    """Oclgrind's device with the smallest GPU's limits, in a process under Oclgrind. Smaller groups simulate faster."""
    (device,) = opencl.discover()
    assert "Oclgrind" in device.description, device.description
    device.caches_binaries = device.zero_copy = False  # Memory of the host's would count as initialised.
    # A buffer that takes the place of a freed one gets its record of what is initialised, at the old size. So nothing
    # is freed: no buffer, and no program, whose constants are buffers too.
    kept, build = [], device._build
    cl.Buffer.release = lambda buffer: kept.append(buffer)
    device._build = lambda *arguments: kept.append(build(*arguments)) or kept[-1]
    return device.variant(limits=replace(SMALLEST, compute_units=1, max_group_size=group_size))
