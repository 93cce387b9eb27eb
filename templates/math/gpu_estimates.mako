## Roots, quotients, logarithms and exp2 by a GPU's special-function unit, which is good to an ulp or two in float32.
##
## The unit takes a subnormal argument or result for zero. A `_flushed` function is the bare instruction, and the others
## scale their argument around it. OpenCL sets no bound on the error of `native_` functions, so a GPU of another maker
## gets the standard ones, as float64 does.

## The body of a function of x, given its name in PTX, among clang's built-ins for AMD, and in OpenCL after `native_`.
<%def name="instruction(ptx, amd, intel, standard)">\
<% nvidia = f'    float y;\n    {dialect.asm_keyword}("{ptx}.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));\n    return y;' %>\
% if wide or lanes > 1:
    return ${standard};
% elif dialect.is_nvidia_only:
${nvidia}
% else:
#if defined(NVIDIA_GPU)
${nvidia}
#elif defined(AMD_GPU)
    return __builtin_amdgcn_${amd}f(x);
#elif defined(INTEL_GPU)
    return native_${intel}(x);
#else
    return ${standard};
#endif
% endif
</%def>

<%def name="exp2()">
${inline} ${T} exp2_${T}(${T} x)
{
${instruction("ex2", "exp2", "exp2", "exp2(x)")}\
}
</%def>

<%def name="exp2_nonpositive()">
${inline} ${T} exp2_nonpositive_${T}(${T} x)
{
    return ${lib.exp2}(x);
}
</%def>

<%def name="sqrt_flushed()">
${inline} ${T} sqrt_flushed_${T}(${T} x)
{
${instruction("sqrt", "sqrt", "sqrt", "sqrt(x)")}\
}
</%def>

<%def name="rsqrt_flushed()">
${inline} ${T} rsqrt_flushed_${T}(${T} x)
{
${instruction("rsqrt", "rsq", "rsqrt", "rsqrt(x)")}\
}
</%def>

<%def name="reciprocal_flushed()">
${inline} ${T} reciprocal_flushed_${T}(${T} x)
{
${instruction("rcp", "rcp", "recip", "1 / x")}\
}
</%def>

<%def name="log2_flushed()">
${inline} ${T} log2_flushed_${T}(${T} x)
{
${instruction("lg2", "log", "log2", "log2(x)")}\
}
</%def>

<%def name="log_flushed()">
/* From 1/2 to 2 the error is absolute, like that of a rounded argument. */
${inline} ${T} log_flushed_${T}(${T} x)
{
    return ${"log(x)" if wide else f"{lib.log2_flushed}(x) * {real(ln2)}"};
}
</%def>

<%def name="sqrt_estimate()">
${inline} ${T} sqrt_estimate_${T}(${T} x)
{
% if wide:
    return ${lib.sqrt_flushed}(x);
% else:
    const ${T} y = ${lib.sqrt_flushed}(x < ${real(2**-126)} ? x * ${real(2**24)} : x);
    return x < ${real(2**-126)} ? y * ${real(2**-12)} : y;
% endif
}
</%def>

<%def name="rsqrt_estimate()">
/* 0 at 0, like the operation. */
${inline} ${T} rsqrt_estimate_${T}(${T} x)
{
% if wide:
    return x == 0 ? ${real(0)} : ${lib.rsqrt_flushed}(x);
% else:
    const ${T} y = ${lib.rsqrt_flushed}(x < ${real(2**-126)} ? x * ${real(2**24)} : x);
    return x == 0 ? ${real(0)} : x < ${real(2**-126)} ? y * ${real(2**12)} : y;
% endif
}
</%def>

<%def name="div_estimate()">
${inline} ${T} div_estimate_${T}(${T} x, ${T} y)
{
% if wide:
    return x / y;
% else:
    const ${T} size = ${lib.fabs}(y);
    const ${T} scale = size < ${real(2**-126)} ? ${real(2**24)} : size > ${real(2**126)} ? (${T})0.25f : (${T})1;
    return (x * scale) * ${lib.reciprocal_flushed}(y * scale);
% endif
}
</%def>

<%def name="reciprocal_estimate()">
${inline} ${T} reciprocal_estimate_${T}(${T} x)
{
    return ${lib.div_estimate}(1, x);
}
</%def>

## The instruction cannot keep the relative error of a result near 0.
<%def name="log_estimate()">
${inline} ${T} log_estimate_${T}(${T} x)
{
    return ${lib.log}(x);
}
</%def>

<%def name="log_of_rounded()">
${inline} ${T} log_of_rounded_${T}(${T} x)
{
% if wide:
    return ${lib.log_flushed}(x);
% else:
    const ${T} y = ${lib.log_flushed}(x < ${real(2**-126)} ? x * ${real(2**24)} : x);
    return x < ${real(2**-126)} ? y - ${real(24 * ln2)} : y;
% endif
}
</%def>
