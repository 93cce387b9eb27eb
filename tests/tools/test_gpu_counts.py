"""The instruction budgets of the main kernels, and the tool that counts them. `.ci/run` holds the other rows."""

import re
from dataclasses import replace

import pytest

from tools.gpu_counts import flow, rows, source, weights
from tools.gpu_counts.__main__ import main
from tools.gpu_counts.listings import listings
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


def test_a_row_above_its_budget_fails(capsys, monkeypatch):
    monkeypatch.setitem(rows.BUDGETS, "gauss", 9)
    assert main(["gauss", "--amd", "none"]) == 1
    assert "its budget is 9" in capsys.readouterr().err


def test_an_unknown_row_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["gaus"])
    assert "there is no row 'gaus'" in capsys.readouterr().err
