"""torch.distributions and torch's losses on lazy tensors, against the same calls on dense tensors."""

import inspect
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import distributions as D
from torch import nn

from portalazy.torch import LazyTensor, Vi, Vj
from portalazy.torch._internals.dynamo import CAN_RECORD

pytestmark = pytest.mark.torch_release


@pytest.fixture(autouse=True)
def validating(monkeypatch):
    """torch.compile turns validation off for the whole process."""
    monkeypatch.setattr(D.Distribution, "_validate_args", True)


def uniform(*shape, seed=0):
    values = torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return (0.05 + 0.9 * values).requires_grad_()


def assert_same(lazy, dense, inputs=(), tolerance=1e-12):
    """Each result by its name, all from one kernel, and then the gradients of their total."""
    found = torch.cat(list(lazy.values()), -1).dense()
    expected = [dense[name].reshape(*found.shape[:-1], -1) for name in lazy]
    for name, part, wanted in zip(lazy, found.split([each.shape[-1] for each in expected], -1), expected, strict=True):
        torch.testing.assert_close(
            part, wanted, rtol=tolerance, atol=tolerance, msg=lambda text, n=name: f"{n}: {text}"
        )
    if inputs:
        gradients = (torch.autograd.grad(each.sum(), inputs) for each in (found, torch.cat(expected, -1)))
        torch.testing.assert_close(*gradients, rtol=100 * tolerance, atol=100 * tolerance)


def of_scalars(x, a, b):
    """Distributions of the parameters `a` and `b`, each with a value made of `x`. All three lie between 0 and 1."""
    count, bit = (5 * x).floor(), (2 * x).floor()
    transforms = [D.AffineTransform(a, b + 1), D.SigmoidTransform()]
    return {
        **{kind.__name__: (kind(a, b), x) for kind in (D.Laplace, D.Cauchy, D.Gamma, D.Beta, D.LogNormal, D.Gumbel)},
        **{kind.__name__: (kind(a, b), x) for kind in (D.Weibull, D.Kumaraswamy, D.InverseGamma, D.FisherSnedecor)},
        **{kind.__name__: (kind(a), x) for kind in (D.Exponential, D.HalfNormal, D.HalfCauchy, D.Chi2)},
        "Normal": (D.Normal(a, 0.1), x),
        "StudentT": (D.StudentT(3, loc=a, scale=b), x),
        "Uniform": (D.Uniform(-a, 1 + b), x),
        "Pareto": (D.Pareto(a, b), x + 1),
        "ContinuousBernoulli": (D.ContinuousBernoulli(a), x),
        "Poisson": (D.Poisson(a), count),
        "Geometric": (D.Geometric(a), count),
        "Binomial": (D.Binomial(4, a), count),
        "NegativeBinomial": (D.NegativeBinomial(3, logits=a), count),
        "Bernoulli": (D.Bernoulli(a), bit),
        "Bernoulli of logits": (D.Bernoulli(logits=a), bit),
        "logit-normal": (D.TransformedDistribution(D.Normal(a, b), transforms), x),
    }


def log_probs(cases):
    return {name: distribution.log_prob(value) for name, (distribution, value) in cases.items()}


@pytest.mark.parametrize("lazy", ["value", "parameters"])
def test_distributions_of_scalars(lazy):
    x, a, b = inputs = uniform(4, 1, 1), uniform(1, 5, 1, seed=1), uniform(1, 5, 1, seed=2)
    operands = (LazyTensor(x), a, b) if lazy == "value" else (x, LazyTensor(a), LazyTensor(b))
    assert_same(log_probs(of_scalars(*operands)), log_probs(of_scalars(*inputs)), inputs * (lazy == "parameters"))


def of_vectors(x, a, matrices):
    total = partial(torch.sum, dim=-1, keepdim=True)
    covariance, label = matrices @ matrices.mT + torch.eye(3), (3 * x[..., :1]).floor()
    one_hot = (label == torch.arange(3)).double()
    label = label if isinstance(label, LazyTensor) else label[..., 0]
    return {
        "Independent": (D.Independent(D.Normal(a, 2), 1), x),
        "Independent Bernoulli": (D.Independent(D.Bernoulli(a), 1), (2 * x).floor()),
        "Independent LogNormal": (D.Independent(D.LogNormal(a, a), 1), x),
        "one covariance": (D.MultivariateNormal(a, covariance[0, 0]), x),
        "a precision for each column": (D.MultivariateNormal(a, precision_matrix=covariance), x),
        "low rank": (D.LowRankMultivariateNormal(a, matrices[..., :2], matrices[0, 0, 0]), x),
        "Dirichlet": (D.Dirichlet(a), x / total(x)),
        "LogisticNormal": (D.LogisticNormal(a[..., :2], a[..., 1:]), x / total(x)),
        "Multinomial": (D.Multinomial(9, a), (3 * x).floor()),
        "Categorical": (D.Categorical(a), label),
        "OneHotCategorical": (D.OneHotCategorical(logits=a), one_hot),
        "mixture": (D.MixtureSameFamily(D.Categorical(matrices[0, 0, 0]), D.Normal(a, 0.3)), label),
    }


@pytest.mark.parametrize("are_parameters_lazy", [False, True])
def test_distributions_of_vectors(are_parameters_lazy):
    x, a, matrices = inputs = uniform(4, 1, 3), uniform(1, 5, 3, seed=1), uniform(1, 5, 3, 3, seed=2)
    lazy = log_probs(of_vectors(LazyTensor(x), LazyTensor(a) if are_parameters_lazy else a, matrices))
    assert_same(lazy, log_probs(of_vectors(*inputs)), inputs * are_parameters_lazy)


def test_a_batch_of_differences():
    x, y, one = uniform(2, 4, 1, 2), uniform(2, 1, 5, 2, seed=1), torch.ones((), dtype=torch.float64)

    def results(d):
        cases = {"VonMises": (D.VonMises(one, 5 * one), d), "Normal": (D.Normal(d, 3), d * d)}
        if hasattr(D, "GeneralizedPareto"):
            cases["GeneralizedPareto"] = D.GeneralizedPareto(-1.0, 2.0, torch.tensor([0, 0.5])), d
        others = {"cdf": D.Normal(0 * one, one).cdf(d), "entropy": D.Categorical(logits=d).entropy()}
        return log_probs(cases) | others | {"KL": D.kl_divergence(D.Normal(d, one), D.Normal(one, d.exp()))}

    # torch's normalizer of VonMises has seven digits.
    assert_same(results(LazyTensor(x) - LazyTensor(y)), results(x - y), tolerance=1e-6)


X, Y = Vi(torch.tensor([[0.5], [2.0]])), Vj(torch.tensor([[1.0], [0.25], [1.5]]))
V = Vi(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("mistake", "error", "words"),
    [
        (lambda: D.Exponential(1.0).log_prob(X - Y), ValueError, "value of Exponential to be within"),
        (lambda: D.Normal(Y, X - 1), ValueError, "parameter scale"),
        (lambda: D.Poisson(Y).log_prob(torch.tensor(0.5)), ValueError, "value of Poisson"),
        (lambda: D.Geometric(X), ValueError, "probs"),
        (lambda: D.Normal(Vi(0, 1), 1.0), TypeError, "validate_args=False"),
        (lambda: D.Normal(X, 1.0).sample(), TypeError, "cannot be sampled"),
        (lambda: D.Independent(D.Normal(X - Y, 1.0), 2).log_prob(X), ValueError, "cannot have 2 axes"),
        (lambda: D.MultivariateNormal(torch.zeros(2), torch.eye(2)).log_prob(V), ValueError, "length 3"),
        (lambda: D.MultivariateNormal(V, V), TypeError, "Only the mean"),
        (lambda: D.Beta(V, 1.0), ValueError, "must be scalars"),
        (lambda: D.Categorical(torch.ones(3)).log_prob(V), ValueError, "must be a scalar"),
        (lambda: D.Wishart(4, torch.eye(3)).log_prob(V), TypeError, "distribution of matrices"),
        (lambda: D.LKJCholesky(3, X), TypeError, "distribution of matrices"),
        (lambda: F.mse_loss(X, Y), ValueError, 'reduction="none"'),
        (lambda: F.huber_loss(X, Y, "none", 0.0), ValueError, "delta > 0"),
    ],
)
def test_mistakes(mistake, error, words):
    with pytest.raises(error, match=words):
        mistake()


def test_only_the_pairs_that_a_mask_keeps_are_validated():
    total = D.Exponential(1.0).log_prob((X - Y).masked(X > Y)).sum(dim=1)
    assert total.tolist() == [[-0.25], [-3.25]]


def test_all_and_any_of_every_pair():
    """The validation of older releases of torch calls `all`."""
    found = [(X > Y).all(), (X > Y).masked(X > 1).all(), torch.any(X > 2), (V > Y).any(), (X + Y[:, :0] > 1).all()]
    assert [each.item() for each in found] == [False, True, False, True, True]


def test_validation_under_vmap_and_tensors_as_before():
    def density(x):
        return D.Exponential(Y).log_prob(Vi(x)).logsumexp(dim=1)

    x = torch.rand(3, 2, 1)
    torch.testing.assert_close(torch.vmap(density)(x), torch.stack([density(each) for each in x]))
    with pytest.raises(ValueError, match="value of Exponential"):
        torch.vmap(density)(-x)
    with pytest.raises(ValueError, match="must be a Tensor"):
        D.Normal(0.0, 1.0).log_prob(1.0)
    assert list(inspect.signature(D.Normal).parameters) == ["loc", "scale", "validate_args"]
    assert pickle.loads(pickle.dumps(D.Normal(0.0, 1.0).log_prob))(value=torch.zeros(())) < 0


def test_a_subclass_may_delegate_its_attributes():
    class Wrapped(D.Normal):
        def __init__(self, base):
            super().__init__(base.loc, base.scale)
            self.base = base

        def __getattr__(self, name):
            return getattr(self.base, name)

    assert Wrapped(D.Normal(0.0, 1.0)).log_prob(torch.zeros(())) < 0


def test_a_method_on_tensors_is_still_compiled():
    graphs, normal, x = [], D.Normal(0.0, 1.0, validate_args=False), torch.ones(2)  # Validation breaks any graph.
    compiled = torch.compile(normal.log_prob, backend=lambda graph, inputs: graphs.append(graph) or graph)
    torch.testing.assert_close(compiled(x), normal.log_prob(x))
    assert len(graphs) == 1


@pytest.mark.skipif(not CAN_RECORD, reason="fullgraph=True needs torch 2.8")
def test_compiled_without_a_break(monkeypatch):
    monkeypatch.setattr(D.Distribution, "_validate_args", False)  # As the first torch.compile of a process does.

    def total(x, y, codes):
        x_i, y_j, c_i = Vi(x), Vj(y), Vi(codes)
        log_prob = D.Independent(D.Normal(y_j, 0.5), 1).log_prob(x_i) + D.Gamma(2.0, y_j[0]).log_prob(x_i[1])
        loss = F.huber_loss(x_i, y_j, reduction="none").cumsum(-1).erfc() * (c_i << 4 ^ ~c_i).bitwise_count()
        return (log_prob + loss).sum(dim=1) + D.Normal(0.0, 1.0).log_prob(x)

    inputs = torch.rand(4, 2), torch.rand(5, 2), torch.arange(4, dtype=torch.uint8)[:, None]
    expected = total(*inputs)
    torch.testing.assert_close(torch.compile(total, backend="aot_eager", fullgraph=True)(*inputs), expected)


def losses(x, y, w):
    none = {"reduction": "none"}
    signs, one_sign = 2 * (2 * w).floor() - 1, 2 * (2 * w[..., :1]).floor() - 1
    modules = nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.BCELoss, nn.BCEWithLogitsLoss, nn.KLDivLoss, nn.PoissonNLLLoss
    found = {
        **{module.__name__: module(**none)(x, y) for module in modules},
        "huber": nn.HuberLoss(delta=0.3, **none)(x, y),
        "smooth_l1": F.smooth_l1_loss(x, y, beta=0.3, **none) + F.smooth_l1_loss(x, y, beta=0.0, **none),
        "weighted": F.binary_cross_entropy(x, y, w.detach(), **none),
        "pos_weight": F.binary_cross_entropy_with_logits(9 * x - 4, y, pos_weight=w.detach(), **none),
        "log_target": F.kl_div(x, y, log_target=True, **none),
        "poisson": F.poisson_nll_loss(x, 4 * y, log_input=False, full=True, **none),
        "gaussian": nn.GaussianNLLLoss(full=True, eps=0.4, **none)(x, y, w),
        "soft_margin": nn.SoftMarginLoss(**none)(x - y, signs.detach()),
        "hinge": nn.HingeEmbeddingLoss(0.2, **none)(x - y, signs),
        "ranking": nn.MarginRankingLoss(0.1, **none)(x, y, signs),
        "triplet": nn.TripletMarginLoss(0.2, swap=True, **none)(x, y, w),
        "triplet with distance": nn.TripletMarginWithDistanceLoss(**none)(x, y, w),
    }
    if "weight" in inspect.signature(F.l1_loss).parameters:
        found |= {f.__name__: f(x, y, weight=w, **none) for f in (F.l1_loss, F.mse_loss, F.huber_loss)}
    flat = (x, y, one_sign) if isinstance(x, LazyTensor) else (x.flatten(0, 1), y.flatten(0, 1), one_sign.flatten())
    return found | {"cosine": nn.CosineEmbeddingLoss(0.8, **none)(*flat)}


def test_losses():
    inputs = uniform(4, 1, 3), uniform(1, 5, 3, seed=1), uniform(1, 5, 3, seed=2)
    assert_same(losses(*map(LazyTensor, inputs)), losses(*torch.broadcast_tensors(*inputs)), inputs)


@pytest.mark.skipif("weight" not in inspect.signature(F.l1_loss).parameters, reason="l1_loss has no weight")
def test_l1_loss_keeps_its_weight_under_a_default_device():
    with torch.device("cpu"):
        loss = F.l1_loss(X, Y, reduction="none", weight=Y)
    torch.testing.assert_close(loss.dense(), ((X - Y).abs() * Y).dense())


def test_binary_cross_entropy_of_certain_answers():
    p, target = torch.tensor([[0.0], [1.0], [1e-20], [0.5]], requires_grad=True), torch.tensor([[0.0], [0.75], [1.0]])
    lazy = F.binary_cross_entropy(Vi(p), Vj(target), reduction="none").sum(dim=1)
    dense = F.binary_cross_entropy(*torch.broadcast_tensors(p[:, None], target), reduction="none").sum(1)
    torch.testing.assert_close(*((each, torch.autograd.grad(each.sum(), p)) for each in (lazy, dense)))
    assert F.binary_cross_entropy(X, Y, reduction="none").dense().isnan().tolist() == [[False, False, True], [True] * 3]
