## 24 random bits from two keys and a counter. functions/random_numbers.py has the same function in NumPy.
## The keys are random already, but the xor of the four at a rectangle's corners is 0. Two rounds of a 32-bit mixer
## (Wellons's lowbias32) hide that. The first does not read the counter, so a pair's channels share it. It has no outer
## shifts: one before it would add nothing to random keys, and one after it would cancel the second round's.
<%def name="random_bits()">
<%
    U = "uint" if lanes == 1 else f"words{lanes}"
    def converted(value, kind):
        if lanes == 1:
            return f"({'uint' if kind == 'uint' else 'i64'})({value})"
        if dialect.has_math_builtins:
            return f"convert_{kind}{lanes}({value})"
        return f"__builtin_convertvector({value}, {U if kind == 'uint' else T})"
%>\
INLINE ${T} random_bits_${T}(${T} row_key, ${T} column_key, ${T} counter)
{
% if lanes > 1 and dialect.has_math_builtins:
    typedef uint${lanes} ${U};
% elif lanes > 1:
    typedef uint ${U} __attribute__((ext_vector_type(${lanes})));
% endif
    /* Each key is narrowed by itself, so that a row's is narrowed outside the loop over columns. */
    ${U} x = ${converted("row_key", "uint")} ^ ${converted("column_key", "uint")};
    const ${U} high = ${converted("row_key >> 32", "uint")} ^ ${converted("column_key >> 32", "uint")};
    x *= 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    x = (x + ${converted("counter", "uint")} * 0x9e3779b9u) ^ high;
    x = (x ^ (x >> 16)) * 0x7feb352du;
    x = (x ^ (x >> 15)) * 0x846ca68bu;
    return ${converted("(x ^ (x >> 16)) >> 8", "long")};
}
</%def>
