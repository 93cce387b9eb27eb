"""A Call is one run of a Program, as the front end hands it to the runtime."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning.target import Policy
from portalazy._runtime.devices.device_set import Device
from portalazy._runtime.devices.location import Location
from portalazy._sparsity.block_ranges import BlockRanges
from portalazy._sparsity.csr import Edges
from portalazy._sparsity.submatrices import Shuffled
from portalazy.backends.interface import Backend, Queue


class Number:
    """A Python number in a slot.

    It has an identity, as an array does, so two numbers that are equal in one call still get separate slots.
    """

    __slots__ = ("value",)

    def __init__(self, value: float) -> None:
        self.value = value


class Memory(Protocol):
    """Where a call's arrays live, and the few operations that the runtime needs on arrays of that library."""

    @property
    def location(self) -> Location: ...

    def __hash__(self) -> int: ...

    def queue(self, backend: Backend) -> Queue: ...

    def strides(self, array: Any) -> Sequence[int]: ...

    def defaults_to_float64(self) -> bool:
        """Whether integers become float64, and not float32, where they need to be floats."""

    def allows_tf32(self) -> bool:
        """Whether the user lets matrix products of float32 round their factors."""

    def adopt(self, array: NDArray[Any]) -> Any:
        """Bring a NumPy array into this memory, for the work that is queued next. This waits for no earlier work."""

    def keep(self, arrays: Sequence[Any]) -> None:
        """Declare that the work which is queued next reads these arrays, which were adopted earlier and cached."""

    def on_host(self, array: Any) -> NDArray[Any]:
        """An input as a NumPy array with the bits that a kernel reads: a view, if it is on the host already."""

    def inspect(self, array: Any) -> NDArray[Any]:
        """A result as a NumPy array, after waiting for it."""

    def is_capturing(self) -> bool:
        """Whether launches are being recorded for later, so that nothing may wait for them."""

    def require(self, holds: Any, message: str) -> None:
        """During a capture: make each replay fail unless all of the boolean array `holds` is true."""

    def join(self, arrays: Sequence[Any]) -> Any:
        """A new array of these, side by side on the last axis."""

    def argsort(self, keys: Any) -> Any:
        """The int32 positions that sort the last axis. Equal keys keep their order. This waits for nothing."""

    def needs_fixed_order(self, backend: Backend) -> bool:
        """Whether additions to a table must come in the same order on every run. Raises where they cannot."""


class Tree(NamedTuple):
    """A k-d tree of a call's columns, which its kernel walks to skip the pairs that cannot matter.

    The rows and the columns are already in the tree's order. strategies/skipping.py makes such calls.
    """

    first_slot: int  # The boxes of `skipping.analyse(program).features` are in this slot and those after it.
    leaf: int  # The columns in a leaf.
    visits: float  # Roughly, the columns that a row will compute.
    only_conditions: bool = False  # Whether to compute every pair that the conditions keep, however little it matters.
    counts_visits: bool = False  # If so, the call has one more result, whose mean is what `visits` estimates.


@dataclass(unsafe_hash=True)
class Allowance:
    """What a walk of a tree may drop for a tolerance. strategies/loosening.py gives one to a call and all its parts."""

    share: float  # Of the sum of the absolute values of a row's terms.
    was_used: bool = field(default=False, compare=False)  # Set by a part that walks a tree. If none does, all is exact.


class Call(NamedTuple):
    """A Program with its sizes and settings. The values of its slots are passed beside it."""

    program: Program
    batch: tuple[int, ...]
    rows: int
    columns: int
    memory: Memory
    device: Device | None  # None for the automatic choice. A derivative names the device that its call ran on.
    # False for a Program that is derived from one that has run. Its indices are known to be good, and if a placement
    # no longer fits, that is not the user's mistake.
    checks_input: bool = True
    # The pairs that exist, if not all. Its batch axes are the call's last. A launch first turns a Shuffled one
    # into block ranges: see strategies/reordering.py.
    domain: BlockRanges | Edges | Shuffled | None = None
    unclassed: frozenset[int] = frozenset()  # Slots whose magnitude no kernel may rely on: see `ready_for_cutting`.
    policy: Policy | None = None  # None until the call is launched. Its parts and its derivatives then keep that one.
    # A promise that the conditions keep few of the domain's pairs, so that a tree pays and needs no probe.
    is_sparse: bool = False
    tree: Tree | None = None  # Only a call without a domain has one, and only on the way to its one traversal.
    allowance: Allowance | None = None  # If None, a walk drops no more than rounding would lose.
    # Whether its derivatives must not use its tolerance, since a later step adds them up and could magnify their error.
    has_exact_gradient: bool = False

    @property
    def is_masked(self) -> bool:
        return self.domain is not None or bool(self.program.conditions)

    @property
    def ordered_domain(self) -> BlockRanges | Edges | None:
        """The domain of a call that has been launched, and so is no longer shuffled."""
        assert not isinstance(self.domain, Shuffled)
        return self.domain

    def is_asynchronous_on(self, backend: Backend) -> bool:
        """Whether the arrays live on that GPU, so that the call can return before its kernels have run."""
        return self.memory.location.name == backend.name
