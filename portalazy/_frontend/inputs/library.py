"""What the front end needs from NumPy or torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from portalazy._compiler.ir.dtypes import DType
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.strategies.dispatch import launch


class Library(ABC):
    name: str
    array_type: type

    @abstractmethod
    def admit(self, array: Any) -> tuple[Any, str, Memory]:
        """A plain array that kernels can read, the name of its dtype, and where it lives.

        The third is one object for each place, so that places compare by identity.
        """

    @abstractmethod
    def default_memory(self) -> Memory:
        """Where results go when a formula has only Python numbers."""

    def default_float(self) -> DType:
        return DType.FLOAT32

    def address(self, array: Any) -> Any:
        """Equal for arrays that start at the same element, and whose derivatives go the same way."""
        return array.ctypes.data

    def anchored(self, view: Any, source: Any) -> Any:
        """A new view of `source`, ready for a slot: reductions will follow `source` if it gets other memory."""
        return view

    def shared_view(self, table: Any, view: Any) -> Any:
        """`view`, or an equal view of `table` that a formula already holds: one slot then has one gradient."""
        return view

    def operate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of lazy tensors, in such a way that torch.compile records it as it does a method."""
        return function(*arguments)

    def is_tracing(self) -> bool:
        """Whether arrays only stand for the ones that will come, so that their values cannot be read."""
        return False

    def leave_out(self, work: str) -> None:
        """While tracing: say that a result will have only its shape right."""
        raise NotImplementedError

    def fold(self, call: Call, values: Sequence[Any]) -> Sequence[Any]:
        return launch(call, values)[0]

    def recomputed(self, functions: Sequence[Callable[..., Any]], formulas: Sequence[Any]) -> list[Any]:
        """Each `function(*formulas)`. Gradients store nothing that it makes on the way, and run it again instead."""
        return [function(*formulas) for function in functions]

    def converted(self, array: Any, dtype: str) -> Any:
        return array.astype(dtype)

    def is_tracked(self, values: Sequence[Any]) -> bool:
        """Whether results made from these values must carry derivatives."""
        return False

    def describe_sparse(self, matrix: Any) -> tuple[str, Memory | None]:
        """The name of a sparse matrix's dtype, and where it lives. One of SciPy's goes wherever it is needed."""
        return matrix.dtype.name, None

    @abstractmethod
    def gather(self, array: Any, indices: Any) -> Any:
        """From (..., N, D) and (..., M), with broadcast batches, the points (..., M, D)."""

    def arange(self, count: int, like: Any) -> Any:
        """Only for tracked values, and while tracing. `like` is an array, or the memory to put the result in."""
        raise NotImplementedError
