## The activation of a network's layer on a GPU. NVIDIA's one instruction keeps NaN too, and turns -0 into 0.
<%def name="relu()">
INLINE ${T} relu_${T}(${T} x)
{
% if dialect.is_nvidia_only:
#if __CUDA_ARCH__ >= 800
    float y;
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(y) : "f"(x));
    return y;
#endif
% endif
    return x < 0 ? 0 : x;
}
</%def>
