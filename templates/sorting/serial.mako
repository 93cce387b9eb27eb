## The k-d sort for a CPU. One work-item splits a cell, and then its descendants depth first, while they are in cache.
## A median is found by bisecting on its value: vectors count the keys below a guess, in 32 passes at the very most.
<%! from textwrap import indent %>\
<%
    V, digits = f"int{lanes}", "0123456789abcdef"
    swizzles = ["".join(digits[lane ^ 1 << bit] for lane in range(lanes)) for bit in range(lanes.bit_length() - 1)]
%>\
% if lanes != 4 and not dialect.has_math_builtins:
typedef int int4 __attribute__((ext_vector_type(4)));
% endif
#ifndef PULSE
#define PULSE(columns)
#endif

% for name, combined in (("sum", "all + other"), ("least", "LESSER(all, other)"), ("most", "GREATER(all, other)")):
INLINE int ${name}_of_lanes(${V} all)
{
    ${V} other;
% for swizzle in swizzles:
    other = all.s${swizzle}, all = ${combined};
% endfor
    return all.s0;
}
% endfor

/* Fills the last vector with keys that are below no guess. Returns the number of vectors. */
INLINE int padded(GLOBAL int* keys, i64 count)
{
    for (; count % ${lanes}; count++)
        keys[count] = MOST_INT;
    return (int)(count / ${lanes});
}

INLINE void find_range(GLOBAL const ${V}* keys, int vectors, int* low, int* high)
{
    ${V} least = keys[0], most = least;
    for (int vector = 1; vector < vectors; vector++)
        least = LESSER(least, keys[vector]), most = GREATER(most, keys[vector]);
    *low = least_of_lanes(least), *high = most_of_lanes(most);
}

INLINE int count_below(GLOBAL const ${V}* keys, int vectors, int guess)
{
    ${V} counts = 0;
    for (int vector = 0; vector < vectors; vector++)
        counts -= keys[vector] < guess;
    return sum_of_lanes(counts);
}

/* Keeps only the keys from `low` to `high`, which are few. Returns the number of vectors. */
INLINE int narrowed(GLOBAL int* keys, int vectors, int low, int high)
{
    int count = 0;
    for (i64 vector = 0; vector < vectors; vector++) {
        const ${V} some = ((GLOBAL const ${V}*)keys)[vector];
        if (least_of_lanes((some >= low) & (some <= high)))
            for (int lane = 0; lane < ${lanes}; lane++) {
                const int key = keys[count] = keys[vector * ${lanes} + lane];
                count += (key >= low) & (key <= high);
            }
    }
    return padded(keys, count);
}

${header}
{
    const i64 group = first_group + GROUP_ID, span = (i64)1 << top_level, cells = (points + span - 1) / span;
    const i64 entry = group / cells, first = group % cells * span, end = LESSER(points, first + span);
    /* A group needs room for one cell's keys at a time. */
    GLOBAL int* keys = all_keys + entry * ((points + 15) / 16 * 16) + first;
    for (i64 start = first; start < end; start += (i64)1 << last_level) {
        int level = (int)last_level;
        while (level < top_level && !(start >> level & 1))
            level++;
        for (; level >= last_level; level--) {
            GLOBAL const int* source = (level & 1 ? odd : even) + (entry * points + start) * WORDS;
            GLOBAL int* target = (level & 1 ? even : odd) + (entry * points + start) * WORDS;
            const int length = (int)LESSER(end - start, (i64)1 << level), middle = 1 << (level - 1);
            if (length <= middle) {
                for (i64 part = 0; part < (i64)length * (WORDS / 4); part++)
                    ((GLOBAL int4*)target)[part] = ((GLOBAL const int4*)source)[part];
                continue;
            }
            int axis;
${indent(widest_axis("source + (i64)position * WORDS", by_vectors=layout.axis_words == 1), " " * 12)}\

            /* The left half gets the keys below the pivot, and the first `ties` of those that equal it. */
            int ties = middle;
% for word in range(layout.key_words):
            const int place${word} = key_word(${word}, axis);
            int pivot${word} = LEAST_INT;
            if (ties) {
                int count = 0;
                for (GLOBAL const int* record = source; record < source + (i64)length * WORDS; record += WORDS) {
                    keys[count] = record[place${word}];
                    count += ${" & ".join(f"(record[place{each}] == pivot{each})" for each in range(word)) or 1};
                }
                int low, high, vectors = padded(keys, count), dropped = 0, below = 0, up_to_high = count;
                find_range((GLOBAL const ${V}*)keys, vectors, &low, &high);
                while (below != ties && low != high) {
                    if (RARELY(vectors > 256)) {
                        PULSE(0);
                        if (up_to_high - below < vectors / 4)
                            vectors = narrowed(keys, vectors, low, high), dropped = below;
                    }
                    const int guess = (int)(((i64)low + high + 1) >> 1);
                    const int found = dropped + count_below((GLOBAL const ${V}*)keys, vectors, guess);
                    const int is_low = -(found <= ties); /* A mask, since a branch here would be mispredicted. */
                    low ^= (low ^ guess) & is_low, below ^= (below ^ found) & is_low;
                    high ^= (high ^ (guess - 1)) & ~is_low, up_to_high ^= (up_to_high ^ found) & ~is_low;
                }
                pivot${word} = low, ties -= below;
            }
% endfor

            i64 left = 0, right = middle;
            for (GLOBAL const int* record = source; record < source + (i64)length * WORDS; record += WORDS) {
${indent(compare("record[place{}]".format, "pivot{}".format), " " * 16)}\
                ties -= is_equal;
                const i64 goes_left = is_less | (is_equal & (ties >= 0));
                GLOBAL int4* moved = (GLOBAL int4*)target + (right ^ ((left ^ right) & -goes_left)) * (WORDS / 4);
% for part in range(layout.words // 4):
                moved[${part}] = ((GLOBAL const int4*)record)[${part}];
% endfor
                left += goes_left, right += 1 - goes_left;
            }
            PULSE(0);
        }
    }
    if (last_level == ${last_level})
        for (i64 point = entry * points + first; point < entry * points + end; point++)
            order[point] = ${"even" if last_level % 2 else "odd"}[point * WORDS + INDEX];
}
