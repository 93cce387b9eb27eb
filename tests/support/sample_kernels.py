"""Two kernels written by hand in the dialects' macros, to test backends without the compiler."""

from pathlib import Path

import numpy as np
from mako.template import Template

import portalazy.templates
from portalazy._compiler.planning.target import Entry, Source

_BODIES = {
    # One parameter of each kind, in an order that needs padding.
    "affine": (
        "PfPqdP",
        ["GLOBAL const float* x", "float a", "GLOBAL const float* y", "i64 n", "double b", "GLOBAL double* out"],
        """{
            const i64 i = GROUP_ID * SIZE + ITEM_ID;
            if (i < (n & 0xffffffff)) out[i] = (double)(a * x[i] + y[i]) + b + (double)(n >> 32);
        }""",
    ),
    # Wrong unless the barrier holds every work-item back.
    "reverse": (
        "PP",
        ["GLOBAL const int* x", "GLOBAL int* out"],
        """{
            LOCAL int tile[SIZE];
            tile[ITEM_ID] = x[GROUP_ID * SIZE + ITEM_ID];
            BARRIER();
            out[GROUP_ID * SIZE + ITEM_ID] = tile[SIZE - 1 - ITEM_ID];
        }""",
    ),
}


def source(dialect, group_size=8, extra=""):
    template = Template(filename=str(Path(portalazy.templates.__file__).parent / f"dialects/{dialect}.mako"))
    entries = tuple(Entry(name, letters, group_size) for name, (letters, _, _) in _BODIES.items())
    parts = [template.get_def("prelude").render(1, True), f"#define SIZE {group_size}", extra]
    for entry, (_, parameters, body) in zip(entries, _BODIES.values(), strict=True):
        parts += [template.get_def("kernel").render(entry, parameters), body]
    return Source("\n".join(parts), entries)


def affine(queue, kernels, x, y, a=2.0, b=0.5):
    """`a * x + y + b`, flattened, for kernels of the default group size."""
    count = int(np.prod(x.shape))
    with queue:
        out = queue.allocate((count,), "float64")
        queue.launch(kernels["affine"], count // 8 + 1, [queue.read(x), a, queue.read(y), count, b, out], 1.0)
        return queue.fetch(out)


def awkward_arrays():
    """Pairs of float32 arrays of one shape, laid out in every way that `Queue.read` must take."""
    values = np.arange(64, dtype=np.float32)
    read_only = values.copy()
    read_only.flags.writeable = False
    unaligned = np.zeros(values.nbytes + 1, np.uint8)[1:].view(np.float32)
    unaligned[:] = values
    return {
        "same": (values, values),
        "overlapping": (values[:40], values[3:43]),
        "offset": (values[1:20], values[41:60]),
        "strided": (values[::2], values[::-2]),
        "transposed": (values.reshape(8, 8).T, values.reshape(8, 8)),
        "expanded": (np.broadcast_to(values[5], (64,)), values),
        "read-only": (read_only, values),
        "unaligned": (unaligned, values),
        "scalar": (np.array(3, np.float32), np.array(4, np.float32)),
        "empty": (values[:0], values[:0]),
    }
