"""`portalazy conformance`. Every command imports this module, so the suite and torch load only in `run`."""

import argparse
import importlib.util
import sys

from portalazy._runtime.devices import backend, devices, selected


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="cross all the factors, which takes hours")
    parser.add_argument(
        "--device",
        action="append",
        metavar="NAME",
        help="a device to check; may be repeated (default: PORTALAZY_DEVICE if it is set, else every device)",
    )
    parser.add_argument("--json", action="store_true", help="print every outcome as JSON, in place of the table")


def run(arguments: argparse.Namespace) -> int:
    """0 if every case passes, 1 if one fails, 2 if the suite cannot start."""
    if importlib.util.find_spec("torch") is None:
        return _refuse("the references need torch, which is not installed. Any build will do: pip install torch")
    try:
        named = None if arguments.device else selected()
        backends = [named] if named else [backend(name) for name in dict.fromkeys(arguments.device or devices())]
    except ValueError as error:
        return _refuse(str(error))

    from tqdm import tqdm

    from portalazy.conformance import cases, report, runner

    work = []
    for device in backends:
        # OpenCL's drivers for CPUs take ten times as long over a kernel.
        quick = cases.brief if device.dialect == "opencl" and not device.limits.is_gpu else cases.pairwise
        work += [(case, device) for case in (cases.full if arguments.full else quick)(device.limits.float64)]
    # `disable=None` shows the bar only on a terminal.
    outcomes = list(tqdm(runner.run_cases(work), total=len(work), unit="case", leave=False, disable=None))
    if arguments.json:
        print(report.as_json(outcomes, {device.name: device.description for device in backends}, arguments.full))
    else:
        print(*(f"{device.name}: {device.description}" for device in backends), sep="\n", end="\n\n")
        print(report.as_table(outcomes))
    return int(any(outcome.failures for outcome in outcomes))


def _refuse(reason: str) -> int:
    print(f"portalazy conformance: {reason}", file=sys.stderr)
    return 2
