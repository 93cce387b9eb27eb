"""Sends a call of a torch function to its handler, or explains what to write if it has none."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from torch.overrides import resolve_name

from portalazy.torch._functions.registry import HANDLERS, Handler, overwrite

_ALIASES = {"axis": "dim", "keepdims": "keepdim"}
# torch's Python wrappers pass these on even when the user has not given them.
_UNSET = ("out", "dtype")

_ALTERNATIVES = {
    name: advice
    for names, advice in {
        "view reshape flatten unflatten expand expand_as repeat": "Keep matrices flat on the one vector axis",
        "transpose permute swapaxes": "To exchange i and j, use K.t()",
        "einsum mm bmm mv addmm tensordot": "Use F.linear, `@`, matvecmult or vecmatmult",
        "dot inner vdot": "For the dot product of vectors, write x | y",
        "outer kron": "Use x.tensorprod(y)",
        "cdist": "Write (x_i - y_j).norm(dim=-1)",
        "topk sort argsort kthvalue": "For the extremes over i or j, use K.Kmin, K.Kmax or their arg forms",
        "gather take index_select": "Index a tensor with lazy indices, as in A[I_i, J_j]",
        "one_hot": "Use labels.one_hot(D)",
        "erfc": "Write 1 - x.erf(), which loses its relative accuracy for large x",
        "group_norm instance_norm": "Use nn.LayerNorm, on each part of h.chunk(groups, -1) if need be",
        "conv1d conv2d conv3d": "For a kernel of size 1, use nn.Linear",
        "scaled_dot_product_attention": "Write (q_i | k_j).sumsoftmaxweight(v_j, dim=1)",
        "solve solve_ex inv inverse lstsq cholesky_solve": "Write K.solve(b, alpha=...) for (K + alpha I)^-1 b",
        "logdet slogdet det": "Write portalazy.torch.as_linear_operator(K).add_jitter(alpha).logdet()",
        "eigh eigvalsh eig eigvals svd svdvals": (
            'For the largest eigenvalues, write portalazy.torch.as_linear_operator(K).diagonalization("lanczos"), or '
            "pass K to scipy.sparse.linalg.eigsh"
        ),
        "cholesky cholesky_ex": (
            "To solve, write K.solve(b). For a root, or to sample, use portalazy.torch.as_linear_operator(K) and its "
            "root_decomposition() or zero_mean_mvn_samples(n)"
        ),
        "__setitem__ copy_": "To store the values, assign K.dense()",
    }.items()
    for name in names.split()
}


def unsupported(name: str) -> str:
    """Return the error message for a function that has no handler, with advice on what to write in its place."""
    advice = _ALTERNATIVES.get(name.rpartition(".")[2], "Spell it with the functions in docs/networks.md")
    return (
        f"{name} is not supported on a lazy tensor. {advice}. "
        "Any function can be applied to the tensors before they are made lazy, or to a reduction's result."
    )


def refuse(function: Any, *call: Any, **options: Any) -> NoReturn:
    """The `__torch_function__` of products, sums of products and blocks, which take none of torch's functions.

    For an operator such as `tensor @ product`, torch takes the TypeError as the cue to try the reflected method.
    """
    name = _name_of(function)
    advice = _ALTERNATIVES.get(name.rpartition(".")[2], "Use its own methods and operators, or call .dense()")
    raise TypeError(f"{name} is not supported on an operator that is made of lazy matrices. {advice}.")


def dispatch(function: Any, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call the handler that is registered for a torch function."""
    handler = HANDLERS.get(function)
    if handler is None:
        raise TypeError(unsupported(_name_of(function)))
    return call(function, handler, arguments, options)


def call(function: Any, handler: Handler, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Call a handler, after translating torch's keyword aliases and `inplace=`.

    `function` is the torch function or its name, and is used only in error messages.
    """
    options = {
        name if _ALIASES.get(name) in options else _ALIASES.get(name, name): value
        for name, value in options.items()
        if name != "_stacklevel" and not (value is None and name in _UNSET)
    }
    # torch.nn.functional passes this by name, and only for the functions that have it.
    is_in_place = options.pop("inplace", False)
    try:
        result = handler(*arguments, **options)
    except TypeError:
        _check_signature(function, handler, arguments, options)
        raise
    return overwrite(arguments[0], result) if is_in_place else result


def _check_signature(function: Any, handler: Handler, arguments: Sequence[Any], options: Mapping[str, Any]) -> None:
    """Raise a TypeError that lists the handler's parameters if the arguments do not fit them."""
    signature = inspect.signature(handler)
    try:
        signature.bind(*arguments, **options)
    except TypeError as mismatch:
        advice = {"out": " Use the value that it returns.", "dtype": " Convert the input with .to(dtype)."}
        raise TypeError(
            f"{_name_of(function)} on a lazy tensor takes ({', '.join(signature.parameters)}): {mismatch}."
            + "".join(advice.get(name, "") for name in options)
        ) from None


def _name_of(function: Any) -> str:
    if isinstance(function, str):
        return function
    return str(resolve_name(function) or getattr(function, "__name__", function))
