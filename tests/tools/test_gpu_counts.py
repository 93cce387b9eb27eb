"""The instruction budgets of the main kernels, and the tool that counts them. `.ci/run` holds the other rows."""

import re
from dataclasses import replace

import pytest
import torch

from portalazy.torch import Vi, Vj
from tools.gpu_counts import flow, rows, sectors, source, weights
from tools.gpu_counts.__main__ import main
from tools.gpu_counts.listings import listings
from tools.gpu_counts.tracing import traced
from tools.ports import gpus

pytestmark = pytest.mark.usefixtures("compiler")

# An iteration of the inner loop has ten multiply-adds, and the rare branch has six sines.
CHAIN = "".join(f"            x = fma(x, x, {k}.5f);\n" for k in range(10))
SINES = "".join(f"                x = SINE(x + {k}.5f);\n" for k in range(6))
BODY = f"""(
    GLOBAL float* out,
    const int iterations)
{{
    float x = out[ITEM];
    #pragma unroll 1
    for (int k = 0; k < iterations; k++) {{
        #pragma unroll 4
        for (int t = 0; t < iterations; t++) {{
{CHAIN}\
            if (RARELY(x > 3.0f)) {{
{SINES}\
                out[t] = x;
            }}
        }}
    }}
    out[ITEM] = x;
}}
"""
HEADS = {
    "cuda": '#define GLOBAL\n#define ITEM threadIdx.x\n#define SINE __sinf\nextern "C" __global__',
    "opencl": "#define GLOBAL __global\n#define ITEM get_local_id(0)\n#define SINE native_sin\n__kernel",
}


@pytest.mark.parametrize("gpu", [gpus.NVIDIA, gpus.OPENCL[0]], ids=lambda gpu: gpu.name)
def test_a_kernel_of_known_cost_is_counted(gpu, missing):
    if gpu.dialect.name == "opencl" and "rocm-device-libs" in gpus.absent_packages():
        missing("no rocm-device-libs")
    text = f"#define RARELY(test) __builtin_expect(test, 0)\n{HEADS[gpu.dialect.name]} void fold{BODY}"
    nests = source.nests(text)
    root = flow.outermost_loop(listings(text, gpu)["fold"], nests)
    launch = weights.Launch({"iterations": 1000}, {}, 32, 32, lambda rows, columns: 0)
    never, half, always = (
        sum(count for _, count in weights.executed(root, 1, replace(launch, rare=lambda *_, p=p: p), nests)) / 1000**2
        for p in (0, 0.5, 1)
    )
    assert 10 + 2 <= never <= 10 + 10  # The test and the loop take a few, and more where a mask of lanes is kept.
    assert 6 * 2 + 1 <= always - never <= 6 * 3 + 8  # A sine takes an addition, perhaps a product, and itself.
    assert half == pytest.approx((never + always) / 2)


def test_the_main_kernels_keep_within_their_budgets(capsys):
    names = ["gauss", "logsumexp", "knn3", "skinny"]
    assert main([*names, "--amd", "none"]) == 0
    counts = dict(re.findall(r"(?m)^\| (\w+) \| ([\d.]+) \|", capsys.readouterr().out))
    assert list(counts) == names
    assert min(map(float, counts.values())) > 7  # A distance alone takes six, so the counter has missed no loop.


def test_each_copy_of_a_loop_is_charged_for_its_share():
    def copy(count):
        steps = "            x = fma(x, x, 0.5f);\n" * count
        return f"        #pragma unroll 1\n        for (int t = 0; t < tile_length; t++) {{\n{steps}        }}\n"

    body = f"    float x = *out;\n    if (is_full) {{\n{copy(10)}    }} else {{\n{copy(30)}    }}\n    *out = x;\n"
    text = f'extern "C" __global__ void fold(float* out, int is_full, int tile_length)\n{{\n{body}}}\n'
    nests = source.nests(text)
    root = flow.outermost_loop(listings(text, gpus.NVIDIA)["fold"], nests)
    for share in (0, 0.25, 1):
        launch = weights.Launch({}, {}, 32, 32, lambda *_: 0, {"is_full": share}, {500: 3, 2500: 1})
        per_column = sum(count for _, count in weights.executed(root, 1, launch, nests)) / 1000
        assert 2 <= per_column - (10 * share + 30 * (1 - share)) <= 4  # The loop itself takes those.


def test_sorted_points_touch_few_sectors():
    """A row of this table is 256 sectors, and 16 points have each index."""
    table, index = torch.empty(2048, 2048), torch.randperm(2**15)[:, None] % 2048

    def touched(**overrides):
        return sectors.touched(traced(lambda: table[Vi(index), Vj(index)].sum(dim=1), gpus.NVIDIA, **overrides))

    [given], [by_default] = touched(shortcuts=False), touched()
    assert given.per_load > 31 and given.bytes_per_pair > 20
    assert by_default == (2, 32 / 16 / 128)  # A tile's 128 columns have 8 indices, which are one sector of each row.


def test_a_row_above_its_budget_fails(capsys, monkeypatch):
    monkeypatch.setitem(rows.BUDGETS, "gauss", 9)
    assert main(["gauss", "--amd", "none"]) == 1
    assert "its budget is 9" in capsys.readouterr().err


def test_an_unknown_row_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["gaus"])
    assert "there is no row 'gaus'" in capsys.readouterr().err
