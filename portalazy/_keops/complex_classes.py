"""PyKeOps has a second class for complex lazy tensors. Here there is one, and these only find and make them."""

from typing import Any, ClassVar

from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor
from portalazy._keops.complex_metaclass import ByValues

__all__ = ["ComplexGenericLazyTensor", "GenericLazyTensor", "is_complex_lazytensor"]


class ComplexGenericLazyTensor(metaclass=ByValues):
    _kind: ClassVar[type[GenericLazyTensor]] = GenericLazyTensor

    def __new__(cls, x: Any, axis: int | None = None) -> Any:
        return cls._kind(x, axis, is_complex=True)


def is_complex_lazytensor(x: Any) -> bool:
    return isinstance(x, ComplexGenericLazyTensor)
