## sin, cos and the inverse functions, for CPUs.

<%def name="sin()">
INLINE ${T} sin_${T}(${T} x)
{
    return fabs_${T}(x) < 1e-18f ? x : turned_sin_${T}(x, 0);
}
</%def>

<%def name="cos()">
INLINE ${T} cos_${T}(${T} x)
{
    return turned_sin_${T}(x, 1);
}
</%def>

## n has at most `turn_bits` bits, so its products with the pieces of pi / 2 are exact even when they are not fused.
<%def name="turned_sin()">
/* sin(x + turns pi / 2), from x = n pi / 2 + r. */
INLINE ${T} turned_sin_${T}(${T} x, int turns)
{
    const ${T} rounder = ${real(rounder)}, size = fabs_${T}(x);
    const ${T} rounded = fma_${T}(x, ${real(1 / half_pi)}, rounder), n = rounded - rounder;
    ${I} quadrant = ${as_I}(rounded);
    ${T} r = x;
% for piece in pieces(-half_pi, 4, fraction_bits + 1 - turn_bits):
    r = fma_${T}(n, ${piece}, r);
% endfor
    const ${I} huge = size > ${real(1.5 * 2**turn_bits)};
    if (${any_lane("huge")}) {
        ${I} huge_quadrant;
        const ${T} huge_r = reduce_huge_${T}(x, &huge_quadrant);
        r = huge ? huge_r : r;
        quadrant = huge ? huge_quadrant : quadrant;
    }
    quadrant = (quadrant & 3) + turns;
    const ${T} z = r * r;
    const ${T} sine = fma_${T}(r * z, sin_series_${T}(z), r), cosine = fma_${T}(z, cos_series_${T}(z), 1);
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
        if (fabs_${S}(r.lane[k]) > ${real(1.5 * 2**turn_bits)})
            r.lane[k] = reduce_lane_${S}(r.lane[k], &lane_quadrant);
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
static ${T} reduce_lane_${T}(${T} x, int* quadrant)
{
    if (fabs_${T}(x) == INFINITY)
        return NAN;
    const ${I} bits = ${as_I}(fabs_${T}(x)), exponent = bits >> ${fraction_bits};
    const ulong digits = bits - ((exponent - 1) << ${fraction_bits});
    const int start = exponent - ${bias + fraction_bits - 30};
    /* high and low collect the leading bits of x 2 / pi modulo 4, a byte at a time from the right. */
    ulong carry = 0, high = 0, low = 0;
    for (int k = start / 8 + ${3 * size - 1}; k >= start / 8; k--) {
        const uint pair = two_over_pi_${T}[k] << 8 | two_over_pi_${T}[k + 1];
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
INLINE ${T} asin_folded_${T}(${T} size)
{
    const ${T} z = size > 0.5f ? 0.5f - 0.5f * size : size * size;
    const ${T} r = size > 0.5f ? sqrt_${T}(z) : size;
    return fma_${T}(r * z, asin_series_${T}(z), r);
}
</%def>

<%def name="asin()">
static ${T} asin_${T}(${T} x)
{
    const ${T} size = fabs_${T}(x), angle = asin_folded_${T}(size);
    return copysign_${T}(size > 0.5f ? ${real(half_pi)} - 2 * angle : angle, x);
}
</%def>

<%def name="acos()">
static ${T} acos_${T}(${T} x)
{
    const ${T} size = fabs_${T}(x), angle = asin_folded_${T}(size);
    const ${T} outer = x < 0 ? ${real(2 * half_pi)} - 2 * angle : 2 * angle;
    return size > 0.5f ? outer : ${real(half_pi)} - copysign_${T}(angle, x);
}
</%def>

<%def name="atan()">
INLINE ${T} atan_${T}(${T} x)
{
    return atan2_${T}(x, 1);
}
</%def>

<%def name="atan2()">
static ${T} atan2_${T}(${T} y, ${T} x)
{
    const ${T} rise = fabs_${T}(y), run = fabs_${T}(x);
    const ${I} steep = rise > run;
    ${T} r = (steep ? run : rise) / (steep ? rise : run);
    /* Two zeros lie on the axis, and two infinities on the diagonal. */
    r = rise == run ? (rise == 0 ? rise : ${real(1)}) : r;
    const ${T} z = r * r;
    ${T} angle = fma_${T}(r * z, atan_series_${T}(z), r);
    angle = steep ? ${real(half_pi)} - angle : angle;
    angle = ${as_I}(x) < 0 ? ${real(2 * half_pi)} - angle : angle;
    return copysign_${T}(angle, y);
}
</%def>
