import os
import signal
import tempfile

import pytest
import torch
from hard_conditions import pocl  # noqa: F401 - a fixture
from spies import SpyBackend

import portalazy


def pytest_configure(config):
    """Tests compile into a cache of their own, which parallel workers share."""
    if "PORTALAZY_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="portalazy-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["PORTALAZY_CACHE_DIR"] = folder.name
    os.environ.pop("PORTALAZY_DEVICE", None)
    os.environ.setdefault("PORTALAZY_DRIVER_SECONDS", "100")  # A busy machine must not pass for a driver that hangs.


@pytest.fixture(scope="session")
def missing():
    """Call with the reason when something that CI installs is absent: it skips here, and fails in CI."""
    return pytest.fail if os.environ.get("CI") else pytest.skip


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def ctrl_c():
    """Makes SIGINT raise KeyboardInterrupt. It does not if Python starts with it ignored, as in a background job."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def spy():
    """Runs the test on a `SpyBackend`."""
    backend = SpyBackend()
    with portalazy.use(backend):
        yield backend
