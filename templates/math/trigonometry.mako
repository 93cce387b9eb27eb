## sin, cos and the inverse functions, for CPUs.

<%def name="sin()">
${inline} ${T} sin_${T}(${T} x)
{
    return ${lib.fabs}(x) < 1e-18f ? x : ${lib.turned_sin}(x, 0);
}
</%def>

<%def name="cos()">
${inline} ${T} cos_${T}(${T} x)
{
    return ${lib.turned_sin}(x, 1);
}
</%def>

## n has at most `turn_bits` bits, so its products with the parts of pi / 2 are exact even when they are not fused.
<%def name="turned_sin()">
/* sin(x + turns pi / 2), from x = n pi / 2 + r. */
${inline} ${T} turned_sin_${T}(${T} x, int turns)
{
    const ${T} rounder = ${real(rounder)}, size = ${lib.fabs}(x);
    const ${T} rounded = ${lib.fma}(x, ${real(1 / half_pi)}, rounder), n = rounded - rounder;
    ${I} quadrant = ${as_I}(rounded);
    ${T} r = x;
% for part in split(-half_pi, 4, fraction_bits + 1 - turn_bits):
    r = ${lib.fma}(n, ${part}, r);
% endfor
    const ${I} huge = size > ${real(1.5 * 2**turn_bits)};
    if (${any_lane("huge")}) {
        ${I} huge_quadrant;
        const ${T} huge_r = ${lib.reduce_huge}(x, &huge_quadrant);
        r = huge ? huge_r : r;
        quadrant = huge ? huge_quadrant : quadrant;
    }
    quadrant = (quadrant & 3) + turns;
    const ${T} z = r * r;
    const ${T} sine = ${lib.fma}(r * z, ${lib.sin_series}(z), r), cosine = ${lib.fma}(z, ${lib.cos_series}(z), 1);
    const ${T} y = (quadrant & 1) != 0 ? cosine : sine;
    return as_${T}(${as_I}(y) ^ ((quadrant & 2) << ${8 * size - 2}));
}
</%def>

## Payne and Hanek's method, in all lanes at once: the fraction of |x| / (2 pi), as a long product of integers. Their
## digits are so short that a sum of three products fits a lane. The window on the digits of 1 / (2 pi) starts after
## those that add whole turns, and is long enough for the x that comes closest to a multiple of pi / 2.
<%def name="reduce_huge()">
<%
    d, kept = 30 if wide else 14, 6
    mask, length, last = 2**d - 1, kept + 2, (bias + 1 - fraction_bits + d) // d
    window = ["(%s)(%d)" % (I, int(turns_per_radian * 2**(d * n)) & mask) for n in range(last + length)]
    converted = ("convert_%s({})" if lanes > 1 else "(%s)({})") % T
%>\
/* The r in x = quadrant pi / 2 + r, modulo whole turns, for a huge x. */
static __attribute__((noinline, cold)) ${T} reduce_huge_${T}(${T} x, ${I}* quadrant)
{
    const ${I} bits = ${as_I}(${lib.fabs}(x)), exponent = (bits >> ${fraction_bits}) - ${bias + fraction_bits - d};
    const ${I} m = bits - (((bits >> ${fraction_bits}) - 1) << ${fraction_bits}), e = exponent > 0 ? exponent : (${I})(0);
    /* |x| = (m << shift) 2^(${d} (start - 1)), and a0 to a2 are the digits of the first factor. */
    const ${I} start = e * ${2**16 // d + 1} >> 16, shift = e - start * ${d};
    const ${I} a0 = (m & ${mask}) << shift & ${mask}, a1 = m >> (${d} - shift) & ${mask}, a2 = m >> (${2 * d} - shift) & ${mask};
## Each bit of `start` moves the window by its value, which is quicker than reading a table lane by lane.
% for step in (1 << bit for bit in reversed(range(last.bit_length()))):
    const ${I} moves${step} = (start & ${step}) != 0;
% for n in range(min(length + step - 1, len(window) - step)):
    const ${I} w${step}_${n} = moves${step} ? ${window[n + step]} : ${window[n]};
<% window[n] = "w%d_%d" % (step, n) %>\
% endfor
% endfor
    /* Carries round to nearest. A small fraction then has leading zeros whatever its sign, and nothing cancels. */
    ${I} sum, carry = (${I})(0);
% for n in reversed(range(kept)):
<% place = d if n else d - 2 %>\
    sum = a0 * ${window[n]} + a1 * ${window[n + 1]} + a2 * ${window[n + 2]} + carry;
    carry = (sum + ${2**(place - 1)}) >> ${place};
    const ${I} f${n} = sum - (carry << ${place});
% endfor
    ${T} fraction = x - x;  /* NaN for an infinity. */
% for n in reversed(range(0, kept, 2)):
    fraction = fraction * ${real(2.0**(-2 * d))} + ${converted.format("f%d * %d + f%d" % (n, 2**d, n + 1))};
% endfor
    const ${T} r = fraction * ${real(4 * half_pi / 2**(2 * d))};
    *quadrant = x < 0 ? -carry : carry;
    return x < 0 ? -r : r;
}
</%def>

<%def name="asin_folded()">
/* asin(size) up to 1/2, and acos(size) / 2 above. */
${inline} ${T} asin_folded_${T}(${T} size)
{
    const ${T} z = size > 0.5f ? 0.5f - 0.5f * size : size * size;
    const ${T} r = size > 0.5f ? ${lib.sqrt}(z) : size;
    return ${lib.fma}(r * z, ${lib.asin_series}(z), r);
}
</%def>

<%def name="asin()">
${static} ${T} asin_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x), angle = ${lib.asin_folded}(size);
    return ${lib.copysign}(size > 0.5f ? ${real(half_pi)} - 2 * angle : angle, x);
}
</%def>

<%def name="acos()">
${static} ${T} acos_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x), angle = ${lib.asin_folded}(size);
    const ${T} outer = x < 0 ? ${real(2 * half_pi)} - 2 * angle : 2 * angle;
    return size > 0.5f ? outer : ${real(half_pi)} - ${lib.copysign}(angle, x);
}
</%def>

<%def name="atan()">
${inline} ${T} atan_${T}(${T} x)
{
    return ${lib.atan2}(x, 1);
}
</%def>

<%def name="atan2()">
${static} ${T} atan2_${T}(${T} y, ${T} x)
{
    const ${T} rise = ${lib.fabs}(y), run = ${lib.fabs}(x);
    const ${I} steep = rise > run;
    ${T} r = (steep ? run : rise) / (steep ? rise : run);
    /* Two zeros lie on the axis, and two infinities on the diagonal. */
    r = rise == run ? (rise == 0 ? rise : ${real(1)}) : r;
    const ${T} z = r * r;
    ${T} angle = ${lib.fma}(r * z, ${lib.atan_series}(z), r);
    angle = steep ? ${real(half_pi)} - angle : angle;
    angle = ${as_I}(x) < 0 ? ${real(2 * half_pi)} - angle : angle;
    return ${lib.copysign}(angle, y);
}
</%def>
