"""Rewrites a kernel's inline PTX as C++ calls into the stand-in, with operands in the instruction's order."""

import re

_STATEMENT = re.compile(r'asm(?: volatile)?\("(?P<name>\S+) (?P<places>[^"]*);"(?P<operands>.*?)\);', re.DOTALL)
_OPERAND = re.compile(r'"[=+]?[fr]"\(([^()]*)\)')
_PRODUCTS = {
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32": "TF32",
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": "F16",
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": "BF16",
}


def translated(text):
    return _STATEMENT.sub(_call, text)


def _call(statement):
    operands = _OPERAND.findall(statement["operands"])
    places = re.sub(r"%(\d+)", lambda number: operands[int(number[1])], statement["places"])
    if statement["name"] == "cvt.rna.tf32.f32":
        return "{} = shim_round_to_tf32({});".format(*places.split(","))
    if statement["name"].endswith(".approx.ftz.f32"):
        return "{1} = shim_{0}({2});".format(statement["name"].partition(".")[0], *places.split(","))
    if statement["name"] == "max.NaN.f32":
        return "{0} = {1} > 0 || {1} != {1} ? {1} : 0;".format(*places.removesuffix(", 0f00000000").split(","))
    if statement["name"] == "add.u32":
        return "{} = {} + {};".format(*places.split(","))
    d, a, b, c = re.findall(r"\{[^}]*\}", places)
    stores = " ".join(f"{target} = all.d[{number}];" for number, target in enumerate(d[1:-1].split(",")))
    return (
        f"{{ Fragments all = {{{_PRODUCTS[statement['name']]}, {a}, {b}, {c}}}; shim_mma(__LINE__, &all); {stores} }}"
    )
