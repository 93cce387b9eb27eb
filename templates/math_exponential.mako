## exp2 and the functions built on an exponential, for CPUs.

## One AVX-512 instruction applied to T, which may fill part of a register or two of them. Every lane count takes
## this path, so that a value does not depend on the plan. `operands` has a {0} for the register's index.
## The builtins end with a pass-through value, a mask of all lanes and, at 512 bits, 4 for the current rounding mode.
<%def name="avx512(result, instruction, operands)">\
<%
    register_bytes = min(max(lanes * size, 16), 64)
    builtin = f"__builtin_ia32_{instruction}p{'d' if wide else 's'}{8 * register_bytes}_mask"
    rounding = ", 4" if register_bytes == 64 else ""
%>\
% for index in range(max(lanes * size // 64, 1)):
    ${result}.part[${index}] = ${builtin}(${operands.format(index)}, t.part[${index}], -1${rounding});
% endfor
</%def>

<%def name="exp2_nonpositive()">
/* 2^x. It also holds above zero, up to ${bias + 1} inclusive. */
INLINE ${T} exp2_nonpositive_${T}(${T} x)
{
#if defined(__AVX512DQ__) && defined(__AVX512VL__)
% if dialect != "cpu":
    x = x < ${1 - bias} ? -INFINITY : x;  /* Drivers do not flush subnormal results, which are slow. */
% endif
    typedef ${S} part __attribute__((ext_vector_type(${min(max(lanes * size, 16), 64) // size})));
    union { part part[${max(lanes * size // 64, 1)}]; ${T} all; } t = {{(part)0}}, f = t, p = t;
    t.all = x;
    /* f = t - floor(t), then p 2^floor(t). Both instructions take infinities, so nothing is clamped. */
## 9 is: to a whole number, downwards, raising no exception.
${avx512("f", "reduce", "t.part[{0}], 9")}\
    p.all = fma_${T}(exp2_unit_series_${T}(f.all), f.all, 1);
${avx512("p", "scalef", "p.part[{0}], t.part[{0}]")}\
    return p.all;
#else
    /* 2^(f + 1) 2^(n - 1) with n = rint(x): that overflows only when it should, and is never subnormal. */
    x = x < ${1 - bias} ? ${real(1 - bias)} : x;
    const ${T} rounder = ${real(rounder + bias - 1)}, n = x + rounder, f = x - (n - rounder);
    return fma_${T}(exp2_centred_series_${T}(f), f, 2) * as_${T}(${as_I}(n) << ${fraction_bits});
#endif
}
</%def>

<%def name="exp2()">
INLINE ${T} exp2_${T}(${T} x)
{
#if !(defined(__AVX512DQ__) && defined(__AVX512VL__))
    x = x > ${bias + 1} ? ${real(bias + 1)} : x;
#endif
    return exp2_nonpositive_${T}(x);
}
</%def>

<%def name="expm1()">
INLINE ${T} expm1_${T}(${T} x)
{
    const ${T} t = clamp_${T}(x, -40, ${710 if wide else 89}), rounder = ${real(rounder + bias - 1)};
    const ${T} rounded = fma_${T}(t, ${real(1 / ln2)}, rounder), n = rounded - rounder;
    ${T} r = t;
% for piece in pieces(-ln2, 2, fraction_bits - 10):
    r = fma_${T}(n, ${piece}, r);
% endfor
    /* 2^n (e^r - 1) + (2^n - 1), in halves because 2^n alone may overflow. */
    const ${T} scale = as_${T}(${as_I}(rounded) << ${fraction_bits});
    const ${T} y = 2 * fma_${T}(scale, fma_${T}(r * r, expm1_series_${T}(r), r), scale - 0.5f);
    return fabs_${T}(x) < 1e-18f ? x : y;
}
</%def>

<%def name="tanh()">
INLINE ${T} tanh_${T}(${T} x)
{
    const ${T} size = fabs_${T}(x), e = expm1_${T}(2 * (size > 20 ? ${real(20)} : size));
    return copysign_${T}(e / (e + 2), x);
}
</%def>

<%def name="erf()">
<% saturated = 6 if wide else 4 %>
INLINE ${T} erf_${T}(${T} x)
{
    const ${T} size = fabs_${T}(x);
    const ${T} small = size * (1 + erf_series_${T}(size * size));
    const ${T} large = 1 - exp2_nonpositive_${T}(erfc_series_${T}(size - 1));
    return copysign_${T}(size >= ${saturated} ? ${real(1)} : size < 1 ? small : large, x);
}
</%def>
