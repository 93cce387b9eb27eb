"""Compares a wheel with the source tree: setuptools drops an unlisted subpackage without a word."""

import sys
import zipfile
from pathlib import Path

root = Path(__file__).parent.parent
expected = {"portalazy/py.typed"}
for folder in ("portalazy", "backends", "conformance", "templates"):
    prefix = "" if folder == "portalazy" else "portalazy/"
    sources = (path for path in (root / folder).rglob("*") if path.suffix in (".py", ".mako"))
    expected |= {prefix + path.relative_to(root).as_posix() for path in sources}
with zipfile.ZipFile(sys.argv[1]) as wheel:
    found = {name for name in wheel.namelist() if ".dist-info/" not in name}
if found != expected:
    sys.exit(f"The wheel lacks {sorted(expected - found)}, and should not have {sorted(found - expected)}.")
print(f"The wheel has the tree's {len(found)} files.")
