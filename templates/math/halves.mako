## float16 and bfloat16 in memory, as their bits. Nothing here needs a header, a runtime library or an extension.
<% as_float, as_int = dialect.int_as_float, dialect.float_as_int %>\
% if "bfloat16" in halves:
typedef ushort bf16;
INLINE float widen_bf16(bf16 bits) { return ${as_float}((int)((uint)bits << 16)); }
% endif
% if "float16" in halves:
typedef ushort f16;
% if dialect.half_conversion == "vload_half":
INLINE float widen_f16(f16 bits) { return vload_half(0, (const half*)&bits); }
% else:
% if dialect.half_conversion == "instruction":
#if defined(__F16C__) || defined(__aarch64__)
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
INLINE float widen_f16(f16 bits) { return (float)__builtin_astype(bits, half); }
#else
% endif
INLINE float widen_f16(f16 bits)
{
    const int size = bits & 0x7fff, sign = (int)((uint)(bits & 0x8000) << 16);
    const int subnormal = ${as_int}((float)size * 5.9604644775390625e-8f);
    const int normal = (size << 13) + (size < 0x7c00 ? 0x38000000 : 0x70000000);
    return ${as_float}(sign | (size < 0x400 ? subnormal : normal));
}
% if dialect.half_conversion == "instruction":
#endif
% endif
% endif
% endif
