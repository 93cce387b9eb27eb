## The helpers of codegen/tree_walk.py.
INLINE int sum_lanes(int${lanes if lanes > 1 else ""} x)
{
% if lanes > 1 and not dialect.has_math_builtins:
    return __builtin_reduce_add(x);
% else:
    return ${" + ".join(f"x.s{lane:x}" for lane in range(lanes)) if lanes > 1 else "x"};
% endif
}
% if is_resumable:

#define ADD_ONE(counter) ${dialect.atomic_add}(counter, 1)
% endif
