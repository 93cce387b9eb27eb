"""The suite itself: it covers what it claims to, and wrong backends fail it."""

import inspect
import itertools
import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.devices.explicit import use
from portalazy._runtime.skipping import trees
from portalazy.backends.interface import Backend, Queue
from portalazy.conformance import cases
from portalazy.conformance.cases import Case
from portalazy.conformance.checks import check, error
from portalazy.conformance.observations import inputs_of, lazy_formula
from portalazy.conformance.operations import OPERATIONS
from portalazy.conformance.reductions import SUM
from portalazy.conformance.samples import draw
from portalazy.conformance.subjects import SUBJECTS, Subject
from portalazy.conformance.trials import Trial
from portalazy.torch import LazyTensor
from portalazy.torch._functions.tensor_methods import TensorMethods

RECORDS = {formula.name: formula for formula in OPERATIONS}


def case_of(name, dtype="float32", order=2):
    subject = next(subject for subject in SUBJECTS if subject.name == name)
    return Case(subject, dtype, "unbatched", "j", "planned", order)


def packed(*formulas, dtype="float32", order=2):
    return Case(Subject("operations", "pack", formulas, SUM), dtype, "unbatched", "j", "planned", order)


TRIO = RECORDS["add"], RECORDS["multiply"], RECORDS["square"]


class TamperedQueue(Queue):
    def __init__(self, device):
        self._device, self._queue, self._tampered = device, device.honest.queue(), False

    def read(self, array):
        return self._queue.read(array)

    def allocate(self, shape, dtype):
        buffer = self._queue.allocate(shape, dtype)
        self._queue.fetch(buffer).fill(0)  # Reused memory might hold the right answer from an earlier call.
        return buffer

    def scratch(self, size):
        return self._queue.scratch(size)

    def launch(self, kernel, groups, arguments, work):
        text, kernel = kernel
        self._tampered |= text not in self._device.spared
        self._queue.launch(kernel, self._device.groups(groups), arguments, work)

    def fetch(self, buffer):
        array = self._queue.fetch(buffer)
        return self._device.result(array).astype(array.dtype) if self._tampered else array


class Tampered(Backend):
    """The cpu device with a change to each launch's groups, or to the results of the sources that are not `spared`."""

    def __init__(self, result=lambda array: array, groups=lambda count: count, spared=()):
        self.honest = backend("cpu")
        self.name, self.description = "tampered", "wrong on purpose"
        self.dialect, self.limits = self.honest.dialect, self.honest.limits
        self.assumed_speed, self.runs_in_process = self.honest.assumed_speed, self.honest.runs_in_process
        self.result, self.groups, self.spared = result, groups, spared
        self.sources = set()

    def compile(self, source):
        self.sources.add(source.text)
        return {name: (source.text, kernel) for name, kernel in self.honest.compile(source).items()}

    def queue(self):
        return TamperedQueue(self)


def failed(outcome, field):
    return {getattr(failure, field) for failure in outcome.failures}


@pytest.mark.parametrize(("dtype", "excess"), [("float32", 2e-5), ("float64", 2e-12)])
def test_values_off_by_twice_the_tolerance_fail(dtype, excess):
    case = packed(*TRIO, dtype=dtype, order=0)
    assert not check(case, Tampered()).failures
    outcome = check(case, Tampered(lambda array: array * (1 + excess)))
    assert failed(outcome, "record") == {"add", "multiply", "square"}
    assert failed(outcome, "check") == {"values"}
    assert "1 kept x 1 reduced" in failed(outcome, "trial"), "further draws must not excuse a small result"


def test_a_small_record_is_not_hidden_by_a_large_one_in_its_kernel():
    large = replace(RECORDS["multiply"], name="large", lazy=lambda x, y, p: x * y * p * 1e6)
    outcome = check(packed(large, RECORDS["add"], order=0), Tampered(lambda array: array * [1, 1 + 2e-5]))
    assert failed(outcome, "record") == {"add"}


def test_a_fault_in_one_draw_is_not_diluted_by_further_draws():
    results = itertools.count()
    device = Tampered(lambda array: array if next(results) else array * (1 + 2e-5))
    positive = replace(RECORDS["add"], inputs=RECORDS["scalar on the left"].inputs)
    assert len(check(packed(positive, order=0), device).failures) == 1


def test_a_dropped_last_group_fails():
    outcome = check(packed(*TRIO, order=0), Tampered(groups=lambda count: max(count - 1, 1)))
    assert "values" in failed(outcome, "check")


@pytest.mark.parametrize(("order", "name"), [(1, "first"), (2, "second")])
def test_a_fault_in_one_order_of_derivative_fails_there(order, name):
    lower = Tampered()
    assert not check(packed(*TRIO, order=order - 1), lower).failures
    outcome = check(packed(*TRIO, order=order), Tampered(lambda array: array * 1.001, spared=lower.sources))
    checks = failed(outcome, "check")
    assert f"{name} derivative for input 2 (parameter)" in checks
    assert all(check.startswith(name) for check in checks)


def test_a_backend_that_loses_nan_fails():
    device = Tampered(lambda array: np.where(np.isnan(array), 0, array))
    for case, data in ((packed(*TRIO, order=0), "special"), (case_of("min of distances", order=0), "sprinkled")):
        trials = failed(check(case, device), "trial")
        assert trials
        assert all(data in trial for trial in trials)


def test_one_wrong_index_fails():
    def last_off_by_one(array):
        array.flat[-1:] += 1
        return array

    assert failed(check(case_of("argmin of dot products"), Tampered(last_off_by_one)), "check") == {"values"}


def check_with_boxes(monkeypatch, reduction, edit):
    """The outcome of a case that walks a tree, if `edit` changes the least and the greatest values of its boxes."""
    honest = trees.boxes

    def edited(*arguments):
        found = honest(*arguments)
        edit(*np.split(np.asarray(found), 2, -1))
        return found

    monkeypatch.setattr(trees, "boxes", edited)
    case = next(case for case in cases.pairwise(True) if case.subject.walks_a_tree and reduction in case.subject.name)
    return check(replace(case, order=0), backend("cpu"))


@pytest.mark.parametrize("reduction", ["K @ b", "argmax", "logsumexp", "cut-off"])
def test_bounds_that_miss_a_part_of_their_box_fail(monkeypatch, reduction):
    def to_the_lower_half(low, high):
        with np.errstate(invalid="ignore"):
            np.copyto(high, low / 2 + high / 2, where=np.isfinite(high - low))

    assert "values" in failed(check_with_boxes(monkeypatch, reduction, to_the_lower_half), "check")


def test_bounds_that_hide_nan_fail(monkeypatch):
    def far_away(low, high):
        low[np.isnan(low)], high[np.isnan(high)] = -100, 100
        leaves = (..., slice(low.shape[-2] // 2, None), slice(None))
        low[leaves][low[leaves] == -100] = 100

    trials = failed(check_with_boxes(monkeypatch, "K @ b", far_away), "trial")
    assert trials
    assert all("sprinkled" in trial for trial in trials)


def test_a_walk_that_skips_nothing_fails(monkeypatch):
    def without_end(low, high):
        low[...], high[...] = np.nan, np.nan

    assert failed(check_with_boxes(monkeypatch, "K @ b", without_end), "check") == {"skips pairs"}


def test_an_exception_names_its_record():
    broken = replace(RECORDS["add"], name="broken", lazy=lambda x, y: x.no_such_method(), dense=lambda x, y: x + y)
    outcome = check(packed(RECORDS["square"], broken, order=0), backend("cpu"))
    assert failed(outcome, "record") == {"pack", "broken"}


def test_a_wrong_dtype_fails():
    outcome = check(packed(replace(RECORDS["add"], dtype="float64"), order=0), backend("cpu"))
    assert "not torch.float64" in outcome.failures[0].detail


def test_a_device_without_float64_skips_the_records_that_need_it():
    device = backend("cpu").variant(limits=replace(backend("cpu").limits, float64=False))
    assert "float64" in check(packed(RECORDS["float32 * float64"]), device).skipped
    assert {case.dtype for case in cases.pairwise(float64=False) + cases.full(float64=False)} == {"float32"}


@pytest.mark.parametrize(
    ("got", "expected", "found"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([math.nan, -math.inf, 3.0], [math.nan, -math.inf, 2.0], 0.5),
        ([math.inf, 1.0], [-math.inf, 1.0], math.inf),
        ([math.nan, 1.0], [1.0, 1.0], math.inf),
        ([1.0, 1.0], [math.nan, 1.0], math.inf),
        ([1e-30], [0.0], math.inf),
        ([2**60 + 1], [2**60], math.inf),
        ([], [], 0),
    ],
)
def test_error(got, expected, found):
    assert error(torch.tensor(got), torch.tensor(expected)) == pytest.approx(found)


@pytest.mark.parametrize("seed", range(6))
def test_a_cover_has_every_subject_and_every_pair_of_factors(seed):
    def pairs(chosen):
        rows = ((c.subject.family, c.dtype, c.batch, c.axis, c.plan) for c in chosen if not c.subject.sizes)
        return {pair for row in rows for pair in itertools.combinations(row, 2)}

    cover, whole = cases.pairwise(True, seed), cases.full(True)
    assert pairs(cover) == pairs(whole)
    assert {case.subject.name for case in cover} == {case.subject.name for case in whole}
    twice = {formula.name for case in cover if case.order == 2 for formula in case.subject.formulas}
    assert twice >= set(RECORDS)


def test_records_have_distinct_names():
    assert len(RECORDS) == len(OPERATIONS)
    assert len({subject.name for subject in SUBJECTS}) == len(SUBJECTS)


# What a LazyTensor offers that computes nothing.
NOT_OPERATIONS = {"__init__", "__new__", "__repr__", "__str__", "__bool__", "__array__", "explain"}
NOT_OPERATIONS |= {"__copy__", "__deepcopy__", "__reduce_ex__", "__setstate__"}
# PyKeOps's other spellings of reductions that have records.
NOT_OPERATIONS |= {name for name in dir(LazyTensor) if name.endswith("reduction")} | {"__call__", "matvec", "rmatvec"}
NOT_OPERATIONS |= {
    "mean",
    "diagonal",
    "Kmax",
    "argKmax",
}  # The kernels of sum and Kmax_argKmax; see frontend/test_matrix.py.
NOT_OPERATIONS |= {"__len__", "__float__", "__int__", "__setitem__", "__getattr__"}  # They raise.
NOT_OPERATIONS |= set(vars(TensorMethods))  # Spellings of torch; see torch/test_torch_functions.py.
NOT_OPERATIONS |= {"solve"}  # A loop of products.


def test_every_operation_and_reduction_has_a_record(monkeypatch):
    """Only the calls that a record makes count, and not those that one method makes to another."""
    called, depth = set(), [0]

    def spy(name, method):
        def wrapper(*arguments, **keywords):
            if not depth[0]:
                called.add(name)
            depth[0] += 1
            try:
                return method(*arguments, **keywords)
            finally:
                depth[0] -= 1

        return wrapper

    methods = {
        name: method
        for name, method in inspect.getmembers(LazyTensor, inspect.isfunction)
        if name not in NOT_OPERATIONS and (name.startswith("__") or not name.startswith("_"))
    }
    for name, method in methods.items():
        static = isinstance(inspect.getattr_static(LazyTensor, name), staticmethod)
        monkeypatch.setattr(LazyTensor, name, staticmethod(spy(name, method)) if static else spy(name, method))

    random = np.random.default_rng(0)
    for subject in SUBJECTS:
        case = Case(subject, "float32", "unbatched", "i", "planned", 0)
        # No row is kept, so there is nothing to launch.
        arrays = [torch.tensor(draw(spec, case, Trial(0, 50, 0), random)) for _, _, spec in inputs_of(case)]
        formula, dim, extras = lazy_formula(case, arrays, "Vi")
        with use("cpu"):
            subject.reduction.lazy(formula, dim, *extras)

    # A second name for one function needs no second record.
    covered = {methods[name] for name in called}
    assert sorted(name for name, method in methods.items() if method not in covered) == []


def test_cases_in_forward_mode_can_run_side_by_side(monkeypatch):
    unpack = torch.autograd.forward_ad.unpack_dual

    def lingering(*arguments, **options):
        time.sleep(0.02)  # Long enough for the other thread to reach its own level.
        return unpack(*arguments, **options)

    monkeypatch.setattr(torch.autograd.forward_ad, "unpack_dual", lingering)
    case = replace(packed(RECORDS["multiply"]), forward=True)
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda _: check(case, backend("cpu"), torch.device("cpu")), range(2)))
    assert [outcome.failures for outcome in outcomes] == [[], []]
