"""How large a formula may be. Beyond these, compiling it would take minutes, or an index would overflow."""

MOST_DEPTH = 50_000
MOST_OPERATIONS = 300_000  # An operation counts once per entry of its result, up to `MOST_COUNTED_ENTRIES`.
MOST_COUNTED_ENTRIES = 16  # A longer vector is computed by a loop, whose text does not grow.
MOST_INPUTS = 10_000
MOST_WIDTH = 2**31 - 1  # Kernels count entries in an int.
MOST_CHARACTERS = 200_000

_ADVICE = "Use the vector axis for terms that are alike, or reduce parts of the formula one at a time."


def check_depth(depth: int) -> None:
    if depth > MOST_DEPTH:
        raise ValueError(
            f"A formula, or its derivative, can be nested at most {MOST_DEPTH:,} operations deep. {_ADVICE}"
        )


def check_width(width: int) -> None:
    if width > MOST_WIDTH:
        raise ValueError(f"A vector can have at most {MOST_WIDTH:,} entries, not {width:,}. Use a batch axis.")


def check_operations(count: int) -> None:
    if count > MOST_OPERATIONS:
        raise ValueError(
            f"This formula, or its derivative, takes about {count:,} operations, and the limit is {MOST_OPERATIONS:,}. "
            f"{_ADVICE}"
        )


def check_inputs(count: int) -> None:
    if count > MOST_INPUTS:
        raise ValueError(
            f"A formula can have at most {MOST_INPUTS:,} arrays and numbers. Each use of a Python number counts: "
            "make one that repeats a parameter, h = Pm(0.1), and put many in one array."
        )
