import os
import shutil
import signal
import sys
import tempfile

import pytest
import torch
from cuda_shim.process import Simulator
from hard_conditions import GPU, forget_calls
from spies import SpyBackend

import portalazy
from portalazy._runtime.devices.discovery import backend
from portalazy.backends import opencl
from portalazy.backends.cuda import nvrtc


def pytest_configure(config):
    """Tests compile into a cache of their own, which parallel workers share."""
    if "PORTALAZY_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="portalazy-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["PORTALAZY_CACHE_DIR"] = folder.name
    os.environ.pop("PORTALAZY_DEVICE", None)
    os.environ.pop("PORTALAZY_TOLERANCE", None)
    os.environ.setdefault("PORTALAZY_DRIVER_SECONDS", "100")  # A busy machine must not pass for a driver that hangs.


@pytest.fixture(scope="session")
def missing():
    """Call with the reason when something that CI installs is absent: it skips here, and fails in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def without_earlier_calls():
    forget_calls()


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise KeyboardInterrupt. It does not if Python starts with it ignored, as in a background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def spy():
    """Runs the test on a `SpyBackend`."""
    with portalazy.use(device := SpyBackend()):
        yield device


@pytest.fixture(scope="session")
def opencl_gpu(missing):
    """The first OpenCL device, with a GPU's limits and so a GPU's plans."""
    found = opencl.discover()
    return found[0].variant(GPU) if found else missing("no OpenCL device: install pocl-opencl-icd")


@pytest.fixture(scope="module")
def pocl(missing):
    """The first OpenCL device that is a CPU."""
    found = [backend(name) for name in portalazy.devices() if name.startswith("opencl:")]
    found = [device for device in found if not device.limits.is_gpu]
    return found[0] if found else missing("no OpenCL driver for the CPU: install pocl-opencl-icd")


@pytest.fixture(params=["cpu", "opencl"])
def device(request):
    """Gives the test `cpu`, and then `opencl_gpu`. The test decides where to use it."""
    return backend("cpu") if request.param == "cpu" else request.getfixturevalue("opencl_gpu")


@pytest.fixture(params=["cpu", "opencl:0"])
def device_in_use(request, missing):
    """Runs the whole test on `cpu`, and then on the first OpenCL device with its own limits."""
    if request.param not in portalazy.devices():
        missing("no OpenCL driver")
    with portalazy.use(request.param):
        yield


@pytest.fixture(scope="module")
def compiler(missing):
    """For tests that need NVRTC."""
    try:
        nvrtc.version()
    except (ImportError, RuntimeError) as error:
        missing(f"no NVRTC ({error}): pip install 'portalazy[cuda]'")


@pytest.fixture(scope="module")
def simulator(compiler, missing, tmp_path_factory):
    """A process that has the stand-in for NVIDIA's driver. Tests reach it through `cuda_shim.process.simulated`."""
    if sys.platform != "linux":
        pytest.skip("the stand-in driver needs Linux")
    if not shutil.which("g++"):
        missing("the stand-in driver needs g++")
    simulator = Simulator(tmp_path_factory.mktemp("cuda"))
    yield simulator
    simulator.close()
