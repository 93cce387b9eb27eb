"""A whole record as the operator `portalazy::replay`, for patterns and solves, whose steps depend on values.

Its backward pass replays the record again, under autograd. The forward pass copies the arrays of patterns for it, since
their owner is free to refill them in between.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from portalazy._frontend.inputs.patterns import Pattern
from portalazy._runtime.devices import explicit
from portalazy.torch._compile.fold_op import TRACED_ELSEWHERE, DeviceToken, as_tensor, token_for
from portalazy.torch._compile.guards import define_operator
from portalazy.torch._compile.records import RECORDS, leaves_within, parts, replay
from portalazy.torch._rebinding import check_in_place

_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")


def deferred(key: str, leaves: Sequence[Any], sketches: Sequence[Tensor]) -> Sequence[Tensor]:
    """The tensors among a record's results, given ones of the same shapes."""
    kinds = "".join("t" if isinstance(leaf, Tensor) else "f" if _is_real(leaf) else "i" for leaf in leaves)
    tensors = [
        as_tensor(leaf) if kind == "f" else leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind != "i"
    ]
    wholes = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind == "i"]
    layouts = [(sketch.shape, sketch.dtype, sketch.device, sketch.requires_grad) for sketch in sketches]
    in_patterns = leaves_within(RECORDS[key], Pattern)
    positions = [position for position, kind in enumerate(kinds) if kind != "i"]
    copied = [k for k, position in enumerate(positions) if position in in_patterns or _may_list_pairs(tensors[k])]
    return _Replay.apply((key, kinds, wholes), layouts, copied, *tensors)  # type: ignore[no-any-return, no-untyped-call]


def _may_list_pairs(tensor: Tensor) -> bool:
    """Ranges and edges come as plain integers. Those that are expanded are something else, and could be huge."""
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
    return is_integer and tensor.ndim <= 2 and all(stride != 0 for stride in tensor.stride())


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, float | torch.SymFloat)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, layouts: list[Any], copied: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        sizes = [size for shape, *_ in layouts for size in shape]
        forms = " ".join(
            f"{len(shape)},{str(dtype).removeprefix('torch.')},{place}" for shape, dtype, place, _ in layouts
        )
        copied = copied if any(ctx.needs_input_grad) else []
        *found, ctx.token = torch.ops.portalazy.replay(*settings, tensors, copied, forms, sizes)
        results, ctx.copies = found[: len(layouts)], found[len(layouts) :]
        ctx.settings, ctx.copied = settings, copied
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(
            *(result for result, layout in zip(results, layouts, strict=True) if not layout[-1])
        )
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [position for position, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        tensors = ctx.saved_tensors
        found = torch.ops.portalazy.replay_backward(
            *ctx.settings, tensors, ctx.copied, ctx.copies, wanted, adjoints, ctx.token
        )
        return None, None, None, *map(dict(zip(wanted, found, strict=True)).get, range(len(tensors)))


@contextmanager
def _as_in_eager_mode() -> Iterator[None]:
    with ExitStack() as stack:
        # An operator's kernel runs with autograd switched off.
        for name in _AUTOGRAD_KEYS:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(getattr(torch._C.DispatchKey, name), False))
        yield


def _results(key: str, kinds: str, wholes: list[int], tensors: list[Tensor]) -> list[Tensor]:
    if key not in RECORDS:
        raise RuntimeError(TRACED_ELSEWHERE)
    sources: dict[str, Iterator[Any]] = dict.fromkeys("tf", iter(tensors)) | {"i": iter(wholes)}
    leaves = [next(sources[kind]).item() if kind == "f" else next(sources[kind]) for kind in kinds]
    return [part for part in parts(replay(RECORDS[key], leaves).result) if isinstance(part, Tensor)]


def _forward(key: str, kinds: str, wholes: list[int], tensors: list[Tensor], copied: list[int], *layouts: Any) -> Any:
    check_in_place(tensors)
    with _as_in_eager_mode():
        results = _results(key, kinds, wholes, [tensor.detach() for tensor in tensors])
    return [*map(_own_copy, (*results, *(tensors[k] for k in copied))), token_for(explicit.selected())]


def _forward_shapes(key: str, kinds: str, wholes: Any, tensors: Any, copied: Any, forms: str, sizes: Any) -> Any:
    rest, results = iter(sizes), []
    for form in forms.split():
        rank, dtype, place = form.split(",")
        results.append(torch.empty(list(islice(rest, int(rank))), dtype=getattr(torch, dtype), device=place))
    return [*results, *_alike(tensors, copied), torch.empty((), dtype=torch.int64, device="cpu")]


def _backward(
    key: str,
    kinds: str,
    wholes: list[int],
    tensors: list[Tensor],
    copied: list[int],
    copies: list[Tensor],
    wanted: list[int],
    adjoints: list[Tensor],
    token: Tensor,
) -> list[Tensor]:
    # An array that is as it was is better than its copy: what has been prepared from it is remembered.
    earlier = {k: copy for k, copy in zip(copied, copies, strict=True) if not torch.equal(copy, tensors[k])}
    with _as_in_eager_mode(), explicit.use(DeviceToken(token).backend):
        tensors = [earlier.get(k, tensor).detach().requires_grad_(k in wanted) for k, tensor in enumerate(tensors)]
        pairs = zip(_results(key, kinds, wholes, tensors), adjoints, strict=True)
        outputs, seeds = zip(*((result, adjoint) for result, adjoint in pairs if result.requires_grad), strict=True)
        found = torch.autograd.grad(outputs, [tensors[k] for k in wanted], seeds, materialize_grads=True)
    return list(map(_own_copy, found))


def _backward_shapes(
    key: str, kinds: str, wholes: Any, tensors: list[Tensor], copied: Any, copies: Any, wanted: list[int], *others: Any
) -> list[Tensor]:
    return _alike(tensors, wanted)


def _alike(tensors: list[Tensor], positions: list[int]) -> list[Tensor]:
    return [tensors[position].new_empty(tensors[position].shape) for position in positions]


def _own_copy(tensor: Tensor) -> Tensor:
    """An operator's results must be laid out as it has promised, and share no memory."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


_RECORD = "str key, str kinds, SymInt[] wholes, Tensor[] tensors, int[] copied"
define_operator("replay", f"{_RECORD}, str forms, SymInt[] sizes", _forward, _forward_shapes)
define_operator(
    "replay_backward",
    f"{_RECORD}, Tensor[] copies, int[] wanted, Tensor[] adjoints, Tensor ticket",
    _backward,
    _backward_shapes,
)
