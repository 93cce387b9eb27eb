"""Counts the bits of a vector of narrow integers 64 at a time, as for the Hamming distance between codes of bytes.

Kernels hold every integer in 64 bits, so a byte would cost as much as a whole word. But AND, OR and XOR treat each bit
by itself, and a total count does not care where the bits lie. So each point's entries are packed into words first.
"""

from functools import partial, reduce

from portalazy._compiler.ir import graph, vector_ops
from portalazy._compiler.ir.dtypes import DType
from portalazy._compiler.ir.graph import PAIR, Node
from portalazy._compiler.ir.ops import apply
from portalazy._compiler.ir.program import Program

_BITS = {"uint8": 8, "uint16": 16, "uint32": 32}  # By the type in a bitwise node's attribute.


def packed(program: Program) -> Program:
    if not any(node.op == "popcount" for node in program.nodes):
        return program
    return program.rewritten(lambda node, args: _counted_by_words(graph.with_args(node, args)))


def _is_bit_by_bit(node: Node) -> bool:
    return node.op in ("bitand", "bitor", "bitxor") and node.axes == PAIR


def _counted_by_words(total: Node) -> Node:
    if (total.op, total.attr) != ("reduce", "add") or total.args[0].op != "popcount":
        return total
    (codes,) = total.args[0].args
    operations = graph.walk([codes], _is_bit_by_bit)
    operands = {arg for node in operations for arg in node.args if not _is_bit_by_bit(arg)}
    if not operations or codes.attr not in _BITS or any(each.axes == PAIR for each in operands):
        return total
    words = {each: _words(each, codes.width, codes.attr) for each in operands}
    for node in operations:
        words[node] = apply(node.op, *(words[arg] for arg in node.args))
    return vector_ops.reduce(apply("popcount", words[codes]))


def _words(x: Node, width: int, name: str) -> Node:
    """The low bits of each of `width` entries, side by side in words. Zeros fill the last word."""
    bits = _BITS[name]
    per_word, count = 64 // bits, -(-width * bits // 64)
    x = vector_ops.expand(x if x.op == "input" and x.attr.storage == name else apply("bitand", x, 2**bits - 1), width)
    if padding := count * per_word - width:
        x = vector_ops.concat(x, vector_ops.expand(graph.constant(0, DType.INT64), padding))
    by_place = vector_ops.permute(x, (count, per_word), (1, 0))
    shifted = (apply("shift_left", vector_ops.extract(by_place, k * count, count), k * bits) for k in range(per_word))
    return reduce(partial(apply, "bitor"), shifted)
