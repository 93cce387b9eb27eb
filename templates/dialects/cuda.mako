## CUDA C++ for NVRTC, which has no headers. Kernels are scalar: `lanes` is always 1.
<%def name="prelude(lanes, float64)">\
typedef signed char i8;
typedef unsigned char uchar;
typedef unsigned short ushort;
typedef unsigned int uint;
typedef long long i64;
#define INLINE static __device__ __forceinline__
#define NOINLINE static __device__ __attribute__((noinline))
## The assembler takes a kernel and all that it calls by name as one, in quadratic time.
#define NOT_INLINED(function) ([] { auto volatile pointer = function; return pointer; }())
#define GLOBAL
#define LOCAL __shared__
#define IN_LOCAL
#define WORKSPACE_ID GROUP_ID
#define TABLE static __device__ const
#define RESTRICT __restrict__
#define RARELY(test) (test)
#define ASSUME_ALIGNED(pointer, bytes) (void)__builtin_assume_aligned(pointer, bytes)
## Keeps a pointer in registers. The compiler would otherwise add its parts up again at each use.
#ifdef __CUDA_ARCH__
#define HIDE_ORIGIN(pointer) do { asm("" : "+l"(pointer)); __builtin_assume(__isGlobal(pointer)); } while (0)
#endif
#define GROUP_ID ((i64)blockIdx.x)
#define ITEM_ID ((int)threadIdx.x)
#define BARRIER() __syncthreads()
#undef INFINITY
#undef NAN
#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
</%def>

## Unless it is told that one group on a multiprocessor will do, the assembler may spill to make room for more.
<%def name="kernel(entry, parameters, is_crowded=False)">\
extern "C" __global__ void __launch_bounds__(${entry.group_size}${", 1" * is_crowded}) ${entry.name}(
    ${",\n    ".join(parameters)})\
</%def>

<%def name="epilogue(entries)"></%def>

<%def name="atomics(dtype)">
<% T, bits, cast = dtype.c_name(), *(("uint", "__float_as_int") if dtype.size == 4 else ("unsigned long long", "__double_as_longlong")) %>\
#define peek_${dtype.label}(target) (*(volatile ${T}*)(target))
INLINE int swap_if_${dtype.label}(${T}* target, ${T} expected, ${T} value)
{
    const ${bits} before = ${cast}(expected), after = ${cast}(value);
    return atomicCAS((${bits}*)target, before, after) == before;
}
</%def>
