"""`portalazy conformance`, on a few cases in place of its usual sets."""

import io
import json
import subprocess
import sys
from dataclasses import replace

import pytest
from small_devices import SmallDevice

import portalazy
from portalazy._cli.main import main
from portalazy._runtime.far_field import summing
from portalazy.conformance import cases, far_fields
from portalazy.conformance.cases import Case
from portalazy.conformance.operations import OPERATIONS
from portalazy.conformance.reductions import SUM
from portalazy.conformance.subjects import Subject


def case_of(formula):
    return Case(Subject("operations", formula.name, (formula,), SUM), "float32", "unbatched", "j", "planned", 0)


RIGHT = case_of(OPERATIONS[0])
WRONG = case_of(replace(OPERATIONS[0], name="mistaken", dense=lambda x, y: x - y))
FAR_CASES = far_fields.CASES


@pytest.fixture(autouse=True)
def short_sets(monkeypatch):
    monkeypatch.setattr(cases, "pairwise", lambda float64: [RIGHT])
    monkeypatch.setattr(cases, "full", lambda float64: [RIGHT, WRONG])
    monkeypatch.setattr(far_fields, "CASES", ())


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)


def test_a_pass_prints_the_table_and_no_progress_bar(capsys):
    assert main(["conformance", "--device", "cpu"]) == 0
    printed = capsys.readouterr()
    assert ["cpu", "operations", "1", "0", "0"] in [line.split()[:5] for line in printed.out.splitlines()]
    assert printed.out.endswith("All 1 cases passed.\n")
    assert printed.err == ""


def test_far_fields_pass_and_a_faulty_one_cannot_hide_behind_the_exact_way(capsys, monkeypatch):
    monkeypatch.setattr(far_fields, "CASES", FAR_CASES)
    assert main(["conformance", "--device", "cpu"]) == 0
    assert ["cpu", "far", "field", "3", "0", "0"] in [line.split()[:6] for line in capsys.readouterr().out.splitlines()]
    monkeypatch.setattr(far_fields, "CASES", FAR_CASES[1:2])
    monkeypatch.setattr(summing, "downwards", lambda place, cloud, rows, sums, dtype: 2 * sums[: cloud.size])
    assert main(["conformance", "--device", "cpu"]) == 1
    assert "takes a far field: it computed" in capsys.readouterr().out


def test_a_list_of_devices_is_checked_one_by_one(capsys):
    with portalazy.use(["cpu", SmallDevice("other")]):
        assert main(["conformance"]) == 0
    assert capsys.readouterr().out.endswith("All 2 cases passed.\n")


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    main(["conformance", "--device", "cpu"])
    assert "0/1" in sys.stderr.getvalue()


def test_a_failure_is_named_and_sets_the_status(capsys):
    assert main(["conformance", "--device", "cpu", "--full"]) == 1
    printed = capsys.readouterr().out
    assert "cpu: mistaken: values: error" in printed
    assert printed.endswith("1 of 2 cases failed.\n")


def test_json_for_the_device_in_the_environment(capsys, monkeypatch):
    monkeypatch.setenv("PORTALAZY_DEVICE", "cpu")
    assert main(["conformance", "--full", "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert (report["set"], report["passed"], list(report["devices"])) == ("full", False, ["cpu"])
    assert report["system"] and set(report["libraries"]) == {"numpy", "torch"}
    assert [{failure["record"] for failure in case["failures"]} for case in report["cases"]] == [set(), {"mistaken"}]


def test_an_unknown_device_is_refused(capsys):
    assert main(["conformance", "--device", "abacus"]) == 2
    assert "no device 'abacus'" in capsys.readouterr().err


def test_importing_the_command_leaves_torch_alone():
    done = python("import sys, portalazy.conformance.command; print('torch' in sys.modules)")
    assert done.stdout == "False\n", done.stderr


def test_without_torch_it_says_how_to_get_it():
    done = python(
        "import sys; sys.modules['torch'] = None; from portalazy._cli.main import main; sys.exit(main(['conformance']))"
    )
    assert done.returncode == 2
    assert "pip install torch" in done.stderr
