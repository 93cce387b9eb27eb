"""Lets a formula follow a tensor that gets new memory.

A formula holds views of the user's tensors. `p.data = other`, which `vector_to_parameters` and many hand-written
optimisers use, leaves every view of `p` on the old memory. So each view has an anchor, from which it is taken again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from portalazy.torch._internals import base_of, has_storage

_PLAIN = (Tensor, torch.nn.Parameter)
_new_tuple = tuple.__new__

# A tensor with the address, the shape and the strides that it had when the view was taken.
_Owner = tuple[Tensor, int, torch.Size, tuple[int, ...]]


class Anchor(tuple[_Owner, ...]):
    """The tensors that a view was taken from: the one that the user gave, and its base if it is a view too."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copied or unpickled view has memory of its own, and so needs no anchor.

    def followed(self, view: Tensor) -> Tensor:
        """Return the view, or the same entries in the new memory if its tensor's data has been replaced."""
        for owner in self:
            tensor, address = owner[:2]
            if tensor.data_ptr() != address:
                # A storage that is resized or shared moves with all of its views.
                storage = view.untyped_storage()
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    return _taken_again(view, owner)
        return view


def anchored(view: Tensor, source: Tensor) -> Tensor:
    """Attach an Anchor to a new `view` of `source`, which is a user's tensor or a view that has one already."""
    anchor = getattr(source, "_anchor", None)
    if anchor is None:
        if type(source) not in _PLAIN or not has_storage(source):
            return view  # It is being traced or transformed.
        own, base = (source, source.data_ptr(), source.shape, source.stride()), base_of(source)
        if base is not None and type(base) in _PLAIN and (base.requires_grad or not source.requires_grad):
            anchor = _new_tuple(Anchor, (own, (base, base.data_ptr(), base.shape, base.stride())))
        else:
            anchor = _new_tuple(Anchor, (own,))
    view._anchor = anchor  # type: ignore[attr-defined]
    return view


def detached(view: Tensor) -> Tensor:
    """Return `view.detach()`, anchored only to those tensors that keep no autograd history alive."""
    result = view.detach()
    owners = [owner for owner in getattr(view, "_anchor", None) or () if not owner[0].requires_grad or owner[0].is_leaf]
    if owners:
        result._anchor = Anchor(owners)  # type: ignore[attr-defined]
    return result


def check_in_place(views: Sequence[Tensor]) -> None:
    """Raise if a view's tensor has new memory. A compiled graph gets only the views, and cannot take them again."""
    for view in views:
        if (anchor := getattr(view, "_anchor", None)) and anchor.followed(view) is not view:
            raise RuntimeError(
                "A lazy tensor that entered this compiled function holds a tensor whose `.data` has since been "
                "replaced. Build the formula inside the function or build it again, or update the tensor in place."
            )


def _taken_again(view: Tensor, owner: _Owner) -> Tensor:
    """Return the entries that `view` had in the owner's old memory, from its new memory."""
    tensor, address, shape, strides = owner
    if (tensor.dtype, view.dtype) == (torch.uint64, torch.int64):  # An operand of a bitwise operation.
        tensor = tensor.view(torch.int64)
    dtype = tensor.dtype if view.is_complex() else tensor.dtype.to_real()
    was_expanded = any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))
    is_comparable = (tensor.shape, dtype, tensor.device) == (shape, view.dtype, view.device)
    if not is_comparable or tensor.is_conj() or tensor.is_neg() or (was_expanded and tensor.stride() != strides):
        raise RuntimeError(
            f"A tensor of shape {tuple(shape)} was read as {view.dtype} on {view.device} when this formula was built. "
            f"Its data has since been replaced by {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}, "
            "as `.data =` and `module.to(...)` do, in a layout that the formula cannot read. Build the formula again."
        )
    if torch.is_grad_enabled() and view.grad_fn is None:
        tensor = tensor.detach()
    if tensor.stride() != strides:
        tensor = tensor.new_empty_strided(shape, strides).copy_(tensor)
    if tensor.dtype != view.dtype:
        tensor = torch.view_as_real(tensor)
    start = tensor.storage_offset() + (view.data_ptr() - address) // view.itemsize
    found = tensor.as_strided(view.shape, view.stride(), start)
    found = -found if view.is_neg() else found
    vars(found).update(vars(view), _anchor=None)  # Keeps the other attributes that the front end has set.
    return found
