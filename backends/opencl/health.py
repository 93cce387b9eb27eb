"""Whether the OpenCL drivers are safe to load. A process of its own finds out: see `opencl/probe.py`."""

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
    fault: str = ""  # What the driver does, to follow its name in a sentence.
    may_have_gpu: bool = True


def _patience() -> int:
    chosen = os.environ.get("PORTALAZY_DRIVER_SECONDS") or str(_DEFAULT_SECONDS)
    if not chosen.isdecimal():
        raise ValueError(f"PORTALAZY_DRIVER_SECONDS must be a whole number, or 0 for no check, not {chosen!r}.")
    return int(chosen)


@cache
def check_health(device: str | None = None) -> Health:
    """Of listing the devices, and of a kernel on the one so described. What cannot be checked counts as sound."""
    seconds, package = _patience(), _package()
    # In a frozen or embedding program, the executable is that program.
    is_python = not hasattr(sys, "frozen") and _INTERPRETER.fullmatch(Path(sys.executable or "").name.lower())
    if not (seconds and package and is_python):
        return Health()
    arguments = [_loader(package), str(2 * seconds), *([device] if device else [])]
    try:
        said, status = _run([sys.executable, "-I", "-S", probe.__file__, *arguments], package, seconds)
    except OSError:
        return Health()
    if probe.LOADING not in said:
        return Health()
    if probe.FINISHED in said:
        return Health(next((fault for word, fault in _FAULTS.items() if word in said), ""), probe.HAS_GPU in said)
    if status is None:
        return Health(f"does not answer within {seconds} s (PORTALAZY_DRIVER_SECONDS)", False)
    return Health(f"crashes (with status {status})", False)


def _package() -> Path | None:
    with contextlib.suppress(ImportError, ValueError):
        if (found := importlib.util.find_spec("pyopencl")) and found.origin:
            return Path(found.origin).parent
    return None


def _loader(package: Path) -> str:
    """The very one that pyopencl will use, which its wheels bring along: a library also offers what it links to."""
    if sys.platform == "win32":
        return "OpenCL.dll"
    paths = [package / f"_cl{suffix}" for suffix in EXTENSION_SUFFIXES]
    return str(next(filter(Path.exists, paths), paths[0]))


def _run(command: list[str], package: Path, seconds: int) -> tuple[str, int | None]:
    """Through a file, since a pipe stays open in whatever the driver starts."""
    environment = {**os.environ, "PYOPENCL_HOME": str(package)}  # Its loader finds drivers from pip by this.
    with tempfile.TemporaryFile() as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": subprocess.DEVNULL}
        with processes.started(command, env=environment, **streams) as process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            status = process.returncode
        output.seek(0)
        return output.read().decode(errors="replace"), status
