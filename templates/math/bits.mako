## Functions of the bits of integers, for every device.

## clang picks the best that the processor has: an instruction for whole vectors, or a table in a register.
<%def name="popcount()">
INLINE ${T} popcount_${T}(${T} x)
{
% if not dialect.has_math_builtins:
    return __builtin_elementwise_popcount(x);
% elif dialect.is_nvidia_only:
    return __popcll(x);
% else:
    return popcount(x);
% endif
}
</%def>
