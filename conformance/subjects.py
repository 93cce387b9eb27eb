"""The subjects: which formulas are checked under which reductions. Each is one kernel, and those of its derivatives."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from portalazy.conformance import memory, pair_lists, random_numbers, reductions, skipping, sparsity, whole_matrix
from portalazy.conformance.networks import NETWORKS
from portalazy.conformance.operations import OPERATIONS, column, dot, matvec, outer, parameter, row, sqdist, vecmat
from portalazy.conformance.records import Formula, Reduction

# Compiles dominate, so operations share kernels. Each brings its own arrays, and the second derivative of this
# many still fits in the 128 arguments that OpenCL guarantees.
_INPUTS_PER_KERNEL = 36


@dataclass(frozen=True)
class Subject:
    """A reduction of some formulas, side by side on the vector axis."""

    family: str  # Subjects of one family run through the same parts of the engine.
    name: str
    formulas: tuple[Formula, ...]
    reduction: Reduction
    sizes: tuple[tuple[int, int], ...] = ()  # Kept and reduced lengths, in place of those around the tile edges.

    @property
    def walks_a_tree(self) -> bool:
        return self.family == skipping.FAMILY

    @property
    def needs_float64(self) -> bool:
        return any(formula.needs_float64 for formula in self.formulas)


def _packs() -> Iterator[Subject]:
    """The operations in groups that share a kernel. Concatenation promotes, so a group's formulas have one dtype."""
    for dtype in dict.fromkeys(formula.dtype for formula in OPERATIONS):
        packs: list[list[Formula]] = [[]]
        for formula in OPERATIONS:
            if formula.dtype == dtype:
                if sum(len(other.inputs) for other in (*packs[-1], formula)) > _INPUTS_PER_KERNEL:
                    packs.append([])
                packs[-1].append(formula)
        for pack in packs:
            yield Subject("operations", f"{pack[0].name} .. {pack[-1].name}", tuple(pack), reductions.SUM)


def _subjects(family: str, *pairs: tuple[Reduction, Formula]) -> list[Subject]:
    return [
        Subject(family, f"{reduction.name} of {formula.name}", (formula,), reduction) for reduction, formula in pairs
    ]


# These four are exact in float32, so the indices of their extremes are too.
_POINTS = row(-1, 1, 3, coarse=True), column(-1, 1, 3, coarse=True)
_SCALAR = Formula(
    "dot products",
    (*_POINTS, parameter(1, 2, dtype="int64")),
    lambda x, y, n: (x | y) * n,
    lambda x, y, n: dot(x, y) * n,
)
_VECTOR = Formula(
    "vectors", (*_POINTS, parameter(width=3, coarse=True, special=False)), lambda x, y, p: (x + p) * (y + p)
)
_DISTANCE = Formula("distances", _POINTS, lambda x, y: x.sqdist(y), sqdist)
_FIVE_DIMENSIONS = replace(_DISTANCE, name="distances in 5 dimensions", inputs=(row(-1, 1, 5), column(-1, 1, 5)))
_INTEGER = Formula(
    "integers beyond 2^53",
    (row(2**60, 2**60 + 9, dtype="int64"), column(-20, 20, dtype="int32")),
    lambda a, b: a + b,
    dtype="int64",
)

_GAUSSIAN = Formula(
    "a Gaussian",
    (row(-1, 1, 3), column(-1, 1, 3), parameter(0.5, 1, special=False)),
    lambda x, y, p: (-p * x.sqdist(y)).exp(),
    lambda x, y, p: (-p * sqdist(x, y)).exp(),
)
# A Python scalar's sign decides whether the exponential may skip its clamp.
_FALLING = Formula(
    "a Gaussian far from the origin",
    (row(1000, 1002, 3), column(1000, 1002, 3)),
    lambda x, y: (-x.sqdist(y) / 1.7).exp(),
    lambda x, y: (-sqdist(x, y) / 1.7).exp(),
)
_RISING = Formula(
    "a rising exponential", _POINTS, lambda x, y: (-x.sqdist(y) / -3.0).exp(), lambda x, y: (sqdist(x, y) / 3).exp()
)
_STEEP = Formula("values that overflow exp", (row(-40, 40), column(-40, 40)), lambda x, y: x * y, order=0)

_WIDE = (
    Formula(
        "distances in 70 dimensions, far from the origin",
        (row(100, 100.25, 70), column(100, 100.25, 70)),
        lambda x, y: (-((x - y) ** 2).sum(-1)).exp(),
        lambda x, y: (-sqdist(x, y)).exp(),
    ),
    Formula(
        "vectors of 45",
        (row(width=5), column(width=9), parameter(width=45)),
        lambda x, y, p: x.tensorprod(y) * p.sin(),
        lambda x, y, p: outer(x, y) * p.sin(),
    ),
    Formula(
        "a network with 33 hidden units",
        (row(-1, 1, 3), column(-1, 1, 3), parameter(-0.5, 0.5, 99, special=False), parameter(-1, 1, 66, special=False)),
        lambda x, y, first, second: first.matvecmult(x - y).tanh().vecmatmult(second),
        lambda x, y, first, second: vecmat(matvec(first, x - y).tanh(), second),
    ),
)
_WIDE_EXACT = Formula("exact vectors of 37", (row(width=37), column(width=37)), lambda x, y: x + y)

SUBJECTS = (
    *_packs(),
    *(Subject("operations", name, formulas, reductions.SUM) for name, formulas in NETWORKS.items()),
    *_subjects(
        "sum",
        (reductions.MATMUL, _GAUSSIAN),
        (reductions.SUM, _FALLING),
        (reductions.RMATMUL, _RISING),
        (reductions.DENSE, _VECTOR),
        (reductions.DENSE, _DISTANCE),
        (random_numbers.NOISY_SUM, random_numbers.PRODUCTS),
    ),
    *_subjects(
        "softmax",
        (reductions.WEIGHTED_LOGSUMEXP, _SCALAR),
        (reductions.SOFTMAX, _SCALAR),
        (reductions.LOGSUMEXP, _VECTOR),
        (reductions.SOFTMAX, _VECTOR),
        (reductions.LOGSUMEXP, _STEEP),
    ),
    *_subjects(
        "extremes",
        (reductions.MIN_ARGMIN, _VECTOR),
        (reductions.MAX, _SCALAR),
        (reductions.MIN, _DISTANCE),
        (reductions.ARGMIN, _SCALAR),
        (reductions.ARGMAX, _VECTOR),
        # No integer is infinite, so the extreme of no integers is left undefined.
        (replace(reductions.MAX_ARGMAX, fewest=1), _INTEGER),
    ),
    *_subjects(
        "Kmin",
        (reductions.KMIN_ARGKMIN, _VECTOR),
        (reductions.KMIN, _DISTANCE),
        (reductions.ARGKMIN, _SCALAR),
        (reductions.NEAREST, _INTEGER),
        (reductions.KMAX_ARGKMAX, _SCALAR),
    ),
    *_subjects("sum", *whole_matrix.PAIRINGS),
    *_subjects("wide", *((reductions.SUM, formula) for formula in _WIDE), (reductions.MAX_ARGMAX, _WIDE_EXACT)),
    *_subjects("tables", (reductions.SUM, memory.TABLES[0]), (reductions.LOGSUMEXP, memory.TABLES[1])),
    *_subjects("tables", (reductions.SUM, memory.TABLES[2])),
    Subject("operations", "float16 and bfloat16 arrays", memory.HALVES, reductions.SUM),
    *_subjects("placement", *((reductions.SUM, formula) for formula in (memory.PER_POINT, *memory.PLACED))),
    *_subjects(
        "blocks",
        (sparsity.with_mask(sparsity.ranges, reductions.LOGSUMEXP), _SCALAR),
        (sparsity.with_mask(sparsity.band_or_segments, reductions.SUM), _WIDE[2]),
        (sparsity.with_mask(sparsity.radius_and_ranges, reductions.KMIN_ARGKMIN), _DISTANCE),
        (sparsity.SUM_BY_ENTRY, _GAUSSIAN),
        (reductions.SUM, sparsity.STORED),
        (sparsity.SUM_OF_PACKED, _GAUSSIAN),
    ),
    *_subjects(
        "graphs",
        (sparsity.with_mask(sparsity.graph, reductions.SOFTMAX), _FIVE_DIMENSIONS),
        (sparsity.with_mask(sparsity.graph, reductions.MAX_ARGMAX), _VECTOR),
        # torch does not differentiate twice through the making of a sparse tensor.
        (sparsity.SPARSE_PRODUCT, replace(_FIVE_DIMENSIONS, order=1, torch_only=True)),
        (sparsity.OFF_THE_EDGES, replace(_GAUSSIAN, order=1, torch_only=True)),
    ),
    *_subjects(
        "pair lists",
        (pair_lists.AT_PAIRS, _VECTOR),
        (pair_lists.NONZERO, _DISTANCE),
        (pair_lists.sparse_under(sparsity.graph), replace(_DISTANCE, order=1, torch_only=True)),
    ),
    Subject("placement", memory.LONG_PARAMETERS.name, (memory.LONG_PARAMETERS,), reductions.SUM, ((5, 7),)),
    *_subjects(skipping.FAMILY, *skipping.PAIRINGS),
)

# These test the range and the rounding of float32, so `cases.pairwise` gives their first case that dtype.
ROUNDING = tuple(subject for subject in SUBJECTS if subject.formulas[0] in (_FALLING, _STEEP, _WIDE[0]))

ONE_PASS = (*_subjects("wide", (reductions.SUM, _WIDE[0])), *_subjects("sum", (reductions.DENSE, _DISTANCE)))

# Terms of one sign and nearly one size are the worst case for a running float32 sum.
_LEVEL = Formula(
    "a million terms", (row(1, 1.1), column(1, 1.1), parameter(1, 1.1)), lambda x, y, p: x * y * p, order=1
)
_EXACT_LEVEL = Formula("many ties", (row(coarse=True), column(coarse=True)), lambda x, y: x * y, order=1)
# Few rows against many columns also get a plan of their own.
LONG = (
    Subject("long", "sum of a million terms", (_LEVEL,), reductions.SUM, ((2, 1_000_003), (300_007, 2))),
    Subject("long", "logsumexp of a million terms", (_LEVEL,), reductions.LOGSUMEXP, ((2, 1_000_003),)),
    Subject(
        "long",
        "sum over a row of many edges",
        (_LEVEL,),
        sparsity.with_mask(sparsity.graph, reductions.SUM),
        ((3, 100_003),),
    ),
    Subject("long", "Kmin_argKmin among many ties", (_EXACT_LEVEL,), reductions.KMIN_ARGKMIN, ((2, 300_007),)),
)
