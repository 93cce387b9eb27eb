"""The custom operator `portalazy::fold`, which stands for one launch in a traced graph.

Derivatives are taken above this operator, by the same rules as in eager mode. A traced backward pass is therefore made
of more calls to it.
"""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from portalazy._compiler.ir.fingerprint import fingerprint
from portalazy._compiler.planning.target import Policy
from portalazy._runtime.call import Call, Number
from portalazy._runtime.devices import explicit
from portalazy._runtime.devices.device_set import Device
from portalazy.torch._autograd.launching import launch, result_shapes
from portalazy.torch._compile.boundary import define_operator
from portalazy.torch._compile.fake_mode import outside_views
from portalazy.torch._rebinding import check_in_place

_ARRAY, _FLOAT, _INTEGER = "array", "float", "integer"
TRACED_ELSEWHERE = "A graph with lazy tensors runs only in the process that traced it. Trace it again here."


class DeviceToken(NamedTuple):
    """A tensor in a traced graph that will say, when the graph runs, which device and policy a launch had."""

    number: Tensor  # An index in `_USED`.

    @property
    def backend(self) -> Device | None:
        return _USED[int(self.number)][0]

    @property
    def policy(self) -> Policy | None:
        return _USED[int(self.number)][1]


class _Template(NamedTuple):
    """The part of a call that is fixed in a graph: all but its sizes, its tensors and its symbolic numbers."""

    call: Call
    slots: tuple[Any, ...]  # For each slot: the kind of argument that fills it, a constant number, or None.


_TEMPLATES: dict[str, _Template] = {}
_USED: list[tuple[Device | None, Policy | None]] = []


def token_for(backend: Device | None, policy: Policy | None = None) -> Tensor:
    """Return the tensor of a `DeviceToken` for this device and policy."""
    if (backend, policy) not in _USED:
        _USED.append((backend, policy))
    return torch.tensor(_USED.index((backend, policy)), device="cpu")


def as_tensor(number: Any) -> Tensor:
    """Wrap a float for an operator. torch recompiles for each value of a float unless it only scales tensors."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number  # type: ignore[no-any-return]


def traced_launch(call: Call, values: Sequence[Any]) -> tuple[list[Tensor], DeviceToken]:
    """Add a launch to the graph that is being traced. Returns its results, and a token for its device."""
    arrays: list[Tensor] = []
    floats: list[Tensor] = []
    integers: list[Any] = [*call.batch, call.rows, call.columns]
    slots: list[Any] = []
    for value in values:
        number = value.value if isinstance(value, Number) else None
        if isinstance(value, Tensor):
            arrays.append(value if call.program.results[0].differentiable else value.detach())
            slots.append(_ARRAY)
        elif isinstance(number, torch.SymFloat):
            floats.append(as_tensor(number))
            slots.append(_FLOAT)
        elif isinstance(number, torch.SymInt):
            integers.append(number)
            slots.append(_INTEGER)
        else:
            slots.append(number)
    token = call.device if isinstance(call.device, DeviceToken) else None
    without_sizes = call._replace(
        batch=(0,) * len(call.batch), rows=0, columns=0, device=None if token else call.device
    )
    name = _register(_Template(without_sizes, tuple(slots)))
    # These views are passed only for `check_in_place`, so autograd must not link the results to them.
    outside = outside_views()
    with torch.no_grad() if outside else nullcontext():
        *results, used = torch.ops.portalazy.fold(name, [*arrays, *outside], floats, integers, token and token.number)
    return results, DeviceToken(used)


def _register(template: _Template) -> str:
    """Store the template and return its name.

    The name is a hash of the content, because torch's caches outlive the process and know an operator only by its
    arguments.
    """
    call, slots = template
    flags = call.checks_input, call.has_exact_gradient
    content = (fingerprint(call.program), slots, len(call.batch), str(call.memory), *flags)
    name = hashlib.sha256(repr(content).encode()).hexdigest()[:32]
    while _TEMPLATES.setdefault(name, template).call != call:
        name += "'"
    return name


def _instantiated(name: str, arrays: list[Tensor], floats: list[Any], integers: list[int]) -> tuple[Call, list[Any]]:
    """Rebuild a call and its values from a template's name and the operator's arguments."""
    if name not in _TEMPLATES:
        raise RuntimeError(TRACED_ELSEWHERE)
    call, slots = _TEMPLATES[name]
    rank = len(call.batch)
    sources = {_ARRAY: iter(arrays), _FLOAT: map(Number, floats), _INTEGER: map(Number, integers[rank + 2 :])}
    values = [next(sources[slot]) if slot in sources else None if slot is None else Number(slot) for slot in slots]
    return call._replace(batch=tuple(integers[:rank]), rows=integers[rank], columns=integers[rank + 1]), values


def _launch(name: str, arrays: list[Tensor], floats: list[Tensor], integers: list[int], token: Tensor | None) -> Any:
    if token is None:  # Only a forward call is checked: a gradient must read the tensors that its forward call read.
        check_in_place(arrays)
    call, values = _instantiated(name, arrays, [number.item() for number in floats], integers)
    if token is None:
        call = call._replace(device=explicit.selected() or call.device)
    else:
        call = call._replace(device=DeviceToken(token).backend, policy=DeviceToken(token).policy)
    results, ran_with = launch(call, values)
    return [*results, token_for(*ran_with)]


def _fake_launch(
    name: str, arrays: list[Tensor], floats: list[Tensor], integers: list[int], token: Tensor | None
) -> Any:
    call, values = _instantiated(name, arrays, floats, integers)
    results = [
        torch.empty(shape, dtype=getattr(torch, field.dtype.label), device=str(call.memory))
        for shape, field in zip(result_shapes(call, values), call.program.results, strict=True)
    ]
    return [*results, torch.empty((), dtype=torch.int64, device="cpu")]


def _no_derivative(ctx: Any, *adjoints: Any) -> NoReturn:
    raise RuntimeError("An exported graph has lost the derivatives of its lazy tensors. Use torch.compile to train.")


define_operator(
    "fold", "str name, Tensor[] arrays, Tensor[] floats, SymInt[] integers, Tensor? token", _launch, _fake_launch
)
torch.library.register_autograd("portalazy::fold", _no_derivative)
