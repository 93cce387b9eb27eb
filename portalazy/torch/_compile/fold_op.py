"""A launch as the operator `portalazy::fold`, for when torch is tracing a graph and tensors may have no values.

Derivatives are taken above it, by the same rules as in eager mode, so a traced backward pass is more of these.
"""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from portalazy._compiler.ir.program import Program
from portalazy._runtime.call import Call, Number
from portalazy._runtime.devices import explicit
from portalazy._runtime.devices.device_set import Device
from portalazy.torch._autograd.launching import launch, result_shapes
from portalazy.torch._compile.fake_mode import inherited_views
from portalazy.torch._compile.guards import define_operator
from portalazy.torch._rebinding import check_in_place

_ARRAY, _REAL, _WHOLE = "array", "real", "whole"
TRACED_ELSEWHERE = "A graph with lazy tensors runs only in the process that traced it. Trace it again here."


class DeviceToken(NamedTuple):
    """Stands for the device that a traced launch will have run on."""

    number: Tensor

    @property
    def backend(self) -> Device | None:
        return _USED[int(self.number)]


class _Template(NamedTuple):
    """A call without its sizes, its tensors and the numbers that may change."""

    call: Call
    slots: tuple[Any, ...]  # Each says which argument it is read from, or is None, or is a constant number.


_TEMPLATES: dict[str, _Template] = {}
_USED: list[Device | None] = []


def token_for(backend: Device | None) -> Tensor:
    if backend not in _USED:
        _USED.append(backend)
    return torch.tensor(_USED.index(backend), device="cpu")


def as_tensor(number: Any) -> Tensor:
    """torch compiles again for each value of a float, unless all that the float does is to scale tensors."""
    return torch.ones((), dtype=torch.float64, device="cpu") * number  # type: ignore[no-any-return]


def traced(call: Call, values: Sequence[Any]) -> tuple[list[Tensor], DeviceToken]:
    arrays: list[Tensor] = []
    reals: list[Tensor] = []
    wholes: list[Any] = [*call.batch, call.rows, call.columns]
    slots: list[Any] = []
    for value in values:
        number = value.value if isinstance(value, Number) else None
        if isinstance(value, Tensor):
            arrays.append(value if call.program.results[0].differentiable else value.detach())
            slots.append(_ARRAY)
        elif isinstance(number, torch.SymFloat):
            reals.append(as_tensor(number))
            slots.append(_REAL)
        elif isinstance(number, torch.SymInt):
            wholes.append(number)
            slots.append(_WHOLE)
        else:
            slots.append(number)
    token = call.device if isinstance(call.device, DeviceToken) else None
    bare = call._replace(batch=(0,) * len(call.batch), rows=0, columns=0, device=None if token else call.device)
    name = _named(_Template(bare, tuple(slots)))
    # The launch only checks these, and they must not tie its results to their history.
    inherited = inherited_views()
    with torch.no_grad() if inherited else nullcontext():
        *results, used = torch.ops.portalazy.fold(name, [*arrays, *inherited], reals, wholes, token and token.number)
    return results, DeviceToken(used)


def _named(template: _Template) -> str:
    """By its content: torch's caches outlive the process, and know an operator by its arguments."""
    call, slots = template
    content = (_structure(call.program), slots, len(call.batch), str(call.memory), call.checks_input)
    name = hashlib.sha256(repr(content).encode()).hexdigest()[:32]
    while _TEMPLATES.setdefault(name, template).call != call:
        name += "'"
    return name


def _structure(program: Program) -> list[Any]:
    numbers = {node: number for number, node in enumerate(program.nodes)}
    nodes = [(node.op, node.attr, node.dtype, node.width, node.axes, *map(numbers.get, node.args)) for node in numbers]
    sinks = [(replace(sink, values=()), *map(numbers.get, sink.values)) for sink in program.sinks]
    return [nodes, sinks, *map(numbers.get, program.conditions)]


def _filled(name: str, arrays: list[Tensor], reals: list[Any], wholes: list[int]) -> tuple[Call, list[Any]]:
    if name not in _TEMPLATES:
        raise RuntimeError(TRACED_ELSEWHERE)
    call, slots = _TEMPLATES[name]
    rank = len(call.batch)
    sources = {_ARRAY: iter(arrays), _REAL: map(Number, reals), _WHOLE: map(Number, wholes[rank + 2 :])}
    values = [next(sources[slot]) if slot in sources else None if slot is None else Number(slot) for slot in slots]
    return call._replace(batch=tuple(wholes[:rank]), rows=wholes[rank], columns=wholes[rank + 1]), values


def _launch(name: str, arrays: list[Tensor], reals: list[Tensor], wholes: list[int], token: Tensor | None) -> Any:
    if token is None:  # A gradient uses what its forward call saw.
        check_in_place(arrays)
    call, values = _filled(name, arrays, [real.item() for real in reals], wholes)
    call = call._replace(device=(explicit.selected() or call.device) if token is None else DeviceToken(token).backend)
    results, backend = launch(call, values)
    return [*results, token_for(backend)]


def _shapes(name: str, arrays: list[Tensor], reals: list[Tensor], wholes: list[int], token: Tensor | None) -> Any:
    call, values = _filled(name, arrays, reals, wholes)
    results = [
        torch.empty(shape, dtype=getattr(torch, field.dtype.label), device=str(call.memory))
        for shape, field in zip(result_shapes(call, values), call.program.results, strict=True)
    ]
    return [*results, torch.empty((), dtype=torch.int64, device="cpu")]


def _no_derivative(ctx: Any, *adjoints: Any) -> NoReturn:
    raise RuntimeError("An exported graph has lost the derivatives of its lazy tensors. Use torch.compile to train.")


define_operator("fold", "str name, Tensor[] arrays, Tensor[] reals, SymInt[] wholes, Tensor? ticket", _launch, _shapes)
torch.library.register_autograd("portalazy::fold", _no_derivative)
