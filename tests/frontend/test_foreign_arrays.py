"""Arrays of other libraries: portalazy.numpy takes them wherever it takes its own, and torch says how to convert."""

import array
import collections
import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch

import portalazy
import portalazy.torch
from portalazy import masks
from portalazy.numpy import Genred, KernelSolve, LazyTensor, Pm, Vi, Vij, Vj, cluster, utils

RANDOM = np.random.default_rng(0)
X, B, W, PAIRS = RANDOM.random((5, 2)), RANDOM.random(5), RANDOM.random((2, 3)), RANDOM.random((5, 5))
LABELS, HALVES, EDGES = (
    np.array([1, 0, 1, 2, 0]),
    np.array([[0, 2], [2, 5]]),
    np.array([[0, 1, 3, 3, 4], [1, 0, 2, 3, 2]]),
)
CODES = np.array([[2**63 + 5], [2**64 - 1], [2**63]], np.uint64)
ALIASES, GAUSSIAN = ["x = Vi(2)", "y = Vj(2)", "b = Vj(1)"], "Exp(-SqDist(x, y)) * b"


class Table:
    """Like a DataFrame with columns of several types, it has `__array__`, which makes a new, read-only array."""

    def __init__(self, values):
        self.values = np.array(values)

    def __array__(self, dtype=None, copy=None):
        made = np.array(self.values, dtype, order="F")
        made.flags.writeable = False
        return made


def of_package(package, *protocols):
    """An array of that package which has these protocols, and cannot be read on the host."""

    def refuse(self, *arguments, **options):
        raise TypeError("no implicit conversion")

    return type("Array", (), {"__module__": f"{package}._core", **dict.fromkeys(protocols, refuse)})()


@pytest.fixture(autouse=True)
def on_cpu():
    with portalazy.use("cpu"):
        yield


def kernel():
    return (-Vi(X).sqdist(Vj(X))).exp()


def waiting():
    return (-Vi(0, 2).sqdist(Vj(1, 2))).exp()


# Each takes a function that makes a foreign array of NumPy's. These give a lazy tensor, which keeps its arrays.
FORMULAS = {
    "variables": lambda of: (-Vi(of(X)).sqdist(Vj(of(X[::-1])))).exp(),
    "by shape": lambda of: LazyTensor(of(X[:, None])) - of(X[None]),
    "parameters": lambda of: Vi(X) * Pm(of(X[0])) + LazyTensor(of(X), axis=2),
    "complex": lambda of: Vi(of(X + 2j)),
    "pairs": lambda of: Vij(of(PAIRS))[1:, :][:, of(LABELS)],
    "edges": lambda of: Vij(of(B), indices=of(EDGES), shape=(5, 5)),
    "weights": lambda of: (Vi(X) @ of(W)) @ of(W[0]),
    "tables": lambda of: portalazy.lookup(of(PAIRS), Vi(of(LABELS[:, None])), 1) + Pm(of(B))[Vj(LABELS[:, None])],
    "bits": lambda of: (Vi(of(CODES)) ^ Vj(CODES)).bitwise_count(),
    "dense mask": lambda of: kernel().masked(of(PAIRS > 0.5)),
    "pattern and mask": lambda of: kernel().masked(masks.causal() & of(PAIRS[:1] > 0.5)),
    "segments": lambda of: kernel().masked(masks.segments(of(LABELS))),
    "radius": lambda of: kernel().masked(masks.radius(of(X), of(X), 0.6)),
    "blocks": lambda of: kernel().masked(masks.blocks(HALVES, HALVES, of(np.tri(2) > 0))),
    "operator": lambda of: portalazy.block([[kernel() @ kernel() + of(PAIRS), of(X)]]),
}
CALLS = {
    "products": lambda of: [kernel() @ of(B), kernel().matvec(of(X)), kernel().__rmatmul__(of(B))],
    "of operators": lambda of: [(kernel() @ kernel()) @ of(B), (kernel() @ kernel()).__rmatmul__(of(X.T))],
    "solve": lambda of: [
        kernel().solve(of(B), alpha=of(B + 1), x0=of(B), preconditioner=of),
        (kernel() @ kernel()).solve(of(B), alpha=1),
        KernelSolve(GAUSSIAN, ALIASES, "b", axis=1)(of(X), of(X), of(B), alpha=1),
    ],
    "routines": lambda of: [
        Genred(GAUSSIAN, ALIASES, axis=1)(
            of(X), of(X), of(B), ranges=[*map(of, cluster.from_matrix(HALVES, HALVES, np.eye(2)))]
        ),
        (waiting() @ of(B))(of(X), of(X)),
        kernel().sum(dim=1, call=False).callfun(of(X), of(X[::-1])),
    ],
    "whole matrix": lambda of: [
        kernel()[of(LABELS), of(LABELS[::-1])],
        *kernel().histogram(of(np.sort(B))),
        *kernel().histogram(4, of(np.array([0.5, 1]))),
    ],
    "resident": lambda of: [portalazy.resident(of(X))],
    "cluster": lambda of: [
        cluster.grid_cluster(of(X), of(X[0])),
        *cluster.sort_clusters(of(X), of(LABELS)),
        *cluster.cluster_ranges_centroids(of(X), of(LABELS), of(B)),
        *cluster.from_matrix(of(HALVES), of(HALVES), of(np.tri(2) > 0)),
    ],
    "utils": lambda of: [
        utils.np_kernel(of(X), of(X), 1.0, "cauchy"),
        utils.np_kernel_sphere(of(X), of(X), 1.0, "binet"),
        utils.chain_rules(of(X), of(X), of(X), of(PAIRS), of(X)),
    ],
}


@pytest.mark.parametrize("of", [Table, np.ndarray.tolist, lambda values: memoryview(values.copy())])
@pytest.mark.parametrize("name", [*FORMULAS, *CALLS])
def test_every_place_takes_what_asarray_takes(name, of):
    results = CALLS.get(name) or (lambda of: [FORMULAS[name](of).dense()])
    for found, expected in zip(results(of), results(np.array), strict=True):
        assert type(found) is np.ndarray
        np.testing.assert_allclose(found, expected, rtol=1e-9, strict=True)


@pytest.mark.parametrize("name", FORMULAS)
def test_each_reduction_reads_them_again_and_a_pickle_holds_plain_arrays(name):
    tables, arrays = [], []
    lazy = FORMULAS[name](lambda values: tables.append(Table(values)) or tables[-1])
    expected = FORMULAS[name](lambda values: arrays.append(np.array(values)) or arrays[-1])
    before = lazy.dense()
    for values in (*arrays, *(table.values for table in tables)):
        values[...] = np.roll(values, 1)
    assert not np.array_equal(expected.dense(), before)
    stream = pickle.dumps(lazy)
    assert b"Table" not in stream and b"foreign" not in stream
    for each in (lazy, pickle.loads(stream), copy.deepcopy(lazy)):
        np.testing.assert_allclose(each.dense(), expected.dense())


def test_other_sequences_and_columns_of_mixed_types():
    for vector in (array.array("d", B), collections.deque(B), Table(B.astype(object))):
        np.testing.assert_allclose(kernel() @ vector, kernel() @ B)
    assert Vi(Table(np.array([[True, 0.5]], object))).dense().tolist() == [[[1.0, 0.5]]]


def test_a_derivative_finds_the_variable_of_the_same_table():
    table = Table(X)
    np.testing.assert_allclose(Vi(table).sqnorm2().grad(Vi(table), 1).dense(), 2 * X[:, None])


def test_a_table_that_has_changed_its_shape_is_refused():
    table = Table(X)
    lazy = Vi(table)
    table.values = X[:3]
    with pytest.raises(ValueError, match=r"held float64 of shape \(5, 2\).* now holds float64 of shape \(3, 2\)"):
        lazy.dense()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.ones(5, 2), r"cannot mix NumPy and torch: convert it with x.detach\(\).cpu\(\).numpy\(\)"),
        (of_package("cupy", "__array__", "__dlpack__"), r"cupy.Array.*no implicit conversion.*x.get\(\)"),
        (of_package("jax", "__array__"), "jax.pure_callback"),
        (of_package("other", "__dlpack__"), r"np.from_dlpack\(x\)"),
        (Table([["a", "b"]]), "Table holds values that are not numbers.*<U1"),
        (Table([[1.0, None]]), "not numbers.*object"),
        ([[1.0, 2.0], [3.0]], "np.asarray fails on it"),
    ],
)
def test_numpy_says_why_it_cannot_convert(data, message):
    for use in (Vi, Vij, kernel().__matmul__, kernel().solve, lambda x: cluster.grid_cluster(x, 1)):
        with pytest.raises(TypeError, match=message):
            use(data)


@pytest.mark.parametrize(
    ("data", "conversion"),
    [
        (X, "torch.from_numpy(x)"),
        (of_package("pandas", "__array__"), "torch.tensor(x.to_numpy())"),
        (of_package("jaxlib", "__array__", "__dlpack__"), "torch.from_dlpack(x)"),
        (Table(X), "torch.tensor(np.asarray(x))"),
        ([[True, False]], "torch.tensor(x)"),
    ],
)
def test_torch_names_the_conversion(data, conversion):
    labels = portalazy.torch.Vi(torch.from_numpy(LABELS)[:, None])
    K = labels * labels.t()
    uses = [portalazy.torch.Vi, portalazy.torch.Vij, K.__add__, K.__matmul__, K.masked, K.solve, (K @ K).__add__]
    for use in (*uses, lambda table: portalazy.lookup(table, labels), portalazy.torch.Vi(0, 2).sum(dim=1)):
        with pytest.raises(TypeError) as caught:
            use(data)
        assert conversion in str(caught.value)
        assert ("cannot mix" in str(caught.value)) == (data is X)


def test_a_sparse_matrix_is_no_dense_operand():
    with pytest.raises(TypeError, match=r"goes in Vij\(A\)"):
        kernel() @ scipy.sparse.eye_array(5)
