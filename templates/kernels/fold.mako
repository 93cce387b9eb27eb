## The skeleton of `fold`: it finds the group's batch entry, columns and memory. codegen/loop_nest.py builds `body`.
## Several groups share a work-group. None of them uses a barrier or local memory.
<%def name="packed(plan)">
INLINE i64 packed_group(void) { return GROUP_ID * ${plan.groups_per_block} + ITEM_ID / ${plan.group_size}; }
INLINE int packed_item(void) { return ITEM_ID % ${plan.group_size}; }
#undef GROUP_ID
#undef ITEM_ID
#define GROUP_ID packed_group()
#define ITEM_ID packed_item()
</%def>\
${signature}
{
% for name, (dtype, length, lanes) in local_arrays.items():
    LOCAL ${dtype.c_name(lanes)} ${name}[${length}]${"" if lanes > 1 else " __attribute__((aligned(16)))"};
% endfor
    const i64 group = first_group + GROUP_ID;
% if plan.groups_per_block > 1:
    if (group >= end_group)
        return;
% endif
## A division takes as long as a small matrix does.
    const i64 part = strips > 1 ? group / strips : group, strip = group - part * strips;
    i64 batch = splits > 1 ? part / splits : part;
    const i64 first_column = (part - batch * splits) * span;
    const i64 end_column = first_column + span < columns ? first_column + span : columns;
% for axis in reversed(range(1, batch_rank)):
    const i64 batch${axis} = batch % batch_size${axis};
    batch /= batch_size${axis};
% endfor
% if batch_rank:
    const i64 batch0 = batch;
% endif
% for name, offset in batch_offsets:
    ${name} += ${offset};
% endfor
% if has_workspace:
    workspace += WORKSPACE_ID * workspace_bytes;
% endif
% if table_caches:
    GLOBAL uchar* next_cache = workspace + ${array_bytes};
% endif
% for cache in table_caches:
    GLOBAL ${cache.type}* ${cache.name} = (GLOBAL ${cache.type}*)next_cache;
    next_cache += (${cache.length} * ${cache.entry_bytes} + 127) / 128 * 128;
% endfor
${body}
}
