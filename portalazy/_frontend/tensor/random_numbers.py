"""Random numbers and dropout, with a number for each pair that is never stored."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from portalazy._compiler.functions import random_numbers
from portalazy._compiler.ir.graph import Node
from portalazy._frontend.inputs import formula, random_keys
from portalazy._frontend.inputs.scalars import plain_number
from portalazy._frontend.symbolic import Symbolic


def checked_probability(p: Any) -> float:
    """The `p` of a dropout, as a float or as the symbol that stands for one in a traced graph."""
    number = p if type(p) in formula.STAND_INS else plain_number(p)
    if number is None:
        raise TypeError(
            f"The probability of dropout must be a number, not {type(p).__name__}. "
            "For one that varies, write K * (K.rand_like() >= p) / (1 - p)."
        )
    if not 0 <= number <= 1:
        raise ValueError(f"The probability of dropout must be between 0 and 1, not {p}.")
    return number * 1.0


class RandomNumbers(Symbolic):
    def rand_like(self, *, dtype: Any = None, generator: Any = None) -> Self:
        """A number that is uniform in [0, 1) for each entry, with this tensor's shape, mask and, by default, dtype.

        The numbers are drawn by this call, and are then the same in every reduction, slice and gradient, on every
        device. `generator` is a generator of the array library, or an int as a seed. By default it is the global one,
        which `torch.manual_seed` or `np.random.seed` sets.

        >>> import numpy as np
        >>> from portalazy.numpy import Vi, Vj
        >>> U = (Vi(np.ones((300, 1))) * Vj(np.ones((400, 1)))).rand_like(generator=0)
        >>> round(float(U.mean(dim=1).mean()), 2)
        0.5
        """
        return self._drawn(random_numbers.uniform, dtype, generator)

    def randn_like(self, *, dtype: Any = None, generator: Any = None) -> Self:
        """Like `rand_like`, for standard normal numbers."""
        return self._drawn(random_numbers.normal, dtype, generator)

    def dropout(self, p: float = 0.5, training: bool = True, *, generator: Any = None) -> Self:
        """Each entry times 0 with the probability `p`, and otherwise times `1 / (1 - p)`. Unless `training`, no change.

        The entries are chosen by this call, as the numbers of `rand_like` are.
        """
        p = checked_probability(p)
        if not training or p == 0:
            return self
        keys = random_keys.drawn_for(self._library, self._formula, generator)
        numbers = map(formula.of_number, (p, 0.0 if p == 1 else 1 / (1 - p)))
        return self._combine(random_numbers.dropout, self, *map(self._of, (*keys, *numbers)))

    def _drawn(self, build: Callable[..., Node], dtype: Any, generator: Any) -> Self:
        name = str(self.dtype if dtype is None else dtype).removeprefix("torch.")
        name = np.dtype(dtype).name if isinstance(dtype, type) else name
        if name not in random_numbers.DTYPES:
            raise TypeError(
                f"Random numbers cannot be {name}. Pass dtype=, one of: {', '.join(random_numbers.DTYPES)}."
            )
        keys = random_keys.drawn_for(self._library, self._formula, generator)
        numbers = formula.apply(build, keys, self.ndim, name)
        return self._of(numbers._replace(frame=formula.joined(self._formula.frame, numbers.frame)))
