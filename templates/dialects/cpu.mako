## OpenCL C for a bare clang: no headers, no built-in functions and no runtime. A group is one work-item.
<%def name="prelude(lanes, float64)">\
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#pragma OPENCL FP_CONTRACT OFF
typedef char i8;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long i64;
typedef unsigned long ulong;
% for element in ("int", "long", "float", "double"):
#define as_${element}(x) __builtin_astype((x), ${element})
% if lanes > 1:
typedef ${element} ${element}${lanes} __attribute__((ext_vector_type(${lanes})));
#define as_${element}${lanes}(x) __builtin_astype((x), ${element}${lanes})
#define convert_${element}${lanes}(x) __builtin_convertvector((x), ${element}${lanes})
% endif
% endfor
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define NOT_INLINED(function) function
#define GLOBAL __global
#define TABLE __constant
#define RESTRICT restrict
#define RARELY(test) __builtin_expect(!!(test), 0)
#define PREFETCH(address) __builtin_prefetch((const void*)(i64)(address))
#define GROUP_ID group_id
#define WORKSPACE_ID worker
#define ITEM_ID 0
#define REPORT_PROGRESS(columns) progress[0] += (columns); if (RARELY(progress[1])) return
#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
% for T in ("float", "double") * (lanes > 1):
typedef ${T}${lanes} unaligned_${T} __attribute__((aligned(4)));
INLINE __attribute__((overloadable)) ${T}${lanes} vload${lanes}(i64 k, GLOBAL const ${T}* p) { return ((GLOBAL const unaligned_${T}*)p)[k]; }
INLINE __attribute__((overloadable)) void vstore${lanes}(${T}${lanes} x, i64 k, GLOBAL ${T}* p) { ((GLOBAL unaligned_${T}*)p)[k] = x; }
% if lanes > 4:
typedef ${T} ${T}4 __attribute__((ext_vector_type(4)));
typedef ${T}4 unaligned_${T}4 __attribute__((aligned(4)));
INLINE __attribute__((overloadable)) ${T}4 vload4(i64 k, GLOBAL const ${T}* p) { return ((GLOBAL const unaligned_${T}4*)p)[k]; }
% endif
% endfor
</%def>

## Not inlined, so that no arithmetic moves across the change of floating-point mode in its caller.
<%def name="kernel(entry, parameters)">\
static __attribute__((noinline)) void ${entry.name}(
    const i64 group_id,
    const i64 worker,
    volatile GLOBAL i64* restrict progress,
    ${",\n    ".join(parameters)})\
</%def>

## Every thread calls run_<kernel> on the same block of arguments, and takes groups until none is left.
<%def name="epilogue(entries)">\
typedef union { GLOBAL void* P; i64 q; float f; double d; } argument;

/* x86 takes a hundred cycles over each subnormal result, unless it flushes them to zero. */
#if defined(__x86_64__) && defined(FLUSHES_SUBNORMALS)
#define FLUSH_SUBNORMALS() const uint mode = __builtin_ia32_stmxcsr(); __builtin_ia32_ldmxcsr(mode | 0x8000)
#define RESTORE_MODE() __builtin_ia32_ldmxcsr(mode)
#else
#define FLUSH_SUBNORMALS()
#define RESTORE_MODE()
#endif
% for entry in entries:

__attribute__((visibility("default"))) void run_${entry.name}(argument* block)
{
    const i64 groups = block[1].q, step = block[2].q;
    const argument* a = block + 5;
    const i64 worker = __sync_fetch_and_add(&block[3].q, 1);
    i64 unwatched[2] = {0, 0};
    volatile GLOBAL i64* progress = block[4].P ? (GLOBAL i64*)block[4].P + 16 * worker : (GLOBAL i64*)(i64)unwatched;
    FLUSH_SUBNORMALS();
    for (i64 first; !progress[1] && (first = __sync_fetch_and_add(&block[0].q, step)) < groups;)
        for (i64 group = first; group < first + step && group < groups; group++)
            ${entry.name}(group, worker, progress, ${", ".join("a[%d].%s" % pair for pair in enumerate(entry.parameters))});
    RESTORE_MODE();
}
% endfor
</%def>

<%def name="atomics(dtype)">
<% T, bits = dtype.c_name(), "int" if dtype.size == 4 else "long" %>\
#define peek_${dtype.label}(target) (*(volatile GLOBAL ${T}*)(target))
INLINE int swap_if_${dtype.label}(GLOBAL ${T}* target, ${T} expected, ${T} value)
{
    return __sync_bool_compare_and_swap((GLOBAL ${bits}*)target, as_${bits}(expected), as_${bits}(value));
}
</%def>
