"""Compiles a kernel source for a GPU, and reads its machine code back with the source line of each instruction."""

import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from portalazy._compiler.planning.dialect import CUDA
from tools.ports import gpus

_NVIDIA_INSTRUCTION = re.compile(r"\s+/\*[0-9a-f]+\*/\s+(@!?\w+\s+)?([\w.]+)\s*(.*);")
_AMD_INSTRUCTION = re.compile(r"\t([a-z]\w+)\s*([^;]*)")
# These stall or steer AMD's pipeline, and take no slot in it. NVIDIA keeps the same hints inside each instruction.
_AMD_HINTS = ("s_waitcnt", "s_nop", "s_delay_alu", "s_clause", "s_inst_prefetch", "s_set_inst_prefetch")


class Instruction(NamedTuple):
    opcode: str
    line: int  # In the kernel's own body, also for what was inlined there. 0 if the compiler does not say.
    label: str = ""  # Where it may jump.
    falls_through: bool = True
    is_call: bool = False


class Listing(NamedTuple):
    """One kernel's machine code."""

    instructions: list[Instruction]
    labels: dict[str, int]  # The position of the instruction that follows each.
    usage: gpus.Usage


@cache
def listings(text: str, gpu: gpus.Gpu) -> dict[str, Listing]:
    """By the kernel's name. Only for NVIDIA and AMD."""
    if gpu.dialect == CUDA:
        cubin, usage = gpus.nvidia_binary(text, gpu.name, "--generate-line-info")
        assembly, read, start, end = _disassembled(cubin), _read_nvidia, "\n.text.{}:", "\n//-----"
    else:
        assembly = gpus.amd_assembly(text, gpu.name, "-gline-tables-only")
        usage, read, start, end = gpus.amd_usage(assembly), _read_amd, "\n{}:", "\n.Lfunc_end"
    bodies = {name: assembly.partition(start.format(name))[2].partition(end)[0] for name in usage}
    return {name: Listing(*read(body.splitlines()), usage[name]) for name, body in bodies.items()}


def _disassembled(cubin: bytes) -> str:
    files = importlib.metadata.files("nvidia-cuda-nvdisasm") or ()
    program = next(file.locate() for file in files if file.stem == "nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernels.cubin")
        path.write_bytes(cubin)
        return subprocess.check_output([program, "--print-code", "--print-line-info-inline", path], text=True)


def _read_nvidia(lines: Iterable[str]) -> tuple[list[Instruction], dict[str, int]]:
    instructions: list[Instruction] = []
    labels, line = {}, 0
    for text in lines:
        if found := re.fullmatch(r"\s*//## File .* line (\d+)", text):
            line = int(found[1])
        elif found := re.fullmatch(r"(\S+):", text):
            labels[found[1]] = len(instructions)
        elif found := _NVIDIA_INSTRUCTION.match(text):
            predicate, opcode, operands = found.groups()
            kind = opcode.partition(".")[0]
            # A branch may have a second predicate, or a mask of lanes, ahead of its label.
            is_certain = not predicate and "," not in operands
            label = re.findall(r"`\((\S+)\)", operands)[0] if kind == "BRA" else ""
            leaves = kind in ("BRA", "EXIT", "RET") and is_certain
            instructions.append(Instruction(opcode, line, label, not leaves, kind == "CALL"))
    return instructions, labels


def _read_amd(lines: Iterable[str]) -> tuple[list[Instruction], dict[str, int]]:
    instructions: list[Instruction] = []
    labels, line = {}, 0
    for text in lines:
        if text.startswith("\t.loc"):
            # The comment lists the callers too. Clang inlines a kernel's body into a wrapper, which comes last.
            line = int(re.findall(r":(\d+)(?::\d+)?", text)[-2:][0])
        elif found := re.match(r"(\.LBB\w+):", text):
            labels[found[1]] = len(instructions)
        elif (found := _AMD_INSTRUCTION.match(text)) and not found[1].startswith(_AMD_HINTS):
            opcode, label = found[1], found[2].strip() if "branch" in found[1] else ""
            leaves = opcode in ("s_branch", "s_endpgm")
            instructions.append(Instruction(opcode, line, label, not leaves, opcode == "s_swappc_b64"))
    return instructions, labels
