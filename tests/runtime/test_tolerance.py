"""`portalazy.tolerance`: where the setting holds, and which calls keep it. No kernel runs here."""

import threading

import pytest
import torch

import portalazy
from portalazy._compiler.planning.dialect import CUDA
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime import tolerance
from portalazy.backends.cuda import H100
from portalazy.torch import Vi, Vj
from tools.ports.recording import Recorder


class Watcher(Recorder):
    """Notes the tolerance of each traversal of all pairs."""

    def __init__(self):
        super().__init__(CUDA, H100, PlanOverrides(tree=False))
        self.seen, self.keys = [], set()

    def before_launch(self, call, values, prepared):
        if min(call.rows, call.columns) > 1:
            self.seen.append(prepared.policy.tolerance)
            self.keys.add(prepared.known)


def kernel(x):
    return (-Vi(x).sqdist(Vj(x))).exp()


LOSSES = {
    "sum": lambda x: kernel(x).sum(1).sum(),
    "solve": lambda x: kernel(x).solve(torch.ones(len(x), 1), alpha=1.0).sum(),
    "product": lambda x: (kernel(x) @ kernel(x)).diagonal().sum(),
}


def test_a_block_holds_for_its_thread_and_a_call_for_the_process(monkeypatch):
    monkeypatch.setattr(tolerance, "_SETTING", portalazy._scoped.setting("portalazy.tolerance"))
    elsewhere = []
    assert repr(portalazy.tolerance(0)) == "portalazy.tolerance(0.0)"
    with portalazy.tolerance(1e-3):
        thread = threading.Thread(target=lambda: elsewhere.append(tolerance.current()))
        thread.start(), thread.join()
        assert tolerance.current() == 1e-3
        portalazy.tolerance(None)
        assert tolerance.current() is None
    assert elsewhere == [0] and tolerance.current() == 0


def test_the_environment_gives_the_default(monkeypatch):
    for text, value in {"0": 0, "1e-4": 1e-4, "None": None, "": None}.items():
        monkeypatch.setenv("PORTALAZY_TOLERANCE", text)
        assert tolerance.current() == value
        with portalazy.tolerance(None):
            assert tolerance.current() is None
    for text in ("1", "-0.1", "nan", "exact"):
        monkeypatch.setenv("PORTALAZY_TOLERANCE", text)
        with pytest.raises(ValueError, match=f"PORTALAZY_TOLERANCE is '{text}'"), portalazy.use(Watcher()):
            LOSSES["sum"](torch.zeros(600, 2))


@pytest.mark.parametrize("value", [1, -1e-9, float("nan"), float("inf"), "0", False, 1j, torch.zeros(())], ids=repr)
def test_other_values_are_refused(value):
    with pytest.raises(ValueError if type(value) in (int, float) else TypeError, match="None, 0, or a number between"):
        portalazy.tolerance(value)
    assert tolerance.current() is None


@pytest.mark.parametrize("how", ["sum", "solve", "product", "compiled sum", "compiled solve", "shared sum"])
def test_a_gradient_keeps_the_tolerance_of_its_call(how):
    members = [Watcher(), Watcher()] if "shared" in how else [Watcher()]
    loss = LOSSES[how.split()[-1]]
    loss = torch.compile(loss, backend="aot_eager", fullgraph=True) if "compiled" in how else loss
    x = torch.zeros(600, 2, requires_grad=True)
    for forward, backward in ((0, None), (None, 0)):
        with portalazy.use(dict.fromkeys(members, 1)):
            with portalazy.tolerance(forward):
                total = loss(x)
            count = len(members[-1].seen)
            with portalazy.tolerance(backward):
                total.backward()
        assert len(members[-1].seen) > count > 0 and set(members[-1].seen) == {forward}
        members[-1].seen.clear()


def test_the_tolerance_is_no_part_of_a_kernels_key():
    with portalazy.use(device := Watcher()):
        for value in (None, 0, 0.5):
            with portalazy.tolerance(value):
                LOSSES["sum"](torch.zeros(600, 2))
    assert device.seen == [None, 0, 0.5] and len(device.keys) == 1
