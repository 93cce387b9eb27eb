## erfc and its relatives, and the exponentials that they need, for every device. So nothing here casts bits.

## Rounding x log2(e) would cost a hundred ulp far out, so the product is kept in two parts.
<%def name="exp_of_parts()">
<% scale_high, scale_low = split(1 / ln2, 2, 30 if wide else 8) %>
/* e^(high + low), for a `high` of at most ${22 if wide else 16} bits, and a small `low`. */
INLINE ${T} exp_of_parts_${T}(${T} high, ${T} low)
{
    const ${T} head = high * ${scale_high}, tail = ${lib.fma}(high, ${scale_low}, low * ${real(1 / ln2)});
    const ${T} t = head + tail, lost = (head - t) + tail;
    return ${lib.exp2}(t) * ${lib.fma}(lost, ${real(ln2)}, 1);
}
</%def>

<%def name="precise_exp()">
INLINE ${T} precise_exp_${T}(${T} x)
{
    x = x < -1000 ? ${real(-1000)} : x > 1000 ? ${real(1000)} : x;
    const ${T} high = ${lib.rint}(x);
    return ${lib.exp_of_parts}(high, x - high);
}
</%def>

<%def name="gaussian()">
<% beyond = 40 if wide else 15 %>
/* e^(rate size^2), for a rate of 1, -1 or -1/2. */
INLINE ${T} gaussian_${T}(${T} size, ${S} rate)
{
    size = size > ${beyond} ? ${real(beyond)} : size;
    const ${T} high = ${lib.rint}(16 * size) * 0.0625f;
    return ${lib.exp_of_parts}(rate * high * high, rate * (size - high) * (size + high));
}
</%def>

<%def name="inverse_erfcx()">
/* 1 / (e^(size^2) erfc(size)), which is nearly a straight line from 1. */
INLINE ${T} inverse_erfcx_${T}(${T} size)
{
    return ${lib.fma}(size, ${lib.erfcx_series}(1 - 6 / (size + 3)), 1);
}
</%def>

<%def name="erfc()">
${inline} ${T} erfc_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x), tail = ${lib.gaussian}(size, -1) / ${lib.inverse_erfcx}(size);
    return x < 0 ? 2 - tail : tail;
}
</%def>

<%def name="erfcx()">
${inline} ${T} erfcx_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x), y = 1 / ${lib.inverse_erfcx}(size);
    if (${any_lane("x < 0")})
        return x < 0 ? 2 * ${lib.gaussian}(size, 1) - y : y;
    return y;
}
</%def>

<%def name="ndtr()">
${inline} ${T} ndtr_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x);
    const ${T} tail = ${lib.gaussian}(size, -0.5f) / (2 * ${lib.inverse_erfcx}(size * ${real(0.5**0.5)}));
    return x < 0 ? tail : 1 - tail;
}
</%def>

<%def name="log_ndtr()">
${static} ${T} log_ndtr_${T}(${T} x)
{
    /* The lower tail is e^(-x^2 / 2) / divisor. Where x^2 overflows, so may the divisor. */
    const ${T} size = ${lib.fabs}(x), divisor = 2 * ${lib.inverse_erfcx}(size * ${real(0.5**0.5)});
    const ${T} y = ${lib.log1p}(x < 0 ? divisor - 1 : -${lib.gaussian}(size, -0.5f) / divisor);
    return x < 0 ? -0.5f * x * x - y : y;
}
</%def>
