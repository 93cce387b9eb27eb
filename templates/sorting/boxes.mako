## The least and the greatest values under each node of a tree. Floats are compared as integers, through their bits, so
## that every type takes the same code and no device rounds or flushes them. An item is one channel of one node.
<% T = "i64" if bits in ("i64", "uint") else "int" %>\
/* Maps bits to an integer in the order of the values, and back. */
% if infinity:
INLINE ${T} ordered(${T} bits) { return bits < 0 ? bits ^ (${T})${hex(magnitude)} : bits; }
INLINE int is_nan(${T} bits) { return (bits & (${T})${hex(magnitude)}) > (${T})${hex(infinity)}; }
% else:
INLINE ${T} ordered(${T} bits) { return bits; }
INLINE int is_nan(${T} bits) { return 0; }
% endif

/* Joins `count` ranges, which are `step` apart. A range's greatest value is `gap` after its least. */
INLINE void enclose(GLOBAL ${bits}* box, i64 width, GLOBAL const ${bits}* values, i64 count, i64 step, i64 gap)
{
    ${T} least = ordered(values[0]), most = ordered(values[gap]);
    for (i64 at = step; at < count * step; at += step) {
        const ${T} low = ordered(values[at]), high = ordered(values[at + gap]);
        least = LESSER(least, low), most = GREATER(most, high);
    }
    /* In this order a NaN lies beyond one infinity or the other, so it shows at one end. */
    least = ordered(least), most = ordered(most);
    least = is_nan(most) ? most : least;
    box[0] = least;
    box[width] = is_nan(least) ? least : most;
}

/* A leaf past the end repeats the last point, which changes no box that has any points. */
${headers["leaf_boxes"]}
{
    const i64 start = ((first_group + GROUP_ID) * ${group_size} + ITEM_ID) * ${run_length};
    for (i64 item = start; item < start + ${run_length} && item < items; item++) {
        const i64 channel = item % width, entry = item / width / leaves, number = item / width % leaves;
        const i64 first = LESSER(number * leaf, points - 1), count = number * leaf < points ? LESSER(leaf, points - first) : 1;
        GLOBAL ${bits}* box = boxes + ((2 * entry + 1) * leaves + number) * 2 * width + channel;
        if (points)
            enclose(box, width, values + (entry * points + first) * width + channel, count, width, 0);
        else
            box[0] = box[width] = 0;
    }
}

/* Makes the nodes from `first_node` up to `base` out of the level that starts at `base`. Node 0 is as the root. */
${headers["inner_boxes"]}
{
    const i64 start = ((first_group + GROUP_ID) * ${group_size} + ITEM_ID) * ${run_length}, nodes = base - first_node;
    for (i64 item = start; item < start + ${run_length} && item < items; item++) {
        const i64 channel = item % width, entry = item / width / nodes, node = first_node + item / width % nodes;
        GLOBAL ${bits}* tree = boxes + entry * 4 * leaves * width + channel;
        i64 first = GREATER(node, 1), count = 1;
        while (first < base)
            first *= 2, count *= 2;
        enclose(tree + node * 2 * width, width, tree + first * 2 * width, count, 2 * width, width);
    }
}
