"""Runs tests in a process whose libcuda.so.1 is the stand-in. A process can load only one library of that name."""

import ctypes
import faulthandler
import hashlib
import importlib
import inspect
import multiprocessing
import os
import re
import subprocess
import threading
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from cuda_shim.assembly import translated
from portalazy.backends.cuda import nvrtc

_HERE = Path(__file__).parent
_COMPILE = ("g++", "-std=c++17", "-shared", "-fPIC", "-w")
# Nothing is fused, as under NVRTC's --fmad=false; an index outside a private or shared array ends the process.
_KERNEL_FLAGS = ("-ffp-contract=off", "-fsanitize=bounds", "-fsanitize-undefined-trap-on-error")
_HANG_SECONDS = 300

_driver = None  # In the simulating process.


class Simulator:
    """Builds the stand-in library in `folder`, and runs tests in a child process that has loaded it."""

    def __init__(self, folder):
        self._folder = folder
        self._pool = None
        library = (
            "-O2",
            "-fcf-protection=none",
            "-Wl,-soname,libcuda.so.1",
            _HERE / "libcuda.cpp",
            "-o",
            folder / "libcuda.so.1",
        )
        subprocess.run([*_COMPILE, *library], check=True)

    def run(self, module, name, arguments):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _install, (self._folder,))
        try:
            self._pool.submit(_run, module, name, arguments).result()
        except BrokenProcessPool:
            self.close()  # One crash should fail one test.
            raise

    def close(self):
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def simulated(scenario):
    """Turn `scenario(driver, ...)` into a test. It must break no rule, and leave no memory or context behind."""

    def test(simulator, **parameters):
        simulator.run(scenario.__module__, scenario.__name__, parameters)

    driver, *others = inspect.signature(scenario).parameters.values()
    test.__signature__ = inspect.Signature([driver.replace(name="simulator"), *others])  # What pytest passes.
    test.scenario = scenario
    return test


def _install(folder):
    """Set up the child process: load the stand-in, and make each NVRTC compile also build the kernel for the host."""
    global _driver
    from cuda_shim.driver import Driver

    os.environ.pop("CUDA_PYTHON_CUDA_PER_THREAD_DEFAULT_STREAM", None)
    library = folder / "libcuda.so.1"
    _driver = Driver(ctypes.CDLL(library))
    compile_for_gpu = nvrtc.compile_source
    lock = threading.Lock()

    def compile_for_both(text, architecture):
        made_up = hashlib.sha256(f"{architecture} {text}".encode()).digest() + b"\0"
        image = compile_for_gpu(text, architecture) if _driver.uses_nvrtc else made_up
        with lock:
            # Rebound, not changed: the driver may be searching it in another thread.
            _driver.images = {**_driver.images, image: (architecture, *_compile_for_host(text, library))}
        return image

    nvrtc.compile_source = compile_for_both


def _compile_for_host(text, libcuda):
    bounds = {name: int(threads) for threads, name in re.findall(r"__launch_bounds__\((\d+).*?\)\s+(\w+)", text)}
    path = libcuda.with_name(f"{hashlib.sha256(text.encode()).hexdigest()}.so")
    if not path.exists():
        source = "\n".join((translated(text), *(f"SHIM_EXPORT({name})" for name in bounds)))
        command = [*_COMPILE, *_KERNEL_FLAGS, "-include", _HERE / "kernel.h", "-xc++", "-", "-xnone", libcuda]
        subprocess.run([*command, "-o", path], input=source, text=True, check=True)
    return ctypes.CDLL(path), bounds


def _run(module, name, arguments):
    scenario = getattr(importlib.import_module(module), name).scenario
    _driver.reset()
    faulthandler.enable()
    faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
    try:
        scenario(_driver, **arguments)
    except BaseException as error:
        # Not every exception survives pickling, and a broken rule explains most.
        raise AssertionError(f"{error!r}; broken rules: {_driver.violations}") from error
    finally:
        faulthandler.cancel_dump_traceback_later()
    assert not _driver.violations, _driver.violations
    assert all(allocation.foreign for allocation in _driver.allocations.values()), "device memory leaks"
    assert not _driver.stack, "a context is left current"
