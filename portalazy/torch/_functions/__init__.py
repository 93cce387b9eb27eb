"""torch's functions on lazy tensors. Importing a module of handlers registers them."""

from portalazy.torch._functions import axes, conversions, elementwise, layers

__all__ = ["axes", "conversions", "elementwise", "layers"]
