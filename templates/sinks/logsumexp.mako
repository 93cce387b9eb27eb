## Pieces of sinks/logsumexp.py: a block of columns in float32, at one multiply-add and one `exp2` for each pair.
<%! from textwrap import indent %>\
## A term is `exp2(fma(value, rate, -offset)) * correction`, where `offset` is `shift * rate`, rounded. The product
## inside the `fma` is exact, so that rounding scales all terms alike, and `correction` undoes it. If it is too large
## to undo, or there is no shift yet, the offset is NaN, which sends each block the exact way.
## Beyond 2^32, other values are 256 or more from the shift, and a term is 0, 1 or infinite in any base.
<%def name="rebase(ctx, shift, log2e, rate, offset, correction)" buffered="True">\
<% fabs, fma, exp2 = map(ctx.function, ("fabs", "fma", "exp2")) %>\
{
    ${rate} = ${fabs}(${shift}) < 4294967296.0f ? ${log2e} : 1.0f;
    const float product = ${shift} * ${rate}, lost = ${fma}(${shift}, ${rate}, -product);
    ${offset} = ${fabs}(lost) <= 1.0f ? product : NAN;
    ${correction} = ${fabs}(lost) <= 1.0f ? ${exp2}(-lost) : 0.0f;
}\
</%def>

<%def name="opening(ctx, shift, log2e, rate, offset, correction)">
float ${rate}, ${offset}, ${correction};
${rebase(ctx, shift, log2e, rate, offset, correction)}
</%def>

## `parts` names the block's sum for each weight, and `sums` has the total, the tile's sum and the part of each entry.
<%def name="lift(ctx, block, shift, log2e, rate, offset, correction, value, parts, sums, limit)">
<%
    code, fma, exp2 = ctx.code, ctx.function("fma"), ctx.function("exp2")

    def add(term, targets):
        added = ((total, f"{fma}(term, {weight}, {total})" if weight else f"{total} + term") for weight, total in targets)
        return "\n".join((f"const float term = {term};", *(f"{total} = {ctx.if_kept(new, total)};" for total, new in added)))

    def quickly():
        return add(f"{exp2}({fma}({value}, {rate}, -{offset}))", parts.items())

    def greatest():
        return f"moved = {ctx.and_kept(f'{value} > moved')} ? {value} : moved;"

    def exactly():
        weights = {part: weight for weight, part in parts.items()}
        return add(f"{exp2}(({value} - moved) * {log2e})", [(weights[part], tile) for _, tile, part in sums])

    # Written so that NaN passes.
    overflows = f"!({parts['']} <= {limit})"
%>\
<%def name="move()" buffered="True">\
float moved = ${shift};
${block.over_columns(greatest)}
moved = moved > 3.4028235e+38f ? 3.4028235e+38f : moved < -3.4028235e+38f ? -3.4028235e+38f : moved;
const float scale = ${exp2}((${shift} - moved) * ${log2e});
% for total, tile, part in sums:
${total} *= scale;
${tile} *= scale;
${part} = 0.0f;
% endfor
${block.over_columns(exactly)}
${shift} = moved;
${rebase(ctx, shift, log2e, rate, offset, correction)}\
</%def>\
## Adding to -0 is free, and adding to 0 is not.
${code.unrolled(f"float {', '.join(f'{part} = -0.0f' for part in parts.values())};")}
${code.unrolled(block.over_columns(quickly))}
${code.rarely(" | ".join(code.copies(overflows)), code.unrolled(code.rarely(overflows, move())) if code.plan.unroll > 1 else code.unrolled(move()))}
% for _, tile, part in sums:
${code.unrolled(f"{tile} = {fma}({part}, {correction}, {tile});")}
% endfor
</%def>
