"""A cpu device that records what it is asked to do."""

import numpy as np

from portalazy.backends.cpu import CpuBackend


class SpyBackend(CpuBackend):
    """Lists the sources that it compiles, the groups of each launch, the bytes that it allocates and the shapes it
    reads.
    """

    def __init__(self):
        super().__init__()
        self.sources, self.launches, self.allocated, self.read = [], [], [], []

    def compile(self, source):
        self.sources.append(source)
        return super().compile(source)

    def queue(self):
        queue = super().queue()
        allocate, launch, read = queue.allocate, queue.launch, queue.read

        def spy_allocate(shape, dtype):
            self.allocated.append(int(np.prod(shape)) * np.dtype(dtype).itemsize)
            return allocate(shape, dtype)

        def spy_launch(kernel, groups, arguments, work):
            self.launches.append(groups)
            launch(kernel, groups, arguments, work)

        def spy_read(array):
            self.read.append(array.shape)
            return read(array)

        queue.takes_addresses = False
        queue.allocate, queue.launch, queue.read = spy_allocate, spy_launch, spy_read
        return queue
