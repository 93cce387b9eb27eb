"""Every use of a private name of torch. No module outside this package has one.

This module has what eager mode needs, `dynamo` has what torch.compile needs, and `dynamo_patches` changes Dynamo.

Each name is looked up once. If a release of torch lacks it, it is replaced by a fallback that cannot give a wrong
result, or by a function that raises an error which names the release. Most names here are bound straight to torch's
own functions, because a Python wrapper would slow down every small call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad


def _raise_missing(path: str, *arguments: Any, **options: Any) -> NoReturn:
    name = path.replace(":", ".")
    raise RuntimeError(
        f"portalazy needs torch.{name} for this, and torch {torch.__version__} does not have it. "
        "Upgrade portalazy, or install one of the releases of torch that its docs/portability.md lists."
    )


def optional(path: str) -> Any:
    """Return `torch.<path>`, or None if it is missing. A colon in the path follows a module that must be imported."""
    try:
        return resolve_name(f"torch.{path}" if ":" in path else f"torch:{path}")
    except (ImportError, AttributeError):
        return None


@cache
def required(path: str) -> Any:
    """Return `torch.<path>`, or raise an error that names this release of torch."""
    found = optional(path)
    return _raise_missing(path) if found is None else found


def _function(path: str) -> Callable[..., Any]:
    """Return the function `torch.<path>`. If it is missing, only a call raises, so other features still work."""
    return optional(path) or partial(_raise_missing, path)


def _getter(path: str) -> Callable[[Any], Any]:
    """Return a function that reads an attribute, such as "Tensor._base", from an instance of the class."""
    return partial(_raise_missing, path) if optional(path) is None else attrgetter(path.rpartition(".")[2])


# Tensors.

base_of = _getter("Tensor._base")  # The tensor that a view was taken from, or None.
version_of = _getter("Tensor._version")  # How many times a tensor has been edited in place.
storage_id = _getter("UntypedStorage._cdata")  # Identifies a storage, even a fake one, which has no address.
has_storage = _function("_C._has_storage")
is_view = _function("Tensor._is_view")
is_zero_tensor = _function("Tensor._is_zerotensor")  # Autograd's stand-in for zeros, which has no memory.
uncoalesced_indices = _function("Tensor._indices")
uncoalesced_values = _function("Tensor._values")
assert_on_device = _function("_assert_async")

# The transforms of torch.func. Each one wraps the tensors that it acts on.

are_transforms_active = _function("_C._are_functorch_transforms_active")
is_wrapped = _function("_C._functorch.is_functorch_wrapped_tensor")
transform_level = _function("_C._functorch.maybe_get_level")
unwrap_if_dead = _function("_C._functorch.unwrap_if_dead")  # Removes the wrapper of a transform that has ended.
transforms_disabled = _function("_C._DisableFuncTorch")
_is_batched = _function("_C._functorch.is_batchedtensor")
_batched_axis = _function("_C._functorch.maybe_get_bdim")
_unwrap_once = _function("_C._functorch.get_unwrapped")
_transforms_cleared = _function("_functorch.pyfunctorch:temporarily_clear_interpreter_stack")


def unwrapped(tensor: Tensor) -> Tensor:
    """Return the tensor inside all of torch.func's wrappers. Under vmap, that is the whole stack."""
    while is_wrapped(tensor):
        tensor = _unwrap_once(tensor)
    return tensor


@contextmanager
def examples_of(values: Sequence[Any]) -> Iterator[list[Any]]:
    """Leave torch.func, and give the values as plain tensors of the same shapes. Under vmap, each is a first entry."""
    with outside_transforms(()):
        yield list(map(_first_entry, values))


@contextmanager
def as_constants(values: Sequence[Any], caller: str) -> Iterator[list[Any]]:
    """Leave torch.func and autograd, and give the values as plain tensors. `caller` names the work in errors."""
    if is_jit_tracing():
        raise NotImplementedError(f"torch.jit.trace would take the result of {caller} for a constant.")

    def constant(value: Any) -> Any:
        while isinstance(value, Tensor) and is_wrapped(value):
            if _is_batched(value):
                raise ValueError(
                    f"vmap cannot map {caller}, since each entry's result has another size. Give the arrays a batch "
                    "axis instead."
                )
            value = _unwrap_once(value)
        return value.detach() if isinstance(value, Tensor) else value

    with outside_transforms(()):
        yield list(map(constant, values))


def _first_entry(value: Any) -> Any:
    if not (isinstance(value, Tensor) and is_wrapped(value)):
        return value
    inner = _first_entry(_unwrap_once(value))
    return inner.select(_batched_axis(value), 0) if _is_batched(value) else inner


def outside_transforms(arrays: Sequence[Any]) -> AbstractContextManager[Sequence[Any]]:
    """Return a context that leaves torch.func and inference mode, and gives the arrays without torch.func's wrappers.

    Tensors that will be cached are made in this block: they outlive the call, so they must not belong to its modes.
    """
    if are_transforms_active() or torch.is_inference_mode_enabled():
        return _leaving_transforms(arrays)
    for array in arrays:
        if isinstance(array, Tensor) and is_wrapped(array):  # By a transform that has ended.
            return _leaving_transforms(arrays)
    return nullcontext(arrays)


@contextmanager
def _leaving_transforms(arrays: Sequence[Any]) -> Iterator[list[Any]]:
    with transforms_disabled(), torch.inference_mode(False):
        yield list(map(_unwrapped_unless_batched, arrays))


def unless_transformed(matrix: Tensor) -> AbstractContextManager[Any]:
    """Return a context that leaves torch.func, or one that does nothing if a transform acts on this matrix."""
    return nullcontext() if not are_transforms_active() or is_wrapped(matrix) else _transforms_cleared()


def _unwrapped_unless_batched(array: Any) -> Any:
    while isinstance(array, Tensor) and is_wrapped(array):
        if _is_batched(array):
            raise ValueError(
                "vmap cannot map over the arrays of a sparsity pattern, or over indices of rows and columns. "
                "Give them a batch axis instead, "
                "or use a lazy condition, as in K.masked(D_ij < r * r)."
            )
        array = _unwrap_once(array)
    return array


# The legacy vmap, which predates torch.func. `is_grads_batched` and `vectorize=True` still use it.

# The fallback is safe: such a tensor has no memory, so one that goes unnoticed raises when a kernel reads it.
is_legacy_batched = optional("_C._functorch.is_legacy_batchedtensor") or (lambda tensor: False)
add_legacy_batch_axis = _function("_add_batch_dim")  # Takes (tensor, axis, level).
_remove_legacy_batch_axis = _function("_remove_batch_dim")


def legacy_stack(tensor: Tensor, level: int) -> Any:
    """Return the tensor with the legacy vmap's `level` as its first axis, of size 1 if it lacks that level."""
    return _remove_legacy_batch_axis(tensor, level, 1, 0)


# Forward mode.

_LEVEL = "autograd.forward_ad:_current_level"
# Returns the innermost `forward_ad.dual_level`, or -1 outside all of them.
dual_level: Callable[[], int] = (
    partial(_raise_missing, _LEVEL) if optional(_LEVEL) is None else partial(getattr, forward_ad, "_current_level")
)
forward_mode_enabled = _function("autograd.forward_ad:_set_fwd_grad_enabled")  # A context, which takes a bool.


@contextmanager
def at_least_dual_level(level: int) -> Iterator[None]:
    """Make Python's side of forward mode see a level that has been entered only on the C++ side."""
    previous = dual_level()
    forward_ad._current_level = max(previous, level)
    try:
        yield
    finally:
        forward_ad._current_level = previous


# Tracers and the dispatcher.

# Releases without `torch.jit.trace` have nothing to detect.
is_jit_tracing = optional("_C._get_tracing_state") or optional("jit.is_tracing") or (lambda: False)
torch_function_enabled = _function("_C._EnableTorchFunction")
_dispatch_mode_count = _function("_C._len_torch_dispatch_stack")
_dispatch_mode = _function("_C._get_dispatch_mode")


def example_size(size: Any) -> Any:
    """Return a size as an int. Comparing a symbolic one would make torch compile again when the answer changes.

    A size that depends on data has no example, and counts as 1.
    """
    return (getattr(size.node, "hint", None) or 1) if isinstance(size, torch.SymInt) else size


def is_tracing() -> bool:
    """Whether torch is tracing a graph, as torch.compile and torch.export do, so that tensors may have no values."""
    if not _dispatch_mode_count():
        return False
    keys = required("_C._TorchDispatchModeKey")
    return any(_dispatch_mode(key) for key in (keys.FAKE, keys.PROXY, keys.FUNCTIONAL))


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Switch autograd back on in the implementation of a custom operator, which torch runs with it off."""
    set_excluded = required("_C._SetExcludeDispatchKeyGuard")
    with ExitStack() as stack:
        for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
            stack.enter_context(set_excluded(required(f"_C.DispatchKey.{name}"), False))
        yield
