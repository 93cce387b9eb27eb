"""Implements torch's functions on lazy tensors. Importing a module of handlers registers them."""

from portalazy.torch._functions import axes, complexes, conversions, elementwise, layers

__all__ = ["axes", "complexes", "conversions", "elementwise", "layers"]
