"""A user's program, for mypy to check in `.ci/lint`. pytest does not collect it.

`assert_type` fails on any other type, and also on Any. Each mistake has an ignore comment for the error that it must
give, and strict mypy reports a comment that ignores nothing.
"""

from typing import Any, assert_type

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import portalazy
from portalazy.masks import Pattern, band, causal
from portalazy.torch import ComplexLazyTensor, Genred, KernelSolve, LazyTensor, Pm, Vi, Vij, Vj, generic_sum

Pair = tuple[Tensor, Tensor]


def formulas(x: Tensor, K: LazyTensor, labels: Tensor) -> None:
    d = LazyTensor(x[:, None, :]) - Vj(x)
    assert_type(d, LazyTensor)
    assert_type((-(d**2).sum(-1) / 2).exp() * Pm(2.0) + 1, LazyTensor)
    assert_type(x[0] * d - x[0], LazyTensor)
    assert_type(1 / (1 + d.sqnorm2()), LazyTensor)
    assert_type((K < 1) & (K == K) | ~(K > 0), LazyTensor)
    assert_type(K.masked(causal() & band(1)).T[1:, :], LazyTensor)
    assert_type(causal() | ~band(2), Pattern)
    assert_type(Vij(x), LazyTensor)
    assert_type(portalazy.lookup(x, Vi(labels)), LazyTensor)
    assert_type(LazyTensor.cat([d, K], dim=-1), LazyTensor)
    assert_type(ComplexLazyTensor(x, 0).conj().real, LazyTensor)
    assert_type(portalazy.resident(x), Tensor)
    first, _ = d
    assert_type(first, LazyTensor)


def tensor_methods(h: LazyTensor) -> None:
    assert_type(h.cosh().float().clip(0, 1).mul_(2).softmax(-1), LazyTensor)
    assert_type(h.clamp(0, 1).clamp(min=0).round(2).round(decimals=1), LazyTensor)
    assert_type(h.norm(-1) + h.norm(dim=-1) + h.norm(1, dim=-1, keepdim=True), LazyTensor)
    assert_type(h.chunk(2, dim=-1), tuple[LazyTensor, ...])
    assert_type(h.size(-1), int)
    assert_type(h.device, torch.device)


def over_the_vector_axis(h: LazyTensor) -> None:
    assert_type(h.sum(), LazyTensor)
    assert_type(h.sum(-1), LazyTensor)
    assert_type(h.sum(dim=-1, keepdim=True), LazyTensor)
    assert_type(h.mean(axis=-1), LazyTensor)
    assert_type(h.argmin(-1), LazyTensor)
    assert_type(h.logsumexp(dim=-1), LazyTensor)
    assert_type(h.amax(-1).prod(-1) + h.cumsum(-1).erfc(), LazyTensor)
    assert_type(h.max(h), LazyTensor)
    assert_type(h.max(-1, keepdim=True).values, LazyTensor)


def over_points(K: LazyTensor, b: Tensor, dim: int) -> None:
    assert_type(K.sum(1), Tensor)
    assert_type(K.sum(dim=0), Tensor)
    assert_type(K.sum(axis=1, backend="CPU", dtype_acc="float64", sum_scheme="kahan_scheme"), Tensor)
    assert_type(K.sum(1, True), Tensor)
    assert_type(K.mean(dim=1, keepdim=True), Tensor)
    assert_type(K.min(dim=1), Tensor)
    assert_type(K.min(dim=1, keepdim=True).indices, Tensor)
    assert_type(K.prod(dim=1), Tensor)
    assert_type(K.argmax(dim=1), Tensor)
    assert_type(K.logsumexp(dim=1, weight=Vj(b)), Tensor)
    assert_type(K.sumsoftmaxweight(Vj(b), dim=dim), Tensor)
    assert_type(K.argKmin(K=2, dim=dim), Tensor)
    assert_type(K.Kmax_argKmax(2, 1), Pair)
    assert_type(K.min_argmin(dim=1), Pair)
    assert_type(K.sum_reduction(axis=dim), Tensor)
    assert_type(K.Kmin_argKmin_reduction(2, dim=1), Pair)
    # Whether these are the vector axis depends on the number of batch axes.
    assert_type(K.sum(dim=2), Any)
    assert_type(K.sum(dim=dim), Any)


def over_all_pairs(K: LazyTensor, h: LazyTensor) -> None:
    assert_type(K.sum(dim=(0, 1)), Tensor)
    assert_type(h.mean((0, 1, 2)), Tensor)
    assert_type(K.max(dim=(0, 1), keepdim=True), Tensor)
    assert_type(K.logsumexp((0, 1)), Tensor)
    assert_type(K.amax(), Tensor)
    assert_type(K.histogram(10, range=(0, 1)), Pair)
    assert_type(K.quantile([0.1, 0.9]), Tensor)
    assert_type(K.median(), Tensor)
    assert_type(K.to_sparse(), Tensor)
    K.explain("sum", dim=(0, 1))


def as_a_matrix(K: LazyTensor, b: Tensor, array: NDArray[np.float32]) -> None:
    assert_type(K @ b, Tensor)
    assert_type(b.T @ K, Tensor)
    assert_type(K.matvec(b, backend="CPU"), Tensor)
    assert_type(K.rmatvec(array), NDArray[Any])
    assert_type(K.dense(), Tensor)
    assert_type(K.diagonal(), Tensor)
    assert_type((K > 0).nonzero(), Tensor)
    assert_type(K[b.long()[:, 0], b.long()[:, 0]], Tensor)
    assert_type(K[b.long()[:, 0], :], LazyTensor)
    assert_type(K.solve(b, alpha=0.1, eps=1e-4, preconditioner=None), Tensor)
    gram = K.T @ K + 0.1 * K
    assert_type(gram @ b, Tensor)
    assert_type((K - gram).T.solve(b, alpha=100.0), Tensor)
    assert_type(gram[:2, :].dense(), Tensor)
    assert_type(portalazy.block([[K, None], [None, gram]]).shape, tuple[int, ...])


def routines(x: Tensor, K: LazyTensor, b: Tensor) -> None:
    K.sum(dim=1, call=False)()
    K.Kmin(2, dim=1, call=False)()
    K.solve(b, call=False, alpha=1.0)()
    (Vi(0, 2) | Vj(1, 2)).sum(dim=1)(x, x)
    (Vi(x) - Vj(0, 2)).sqnorm2().min_argmin(dim=1)(x)
    (Vi(x) | Vj(0, 2)).sum(dim=1, call=False)(x)
    aliases = ["x = Vi(2)", "y = Vj(2)", "a = Vj(1)"]
    assert_type(KernelSolve("(x | y) * a", aliases, "a", axis=1)(x, x, b, alpha=1.0), Tensor)
    assert_type(generic_sum("x | y", "s = Vi(1)", *aliases[:2]), Genred)


def mistakes(K: LazyTensor, b: Tensor) -> None:
    K.logsumexpp(dim=1)  # type: ignore[attr-defined]
    K.tril()  # type: ignore[attr-defined]
    K.exp().coshh()  # type: ignore[attr-defined]
    K.sum(dimm=1)  # type: ignore[call-overload]
    K.sum(dim="j")  # type: ignore[arg-type]
    K.max(dim=1, bakend="CPU")  # type: ignore[call-overload]
    K.logsumexp(dim=1, weights=b)  # type: ignore[call-overload]
    K.Kmin(k=2, dim=1)  # type: ignore[call-overload]
    K.Kmin(dim=1)  # type: ignore[call-overload]
    K.argKmin(2, dim=1, call=False, bakend="CPU")  # type: ignore[call-overload]
    K.sum_reduction(axis=1, rangs=None)  # type: ignore[call-overload]
    K.reduction("Sum", axis=1, rangs=None)  # type: ignore[call-arg]
    K.solve(b, tol=1e-3)  # type: ignore[call-overload]
    K.quantile(0.5, interpolation="low")  # type: ignore[arg-type]
    K.matvec(b, groups=None)  # type: ignore[call-overload]
    K.clamp(minimum=0)  # type: ignore[call-overload]
    K.softmax(dims=-1)  # type: ignore[call-arg]
    K.sum(dim=1).sqdist(b)  # type: ignore[attr-defined]
    K.sum(dim=1, call=False).exp()  # type: ignore[attr-defined]
    K.sum(-1).backward()  # type: ignore[attr-defined]
    (K @ K).exp()  # type: ignore[attr-defined]
    (K @ K).solve(b, maxiter=3)  # type: ignore[call-arg]
    K @ 2.0  # type: ignore[operator]
    len(K)  # type: ignore[arg-type]
