"""Plans in which a GPU's group computes long sums a tile at a time: in registers, or on tensor cores.

The gradient of a sum of exponentials needs its `rounded` value with the forward kernel's bits. Register tiles have
those of a plain loop, and tensor cores do not. So whether they compute part of such a value follows from that value and
the device alone, and never from the kernel's size or a forced choice.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from portalazy._compiler.analysis import bilinear, matmul
from portalazy._compiler.analysis.bilinear import Bilinear, MatrixProduct
from portalazy._compiler.analysis.matmul import GPU_RULES
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.domains import Walk
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, ROW, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import planner
from portalazy._compiler.planning.dialect import Dialect
from portalazy._compiler.planning.placement import Placement
from portalazy._compiler.planning.planner import Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides

TILE = 32  # Columns, and the rows of a warp.
SPAN = 64  # The entries of each column that are in local memory at once.
PADDING = 4  # After each line in local memory. A fragment's 32 words then lie in 32 banks.
STAGED_LENGTH = SPAN * (TILE + PADDING)
_ROWS = (128, 64, 32)
_SPARE_BYTES = 2048  # For sums over the rows, and short inputs.
_MANY_REGISTERS = 255


class WideSum(NamedTuple):
    products: tuple[MatrixProduct, ...]  # For tensor cores.
    rest: Node | None  # For register tiles.

    @property
    def terms(self) -> list[Node]:
        return [product.term for product in self.products] + ([self.rest] if self.rest else [])


@dataclass(frozen=True, kw_only=True)
class TiledPlan(Plan):
    dtype: DType
    local_buffers: (
        int  # Tiles in local memory with a value for each pair: first a contraction's, then a wide sum's weight.
    )
    contractions: Mapping[Node, Bilinear | None]  # Those that have a form run on tensor cores.
    sums: Mapping[Node, WideSum]
    resident: frozenset[Node]  # The terms whose sums, and the contractions whose rows, stay in registers.
    tf32: bool
    is_written_out: bool  # Whether loops over registers are unrolled in the text. Intel's compiler ignores a pragma.

    @property
    def uses_tensor_cores(self) -> bool:
        return any(self.contractions.values()) or any(each.products for each in self.sums.values())

    @property
    def summary(self) -> str:
        forms, sums = self.contractions.values(), self.sums.values()
        on_cores = sum(map(bool, forms)) + sum(len(each.products) for each in sums)
        in_registers = len(forms) + sum(len(each.terms) for each in sums) - on_cores
        return f"long sums: {on_cores} on tensor cores{' in TF32' * self.tf32}, {in_registers} in register tiles"


def plan(
    program: Program,
    limits: Limits,
    overrides: PlanOverrides,
    walk: Walk,
    height: int,
    sizes: Mapping[int, int],
    dialect: Dialect,
) -> Plan:
    """As `planner.plan`, with tiles where they are asked for and of use."""
    mode = overrides.tiles or limits.tiles
    is_asked = limits.is_gpu and walk != "edges" and (mode != "off" or limits.tiles == "tensor")
    tiled = _tiled(program, limits, overrides, walk, height, sizes, mode, dialect) if is_asked else None
    return tiled or planner.plan(program, limits, overrides, walk, height, sizes)


def _selects(program: Program) -> bool:
    return any(fold.monoid.names_columns for fold in program.folds)


def _forms(program: Program, limits: Limits, is_allowed: bool) -> tuple[dict[Node, Bilinear | None], list[Node]]:
    """Every contraction with its form for tensor cores, and first those that must have it in every kernel."""
    deciding = bilinear.error_sensitive(program.conditions, program.nodes)
    if _selects(program):  # Only a filter's scores, whose winners the formula ranks again.
        deciding |= set(program.nodes) - {node.args[0] for node in program.nodes if node.op == "estimate"}
    forms = {
        node: bilinear.form_of(node) if is_allowed and node not in deciding else None
        for node in program.nodes
        if matmul.is_contraction(node, GPU_RULES)
    }
    pinned: dict[Node, Bilinear | None] = {}
    for value in program.nodes:
        if value.op == "rounded":
            under = graph.walk([value])
            inside = [node for node in under if node in forms]
            forms |= dict.fromkeys(inside)
            if limits.tensor_cores and limits.tiles == "tensor":
                deciding = bilinear.error_sensitive(program.conditions, under)
                able = [(node, bilinear.form_of(node)) for node in inside if node not in deciding]
                # A derivative may be cut otherwise than its value was, and each piece would have a centre of its own.
                pinned.update((node, form._replace(is_centred=limits.is_whole)) for node, form in able if form)
    return pinned | forms | pinned, list(pinned)


def _wide_sums(program: Program, forms: Mapping[Node, Bilinear | None], is_allowed: bool) -> dict[Node, WideSum]:
    # A difference is multiplied out only beside its distance, which tells whether the points are far enough apart.
    guarded = {form.difference for form in forms.values() if form}
    found = {}
    for fold in program.folds:
        for term in fold.monoid.terms(fold.values) if fold.keeps != COLUMN else ():
            if term.width > GPU_RULES.least_width and matmul.is_wide_sum(term, GPU_RULES):
                products, rest = bilinear.products(term) if is_allowed else ([], term)
                is_safe = all(product.vector.axes == COLUMN or product.vector in guarded for product in products)
                found[term] = WideSum(tuple(products), rest) if is_safe else WideSum((), term)
    return found


def _held(program: Program, sums: Mapping[Node, WideSum]) -> int:
    """The slots that the sums need. One node stands for the exponentials of every fold."""
    scalars = {
        scalar for each in sums.values() for term in each.terms for scalar in matmul.column_scalars(term, GPU_RULES)
    }
    softmaxes = [
        fold for fold in program.folds if fold.monoid.exponentiates and sums.keys() & fold.monoid.terms(fold.values)
    ]
    return sum(scalar.op != "term" for scalar in scalars) + len(softmaxes)


def _local_bytes(slots: int, rows: int, dtype: DType, terms: int) -> int:
    for_cores = (terms + 1) * rows + TILE if terms else 0  # The terms of single rows and columns, and the rows' scales.
    return (slots * TILE * (rows + PADDING) + STAGED_LENGTH + for_cores) * dtype.size


def _tiled(
    program: Program,
    limits: Limits,
    overrides: PlanOverrides,
    walk: Walk,
    height: int,
    sizes: Mapping[int, int],
    mode: str,
    dialect: Dialect,
) -> TiledPlan | None:
    is_allowed = limits.tensor_cores and mode == "tensor"
    forms, pinned = _forms(program, limits, is_allowed)
    if not pinned and (mode == "off" or 0 < height < TILE or (overrides.group_size or TILE) < TILE):
        return None
    sums = _wide_sums(program, forms, is_allowed)
    if not (forms or sums):
        return None
    dtype = next(iter(forms | sums)).dtype
    forms = {node: form for node, form in forms.items() if node.dtype == dtype}
    sums = {term: each for term, each in sums.items() if term.dtype == dtype}
    has_cores = any(forms.values()) or any(each.products for each in sums.values())
    terms = has_cores and max(1, sum(form.kind != "dot" for form in forms.values() if form))

    def room(rows: int) -> int:
        counts = range(1, 1 + max(len(forms), _held(program, sums), 1))
        return sum(_local_bytes(count, rows, dtype, terms) + _SPARE_BYTES <= limits.local_bytes for count in counts)

    asked = (overrides.group_size or _ROWS[0]) * (overrides.unroll or 1)
    tallest = max(TILE, min(height or asked, asked, limits.max_group_size))
    heights = [rows for rows in _ROWS if rows <= tallest]
    rows = max(heights, key=room)
    slots = room(rows)
    if not slots or limits.max_group_size < TILE:
        return None
    if len(forms) > slots:
        forms = dict(list(forms.items())[: max(slots, len(pinned))])
        sums = {term: each for term, each in _wide_sums(program, forms, is_allowed).items() if term.dtype == dtype}
    while _held(program, sums) > slots:
        sums.popitem()

    # A second row uses each value from local memory twice. On tensor cores a fragment does that.
    words, budget = dtype.size // 4, (limits.registers + 1) // 2  # The rest is for a tile's own values.
    wanted = sum(term.width for each in sums.values() for term in each.terms) * words
    state = sum(field.slots * fold.channels for fold in program.folds for field in fold.state if fold.keeps == ROW)
    state = 0 if sums else state * words
    fits_twice = words == 1 and 2 * max(wanted, state) <= budget and dialect.is_nvidia_only
    unroll = 1 if has_cores or rows == TILE else min(2, overrides.unroll or 1 + fits_twice)
    local_bytes = limits.local_bytes - _local_bytes(slots, rows, dtype, terms)
    shape = PlanOverrides(
        lanes=1,
        unroll=unroll,
        group_size=rows // unroll,
        groups_per_block=1,
        tile=TILE,
        stage=overrides.stage,
        register_tile=0,
    )
    shape = replace(shape, private_bytes=overrides.private_bytes)
    base = planner.plan(program, replace(limits, local_bytes=local_bytes), shape, walk, height, sizes)
    if base.refusal and not pinned:
        return None
    base = replace(base, placements={leaf: _placed(leaf, place) for leaf, place in base.placements.items()})
    base = replace(base, registers=0, column_block=0, may_retry=False)  # `resident` says what stays in them.
    return TiledPlan(
        **{field.name: getattr(base, field.name) for field in fields(Plan)},
        dtype=dtype,
        local_buffers=slots,
        contractions=forms,
        sums=sums,
        resident=_resident(forms, sums, budget // (unroll * words)),
        is_written_out=limits.registers < _MANY_REGISTERS,
        tf32=limits.tf32 and not _selects(program),
    )


def _placed(leaf: Node, planned: Placement) -> Placement:
    if leaf.axes == COLUMN and leaf.width >= GPU_RULES.least_width and not leaf.attr.placement:
        return Placement("global", f"the group stages {SPAN} entries of a tile of columns at a time")
    return planned


def padded(width: int, unit: int) -> int:
    return -(-width // unit) * unit


def half_type(form: Bilinear) -> str | None:
    """The type of both factors, if tensor cores can take them two to a word, as they are stored."""
    first, second = map(bilinear.stored_half, (form.first, form.second))
    is_alike = first and second and first.attr.storage == second.attr.storage and form.kind == "dot"
    return first.attr.storage if first and is_alike else None


def words_of(form: Bilinear) -> int:
    return -(-form.first.width // 2) if half_type(form) else form.first.width


def _resident(forms: Mapping[Node, Bilinear | None], sums: Mapping[Node, WideSum], budget: int) -> frozenset[Node]:
    """Sums come first, since they are both read and written for each tile."""
    wishes = [(term, padded(term.width, TILE), 0) for each in sums.values() for term in each.terms]
    # A row's words are split where they are used, which takes registers too.
    wishes += [(node, padded(words_of(form), 8), TILE) for node, form in forms.items() if form]
    granted = set()
    for node, words, beside in wishes:
        if words + beside <= budget:
            granted.add(node)
            budget -= words
    return frozenset(granted)
