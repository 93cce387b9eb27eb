"""For test modules to import."""

import shutil
import sys

import pytest

from cuda_shim.process import Simulator
from portalazy.backends.cuda import nvrtc


@pytest.fixture(scope="module")
def compiler(missing):
    try:
        nvrtc.version()
    except (ImportError, RuntimeError) as error:
        missing(f"no NVRTC ({error}): pip install 'portalazy[cuda]'")


@pytest.fixture(scope="module")
def simulator(compiler, missing, tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the stand-in driver needs Linux")
    if not shutil.which("g++"):
        missing("the stand-in driver needs g++")
    simulator = Simulator(tmp_path_factory.mktemp("cuda"))
    yield simulator
    simulator.close()
