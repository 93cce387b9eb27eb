"""`portalazy devices`: a line per device, starting with its name, then notes on what is missing."""

import argparse

from portalazy._runtime.devices.discovery import DRIVERS, backend, devices
from portalazy._runtime.devices.explicit import selected


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(arguments: argparse.Namespace) -> int:
    notes = []
    for name in devices():
        try:
            device = backend(name)
        except (RuntimeError, OSError) as error:  # Without its compiler, cpu must not hide the GPUs.
            notes.append(str(error))
        else:
            print(f"{name:<9} {device.description}{'' if device.limits.float64 else ', no float64'}", flush=True)
    notes += [line for driver in DRIVERS.values() for line in driver.advice()]
    try:
        if named := selected():
            notes.append(f"PORTALAZY_DEVICE selects {named.name}.")
    except ValueError as error:
        notes.append(str(error))
    for note in notes:
        print(f"note: {note}")
    return 0
