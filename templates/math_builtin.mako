## A math function on a GPU: the language's own, under our name.
<%
    arguments = {"fma": "abc", "atan2": "yx", "fmod": "xy", "pow": "xy"}.get(function, "x")
    builtin = function.removesuffix("_nonpositive")
    suffix = "f" if dialect == "cuda" and not wide else ""
%>\
INLINE ${T} ${function}_${T}(${", ".join(f"{T} {argument}" for argument in arguments)})
{
## Without __CUDA_ARCH__ the reader is a host compiler, which has only <math.h>.
% if dialect == "cuda" and builtin == "exp2" and not wide:
#ifdef __CUDA_ARCH__
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
#else
    return exp2f(x);
#endif
% elif dialect == "cuda" and builtin == "rsqrt":
#ifdef __CUDA_ARCH__
    return rsqrt${suffix}(x);
#else
    return 1 / sqrt${suffix}(x);
#endif
% else:
    return ${builtin}${suffix}(${", ".join(arguments)});
% endif
}
