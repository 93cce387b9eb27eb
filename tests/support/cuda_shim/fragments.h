// One thread's registers in an mma.sync instruction.
enum Type { TF32, F16, BF16 };
struct Fragments { Type type; unsigned a[4], b[2]; float c[4], d[4]; };
