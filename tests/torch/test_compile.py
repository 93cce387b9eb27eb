"""torch.compile and torch's other tracers, against eager mode."""

import gc
import subprocess
import sys
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch._dynamo
from functorch.compile import make_boxed_func
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import portalazy
from portalazy import masks
from portalazy.torch import ComplexLazyTensor, Genred, LazyTensor, Vi, Vij, Vj
from portalazy.torch._internals import dynamo_patches
from portalazy.torch.cluster import from_matrix

pytestmark = [
    pytest.mark.torch_release,
    pytest.mark.filterwarnings("ignore:`torch.jit", "ignore::torch.jit.TracerWarning"),
]

# Before this release, each operation on a lazy tensor breaks the graph.
MAKES_ONE_GRAPH = torch.__version__ >= "2.8"
needs_one_graph = pytest.mark.skipif(not MAKES_ONE_GRAPH, reason="fullgraph=True needs torch 2.8")


@pytest.fixture(autouse=True)
def fresh_dynamo_on_cpu():
    torch._dynamo.reset()
    with portalazy.use("cpu"):
        yield


def points(*shape):
    return torch.randn(*shape, requires_grad=True)


def dots(x, y):
    return Vi(x) | Vj(y)


@torch._dynamo.config.patch(error_on_recompile=MAKES_ONE_GRAPH)
def check_one_graph(function, *calls, weights=(), backend="aot_eager", **options):
    """Checks values and gradients on each call's arguments."""
    compiled = torch.compile(function, backend=backend, fullgraph=MAKES_ONE_GRAPH, **options)
    for arguments in calls:
        found, expected = compiled(*arguments), function(*arguments)
        assert_close(found, expected)
        if inputs := [each for each in (*arguments, *weights) if getattr(each, "requires_grad", False)]:
            assert_close(*(torch.autograd.grad(result.square().sum(), inputs) for result in (found, expected)))


def test_inductor_with_a_network_a_pattern_changing_sizes_and_changing_floats():
    network = nn.Sequential(nn.Linear(2, 3), nn.ReLU(inplace=True), nn.Dropout(0.0), nn.Linear(3, 1))

    def function(x, y, scale):
        K = network(LazyTensor(x[:, None, :]) - LazyTensor(y[None, :, :])) / scale
        return K.logsumexp(dim=1) + K.masked(masks.causal()).logsumexp(dim=1)

    calls = [(points(4 + k, 2), points(9 + k, 2), 0.5 + k) for k in range(3)]
    check_one_graph(function, *calls, weights=list(network.parameters()), backend="inductor", dynamic=True)


def test_operators_keep_their_order_and_edits_their_aliases():
    def function(x, w, r):
        K = dots(x, x.flip(0) * w)
        alias, edited = K.float(), K * 1
        edited -= w[0]
        alias.relu_()
        _, half = (Vi(x) - Vj(x)).chunk(2, -1)
        parts = torch.cat((K - w, w - K, (r > K) * 1.0, (r * 2 < K) * 1.0, np.float64(2) / edited, half**2), -1)
        return torch.cat([K @ x, (x.T @ K).T, (x.T @ (K @ K.T)).T, parts.sum(dim=1) / K.shape[1]], -1)

    check_one_graph(function, *((torch.randn(3 + k, 2), torch.randn(2), k / 3 + 0.1) for k in range(2)), dynamic=True)


def test_tables_selections_and_routines_from_outside():
    I, J = Vi(torch.tensor([[0], [2]])), Vj(torch.tensor([[0], [1], [1]]))  # noqa: E741
    routine = Genred("x | y", ["x = Vi(2)", "y = Vj(2)"], "Sum", axis=1)
    later = (Vi(0, 2) | Vj(1, 2)).sum(dim=1)

    def function(table):
        values, indices = (table[I, J] * portalazy.lookup(table, J, 0)).max_argmax(dim=1)
        return values + indices + routine(table[:2], table) * later(table[1:], table)

    check_one_graph(function, (points(3, 2),))


def test_masks_follow_their_arrays():
    def function(x, labels, stored):
        K = dots(x, x)
        return K.masked(masks.segments(labels) & masks.causal()).sum(dim=1) + (K * Vij(stored)).masked(K > 0).sum(dim=1)

    calls = [(points(4, 2), torch.tensor(labels), torch.rand(4, 4)) for labels in ([0, 0, 1, 1], [0, 1, 1, 1])]
    check_one_graph(function, *calls)


def test_a_solve():
    check_one_graph(lambda x, b: dots(x, x).solve(b, alpha=5.0), (points(4, 2), points(4, 1)))


def test_sums_of_products_and_blocks():
    def function(x, b, side, lam):
        K = dots(x, x)
        system = portalazy.block([[K + lam * (K @ K) - K, side], [side.T, None]])
        return system.solve(b, alpha=5.0, x0=b, preconditioner=None) + (b.T @ system).T

    check_one_graph(function, (points(4, 2), points(5, 1), points(4, 1), torch.tensor(0.5, requires_grad=True)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_patterns_and_solves_meet_torch_functions(backend):
    layer, labels = nn.Linear(2, 1), torch.tensor([[0], [1], [1], [2]])

    def function(x, gamma, table):
        K = layer(Vi(x) - Vj(x)) + table[Vi(labels), Vj(labels)]
        return K.masked(masks.causal()).sum(dim=1) + (gamma * dots(x, x)).solve(x, alpha=5.0)

    arguments = points(4, 2), torch.tensor([0.5], requires_grad=True), points(3, 3)
    check_one_graph(function, arguments, weights=list(layer.parameters()), backend=backend)


@pytest.mark.parametrize("kind", ["labels", "NumPy's labels", "ranges", "radius"])
def test_a_gradient_uses_the_pattern_of_its_forward_pass(kind):
    x, labels, places = points(4, 2), torch.tensor([0, 0, 1, 1]), torch.tensor([[0.0], [1.0], [4.0], [5.0]])
    halves = torch.tensor([[0, 2], [2, 4]])
    six = from_matrix(halves, halves, torch.eye(2, dtype=torch.bool))
    from_outside = masks.segments(labels.numpy())
    mask, refilled, values = {
        "labels": (lambda: masks.segments(labels), labels, labels * 0),
        "NumPy's labels": (lambda: from_outside, labels, labels * 0),
        "ranges": (lambda: six, six[2], halves.flip(0)),
        "radius": (lambda: masks.radius(places, places, 2), places, places * 0),
    }[kind]
    total = torch.compile(lambda x: dots(x, x).masked(mask()).sum(dim=1), backend="aot_eager")(x).sum()
    expected = torch.autograd.grad((x @ x.T * (labels[:, None] == labels)).sum(), x)
    refilled.data.copy_(values)  # As a collective does, without counting the edit.
    assert_close(torch.autograd.grad(total, x), expected)


def test_a_tensor_is_not_edited_by_an_augmented_assignment():
    def function(x, w):
        shifted = w
        shifted -= dots(x, x)
        return shifted.sum(dim=1) * w

    check_one_graph(function, (points(4, 2), torch.ones(1)))


def test_isinstance_tells_complex_from_real():
    def function(x, K):
        kinds = (isinstance(K, ComplexLazyTensor), isinstance(1j * K, (int, ComplexLazyTensor)))
        return x + kinds[0] + 2 * kinds[1]

    compiled, x = torch.compile(function, backend="eager", fullgraph=MAKES_ONE_GRAPH), torch.zeros(1, 1)
    assert [compiled(x, K).item() for K in (Vi(x), Vi(x.cfloat()), Vi(x))] == [2, 3, 2]
    alone = torch.compile(lambda x, K: x + isinstance(K, ComplexLazyTensor), backend="eager")
    assert [alone(x, K).item() for K in (Vi(x), Vi(x.cfloat()))] == [0, 1]


def test_a_graph_holds_only_for_lazy_tensors_like_those_that_it_was_traced_with():
    x, labels = torch.randn(4, 2), torch.tensor([0, 0, 1, 1])
    compiled = torch.compile(lambda K: K.sum(dim=1), backend="aot_eager", fullgraph=MAKES_ONE_GRAPH)
    for K in (dots(x, x), dots(x, 2 * x), dots(x, x).sin(), dots(x, x).masked(masks.segments(labels))):
        assert_close(compiled(K), K.sum(dim=1))
    K = dots(x, x)
    K.backend = "no such backend"
    with pytest.raises((ValueError, torch._dynamo.exc.Unsupported), match="no such backend"):
        compiled(K)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_call_frees_its_tensors_without_the_garbage_collector(backend):
    compiled = torch.compile(lambda x: dots(x, x).masked(masks.causal()).sum(dim=1), backend=backend)
    compiled(torch.randn(4, 2))
    x = torch.randn(4, 2)
    storage = weakref.ref(x.untyped_storage())
    gc.disable()
    try:
        compiled(x)
        del x
        assert storage() is None
    finally:
        gc.enable()


@needs_one_graph
def test_cuda_graphs_leave_the_operators_out():
    """`mode="reduce-overhead"` asks this of each node. A replay would skip all that the operators do on the host."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    left_out = set()

    def inspect(module, example_inputs):
        for node in module.graph.nodes:
            alone = SimpleNamespace(graph=SimpleNamespace(nodes=[node]))
            if get_first_incompatible_cudagraph_node(alone):
                left_out.add(str(node.target))
        return make_boxed_func(module)

    def function(x):
        return dots(x, x).sum(dim=1) + dots(x, x).masked(masks.causal()).sum(dim=1)

    with torch._inductor.config.patch(graph_partition=False):
        check_one_graph(function, (points(4, 2),), backend=aot_autograd(fw_compiler=inspect))
    assert left_out == {f"portalazy.{name}.default" for name in ("fold", "replay", "replay_backward")}


def test_a_symbolic_derivative_finds_its_variable():
    def function(x, y):
        return dots(x, y).grad(LazyTensor(x[:, None]), 1.0).sum(dim=1)

    x, y = torch.randn(4, 2), torch.randn(5, 2)
    for transformed in (
        torch.compile(function, backend="aot_eager"),
        lambda x, y: torch.vmap(function)(x[None], y[None])[0],
    ):
        assert_close(transformed(x, y), y.sum(0).expand(4, 2))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_tangents_are_never_dropped(backend):
    def function(x, y):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(dots(forward_ad.make_dual(x, x.cos()), y).sum(dim=1)).tangent
        return tangent + torch.func.jvp(lambda x: dots(x, y).sum(dim=1), (x,), (x,))[1]

    check_one_graph(function, (torch.randn(4, 2), torch.randn(5, 2)), backend=backend)


def test_lazy_tensors_outlive_a_graph():
    stored = torch.eye(4).to_sparse()

    def build(x):
        K = dots(x * 2, x)
        torch._dynamo.graph_break()
        return K, K.masked(stored).sum(dim=1)

    x = points(4, 2)
    (K, found), (eager, expected) = torch.compile(build, backend="aot_eager")(x), build(x)
    with torch.no_grad():  # Its first use must not cost it its gradient.
        assert K.shape == (4, 4)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(lazy.sum(dim=1).sum(), x) for lazy in (K, eager)))


def test_a_mistake_is_named():
    def function(x, y):
        return (Vi(x) + Vi(y)).sum(dim=1)

    x, y = torch.ones(4, 2), torch.ones(5, 2)
    if MAKES_ONE_GRAPH:
        with pytest.raises(torch._dynamo.exc.Unsupported, match=r"4 rows \(i\) with 5"):
            torch.compile(function, backend="eager", fullgraph=True)(x, y)
    with pytest.raises(ValueError, match=r"4 rows \(i\) with 5"):
        torch.compile(function, backend="eager")(x, y)


def test_the_device_is_chosen_when_the_graph_runs(spy):
    compiled = torch.compile(lambda x: dots(x, x).sum(dim=1), backend="aot_eager", fullgraph=MAKES_ONE_GRAPH)
    x = points(4, 2)
    result = compiled(x)
    with portalazy.use(None):
        compiled(x)
        assert len(spy.launches) == 1
        result.sum().backward()
    assert len(spy.launches) > 1


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
def test_no_tracer_takes_a_reduction_for_a_constant():
    x, y = torch.randn(4, 2), torch.randn(5, 2)

    def function(x):
        return dots(x, y).sum(dim=1)

    assert_close(torch.func.linearize(function, x)[1](x.cos()), function(x.cos()))
    with pytest.raises(NotImplementedError, match="can be traced only"):
        torch.func.linearize(lambda x: dots(x, y).masked(masks.causal()).sum(dim=1), x)
    if hasattr(torch.jit, "trace"):  # Gone in 2.16.
        with pytest.raises(NotImplementedError, match=r"jit\.trace"):
            torch.jit.trace(function, x)


@pytest.mark.parametrize("imports_dynamo_first", [False, True])
def test_dynamo_is_neither_imported_nor_patched_until_it_meets_a_lazy_tensor(imports_dynamo_first):
    script = f"""
import sys, torch
if {imports_dynamo_first}:
    import torch._dynamo
from portalazy.torch import Vi, Vj
x = torch.ones(3, 1)
K = Vi(x) * Vj(x)
assert K.shape == (3, 3) and ("torch._dynamo" in sys.modules) == {imports_dynamo_first}
assert not [finder for finder in sys.meta_path if type(finder).__module__.startswith("portalazy.torch")]
if {imports_dynamo_first}:
    def is_patched():
        return "portalazy" in torch._dynamo.variables.BuiltinVariable.call_function.__module__
    torch.compile(lambda x: -x, backend="eager")(x)
    assert K.exp().shape == (3, 3) and not is_patched()
    found = torch.compile(lambda x: -K @ x, backend="eager", fullgraph={MAKES_ONE_GRAPH})(x)
    assert found.tolist() == [[-3.0]] * 3 and (is_patched() or not {MAKES_ONE_GRAPH})
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.fixture
def unpatched_dynamo(monkeypatch):
    """Dynamo as a process's first compilation finds it."""
    torch.compile(lambda x, K: x + isinstance(K, ComplexLazyTensor), backend="eager")(torch.ones(1), Vi(points(1, 1)))
    builtin, module = torch._dynamo.variables.BuiltinVariable, torch._dynamo.variables.torch_function
    monkeypatch.setattr(builtin, "call_function", builtin.call_function.__wrapped__)
    if hasattr(module, "_flatten_vts"):
        monkeypatch.setattr(module, "_flatten_vts", module._flatten_vts.__wrapped__)
    comparisons = getattr(torch._dynamo.symbolic_convert, "compare_op_handlers", {})
    for symbol, handler in comparisons.items():
        if isinstance(getattr(handler, "__self__", None), builtin):
            monkeypatch.setitem(comparisons, symbol, handler.__self__.call_function)
    monkeypatch.setattr(dynamo_patches, "_is_applied", False)
    monkeypatch.setattr(dynamo_patches, "_are_operators_patched", False)


FIRST_OPERATIONS = {
    "a constructor": lambda x, given: dots(x, x) @ x,
    "a negation": lambda x, given: -given.K @ x,
    "a product with a tensor": lambda x, given: given.K @ x,
    "a tensor on the left": lambda x, given: x.T @ given.K,
    "a product of two": lambda x, given: given.K @ given.K @ x,
    "a lazy product": lambda x, given: -given.product @ x,
    "a comparison": lambda x, given: (given.K < 0.5).sum(dim=1),
    "a tuple": lambda x, given: torch.cat(given.pair, -1).sum(dim=1),
    "a lookup": lambda x, given: x[given.i, given.j].sum(dim=1),
    "a pattern from outside": lambda x, given: (lambda mask: given.K.masked(mask) @ x)(~given.pattern),
    "a new pattern": lambda x, given: (lambda mask: given.K.masked(mask) @ x)(~masks.causal()),
}


@pytest.mark.parametrize("function", FIRST_OPERATIONS.values(), ids=FIRST_OPERATIONS)
def test_the_first_compilation_works_whatever_it_starts_with(function, unpatched_dynamo):
    x, labels = torch.randn(4, 2), torch.tensor([[0], [1]])
    K = dots(x, x.cos())
    given = SimpleNamespace(K=K, pair=(K, -K), product=K @ K, i=Vi(labels), j=Vj(labels), pattern=masks.causal())
    assert_close(torch.compile(function, backend="eager", fullgraph=MAKES_ONE_GRAPH)(x, given), function(x, given))


def test_the_first_compilation_guards_isinstance(unpatched_dynamo):
    compiled, x = torch.compile(lambda x, K: x + isinstance(K, ComplexLazyTensor), backend="eager"), torch.zeros(1, 1)
    assert [compiled(x, K).item() for K in (Vi(x), Vi(x.cfloat()))] == [0, 1]


def test_inductor_computes_the_random_numbers_of_a_given_seed():
    check_one_graph(lambda x: dots(x, x).rand_like(generator=7).sum(dim=1), (torch.ones(40, 1),), backend="inductor")
