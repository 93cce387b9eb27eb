"""The custom operator `portalazy::replay`, which replays a whole record eagerly when the graph runs.

It serves patterns and solves, which cannot be traced because their steps depend on values. Its backward pass replays
the record again, under autograd. The forward pass copies the arrays of patterns for that, since the user may overwrite
them in between.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from portalazy._compiler.planning.target import Policy
from portalazy._frontend.inputs.patterns import Pattern
from portalazy._runtime import tolerance
from portalazy._runtime.devices import explicit
from portalazy.torch._compile.boundary import define_operator
from portalazy.torch._compile.fold_op import TRACED_ELSEWHERE, DeviceToken, as_tensor, token_for
from portalazy.torch._compile.records import RECORDS, flattened, leaves_within, replay
from portalazy.torch._internals import autograd_inside_operator
from portalazy.torch._rebinding import check_in_place


def replay_at_run_time(key: str, leaves: Sequence[Any], examples: Sequence[Tensor]) -> Sequence[Tensor]:
    """Add the operator to the graph, and return the tensors among the record's results.

    `examples` are fake tensors with the results' shapes and dtypes.
    """
    # One letter for each leaf: a tensor, a float or an integer.
    kinds = "".join("t" if isinstance(leaf, Tensor) else "f" if _is_float(leaf) else "i" for leaf in leaves)
    tensors = [
        as_tensor(leaf) if kind == "f" else leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind != "i"
    ]
    integers = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind == "i"]
    layouts = [(example.shape, example.dtype, example.device, example.requires_grad) for example in examples]
    in_patterns = leaves_within(RECORDS[key], Pattern)
    positions = [position for position, kind in enumerate(kinds) if kind != "i"]
    copied = [k for k, position in enumerate(positions) if position in in_patterns or _may_list_pairs(tensors[k])]
    return _Replay.apply((key, kinds, integers), layouts, copied, *tensors)  # type: ignore[no-any-return, no-untyped-call]


def _may_list_pairs(tensor: Tensor) -> bool:
    """Whether the tensor may hold a pattern's ranges or edges, which come as plain integer tensors.

    An expanded tensor is something else, and a copy of it could be huge.
    """
    is_integer = not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype is torch.bool)
    return is_integer and tensor.ndim <= 2 and all(stride != 0 for stride in tensor.stride())


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | torch.SymFloat)


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, layouts: list[Any], copied: list[int], *tensors: Tensor) -> tuple[Tensor, ...]:
        sizes = [size for shape, *_ in layouts for size in shape]
        forms = " ".join(
            f"{len(shape)},{str(dtype).removeprefix('torch.')},{device}" for shape, dtype, device, _ in layouts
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


def _results(key: str, kinds: str, integers: list[int], tensors: list[Tensor]) -> list[Tensor]:
    """Replay the record on the operator's arguments, and return the tensors among its results."""
    if key not in RECORDS:
        raise RuntimeError(TRACED_ELSEWHERE)
    sources: dict[str, Iterator[Any]] = dict.fromkeys("tf", iter(tensors)) | {"i": iter(integers)}
    leaves = [next(sources[kind]).item() if kind == "f" else next(sources[kind]) for kind in kinds]
    return [part for part in flattened(replay(RECORDS[key], leaves).result) if isinstance(part, Tensor)]


def _forward(key: str, kinds: str, integers: list[int], tensors: list[Tensor], copied: list[int], *layouts: Any) -> Any:
    check_in_place(tensors)
    with autograd_inside_operator():
        results = _results(key, kinds, integers, [tensor.detach() for tensor in tensors])
    token = token_for(explicit.selected(), Policy(tolerance=tolerance.current()))
    return [*map(_own_copy, (*results, *(tensors[k] for k in copied))), token]


def _fake_forward(key: str, kinds: str, integers: Any, tensors: Any, copied: Any, forms: str, sizes: Any) -> Any:
    rest, results = iter(sizes), []
    for form in forms.split():
        rank, dtype, device = form.split(",")
        results.append(torch.empty(list(islice(rest, int(rank))), dtype=getattr(torch, dtype), device=device))
    return [*results, *_empty_like(tensors, copied), torch.empty((), dtype=torch.int64, device="cpu")]


def _backward(
    key: str,
    kinds: str,
    integers: list[int],
    tensors: list[Tensor],
    copied: list[int],
    copies: list[Tensor],
    wanted: list[int],
    adjoints: list[Tensor],
    token: Tensor,
) -> list[Tensor]:
    # An array that has not changed is used in place of its copy, because the pattern built from it is cached.
    earlier = {k: copy for k, copy in zip(copied, copies, strict=True) if not torch.equal(copy, tensors[k])}
    device, policy = DeviceToken(token).backend, DeviceToken(token).policy or Policy()
    with autograd_inside_operator(), explicit.use(device), tolerance.restored(policy.tolerance):
        tensors = [earlier.get(k, tensor).detach().requires_grad_(k in wanted) for k, tensor in enumerate(tensors)]
        pairs = zip(_results(key, kinds, integers, tensors), adjoints, strict=True)
        outputs, seeds = zip(*((result, adjoint) for result, adjoint in pairs if result.requires_grad), strict=True)
        found = torch.autograd.grad(outputs, [tensors[k] for k in wanted], seeds, materialize_grads=True)
    return list(map(_own_copy, found))


def _fake_backward(
    key: str,
    kinds: str,
    integers: Any,
    tensors: list[Tensor],
    copied: Any,
    copies: Any,
    wanted: list[int],
    *others: Any,
) -> list[Tensor]:
    return _empty_like(tensors, wanted)


def _empty_like(tensors: list[Tensor], positions: list[int]) -> list[Tensor]:
    return [tensors[position].new_empty(tensors[position].shape) for position in positions]


def _own_copy(tensor: Tensor) -> Tensor:
    """Copy a result: an operator's results must have the strides of its fake ones, and share no memory."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


_RECORD = "str key, str kinds, SymInt[] integers, Tensor[] tensors, int[] copied"
define_operator("replay", f"{_RECORD}, str forms, SymInt[] sizes", _forward, _fake_forward)
define_operator(
    "replay_backward",
    f"{_RECORD}, Tensor[] copies, int[] wanted, Tensor[] adjoints, Tensor token",
    _backward,
    _fake_backward,
)
