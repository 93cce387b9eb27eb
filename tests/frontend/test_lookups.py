"""Tables: spellings, index types, errors, and gradients under load. Conformance crosses them with every plan."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import portalazy
import portalazy.numpy
from portalazy import lookup
from portalazy._runtime.devices.discovery import backend
from portalazy.torch import LazyTensor, Pm, Vi, Vj

torch.manual_seed(0)
A = torch.randn(7, 9)
ROWS, COLUMNS = torch.randint(7, (70, 1)), torch.randint(9, (40, 1))
I_i, J_j = Vi(ROWS), Vj(COLUMNS)
DENSE = A[ROWS, COLUMNS.T]


def test_the_three_spellings():
    for lazy in (A[I_i, J_j], lookup(A, I_i, J_j), LazyTensor(A.view(-1))[I_i * 9 + J_j]):
        assert_close(lazy.dense(), DENSE)
        assert_close(lazy.sum(dim=0), DENSE.sum(0)[:, None])
        assert_close(lazy.min(dim=1), DENSE.amin(1, keepdim=True))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int32", "uint64", "float32", "float64"])
def test_index_types(dtype):
    rows, columns = portalazy.numpy.Vi(ROWS.numpy().astype(dtype)), portalazy.numpy.Vj(COLUMNS.numpy())
    found = lookup(A.numpy(), rows, columns).dense()
    assert found.dtype == np.float32
    np.testing.assert_array_equal(found, DENSE.numpy())


@pytest.mark.parametrize("table", [A.double(), (A * 10).to(torch.int8), A > 0], ids=lambda table: str(table.dtype))
def test_table_types(table):
    assert_close(lookup(table, I_i, J_j).sum(dim=1), table[ROWS, COLUMNS.T].sum(1, keepdim=True))


def test_ranks_slices_and_integers():
    table = torch.randn(7, 3, 9, 2, dtype=torch.float64, requires_grad=True)
    rows, columns = ROWS, COLUMNS.T
    for found, expected in [
        (lookup(table, I_i, -1, J_j), table[rows, -1, columns]),
        (lookup(table, I_i, slice(1, 3), J_j), table[rows, 1:3, columns].flatten(2)),
        (lookup(table, ..., J_j, 0), table[..., columns, 0].permute(2, 3, 0, 1).flatten(2)),
        (lookup(table, I_i), table[rows].flatten(2)),
        (lookup(table[:, 0, :, 0].T, J_j, I_i), table[rows, 0, columns, 0][..., None]),
    ]:
        found, expected = found.sum(dim=1), expected.sum(1)
        assert_close(found, expected)
        assert_close(*(torch.autograd.grad(result.square().sum(), table) for result in (found, expected)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.usefixtures("device_in_use")
def test_long_lines_are_cached_along_either_axis(dtype):
    table, rows, columns = torch.randn(37, 53, dtype=dtype), torch.randint(37, (70, 1)), torch.randint(53, (90, 1))
    lazy = table[Vi(rows), Vj(columns)]
    for dim in (0, 1):
        assert "copies its lines" in str(lazy.explain(dim=dim))
        assert_close(lazy.sum(dim=dim)[:, 0], table[rows, columns.T].sum(dim))


def test_a_vector_of_indices():
    pairs = torch.randint(-7, 7, (5, 2))
    assert_close(lookup(A, Vi(pairs), J_j).dense(), A[pairs[:, None], COLUMNS])


def test_an_expanded_table_has_a_gradient_for_each_batch_entry():
    table, scale = A.expand(3, 7, 9).requires_grad_(), torch.randn(3, 1, 1)
    (lookup(table, I_i, J_j, batch_dims=1).sum(dim=2) * scale).sum().backward()
    counts = torch.bincount((ROWS * 9 + COLUMNS.T).flatten(), minlength=63).view(7, 9)
    assert_close(table.grad, counts * scale)


@pytest.mark.parametrize("bad", [7, -8, 2**40, -(2**63)])
@pytest.mark.usefixtures("device_in_use")
def test_an_index_out_of_range(bad):
    rows = ROWS.clone()
    rows[-1] = bad
    for dim in (0, 1):
        with pytest.raises(IndexError, match=f"Index {bad} is out of range for an axis of size 7"):
            lookup(A, Vi(rows), J_j).sum(dim=dim)
    assert_close(lookup(A, I_i, J_j).sum(dim=1), DENSE.sum(1, keepdim=True))


@pytest.mark.parametrize(
    ("bad", "message"),
    [(1.5, "1.5 .* not a whole number"), (9.0, "Index 9 is out"), (float("nan"), "nan"), (1e30, "out of range")],
)
def test_a_computed_index_that_is_bad_for_one_pair(bad, message):
    x, y = torch.zeros(70, 1), torch.zeros(200, 1)
    x[33], y[150] = 1, bad
    with pytest.raises(IndexError, match=message):
        Pm(A[0])[Vi(x) * Vj(y)].sum(dim=1)


def test_a_vector_that_is_no_table_checks_its_index():
    with pytest.raises(IndexError, match="size 3"):
        Vi(torch.ones(70, 3))[J_j].sum(dim=1)


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda: lookup(A, 1, 2), TypeError, "lazy index"),
        (lambda: A.numpy()[portalazy.numpy.Vi(ROWS.numpy())], TypeError, r"portalazy\.lookup"),
        (lambda: lookup(A.numpy(), I_i), TypeError, "torch array"),
        (lambda: lookup(A, I_i, J_j, I_i), IndexError, "Too many"),
        (lambda: lookup(A, I_i, 9), IndexError, "Index 9"),
        (lambda: lookup(A, I_i, COLUMNS), TypeError, "Vj"),
        (lambda: lookup(A, I_i > 0), TypeError, "condition"),
        (lambda: lookup(A[:0], I_i), IndexError, "size 0"),
        (lambda: lookup(A, I_i, batch_dims=2), ValueError, "no axis"),
        (lambda: lookup(A, Vi(ROWS.expand(70, 2)), Vj(COLUMNS.expand(40, 3))), ValueError, "2 and 3"),
        (lambda: Pm(torch.empty(2**24 + 1, dtype=torch.int8))[I_i * 1.0], ValueError, "count exactly"),
    ],
)
def test_mistakes(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


def test_a_new_table_size_compiles_nothing(spy):
    for side in (9, 50, 3000):
        lookup(torch.randn(side, side), I_i, J_j).sum(dim=1)
        Pm(torch.randn(side))[J_j - I_i].sum(dim=1)
    assert len(spy.sources) == 2


def test_a_table_beyond_two_to_the_31():
    table = np.zeros((2**16, 2**15 + 1), np.int8)  # Only the pages that are touched take memory.
    table[-1, -1], table[-1, 0] = 5, 3
    rows, columns = portalazy.numpy.Vi(np.array([[2**16 - 1]], np.int32)), portalazy.numpy.Vj(np.array([[0], [2**15]]))
    assert lookup(table, rows, columns).dense().tolist() == [[3, 5]]
    flat = portalazy.numpy.Pm(table.reshape(-1))
    assert flat[rows * (2**15 + 1) + columns].dense().tolist() == [[3, 5]]
    assert (flat[table.size - 1] + 0 * columns).dense().tolist() == [[5, 5]]
    for whole in (lambda: flat * rows, lambda: flat.sum(-1), lambda: flat.sum(dim=1)):
        with pytest.raises(ValueError, match="A vector can have at most"):
            whole()


@pytest.mark.parametrize("entries", [4, 2**22])
@pytest.mark.parametrize("spelling", ["by axis", "flat"])
def test_a_gradient_of_more_terms_than_float32_counts(entries, spelling):
    """A small table is summed in a table cache, and a large one by atomic additions."""
    table = torch.zeros(1, entries, requires_grad=True)
    rows, columns = Vi(torch.zeros(6000, 1, dtype=torch.int64)), Vj(torch.zeros(6000, 1, dtype=torch.int64))
    read = lookup(table, rows, columns) if spelling == "by axis" else Pm(table[0])[rows + columns]
    (read * 0.1).sum(dim=1).sum().backward()
    assert table.grad[0, 0].item() == pytest.approx(3.6e6, rel=1e-5)
    assert not table.grad[0, 1:].any()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def table_gradient():
    generator = torch.Generator().manual_seed(0)
    table, x = A.clone().requires_grad_(), torch.randn(3000, 1, generator=generator)
    labels = torch.randint(7, (3000, 1), generator=generator)
    (lookup(table, Vi(labels), Vj(labels)) * Vi(x) * Vj(x)).sum(dim=1).sum().backward()
    return table.grad


@pytest.mark.usefixtures("device_in_use")
def test_deterministic_gradients(deterministic):
    first = table_gradient()
    assert all(torch.equal(table_gradient(), first) for _ in range(5))


def test_a_gpu_refuses_as_torch_does(deterministic):
    gpu = backend("cpu").variant(limits=replace(backend("cpu").limits, is_gpu=True))
    with portalazy.use(gpu):
        with pytest.raises(RuntimeError, match="deterministic"):
            table_gradient()
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="deterministic"):
            table_gradient()


def test_the_table_is_neither_copied_nor_kept_per_thread(spy):
    table = torch.randn(300, 300, requires_grad=True)
    lazy = lookup(table, I_i, J_j)
    assert lazy._formula.values[0].data_ptr() == table.data_ptr()
    result = (lazy + table[I_i + 1, J_j] * table[Vi(ROWS.expand(70, 3)), J_j]).sum(dim=1).sum()
    spy.allocated.clear()
    result.backward()
    assert sum(spy.allocated) < 2.1 * table.nbytes
    exact, rows, columns = table.detach().double().requires_grad_(), ROWS, COLUMNS.T
    (3 * (exact[rows, columns] + exact[rows + 1, columns] * exact[rows, columns])).sum().backward()
    assert (table.grad - exact.grad).norm() < 1e-5 * exact.grad.norm()


def test_a_transposed_table_is_read_in_place():
    table = A.clone()
    lazy = table.T[J_j, I_i]
    table += 1
    assert_close(lazy.dense(), DENSE + 1)


def test_an_entry_keeps_the_sign_of_its_zero():
    assert (Vj(torch.ones(2, 1)) / torch.tensor([-0.0])[I_i * 0]).sum(dim=1).unique().tolist() == [-float("inf")]
