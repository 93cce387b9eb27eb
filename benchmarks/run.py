"""Times portalazy against its peers, on the same inputs in the same run, and prints and draws the table."""

import argparse
import importlib.util
import json
import platform
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any

import limit
import races
import rows
import table
import torch
from contenders import PEERS, is_installed

from portalazy._runtime.devices.discovery import backend


def processor() -> str:
    facts = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", facts.read_text()) if facts.exists() else None
    return found[1] if found else platform.processor() or platform.machine()


def _setup(options: argparse.Namespace) -> dict[str, Any]:
    return {
        "processor": processor(),
        "tensors": options.tensors,
        "devices": {name: backend(name).description for name in options.devices},
        "peers": {peer: PEERS[peer] for peer in options.peers},
        "versions": {package: version(package) for package in ("torch", "pykeops")[: 1 + ("pykeops" in options.peers)]},
    }


def _options() -> tuple[argparse.Namespace, table.Run]:
    """The command's options, and the run so far, which has the rows that `--save` holds already."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"of {', '.join(rows.ROWS)}; default: all, but no sinkhorn64 on a CPU")
    parser.add_argument("--tensors", default="cuda" if torch.cuda.is_available() else "cpu", help="torch's device")
    parser.add_argument("--devices", nargs="+", help="ours to time; ratios are for the first")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), help="default: those that are installed")
    parser.add_argument("--points", type=int, help="M and N, in place of each row's own size")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--save", type=Path, help="a JSON file for table.py; it keeps the other rows that it has")
    parser.add_argument("--picture", default="benchmarks.png", help="the file to draw in; empty for none")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(rows.ROWS):
        parser.error(f"no such row: {', '.join(sorted(unknown))}")
    if options.picture and not importlib.util.find_spec("matplotlib"):
        parser.error("the picture needs matplotlib: install it, or pass --picture=")
    options.devices = options.devices or races.default_devices(options.tensors)
    if options.peers is None:
        options.peers = [peer for peer in PEERS if peer != "flash" or options.tensors != "cpu"]
    for peer in [peer for peer in options.peers if not is_installed(peer)]:
        print(f"{PEERS[peer]} is not installed, and is left out.")
        options.peers.remove(peer)
    run = {"setup": _setup(options), "rows": {}}
    saved = json.loads(options.save.read_text()) if options.save and options.save.exists() else run
    if json.dumps(saved["setup"]) != json.dumps(run["setup"]):
        parser.error(f"{options.save} is of another machine, or of other devices or peers: choose another file")
    return options, saved


def main() -> int:
    """Returns 1 if one of our results is wrong or a contender fails, and otherwise 0."""
    options, run = _options()
    rate, status = limit.multiply_adds_per_second(options.devices[0], options.tensors), 0
    print(*table.heading(run["setup"]), sep="\n")
    for name in options.rows or rows.default_rows(options.tensors):
        if name in rows.NEEDS and not importlib.util.find_spec(rows.NEEDS[name]):
            print(f"| {name} | left out: {rows.NEEDS[name]} is not installed |")
            continue
        race = rows.race(name, options.tensors, options.peers, options.points)
        result = races.run_race(race, {device: device for device in options.devices}, options.rounds)
        least = result.pairs * limit.multiply_adds(result.work, options.tensors != "cpu") / rate
        found = run["rows"] | {name: result._asdict() | {"least": least, "rate": rate}}
        run["rows"] = {row: found[row] for row in rows.ROWS if row in found}
        print(table.line(run["setup"], name, found[name]), flush=True)
        status |= bool(result.failures) or not result.is_right
        if options.save:
            options.save.write_text(json.dumps(run, indent=1))
    print(*table.notes(run), sep="\n")
    if options.picture:
        table.draw(run, options.picture)
    return status


if __name__ == "__main__":
    raise SystemExit(main())
