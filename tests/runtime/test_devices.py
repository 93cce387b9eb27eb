"""Naming and choosing devices, with stand-in device lists."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from portalazy._runtime.devices import automatic as choice
from portalazy._runtime.devices import discovery
from portalazy._runtime.devices.automatic import choose
from portalazy._runtime.devices.discovery import backend, devices
from portalazy._runtime.devices.explicit import selected, use
from portalazy._runtime.devices.location import HOST, Location
from portalazy.backends.cuda import H100
from portalazy.backends.interface import Backend

LARGE = 1e12


class StandIn(Backend):
    compile = queue = None

    def __init__(self, name, description="", **limits):
        self.name, self.description, self.limits = name, description, replace(H100, **limits)


class Driver:
    def __init__(self, kind):
        self.kind, self.found, self.asked = kind, [], False

    def discover(self):
        self.asked = True
        return self.found

    def advice(self):
        return [f"Install {self.kind}."]


@pytest.fixture
def machine(monkeypatch):
    """Call with stand-in devices to make them the machine's, beside a cpu of 8 cores."""
    drivers = {kind: Driver(kind) for kind in discovery.DRIVERS}
    for kind, driver in drivers.items():
        monkeypatch.setitem(discovery.DRIVERS, kind, driver)
    monkeypatch.setattr(choice, "_cores", lambda: 8)

    def install(*found):
        for device in found:
            drivers[device.name.partition(":")[0]].found.append(device)
        return drivers

    yield install
    use(None)


def automatic(location=HOST, work=LARGE, copied_bytes=10**6, float64=False):
    return choose(None, location, work, copied_bytes, float64).name


def selected_name():
    return selected().name if selected() else None


def in_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_names(machine):
    machine(StandIn("opencl:0"), StandIn("cuda:0"))
    assert devices() == ["cpu", "cuda:0", "opencl:0"]
    assert [backend(name).name for name in devices()] == devices()
    assert backend("cpu") is backend("cpu")


@pytest.mark.parametrize(
    ("name", "advice"),
    [("cuda:0", "Install cuda"), ("opencl:1", "Install opencl"), ("opencl", ""), ("gpu", "Names are"), ("", "")],
)
def test_an_absent_device_is_refused_at_once(machine, name, advice):
    machine(StandIn("opencl:0"))
    with pytest.raises(ValueError, match=f"no device {name!r}; this machine has cpu, opencl:0. {advice}"):
        use(name)
    assert selected() is None


def test_a_name_is_a_string():
    with pytest.raises(TypeError, match="such as 'cpu', not 0"):
        use(0)


def test_a_plain_call_holds_for_every_thread(machine):
    machine(StandIn("cuda:0"))
    kept = use("cuda:0")  # As an interactive session keeps it.
    assert selected_name() == in_another_thread(selected_name) == kept.value.name
    in_another_thread(lambda: use(None))
    assert selected() is None


def test_a_block_holds_for_its_thread_and_restores(machine):
    machine(StandIn("cuda:0"), StandIn("opencl:0"))
    use("opencl:0")
    with pytest.raises(ZeroDivisionError), use("cuda:0"):
        assert (selected_name(), in_another_thread(selected_name)) == ("cuda:0", "opencl:0")
        with use(None):
            assert selected() is None
        assert selected_name() == "cuda:0"
        use("cpu")
        assert selected_name() == "cpu"
        raise ZeroDivisionError
    assert selected_name() == "opencl:0"


def test_a_plain_call_outlasts_any_number_of_blocks(machine):
    use("cpu")
    for _ in range(1000):
        with use(None):
            pass
    assert selected_name() == "cpu"


def test_blocks_in_two_threads_interleave_freely(machine):
    machine(StandIn("cuda:0"), StandIn("opencl:0"))
    step = threading.Barrier(2, timeout=60)

    def run(name):
        block = use(name)
        step.wait()
        with block:
            step.wait()
            inside = selected_name()
            step.wait()
        step.wait()
        return inside, selected_name()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run, ["cuda:0", "opencl:0"])) == [("cuda:0", None), ("opencl:0", None)]


def test_a_variant_can_be_named(machine):
    variant = backend("cpu").variant(H100)
    with use(variant):
        assert selected() is variant


def test_the_environment_gives_the_default(machine, monkeypatch):
    machine(StandIn("cuda:0"))
    monkeypatch.setenv("PORTALAZY_DEVICE", "cuda:0")
    with use("cpu"):
        assert selected_name() == "cpu"
    assert selected_name() == "cuda:0"
    monkeypatch.setenv("PORTALAZY_DEVICE", "cuda:7")
    with pytest.raises(ValueError, match=r"PORTALAZY_DEVICE is 'cuda:7'.*has cpu, cuda:0"):
        selected()


def test_host_arrays_leave_only_when_the_work_repays_the_copy(machine):
    drivers = machine(StandIn("cuda:0"), StandIn("opencl:0"))
    assert automatic(work=1e6) == automatic(work=1e8) == automatic(work=1e10, copied_bytes=10**9) == "cpu"
    assert not drivers["cuda"].asked
    assert automatic(work=1e10) == "cuda:0"
    assert not drivers["opencl"].asked


def test_host_arrays_skip_devices_that_would_not_help(machine):
    machine(StandIn("opencl:0", float64=False, max_allocation=10**8), StandIn("opencl:1", is_gpu=False))
    assert automatic() == "opencl:0"
    assert automatic(float64=True) == "cpu"


def test_host_arrays_run_out_of_core_on_a_gpu_only_if_none_holds_them(machine):
    machine(StandIn("opencl:0", max_allocation=10**8), StandIn("opencl:1", max_allocation=10**9))
    assert [automatic(copied_bytes=size) for size in (10**8, 10**9, 2 * 10**9)] == ["opencl:0", "opencl:1", "opencl:0"]


def test_cuda_tensors_stay_on_their_gpu(machine):
    machine(StandIn("cuda:0"), StandIn("cuda:2"), StandIn("opencl:0"))
    assert automatic(Location("cuda", 2), work=1) == "cuda:2"
    with pytest.raises(RuntimeError, match=r"on cuda:1.*Install cuda\..*use\('opencl:0'\)"):
        automatic(Location("cuda", 1))


def test_other_vendors_tensors_go_to_their_opencl_gpu(machine):
    machine(
        StandIn("cuda:0"),
        StandIn("opencl:0", "RTX 4090, NVIDIA Corporation GPU"),
        StandIn("opencl:1", "gfx90a, Advanced Micro Devices, Inc. GPU"),
        StandIn("opencl:2", "gfx90a, Advanced Micro Devices, Inc. GPU"),
        StandIn("opencl:3", "Arc A770, Intel(R) Corporation GPU", float64=False),
    )
    assert [automatic(Location("rocm", index), work=1) for index in range(3)] == ["opencl:1", "opencl:2", "opencl:1"]
    assert automatic(Location("xpu", 0)) == "opencl:3"
    assert automatic(Location("xpu", 0), float64=True) == "opencl:0"


def test_mps_tensors_fall_back_to_the_cpu(machine):
    machine(StandIn("opencl:0", "Apple M2, Apple CPU", is_gpu=False))
    assert automatic(Location("mps", 0)) == "cpu"
    machine(StandIn("opencl:1", "Apple M2, Apple GPU", float64=False))
    assert automatic(Location("mps", 0)) == "opencl:1"


def test_a_named_device_is_never_swapped(machine):
    single = StandIn("opencl:0", "Iris Xe", float64=False)
    machine(single)
    for location in (HOST, Location("cuda", 0), Location("rocm", 0)):
        assert choose(single, location, 1, 10**12, False) is single
    with pytest.raises(TypeError, match=r"opencl:0 \(Iris Xe\) has no float64.*use\('cpu'\)"):
        choose(single, HOST, LARGE, 1, True)
    machine(StandIn("opencl:1"))
    with pytest.raises(TypeError, match=r"use\('opencl:1'\)"):
        choose(single, HOST, LARGE, 1, True)


def test_the_cpu_starts_no_driver():
    script = """
import sys
from portalazy import use
from portalazy._runtime.devices.automatic import choose
from portalazy._runtime.devices.location import HOST
use("cpu"), choose(None, HOST, 1e6, 1000, True)
print(*(name for name in ("pyopencl", "cuda.bindings", "torch") if name in sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
