## Math functions of an instruction or a few, for CPUs. `_Spelling` in codegen/mathlib.py gives the names used here.
## A comparison gives 1 for a scalar and -1 in a vector, so masks only ever meet `?:`, `&`, `|` and `!`.

<%def name="any()">
INLINE int any_${T}(${T} mask)
{
% if lanes == 1:
    return mask != 0;
% elif not dialect.has_math_builtins:
    return __builtin_reduce_or(mask) < 0;
% elif not software:
    return any(mask);
% else:
#if defined(__clang__) && __clang_major__ >= 15 && (defined(__x86_64__) || defined(__aarch64__))
    return __builtin_reduce_or(mask) < 0;
#else
    return any(mask);
#endif
% endif
}
</%def>

## Nothing in the library relies on the product being fused.
<%def name="fma()">
${inline} ${T} fma_${T}(${T} a, ${T} b, ${T} c)
{
% if not dialect.has_math_builtins:
#if defined(__FMA__) || defined(__aarch64__)
    return __builtin_elementwise_fma(a, b, c);
#else
    return a * b + c;
#endif
% else:
#pragma OPENCL FP_CONTRACT ON
    return a * b + c;
% endif
}
</%def>

<%def name="fabs()">
${inline} ${T} fabs_${T}(${T} x)
{
    return as_${T}(${as_I}(x) & ${"0x7fffffffffffffffL" if wide else "0x7fffffff"});
}
</%def>

<%def name="copysign()">
${inline} ${T} copysign_${T}(${T} size, ${T} sign)
{
    const ${I} unsigned_part = ${"0x7fffffffffffffffL" if wide else "0x7fffffff"};
    return as_${T}((${as_I}(size) & unsigned_part) | (${as_I}(sign) & ~unsigned_part));
}
</%def>

<%def name="clamp()">
/* NaN passes through. */
${inline} ${T} clamp_${T}(${T} x, ${T} low, ${T} high)
{
    x = x < low ? low : x;
    return x > high ? high : x;
}
</%def>

<%def name="upper_bits()">
/* The leading half of the digits of x: the product of two such numbers is exact. */
${inline} ${T} upper_bits_${T}(${T} x)
{
    return as_${T}(${as_I}(x) & ${"~0x7ffffffL" if wide else "~0xfff"});
}
</%def>

## Without a rounding instruction clang's built-ins would call the C library. With one, they beat PoCL's.
<%def name="if_rounding_instruction()">\
% if not dialect.has_math_builtins:
#if defined(__SSE4_1__) || defined(__aarch64__)
% else:
#if defined(__clang__) && __clang_major__ >= 15 && (defined(__SSE4_1__) || defined(__aarch64__))
% endif
</%def>

<%def name="rint()">
${inline} ${T} rint_${T}(${T} x)
{
${if_rounding_instruction()}\
    return __builtin_elementwise_roundeven(x);
#else
% if not dialect.has_math_builtins:
    const ${T} size = ${lib.fabs}(x), whole = ${real(2**fraction_bits)};
    return size < whole ? ${lib.copysign}((size + whole) - whole, x) : x;
% else:
    return rint(x);
% endif
#endif
}
</%def>

<%def name="floor()">
${inline} ${T} floor_${T}(${T} x)
{
${if_rounding_instruction()}\
    return __builtin_elementwise_floor(x);
#else
% if not dialect.has_math_builtins:
    const ${T} nearest = ${lib.rint}(x);
    return nearest > x ? nearest - 1 : nearest;
% else:
    return floor(x);
% endif
#endif
}
</%def>

<%def name="sqrt()">
${inline} ${T} sqrt_${T}(${T} x)
{
    return ${"sqrt" if dialect.has_math_builtins else "__builtin_elementwise_sqrt"}(x);
}
</%def>

<%def name="rsqrt()">
${inline} ${T} rsqrt_${T}(${T} x)
{
    return 1 / ${lib.sqrt}(x);
}
</%def>
