"""Internal: Mako templates for the kernels' skeletons, their helper functions, the math library and the dialects."""

import marshal
import sys
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import mako
from mako.template import ModuleTemplate, Template

from portalazy import _cache


@cache
def _load(name: str) -> Any:
    """Through the disk cache, since parsing the templates takes longer than compiling a kernel does."""
    text = (Path(__file__).parent / f"{name}.mako").read_text(encoding="utf-8")

    def parse() -> bytes:
        return marshal.dumps(compile(Template(text, uri=name, strict_undefined=True).code, f"<{name}.mako>", "exec"))

    module = ModuleType(f"{__name__}.{name}")
    exec(marshal.loads(_cache.cached(text, f"mako {mako.__version__}", sys.version, parse, "template")), vars(module))
    return ModuleTemplate(module)


def render(template: str, definition: str | None = None, /, **names: object) -> str:
    """Render `<template>.mako`, or one `<%def>` of it."""
    found = _load(template)
    return str((found if definition is None else found.get_def(definition)).render(**names))
