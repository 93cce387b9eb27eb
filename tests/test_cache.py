"""Compiled kernels on disk."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from portalazy import _cache as cache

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
