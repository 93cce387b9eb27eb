## The logarithm of the gamma function and its derivatives, for every device. So nothing here casts bits.
## Below 8, a recurrence brings the operand into the range of a polynomial. Negative operands are reflected.
<%!
    import math
    from fractions import Fraction

    ROOT = Fraction("1.461632144968362341262659542325721328468")  # Of digamma.

    def bernoulli_over_factorial(count):
        """B_2 / 2!, B_4 / 4!, ...: the even coefficients of the series that inverts that of (e^x - 1) / x."""
        found = [Fraction(1)]
        for n in range(1, 2 * count + 1):
            found.append(-sum(each / math.factorial(n + 1 - k) for k, each in enumerate(found)))
        return found[2::2]
%>

<%def name="lgamma()">
${static} ${T} lgamma_${T}(${T} x)
{
    const ${I} reflects = x < -0.5f;
    const ${T} r = reflects ? -x : x, n = ${lib.rint}(r), t = r - n;
    /* gamma(r) is gamma(2 + t) times this product, or over it if n < 2. */
    ${T} product = n == 0 ? ${lib.fabs}(${lib.fma}(t, t, t)) : n == 1 ? r : ${real(1)};
% for k in range(2, 8):
    product = n > ${k} ? product * (t + ${k}) : product;
% endfor
    const ${T} logarithm = ${lib.log}(r < 8 ? product : r), inverse = 1 / r;
    const ${T} close = ${lib.fma}(t, ${lib.lgamma_series}(t), n < 2 ? 0 - logarithm : logarithm);
    const ${T} rest = ${lib.fma}(inverse, ${lib.stirling_series}(inverse * inverse), ${real(math.log(math.tau) / 2 - 0.5)});
    const ${T} y = r < 8 ? close : ${lib.fma}(r - 0.5f, logarithm - 1, rest);
    if (${any_lane("reflects")}) {
        const ${T} sine = ${lib.fabs}(${lib.sin}(t * ${real(math.pi)}));
        const ${T} reflected = -${lib.log}(r * sine * ${real(1 / math.pi)}) - y;
        return reflects ? (r == n ? (${T})INFINITY : reflected) : y;
    }
    return y;
}
</%def>

<%def name="digamma()">
<% root_high, root_low = split(ROOT - 1, 2, fraction_bits + 1) %>
${static} ${T} digamma_${T}(${T} x)
{
    /* digamma(x) = digamma(-x) - 1 / x - pi / tan(pi x). */
    const ${I} reflects = x < 0;
    const ${T} r = reflects ? -x : x, n = ${lib.floor}(r), f = r - n;
    /* digamma(r) is digamma(1 + f) plus this fraction, which takes in the reflection's 1 / x below 1. */
    ${T} top = (n == 0) & !reflects ? (${T})-1 : (${T})0, bottom = (n == 0) & !reflects ? r : ${real(1)};
% for k in range(1, 7):
    top = n > ${k} ? ${lib.fma}(top, f + ${k}, bottom) : top;
    bottom = n > ${k} ? bottom * (f + ${k}) : bottom;
% endfor
    ${T} y = ${lib.fma}((f - ${root_high}) - ${root_low}, ${lib.digamma_series}(f - 0.5f), top / bottom);
    if (${any_lane("r >= 8")}) {
        const ${T} u = 1 / r, rest = u * ${lib.fma}(u, ${lib.far_digamma_series}(u * u), 0.5f);
        y = r >= 8 ? ${lib.log}(r) - rest : y;
    }
    if (${any_lane("reflects")}) {
        const ${T} t = r - ${lib.rint}(r), pi = ${real(math.pi)};
        const ${T} cotangent = pi * ${lib.sin}(pi * (0.5f - ${lib.fabs}(t))) / ${lib.sin}(pi * t);
        const ${T} reflected = (n == 0 ? y : y + 1 / r) + (r < 1e-18f ? 1 / r : cotangent);
        y = reflects ? (t == 0 ? (${T})NAN : reflected) : y;
    }
    return y;
}
</%def>

<%def name="whole_power()">
INLINE ${T} whole_power_${T}(${T} x, int exponent)
{
    ${T} y = ${real(1)};
    for (; exponent > 0; exponent >>= 1, x *= x)
        if (exponent & 1)
            y *= x;
    return y;
}
</%def>

<%def name="positive_zeta()">
<% terms, corrections = (9, 8) if wide else (4, 4) %>\
<% weights = bernoulli_over_factorial(corrections) %>
/* The sum of (x + k)^-s over all k >= 0: the first terms one by one, and the rest by Euler and Maclaurin's formula. */
${static} ${T} positive_zeta_${T}(int s, ${T} x)
{
    const ${T} u = 1 / (x + ${terms});
    const ${S} order = (${S})s;
    ${T} sum = ${real(weights[-1])};
% for k in reversed(range(1, corrections)):
    sum = ${lib.fma}(sum * u, u * ((order + ${2 * k - 1}) * (order + ${2 * k})), ${real(weights[k - 1])});
% endfor
    sum = ${lib.whole_power}(u, s - 1) * ${lib.fma}(u, ${lib.fma}(u * order, sum, 0.5f), 1 / (order - 1));
    for (int k = ${terms - 1}; k >= 0; k--)
        sum += ${lib.whole_power}(1 / (x + (${S})k), s);
    return sum;
}
</%def>

<%def name="zeta()">
/* Hurwitz's zeta function. The order is whole, above 1, and the same in every lane. */
${static} ${T} zeta_${T}(${T} order, ${T} x)
{
    const int s = (int)order${".s0" * (lanes > 1)};
    const ${T} y = ${lib.positive_zeta}(s, x < 0 ? 1 - x : x);
    if (${any_lane("x < 0")}) {
        /* The sum over all whole k, less the terms of negative k. */
        const ${S} parity = s & 1 ? -1 : 1;
        const ${T} t = x - ${lib.rint}(x), size = ${lib.fabs}(t);
        const ${T} both_ways = ${lib.positive_zeta}(s, size) + parity * ${lib.positive_zeta}(s, 1 - size);
        return x < 0 ? (t < 0 ? parity * both_ways : both_ways) - parity * y : y;
    }
    return y;
}
</%def>
