"""cpu devices that pretend to have little memory, and raise MemoryError as a GPU does when an array does not fit."""

import math
import threading
from dataclasses import replace

import numpy as np

from portalazy.backends.cpu import CpuBackend


class SmallDevice(CpuBackend):
    def __init__(self, name="small", largest=2**40, memory=2**40, free=None, **limits):
        """`free` is what other programs leave of the memory. `calls` gets the shapes that each queue reads."""
        super().__init__()
        self.name, self.limits = name, replace(self.limits, max_allocation=largest, memory=memory, **limits)
        self.free, self.refusals, self.calls, self.threads = free or memory, 0, [], set()

    def on_launch(self, work):
        pass

    def queue(self):
        queue, taken, shapes = super().queue(), [], []
        read, allocate, launch = queue.read, queue.allocate, queue.launch
        self.calls.append(shapes)
        self.threads.add(threading.get_ident())

        def take(size):
            taken.append(size)
            if size > self.limits.max_allocation or sum(taken) > self.free:
                self.refusals += 1
                raise MemoryError(f"{self.name} has no room for {size} more bytes.")

        def checked_read(array):
            take(array.nbytes)
            shapes.append(array.shape)
            return read(array)

        def checked_allocate(shape, dtype):
            take(math.prod(shape) * np.dtype(dtype).itemsize)
            return allocate(shape, dtype)

        def checked_scratch(size):
            take(size)
            return -(-allocate((size + 127,), "uint8") // 128) * 128

        def watched_launch(kernel, groups, arguments, work):
            self.on_launch(work)
            launch(kernel, groups, arguments, work)

        queue.takes_addresses, queue.scratch = False, checked_scratch
        queue.read, queue.allocate, queue.launch = checked_read, checked_allocate, watched_launch
        return queue
