## Records a bad index for the host. Work-items may race here: any one of their indices will do.
% for dtype, lanes in reporters:
${"INLINE" if lanes == 1 else "static __attribute__((noinline))"} void report_${dtype.c_name(lanes)}(
    GLOBAL i64* report, ${"int" if lanes == 1 else "int%d" % lanes} all_valid, ${dtype.c_name(lanes)} all_indices, i64 size)
{
    union { ${"int" if lanes == 1 else "int%d" % lanes} all; int lane[${lanes}]; } valid = {all_valid};
    union { ${dtype.c_name(lanes)} all; ${dtype.c_name()} lane[${lanes}]; } indices = {all_indices};
    for (int l = 0; l < ${lanes}; l++)
        if (!valid.lane[l])
            *(GLOBAL ${dtype.c_name()}*)(report + 1) = indices.lane[l];
    report[0] = ${failed};
    report[2] = size;
}

% endfor
