"""Takes each rank's columns past every rank, and brings back the sums that those owe them.

While a rank works on one shard, the next is arriving, and so is what the earlier ranks owe the present one. Beside its
own, it therefore holds two shards and three sums at most, however many ranks there are.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from portalazy.torch._distributed.collectives import Ranks

# From a rank and its columns, what this rank's rows add to each of the sums for those columns. None is zero.
Visit = Callable[[int, Sequence[Tensor]], Sequence[Tensor | None]]


class Layout(NamedTuple):
    """That of an array (..., points, width), but for its number of points."""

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
        self._has_rows, self._carrier = rows[ranks.rank] > 0, ranks.carrier(device)

    def circulate(self, visit: Visit, shard: Sequence[Tensor], sums: Sequence[Layout] = ()) -> list[Tensor]:
        """Visit this rank's own `shard`, and then each other that makes any pairs. Give the sums for its own columns.

        A rank whose visit fails still passes the shards on. All raise its error at the end.
        """
        failures: list[Exception] = []

        def attempt(owner: int, columns: Sequence[Tensor]) -> Sequence[Tensor | None]:
            if not failures and (owner == self.ranks.rank or (self._has_rows and self.columns[owner])):
                try:
                    return visit(owner, [tensor.to(self.device) for tensor in columns])
                except Exception as error:
                    failures.append(error)
            return [None] * len(sums)

        with self.ranks.committed():
            self.ranks.open(self._carrier)
            totals = self._go_round(attempt, shard, sums)
        self.ranks.meet("the end of a reduction", failure=failures.pop() if failures else None)
        return totals

    def _go_round(self, visit: Visit, shard: Sequence[Tensor], sums: Sequence[Layout]) -> list[Tensor]:
        rank, size = self.ranks.rank, self.ranks.size
        layouts = list(map(layout_of, shard))
        held = list(map(Tensor.copy_, self._room(layouts, rank), shard)) if size > 1 else []
        owed: list[Tensor] = []
        for turn in range(size):
            owner = (rank - turn) % size
            # Nothing goes on from the last turn. A sum starts out at the rank after its owner.
            coming = self._room(layouts if turn + 1 < size else (), owner - 1)
            earlier = self._room(sums if turn > 1 else (), owner)
            wait = self.ranks.pass_on([*held[: len(coming)], *owed], [*coming, *earlier])
            terms = visit(owner, held if turn else shard)
            wait()
            if turn:
                owed = _added(earlier or [total.zero_() for total in self._room(sums, owner)], terms)
            else:
                own = terms
            held = coming
            del wait, terms
        returned = self._room(sums, rank)
        if size > 1:
            self.ranks.pass_on(owed, returned)()
        return _added([(total if size > 1 else total.zero_()).to(self.device) for total in returned], own)

    def _room(self, layouts: Sequence[Layout], owner: int) -> list[Tensor]:
        return [layout.empty(self.columns[owner], self._carrier) for layout in layouts]


def _added(totals: list[Tensor], terms: Sequence[Tensor | None]) -> list[Tensor]:
    for total, term in zip(totals, terms, strict=True):
        if term is not None:
            total += term.to(total.device)
    return totals
