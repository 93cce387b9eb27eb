"""Patterns print as what they are, and a notebook shows a pattern or a lazy matrix as a picture."""

import base64
import io
import re

import numpy as np
import pytest
import scipy.sparse
import torch
from matplotlib.image import imread

import portalazy.torch
from portalazy import lookup
from portalazy._frontend.evaluation import at_pairs
from portalazy.masks import band, blocks, causal, radius, segments, stack
from portalazy.numpy import Vi, Vj
from portalazy.numpy.cluster import from_matrix

LABELS, HALVES, KEEP = np.arange(8) // 3, np.array([[0, 2], [2, 6]]), np.array([[True, False], [True, True]])
X = np.arange(8.0)[:, None]
GREY, BLUE, PINK, DARK, YELLOW = (225, 225, 225), (30, 80, 160), (230, 0, 160), (25, 20, 80), (250, 230, 80)


@pytest.mark.parametrize(
    "text",
    [
        "causal()",
        "causal(-2)",
        "band(3)",
        "band(2, 0)",
        "~band(0) & causal()",
        "~(band(1) | causal()) & (band(4) | ~causal(1))",
        "stack([causal(), band(1) & causal(3)])",
    ],
)
def test_a_pattern_without_arrays_prints_as_its_source(text):
    assert repr(eval(text, {"band": band, "causal": causal, "stack": stack})) == text


@pytest.mark.parametrize(
    ("pattern", "text"),
    [
        (band(3) & segments(LABELS), "band(3) & segments(<int64 (8,)>)"),
        (segments(torch.tensor([0, 1]), LABELS), "segments(<int64 (2,)>, <int64 (8,)>)"),
        (radius(X, X[:2], 0.5), "radius(<float64 (8, 1)>, <float64 (2, 1)>, 0.5)"),
        (blocks(HALVES, HALVES, KEEP), "blocks(<int64 (2, 2)>, <int64 (2, 2)>, <bool (2, 2)>)"),
        (band(0) | scipy.sparse.eye(3, 4).tocsr() | KEEP[:1, :1], "band(0) | <sparse (3, 4)> | <bool (1, 1)>"),
        (band(0) & from_matrix(HALVES, HALVES, KEEP), "band(0) & <ranges of 2 x 2 clusters>"),
        (stack(map(band, range(1000))), "stack([band(0), band(1), band(2), band(3), <996 more>])"),
    ],
)
def test_a_pattern_prints_the_shapes_of_its_arrays(pattern, text):
    assert repr(pattern) == text


def shown(thing, rows, columns):
    """The colour in the middle of each entry of the picture, and its caption."""
    page = thing._repr_html_()
    pixels = imread(io.BytesIO(base64.b64decode(re.search('base64,(.*?)"', page)[1])))
    i, j = (
        ((np.arange(n) + 0.5) * size / n).astype(int) for n, size in zip((rows, columns), pixels.shape, strict=False)
    )
    return np.rint(pixels[i][:, j] * 255), re.search("<small>(.*)</small>", page)[1]


def where(colours, colour):
    return (colours == colour).all(-1)


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        (causal(), np.tri(16)),
        (band(2, 0) & segments(LABELS), (np.tri(8) - np.tri(8, k=-3)) * (LABELS[:, None] == LABELS)),
        (stack([blocks(HALVES, HALVES, KEEP)] * 2), KEEP.repeat([2, 4], 0).repeat([2, 4], 1)),
    ],
)
def test_the_picture_of_a_pattern_has_its_pairs(pattern, kept):
    colours, _ = shown(pattern, *kept.shape)
    assert (where(colours, BLUE) == kept).all() and (where(colours, GREY) != kept).all()


def test_the_picture_of_a_matrix_tells_values_from_masked_pairs_and_nan():
    x = torch.tensor(X[:4], requires_grad=True)
    K = (portalazy.torch.Vi(x) - portalazy.torch.Vj(torch.tensor([[0], [1], [np.nan]]).double())).masked(causal())
    colours, caption = shown(K, 4, 3)
    assert (where(colours, GREY) == (1 - np.tri(4, 3))).all()
    assert np.argwhere(where(colours, PINK)).tolist() == [[2, 2], [3, 2]]
    assert np.argwhere(where(colours, DARK)).tolist() == [[0, 0], [1, 1]]
    assert np.argwhere(where(colours, YELLOW)).tolist() == [[3, 0]]
    assert caption == "values from 0 (dark) to 3 (yellow); grey is masked; pink is NaN or infinite"


def test_vectors_show_their_norms_and_text_is_escaped():
    points = np.array([[0.0, 0.0], [3.0, 4.0]])
    assert shown(Vi(points) - Vj(points), 2, 2)[1] == "norms from 0 (dark) to 5 (yellow)"
    assert "segments(&lt;int64 (8,)&gt;)" in segments(LABELS)._repr_html_()


def test_a_picture_computes_few_values_whatever_the_size(monkeypatch):
    shapes, dense = [], at_pairs.dense
    monkeypatch.setattr(at_pairs, "dense", lambda library, part: shapes.append(part.shape) or dense(library, part))
    line = np.broadcast_to(np.ones((1, 1)), (10**9, 1))
    assert "a sample of 64 rows and 64 columns" in (Vi(line) - Vj(line))._repr_html_()
    lines = np.broadcast_to(line[:100], (4096, 100, 1))
    assert "the first batch entry; a sample of 16 rows" in (Vi(lines) - Vj(lines))._repr_html_()
    lines = np.broadcast_to(line[:100], (10**6, 100, 1))
    assert (Vi(lines) - Vj(lines))._repr_html_() is None
    assert band(10**9)._repr_html_() is None
    assert shapes == [(64, 64, 1), (4096, 16, 16, 1)]


def test_what_cannot_be_drawn_falls_back_to_text():
    faulty = lookup(X[:2, 0], Vi(LABELS[:, None]) + Vj(LABELS[:, None]))
    with pytest.raises(IndexError):
        faulty.dense()
    for lazy in (faulty, Vi(X), Vi(X[:0]) - Vj(X), Vi(0, 1) - Vj(X), Vi(X) - Vj(X) - Vj(0, 1)):
        assert lazy._repr_html_() is None
