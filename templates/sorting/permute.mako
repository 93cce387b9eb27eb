## Copies the rows of an array into an order, or back. A group takes `chunk` rows of one batch entry.
<%! from textwrap import indent %>\
${header}
{
    const i64 group = first_group + GROUP_ID, chunks = (points + chunk - 1) / chunk;
    const i64 entry = group / chunks, start = group % chunks * chunk, rows = LESSER(points - start, chunk);
${indent(broadcast, "    ")}\
    source += entry_a * points * width;
    target += entry * points * width;
    order += entry_b * points + start;
% if not is_gpu:
    for (i64 row = 0; row < rows; row++) {
        /* Rows are far apart in memory. Asking early for a later one lets their cache misses overlap. */
        const i64 ahead = order[LESSER(row + 32, rows - 1)] * width;
        PREFETCH((is_inverse ? target : source) + ahead);
        PREFETCH((is_inverse ? target : source) + ahead + width - 1);
        const i64 sorted = (start + row) * width, original = order[row] * width;
        const i64 from = is_inverse ? sorted : original, to = is_inverse ? original : sorted;
        for (i64 channel = 0; channel < width; channel++)
            target[to + channel] = source[from + channel];
    }
% else:
    for (i64 element = ITEM_ID; element < rows * width; element += ${group_size}) {
        const uint row = rows == 1 ? 0 : (uint)element / (uint)width;
        const i64 sorted = start * width + element, original = (order[row] - (i64)row) * width + element;
        target[is_inverse ? original : sorted] = source[is_inverse ? sorted : original];
    }
% endif
}
