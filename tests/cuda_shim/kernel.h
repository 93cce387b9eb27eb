// What NVRTC builds in, for g++.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS  // C's math.h: the C++ one takes longer to read than a kernel to compile.
#include <math.h>
#undef _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <utility>

struct ShimIndex { unsigned x, y, z; };
extern "C" {
extern __thread ShimIndex threadIdx, blockIdx;
extern ShimIndex blockDim, gridDim;
void shim_barrier(int line);
}

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(threads)
#define __shared__ static
#define __syncthreads() shim_barrier(__LINE__)
#define atomicCAS __sync_val_compare_and_swap
#define __int_as_float(x) __builtin_bit_cast(float, (int)(x))
#define __float_as_int(x) __builtin_bit_cast(int, (float)(x))
#define __longlong_as_double(x) __builtin_bit_cast(double, (long long)(x))
#define __double_as_longlong(x) __builtin_bit_cast(long long, (double)(x))

// Parameters are unpacked by the kernel's own signature, as the driver does, so a launcher that packs others fails.
template <class... P, std::size_t... I>
void shim_call(void (*kernel)(P...), void** parameters, std::index_sequence<I...>) { kernel(*(P*)parameters[I]...); }
template <class... P>
void shim_call(void (*kernel)(P...), void** parameters) { shim_call(kernel, parameters, std::index_sequence_for<P...>()); }

template <class... P>
const char* shim_signature(void (*)(P...))
{
    static const char letters[] = {(std::is_pointer<P>::value ? 'P' : 's')..., 0};
    return letters;
}

#define SHIM_EXPORT(kernel) \
    extern "C" void shim_body_##kernel(void** parameters) { shim_call(kernel, parameters); } \
    extern "C" const char* shim_signature_##kernel() { return shim_signature(kernel); }
