"""Symbolic matrices: reduce and differentiate a formula over all pairs, in linear memory, on any GPU or CPU.

The lazy tensors are in `portalazy.torch` and `portalazy.numpy`.
"""

from portalazy import _serialization, masks  # noqa: F401 - importing the first makes our objects picklable
from portalazy._frontend.inputs.library import IMPORTERS as _IMPORTERS
from portalazy._frontend.inputs.resident import resident
from portalazy._frontend.linalg.blocks import block
from portalazy._frontend.tensor.lookup import lookup
from portalazy._keops.installation import install_as_pykeops
from portalazy._progress import show_progress
from portalazy._runtime.devices.discovery import devices
from portalazy._runtime.devices.explicit import use
from portalazy._runtime.tolerance import tolerance
from portalazy._version import __version__

__all__ = [
    "__version__",
    "block",
    "devices",
    "install_as_pykeops",
    "lookup",
    "masks",
    "resident",
    "show_progress",
    "tolerance",
    "use",
]

# Pickle stores a function or a class as its `__module__` and name. Only the public module is sure to stay.
for _function in filter(callable, map(globals().get, __all__)):
    _function.__module__ = __name__
masks.Pattern.__module__ = masks.__name__


# `masks`, `resident` and `group=` meet arrays of a library whose lazy tensors the user may never have imported. The
# core imports neither side, so this is the one place that says how to. torch's waits until torch is needed.
def _import_numpy_side() -> None:
    import portalazy.numpy  # noqa: F401


def _import_torch_side() -> None:
    import portalazy.torch  # noqa: F401


_IMPORTERS.update(numpy=_import_numpy_side, torch=_import_torch_side)
