"""The programs in examples/ do what they say, at a small size."""

import re
import runpy
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.fixture
def printed_numbers(monkeypatch, capsys):
    def run(name, *options):
        monkeypatch.setattr(sys, "argv", [name, *options])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return [float(number) for number in re.findall(r"-?\d+\.\d+", capsys.readouterr().out)]

    return run


def test_the_learned_distance_trains(printed_numbers):
    first, last, accuracy = printed_numbers("learned_distance.py", "--points", "100", "--steps", "40")
    assert last < first / 5
    assert accuracy > 0.9


def test_the_lookup_cost_trains(printed_numbers):
    first, last = printed_numbers("lookup_cost.py", "--points", "300")
    assert last < first / 100
