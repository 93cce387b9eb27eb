"""One conformance case, or one test of the hardware."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

from portalazy._runtime.devices.discovery import backend
from portalazy.conformance import cases, checks, far_fields, report, runner, tile_probes, tiles
from portalazy.conformance.outcomes import Outcome

_MOST_LINES, _MOST_CHARACTERS = 10, 4000


@cache
def cases_of(name: str) -> list[tuple[str, Callable[[], Outcome]]]:
    """The cases of `portalazy conformance` for a device, and then those of `--tiles`, each as a name and a function."""
    device = backend(name)
    tensors = runner.tensor_device(device)
    found = [(str(case), partial(checks.check, case, device, tensors)) for case in cases.quick(device)]
    found += [(str(case), partial(far_fields.check, case, device, tensors)) for case in far_fields.cases(device)]
    for variant in tiles.variants(device):
        family = tiles.family(variant)
        found += [(f"{family}: {case}", partial(checks.check, case, variant, tensors)) for case in tiles.cases(variant)]
        for probe in tile_probes.PROBES:
            found.append((f"{family}: {probe.__name__}", partial(tile_probes.check, probe, variant, tensors)))
    return found


def case(name: str, number: int) -> dict[str, Any]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The other cores are compiling.
    try:
        outcome = cases_of(name)[number][1]()
    finally:
        torch.set_num_threads(threads)
    lines = [line[:_MOST_CHARACTERS] for line in report.failure_lines(outcome)[:_MOST_LINES]]
    return {
        "status": "failed" if outcome.failures else "skipped" if outcome.skipped else "passed",
        "detail": "\n".join(lines) or outcome.skipped,
        "family": outcome.family,
        "checks": outcome.checks,
        "worst": outcome.worst,
    }


def test(node: str) -> dict[str, Any]:
    """Run one pytest test in a process of its own, since a test may leave a stream capturing."""
    with tempfile.TemporaryDirectory() as folder:
        record = Path(folder, "tests.xml")
        options = "-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={record}"
        environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # Other packages' plugins take seconds.
        ended = subprocess.run(
            [sys.executable, "-m", "pytest", *options, node],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
        )
        if ended.returncode:
            output = ended.stdout.decode(errors="replace")[-_MOST_CHARACTERS:]
            causes = (line[1:].strip() for line in output.splitlines() if line.startswith("E "))
            return {"status": "failed", "detail": f"{next(causes, f'pytest ended with {ended.returncode}.')}\n{output}"}
        skips = [each.find("skipped") for each in ElementTree.parse(record).iter("testcase")]
    if all(skip is not None for skip in skips):
        return {"status": "skipped", "detail": skips[0].get("message")}
    return {}
