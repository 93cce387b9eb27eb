"""The programs in examples/ do what they say, at a small size, and their formulas agree with plain torch."""

import re
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from matplotlib.image import imread
from scipy.optimize import linear_sum_assignment
from scipy.spatial import cKDTree
from scipy.spatial.distance import cdist
from scipy.special import logsumexp

import portalazy
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.devices.discovery import backend
from portalazy.torch.cluster import grid_cluster

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def on_cpu():
    with portalazy.use("cpu"):
        yield


@pytest.fixture
def printed_numbers(monkeypatch, capsys, tmp_path):
    """Runs an example, checks that it drew something, and gives the decimal numbers that it printed."""

    def run(name, *options):
        picture = tmp_path / "picture.png"
        monkeypatch.setattr(sys, "argv", [name, str(picture), *options])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        # Axes and titles are grey, so only the data has colour.
        is_coloured = np.ptp(imread(picture)[..., :3], axis=-1) > 0.1
        assert min(is_coloured.shape) > 150
        assert is_coloured.any(axis=0).mean() > 0.3
        assert is_coloured.any(axis=1).mean() > 0.3
        return [float(number) for number in re.findall(r"-?\d+\.\d+", capsys.readouterr().out)]

    return run


def example(name):
    return SimpleNamespace(**runpy.run_path(str(ROOT / "examples" / name)))


def error(value, reference):
    assert value.shape == reference.shape
    return ((value - reference).norm() / reference.norm()).item()


def in_float64(tensors):
    return [tensor.detach().double().requires_grad_() for tensor in tensors]


def test_the_learned_distance_trains(printed_numbers):
    first, last, accuracy = printed_numbers("learned_distance.py", "--points", "100", "--steps", "40")
    assert last < first / 5
    assert accuracy > 0.9


def test_the_lookup_cost_trains(printed_numbers):
    first, last = printed_numbers("lookup_cost.py", "--points", "300")
    assert last < first / 100


def test_the_quadrature_convolution_trains(printed_numbers):
    first, last = printed_numbers("quadrature_convolution.py", "--points", "400", "--batch", "2", "--steps", "60")
    assert last < min(first / 2, 0.6)  # An output of zeros scores 1.


def kept_pairs(x, y, cell, reach):
    """The i and the j of each pair whose cells are near, found without ranges."""
    centroids = []
    for points in (x, y):
        labels = grid_cluster(points, cell).long()
        means = torch.stack([points[labels == label].mean(0) for label in labels.unique()])
        centroids.append(means[labels])
    return torch.from_numpy(cdist(*centroids) < reach).nonzero().T


def test_the_quadrature_convolution_matches_a_list_of_pairs_at_full_size():
    script = example("quadrature_convolution.py")
    layer = script.QuadratureConvolution(torch.rand(2500, 2), torch.rand(2500, 2))
    layer.rho.data.uniform_(0.5, 1.5)
    features, cotangent = torch.randn(8, 2500, 4, requires_grad=True), torch.randn(8, 2500, 16)
    inputs = [features, layer.rho, *layer.matrices]
    output = layer(features)
    gradients = torch.autograd.grad(output, inputs, cotangent)

    pairs = kept_pairs(layer.x, layer.y, script.CELL, script.REACH)
    assert 0.02 < pairs.shape[1] / 2500**2 < 0.06
    features, rho, first, second, third = references = in_float64(inputs)
    expected = torch.zeros(8, 2500, 16, dtype=torch.float64)
    for i, j in pairs.split(4096, dim=1):
        offsets = (layer.x.double()[i] - layer.y.double()[j]) / script.REACH
        hidden = F.linear(F.linear(offsets, first.view(8, 2)).sin(), second.view(8, 8)).sin()
        filters = F.linear(hidden, third.view(64, 8)) * rho[i, None] / (2500 * script.REACH**2)
        terms = torch.einsum("pco,bpc->bpo", filters.view(-1, 4, 16), features[:, i])
        terms.backward(cotangent[:, j].double())
        expected.index_add_(1, j, terms.detach())

    assert output.dtype == torch.float32
    assert error(output, expected) <= 1e-5
    for gradient, reference in zip(gradients, references, strict=True):
        assert error(gradient, reference.grad) <= 1e-5


def test_graph_attention_trains(printed_numbers):
    alone, attending = printed_numbers("graph_attention.py", "--nodes", "600", "--steps", "30")
    assert alone < 0.7
    assert attending > 0.85


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_graph_attention_matches_dense_attention(layout):
    layer = example("graph_attention.py").GraphAttention(inputs=8, outputs=4, heads=4)
    linked = torch.rand(150, 150) < 0.06
    linked[3], linked[7] = True, False  # A hub, and a node with nothing to attend to.
    inputs = [torch.randn(150, 8, requires_grad=True), layer.projection, layer.query, layer.key]
    output, cotangent = layer(inputs[0], linked.float().to_sparse(layout=layout)), torch.randn(150, 4, 4)

    features, projection, query, key = references = in_float64(inputs)
    values = features @ projection
    scores = F.leaky_relu(values @ query + (values @ key).mT, 0.2)
    weights = scores.masked_fill(~linked, -1e9).softmax(-1) * linked
    expected = (weights @ values).transpose(0, 1)

    assert error(output, expected) <= 1e-5
    assert not output[7].any()
    expected.backward(cotangent.double())
    for gradient, reference in zip(torch.autograd.grad(output, inputs, cotangent), references, strict=True):
        assert error(gradient, reference.grad) <= 1e-5


def test_the_kernel_density_is_near_the_true_one(printed_numbers):
    bandwidth, mass, distance = printed_numbers("kernel_density.py", "--points", "2000")
    assert 0.02 < bandwidth < 0.08  # A sample that counted itself would choose the smallest, 0.01.
    assert mass == pytest.approx(1, abs=1e-3)
    assert distance < 0.15


def test_the_leave_one_out_score_matches_a_dense_one():
    samples = torch.randn(200, 2).numpy()
    logs = -cdist(samples, samples, "sqeuclidean") / (2 * 0.1**2) - np.log(2 * np.pi * 0.1**2)
    np.fill_diagonal(logs, -np.inf)
    score = example("kernel_density.py").leave_one_out_score(samples, 0.1)
    assert score == pytest.approx(logsumexp(logs, axis=1).mean(), rel=1e-5)


def test_a_vote_of_neighbours_outweighs_wrong_labels(printed_numbers):
    one, fifteen = printed_numbers("nearest_neighbours.py", "--points", "1000")
    assert 0.75 < one < 0.87  # Two labels in fifteen are wrong.
    assert fifteen > 0.92


def test_k_means_comes_close_to_hexagons(printed_numbers):
    first, last, hexagons = printed_numbers("k_means.py", "--points", "3000", "--clusters", "20")
    assert last < first / 1.5
    assert last == pytest.approx(hexagons, rel=0.1)


def test_sinkhorn_comes_close_to_the_best_assignment(printed_numbers):
    misplaced, cost = printed_numbers("sinkhorn_transport.py", "--points", "300")
    torch.manual_seed(0)
    costs = cdist(*example("sinkhorn_transport.py").disc_and_flower(300), "sqeuclidean")
    assert misplaced < 0.01
    assert cost == pytest.approx(costs[linear_sum_assignment(costs)].mean(), rel=0.05)


@pytest.mark.filterwarnings("error:solve did not converge")
def test_the_gaussian_process_sees_through_the_noise(printed_numbers):
    *_, noise, true_noise, distance, covered = printed_numbers("gaussian_process.py", "--points", "900")
    assert noise == pytest.approx(true_noise, rel=0.15)
    assert distance < noise / 3
    assert covered > 0.85


def test_the_gaussian_process_matches_a_dense_solve():
    script = example("gaussian_process.py")
    x, values, queries = (torch.randn(count, 1, dtype=torch.float64) for count in (150, 150, script.QUERIES))
    mean, deviation = script.posterior(x, values, queries, 0.4, 1.0, 0.3, eps=1e-8)

    K, across = ((-((x - points.T) ** 2) / (2 * 0.4**2)).exp() for points in (x, queries))
    weights = torch.linalg.solve(K + 0.3**2 * torch.eye(150, dtype=torch.float64), across)
    assert error(mean, weights.T @ values[:, 0]) <= 1e-5
    assert error(deviation, (1 - (weights * across).sum(0)).sqrt()) <= 1e-5


def test_atoms_keep_their_energy_while_they_condense(printed_numbers):
    first, last, change, shell = printed_numbers("molecular_dynamics.py", "--across", "20", "--steps", "400")
    assert last < first - 0.3
    assert change < 1e-3
    assert abs(shell - 2 ** (1 / 6)) < 0.05


def test_the_forces_on_atoms_skip_pairs_and_match_a_list_of_neighbours():
    script, side = example("molecular_dynamics.py"), 192.0
    # Distances are exact, so both sides agree on which pairs are within the cut-off.
    x = 1.2 * torch.cartesian_prod(*[torch.arange(160)] * 2) + 0.3 * torch.rand(160**2, 2)
    x = (256 * x).round() / 256
    assert "a walk of a tree" in repr(script.pair_energies(x, side).explain())
    energies, forces = script.energies_and_forces(x, side)

    (atoms,) = in_float64([x])
    i, j = cKDTree(x, boxsize=side).query_pairs(script.CUTOFF - 1e-9, output_type="ndarray").T
    squares = ((atoms[i] - atoms[j] + side / 2) % side - side / 2).square().sum(1)
    total = (script.potential(squares) - script.potential(script.CUTOFF**2)).sum()
    total.backward()
    assert error(energies.double().sum(), total) <= 1e-5
    assert error(forces, -atoms.grad) <= 1e-5


def test_a_galaxy_keeps_its_energy(printed_numbers):
    first, last, force_error = printed_numbers("galaxy.py", "--stars", "1500", "--steps", "30")
    assert last == pytest.approx(first, rel=2e-3)
    assert force_error <= 1e-2


def test_a_far_field_gives_the_pull_of_stars_to_the_tolerance():
    script = example("galaxy.py")
    x, _ = script.disc(6000)
    with portalazy.use(backend("cpu").variant(overrides=PlanOverrides(far_field=True))), portalazy.tolerance(1e-2):
        pull = script.pull_of_stars(x, x)
    offsets = x.double() - x[::40, None]
    expected = (offsets / (offsets.square().sum(-1, keepdim=True) + script.SOFTENING**2) ** 1.5).mean(1)
    assert 1e-6 < error(pull[::40], expected) <= 1e-2  # Over every pair it would be smaller.


def test_the_registration_finds_the_motion(printed_numbers):
    first, last, degrees, shift = printed_numbers("registration.py", "--points", "3000")
    assert last < first / 5
    assert degrees < 1
    assert shift < 0.02


def test_the_gallery_shows_every_example_with_a_small_picture():
    page = (ROOT / "docs" / "gallery.md").read_text()
    for script in (ROOT / "examples").glob("*.py"):
        assert f"(../examples/{script.name})" in page
        assert f"(gallery/{script.stem}.png)" in page
        assert (ROOT / "docs" / "gallery" / f"{script.stem}.png").stat().st_size < 100_000
