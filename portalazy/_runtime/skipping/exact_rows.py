"""Computes a few rows of a call over every pair, to measure how far their terms cancel and to check a loosened walk.

A walk drops at most a share of the sum of a row's absolute terms. How much of the result that is depends on the data.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from portalazy._compiler.analysis import skipping
from portalazy._compiler.ir import graph
from portalazy._compiler.ir.graph import COLUMN, ROW
from portalazy._compiler.ir.monoids import LogSumExp, TopK
from portalazy._compiler.ir.ops import apply
from portalazy._compiler.ir.program import Fold, Program, program
from portalazy._compiler.ir.vector_ops import reduce
from portalazy._runtime.call import Call
from portalazy._runtime.devices import discovery
from portalazy._runtime.launch.runner import traverse
from portalazy._runtime.launch.specialise import prepare
from portalazy._runtime.skipping.samples import Indices, of_rows, spread

_EXTREMES = 4  # How many points to take from each array for their large values.
_RANDOM_COLUMNS, _MOST_WEAK_ROWS = 8, 48


class ExactRows(NamedTuple):
    """One fold at some rows, as float64 arrays of the shape (*batch, rows, width). A total is not yet added up."""

    values: NDArray[Any]  # The fold's first result.
    worst: NDArray[Any]  # A walk that drops the share s of the absolute terms changes a value by at most s times this.


def compute(call: Call, values: Sequence[Any], rows: Indices) -> list[ExactRows]:
    """Each fold at these rows. The call has no domain, and each input of rows or columns has a slot of its own."""
    both = with_absolute_terms(call.program)
    results = iter(_at_rows(call._replace(program=both), values, rows))
    fields = {fold: {field.name: next(results).astype(np.float64) for field in fold.results} for fold in both.folds}
    found = []
    for fold in map(by_row, call.program.folds):
        plain, absolute = fields[fold], fields[_absolute(fold)]
        name = fold.results[0].name
        if isinstance(fold.monoid, LogSumExp):
            worst = absolute["total"] * np.exp(absolute["shift"] - plain["shift"]) / np.abs(plain["total"])
        elif fold.monoid.exponentiates:
            worst = absolute[name] + np.abs(plain[name])  # Both the numerator and the denominator lose terms.
        else:
            worst = absolute[name]
        found.append(ExactRows(plain[name], worst))
    return found


@cache
def with_absolute_terms(original: Program) -> Program:
    """The Program that has each fold for each row, and each again over the absolute values of its terms."""
    folds = list(map(by_row, original.folds))
    return program(*dict.fromkeys((*folds, *map(_absolute, folds))), conditions=original.conditions)


def by_row(fold: Fold) -> Fold:
    """The fold with a result for each row and batch entry, even if it was a sum over all pairs."""
    return replace(fold, keeps=ROW, keeps_batch=True)


@cache
def _absolute(fold: Fold) -> Fold:
    kept = int(fold.monoid.exponentiates)  # An exponential is positive, whatever its exponent.
    return replace(fold, values=(*fold.values[:kept], *(apply("abs", value) for value in fold.values[kept:])))


def weak_rows(call: Call, values: Sequence[Any], results: Sequence[NDArray[Any]]) -> Indices:
    """Rows whose terms may be far larger than a random sample shows, so that a walk may drop much more of them.

    They are the rows with the largest `results` or inputs, and those that the columns with the largest inputs affect
    the most. Large terms that cancel leave no trace in a result, so only the last kind finds them.
    """
    columns = np.concatenate([spread(call.columns, _RANDOM_COLUMNS, 3), *_extreme_inputs(call, values, COLUMN)])
    turned = call._replace(program=_strongest_rows(call.program), rows=call.columns, columns=call.rows)
    found = iter(_at_rows(turned, values, columns))
    rows = [*map(_extreme_points, results), *_extreme_inputs(call, values, ROW)]
    for terms, places in zip(found, found, strict=True):
        entries = terms.reshape(-1, len(columns)).argmax(0)
        rows.append(places.reshape(-1, len(columns))[entries, np.arange(len(columns))].clip(0))
    distinct = np.array(sorted(set(np.concatenate(rows).tolist())))
    return distinct[spread(len(distinct), _MOST_WEAK_ROWS)]


@cache
def _strongest_rows(original: Program) -> Program:
    """The transposed Program that finds, for each column and each fold, the row with the largest term."""
    sizes = (reduce(_absolute(fold).values[0], "maximum") for fold in original.folds)
    folds = (Fold(TopK(largest=True, nan_wins=False), graph.transposed([size])) for size in dict.fromkeys(sizes))
    return program(*folds, conditions=graph.transposed(original.conditions))


def _extreme_inputs(call: Call, values: Sequence[Any], axes: int) -> list[Indices]:
    """The points of one side that have the largest weights, or other floats that are not coordinates."""
    rows, columns, *_ = skipping.analyse(call.program).coordinates
    leaves = (leaf for leaf in call.program.inputs if leaf.axes == axes and leaf not in (*rows, *columns))
    arrays = (call.memory.on_host(values[leaf.attr.slot]) for leaf in leaves)
    return [_extreme_points(array) for array in arrays if array.dtype.kind == "f"]


def _extreme_points(array: NDArray[Any]) -> Indices:
    """Cut an array (..., points, width) into a few parts, and give the point of each part's largest finite value."""
    sizes = np.abs(array).ravel()
    sizes[~np.isfinite(sizes)] = 0
    step = -(-len(sizes) // _EXTREMES)
    places = [start + sizes[start : start + step].argmax() for start in range(0, len(sizes), step)]
    return np.array(places) // array.shape[-1] % array.shape[-2]  # type: ignore[no-any-return]


def _at_rows(call: Call, values: Sequence[Any], rows: Indices) -> list[NDArray[Any]]:
    call, given = of_rows(call._replace(checks_input=False), values, rows)  # The call itself reports a bad index.
    try:
        results = traverse(call, given, prepare(call, given))
    except MemoryError:  # The device cannot hold all the columns, and the call itself will run in chunks.
        call = call._replace(device=discovery.backend("cpu"))
        results = traverse(call, given, prepare(call, given))
    return list(map(call.memory.inspect, results))
