"""Gaussian-process regression of a long, noisy recording, with no (N, N) matrix to store or factor.

The kernel and the noise are learnt from the marginal likelihood of all the samples. They then give a mean and error
bars, which are drawn for the start of the recording.

python examples/gaussian_process.py regression.png
"""

import argparse

import torch
from linear_operator import settings
from matplotlib.figure import Figure

from portalazy.torch import Vi, Vj, as_linear_operator

NOISE, SAMPLES_PER_UNIT, SHOWN, QUERIES = 0.3, 20, 15, 96


def truth(x):
    return (1.1 * x).sin() + 0.6 * (2.3 * x + 1).cos() + 0.3 * (3.7 * x).sin()


def kernel(x, y, length, amplitude):
    return amplitude**2 * (-Vi(x).sqdist(Vj(y)) / (2 * length**2)).exp()


def learn(x, values, steps):
    """The length, the amplitude and the noise that make `values` (N, 1) at the points `x` (N, D) most likely."""
    logarithms = torch.tensor([0.2, 0.5, 1.0]).log().requires_grad_()
    optimiser = torch.optim.Rprop([logarithms], lr=0.2)  # It needs only the signs of a gradient that is an estimate.
    # linear_operator's own preconditioner has a low rank, which does nothing for a kernel so narrow.
    with settings.cg_tolerance(0.05), settings.max_preconditioner_size(0):
        for _ in range(steps):
            length, amplitude, noise = logarithms.exp()
            covariance = as_linear_operator(kernel(x, x, length, amplitude)).add_diagonal(noise**2)
            fit, logdet = covariance.inv_quad_logdet(values, logdet=True)
            optimiser.zero_grad()
            ((fit + logdet) / (2 * len(x))).backward()
            optimiser.step()
    return logarithms.detach().exp().unbind()


def posterior(x, values, queries, length, amplitude, noise, eps=1e-4):
    """The mean and the standard deviation at the `queries`, each (Q,)."""
    K, columns = kernel(x, x, length, amplitude), kernel(x, queries, length, amplitude).dense()
    # Each query takes a system of its own. They are solved together, and share one preconditioner.
    weights = K.solve(columns, alpha=noise**2, eps=eps)
    return weights.T @ values[:, 0], (amplitude**2 - (columns * weights).sum(0)).sqrt()


def draw(path, x, values, queries, mean, deviation):
    figure = Figure(figsize=(7.5, 3), layout="constrained")
    axes, shown = figure.subplots(), x[:, 0] < SHOWN
    label = f"{int(shown.sum())} of {len(x):,} samples"
    axes.plot(x[shown], values[shown], ".", color="0.6", markersize=3, label=label, zorder=0)
    axes.fill_between(queries[:, 0], mean - 2 * deviation, mean + 2 * deviation, alpha=0.25, label="two deviations")
    axes.plot(queries, mean, label="mean")
    axes.plot(queries, truth(queries), "k--", linewidth=1, label="truth")
    axes.margins(x=0)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, markerscale=3)
    figure.savefig(path, dpi=80)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", help="the file to draw in")
    parser.add_argument("--points", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=16)
    options = parser.parse_args()

    torch.manual_seed(0)
    x = options.points / SAMPLES_PER_UNIT * torch.rand(options.points, 1)
    x += 2.5 * (x > 7)  # A gap with no samples.
    values = truth(x) + NOISE * torch.randn_like(x)
    length, amplitude, noise = learn(x, values, options.steps)
    print(f"learnt length: {length:.3f}, amplitude: {amplitude:.3f}, noise: {noise:.3f}, true noise: {NOISE}")

    queries = torch.linspace(0, SHOWN, QUERIES)[:, None]
    mean, deviation = posterior(x, values, queries, length, amplitude, noise)
    errors, known = mean - truth(queries)[:, 0], Vi(queries).sqdist(Vj(x)).min(dim=1)[:, 0] < 0.1**2
    print(f"root-mean-square error among the samples: {errors[known].square().mean().sqrt():.3f}")
    print(f"share of the truth within two deviations: {(errors.abs() < 2 * deviation).double().mean():.2f}")
    draw(options.picture, x, values, queries, mean, deviation)


if __name__ == "__main__":
    main()
