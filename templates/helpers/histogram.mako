## The helpers of codegen/sinks/histogram.py, for keys of the type `dtype`.
<%
    from portalazy._compiler.ir.dtypes import DType
    S, T, ints = dtype.c_name(), dtype.c_name(lanes), DType.INT32.c_name(lanes)
    is_wide = dtype.size == 8
    narrowed = (f"convert_{ints}({{}})" if lanes > 1 else "(int)({})").format if is_wide else "({})".format
    seldom = "INLINE" if lanes == 1 else "NOINLINE"
    each = lambda name: [f"{name}.s{lane:x}" for lane in range(lanes)] if lanes > 1 else [name]
%>\
% if method == "digit":
<%
    I = (DType.INT64 if is_wide else DType.INT32).c_name(lanes)
    as_bits = f"as_{I}" if lanes > 1 else dialect.double_as_long if is_wide else dialect.float_as_int
%>\
INLINE ${ints} shifted_bits(${T} key, int shift)
{
% if dtype.is_float:
    /* With its sign applied to its other bits, a float is an integer of the same order. Both zeros give 0. */
    const ${I} bits = ${as_bits}(key), size = bits & ${"0x7fffffffffffffff" if is_wide else "0x7fffffff"};
    return ${narrowed("(bits < 0 ? -size : size) >> shift")};
% else:
    return ${narrowed("key >> shift")};
% endif
}
% elif method == "search":
/* The last bin whose least key is no greater than `key`, or else 0. */
${seldom} ${ints} search_bin(GLOBAL const ${S}* least, int count, ${T} key)
{
    ${ints} bin = 0;
% if lanes > 1:
    if (count <= ${6 * lanes}) {  /* Comparing all lanes with each edge is quicker than a few loads for each lane. */
        for (int k = 1; k < count; k++)
            bin -= ${narrowed("key >= least[k]")};
        return bin;
    }
% endif
    for (int left = count; left > 1; left -= left / 2) {
        const ${ints} further = bin + left / 2;
        const ${T} edge = (${T})(${", ".join(f"least[{index}]" for index in each("further"))});
        bin = ${narrowed("key >= edge")} ? further : bin;
    }
    return bin;
}
% else:
/* The key's bin, given an estimate that may be one too high. */
${seldom} ${ints} checked_bin(GLOBAL const ${S}* least, int count, ${T} key, ${ints} bin)
{
    bin = bin < count ? bin : (${ints})(count - 1);
    const ${T} edge = (${T})(${", ".join(f"least[{index}]" for index in each("bin"))});
    return (${narrowed("key < edge")} & (bin > 0)) ? bin - 1 : bin;
}
% endif

% if plan.shares_bins:
#define INCREMENT(counter) ${dialect.atomic_add}(counter, 1)
% elif lanes > 1:
/* APPEND_BINS writes the counted lanes of `bins` at `to`, and adds their number to `length`. It may write a whole vector. */
% if lanes == 16:
#if defined(__AVX512DQ__) && defined(__clang__)
#define APPEND_BINS(to, length, bins, counted) do { ${"\\"}
    const ushort lanes = __builtin_ia32_cvtd2mask512(counted); ${"\\"}
    const int16 packed = __builtin_ia32_compresssi512_mask(bins, bins, lanes); ${"\\"}
    __builtin_memcpy(to, &packed, sizeof packed); ${"\\"}
    length += __builtin_popcount(lanes); ${"\\"}
} while (0)
#endif
% elif lanes == 8:
<% packings = [sum(lane << 4 * place for place, lane in enumerate(k for k in range(8) if bits >> k & 1)) for bits in range(256)] %>\
#if defined(__AVX2__) && defined(__clang__)
/* For each set of lanes, their numbers in four bits each. */
TABLE int packings[256] = {
% for start in range(0, 256, 8):
    ${", ".join(f"{packing:#010x}" for packing in packings[start : start + 8])},
% endfor
};
#define APPEND_BINS(to, length, bins, counted) do { ${"\\"}
    const int lanes = __builtin_ia32_movmskps256(as_float8(counted)); ${"\\"}
    const int8 packed = __builtin_ia32_permvarsi256(bins, (int8)(packings[lanes]) >> (int8)(0, 4, 8, 12, 16, 20, 24, 28)); ${"\\"}
    __builtin_memcpy(to, &packed, sizeof packed); ${"\\"}
    length += __builtin_popcount(lanes); ${"\\"}
} while (0)
#endif
% endif
#ifndef APPEND_BINS
#define APPEND_BINS(to, length, bins, counted) do { ${" ".join(f"*(to) = {bin}; length -= {is_counted};" for bin, is_counted in zip(each("bins"), each("counted")))} } while (0)
#endif
% endif
