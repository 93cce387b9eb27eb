## Roots, quotients and logarithms that may be a few ulp off, for CPUs. math/gpu_estimates.mako has the same for GPUs.
##
## AVX-512 estimates a root or a reciprocal to 14 bits over the whole range, and Newton's method doubles the bits with
## each step. Other instruction sets keep the divider: their estimates lose subnormal numbers, and guarding against
## that costs what they save. Zen's divider is so quick that only `rsqrt`, which would use it twice, gains there.

<%def name="if_estimates(on_zen=False)">\
#if defined(__AVX512DQ__) && defined(__AVX512VL__)${"" if on_zen else " && !defined(__znver4__) && !defined(__znver5__)"}
</%def>

## y estimates 1 / sqrt(x), and e = 1 - x y^2 is twice its relative error. One step is left to the caller.
<%def name="inverse_root()">\
    ${avx512.registers("t", "y", "result")}
    t.all = x;
    ${avx512.apply("y", "rsqrt14", "t")}
% if wide:
    y.all = ${lib.fma}(0.5f * y.all, ${lib.fma}(-(x * y.all), y.all, 1), y.all);
% endif
    const ${T} root = x * y.all, e = ${lib.fma}(-root, y.all, 1);
</%def>

<%def name="sqrt_estimate()">
${inline} ${T} sqrt_estimate_${T}(${T} x)
{
${if_estimates()}\
${inverse_root()}\
    result.all = ${lib.fma}(0.5f * root, e, root);
    ${avx512.replace_special("result", "t", zero="same", infinity="same")}
    return result.all;
#else
    return ${lib.sqrt}(x);
#endif
}
</%def>

<%def name="rsqrt_estimate()">
/* 0 at 0, like the operation. */
${inline} ${T} rsqrt_estimate_${T}(${T} x)
{
${if_estimates(on_zen=True)}\
${inverse_root()}\
    result.all = ${lib.fma}(0.5f * y.all, e, y.all);
    ${avx512.replace_special("result", "t", zero="zero", infinity="zero")}
    return result.all;
#else
    return x == 0 ? ${real(0)} : ${lib.rsqrt}(x);
#endif
}
</%def>

<%def name="reciprocal_estimate()">
${inline} ${T} reciprocal_estimate_${T}(${T} x)
{
${if_estimates()}\
    ${avx512.registers("t", "y", "result")}
    t.all = x;
    ${avx512.apply("y", "rcp14", "t")}
    result = y;
% for _ in range(1 + wide):
    result.all = ${lib.fma}(result.all, ${lib.fma}(-x, result.all, 1), result.all);
% endfor
    ${avx512.replace_special("result", "y", zero="same", infinity="same", minus_infinity="same")}
    return result.all;
#else
    return 1 / x;
#endif
}
</%def>

## A reciprocal can overflow where the quotient does not, and scaling the operands takes as long as dividing them.
<%def name="div_estimate()">
${inline} ${T} div_estimate_${T}(${T} x, ${T} y)
{
    return x / y;
}
</%def>

## In float64 the polynomial would take longer than the division in `log`.
<%def name="log_estimate()">
${inline} ${T} log_estimate_${T}(${T} x)
{
% if not wide:
${if_estimates(on_zen=True)}\
    /* x = m 2^(n - k), where 3/4 <= m < 3/2 holds. The instructions take 0, infinity and subnormal numbers. */
    ${avx512.registers("t", "m", "n", "k")}
    t.all = x;
## 11 is: that interval, and NaN for a negative number.
    ${avx512.apply("m", "getmant", "t", 11)}
    ${avx512.apply("n", "getexp", "t")}
    ${avx512.apply("k", "getexp", "m")}
    const ${T} f = m.all - 1;
    return ${lib.fma}(${lib.log1p_series}(f), f, (n.all - k.all) * ${real(ln2)});
#endif
% endif
    return ${lib.log}(x);
}
</%def>

## The cheaper forms of a GPU are no cheaper here.
<%def name="same_as(name, other)">
${inline} ${T} ${name}_${T}(${T} x)
{
    return ${lib[other]}(x);
}
</%def>
<%def name="sqrt_flushed()">${same_as("sqrt_flushed", "sqrt_estimate")}</%def>
<%def name="rsqrt_flushed()">${same_as("rsqrt_flushed", "rsqrt_estimate")}</%def>
<%def name="reciprocal_flushed()">${same_as("reciprocal_flushed", "reciprocal_estimate")}</%def>
<%def name="log_flushed()">${same_as("log_flushed", "log_estimate")}</%def>
<%def name="log_of_rounded()">${same_as("log_of_rounded", "log_estimate")}</%def>
