"""All that is said to the other ranks of a group, and what happens when one of them fails.

Each piece of joint work opens and closes with a meeting, at which every rank hears from every other. A rank that has
failed comes with its error, so that all raise and the group stays in step for the next call.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from portalazy.torch._compile.fake_mode import is_tracing
from portalazy.torch._internals import outside_transforms

_HOST = torch.device("cpu")
_USUAL_BYTES = 256  # A longer message takes a second round.
_LENGTH_BYTES = 8
_UNANSWERED_TAG = 0x706C0000  # Far from the tags that programs choose. Those after it number a transfer's tensors.
_RELAYED = (
    *(IndexError, ZeroDivisionError, TypeError, ValueError, NotImplementedError),
    *(MemoryError, torch.cuda.OutOfMemoryError),
)
_MEETINGS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_OPEN_CARRIERS: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class Ranks:
    def __init__(self, group: Any) -> None:
        if not dist.is_available() or not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                "group must be a torch.distributed process group that has this rank in it, such as "
                f"torch.distributed.group.WORLD, not {group!r}."
            )
        if is_tracing():
            raise NotImplementedError("A reduction over a group cannot be traced. Call it outside the traced function.")
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        # From text such as "cpu:gloo,cuda:nccl". gloo lists cuda too, but sends and receives only host memory.
        pairs = (entry.split(":") for entry in dist.get_backend_config(group).split(","))
        self._backends = {kind: backend for kind, backend in pairs if backend != "gloo" or kind == "cpu"}

    @property
    def meetings(self) -> int:
        """How many the group has had. It is the same on all ranks."""
        return _MEETINGS.get(self._group, 0)

    def carrier(self, device: torch.device) -> torch.device:
        """Where tensors of `device` must be to travel."""
        if device.type in self._backends:
            return device
        # A device without an index is the current one.
        return _HOST if "cpu" in self._backends else torch.device(next(iter(self._backends)))

    @contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails before its first meeting, the ranks that wait there are told why."""
        meetings = self.meetings
        try:
            yield
        except Exception as error:
            if self.meetings == meetings:
                self._attend(None, None, error)
            raise

    def meet(self, purpose: str, facts: Any = None, failure: Exception | None = None) -> list[Any]:
        """Every rank's `facts`, as JSON gives them back. It raises on all if one has failed, or has another purpose."""
        purposes, told, failures = zip(*self._attend(purpose, facts, failure), strict=True)
        if failure is not None:
            raise failure
        for rank, (kind, message) in ((rank, each) for rank, each in enumerate(failures) if each):
            raised = next((known for known in _RELAYED if known.__name__ == kind), RuntimeError)
            raise raised(f"Rank {rank} of the group failed with {kind}: {message}")
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise RuntimeError(
                    f"The ranks are out of step: rank 0 is at {purposes[0]}, and rank {rank} at {other}. All must make "
                    "the same reductions in the same order, and differentiate the same ones, even with empty shards."
                )
        return list(told)

    def _attend(self, purpose: str | None, facts: Any, failure: Exception | None) -> list[Any]:
        _MEETINGS[self._group] = self.meetings + 1
        message = json.dumps([purpose, facts, failure and (type(failure).__name__, str(failure))]).encode()
        with self.committed(), self._linked(), outside_transforms(()):
            heard = self._gathered(message, _USUAL_BYTES)
            longest = max(length for length, _ in heard)
            heard = self._gathered(message, longest) if longest > _USUAL_BYTES else heard
        return [json.loads(text) for _, text in heard]

    def _gathered(self, message: bytes, room: int) -> list[tuple[int, bytes]]:
        """The length of each rank's message, and as much of it as there is `room` for."""
        framed = bytearray(len(message).to_bytes(_LENGTH_BYTES) + message[:room].ljust(room))
        sent = torch.frombuffer(framed, dtype=torch.uint8).to(self.carrier(_HOST))
        received = sent.new_empty((self.size, len(framed)))
        dist.all_gather(list(received), sent, self._group)
        rows = map(bytes, received.cpu().numpy())
        return [(int.from_bytes(row[:_LENGTH_BYTES]), row[_LENGTH_BYTES:]) for row in rows]

    def open(self, carrier: torch.device) -> None:
        """NCCL connects in a group's first call, which all ranks must make. One with no points may send nothing."""
        if carrier.type not in _OPEN_CARRIERS.setdefault(self._group, set()):
            with self._linked():
                dist.all_reduce(torch.zeros(1, dtype=torch.float32, device=carrier), group=self._group)
            _OPEN_CARRIERS[self._group].add(carrier.type)

    def pass_on(self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Start to send to the next rank and to receive from the one before, and give the function that waits for both.

        The tensors are dense, and on their carrier. NCCL ignores tags, and matches them by their order.
        """
        ways = ((dist.isend, sent, 1), (dist.irecv, received, -1))
        transfers = [
            dist.P2POp(operation, tensor.view(-1).view(torch.uint8), self._peer(step), self._group, tag)
            for operation, tensors, step in ways
            for tag, tensor in enumerate(tensors, _UNANSWERED_TAG + 1)
            if tensor.numel()
        ]
        with self._linked():
            pending = dist.batch_isend_irecv(transfers) if transfers else []

        def wait() -> None:
            with self._linked():
                for work in pending:
                    work.wait()

        return wait

    def _peer(self, step: int) -> int:
        return dist.get_global_rank(self._group, (self.rank + step) % self.size)

    @contextmanager
    def _linked(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} has lost contact with its group: another rank has died, or did not join this "
                f"reduction within the group's timeout. The group cannot be used again. {error}"
            ) from error

    @contextmanager
    def committed(self) -> Iterator[None]:
        """For a block that the other ranks rely on. If it is left early, they get an error, and do not wait for it."""
        try:
            yield
        except BaseException:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        """Only a dead rank's neighbours notice it. They may live on, and then their own neighbours would wait.

        gloo has no call that closes a group's connections, but it closes them all when a receive times out. NCCL has a
        watchdog, which ends the process of a rank whose transfer fails or times out.
        """
        if self._backends.get("cpu") == "gloo":
            for step in range(1, self.size):  # A connection that is already closed fails without timing out.
                with suppress(RuntimeError):
                    unanswered = dist.irecv(
                        torch.empty(1, device=_HOST), self._peer(step), self._group, _UNANSWERED_TAG
                    )
                    assert unanswered is not None
                    unanswered.wait(timedelta(milliseconds=1))
