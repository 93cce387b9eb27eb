## The k-d sort for a GPU, one level at a time. Many groups share a large cell, a chunk each: they find its median by a
## radix selection, a byte at a time, and then move its records. One group finishes a cell that has a point for each item.
## A cell's state is its axis, the rank that is sought among the keys which match the pivot so far, and the pivot.
<%! from textwrap import indent %>\
<%def name="cell_of_group()">\
    const i64 cell = first_group + GROUP_ID, span = (i64)1 << level, cells = (points + span - 1) / span;
    const i64 entry = cell / cells, start = cell % cells * span;
    const int length = (int)LESSER(points - start, span);
</%def>\
<%def name="chunk_of_group()">\
    const i64 group = first_group + GROUP_ID, span = (i64)1 << level, chunks = (points + chunk - 1) / chunk;
    const i64 entry = group / chunks, first = group % chunks * chunk, end = LESSER(points, first + chunk);
    const i64 start = first >> level << level, cell = entry * ((points + span - 1) >> level) + (first >> level);
    GLOBAL const int* state = states + cell * STATE_WORDS;
    const int axis = state[0];
% for word in range(layout.key_words):
    const int place${word} = key_word(${word}, axis), pivot${word} = state[${2 + word}];
% endfor
</%def>\
<% with_pivot = compare("record[place{}]".format, "pivot{}".format) %>\
#define ITEMS ${group_size}
#define BINS ${bins}
#define STATE_WORDS ${layout.state_words}

/* Returns the sum of the values of the items before this one. `sums` is left with the sums that include each item. */
INLINE int sum_before(IN_LOCAL int* sums, int value)
{
    int sum = value;
    BARRIER();
    sums[ITEM_ID] = sum;
    BARRIER();
    for (int step = 1; step < ITEMS; step *= 2) {
        sum += ITEM_ID >= step ? sums[ITEM_ID - step] : 0;
        BARRIER();
        sums[ITEM_ID] = sum;
        BARRIER();
    }
    return sum - value;
}

${headers["choose_axis"]}
{
${cell_of_group()}\
    for (int bin = ITEM_ID; bin < BINS; bin += ITEMS)
        histograms[cell * BINS + bin] = 0;
    if (ITEM_ID == 0) {
        int axis;
${indent(widest_axis("source + (entry * points + start + position) * WORDS"), " " * 8)}\
        GLOBAL int* state = states + cell * STATE_WORDS;
        state[0] = axis;
        state[1] = (int)(span / 2);
        for (int word = 0; word < KEY_WORDS; word++)
            state[2 + word] = LEAST_INT;
    }
}

${headers["count_digits"]}
{
    LOCAL int counts[BINS];
${chunk_of_group()}\
    const int word = (int)digit / 4, shift = 24 - (int)digit % 4 * 8, place = key_word(word, axis);
    const uint pivot = state[2 + word];
    for (int bin = ITEM_ID; bin < BINS; bin += ITEMS)
        counts[bin] = 0;
    BARRIER();
    for (i64 point = first + ITEM_ID; point < end; point += ITEMS) {
        GLOBAL const int* record = source + (entry * points + point) * WORDS;
        /* The pivot's unknown digits are those of the least key, so a matching key leaves just its next digit. */
        const uint bin = ((uint)record[place] ^ pivot) >> shift;
        if (bin < BINS${"".join(f" && (word <= {each} || record[place{each}] == pivot{each})" for each in range(layout.key_words - 1))})
            ${dialect.atomic_add}(&counts[bin], 1);
    }
    BARRIER();
    for (int bin = ITEM_ID; bin < BINS; bin += ITEMS)
        if (counts[bin])
            ${dialect.atomic_add}(&histograms[cell * BINS + bin], counts[bin]);
}

${headers["choose_digit"]}
{
    LOCAL int sums[ITEMS];
    LOCAL int chosen[2];
    const i64 cell = first_group + GROUP_ID;
    GLOBAL int* state = states + cell * STATE_WORDS;
    GLOBAL int* counts = histograms + cell * BINS + ITEM_ID * (BINS / ITEMS);
    if (ITEM_ID == 0)
        chosen[0] = 0, chosen[1] = state[1];
    int total = 0;
    for (int bin = 0; bin < BINS / ITEMS; bin++)
        total += counts[bin];
    const int before = sum_before(sums, total);
    int rank = chosen[1] - before;
    BARRIER();
    for (int bin = 0; bin < BINS / ITEMS; bin++) {
        if (rank >= 0 && rank < counts[bin])
            chosen[0] = ITEM_ID * (BINS / ITEMS) + bin, chosen[1] = rank;
        rank -= counts[bin];
        counts[bin] = 0;
    }
    BARRIER();
    if (ITEM_ID == 0) {
        state[1] = chosen[1];
        state[2 + digit / 4] ^= (int)((uint)chosen[0] << (24 - digit % 4 * 8));
    }
}

/* Counts a chunk's keys that are below the pivot, and those that equal it. */
${headers["tally"]}
{
    LOCAL int sums[ITEMS];
${chunk_of_group()}\
    int both = 0;
    for (i64 point = first + ITEM_ID; point < end; point += ITEMS) {
        GLOBAL const int* record = source + (entry * points + point) * WORDS;
${indent(with_pivot, " " * 8)}\
        both += is_less | is_equal << 16;
    }
    both += sum_before(sums, both);
    if (ITEM_ID == ITEMS - 1)
        tallies[2 * group] = both & 0xffff, tallies[2 * group + 1] = both >> 16;
}

/* Replaces each tally by the sum of those before it in its cell. */
${headers["sum_tallies"]}
{
    LOCAL int sums[ITEMS];
${cell_of_group()}\
    const i64 chunks = (length + chunk - 1) / chunk, share = (chunks + ITEMS - 1) / ITEMS;
    const i64 first = ITEM_ID * share, end = LESSER(chunks, first + share);
    GLOBAL int* own = tallies + 2 * (entry * ((points + chunk - 1) / chunk) + start / chunk);
    int less = 0, equal = 0;
    for (i64 at = first; at < end; at++)
        less += own[2 * at], equal += own[2 * at + 1];
    less = sum_before(sums, less);
    equal = sum_before(sums, equal);
    for (i64 at = first; at < end; at++) {
        const int more_less = own[2 * at], more_equal = own[2 * at + 1];
        own[2 * at] = less, own[2 * at + 1] = equal;
        less += more_less, equal += more_equal;
    }
}

${headers["partition"]}
{
    LOCAL int sums[ITEMS];
${chunk_of_group()}\
    const int ties = state[1], is_whole = points - start <= span / 2;
    int less = tallies[2 * group], equal = tallies[2 * group + 1];
    for (i64 tile = first; tile < end; tile += ITEMS) {
        const i64 point = tile + ITEM_ID;
        GLOBAL const int* record = source + (entry * points + LESSER(point, end - 1)) * WORDS;
${indent(with_pivot, " " * 8)}\
        const int before = sum_before(sums, point < end ? is_less | is_equal << 16 : 0);
        const int equal_before = equal + (before >> 16), lefts = less + (before & 0xffff) + LESSER(equal_before, ties);
        const int goes_left = is_less | (is_equal & (equal_before < ties));
        const i64 position = is_whole ? point : goes_left ? start + lefts : span / 2 + point - lefts;
        if (point < end)
            for (int word = 0; word < WORDS; word++)
                target[(entry * points + position) * WORDS + word] = record[word];
        less += sums[ITEMS - 1] & 0xffff, equal += sums[ITEMS - 1] >> 16;
    }
}

/* The records stay where they are, and `slots` says which one is at each position. */
${headers["finish"]}
{
    LOCAL int sums[ITEMS];
    LOCAL int slots[ITEMS];
    LOCAL int axes[ITEMS];
    LOCAL int keys[KEY_WORDS * ITEMS];
    const i64 group = first_group + GROUP_ID, groups = (points + ITEMS - 1) / ITEMS, first = group % groups * ITEMS;
    const i64 offset = group / groups * points + first;
    const int item = ITEM_ID, count = (int)LESSER(points - first, ITEMS);
    GLOBAL const int* records = source + offset * WORDS;
    slots[item] = LESSER(item, count - 1);
    BARRIER();
    for (int level = ${group_size.bit_length() - 1}; level >= ${last_level}; level--) {
        const int start = item >> level << level, length = LESSER(count - start, 1 << level), middle = 1 << (level - 1);
        const int slot = slots[item];
        if (item == start) {
            int axis;
${indent(widest_axis("records + slots[start + position] * WORDS"), " " * 12)}\
            axes[start] = axis;
        }
        BARRIER();
% for word in range(layout.key_words):
        const int key${word} = keys[${word} * ITEMS + item] = records[slot * WORDS + key_word(${word}, axes[start])];
% endfor
        BARRIER();
        int rank = 0;
        for (int other = start; other < start + length; other++) {
${indent(compare("keys[{} * ITEMS + other]".format, "key{}".format), " " * 12)}\
            rank += is_less | (is_equal & (other < item));
        }
        const int before = sum_before(sums, rank < middle);
        const int lefts = before - (start ? sums[start - 1] : 0);
        if (item < count)
            slots[rank < middle ? start + lefts : middle + item - lefts] = slot;
        BARRIER();
    }
    if (item < count)
        order[offset + item] = records[slots[item] * WORDS + INDEX];
}
