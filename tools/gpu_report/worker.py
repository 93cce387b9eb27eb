"""A worker process. It reads one request a line, and answers each in the file that the request names."""

import faulthandler
import json
import os
import pkgutil
import sys
import traceback
from pathlib import Path
from typing import Any


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(f"{path.name}.partial")
    partial.write_text(text, encoding="utf-8", errors="replace")
    partial.replace(path)


def _answer(request: dict[str, Any]) -> str:
    try:
        return json.dumps(pkgutil.resolve_name(request["job"])(*request["arguments"]) or {})
    except Exception as error:
        headline = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        return json.dumps({"status": "failed", "detail": f"{headline}\n{traceback.format_exc(-12)}"})


def main() -> None:
    requests = os.fdopen(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # A job's own children must not read the requests.
    faulthandler.enable()
    for request in map(json.loads, requests):
        # This shows where a step hangs, and ends the worker even if the main process has been killed.
        faulthandler.dump_traceback_later(request["limit"], exit=True)
        answer = _answer(request)
        faulthandler.cancel_dump_traceback_later()
        sys.stdout.flush()
        write_atomically(Path(request["answer"]), answer)


if __name__ == "__main__":
    main()
