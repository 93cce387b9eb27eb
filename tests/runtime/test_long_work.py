"""Long calls: short launches, Ctrl-C, the progress bar, and running out of memory."""

import _thread
import contextlib
import gc
import io
import itertools
import sys
import threading
import time
from dataclasses import replace
from functools import partial, partialmethod

import numpy as np
import pytest
import torch
import tqdm
from hard_conditions import GPU, X, Y, dense_total, shortest_launches, total, training_step

import portalazy
from portalazy import _progress, masks
from portalazy._compiler.planning.target import PlanOverrides
from portalazy._runtime.host import HostMemory
from portalazy._runtime.launch import out_of_memory, time_slicing
from portalazy.backends import cpu
from portalazy.backends.cpu import threads
from portalazy.backends.interface import Backend
from portalazy.torch import Vi, Vj


class ResumingCpu(cpu.CpuBackend):
    """A cpu device that gives each group a workspace, as GPUs do, and records its launches."""

    def __init__(self):
        super().__init__()
        self.limits, self.launched = replace(self.limits, workers=0, compute_units=1), []

    def compile(self, source):
        return super().compile(replace(source, text=source.text.replace("ID worker", "ID group_id")))

    def queue(self):
        queue = super().queue()
        launch = queue.launch
        queue.launch = lambda *given: (self.launched.append(given), launch(*given))
        return queue


def gradients(result, *inputs):
    return result.detach(), *torch.autograd.grad(result.sin().sum(), inputs)


def network(x, y):
    mlp = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    return gradients(mlp(Vi(x.detach()) - Vj(y.detach())).sum(dim=1), *mlp.parameters())


def table(x, y):
    entries = torch.randn(len(x), 5, requires_grad=True)
    looked_up = entries[Vi(torch.arange(len(x))[:, None]), Vj(torch.arange(len(y))[:, None] % 5)]
    return gradients((looked_up * Vj(y.detach()[:, :1])).sum(dim=1), entries)


def graph(x, y):
    edges = (torch.rand(len(x), len(y)) < 0.4).to_sparse()
    return [Vi(x.detach()).sqdist(Vj(y.detach())).masked(edges).sum(dim=1)]


def wide_distances(x, y):
    return Vi(x.repeat(1, 9)).sqdist(Vj(y.repeat(1, 9))).dense()


PROGRAMS = {
    "both gradients": lambda x, y: gradients((-Vi(x).sqdist(Vj(y))).logsumexp(dim=1), x, y),
    "nearest": lambda x, y: Vi(x.detach()).sqdist(Vj(y.detach())).Kmin_argKmin(20, dim=1),
    "band": lambda x, y: [Vi(x.detach()).sqdist(Vj(y.detach())).masked(masks.band(37)).sum(dim=1)],
    "wide gradients of dense": lambda x, y: gradients(wide_distances(x, y).sin(), x, y),
    "graph": graph,
    "network": network,
    "table": table,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_resuming_changes_no_bit(name, monkeypatch):
    def results(backend):
        torch.manual_seed(0)
        with portalazy.use(backend):
            return PROGRAMS[name](*(torch.randn(points, 2, requires_grad=True) for points in (70, 150)))

    overrides = PlanOverrides(
        lanes=4, unroll=2, tile=16, splits=2, strips=2, private_bytes=0 if name == "nearest" else None
    )
    overrides = replace(overrides, shortcuts=True) if name.startswith("wide") else overrides
    whole, cut = ResumingCpu().variant(overrides=overrides), ResumingCpu().variant(overrides=overrides)
    expected = results(whole)
    with shortest_launches():
        found = results(cut)
    assert all(map(torch.equal, found, expected))
    assert len(cut.launched) > 3 * len(whole.launched)


def test_resuming_changes_no_bit_under_a_driver(opencl_gpu):
    """The weight's gradient is a sum over a group's rows, which has barriers."""
    with portalazy.use(opencl_gpu):
        loss, trained, dense = training_step(np.random.default_rng(0))
    expected = torch.autograd.grad(loss, trained, retain_graph=True)
    with shortest_launches() as launches:
        assert all(map(torch.equal, torch.autograd.grad(loss, trained), expected))
    assert any(extra.get("resumption", [0])[0] for *_, extra, _, _ in launches)  # Some launch resumed another.
    torch.testing.assert_close(expected, torch.autograd.grad(dense(), trained))


class FakeClockGpu(ResumingCpu):
    """A GPU that computes nothing. Its clock advances by the pairs in each launch of `total`."""

    def __init__(self, pairs_per_second, monkeypatch):
        super().__init__()
        self.limits = replace(GPU, max_allocation=2**40)
        self.speed, self.times, self.pairs, self.waits = pairs_per_second, [], 0, 0
        monkeypatch.setattr(cpu.CpuBackend, "assumed_speed", Backend.assumed_speed)
        monkeypatch.setattr(time_slicing, "perf_counter", lambda: sum(self.times))

    def compile(self, source):
        return {entry.name: (entry, "pause_column" in source.text) for entry in source.entries}

    def queue(self):
        queue = cpu.CpuBackend.queue(self)
        fetch = queue.fetch

        def launch(kernel, groups, arguments, work):
            if kernel[0].name == "fold":
                first, end, rows, columns, strips, _, span = arguments[:7]
                begin, stop = (self.tile * position for position in arguments[-3:-1]) if kernel[1] else (0, span)
                group = np.arange(first, end)
                heights = np.minimum(self.height, rows - group % strips * self.height)
                lengths = np.clip(columns - group // strips * span, begin, min(stop, span)) - begin
                self.pairs += int((heights * lengths).sum())
                self.times.append(max(groups, GPU.compute_units) * self.height * lengths.max() / self.speed)

        def wait(buffer):
            self.waits += 1
            return fetch(buffer)

        queue.launch, queue.fetch = launch, wait
        return queue

    def run(self, rows, columns):
        x, y = (np.zeros((points, 1), np.float32) for points in (rows, columns))
        self.times[:], self.pairs, self.waits = [], 0, 0
        with portalazy.use(self):
            formula = portalazy.numpy.Vi(x).sqdist(portalazy.numpy.Vj(y)).exp()
            plan = formula.explain("sum", dim=1).plan
            self.height, self.tile = plan.rows_per_group, plan.tile
            formula.sum(dim=1)
        assert self.pairs == rows * columns


@pytest.mark.parametrize(
    ("speed", "rows", "columns"),
    [
        (1e9, 10**6, 10**4),
        (1e9, 33, 8 * 10**7),
        (1e9, 70_000, 2 * 10**6),
        (1e11, 10**6, 10**6),
        (1e12, 10**6, 10**7),
    ],
)
def test_launches_are_short_and_few(speed, rows, columns, monkeypatch):
    gpu = FakeClockGpu(speed, monkeypatch)
    gpu.run(rows, columns)
    assert sum(gpu.times) > 2 and max(gpu.times) < 0.5
    assert len(gpu.times) < sum(gpu.times) / 0.04


def test_a_call_that_proved_short_is_one_launch_with_no_wait(monkeypatch):
    gpu = FakeClockGpu(1e12, monkeypatch)
    gpu.run(10**6, 10**5)
    assert len(gpu.times) > 1
    gpu.run(10**6, 10**5)
    assert (len(gpu.times), gpu.waits) == (1, 1)  # The one wait is for the result.


def test_a_graph_that_is_being_recorded_is_cut_with_no_wait(monkeypatch):
    gpu = FakeClockGpu(1e9, monkeypatch)
    monkeypatch.setattr(HostMemory, "is_capturing", lambda _: True)
    gpu.run(10**6, 10**4)
    assert max(gpu.times) < 0.5 and gpu.waits == 1


@pytest.mark.parametrize("rows", [1, 10**6])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_work_that_would_take_hours(device, rows, monkeypatch):
    """The signal comes at the first report of progress. With a million rows, one group alone takes seconds."""
    shares, show = [], _progress.Progress.show

    def interrupt(progress, under_way):
        shares.append((progress._done + under_way) / progress._total)
        show(progress, under_way)
        _thread.interrupt_main()

    many, few = np.zeros((4 * 10**6, 2), np.float32), np.zeros((rows, 2), np.float32)
    with portalazy.use(device), portalazy.tolerance(0):  # A tree would skip all of these zeros.
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_progress.Progress, "show", interrupt)
            total(np.broadcast_to(few, (10**6 // rows, rows, 2)).copy(), many)
        assert len(shares) == 1 and shares[0] < 0.01
        np.testing.assert_allclose(total(X, Y), dense_total(X, Y), rtol=1e-5)


def test_no_thread_outlives_an_interrupted_launch():
    started, stopped, finished = threading.Event(), threading.Event(), []

    def task():
        started.set()
        stopped.wait(60)
        finished.append(True)

    def tick():
        started.wait(60)
        raise KeyboardInterrupt

    def stop():
        if not stopped.is_set():
            stopped.set()
            raise KeyboardInterrupt  # An impatient user presses it again.

    with pytest.raises(KeyboardInterrupt):
        threads.run_watched(task, 1, tick, stop)
    assert finished


class Stream(io.StringIO):
    is_terminal = True

    def isatty(self):
        return self.is_terminal


@pytest.mark.parametrize(
    ("is_terminal", "variable", "chosen", "quiet_seconds", "is_drawn"),
    [
        (True, "", None, 0, True),
        (True, "", None, 3600, False),
        (False, "", None, 0, False),
        (True, "0", None, 0, False),
        (True, "", False, 0, False),
        (False, "0", True, 0, True),
    ],
)
def test_the_bar(device, monkeypatch, is_terminal, variable, chosen, quiet_seconds, is_drawn):
    stream = Stream()
    stream.is_terminal = is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("PORTALAZY_PROGRESS", variable)
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(_progress, "_shown", None)
    portalazy.show_progress(chosen)
    with portalazy.use(device), shortest_launches(also_on_cpu=False):
        total(X, Y)
    drawn = stream.getvalue()
    assert (f"portalazy on {device.name} 100%" in drawn and drawn.endswith("  \r")) if is_drawn else not drawn


def test_a_program_that_has_silenced_tqdm_gets_its_result(monkeypatch):
    """TQDM_DISABLE does the first of these, when tqdm is imported."""
    monkeypatch.setattr(tqdm.tqdm, "__init__", partialmethod(tqdm.tqdm.__init__, disable=True))
    monkeypatch.setattr(tqdm, "tqdm", lambda items, **_: items)
    monkeypatch.setattr(sys, "stderr", stream := Stream())
    monkeypatch.setattr(_progress, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(_progress, "_shown", True)
    with shortest_launches(also_on_cpu=False):
        np.testing.assert_allclose(total(X, Y), dense_total(X, Y), rtol=1e-5)
    assert not stream.getvalue()


def test_the_cpu_counts_every_column_once(monkeypatch):
    counts, run = [], threads.run_watched
    monkeypatch.setattr(cpu, "_WATCHED_WORK", 0)
    monkeypatch.setattr(threads, "run_watched", lambda task, count, tick, stop: (run(task, count, tick, stop), tick()))
    monkeypatch.setattr(_progress.Progress, "show", lambda bar, under_way: counts.append(under_way / bar._total))
    total(np.tile(X, (40, 1)), np.tile(Y, (10, 1)))
    assert max(counts) == 1


def test_show_progress_takes_no_other_value():
    with pytest.raises(TypeError, match="True, False or None"):
        portalazy.show_progress("off")


def test_running_out_of_memory_says_how_much_was_needed(device):
    """A million batch entries each way: the inputs are small, and no address space holds the result."""
    x, y = np.zeros((10**6, 1, 40, 2), np.float32), np.zeros((1, 10**6, 3, 2), np.float32)
    needs = rf"on {device.name}: .* needs 160.0 TB, of which 344.0 MB for inputs, 160.0 TB for results"
    with portalazy.use(device):
        with pytest.raises(MemoryError, match=needs):
            total(x, y)
        np.testing.assert_allclose(total(X, Y), dense_total(X, Y), rtol=1e-5)


def test_torchs_own_error_keeps_its_type_and_gains_the_figures(spy, monkeypatch):
    def refuse(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.")

    monkeypatch.setattr(cpu._Queue, "allocate", refuse)
    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        total(X, Y)
    assert "28.8 kB for inputs, 2.4 kB for results" in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("name", "limit", "fits"),
    [("memory.max", "1000", False), ("memory/memory.limit_in_bytes", "1000", False), ("memory.max", "max", True)],
)
def test_what_a_container_cannot_hold_is_refused_before_it_is_killed(tmp_path, monkeypatch, name, limit, fits):
    for path, text in (("proc/meminfo", "SwapTotal:   1 kB\n"), (f"sys/fs/cgroup/{name}", f"{limit}\n")):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    most = out_of_memory._container_bytes(tmp_path)
    monkeypatch.setattr(out_of_memory, "_container_bytes", lambda _: most)
    refusal = pytest.raises(MemoryError, match=r"2.4 kB for results.* This container may use 2.0 kB")
    with shortest_launches(also_on_cpu=False), contextlib.nullcontext() if fits else refusal:
        np.testing.assert_allclose(total(X, Y), dense_total(X, Y), rtol=1e-5)


@pytest.mark.parametrize("run", [threads.run_together, partial(threads.run_watched, tick=bool, stop=bool)])
def test_an_interrupt_at_any_instant_leaves_the_threads_usable(run, request):
    """Python delivers a signal as a function starts or returns. The test interrupts at each such place in turn."""
    working = []
    gc.disable()  # A collection calls other code, which would swallow the interrupt.
    request.addfinalizer(gc.enable)

    def task():
        working.append(True)
        time.sleep(0.002)
        working.pop()

    def interrupt(frame, event, _):
        if frame.f_code is not task.__code__ and event in ("call", "c_return") and next(events) == turn:
            raise KeyboardInterrupt

    run(task, 2)
    for turn in itertools.count():  # noqa: B007 - `interrupt` reads it
        events = itertools.count()
        try:
            sys.setprofile(interrupt)
            run(task, 2)
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            assert not working
    both = threading.Barrier(2, timeout=60)
    run(both.wait, 2)
    assert turn > 3 and not both.broken


def test_calls_whose_speed_depends_on_their_data_are_watched_sooner(monkeypatch):
    watched, run_watched = [], cpu._run_watched
    monkeypatch.setattr(cpu, "_run_watched", lambda *arguments: (watched.append(True), run_watched(*arguments)))
    x = torch.randn(8000, 3)
    one_core = cpu.CpuBackend()
    one_core._cores = 1
    with portalazy.use(one_core):
        Vi(x).sqdist(Vj(x)).sum(dim=1)
        assert not watched
        assert Vi(x).sqdist(Vj(x)).argKmin(3, dim=1)[:, 0].tolist() == list(range(8000))
        assert watched
