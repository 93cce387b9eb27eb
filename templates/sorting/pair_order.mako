## Turns lists of columns, in any order, into the rows and the columns of the pairs in row-major order. It is for a CPU.
## A list has no column twice. A group takes `chunk` lists.
<% most = 128 %>\
typedef int${lanes} unaligned_int __attribute__((aligned(4)));
typedef long${lanes} unaligned_long __attribute__((aligned(8)));

/* The place of a column is the number of smaller ones. Counting those takes vectors, and no branch. It reads
   whole vectors, and so up to ${2 * lanes} values past the list. */
INLINE void sort_short(GLOBAL const int* RESTRICT keys, int length, int* RESTRICT sorted)
{
    int ranks[${most}];
    for (int first = 0; first < length; first += ${2 * lanes}) {
        const int${lanes} low = *(GLOBAL const unaligned_int*)(keys + first);
        const int${lanes} high = *(GLOBAL const unaligned_int*)(keys + first + ${lanes});
        int${lanes} low_ranks = 0, high_ranks = 0;
        for (int k = 0; k < length; k++) {
            low_ranks -= (int${lanes})(keys[k]) < low;
            high_ranks -= (int${lanes})(keys[k]) < high;
        }
        *(unaligned_int*)(ranks + first) = low_ranks;
        *(unaligned_int*)(ranks + first + ${lanes}) = high_ranks;
    }
    for (int k = 0; k < length; k++)
        sorted[ranks[k]] = keys[k];
}

/* A radix sort, a byte at a time, that goes back and forth between `sorted` and `spare`. */
INLINE void sort_long(GLOBAL const int* list, i64 length, int digits, GLOBAL i64* sorted, GLOBAL i64* spare)
{
    int is_sorted = 1;
    for (i64 k = 1; k < length; k++)
        is_sorted &= list[k - 1] < list[k];
    digits = is_sorted ? 0 : digits;
    GLOBAL i64* source = digits % 2 ? spare : sorted;
    for (i64 k = 0; k < length; k++)
        source[k] = list[k];
    for (int shift = 0; shift < 8 * digits; shift += 8) {
        GLOBAL i64* target = source == sorted ? spare : sorted;
        int places[256];
        for (int bin = 0; bin < 256; bin++)
            places[bin] = 0;
        for (i64 k = 0; k < length; k++)
            places[source[k] >> shift & 255]++;
        for (int bin = 0, before = 0; bin < 256; bin++) {
            const int count = places[bin];
            places[bin] = before;
            before += count;
        }
        for (i64 k = 0; k < length; k++)
            target[places[source[k] >> shift & 255]++] = source[k];
        source = target;
    }
}

${header}
{
    const i64 first = (first_group + GROUP_ID) * chunk, end = LESSER(first + chunk, lists);
    GLOBAL i64* rows = indices + row_axis * pairs;
    GLOBAL i64* columns = rows + pairs;
    for (i64 list = first, row = first % points; list < end; list++, row = row + 1 < points ? row + 1 : 0) {
        /* After a walk of a tree, the lists lie in the tree's order. */
        GLOBAL const int* ahead = listed + starts[LESSER(list + 8, lists - 1)];
        PREFETCH(ahead);
        PREFETCH(ahead + 16);
        PREFETCH(ahead + 32);
        const i64 place = bounds[list], length = bounds[list + 1] - place;
        if (length > ${most} || starts[list] + length + ${2 * lanes} > pairs) {
            sort_long(listed + starts[list], length, (int)digits, columns + place, rows + place);
            for (i64 k = 0; k < length; k++)
                rows[place + k] = row;
            continue;
        }
        int sorted[${most}];
        sort_short(listed + starts[list], (int)length, sorted);
        /* Whole blocks are quicker to write. What goes past this list's end is overwritten by the group's later lists. */
        int k = 0;
        for (; k < length && place + k + ${2 * lanes} <= bounds[end]; k += ${2 * lanes}) {
            for (int line = 0; line < ${2 * lanes}; line += 8) {
                PREFETCH(rows + place + k + line + 256);
                PREFETCH(columns + place + k + line + 256);
            }
% for part in (0, lanes):
            *(GLOBAL unaligned_long*)(rows + place + k + ${part}) = row;
            *(GLOBAL unaligned_long*)(columns + place + k + ${part}) = convert_long${lanes}(*(unaligned_int*)(sorted + k + ${part}));
% endfor
        }
        for (; k < length; k++)
            rows[place + k] = row, columns[place + k] = sorted[k];
    }
}
