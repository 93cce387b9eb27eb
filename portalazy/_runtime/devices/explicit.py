"""The device that the user named, with `use` or PORTALAZY_DEVICE."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

from portalazy import _scoped
from portalazy._runtime.devices.device_set import Device, device_set_of
from portalazy._runtime.devices.discovery import backend
from portalazy._scoped import Choice

_SETTING = _scoped.setting("portalazy.use")


def use(name: str | Device | Sequence[str | Device] | Mapping[Any, float] | None) -> Choice:
    """Run on the named device: `cpu`, `cuda:N` or `opencl:N`.

    Several devices, as a list or as `"cuda:0,cuda:1"`, share each large call by their measured speeds. A dict, such as
    `{"cuda:0": 3, "cuda:1": 1}`, fixes their shares of every call.

    A plain call holds for the whole process. A `with` block holds for its own thread, and undoes at its end any
    choice made inside it. `None` returns to the default: PORTALAZY_DEVICE if it is set, else the automatic choice.

    >>> import numpy as np, portalazy
    >>> from portalazy.numpy import LazyTensor
    >>> x = np.ones((3, 1))
    >>> with portalazy.use("cpu"):
    ...     (LazyTensor(x[:, None]) * LazyTensor(x[None])).sum(1).ravel()
    array([3., 3., 3.])
    """
    if name is None:
        return Choice(_SETTING, None)
    if isinstance(name, list | tuple | Mapping):
        return Choice(_SETTING, device_set_of(list(map(_resolve, name)), name if isinstance(name, Mapping) else None))
    return Choice(_SETTING, _resolve(name))


def using(device: Device) -> AbstractContextManager[None]:
    """A block on this device, for the library's own choices. Other threads never see it."""
    return _scoped.block(_SETTING, device)


def _resolve(name: object) -> Device:
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise TypeError(f"use() takes one of the names in portalazy.devices(), such as 'cpu', not {name!r}.")
    return device_set_of([backend(each.strip()) for each in name.split(",")]) if "," in name else backend(name)


def selected() -> Device | None:
    """The device that the user named for this thread, if any."""
    if (scope := _SETTING.get()) and (choice := _scoped.latest(scope)) and choice.value is not None:
        return choice.value  # type: ignore[no-any-return]
    name = os.environ.get("PORTALAZY_DEVICE")
    if not name:
        return None
    try:
        return _resolve(name)
    except ValueError as error:
        raise ValueError(f"PORTALAZY_DEVICE is {name!r}. {error}") from None
