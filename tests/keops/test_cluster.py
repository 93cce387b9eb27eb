"""The cluster helpers, in both libraries."""

import doctest

import numpy as np
import pytest
import torch

import portalazy.numpy.cluster
import portalazy.torch.cluster


@pytest.fixture(params=["torch", "numpy"])
def library(request):
    if request.param == "torch":
        return portalazy.torch.cluster, lambda values: torch.from_numpy(np.array(values))
    return portalazy.numpy.cluster, np.array


def test_examples_run(library):
    for name in library[0].__all__:
        runner = doctest.DocTestRunner()
        for example in doctest.DocTestFinder().find(getattr(library[0], name), name, globs=dict(vars(library[0]))):
            runner.run(example)
        assert runner.tries > 0 and runner.failures == 0, name


@pytest.mark.parametrize(
    ("dimension", "size", "offset", "dtype"),
    [
        (1, 0.25, 0, "float32"),
        (2, [0.5, 0.125], -3, "float64"),
        (3, 2.0**-12, 0, "float32"),
        (3, 2.0**-140, 0, "float32"),
        (2, 0.25, 2.0**40, "float64"),
        (40, 0.25, 0, "float64"),
    ],
)
def test_grid_labels_rank_the_occupied_cells(library, dimension, size, offset, dtype):
    cluster, array = library
    x = np.random.default_rng(0).integers(0, 2**14, (150, dimension)) / 2**12
    x = np.concatenate([x, x[:50], np.zeros((1, dimension))])  # With a point at a corner, both grids are the same.
    cells = [tuple(cell) for cell in np.floor(x / size)]
    labels = cluster.grid_cluster(array((x + offset).astype(dtype)), size)
    assert labels.dtype in (torch.int32, np.int64)
    assert labels.tolist() == [sorted(set(cells)).index(cell) for cell in cells]


def test_the_grid_starts_at_the_lowest_point_in_torch_and_at_the_origin_in_numpy():
    x = np.array([[0.9], [1.1]])
    assert portalazy.torch.cluster.grid_cluster(torch.from_numpy(x), 1).tolist() == [0, 0]
    assert portalazy.numpy.cluster.grid_cluster(x, 1).tolist() == [0, 1]


def test_ranges_and_centroids_describe_the_sorted_points(library):
    cluster, array = library
    generator = np.random.default_rng(0)
    x, weights = array((generator.random((3000, 2)) + 1000).astype("float32")), array(generator.random(3000) + 0.1)
    labels = cluster.grid_cluster(x, 0.4)
    ranges, centroids, masses = cluster.cluster_ranges_centroids(x, labels, weights)
    (points, sorted_weights), sorted_labels = cluster.sort_clusters((x, weights), labels)
    assert centroids.dtype == x.dtype and ranges[-1, 1] == 3000
    for label, (start, end) in enumerate(ranges.tolist()):
        assert (sorted_labels[start:end] == label).all() and (points[start:end] == x[labels == label]).all()
        own = np.asarray(sorted_weights[start:end])
        np.testing.assert_allclose(centroids[label], np.average(points[start:end], 0, own), rtol=1e-7)
        np.testing.assert_allclose(masses[label], own.sum(), rtol=1e-12)
    assert (cluster.cluster_centroids(x, labels, weights=weights[:, None], weights_c=2 * masses) == centroids / 2).all()


def test_no_points_and_huge_clusters(library):
    cluster, array = library
    x = array(np.zeros((0, 3)))
    shapes = [tuple(part.shape) for part in cluster.cluster_ranges_centroids(x, cluster.grid_cluster(x, 1.0))]
    assert shapes == [(0, 2), (0, 3), (0,)]
    sizes = array(np.array([2**24, 1, 1], "float32"))
    assert cluster.cluster_ranges(None, sizes)[-1].tolist() == [2**24 + 1, 2**24 + 2]


def test_centroids_have_gradients_and_zero_weights_are_raised():
    cluster, labels = portalazy.torch.cluster, torch.tensor([1, 0, 1, 2, 0], dtype=torch.int32)
    x, weights = (torch.rand(*shape, dtype=torch.float64, requires_grad=True) for shape in ((5, 2), (5,)))
    assert torch.autograd.gradgradcheck(lambda x, w: cluster.cluster_ranges_centroids(x, labels, w)[1:], (x, weights))
    assert torch.autograd.gradcheck(lambda x, w: cluster.cluster_ranges_centroids(x, labels, w)[1:], (x, weights))
    torch.testing.assert_close(cluster.cluster_ranges_centroids(x, labels, torch.zeros(5))[1][2], x[3])


def test_from_matrix_lists_the_kept_blocks_both_ways(library):
    cluster, array = library
    rows, columns = array([[0, 2], [2, 6]]), array([[0, 3], [3, 5], [5, 9]])
    keep = array([[True, False, True], [False, False, True]])
    ranges = cluster.from_matrix(rows, columns, keep)
    assert [part.tolist() for part in ranges[1::3]] == [[2, 3], [1, 1, 3]]
    assert [part.tolist() for part in ranges[2::3]] == [[[0, 3], [5, 9], [5, 9]], [[0, 2], [0, 2], [2, 6]]]
    transposed = cluster.from_matrix(columns, rows, 1 * keep.T)
    assert [part.tolist() for part in cluster.swap_axes(ranges)] == [part.tolist() for part in transposed]
    assert cluster.swap_axes(None) is None


def test_bad_input_is_named(library):
    cluster, array = library
    x, labels, ranges = array([[0.0, 1.0], [2.0, 3.0]]), array([0, 1]), array([[0, 1], [1, 2]])
    for message, function, *arguments in (
        (r"shape \(M, D\)", cluster.grid_cluster, x[0], 1.0),
        ("positive number", cluster.grid_cluster, x, 0.0),
        ("each of the 2 axes", cluster.grid_cluster, x, [1.0, 1.0, 1.0]),
        ("NaN or infinity", cluster.grid_cluster, x + np.inf, 1.0),
        ("too small", cluster.grid_cluster, x, 1e-320),
        ("array, not str", cluster.grid_cluster, "x", 1.0),
        ("holds -1", cluster.cluster_ranges, -labels),
        ("must hold integers", cluster.cluster_ranges, x[0]),
        ("whole numbers", cluster.cluster_ranges, labels, x[1] / 2),
        ("each of the 2 points", cluster.cluster_centroids, x, labels[:1]),
        ("labels go up to 1", cluster.cluster_centroids, x, labels, labels[1:]),
        (r"weights needs the shape \(2,\)", cluster.cluster_ranges_centroids, x, labels, x[0, :1]),
        ("1 labels cannot sort", cluster.sort_clusters, [x], labels[:1]),
        ("ranges_j must be integers", cluster.from_matrix, ranges, x, x > 0),
        (r"keep needs the shape \(2, 2\)", cluster.from_matrix, ranges, ranges, x[:1] > 0),
        ("must hold conditions", cluster.from_matrix, ranges, ranges, x),
        ("six arrays", cluster.swap_axes, (ranges,) * 3),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            function(*arguments)
