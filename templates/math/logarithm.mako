## log and the functions built on it, for CPUs.

<%def name="split_exponent()">
/* The m between sqrt(1/2) and sqrt(2) for which |x| = m 2^exponent. */
${inline} ${T} split_exponent_${T}(${T} x, ${T}* exponent)
{
    const ${T} size = ${lib.fabs}(x), rounder = ${real(rounder)};
    const ${I} subnormal = size < ${real(2.0 ** (1 - bias))};
    const ${I} bits = ${as_I}(subnormal ? size * ${real(2**fraction_bits)} : size);
    const ${I} n = (bits - ${bits(0.5**0.5)}) >> ${fraction_bits};
## Before AVX-512, x86 cannot convert a vector of 64-bit integers.
    *exponent = as_${T}(${as_I}(rounder) + n) - (subnormal ? rounder + ${fraction_bits} : rounder);
    return as_${T}(bits - (n << ${fraction_bits}));
}
</%def>

<%def name="log()">
<% ln2_high, ln2_low = split(ln2, 2, fraction_bits - 10) %>
${inline} ${T} log_${T}(${T} x)
{
    /* log(1 + f) = 2 atanh(s) with s = f / (2 + f). Writing 2 s as f - s f keeps the leading term exact. */
    ${T} n;
    const ${T} f = ${lib.split_exponent}(x, &n) - 1, s = f / (2 + f), z = s * s;
    ${T} y = ${lib.fma}(s, ${lib.fma}(z, ${lib.log_series}(z), -f), n * ${ln2_low}) + f;
    y = ${lib.fma}(n, ${ln2_high}, y);
    y = x < INFINITY ? y : x;
    y = x == 0 ? -INFINITY : y;
    return x < 0 ? NAN : y;
}
</%def>

<%def name="log1p()">
${inline} ${T} log1p_${T}(${T} x)
{
    /* The quotient restores what rounding 1 + x lost. */
    const ${T} u = 1 + x, y = ${lib.log}(u);
    return u == 1 ? x : ${lib.fabs}(y) < 40 ? y + (x - (u - 1)) / u : y;
}
</%def>

<%def name="pow()">
<% scale_high, scale_low = split(2 / ln2, 2, (fraction_bits + 1) // 2) %>
${static} ${T} pow_${T}(${T} x, ${T} y)
{
    /* log2|x| = high + low, with digits to spare because y multiplies its error. s is as in log. */
    ${T} n;
    const ${T} f = ${lib.split_exponent}(x, &n) - 1, inverse = 1 / (2 + f), s = f * inverse, z = s * s;
    const ${T} f_high = ${lib.upper_bits}(f), s_high = ${lib.upper_bits}(s);
    const ${T} s_low = (((f - 2 * s_high) - s_high * f_high) - s_high * (f - f_high)) * inverse;
    const ${T} rest = ${lib.fma}((s_high + s_low) * z, ${lib.log_series}(z), 2 * s_low);
    const ${T} head = s_high * ${scale_high}, tail = ${lib.fma}(rest, ${real(1 / ln2)}, s_high * ${scale_low});
    const ${T} high = ${lib.upper_bits}(n + head + tail), low = ((n - high) + head) + tail;

    /* y log2|x| = t + lost. Beyond the clamp every y is even and gives 0, 1 or infinity. */
    y = ${lib.clamp}(y, -1e30f, 1e30f);
    const ${T} size = ${lib.fabs}(x), y_high = ${lib.upper_bits}(y);
    const ${T} exact = y_high * high, inexact = ${lib.fma}(y - y_high, high, y * low);
    const ${T} t = (size > 0) & (size < INFINITY) ? exact + inexact : y * (size == 0 ? -INFINITY : size);
    const ${T} lost = ${lib.fabs}(t) < 2000 ? (exact - t) + inexact : ${real(0)};

    /* A t that was rounded up to ${bias + 1} must not overflow, and exp2 gives no subnormal result. */
    const ${T} spare = t > 64 ? (${T})1 : t < -64 ? (${T})-64 : (${T})0;
    const ${T} rest_of_power = t < -64 ? ${real(2**-64)} : 1 + spare;
    ${T} power = ${lib.exp2}(t - spare) * (${lib.fma}(lost, ${real(ln2)}, 1) * rest_of_power);

    const ${I} whole = ${lib.rint}(y) == y, odd = whole & (${lib.rint}(0.5f * y) != 0.5f * y);
    power = odd ? ${lib.copysign}(power, x) : power;
    power = (x < 0) & (size < INFINITY) & !whole ? NAN : power;
    return (x == 1) | (y == 0) ? ${real(1)} : power;
}
</%def>
