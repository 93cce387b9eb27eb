"""Checks and times this machine's GPUs within a time limit, and writes report.json and report.md as it goes.

Exit status: 0 if all passed; 1 if a step of ours failed, crashed or hung; 2 if there was no device to check;
3 if nothing went wrong, but the time was too short for every step.
"""

import argparse
import contextlib
import math
import signal
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from tools.gpu_report.agenda import STAGES, USUAL_MINUTES, Agenda
from tools.gpu_report.pool import Pool
from tools.gpu_report.report import Report

_CLOSING_SECONDS = 4  # To end the workers and write the report.


def _options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m tools.gpu_report", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=float, default=USUAL_MINUTES, help="the most it takes (default: %(default)s)")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the report")
    parser.add_argument(
        "--device", action="append", metavar="NAME", help="may be repeated (default: each model of GPU)"
    )
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all")
    parser.add_argument("--rows", nargs="+", metavar="ROW", help="of benchmarks/run.py (default: all)")
    parser.add_argument("--peers", nargs="*", metavar="PEER", help="of benchmarks/run.py (default: all)")
    parser.add_argument("--points", type=int, help="M and N, in place of each row's own size")
    parser.add_argument("--jobs", type=int, help="worker processes (default: one for each core, if memory allows)")
    options = parser.parse_args(arguments)
    for name in ("minutes", "points", "jobs"):
        if (value := getattr(options, name)) is not None and not 0 < value < math.inf:
            parser.error(f"--{name} must be a positive number, not {value}")
    if unknown := [name for name in options.device or () if name.partition(":")[0] not in ("cpu", "cuda", "opencl")]:
        parser.error(f"there is no device {unknown[0]!r}: names are cpu, cuda:N and opencl:N")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out must be a folder: {error}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _options(arguments)
    seconds = 60 * options.minutes
    end = time.monotonic() + seconds - min(_CLOSING_SECONDS, seconds / 2)
    report = Report(options)
    with tempfile.TemporaryDirectory(prefix="portalazy-report-", ignore_cleanup_errors=True) as folder:
        try:
            with contextlib.closing(Pool(Path(folder), report.update)) as pool:
                Agenda(options, pool, report, end).run()
            report.is_finished = True
        except KeyboardInterrupt:
            report.notes.append("The run was interrupted.")
        finally:
            report.write()
            print(report.summary(), flush=True)
    return report.exit_status()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.stdout.reconfigure(errors="replace")
    sys.exit(main())
