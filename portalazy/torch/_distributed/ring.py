"""Sends each rank's columns round the ring of ranks, and returns to it the sums that the others compute for them.

While a rank works on one shard, the next is arriving, and so are the earlier ranks' sums for the present one. Beside
its own shard, a rank therefore holds two shards and three sums at most, however many ranks there are.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from portalazy.torch._distributed.collectives import Ranks

# Takes the rank that owns some columns, and their arrays. Returns what this rank's rows add to each of the sums for
# those columns, where None is zero.
Visit = Callable[[int, Sequence[Tensor]], Sequence[Tensor | None]]


class Layout(NamedTuple):
    """The shape and dtype of an array (..., points, width), without its number of points."""

    batch: tuple[int, ...]
    width: int
    dtype: torch.dtype

    def empty(self, points: int, device: torch.device) -> Tensor:
        return torch.empty((*self.batch, points, self.width), dtype=self.dtype, device=device)


def layout_of(tensor: Tensor, dtype: torch.dtype | None = None) -> Layout:
    return Layout(tuple(tensor.shape[:-2]), tensor.shape[-1], dtype or tensor.dtype)


class Ring:
    def __init__(self, ranks: Ranks, rows: Sequence[int], columns: Sequence[int], device: torch.device) -> None:
        """`rows` and `columns` are the sizes of each rank's shards."""
        self.ranks, self.columns, self.device = ranks, columns, device
        self.first_row, self.first_columns = sum(rows[: ranks.rank]), [0, *accumulate(columns)]
        self._has_rows, self._transport_device = rows[ranks.rank] > 0, ranks.transport_device(device)

    def circulate(self, visit: Visit, shard: Sequence[Tensor], sums: Sequence[Layout] = ()) -> list[Tensor]:
        """Call `visit` on this rank's own `shard`, and then on each other rank's, unless that block has no pairs.

        It returns the sums over all ranks for this rank's columns, whose layouts are `sums`. A rank whose visit fails
        still forwards the shards, and all raise its error at the end.
        """
        failures: list[Exception] = []

        def attempt(owner: int, columns: Sequence[Tensor]) -> Sequence[Tensor | None]:
            if not failures and (owner == self.ranks.rank or (self._has_rows and self.columns[owner])):
                try:
                    return visit(owner, [tensor.to(self.device) for tensor in columns])
                except Exception as error:
                    failures.append(error)
            return [None] * len(sums)

        with self.ranks.closing_on_error():
            self.ranks.connect(self._transport_device)
            totals = self._pass_around(attempt, shard, sums)
        self.ranks.all_gather("the end of a reduction", failure=failures.pop() if failures else None)
        return totals

    def _pass_around(self, visit: Visit, shard: Sequence[Tensor], sums: Sequence[Layout]) -> list[Tensor]:
        rank, size = self.ranks.rank, self.ranks.size
        layouts = list(map(layout_of, shard))
        held = list(map(Tensor.copy_, self._buffers(layouts, rank), shard)) if size > 1 else []
        outgoing_sums: list[Tensor] = []
        for turn in range(size):
            owner = (rank - turn) % size
            # The last turn forwards no shard. A sum starts at the rank after the owner of its columns.
            coming = self._buffers(layouts if turn + 1 < size else (), owner - 1)
            earlier = self._buffers(sums if turn > 1 else (), owner)
            wait = self.ranks.shift([*held[: len(coming)], *outgoing_sums], [*coming, *earlier])
            terms = visit(owner, held if turn else shard)
            wait()
            if turn:
                outgoing_sums = _added(earlier or [total.zero_() for total in self._buffers(sums, owner)], terms)
            else:
                own = terms
            held = coming
            del wait, terms
        returned = self._buffers(sums, rank)
        if size > 1:
            self.ranks.shift(outgoing_sums, returned)()
        return _added([(total if size > 1 else total.zero_()).to(self.device) for total in returned], own)

    def _buffers(self, layouts: Sequence[Layout], owner: int) -> list[Tensor]:
        return [layout.empty(self.columns[owner], self._transport_device) for layout in layouts]


def _added(totals: list[Tensor], terms: Sequence[Tensor | None]) -> list[Tensor]:
    for total, term in zip(totals, terms, strict=True):
        if term is not None:
            total += term.to(total.device)
    return totals
