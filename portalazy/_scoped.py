"""Settings that a plain call makes for the whole process, and a `with` block for its own thread."""

import contextlib
from collections import deque
from collections.abc import Iterator
from contextvars import ContextVar, Token
from typing import Any

# A scope lists the choices made in it, and the last one counts. A call cannot know whether a `with` follows, so it
# adds its choice to the current scope, and `with` takes it back out. Restoring a saved value instead would let two
# threads restore each other's. Earlier entries matter only between the call and `with`, so the list can be bounded.
_SCOPE_LENGTH = 256

Setting = ContextVar[deque["Choice"]]


def setting(name: str) -> Setting:
    """A new setting, for which nothing has been chosen. `name` is the function that users call."""
    return ContextVar(name, default=deque(maxlen=_SCOPE_LENGTH))  # noqa: B039 - the process's scope is shared on purpose


class Choice:
    """A value for a setting, which holds from now on. Entering it narrows the choice to a block."""

    def __init__(self, chosen_for: Setting, value: Any) -> None:
        self.value = value
        self._setting, self._made_in = chosen_for, chosen_for.get()
        self._made_in.append(self)
        self._tokens: list[Token[deque[Choice]]] = []

    def __enter__(self) -> None:
        with contextlib.suppress(ValueError):  # It has been entered before.
            self._made_in.remove(self)
        self._tokens.append(self._setting.set(deque([self], maxlen=_SCOPE_LENGTH)))

    def __exit__(self, *exception: object) -> None:
        self._setting.reset(self._tokens.pop())

    def __repr__(self) -> str:
        return f"{self._setting.name}({getattr(self.value, 'name', self.value)!r})"


@contextlib.contextmanager
def block(chosen_for: Setting, value: Any) -> Iterator[None]:
    """Like `with Choice(...)`, but no other thread sees the value, even for an instant."""
    token = chosen_for.set(deque(maxlen=_SCOPE_LENGTH))
    try:
        Choice(chosen_for, value)
        yield
    finally:
        chosen_for.reset(token)


def latest(scope: deque[Choice]) -> Choice | None:
    """The choice that counts in a setting's scope, if any."""
    try:
        return scope[-1]
    except IndexError:  # Another thread's `with` may have just taken the only entry.
        return None
