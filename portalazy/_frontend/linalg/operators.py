"""Linear systems whose matrix is a formula, by conjugate gradients."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from portalazy._compiler.autodiff import reverse
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, NODES, ROW, Node
from portalazy._compiler.ir.ops import OPS
from portalazy._compiler.ir.promotion import cast
from portalazy._frontend.inputs import snapshots
from portalazy._frontend.inputs.formula import STAND_INS, Formula
from portalazy._frontend.inputs.options import checked, module_of
from portalazy._frontend.inputs.scalars import whole_number
from portalazy._frontend.linalg import cg
from portalazy._frontend.symbolic import Symbolic
from portalazy._runtime.devices import explicit
from portalazy._runtime.devices.device_set import Device

if TYPE_CHECKING:
    from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor


class Factor(NamedTuple):
    """One sum in a product. It names its share of the System's values and of its mask, and holds neither."""

    handle: int
    slot: int
    kept: int
    values: slice
    mask: slice
    rows: int | None
    columns: int | None


class LinearOperator(NamedTuple):
    """The map from the array in a formula's `slot` to the formula's sum, plus `alpha` times that array."""

    kind: type["GenericLazyTensor"]
    formula: Formula
    slot: int
    kept: int  # ROW or COLUMN
    alpha: Any
    eps: float
    max_iter: int | None
    options: Mapping[str, Any]
    named: Device | None  # The device that the user had named, which the solves of its derivatives keep.
    factors: tuple[Factor, ...] = ()  # If there are any, they apply in turn, in place of the formula's node.

    def times(self, vector: Any) -> Any:
        image = vector if self.factors else self._sum(self.formula, self.slot, self.kept, vector)
        for handle, slot, kept, values, mask, rows, columns in self.factors:
            frame = self.formula.frame._replace(rows=rows, columns=columns, mask=self.formula.frame.mask[mask])
            image = self._sum(Formula(handle, self.formula.values[values], frame), slot, kept, image)
        return image + self.alpha * vector

    def _sum(self, formula: Formula, slot: int, kept: int, vector: Any) -> Any:
        lazy = self.kind._of(formula._replace(values=(*formula.values[:slot], vector, *formula.values[slot + 1 :])))
        with nullcontext() if explicit.selected() is self.named else explicit.use(self.named):
            return lazy._reduce("sum", lazy.nbatchdims + (kept == ROW), **self.options)

    def snapshot(self) -> "LinearOperator":
        """The same system with its patterns as they are now, for every step and every derivative to use."""
        handle, values, frame = self.formula
        shares = [(factor.mask, factor.rows, factor.columns) for factor in self.factors] or [(slice(None), *frame[1:3])]
        mask = tuple(
            snapshots.of_mask_term(term, frame._replace(rows=rows, columns=columns))
            for share, rows, columns in shares
            for term in frame.mask[share]
        )
        values = snapshots.of_values(values, frame)
        return self._replace(formula=Formula(handle, values, frame._replace(mask=mask)))

    def transposed(self) -> "LinearOperator":
        if self.factors:
            turned = [(factor, _transposed(*factor[:3])) for factor in reversed(self.factors)]
            return self._replace(factors=tuple(old._replace(handle=new, kept=kept) for old, (new, kept) in turned))
        handle, kept = _transposed(self.formula.handle, self.slot, self.kept)
        return self._replace(formula=self.formula._replace(handle=handle), kept=kept)


@cache
def _transposed(handle: int, slot: int, kept: int) -> tuple[int, int]:
    node = NODES[handle]
    (leaf,) = _readers(node, slot)
    seed = cast(graph.moved_input(leaf, slot, kept), node.dtype)
    return reverse.adjoints([(node, seed)], frozenset([slot]))[leaf].handle, leaf.axes


def _readers(node: Node, slot: int) -> list[Node]:
    return [leaf for leaf in graph.inputs([node]) if leaf.attr.slot == slot]


@cache
def _mixes_columns(handle: int, slot: int) -> bool:
    """Whether an entry of the result may depend on other entries of the unknown, as with a matrix-valued kernel."""
    reached = set(_readers(NODES[handle], slot))
    for node in graph.walk([NODES[handle]]):
        if not reached.isdisjoint(node.args):
            if node.op not in OPS and node.op != "cast":
                return True
            reached.add(node)
    return False


def slot_of(unknown: "GenericLazyTensor", lazy: "GenericLazyTensor") -> int:
    (array,) = unknown._formula.values
    return next(slot for slot, value in enumerate(lazy._formula.values) if value is array)


def solve(
    product: Callable[[Any], tuple["GenericLazyTensor", int]],
    b: Any,
    kept: int,
    factors: tuple[Factor, ...] = (),
    /,
    alpha: Any = 1e-10,
    eps: float = 1e-6,
    max_iter: int | None = None,
    **options: Any,
) -> Any:
    """The `a` for which the sum of `product(a)` plus `alpha * a` is `b`. `product` also gives the slot of `a`."""
    if checked(options, "solve").group is not None:
        raise NotImplementedError(
            "solve takes no group. Iterate on K.matvec(v, group=group), with sums over all ranks."
        )
    if not eps >= 0 or (max_iter is not None and whole_number(max_iter, "max_iter") < 0):
        raise ValueError(f"eps and max_iter cannot be negative, but they are {eps} and {max_iter}.")
    lazy, slot = product(b)
    library, dtype = lazy._library, lazy.dtype if "float" in lazy.dtype else lazy._library.default_float().label
    if not isinstance(alpha, library.array_type) and type(alpha) not in STAND_INS:
        if isinstance(alpha, Symbolic) or np.ndim(alpha):
            raise TypeError(f"alpha must be a number or a {library.name} array, not a {type(alpha).__name__}.")
        alpha = float(alpha)
    working = "float64" if dtype == "float64" else "float32"
    if library.admit(b)[1] != working:
        b = library.converted(b, working)
        lazy, slot = product(b)
    if (ranges := options.pop("ranges", None)) is not None:
        lazy = lazy.masked(ranges)
    _check(lazy, slot, b, kept)
    xp = module_of(library)
    b = xp.broadcast_to(b, (*lazy._formula.frame.batch, *b.shape[-2:]))
    if isinstance(alpha, library.array_type):
        alpha = library.converted(alpha, working)
        sizes = zip(reversed(alpha.shape), reversed(b.shape), strict=False)
        if alpha.ndim > b.ndim or any(own != 1 and own != size for own, size in sizes):
            raise ValueError(
                f"alpha must broadcast to the solution's shape {tuple(b.shape)}, not {tuple(alpha.shape)}. "
                "One value for each point has the shape (N, 1)."
            )
    system = LinearOperator(
        type(lazy), lazy._formula, slot, kept, alpha, eps, max_iter, options, explicit.selected(), factors
    )
    return library.converted(lazy._solution(system if library.is_tracing() else system.snapshot(), b), dtype)


def _check(lazy: "GenericLazyTensor", slot: int, b: Any, kept: int) -> None:
    if [leaf.axes in (ROW, COLUMN) for leaf in _readers(lazy._formula.node, slot)] != [True]:
        raise ValueError("The formula must depend on the unknown, and read it either as rows or as columns.")
    shape = (lazy._shape[-3 if kept == ROW else -2], lazy.ndim)
    if shape != tuple(b.shape[-2:]):
        raise ValueError(
            f"solve needs a square system, but the formula takes an unknown of shape {tuple(b.shape[-2:])} "
            f"to a sum of shape {shape}."
        )


def conjugate_gradient(system: LinearOperator, b: Any) -> Any:
    """Each batch entry and each independent column has its own steps, and stops by itself."""
    axes = (-2, -1) if _mixes_columns(system.formula.handle, system.slot) else (-2,)
    xp = module_of(system.kind._library)
    return cg.solve(xp, system.times, b, axes, system.eps, system.max_iter)
