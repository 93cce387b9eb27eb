## What all of the sorting kernels share.
## The entry of a broadcast array that belongs to the batch entry `entry`, for two arrays at once.
<%def name="broadcast(rank)">\
i64 entry_a = 0, entry_b = 0, rest = entry;
% for axis in reversed(range(rank)):
entry_a += rest % batch_size${axis} * step_a${axis};
entry_b += rest % batch_size${axis} * step_b${axis};
% if axis:
rest /= batch_size${axis};
% endif
% endfor
</%def>

<%def name="definitions()">\
#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))
#define MOST_INT 0x7fffffff
#define LEAST_INT (-MOST_INT - 1)
#define MOST_I64 ((i64)0x7fffffffffffffff)
</%def>
