## exp2 and the functions built on an exponential, for CPUs.

## 2^x times `scale`, up to the first x that overflows. Where 2^x is subnormal it gives 0, since x86 takes a hundred cycles
## over each operation on such a number, and a narrow kernel would make many. Flush-to-zero mode spares the test.
<%def name="exponential(scale)">\
#if defined(__AVX512DQ__) && defined(__AVX512VL__)
    ${avx512.registers("t", "f", "p")}
    t.all = x;
    /* f = t - floor(t), then p 2^floor(t). Both instructions take infinities, so nothing is clamped. */
## 9 is: to a whole number, downwards, raising no exception.
    ${avx512.apply("f", "reduce", "t", 9)}
    p.all = ${lib.fma}(${lib.exp2_series}(f.all, ${real(scale)}), f.all, ${real(scale)});
#ifndef FLUSHES_SUBNORMALS
    p.all = x < ${1 - bias} ? ${real(0)} : p.all;
#endif
    ${avx512.apply("p", "scalef", "p", "t")}
    return p.all;
#else
    /* The bits of 2^n are those of 0 at the lower end, and of infinity at the upper. */
    x = x < ${-bias} ? ${real(-bias)} : x;
    const ${T} n = ${lib.floor}(x), f = x - n;
    const ${T} power = as_${T}(${as_I}(n + ${real(rounder + bias)}) << ${fraction_bits});
    return ${lib.fma}(${lib.exp2_series}(f, ${real(scale)}), f, ${real(scale)}) * power;
#endif
</%def>

<%def name="without_clamp(name, scale)">
${inline} ${T} ${name}_nonpositive_${T}(${T} x)
{
${exponential(scale)}\
}
</%def>

<%def name="with_clamp(name)">
${inline} ${T} ${name}_${T}(${T} x)
{
#if !(defined(__AVX512DQ__) && defined(__AVX512VL__))
    x = x > ${bias + 1} ? ${real(bias + 1)} : x;
#endif
    return ${lib[name + "_nonpositive"]}(x);
}
</%def>

<%def name="exp2_nonpositive()">${without_clamp("exp2", 1)}</%def>
<%def name="exp2()">${with_clamp("exp2")}</%def>
<%def name="scaled_exp2_nonpositive()">${without_clamp("scaled_exp2", scale)}</%def>
<%def name="scaled_exp2()">${with_clamp("scaled_exp2")}</%def>

## y, or 0 where x y / scale rounds to 0. The test lifts the product clear of the subnormal numbers.
<%def name="unless_vanishing()">
<% lift = bias - 27 %>
${inline} ${T} unless_vanishing_${T}(${T} x, ${T} y)
{
#ifdef FLUSHES_SUBNORMALS
    return y;
#else
    return ${lib.fabs}(x * ${real(2.0**lift)} * y) < ${real(scale * 2.0**(lift - bias - fraction_bits))} ? ${real(0)} : y;
#endif
}
</%def>

<%def name="expm1()">
${inline} ${T} expm1_${T}(${T} x)
{
    const ${T} t = ${lib.clamp}(x, -40, ${710 if wide else 89}), rounder = ${real(rounder + bias - 1)};
    const ${T} rounded = ${lib.fma}(t, ${real(1 / ln2)}, rounder), n = rounded - rounder;
    ${T} r = t;
% for part in split(-ln2, 2, fraction_bits - 10):
    r = ${lib.fma}(n, ${part}, r);
% endfor
    /* 2^n (e^r - 1) + (2^n - 1), in halves because 2^n alone may overflow. */
    const ${T} scale = as_${T}(${as_I}(rounded) << ${fraction_bits});
    const ${T} y = 2 * ${lib.fma}(scale, ${lib.fma}(r * r, ${lib.expm1_series}(r), r), scale - 0.5f);
    return ${lib.fabs}(x) < 1e-18f ? x : y;
}
</%def>

<%def name="tanh()">
${inline} ${T} tanh_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x), e = ${lib.expm1}(2 * (size > 20 ? ${real(20)} : size));
    return ${lib.copysign}(e / (e + 2), x);
}
</%def>

<%def name="erf()">
<% saturated = 6 if wide else 4 %>
${inline} ${T} erf_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x);
    const ${T} small = size * (1 + ${lib.erf_series}(size * size));
    const ${T} large = 1 - ${lib.exp2_nonpositive}(${lib.erfc_series}(size - 1));
    return ${lib.copysign}(size >= ${saturated} ? ${real(1)} : size < 1 ? small : large, x);
}
</%def>
