"""The disk cache of kernels, templates and tuned plans, keyed by source, compiler and device.

Any file in it may be deleted at any time.
"""

import contextlib
import errno
import hashlib
import os
import re
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size
_OUR_FILE = re.compile(r"[0-9a-f]{64}\.(kernel|template|plan)(\.\w+\.partial)?")
_DEFAULT_MEGABYTES = 256
_BLOCK_BYTES = 4096  # What the smallest file takes on most disks.
_LARGEST_PLAN_BYTES = 2**16  # Ours take a few hundred bytes. Another program's may take too long to read.
# After this long, an unfinished write is deleted, and a file's time of last use is updated when it is read.
_STALE_SECONDS = 3600
# Opening a named pipe would wait for ever, and Windows opens files as text.
_READ_FLAGS = os.O_RDONLY | getattr(os, "O_NONBLOCK", 0) | getattr(os, "O_BINARY", 0)

# By folder and limit, the bytes that this process may write before it counts the files again.
_allowances: dict[tuple[Path, int], int] = {}


def directory() -> Path:
    if chosen := os.environ.get("PORTALAZY_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    with contextlib.suppress(RuntimeError):
        if (default := platformdirs.user_cache_path("portalazy", appauthor=False)).is_absolute():
            return default
    # A container may run as a user who has no home.
    return Path(tempfile.gettempdir(), f"portalazy-cache-{_user()}")


def limit() -> int:
    """The most bytes that the cache keeps."""
    chosen = os.environ.get("PORTALAZY_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not chosen.isdecimal():
        raise ValueError(f"PORTALAZY_CACHE_MB must be a whole number of megabytes, or 0 for no cache, not {chosen!r}.")
    return int(chosen) * 10**6


def files(kind: str = "kernel") -> list[Path]:
    """The cache's own files of one kind. The user chooses the folder, so it may hold other files too."""
    try:
        named = [path for path in directory().iterdir() if (ours := _OUR_FILE.fullmatch(path.name)) and ours[1] == kind]
    except (FileNotFoundError, NotADirectoryError):
        return []
    return list(filter(_has_valid_checksum, named))


def cached(source: str, compiler: str, device: str, build: Callable[[], bytes], kind: str = "kernel") -> bytes:
    """The binary stored for this key; else `build()`, stored for next time if the folder can be written."""
    binary = load(source, compiler, device, kind)
    if binary is None:
        binary = build()
        with contextlib.suppress(OSError):
            store(source, compiler, device, kind, binary)
    return binary


def load(source: str, compiler: str, device: str, kind: str) -> bytes | None:
    """The content stored for this key, or None if it is missing, damaged or not trusted."""
    if not limit():
        return None
    key = _key(source, compiler, device)
    try:
        path = directory() / f"{key}.{kind}"
        with _opened(path) as file:
            status = os.fstat(file.fileno())
            stored = file.read() if is_trusted(status) else b""
    except OSError:
        return None
    if stored[:_DIGEST_BYTES] != _checksum(key, stored[_DIGEST_BYTES:]):
        return None
    if time.time() - status.st_mtime > _STALE_SECONDS:
        with contextlib.suppress(OSError):
            os.utime(path)
    return stored[_DIGEST_BYTES:]


def store(source: str, compiler: str, device: str, kind: str, content: bytes) -> None:
    key, folder = _key(source, compiler, device), directory()
    _make_room(folder, _on_disk(_DIGEST_BYTES + len(content)))
    _write_atomically(folder / f"{key}.{kind}", _checksum(key, content) + content)


def is_trusted(status: os.stat_result) -> bool:
    """Whether only this user or root can have written the file. We load it as code, and anyone can forge a checksum."""
    if not stat.S_ISREG(status.st_mode):
        return False
    # Windows has no such bits. There, the default folder's access list keeps others out.
    return sys.platform == "win32" or (status.st_uid in (_user(), 0) and not status.st_mode & 0o022)


def _opened(path: Path) -> BinaryIO:
    return open(path, "rb", opener=lambda name, _: os.open(name, _READ_FLAGS))


def _has_valid_checksum(path: Path) -> bool:
    """Whether we wrote the file. Its name does not prove that: TensorRT's engines are `.plan` files too."""
    with contextlib.suppress(OSError), _opened(path) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and (path.suffix != ".plan" or status.st_size <= _LARGEST_PLAN_BYTES):
            return file.read(_DIGEST_BYTES) == _checksum(path.name.partition(".")[0], file.read())
    return False


def _user() -> int:
    return os.geteuid() if hasattr(os, "geteuid") else 0


def _key(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()


def _checksum(key: str, binary: bytes) -> bytes:
    """The checksum that is stored ahead of a binary, so that a damaged or renamed file is never run."""
    return hashlib.sha256(key.encode() + binary).digest()


def _on_disk(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


def _make_room(folder: Path, size: int) -> None:
    """Trim the cache if writing `size` more bytes could take it over its limit."""
    most = limit()
    if size > most:
        raise OSError(errno.EFBIG, f"The cache is limited to {most // 10**6} MB by PORTALAZY_CACHE_MB")
    if size > _allowances.get((folder, most), 0):
        # Other processes write too, so each counts the files again after writing a sixteenth of the limit.
        _allowances[folder, most] = allowance = max(size, most // 16)
        _trim(folder, most - allowance)
    _allowances[folder, most] -= size


def _trim(folder: Path, most: int) -> None:
    """Remove the least recently used files until `most` bytes remain. Tuned plans go last, as they take minutes to
    find.
    """
    found, now = [], time.time()
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if ours := _OUR_FILE.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    status = entry.stat(follow_symlinks=False)
                    if ours[2]:
                        if now - status.st_mtime > _STALE_SECONDS:
                            os.unlink(entry.path)
                    # Plans go last, so counting another program's large `.plan` file would evict every kernel.
                    elif ours[1] != "plan" or _has_valid_checksum(Path(entry.path)):
                        found.append((ours[1] == "plan", status.st_mtime, _on_disk(status.st_size), entry.path))
    excess = sum(size for _, _, size, _ in found) - most
    for _, _, size, path in sorted(found):
        if excess <= 0:
            break
        if _has_valid_checksum(Path(path)):
            with contextlib.suppress(OSError):
                os.unlink(path)
        excess -= size


def _write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(prefix=f"{path.name}.", suffix=".partial", dir=path.parent)
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(content)
        os.replace(partial, path)
    finally:
        Path(partial).unlink(missing_ok=True)
