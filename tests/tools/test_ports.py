"""GPUs and systems that are not here: their compilers, Oclgrind and qemu. `python -m tools.ports` does far more."""

import itertools
import os
import platform
import re
import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import pytest

import portalazy.templates
from portalazy._compiler.codegen import mathlib
from portalazy._compiler.planning.dialect import CPU, CUDA, OPENCL
from portalazy._compiler.planning.placement import MEMORIES
from portalazy._runtime.devices.discovery import backend
from portalazy.backends.cpu import zig
from portalazy.backends.cpu.shared_library import System
from tools.ports import benchmark_rows, covering, foreign, gpus, oclgrind, sorting
from tools.ports.recording import kernels_of

PACKAGE = Path(portalazy.__file__).parent


@pytest.fixture(scope="module")
def tools(missing):
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pytest.skip("the cross tools run on x86-64 Linux")
    if absent := gpus.absent_packages():
        missing(f"install {' '.join(absent)}")


@cache
def covering_kernels(limits):
    scenes = ((partial(scene.compute, limits.float64), scene.overrides) for scene in covering.SCENES)
    return [kernel for work, overrides in scenes for kernel in kernels_of(work, OPENCL, limits, overrides)]


def test_the_covering_set_has_every_template_domain_and_placement(monkeypatch):
    used, load = set(), portalazy.templates._load
    monkeypatch.setattr(portalazy.templates, "_load", lambda name: used.add(name) or load(name))
    # The math library remembers its texts.
    monkeypatch.setattr(mathlib, "_definition", mathlib._definition.__wrapped__)
    kernels = covering_kernels.__wrapped__(gpus.SMALLEST)
    sorting.source_texts(OPENCL, gpus.SMALLEST)
    plans = [kernel.plan for kernel in kernels]
    assert {plan.walk for plan in plans} == {"dense", "block_sparse", "edges", "tree"}
    assert {place.memory for plan in plans for place in plan.placements.values()} == set(MEMORIES)
    assert any(plan.groups_per_block > 1 for plan in plans)
    network = kernels[0].lowered
    assert "const int zero =" in network.source.text and not network.workspace_bytes, "a layer stays in registers"

    every = {f"{path.parent.name}/{path.stem}" for path in (PACKAGE / "templates").glob("*/*.mako")}
    only_cuda = {"dialects/cuda", "helpers/tensor_cores"}
    only_cpus = {
        "dialects/cpu",
        "helpers/pair_list",
        "helpers/row_squares",
        "helpers/shuffles",
        "sorting/pair_order",
        "sorting/serial",
        *(name for name in every if name.startswith("math/")),
    }
    gpu_math = {"math/builtin", "math/gpu_estimates", "math/halves", "math/relu", *mathlib._EVERYWHERE}
    assert every - used == only_cuda | only_cpus - gpu_math
    for scene in covering.CPU_SCENES:
        kernels_of(partial(scene.compute, True), CPU, backend("cpu").limits, scene.overrides)
    sorting.source_texts(CPU, backend("cpu").limits)
    assert every - used == only_cuda


@pytest.mark.usefixtures("tools")
@pytest.mark.parametrize("gpu", gpus.OPENCL, ids=lambda gpu: gpu.name)
def test_the_covering_set_compiles_within_local_memory(gpu):
    usages = [gpu.compile(kernel.lowered.source.text) for kernel in covering_kernels(gpu.limits)]
    assert not [fault for usage in usages for fault in gpu.faults(usage, may_use_scratch=True)]
    assert max(usage["fold"].local for usage in usages) > 4096


@pytest.mark.usefixtures("tools")
@pytest.mark.parametrize("gpu", [gpus.OPENCL[0], gpus.OPENCL[-1], gpus.NVIDIA], ids=lambda gpu: gpu.name)
def test_the_sorting_kernels_compile_without_scratch(gpu):
    usage = {
        name: each for text in sorting.source_texts(gpu.dialect, gpu.limits) for name, each in gpu.compile(text).items()
    }
    assert not gpu.faults(usage, may_use_scratch=False, expected="partition")


@pytest.mark.usefixtures("tools")
@pytest.mark.filterwarnings("ignore:Sparse")
def test_the_benchmark_kernels_use_no_scratch():
    """The GPUs take turns. Networks and attention come closest to the limit, so each meets the tightest maker."""
    by_name = {gpu.name: gpu for gpu in (*gpus.OPENCL, gpus.NVIDIA)}
    tightest = {"mlp": ["pvc", "sm_90"], "mlp_grad": ["gfx1030"], "attention64": ["gfx1100"]}
    turns, seen = itertools.cycle(by_name), set()
    for name, work in benchmark_rows.rows(sweeps=False):
        for gpu in map(by_name.get, tightest.get(name) or [next(turns)]):
            kernels = kernels_of(work, gpu.dialect, gpu.limits)
            assert kernels
            for text in {kernel.lowered.source.text for kernel in kernels} - seen:
                seen.add(text)
                assert not gpu.faults(gpu.compile(text), may_use_scratch=False), f"{name} on {gpu.name}"


@pytest.mark.usefixtures("tools")
@pytest.mark.parametrize("gpu", [gpus.OPENCL[0], gpus.OPENCL[-1], gpus.NVIDIA], ids=lambda gpu: gpu.name)
def test_scratch_is_noticed(gpu):
    start = 'extern "C" __global__ void fold(' if gpu.dialect == CUDA else "__kernel void fold(__global "
    item = "threadIdx.x" if gpu.dialect == CUDA else "get_local_id(0)"
    body = f"int own[999]; for (int k = 0; k < *x; k++) own[x[k + {item}]] = k; x[{item}] = own[x[{item}]];"
    (fault,) = gpu.faults(gpu.compile(f"{start}int* x) {{ {body} }}"), may_use_scratch=False)
    assert "scratch" in fault


@pytest.mark.usefixtures("tools")
def test_oclgrind_finds_nothing_and_limited_devices_work_or_refuse():
    status, output, log = oclgrind.run_python(["-m", "tools.ports", "inside-oclgrind", "--every=0", "--group-size=32"])
    assert (status, log) == (0, ""), output
    assert "ran to the end" in output


@pytest.mark.usefixtures("tools")
def test_oclgrind_would_find_a_race_and_an_uninitialised_read():
    kernel = "kernel void k(global int* x) { local int a[2]; a[0] = get_local_id(0); if (a[1]) x[0] = 1; }"
    script = (
        "import pyopencl as cl; c = cl.Context(cl.get_platforms()[0].get_devices()); q = cl.CommandQueue(c);"
        f"cl.Program(c, {kernel!r}).build(cache_dir=False).k(q, (2,), (2,), cl.Buffer(c, 1, 4)); q.finish()"
    )
    _, _, log = oclgrind.run_python(["-c", script])
    assert "data race" in log and "uninitialized" in log


@pytest.mark.usefixtures("tools")
@pytest.mark.parametrize("system", foreign.SYSTEMS)
def test_kernels_linked_for_another_system_give_the_right_numbers(system):
    is_main = system in ("Linux on Arm", "macOS on Arm", "Windows on x86-64")
    with foreign.ForeignCpu(system) as device:
        scenes = covering.CPU_SCENES if is_main else covering.CPU_SCENES[-1:]
        assert not [mistake for scene in scenes for mistake in covering.failures(scene, device)]


@pytest.mark.usefixtures("tools")
def test_without_its_probes_a_large_frame_would_crash_on_windows(monkeypatch):
    monkeypatch.setattr(zig, "_FLAGS", (*zig._FLAGS, "-mno-stack-arg-probe"))
    with foreign.ForeignCpu("Windows on x86-64") as device, pytest.raises(RuntimeError, match="crashed"):
        covering.failures(covering.CPU_SCENES[-1], device)


def test_a_frame_beyond_a_small_stack_is_refused():
    text = '__attribute__((visibility("default"))) int run_f(int k) { volatile int a[100000]; return a[k]; }'
    with pytest.raises(ValueError, match=r"needs 400,\d+ bytes of stack.*393,216"):
        zig.toolchain("apple-m1", System("darwin", "aarch64")).build(text, ["run_f"])


def test_windows_leaves_its_copies_of_libraries_to_a_later_process(tmp_path):
    old, new, other = (tmp_path / name for name in ("portalazy-loaded-1", "portalazy-loaded-2", "portalazy-3"))
    for folder in (old, new, other):
        folder.mkdir()
        os.utime(folder, None if folder is new else (0, 0))
    zig._remove_old_copies(tmp_path)
    assert set(tmp_path.iterdir()) == {new, other}


POSIX_MODULES = ["fcntl", "grp", "pwd", "resource", "syslog", "termios", "tty", "pty"]
POSIX_NAMES = (
    *("fork", "register_at_fork", "getuid", "geteuid", "getgid", "getegid", "getpgid", "setsid", "killpg", "nice"),
    *("uname", "sysconf", "statvfs", "fchmod", "fchown", "chown", "pread", "pwrite", "mkfifo", "wait4", "getloadavg"),
    *("sched_getaffinity", "sched_setaffinity", "sched_yield", "memfd_create", "lockf", "RTLD_NOW", "RTLD_GLOBAL"),
    *("O_NOFOLLOW", "O_CLOEXEC", "O_DIRECTORY", "O_NONBLOCK", "WNOHANG"),
)
POSIX_SIGNALS = (r"SIG(?!INT|TERM|ABRT|SEGV|FPE|ILL|_)[A-Z12]+", "alarm", "setitimer", r"pthread_\w+")


def test_each_posix_name_in_the_source_is_asked_for_first():
    functions, modules = "|".join(POSIX_NAMES + POSIX_SIGNALS), "|".join(POSIX_MODULES)
    uses = re.compile(rf"\b(?:os|signal)\.({functions})\b|(?:import|from) ({modules})\b")
    paths = [Path(folder, name) for folder, _, names in os.walk(PACKAGE, followlinks=True) for name in names]
    texts = {path: path.read_text(encoding="utf-8") for path in paths if path.suffix == ".py"}
    found = [(path, name or module) for path, text in texts.items() for name, module in uses.findall(text)]
    assert found
    assert not [(path, name) for path, name in found if not re.search(rf'hasattr\(\w+, "{name}"\)', texts[path])]


def test_importing_compiling_and_running_need_nothing_of_posix(tmp_path):
    script = f"""
import concurrent.futures.thread, os, subprocess, sys, tempfile, numpy, mako.template, platformdirs
for name in {POSIX_NAMES}:
    vars(os).pop(name, None)
sys.modules.update(dict.fromkeys({POSIX_MODULES}))
from portalazy._cli.main import main
for command in ("demo --size 3000 --device cpu", "cache", "cache clear"):
    assert not main(command.split())
"""
    environment = os.environ | {"PORTALAZY_CACHE_DIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
