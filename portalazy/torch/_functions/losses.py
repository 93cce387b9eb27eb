"""Implements torch's losses with `reduction="none"`, which give a lazy tensor with the loss of each pair."""

import math
import traceback
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, currentframe, signature
from typing import Any

import torch.nn.functional as F

from portalazy._compiler.functions import losses
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._functions.axes import along_vector, pairwise_distance
from portalazy.torch._functions.registry import Handler, as_lazy, combine, implements

_REDUCTION = [Parameter(name, Parameter.KEYWORD_ONLY, default=None) for name in ("size_average", "reduce", "reduction")]


def _unreduced(function: Any) -> Callable[[Handler], Handler]:
    """Register the handler of a loss, behind a check of the arguments that choose its reduction."""

    def register(loss: Handler) -> Handler:
        @wraps(loss)
        def handler(
            *inputs: Any, size_average: Any = None, reduce: Any = None, reduction: str = "mean", **rest: Any
        ) -> Any:
            is_legacy = size_average is not None or reduce is not None
            if reduce is not False if is_legacy else reduction != "none":
                raise ValueError(
                    f'{function.__name__} of a lazy tensor needs reduction="none", and gives the loss of each pair. '
                    "Reduce that yourself, as in loss.sum(dim=1).sum()."
                )
            return loss(*inputs, **rest)

        own = signature(loss)
        handler.__signature__ = own.replace(parameters=[*own.parameters.values(), *_REDUCTION])  # type: ignore[attr-defined]
        return implements(function)(handler)

    return register


def _weighted(loss: Lazy, weight: Any) -> Lazy:
    return loss if weight is None else combine("mul", loss, weight)


def _difference(input: Any, target: Any, weight: Any = None) -> Lazy:
    return combine("sub", as_lazy(input, target, weight), target)


@_unreduced(F.mse_loss)
def mse_loss(input: Any, target: Any, weight: Any = None) -> Lazy:
    return _weighted(_difference(input, target, weight).square(), weight)


def _weight_of_l1_loss() -> Any:
    """The weight of the running `F.l1_loss`, read from its frame: torch forgets to pass it to `__torch_function__`.

    Under a mode such as `torch.set_default_device`, the function runs again without it, so an outer frame has it.
    """
    frames = (frame for frame, _ in traceback.walk_stack(currentframe()) if frame.f_code is F.l1_loss.__code__)
    weights = (frame.f_locals.get("weight") for frame in frames)
    return next((weight for weight in weights if weight is not None), None)


@_unreduced(F.l1_loss)
def l1_loss(input: Any, target: Any, weight: Any = None) -> Lazy:
    weight = _weight_of_l1_loss() if weight is None else weight
    return _weighted(_difference(input, target, weight).abs(), weight)


@_unreduced(F.smooth_l1_loss)
def smooth_l1_loss(input: Any, target: Any, beta: float = 1.0) -> Lazy:
    if beta < 0:
        raise ValueError(f"smooth_l1_loss needs beta >= 0, not {beta}.")
    difference = _difference(input, target)
    return difference.abs() if beta == 0 else combine(losses.huber, difference, beta) / beta


@_unreduced(F.huber_loss)
def huber_loss(input: Any, target: Any, delta: float = 1.0, weight: Any = None) -> Lazy:
    if delta <= 0:
        raise ValueError(f"huber_loss needs delta > 0, not {delta}.")
    return _weighted(combine(losses.huber, _difference(input, target, weight), delta), weight)


@_unreduced(F.binary_cross_entropy)
def binary_cross_entropy(input: Any, target: Any, weight: Any = None) -> Lazy:
    return _weighted(combine(losses.binary_cross_entropy, as_lazy(input, target, weight), target), weight)


@_unreduced(F.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(input: Any, target: Any, weight: Any = None, pos_weight: Any = None) -> Lazy:
    operands = as_lazy(input, target, weight, pos_weight), target, *([] if pos_weight is None else [pos_weight])
    return _weighted(combine(losses.cross_entropy_of_logits, *operands), weight)


@_unreduced(F.kl_div)
def kl_div(input: Any, target: Any, log_target: bool = False) -> Lazy:
    return combine(losses.kl_of_logarithms if log_target else losses.kl, input, target)


@_unreduced(F.poisson_nll_loss)
def poisson_nll_loss(input: Any, target: Any, log_input: bool = True, full: bool = False, eps: float = 1e-8) -> Any:
    input, target = as_lazy(input, target), as_lazy(target, input)
    loss = input.exp() - target * input if log_input else input - target * (input + eps).log()
    return loss + combine(losses.stirling, target) if full else loss


@_unreduced(F.gaussian_nll_loss)
def gaussian_nll_loss(input: Any, target: Any, var: Any, full: bool = False, eps: float = 1e-6) -> Any:
    if isinstance(var, int | float) and var < 0:
        raise ValueError(f"gaussian_nll_loss needs var >= 0, not {var}.")
    loss = combine(losses.gaussian_nll, _difference(input, target, var), var, eps)
    return loss + math.log(math.tau) / 2 if full else loss


@_unreduced(F.soft_margin_loss)
def soft_margin_loss(input: Any, target: Any) -> Lazy:
    return combine(losses.soft_margin, input, target)


@_unreduced(F.hinge_embedding_loss)
def hinge_embedding_loss(input: Any, target: Any, margin: float = 1.0) -> Lazy:
    return combine(losses.hinge_embedding, input, target, margin)


@_unreduced(F.margin_ranking_loss)
def margin_ranking_loss(input1: Any, input2: Any, target: Any, margin: float = 0) -> Any:
    return (margin - _difference(input1, input2, target) * target).clamp(0)


@_unreduced(F.cosine_embedding_loss)
def cosine_embedding_loss(input1: Any, input2: Any, target: Any, margin: float = 0) -> Lazy:
    input1, input2 = as_lazy(input1, input2, target), as_lazy(input2, input1, target)
    along_vector(input1 * input2, -1, "cosine_embedding_loss")
    if as_lazy(target, input1).ndim > 1:
        raise ValueError(
            "The target of cosine_embedding_loss has one label for each pair: a scalar formula, or a number."
        )
    return combine(losses.cosine_embedding, input1, input2, target, margin)


@_unreduced(F.triplet_margin_with_distance_loss)
def triplet_margin_with_distance_loss(
    anchor: Any, positive: Any, negative: Any, distance_function: Any = None, margin: float = 1.0, swap: bool = False
) -> Any:
    if margin <= 0:
        raise ValueError(f"A triplet loss needs margin > 0, not {margin}.")
    distance = distance_function or pairwise_distance
    anchor, positive, negative = (as_lazy(each, anchor, positive, negative) for each in (anchor, positive, negative))
    far = distance(anchor, negative)
    return (margin + distance(anchor, positive) - (far.minimum(distance(positive, negative)) if swap else far)).clamp(0)


@_unreduced(F.triplet_margin_loss)
def triplet_margin_loss(
    anchor: Any, positive: Any, negative: Any, margin: float = 1.0, p: float = 2, eps: float = 1e-6, swap: bool = False
) -> Any:
    return triplet_margin_with_distance_loss(
        anchor, positive, negative, lambda a, b: pairwise_distance(a, b, p, eps), margin, swap, reduction="none"
    )
