"""Keeps a formula's views on their tensors when those get new memory.

`p.data = other`, which `vector_to_parameters` and many hand-written optimisers use, leaves every view of `p` behind.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)
_has_storage = torch._C._has_storage
_new_tuple = tuple.__new__

# A tensor with the address, the shape and the strides that it had.
_Owner = tuple[Tensor, int, torch.Size, tuple[int, ...]]


class Anchor(tuple[_Owner, ...]):
    """The tensors that a view was taken from: the one that the user gave, and its base if it is a view too."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy has memory of its own.

    def followed(self, view: Tensor) -> Tensor:
        """The same entries of the tensor as it is now."""
        for owner in self:
            tensor, address = owner[:2]
            if tensor.data_ptr() != address:
                # A storage that is resized or shared moves with all of its views.
                storage = view.untyped_storage()
                if 0 <= address - storage.data_ptr() < storage.nbytes():
                    return _taken_again(view, owner)
        return view


def anchored(view: Tensor, source: Tensor) -> Tensor:
    """`view` is a new view of `source`, which is a user's tensor or a view that is anchored already."""
    anchor = getattr(source, "_anchor", None)
    if anchor is None:
        if type(source) not in _PLAIN or not _has_storage(source):
            return view  # It is being traced or transformed.
        own, base = (source, source.data_ptr(), source.shape, source.stride()), source._base
        if base is not None and type(base) in _PLAIN and (base.requires_grad or not source.requires_grad):
            anchor = _new_tuple(Anchor, (own, (base, base.data_ptr(), base.shape, base.stride())))
        else:
            anchor = _new_tuple(Anchor, (own,))
    view._anchor = anchor  # type: ignore[attr-defined]
    return view


def detached(view: Tensor) -> Tensor:
    """`view.detach()`. It keeps only the anchors that hold no history alive."""
    result = view.detach()
    owners = [owner for owner in getattr(view, "_anchor", None) or () if not owner[0].requires_grad or owner[0].is_leaf]
    if owners:
        result._anchor = Anchor(owners)  # type: ignore[attr-defined]
    return result


def check_in_place(views: Sequence[Tensor]) -> None:
    """For a compiled graph, whose inputs are the views themselves, so that it cannot take them again."""
    for view in views:
        if (anchor := getattr(view, "_anchor", None)) and anchor.followed(view) is not view:
            raise RuntimeError(
                "A lazy tensor that entered this compiled function holds a tensor whose `.data` has since been "
                "replaced. Build the formula inside the function or build it again, or update the tensor in place."
            )


def _taken_again(view: Tensor, owner: _Owner) -> Tensor:
    tensor, address, shape, strides = owner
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
    vars(found).update(vars(view), _anchor=None)  # What else the front end has noted on the view.
    return found
