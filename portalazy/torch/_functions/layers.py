"""Implements the functions that the modules of torch.nn call, so that those modules accept lazy tensors."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from portalazy._compiler.functions import activations, statistics
from portalazy._frontend.inputs.arrays import of_weights
from portalazy._frontend.tensor.lazy_tensor import GenericLazyTensor as Lazy
from portalazy._frontend.tensor.lookup import looked_up, lookup
from portalazy.torch._functions.axes import along_vector
from portalazy.torch._functions.conversions import detach
from portalazy.torch._functions.registry import Handler, as_lazy, combine, first_lazy, implements, in_place


def _check_shape(layer: str, name: str, array: Any, *allowed: tuple[int, ...]) -> None:
    """Raise unless a weight or bias has an allowed shape. Once flattened or broadcast, a wrong one could pass."""
    if isinstance(array, Lazy):
        raise TypeError(
            f"The {name} of {layer} must be a tensor. For one that varies with i or j, write the layer out, "
            "with matvecmult for a flat matrix."
        )
    if array is not None and tuple(array.shape) not in allowed:
        raise ValueError(
            f"The {name} of {layer} must have the shape {allowed[0]} to fit the lazy tensor's vector axis, "
            f"not {tuple(array.shape)}."
        )


def _add_bias(layer: str, result: Lazy, bias: Any) -> Lazy:
    _check_shape(layer, "bias", bias, (result.ndim,), (1,), ())
    return result if bias is None else result + bias


@implements(F.linear)
def linear(input: Any, weight: Any, bias: Any = None) -> Lazy:
    input = as_lazy(input, weight, bias)
    _check_shape("linear", "weight", weight, (*weight.shape[-2:-1], input.ndim))
    if weight.ndim == 2 and weight.stride(0) < weight.stride(1) and 1 not in weight.shape:
        # A transposed matrix is read in its own order: flattening would copy it.
        return _add_bias("linear", input.vecmatmult(_flat_weight(input, weight, is_transposed=True)), bias)
    return _add_bias("linear", _flat_weight(input, weight).matvecmult(input), bias)


def _flat_weight(input: Lazy, weight: torch.Tensor, is_transposed: bool = False) -> Lazy:
    """Return a weight as a lazy parameter, with all its entries on the vector axis."""
    return input._of(of_weights(input._library, weight, weight.ndim, is_transposed))


@implements(F.bilinear)
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Lazy:
    input1, input2 = as_lazy(input1, input2), as_lazy(input2, input1)
    _check_shape("bilinear", "weight", weight, (*weight.shape[:1], input1.ndim, input2.ndim))
    return _add_bias("bilinear", _flat_weight(input2, weight).matvecmult(input2).matvecmult(input1), bias)


@implements(torch.Tensor.__getitem__)
def index(table: torch.Tensor, key: Any) -> Lazy:
    found: Lazy = lookup(table, *(key if isinstance(key, tuple) else (key,)))
    return found


@implements(F.embedding)
def embedding(
    input: Any,
    weight: Any,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Lazy:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise ValueError(
            "embedding does not support max_norm, scale_grad_by_freq or sparse on a lazy tensor. "
            "Embed the tensor of labels first, and make the result lazy: Vi(embedding(labels))."
        )
    if isinstance(weight, Lazy) or weight.ndim != 2:
        raise ValueError(f"The weight of embedding must be a tensor with two axes, not {weight!r}.")
    rows: Lazy = looked_up(input, weight, (input,), 0, wraps=False)
    if padding_idx is None:
        return rows
    padding = detach(as_lazy(weight[padding_idx], rows))
    return combine("where", input == padding_idx % len(weight), padding, rows)


def _scale_and_shift(layer: str, result: Lazy, weight: Any, bias: Any) -> Lazy:
    _check_shape(layer, "weight", weight, (result.ndim,))
    return _add_bias(layer, result if weight is None else result * weight, bias)


def _check_normalized_shape(layer: str, input: Any, shape: Sequence[int]) -> Lazy:
    lazy = first_lazy(input)
    if tuple(shape) != (lazy.ndim,):
        raise ValueError(
            f"{layer} works on the vector axis of a lazy tensor, so normalized_shape must be ({lazy.ndim},), "
            f"not {tuple(shape)}."
        )
    return lazy


@implements(F.layer_norm)
def layer_norm(
    input: Any, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Lazy:
    input = _check_normalized_shape("layer_norm", input, normalized_shape)
    return _scale_and_shift("layer_norm", combine(statistics.layer_norm, input, eps), weight, bias)


@implements(F.rms_norm)
def rms_norm(input: Any, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Lazy:
    input = _check_normalized_shape("rms_norm", input, normalized_shape)
    if eps is None:
        eps = torch.finfo(torch.float64 if input.dtype == "float64" else torch.float32).eps
    return _scale_and_shift("rms_norm", combine(statistics.rms_norm, input, eps), weight, None)


@implements(F.batch_norm)
def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
) -> Lazy:
    if training or running_mean is None or running_var is None:
        raise ValueError(
            "batch_norm on a lazy tensor needs running statistics and eval mode: those of a batch would take a pass "
            "over all pairs. Call .eval() on the module, or use nn.LayerNorm."
        )
    for name, array in (("running_mean", running_mean), ("running_var", running_var)):
        _check_shape("batch_norm", name, array, (first_lazy(input).ndim,))
    return _scale_and_shift(
        "batch_norm", combine(statistics.standardized, input, running_mean, running_var, eps), weight, bias
    )


def _unary(build: Any) -> Handler:
    return lambda input: combine(build, input)


for _function, _build in {
    F.relu: "relu",
    F.selu: activations.selu,
    torch.selu: activations.selu,
    F.silu: activations.silu,
    F.mish: activations.mish,
    F.hardsigmoid: activations.hardsigmoid,
    F.hardswish: activations.hardswish,
    F.logsigmoid: activations.log_sigmoid,
    F.softsign: activations.softsign,
    F.tanhshrink: activations.tanhshrink,
}.items():
    implements(_function)(_unary(_build))


@implements(F.leaky_relu)
def leaky_relu(input: Lazy, negative_slope: float = 0.01) -> Lazy:
    return combine(activations.leaky_relu, input, negative_slope)


@implements("prelu")
def prelu(input: Any, weight: Any) -> Lazy:
    _check_shape("prelu", "weight", weight, (first_lazy(input).ndim,), (1,), ())
    return combine(activations.leaky_relu, input, weight)


@implements(F.threshold, "threshold")
def threshold(input: Lazy, threshold: float, value: float) -> Lazy:
    return combine(activations.threshold, input, threshold, value)


@implements(F.hardtanh)
def hardtanh(input: Lazy, min_val: float = -1.0, max_val: float = 1.0) -> Lazy:
    if min_val > max_val:
        raise ValueError(f"hardtanh needs min_val <= max_val, not {min_val} and {max_val}.")
    return combine(activations.hardtanh, input, min_val, max_val)


@implements(F.relu6)
def relu6(input: Lazy) -> Lazy:
    return hardtanh(input, 0, 6)


@implements("hardshrink")
def hardshrink(input: Lazy, lambd: float = 0.5) -> Lazy:
    return combine(activations.hardshrink, input, lambd)


@implements(F.softshrink)
def softshrink(input: Lazy, lambd: float = 0.5) -> Lazy:
    if lambd < 0:
        raise ValueError(f"softshrink needs lambd >= 0, not {lambd}.")
    return combine(activations.softshrink, input, lambd)


@implements(F.elu)
def elu(input: Lazy, alpha: float = 1.0) -> Lazy:
    return combine(activations.elu, input, alpha)


@implements(F.celu, "celu")
def celu(input: Lazy, alpha: float = 1.0) -> Lazy:
    if alpha == 0:
        raise ValueError("celu divides by alpha, which cannot be 0.")
    return combine(activations.celu, input, alpha)


@implements(F.softplus)
def softplus(input: Lazy, beta: float = 1.0, threshold: float = 20.0) -> Lazy:
    return combine(activations.softplus, input, beta, threshold)


@implements(F.gelu)
def gelu(input: Lazy, approximate: str = "none") -> Lazy:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu's approximate must be 'none' or 'tanh', not {approximate!r}.")
    return input._map(activations.gelu if approximate == "none" else activations.gelu_tanh)


@implements(F.glu)
def glu(input: Lazy, dim: int = -1) -> Lazy:
    return along_vector(input, dim, "glu")._map(activations.glu)


implements(F.leaky_relu_)(in_place(leaky_relu))
implements(F.hardtanh_)(in_place(hardtanh))
implements(F.elu_)(in_place(elu))
implements(F.selu_)(in_place(_unary(activations.selu)))
