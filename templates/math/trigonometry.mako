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

<%def name="reduce_huge()">
static __attribute__((noinline, cold)) ${T} reduce_huge_${T}(${T} x, ${I}* quadrant)
{
    union { ${T} all; ${S} lane[${lanes}]; } r = {x};
    union { ${I} all; ${"i64" if wide else "int"} lane[${lanes}]; } n;
    for (int k = 0; k < ${lanes}; k++) {
        int lane_quadrant = 0;
        if (${scalar_lib.fabs}(r.lane[k]) > ${real(1.5 * 2**turn_bits)})
            r.lane[k] = ${scalar_lib.reduce_lane}(r.lane[k], &lane_quadrant);
        n.lane[k] = lane_quadrant;
    }
    *quadrant = n.all;
    return r.all;
}
</%def>

## Payne and Hanek's method. The window of 2 / pi starts at the digit that adds 2 to the product: earlier ones add
## whole turns. It is long enough for the x that comes closest to a multiple of pi / 2.
<%def name="reduce_lane()">
/* The r in x = quadrant pi / 2 + r, modulo whole turns, for a huge x. */
${static} ${T} reduce_lane_${T}(${T} x, int* quadrant)
{
    if (${lib.fabs}(x) == INFINITY)
        return NAN;
    const ${I} bits = ${as_I}(${lib.fabs}(x)), exponent = bits >> ${fraction_bits};
    const ulong digits = bits - ((exponent - 1) << ${fraction_bits});
    const int start = exponent - ${bias + fraction_bits - 30};
    /* high and low collect the leading bits of x 2 / pi modulo 4, a byte at a time from the right. */
    ulong carry = 0, high = 0, low = 0;
    for (int k = start / 8 + ${3 * size - 1}; k >= start / 8; k--) {
        const uint pair = ${lib.two_over_pi}[k] << 8 | ${lib.two_over_pi}[k + 1];
        carry = (carry >> 8) + digits * (pair >> (8 - start % 8) & 255);
        low = low >> 8 | high << 56;
        high = high >> 8 | carry << 56;
    }
    const int nearest = ((high >> 61) + 1) >> 1;
    const ${T} fraction = (${T})(i64)(high << 2) + (${T})(i64)(low >> 1) * ${real(2.0**-61)};
    const ${T} r = fraction * ${real(half_pi / 2**64)};
    *quadrant = x < 0 ? -nearest : nearest;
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
