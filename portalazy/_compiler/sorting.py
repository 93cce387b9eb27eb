"""The source of the kernels that sort points into a k-d tree, copy arrays into that order, and make the tree's boxes.

One more sorts listed pairs. They hold no formula, so each is a template in `templates/sorting/`. `_runtime/sorting/`
launches them. A parameter's key is its name: integers have the role "size", and buffers the role "array".
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from portalazy._compiler.ir.dtypes import STORAGE
from portalazy._compiler.planning.dialect import Dialect
from portalazy._compiler.planning.target import Entry, Limits, Source
from portalazy._compiler.signature import Parameter, Signature
from portalazy.templates import render

LAST_LEVEL = 4  # A cell of level k has 2**k positions. The smallest that is split has 16.
BINS = 256  # For each digit of a GPU's radix selection.
BOX_RUN = 64  # On a CPU, the boxes' channels that one work-item makes.
_MOST_ITEMS = 256
_UNITS = {1: "uchar", 2: "ushort", 4: "uint", 8: "i64"}  # By their bytes.
# For each float type: the signed integer of its size, its bits without the sign, and the bits of infinity.
_FLOAT_BITS = {
    "float16": ("short", 0x7FFF, 0x7C00),
    "bfloat16": ("short", 0x7FFF, 0x7F80),
    "float32": ("int", 2**31 - 1, 0xFF << 23),
    "float64": ("i64", 2**63 - 1, 0x7FF << 52),
}


class Layout(NamedTuple):
    """A point's record during the sort: its labels, its coordinates and its index, in words of 32 bits.

    A value takes one word or two, which compare as signed integers in the order of the values. A cell is split by a
    key: all of the labels, and then one coordinate.
    """

    storage: str
    axes: int
    label_storage: str
    labels: int

    @property
    def is_float(self) -> bool:
        return self.storage in _FLOAT_BITS

    @property
    def axis_words(self) -> int:
        return 2 if self.storage.endswith("64") else 1

    @property
    def label_words(self) -> int:
        return self.labels * (2 if self.label_storage.endswith("64") else 1)

    @property
    def index_word(self) -> int:
        return self.label_words + self.axes * self.axis_words

    @property
    def words(self) -> int:
        """With padding, since records move 16 bytes at a time."""
        return self.index_word // 4 * 4 + 4

    @property
    def key_words(self) -> int:
        """Without coordinates, the index takes their place."""
        return self.label_words + (self.axis_words if self.axes else 1)

    @property
    def state_words(self) -> int:
        """What a GPU keeps for each cell while it splits a level."""
        return 2 + self.key_words


class Kernels(NamedTuple):
    source: Source
    signatures: Mapping[str, Signature]
    group_size: int


class _Writer:
    """Collects the kernels of one source."""

    def __init__(self, dialect: Dialect, limits: Limits, local_bytes_per_item: int = 0) -> None:
        most = min(_MOST_ITEMS, limits.max_group_size) if limits.is_gpu else 1
        if local_bytes_per_item:
            most = max(1, min(most, limits.local_bytes // local_bytes_per_item))
        self.group_size = 1 << most.bit_length() - 1
        self._dialect = dialect
        self._signatures: dict[str, Signature] = {}
        self._entries: list[Entry] = []

    def header(self, name: str, sizes: str, **buffers: str) -> str:
        """Declare a kernel. `sizes` names its integers, and `buffers` has the type of each buffer's elements."""
        parameters = [Parameter("size", size, size, "const i64", "q") for size in ("first_group", *sizes.split())]
        parameters += [Parameter("array", key, key, f"GLOBAL {element}*", "P") for key, element in buffers.items()]
        signature = self._signatures[name] = Signature(parameters)
        self._entries.append(Entry(name, signature.letters, self.group_size))
        declarations = [parameter.declaration for parameter in parameters]
        return render(self._dialect.template, "kernel", entry=self._entries[-1], parameters=declarations)

    def finish(self, sections: list[str], lanes: int = 1, float64: bool = False) -> Kernels:
        entries = tuple(self._entries)
        sections = [
            render(self._dialect.template, "prelude", lanes=lanes, float64=float64),
            render("sorting/common", "definitions"),
            *sections,
            render(self._dialect.template, "epilogue", entries=entries),
        ]
        text = "\n\n".join(filter(None, map(str.strip, sections))) + "\n"
        return Kernels(Source(text, entries), self._signatures, self.group_size)


def for_order(dialect: Dialect, limits: Limits, layout: Layout, batch_rank: int) -> Kernels:
    """`load`, which makes the records, and the kernels that split cells."""
    writer = _Writer(dialect, limits, 4 * (layout.key_words + 3) if limits.is_gpu else 0)
    lanes = 1 if limits.is_gpu else min(16, max(4, limits.simd_bytes // 4))
    header = writer.header(
        "load",
        f"points chunk {_batch_sizes(batch_rank)}",
        coordinates=f"const {STORAGE[layout.storage][0]}",
        labels=f"const {STORAGE[layout.label_storage][0]}",
        target="int",
    )
    broadcast = render("sorting/common", "broadcast", rank=batch_rank)

    def widest_axis(record: str, by_vectors: bool = False) -> str:
        return render("sorting/records", "widest_axis", layout=layout, record=record, by_vectors=by_vectors)

    def compare(left: Callable[[int], str], right: Callable[[int], str]) -> str:
        return render("sorting/records", "compare", layout=layout, left=left, right=right)

    storages = layout.storage, layout.label_storage
    known = {"layout": layout, "dialect": dialect, "group_size": writer.group_size}
    sections = [
        render("math/halves", halves=storages, dialect=dialect),
        render("sorting/records", "definitions", layout=layout, dialect=dialect),
        render("sorting/records", "load", header=header, broadcast=broadcast, **known),
    ]
    known |= {"widest_axis": widest_axis, "compare": compare, "last_level": LAST_LEVEL}
    if limits.is_gpu:
        sections.append(render("sorting/parallel", headers=_parallel_headers(writer), bins=BINS, **known))
    else:
        header = writer.header(
            "split", "points top_level last_level", even="int", odd="int", all_keys="int", order="int"
        )
        sections.append(render("sorting/serial", header=header, lanes=lanes, **known))
    return writer.finish(sections, lanes, "float64" in storages)


def _parallel_headers(writer: _Writer) -> dict[str, str]:
    read, sizes = "const int", "points level chunk"
    kernels = {
        "choose_axis": ("points level", {"source": read, "states": "int", "histograms": "int"}),
        "count_digits": (f"{sizes} digit", {"source": read, "states": read, "histograms": "int"}),
        "choose_digit": ("digit", {"states": "int", "histograms": "int"}),
        "tally": (sizes, {"source": read, "states": read, "tallies": "int"}),
        "sum_tallies": (sizes, {"tallies": "int"}),
        "partition": (sizes, {"source": read, "states": read, "tallies": read, "target": "int"}),
        "finish": ("points", {"source": read, "order": "int"}),
    }
    return {name: writer.header(name, integers, **buffers) for name, (integers, buffers) in kernels.items()}


def for_permuting(dialect: Dialect, limits: Limits, batch_rank: int) -> Kernels:
    """`permute1`, `permute2`, `permute4` and `permute8`, for elements of that many bytes."""
    writer, sizes = _Writer(dialect, limits), f"points width chunk is_inverse {_batch_sizes(batch_rank)}"
    known = {"group_size": writer.group_size, "broadcast": render("sorting/common", "broadcast", rank=batch_rank)}
    headers = [
        writer.header(f"permute{size}", sizes, source=f"const {unit}", order="const int", target=unit)
        for size, unit in _UNITS.items()
    ]
    return writer.finish(
        [render("sorting/permute", header=header, is_gpu=limits.is_gpu, **known) for header in headers]
    )


def for_boxes(dialect: Dialect, limits: Limits, storage: str) -> Kernels:
    """`leaf_boxes` and `inner_boxes`."""
    writer = _Writer(dialect, limits)
    bits, magnitude, infinity = _FLOAT_BITS.get(storage, (STORAGE[storage][0], 0, 0))
    headers = {
        "leaf_boxes": writer.header("leaf_boxes", "items width leaves points leaf", values=f"const {bits}", boxes=bits),
        "inner_boxes": writer.header("inner_boxes", "items width leaves first_node base", boxes=bits),
    }
    sizes = {"group_size": writer.group_size, "run_length": 1 if limits.is_gpu else BOX_RUN}
    text = render("sorting/boxes", headers=headers, bits=bits, magnitude=magnitude, infinity=infinity, **sizes)
    return writer.finish([text])


def for_pair_order(dialect: Dialect, limits: Limits) -> Kernels:
    """`order_pairs`, which is for the `cpu` device alone."""
    writer, lanes = _Writer(dialect, limits), min(16, max(4, limits.simd_bytes // 4))
    buffers = {"starts": "const i64", "bounds": "const i64", "listed": "const int", "indices": "i64"}
    header = writer.header("order_pairs", "lists points chunk digits pairs row_axis", **buffers)
    return writer.finish([render("sorting/pair_order", header=header, lanes=lanes)], lanes)


def _batch_sizes(rank: int) -> str:
    """The sizes of the batch axes, and the steps of two arrays along them."""
    return " ".join(f"batch_size{axis} step_a{axis} step_b{axis}" for axis in range(rank))
