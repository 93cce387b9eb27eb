"""The parameters of each kernel. Code generation prints a `Signature`, and the runtime binds arguments to it.

Only this file knows the order of the parameters. Each has a role, which says what kind of value it takes, and a key,
which says which one of that kind. A caller supplies a mapping or a sequence for each role, indexed by those keys.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, Literal, NamedTuple

from portalazy._compiler.ir.domains import Walk
from portalazy._compiler.ir.dtypes import STORAGE, DType
from portalazy._compiler.ir.graph import NUMBER, Node
from portalazy._compiler.ir.monoids import PairList
from portalazy._compiler.ir.program import Fold
from portalazy._compiler.planning.plan import Plan

Role = Literal[
    "group_range",  # The groups that one launch runs. Key: 0 for the first group, 1 for the end.
    "size",  # Key: a name in `GRID_SIZES` or `MERGE_SIZES`.
    "batch_size",  # Key: the batch axis.
    "domain_table",  # An array that says which pairs exist. Key: its name in `DOMAIN_TABLES`, or "by_row".
    "array",  # An input array. Key: its slot.
    "number",  # An input that is passed by value. Key: its node.
    "table_size",  # The entries in one batch entry of an input table. Key: its slot.
    "state",  # A field of a fold's state. Key: its position, counted through all of the kernel's output groups.
    "result",  # What a merge or `clear` writes. Key: its position.
    "scatter_sum",  # The table that a scatter adds to. Key: the scatter's position.
    "scatter_carry",  # The rounding errors of that table, if groups share its entries. Key: the same.
    "pair_list",  # Key: a position in a `Window` of _runtime/launch/pair_lists.py, or 4 for the buffer of columns.
    "reports",  # Where bad indices are reported. Key: 0.
    "visits",  # Where a walk of a tree stores how many columns each work-item computed. Key: 0.
    "strictness",  # 1 over the share of a row's absolute terms that a walk may drop; infinity by default. Key: 0.
    "cache_length",  # The entries of a table cache, or 0 to do without it. Key: the cache's position.
    "workspace",  # Key: 0 for the buffer, 1 for each group's bytes of it.
    "resumption",  # Key: 0 and 1 for the first position and the end, 2 for the buffer of saved state.
    "unfinished",  # Where a resumable walk of a tree counts the work-items that it stopped. Key: 0.
]
Values = dict[Role, Any]

GRID_SIZES = ("rows", "columns", "strips", "splits", "span", "places")
MERGE_SIZES = ("items", "rows", "channels", "parts", "runs")
# The tables that each walk reads. `_runtime/launch/domain_tables.py` makes them, under these names.
DOMAIN_TABLES: Mapping[Walk, Mapping[str, DType]] = {
    "dense": {},
    "block_sparse": {"lists": DType.INT64, "ranges": DType.INT64, "all_words": DType.INT32},
    "edges": {"first_steps": DType.INT64, "all_targets": DType.INT32, "all_numbers": DType.INT32},
    "tree": {},  # Its boxes are tables among the inputs.
}
_NUMBER_LETTERS = {DType.BOOL: "q", DType.INT64: "q", DType.FLOAT32: "f", DType.FLOAT64: "d"}
_C_TYPES = {"q": "i64", "f": "float", "d": "double"}


class Parameter(NamedTuple):
    role: Role
    key: Any
    name: str
    c_type: str
    letter: str  # Its type for the backend: see `Entry.parameters`.

    @property
    def declaration(self) -> str:
        return f"{self.c_type} {self.name}"


class Signature:
    """The parameters of one kernel, in order."""

    def __init__(self, parameters: Iterable[Parameter]) -> None:
        self.parameters = tuple(parameters)
        self.letters = "".join(parameter.letter for parameter in self.parameters)
        self._positions: dict[Role, list[tuple[int, Any]]] = {}
        for position, parameter in enumerate(self.parameters):
            self._positions.setdefault(parameter.role, []).append((position, parameter.key))
        # The distinct keys of each role that the kernel has.
        self.keys = {role: tuple(dict.fromkeys(key for _, key in found)) for role, found in self._positions.items()}

    def bind(self, values: Values, earlier: Sequence[Any] = ()) -> list[Any]:
        """The arguments for a launch, from the `values` of each role.

        `earlier` is the result of binding other roles, so that what a call shares with the last one is bound once.
        A parameter whose role has not been bound yet is None.
        """
        arguments = [*earlier] or [None] * len(self.parameters)
        positions = self._positions
        for role in values:
            if role in positions:
                by_key = values[role]
                for position, key in positions[role]:
                    arguments[position] = by_key[key]
        return arguments

    def arranger(self, order: Sequence[tuple[Role, Any]]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """A quicker `bind`, for launches that always supply the values of the same roles and keys, in this `order`.

        The function takes one sequence: the result of an earlier `bind`, and then those values.
        """
        places = {role_and_key: place for place, role_and_key in enumerate(order, len(self.parameters))}
        return itemgetter(*(places.get(each[:2], position) for position, each in enumerate(self.parameters)))


def input_name(leaf: Node) -> str:
    """What a kernel calls an input: `x` for rows, `y` for columns or `p` for a parameter, and then the slot."""
    if leaf.attr.storage == NUMBER:
        return f"number{leaf.attr.slot}{_NUMBER_LETTERS[leaf.dtype]}"
    return f"{('p', 'x', 'y')[leaf.axes]}{leaf.attr.slot}"


def of_fold(
    plan: Plan,
    *,
    batch_rank: int,
    inputs: Sequence[Node],
    batched_tables: Sequence[Node],
    outputs: Sequence[Fold],
    scatters: Sequence[tuple[DType, bool]],
    has_reports: bool,
    cache_lengths: Sequence[str],
    has_workspace: bool,
    is_resumable: bool,
) -> Signature:
    """The signature of `fold`, the kernel that goes through the pairs.

    `outputs` has one fold of each output group. `scatters` has each table's type, and whether it has a carry.
    """
    parameters = [_integer("group_range", 0, "first_group"), _integer("group_range", 1, "end_group")]
    parameters += [_integer("size", name, name) for name in GRID_SIZES]
    parameters += [_integer("batch_size", axis, f"batch_size{axis}") for axis in range(batch_rank)]
    parameters += [_source("domain_table", name, name, dtype) for name, dtype in DOMAIN_TABLES[plan.walk].items()]
    parameters += [_input(leaf, plan) for leaf in inputs]
    parameters += [_integer("table_size", leaf.attr.slot, f"{input_name(leaf)}_size") for leaf in batched_tables]
    state = [(f"out{number}_{field.name}", field.dtype) for number, fold in enumerate(outputs) for field in fold.state]
    parameters += [_target("state", position, *field) for position, field in enumerate(state)]
    for number, (dtype, has_carry) in enumerate(scatters):
        parameters.append(_shared("scatter_sum", number, f"table{number}_sum", dtype.c_name()))
        if has_carry:
            parameters.append(_shared("scatter_carry", number, f"table{number}_carry", dtype.c_name()))
    if any(isinstance(fold.monoid, PairList) for fold in outputs):
        parameters.append(_source("pair_list", 0, "list_starts", DType.INT64))
        parameters.append(_source("pair_list", 1, "list_lengths", DType.INT32))
        parameters += [_integer("pair_list", 2, "first_place"), _integer("pair_list", 3, "room")]
        parameters.append(_target("pair_list", 4, "listed", DType.INT32))
    if has_reports:
        parameters.append(_shared("reports", 0, "reports", "i64"))
    if plan.walk == "tree":
        parameters.append(_target("visits", 0, "visits", DType.INT32))
        parameters.append(Parameter("strictness", 0, "strictness", "const float", "f"))
    parameters += [_integer("cache_length", number, name) for number, name in enumerate(cache_lengths)]
    if has_workspace:
        parameters += [_shared("workspace", 0, "workspace", "uchar"), _integer("workspace", 1, "workspace_bytes")]
    if is_resumable:
        parameters += [_integer("resumption", 0, "begin"), _integer("resumption", 1, "end")]
        parameters.append(_shared("resumption", 2, "saved_state", "uchar"))
    if is_resumable and plan.walk == "tree":
        parameters.append(_shared("unfinished", 0, "unfinished", "int"))
    return Signature(parameters)


def of_merge(fold: Fold, is_segmented: bool) -> Signature:
    """The signature of the kernel that combines a fold's partial states. Along edges, `by_row` lists row segments."""
    parameters = [_integer("size", name, name) for name in MERGE_SIZES]
    parameters += [_source("state", k, f"{field.name}_parts", field.dtype) for k, field in enumerate(fold.state)]
    parameters += [_target("result", k, f"{field.name}_result", field.dtype) for k, field in enumerate(fold.results)]
    if is_segmented:
        parameters.append(_source("domain_table", "by_row", "by_row", DType.INT64))
    return Signature(parameters)


def of_clear() -> Signature:
    """The signature of the kernel that zeroes `items` words of 32 bits."""
    return Signature([_integer("size", "items", "items"), _target("result", 0, "words", DType.INT32)])


def _input(leaf: Node, plan: Plan) -> Parameter:
    if leaf.attr.storage == NUMBER:
        letter = _NUMBER_LETTERS[leaf.dtype]
        return Parameter("number", leaf, input_name(leaf), f"const {_C_TYPES[letter]}", letter)
    space = "CONSTANT" if plan.placements[leaf].memory == "constant" else "GLOBAL"
    pointer = f"{space} const {STORAGE[leaf.attr.storage][0]}* RESTRICT"
    return Parameter("array", leaf.attr.slot, input_name(leaf), pointer, "P")


def _integer(role: Role, key: Any, name: str) -> Parameter:
    return Parameter(role, key, name, "const i64", "q")


def _source(role: Role, key: Any, name: str, dtype: DType) -> Parameter:
    return Parameter(role, key, name, f"GLOBAL const {dtype.c_name()}* RESTRICT", "P")


def _target(role: Role, key: Any, name: str, dtype: DType) -> Parameter:
    return Parameter(role, key, name, f"GLOBAL {dtype.c_name()}* RESTRICT", "P")


def _shared(role: Role, key: Any, name: str, element: str) -> Parameter:
    """A buffer that is also reached through other pointers or by other work-items, and so is not `RESTRICT`."""
    return Parameter(role, key, name, f"GLOBAL {element}*", "P")
