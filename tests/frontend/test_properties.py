"""Random calls against dense torch, and the parser on any text.

They are seeded and short. `PORTALAZY_TEST_LENGTH=100` runs a hundred times as many examples, with a fresh seed.
"""

import contextlib
import math
import os
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given, note, seed, settings
from hypothesis import strategies as st
from random_calls import SELECTIONS, Trial, check, check_in_units, random_case, random_plan

import portalazy
from portalazy import masks
from portalazy._compiler.codegen.passes import inlining, outlining
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._keops.vocabulary import OPERATIONS
from portalazy._runtime.devices.discovery import backend
from portalazy.backends import opencl
from portalazy.torch import Genred, Vj

LENGTH = float(os.environ.get("PORTALAZY_TEST_LENGTH", "1"))
# Hypothesis's own choices start simple and repeat each other, which wastes compiles.
RANDOM = st.randoms(use_true_random=True)


def examples(count, phases=tuple(Phase)):
    limits = {"max_examples": math.ceil(count * LENGTH), "deadline": None, "suppress_health_check": list(HealthCheck)}
    chosen = settings(database=None, phases=phases, **limits)
    return lambda test: chosen(seed(0)(test) if LENGTH == 1 else test)


def assert_a_random_call_is_right(random, device):
    case, plan = random_case(random), random_plan(random, not device.runs_in_process)
    is_cut = random.random() < 0.2
    note(f"{case}\n{plan}\n{device.limits}\ncut into functions: {is_cut}")
    with portalazy.use(device.variant(overrides=plan)), contextlib.ExitStack() as patches:
        if is_cut:
            patches.enter_context(mock.patch.multiple(outlining, _MOST_VALUES=0, _LONGEST_RUN=20, _SHORTEST_RUN=1))
            patches.enter_context(mock.patch.object(inlining, "_MOST_INLINED_CALLS", 0))
        for number, poison in enumerate([None, None, None, math.nan]):
            check(Trial(case, number, poison))
        if case.dtype == torch.float32 and case.reduction not in SELECTIONS:  # Only float32 has a wider reference.
            for number in range(4, 10):
                check_in_units(Trial(case, number, has_units=True))


@examples(8, [Phase.generate])
@given(RANDOM)
def test_random_calls_on_the_cpu(random):
    cpu = backend("cpu")
    older = cpu.variant(replace(cpu.limits, simd_bytes=32, free_additions=False))
    assert_a_random_call_is_right(random, random.choice([cpu, older]))


@pytest.mark.torch_release
@examples(3, [Phase.generate])
@given(RANDOM)
def test_random_calls_under_torch_compile(random):
    # Compiled graphs have no second derivatives.
    case, compiler = random_case(random), random.choice(["eager", "aot_eager", "aot_eager"])
    case = replace(case, order=min(case.order, 1), has_tangents=False)
    note(f"{case}\n{compiler}")
    breaks_graph = {"graph", "sparse factor", "stack", "and", "or", "not"} & set(case.masks) or case.view == "sliced"
    torch._dynamo.reset()
    compiled = torch.compile(Trial.lazy, backend=compiler, fullgraph=torch.__version__ >= "2.8" and not breaks_graph)
    with portalazy.use("cpu"):
        for number in (0, 2):  # The second has other sizes, which makes them dynamic.
            trial = Trial(case, number)
            trial.lazy()  # This draws its arrays.
            check(trial, compiled)


@pytest.mark.skipif(LENGTH == 1, reason="a driver takes seconds over each: set PORTALAZY_TEST_LENGTH")
@examples(2, [Phase.generate])
@given(random=RANDOM)
def test_random_calls_on_opencl(random, opencl_gpu):
    assert_a_random_call_is_right(random, random.choice([opencl_gpu, opencl.discover()[0]]))


def test_a_lone_work_item_stages_columns(opencl_gpu):
    """With barriers, PoCL's compiler aborted on this kernel."""
    y, b = torch.rand(70, 1, dtype=torch.float64), torch.rand(70, 16, dtype=torch.float64)
    plan = PlanOverrides(stage=True, unroll=3, unroll_width=8, register_tile=0, private_bytes=0)
    rows, columns = torch.arange(100) // 50, torch.arange(70) // 50
    with portalazy.use(opencl.discover()[0].variant(overrides=plan)):
        found = (Vj(y) * Vj(b)).masked(masks.segments(rows, columns)).sum(dim=1)
    torch.testing.assert_close(found, (rows[:, None] == columns).double() @ (y * b))


ALIASES = ["x = Vi(2)", "y = Vj(2)", "a = Pm(1)", "w = Vj(4)"]
NUMBERS = ["0", "1", "2", "3", "4", "-1", "0.5", "-0.0", "400", "1e999", "1e-400", "9" * 18, "9" * 400, "2**40", "1/0"]
NUMBERS += ["*".join(["9" * 18] * 20), "1e999-1e999"]
TOKENS = [*OPERATIONS, *"xyaw()()(),,,[]=+-.", *NUMBERS, "Var", "Vi", "None", " ", "\n"]


def random_string(random, kind="f", depth=3):
    """Mostly, operations get operands of the kinds that they take."""
    kind = random.choice("fvinl") if random.random() < 0.03 else kind.lower()
    if kind == "l":
        return str([random.choice([0, 0, 1, 1, 2, 2, -1, 4, 10**17]) for _ in range(random.choice([0, 1, 1, 2]))])
    if kind in "in" or (kind == "f" and depth < 3 and random.random() < 0.15):
        return random.choice(NUMBERS[:5] * 4 + NUMBERS)
    if kind == "v" or random.random() > depth / 3:
        return random.choice("xxyyaaw")
    name = random.choice(list(OPERATIONS))
    operands = [random_string(random, letter, depth - 1) for letter in OPERATIONS[name].operands]
    return f"{name}({', '.join(operands)})" if name.isidentifier() else f"({name.join(operands)})"


def routine_or_none(text, aliases):
    """Only a ValueError that points into the text may stop it."""
    try:
        return Genred(text, aliases, axis=1)
    except ValueError as error:
        assert str(error).startswith("At ") and str(error).endswith("^")


ANY_TEXT = st.text() | st.lists(st.sampled_from(TOKENS)).map("".join)


@examples(100)
@given(ANY_TEXT, ANY_TEXT)
@example("größe", "z = Vi(²)")
@example("*".join(["9" * 18] * 20), "z = Vi(1e999)")
def test_any_text_parses_or_is_refused(formula, alias):
    routine_or_none(formula, ALIASES)
    routine_or_none("x", [*ALIASES, alias])


@examples(150, [Phase.generate])
@given(RANDOM)
def test_any_nesting_of_operations_gives_a_kernel_or_is_refused(random):
    note(text := random_string(random))
    if routine := routine_or_none(text, ALIASES):
        (lazy,) = routine._built(
            routine._operands([torch.ones(3, 2), torch.ones(5, 2), torch.ones(1), torch.ones(5, 4)])
        )
        with portalazy.use("cpu"):
            assert "void fold(" in lazy.explain().source
