"""A small call of each family, with the default plan, against dense float64 torch.

Each function takes `x`, `y` and `b`, and gives our result or, if `is_lazy` is false, the reference.
"""

from typing import Any

import torch
from torch import Tensor

import portalazy
import portalazy.numpy
from portalazy._runtime.devices.discovery import backend
from portalazy.conformance import checks, runner
from portalazy.torch import Vi, Vij, Vj

_ROWS, _COLUMNS = 700, 1100  # More than one group and one tile, and a multiple of neither.


def _squares(is_lazy: bool, x: Tensor, y: Tensor) -> Any:
    return Vi(x).sqdist(Vj(y)) if is_lazy else (x[:, None] - y).square().sum(-1)


def _sum(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return (-_squares(is_lazy, x, y)).exp() @ b


def _gradient(is_lazy: bool, *arrays: Tensor) -> Tensor:
    inputs = [array.requires_grad_() for array in arrays]
    gradients = torch.autograd.grad(_sum(is_lazy, *inputs).square().sum(), inputs)
    return torch.cat([gradient.flatten() for gradient in gradients])


def _logsumexp(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return ((Vj(b) if is_lazy else b.T) - _squares(is_lazy, x, y) * 20).logsumexp(dim=1)


def _neighbours(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    """The distances at the indices, since rounding may swap two neighbours."""
    squares = _squares(is_lazy, x, y)
    indices = squares.argKmin(10, dim=1) if is_lazy else squares.topk(10, largest=False).indices
    return _squares(False, x, y).gather(1, indices)


def _attention(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    return (Vi(x) | Vj(y)).sumsoftmaxweight(Vj(y), dim=1) if is_lazy else (x @ y.T).softmax(1) @ y


def _network(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    layers = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1)).to(x)
    return layers(Vi(x) - Vj(y) if is_lazy else x[:, None] - y).square().sum(dim=1)


def _lookup(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    """The gradient of the table, which takes atomics."""
    table = torch.randn(20, 30).to(x).requires_grad_()
    rows, columns = torch.randint(20, (len(x), 1)).to(x.device), torch.randint(30, (len(y), 1)).to(x.device)
    entries = portalazy.lookup(table, Vi(rows), Vj(columns)) if is_lazy else table[rows, columns.T]
    return torch.autograd.grad((entries * _squares(is_lazy, x, y)).sum(dim=1).square().sum(), table)[0]


def _mask(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    squares = _squares(is_lazy, x, y)
    return (squares.masked(portalazy.masks.band(50)) if is_lazy else squares.tril(50).triu(-50)).sum(dim=1)


def _graph(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    weights = (torch.rand(len(x), len(y)) - 0.99).relu().to(x)
    return ((Vij(weights.to_sparse()) if is_lazy else weights) * _squares(is_lazy, x, y)).sum(dim=1)


def _solve(is_lazy: bool, x: Tensor, y: Tensor, b: Tensor) -> Tensor:
    kernel = (-_squares(is_lazy, y, y)).exp()
    if is_lazy:
        return kernel.solve(Vi(b), alpha=100.0, eps=1e-6)
    return torch.linalg.solve(kernel + 100 * torch.eye(len(y)), b)


def _float64(is_lazy: bool, *arrays: Tensor) -> Tensor:
    return _sum(is_lazy, *(array.double() for array in arrays))


def _host_arrays(is_lazy: bool, *arrays: Tensor) -> Tensor:
    if not is_lazy:
        return _sum(is_lazy, *arrays)
    x, y, b = (array.cpu().numpy() for array in arrays)
    return torch.from_numpy((-portalazy.numpy.Vi(x).sqdist(portalazy.numpy.Vj(y))).exp() @ b)


CALLS = {
    function.__name__.removeprefix("_"): function
    for function in (
        *(_sum, _gradient, _logsumexp, _neighbours, _attention, _network),
        *(_lookup, _mask, _graph, _solve, _float64, _host_arrays),
    )
}


def check(name: str, call: str) -> dict[str, Any]:
    device = backend(name)
    if call == "float64" and not device.limits.float64:
        return {"status": "skipped", "detail": "the device has no float64"}

    def result(is_lazy: bool, *place: Any) -> Tensor:
        torch.manual_seed(0)
        arrays = torch.randn(_ROWS, 3), torch.randn(_COLUMNS, 3), torch.randn(_COLUMNS, 1)
        return CALLS[call](is_lazy, *(array.to(*place) for array in arrays)).detach().cpu().double().flatten()

    with portalazy.use(device):
        error = checks.error(result(True, runner.tensor_device(device)), result(False, torch.float64))
    if error <= checks.TOLERANCE["float64" if call == "float64" else "float32"]:
        return {"error": error}
    return {"status": "failed", "detail": f"The result is off by {error:.1e}.", "error": error}
