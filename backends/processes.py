"""Starts helper processes and makes temporary folders, safely even if another thread forks meanwhile."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

# A child that is forked while a process starts would inherit its pipes, and we would wait on them until it ends.
_starting = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_starting.acquire, after_in_parent=_starting.release, after_in_child=_starting.release)


@contextlib.contextmanager
def started(command: Sequence[str | Path], **options: Any) -> Iterator[subprocess.Popen[bytes]]:
    """Start a process, and kill it at the end of the block. `options` are those of Popen.

    Do not give it a pipe as its input: a forked child would keep that pipe open.
    """
    with _starting:
        process = subprocess.Popen(
            command,
            start_new_session=True,  # Ctrl-C is for the thread that it reaches, and must not look like a crash here.
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),  # Else a console flashes up on Windows.
            **options,
        )
    try:
        yield process
    finally:
        process.kill()
        if process.stdout:
            process.stdout.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # One that is stuck in a driver cannot be killed.
            process.wait(1)


@contextlib.contextmanager
def folder(prefix: str, parent: Path | None = None) -> Iterator[str]:
    """Make a temporary folder for the block. Unlike a TemporaryDirectory, a forked child does not remove it at exit."""
    made, owner = tempfile.mkdtemp(prefix=prefix, dir=parent), os.getpid()
    try:
        yield made
    finally:
        if os.getpid() == owner:
            shutil.rmtree(made, ignore_errors=True)
