"""Snapshots stay on a device, and are never stale. PoCL plays a GPU with a memory of its own."""

import ctypes
import gc
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
import torch

import portalazy
from portalazy import resident
from portalazy._runtime.devices import automatic
from portalazy.backends import device_copies, opencl
from portalazy.backends.opencl import driver
from portalazy.torch import Vi, Vj


@pytest.fixture(scope="module")
def discrete(missing):
    device = next(iter(opencl.discover()), None) or missing("no OpenCL device: install pocl-opencl-icd")
    device = device.variant(replace(device.limits, memory=2**18))
    device.zero_copy = False
    return device


@pytest.fixture
def copied(discrete, monkeypatch):
    """The size of each copy to the device."""
    sizes, make = [], driver._Queue._buffer

    def counted(queue, flags, size, array):
        sizes.extend([] if array is None else [size])
        return make(queue, flags, size, array)

    monkeypatch.setattr(driver._Queue, "_buffer", counted)
    with portalazy.use(discrete):
        yield sizes
    if device_copies.SNAPSHOTS:
        gc.collect()
    assert not device_copies.kept_bytes(discrete) and not device_copies.SNAPSHOTS


def whole_numbers(count):
    return torch.randint(9, (count, 1)).float()


def check_products(x, y):
    assert torch.equal((Vi(x) * Vj(y)).sum(dim=1), x * y.sum())


def read(device, *arrays):
    with device.queue() as queue:
        for array in arrays:
            queue.read(array)


def test_a_loop_copies_a_snapshot_once(copied):
    x = resident(whole_numbers(1000))
    for _ in range(3):
        check_products(x, whole_numbers(10))
    check_products(x[:, :], x.view(1000, 1))
    assert copied == [4000, 40, 40, 40]


def test_a_snapshot_is_a_read_only_copy(copied, discrete):
    original = np.arange(6.0).reshape(2, 3)
    snapshot = resident(original)
    original[:] = 0
    assert type(snapshot) is np.ndarray and snapshot.tolist() == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ValueError, match="read-only"):
        snapshot[0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        snapshot.flags.writeable = True
    for _ in range(2):
        read(discrete, snapshot, snapshot[:, None], snapshot.T, original)
    assert copied == [48] * 4
    assert resident(original[:0]).shape == (0, 3)


def test_a_view_keeps_the_copy_and_the_last_one_frees_it(copied, discrete):
    view = resident(np.zeros(100))[50:]
    read(discrete, view)
    assert device_copies.kept_bytes(discrete) == 400
    del view
    assert device_copies.kept_bytes(discrete) == 0


def test_many_views_take_bounded_memory(copied, discrete):
    snapshot = resident(np.zeros(100))
    read(discrete, *(snapshot[start : start + 50] for start in range(50)))
    assert device_copies.kept_bytes(discrete) == 2 * snapshot.nbytes


def fused_step(x):
    parameter = torch.nn.Parameter(x)
    parameter.grad = torch.zeros_like(x).index_fill(0, torch.tensor([3]), 1)
    check_products(parameter, whole_numbers(10))
    torch._fused_sgd_(
        [parameter.data], [parameter.grad], [], weight_decay=0, momentum=0, lr=1, dampening=0,
        nesterov=False, maximize=False, is_first_step=True,
    )  # fmt: skip


def move_and_edit(x):
    x.share_memory_().data[3] += 1


@pytest.mark.parametrize("inference", [False, True])
def test_an_edited_tensor_is_copied_again(copied, inference):
    edits = [lambda x: x[3:4].add_(1), lambda x: x.data[3].add_(1), lambda x: x.numpy()[3].fill(-1), move_and_edit]
    for edit in edits if inference else [*edits, fused_step]:
        with torch.inference_mode(inference):
            x, y = resident(whole_numbers(4000)), whole_numbers(10)
            check_products(x, y)
            edit(x)
            check_products(x, y)


@pytest.mark.parametrize("view", [np.asarray, np.transpose, lambda array: array[1:, 2:7]], ids=["all", "T", "block"])
def test_a_write_that_ignores_the_read_only_flag_is_seen(copied, discrete, view):
    """`numpy.add.at` and SciPy's `overwrite_a` are such writes."""
    snapshot = resident(np.zeros((5, 10)))
    read(discrete, view(snapshot), view(snapshot))
    ctypes.c_double.from_address(snapshot[3, 4:].ctypes.data).value = 1
    read(discrete, view(snapshot), view(snapshot))
    assert copied == [view(snapshot).nbytes] * 2
    assert device_copies.kept_bytes(discrete) == view(snapshot).nbytes


def test_gradients_reach_the_original():
    x, y = whole_numbers(5).requires_grad_(), whole_numbers(7)
    (Vi(resident(x)) * Vj(y)).sum(dim=1).sum().backward()
    assert (x.grad == y.sum()).all()
    assert torch.equal(torch.func.grad(lambda x: (Vi(resident(x)) * Vj(y)).sum(dim=1).sum())(x), x.grad)
    with torch.no_grad():
        assert not resident(x).requires_grad


def test_of_a_snapshot_larger_than_the_device_a_part_stays(copied, discrete):
    y, totals = resident(whole_numbers(2**16)), []
    for _ in range(3):
        copied.clear()
        check_products(whole_numbers(4), y)
        totals.append(sum(copied))
    kept = device_copies.kept_bytes(discrete)
    assert discrete.limits.room / 2 < kept < discrete.limits.room
    assert totals[0] >= y.nbytes and totals[1:] == [totals[0] - kept] * 2


def test_other_calls_work_around_what_stays(copied, discrete):
    snapshot, y = resident(np.zeros(90_000, np.uint8)), whole_numbers(20_000)
    check_products(whole_numbers(4), y)
    assert max(copied) == y.nbytes
    read(discrete, snapshot)
    copied.clear()
    check_products(whole_numbers(4), y)
    assert max(copied) + snapshot.nbytes <= discrete.limits.room


def test_snapshots_give_way_when_memory_runs_out(copied, discrete, monkeypatch):
    x, scratch = resident(whole_numbers(4000)), driver._Queue.scratch
    check_products(x, x[:10])

    def crowded(queue, size):
        if device_copies.kept_bytes(discrete):
            raise MemoryError
        return scratch(queue, size)

    monkeypatch.setattr(driver._Queue, "scratch", crowded)
    check_products(x, x[:10])


def test_the_automatic_choice_counts_no_copy_for_a_snapshot(monkeypatch):
    asked = []
    monkeypatch.setattr(automatic, "repays_the_copy", lambda work, size: asked.append(size))
    x, y = torch.zeros(10**4, 1), torch.zeros(10**5, 1)
    for columns in (y, resident(y)):
        (Vi(x) * Vj(columns)).explain()
    assert max(asked) - min(asked) == y.nbytes


@pytest.mark.parametrize(
    "value",
    ["points", scipy.sparse.eye(2), torch.eye(2).to_sparse(), np.ma.masked_array([1.0]), Vi(torch.ones(2, 1))],
    ids=type,
)
def test_only_plain_arrays_are_taken(value):
    with pytest.raises(TypeError, match="resident takes"):
        resident(value)
