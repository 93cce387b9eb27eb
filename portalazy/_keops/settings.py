"""The settings and the housekeeping functions of the modules `pykeops` and `keopscore`."""

import importlib
import importlib.util
import os
from typing import Any

from portalazy import _cache, _version
from portalazy._keops.helpers import pyKeOps_Message
from portalazy._runtime.devices.discovery import DRIVERS, devices

__version__ = "2.3"  # That of the interface, which programs check.
verbose = os.environ.get("PYKEOPS_VERBOSE") != "0"
numpy_found = True
torch_found = importlib.util.find_spec("torch") is not None

# Programs read and assign these. Nothing here reads them.
default_device_id = 0
auto_factorize = debug_ops = debug_ops_at_exec = False

_CACHE_VARIABLE = "PORTALAZY_CACHE_DIR"
_FIRST_CACHE = os.environ.get(_CACHE_VARIABLE, "")


def __getattr__(name: str) -> Any:
    """The settings that are computed when a program reads them, since looking for a GPU starts a driver."""
    if name in ("gpu_available", "use_cuda", "show_cuda_status"):
        return get_use_cuda()
    if name == "build_folder":
        return get_build_folder()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def get_gpu_number() -> int:
    """The number of CUDA devices. Other GPUs do not count, since programs go on to call `.cuda()`."""
    return len(DRIVERS["cuda"].discover())


def get_use_cuda() -> bool:
    return get_gpu_number() > 0


def set_verbose(val: bool) -> None:
    """Compiling never prints. This silences the messages that a program asks for."""
    for name in ("pykeops", "keopscore"):
        vars(importlib.import_module(name))["verbose"] = val


def get_build_folder() -> str:
    """The kernel cache."""
    return str(_cache.directory())


def set_build_folder(path: str | os.PathLike[str] | None = None) -> None:
    """Move the kernel cache, or with None move it back."""
    os.environ[_CACHE_VARIABLE] = _FIRST_CACHE if path is None else os.path.abspath(os.path.expanduser(path))


def clean_pykeops(recompile_jit_binaries: bool = True) -> None:
    """Delete the cached kernels."""
    for path in (*_cache.files(), *_cache.files("template")):
        path.unlink(missing_ok=True)


def clean_keops(recompile_jit_binary: bool = True, verbose: bool = True) -> None:
    clean_pykeops()


def check_health(config_type: str = "all") -> None:
    print(f"portalazy {_version.__version__}, in the place of PyKeOps {__version__}")
    print(f"devices: {', '.join(devices())}\nkernel cache: {get_build_folder()}")


def test_numpy_bindings() -> None:
    """Compile and run a small reduction, and raise if it is wrong."""
    _test_bindings("numpy")


def test_torch_bindings() -> None:
    """Compile and run a small reduction, and raise if it is wrong."""
    _test_bindings("torch")


def _test_bindings(library: str) -> None:
    xp, ours = importlib.import_module(library), importlib.import_module(f"portalazy.{library}")
    x, y = xp.asarray([[0.0, 1], [2, 3]]), xp.asarray([[1.0, 1], [2, 5], [4, 0]])
    found = ours.Genred("SqDist(x, y)", ["x = Vi(2)", "y = Vj(2)"], axis=1)(x, y)[:, 0]
    expected = ((x[:, None] - y) ** 2).sum((1, 2))
    if found.tolist() != expected.tolist():
        raise RuntimeError(
            f"A test reduction gave {found.tolist()}, not {expected.tolist()}. Run portalazy conformance."
        )
    pyKeOps_Message(f"portalazy, in the place of PyKeOps, works with {library}.", use_tag=False)
