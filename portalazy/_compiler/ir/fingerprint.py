"""Names a Program by its content, for caches that outlive the process."""

import hashlib
from dataclasses import replace

from portalazy._compiler.ir.program import Program


def fingerprint(program: Program) -> str:
    """A digest that is the same in every process. It names nodes by position, since their handles differ."""
    numbers = {node: number for number, node in enumerate(program.nodes)}
    nodes = [(node.op, node.attr, node.dtype, node.width, node.axes, *map(numbers.get, node.args)) for node in numbers]
    sinks = [(replace(sink, values=()), *map(numbers.get, sink.values)) for sink in program.sinks]
    return hashlib.sha256(repr((nodes, sinks, *map(numbers.get, program.conditions))).encode()).hexdigest()
