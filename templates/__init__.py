"""Internal: the mako templates of the kernels. They own loops, barriers and staging, and decide nothing."""

from functools import cache
from pathlib import Path

from mako.lookup import TemplateLookup


@cache
def _lookup() -> TemplateLookup:
    return TemplateLookup([str(Path(__file__).parent)], strict_undefined=True, filesystem_checks=False)


def render(template: str, definition: str | None = None, /, **names: object) -> str:
    """Render `<template>.mako`, or one `<%def>` of it."""
    found = _lookup().get_template(f"{template}.mako")
    return str((found if definition is None else found.get_def(definition)).render(**names))
