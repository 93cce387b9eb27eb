"""What pip is asked for on other systems, and that portalazy runs on what those get."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]


def required(system, machine):
    environment = {"sys_platform": system, "platform_machine": machine}
    wanted = map(Requirement, PROJECT["dependencies"])
    return {each.name: each.specifier for each in wanted if not each.marker or each.marker.evaluate(environment)}


@pytest.mark.parametrize(("system", "machine"), [("linux", "aarch64"), ("darwin", "arm64"), ("win32", "AMD64")])
def test_pyopencl_is_a_release_that_works_with_numpy_2(system, machine):
    assert list(required(system, machine)["pyopencl"].filter(["2024.1", "2024.2.7"])) == ["2024.2.7"]


def test_macos_12_has_a_compiler_to_choose():
    """The wheels of ziglang 0.17 are for macOS 13, and those of 0.16 for macOS 12."""
    assert "0.16.0" in required("darwin", "arm64")["ziglang"]


def test_windows_on_arm_does_without_pyopencl():
    assert "pyopencl" not in required("win32", "ARM64")
    script = """
import sys
sys.modules["pyopencl"] = None
import numpy as np, portalazy
from portalazy.numpy import Vi
assert not any(name.startswith("opencl") for name in portalazy.devices())
assert Vi(np.ones((3, 1))).sum(dim=0) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)
