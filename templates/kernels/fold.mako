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
## Several groups share a work-group. None of them uses a barrier or local memory.
<%def name="packed(plan)">
INLINE i64 packed_group(void) { return GROUP_ID * ${plan.groups_per_block} + ITEM_ID / ${plan.group_size}; }
INLINE int packed_item(void) { return ITEM_ID % ${plan.group_size}; }
#undef GROUP_ID
#undef ITEM_ID
#define GROUP_ID packed_group()
#define ITEM_ID packed_item()
</%def>\
## The columns from `start` to `end`, a tile at a time.
<%def name="tiles(start, end)" buffered="True">\
% if parking:
for (i64 tile_start = ${start} + (resume_column > ${start} ? (resume_column - ${start} + ${plan.tile - 1}) / ${plan.tile} * ${plan.tile} : 0);
     tile_start < ${end} && tile_start < pause_column; tile_start += ${plan.tile}) {
% else:
for (i64 tile_start = ${start}; tile_start < ${end}; tile_start += ${plan.tile}) {
% endif
    const int tile_length = ${end} - tile_start < ${plan.tile} ? (int)(${end} - tile_start) : ${plan.tile};
% if plan.walk == "block_sparse":
    GLOBAL const int* words = all_words + stretch[2] + (tile_start - stretch[0]) * word_step + ITEM_ID * ${plan.bits_per_item} / 32;
% endif
## A lone work-item waits for nobody, and PoCL's compiler aborts the process on some kernels where it is told to.
% if tile_copies and plan.group_size > 1:
    BARRIER();
% endif
% for tile in tile_copies:
<% steps = -(-plan.tile * tile.width // plan.group_size) %>\
## A loop of unknown length would cost more to enter than these few copies do.
% if plan.unrolls_copies and steps <= 8:
    #pragma unroll
    for (int step = 0; step < ${steps}; step++) {
        const int k = step * ${plan.group_size} + ITEM_ID;
        if (k < tile_length * ${tile.width})
            ${tile.name}[k] = ${tile.source};
    }
% else:
    for (int k = ITEM_ID; k < tile_length * ${tile.width}; k += ${plan.group_size})
        ${tile.name}[k] = ${tile.source};
% endif
% endfor
% if tile_copies and plan.group_size > 1:
    BARRIER();
% endif
${lines(panels, 1)}\
${lines(blocks, 1)}\
## Written out, a block takes fewer instructions than under a pragma alone. Counting blocks in place of columns saves a few
## loads on NVRTC 13.5, and costs more on 13.0.
% if plan.column_unroll > 1:
    #pragma unroll 1
    for (int block = 0; block < tile_length / ${plan.column_unroll} * ${plan.column_unroll}; block += ${plan.column_unroll}) {
        #pragma unroll
        for (int e = 0; e < ${plan.column_unroll}; e++) {
            const int t = block + e;
            const i64 j = tile_start + t;
${lines(pair, 3)}\
        }
    }
% endif
<% size = plan.column_block or plan.column_unroll %>\
    #pragma unroll 1
    for (int t = ${f"tile_length / {size} * {size}" if size > 1 else 0}; t < tile_length; t++) {
        const i64 j = tile_start + t;
${lines(pair, 2)}\
    }
${lines(closings, 1)}\
#ifdef PULSE
    PULSE(tile_length);
#endif
}\
</%def>\
${signature}
{
% for name, (kind, length) in local_arrays.items():
    LOCAL ${kind} ${name}[${length}]${"" if kind[-1].isdigit() and kind != "i64" else " __attribute__((aligned(16)))"};
% endfor
    const i64 group = first_group + GROUP_ID;
% if plan.groups_per_block > 1:
    if (group >= end_group)
        return;
% endif
## A division takes as long as a small matrix does.
    const i64 part = strips > 1 ? group / strips : group, strip = group - part * strips;
    i64 batch = splits > 1 ? part / splits : part;
    const i64 first_column = (part - batch * splits) * span;
    const i64 end_column = first_column + span < columns ? first_column + span : columns;
% for axis in reversed(range(1, batch_rank)):
    const i64 batch${axis} = batch % batch_size${axis};
    batch /= batch_size${axis};
% endfor
% if batch_rank:
    const i64 batch0 = batch;
% endif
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
% if parameter_copies and plan.group_size > 1:
    BARRIER();
% endif
${lines(uniform, 1)}\
% if parking:
    parking += GROUP_ID * ${parking.size};
    if (begin == 0) {
${lines(openings, 2)}\
    }

    const i64 tiles = span / ${plan.tile};
    for (i64 turn = begin / tiles, row_tile = strip + turn * strips;
         turn * tiles < end && row_tile * ${plan.rows_per_group} < rows; turn++, row_tile += strips) {
        const i64 resume_column = first_column + (begin - turn * tiles) * ${plan.tile};
        const i64 pause_column = first_column + (end - turn * tiles) * ${plan.tile};
% else:
${lines(openings, 1)}\

    for (i64 row_tile = strip; row_tile * ${plan.rows_per_group} < rows; row_tile += strips) {
% endif
% for copy in range(plan.unroll):
        const i64 row_${copy} = row_tile * ${plan.rows_per_group} + (${copy * plan.group_size} + ITEM_ID) * ${plan.lanes};
% endfor
${lines(row, 2)}\
% if parking:
        if (resume_column <= first_column) {
${lines(identities, 3)}\
        } else {
${lines([parking.restore], 3)}\
        }
% else:
${lines(identities, 2)}\
% endif

% if plan.walk == "block_sparse":
        for (i64 number = lists[2 * row_tile]; number < lists[2 * row_tile + 1]; number++) {
            GLOBAL const i64* stretch = stretches + 4 * number;
            const i64 stretch_start = stretch[0] > first_column ? stretch[0] : first_column;
            const i64 stretch_end = stretch[1] < end_column ? stretch[1] : end_column;
            const int word_step = (int)stretch[3];
${lines([tiles("stretch_start", "stretch_end")], 3)}\
        }
% elif plan.walk == "edges":
        const i64 end_step = first_steps[row_tile + 1] - first_steps[row_tile];
% for name in ("targets", "numbers"):
        GLOBAL const int* ${name} = all_${name} + first_steps[row_tile] * ${plan.rows_per_group} + ITEM_ID * ${plan.lanes};
% endfor
${lines([tiles("0", "end_step")], 2)}\
% else:
${lines([tiles("first_column", "end_column")], 2)}\
% endif

% if parking:
## PoCL miscompiles a barrier under this condition, so a sum over the rows runs anyway, and adds up none of them.
        const i64 finished_rows = pause_column < first_column + span ? 0 : rows;
        if (!finished_rows) {
${lines([parking.save], 3)}\
        } else {
${lines([store for store in stores if "BARRIER" not in store], 3)}\
        }
        {
            const i64 rows = finished_rows;
${lines([store for store in stores if "BARRIER" in store], 3)}\
        }
% else:
${lines(stores, 2)}\
% endif
    }
}
