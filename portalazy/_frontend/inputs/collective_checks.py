"""Makes the checks of a call with `group=` fail on all ranks at once. Only then is torch.distributed imported."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from portalazy._frontend.inputs.library import library_named

_ALONE = nullcontext()


def together(options: Mapping[str, Any]) -> AbstractContextManager[None]:
    """Around the checks of a call: if the options name a group, one rank's error is raised on all its ranks."""
    if options.get("group") is None:
        return _ALONE
    return library_named("torch").sharing_errors(options["group"])
