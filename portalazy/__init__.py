"""Symbolic matrices: reduce and differentiate a formula over all pairs, in linear memory, on any GPU or CPU.

The lazy tensors are in `portalazy.torch` and `portalazy.numpy`.
"""

from portalazy import _serialization, masks  # noqa: F401 - importing the first makes our objects picklable
from portalazy._frontend.inputs.resident import resident
from portalazy._frontend.tensor.lookup import lookup
from portalazy._keops.installation import install_as_pykeops
from portalazy._progress import show_progress
from portalazy._runtime.devices.discovery import devices
from portalazy._runtime.devices.explicit import use
from portalazy._version import __version__

__all__ = ["__version__", "devices", "install_as_pykeops", "lookup", "masks", "resident", "show_progress", "use"]
