"""Checks whether the OpenCL drivers are safe to load, by running `probe.py` in a process of its own."""

import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path
from typing import NamedTuple

from portalazy.backends import processes
from portalazy.backends.opencl import probe

_DEFAULT_SECONDS = 20  # Several GPUs that are asleep can take half of this to wake.
_INTERPRETER = re.compile(r"(python|pypy)w?[\d.]*[tdm]*(_d|-dbg)?(\.exe)?")  # Not pythonservice.exe, which embeds one.
_FAULTS = {probe.REFUSED: "cannot compile a kernel", probe.WRONG: "gives a wrong result for a test kernel"}


class Health(NamedTuple):
    fault: str = ""  # What is wrong, worded to follow "the driver" in a sentence. Empty if nothing is.
    may_have_gpu: bool = True


def _timeout() -> int:
    chosen = os.environ.get("PORTALAZY_DRIVER_SECONDS") or str(_DEFAULT_SECONDS)
    if not chosen.isdecimal():
        raise ValueError(f"PORTALAZY_DRIVER_SECONDS must be a whole number, or 0 for no check, not {chosen!r}.")
    return int(chosen)


@cache
def check_health(device: str | None = None) -> Health:
    """Try listing the devices, and running a kernel on the one whose description is `device`, if that is given.

    Drivers that cannot be checked count as healthy.
    """
    seconds, package = _timeout(), _pyopencl_folder()
    # In a frozen or embedding program, the executable is that program.
    is_python = not hasattr(sys, "frozen") and _INTERPRETER.fullmatch(Path(sys.executable or "").name.lower())
    if not (seconds and package and is_python):
        return Health()
    arguments = [_loader(package), str(2 * seconds), *([device] if device else [])]
    try:
        output_text, status = _run([sys.executable, "-I", "-S", probe.__file__, *arguments], package, seconds)
    except OSError:
        return Health()
    if probe.LOADING not in output_text:
        return Health()
    if probe.FINISHED in output_text:
        return Health(
            next((fault for word, fault in _FAULTS.items() if word in output_text), ""), probe.HAS_GPU in output_text
        )
    if status is None:
        return Health(f"does not answer within {seconds} s (PORTALAZY_DRIVER_SECONDS)", False)
    return Health(f"crashes (with status {status})", False)


def _pyopencl_folder() -> Path | None:
    with contextlib.suppress(ImportError, ValueError):
        if (found := importlib.util.find_spec("pyopencl")) and found.origin:
            return Path(found.origin).parent
    return None


def _loader(package: Path) -> str:
    """The library through which to reach the same OpenCL loader as pyopencl, whose wheels bring their own.

    Outside Windows this is pyopencl's extension module, since a library also offers the functions of those it links to.
    """
    if sys.platform == "win32":
        return "OpenCL.dll"
    paths = [package / f"_cl{suffix}" for suffix in EXTENSION_SUFFIXES]
    return str(next(filter(Path.exists, paths), paths[0]))


def _run(command: list[str], package: Path, seconds: int) -> tuple[str, int | None]:
    """Run the probe, and return its output and its exit status, which is None after a timeout.

    The output goes through a file, since a pipe would stay open in any process that the driver starts.
    """
    environment = {**os.environ, "PYOPENCL_HOME": str(package)}  # Its loader finds drivers from pip by this.
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.DEVNULL}
        with processes.started(command, env=environment, **streams) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            status = process.returncode
        output.seek(0)
        return output.read().decode(errors="replace"), status
