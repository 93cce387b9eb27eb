"""The `portalazy conformance` command. Every command imports this module, so only `run` imports the suite and torch."""

import argparse
import importlib.util
import itertools
import sys

from portalazy._runtime.devices.device_set import members_of
from portalazy._runtime.devices.discovery import backend, devices
from portalazy._runtime.devices.explicit import selected
from portalazy.backends.interface import Backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="cross all the factors, which takes hours")
    parser.add_argument(
        "--device",
        action="append",
        metavar="NAME",
        help="a device to check; may be repeated (default: PORTALAZY_DEVICE if it is set, else every device)",
    )
    parser.add_argument("--tiles", action="store_true", help="check a GPU's register tiles and tensor cores instead")
    parser.add_argument("--json", action="store_true", help="print every outcome as JSON, in place of the table")


def run(arguments: argparse.Namespace) -> int:
    """Run the suite. Returns 0 if every case passes, 1 if one fails, and 2 if the suite cannot start."""
    if importlib.util.find_spec("torch") is None:
        return _refuse("the references need torch, which is not installed. Any build will do: pip install torch")
    try:
        named = None if arguments.device else selected()
        backends = members_of(named) if named else list(map(backend, dict.fromkeys(arguments.device or devices())))
    except ValueError as error:
        return _refuse(str(error))

    from tqdm import tqdm

    from portalazy.conformance import cases, far_fields, report, runner, tile_probes, tiles

    work: list[tuple[cases.Case | far_fields.FarCase, Backend]] = []
    probed: list[Backend] = []
    for device in backends:
        if arguments.tiles:
            probed += tiles.variants(device)
            continue
        chosen = cases.full(device.limits.float64) if arguments.full else cases.quick(device)
        work += [(case, device) for case in far_fields.cases(device, arguments.full)]
        work += [(case, device) for case in chosen]
    work += [(case, device) for device in probed for case in tiles.cases(device)]
    if not work:
        return _refuse("tiles need a cuda or opencl device. `portalazy devices` says how to get one.")
    probes = [(probe, device, runner.tensor_device(device)) for device in probed for probe in tile_probes.PROBES]
    checked = itertools.chain(runner.run_cases(work), itertools.starmap(tile_probes.check, probes))
    # `disable=None` shows the bar only on a terminal.
    outcomes = list(tqdm(checked, total=len(work) + len(probes), unit="case", leave=False, disable=None))
    if arguments.json:
        print(report.as_json(outcomes, {device.name: device.description for device in backends}, arguments.full))
    else:
        print(*(f"{device.name}: {device.description}" for device in backends), sep="\n", end="\n\n")
        print(report.as_table(outcomes))
    return int(any(outcome.failures for outcome in outcomes))


def _refuse(reason: str) -> int:
    print(f"portalazy conformance: {reason}", file=sys.stderr)
    return 2
