## Sets `items` words of 32 bits to zero, ahead of a `fold` that adds to tables or reports bad indices.
${signature}
{
    const i64 start = (GROUP_ID * ${plan.group_size} + ITEM_ID) * ${run_length};
    const i64 end = start + ${run_length} < items ? start + ${run_length} : items;
    #pragma unroll 8
    for (i64 item = start; item < end; item++)
        words[item] = 0;
}
