## Matrix products on NVIDIA's tensor cores; see matmul/tensor_cores.py.
## A warp takes a block of 32 x 32 results, as 2 x 4 instructions of 16 x 8. Lane 4 * g + q holds `sums[i]`, for
## i = 16 * m + 4 * n + 2 * h + c, at row 16 * m + 8 * h + g and column 8 * n + 2 * q + c of the block.
<%! from textwrap import indent %>\
<%def name="helpers()">\
#define WARP_ROW (ITEM_ID & ~31)
#define QUAD (ITEM_ID >> 2 & 7)
#define IN_QUAD (ITEM_ID & 3)
#define BLOCK_ROW(i) (WARP_ROW + (i) / 16 * 16 + (i) / 2 % 2 * 8 + QUAD)
#define BLOCK_COLUMN(i) ((i) / 4 % 4 * 8 + IN_QUAD * 2 + (i) % 2)
#define FACTOR_ROW(r) (WARP_ROW + (r) / 4 * 16 + (r) % 2 * 8 + QUAD)
% for name, shape in (("tf32", "k8"), ("f16", "k16"), ("bf16", "k16")):

INLINE void mma_${name}(float* c, const uint* a, const uint* b)
{
    asm volatile("mma.sync.aligned.m16n8${shape}.row.col.f32.${name}.${name}.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}
% endfor

## Volatile, or the pieces of every row would be hoisted out of the loop over tiles, into twice the registers.
INLINE uint round_tf32(float value)
{
    uint bits;
    asm volatile("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
    return bits;
}

## The same in half the instructions, but for NaN, which the rest keeps.
INLINE uint lead_tf32(float value)
{
    uint bits = __float_as_int(value);
    asm volatile("add.u32 %0, %0, 0x1000;" : "+r"(bits));
    return bits & 0xffffe000u;
}

INLINE uint rest_tf32(float value, uint lead) { return (uint)__float_as_int(value - __int_as_float(lead)) & 0xffffe000u; }\
</%def>

<%def name="pieces(name, way)">\
% if way == "stored":
${name.format(0)} = __float_as_int(value);
% elif way == "rounded":
${name.format(0)} = round_tf32(value);
% else:
${name.format(0)} = lead_tf32(value);
${name.format(1)} = rest_tf32(value, ${name.format(0)});
% endif
</%def>

## Adds eight words of each factor to `sums`. `left` is a row's word `r`, and `right` word `h` of column block `n`.
<%def name="step(recipe, left, right)">\
uint a[2][8], b[2][2];
#pragma unroll
for (int r = 0; r < 8; r++) {
    const float value = ${left};
${indent(capture(pieces, "a[{}][r]", recipe.rows), "    ")}\
}
#pragma unroll
for (int n = 0; n < 4; n++) {
    #pragma unroll
    for (int h = 0; h < 2; h++) {
        const float value = ${right};
${indent(capture(pieces, "b[{}][h]", recipe.columns), " " * 8)}\
    }
    #pragma unroll
    for (int m = 0; m < 2; m++) {
% if recipe.is_chained:
        float* c = sums + 16 * m + 4 * n;
% else:
        float c[4] = {0};
% endif
% for row_piece, column_piece in recipe.passes:
        mma_${recipe.instruction}(c, a[${row_piece}] + 4 * m, b[${column_piece}]);
% endfor
% if not recipe.is_chained:
        #pragma unroll
        for (int i = 0; i < 4; i++)
            sums[16 * m + 4 * n + i] += c[i];
% endif
    }
}\
</%def>

## Once for each tile of rows: a work-item's words of the warp's rows.
<%def name="fragments(tiles, array, read, words, is_resident)">\
#pragma unroll ${"" if is_resident else 1}
for (int step = 0; step < ${-(-words // 8)}; step++) {
    #pragma unroll
    for (int r = 0; r < 8; r++) {
        const i64 row_0 = row_tile * ${tiles.plan.rows_per_group} + FACTOR_ROW(r);
        const int k = 8 * step + r / 2 % 2 * 4 + IN_QUAD;
        ${array("8 * step + r")} = k < ${words} ? ${read("k")} : 0;
    }
}\
</%def>

## A point's own term, summed alike whether the point is a row or a column.
<%def name="own_term(tiles, add, width)">\
float part = 0;
#pragma unroll 4
for (int entry = 0; entry < ${tiles.SPAN} && first + entry < ${width}; entry++) {
    const int k = first + entry;
    part = ${add("part")};
}
own += part;\
</%def>

<%def name="row_term(tiles, target, add, width)">\
float own = 0;
#pragma unroll 1
for (int first = 0; first < ${width}; first += ${tiles.SPAN}) {
${indent(capture(own_term, tiles, add, width), "    ")}
}
${target}[ITEM_ID] = own;\
</%def>

## `value` defines `result`. Leaves NaN in `slot` for each pair that is not `trusted`, and `doubt` set in the whole group if there is one.
<%def name="contraction(tiles, recipe, words, array, is_resident, staging, column_term, value, trusted, slot, doubt)">\
float sums[32] = {0}${", own = 0" if column_term else ""};
#pragma unroll ${"" if is_resident else 1}
for (int first = 0; first < ${words}; first += ${tiles.SPAN}) {
${indent(staging, "    ")}
    #pragma unroll ${"" if is_resident else 2}
    for (int step = 0; step < ${min(tiles.SPAN // 8, -(-words // 8))}; step++) {
        if (first + 8 * step >= ${words})
            continue;
${indent(capture(step, recipe, array("first + 8 * step + r"), tiles.staged("8 * n + QUAD", "8 * step + 4 * h + IN_QUAD", False)), " " * 8)}
    }
% if column_term:
% if column_term.staging:
${indent(column_term.staging, "    ")}
% endif
    if (ITEM_ID < ${tiles.TILE}) {
${indent(capture(own_term, tiles, column_term.add, words), " " * 8)}
    }
% endif
}
% if column_term:
if (ITEM_ID < ${tiles.TILE})
    column_terms[ITEM_ID] = own;
BARRIER();
% endif
int is_in_doubt = 0;
#pragma unroll
for (int i = 0; i < 32; i++) {
    const int row = BLOCK_ROW(i), t = BLOCK_COLUMN(i);
    const float ${value};
    const int is_trusted = ${trusted};
    is_in_doubt |= !is_trusted & (t < tile_length);
    ${tiles.pair(slot, "t", "row")} = is_trusted ? result : NAN;
}
${doubt} = __syncthreads_or(is_in_doubt);\
</%def>

## The words of a step are columns 2 * q and 2 * q + 1, which puts a warp's loads in different banks.
<%def name="wide_sum(tiles, recipe, width, array, is_resident, each_entry, read, limit, slot, doubt, scale, otherwise)">\
#pragma unroll 1
for (int t = tile_length; t < ${tiles.TILE}; t++)
    ${tiles.pair(slot, "t", "ITEM_ID")} = 0;
% if scale:
row_scales[ITEM_ID] = ${scale};
% endif
#pragma unroll ${"" if is_resident else 1}
for (int piece = 0; piece < ${width}; piece += ${tiles.SPAN}) {
    int is_in_doubt = ${doubt};
    BARRIER();
${indent(each_entry, "    ")}
        const float value = t < tile_length && k < ${width} ? ${read("k")} : 0;
% if limit:
        is_in_doubt |= !(fabsf(value) < ${limit});
% endif
        ${tiles.staged("t", "entry", False)} = value;
    }
    is_in_doubt = __syncthreads_or(is_in_doubt);
    #pragma unroll ${"" if is_resident else 1}
    for (int block = 0; block < ${tiles.SPAN}; block += 32) {
        if (piece + block >= ${width})
            continue;
        float sums[32];
        #pragma unroll
        for (int i = 0; i < 32; i++)
            sums[i] = ${array("piece + block + i")}${" * row_scales[BLOCK_ROW(i)]" if scale else ""};
        #pragma unroll 1
        for (int step = 0; step < ${tiles.TILE // 8} && !is_in_doubt; step++) {
${indent(capture(step, recipe, tiles.pair(slot, "8 * step + 2 * IN_QUAD + r / 2 % 2", "FACTOR_ROW(r)"), tiles.staged("8 * step + 2 * IN_QUAD + h", "block + 8 * n + QUAD", False)), " " * 12)}
        }
        #pragma unroll
        for (int i = 0; i < 32; i++)
            ${array("piece + block + i")} = sums[i];
    }
    if (is_in_doubt) {
${indent(otherwise, " " * 8)}
    }
}
BARRIER();\
</%def>

## Each row takes its sums out of the fragments. `add` is a statement on `value`, which is entry `k`.
## A kernel that pauses must skip this, and kernels/fold.mako runs whatever says BARRIER even then.
<%def name="flush(tiles, width, array, is_resident, add)">\
#pragma unroll ${"" if is_resident else 1}
for (int block = 0; block < ${width}; block += 32) {
    __syncthreads();
    #pragma unroll
    for (int i = 0; i < 32; i++) {
        ${tiles.pair(0, "BLOCK_COLUMN(i)", "BLOCK_ROW(i)")} = ${array("block + i")};
        ${array("block + i")} = 0;
    }
    __syncthreads();
    #pragma unroll 4
    for (int k = block; k < block + 32 && k < ${width}; k++) {
        const float value = ${tiles.pair(0, "k - block", "ITEM_ID")};
        ${add}
    }
}\
</%def>
