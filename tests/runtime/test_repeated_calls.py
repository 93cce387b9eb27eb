"""A call that has been seen before is remembered. That must never show, but in the time that it takes."""

import contextlib
import gc
import os
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hard_conditions import forget_calls
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import _memo, masks
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._frontend.evaluation import recent_masks, reductions
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.launch import runner, specialise
from portalazy.torch import LazyTensor, Vi, Vij, Vj

_random = torch.Generator().manual_seed(0)
X, Y, B = (torch.rand(12, width, generator=_random) for width in (2, 2, 1))
LEAF = X.clone().requires_grad_()
LABELS = torch.arange(12) // 4
with warnings.catch_warnings(action="ignore"):  # That CSR is in beta.
    SPARSE = (torch.rand(12, 12, generator=_random) < 0.3).float().to_sparse_csr()
_HALVES = torch.tensor([[0, 6], [6, 12]])
RANGES = (_HALVES, torch.tensor([1, 2]), _HALVES) * 2


def kernel(x=X, y=Y, scale=2.0, lazy=LazyTensor):
    return (-((lazy(x[..., :, None, :]) - lazy(y[..., None, :, :])) ** 2).sum(-1) * scale).exp()


def dense(x=X, y=Y, scale=2.0):
    return (-((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1) * scale).exp()


def gradient(function):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def under(context, function=lambda: kernel() @ B):
    def call():
        with context():
            return function()

    return call


@contextlib.contextmanager
def setting(setter, value, usual):
    setter(value)
    try:
        yield
    finally:
        setter(usual)


def table_gradient():
    table, index = torch.ones(3, requires_grad=True), LABELS[:, None]
    return torch.autograd.grad((portalazy.lookup(table, Vi(index)) * Vj(B)).sum(dim=1).sum(), table)[0]


def observed(function):
    """The function's outcome, and everything that was decided for each of its traversals."""
    decided, launch = [], runner._launch

    def spy(ready, call, values, prepared):
        plan = ready.launch_plan
        decided.append((call, *prepared[:-2], ready.known, ready.compiled.kernels, plan.arguments, plan.launches))
        return launch(ready, call, values, prepared)

    with mock.patch.object(runner, "_launch", spy):
        try:
            result = torch.as_tensor(function())
        except (ValueError, TypeError) as error:
            return str(error), decided
    return (result.dtype, result.shape, result.requires_grad, result.detach().numpy().tobytes()), decided


def changes():
    """Groups of calls that share a formula. Within a group, they differ in one thing that a call depends on."""
    narrow = backend("cpu").variant(overrides=PlanOverrides(unroll=1))
    wide, batch = torch.rand(600, 2), torch.rand(3, 12, 2)
    unaligned = torch.frombuffer(bytearray(97), dtype=torch.float32, offset=1).view(12, 2).copy_(X)
    segments, band = masks.segments(LABELS), masks.band(1, 2)
    yield "sizes", [lambda m=m, n=n: kernel(X[:m], Y[:n]) @ B[:n] for m, n in ((12, 12), (5, 12), (12, 5), (0, 12))]
    yield "layouts", [lambda x=x: kernel(x) @ B for x in (X, X.T.contiguous().T, unaligned, torch._neg_view(X))]
    batches = batch, X.expand(3, 12, 2), batch[:1], batch[:2]
    yield "batches", [lambda x=x, y=y: kernel(x, y) @ B for x in batches for y in (Y, Y[None])]
    yield "numbers", [lambda scale=scale: kernel(scale=scale) @ B for scale in (2.0, 3.0, -2.0, 1e-35, 1e39)]
    yield "parameters", [lambda scale=scale: kernel(scale=torch.tensor([scale])) @ B for scale in (2.0, 1e-35)]
    yield (
        "libraries",
        [lambda: kernel() @ B, lambda: kernel(X.numpy(), Y.numpy(), 2.0, portalazy.numpy.LazyTensor) @ B.numpy()],
    )
    yield "axes", [lambda dim=dim: kernel(y=Y[:5]).sum(dim=dim) for dim in (1, 0, 7)]
    yield "counts", [lambda k=k, n=n: kernel(y=Y[:n]).argKmin(k, dim=1) for k, n in ((2, 12), (3, 12), (3, 2))]
    yield "scaling", [lambda x=x: kernel(x, x) @ x[:, :1] for x in (X, wide)]
    yield (
        "devices",
        [
            under(contextlib.nullcontext),
            under(lambda: portalazy.use(narrow)),
            under(lambda: mock.patch.dict(os.environ, PORTALAZY_DEVICE="cpu")),
            under(lambda: mock.patch.dict(os.environ, PORTALAZY_DEVICE="no such device")),
        ],
    )
    tolerances = [lambda each=each: portalazy.tolerance(each) for each in (None, 0, 1e-3)]
    tolerances.append(lambda: mock.patch.dict(os.environ, PORTALAZY_TOLERANCE="0.5"))
    yield "tolerances", [under(each, lambda: kernel(wide, wide) @ wide[:, :1]) for each in tolerances]
    defaults = [
        lambda dtype=dtype: setting(torch.set_default_dtype, dtype, torch.float32)
        for dtype in (torch.float32, torch.float64)
    ]
    counts = Vi(LABELS[:, None]) * Vj(LABELS[:, None])
    yield "default dtypes", [under(each, lambda: counts.mean(dim=1)) for each in defaults]
    modes = torch.enable_grad, torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")
    yield "modes", [under(each, lambda: kernel(LEAF) @ B) for each in modes]
    orders = [lambda on=on: setting(torch.use_deterministic_algorithms, on, False) for on in (False, True)]
    yield "deterministic mode", [under(each, table_gradient) for each in orders]
    yield (
        "transforms",
        [
            lambda: kernel() @ B,
            lambda: gradient(lambda x: kernel(x) @ B),
            lambda: torch.func.grad(lambda x: (kernel(x) @ B).sum())(X),
            lambda: torch.func.vmap(lambda x: kernel(x) @ B)(batch),
        ],
    )
    yield (
        "masks",
        [
            lambda: kernel() @ B,
            *(
                lambda mask=mask: kernel().masked(mask) @ B
                for mask in (segments, band, segments & band, RANGES, SPARSE)
            ),
            lambda: kernel().masked(segments).masked(Vj(B) > 0.5) @ B,
            lambda: kernel().masked(segments & masks.band(0, 0)) @ B,
            lambda: kernel().masked(masks.band(20, 20)) @ B,
            lambda: B.T @ kernel().masked(band),
            *(lambda dim=dim: kernel().masked(band).sum(dim=dim) for dim in (0, 1)),
        ],
    )
    twice, other = SPARSE * 2, SPARSE.to_dense().T.to_sparse_csr()
    pairs = (SPARSE, SPARSE), (SPARSE, twice), (twice, SPARSE), (SPARSE, other), (other, SPARSE)
    yield "sparse factors", [lambda a=a, b=b: (Vij(a) * Vij(b)) @ B for a, b in pairs]
    yield "sparse powers", [lambda power=power: Vij(SPARSE) ** power @ B for power in (1.7, -1.7)]
    x, y, sides = Vi(B), Vi(X[:, :1]), Vj(Y[:, :1])
    yield "conditions", [lambda a=a, b=b: (a * sides).masked(b > sides).sum(dim=1) for a, b in ((x, x), (x, y), (y, x))]


@pytest.mark.parametrize("calls", [pytest.param(calls, id=name) for name, calls in changes()])
def test_a_call_does_not_depend_on_those_before_it(calls):
    fresh = []
    for call in calls:
        forget_calls()
        fresh.append(observed(call))
    assert any(decided for _, decided in fresh)
    for order in (range(len(calls)), reversed(range(len(calls)))):
        forget_calls()
        for number in 2 * list(order):
            assert observed(calls[number]) == fresh[number], number


def test_a_remembered_call_reads_the_newest_values():
    x, labels, scale = X.clone(), LABELS.clone(), torch.tensor([2.0])
    lazy = kernel(x, scale=scale).masked(masks.segments(labels))
    edits = [
        lambda: None,
        lambda: x.numpy().__imul__(0.5),
        lambda: setattr(x, "data", torch.rand(12, 2)),
        lambda: labels.numpy().__ifloordiv__(2),
        lambda: scale.numpy().fill(3),
    ]
    for edit in edits:
        edit()
        for _ in range(2):
            assert_close(lazy @ B, (dense(x, scale=scale) * (labels[:, None] == labels)) @ B)


def test_a_remembered_sparse_factor_has_its_newest_entries():
    matrix = SPARSE.clone()
    lazy = kernel() * Vij(matrix)
    shifted = SPARSE.to_dense().roll(1, 1).to_sparse_csr()
    for edit in (lambda: None, lambda: matrix.values().numpy().fill(3), lambda: matrix.copy_(shifted)):
        edit()
        for _ in range(2):
            assert_close(lazy @ B, (dense() * matrix.to_dense()) @ B)


def test_threads_share_remembered_calls():
    def work(seed):
        x = torch.rand(12, 2, generator=torch.Generator().manual_seed(seed))
        expected = dense(x, scale=seed) @ B
        return all(torch.allclose(kernel(x, scale=float(seed)) @ B, expected) for _ in range(100))

    with setting(sys.setswitchinterval, 1e-5, sys.getswitchinterval()), ThreadPoolExecutor(3) as threads:
        assert all(threads.map(work, (1, 2, 3)))


def test_nothing_that_is_remembered_keeps_an_array_or_a_pattern():
    gc.disable()  # A cycle would keep a pattern's tables until the next collection.
    try:
        x, labels = X.clone().requires_grad_(), LABELS.clone()
        pattern = masks.segments(labels)
        for _ in range(2):
            (kernel(x) @ B + kernel(x).masked(pattern) @ B).sum().backward()
        held = [weakref.ref(each) for each in (x, labels, *pattern._structures(12, 12))]
        del x, labels, pattern
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


def test_only_so_many_calls_are_remembered():
    x, segments = np.zeros((600, 2), np.float32), masks.segments(LABELS)
    for rows in range(2, 600):
        kernel(x[:rows], x[:2], lazy=portalazy.numpy.LazyTensor) @ x[:2, :1]
    for entries in range(2, 50):
        kernel(X.expand(entries, 12, 2)).masked(segments) @ B
    (structure,) = segments._structures(12, 12)
    caches = [specialise._SEEN, reductions._RECENT]
    caches += [specialise._SEEN_BY_DOMAIN[structure], recent_masks._BY_STRUCTURE[structure]]
    assert all(isinstance(cache, _memo.Bounded) and 0 < len(cache) <= cache.most for cache in caches)


def python_calls(function):
    """The calls of portalazy's Python functions in a warm call."""
    calls = []

    def count(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("portalazy."):
            calls.append(frame.f_code.co_qualname)

    function()
    with setting(sys.setprofile, count, None):
        function()
    return calls


@pytest.mark.parametrize(
    ("build", "most"),
    [
        pytest.param(kernel, 65, id="plain"),
        pytest.param(lambda: kernel(X.numpy(), Y.numpy(), lazy=portalazy.numpy.LazyTensor), 58, id="numpy"),
        pytest.param(lambda: kernel().masked(masks.segments(LABELS)), 95, id="segments"),
        pytest.param(lambda: kernel().masked(RANGES), 110, id="ranges"),
        pytest.param(lambda: kernel().masked(SPARSE), 120, id="sparse mask"),
        pytest.param(lambda: kernel() * Vij(SPARSE), 165, id="sparse factor"),
        pytest.param(lambda: kernel(LEAF), 120, id="backward"),
    ],
)
def test_a_warm_call_makes_few_python_calls(build, most):
    lazy = build()
    vector = B if isinstance(lazy, LazyTensor) else B.numpy()

    def call():
        if getattr(result := lazy @ vector, "requires_grad", False):
            torch.autograd.grad(result, LEAF, B)

    calls = python_calls(call)
    assert 0 < len(calls) <= most, f"{len(calls)}: {calls}"


def test_building_a_formula_again_makes_few_python_calls():
    assert 0 < len(python_calls(kernel)) <= 58
