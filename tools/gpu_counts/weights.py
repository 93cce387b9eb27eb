"""How many instructions one work-item runs in a launch, from its machine code and the call's sizes."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from tools.gpu_counts.flow import Block, Loop, loops_of
from tools.gpu_counts.source import Nest, Statement

_GLOBAL_LOADS = ("LDG", "global_load", "flat_load")


@dataclass(frozen=True)
class Launch:
    """The facts about one launch that its machine code does not show."""

    values: Mapping[str, float]  # Of the names in the bounds of loops.
    iterations: Mapping[str, float]  # Of the loops whose bounds do not tell, by the start of their text.
    warp: int
    group_size: int
    # How often a warp takes a rare branch that stands for so many rows of each work-item, and so many columns.
    rare: Callable[[int, int], float]
    # For each test that chooses a special case of the column loop, the share of the columns that pass it.
    shares: Mapping[str, float] = field(default_factory=dict)
    tile_lengths: Mapping[int, int] = field(default_factory=dict)  # How many tiles have each length, if those differ.

    def iterations_of(self, loop: Statement) -> float:
        known = [iterations for start, iterations in self.iterations.items() if loop.text.startswith(start)]
        if known or not self.tile_lengths:
            return known[0] if known else loop.iterations(self.values)
        each = [loop.iterations({**self.values, "tile_length": length}) for length in self.tile_lengths]
        return statistics.fmean(each, list(self.tile_lengths.values()))

    def chance(self, guards: Nest, nests: Mapping[int, Nest]) -> float:
        """The chance that a warp enters all these branches. A rare branch inside another is taken only with it."""
        rare, common = 1.0, 1.0
        for guard in guards:
            loops = loops_of(nests[guard.line])
            if re.match(r"if \(RARELY\((\S+) != \1\)", guard.text):
                rare = 0  # The benchmarks have no NaN.
            elif re.match(r"if \((doubt\d+|is_in_doubt)\)", guard.text):
                rare = 0  # Nor have they a huge value, which tensor cores would leave to register tiles.
            elif periodic := re.match(r"if \(tiles_done\S+ == (\d+)\)", guard.text):
                common /= int(periodic[1]) + 1
            elif guard.text.startswith("if (RARELY("):
                copies = set(re.findall(r"[a-z]\d+_(\d+)\b", guard.text))
                columns = int(loops[-1].step(self.values)) if loops else 1
                rare = min(rare, self.rare(max(1, len(copies)), columns))
            elif shares := [share for test, share in self.shares.items() if test in guard.text]:
                common *= 1 - math.prod(shares) if guard.text.startswith("if (!") else math.prod(shares)
            elif guard.text.startswith("if (ITEM_ID == 0"):
                common /= math.ceil(self.group_size / self.warp)
            elif loops and guard.text.startswith(f"if ({loops[-1].counter} == "):
                common /= self.iterations_of(loops[-1])
        return rare * common


def executed(loop: Loop, runs: float, launch: Launch, nests: Mapping[int, Nest]) -> Iterator[tuple[Loop, float]]:
    """Each loop inside `loop`, and itself, with all the instructions that its own blocks run."""
    copied = {inner.source for inner in loop.inner}
    counted = (block for block in loop.blocks if not _is_slow_path(block) and not _is_remainder(block, copied))
    yield loop, runs * sum(len(block.instructions) * launch.chance(block.guards, nests) for block in counted)

    source_runs = runs * _unroll(loop, nests)
    for source in copied:
        # The largest copy is the unrolled loop, and is charged for all iterations. The others take what it leaves.
        main = max((inner for inner in loop.inner if inner.source == source), key=lambda inner: inner.size)
        iterations = math.prod(launch.iterations_of(each) for each in source[len(loop.source) :])
        yield from executed(main, source_runs * iterations / _unroll(main, nests), launch, nests)


def _is_slow_path(block: Block) -> bool:
    """NVIDIA's exact division and roots call a subroutine for huge or tiny operands."""
    return block.is_optional and any(each.is_call for each in block.instructions)


def _is_remainder(block: Block, copied: set[Nest]) -> bool:
    """Whether the block holds iterations that an unrolled loop left over."""
    loops = loops_of(block.source)
    on_header = sum(each.line == loops[-1].line for each in block.instructions) if loops else 0
    return block.is_optional and loops in copied and 2 * on_header < len(block.instructions)


def _unroll(loop: Loop, nests: Mapping[int, Nest]) -> int:
    """How many times the compiler unrolled a loop: how often most of its instructions recur. A pragma is a limit."""
    if not loop.source or (loop.inner and not loop.source[-1].unroll):
        return 1
    header = loop.source[-1]
    instructions = [each for block in loop.blocks for each in block.instructions if each.line > header.line]
    own = [each for each in instructions if loops_of(nests[each.line]) == loop.source]
    # Where no pragma says, the body is a copy or a merge, and one line may repeat any arithmetic.
    own = own if header.unroll else [each for each in own if each.opcode.startswith(_GLOBAL_LOADS)]
    recurrences = Counter((each.line, each.opcode.partition(".")[0]) for each in own).values()
    # Compilers give a few instructions to a neighbouring line, so not every count is a multiple.
    if header.unroll and statistics.median_low(recurrences or [0]) >= header.unroll:
        return header.unroll
    candidates = range(header.unroll or max(recurrences, default=1), 1, -1)
    return next((n for n in candidates if 2 * sum(count for count in recurrences if count % n == 0) > len(own)), 1)
