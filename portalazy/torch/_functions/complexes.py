"""Implements torch's functions that make complex values and take them apart, on lazy tensors."""

from typing import Any

import torch

from portalazy._compiler.functions import complex_dispatch
from portalazy._compiler.ir.dtypes import DType
from portalazy.torch._functions.registry import METHODS, as_lazy, combine, implements

implements(torch.real)(lambda input: input.real)
implements(torch.imag)(lambda input: input.imag)
implements(torch.angle)(lambda input: input.angle())
implements(torch.conj, "conj_physical")(lambda input: input.conj())
implements("resolve_conj")(lambda input: input)
implements(torch.is_complex)(lambda input: input.is_complex)
implements(torch.complex)(lambda real, imag: combine(complex_dispatch.from_parts, real, imag))
implements(torch.view_as_real)(lambda input: combine(complex_dispatch.view_as_real, input))
implements(torch.view_as_complex)(lambda input: combine(complex_dispatch.view_as_complex, input))


@implements(torch.polar)
def polar(abs: Any, angle: Any) -> Any:
    return as_lazy(angle, abs).exp1j() * abs


METHODS.update(
    cfloat=lambda input: input._map(complex_dispatch.converted, DType.FLOAT32),
    cdouble=lambda input: input._map(complex_dispatch.converted, DType.FLOAT64),
)
