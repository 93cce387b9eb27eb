"""A pattern follows its arrays, however they are written. torch's version counter sees none of these writes."""

import multiprocessing

import numpy as np
import pytest
import torch
import torch.distributed as dist

from portalazy import masks
from portalazy._frontend.inputs import array_cache
from portalazy.torch import Vi, Vij, Vj

pytestmark = pytest.mark.torch_release


def by_a_collective(array, new, folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=0, world_size=1)
    try:
        dist.scatter(array, [new])
    finally:
        dist.destroy_process_group()


def by_another_process(array, new, folder):
    views = array.numpy(), new.numpy()
    process = multiprocessing.get_context("fork").Process(target=np.copyto, args=views)
    process.start()
    process.join()


WRITES = {
    "data": lambda array, new, folder: array.data.copy_(new),
    "numpy": lambda array, new, folder: np.copyto(array.numpy(), new.numpy()),
    "dlpack": lambda array, new, folder: torch.from_dlpack(array).copy_(new),
    "storage": lambda array, new, folder: array.untyped_storage().copy_(new.untyped_storage()),
    "collective": by_a_collective,
    "process": by_another_process,
}


def ones(rows, columns):
    return Vi(torch.ones(rows, 1)) * Vj(torch.ones(columns, 1))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("points", [100, 10_000, 300_000], ids=["small", "compared", "hashed"])
@pytest.mark.parametrize("write", WRITES)
def test_one_changed_label_is_seen(write, points, tmp_path):
    if write == "process" and "fork" not in multiprocessing.get_all_start_methods():
        pytest.skip("this system has no fork")
    labels = torch.zeros(points, dtype=torch.int64)
    labels = labels.share_memory_() if write == "process" else labels
    old = ones(points, 2).masked(masks.segments(labels, [0, 1]))
    assert old.sum(dim=0).tolist() == [[points], [0]]
    WRITES[write](labels, (torch.arange(points) == points - 1).long(), tmp_path)
    for lazy in (ones(points, 2).masked(masks.segments(labels, [0, 1])), old):
        assert lazy.sum(dim=0).tolist() == [[points - 1], [1]]


def test_every_kind_of_pattern_is_made_again_from_refilled_arrays():
    size, count = 300, 9000
    edges, keep, weights = torch.zeros(2, count, dtype=torch.int64), torch.zeros(size, size) > 0, torch.ones(count)
    singles = torch.arange(size)[:, None] + torch.arange(2)
    for _ in range(2):
        matrix = torch.sparse_coo_tensor(edges, weights, (size, size), check_invariants=True)
        degrees = torch.bincount(edges[0], minlength=size).float()
        assert torch.equal(Vij(weights, indices=edges, shape=(size, size)).sum(dim=1)[:, 0], degrees)
        assert torch.equal(Vij(matrix).sum(dim=1)[:, 0], degrees)
        by_blocks = ones(size, size).masked(masks.blocks(singles, singles, keep))
        assert torch.equal(by_blocks.sum(dim=1)[:, 0], keep.sum(1).float())
        edges.data.random_(size)
        keep.data.random_(2)


def test_a_reduction_reads_each_array_once(monkeypatch):
    """On a GPU, each comparison is a wait."""
    labels, compared, is_same = torch.arange(6) // 2, [], array_cache._is_same
    monkeypatch.setattr(array_cache, "_is_same", lambda *both: compared.append(both) or is_same(*both))
    for _ in range(3):
        compared.clear()
        ones(6, 6).masked(masks.segments(labels)).sum(dim=1)
        assert len(compared) == 1
