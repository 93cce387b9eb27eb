## A helper of codegen/sinks/pair_list.py, for the `cpu` device. A loop over the bits would be mispredicted once a call.
#ifdef __AVX512F__
#define COMPRESSES_COLUMNS

/* Writes, end to end, those of 32 columns whose bits are set. */
INLINE void write_chosen(GLOBAL int* target, const int* columns, uint bits)
{
    typedef int sixteen __attribute__((vector_size(64), aligned(4)));
    for (int part = 0; part < 2; part++, bits >>= 16) {
        const int count = __builtin_popcount(bits & 0xffff);
        const sixteen all = ((const sixteen*)columns)[part], chosen = __builtin_ia32_compresssi512_mask(all, all, bits);
        __builtin_ia32_storedqusi512_mask((void*)(i64)target, chosen, (1 << count) - 1);
        target += count;
    }
}
#endif
