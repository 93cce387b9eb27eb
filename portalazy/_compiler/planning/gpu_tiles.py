"""Plans in which a GPU's group computes long sums a tile at a time, in register tiles or on tensor cores.

The gradient of a sum of exponentials computes its argument (a `rounded` node) again, and needs the forward kernel's
bits. Register tiles give the bits of a plain loop, but tensor cores do not. So whether tensor cores compute a
contraction inside such a node depends only on that node, the device and the call's Policy, and never on the kernel's
size or on an override. Such a contraction is called pinned. The runtime keeps it from a walk of a tree, which has no
tensor cores, and from any new order of the points that would move its centre.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from portalazy._compiler.analysis import bilinear, matmul
from portalazy._compiler.analysis.bilinear import Bilinear, MatrixProduct
from portalazy._compiler.analysis.matmul import GPU_RULES
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, PAIR, ROW, UNIFORM, Node
from portalazy._compiler.ir.program import Program
from portalazy._compiler.planning import loops
from portalazy._compiler.planning.loops import CallShape
from portalazy._compiler.planning.placement import Placement
from portalazy._compiler.planning.plan import Plan
from portalazy._compiler.planning.target import Limits, PlanOverrides, Policy, Target

TILE = 32  # The columns in a tile, and the rows of a warp.
SPAN = 64  # The entries of each column that are in local memory at once.
PADDING = 4  # Words after each line in local memory, which put a fragment's 32 words in 32 different banks.
STAGED_LENGTH = SPAN * (TILE + PADDING)
_ROWS = (128, 64, 32)
_SPARE_BYTES = 2048  # Local memory that is left for sums over the rows, and short inputs.
_MANY_REGISTERS = 255
# For a tile's own sums and factors, for addresses, and for the formula. Tensor cores and AMD's compiler need 32 more.
_TILE_REGISTERS = 99
_LEAN_SAVING = 20  # With one row of float32 and no tensor cores, NVIDIA's compiler needs this many fewer.
_COLUMNS_AT_ONCE, _MOST_UNROLLED_NODES = 4, 24  # In a column loop.
_MOST_WRITTEN_OUT = 128  # Entries of a contraction whose rows are in registers.


class WideSum(NamedTuple):
    """The term of a wide sum, split into parts that add up to it."""

    products: tuple[MatrixProduct, ...]  # For tensor cores.
    rest: Node | None  # For register tiles.

    @property
    def terms(self) -> list[Node]:
        return [product.term for product in self.products] + ([self.rest] if self.rest else [])


class _Shares(NamedTuple):
    resident: frozenset[Node]
    local_words: dict[Node, int]
    free: int  # The registers that are left, beside those for a tile's own values.


@dataclass(frozen=True, kw_only=True)
class TiledPlan(Plan):
    """A Plan that also says which long sums are computed in tiles, and how."""

    dtype: DType
    # Buffers in local memory with a value for each pair of a tile. Each holds a contraction's results before the column
    # loop, and the weights of a wide sum after it.
    local_buffers: int
    contractions: Mapping[Node, Bilinear | None]  # Those that have a form run on tensor cores.
    sums: Mapping[Node, WideSum]
    resident: frozenset[Node]  # The terms whose sums, and the contractions whose rows, stay in registers.
    local_words: Mapping[Node, int]  # The last words of such a row that are in local memory, for lack of registers.
    shared: frozenset[Node]  # Those for which neighbours share their rows; see matmul/gpu_neighbours.py.
    fetched_words: int  # The most values that a work-item fetches ahead of staging them; see matmul/staging.py.
    fetches_during_products: bool  # Whether those can stay in registers while a contraction is computed.
    has_pinned: bool  # Whether some contraction is pinned, so that no other plan would give its bits.
    tf32: bool
    is_written_out: bool  # Whether loops over registers are unrolled in the text. Intel's compiler ignores a pragma.

    @property
    def uses_tensor_cores(self) -> bool:
        return any(self.contractions.values()) or any(each.products for each in self.sums.values())

    @property
    def multiply_adds(self) -> int:
        return sum(node.args[0].width for node in self.contractions) + sum(term.width for term in self.sums)

    @property
    def summary(self) -> str:
        forms, sums = self.contractions.values(), self.sums.values()
        on_cores = sum(map(bool, forms)) + sum(len(each.products) for each in sums)
        in_registers = len(forms) + sum(len(each.terms) for each in sums) - on_cores
        return f"long sums: {on_cores} on tensor cores{' in TF32' * self.tf32}, {in_registers} in register tiles"


def _selects(program: Program) -> bool:
    """Whether the Program picks columns, as `argmin` does. Tensor cores must not decide which."""
    return any(fold.monoid.names_columns for fold in program.folds)


def _bit_exact(program: Program) -> set[Node]:
    """The nodes that need a plain loop's bits, unless pinned: those decide something, or a gradient recomputes them."""
    found = bilinear.error_sensitive(program.conditions, program.nodes)
    if _selects(program):  # Only a prefilter's scores are free, since their winners are ranked again.
        found |= set(program.nodes) - {node.args[0] for node in program.nodes if node.op == "estimate"}
    return found.union(graph.walk([node for node in program.nodes if node.op == "rounded"]))


def may_pin(limits: Limits, policy: Policy) -> bool:
    return limits.tensor_cores and policy.matmul_mode == "tensor"


def pinned_forms(program: Program, policy: Policy) -> dict[Node, Bilinear]:
    """The contractions that are pinned wherever `may_pin` holds, each with its form."""
    found = {}
    for value in program.nodes:
        if value.op == "rounded":
            under = graph.walk([value])
            sensitive = bilinear.error_sensitive(program.conditions, under)
            for node in under:
                is_free = matmul.is_contraction(node, GPU_RULES) and node not in sensitive
                if is_free and (form := bilinear.form_of(node)):
                    # A derivative may be cut into other chunks than its value, and each would have its own centre.
                    found[node] = form._replace(is_centred=policy.is_never_cut)
    return found


def _forms(program: Program, pinned: Mapping[Node, Bilinear], may_use_cores: bool) -> dict[Node, Bilinear | None]:
    """Each contraction with its form for tensor cores or None, the pinned ones first."""
    plain = _bit_exact(program)
    others = {
        node: bilinear.form_of(node) if may_use_cores and node not in plain else None
        for node in program.nodes
        if matmul.is_contraction(node, GPU_RULES) and node not in pinned
    }
    return {**pinned, **others}


def _wide_sums(program: Program, forms: Mapping[Node, Bilinear | None], may_use_cores: bool) -> dict[Node, WideSum]:
    # A difference is multiplied out only beside its distance, which tells whether the points are far enough apart.
    guarded = {form.difference for form in forms.values() if form}
    found = {}
    for fold in program.folds:
        for term in fold.monoid.terms(fold.values) if fold.keeps != COLUMN else ():
            if term.width > GPU_RULES.least_width and matmul.is_wide_sum(term, GPU_RULES):
                products, rest = bilinear.products(term) if may_use_cores else ([], term)
                is_safe = all(product.vector.axes == COLUMN or product.vector in guarded for product in products)
                found[term] = WideSum(tuple(products), rest) if is_safe else WideSum((), term)
    return found


def _buffers_for_sums(program: Program, sums: Mapping[Node, WideSum]) -> int:
    """The local buffers that the wide sums need. Every softmax needs its own, though one node stands for them all."""
    scalars = {
        scalar for each in sums.values() for term in each.terms for scalar in matmul.column_scalars(term, GPU_RULES)
    }
    softmaxes = [
        fold for fold in program.folds if fold.monoid.exponentiates and sums.keys() & fold.monoid.terms(fold.values)
    ]
    return sum(scalar.op != "term" for scalar in scalars) + len(softmaxes)


def _shared(program: Program, contractions: Iterable[Node], sums: Iterable[Node]) -> frozenset[Node]:
    """The contractions, and the terms of wide sums, that a work-item can compute in part for its neighbours' rows."""
    # Sharing a contraction changes the order of its terms.
    in_order = _bit_exact(program)

    def own_leaves(term: Node) -> list[Node]:
        """Those that a work-item has for its own row only, or can read only at an index that is a constant."""
        leaves = matmul.leaves(term, GPU_RULES)
        return [leaf for leaf in leaves if leaf.axes == ROW or (leaf.axes == UNIFORM and leaf.width > 1)]

    def can_be_split(term: Node) -> bool:
        is_loaded = (
            leaf.axes == ROW and leaf.width > 1 and matmul.is_computed_from_inputs(leaf) for leaf in own_leaves(term)
        )
        return term.width % 2 == 0 and all(is_loaded)

    return frozenset(
        [node for node in contractions if node not in in_order and can_be_split(node.args[0])]
        + [term for term in sums if matmul.staged_for_sum(term) and not own_leaves(term)]
    )


def _is_product(term: Node) -> bool:
    return term.op == "mul" and all(map(GPU_RULES.is_leaf, term.args))


def _has_short_column_loop(program: Program, contractions: Iterable[Node], sums: Mapping[Node, WideSum]) -> bool:
    """Whether the tiles leave only a few scalar operations for each pair, beside which the loop's own steps count."""
    scalars = [scalar for term in sums for scalar in matmul.column_scalars(term, GPU_RULES)]
    tiled = {*contractions, *sums}
    left = graph.walk([*program.roots, *scalars], lambda node: node.axes == PAIR and node not in tiled)
    is_small = all(node.width == 1 and node.op != "reduce" for node in left) and len(left) <= _MOST_UNROLLED_NODES
    has_only_rows = all(fold.keeps == ROW for fold in program.folds) and not program.scatters
    return is_small and has_only_rows


def _local_bytes(buffers: int, rows: int, dtype: DType, terms: int) -> int:
    # Tensor cores also need the terms that belong to a single row or column, and each row's scale.
    for_cores = (terms + 1) * rows + TILE if terms else 0
    return (buffers * TILE * (rows + PADDING) + STAGED_LENGTH + for_cores) * dtype.size


def plan(program: Program, target: Target, policy: Policy, shape: CallShape) -> TiledPlan | None:
    """Return a plan that computes long sums in tiles.

    It is None if tiles are not asked for, if no sum suits them, or if they do not fit the device.
    """
    limits, overrides, height = target.limits, target.overrides, shape.height
    mode = overrides.matmul_mode or policy.matmul_mode
    if not limits.is_gpu or shape.walk == "edges" or (mode == "off" and policy.matmul_mode != "tensor"):
        return None
    may_use_cores = limits.tensor_cores and mode == "tensor"
    pinned = pinned_forms(program, policy) if may_pin(limits, policy) else {}
    forms = _forms(program, pinned, may_use_cores)
    if not pinned and (mode == "off" or 0 < height < TILE or (overrides.group_size or TILE) < TILE):
        return None
    sums = _wide_sums(program, forms, may_use_cores)
    if not (forms or sums):
        return None
    dtype = next(iter(forms | sums)).dtype
    forms = {node: form for node, form in forms.items() if node.dtype == dtype}
    sums = {term: each for term, each in sums.items() if term.dtype == dtype}
    has_cores = any(forms.values()) or any(each.products for each in sums.values())
    terms = has_cores and max(1, sum(form.kind != "dot" for form in forms.values() if form))

    def room(rows: int) -> int:
        """The local buffers that fit for a group of this many rows, up to the number that is wanted."""
        counts = range(1, 1 + max(len(forms), _buffers_for_sums(program, sums), 1))
        return sum(_local_bytes(count, rows, dtype, terms) + _SPARE_BYTES <= limits.local_bytes for count in counts)

    asked = (overrides.group_size or _ROWS[0]) * (overrides.unroll or 1)
    tallest = max(TILE, min(height or asked, asked, limits.max_group_size))
    heights = [rows for rows in _ROWS if rows <= tallest]
    rows = max(heights, key=room)
    buffers = room(rows)
    if not buffers or limits.max_group_size < TILE:
        return None
    if len(forms) > buffers:
        forms = dict(list(forms.items())[: max(buffers, len(pinned))])
        sums = {term: each for term, each in _wide_sums(program, forms, may_use_cores).items() if term.dtype == dtype}
    while _buffers_for_sums(program, sums) > buffers:
        sums.popitem()

    # With two rows, a work-item uses each value from local memory twice. Tensor cores get that from their fragments.
    words, budget = dtype.size // 4, (limits.registers + 1) // 2  # The rest is for a tile's own values.
    wanted = sum(term.width for each in sums.values() for term in each.terms) * words
    state = sum(field.slots * fold.channels for fold in program.folds for field in fold.state if fold.keeps == ROW)
    state = 0 if sums else state * words
    fits_twice = words == 1 and 2 * max(wanted, state) <= budget and target.dialect.is_nvidia_only
    unroll = 1 if has_cores or rows == TILE else min(2, overrides.unroll or 1 + fits_twice)
    local_bytes = limits.local_bytes - _local_bytes(buffers, rows, dtype, terms)
    # An input that the user has placed comes before the rows.
    is_placed = any(leaf.attr.placement == "local" for leaf in program.inputs)
    spare_words = 0 if is_placed else (local_bytes - _SPARE_BYTES) // (4 * rows)
    shares = {count: _share_registers(forms, sums, target, count, state, spare_words) for count in (1, unroll)}
    # A second row must not push the rows off the chip. Beside differences, NVIDIA's assembler would spill it.
    has_differences = any(not _is_product(node.args[0]) for node in shares[unroll].resident.intersection(forms))
    if not overrides.unroll and (shares[1].resident > shares[unroll].resident or has_differences):
        unroll = 1
    resident, local_words, free = shares[unroll]
    is_lean = target.dialect.is_nvidia_only and unroll == words == 1 and not has_cores
    shared = _shared(program, resident.intersection(forms), sums) if is_lean else frozenset()
    # Neighbours that share a wide sum also publish each row's scale and its mask.
    local_bytes -= 4 * rows * (sum(local_words.values()) + (0 if shared.isdisjoint(sums) else 2))
    group = PlanOverrides(lanes=1, unroll=unroll, group_size=rows // unroll, groups_per_block=1, tile=TILE)
    group = replace(group, register_tile=0, stage=overrides.stage, private_bytes=overrides.private_bytes)
    base = loops.plan(program, replace(limits, local_bytes=local_bytes), group, shape)
    if base.refusal and not pinned:
        return None
    base = replace(base, placements={leaf: _placement(leaf, place) for leaf, place in base.placements.items()})
    base = replace(base, registers=0, column_block=0, may_retry=False)  # `resident` says what stays in them.
    if is_lean and state <= TILE and _has_short_column_loop(program, forms, sums):
        base = replace(base, column_unroll=_COLUMNS_AT_ONCE)
    share = TILE * SPAN * unroll // rows
    # Outside the products, fetched columns can have the registers of a tile's own values.
    staged_terms = len(forms) + sum(len(each.terms) for each in sums.values())
    fetches = limits.registers >= _MANY_REGISTERS and share * words * max(1, staged_terms - 1) <= free + TILE
    return TiledPlan(
        **{field.name: getattr(base, field.name) for field in fields(Plan)},
        dtype=dtype,
        local_buffers=buffers,
        contractions=forms,
        sums=sums,
        resident=resident,
        local_words=local_words,
        shared=shared,
        fetched_words=share if fetches else 0,
        fetches_during_products=share * words * staged_terms <= free + (_LEAN_SAVING if is_lean else -TILE),
        is_written_out=limits.registers < _MANY_REGISTERS,
        has_pinned=bool(pinned),
        tf32=policy.tf32 and not _selects(program),
    )


def _placement(leaf: Node, planned: Placement) -> Placement:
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
    """The words in one row of a factor."""
    return -(-form.first.width // 2) if half_type(form) else form.first.width


def _share_registers(
    forms: Mapping[Node, Bilinear | None],
    sums: Mapping[Node, WideSum],
    target: Target,
    unroll: int,
    state: int,
    local_words: int,
) -> _Shares:
    """Choose what stays on the chip. One row's monoids take `state` words, and it may have `local_words` for itself.

    Sums come first, since each tile both reads and writes them, and may take half of the registers. Rows follow.
    """
    registers = target.limits.registers
    half, resident, taken = (registers + 1) // 2, set(), 0
    for term in (term for each in sums.values() for term in each.terms):
        if taken + (words := padded(term.width, TILE) * unroll * term.dtype.size // 4) <= half:
            resident.add(term)
            taken += words
    has_cores = any(forms.values()) or any(each.products for each in sums.values())
    reserved = _TILE_REGISTERS + TILE * (has_cores or not target.dialect.is_nvidia_only)
    room = registers - reserved if registers >= _MANY_REGISTERS else half - TILE
    free, in_local = room - taken - state * unroll, {}
    for node, form in forms.items():
        entries = sum(vector.width for vector in matmul.row_vectors(node.args[0], GPU_RULES))
        words = padded(words_of(form), 8) if form else entries * unroll * node.dtype.size // 4
        if form and 0 < (excess := padded(words - free, 8)) <= min(local_words, words - 8):
            in_local[node], words, local_words = excess, words - excess, local_words - excess
        if 0 < words <= free and (form or node.args[0].width <= _MOST_WRITTEN_OUT):
            resident.add(node)
            free -= words
    return _Shares(frozenset(resident), in_local, free)
