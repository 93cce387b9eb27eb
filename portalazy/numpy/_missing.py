"""The error for an attribute that arrays have and a lazy tensor over NumPy does not, with what to write instead."""

from typing import NoReturn

import numpy as np

from portalazy._frontend.advice import advice_for
from portalazy.numpy._ufuncs import SUPPORTED


def no_attribute(self: object, name: str) -> NoReturn:
    advice = advice_for("numpy", name)
    if name in SUPPORTED:
        advice = f"Use the function {'np' if hasattr(np, name) else 'scipy.special'}.{name}"
    message = f"{type(self).__name__!r} object has no attribute {name!r}"
    # Given the name and the object, Python suggests a name that is spelt alike.
    raise AttributeError(f"{message}. {advice}." if advice else message, name=name, obj=self)
