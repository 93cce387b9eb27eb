"""The adapter through which the front end uses NumPy or torch, neither of whose sides it imports.

A `Library` has what depends on the array library alone. What also depends on the device that holds the arrays is in
the runtime's `Memory`, which `admit` returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from portalazy._compiler.ir.dtypes import DType
from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._runtime.call import Call, Memory
from portalazy._runtime.strategies.dispatch import launch
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.ragged import Integers

MIXED_LIBRARIES = (
    "One formula cannot mix lazy tensors of portalazy.numpy and portalazy.torch. "
    "Convert the arrays with torch.from_numpy(array) or tensor.numpy()."
)

SEEDS = 2**62  # The number of seeds for random numbers. It is within the range of every library's `randint`.

# By name: the adapters that have been imported, and the functions that import them, which portalazy/__init__.py sets.
ADAPTERS: dict[str, "Library"] = {}
IMPORTERS: dict[str, Callable[[], object]] = {}


def library_named(name: str) -> "Library":
    """The adapter of "numpy" or "torch", which is imported on first use."""
    if name not in ADAPTERS:
        IMPORTERS[name]()
    return ADAPTERS[name]


def library_of(array: Any) -> "Library":
    """The adapter for an array that may be of either library, as a pattern's are. SciPy's matrices get NumPy's."""
    name = "torch" if is_tensor(array) else "numpy"
    return ADAPTERS.get(name) or library_named(name)


class Library(ABC):
    """One array library. The methods with a body are right for one that has no autograd, tracing or GPU."""

    name: str
    xp: Any  # The library's module, for the functions that NumPy and torch spell alike.
    array_type: type

    # Dense arrays.

    @abstractmethod
    def admit(self, array: Any) -> tuple[Any, str, Memory]:
        """Check an array, and return it in a form that kernels can read, the name of its dtype, and its memory.

        There is one Memory object for each device, so they compare by identity.
        """

    @abstractmethod
    def default_memory(self) -> Memory:
        """The memory for the results of a formula that holds only Python numbers."""

    def default_float(self) -> DType:
        """The type of a formula that holds no array of floats."""
        return DType.FLOAT32

    @abstractmethod
    def converted(self, array: Any, dtype: str) -> Any:
        """The array in the dtype of that name. Derivatives pass through."""

    @abstractmethod
    def as_signed(self, array: Any) -> Any:
        """A view of a uint64 array as int64, which kernels read. It raises if that would change a value."""

    @abstractmethod
    def complex_from_parts(self, real: Any, imag: Any) -> Any:
        """A new complex array. Unlike `real + 1j * imag`, an infinite part does not make the other NaN."""

    @abstractmethod
    def gather(self, array: Any, indices: Any) -> Any:
        """The points (..., M, D) of an array (..., N, D) at the indices (..., M). Batch axes broadcast."""

    @abstractmethod
    def arange(self, count: int, like: Any) -> Any:
        """The integers below `count`, as int64 on the device of `like`, an array or a Memory."""

    @abstractmethod
    def draw_seed(self, generator: Any, memory: Memory) -> Any:
        """One random integer below `SEEDS`, from a generator of this library, or else from its global one."""

    @abstractmethod
    def resident(self, array: Any) -> Any:
        """A copy of a dense array that devices keep between calls: see `portalazy.resident`."""

    @abstractmethod
    def address(self, array: Any) -> Any:
        """A key that is equal for arrays which start at the same element and whose derivatives go the same way."""

    def anchored(self, view: Any, source: Any) -> Any:
        """Mark a new view of `source`, so that reductions follow `source` if the user gives it other memory."""
        return view

    def shared_view(self, table: Any, view: Any) -> Any:
        """An equal view of `table` that a formula already holds, or else `view`. Lookups then share one gradient."""
        return view

    def indices_on_gpu(self, indices: Any) -> Any:
        """An int64 copy of indices that are on a GPU, where the library checks them without a wait. Otherwise None."""
        return None

    def is_capturing(self, array: Any) -> bool:
        """Whether a CUDA graph is being captured on the array's device, so that its values cannot be read."""
        return False

    # Sparse matrices. In `entry_edges`, each stored entry has the number of its edge; None means that they coincide.

    @abstractmethod
    def describe_sparse(self, matrix: Any) -> tuple[str, Memory | None]:
        """The name of a sparse matrix's dtype, and its memory. That is None if it goes wherever it is needed."""

    @abstractmethod
    def sparse_indices(self, matrix: Any) -> tuple[Any, str, tuple[Any, ...]]:
        """The matrix in the layout "coo", "csr" or "csc", the name of that layout, and its two arrays of indices.

        They are the rows and the columns, or the plain indices and then the compressed ones.
        """

    @abstractmethod
    def sparse_values(self, matrix: Any, structure: Edges, entry_edges: Integers | None, memory: Memory) -> Any:
        """The values of a matrix that `sparse_indices` returned, one for each edge, in `memory`."""

    @abstractmethod
    def summed_by_edge(self, stored: Any, structure: Edges, entry_edges: Integers | None, memory: Memory) -> Any:
        """The dense values of the stored entries, added up for each edge, in `memory`."""

    # Running, and derivatives.

    def fold(self, call: Call, values: Sequence[Any]) -> Sequence[Any]:
        """Run a call whose sinks are Folds, and return their results, which carry derivatives."""
        return launch(call, values)[0]

    def solve(self, solver: Any, operator: Any, b: Any) -> Any:
        """`solver(operator, b)` for a LinearOperator, with derivatives that are solves too."""
        return solver(operator, b)

    def recomputed(self, functions: Sequence[Callable[..., Any]], formulas: Sequence[Any]) -> list[Any]:
        """Each `function(*formulas)`. Its gradient runs it again, in place of storing its intermediate arrays."""
        return [function(*formulas) for function in functions]

    def is_tracked(self, values: Sequence[Any]) -> bool:
        """Whether results made from these values must carry derivatives."""
        return False

    def drop_history(self, array: Any) -> None:
        """Detach an array, in place, from the operations that computed it. Only autograd needs it."""
        raise NotImplementedError

    def outside_transforms(self, arrays: Sequence[Any]) -> AbstractContextManager[Sequence[Any]]:
        """A context for making arrays that outlive the call. It leaves torch.func, and gives `arrays` unwrapped."""
        return nullcontext(arrays)

    def as_constants(self, values: Sequence[Any], caller: str) -> AbstractContextManager[Sequence[Any]]:
        """A context for work whose size depends on the values. It gives them without derivatives, and refuses vmap."""
        return nullcontext(values)

    def examples_of(self, values: Sequence[Any]) -> AbstractContextManager[Sequence[Any]]:
        """A context for `explain`, which gives values that a kernel can read. Under vmap, each is a first entry."""
        return nullcontext(values)

    def unless_transformed(self, matrix: Any) -> AbstractContextManager[Any]:
        """A context that leaves torch.func if the sparse matrix is a constant to it.

        torch.func cannot wrap most sparse tensors, and would try to in any operation on one.
        """
        return nullcontext()

    # Tracing, as by torch.compile.

    def operate(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function of lazy tensors, in such a way that torch.compile records it as it does a method."""
        return function(*arguments)

    def is_tracing(self) -> bool:
        """Whether arrays only stand for the ones that will come, so that their values cannot be read."""
        return False

    def example_size(self, size: Any) -> int:
        """A size as an int. A symbolic one gives its value in this trace, which stays valid for other values."""
        return size  # type: ignore[no-any-return]

    def leave_out(self, work: str) -> None:
        """While tracing: declare that `work` is skipped, so that only the shape of its result is right."""
        raise NotImplementedError

    # Process groups. They are always torch's, whichever library holds the arrays.

    def sharing_errors(self, group: Any) -> AbstractContextManager[None]:
        """A context in which an error on one rank of the group is raised on all."""
        raise NotImplementedError

    def ring_evaluator(self, group: Any) -> Callable[..., Any]:
        """The `reductions.Evaluator` that folds this rank's rows over the columns of all ranks of the group."""
        raise NotImplementedError
