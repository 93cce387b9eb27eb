"""Compiled kernels on disk."""

import errno
import multiprocessing
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hard_conditions import X, Y, dense_total, total

import portalazy
from portalazy import _cache as cache
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.monoids import Sum
from portalazy._compiler.ir.program import Fold, program
from portalazy._compiler.pipeline import Specialisation
from portalazy._compiler.planning.target import PlanOverrides, Policy
from portalazy._runtime.launch import tuned_plans
from portalazy.backends.cpu import CpuBackend, zig

KEY = ("source", "compiler", "device")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


def get(binary, key=KEY):
    return cache.cached(*key, lambda: binary)


def test_a_binary_is_built_once():
    assert (get(b"first"), get(b"second")) == (b"first", b"first")


def test_every_part_of_the_key_counts():
    keys = [KEY, ("x", *KEY[1:]), (KEY[0], "x", KEY[2]), (*KEY[:2], "x"), ("sourcec", "ompiler", "device")]
    assert [get(bytes([number]), key) for number, key in enumerate(keys)] == [bytes([number]) for number in range(5)]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda old: old[:-1], lambda old: old[:-1] + b"!"])
def test_a_damaged_file_is_replaced(damage):
    get(b"first")
    (path,) = cache.files()
    path.write_bytes(damage(path.read_bytes()))
    assert (get(b"second"), get(b"third")) == (b"second", b"second")


def test_another_keys_file_is_not_trusted():
    get(b"ours")
    (ours,) = cache.files()
    get(b"theirs", ("other", *KEY[1:]))
    (theirs,) = set(cache.files()) - {ours}
    theirs.replace(ours)
    assert get(b"rebuilt") == b"rebuilt"


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.write_text("a file is in the way")
    assert (get(b"first"), get(b"second"), cache.files()) == (b"first", b"second", [])


def test_a_failed_write_leaves_nothing(folder, monkeypatch):
    def full(*_):
        raise OSError("no space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert get(b"binary") == b"binary"
    assert list(folder.iterdir()) == []


def test_racing_writers_leave_one_whole_file():
    binaries = [bytes([number]) * 10**6 for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(get, binaries)) <= set(binaries)
    assert len(cache.files()) == 1 and get(b"late") in binaries


@pytest.mark.skipif(os.name != "posix", reason="these are POSIX permissions")
def test_it_is_private(folder):
    get(b"binary")
    assert [path.stat().st_mode & 0o077 for path in (folder, *cache.files())] == [0, 0]


def test_the_default_folder_is_the_users(monkeypatch):
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", "")
    assert "portalazy" in cache.directory().parts and cache.directory().is_absolute()


def test_a_user_with_no_home_gets_a_temporary_folder(monkeypatch):
    monkeypatch.setenv("PORTALAZY_CACHE_DIR", "")
    monkeypatch.setattr(cache.platformdirs, "user_cache_path", lambda *_, **__: Path("~/.cache/portalazy"))
    assert cache.directory().parent == Path(tempfile.gettempdir())


@pytest.mark.skipif(os.name != "posix", reason="these are POSIX permissions")
@pytest.mark.parametrize("fault", ["writable by others", "owned by another", "a pipe"])
def test_a_file_that_others_could_have_made_is_not_loaded(fault, monkeypatch):
    get(b"first")
    (path,) = cache.files()
    if fault == "writable by others":
        path.chmod(0o620)
    elif fault == "a pipe":
        path.unlink()
        os.mkfifo(path, 0o600)
    elif os.geteuid() == 0:
        os.chown(path, 12345, -1)
    else:
        monkeypatch.setattr(cache, "_user", lambda: os.geteuid() + 1)
    assert get(b"second") == b"second"


def test_a_read_only_cache_is_read_and_never_written(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "read-only file system")

    get(b"first")
    age(*cache.files(), hours=9)
    for module, name in (tempfile, "mkstemp"), (os, "utime"), (os, "unlink"):
        monkeypatch.setattr(module, name, refuse)
    assert (get(b"second"), get(b"new", ("other", *KEY[1:])), len(cache.files())) == (b"first", b"new", 1)


def age(*paths, hours):
    for path in paths:
        os.utime(path, (time.time() - 3600 * hours,) * 2)


def test_it_stays_within_its_limit_and_keeps_what_matters(folder, monkeypatch):
    monkeypatch.setenv("PORTALAZY_CACHE_MB", "1")
    cache.store(*KEY, "plan", b"tuned")
    get(b"in use")
    get(b"forgotten", ("old", *KEY[1:]))
    (folder / "notes.txt").write_text("not ours")
    age(*folder.iterdir(), hours=9)
    for number in range(100):
        assert get(b"rebuilt") == b"in use"
        get(bytes(30_000), (str(number), *KEY[1:]))
        assert sum(path.stat().st_size for path in folder.iterdir()) <= 10**6
        for path in cache.files():  # Two hours pass.
            os.utime(path, (path.stat().st_mtime - 7200,) * 2)
    assert len(cache.files()) > 25 and (folder / "notes.txt").exists()
    assert [cache.load(name, *KEY[1:], "kernel") for name in ("old", "0", "99")] == [None, None, bytes(30_000)]
    assert cache.load(*KEY, "plan") == b"tuned"


@pytest.mark.parametrize("kind", ["kernel", "template", "plan"])
def test_another_programs_file_with_a_name_like_ours_is_left_alone(folder, monkeypatch, kind):
    monkeypatch.setenv("PORTALAZY_CACHE_MB", "1")
    get(b"first")
    theirs = folder / f"{'0' * 64}.{kind}"
    theirs.write_bytes(bytes(2 * 10**6))
    age(theirs, hours=9)
    get(bytes(10**5), ("large", *KEY[1:]))
    assert theirs.exists() and theirs not in cache.files(kind)
    assert get(b"second") == b"first"


def test_a_limit_of_zero_turns_it_off(monkeypatch):
    get(b"first")
    monkeypatch.setenv("PORTALAZY_CACHE_MB", "0")
    assert (get(b"second"), get(b"third")) == (b"second", b"third")
    with pytest.raises(OSError, match="limited to 0 MB by PORTALAZY_CACHE_MB"):
        cache.store(*KEY, "plan", b"tuned")
    monkeypatch.setenv("PORTALAZY_CACHE_MB", "1GB")
    with pytest.raises(ValueError, match="PORTALAZY_CACHE_MB must be a whole number"):
        get(b"fourth")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system has no fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "full"])
def test_a_write_that_ends_halfway(folder, is_killed):
    """The system itself cuts the write short, by a limit on the size of files."""
    import resource

    def write():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL if is_killed else signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
        os._exit(get(bytes(10**4)) != bytes(10**4))

    process = multiprocessing.get_context("fork").Process(target=write)
    process.start()
    process.join()
    assert process.exitcode == (-signal.SIGXFSZ if is_killed else 0)
    assert [path.stat().st_size for path in folder.iterdir()] == [5000] * is_killed
    age(*folder.iterdir(), hours=2)
    assert get(b"whole") == b"whole" and [path.suffix for path in folder.iterdir()] == [".kernel"]


def test_damaged_kernels_are_compiled_again_and_foreign_ones_are_not_loaded():
    def run():
        with portalazy.use(CpuBackend()):
            np.testing.assert_allclose(total(X, Y), dense_total(X, Y), rtol=1e-5)

    run()
    (ours,) = cache.files()
    whole = ours.read_bytes()
    ours.write_bytes(whole[: len(whole) // 2])
    run()
    assert ours.stat().st_size == len(whole)

    # The same source, compiler and model of processor, with one feature less, as under some hypervisors.
    native, text = zig.toolchain(), "__kernel void nothing(void) {}"
    native.load(text, [])
    replace(native, features=frozenset(sorted(native.features)[1:])).load(text, [])
    assert len(cache.files()) == 3


def test_a_damaged_or_foreign_plan_is_ignored():
    device = CpuBackend()
    sums = program(Fold(Sum(), (graph.array_input(0, "float32", 1, graph.COLUMN),)))
    known = Specialisation(((), ()), (), "dense", 0, (), False, None, Policy())
    tuned_plans.store(sums, known, device, PlanOverrides(unroll=3))
    other = device.variant()
    other.description = "another processor"
    found = [tuned_plans.load(sums, known, each, each.limits) for each in (device, other)]
    assert found == [PlanOverrides(unroll=3), PlanOverrides()]
    (path,) = cache.files("plan")
    path.write_bytes(path.read_bytes().replace(b'"unroll": 3', b'"unroll": 7'))
    assert tuned_plans.load(sums, known, device, device.limits) == PlanOverrides()
