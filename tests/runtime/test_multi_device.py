"""Several devices on one call: naming them, their shares, and running at once. Their results are in test_chunks.py."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
from small_devices import SmallDevice

import portalazy
import portalazy.torch
from portalazy import _progress, masks
from portalazy._cli.main import main
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices import automatic, discovery, explicit
from portalazy._runtime.partition import multi_device
from portalazy._runtime.partition.load_balance import Speeds
from portalazy._runtime.strategies import dispatch
from portalazy.numpy import Vi, Vij, Vj

X, Y = np.arange(4096.0)[:, None], np.arange(100.0)[:, None]


def products(x=X, y=Y):
    found = (Vi(x) * Vj(y)).sum(dim=x.ndim - 1)
    np.testing.assert_array_equal(found, x * y.sum())


def rows_of(device):
    """The number of rows in the device's last call."""
    return device.calls[-1][-2][-2]


class Clock(threading.local):
    now = 0.0


class TimedDevice(SmallDevice):
    """A device whose launches each advance the thread's own clock by their work divided by its speed."""

    clock = Clock()

    def __init__(self, name, speed):
        super().__init__(name)
        self.speed = speed

    def on_launch(self, work):
        self.clock.now += work / self.speed


@pytest.fixture
def timed(monkeypatch):
    monkeypatch.setattr(multi_device, "perf_counter", lambda: TimedDevice.clock.now)
    monkeypatch.setattr(automatic, "repays_sharing", lambda *_: True)
    pair = TimedDevice("fast", 3e6), TimedDevice("slow", 1e6)
    with portalazy.use(pair):
        yield pair


def test_rows_are_shared_by_speed_from_the_first_call_and_follow_a_change(timed):
    fast, slow = timed
    products()
    assert (rows_of(fast), rows_of(slow)) == (3072, 1024)
    assert "the rows among fast 75%, slow 25%" in str((Vi(X) * Vj(Y)).explain())
    trials = len(slow.calls)
    products()
    assert len(slow.calls) == trials + 1
    fast.speed = slow.speed
    for _ in range(4):
        products()
    assert rows_of(fast) == rows_of(slow) == 2048


def test_a_gradient_meets_each_pair_on_the_device_that_its_call_did(timed):
    fast, slow = timed
    x, y = torch.tensor(X, requires_grad=True), torch.tensor(Y)
    first = (portalazy.torch.Vi(x) * portalazy.torch.Vj(y)).sum(dim=1)
    slow.speed = fast.speed
    for _ in range(2):
        (portalazy.torch.Vi(x) * portalazy.torch.Vj(y)).sum(dim=1)
    assert rows_of(slow) == 2048
    first.sum().backward()
    assert max(shape[0] for shape in slow.calls[-1]) == 1024 and (x.grad == Y.sum()).all()


def test_deterministic_mode_shares_equally(timed):
    torch.use_deterministic_algorithms(True)
    try:
        lazy = portalazy.torch.Vi(torch.tensor(X)) * portalazy.torch.Vj(torch.tensor(Y))
        assert "the rows among fast 50%, slow 50%" in str(lazy.explain())
        lazy.sum(dim=1)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [device.calls for device in timed] == [[[(2048, 1), (100, 1)]]] * 2


def test_shares_ignore_noise_and_a_device_without_one_is_timed_again():
    speeds = Speeds(3)
    for member, speed in enumerate((1000, 1000, 1)):
        speeds.record(member, speed, 1)
    assert speeds.shares() == (128, 128, 0)
    speeds.record(0, 1000, 50)  # As if it had compiled.
    speeds.record(1, 1040, 1)
    assert not speeds.unknown and {speeds.shares() for _ in range(64)} == {(128, 128, 0)}
    assert speeds.unknown == [2]


def test_the_axis_that_is_shared():
    a, b = SmallDevice("a"), SmallDevice("b")
    with portalazy.use({a: 3, b: 1}):
        products()
        products(X[:8], X)
        products(X.reshape(512, 8, 1), Y)
    assert b.calls == [[(1024, 1), (100, 1)], [(8, 1), (1024, 1)], [(128, 8, 1), (100, 1)]]


@pytest.mark.parametrize("dim", [0, 1])
def test_a_stored_matrix_is_shared_without_a_copy(dim, monkeypatch):
    matrix, parts, run = np.arange(128.0 * 150).reshape(128, 150), [], dispatch.traverse
    monkeypatch.setattr(
        dispatch, "traverse", lambda call, values, *rest: parts.extend(values) or run(call, values, *rest)
    )
    with portalazy.use({SmallDevice("a"): 1, SmallDevice("b"): 1}):
        np.testing.assert_array_equal(Vij(matrix).sum(dim=dim).ravel(), matrix.sum(dim))
    assert [part.size for part in parts if np.shares_memory(part, matrix)] == [64 * 150] * 2


def test_under_a_mask_the_shares_are_of_pairs():
    a, b = SmallDevice("a"), SmallDevice("b")
    with portalazy.use({a: 1, b: 3}):
        found = (Vi(X) * Vj(X)).masked(masks.causal()).sum(dim=1)
    np.testing.assert_array_equal(found, X * X.cumsum(0))
    assert abs(rows_of(a) - 2048) <= 1


def test_a_small_call_runs_on_the_device_that_has_its_arrays():
    other, host = SmallDevice("other"), SmallDevice("cpu")
    with portalazy.use([other, host]):
        products()
        assert (Vi(X) * Vj(Y)).explain().device == "cpu"
    assert not other.calls and len(host.calls) == 1 and host.threads == {threading.get_ident()}


def test_explain_has_a_line_for_each_rung_that_a_call_takes():
    small = SmallDevice("a", largest=16384).variant(overrides=PlanOverrides(shortcuts=True))
    with portalazy.use({small: 1, SmallDevice("b"): 1}):
        plan = (Vi(X[:1000]).sqdist(Vj(X[:200])).exp() * Vj(np.ones((4, 200, 1)))).explain()
    assert [line.split()[0] for line in str(plan).splitlines()[1:4]] == ["sharing", "chunks", "shortcut"]
    assert plan.device == "a,b" and not small.calls


def test_the_devices_work_at_once():
    meeting, pair = threading.Barrier(2, timeout=60), [SmallDevice("a"), SmallDevice("b")]
    for device in pair:
        device.on_launch = lambda work: meeting.wait()
    with portalazy.use(dict.fromkeys(pair, 1)):
        products()
    assert len({threading.get_ident()} | pair[0].threads | pair[1].threads) == 3


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.usefixtures("ctrl_c")
def test_an_interruption_or_an_error_stops_the_other_devices(error):
    failing, endless = SmallDevice("failing"), SmallDevice("endless")
    started, ended = threading.Event(), []

    def fail(work):
        started.wait(60)
        if error is ZeroDivisionError:
            raise error
        if not ended:
            ended.append("interrupted")
            signal.raise_signal(signal.SIGINT)

    def report_for_a_minute(work):
        started.set()
        with _progress.Progress("endless", 1) as progress:
            for _ in range(6000):
                progress.show(0)
                time.sleep(0.01)
        ended.append("by itself")

    failing.on_launch, endless.on_launch = fail, report_for_a_minute
    with portalazy.use({failing: 1, endless: 1}), pytest.raises(error):
        products()
    assert "by itself" not in ended


def test_one_bar_follows_all_the_chunks(monkeypatch, capsys):
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_progress, "_shown", True)
    with _progress.Progress("whole", 4) as whole:
        for _ in range(2):
            with whole.part(2), _progress.Progress("chunk", 10) as chunk:
                chunk.advance(5)
    drawn = capsys.readouterr().err
    assert "whole  25%" in drawn and "whole  75%" in drawn and "chunk" not in drawn


@pytest.mark.parametrize(
    ("choice", "error", "message"),
    [
        ([], ValueError, "at least one"),
        (["cpu", "cpu"], ValueError, "cpu is named twice"),
        ("cpu,", ValueError, "no device ''"),
        (["cpu", 0], TypeError, "not 0"),
        ({"cpu": 0}, ValueError, "positive number, but that of 'cpu' is 0"),
        ({"cpu": float("nan")}, ValueError, "positive number"),
    ],
)
def test_bad_lists(choice, error, message):
    with pytest.raises(error, match=message):
        portalazy.use(choice)
    assert explicit.selected() is None


def test_shares_may_be_numpy_numbers():
    cpu = discovery.backend("cpu")
    with portalazy.use({cpu: np.float32(0.5), cpu.variant(): np.int64(2)}):
        assert explicit.selected().shares == (0.5, 2)


def test_no_member_is_left_out_for_lacking_float64():
    with portalazy.use(["cpu", SmallDevice("single", float64=False)]), pytest.raises(TypeError, match=r"^single .*64"):
        products()


def test_tune_takes_one_device(capsys):
    with portalazy.use(["cpu", SmallDevice()]):
        assert main(["tune"]) != 0
    assert "one device at a time" in capsys.readouterr().err


_ON_POCL = """
from dataclasses import replace
import numpy as np, portalazy
from portalazy._runtime.devices import automatic, discovery
from portalazy.numpy import Vi, Vj

x, y = np.random.default_rng(0).integers(9, size=(2, 3000, 1)).astype(np.float32)
first, second = map(discovery.backend, ("opencl:0", "opencl:1"))
small = second.variant(replace(second.limits, max_allocation=4096))
small.zero_copy = False
automatic.repays_sharing = lambda *_: True
for choice in (None, ["cpu", "opencl:0"], {first: 1, small: 2}):
    with portalazy.use(choice):
        lazy = Vi(x) * Vj(y)
        assert (lazy.sum(dim=1) == x * y.sum()).all()
        print(lazy.explain().device)
"""


def test_two_pocl_devices_and_the_cpu_beside_one(missing):
    if not any("Portable Computing Language" in discovery.backend(name).description for name in portalazy.devices()):
        missing("no PoCL: install pocl-opencl-icd")
    if any(discovery.backend(name).limits.is_gpu for name in portalazy.devices()):
        pytest.skip("a GPU has the names that PoCL's devices would")
    environment = os.environ | {"POCL_DEVICES": "pthread basic", "PORTALAZY_DEVICE": "opencl:0, opencl:1"}
    printed = subprocess.check_output([sys.executable, "-c", _ON_POCL], env=environment, text=True)
    assert printed.split() == ["opencl:0,opencl:1", "cpu,opencl:0", "opencl:0,opencl:1"]
