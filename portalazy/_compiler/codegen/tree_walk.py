"""The domain in which each work-item walks a k-d tree of the columns, and skips the nodes that cannot matter.

The walk is depth first, and takes the more promising child first. It needs no stack. Nodes are in heap numbering, and
bit h of the *trail* says that the sibling of the current node's ancestor at height h is still to come. A leaf is one
tile of the ordinary column loop.

A node is skipped only if all of the work-item's rows agree. A row does if a condition is surely false, or if each sink
can do without the node (see sinks/skip_tests.py) and the row can afford the terms that its sums would drop.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from portalazy._compiler.analysis import bounds, node_bounds
from portalazy._compiler.codegen.builder import Index, KernelBuilder, Scope
from portalazy._compiler.codegen.domains import DomainWalk, VisitColumns
from portalazy._compiler.codegen.expressions import Expressions
from portalazy._compiler.codegen.sinks.context import FoldContext
from portalazy._compiler.codegen.sinks.skip_tests import TESTS, NodeContext, SkipTest
from portalazy._compiler.codegen.tree.expr import Callee, Operand, c, joined
from portalazy._compiler.codegen.tree.statements import (
    Body,
    Code,
    IfDefined,
    assign,
    block,
    constants,
    evaluate,
    flatten,
    if_,
    variables,
    while_,
)
from portalazy._compiler.codegen.values import run
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import COLUMN, UNIFORM, Node
from portalazy._compiler.ir.program import Fold, Program
from portalazy._compiler.planning.tree_walk import TreePlan

# A row's budget is shared out in two ways, and a node may use either. Each column has an equal part of the first share,
# so that can never run out. The few nodes at the edge of what matters need far more, and may each take a part of what
# is left of the second. The rest of the budget covers the rounding of the bounds.
_EVEN_SHARE, _GEOMETRIC_SHARE, _GEOMETRIC_PART = 0.1, 0.85, 1 / 16
_NEEDS = "needs_@"  # Whether a row needs the current node.


class TreeWalk(DomainWalk):
    def __init__(self, program: Program, code: KernelBuilder, expressions: Expressions, is_resumable: bool) -> None:
        super().__init__(code)
        assert isinstance(code.plan, TreePlan)
        self._program, self._bounds, self._expressions = program, code.plan.bounds, expressions
        self._ordered_height, self._is_resumable = code.plan.ordered_height, is_resumable
        self._mask, self._real = code.type(DType.BOOL, True), code.type(DType.FLOAT32, True)
        # In an array, so that a resumable kernel saves them. `tested` counts nodes, and `visited` counts columns.
        state = code.array("walk", DType.INT32, 5, varying=False)
        self._node, self._height, self._trail, self._tested, self._visited = map(state, range(5))
        self._tests: dict[int, SkipTest] = {}  # By the position of the sink.

    def watch(self, contexts: Sequence[FoldContext]) -> Code:
        code, leaf = self.code, self.plan.tile
        folds = [position for position, sink in enumerate(self._program.sinks) if isinstance(sink, Fold)]
        for position, context in zip(folds, contexts, strict=True) if self._bounds.sinks else ():
            if (sink := self._bounds.sinks[position]).rule in TESTS:
                self._tests[position] = TESTS[sink.rule](context, sink)
        has_budget = any(test.spends_budget for test in self._tests.values())
        self._spent = code.array("spent", DType.FLOAT32, 1, varying=True)(0) if has_budget else None

        code.scopes[UNIFORM].statements += flatten(
            constants("int", leaves=f"(int)((columns + {leaf - 1}) / {leaf})"),
            variables("int", depth=0),
            while_("(1 << depth) < leaves", evaluate("depth++")),
            constants("int", first_leaf="1 << depth"),
        )
        # The root's sibling is node 0, which ends the walk.
        start = {self._node: "leaves > 0", self._height: "depth", self._trail: "first_leaf"}
        code.identities += [assign(*each) for each in (*start.items(), (self._tested, 0), (self._visited, 0))]
        code.identities += [code.unrolled(test.identity()) for test in self._tests.values()]
        if self._spent:
            code.identities.append(code.unrolled(assign(self._spent, self._literal(0))))
        code.before_stores.append(self._report())
        self._test, self._choice = self._test_node(), self._choose_child()
        return [code.unrolled(test.close_leaf()) for test in self._tests.values()]

    def visit(self, columns: VisitColumns) -> Code:
        """The code of the walk: an inner loop finds the next leaf that is needed, and an outer one computes it.

        That way the work-items of a GPU's warp each find a leaf, and then go through those together.
        """
        node, height, trail, leaf = self._node, self._height, self._trail, self.plan.tile
        # A resumable kernel counts a node as it would a tile of columns.
        goes_on = c("{} && (i64){} * {} < pause_column", node, self._tested, leaf) if self._is_resumable else node
        descend = (
            assign(height, 1, "-="),
            assign(node, 2, "*="),
            if_(
                c("(({} + 1) << {}) - first_leaf < leaves", node, height),
                assign(trail, c("1 << {}", height), "|="),
                self._choice,
            ),
        )
        move_on = (
            assign("found", c("is_needed ? {} - first_leaf : -1", node)),
            constants("int", next_height=Callee("lowest_bit", DType.INT32)(trail)),
            assign(node, c("({} >> (next_height - {})) ^ 1", node, height)),
            assign(height, "next_height"),
            assign(trail, c("{} - 1", trail), "&="),
        )
        find_leaf = while_(
            c("found < 0 && {}", goes_on),
            assign(self._tested, 1, "+="),
            self._test,
            if_(c("is_needed && {}", height), descend, otherwise=move_on),
        )
        count = assign(self._visited, "tile_length", "+=")
        take_leaf = if_("found >= 0", columns(f"(i64)found * {leaf}", "columns", each_tile=count, is_one_tile=True))
        is_unfinished = c("{} && pause_column < span", node)
        return (
            while_(goes_on, variables("int", found="-1"), find_leaf, take_leaf),
            if_(is_unfinished, evaluate("ADD_ONE(unfinished)")) if self._is_resumable else None,
        )

    def _report(self) -> Code:
        """Store the work-item's count of columns, and add those that it skipped to a CPU's progress."""
        height = self.plan.rows_per_group
        place = f"(part * ((rows + {height - 1}) / {height}) + row_tile) * {self.plan.group_size} + ITEM_ID"
        skipped = IfDefined((evaluate(c("REPORT_PROGRESS(columns - {})", self._visited)),), "REPORT_PROGRESS")
        return assign(f"visits[{place}]", self._visited), skipped

    def _literal(self, value: float) -> Operand:
        return self.code.literal(value, DType.FLOAT32, varying=True)

    def _in_any_row(self, condition: Operand) -> Operand:
        return self.code.any(c("({})", joined(" | ", self.code.copies(condition))), varying=True)

    @contextmanager
    def _at_node(self) -> Iterator[NodeContext]:
        """A context in which the builder's COLUMN scope is that of a node of the tree, whose number is `j`."""
        code, of_column, kept = self.code, self.code.scopes[COLUMN], self.code.kept
        expressions = self._expressions.for_bounds(self._bounds.as_program)

        def element(node: Node, index: Index) -> Operand:
            return run(expressions.operand(node, index, varying=True))

        code.scopes[COLUMN], code.kept = Scope(COLUMN), ""
        yield NodeContext(code, element, node_bounds.has_checks(self._program))
        code.scopes[COLUMN], code.kept = of_column, kept

    def _emitted(self) -> Body:
        """Take the statements out of the current scope. Later ones may still use their values."""
        statements = self.code.scopes[COLUMN].statements
        taken = tuple(statements)
        statements.clear()
        return taken

    def _test_node(self) -> Code:
        """The code that sets `needs` for each row and `is_needed` for all. The conditions come first, if any."""
        has_conditions = not bounds.is_false(self._bounds.excluded)
        with self._at_node() as node:
            node.emit(0, variables(self._mask, (_NEEDS, c("!{}", node.element(self._bounds.excluded, 0)))))
            by_conditions = self._emitted()
            by_sinks = self._ask_sinks(node) if self._bounds.sinks else ()
        return (
            constants("i64", j=self._node),
            by_conditions,
            variables("int", is_needed=self._in_any_row(_NEEDS) if has_conditions else 1),
            if_("is_needed", by_sinks) if has_conditions and by_sinks else by_sinks,
        )

    def _ask_sinks(self, node: NodeContext) -> Body:
        """The code that takes from `needs` the rows that can do without the node, and charges them if all can."""
        code, spent = self.code, self._spent
        node.emit(0, variables(self._mask, (node.matters, code.literal(0, DType.BOOL, True))))
        if spent:
            node.emit(0, variables(self._real, (node.cost, self._literal(0))))
        first_look: Body = ()
        if any(test.emit_first_channel(node) for test in self._tests.values()):
            is_unaffordable = self._is_unaffordable(node, self._price(node))
            first_look, is_settled = self._emitted(), self._in_any_row(c("({} & {})", _NEEDS, is_unaffordable))
        for position, sink in enumerate(self._bounds.sinks):
            if position in self._tests:
                self._tests[position].emit(node)
            else:
                node.require(0, node.element(sink.doubt, 0))
        pay = None
        if spent:
            price = self._price(node)
            node.require(0, self._is_unaffordable(node, price))
            pay = if_("!is_needed", code.unrolled(assign(spent, price, "+=")))
        node.emit(0, assign(_NEEDS, node.matters, "&="))
        rest = flatten(self._emitted(), assign("is_needed", self._in_any_row(_NEEDS)), pay)
        return (*first_look, if_(c("!{}", is_settled), rest)) if first_look else rest

    def _price(self, node: NodeContext) -> str:
        """Emit the share of its budget that each row would pay for the whole node, and give its name."""
        price, nothing = self.code.fresh("price", True), self._literal(0)
        columns = self.code.splat(c("(float)(1 << {}) * {}", self._height, f"{self.plan.tile}.0f"), DType.FLOAT32)
        node.emit(0, constants(self._real, (price, c("{} ? {} * {} : {}", _NEEDS, node.cost, columns, nothing))))
        return price

    def _is_unaffordable(self, node: NodeContext, price: str) -> Operand:
        """Whether the node exceeds both its even share and its part of what is left."""
        assert self._spent
        even = self.code.splat(f"{_EVEN_SHARE / self.plan.tile}f / (float)first_leaf", DType.FLOAT32)
        left = c("({} - {}) * {}", self._literal(_GEOMETRIC_SHARE), self._spent, self._literal(_GEOMETRIC_PART))
        return c("(({} > {}) & ({} > {}))", node.cost, even, price, left)

    def _choose_child(self) -> Code:
        """The code that moves from a left child to its sibling, if most rows that need their parent prefer that."""
        code, promise = self.code, self._bounds.promise
        if promise is None:
            return None
        with self._at_node() as node:
            value = node.element(promise, 0)
            computation = self._emitted()
        sides = {"left_@": self._node, "right_@": c("{} + 1", self._node)}
        prefers = [
            c("({} & {} & 1)", _NEEDS, code.condition(comparison, promise.dtype, True))
            for comparison in ("right_@ > left_@", "left_@ > right_@")
        ]
        votes = joined(" + ", code.copies(c("({} - {})", *prefers)))
        choice = (
            code.unrolled(variables(code.type(promise.dtype, True), *((side, None) for side in sides))),
            [
                block(constants("i64", j=number), computation, code.unrolled(assign(side, value)))
                for side, number in sides.items()
            ],
            assign(self._node, c("{} > 0", Callee("sum_lanes", DType.INT32)(votes)), "+="),
        )
        return if_(c("{} >= {} || !{}", self._height, self._ordered_height, self._visited), choice)
