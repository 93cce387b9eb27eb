## The loop nest of every reduction. Rows past the end repeat the last row and are never stored, so that every
## work-item reaches every barrier.
<%! from textwrap import indent %>\
<%def name="lines(texts, depth)">\
% for text in filter(None, texts):
${indent(text, "    " * depth)}
% endfor
</%def>\
## Adds the group's rows to its own partial sum: no atomics, so the result is the same on every run.
<%def name="total(dtype, terms, target, group_size)">
% if group_size == 1:
${target} += ${" + ".join(terms)};
% else:
shared_${dtype.label}[ITEM_ID] = ${" + ".join(terms)};
BARRIER();
if (ITEM_ID == 0) {
    ${dtype.c_name()} sum = 0;
    for (int item = 0; item < ${group_size}; item++)
        sum += shared_${dtype.label}[item];
    ${target} += sum;
}
BARRIER();
% endif
</%def>\
${signature}
{
% for name, (kind, length) in local_arrays.items():
    LOCAL ${kind} ${name}[${length}]${"" if kind[-1].isdigit() and kind != "i64" else " __attribute__((aligned(16)))"};
% endfor
    const i64 group = first_group + GROUP_ID, strip = group % strips, part = group / strips;
    const i64 first_column = part % splits * span;
    const i64 end_column = first_column + span < columns ? first_column + span : columns;
% if batch_rank:
    i64 batch = part / splits;
% endif
% for axis in reversed(range(batch_rank)):
    const i64 batch${axis} = batch % batch_size${axis};
    batch /= batch_size${axis};
% endfor
% for name, offset in batch_offsets:
    ${name} += ${offset};
% endfor
% if has_workspace:
    workspace += WORKSPACE_ID * workspace_bytes;
% endif
% if shelves:
    GLOBAL uchar* next_shelf = workspace + ${array_bytes};
% endif
% for shelf in shelves:
    GLOBAL ${shelf.type}* ${shelf.name} = (GLOBAL ${shelf.type}*)next_shelf;
    next_shelf += (${shelf.length} * ${shelf.entry_bytes} + 127) / 128 * 128;
% endfor
% for copy in parameter_copies:
    for (int k = ITEM_ID; k < ${copy.width}; k += ${plan.group_size})
        ${copy.name}[k] = ${copy.source};
% endfor
% if parameter_copies:
    BARRIER();
% endif
${lines(uniform, 1)}\

    for (i64 row_tile = strip; row_tile * ${plan.rows_per_group} < rows; row_tile += strips) {
% for copy in range(plan.unroll):
        const i64 row_${copy} = row_tile * ${plan.rows_per_group} + (${copy * plan.group_size} + ITEM_ID) * ${plan.lanes};
% endfor
${lines(row, 2)}\

        for (i64 tile_start = first_column; tile_start < end_column; tile_start += ${plan.tile}) {
            const int tile_length = end_column - tile_start < ${plan.tile} ? (int)(end_column - tile_start) : ${plan.tile};
% if tile_copies:
            BARRIER();
% for tile in tile_copies:
            for (int k = ITEM_ID; k < tile_length * ${tile.width}; k += ${plan.group_size})
                ${tile.name}[k] = ${tile.source};
% endfor
            BARRIER();
% endif
            #pragma unroll ${plan.column_unroll}
            for (int t = 0; t < tile_length; t++) {
                const i64 j = tile_start + t;
${lines(pair, 4)}\
            }
${lines(closings, 3)}\
        }

${lines(stores, 2)}\
    }
}
