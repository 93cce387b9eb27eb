## Bessel functions, for every device. So nothing here casts bits.
## Near 0, each is a polynomial in x^2, with a logarithm and a pole for Y and K. Further out, it is a polynomial in 1 / x
## or in its root, times an exponential or a wave over sqrt(x). A branch runs only if some lane needs it.
<%!
    import math
%>

## I or J of order n near 0, given z = x^2.
<%def name="regular(family, n)">\
% if n:
x * ${lib.fma}(z, ${lib["near_%s1_series" % family]}(z), 0.5f)\
% else:
${lib.fma}(z, ${lib["near_%s0_series" % family]}(z), 1)\
% endif
</%def>

<%def name="modified_first_kind(n, is_scaled)">
${static} ${T} bessel_i${n}${"e" * is_scaled}_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x), z = x * x;
    ${T} y = ${regular("i", n)};
% if is_scaled:
    y *= ${lib.precise_exp}(-size);
% endif
    if (${any_lane("size > 8")}) {
        ${T} far = ${lib["far_i%d_series" % n]}(16 / size - 1) / ${lib.sqrt}(size);
% if not is_scaled:
        /* e^size alone would overflow before the result does. */
        far = far * ${real(math.exp(5))} * ${lib.precise_exp}(size - 5);
% endif
        y = size > 8 ? ${"x < 0 ? -far : far" if n else "far"} : y;
    }
    return y;
}
</%def>

<%def name="modified_second_kind(n, is_scaled)">
${static} ${T} bessel_k${n}${"e" * is_scaled}_${T}(${T} x)
{
    const ${T} root = ${lib.sqrt}(x);
    ${T} y = ${lib["far_k%d_series" % n]}(2 / root - 1) / root;
% if not is_scaled:
    y *= ${lib.precise_exp}(-x);
% endif
    if (${any_lane("x < 1")}) {
        const ${T} z = x * x, singular = ${lib.log}(x) * (${regular("i", n)});
% if n:
        ${T} close = x == 0 ? (${T})INFINITY : 1 / x + ${lib.fma}(x, ${lib.near_k1_series}(z), singular);
% else:
        ${T} close = ${lib.near_k0_series}(z) - singular;
% endif
% if is_scaled:
        close *= ${lib.precise_exp}(x);
% endif
        y = x < 1 ? close : y;
    }
    return y;
}
</%def>

## J + i Y is a slowly varying factor times e^(i size). The phase of that factor is never added to the angle, where it
## would be rounded away.
<%def name="wave(family, n)">\
    if (${any_lane("size > 2")}) {
        const ${T} w = 4 / size - 1, a = ${lib["real_h%d_series" % n]}(w), b = ${lib["imag_h%d_series" % n]}(w);
        const ${T} sine = ${lib.sin}(size), cosine = ${lib.cos}(size);
        const ${T} far = (${"a * cosine - b * sine" if family == "j" else "a * sine + b * cosine"}) / ${lib.sqrt}(size);
        y = size > 2 ? ${"x < 0 ? -far : far" if family == "j" and n else "far"} : y;
    }
    return y;
</%def>

<%def name="first_kind(n)">
${static} ${T} bessel_j${n}_${T}(${T} x)
{
    const ${T} size = ${lib.fabs}(x), z = x * x;
    ${T} y = ${regular("j", n)};
${wave("j", n)}\
}
</%def>

<%def name="second_kind(n)">
${static} ${T} bessel_y${n}_${T}(${T} x)
{
    const ${T} size = x;
    ${T} y = x;
    if (${any_lane("x <= 2")}) {
        const ${T} z = x * x, singular = ${real(2 / math.pi)} * ${lib.log}(x) * (${regular("j", n)});
% if n:
        y = x == 0 ? (${T})-INFINITY : ${lib.fma}(x, ${lib.near_y1_series}(z), singular) - ${real(2 / math.pi)} / x;
% else:
        y = ${lib.near_y0_series}(z) + singular;
% endif
    }
${wave("y", n)}\
}
</%def>

## The higher orders, which only derivatives need: Taylor's series near 0, and further out the recurrence from orders 0
## and 1. That loses digits once the order is well above x, but such a term is a small part of its derivative.
<%def name="any_order(family, scaled='')">
<% edge, terms, sign = (2, 12 if wide else 7, "-") if family == "j" else (8, 22 if wide else 14, "") %>
/* The order is whole, and the same in every lane. */
${static} ${T} bessel_${family}v${scaled}_${T}(${T} order, ${T} x)
{
    const ${S} n = order${".s0" * (lanes > 1)};
    const ${T} size = ${lib.fabs}(x), z = ${sign}0.25f * x * x;
    ${T} y = ${real(1)};
% for k in range(terms, 0, -1):
    y = ${lib.fma}(y, z * (1 / (${k} * (n + ${k}))), 1);
% endfor
    for (int k = 1; k <= (int)n; k++)
        y *= x * (0.5f / (${S})k);
% if scaled:
    y *= ${lib.precise_exp}(-size);
% endif
    if (${any_lane("size > %d" % edge)}) {
        const ${T} step = 2 / x;
        ${T} below = ${lib["bessel_%s0%s" % (family, scaled)]}(x), far = ${lib["bessel_%s1%s" % (family, scaled)]}(x);
        for (int k = 1; k < (int)n; k++) {
            const ${T} above = ${sign}(below - (${S})k * step * far);
            below = far;
            far = above;
        }
        y = size > ${edge} ? far : y;
    }
    return y;
}
</%def>

<%def name="bessel_i0()">${modified_first_kind(0, False)}</%def>
<%def name="bessel_i1()">${modified_first_kind(1, False)}</%def>
<%def name="bessel_iv()">${any_order("i")}</%def>
<%def name="bessel_i0e()">${modified_first_kind(0, True)}</%def>
<%def name="bessel_i1e()">${modified_first_kind(1, True)}</%def>
<%def name="bessel_ive()">${any_order("i", "e")}</%def>
<%def name="bessel_j0()">${first_kind(0)}</%def>
<%def name="bessel_j1()">${first_kind(1)}</%def>
<%def name="bessel_jv()">${any_order("j")}</%def>
<%def name="bessel_y0()">${second_kind(0)}</%def>
<%def name="bessel_y1()">${second_kind(1)}</%def>
<%def name="bessel_k0()">${modified_second_kind(0, False)}</%def>
<%def name="bessel_k1()">${modified_second_kind(1, False)}</%def>
<%def name="bessel_k0e()">${modified_second_kind(0, True)}</%def>
<%def name="bessel_k1e()">${modified_second_kind(1, True)}</%def>
