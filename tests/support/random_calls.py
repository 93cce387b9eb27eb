"""A random formula, reduction, mask, batch and plan, and its comparison with dense torch."""

import math
from dataclasses import dataclass
from functools import cache
from random import Random

import numpy as np
import torch
from random_formulas import WIDTHS, Input, evaluate, kernel, random_formula
from random_masks import MASKS, graph
from torch.autograd import forward_ad

from portalazy._compiler.planning.target import PlanOverrides
from portalazy.torch import LazyTensor, Vi, Vij, Vj

SELECTIONS = ("min", "max", "Kmin", "Kmin", "Kmax")
LINEAR = ("sum", "sum", "sum", "matmul", "matmul", "mean", "dense", "diagonal")
REDUCTIONS = (*LINEAR, "logsumexp", "weighted logsumexp", "softmax", "softmax", *SELECTIONS)
SIZES = (0, 1, 2, 3, 7, 9, 16, 17, 31, 33, 47, 50, 65, 97, 128, 129, 200, 259, 530)
_MOST_VALUES = 200_000  # In a dense array.
_TOLERANCE = {torch.float32: 2e-5, torch.float64: 1e-12}
_NAMES = {torch.float32: ("float32", "complex64"), torch.float64: ("float64", "complex128")}


@dataclass(frozen=True)
class Case:
    """The choices that decide the kernel. Sizes and values, which do not, come from the seed."""

    formula: tuple
    weight: tuple | None
    reduction: str
    count: int
    is_exact: bool  # Whether its inputs are whole numbers, so that nothing rounds and ties are common.
    over_j: bool
    dtype: torch.dtype
    batch: tuple[int, ...]
    masks: tuple[str, ...]
    view: str
    order: int
    has_tangents: bool
    seed: int


def random_case(random):
    def pick(*options):
        return random.choice(options)

    reduction, weight = pick(*REDUCTIONS), None
    width = 1 if reduction == "matmul" else pick(1, pick(*WIDTHS)) if reduction in LINEAR else pick(1, 1, 1, 2, 5, 17)
    is_exact = reduction in SELECTIONS and pick(True, False)
    has_complex = not is_exact and pick(False, False, False, False, True)
    is_complex = has_complex and reduction in LINEAR
    depth = pick(0, 1) if is_exact else pick(1, 2, 0, 2, 3, 3)
    formula = random_formula(random, width, depth, is_exact, is_complex, has_complex)
    if width == 1 and pick(True, False, False):
        formula = kernel(random, is_exact)
    over_j = reduction == "matmul" or pick(True, False)
    if reduction in ("matmul", "softmax"):
        weight = Input("ij"[over_j], pick(*WIDTHS) if width == 1 else pick(width, 1), 2, has_complex)
        if reduction == "softmax" and pick(False, False, True):
            weight = random_formula(random, weight.width, 1, is_complex=has_complex)
    elif reduction == "weighted logsumexp":
        weight = ("cauchy", random_formula(random, pick(width, 1), 0))
    kinds = (*MASKS, "graph", "sparse factor", "sparse factor")
    return Case(
        formula,
        weight,
        reduction,
        pick(3, 1, 2, 8, 16, 17, 20, 32, 33, 70) if reduction.startswith("K") else 1,
        is_exact,
        over_j,
        pick(torch.float32, torch.float64),
        pick((), (), (), (3,), (2, 3), (1,), (11,)),
        tuple(pick(*kinds) for _ in range(pick(1, 0, 0, 0, 1, 1, 2))),
        pick("", "", "", "", "transposed", "sliced"),
        pick(1, 0, 1, 1, 2),
        pick(True, False, False, False),
        random.getrandbits(32),
    )


def random_plan(random, is_opencl):
    def maybe(*options):
        return random.choice([None] * len(options) + list(options))

    choices = {"lanes": maybe(1, 2, 4, 8, 16), "unroll": maybe(1, 2, 3), "tile": maybe(5, 8, 12, 32, 64)}
    choices |= {"splits": maybe(2, 3, 7), "strips": maybe(1, 2, 5), "unroll_width": maybe(1, 4, 8)}
    choices |= {"register_tile": maybe(0, 2, 3, 5), "private_bytes": maybe(0, 1000), "shortcuts": maybe(True, True)}
    if is_opencl:
        choices["lanes"] = maybe(1, 2, 4)  # Wider vectors in a large group take PoCL minutes to compile.
        choices |= {"group_size": maybe(2, 4, 32), "groups_per_block": maybe(2), "stage": maybe(True, False)}
        choices |= {"matmul_mode": random.choice([None, "plain", "plain"])}
    simple = {name: choices[name] for name in ("splits", "shortcuts", "matmul_mode") if name in choices}
    return PlanOverrides(**random.choice([choices, simple]))


class Trial:
    """A case with sizes and values. `poison` is put in one entry of some inputs.

    With `has_units`, each input has a magnitude of its own, from anywhere in the range of float32.
    """

    def __init__(self, case, number, poison=None, has_units=False):
        self.has_units = has_units
        self.case, self.random, self.poison = case, np.random.default_rng([case.seed, number]), poison
        width = max(_widest(case.formula), _widest(case.weight or 1))
        shaping = np.random.default_rng([case.seed, number // 2])  # Each size comes twice, since calls are remembered.
        sizes = [int(size) for size in shaping.choice(SIZES[3 * (number < 2) :], 2)]
        while math.prod((*case.batch, *sizes, width)) > _MOST_VALUES:
            sizes[shaping.integers(2)] //= 2
        sizes[case.over_j] += case.count * (sizes[case.over_j] < case.count and case.reduction.startswith("K"))
        self.shape = self.built = tuple(sizes)
        if case.view:
            self.built = self.shape[::-1] if case.view == "transposed" else (2 * sizes[0] + 1, sizes[1] + 3)
            self.chosen = torch.from_numpy(self.random.integers(0, sizes[1] + 3, sizes[1]))
        self.labels = [torch.from_numpy(self.random.integers(0, 3, (size, 1))) for size in self.built]
        self.arrays = {}
        self.masks = []
        for place, kind in enumerate(case.masks):
            self.masks.append(MASKS.get(kind, graph)(self.random, self._batch(place), *self.built))

    def __str__(self):
        return f"{self.shape}, poison {self.poison}"

    def _fixed(self, key, options):
        """A choice that is the same in each trial, since another would cost a compile."""
        return Random(repr((key, options, self.case.seed))).choice(options)

    def _batch(self, key):
        sizes = tuple(self._fixed((key, axis), [1, size, size]) for axis, size in enumerate(self.case.batch))
        return self._fixed(key, [sizes, sizes, sizes[1:], ()])

    def _array(self, key, shape, is_complex=False, scale=1.0):
        if key in self.arrays:
            return self.arrays[key]
        is_integer = not is_complex and key[0] in ("i", "j") and self._fixed(key, range(10)) == 0
        if self.case.is_exact or is_integer:
            values = self.random.integers(-2, 3, shape).astype(float)
        else:
            values = self.random.uniform(-scale, scale, (*shape, 2)) @ np.array([1, 1j if is_complex else 0])
        if self.has_units and not is_integer:
            values *= 2.0 ** (self.random.uniform(-1, 1) * self.random.choice([0, 30, 62, 124]))
        dtype = torch.int8 if is_integer else self.case.dtype.to_complex() if is_complex else self.case.dtype
        values = torch.tensor(values, dtype=dtype)
        may_poison = self.poison is not None and values.numel() and key[0] in ("i", "j") and not is_integer
        if may_poison and self.random.random() < 0.5:
            values.view(-1)[self.random.integers(values.numel())] = self.poison
        layouts = [
            values,
            values,
            torch.stack([values, values], -1)[..., 1],
            values.transpose(0, -1).contiguous().transpose(0, -1),
        ]
        is_wanted = self.case.order > 0 and self.poison is None and not is_integer and self._fixed(key, range(5)) > 0
        self.arrays[key] = layouts[self.random.integers(4)].detach().requires_grad_(is_wanted)
        return self.arrays[key]

    def _input(self, spec):
        if spec in self.arrays:
            return self.arrays[spec]
        rows, columns = self.built
        if spec.copy == 2:
            rows, columns = self.shape
        points = {"i": (rows,), "j": (columns,), "ij": (rows, columns), "p": (1,), "table": (3, 3)}[spec.role]
        batch = () if spec.role == "table" else self._batch(spec)
        return self._array(spec, (*batch, *points, spec.width), spec.is_complex, 1.5 / spec.width**0.25)

    def _viewed(self, matrix, is_lazy):
        if self.case.view == "transposed":
            return matrix.t() if is_lazy else matrix.transpose(-3, -2)
        if self.case.view == "sliced":
            return matrix[..., 1::2, :][..., :, self.chosen] if is_lazy else matrix[..., 1::2, self.chosen, :]
        return matrix

    def lazy(self):
        """Our result, and for a selection the indices that it chose."""
        case, one = self.case, torch.ones(1, dtype=self.case.dtype)

        def variable(spec):
            array = self._input(spec)
            if spec.role == "table":
                return array[Vi(self.labels[0]), Vj(self.labels[1])]
            if spec.role == "ij":
                return Vij(array, vector=True)
            return LazyTensor(array[..., None, :]) if spec.role == "p" else {"i": Vi, "j": Vj}[spec.role](array)

        matrix = evaluate(case.formula, variable, True)
        # A formula of one point alone would not know the other size.
        matrix = matrix * Vi(torch.ones(self.built[0], 1, dtype=torch.bool)) if matrix.ni is None else matrix
        matrix = matrix * Vj(torch.ones(self.built[1], 1, dtype=torch.bool)) if matrix.nj is None else matrix
        matrix = matrix if matrix.dtype in _NAMES[case.dtype] else matrix * one
        for place, (mask, keep) in enumerate(self.masks):
            if case.masks[place] == "sparse factor":
                values = self._array(("edges", place), (int(keep.sum()),))
                matrix = matrix * Vij(values, indices=keep.nonzero().T, shape=self.built)
            else:
                matrix = matrix.masked(mask)
        matrix = self._viewed(matrix, True)
        weight = case.weight and evaluate(case.weight, variable, True)
        weight = weight if weight is None or isinstance(case.weight, Input) else self._viewed(weight, True)
        dim = matrix.nbatchdims + case.over_j
        if case.reduction in SELECTIONS:
            name = f"{case.reduction}_arg{case.reduction}"
            return getattr(matrix, name)(dim=dim, **({"K": case.count} if name[0] == "K" else {}))
        if case.reduction == "matmul":
            return matrix @ self._input(case.weight), None
        if case.reduction in ("dense", "diagonal"):
            return getattr(matrix, case.reduction)(), None
        name = {"softmax": "sumsoftmaxweight", "weighted logsumexp": "logsumexp"}.get(case.reduction, case.reduction)
        return getattr(matrix, name)(dim=dim, **({} if weight is None else {"weight": weight})), None

    def dense(self, dtype):
        """Copies of the inputs, and then the values, the weights and the mask as (..., kept, reduced, D)."""
        copies = {}
        for key, array in self.arrays.items():
            copy = array.detach().to(dtype.to_complex() if array.is_complex() else dtype, copy=True)
            copies[key] = copy.requires_grad_(array.requires_grad)

        def variable(spec):
            array = copies[spec]
            if spec.role == "table":
                return array[self.labels[0], self.labels[1].T]
            return array if spec.role == "ij" else array.unsqueeze(-3 if spec.role == "j" else -2)

        def whole(matrix):
            return self._viewed(matrix.expand(*matrix.shape[:-3], *self.built, -1), False)

        matrix, kept = evaluate(self.case.formula, variable, False), torch.ones(*self.built, 1, dtype=torch.bool)
        for place, (_, keep) in enumerate(self.masks):
            if self.case.masks[place] == "sparse factor":
                stored = torch.zeros(self.built, dtype=dtype).masked_scatter(keep, copies["edges", place])
                matrix = (matrix * stored[..., None]).where(keep[..., None], 0)
            if self.case.masks[place] != "sparse factor" or self.case.reduction == "matmul":  # It annihilates b too.
                kept = kept & keep[..., None]
        weight = evaluate(self.case.weight, variable, False) if self.case.weight else torch.ones(1, 1, 1, dtype=dtype)
        weight = weight if self.case.weight is None or isinstance(self.case.weight, Input) else whole(weight)
        parts = torch.broadcast_tensors(whole(matrix), weight, whole(kept))
        is_turned = not self.case.over_j and self.case.reduction not in ("dense", "diagonal")
        return [copy for copy in copies.values() if copy.requires_grad], *(
            part.transpose(-3, -2) if is_turned else part for part in parts
        )


def _widest(tree):
    if isinstance(tree, Input):
        return tree.width
    return tree if isinstance(tree, int) else max(map(_widest, tree[1:]))


def _reduced(case, values, weights, kept):
    """The dense reference of a reduction that is no selection."""
    if case.reduction in ("dense", "diagonal"):
        present = values.where(kept, 0)
        return present.squeeze(-1) if case.reduction == "dense" else present.diagonal(0, -3, -2).mT
    if case.reduction in LINEAR:
        total = (values * weights if case.weight else values).where(kept, 0).sum(-2)
        is_masked = set(case.masks) - {"sparse factor"}
        return total / kept.sum(-2).clamp(min=bool(is_masked)) if case.reduction == "mean" else total
    is_empty, values = ~kept.any(-2), values.real.where(kept, -math.inf)
    top = torch.cat([values.detach(), values.new_full((*values.shape[:-2], 1, values.shape[-1]), -math.inf)], -2)
    top = top.amax(-2).nan_to_num(0, 0, 0)
    terms = (values - top[..., None, :]).exp()
    total = (terms * weights).where(kept, 0).sum(-2)
    if case.reduction == "softmax":
        return total / terms.sum(-2).where(~is_empty, 1)
    return (total.where(~is_empty, 1).log() + top).where(~is_empty, -math.inf)


def _ranking(case, values, kept):
    """The best columns, (..., kept, K, D), with -1 where too few are left."""
    keys = values.detach()
    if case.reduction == "min":
        keys, order = -keys, True
    else:
        order = case.reduction != "Kmin"
    columns = keys.argsort(dim=-2, descending=order, stable=True)
    columns = columns.gather(-2, (~kept).gather(-2, columns).byte().argsort(dim=-2, stable=True))
    columns = columns.where(kept.gather(-2, columns), -1)
    return torch.cat([columns, columns.new_full((*columns.shape[:-2], 1, columns.shape[-1]), -1)], -2)[
        ..., : case.count, :
    ]


def _at(case, values, columns):
    worst = math.inf if "min" in case.reduction else -math.inf
    padded = torch.cat([values, values.new_full((*values.shape[:-2], 1, values.shape[-1]), worst)], -2)
    return padded.gather(-2, columns.where(columns >= 0, values.shape[-2]))


@cache
def _cotangent(shape):
    return torch.from_numpy(np.random.default_rng(0).uniform(0.5, 1, shape))


def _loss(outputs):
    parts = [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in outputs]
    return sum((part.where(part.isfinite(), 0) * _cotangent(part.shape).to(part.dtype)).sum() for part in parts)


def _derivatives(result, inputs, order):
    """The result, then the gradients of a weighted sum of it, then those of a weighted sum of these."""
    found, outputs = [result], [result]
    for left in reversed(range(order)):
        loss = _loss(outputs)
        outputs = [torch.zeros_like(each) for each in inputs]
        if loss.requires_grad:
            outputs = torch.autograd.grad(loss, inputs, create_graph=left > 0, materialize_grads=True)
        found += outputs
    return [each.detach().resolve_conj() for each in found]


def _assert_close(name, found, expected, rough):
    """Compare with the float64 reference.

    `rough` is torch's float32 result, which shows how ill-conditioned the case is.
    """
    assert (found.shape, found.is_complex()) == (expected.shape, expected.is_complex()), name
    precision, finite = found.dtype.to_real(), expected.isfinite()
    if found.is_complex():
        assert torch.equal(found.isfinite(), finite), name
    else:
        special = (each.double().where(~each.isfinite(), 0) for each in (found, expected))
        torch.testing.assert_close(*special, equal_nan=True, msg=lambda text: f"{name}: {text}")
    if finite.any():
        noise = (rough - expected)[finite].abs().max() * torch.finfo(precision).eps / torch.finfo(torch.float32).eps
        allowed = _TOLERANCE[precision] * expected[finite].abs().max().clamp(min=1) + 16 * noise.nan_to_num(0, 0)
        error = (found - expected)[finite].abs().max()
        assert error <= allowed, f"{name}: off by {error:.3g}, where {allowed:.3g} is allowed"


def check(trial, run=Trial.lazy):
    """Assert that a trial's values, indices and derivatives agree with dense torch."""
    case, (result, winners) = trial.case, run(trial)
    assert result.dtype.to_real() == case.dtype
    wanted = {key: array for key, array in trial.arrays.items() if array.requires_grad}
    order = case.order * bool(wanted)
    references, rankings = [], []
    for dtype in (torch.float64, torch.float32):
        inputs, values, weights, kept = trial.dense(dtype)
        if winners is None:
            references.append(_derivatives(_reduced(case, values, weights, kept), inputs, order))
            continue
        # Values that differ by rounding may come in either order, so the gradient is that of the winners found.
        best = _ranking(case, values, kept)
        assert winners.shape == best.squeeze(-1 if case.reduction[0] == "K" else -2).shape, str(trial)
        columns = winners.reshape(best.shape)
        assert torch.equal(columns, best) if case.is_exact else torch.equal(columns < 0, best < 0), f"{trial}: winners"
        ordered = columns.sort(-2).values
        assert ((ordered.diff(dim=-2) > 0) | (ordered[..., 1:, :] < 0)).all(), f"{trial}: a winner comes twice"
        assert _at(case, kept.double(), columns).all(), f"{trial}: a winner is absent"
        rankings.append(_at(case, values.detach(), best).reshape(result.shape))
        references.append(_derivatives(_at(case, values, columns).reshape(result.shape), inputs, order))
    if rankings:
        _assert_close(f"{trial}: the best values", result.detach(), *rankings)
    names = ["values", *(f"derivative {level + 1} in {key}" for level in range(order) for key in wanted)]
    for name, *sides in zip(names, _derivatives(result, list(wanted.values()), order), *references, strict=True):
        _assert_close(f"{trial}: {name}", *sides)
    if case.has_tangents and order:
        _check_tangents(trial, wanted, *(each[1 : 1 + len(wanted)] for each in references))


def check_in_units(trial):
    """Each result that dense torch has right in float32 must be right, relative to its own size."""
    case, (result, _) = trial.case, trial.lazy()
    wanted = [array for array in trial.arrays.values() if array.requires_grad]
    order, references = min(case.order, len(wanted), 1), []
    for dtype in (torch.float64, torch.float32):
        inputs, *parts = trial.dense(dtype)
        references.append(_derivatives(_reduced(case, *parts), inputs, order))
    for number, (found, exact, rough) in enumerate(zip(_derivatives(result, wanted, order), *references, strict=True)):
        size = exact.norm()
        if not (rough - exact).norm() <= 1e-6 * size:
            if not number:
                return  # Its gradients could be right only by chance.
        elif 2.0**-110 < size < 2.0**120:
            error = (found - exact).norm() / size
            assert error < 1e-4, f"{trial}: in units, result {number} is off by {error:.3g}"


def _check_tangents(trial, wanted, gradients, rough):
    """Assert that forward mode gives the dot product of a random direction with the gradients."""
    directions = [torch.randn_like(array) for array in wanted.values()]
    with forward_ad.dual_level():
        for (key, array), direction in zip(wanted.items(), directions, strict=True):
            trial.arrays[key] = forward_ad.make_dual(array.detach(), direction)
        found = forward_ad.unpack_dual(_loss([trial.lazy()[0]])).tangent
    terms, rough = (
        torch.cat(
            [(gradient.conj() * direction).real.flatten() for gradient, direction in zip(each, directions, strict=True)]
        )
        for each in (gradients, rough)
    )
    if found is not None or terms.any():
        size = terms.abs().sum().clamp(min=1)
        _assert_close(f"{trial}: the tangent", found / size.item(), terms.sum() / size, rough.sum() / size)
