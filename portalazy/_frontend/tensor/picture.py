"""Draws a lazy matrix or a pattern for a notebook, from a sample of its rows and columns."""

import base64
import html
import math
import struct
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from portalazy._frontend import mask_terms
from portalazy._frontend.evaluation import at_pairs
from portalazy._frontend.inputs import array_cache, formula
from portalazy._frontend.inputs.array_types import is_tensor
from portalazy._frontend.inputs.formula import Formula
from portalazy._frontend.inputs.library import Library, library_named
from portalazy._frontend.inputs.patterns import Pattern
from portalazy._frontend.inputs.placeholders import has_placeholders
from portalazy._frontend.tensor import slicing

_MOST_POINTS, _FEWEST_POINTS = 64, 8  # Of the sample, along each axis.
_MOST_VALUES = 2**20  # In the sample of all batch entries, which are computed together.
_MOST_PATTERN_POINTS = 2**22  # A pattern is prepared for the whole matrix before it is sampled.
_PIXELS = 192

_ABSENT, _KEPT, _NOT_FINITE = (225, 225, 225), (30, 80, 160), (230, 0, 160)
_RAMP = np.array([(25, 20, 80), (30, 100, 165), (60, 180, 150), (250, 230, 80)])

_Colours = NDArray[np.uint8]


def of_matrix(library: Library, matrix: Formula, title: str) -> str | None:
    """HTML with the title and a picture. It is None, so that a notebook shows plain text, if there is none to draw."""
    if not matrix.frame.rows or not matrix.frame.columns or has_placeholders(matrix):
        return None
    return _unless_it_fails(lambda: _figure(library, matrix, title, _coloured_values))


def of_pattern(pattern: Pattern) -> str | None:
    """`of_matrix` for a pattern. One that fits any size is drawn at a size that shows it well."""

    def draw() -> str | None:
        frame, sizes, library = pattern._frame, pattern._drawn_sizes(), library_named("numpy")
        rows, columns = frame.rows or sizes[0], frame.columns or sizes[1]
        if max(rows, columns) > _MOST_PATTERN_POINTS:
            return None
        ones = formula.of_number(1.0)
        ones = ones._replace(frame=ones.frame._replace(rows=rows, columns=columns))
        note = None if frame.rows and frame.columns else f"in a matrix of {rows:,} x {columns:,}"
        return _figure(library, mask_terms.within(library, ones, pattern), repr(pattern), _coloured_mask, note)

    return _unless_it_fails(draw)


def _unless_it_fails(draw: Callable[[], str | None]) -> str | None:
    try:
        return draw()
    except Exception:  # Looking at a formula must not fail. If it has a fault, its reduction will say so.
        return None


def _figure(
    library: Library,
    matrix: Formula,
    title: str,
    coloured: Callable[[Library, Formula], tuple[_Colours, list[str]]],
    note: str | None = None,
) -> str | None:
    sizes, entries = matrix.frame.sizes, math.prod(matrix.frame.batch)
    most = min(_MOST_POINTS, math.isqrt(_MOST_VALUES // max(1, entries * matrix.node.width)))
    has_pattern = any(isinstance(term, Pattern) for term in matrix.frame.mask)
    if not entries or most < min(_FEWEST_POINTS, max(sizes)):
        return None
    if has_pattern and entries * max(sizes) > _MOST_PATTERN_POINTS:
        return None
    rows, columns = (slicing.Chosen(size, _evenly_spaced(size, most)) for size in sizes)
    colours, notes = coloured(library, slicing.submatrix(library, matrix, rows, columns))
    notes += [note] if note else []
    notes += ["the first batch entry"] * (entries > 1)
    notes += [f"a sample of {rows.length} rows and {columns.length} columns"] * (max(sizes) > most)
    image = base64.b64encode(_png(_enlarged(colours, *sizes))).decode()
    caption = html.escape("; ".join(notes))
    return (
        f"<div><code>{html.escape(title)}</code><br>"
        f'<img src="data:image/png;base64,{image}" alt="{caption}"><br><small>{caption}</small></div>'
    )


def _evenly_spaced(size: int, most: int) -> Any:
    return slice(0, size, 1) if size <= most else np.arange(most) * (size - 1) // (most - 1)


def _first_entry(library: Library, sample: Formula) -> NDArray[Any]:
    """The values (rows, columns, D) of the first batch entry, on the host."""
    values = at_pairs.dense(library, sample)[(0,) * len(sample.frame.batch)]
    if not is_tensor(values):
        return np.asarray(values)
    return array_cache.copy_on_host(values.float() if values.element_size() == 2 else values)


def _kept(library: Library, sample: Formula) -> NDArray[np.bool_]:
    if not sample.frame.mask:
        return np.ones(sample.frame.sizes, bool)
    return _first_entry(library, formula.of_number(1.0)._replace(frame=sample.frame))[..., 0].astype(bool)


def _coloured_mask(library: Library, sample: Formula) -> tuple[_Colours, list[str]]:
    return np.where(_kept(library, sample)[..., None], _KEPT, _ABSENT).astype(np.uint8), ["blue pairs are kept"]


def _coloured_values(library: Library, sample: Formula) -> tuple[_Colours, list[str]]:
    values, kept = _first_entry(library, sample), _kept(library, sample)
    if values.dtype == bool and values.shape[-1] == 1:
        return np.where(values, _KEPT, _ABSENT).astype(np.uint8), ["blue where it holds"]
    if values.shape[-1] > 1 or values.dtype.kind == "c":
        what = "norms" if values.shape[-1] > 1 else "absolute values"
        with np.errstate(over="ignore"):
            values = np.hypot.reduce(np.abs(values).astype(np.float64), -1)
    else:
        what, values = "values", values[..., 0].astype(np.float64)
    shown = kept & np.isfinite(values)
    colours, notes = np.where(kept[..., None], _NOT_FINITE, _ABSENT).astype(np.uint8), []
    if shown.any():
        low, high = values[shown].min(), values[shown].max()
        span = high / 2 - low / 2  # Halves, whose difference cannot overflow.
        places = (values[shown] / 2 - low / 2) / (span or 1) * (len(_RAMP) - 1)
        colours[shown] = np.stack([np.interp(places, np.arange(len(_RAMP)), channel) for channel in _RAMP.T], -1)
        notes.append(f"{what} from {low:.3g} (dark) to {high:.3g} (yellow)" if span else f"{what} all {low:.3g}")
    notes += ["grey is masked"] * (not kept.all())
    notes += ["pink is NaN or infinite"] * bool((kept & ~shown).any())
    return colours, notes


def _enlarged(colours: _Colours, rows: int, columns: int) -> _Colours:
    """The sample with each entry as a block of pixels. It has the matrix's proportions, unless those are extreme."""
    for axis, size in enumerate((rows, columns)):
        pixels = max(_MOST_POINTS, _PIXELS * size // max(rows, columns))
        colours = colours.take(np.arange(pixels) * colours.shape[axis] // pixels, axis)
    return colours


def _png(pixels: _Colours) -> bytes:
    """A PNG file of (height, width, 3) colours. The format is so simple that it needs no imaging library."""
    height, width, _ = pixels.shape
    lines = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))  # Each starts with its filter, 0 for none.
    chunks = (
        b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(lines.tobytes()),
        b"IEND",
    )
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
