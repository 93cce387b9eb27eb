"""`portalazy run`: run a Python program with `import pykeops` giving this library."""

import argparse
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from multiprocessing import spawn
from types import TracebackType
from typing import Any

from portalazy._keops.installation import install_as_pykeops


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as for python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="script.py ...", help="and its own arguments")


def run(arguments: argparse.Namespace) -> int:
    if not arguments.program:
        raise ValueError("name the script to run, as in `portalazy run script.py`.")
    return execute(arguments.program, arguments.is_module, _install_here_and_in_workers)


def execute(program: Sequence[str], is_module: bool, prepare: Callable[[], object]) -> int:
    """Run a script or a module with its arguments, as python does, and give the exit status."""
    target = program[0]
    if not is_module and not os.path.exists(target):
        raise FileNotFoundError(f"there is no file {target!r}.")
    prepare()
    sys.argv = list(program)
    try:
        if is_module:
            sys.path.insert(0, os.getcwd())
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except Exception as error:
        frames = _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0


def _without_our_frames(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        frames = frames.tb_next
    return frames


def _install_here_and_in_workers() -> None:
    """Make `import pykeops` give this library, here and in every worker that multiprocessing spawns.

    A spawned worker imports the script afresh. Before that it unpickles its preparation data, so we add an object to
    that data whose unpickling calls this function.
    """
    install_as_pykeops()
    prepare = spawn.get_preparation_data
    spawn.get_preparation_data = lambda name: {**prepare(name), "portalazy": _Installation()}


class _Installation:
    def __reduce__(self) -> tuple[Callable[[], None], tuple[Any, ...]]:
        return _install_here_and_in_workers, ()
