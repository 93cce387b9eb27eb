"""A call's policy is settled when it is launched, and its parts and its derivatives keep it. No kernel runs here."""

from unittest import mock

import pytest
import torch

import portalazy
from portalazy import _memo
from portalazy._compiler.planning.dialect import CUDA
from portalazy._compiler.planning.target import PlanOverrides, Policy
from portalazy._runtime.devices.device_set import DeviceSet
from portalazy._runtime.devices.location import HOST, Location
from portalazy._runtime.launch.specialise import policy_for
from portalazy.backends.cuda import H100
from portalazy.torch import Vi, Vj
from tools.ports.recording import Recorder


def gpu(mode="tensor"):
    return Recorder(CUDA, H100, PlanOverrides(), Policy(mode))


@pytest.fixture(autouse=True)
def restores_precision():
    before = torch.get_float32_matmul_precision()
    yield
    torch.set_float32_matmul_precision(before)


def energy(x, y):
    return (Vi(x) | Vj(y)).logsumexp(dim=1).sum()


@pytest.mark.parametrize(("forward", "backward"), [("high", "highest"), ("highest", "high")])
@pytest.mark.parametrize("how", ["eager", "shared", "compiled"])
def test_a_gradient_keeps_the_tf32_setting_of_its_call(how, forward, backward):
    members = [gpu("off"), gpu()] if how == "shared" else [gpu()]
    x, y = torch.zeros(200, 32, requires_grad=True), torch.zeros(300, 32, requires_grad=True)
    function = torch.compile(energy, backend="aot_eager", fullgraph=True) if how == "compiled" else energy
    with portalazy.use(dict.fromkeys(members, 1)):
        torch.set_float32_matmul_precision(forward)
        total = function(x, y)
        torch.set_float32_matmul_precision(backward)
        total.backward()
    for member in members:
        assert [each.plan.tf32 for each in member.generated.values()] == [forward == "high"] * 3


def test_only_a_call_on_the_one_device_that_holds_its_arrays_is_never_cut():
    device = gpu()

    def is_never_cut(device, location):
        return policy_for(device, mock.Mock(location=location, allows_tf32=lambda: False)).is_never_cut

    assert is_never_cut(device, Location("cuda", 0))
    assert not is_never_cut(device, Location("cuda", 1))
    assert not is_never_cut(device, HOST)
    assert not is_never_cut(DeviceSet((device, gpu())), Location("cuda", 0))


def test_a_device_compiles_once_for_each_policy_until_the_caches_are_cleared():
    device, x = gpu(), torch.zeros(200, 32)
    with portalazy.use(device), mock.patch.object(device, "compile", wraps=device.compile) as compiler:
        for precision in ("high", "highest", "high"):
            torch.set_float32_matmul_precision(precision)
            energy(x, x)
        assert compiler.call_count == 2
        _memo.clear()
        energy(x, x)
        assert compiler.call_count == 3
