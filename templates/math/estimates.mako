## Roots, quotients and logarithms that may be a few ulp off, for CPUs. math/gpu_estimates.mako has the same for GPUs.
##
## AVX-512 estimates a root or a reciprocal to 14 bits over the whole range, and Newton's method doubles the bits with
## each step. Other instruction sets keep the divider: their estimates lose subnormal numbers, and guarding against
## that costs what they save. Zen's divider is so quick that only `rsqrt`, which would use it twice, gains there.

<%def name="if_estimates(on_zen=False)">\
#if defined(__AVX512DQ__) && defined(__AVX512VL__)${"" if on_zen else " && !defined(__znver4__) && !defined(__znver5__)"}
</%def>

## y estimates 1 / sqrt(x), and `root` estimates sqrt(x). One step is left to the caller.
<%def name="inverse_root()">\
    ${avx512.registers("t", "y")}
    t.all = x;
    ${avx512.apply("y", "rsqrt14", "t")}
% if wide:
    y.all = ${lib.fma}(0.5f * y.all, ${lib.fma}(-(x * y.all), y.all, 1), y.all);
% endif
    const ${T} root = x * y.all;
</%def>

## A `_bare` root gives NaN at 0 and at infinity. This one is the same, with `special` there: "same" or "zero".
<%def name="guarded_root(name, bare, special, on_zen=False)">
${inline} ${T} ${name}_${T}(${T} x)
{
${if_estimates(on_zen)}\
    ${avx512.registers("t", "result")}
    t.all = x;
    result.all = ${lib[bare]}(x);
    ${avx512.replace_special("result", "t", zero=special, infinity=special)}
    return result.all;
#else
    return ${lib[bare]}(x);
#endif
}
</%def>

<%def name="sqrt_estimate()">${guarded_root("sqrt_estimate", "sqrt_bare", "same")}</%def>
<%def name="twice_sqrt()">${guarded_root("twice_sqrt", "twice_sqrt_bare", "same")}</%def>
<%def name="rsqrt_estimate()">${guarded_root("rsqrt_estimate", "rsqrt_bare", "zero", on_zen=True)}</%def>
<%def name="twice_rsqrt()">${guarded_root("twice_rsqrt", "twice_rsqrt_bare", "zero", on_zen=True)}</%def>

## A root without its guard. `estimate` is the value that the step refines. Twice the root takes one product less.
<%def name="bare_root(name, estimate, otherwise, is_twice=False, on_zen=False)">
${inline} ${T} ${name}_${T}(${T} x)
{
${if_estimates(on_zen)}\
${inverse_root()}\
% if is_twice:
    return ${estimate} * ${lib.fma}(-root, y.all, 3);
% else:
    return ${lib.fma}(0.5f * ${estimate}, ${lib.fma}(-root, y.all, 1), ${estimate});
% endif
#else
    return ${"2 * " * is_twice}(${otherwise});
#endif
}
</%def>

<%def name="sqrt_bare()">${bare_root("sqrt_bare", "root", f"{lib.sqrt}(x)")}</%def>
<%def name="twice_sqrt_bare()">${bare_root("twice_sqrt_bare", "root", f"{lib.sqrt}(x)", is_twice=True)}</%def>
<%def name="bare_inverse_root(name, is_twice)">\
${bare_root(name, "y.all", f"x == 0 ? {real(0)} : {lib.rsqrt}(x)", is_twice, on_zen=True)}\
</%def>
<%def name="rsqrt_bare()">${bare_inverse_root("rsqrt_bare", False)}</%def>
<%def name="twice_rsqrt_bare()">${bare_inverse_root("twice_rsqrt_bare", True)}</%def>

<%def name="reciprocal_steps(name, is_guarded)">
${inline} ${T} ${name}_${T}(${T} x)
{
${if_estimates()}\
    ${avx512.registers("t", "y", "result")}
    t.all = x;
    ${avx512.apply("y", "rcp14", "t")}
    result = y;
% for _ in range(1 + wide):
    result.all = ${lib.fma}(result.all, ${lib.fma}(-x, result.all, 1), result.all);
% endfor
% if is_guarded:
    ${avx512.replace_special("result", "y", zero="same", infinity="same", minus_infinity="same")}
% endif
    return result.all;
#else
    return 1 / x;
#endif
}
</%def>

<%def name="reciprocal_estimate()">${reciprocal_steps("reciprocal_estimate", True)}</%def>
<%def name="reciprocal_bare()">${reciprocal_steps("reciprocal_bare", False)}</%def>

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
