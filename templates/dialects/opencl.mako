## OpenCL C 1.2, for a driver's compiler.
<%def name="prelude(lanes, float64)">\
% if float64:
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
% endif
## Products are fused only where the source says so: a value must round alike in every kernel that computes it.
#pragma OPENCL FP_CONTRACT OFF
typedef char i8;
typedef long i64;
#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define NOT_INLINED(function) function
#define GLOBAL __global
#define LOCAL __local
#define IN_LOCAL __local
#define CONSTANT __constant
#define WORKSPACE_ID GROUP_ID
#define TABLE __constant
#define RESTRICT restrict
#ifdef __clang__
#define RARELY(test) __builtin_expect(!!(test), 0)
#else
#define RARELY(test) (test)
#endif
#if defined(__clang__) && (defined(__x86_64__) || defined(__aarch64__))
#define PREFETCH(address) __builtin_prefetch((const void*)(i64)(address))
#else
#define PREFETCH(address)
#endif
## AMD's scheduler would start more loads than there are registers for.
#if defined(__AMDGCN__) && defined(__has_builtin)
#if __has_builtin(__builtin_amdgcn_sched_barrier)
#define KEEP_ORDER() __builtin_amdgcn_sched_barrier(0)
#endif
#endif
## These choose the instructions of math/gpu_estimates.mako. The backend defines INTEL_GPU: no macro of the compiler does.
#if defined(__NV_CL_C_VERSION) || defined(__NVPTX__)
#define NVIDIA_GPU
#elif defined(__AMDGCN__) && defined(__has_builtin)
#if __has_builtin(__builtin_amdgcn_exp2f)
#define AMD_GPU
#endif
#endif
#define GROUP_ID ((i64)get_group_id(0))
#define ITEM_ID ((int)get_local_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
</%def>

<%def name="kernel(entry, parameters)">\
#ifdef SUB_GROUP_SIZE
__attribute__((intel_reqd_sub_group_size(SUB_GROUP_SIZE)))
#endif
__kernel __attribute__((reqd_work_group_size(${entry.group_size}, 1, 1)))
void ${entry.name}(
    ${",\n    ".join(parameters)})\
</%def>

<%def name="epilogue(entries)"></%def>

## Float atomics are optional in OpenCL, and this is not.
<%def name="atomics(dtype)">
<% T, bits, swap = dtype.c_name(), *(("int", "atomic_cmpxchg") if dtype.size == 4 else ("long", "atom_cmpxchg")) %>\
% if dtype.size == 8:
#pragma OPENCL EXTENSION cl_khr_int64_base_atomics : enable
% endif
## OpenCL 1.2 has no atomic load, and a plain one would race.
#define peek_${dtype.label}(target) as_${T}(${swap}((volatile GLOBAL ${bits}*)(target), 0, 0))
INLINE int swap_if_${dtype.label}(GLOBAL ${T}* target, ${T} expected, ${T} value)
{
    return ${swap}((volatile GLOBAL ${bits}*)target, as_${bits}(expected), as_${bits}(value)) == as_${bits}(expected);
}
</%def>
