"""`python -m tools.gpu_report` gets one run on a machine that nobody watches: no step may take the others with it."""

import argparse
import contextlib
import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tools.gpu_report import stages, tables
from tools.gpu_report.__main__ import main
from tools.gpu_report.jobs import calls, checks
from tools.gpu_report.pool import ROOT, Pool
from tools.gpu_report.report import Report
from tools.gpu_report.steps import Status, Step

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these read /proc, and send Linux's signals")

AMPLE = 100  # Seconds, which no step that ends by itself comes near.


def step(job, *arguments, limit=AMPLE, **options):
    return Step("calls", job, job, list(arguments), limit, **options)


def passing(**options):
    return step("builtins:dict", {"value": 1}, **options)


def run(folder, steps, width=1, **options):
    with contextlib.closing(Pool(folder, lambda step: None)) as pool:
        pool.run(steps, width, time.monotonic() + AMPLE, **options)
    return [step.status for step in steps]


def has_ended(pid):
    """A process that was killed may stay listed, until init collects it."""
    for _ in range(100 * AMPLE):
        try:
            if Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z":
                return True
        except OSError:
            return True
        time.sleep(0.01)
    return False


def read(folder):
    return json.loads((folder / "report.json").read_text(), parse_constant=pytest.fail)


def test_an_exception_a_crash_and_an_exit_cost_one_step_each(tmp_path):
    steps = [step("math:sqrt", -1), passing(), step("signal:raise_signal", 11), step("os:_exit", 0), passing()]
    assert run(tmp_path, steps) == [Status.FAILED, Status.PASSED, Status.CRASHED, Status.CRASHED, Status.PASSED]
    assert steps[0].detail.startswith("ValueError")
    assert "signal 11" in steps[2].detail and "worker.py" in steps[2].detail
    assert steps[-1].data == {"value": 1}


def test_a_hang_costs_one_step_and_its_children_are_killed(tmp_path):
    pid = tmp_path / "pid"
    start_a_child = step("os:system", f"sleep {10 * AMPLE} & echo $! > {pid}")
    steps = [start_a_child, step("time:sleep", 10 * AMPLE, limit=0.2), passing()]
    assert run(tmp_path, steps) == [Status.PASSED, Status.TIMED_OUT, Status.PASSED]
    assert has_ended(int(pid.read_text()))


def test_a_worker_that_cannot_even_time_itself_out_is_killed(tmp_path):
    steps = [step("signal:raise_signal", 19, limit=0.5), passing()]  # SIGSTOP
    assert run(tmp_path, steps) == [Status.TIMED_OUT, Status.PASSED]


def test_steps_are_skipped_after_one_that_they_need_or_on_a_device_that_only_hangs(tmp_path):
    first = step("math:sqrt", -1)
    hangs = [step("time:sleep", 10 * AMPLE, limit=0.1, device="cuda:0") for _ in range(4)]
    steps = [passing(after=first), first, *hangs, passing(device="opencl:0")]
    assert run(tmp_path, steps) == [
        Status.SKIPPED,
        Status.FAILED,
        *3 * [Status.TIMED_OUT],
        Status.SKIPPED,
        Status.PASSED,
    ]


def test_nobody_waits_long_for_a_peer(tmp_path):
    steps = [step("time:sleep", 10 * AMPLE, is_peer=True), passing()]
    assert run(tmp_path, steps, 2, patience=0.1) == [Status.SKIPPED, Status.PASSED]


def test_steps_run_side_by_side(tmp_path):
    pipe = tmp_path / "pipe"  # Opening either end waits for the other.
    os.mkfifo(pipe)
    assert run(tmp_path, [step("os:system", f"cat {pipe}"), step("os:system", f"echo > {pipe}")], 2) == 2 * [
        Status.PASSED
    ]


def test_the_time_limit_ends_the_run_with_a_report(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stages, "driver", lambda name: step("time:sleep", 10 * AMPLE, limit=20 * AMPLE))
    assert main(["--minutes", "0.02", "--out", str(tmp_path), "--device", "cuda:0"]) == 3
    assert read(tmp_path)["steps"][-1]["status"] == "not run"
    assert "there was no time" in (tmp_path / "report.md").read_text()
    assert "not every step has run" in capsys.readouterr().out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["report.json", "report.md"]


def test_a_machine_without_a_gpu_is_told_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(stages, "driver", lambda name: step("builtins:dict", {"notes": [f"No {name} driver."]}))
    assert main(["--out", str(tmp_path)]) == 2
    assert "No cuda driver.\nNo opencl driver.\nNo GPU was found." in capsys.readouterr().out


def test_nvidias_opencl_driver_is_registered_for_the_workers(tmp_path, monkeypatch):
    seen = tmp_path / "seen"
    surveys = [
        step("builtins:dict", {"unregistered": True}),
        step("os:system", f'cp "$OCL_ICD_VENDORS"nvidia.icd {seen}'),
    ]
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.setattr(stages, "driver", lambda name: surveys.pop(0))
    main(["--out", str(tmp_path), "--device", "opencl:0"])
    assert seen.read_text() == "libnvidia-opencl.so.1\n"


def test_only_our_own_faults_fail_the_run(tmp_path):
    report = Report(argparse.Namespace(out=tmp_path, minutes=9))
    report.devices, report.is_finished = {"cuda:0": "a GPU"}, True
    report.add([passing(status=Status.PASSED), passing(status=Status.CRASHED, is_peer=True)])
    assert read(tmp_path)["exit_status"] == 0
    report.add([passing(status=Status.FAILED, detail="It is off.", data={"error": math.inf})])
    assert read(tmp_path)["exit_status"] == 1
    assert "It is off." in (tmp_path / "report.md").read_text()


def test_a_contender_whose_compile_went_wrong_is_left_out_of_its_race():
    devices = [{"name": name, "tensors": "cpu"} for name in ("cuda:0", "opencl:0")]
    races = stages.Races(devices, ["gauss"], None, 1)
    for each in races.compiles(["pykeops", "torch"]):
        each.status = Status.CRASHED if each.name in ("gauss: opencl:0", "gauss: pykeops") else Status.PASSED
    *_, race = timings = list(races.timings(["pykeops", "torch"]))
    *_, ours, peers = race.arguments
    assert (list(ours), peers) == (["cuda:0"], ["torch"])
    assert not list(races.without_peers(timings))
    race.status = Status.CRASHED
    assert [again.arguments[-2:] for again in races.without_peers(timings)] == [[ours, []]]


def test_every_small_call_is_a_step_and_passes():
    steps = list(stages.calls([{"name": "cpu"}]))
    assert [each.arguments[1] for each in steps] == list(calls.CALLS)
    assert [each.name for each in steps if "status" in calls.check(*each.arguments)] == []


def test_a_tree_is_checked_and_timed_beside_every_pair(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # The import adds benchmarks/ to it.
    from tools.gpu_report.jobs import timings

    step = next(stages.trees([{"name": "cpu", "tensors": "cpu"}], 300))
    step.data = timings.tree(*step.arguments)
    assert "status" not in step.data
    assert tables.trees([step])[-1].startswith("| knn_large on cpu | 300 |")
    honest = timings.large_rows._by_row
    monkeypatch.setattr(timings.large_rows, "_by_row", lambda reduce, x, y: honest(reduce, x + 1e-3, y))
    assert timings.tree(*step.arguments)["status"] == "failed"


def test_a_far_field_is_checked_and_timed_beside_every_pair(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    from tools.gpu_report.jobs import timings

    monkeypatch.setattr(timings.races, "medians", lambda runs, _: dict.fromkeys(runs, 0.5))
    step = next(stages.far_fields([{"name": "cpu", "tensors": "cpu"}], 300))
    step.data = timings.far_field(*step.arguments)
    assert "status" not in step.data
    assert tables.far_fields([step])[-1].startswith("| coulomb on cpu | 300 | 500 | 500 |")
    honest = timings.far_rows._dense_sums
    monkeypatch.setattr(timings.far_rows, "_dense_sums", lambda *given: 1.01 * honest(*given))
    assert timings.far_field(*step.arguments)["status"] == "failed"


def test_a_wrong_small_call_fails(monkeypatch):
    monkeypatch.setitem(calls.CALLS, "sum", lambda is_lazy, x, y, b: x * (1 + 1e-4 * is_lazy))
    assert calls.check("cpu", "sum")["status"] == "failed"


@pytest.mark.parametrize(("body", "status"), [("pass", None), ("assert 0", "failed"), ("pytest.skip('no')", "skipped")])
def test_a_hardware_test_gives_its_outcome(tmp_path, body, status):
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test_it(): {body}")
    assert checks.test(f"{tmp_path / 'test_it.py'}::test_it").get("status") == status


def test_a_race_on_the_stand_in_driver_without_ziglang(simulator, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, pathlib\n"
        "if 'tools.gpu_report.worker' in sys.orig_argv:\n"
        "    sys.modules['ziglang'] = sys.modules['flash_sinkhorn'] = None\n"
        f"    from cuda_shim.process import _install; _install(pathlib.Path({str(simulator._folder)!r}))\n"
    )
    options = "--device cuda:0 --stages benchmarks --rows tiny --peers torch flash --points 40 --jobs 1"
    ended = subprocess.run(
        [sys.executable, "-m", "tools.gpu_report", "--out", tmp_path / "out", *options.split()],
        env=os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT / 'tests/support'}"},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "flash-sinkhorn is left out" in ended.stdout and "| tiny | 40² |" in ended.stdout
    race = read(tmp_path / "out")["steps"][-1]["data"]
    assert race["ours"]["cuda:0"] > 0 and race["peers"]["torch"] > 0 and race["errors"]["cuda:0"][0] < 1e-5
