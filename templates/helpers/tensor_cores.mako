## Macros and functions for NVIDIA's tensor cores. codegen/matmul/mma.py says which lane holds which result.
#define WARP_ROW (ITEM_ID & ~31)
#define QUAD (ITEM_ID >> 2 & 7)
#define IN_QUAD (ITEM_ID & 3)
#define BLOCK_ROW(i) (WARP_ROW + (i) / 16 * 16 + (i) / 2 % 2 * 8 + QUAD)
#define BLOCK_COLUMN(i) ((i) / 4 % 4 * 8 + IN_QUAD * 2 + (i) % 2)
#define FACTOR_ROW(r) (WARP_ROW + (r) / 4 * 16 + (r) % 2 * 8 + QUAD)
% for name, shape in (("tf32", "k8"), ("f16", "k16"), ("bf16", "k16")):

INLINE void mma_${name}(float* c, const uint* a, const uint* b)
{
    asm volatile("mma.sync.aligned.m16n8${shape}.row.col.f32.${name}.${name}.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
% endfor

## Volatile, or the high and low parts of every row would be hoisted out of the loop over tiles, into twice the registers.
INLINE uint round_tf32(float value)
{
    uint bits;
    asm volatile("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

## The same rounding in half the instructions. It may lose NaN, which the low part then keeps.
INLINE uint high_tf32(float value)
{
    uint bits = __float_as_int(value);
    asm volatile("add.u32 %0, %0, 0x1000;" : "+r"(bits));
    return bits & 0xffffe000u;
}

INLINE uint low_tf32(float value, uint high) { return (uint)__float_as_int(value - __int_as_float(high)) & 0xffffe000u; }
