"""Tuning keeps a plan that wins, and only one that is right. Its clock is replaced, so nothing here is timed."""

import sys

import numpy as np
import pytest

import portalazy
from portalazy import _cache
from portalazy._cli.main import main
from portalazy._runtime.strategies import autotune
from portalazy.backends.cpu import CpuBackend
from portalazy.numpy import Vi, Vj

X = np.random.default_rng(0).normal(size=(3000, 2))
LAZY = -Vi(X).sqdist(Vj(X))


@pytest.fixture(autouse=True)
def one_vector_of_rows_is_fastest(monkeypatch, tmp_path):
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(autotune._Search, "_seconds", lambda self, device: device.overrides.unroll)
    monkeypatch.setattr(autotune, "_alternatives", lambda *_: [("unroll", (1, 6))])


def test_the_winner_serves_later_processes_until_the_cache_is_cleared(tmp_path, capsys):
    script = tmp_path / "program.py"
    script.write_text("import sys, test_tuning\ntest_tuning.LAZY.logsumexp(dim=int(sys.argv[1]))")
    planned = LAZY.explain("logsumexp").plan.unroll
    with portalazy.use(None):
        assert main(["tune", "--device", "cpu", str(script), "1"]) == 0
    assert f"LogSumExp of 3000 x 3000: {planned}.00x with unroll=1" in capsys.readouterr().out
    with portalazy.use(CpuBackend()):
        assert LAZY.explain("logsumexp").plan.unroll == 1 < planned
        assert LAZY.explain("sum").plan.unroll > 1
        np.testing.assert_allclose(LAZY.logsumexp(dim=1)[0], np.log(np.exp(-np.square(X - X[0]).sum(1)).sum()))
    main(["cache", "clear"])
    assert not _cache.files("plan")
    assert LAZY.explain("logsumexp").plan.unroll == planned


def test_a_plan_with_other_results_is_not_kept(monkeypatch):
    honest, findings = autotune._Search._results, []

    def faulty(search, device):
        return [result * (1.001 if device.overrides.unroll == 1 else 1) for result in honest(search, device)]

    monkeypatch.setattr(autotune._Search, "_results", faulty)
    with portalazy.use(autotune.tuning(CpuBackend(), findings.append)):
        LAZY.exp().sum(dim=1)
    assert [finding.gain for finding in findings] == [1]
