## Register tiles over columns that a group stages in local memory; see matmul/gpu_local.py.
## `tiles` is the writer. A line with `@` is written once for each of a work-item's rows.
<%! from textwrap import indent %>\
## Opens a loop in which the group shares out `span` entries of each column.
<%def name="each_entry(tiles, span, first)">\
<% items = tiles.plan.group_size %>\
#pragma unroll 4
## Where a work-item keeps to one entry, its addresses are a constant apart.
% if items % span == 0 and tiles.TILE * span % items == 0:
for (int n = 0; n < ${tiles.TILE}; n += ${items // span}) {
    const int t = n + (uint)ITEM_ID / ${span}, entry = (uint)ITEM_ID % ${span}, k = ${first} + entry;
% else:
for (int n = ITEM_ID; n < ${tiles.TILE * span}; n += ${items}) {
    const int t = n / ${span}, entry = n % ${span}, k = ${first} + entry;
% endif
    const i64 j = tile_start + t;\
</%def>

## The group copies `span` entries of each column, from `first` on, with zeros past either end.
<%def name="stage(tiles, readers, width, span, by_entry)">\
BARRIER();
${each_entry(tiles, span, "first")}
% for number, read in enumerate(readers):
    ${tiles.staged("t", "%d + entry" % (number * span), by_entry)} = t < tile_length && k < ${width} ? ${read("k")} : 0;
% endfor
}
BARRIER();\
</%def>

## Each row against all the tile's columns. Only pairs that pass `wanted`, a test of `t`, are stored.
<%def name="contraction(tiles, readers, width, span, add, slot, ends_block, wanted)">\
<% each, T, TILE = tiles.code.unrolled, tiles.plan.dtype.c_name(), tiles.TILE %>\
<% guard = wanted and "if (%s) " % wanted %>\
${each("%s sums_@[%d] = {0};" % (T, TILE))}
% if ends_block:
#pragma unroll 1
for (int t = 0; t < ${TILE}; t++) {
${indent(each(guard + slot("t") + " = 0;"), "    ")}
}
% endif
#pragma unroll ${"" if width <= 16 else 1}
for (int first = 0; first < ${width}; first += ${span}) {
${indent(capture(stage, tiles, readers, width, span, True), "    ")}
    const int count = ${span if width % span == 0 else width if width < span else "first + %d < %d ? %d : %d" % (span, width, span, width % span)};
    #pragma unroll ${"" if width <= 16 else tiles.steps_at_once}
    for (int entry = 0; entry < count; entry++) {
        const int k = first + entry;
        #pragma unroll
        for (int t = 0; t < ${TILE}; t++) {
${indent(each("sums_@[t] = %s;" % add("sums_@[t]")), " " * 12)}
        }
% if ends_block:
        if (${ends_block}) {
            #pragma unroll
            for (int t = 0; t < ${TILE}; t++) {
${indent(each(guard + slot("t") + " += sums_@[t];\nsums_@[t] = 0;"), " " * 16)}
            }
        }
% endif
    }
}
#pragma unroll
for (int t = 0; t < ${TILE}; t++) {
${indent(each(guard + slot("t") + (" += " if ends_block else " = ") + "sums_@[t];"), "    ")}
}\
</%def>

## Entries `start` to `end` of a wide sum, `size` at a time. `before` and `after` are statements on `sums_@[e]`.
<%def name="wide_sum(tiles, readers, width, span, size, add, start, end, before, after, is_unrolled)">\
<% each, T = tiles.code.unrolled, tiles.plan.dtype.c_name() %>\
<% total = "(kept_bits_@ >> t & 1) ? %s : sums_@[e]" if tiles.code.kept else "%s" %>\
#pragma unroll ${"" if is_unrolled else 1}
for (int first = ${start}; first < ${end}; first += ${span}) {
% if readers:
${indent(capture(stage, tiles, readers, width, span, False), "    ")}
% endif
    #pragma unroll ${"" if is_unrolled else 1}
    for (int block = 0; block < ${span}; block += ${size}) {
        if (first + block < ${width}) {
${indent(each("%s sums_@[%d];" % (T, size)), " " * 12)}
            #pragma unroll
            for (int e = 0; e < ${size}; e++) {
                const int k = first + block + e;
${indent(each(before), " " * 16)}
            }
            #pragma unroll ${tiles.steps_at_once}
            for (int t = 0; t < tile_length; t++) {
                #pragma unroll
                for (int e = 0; e < ${size}; e++) {
                    const int entry = block + e, k = ${"first + entry" if width % size == 0 else "first + entry < %d ? first + entry : 0" % width};
${indent(each("sums_@[e] = %s;" % (total % add("sums_@[e]"))), " " * 20)}
                }
            }
            #pragma unroll
            for (int e = 0; e < ${size}; e++) {
                const int k = first + block + e;
${indent(each(after), " " * 16)}
            }
        }
    }
}\
</%def>
