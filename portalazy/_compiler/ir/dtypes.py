"""The types that kernels compute in, and how C spells them."""

from enum import IntEnum


class DType(IntEnum):
    """In order of promotion: mixing two types gives the later one."""

    BOOL = 0
    INT32 = 1  # Only for a kernel's own bookkeeping: users' integers compute in INT64.
    INT64 = 2
    FLOAT32 = 3
    FLOAT64 = 4

    @property
    def is_float(self) -> bool:
        return self >= DType.FLOAT32

    @property
    def size(self) -> int:
        """Bytes per lane inside a kernel, where a condition is an `int`."""
        return 8 if self in (DType.INT64, DType.FLOAT64) else 4

    @property
    def label(self) -> str:
        """The name that NumPy and torch give to this type."""
        return self.name.lower()

    def c_name(self, lanes: int = 1) -> str:
        """`float`, `float16`, `i64`, `long8`, ..."""
        if lanes == 1:
            return ("int", "int", "i64", "float", "double")[self]
        return ("int", "int", "long", "float", "double")[self] + str(lanes)


# An array's element type: its C name in memory, and the type that it computes in.
STORAGE: dict[str, tuple[str, DType]] = {
    "bool": ("uchar", DType.BOOL),
    "int8": ("i8", DType.INT64),
    "uint8": ("uchar", DType.INT64),
    "int16": ("short", DType.INT64),
    "uint16": ("ushort", DType.INT64),
    "int32": ("int", DType.INT64),
    "uint32": ("uint", DType.INT64),
    "int64": ("i64", DType.INT64),
    "float16": ("f16", DType.FLOAT32),
    "bfloat16": ("bf16", DType.FLOAT32),
    "float32": ("float", DType.FLOAT32),
    "float64": ("double", DType.FLOAT64),
}
HALVES = ("float16", "bfloat16")
# Each float type holds every whole number up to 2 to this power.
SIGNIFICANT_BITS = {"float16": 11, "bfloat16": 8, "float32": 24, "float64": 53}

BEYOND_INT64 = "Integers are computed in int64, and this uint64 array holds a value of 2**63 or more."
