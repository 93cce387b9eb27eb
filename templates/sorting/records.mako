## The records that a k-d sort moves, and the choice of a cell's axis. See `_compiler/sorting.py` for the layout.
<%! from textwrap import indent %>\
## Stores an array's element at `target` as one word or two. A float's `size` is its bits without the sign.
<%def name="encode(target, element, storage, dialect)" buffered="True">\
<%
    is_wide = storage.endswith("64")
    T, most, to_bits = ("i64", "MOST_I64", dialect.double_as_long) if is_wide else ("int", "MOST_INT", dialect.float_as_int)
    widen = {"float16": "widen_f16", "bfloat16": "widen_bf16"}.get(storage, "")
%>\
% if "float" in storage:
const ${T} bits = ${to_bits}(${widen}(${element})), size = bits & ${most}, key = bits < 0 ? -size : size;
% else:
const ${T} key = (${T})((i64)${element}${" + LEAST_INT" * (storage == "uint32")});
% endif
% if is_wide:
${target}[0] = (int)(key >> 32);
${target}[1] = (int)((uint)key ^ 0x80000000u);
% else:
${target}[0] = key;
% endif
</%def>

<%def name="definitions(layout, dialect)">\
<% wide, T = layout.axis_words == 2, "i64" if layout.axis_words == 2 else "int" %>\
#define WORDS ${layout.words}
#define INDEX ${layout.index_word}
#define KEY_WORDS ${layout.key_words}
typedef ${T} coordinate;
#define MOST_COORDINATE ${"MOST_I64" if wide else "MOST_INT"}

/* Where a record has one word of its key: the labels come first, and then the coordinate along the cell's axis. */
INLINE int key_word(int word, int axis) { return word < ${layout.label_words} ? word : word + axis * ${layout.axis_words}; }

INLINE coordinate coordinate_of(GLOBAL const int* record, int axis)
{
    record += key_word(${layout.label_words}, axis);
    return ${"(i64)record[0] * ((i64)1 << 32) + ((uint)record[1] ^ 0x80000000u)" if wide else "record[0]"};
}

% if layout.is_float:
<% F = "double" if wide else "float" %>\
typedef ${F} extent;
INLINE extent halved(coordinate key)
{
    const extent size = ${dialect.long_as_double if wide else dialect.int_as_float}(key < 0 ? -key : key) * 0.5f;
    return key < 0 ? -size : size;
}
INLINE extent extent_of(coordinate least, coordinate most) { return halved(most) - halved(least); }
% else:
typedef i64 extent;
INLINE extent extent_of(i64 least, i64 most) { return least < 0 && most > MOST_I64 + least ? MOST_I64 : most - least; }
% endif

/* One position in each 32nd of a cell, at offsets that no lattice or sorted input falls in step with. */
INLINE int sample_position(int sample, int length)
{
    return length <= 32 ? sample : (int)(((i64)sample << 16 | ((uint)(sample + 1) * 0x9e3779b9u) >> 16) * length >> 21);
}
</%def>

## Sets `axis` to the widest in a sample of the cell, which ignores most outliers. `record` is the one at `position`.
## If the sample shows no extent the levels take turns, since a few other points may hide among duplicates.
## `by_vectors` takes four words of a record at a time, for coordinates of one word.
<%def name="widest_axis(layout, record, by_vectors)">\
<%
    T, most = ("int4", "(int4)MOST_INT") if by_vectors else ("coordinate", "MOST_COORDINATE")
    first, end, step = (layout.label_words // 4 * 4 - layout.label_words, layout.axes, 4) if by_vectors else (0, layout.axes, 1)
%>\
axis = level % ${max(1, layout.axes)};
extent widest = 0;
for (int other = ${first}; other < ${end}; other += ${step}) {
    ${T} least = ${most}, most = -${most} - 1;
    for (int sample = 0; sample < LESSER(length, 32); sample++) {
        const int position = sample_position(sample, length);
% if by_vectors:
        const int4 value = *(GLOBAL const int4*)(${record} + ${layout.label_words} + other);
% else:
        const coordinate value = coordinate_of(${record}, other);
% endif
        const ${T} finite = ${"value == %s ? most : value" % most if layout.is_float else "value"};
        least = LESSER(least, value), most = GREATER(most, finite);
    }
% for lane, part in enumerate((".s0", ".s1", ".s2", ".s3") if by_vectors else ("",)):
    if (other + ${lane} >= 0 && other + ${lane} < ${end} && least${part} < most${part}) {
        const extent width = extent_of(least${part}, most${part});
        axis = width > widest ? other + ${lane} : axis;
        widest = GREATER(width, widest);
    }
% endfor
}
</%def>

## Sets `is_less` and `is_equal`. `left` and `right` give each word of the two keys.
<%def name="compare(layout, left, right)">\
int is_less = ${left(0)} < ${right(0)}, is_equal = ${left(0)} == ${right(0)};
% for word in range(1, layout.key_words):
is_less |= is_equal & (${left(word)} < ${right(word)});
is_equal &= ${left(word)} == ${right(word)};
% endfor
</%def>

## Makes a record of each point. A group takes `chunk` points of one batch entry.
<%def name="load(header, layout, dialect, group_size, broadcast)">\
${header}
{
    const i64 group = first_group + GROUP_ID, chunks = (points + chunk - 1) / chunk;
    const i64 entry = group / chunks, start = group % chunks * chunk, end = LESSER(points, start + chunk);
${indent(broadcast, "    ")}\
    for (i64 point = start + ITEM_ID; point < end; point += ${group_size}) {
        GLOBAL int* record = target + (entry * points + point) * WORDS;
% if layout.labels:
        for (int label = 0; label < ${layout.labels}; label++) {
            const i64 at = (entry_b * points + point) * ${layout.labels} + label;
            GLOBAL int* words = record + label * ${layout.label_words // layout.labels};
${indent(encode("words", "labels[at]", layout.label_storage, dialect), " " * 12)}\
        }
% endif
        GLOBAL int* axes = record + ${layout.label_words};
        int is_finite = 1;
        for (int axis = 0; axis < ${layout.axes}; axis++) {
            const i64 at = (entry_a * points + point) * ${layout.axes} + axis;
            GLOBAL int* words = axes + axis * ${layout.axis_words};
${indent(encode("words", "coordinates[at]", layout.storage, dialect), " " * 12)}\
% if layout.is_float:
            is_finite &= size < ${"(i64)0x7ff << 52" if layout.axis_words == 2 else "0x7f800000"};
% endif
        }
        /* A point with a NaN or an infinity goes last along every axis, so that all such points end up together. */
        if (RARELY(!is_finite))
            for (int word = 0; word < ${layout.axes * layout.axis_words}; word++)
                axes[word] = MOST_INT;
        record[INDEX] = (int)point;
% for word in range(layout.index_word + 1, layout.words):
        record[${word}] = 0;
% endfor
    }
}
</%def>
