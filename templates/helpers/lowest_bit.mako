/* The position of the lowest bit that is set. */
INLINE int lowest_bit(uint bits)
{
% if dialect.has_math_builtins:
    return (${dialect.float_as_int}((float)(bits & -bits)) >> 23) - 127;
% else:
    return __builtin_ctz(bits);
% endif
}
