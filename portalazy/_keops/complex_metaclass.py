"""Lets `isinstance` recognise a complex lazy tensor by its dtype, in eager code and under torch.compile."""

from typing import Any


class ByValues(type):
    _kind: type[Any]  # The class of lazy tensors.

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls._kind) and instance.is_complex
