"""Stand-ins for PyKeOps's class of complex lazy tensors.

Here one class holds both real and complex formulas, so these only construct complex ones and recognise them.
"""

from typing import Any, ClassVar

from portalazy._keops.complex_metaclass import ByValues
from portalazy._keops.reduction_names import KeopsLazyTensor as GenericLazyTensor

__all__ = ["ComplexGenericLazyTensor", "GenericLazyTensor", "is_complex_lazytensor"]


class ComplexGenericLazyTensor(metaclass=ByValues):
    _kind: ClassVar[type[GenericLazyTensor]] = GenericLazyTensor

    def __new__(cls, x: Any, axis: int | None = None) -> Any:
        return cls._kind(x, axis, is_complex=True)


def is_complex_lazytensor(x: Any) -> bool:
    return isinstance(x, ComplexGenericLazyTensor)
