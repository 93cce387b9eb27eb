## Moves one entry of `lanes` neighbouring rows between row-major memory and a vector.
% for space, stored, dtype in loaders:
<% test = " != 0" if dtype.label == "bool" else "" %>\
<% widen = f"widen_{stored}({{}})".format if stored in ("f16", "bf16") else str %>\
% if lanes == 1:
INLINE ${dtype.c_name()} load_${space.lower()}_${stored}_as_${dtype.label}(${space} const ${stored}* first, i64 width, i64 row, i64 rows)
{
    return ${widen("first[(row < rows ? row : rows - 1) * width]")}${test};
}
% else:
static __attribute__((noinline)) ${dtype.c_name(lanes)} load_${space.lower()}_${stored}_as_${dtype.label}(
    ${space} const ${stored}* first, i64 width, i64 row, i64 rows)
{
    const i64 start = (row < rows ? row : rows - 1) * width, last = (rows - 1) * width;
<% value = lambda at: widen(f"first[{at}]") + (test and test + " ? -1 : 0") %>\
<% vector = lambda at: ", ".join("(%s)(%s)" % (dtype.c_name(), value(at(lane))) for lane in range(lanes)) %>\
    if (row + ${lanes} <= rows)
        return (${dtype.c_name(lanes)})(${vector(lambda lane: "start + %d * width" % lane)});
    return (${dtype.c_name(lanes)})(${vector(lambda lane: "start + {0} * width < last ? start + {0} * width : last".format(lane))});
}
% endif

% endfor
% for dtype in stored_types:
% if lanes == 1:
INLINE void store_${dtype.label}(GLOBAL ${dtype.c_name()}* first, i64 width, i64 row, i64 rows, ${dtype.c_name()} value)
{
    if (row < rows)
        first[row * width] = value;
}
% else:
static __attribute__((noinline)) void store_${dtype.label}(
    GLOBAL ${dtype.c_name()}* first, i64 width, i64 row, i64 rows, ${dtype.c_name(lanes)} all)
{
    union { ${dtype.c_name(lanes)} all; ${dtype.c_name()} lane[${lanes}]; } value;
    value.all = all;
    for (int l = 0; l < ${lanes} && row + l < rows; l++)
        first[(row + l) * width] = value.lane[l];
}
% endif

% endfor
% for dtype in totals:
% if lanes == 1:
INLINE ${dtype.c_name()} sum_rows_${dtype.label}(i64 row, i64 rows, ${dtype.c_name()} value)
{
    return row < rows ? value : 0;
}
% else:
static __attribute__((noinline)) ${dtype.c_name()} sum_rows_${dtype.label}(i64 row, i64 rows, ${dtype.c_name(lanes)} all)
{
    union { ${dtype.c_name(lanes)} all; ${dtype.c_name()} lane[${lanes}]; } value;
    value.all = all;
    ${dtype.c_name()} sum = 0;
    for (int l = 0; l < ${lanes} && row + l < rows; l++)
        sum += value.lane[l];
    return sum;
}
% endif

% endfor
