"""Training holds on to nothing. PORTALAZY_TEST_STEPS=10000 makes the run as long as a real one."""

import gc
import os
import sys
import weakref

import numpy as np
import pyopencl as cl
import torch
from hard_conditions import training_step

import portalazy
from portalazy._compiler.ir import graph
from portalazy._frontend.inputs import arrays
from portalazy._runtime.launch import kernel_cache
from portalazy.torch import Vj

STEPS = int(os.environ.get("PORTALAZY_TEST_STEPS", "240"))


def test_training_leaks_nothing(device, monkeypatch):
    buffers = weakref.WeakSet()

    class Counted(cl.Buffer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            buffers.add(self)

    def train(steps):
        for _ in range(steps):
            loss, trained, _ = training_step(random)
            loss.backward()
        return [weakref.ref(tensor) for tensor in (*trained, trained[0].grad)]

    def holdings():
        kernels = len(kernel_cache._COMPILED[device].by_program)
        return kernels, len(graph.NODES), len(buffers), len(sys._current_frames())

    monkeypatch.setattr(cl, "Buffer", Counted)
    random = np.random.default_rng(0)
    with portalazy.use(device):
        for points in range(
            arrays._describe_variable_cached.cache_info().maxsize
        ):  # New sizes would take long to fill it.
            Vj(torch.empty(1000 + points, 1))
        train(20)
        counts, growths = holdings(), []
        gc.freeze()  # For quick collections.
        gc.disable()  # Memory in a cycle would stay on the device until the collector happened to run.
        try:
            for _ in range(4):
                blocks = sys.getallocatedblocks()
                assert [tensor() for tensor in train(STEPS // 4)] == [None] * 3
                assert holdings() == counts and not buffers
                gc.collect()  # This also empties Python's free lists.
                sys._clear_type_cache()
                growths.append(sys.getallocatedblocks() - blocks)
        finally:
            gc.enable()
            gc.unfreeze()
        loss, _, dense = training_step(random)
    # Bounded caches fill now and then, but a leak of one object for each step would show in every quarter.
    assert min(growths[1:]) < STEPS // 4, growths
    torch.testing.assert_close(loss, dense())
