"""A machine that runs only GPU kernels need not have the compiler of `cpu`."""

import sys

import numpy as np
import pytest

from portalazy._compiler.planning.dialect import CUDA
from portalazy._runtime.devices import discovery
from portalazy.backends import cuda
from portalazy.backends.cpu import zig
from portalazy.numpy import Vi, Vj
from tools.ports.recording import kernels_of


def test_a_large_call_on_host_arrays_needs_no_ziglang(monkeypatch):
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setattr(zig, "toolchain", zig.toolchain.__wrapped__)
    monkeypatch.setattr(discovery, "_cpu", {})
    with pytest.raises(RuntimeError, match="pip install ziglang"):
        discovery.backend("cpu")
    x = np.zeros((100_000, 3), np.float32)
    assert kernels_of(lambda: (-Vi(x).sqdist(Vj(x))).exp().sum(dim=1), CUDA, cuda.H100)
