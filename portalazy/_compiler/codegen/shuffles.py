"""Transposes between the lanes of vectors."""

import itertools
from collections.abc import Sequence

from portalazy._compiler.codegen.builder import KernelBuilder
from portalazy._compiler.codegen.tree.expr import Operand, c, joined
from portalazy._compiler.codegen.tree.statements import Code, assign, block, constants
from portalazy._compiler.ir.dtypes import DType

_BLOCK_BYTES = 16  # x86 shuffles within such blocks of a register, or moves them whole, in one instruction.


def transpose(code: KernelBuilder, dtype: DType, sources: Sequence[Operand], targets: Sequence[Operand]) -> Code:
    """Transpose a square of vectors: first its blocks of lanes, and then the squares inside those.

    Each round separates the even blocks of two vectors from the odd ones. With single lanes as blocks, an x86 would
    need half as many shuffles again, and a copy for each.
    """
    lanes, kind = len(sources), dtype.c_name(len(sources))
    size = _BLOCK_BYTES // dtype.size if lanes >= 4 else 1
    count, rounds = lanes // size, (lanes // size).bit_length() - 1
    steps: list[Code] = [constants(kind, (f"r0_{lane}", source)) for lane, source in enumerate(sources)]
    for done, lane in itertools.product(range(rounds), range(lanes)):
        number, place = divmod(lane, size)
        is_odd, pair = divmod(2 * number, count)
        a, b = (f"r{done}_{(pair + side) * size + place}" for side in (0, 1))
        half = "odd" if is_odd else "even"
        picked = f"{half.upper()}_{size}S({kind}, {a}, {b})" if size > 1 else f"({kind})({a}.{half}, {b}.{half})"
        steps.append(constants(kind, (f"r{done + 1}_{lane}", picked)))
    for first in range(0, lanes, size):
        vectors = [f"r{rounds}_{first + k}" for k in range(size)]
        steps.append(_within_blocks(code, kind, vectors, targets[first : first + size]))
    return block(steps)


def load_fours(code: KernelBuilder, dtype: DType, addresses: Sequence[Operand], targets: Sequence[Operand]) -> Code:
    """Load four neighbouring values from each lane's own address, as four vectors."""
    kind = dtype.c_name(len(addresses))
    loads = [c("({})({})", kind, joined(", ", (c("vload4(0, {})", at) for at in addresses[k::4]))) for k in range(4)]
    names = [f"four{k}" for k in range(4)]
    return block(constants(kind, *zip(names, loads, strict=True)), _within_blocks(code, kind, names, targets))


def _within_blocks(code: KernelBuilder, kind: str, vectors: Sequence[str], targets: Sequence[Operand]) -> Code:
    """Transpose the squares of one, two or four vectors, which lie side by side. See helpers/shuffles.mako."""
    if len(vectors) == 1:
        return assign(targets[0], vectors[0])
    code.needs_shuffles = True
    if len(vectors) == 2:
        return list(map(assign, targets, (f"ZIP_{half}({kind}, {', '.join(vectors)})" for half in ("EVEN", "ODD"))))
    zips = [
        constants(kind, (f"{half}{k}", f"ZIP_{half.upper()}({kind}, {vectors[2 * k]}, {vectors[2 * k + 1]})"))
        for half in ("low", "high")
        for k in (0, 1)
    ]
    pairs = [f"PAIRS_{pair}({kind}, {half}0, {half}1)" for half in ("low", "high") for pair in ("LOW", "HIGH")]
    return block(zips, map(assign, targets, pairs))


def sum_lanes(kind: str, vectors: Sequence[Operand]) -> tuple[Code, str]:
    """Statements, and the name of their result, whose lane l is the sum of the lanes of `vectors[l]`.

    Each round folds two vectors into one. Adding even lanes to odd ones would be simpler, but compilers make slow
    horizontal additions of that.
    """
    lanes = len(vectors)
    rounds = lanes.bit_length() - 1
    steps = [constants(kind, (f"r0_{lane}", vector)) for lane, vector in enumerate(vectors)]
    for done in range(rounds):
        gap = lanes >> done + 1
        for pair in range(gap):
            low, high = (
                ", ".join(f"r{done}_{pair + (lane & gap)}.s{lane & ~gap | side:x}" for lane in range(lanes))
                for side in (0, gap)
            )
            steps.append(constants(kind, (f"r{done + 1}_{pair}", f"({kind})({low}) + ({kind})({high})")))
    return steps, f"r{rounds}_0"
