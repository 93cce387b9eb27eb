"""The compiler on its own, with no device: its steps, its kernels' signatures, and the names it gives to Programs."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest

from portalazy._compiler import pipeline
from portalazy._compiler.analysis.node_bounds import TreeKey
from portalazy._compiler.ir import graph, ops
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.fingerprint import fingerprint
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.monoids import LogSumExp, Sum
from portalazy._compiler.ir.program import Fold, program
from portalazy._compiler.pipeline import Specialisation
from portalazy._compiler.planning.dialect import CPU, CUDA, OPENCL
from portalazy._compiler.planning.target import PlanOverrides, Policy, Target
from portalazy._compiler.signature import DOMAIN_TABLES
from portalazy.backends.cuda import H100

X, Y = graph.array_input(0, "float32", 1, ROW), graph.array_input(1, "float32", 1, COLUMN)
PRODUCTS = program(Fold(Sum(), (ops.mul(X, Y),)))


def generated(dialect, walk="dense", limits=H100, **overrides):
    tree = TreeKey(first_slot=2, leaf=8, only_conditions=False) if walk == "tree" else None
    known = Specialisation(((),) * (4 if tree else 3), (), walk, 0, (), False, None, Policy(), tree)
    return pipeline.generate(PRODUCTS, known, Target("a device", dialect, limits, PlanOverrides(**overrides)))


@pytest.mark.parametrize("walk", DOMAIN_TABLES)
@pytest.mark.parametrize("dialect", [CPU, OPENCL, CUDA], ids=lambda dialect: dialect.name)
def test_each_kernel_declares_its_signature_in_order(dialect, walk):
    lowered = generated(dialect, walk).lowered
    assert lowered.signatures["fold"].keys.get("domain_table", ()) == tuple(DOMAIN_TABLES[walk])
    for name, signature in lowered.signatures.items():
        declarations = r",\s*".join(re.escape(parameter.declaration) for parameter in signature.parameters)
        assert re.search(rf"\b{name}\([^)]*?{declarations}\s*\)", lowered.source.text), name


def test_arguments_are_bound_by_role_in_any_order():
    signature = generated(CUDA).lowered.signatures["fold"]
    early = signature.bind({"state": ["sums"], "array": {1: "y", 0: "x"}})
    arguments = signature.bind({"group_range": (3, 7)}, early)
    named = {
        each.key: value for each, value in zip(signature.parameters, arguments, strict=True) if each.role == "array"
    }
    assert named == {0: "x", 1: "y"}
    assert (arguments[:2], arguments[-1]) == ([3, 7], "sums")
    assert early[:2] == [None, None], "a launch plan's arguments are shared by threads, and must not change"


def test_a_dialect_without_vectors_gets_one_lane():
    assert [generated(dialect, lanes=4).plan.lanes for dialect in (OPENCL, CUDA)] == [4, 1]


def test_too_many_arguments_are_refused_with_the_name_of_the_device():
    with pytest.raises(ValueError, match="kernel arguments, and a device allows 4"):
        generated(OPENCL, limits=replace(H100, argument_bytes=32))


def test_a_fingerprint_tells_programs_apart():
    programs = [
        PRODUCTS,
        program(Fold(LogSumExp(), (ops.mul(X, Y),))),
        program(Fold(Sum(), (ops.sub(X, Y),))),
        program(Fold(Sum(), (ops.sub(Y, X),))),
        *(program(Fold(Sum(), (ops.add(ops.sub(X, Y), graph.constant(k, DType.FLOAT32)),))) for k in (2, 3)),
        program(*PRODUCTS.sinks, conditions=(ops.lt(X, Y),)),
    ]
    assert len(set(map(fingerprint, programs))) == len(programs)


def test_a_fingerprint_is_the_same_in_a_process_that_made_other_nodes_first():
    script = """
from portalazy._compiler.ir import fingerprint, graph, monoids, ops, program
y, x = graph.array_input(1, "float32", 1, graph.COLUMN), graph.array_input(0, "float32", 1, graph.ROW)
ops.add(y, x)
print(fingerprint.fingerprint(program.program(program.Fold(monoids.Sum(), (ops.sub(x, y),)))))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.strip() == fingerprint(program(Fold(Sum(), (ops.sub(X, Y),))))
