"""Lets torch.distributions take lazy values and parameters. Importing this package installs that.

Most of its code calls only torch's functions, which reach a lazy tensor through `__torch_function__`. The rest asks
for a real Tensor, or reshapes one, and offers no such hook. So those few functions are wrapped, and each wrapper calls
the original unless an argument is lazy.

- `wrapping.py` has the wrappers, and those that every distribution gets.
- `validation.py` checks lazy values and parameters.
- `constructors.py` and `densities.py` replace the code of particular distributions and transforms.

torch.compile traces all of this, so it uses only the public methods of lazy tensors.
"""

from portalazy.torch._internals.distributions import constructors, densities, validation, wrapping

wrapping.wrap_every_distribution()

__all__ = ["constructors", "densities", "validation", "wrapping"]
