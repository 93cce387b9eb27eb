"""The statement tree, its printer and its passes, on small trees that are built by hand."""

import textwrap
from dataclasses import replace
from types import SimpleNamespace

import pytest

from portalazy._compiler.codegen import column_loop
from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.domains import walk_for
from portalazy._compiler.codegen.loop_nest import LoopNest, Sections
from portalazy._compiler.codegen.passes import inlining, outlining, register_promotion, unrolling
from portalazy._compiler.codegen.passes.order import run_passes
from portalazy._compiler.codegen.passes.register_promotion import Allocation
from portalazy._compiler.codegen.resumable import ResumableNest
from portalazy._compiler.codegen.tree.expr import Element, MathFunction, Name, added, as_expr, c, scaled
from portalazy._compiler.codegen.tree.printer import line_count, printed, printed_function, text
from portalazy._compiler.codegen.tree.statements import (
    Barrier,
    For,
    IfDefined,
    Jump,
    Unroll,
    arrays_in,
    assign,
    block,
    constants,
    evaluate,
    flatten,
    for_,
    formula_value,
    if_,
    rarely,
    variables,
    walk,
    while_,
)
from portalazy._compiler.ir.dtypes import DType

FLOAT = DType.FLOAT32


def builder(**changes):
    """For a small GPU, with as much of a Plan as the tree needs."""
    plan = {"walk": "dense", "lanes": 1, "unroll": 1, "group_size": 4, "rows_per_group": 4, "tile": 32}
    plan |= {"unroll_width": 2, "private_bytes": 256, "registers": 8, "loop_unroll": 4}
    return KernelBuilder(SimpleNamespace(**plan | {"column_unroll": 1, "column_block": 0} | changes))


def finished(code, *statements, shared=(), passable=None):
    body = flatten(code.declarations, statements)
    return run_passes(body, code.plan, register_promotion.allocate(body, code.plan), shared, passable or {})


def lines(body):
    return [line.strip() for line in printed(flatten(body)).splitlines()]


def test_an_expression_lists_what_it_reads():
    code = builder()
    array, exp2 = code.array("a", FLOAT, 4, False), code.function("exp2", FLOAT, False)
    expression = c("(float){} * 1e-3f + pair.low[{n}] + fabsf(x)", exp2(array("k + 1")), n="j")
    assert text(expression) == "(float)exp2_float(a0[k + 1]) * 1e-3f + pair.low[j] + fabsf(x)"
    assert list(expression.references) == [exp2, Element("a0", as_expr("k + 1"), None), "k", "pair", "j", "x"]
    assert exp2.math == MathFunction("exp2", FLOAT, 1)


def test_an_expression_cannot_turn_into_text_by_accident():
    with pytest.raises(TypeError, match="does not go into a string"):
        f"{c('a + b')} * 2"


def test_substitution_replaces_whole_names_also_inside_indices():
    array = builder().array("k", FLOAT, 4, False)
    changed = c("k1 + k10 + s.k1 + {}", array("k1")).substituted(lambda part: 7 if part == Name("k1") else None)
    assert text(changed) == "7 + k10 + s.k1 + k0[7]"


def test_index_arithmetic_folds_constants():
    assert (added(2, scaled(3, 4)), added(), scaled("5", 2)) == (14, 0, 10)
    assert text(added(1, scaled("k", 4), scaled("t + 1", 2), 2)) == "k * 4 + (t + 1) * 2 + 3"


def test_statements_are_written_once_for_each_copy_only_if_they_depend_on_it():
    code = builder(unroll=2)
    array = code.array("a", FLOAT, 3, True)
    assert lines(code.unrolled(variables("int", n=0))) == ["int n = 0;"]
    assert lines(code.unrolled(variables("float", ("v_@", "row_@ + @")), assign(array(2), "v_@"))) == [
        *("float v_0 = row_0 + 0;", "a0[2][0] = v_0;"),
        *("float v_1 = row_1 + 1;", "a0[2][1] = v_1;"),
    ]


def test_the_printer():
    branches = rarely("x", Jump("continue"), otherwise=if_("y", Barrier(), otherwise=assign("n", 2, "-=")))
    body = flatten(
        constants("int", a=1, b="a"),
        for_("k", 0, "n", branches, step=2, type="i64", unroll=4),
        block(variables("float", ("s[2]", None)), while_("n", evaluate("n--"))),
        IfDefined((for_("e", 0, 2, evaluate("f(e)"), unroll=Unroll.FULL),), "F"),
    )
    expected = """\
        const int a = 1, b = a;
        #pragma unroll 4
        for (i64 k = 0; k < n; k += 2) {
            if (RARELY(x)) {
                continue;
            } else if (y) {
                BARRIER();
            } else {
                n -= 2;
            }
        }
        {
            float s[2];
            while (n) {
                n--;
            }
        }
        #ifdef F
        #pragma unroll
        for (int e = 0; e < 2; e++) {
            f(e);
        }
        #endif"""
    assert printed(body) == textwrap.dedent(expected)
    assert line_count(body[2:]) == len(lines(body[2:]))


def test_a_loop_over_an_array_in_registers_is_written_out_and_its_loads_stay_in_place():
    code = builder()
    array, k = code.array("a", FLOAT, 2, False), code.counter()
    body = finished(code, column_loop.each_column(code.loop(k, 2, assign(array(k), f"p0[{k}]"))), shared={"p0"}).body
    assert lines(body[1].body[1].body) == [
        "const int zero = (int)((j + 1) >> 62) * 4;",
        "a0[0] = (p0 + zero)[0];",
        "a0[1] = (p0 + zero)[1];",
    ]


def test_registers_go_to_the_array_that_each_column_uses_and_the_other_is_spilled():
    code = builder()
    cold, hot = (code.array(name, FLOAT, 4, False) for name in ("cold", "hot"))
    statements = (
        code.repeat(4, lambda k: assign(cold(k), 1)),
        column_loop.each_column(code.repeat(4, lambda k: assign(hot(k), 1, "+="))),
        assign(hot(0), cold(0), "*="),
    )
    body = finished(code, statements).body
    assert [array.memory for array in arrays_in(body)] == ["workspace", "private"]
    assert {"GLOBAL float* cold0 = (GLOBAL float*)(workspace + 0) + ITEM_ID;", "cold0[k2 * 4] = 1;"} <= {*lines(body)}
    assert {"hot1[3] += 1;", "hot1[0] *= cold0[0];"} <= {*lines(body)}


def test_arrays_that_are_never_alive_together_share_registers():
    code = builder()
    arrays = [code.array("a", FLOAT, 8, False) for _ in range(2)]
    first, second = (code.repeat(8, lambda k, array=array: assign(array(k), 0)) for array in arrays)

    def in_registers(*loops):
        body = flatten(code.declarations, column_loop.each_column(loops))
        return register_promotion.allocate(body, code.plan).in_registers

    assert in_registers(first, second) == {"a0", "a1"}
    assert in_registers(first, second, first) == {"a0"}


@pytest.mark.parametrize("access", [lambda array, k: array(f"{k} + n"), lambda array, k: array.lane(k, 0)])
@pytest.mark.parametrize(("length", "memory"), [(4, "private"), (100, "workspace")])
def test_an_array_with_an_unknown_index_is_not_promoted(access, length, memory):
    code = builder()
    array = code.array("a", FLOAT, length, False)
    body = finished(code, code.repeat(4, lambda k: assign(access(array, k), 0))).body
    assert arrays_in(body)[0].memory == memory
    assert isinstance(body[1], For)
    assert "((float*)" not in printed(body) or memory == "private"


def test_only_the_stores_of_a_long_product_are_written_out():
    code = builder()
    result, k, inner = code.array("a", FLOAT, 2, False), code.counter(), code.counter()
    product = variables("float", s=0), code.loop(inner, 16, assign("s", f"x[{k} + {inner}]", "+="))
    *clears, loop = finished(code, code.loop(k, 2, product, assign(result(k), "s", is_result=True))).body[1:]
    assert lines(clears) == ["a0[0] = 0;", "a0[1] = 0;"]
    assert lines(loop.body[2:]) == ["a0[0] = a0[1];", "a0[1] = s;"]
    assert not any(
        isinstance(each, For) and each.counter == k
        for each in finished(code, code.loop(k, 2, product, assign(result(k), "s"))).body
    )


def test_only_small_cheap_loops_are_unrolled_by_a_pragma():
    code = builder()
    fma, exp2 = (assign("x", code.function(name, FLOAT, False)("x")) for name in ("fma", "exp2"))
    in_registers = assign(code.registers("r", FLOAT, 9)("k"), 0)

    def pragma(*body):
        return unrolling.choose_pragmas(flatten(code.declarations, code.loop("k", 9, body)), code.plan)[-1].unroll

    assert [pragma([fma] * 24), pragma([fma] * 25), pragma(exp2), pragma(if_("x", fma))] == [4, 1, 1, 1]
    assert pragma(in_registers) is Unroll.FULL


def test_long_functions_that_are_called_often_are_not_inlined():
    sin, fma = (builder().function(name, FLOAT, False) for name in ("sin", "fma"))
    call = assign("x", fma(sin("x")))
    assert not inlining.not_inlined((call,) * 160)
    assert inlining.not_inlined((call,) * 161) == {sin.math}


def test_outlining_passes_what_a_run_needs_and_leaves_what_cannot_move(monkeypatch):
    for name, value in {"_MOST_VALUES": 0, "_SHORTEST_RUN": 1}.items():
        monkeypatch.setattr(outlining, name, value)
    body = flatten(
        formula_value("float", "v0", "x[j]"),
        formula_value("float", "v1", "v0 * v0"),
        Barrier(),
        formula_value("float", "v2", "v1 + unknown"),
        for_("k", 0, 2, if_("v2", Jump("break"))),
    )
    body, functions = outlining.outline(body, builder().plan, {"x": "float* x", "j": "int j", "y": "int y"})
    assert lines(body)[:4] == [
        "float values_float[2];",
        "NOT_INLINED(outlined0)(x, j, values_float);",
        "BARRIER();",
        "values_float[1] = values_float[0] + unknown;",
    ]
    assert "break;" in lines(body)
    assert [printed_function(function).split("\n") for function in functions] == [
        [
            "NOINLINE void outlined0(float* x, int j, float values_float[2])",
            *("{", "    const float v0 = x[j];", "    values_float[0] = v0 * v0;", "}"),
        ]
    ]


def test_a_very_long_body_needs_no_deep_recursion_and_loses_its_consts():
    code = builder(registers=0)
    chain = [formula_value("float", f"v{n + 1}", f"v{n} + 1") for n in range(5000)]
    result = run_passes((formula_value("float", "v0", 0), *chain), code.plan, Allocation(), (), {})
    assert max(line_count(each.body) for each in (result, *result.functions)) <= 128
    assert sum(len(each.body) for each in result.functions) == 5001
    assert not any("const float" in printed(each.body) for each in result.functions)


EMPTY = Sections(**dict.fromkeys(Sections.__annotations__, ()) | {"around_loops": lambda loops: loops})


@pytest.mark.parametrize(("kind", "outer"), [("dense", []), ("edges", []), ("block_sparse", ["number"])])
def test_every_domain_wraps_the_same_column_loop(kind, outer):
    code = builder(walk=kind, bits_per_item=1)
    body = LoopNest(replace(EMPTY, per_column=(evaluate("pair()"),)), walk_for(code), code.plan).body()
    assert [each.counter for each in walk(body) if isinstance(each, For)] == ["row_tile", *outer, "tile_start", "t"]
    assert lines(body).count("pair();") == 1


def test_a_resumable_kernel_saves_the_private_arrays_that_its_identities_fill():
    code = builder(registers=0, private_bytes=8)
    state, _, spilled = (code.array(name, FLOAT, 1, False) for name in ("state", "scratch", "spilled"))
    stores = (evaluate("plain()"),), (Barrier(), evaluate("shared()"))
    sections = replace(EMPTY, identities=(assign(state(0), 0), assign(spilled(0), 0)), stores=stores)
    nest = ResumableNest(sections, walk_for(code), code, arrays_in(tuple(code.declarations)))
    _, if_paused, always = nest.finish_rows()
    assert nest.saved_bytes == 128
    assert lines(if_paused.body) == ["((GLOBAL float*)(saved_state + 0))[((0)) * 4 + ITEM_ID] = state0[0];"]
    assert lines(if_paused.otherwise) == ["plain();"]
    assert lines(always.body)[1:] == ["BARRIER();", "shared();"]
