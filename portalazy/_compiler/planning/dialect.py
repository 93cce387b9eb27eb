"""The variants of C that kernels are written in, and how they differ.

The compiler and the templates read a dialect's fields and never test its name. Its macros and its kernel header are
in `templates/dialects/<name>.mako`.
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Dialect:
    name: str
    has_vectors: bool = True  # Whether it has types such as `float4`. Without them every plan has one lane.
    # Whether it has `sqrt`, `floor`, `any` and the rest. Without them it must be compiled by a recent clang, whose
    # `__builtin_` functions our own math library then uses.
    has_math_builtins: bool = True
    can_use_software_math: bool = True  # Whether our own math library, which is OpenCL C, compiles in it.
    can_flush_subnormals: bool = False  # Whether a kernel can tell the processor to round subnormal results to zero.
    is_nvidia_only: bool = False  # Whether it always becomes PTX, so that inline PTX needs no preprocessor test.
    has_shuffles: bool = False  # Whether it has `__shfl_xor_sync`, for warps of 32.
    # Whether a load of 16 bytes must be aligned, so that its compiler joins loads only after an `ASSUME_ALIGNED`.
    aligns_loads: bool = False
    float32_suffix: str = ""  # Ends the names of the built-in functions for float32, as in `sqrtf`.
    int_as_float: str = "as_float"  # The bit casts.
    float_as_int: str = "as_int"
    long_as_double: str = "as_double"
    double_as_long: str = "as_long"
    atomic_add: str = "atomic_add"  # For integers of 32 bits.
    asm_keyword: str = "__asm__"  # To clang, `asm` is no keyword in OpenCL C.
    # How float16 is widened: by `vload_half`, by the processor's instruction if it has one, or by integer arithmetic.
    half_conversion: Literal["vload_half", "instruction", "arithmetic"]

    @property
    def template(self) -> str:
        return f"dialects/{self.name}"

    def uses_software_math(self, lanes: int, is_gpu: bool) -> bool:
        """Whether a kernel calls our own math functions in place of the built-in ones.

        A driver's vector functions are slower than ours, and PoCL's sine is wrong when another lane is huge.
        """
        return not self.has_math_builtins or (self.can_use_software_math and (lanes > 1 or not is_gpu))


CPU = Dialect(
    name="cpu",
    atomic_add="__sync_fetch_and_add",
    has_math_builtins=False,
    can_flush_subnormals=True,
    half_conversion="instruction",
)
OPENCL = Dialect(name="opencl", half_conversion="vload_half")
CUDA = Dialect(
    name="cuda",
    has_vectors=False,
    can_use_software_math=False,
    is_nvidia_only=True,
    has_shuffles=True,
    aligns_loads=True,
    float32_suffix="f",
    int_as_float="__int_as_float",
    float_as_int="__float_as_int",
    long_as_double="__longlong_as_double",
    double_as_long="__double_as_longlong",
    atomic_add="atomicAdd",
    asm_keyword="asm",
    half_conversion="arithmetic",
)
