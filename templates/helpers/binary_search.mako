## Finds, for each lane, the first of some sorted bounds that lies above its key. A lane keeps the keys between which
## that answer holds, so a row that goes through the columns in order seldom searches again.
<% ints, longs = ("int", "i64") if lanes == 1 else ("int%d" % lanes, "long%d" % lanes) %>\
typedef union { ${ints} all; int lane[${lanes}]; } int_lanes;
typedef union { ${longs} all; i64 lane[${lanes}]; } long_lanes;
typedef struct { long_lanes rank; int_lanes low, high; } search_result;

${"INLINE" if lanes == 1 else "static __attribute__((noinline))"} void search(
    GLOBAL const int* bounds, ${longs} all_firsts, ${longs} all_ends, ${ints} all_keys, search_result* found)
{
    long_lanes firsts, ends;
    int_lanes keys;
    firsts.all = all_firsts;
    ends.all = all_ends;
    keys.all = all_keys;
    i64 first = -1, end = -1, rank = 0;
    int low = 0, high = 0;
    for (int l = 0; l < ${lanes}; l++) {
        const int key = keys.lane[l];
        if (found->low.lane[l] <= key && key < found->high.lane[l])
            continue;
        if (firsts.lane[l] != first || ends.lane[l] != end || key < low || key >= high) {
            rank = first = firsts.lane[l];
            end = ends.lane[l];
            for (i64 left = end - first; left > 0; left /= 2)
                rank += bounds[rank + (left - 1) / 2] <= key ? (left + 1) / 2 : 0;
            low = rank > first ? bounds[rank - 1] : 0;
            high = rank < end ? bounds[rank] : 0x7fffffff;
        }
        found->rank.lane[l] = rank;
        found->low.lane[l] = low;
        found->high.lane[l] = high;
    }
}
