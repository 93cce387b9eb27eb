"""The emitter of each monoid."""

from typing import Any

from portalazy._compiler.codegen.sinks import logsumexp
from portalazy._compiler.codegen.sinks.emitter import MonoidEmitter
from portalazy._compiler.codegen.sinks.product import ProductEmitter
from portalazy._compiler.codegen.sinks.sum import SumEmitter
from portalazy._compiler.codegen.sinks.top_k import TopKEmitter
from portalazy._compiler.ir.histogram import Histogram
from portalazy._compiler.ir.monoids import LogSumExp, Monoid, Product, ScaledSoftmaxAverage, SoftmaxAverage, Sum, TopK

_EMITTERS: dict[type[Monoid], type[MonoidEmitter[Any]]] = {
    Sum: SumEmitter,
    LogSumExp: logsumexp.LogSumExpEmitter,
    SoftmaxAverage: logsumexp.SoftmaxAverageEmitter,
    ScaledSoftmaxAverage: logsumexp.ScaledSoftmaxAverageEmitter,
    TopK: TopKEmitter,
    Product: ProductEmitter,
    Histogram: SumEmitter,  # For its merge. Its `fold` kernel has writers of its own.
}


def emitter_of(monoid: Monoid) -> MonoidEmitter[Any]:
    return _EMITTERS[type(monoid)](monoid)
