"""The device that the user named, with `use` or PORTALAZY_DEVICE."""

import contextlib
import os
from collections import deque
from collections.abc import Mapping, Sequence
from contextvars import ContextVar, Token
from typing import Any

from portalazy._runtime.devices.device_set import Device, device_set_of
from portalazy._runtime.devices.discovery import backend

# A scope lists the choices made in it, and the last one counts. `use` cannot know whether a `with` follows, so it
# adds its choice to the current scope, and `with` takes it back out. Restoring a saved value instead would let two
# threads restore each other's. Earlier entries matter only between `use` and `with`, so the list can be bounded.
_SCOPE_LENGTH = 256
_PROCESS: deque["Choice"] = deque(maxlen=_SCOPE_LENGTH)
_scope = ContextVar("portalazy.use", default=_PROCESS)


class Choice:
    """What `use` returns. Entering it narrows the choice to a block."""

    def __init__(self, device: Device | None) -> None:
        self.device = device
        self._made_in = _scope.get()
        self._made_in.append(self)
        self._tokens: list[Token[deque[Choice]]] = []

    def __enter__(self) -> None:
        with contextlib.suppress(ValueError):  # It has been entered before.
            self._made_in.remove(self)
        self._tokens.append(_scope.set(deque([self], maxlen=_SCOPE_LENGTH)))

    def __exit__(self, *exception: object) -> None:
        _scope.reset(self._tokens.pop())

    def __repr__(self) -> str:
        return f"portalazy.use({self.device.name if self.device else None!r})"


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
        return Choice(None)
    if isinstance(name, list | tuple | Mapping):
        return Choice(device_set_of(list(map(_resolve, name)), name if isinstance(name, Mapping) else None))
    return Choice(_resolve(name))


def _resolve(name: object) -> Device:
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise TypeError(f"use() takes one of the names in portalazy.devices(), such as 'cpu', not {name!r}.")
    return device_set_of([backend(each.strip()) for each in name.split(",")]) if "," in name else backend(name)


def selected() -> Device | None:
    """The device that the user named for this thread, if any."""
    scope = _scope.get()
    try:
        device = scope[-1].device if scope else None
    except IndexError:  # Another thread's `with` has just taken the only entry.
        device = None
    if device is not None:
        return device
    name = os.environ.get("PORTALAZY_DEVICE")
    if not name:
        return None
    try:
        return _resolve(name)
    except ValueError as error:
        raise ValueError(f"PORTALAZY_DEVICE is {name!r}. {error}") from None
