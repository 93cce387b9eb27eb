## Pieces of a sum that keeps the columns; see sinks/column_sum.py.
<%! from textwrap import indent %>\
## Each round folds two vectors into one, until lane l holds the sum of vector l. Adding even lanes to odd ones would
## be simpler, but compilers make slow horizontal additions of that.
<%def name="close_tile(ctx, width, name, vectors, carry)">
<% lanes, kind, T = ctx.code.plan.lanes, ctx.type, ctx.fold.dtype.c_name(); rounds = lanes.bit_length() - 1 %>\
#pragma unroll 1
for (int k = 0; k < tile_length * ${width}; k += ${lanes}) {
% for lane in range(lanes):
    const ${kind} r0_${lane} = ${vectors("k + %d" % lane)};
% endfor
% for round in range(rounds):
<% gap = lanes >> round + 1 %>\
% for pair in range(gap):
<% half = lambda side: ", ".join("r%d_%d.s%x" % (round, pair + (lane & gap), lane & ~gap | side) for lane in range(lanes)) %>\
    const ${kind} r${round + 1}_${pair} = (${kind})(${half(0)}) + (${kind})(${half(gap)});
% endfor
% endfor
    GLOBAL ${T}* sums = ${name}_running + tile_start * ${width} + k;
    GLOBAL ${T}* rests = ${name}_pending + tile_start * ${width} + k;
% if lanes == 1:
    ${T} running = *sums, pending = *rests + r0_0;
${indent(carry, "    ")}
    *sums = running;
    *rests = pending;
% else:
    if (k + ${lanes} <= tile_length * ${width}) {
        ${kind} running = vload${lanes}(0, sums), pending = vload${lanes}(0, rests) + r${rounds}_0;
${indent(carry, "        ")}
        vstore${lanes}(running, 0, sums);
        vstore${lanes}(pending, 0, rests);
        continue;
    }
## Lane by lane: PoCL loses what a loop copies into a union of four floats.
<% loaded = lambda array: ", ".join("%d < left ? %s[%d] : 0" % (lane, array, lane) for lane in range(lanes)) %>\
    const int left = tile_length * ${width} - k;
    ${kind} running = (${kind})(${loaded("sums")});
    ${kind} pending = (${kind})(${loaded("rests")}) + r${rounds}_0;
${indent(carry, "    ")}
% for lane in range(lanes - 1):
    if (${lane} < left) { sums[${lane}] = running.s${"%x" % lane}; rests[${lane}] = pending.s${"%x" % lane}; }
% endfor
% endif
}
</%def>
