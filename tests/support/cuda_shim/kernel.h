// What NVRTC builds in, for g++.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C's math.h: the C++ one takes longer to read than a kernel to compile.
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <utility>

#include "fragments.h"

struct ShimIndex { unsigned x, y, z; };
extern "C" {
extern ShimIndex threadIdx, blockIdx, blockDim, gridDim;
int shim_barrier(int line, int vote);
void shim_mma(int line, Fragments* fragments);
void shim_shuffle(int line, void* value, int bytes, int distance);
extern __attribute__((visibility("hidden"))) char __start_shim_shared[], __stop_shim_shared[];
}

#define __CUDA_ARCH__ 800
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shim_shared")))
#define __syncthreads() shim_barrier(__LINE__, 0)
#define __syncthreads_or(vote) shim_barrier(__LINE__, vote)
#define __shfl_xor_sync(lanes, value, distance) \
    ({ static_assert(lanes == 0xffffffff); auto own = value; shim_shuffle(__LINE__, &own, sizeof own, distance); own; })
#define __syncwarp() (void)__shfl_xor_sync(0xffffffff, 0, 1)  // Between two, each lane runs alone.
#define __isGlobal(pointer) true
#define __builtin_assume(test) ((test) ? (void)0 : __builtin_trap())
#define __builtin_assume_aligned(pointer, bytes) (__builtin_assume((long long)(pointer) % (bytes) == 0), pointer)
#define __popcll __builtin_popcountll
#define atomicCAS __sync_val_compare_and_swap
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))

__shared__ __attribute__((used)) int shim_so_that_the_section_exists;

// To the nearest, with ties away from zero.
static inline unsigned shim_round_to_tf32(float x)
{
    return x != x ? 0x7fffe000 : (__builtin_bit_cast(unsigned, x) + 0x1000) & 0xffffe000;
}

// The special-function unit at its worst: no subnormal operand or result, and a last bit that cannot be relied on.
static inline float shim_flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
static inline float shim_estimate(float y) { return y != y ? y : shim_flushed(__int_as_float(__float_as_int(y) & ~1)); }
static inline float shim_ex2(float x) { return shim_estimate(exp2f(x)); }
static inline float shim_sqrt(float x) { return shim_estimate(sqrtf(shim_flushed(x))); }
static inline float shim_rsqrt(float x) { return shim_estimate(1 / sqrt(shim_flushed(x))); }
static inline float shim_rcp(float x) { return shim_estimate(1 / shim_flushed(x)); }
static inline float shim_lg2(float x) { return (log2f(shim_flushed(x)) + 3) - 3; }  // Near 1 its error is absolute.
static inline double rsqrt(double x) { return 1 / sqrt(x); }
static inline float rsqrtf(float x) { return 1 / sqrt(x); }

// Parameters are unpacked by the kernel's own signature, as the driver does, so a launcher that packs others fails.
template <class... P, std::size_t... I>
void shim_call(void (*kernel)(P...), void** parameters, std::index_sequence<I...>) { kernel(*(P*)parameters[I]...); }
template <class... P>
void shim_call(void (*kernel)(P...), void** parameters) { shim_call(kernel, parameters, std::index_sequence_for<P...>()); }

template <class... P>
const char* shim_signature(void (*)(P...))
{
    static const char letters[] = {(std::is_pointer<P>::value ? 'P' : char('0' + sizeof(P)))..., 0};
    return letters;
}

// A block finds NaN in its shared memory.
#define SHIM_EXPORT(kernel) \
    extern "C" void shim_body_##kernel(void** parameters, int is_first) \
    { \
        if (is_first) __builtin_memset(__start_shim_shared, 0xff, __stop_shim_shared - __start_shim_shared); \
        shim_call(kernel, parameters); \
    } \
    extern "C" const char* shim_signature_##kernel() { return shim_signature(kernel); }

template <class T, class U> static T atomicAdd(T* target, U value)
{
    T held = *target, sum;
    do
        sum = held + value;
    while (!__atomic_compare_exchange(target, &held, &sum, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED));
    return held;
}

static float atomicExch(float* target, float value)
{
    float held;
    __atomic_exchange(target, &value, &held, __ATOMIC_RELAXED);
    return held;
}
