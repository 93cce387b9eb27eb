"""Compiles CUDA source with NVRTC, which needs neither a GPU nor its driver."""

from functools import cache
from typing import Any

from portalazy import _cache as disk

# Products are fused only where the source says so: a value must round alike in every kernel that computes it.
_OPTIONS = ("--fmad=false", "--disable-warnings")


def compile_source(text: str, architecture: int) -> bytes:
    """A cubin for a compute capability (90 is 9.0), or PTX for the driver to finish if NVRTC does not know that one."""
    older = [known for known in architectures() if known <= architecture]
    if not older:
        raise ValueError(f"NVRTC {version()[0]} cannot compile for compute capability {architecture / 10}.")
    target = f"sm_{architecture}" if architecture in older else f"compute_{max(older)}"
    compiler = " ".join(("NVRTC", *map(str, version()), *_OPTIONS))
    return disk.cached(text, compiler, target, lambda: build(text, target)[0])


@cache
def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


@cache
def architectures() -> tuple[int, ...]:
    (supported,) = _call("nvrtcGetSupportedArchs")
    return tuple(supported)


def build(text: str, target: str, *more_options: str) -> tuple[bytes, str]:
    """The binary and the compiler's log."""
    options = [option.encode() for option in (*_OPTIONS, f"--gpu-architecture={target}", *more_options)]
    (program,) = _call("nvrtcCreateProgram", text.encode(), b"portalazy.cu", 0, [], [])
    try:
        try:
            _call("nvrtcCompileProgram", program, len(options), options)
        except RuntimeError as error:
            raise RuntimeError(f"{error} Please report this:\n{_log(program)}") from None
        return _output(program, "CUBIN" if target.startswith("sm_") else "PTX"), _log(program)
    finally:
        _call("nvrtcDestroyProgram", program)


def _log(program: Any) -> str:
    return _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")


def _output(program: Any, kind: str) -> bytes:
    """Text comes with its closing NUL, which the driver needs to find the end of PTX."""
    (size,) = _call(f"nvrtcGet{kind}Size", program)
    output = bytearray(size)
    _call(f"nvrtcGet{kind}", program, output)
    return bytes(output)


def _call(name: str, *arguments: Any) -> list[Any]:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, name)(*arguments)
    if status:
        raise RuntimeError(f"{name} failed with {status.name}.")
    return list(results)
