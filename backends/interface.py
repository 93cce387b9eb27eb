"""What the runtime asks of a backend: its limits, a compiler, buffers and launches."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

from portalazy._compiler.planning.dialect import Dialect
from portalazy._compiler.planning.target import MATMUL_MODES, Limits, PlanOverrides, Policy, Source, Target

# Each backend has its own types for these, and the runtime only passes them back.
Buffer = Any
Kernel = Any


class GroupTooLarge(Exception):
    """The compiled kernel cannot run in groups of the planned size. The runtime plans again."""

    def __init__(self, largest: int) -> None:
        super().__init__(f"this kernel runs in groups of at most {largest} work-items")
        self.largest = largest


class Queue(ABC):
    """The buffers and launches of one call, in order. One thread uses it, inside one `with`."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:  # noqa: B027 - most queues hold nothing to release
        """Release the buffers. What `fetch` returned stays valid."""

    @abstractmethod
    def read(self, array: Any) -> Buffer:
        """Let kernels read `array` in C order. It may be strided, unaligned, read-only or empty."""

    def read_all(self, arrays: Iterable[Any]) -> list[Buffer]:
        """`read` for each array."""
        return list(map(self.read, arrays))

    # Whether `read` may be skipped: the address of a host array in C order is then a buffer, while the array lives.
    takes_addresses = False
    # A caller sets this if `fetch` may return a view of a larger array. A CPU can then align large buffers.
    may_return_views = False

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: str) -> Buffer:
        """Uninitialised memory for kernels to write, which `fetch` can return. It may be empty."""

    @abstractmethod
    def scratch(self, size: int) -> Buffer:
        """`size` uninitialised bytes that are never fetched, aligned to 128."""

    @abstractmethod
    def launch(self, kernel: Kernel, groups: int, arguments: Sequence[Any], work: float) -> None:
        """Run 1 to 2**31 - 1 groups of the kernel. `work` estimates its arithmetic operations."""

    @abstractmethod
    def fetch(self, buffer: Buffer) -> Any:
        """The array in a buffer from `allocate`, after the launches so far."""


class Backend(ABC):
    """One device. Making one is cheap: contexts and compilers start on first use. Threads share it."""

    name: str  # cpu, opencl:N or cuda:N
    description: str
    dialect: Dialect
    limits: Limits
    has_watchdog = True  # Whether the system may stop a long kernel, as it does on a GPU that drives a display.
    # Operations a second for each compute unit, which size the launches of long work until its kernel has been timed.
    # It is that of a slow device of this kind. None where a launch can be interrupted, and so may take any time.
    assumed_speed: float | None = 5e9
    runs_in_process = False  # Whether kernels run on this process's own threads and memory, with no driver between.
    overrides: PlanOverrides = PlanOverrides()
    policy: Policy = Policy()  # What a call's own policy starts from.
    before_launch: Callable[..., None] | None = None  # A variant that tunes sees each traversal here.

    @abstractmethod
    def compile(self, source: Source) -> Mapping[str, Kernel]:
        """The source's kernels by name, through the disk cache. May raise `GroupTooLarge`."""

    @abstractmethod
    def queue(self) -> Queue:
        """A queue that takes and returns NumPy arrays."""

    @property
    def target(self) -> Target:
        return Target(self.name, self.dialect, self.limits, self.overrides)

    def variant(
        self, limits: Limits | None = None, overrides: PlanOverrides | None = None, policy: Policy | None = None
    ) -> Self:
        """The same device, planned for with other limits, overrides or default policy."""
        other = copy.copy(self)
        other.limits = limits or self.limits
        other.overrides = overrides or self.overrides
        other.policy = policy or self.policy
        return other


def gpu_policy() -> Policy:
    """The default policy of a GPU. No GPU has run the tiles yet, so users turn them on with PORTALAZY_TILES."""
    mode = os.environ.get("PORTALAZY_TILES") or "off"
    if mode not in MATMUL_MODES:
        raise ValueError(f"PORTALAZY_TILES is {mode!r}, and must be one of {', '.join(MATMUL_MODES)}.")
    return Policy(matmul_mode=mode)
