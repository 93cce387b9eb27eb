"""Transposes between the lanes of vectors."""

from collections.abc import Sequence

from portalazy._compiler.codegen.tree.expr import Operand, c, joined
from portalazy._compiler.codegen.tree.statements import Code, assign, block, constants


def transpose(kind: str, sources: Sequence[Operand], targets: Sequence[Operand]) -> Code:
    """Transpose a square of vectors, by separating even and odd lanes once for each bit of a lane's number."""
    lanes = len(sources)
    rounds = lanes.bit_length() - 1
    steps = [constants(kind, (f"r0_{lane}", source)) for lane, source in enumerate(sources)]
    for done in range(rounds):
        for lane in range(lanes):
            pair, half = 2 * (lane % (lanes // 2)), "odd" if lane >= lanes // 2 else "even"
            halves = f"({kind})(r{done}_{pair}.{half}, r{done}_{pair + 1}.{half})"
            steps.append(constants(kind, (f"r{done + 1}_{lane}", halves)))
    return block(steps, (assign(target, f"r{rounds}_{lane}") for lane, target in enumerate(targets)))


def load_fours(kind: str, addresses: Sequence[Operand], targets: Sequence[Operand]) -> Code:
    """Load four neighbouring values from each lane's own address, as four vectors.

    No shuffle leaves its set of four lanes. The macros are in helpers/shuffles.mako.
    """
    loads = [
        constants(
            kind, (name, c("({})({})", kind, joined(", ", (c("vload4(0, {})", at) for at in addresses[part::4]))))
        )
        for part, name in enumerate("abcd")
    ]
    zips = [
        constants(kind, *((f"{half}_{a}{b}", f"ZIP_{half.upper()}({kind}, {a}, {b})") for a, b in ("ab", "cd")))
        for half in ("low", "high")
    ]
    pairs = [f"PAIRS_{pair}({kind}, {half}_ab, {half}_cd)" for half in ("low", "high") for pair in ("LOW", "HIGH")]
    return block(loads, zips, map(assign, targets, pairs))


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
