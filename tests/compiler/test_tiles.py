"""A GPU's register tiles and tensor cores: planned, compiled by NVRTC, and run on the stand-in driver."""

import ctypes
import itertools
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from cuda_shim.process import simulated
from hard_conditions import shortest_launches

import portalazy
from portalazy import masks
from portalazy._compiler.planning.dialect import CUDA
from portalazy._compiler.planning.gpu_tiles import TiledPlan
from portalazy._compiler.planning.target import PlanOverrides, Policy
from portalazy._runtime.devices.discovery import backend
from portalazy._runtime.strategies import autotune
from portalazy.backends import cuda
from portalazy.conformance import report, tile_probes, tiles
from portalazy.conformance.checks import error
from portalazy.torch import Vi, Vj
from portalazy.torch.cluster import from_matrix
from tools.gpu_counts.tiles import GPUS, WORKLOADS, sources
from tools.ports.recording import Recorder, kernels_of

CPU = torch.device("cpu")
X, Y = torch.zeros(200, 32), torch.zeros(300, 32)
DOT, DISTANCE = Vi(X) | Vj(Y), Vi(X).sqdist(Vj(Y))


def planned(formula, reduction, mode, overrides=None, limits=None, **options):
    device = Recorder(CUDA, replace(cuda.H100, **limits or {}), overrides or PlanOverrides(), Policy(mode))
    with portalazy.use(device):
        return formula.explain(reduction, **options).plan


def on_cores(*given, **options):
    plan = planned(*given, **options)
    return [form.kind for form in plan.contractions.values() if form] if isinstance(plan, TiledPlan) else None


def test_tiles_are_off_until_they_are_asked_for_and_tune_asks():
    assert on_cores(DOT.exp(), "sum", "off") is None
    assert on_cores(DOT.exp(), "sum", "plain") == []
    assert on_cores(DOT.exp() + DISTANCE, "sum", "tensor") == ["dot", "distance"]
    assert on_cores(DOT.exp(), "sum", "tensor", limits={"tensor_cores": False}) == []
    assert on_cores(DOT.exp(), "sum", "off", PlanOverrides(matmul_mode="tensor")) == ["dot"]
    assert "tensor" in dict(autotune._alternatives(planned(DOT, "sum", "off"), cuda.H100))["matmul_mode"]


def test_nothing_is_decided_on_tensor_cores():
    assert on_cores(DISTANCE, "argmin", "tensor") == on_cores(DOT, "Kmax", "tensor", K=3) == []
    assert on_cores(DOT.masked(DISTANCE < 1), "sum", "tensor") == ["dot"]
    assert on_cores(DOT.floor() + DISTANCE, "logsumexp", "tensor") == ["distance"]


def test_only_the_policy_settles_the_bits_of_a_logsumexp():
    """Its gradient's kernels are tuned and fitted to their rows separately, so neither may change the bits."""
    assert on_cores(DOT, "logsumexp", "off", PlanOverrides(matmul_mode="tensor")) == []
    assert on_cores(DOT, "logsumexp", "tensor", PlanOverrides(matmul_mode="off", group_size=8)) == ["dot"]
    assert on_cores(Vi(X[:2]) | Vj(torch.zeros(1, 32).expand(2**18, 32)), "logsumexp", "tensor") == ["dot"]


@pytest.mark.parametrize("is_never_cut", [False, True])
def test_a_logsumexp_has_a_centre_only_where_it_is_never_cut(is_never_cut):
    with portalazy.use(Recorder(CUDA, cuda.H100, PlanOverrides(), Policy("tensor", is_never_cut=is_never_cut))):
        assert [form.is_centred for form in DISTANCE.explain("logsumexp").plan.contractions.values()] == [is_never_cut]


def test_no_tree_takes_a_logsumexp_off_tensor_cores():
    """A call and its gradient each decide whether to walk a tree, and a walk has the bits of plain loops."""

    def walks(reduction, mode, formula=-DISTANCE, **limits):
        return planned(formula, reduction, mode, PlanOverrides(tree=True), limits).walk == "tree"

    assert not walks("logsumexp", "tensor")
    assert walks("logsumexp", "plain") and walks("logsumexp", "tensor", tensor_cores=False) and walks("max", "tensor")
    assert walks("logsumexp", "tensor", (-DISTANCE).masked(DISTANCE < 1))


def test_no_lookup_moves_the_centre_of_a_logsumexp():
    """Sorting by the indices changes the first row and column, and a gradient that reads no table would not sort."""
    weight = torch.ones(9, 9)[Vi(torch.zeros(200, 1, dtype=int)), Vj(torch.zeros(300, 1, dtype=int))]

    def sorts(formula, **policy):
        with portalazy.use(Recorder(CUDA, cuda.H100, PlanOverrides(shortcuts=True), Policy("tensor", **policy))):
            return "sorted by them" in str(formula.explain("logsumexp", weight=weight))

    assert not sorts(DISTANCE, is_never_cut=True)
    assert sorts(DISTANCE) and sorts(DOT, is_never_cut=True)


def test_the_columns_gradient_adds_high_and_low_parts_in_the_same_order():
    """The other order changes a value's last bit too seldom for a small probe to meet."""
    texts = sources("logsumexp64, gradients", cuda.H100, Policy("tensor"))
    by_row, by_column = (re.findall(r"mma_tf32\(c, a\[(\d)\].*b\[(\d)\]", text)[:3] for text in texts)
    assert len(set(by_row)) == 3 and by_column == [parts[::-1] for parts in by_row]


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize(
    ("name", "mode", "architecture"),
    [("knn128", "plain", 80), ("attention64", "plain", 90), ("attention64", "tensor", 90)],
)
def test_the_benchmark_kernels_need_no_scratch(name, mode, architecture):
    (text,) = sources(name, cuda.H100, Policy(mode))
    assert GPUS[f"sm_{architecture}"].compile(text)["fold"].scratch == 0


def device_with(driver, mode, overrides=None, **policy):
    driver.uses_nvrtc = False
    torch.set_num_threads(1)
    return backend("cuda:0").variant(overrides=overrides, policy=Policy(mode, **policy))


@simulated
def test_the_environment_sets_each_gpus_default_policy(driver):
    with (
        mock.patch.dict("os.environ", PORTALAZY_TILES="tensor"),
        mock.patch.object(driver, "capabilities", [(8, 0), (7, 5)]),
    ):
        found = [[each.policy.matmul_mode for each in tiles.variants(gpu)] for gpu in cuda._search().backends]
        assert found == [["plain", "tensor"], ["plain"]]
        assert cuda._search().backends[0].policy.matmul_mode == "tensor"
    with mock.patch.dict("os.environ", PORTALAZY_TILES="1"), pytest.raises(ValueError, match="off, plain, tensor"):
        cuda._search()


@simulated
def test_the_stand_in_lays_out_fragments_as_cutlass_does(driver):
    """It follows the PTX ISA. These strides, into column-major M x K, N x K and M x N, are CuTe's for SM80."""
    layouts = {
        (0, "A"): (16, 1, (8, 64)),
        (0, "B"): (8, 1, (32,)),
        (1, "A"): (32, 1, (16, 8, 128)),
        (1, "B"): (16, 1, (8, 64)),
        **{(kind, "C"): (32, 1, (16, 8)) for kind in (0, 1)},
    }
    place = (ctypes.c_int * 2)()
    for (kind, matrix), (in_quad, by_quad, by_bit) in layouts.items():
        for lane, element in itertools.product(range(32), range(2 ** len(by_bit))):
            driver._library.shim_place("ABC".index(matrix), kind, lane, element, place)
            expected = (
                lane % 4 * in_quad + lane // 4 * by_quad + sum(s * (element >> n & 1) for n, s in enumerate(by_bit))
            )
            assert (place[1] + 8 * place[0] if matrix == "B" else place[0] + 16 * place[1]) == expected


@pytest.mark.parametrize(
    ("mode", "name"), [("plain", "not_finite"), *(("tensor", probe.__name__) for probe in tile_probes.PROBES)]
)
@simulated
def test_probes(driver, mode, name):
    before = driver.products
    outcome = tile_probes.check(getattr(tile_probes, name), device_with(driver, mode, is_never_cut=True), CPU)
    assert outcome.checks and not outcome.failures, report.failure_lines(outcome)
    assert (driver.products > before) == (mode == "tensor")


def attention(x, y, values, mask=None):
    scores = (Vi(x) | Vj(y)) / 4
    return (scores if mask is None else scores.masked(mask)).sumsoftmaxweight(Vj(values), dim=1)


@simulated
def test_tf32_follows_torch(driver):
    x, y, values = torch.randn(45, 24), torch.randn(70, 24), torch.randn(70, 24)
    expected, found = (x.double() @ y.double().T / 4).softmax(1) @ values.double(), {}
    with portalazy.use(device_with(driver, "tensor", is_never_cut=True)):
        for precision in ("high", "highest"):
            torch.set_float32_matmul_precision(precision)
            before = driver.products
            found[precision] = error(attention(x, y, values), expected), driver.products - before
    assert found["highest"][0] < 1e-6 < 1e-5 < found["high"][0] and found["highest"][1] == 3 * found["high"][1]


@pytest.mark.parametrize("mode", ["plain", "tensor"])
@simulated
def test_many_tiles_in_a_resumable_kernel(driver, mode):
    """Scores rise, so the shift keeps moving while sums wait in registers."""
    x, y, values = torch.rand(45, 24), torch.rand(700, 24) + torch.linspace(0, 6, 700)[:, None], torch.randn(700, 70)
    kept = torch.arange(700) - torch.arange(45)[:, None] <= 600
    expected = (x.double() @ y.double().T / 4).where(kept, -torch.inf).softmax(1) @ values.double()
    with portalazy.use(device_with(driver, mode, PlanOverrides(splits=1))):
        whole = attention(x, y, values, masks.band(45, 600))
        with shortest_launches() as launches:
            assert torch.equal(attention(x, y, values, masks.band(45, 600)), whole) and len(launches) > 20
    assert error(whole, expected) < 1e-5


@simulated
def test_the_gradients_of_attention(driver):
    arrays = [torch.randn(count, 24, requires_grad=True) for count in (45, 70, 70)]
    x, y, values = wide = [array.detach().double().requires_grad_() for array in arrays]
    with portalazy.use(device_with(driver, "tensor")):
        result = attention(*arrays)
    forward, launches = driver.products, len(driver.launches)
    found = torch.autograd.grad(result.sin().sum(), arrays)
    expected = torch.autograd.grad(((x @ y.T / 4).softmax(1) @ values).sin().sum(), wide)
    assert max(map(error, found, expected)) < 1e-5
    # Three products for the rows and four for the columns, in four warps. A step is 2 x 4 instructions, in 3 passes.
    steps = (3 + 3 + 4) * 4 * 3 + (3 + 3 + 4 + 4) * 4 * 2
    assert driver.products - forward == 24 * steps and len(driver.launches) == launches + 2


@pytest.mark.parametrize(("mode", "width"), [("tensor", 150), ("plain", 70)])
@simulated
def test_rows_on_the_chip_and_columns_fetched_ahead_of_a_jump(driver, mode, width):
    """The pattern leaves out a block, so the columns that were fetched ahead are not those of the next tile."""
    x, y = torch.randn(128, width), torch.randn(250, width)
    kept = torch.ones(128, 250, dtype=bool)
    kept[:, 64:200] = False
    pattern = from_matrix(torch.tensor([[0, 128]]), torch.tensor([[0, 64], [200, 250]]), torch.ones(1, 2, dtype=bool))
    lazy = (Vi(x) | Vj(y)).square().masked(pattern)
    with portalazy.use(device_with(driver, mode, PlanOverrides(splits=1, unroll=1))):
        plan, found = lazy.explain().plan, lazy.sum(dim=1)
    assert plan.resident and plan.fetched_words and bool(plan.local_words) == (mode == "tensor")
    assert error(found[:, 0], ((x.double() @ y.double().T).square() * kept).sum(1)) < 1e-6


@pytest.mark.parametrize("name", ["knn128", "attention64"])
def test_register_tiles_keep_the_benchmarks_rows_on_the_chip(name):
    (kernel,) = kernels_of(WORKLOADS[name], CUDA, cuda.H100, policy=Policy("plain"))
    assert (
        kernel.plan.resident == {*kernel.plan.contractions, *kernel.plan.sums} and kernel.plan.fetches_during_products
    )


def test_neighbours_share_no_contraction_whose_bits_matter():
    one_row = PlanOverrides(unroll=1)
    assert planned(DISTANCE.exp(), "sum", "plain", one_row).shared
    for formula, reduction in ((DISTANCE, "argmin"), (DISTANCE, "logsumexp"), (DISTANCE.floor(), "sum")):
        assert not planned(formula, reduction, "plain", one_row).shared


@pytest.mark.parametrize("width", [171, 179])
def test_a_placed_input_leaves_local_memory_for_the_neighbours(width):
    values, scores = Vj(torch.zeros(300, width), placement="local"), DOT.masked(Vi(X[:, :1]) < Vj(Y[:, :1]))
    (kernel,) = kernels_of(lambda: scores.sumsoftmaxweight(values, dim=1), CUDA, cuda.H100, policy=Policy("plain"))
    words = sum(map(int, re.findall(r"LOCAL \w+ \w+\[(\d+)\]", kernel.lowered.source.text)))
    assert isinstance(kernel.plan, TiledPlan) == (width == 171) and 4 * words <= cuda.H100.local_bytes


@simulated
def test_neighbours_share_their_rows_but_not_a_nan_or_a_mask(driver):
    """No width is a multiple of a block's, and the last row has no neighbour."""
    x, y, values = torch.rand(45, 70), torch.rand(75, 70), torch.randn(75, 40)
    x[6, 3], values[30, 5] = torch.nan, torch.nan
    terms = (-(x[:, None] - y).double().square().sum(-1, keepdim=True)).exp() * values
    last, places = torch.randint(75, (45, 1)), torch.arange(75)[:, None]
    lazy = ((-Vi(x).sqdist(Vj(y))).exp() * Vj(values)).masked(Vj(places) <= Vi(last))
    with portalazy.use(device_with(driver, "plain", PlanOverrides(group_size=32))):
        assert len(lazy.explain().plan.shared) == 2
        assert error(lazy.sum(dim=1), terms.where(places <= last[:, None], 0).sum(1)) < 1e-5


@simulated
def test_short_tiles_of_the_default_plan_share_a_compensated_step(driver):
    """There are ten tiles, so the last two are added only at the end."""
    x, y, values = torch.rand(45, 64), torch.rand(300, 64) + torch.linspace(0, 1, 300)[:, None], torch.randn(300, 64)
    with portalazy.use(device_with(driver, "off", PlanOverrides(splits=1))):
        assert (Vi(x) | Vj(y)).explain("sumsoftmaxweight", weight=Vj(values)).plan.tiles_per_carry == 4
        found = attention(x, y, values)
    assert error(found, (x.double() @ y.double().T / 4).softmax(1) @ values.double()) < 1e-5


@pytest.mark.parametrize(("rows", "is_filtered"), [(1000, False), (10_000, True)])
def test_only_a_long_search_is_filtered_without_tiles(rows, is_filtered):
    x, y = torch.zeros(rows, 128), torch.zeros(100_000, 128)
    with portalazy.use(Recorder(CUDA, cuda.H100, PlanOverrides(tree=False))):
        assert ("candidates" in str(Vi(x).sqdist(Vj(y)).explain("argKmin", K=10))) == is_filtered
