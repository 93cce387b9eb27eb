"""The constructors and helpers of torch.distributions that cannot take lazy parameters as they are."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import distributions as D
from torch.distributions import constraints

from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy.torch._internals.distributions.validation import require
from portalazy.torch._internals.distributions.wrapping import float_type, lazy_among, replaces


@replaces(D.utils, "clamp_probs")
@replaces(D.continuous_bernoulli, "clamp_probs")
def _clamp_probs(original: Any, probs: Any) -> Any:
    eps = torch.finfo(float_type(probs)).eps
    return probs.clamp(eps, 1 - eps)


@replaces(D.MultivariateNormal, "__init__")
@replaces(D.LowRankMultivariateNormal, "__init__")
def _around_lazy_mean(original: Any, self: Any, loc: Any, *arguments: Any, **options: Any) -> None:
    """The distribution is made around the origin, and then given its mean."""
    if lazy_among((*arguments, *options.values())) is not None:
        raise TypeError(
            f"Only the mean of {type(self).__name__} can be lazy. A matrix for each column is a tensor (1, N, D, D), "
            "and one for each row (M, 1, D, D)."
        )
    original(self, torch.zeros(loc.size(-1), dtype=float_type(loc), device=loc.device), *arguments, **options)
    self.loc, self._batch_shape = loc, torch.broadcast_shapes(self.batch_shape, loc.size()[:-1])  # type: ignore[no-untyped-call]
    require(self, constraints.real, loc, "the parameter loc")


@replaces(D.Wishart, "__init__")
@replaces(D.Wishart, "log_prob")
@replaces(D.LKJCholesky, "__init__")
@replaces(D.LKJCholesky, "log_prob")
def _refuse_matrices(original: Any, self: Any, *arguments: Any, **options: Any) -> None:
    raise TypeError(
        f"{type(self).__name__} takes no lazy value or parameter: it is a distribution of matrices, and a lazy tensor "
        "has one vector for each pair. Write its density on flat matrices: a trace of a product is (A_i * B_j).sum(-1) "
        "if one is symmetric, and terms of one point, such as log-determinants, are ordinary tensors."
    )


@replaces(D.Beta, "__init__")
def _beta(original: Any, self: Any, concentration1: Any, concentration0: Any, validate_args: Any = None) -> None:
    first, second = torch.broadcast_tensors(concentration1, concentration0)  # type: ignore[no-untyped-call]
    if first.size(-1) > 1:
        raise ValueError(
            "Beta keeps its two parameters on the vector axis, so lazy ones must be scalars. For a vector of them, "
            "pass tensors of shape (1, N, D) or (M, 1, D)."
        )
    original(self, first, second, validate_args)
    self._batch_shape = first.size()


@replaces(D.Geometric, "__init__")
def _geometric(original: Any, self: Any, probs: Any = None, logits: Any = None, validate_args: Any = None) -> None:
    original(self, probs, logits, validate_args if probs is None else False)
    if probs is not None:
        self._validate_args = D.Distribution._validate_args if validate_args is None else validate_args
        for constraint in (constraints.unit_interval, constraints.positive):
            require(self, constraint, probs, "the parameter probs")


@replaces(D.Gumbel, "__init__")
def _gumbel(original: Any, self: Any, loc: Any, scale: Any, validate_args: Any = None) -> None:
    """It is minus the logarithm of an exponential variable, scaled and shifted."""
    self.loc, self.scale = torch.broadcast_tensors(loc, scale)  # type: ignore[no-untyped-call]
    base = D.Exponential(torch.ones_like(self.loc), validate_args=False)
    transforms = [D.ExpTransform().inv, D.AffineTransform(self.loc, -self.scale)]
    D.TransformedDistribution.__init__(self, base, transforms, validate_args)


@replaces(D.Kumaraswamy, "__init__")
def _kumaraswamy(original: Any, self: Any, concentration1: Any, concentration0: Any, validate_args: Any = None) -> None:
    """Older releases of torch pass a parameter's dtype to `torch.finfo`, and a lazy tensor's is a string."""
    first, second = torch.broadcast_tensors(concentration1, concentration0)  # type: ignore[no-untyped-call]
    self.concentration1, self.concentration0 = first, second
    base = D.Uniform(torch.zeros_like(first), torch.ones_like(first), validate_args)
    transforms = [D.PowerTransform(1 / second), D.AffineTransform(1.0, -1.0), D.PowerTransform(1 / first)]
    D.TransformedDistribution.__init__(self, base, transforms, validate_args)


@replaces(D.InverseGamma, "__init__")
def _inverse_gamma(original: Any, self: Any, concentration: Any, rate: Any, validate_args: Any = None) -> None:
    base = D.Gamma(concentration, rate, validate_args)
    exponent = torch.full((), -1, dtype=float_type(base.rate), device=base.rate.device)
    D.TransformedDistribution.__init__(self, base, D.PowerTransform(exponent), validate_args)


@replaces(D.AffineTransform, "forward_shape")
@replaces(D.AffineTransform, "inverse_shape")
@replaces(D.PowerTransform, "forward_shape")
@replaces(D.PowerTransform, "inverse_shape")
def _same_shape(original: Any, self: Any, shape: Any) -> Any:
    """Any other shape would make torch expand the base distribution. Lazy operands broadcast by themselves."""
    return shape


def _sum_event(original: Any, value: Any, dim: int) -> Any:
    if dim > 1:
        raise ValueError(
            f"An event of a lazy tensor is its vector axis, and cannot have {dim} axes. "
            "Sum over i or j afterwards, as in log_prob.sum(dim=1)."
        )
    return value.sum(-1) if dim else value


for _module in (D.independent, D.kl, D.transformed_distribution, D.transforms):
    replaces(_module, "_sum_rightmost")(_sum_event)


@replaces(D.AffineTransform, "log_abs_det_jacobian")
def _affine_jacobian(original: Any, self: Any, x: Any, y: Any) -> Any:
    lazy: Any = x if isinstance(x, Lazy) else y
    return _sum_event(None, (torch.zeros_like(lazy) + self.scale).abs().log(), self.event_dim)


@replaces(D.SigmoidTransform, "_inverse")
def _logit(original: Any, self: Any, y: Any) -> Any:
    limits = torch.finfo(float_type(y))
    return torch.logit(y.clamp(limits.tiny, 1 - limits.eps))


def _log_pieces_left(y: Any) -> Any:
    """For each piece of a broken stick but the last, the logarithm of the number of pieces after it."""
    return torch.arange(y.size(-1) - 1, 0, -1, dtype=float_type(y), device=y.device).log()


@replaces(D.StickBreakingTransform, "_inverse")
def _unbreak_stick(original: Any, self: Any, y: Any) -> Any:
    pieces = y[..., :-1]
    rest = (1 - pieces.cumsum(-1)).clamp(min=torch.finfo(float_type(y)).tiny)
    return pieces.log() - rest.log() + _log_pieces_left(y)


@replaces(D.StickBreakingTransform, "log_abs_det_jacobian")
def _stick_jacobian(original: Any, self: Any, x: Any, y: Any) -> Any:
    return (F.logsigmoid(_log_pieces_left(y) - x) + y[..., :-1].log()).sum(-1)
