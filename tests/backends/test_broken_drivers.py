"""An OpenCL driver that crashes, hangs or refuses must not take down a user who needs only the cpu."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from portalazy.backends import opencl
from portalazy.backends.opencl import health

# Large enough that the automatic choice looks for a GPU.
PROGRAM = """
import sys, numpy as np, portalazy
from portalazy.backends import opencl
from portalazy.numpy import Vi, Vj
x = np.ones((12_000, 1), np.float32)
assert (Vi(x).sqdist(Vj(x)).exp().sum(dim=1) == 12_000).all()
print(portalazy.devices(), *opencl.advice())
"""


@pytest.fixture(scope="module")
def vendors(missing, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the broken driver needs Linux")
    if not shutil.which("gcc"):
        missing("the broken driver needs gcc")
    folder = tmp_path_factory.mktemp("vendors")
    source, library = Path(__file__).parents[1] / "support/broken_driver.c", folder / "broken.so"
    subprocess.run(["gcc", "-shared", "-fPIC", "-w", "-Wl,-Bsymbolic", source, "-o", library], check=True)
    (folder / "broken.icd").write_text(f"{library}\n")
    return folder


@pytest.fixture
def broken(vendors, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(vendors))
    monkeypatch.setenv("PORTALAZY_NUM_THREADS", "1")
    return lambda fault: monkeypatch.setenv("BROKEN_DRIVER", fault)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("crashes when loaded", "OpenCL is left out: one of its drivers crashes"),
        ("crashes when used", "opencl:0 is used only if named: its driver crashes"),
    ],
)
def test_a_large_call_runs_on_the_cpu(broken, fault, report):
    broken(fault)
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "") and report in done.stdout


@pytest.mark.parametrize(
    ("fault", "seconds", "found"),
    [
        ("exits when loaded", "60", "crashes (with status 0)"),
        ("refuses a context", "60", "cannot compile a kernel"),
        ("refuses a kernel", "60", "cannot compile a kernel"),
        ("computes nothing", "60", "gives a wrong result for a test kernel"),
        ("crashes when loaded", "0", ""),
    ],
)
def test_each_fault_is_named(broken, monkeypatch, fault, seconds, found):
    broken(fault)
    monkeypatch.setenv("PORTALAZY_DRIVER_SECONDS", seconds)
    assert health.check_health.__wrapped__("Broken, Broken GPU").fault == found


def test_a_driver_that_hangs_is_named(broken, monkeypatch):
    broken("hangs when loaded")
    for seconds in 1, 4, 16, 64:  # On a busy machine, the time may be up before the check has come to the driver.
        monkeypatch.setenv("PORTALAZY_DRIVER_SECONDS", str(seconds))
        if fault := health.check_health.__wrapped__().fault:
            break
    assert fault == f"does not answer within {seconds} s (PORTALAZY_DRIVER_SECONDS)"


def test_a_sound_driver_passes(missing, monkeypatch):
    devices = opencl.discover() or missing("no OpenCL device: install pocl-opencl-icd")
    said, run = [], health._run
    monkeypatch.setattr(health, "_run", lambda *given: said.append(run(*given)) or said[-1])
    has_gpu = any(device.limits.is_gpu for device in devices)
    assert health.check_health.__wrapped__(devices[0].description) == ("", has_gpu)
    assert health.probe.FINISHED in said[0][0]


def test_a_program_that_embeds_python_is_not_started_again(monkeypatch):
    def is_started(name):
        monkeypatch.setattr(sys, "executable", name and os.path.join("opt", name))
        count = len(started)
        assert health.check_health.__wrapped__() == ("", True)
        return len(started) > count

    started = []
    monkeypatch.setattr(health, "_run", lambda *given: started.append(given) or ("", 0))
    assert not any(map(is_started, ["blender", "pythonservice.exe", "Pythonwin.exe", "python-editor", "", None]))
    assert all(map(is_started, ["python", "Python", "python3.13t", "pythonw.exe", "python_d.exe", "pypy3"]))
    monkeypatch.setattr(sys, "frozen", True, raising=False)
    assert not is_started("python")
