## C's exact fmod, for CPUs.

<%def name="fmod()">
${inline} ${T} fmod_${T}(${T} x, ${T} y)
{
    /* Exact while the quotient is short and no product overflows or underflows. q may be one too large. */
    const ${T} a = ${lib.fabs}(x), b = ${lib.fabs}(y), q = ${lib.floor}(a / b), b_high = ${lib.upper_bits}(b);
    ${T} r = (a - q * b_high) - q * (b - b_high);
    r = r < 0 ? r + b : r;
    const ${I} in_range = (b > ${real(2.0 ** (fraction_bits + 1 - bias))}) & (a + b < ${real(2.0**bias)});
    const ${I} hard = !(in_range & (q < ${2 ** ((fraction_bits + 1) // 2)}));
    if (${any_lane("hard")})
        r = ${lib.fmod_slow}(a, b);
    return ${lib.copysign}(r, x);
}
</%def>

<%def name="fmod_slow()">
static __attribute__((noinline, cold)) ${T} fmod_slow_${T}(${T} a, ${T} b)
{
    union { ${T} all; ${S} lane[${lanes}]; } r = {a}, divisor = {b};
    for (int k = 0; k < ${lanes}; k++)
        r.lane[k] = ${scalar_lib.fmod_lane}(r.lane[k], divisor.lane[k]);
    return r.all;
}
</%def>

<%def name="fmod_lane()">
<% step = 63 - fraction_bits %>
/* Long division of the digits of a by those of b, neither of them negative. */
${static} ${T} fmod_lane_${T}(${T} a, ${T} b)
{
    if (!(a < INFINITY && b > 0))
        return NAN;
    if (a < b)
        return a;
    const ${T} normal = ${real(2.0 ** (1 - bias))};
    const ${I} a_exponent = a < normal ? 1 : ${as_I}(a) >> ${fraction_bits};
    const ${I} b_exponent = b < normal ? 1 : ${as_I}(b) >> ${fraction_bits};
    const ulong divisor = ${as_I}(b) - ((b_exponent - 1) << ${fraction_bits});
    ulong r = (${as_I}(a) - ((a_exponent - 1) << ${fraction_bits})) % divisor;
    for (int left = a_exponent - b_exponent; left > 0; left -= ${step})
        r = (r << (left < ${step} ? left : ${step})) % divisor;
    return (${T})(i64)r * ${real(2.0**-fraction_bits)} * as_${T}(b_exponent << ${fraction_bits});
}
</%def>
