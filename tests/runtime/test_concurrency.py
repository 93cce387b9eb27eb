"""Threads, processes that share a cache, and forked children."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from hard_conditions import X, Y, dense_total, total
from spies import SpyBackend

import portalazy
from portalazy._compiler.ir.program import Program, program
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.forks import lock_for
from portalazy.backends import cpu, enumeration, opencl, processes
from portalazy.backends.cpu import threads

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def is_right(rows=50, scale=1.5):
    return np.allclose(total(X[:rows], Y[:300], scale), dense_total(X[:rows], Y[:300], scale), rtol=1e-5)


def test_threads_that_start_together_compile_once_and_mix_nothing_up(device):
    fresh, compiled, start = device.variant(), [], threading.Barrier(6)
    fresh.compile = lambda source: compiled.append(source) or device.compile(source)

    def work(number):
        start.wait(60)
        with portalazy.use(fresh):
            return all(is_right(40 + number + step, 1.1 + number) for step in range(15))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool:
            assert all(pool.map(work, range(6)))
    finally:
        sys.setswitchinterval(interval)
    assert len(compiled) == 1


def test_threads_that_race_get_one_program_and_one_lock():
    """Each thread waits whenever it hashes the key, so that both are at the same step together."""

    class Key:
        def __hash__(self):
            time.sleep(0.005)
            return 0

    with ThreadPoolExecutor(2) as pool:
        for intern in program, lock_for:
            first, second = pool.map(intern, [Key()] * 2)
            assert first is second


def test_a_long_call_does_not_hold_up_another_threads(monkeypatch):
    """The first call takes every thread that it may, and ends only after the second."""
    monkeypatch.setattr(cpu, "_WATCHED_WORK", 0)
    ended, cores = threading.Event(), threads.allowed_cores()
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(threads.run_watched, lambda: ended.wait(60), cores, lambda: None, ended.set)
        np.testing.assert_allclose(total(X, Y), dense_total(X, Y), rtol=1e-5)
        assert not first.done()
        ended.set()


def test_a_helpers_error_reaches_the_caller():
    caller, both = threading.get_ident(), threading.Barrier(2, timeout=60)

    def task():
        both.wait()
        if threading.get_ident() != caller:
            raise MemoryError

    for _ in range(2):  # The helper lives on.
        with pytest.raises(MemoryError):
            threads.run_together(task, 2)


def test_processes_share_a_cold_cache(tmp_path, opencl_gpu):
    script = """
import numpy as np, portalazy
from hard_conditions import GPU, X, Y, dense_total, total
from portalazy._runtime.devices.discovery import backend
for device in backend("cpu"), backend("opencl:0").variant(GPU):
    with portalazy.use(device):
        np.testing.assert_allclose(total(X, Y), dense_total(X, Y), rtol=1e-5)
"""
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = {**os.environ, "PORTALAZY_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    both = [subprocess.Popen([sys.executable, "-c", script], env=environment) for _ in range(2)]
    assert [process.wait(300) for process in both] == [0, 0]
    assert {path.suffix for path in tmp_path.iterdir()} == {".kernel", ".template"}


class Totals(torch.utils.data.Dataset):
    def __init__(self, name):
        self.device = name

    def __len__(self):
        return 2

    def __getitem__(self, _):
        with portalazy.use(self.device):
            return total(X, Y)


@forks
def test_dataloader_workers_compute_or_say_why_not(device):
    with portalazy.use(device):
        expected = torch.from_numpy(total(X, Y))
    loader = torch.utils.data.DataLoader(Totals(device), num_workers=1, multiprocessing_context="fork", timeout=120)
    if device.name == "cpu":
        assert [torch.equal(batch[0], expected) for batch in loader] == [True, True]
    else:
        batches = iter(loader)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"OpenCL cannot run in a process forked.*'spawn'"):
                next(batches)
        assert not list(batches)


def in_a_child(succeeds):
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(not succeeds()))
    child.start()
    child.join(60)
    child.kill()
    return child.exitcode == 0


@forks
def test_a_child_forked_while_another_thread_compiles():
    """The thread is stopped with the lock of this very kernel, and with one that a Program needs."""
    spy, compiling, forked, parent = SpyBackend(), threading.Event(), threading.Event(), os.getpid()
    compile_ = spy.compile

    def slowly(source):
        if os.getpid() == parent:
            with getattr(vars(Program)["nodes"], "lock", threading.Lock()):
                compiling.set()
                forked.wait(120)
        return compile_(source)

    def work():
        with portalazy.use(spy):
            return is_right() and Program((), ()).nodes == []

    spy.compile = slowly
    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work)
        compiling.wait(60)
        try:
            assert in_a_child(work)
        finally:
            forked.set()
        assert other.result()


@forks
def test_a_fork_waits_until_a_compiler_has_started(monkeypatch):
    """Else the child would keep the compiler's pipes open, and we would wait for as long as the child lives."""
    starting, is_started, execute = threading.Event(), [], subprocess.Popen._execute_child

    def slowly(*arguments):
        starting.set()
        threading.Event().wait(0.3)
        execute(*arguments)
        is_started.append(True)

    def start():
        with processes.started(["true"]):
            pass

    monkeypatch.setattr(subprocess.Popen, "_execute_child", slowly)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(start)
        starting.wait(60)
        assert in_a_child(lambda: is_started)


@forks
def test_a_child_of_a_program_that_used_opencl_by_itself_refuses(opencl_gpu):
    unused = enumeration.DeviceList(
        "OpenCL", lambda: enumeration.Findings([backend("cpu")], []), opencl._is_started_by_others
    )
    assert in_a_child(lambda: "forked" in unused.findings().advice[0])
    assert unused.findings().backends
