"""The basic blocks and the loops of a kernel's machine code, each matched with the source that it came from."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise

import networkx

from tools.gpu_counts.listings import Instruction, Listing
from tools.gpu_counts.source import Nest, Statement

_EXIT = -1
_LEAST_TELLING_SIZE = 8  # A shorter block is placed in the source by the blocks that only it leads to.


@dataclass(eq=False)
class Loop:
    """A loop of the machine code. The kernel itself is the outermost, with no `parent`."""

    parent: Loop | None
    source: Nest  # The source's loops, down to the one that this is a copy of.
    blocks: list[Block] = field(default_factory=list)  # Without those of inner loops.
    inner: list[Loop] = field(default_factory=list)

    @property
    def size(self) -> int:
        return sum(len(block.instructions) for block in self.blocks) + sum(loop.size for loop in self.inner)


@dataclass
class Block:
    instructions: list[Instruction]
    source: Nest  # Around most of its instructions.
    guards: Nest  # The branches of the source that decide whether it runs.
    is_optional: bool  # Whether some way round its loop avoids it.


def outermost_loop(listing: Listing, nests: dict[int, Nest]) -> Loop:
    code, graph = _basic_blocks(listing)
    dominators = networkx.immediate_dominators(graph, 0)
    followers = networkx.immediate_dominators(graph.reverse(), _EXIT)
    latches = _latches(graph, dominators)
    bodies = {head: _body(graph, head, tails) for head, tails in latches.items()}
    inner_first = sorted(bodies, key=lambda head: len(bodies[head]))
    heads_of = {start: [head for head in inner_first if start in bodies[head]] for start in code}

    root, loops, blocks = Loop(None, ()), dict[int, Loop](), dict[int, Block]()
    tree = networkx.DiGraph((parent, start) for start, parent in dominators.items() if start != parent)
    for start in (start for start in networkx.dfs_preorder_nodes(tree, 0) if start != _EXIT):
        heads, source = heads_of[start], _commonest(code[start], nests)
        guards = blocks[dominators[start]].guards if start else ()
        if start and start not in _chain(followers, dominators[start]):
            # One jump guards one branch: what the compiler made into selects or predicates always runs.
            led = [each for each in networkx.dfs_preorder_nodes(tree, start) if heads_of.get(each) == heads]
            evidence = (
                code[start] if len(code[start]) >= _LEAST_TELLING_SIZE else [each for own in led for each in code[own]]
            )
            guards = tuple(each for each in _commonest(evidence, nests) if not each.is_loop)[: len(guards) + 1]
        if start in bodies:
            parent = loops[heads[1]] if heads[1:] else root
            own = bodies[start].difference(*(body for body in bodies.values() if body < bodies[start]))
            ends = [code[tail][-1] for tail in latches[start]]
            origin = _origin(ends, [each for member in own for each in code[member]], parent, nests)
            loops[start] = Loop(parent, origin)
            parent.inner.append(loops[start])
            # No compiler makes a select of a branch that holds a loop.
            guards = max(guards, tuple(each for each in nests[origin[-1].line] if not each.is_loop), key=len)
        if heads:
            is_optional = not all(start in _chain(dominators, tail) for tail in latches[heads[0]])
        else:
            is_optional = start not in _chain(dominators, _EXIT)
        blocks[start] = Block(code[start], source, guards, is_optional)
        (loops[heads[0]] if heads else root).blocks.append(blocks[start])
    return root


def loops_of(nest: Nest) -> Nest:
    return tuple(each for each in nest if each.is_loop)


def _basic_blocks(listing: Listing) -> tuple[dict[int, list[Instruction]], networkx.DiGraph]:
    """Both name a block by the position of its first instruction. The graph leaves out subroutines."""
    instructions, labels, _ = listing
    ends = (position + 1 for position, each in enumerate(instructions) if each.label or not each.falls_through)
    code, graph = {}, networkx.DiGraph()
    for start, end in pairwise(sorted({0, len(instructions), *labels.values(), *ends})):
        code[start], last = instructions[start:end], instructions[end - 1]
        targets = [labels[last.label]] if last.label else []
        targets += [end] if last.falls_through and end < len(instructions) else []
        graph.add_edges_from((start, target) for target in targets or [_EXIT])
    return code, graph.subgraph({0, *networkx.descendants(graph, 0)})


def _chain(parents: dict[int, int], node: int) -> list[int]:
    """A node and its ancestors in a tree of dominators."""
    chain = [node]
    while parents.get(chain[-1], chain[-1]) != chain[-1]:
        chain.append(parents[chain[-1]])
    return chain


def _latches(graph: networkx.DiGraph, dominators: dict[int, int]) -> dict[int, list[int]]:
    """The blocks that jump back to each loop's first block."""
    latches: dict[int, list[int]] = {}
    for tail, head in graph.edges:
        if head in _chain(dominators, tail):
            latches.setdefault(head, []).append(tail)
    return latches


def _body(graph: networkx.DiGraph, head: int, tails: list[int]) -> set[int]:
    beyond = networkx.restricted_view(graph, [head], [])
    return {head, *tails}.union(*(networkx.ancestors(beyond, tail) for tail in tails if tail != head))


def _commonest(instructions: list[Instruction], nests: dict[int, Nest]) -> Nest:
    """The deepest nest that is around more than half of the instructions."""
    located = [nests[each.line] for each in instructions if each.line in nests]
    counts = Counter(nest[:depth] for nest in located for depth in range(1, len(nest) + 1))
    return max((nest for nest, count in counts.items() if 2 * count > len(located)), key=len, default=())


def _origin(jumps: list[Instruction], own: list[Instruction], parent: Loop, nests: dict[int, Nest]) -> Nest:
    """The source loop of a machine loop: the one whose header made its jump back, or else any of its instructions."""

    def headers(instructions: list[Instruction]) -> list[Nest]:
        found = (loops_of(nests[each.line]) for each in instructions if _is_header(each.line, nests.get(each.line, ())))
        return [nest for nest in found if len(nest) > len(parent.source)]

    origin = min(headers(jumps) or headers(own), key=len, default=loops_of(_commonest(own, nests)))
    if not origin:
        raise ValueError(f"No loop of the source matches the machine loop on lines {sorted({x.line for x in own})}.")
    return origin


def _is_header(line: int, nest: tuple[Statement, ...]) -> bool:
    return bool(nest) and nest[-1].line == line
