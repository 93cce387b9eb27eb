## Joins the states that the splits left, and finishes them. An item is one channel of one row of one batch entry.
## With several `runs`, a batch entry's parts are cut into as many, and each leaves a state for a second launch to join.
${signature}
{
    const i64 start = (GROUP_ID * ${group_size} + ITEM_ID) * ${run_length};
    for (i64 item = start; item < start + ${run_length} && item < items; item++) {
% if vector_body:
## Neighbouring items of one batch entry lie side by side in every part, so a vector of them can be merged at once.
        const i64 stride = rows * channels, before = item / stride, at = item + before * (parts - 1) * stride;
        if (item + ${lanes} <= start + ${run_length} && item + ${lanes} <= (before + 1) * stride) {
${vector_body}
            item += ${lanes - 1};
            continue;
        }
% endif
        const i64 row = channels == 1 ? item : item / channels;
        const i64 channel = item - row * channels;
% if is_segmented:
        const i64 own = row % rows, first = row / rows * parts;
% else:
        i64 first = row, first_part = 0, end_part = parts;
        if (parts != 1) {
            i64 entry = row / rows;
            first -= entry * rows;
            if (runs > 1) {
                const i64 run = entry % runs;
                entry /= runs;
                first_part = run * parts / runs;
                end_part = (run + 1) * parts / runs;
            }
            first += entry * parts * rows;
        }
% endif
${body}
    }
}
