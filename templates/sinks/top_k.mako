## Pieces of sinks/top_k.py. A long one has `size` sorted slots, and as many more in which candidates wait.
<%! from textwrap import indent %>\
<%def name="append(size, values, names, entering, best, columns, filled)">
<% lanes = ctx.code.plan.lanes %>\
union { ${ctx.type} all; ${ctx.fold.dtype.c_name()} lane[${lanes}]; } offered;
union { ${ctx.mask_type} all; int lane[${lanes}]; } named, enters, slots;
offered.all = ${values};
named.all = ${names};
enters.all = ${entering};
slots.all = ${filled} + ${size};
${filled} += enters.all & 1;
int waiting[${lanes + 1}], count = 0;
#pragma unroll
for (int l = 0; l < ${lanes}; l++) {
    waiting[count] = l;
    count += enters.lane[l] & 1;
}
for (int k = 0; k < count; k++) {
    const int l = waiting[k], slot = slots.lane[l];
    ${best("slot")} = offered.lane[l];
    ${columns("slot")} = named.lane[l];
}
</%def>

## A bitonic network, in all lanes at once: it sorts the candidates worst first, and merges them into the best.
<%def name="absorb(size, best, columns, filled, precedes, worst)">
## Left to itself, NVRTC unrolls the whole network, and takes half a minute.
#pragma unroll 1
for (int run = 2; run <= ${2 * size}; run *= 2)
    #pragma unroll 1
    for (int gap = run / 2; gap > 0; gap /= 2)
        #pragma unroll 1
        for (int pair = 0; pair < (gap == ${size} ? ${size} : ${size // 2}); pair++) {
            const int low = pair + (pair & -gap), is_rising = run > ${size} || (low & run);
            const int start = run > ${size} ? low : low + ${size};
            const int a = is_rising ? start : start + gap, b = is_rising ? start + gap : start;
            const ${ctx.type} first = ${best("a")}, second = ${best("b")};
            const ${ctx.mask_type} first_name = ${columns("a")}, second_name = ${columns("b")};
            const ${ctx.mask_type} swaps = ${precedes("second", "second_name", "first", "first_name")};
            ${best("a")} = ${ctx.mask("swaps")} ? second : first;
            ${best("b")} = ${ctx.mask("swaps")} ? first : second;
            ${columns("a")} = swaps ? second_name : first_name;
            ${columns("b")} = swaps ? first_name : second_name;
        }
#pragma unroll 1
for (int slot = ${size}; slot < ${2 * size}; slot++) {
    ${best("slot")} = ${worst};
    ${columns("slot")} = -1;
}
${filled} = 0;
</%def>

## Merges one split's sorted slots into the results, in place: first count what stays of each, then fill from the end.
<%def name="merge(count, kept, offered, precedes)">
int own = 0, theirs = 0;
while (own + theirs < ${count})
    if (${precedes(*offered("theirs"), *kept("own"))})
        theirs++;
    else
        own++;
while (theirs > 0) {
    const int stays = own > 0 && (${precedes(*offered("theirs - 1"), *kept("own - 1"))});
% for target, old, new in zip(kept("own + theirs - 1"), kept("own - 1"), offered("theirs - 1")):
    ${target} = stays ? ${old} : ${new};
% endfor
    own -= stays;
    theirs -= !stays;
}
</%def>
