## Pieces of a sum of outer products; see sinks/weight_gradient.py.

## A square of vectors, turned by dealing out even and odd lanes once for each bit of the lane's number.
<%def name="transpose(kind, sources, targets)">
<% lanes = len(sources); rounds = lanes.bit_length() - 1 %>\
{
% for lane, source in enumerate(sources):
    const ${kind} r0_${lane} = ${source};
% endfor
% for round in range(rounds):
% for lane in range(lanes):
<% pair, half = 2 * (lane % (lanes // 2)), ("even", "odd")[lane >= lanes // 2] %>\
    const ${kind} r${round + 1}_${lane} = (${kind})(r${round}_${pair}.${half}, r${round}_${pair + 1}.${half});
% endfor
% endfor
% for lane, target in enumerate(targets):
    ${target} = r${rounds}_${lane};
% endfor
}
</%def>

## Four neighbouring values from each lane's own address, as four vectors. No shuffle leaves its set of four lanes.
<%def name="fours(kind, sources, targets)">
{
% for part, name in enumerate("abcd"):
    const ${kind} ${name} = (${kind})(${", ".join("vload4(0, %s)" % source for source in sources[part::4])});
% endfor
% for half in ("low", "high"):
    const ${kind} ${half}_ab = ZIP_${half.upper()}(${kind}, a, b), ${half}_cd = ZIP_${half.upper()}(${kind}, c, d);
% endfor
% for target, half, pair in zip(targets, ("low", "low", "high", "high"), ("LOW", "HIGH") * 2):
    ${target} = PAIRS_${pair}(${kind}, ${half}_ab, ${half}_cd);
% endfor
}
</%def>

## Given single lanes, clang makes three times as many instructions of these.
<%def name="shuffles(lanes)">
% for name, picks in (("ZIP_LOW", (0, 4, 1, 5)), ("ZIP_HIGH", (2, 6, 3, 7)), ("PAIRS_LOW", (0, 1, 4, 5)), ("PAIRS_HIGH", (2, 3, 6, 7))):
<% chosen = [(pick // 4, first + pick % 4) for first in range(0, lanes, 4) for pick in picks] %>\
#ifdef __clang__
#define ${name}(kind, a, b) __builtin_shufflevector(a, b, ${", ".join(str(side * lanes + lane) for side, lane in chosen)})
#else
#define ${name}(kind, a, b) (kind)(${", ".join("%s.s%x" % ("ab"[side], lane) for side, lane in chosen)})
#endif
% endfor
</%def>

## Below, a block of the matrix starts at row `p` and column `q`, and a work-item owns every group_size-th entry of it.
## This runs a statement for the `channel` that is its `k`-th, if there is one.
<%def name="if_owned(ctx, shape, p, q, k, statement)">
<% plan = ctx.code.plan; side = plan.outer_tile %>\
const int entry = ${k} * ${plan.group_size} + ITEM_ID;
const int p = ${p} + entry / ${side}, q = ${q} + entry % ${side};
if (entry < ${side * side} && p < ${shape[0]} && q < ${shape[1]}) {
    const int channel = p * ${shape[1]} + q;
    ${statement}
}
</%def>

## A row's entries are one word further apart than they need be, which spreads the stores over the banks.
<%def name="lay_out(ctx, shape, p, q, copy, k, left, right)">
<% plan, label = ctx.code.plan, ctx.fold.dtype.label %>\
${ctx.type} a = 0, b = 0;
% for each in range(plan.unroll):
if (${copy} == ${each}) {
    if (${p} + ${k} < ${shape[0]}) a = ${left(f"{p} + {k}").replace("@", str(each))};
    if (${q} + ${k} < ${shape[1]}) b = ${right(f"{q} + {k}").replace("@", str(each))};
}
% endfor
left_${label}[ITEM_ID * ${plan.outer_tile + 1} + ${k}] = a;
right_${label}[ITEM_ID * ${plan.outer_tile + 1} + ${k}] = b;
</%def>

## Rows past the end are left out.
<%def name="multiply(ctx, copy, k, pending)">
<% plan, label = ctx.code.plan, ctx.fold.dtype.label; side = plan.outer_tile %>\
const int entry = (${k} * ${plan.group_size} + ITEM_ID) % ${side * side};
const i64 rest = rows - (row_0 - ITEM_ID) - ${copy} * ${plan.group_size};
const int items = rest < 0 ? 0 : rest < ${plan.group_size} ? (int)rest : ${plan.group_size};
${ctx.type} sum = 0;
#pragma unroll 8
for (int item = 0; item < items; item++)
    sum = ${ctx.function("fma")}(left_${label}[item * ${side + 1} + entry / ${side}], right_${label}[item * ${side + 1} + entry % ${side}], sum);
${pending} += sum;
</%def>
