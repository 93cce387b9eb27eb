## Functions that add to a table that other work-items add to as well. Each dialect supplies peek_<type> and swap_if_<type>.
<%
    T, label, lanes = dtype.c_name(), dtype.label, plan.lanes
    few_ulp = "4.8e-7f" if dtype.size == 4 else "8.9e-16"
%>\
/* Sets *target to *target * keep + value, for keep 0 or 1, and gives what it held. */
INLINE ${T} update_${label}(GLOBAL ${T}* target, int keep, ${T} value)
{
#ifdef __CUDA_ARCH__
% if dtype.size == 4:
    return keep ? atomicAdd(target, value) : atomicExch(target, value);
% else:
#if __CUDA_ARCH__ >= 600
    if (keep)
        return atomicAdd(target, value);
#endif
% endif
#endif
    for (;;) {
        const ${T} held = peek_${label}(target);
        if (swap_if_${label}(target, held, keep ? held + value : value))
            return held;
    }
}

/* A plain sum stops growing after 2^24 terms in float32. Here what rounding loses gathers in *carry, and goes back
   once it is a few ulp, so *sum needs no finishing. */
INLINE void scatter_${label}(GLOBAL ${T}* sum, GLOBAL ${T}* carry, ${T} value)
{
    if (value == 0)
        return;
    ${T} held = update_${label}(sum, 1, value);
    const ${T} size = held < 0 ? -held : held;
    ${T} lost = value - ((held + value) - held);
    if (!(size > 16 * value && size > -16 * value) || lost == 0 || lost - lost != 0)
        return;
    value = update_${label}(carry, 1, lost) + lost;
    if (value > size * ${few_ulp} || -value > size * ${few_ulp}) {
        value = update_${label}(carry, 0, 0);
        held = update_${label}(sum, 1, value);
        lost = value - ((held + value) - held);
        if (lost - lost == 0)
            update_${label}(carry, 1, lost);
    }
}

<%def name="each_row(name, targets, statement)">\
${"INLINE" if lanes == 1 else "static __attribute__((noinline))"} void ${name}_${label}(
    ${targets}, ${"i64" if lanes == 1 else "long%d" % lanes} all_offsets, i64 row, i64 rows, ${dtype.c_name(lanes)} all_values)
{
    union { ${"i64" if lanes == 1 else "long%d" % lanes} all; i64 lane[${lanes}]; } offsets;
    union { ${dtype.c_name(lanes)} all; ${T} lane[${lanes}]; } values;
    offsets.all = all_offsets;
    values.all = all_values;
    for (int l = 0; l < ${lanes} && row + l < rows; l++)
        ${statement};
}
</%def>\
${each_row("scatter_rows", f"GLOBAL {T}* sum, GLOBAL {T}* carry", f"scatter_{label}(sum + offsets.lane[l], carry + offsets.lane[l], values.lane[l])")}
## An absent pair has the value 0, and may point at another pair's entry.
${each_row("place_rows", f"GLOBAL {T}* table", "if (values.lane[l] != 0) table[offsets.lane[l]] = values.lane[l]")}
% if plan.caches_tables:
${each_row("cache_rows", "GLOBAL double* cache", "cache[offsets.lane[l]] += values.lane[l]")}
% endif
