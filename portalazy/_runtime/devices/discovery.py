"""Devices by name. A driver is started only when one of its devices is asked for."""

from typing import Protocol

from portalazy.backends import cuda, opencl
from portalazy.backends.cpu import CpuBackend
from portalazy.backends.interface import Backend


class Driver(Protocol):
    """A module of `backends` that lists its devices, and says what is missing for others."""

    def discover(self) -> list[Backend]: ...

    def advice(self) -> list[str]: ...


# In order of preference: a GPU that both drivers list has less overhead through CUDA.
DRIVERS: dict[str, Driver] = {"cuda": cuda, "opencl": opencl}

_cpu: dict[str, Backend] = {}


def devices() -> list[str]:
    """The names of the devices on this machine: `cpu`, then any `cuda:N`, then any `opencl:N`.

    >>> import portalazy
    >>> portalazy.devices()[0]
    'cpu'
    """
    return ["cpu", *(device.name for driver in DRIVERS.values() for device in driver.discover())]


def backend(name: str) -> Backend:
    """The backend of this name, which is the same object each time. Raises ValueError if there is none."""
    if name == "cpu":
        # Threads that race here each build one, and all keep the first.
        return _cpu.get(name) or _cpu.setdefault(name, CpuBackend())
    driver = DRIVERS.get(name.partition(":")[0])
    for device in driver.discover() if driver else ():
        if device.name == name:
            return device
    advice = driver.advice() if driver else ["Names are cpu, cuda:N and opencl:N."]
    raise ValueError(" ".join((f"There is no device {name!r}; this machine has {', '.join(devices())}.", *advice)))
