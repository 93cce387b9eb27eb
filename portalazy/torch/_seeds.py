"""Draws the one seed of a lazy tensor's random numbers from torch's generator.

Under torch.compile, the calls that made a lazy tensor are replayed for each of its reductions, and perhaps for their
gradients. A replay must not draw. So the graph draws the seed, and the record takes it as an argument of `with_seed`.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from portalazy._frontend.inputs.library import SEEDS
from portalazy.torch._compile.fake_mode import is_in_fake_run

_GIVEN: ContextVar[torch.Tensor | None] = ContextVar("portalazy.seed", default=None)


class SeedNeeded(Exception):
    """The call that is being recorded draws random numbers. Its argument is the name of the device for the seed."""


def new_seed(device: torch.device | str) -> torch.Tensor:
    return torch.randint(SEEDS, (), device=device)


def with_seed(seed: torch.Tensor, function: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    """Call a function that draws once, so that it gets this seed."""
    token = _GIVEN.set(seed)
    try:
        return function(*arguments, **options)
    finally:
        _GIVEN.reset(token)


def draw_seed(generator: Any, memory: Any) -> torch.Tensor:
    """See `Library.draw_seed`. The seed stays a tensor, so nothing waits for a GPU, and `vmap` can give it a batch."""
    if generator is not None:
        if not isinstance(generator, torch.Generator):
            raise TypeError(f"generator must be a torch.Generator or an int, not {type(generator).__name__}.")
        return torch.randint(SEEDS, (), generator=generator, device=generator.device).to(memory.device)
    if (seed := _GIVEN.get()) is not None:
        return seed
    if is_in_fake_run():
        raise SeedNeeded(str(memory))
    return new_seed(memory.device)
