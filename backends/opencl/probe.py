"""A script that tries the OpenCL drivers, so that one which crashes or hangs takes only this process with it.

Its arguments are the loader's path, the seconds that it may live, and perhaps the description of a device to run a
kernel on. It prints a word at each step. It imports little, since a user's call waits for it.
"""

import ctypes
import faulthandler
import os
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

LOADING, FINISHED = "portalazy:loading", "portalazy:finished"
HAS_GPU, REFUSED, WRONG = "portalazy:gpu", "portalazy:refused", "portalazy:wrong"

_DEVICE_TYPE, _DEVICE_NAME, _GPU, _ALL = 0x1000, 0x102B, 4, 0xFFFFFFFF
_MOST = 64
_READ_WRITE_COPY = 1 | 32
# The kernel tests what drivers silently get wrong. Mesa's llvmpipe ends loops after 65,535 steps, and its rusticl
# 22.3 finds no int negative once it is widened to a long.
_KERNEL = b"""__kernel void probe(__global int* cells) {
    int steps = 0;
    for (float left = cells[0]; left > 0; left -= 1) steps++;
    cells[0] = steps;
    cells[1] = (long)cells[1] < 0;
}"""
_GIVEN, _EXPECTED = (70_000, -7), (70_000, 1)


def _say(word: str) -> None:
    os.write(1, f" {word} ".encode())


def _devices(loader: Any) -> Iterator[c_void_p]:
    platforms, devices, count = (c_void_p * _MOST)(), (c_void_p * _MOST)(), c_uint()
    for platform in [] if loader.clGetPlatformIDs(_MOST, platforms, byref(count)) else platforms[: count.value]:
        if not loader.clGetDeviceIDs(c_void_p(platform), c_uint64(_ALL), _MOST, devices, byref(count)):
            yield from map(c_void_p, devices[: count.value])


def _device_info(loader: Any, device: c_void_p, name: int, room: Any) -> Any:
    loader.clGetDeviceInfo(device, name, c_size_t(ctypes.sizeof(room)), byref(room), None)
    return room.value


def _results(loader: Any, device: c_void_p) -> tuple[int, ...] | None:
    """What the kernel computes, or None if the driver reports an error."""

    def create(kind: str, *arguments: Any) -> c_void_p:
        function = getattr(loader, f"clCreate{kind}")
        function.restype = c_void_p
        return c_void_p(function(*arguments, byref(c_int())))

    context = create("Context", None, 1, byref(device), None, None)
    if not (context and (queue := create("CommandQueue", context, device, c_uint64(0)))):
        return None
    program = create("ProgramWithSource", context, 1, byref(c_char_p(_KERNEL)), None)
    if not program or loader.clBuildProgram(program, 1, byref(device), b"", None, None):
        return None
    cells = (c_int * len(_GIVEN))(*_GIVEN)
    size, one = c_size_t(ctypes.sizeof(cells)), byref(c_size_t(1))
    kernel = create("Kernel", program, b"probe")
    buffer = create("Buffer", context, c_uint64(_READ_WRITE_COPY), size, cells)
    has_failed = (
        not (kernel and buffer)
        or loader.clSetKernelArg(kernel, 0, c_size_t(ctypes.sizeof(buffer)), byref(buffer))
        or loader.clEnqueueNDRangeKernel(queue, kernel, 1, None, one, one, 0, None, None)
        or loader.clEnqueueReadBuffer(queue, buffer, 1, c_size_t(0), size, cells, 0, None, None)
    )
    return None if has_failed else tuple(cells)


def _main(path: str, seconds: str, wanted: str = "") -> None:
    faulthandler.dump_traceback_later(float(seconds), exit=True)  # The parent may be gone by then.
    loader = ctypes.CDLL(path)
    loader.clGetPlatformIDs  # noqa: B018 - a loader that we cannot reach says nothing about the drivers
    _say(LOADING)
    for device in _devices(loader):
        if _device_info(loader, device, _DEVICE_TYPE, c_uint64()) & _GPU:
            _say(HAS_GPU)
        name = _device_info(loader, device, _DEVICE_NAME, ctypes.create_string_buffer(1024))
        if wanted.startswith(f"{name.decode(errors='replace').strip()}, "):
            wanted = ""  # Other devices of this name have the same driver.
            if (found := _results(loader, device)) != _EXPECTED:
                _say(WRONG if found else REFUSED)
    _say(FINISHED)
    os._exit(0)  # Some drivers are slow to shut down.


if __name__ == "__main__":
    _main(*sys.argv[1:])
