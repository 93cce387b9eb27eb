"""Random formulas, as trees that can be evaluated on lazy tensors and on dense ones (..., M, N, D).

A tree is a tuple: the name of an operation, then its operands and settings. Equal subtrees are shared. Every operation
is finite on finite input.
"""

import operator
from typing import NamedTuple

import torch

from portalazy.conformance.operations import clamp

# Both sides of the widths at which vectors go to register tiles and to loops.
WIDTHS = (1, 1, 2, 3, 3, 5, 7, 8, 9, 12, 16, 17, 24, 32, 33, 67)


class Input(NamedTuple):
    role: str  # i, j, ij, p, or a table that is read at a label of the row and one of the column.
    width: int
    copy: int = 0
    is_complex: bool = False


def _matrix(w, rows):
    return w.unflatten(-1, (rows, -1))


def _joined(a, b):
    shape = torch.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    return torch.cat([a.expand(*shape, -1), b.expand(*shape, -1)], -1)


def _clamped(x):
    return clamp(x, -0.75, 1.25) if isinstance(x, torch.Tensor) else x.clamp(-0.75, 1.25)


# On small whole numbers these make no rounding error.
EXACT_UNARY = {"neg": operator.neg, "abs": abs, "relu": torch.relu, "clamp": _clamped}
EXACT_BINARY = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": torch.maximum,
    "choose": lambda a, b: torch.where(a < b, -a, b),
}
UNARY = {
    **{name: getattr(torch, name) for name in ("sin", "cos", "tanh", "sigmoid", "erf", "atan")},
    "gauss": lambda x: (-(x**2) / 3).exp(),
    "decay": lambda x: (-abs(x) * 0.3).exp(),
    "cauchy": lambda x: 1 / (1 + x * x),
    "root": lambda x: (x**2 + 0.5).sqrt(),
    "log": lambda x: (x**2).log1p(),
    "power": lambda x: (1 + abs(x)) ** -1.3,
    "scale": lambda x: x * -0.7,
    "shrink": lambda x: x / 2.5 + 1,
}
BINARY = {"ratio": lambda a, b: a / (2 + b.cos())}
COMPLEX_UNARY = {
    "conj": lambda z: z.conj(),
    "turn": lambda z: z * (0.6 - 0.8j),
    "exp": lambda z: (z / (1 + z.real**2 + z.imag**2)).exp(),
    "inverse": lambda z: 1 / (z + 2 + z.real**2),
}
PARTS = {"real": lambda z: z.real, "imag": lambda z: z.imag, "modulus": lambda z: abs(z + 2 + z.real**2)}
SAME_SPELLING = {
    **EXACT_UNARY,
    **EXACT_BINARY,
    **UNARY,
    **BINARY,
    **COMPLEX_UNARY,
    **PARTS,
    "phase": lambda x: (1j * x).exp(),
}
# The lazy spelling, then the dense one.
TWO_SPELLINGS = {
    "sum": (lambda x: x.sum(-1), lambda x: x.sum(-1, keepdim=True)),
    "dot": (lambda a, b: a | b, lambda a, b: (a * b).sum(-1, keepdim=True)),
    "sqdist": (lambda a, b: a.sqdist(b), lambda a, b: ((a - b) ** 2).sum(-1, keepdim=True)),
    "largest": (lambda x: x.max(-1), lambda x: x.gather(-1, x.argmax(-1, keepdim=True))),
    "slice": (lambda x, start, width: x[start : start + width], lambda x, start, width: x[..., start : start + width]),
    "concat": (lambda a, b: a.concat(b), _joined),
    "layer": (lambda w, x, rows: w.matvecmult(x), lambda w, x, rows: (_matrix(w, rows) * x[..., None, :]).sum(-1)),
    "outer": (lambda a, b: a.tensorprod(b), lambda a, b: (a[..., None] * b[..., None, :]).flatten(-2)),
}


def evaluate(tree, value_of, is_lazy, known=None):
    """The value of a tree, lazy or dense. `value_of` gives that of each `Input`."""
    known = {} if known is None else known
    if isinstance(tree, int):
        return tree
    if tree not in known:
        if isinstance(tree, Input):
            known[tree] = value_of(tree)
        else:
            name, *operands = tree
            operation = SAME_SPELLING.get(name) or TWO_SPELLINGS[name][0 if is_lazy else 1]
            known[tree] = operation(*(evaluate(operand, value_of, is_lazy, known) for operand in operands))
    return known[tree]


def kernel(random, is_exact):
    """A function of a long distance or dot product, which is what register tiles and filters look for."""
    width = random.choice([8, 16, 19, 32, 40, 64, 67, 130])
    points = random.sample([Input("i", width), Input("j", width)], 2)
    core = (random.choice(["sqdist", "sqdist", "dot"]), *points)
    return core if is_exact or random.random() < 0.3 else (random.choice(["scale", "decay", "cauchy", "sin"]), core)


def random_formula(random, width, depth, is_exact=False, is_complex=False, may_mix=False):
    """A random tree with this width and depth. With `may_mix`, a real formula may have complex parts."""
    made = {}

    def pick(options):
        return random.choice(list(options))

    def variable(role, width, is_complex):
        return Input(role, width, pick([0, 0, 1]), is_complex)

    def formula(width, depth, is_complex):
        earlier = made.setdefault((width, is_complex), [])
        if earlier and pick([False, False, False, True]):
            return pick(earlier)
        earlier.append(fresh(width, depth, is_complex))
        return earlier[-1]

    def fresh(width, depth, is_complex):
        def same():
            return formula(width, depth - 1, is_complex)

        def points(width):
            return variable("i", width, is_complex), variable("j", width, is_complex and pick([True, False]))

        def scalar():
            return formula(1, depth - 1, is_complex and pick([True, False]))

        def binary():
            return pick(["add", "sub", "mul"] if is_complex else EXACT_BINARY | ({} if is_exact else BINARY))

        def wider():
            return formula(pick(WIDTHS), depth - 1, is_complex)

        def other():
            roles = ["i", "j", "j", "p", "p", "ij", "table"]
            return variable(pick(roles), pick([width, width, 1]), is_complex and pick([True, False]))

        if depth <= 0:
            if width == 1 and pick([True, True, False]):
                return (pick(["dot"] if is_complex else ["sqdist", "dot"]), *points(pick(WIDTHS)))
            return (pick(["sub", "mul"]), *points(width))
        unary = COMPLEX_UNARY if is_complex else EXACT_UNARY | ({} if is_exact else UNARY)
        ways = [
            lambda: (pick(unary), same()),
            lambda: (pick(unary), same()),
            lambda: (binary(), same(), same()),
            lambda: (binary(), same(), other()),
            lambda: ("mul", other(), same()),
            lambda: ("mul", scalar(), variable(pick("jji"), width, is_complex)),
            lambda: ("mul", scalar(), formula(width, 0, is_complex)),
            lambda: ("slice", formula(width + (extra := pick([1, 8])), depth - 1, is_complex), pick([0, extra]), width),
        ]
        if width <= 24:
            inner = pick([2, 8, 17])
            weights = Input("p", width * inner)
            ways += [lambda: ("layer", weights, formula(inner, depth - 1, is_complex), width)]
            ways += [lambda: ("mul", scalar(), ("layer", weights, variable(pick("ij"), inner, is_complex), width))]
        if width == 1:
            ways += [lambda: ("sum", wider())] * 2 + [lambda: ("largest", wider())] * (not is_complex)
        else:
            cut = pick([1, width // 2])
            ways += [lambda: ("concat", *(formula(part, depth - 1, is_complex) for part in (cut, width - cut)))]
        if width % 4 == 0:
            ways += [lambda: ("outer", formula(width // 4, depth - 1, is_complex), variable(pick("ijp"), 4, False))]
        if is_complex:
            ways += [lambda: ("phase", formula(width, depth - 1, False))] * 2
        elif may_mix:
            ways += [lambda: (pick(PARTS), formula(width, depth - 1, True))] * 4
        return pick(ways)()

    return formula(width, depth, is_complex)
