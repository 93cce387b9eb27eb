"""Where a call's arrays live."""

from typing import NamedTuple


class Location(NamedTuple):
    """The host, or a GPU as torch names it."""

    kind: str  # host, cuda, rocm, xpu or mps
    index: int  # type: ignore[assignment]  # It hides tuple.index, which nothing needs.

    @property
    def name(self) -> str:
        return f"{self.kind}:{self.index}"


HOST = Location("host", 0)
