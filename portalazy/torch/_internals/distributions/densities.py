"""The densities whose code in torch reshapes, edits or converts its value, written again for a lazy one."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch import distributions as D

from portalazy.torch._internals.distributions.validation import check_event, require
from portalazy.torch._internals.distributions.wrapping import as_lazy, float_type, replaces

_Density = Callable[[Any, Any], Any]


def _log_prob_of(name: str) -> Callable[[_Density], _Density]:
    """Make a function of a distribution and a lazy value the `log_prob` of a class, if this release of torch has it."""

    def install(density: _Density) -> _Density:
        @replaces(getattr(D, name, None), "log_prob")
        def log_prob(original: Any, self: Any, value: Any) -> Any:
            check_event(self, value)
            require(self, self.support, value, "the value")
            return density(self, value)

        return density

    return install


def _one_entry(distribution: Any, value: Any) -> Any:
    if value.size(-1) > 1:
        raise ValueError(
            f"{type(distribution).__name__} has its components on the vector axis, so a lazy value must be a scalar, "
            f"and not a vector of length {value.size(-1)}."
        )
    return value


@_log_prob_of("Gamma")
def _gamma(self: Any, value: Any) -> Any:
    normalizer = torch.xlogy(self.concentration, self.rate) - torch.lgamma(self.concentration)
    return torch.xlogy(self.concentration - 1, value) - value * self.rate + normalizer


@_log_prob_of("Beta")
def _beta(self: Any, value: Any) -> Any:
    a, b = self.concentration1, self.concentration0
    normalizer = torch.lgamma(a + b) - torch.lgamma(a) - torch.lgamma(b)
    return torch.xlogy(a - 1, value) + torch.special.xlog1py(b - 1, -value) + normalizer


@_log_prob_of("Dirichlet")
def _dirichlet(self: Any, value: Any) -> Any:
    weights = self.concentration
    normalizer = torch.lgamma(weights.sum(-1, keepdim=True)) - torch.lgamma(weights).sum(-1, keepdim=True)
    return torch.xlogy(weights - 1, value).sum(-1) + normalizer


@_log_prob_of("HalfCauchy")
def _half_cauchy(self: Any, value: Any) -> Any:
    return torch.where(value >= 0, self.base_dist.log_prob(value) + math.log(2), -math.inf)


@_log_prob_of("VonMises")
def _von_mises(self: Any, value: Any) -> Any:
    """cos(angle) - 1 is written with a sine, so that a sharp peak keeps its digits."""
    normalizer = (torch.special.i0e(self.concentration) * math.tau).log()
    return ((value - self.loc) / 2).sin().square() * (-2 * self.concentration) - normalizer


@_log_prob_of("GeneralizedPareto")
def _generalized_pareto(self: Any, value: Any) -> Any:
    z, is_exponential = (value - self.loc) / self.scale, self.concentration.abs() <= 1e-8
    shape = torch.where(is_exponential, 1, self.concentration)
    return -torch.where(is_exponential, z, torch.special.xlog1py(1 / shape + 1, z * shape)) - self.scale.log()


@_log_prob_of("ContinuousBernoulli")
def _continuous_bernoulli(self: Any, value: Any) -> Any:
    """The normalizer is logits / tanh(logits / 2), and near 0 its series."""
    logits = self.logits
    is_small = logits.abs() < 0.01
    large, squared = torch.where(is_small, 1, logits), logits.square()
    series = 2 + squared * (1 / 6 + squared * (squared / 15120 - 1 / 360))
    normalizer = torch.where(is_small, series, large / (large / 2).tanh()).log()
    return value * logits + F.logsigmoid(-logits) + normalizer


@_log_prob_of("Geometric")
def _geometric(self: Any, value: Any) -> Any:
    return torch.special.xlog1py(value, -self.probs) + self.probs.log()


@_log_prob_of("Categorical")
def _categorical(self: Any, value: Any) -> Any:
    return as_lazy(self.logits, value)[_one_entry(self, value).long()]


@replaces(D.Categorical, "entropy")
def _categorical_entropy(original: Any, self: Any) -> Any:
    return -(self.logits.clamp(min=torch.finfo(float_type(self.logits)).min) * self.probs).sum(-1)


@_log_prob_of("OneHotCategorical")
def _one_hot_categorical(self: Any, value: Any) -> Any:
    return as_lazy(self.logits, value)[value.argmax(-1)]


@_log_prob_of("Multinomial")
def _multinomial(self: Any, value: Any) -> Any:
    logits = torch.where((value == 0) & (self.logits == -math.inf), 0, self.logits)
    return (value.sum(-1) + 1).lgamma() + (logits * value - (value + 1).lgamma()).sum(-1)


def _squared_length(matrix: Tensor, vector: Any) -> Any:
    """|matrix @ vector|^2. The matrix's batch axes are read as those of any operand: (1, N) are columns."""
    return as_lazy(matrix.flatten(-2), vector).matvecmult(vector).sqnorm2()


def _log_determinant(triangle: Tensor) -> Tensor:
    return triangle.diagonal(dim1=-2, dim2=-1).log().sum(-1, keepdim=True)


@_log_prob_of("MultivariateNormal")
def _multivariate_normal(self: Any, value: Any) -> Any:
    root, size = self._unbroadcasted_scale_tril, value.size(-1)
    whitening = torch.linalg.solve_triangular(root, torch.eye(size, dtype=root.dtype, device=root.device), upper=False)
    return _squared_length(whitening, value - self.loc) * -0.5 - (
        _log_determinant(root) + size * math.log(math.tau) / 2
    )


@_log_prob_of("LowRankMultivariateNormal")
def _low_rank_multivariate_normal(self: Any, value: Any) -> Any:
    """By Woodbury's identity, so that a pair costs the dimension times the rank."""
    diagonal, root, difference = self._unbroadcasted_cov_diag, self._capacitance_tril, value - self.loc
    scaled = self._unbroadcasted_cov_factor.mT / diagonal.unsqueeze(-2)
    explained = _squared_length(torch.linalg.solve_triangular(root, scaled, upper=False), difference)
    normalizer = _log_determinant(root) + (diagonal * math.tau).log().sum(-1, keepdim=True) / 2
    return (explained - (difference.square() / diagonal).sum(-1)) / 2 - normalizer


@replaces(D.MixtureSameFamily, "log_prob")
def _mixture(original: Any, self: Any, value: Any) -> Any:
    """The components validate the value."""
    if self.event_shape:
        raise ValueError(
            "A mixture of vectors needs two axes, and a lazy tensor has one. Make the components the columns, and "
            "write (components.log_prob(x_i) + log_weights_j).logsumexp(dim=1)."
        )
    terms = self.component_distribution.log_prob(_one_entry(self, value)) + self.mixture_distribution.logits
    return torch.logsumexp(terms, dim=terms.dim() - 1)
