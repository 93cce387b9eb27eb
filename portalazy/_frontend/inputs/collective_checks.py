"""Makes the checks of a call with `group=` fail on all ranks at once, so that none waits for a rank that has failed."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from portalazy._frontend.inputs.library import library_named

_NO_GROUP = nullcontext()


def sharing_errors(options: Mapping[str, Any]) -> AbstractContextManager[None]:
    """A context for the checks of a call. If the options name a group, one rank's error is raised on all its ranks."""
    if options.get("group") is None:
        return _NO_GROUP
    return library_named("torch").sharing_errors(options["group"])
