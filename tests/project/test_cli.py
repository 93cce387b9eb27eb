"""The `portalazy` command."""

import re
import subprocess
import sys

import numpy as np
import pytest

from portalazy import _cache as cache
from portalazy._cli import demo
from portalazy._cli.main import main
from portalazy._runtime.devices.discovery import devices
from portalazy._version import __version__
from portalazy.backends import opencl
from portalazy.conformance import command as conformance


def test_the_module_runs_the_demo_without_torch():
    script = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('portalazy', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", script, "demo", "--size", "500"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["formula", "device", "time", "error"]


def test_version_and_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"portalazy {__version__}\n"
    assert main([]) == 0
    assert "{demo,devices,conformance,cache,tune,run}" in capsys.readouterr().out


def test_devices_has_a_line_each_and_then_notes(capsys, monkeypatch):
    monkeypatch.setattr(opencl, "advice", lambda: ["Install a driver."])
    monkeypatch.setenv("PORTALAZY_DEVICE", "abacus")
    assert main(["devices"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == devices() + ["note:"] * (len(lines) - len(devices()))
    assert lines[-2] == "note: Install a driver." and "PORTALAZY_DEVICE is 'abacus'" in lines[-1]


@pytest.mark.parametrize("clear", ["clear", "--clear"])
def test_cache_shows_and_clears_only_its_own_files(clear, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", str(tmp_path))
    (tmp_path / "linux.kernel").write_bytes(bytes(5000))
    for text in "ab":
        cache.cached(text, "", "", lambda: bytes(968))
    for command, report in ([], "holds    2 kernels, 2.0 kB"), ([clear], "removed  2 kernels"), ([], "holds    0"):
        assert main(["cache", *command]) == 0
        assert capsys.readouterr().out.startswith(f"folder   {tmp_path}\n{report}")
    assert [path.name for path in tmp_path.iterdir()] == ["linux.kernel"]


def test_the_demo_names_its_device(capsys):
    name = devices()[-1]
    assert main(["demo", "--size", "300", "--device", name]) == 0
    assert f"\ndevice   {name} (" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1 + 3e-5, np.nan])
def test_the_demo_fails_on_a_wrong_sum(factor, monkeypatch, capsys):
    terms = demo._terms
    monkeypatch.setattr(demo, "_terms", lambda x, y, b: terms(x, y, b * factor))
    assert main(["demo", "--size", "500"]) == 1
    assert "above 1e-05" in capsys.readouterr().err


def test_an_error_is_one_line(capsys):
    assert main(["demo", "--size", "5", "--device", "abacus"]) == 1
    out, err = capsys.readouterr()
    assert not out and re.fullmatch(r"portalazy demo: There is no device 'abacus'.*\n", err)
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--size", "0"])
    assert "not a positive integer" in capsys.readouterr().err


def test_conformance_gets_its_arguments_and_gives_the_status(monkeypatch):
    monkeypatch.setattr(conformance, "run", lambda arguments: 3 if arguments.full else 0)
    assert main(["conformance", "--full"]) == 3
