"""All communication with the other ranks of a group, and what happens when one of them fails.

Joint work opens and closes with an all-gather round, in which every rank receives a small message from every other. A
rank that has failed sends its error, so that all raise it and the group stays in step for the next call.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from portalazy.torch._internals import is_tracing, outside_transforms

_HOST = torch.device("cpu")
_USUAL_BYTES = 256  # A longer message takes a second all-gather.
_LENGTH_BYTES = 8
_UNANSWERED_TAG = 0x706C0000  # Far from the tags that programs choose. Those after it number a transfer's tensors.
_RERAISED = (
    *(IndexError, ZeroDivisionError, TypeError, ValueError, NotImplementedError),
    *(MemoryError, torch.cuda.OutOfMemoryError),
)
_ROUNDS: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
_CONNECTED_DEVICES: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()


class Ranks:
    """This process's view of a torch.distributed group."""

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
    def rounds(self) -> int:
        """The number of all-gather rounds that the group has had. It is the same on all ranks."""
        return _ROUNDS.get(self._group, 0)

    def transport_device(self, device: torch.device) -> torch.device:
        """The device on which the group's backend can send tensors that live on `device`."""
        if device.type in self._backends:
            return device
        # A device without an index is the current one.
        return _HOST if "cpu" in self._backends else torch.device(next(iter(self._backends)))

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """If the block fails before any all-gather round, send its error to the ranks that wait in one."""
        rounds = self.rounds
        try:
            yield
        except Exception as error:
            if self.rounds == rounds:
                self._exchange(None, None, error)
            raise

    def all_gather(self, purpose: str, facts: Any = None, failure: Exception | None = None) -> list[Any]:
        """Run an all-gather round, and return every rank's `facts` as JSON decodes them.

        It raises on all ranks if one has a `failure`, or gives another `purpose`.
        """
        purposes, gathered, failures = zip(*self._exchange(purpose, facts, failure), strict=True)
        if failure is not None:
            raise failure
        for rank, (kind, message) in ((rank, each) for rank, each in enumerate(failures) if each):
            raised = next((known for known in _RERAISED if known.__name__ == kind), RuntimeError)
            raise raised(f"Rank {rank} of the group failed with {kind}: {message}")
        for rank, other in enumerate(purposes):
            if other != purposes[0]:
                raise RuntimeError(
                    f"The ranks are out of step: rank 0 is at {purposes[0]}, and rank {rank} at {other}. All must make "
                    "the same reductions in the same order, and differentiate the same ones, even with empty shards."
                )
        return list(gathered)

    def _exchange(self, purpose: str | None, facts: Any, failure: Exception | None) -> list[Any]:
        """Return each rank's `[purpose, facts, failure]`, without checking them."""
        _ROUNDS[self._group] = self.rounds + 1
        message = json.dumps([purpose, facts, failure and (type(failure).__name__, str(failure))]).encode()
        with self.closing_on_error(), self._explaining_lost_contact(), outside_transforms(()):
            received = self._gather_bytes(message, _USUAL_BYTES)
            longest = max(length for length, _ in received)
            received = self._gather_bytes(message, longest) if longest > _USUAL_BYTES else received
        return [json.loads(text) for _, text in received]

    def _gather_bytes(self, message: bytes, room: int) -> list[tuple[int, bytes]]:
        """The length of each rank's message, and its first `room` bytes."""
        framed = bytearray(len(message).to_bytes(_LENGTH_BYTES) + message[:room].ljust(room))
        sent = torch.frombuffer(framed, dtype=torch.uint8).to(self.transport_device(_HOST))
        received = sent.new_empty((self.size, len(framed)))
        dist.all_gather(list(received), sent, self._group)
        rows = map(bytes, received.cpu().numpy())
        return [(int.from_bytes(row[:_LENGTH_BYTES]), row[_LENGTH_BYTES:]) for row in rows]

    def connect(self, transport_device: torch.device) -> None:
        """Make the group's first collective call on this kind of device, unless that has been done.

        NCCL connects in that call, so all ranks must make it. A send would not do: a rank with no points may send
        nothing.
        """
        if transport_device.type not in _CONNECTED_DEVICES.setdefault(self._group, set()):
            with self._explaining_lost_contact():
                dist.all_reduce(torch.zeros(1, dtype=torch.float32, device=transport_device), group=self._group)
            _CONNECTED_DEVICES[self._group].add(transport_device.type)

    def shift(self, sent: Sequence[torch.Tensor], received: Sequence[torch.Tensor]) -> Callable[[], None]:
        """Start to send to the next rank and to receive from the previous one. Return a function that waits for both.

        The tensors are contiguous, and on their transport device. NCCL ignores tags, and matches them by their order.
        """
        ways = ((dist.isend, sent, 1), (dist.irecv, received, -1))
        transfers = [
            dist.P2POp(operation, tensor.view(-1).view(torch.uint8), self._peer(step), self._group, tag)
            for operation, tensors, step in ways
            for tag, tensor in enumerate(tensors, _UNANSWERED_TAG + 1)
            if tensor.numel()
        ]
        with self._explaining_lost_contact():
            pending = dist.batch_isend_irecv(transfers) if transfers else []

        def wait() -> None:
            with self._explaining_lost_contact():
                for work in pending:
                    work.wait()

        return wait

    def _peer(self, step: int) -> int:
        return dist.get_global_rank(self._group, (self.rank + step) % self.size)

    @contextmanager
    def _explaining_lost_contact(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise RuntimeError(
                f"Rank {self.rank} has lost contact with its group: another rank has died, or did not join this "
                f"reduction within the group's timeout. The group cannot be used again. {error}"
            ) from error

    @contextmanager
    def closing_on_error(self) -> Iterator[None]:
        """A context for work that the other ranks wait for.

        If it is left early, they get an error in place of a hang.
        """
        try:
            yield
        except BaseException:
            self._close_connections()
            raise

    def _close_connections(self) -> None:
        """Close this rank's connections, so that every rank that waits for it fails.

        Only a dead rank's neighbours notice its death. They may live on, and then their own neighbours would wait.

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
